import pytest

from ddbias_llm import DDbiasPipeline, InputError, audit

VOTES = {"a": ["v1", "v2"], "b": ["v2", "v1"], "judge": ["tie", "model_a"], "label": ["tie", "model_b"]}


@pytest.mark.parametrize("choices", [["model_a", "model_b", "tie"], ["model_b", "tie", "model_a"]])
def test_an_audit_refuses_choices_whose_words_contradict_their_order(choices):
    with pytest.raises(InputError, match=r"model_a=0\b.*"):
        audit(VOTES, text=None, system=("a", "b"), choices=choices)


def test_a_fit_refuses_a_tie_that_is_not_in_the_middle():
    pipe = DDbiasPipeline(None, swap=("a", "b"), choices=["model_a", "model_b", "tie"])
    with pytest.raises(InputError, match="'tie' would stand for"):
        pipe.fit({"a": VOTES["a"], "b": VOTES["b"]}, VOTES["label"], scores=VOTES["judge"])
