"""Written replies outlast any number of interrupted runs, and serve only the model that wrote them."""

from contextlib import suppress

from ddbias_llm.runtime.journal import keeping_replies, log_of
from ddbias_llm.scorers.backend import Reading


def test_each_models_replies_are_kept_until_a_run_ends_well(tmp_path):
    output, recalled = tmp_path / "out.csv", []
    for model, value in [("first", 2), ("second", 5), ("first", 3), ("second", 3)]:
        with suppress(ConnectionError), keeping_replies(output, [model]) as log:
            recalled.append(known.value if (known := log.recall("request")) else None)
            log.record("request", Reading(value))
            raise ConnectionError
    assert recalled == [None, None, 2, 5]
    with keeping_replies(output, ["first"]):
        pass
    assert not log_of(output).exists()
