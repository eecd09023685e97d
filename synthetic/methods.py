"""The predictors that the experiments compare, and how they are scored.

`pipeline` makes the calls that users make. `ddbias` and `solved` run the same second passes on many prompts at once.
"""

import warnings
from functools import partial
from typing import Any

import numpy as np

from ddbias_llm import DDbiasPipeline
from ddbias_llm.correction.prompt import ResidualPrompt
from ddbias_llm.correction.solver import Solver
from ddbias_llm.correction.two_passes import two_passes
from ddbias_llm.learner import Array, Learner
from synthetic.generators import NOISE_VARIANCE, Linear, Rows

BIASED, ONE_PASS, TWO_PASSES = "biased", "clean examples, one pass", "DDbias"
UNBALANCED = "DDbias, signs not balanced"  # as the paper writes it
FIVE_PASSES, SOLVED, RIDGE = "DDbias, five passes", "DDbias, solve", "ridge on the clean examples"
PIPELINES: dict[str, dict[str, Any]] = {
    "the pipeline": {},
    "the pipeline, prompt": {"second_pass": "prompt", "neighbours": "all"},
}


def one_pass(learner: Learner, context: Rows, queries: Array) -> Array:
    return learner(context.x, context.y, queries).values


def pipeline(model: Any, clean: Rows, queries: Array, **options: Any) -> Array:
    """Fit a pipeline on each prompt's clean examples, and predict its queries."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of single prompts
        prompts = zip(clean.x, clean.y, queries, strict=True)
        return np.stack([DDbiasPipeline(model, **options).fit(x, y).predict(asked) for x, y, asked in prompts])


def ddbias(learner: Learner, clean: Rows, queries: Array, *, balance_signs: bool = True, **options: Any) -> Array:
    """The paper's two passes, whose second is added whole, with the signs balanced as for language models.

    Residuals are in sample, since these models do not copy labels. A pipeline cross-fits them, and scales the answers.
    """
    prompt = ResidualPrompt(learner, balance_signs=balance_signs, in_sample=True, **options)
    return two_passes(partial(learner, clean.x, clean.y), prompt, clean.x, clean.y, queries)


def five_passes(learner: Learner, clean: Rows, queries: Array) -> Array:
    return ddbias(learner, clean, queries, passes=4, choose_step=True)


def solved(learner: Learner, confounded: Rows, clean: Rows, queries: Array) -> Array:
    """Make a first pass behind confounded examples, and fit its clean residuals with the pipeline's default solver."""
    return two_passes(partial(learner, confounded.x, confounded.y), Solver(), clean.x, clean.y, queries)


def ridge(context: Rows, queries: Array, prior_precision: Array, noise: float = NOISE_VARIANCE) -> Array:
    """The posterior mean under the true prior: on clean linear data, nothing does better."""
    x = context.x
    return Linear(np.linalg.solve(x.mT @ x + noise * prior_precision, x.mT @ context.y[..., None])[..., 0])(queries)


def ridge_with_intercept(context: Rows, queries: Array) -> Array:
    """For nonlinear functions, where a line is only a simple rival."""
    x, with_ones = (np.pad(part, ((0, 0), (0, 0), (0, 1)), constant_values=1) for part in (context.x, queries))
    return ridge(context._replace(x=x), with_ones, np.eye(x.shape[-1]))


def two_stage_least_squares(instruments: Array, context: Rows, queries: Array) -> Array:
    fitted = instruments @ np.linalg.solve(instruments.mT @ instruments, instruments.mT @ context.x)
    return ridge(context._replace(x=fitted), queries, np.eye(queries.shape[-1]), noise=0)


def implied_bias(predictions: Array, queries: Rows) -> Array:
    """The slope of the error on x over all prompts, [d]: for a linear model, its mean weights less the true ones."""
    x = queries.x.reshape(-1, queries.x.shape[-1])
    return np.linalg.lstsq(x - x.mean(0), (predictions - queries.truth).ravel())[0]


def score(predictions: Array, queries: Rows, direction: Array) -> dict[str, float]:
    """Squared error against the noise-free answer, and the bias along the confounder's `direction`."""
    by_prompt = ((predictions - queries.truth) ** 2).mean(1)
    return {
        "error": float(by_prompt.mean()),
        "median error": float(np.median(by_prompt)),
        "bias": float(implied_bias(predictions, queries) @ direction),
    }
