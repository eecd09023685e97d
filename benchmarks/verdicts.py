"""`evaluate` for thousands of draws."""

from ddbias_llm import DDbiasPipeline
from ddbias_llm.correction.verdict import FIRST_PASS, OURS, Cases
from ddbias_llm.evaluation import Evaluation


def evaluate_without_baselines(pipe: DDbiasPipeline) -> Evaluation:
    """They take most of its time, and have no say in the verdict."""
    passes = pipe.passes()
    assert passes.fit and passes.examples
    clean = passes.fit.clean
    predictions = {
        OURS: (clean.labels - passes.fit.errors)[0],
        FIRST_PASS: clean.first.values[0].clip(*clean.label_range),
    }
    cases = Cases(clean.labels[0], clean.groups, clean.first, predictions, cross_fitted=True)
    return Evaluation.of(passes.fit, cases, passes.examples, passes.examples, by=None, seed=0)
