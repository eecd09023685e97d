from ddbias_llm import __version__


def test_version(ddbias):
    assert ddbias("--version") == (0, f"ddbias-llm {__version__}\n", "")
