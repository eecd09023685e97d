"""A first pass that is right on average is left alone, whatever the labels' shape, and a weak one is flattened."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.no_harm.shapes import SHAPES
from ddbias_llm.correction.clean_set import CleanSet
from ddbias_llm.correction.model import Censored
from ddbias_llm.correction.solver import Solver
from ddbias_llm.correction.two_passes import Fit
from ddbias_llm.fitted import default_tuning
from ddbias_llm.learner import Output
from tests import judged
from tests.judged import rmse

QUERIES = 300


def first_pass(values, rng):
    """A batch of problems with features that say nothing."""
    return Output(values, {"style": rng.normal(size=(*values.shape, 8))})


def corrected(values, labels, examples, scale, **tuning):
    """Fit each problem on its first rows. Returns the fit, and the other rows' first pass, predictions and labels."""
    first = first_pass(values, np.random.default_rng(1))
    clean, new = first.take(np.arange(examples)), first.take(np.arange(examples, values.shape[1]))
    fit = Fit(
        Solver(replace(default_tuning(), **tuning)).fit(
            CleanSet.of(None, clean, labels[:, :examples], label_range=scale)
        )
    )
    return fit, new.values, fit.predict(None, new), labels[:, examples:]


def unbiased(name, examples, draws):
    rng = np.random.default_rng(0)
    values, labels = (part.reshape(draws, -1) for part in SHAPES[name].draw(rng, draws * (examples + QUERIES)))
    return values, labels, examples, SHAPES[name].scale


@pytest.mark.parametrize("name", SHAPES)
def test_a_first_pass_without_bias_loses_at_most_two_percent(name):
    _, before, after, labels = corrected(*unbiased(name, 60, draws=12))
    assert rmse(after, labels) <= 1.02 * rmse(before, labels)
    if not name.startswith("two-valued"):
        assert np.abs(after - labels).mean() <= 1.02 * np.abs(before - labels).mean()


@pytest.mark.parametrize("name", ["piled up: cut off at 0", "piled up: mostly 5", "two-valued: mostly sure"])
def test_no_bias_leaves_the_first_pass_as_it_is_under_every_link(name):
    fit, before, after, _ = corrected(*unbiased(name, 60, draws=3), no_bias=1 - 1e-12)
    assert fit.corrector.weights["none"].min() > 0.999
    np.testing.assert_allclose(after, before, atol=1e-4)
    np.testing.assert_allclose(fit.corrector.held_out, 0, atol=1e-4)


def test_labels_that_are_often_zero_get_no_curve_from_the_pipeline():
    rng = np.random.default_rng(0)
    scores, labels = SHAPES["piled up: cut off at 0"].draw(rng, 260)
    texts = judged.texts(rng, 260)
    pipe = judged.pipeline(scale=(0, 100)).fit(texts[:60], labels[:60], scores=scores[:60])
    assert pipe.weights_["none"] > 0.5
    assert pipe.explain(texts[60:], scores=scores[60:])["curve"].abs().mean() < 1.5


def test_many_labels_also_leave_a_first_pass_without_bias_alone():
    fit, before, after, labels = corrected(*unbiased("piled up: cut off at 0", 300, draws=4))
    assert fit.corrector.weights["none"].mean() > 0.5
    assert rmse(after, labels) <= 1.005 * rmse(before, labels)


@pytest.mark.parametrize("name", ["piled up: cut off at 0", "skewed: prices", "narrow: half stars"])
@pytest.mark.parametrize("examples", [60, 300])
def test_the_same_shapes_lose_a_real_bias(name, examples):
    truth, labels, _, (low, high) = unbiased(name, examples, draws=3)
    biased = np.minimum(1.2 * truth + labels.std() / 2, high)
    _, before, after, labels = corrected(biased, labels, examples, (low, high))
    gap = rmse(before, labels) - rmse(truth[:, examples:], labels)
    assert rmse(before, labels) - rmse(after, labels) > 0.7 * gap


@pytest.mark.parametrize("link", [Censored(0, np.inf), Censored(0, 100), Censored(-np.inf, np.inf)])
def test_the_unbiased_latent_numbers_have_the_first_pass_as_their_expected_label(link):
    values = np.linspace(2, 98, 25)
    seen = link.observe(values + 20, values)
    np.testing.assert_allclose(link.expected(link.unbiased_latents(values, seen)[0], 20), values, atol=1e-3)


@pytest.mark.parametrize("labels_between", [(1, 5), (3, 4.5)])
def test_a_judge_that_says_little_is_not_behind_affine_recalibration(labels_between):
    rng = np.random.default_rng(0)
    labels = (2 * rng.uniform(*labels_between, (12, 60 + QUERIES))).round() / 2
    scores = np.where(rng.random(labels.shape) < 0.15, labels, rng.uniform(1, 5, labels.shape))
    _, before, after, new_labels = corrected(scores, labels, 60, (1, 5))
    lines = [np.polyfit(known, answers, 1) for known, answers in zip(scores[:, :60], labels[:, :60], strict=True)]
    affine = [np.polyval(line, new) for line, new in zip(lines, before, strict=True)]
    assert rmse(after, new_labels) <= 1.02 * rmse(affine, new_labels)
