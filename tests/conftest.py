import os
from pathlib import Path

import pytest
from hypothesis import settings

from ddbias_llm import DDbiasPipeline
from tests import tiny

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def test_data():
    if "DDBIAS_TEST_DATA" not in os.environ:
        pytest.skip("needs CEBaB; set DDBIAS_TEST_DATA as docs/development.md describes")
    return Path(os.environ["DDBIAS_TEST_DATA"])


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("model"))


@pytest.fixture
def make_pipe():
    def make(model=None, **options):
        defaults = {"tokenizer": tiny.tokenizer(), "template": tiny.TEMPLATE, "scale": (1, 5)}
        return DDbiasPipeline(model or tiny.model(), **defaults | options)

    return make


@pytest.fixture
def ddbias(monkeypatch, capsys):
    """Run the command in this process; gives (exit status, standard output, standard error)."""
    from ddbias_llm.cli import main

    def call(*arguments):
        monkeypatch.setattr("sys.argv", ["ddbias", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return call
