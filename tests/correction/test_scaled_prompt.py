"""The residual prompt counts for as much as it earns on held-out examples."""

from dataclasses import replace

import numpy as np
import pytest

from ddbias_llm.correction.clean_set import CleanSet
from ddbias_llm.correction.prompt import ResidualPrompt
from ddbias_llm.correction.two_passes import Fit
from ddbias_llm.fitted import make_second_pass
from ddbias_llm.learner import Output

EXAMPLES, QUERIES = 60, 200


def bias_of(inputs):
    return np.sign(inputs[..., 0])


def copies_the_last(inputs, labels, queries):
    return Output(np.broadcast_to(labels[:, -1:], queries.shape[:2]))


def sees_the_bias(share):
    return lambda inputs, labels, queries: Output(share * bias_of(queries))


def fitted(reader, bias, *, problems=12, neighbours=8, noise=1.0, **fields):
    """Fit problems whose residuals are `bias` of the inputs plus noise. The solver's features say nothing of those.

    Returns the fit, and the other rows' inputs, first pass and labels.
    """
    rng = np.random.default_rng(0)
    inputs, features = rng.normal(size=(2, problems, EXAMPLES + QUERIES, 4))
    first = Output(rng.normal(size=inputs.shape[:2]), {"hidden": features})
    labels = first.values + bias(inputs) + rng.normal(0, noise, first.values.shape)
    known, new = np.split(np.arange(EXAMPLES + QUERIES), [EXAMPLES])
    clean = replace(CleanSet.of(inputs[:, known], first.take(known), labels[:, known]), **fields)
    fit = Fit(make_second_pass("prompt", ResidualPrompt(reader, neighbours=neighbours)).fit(clean))
    return fit, inputs[:, new], first.take(new), labels[:, new]


def rmse(errors):
    return np.sqrt(np.mean(errors**2))


@pytest.mark.parametrize("neighbours", [8, "all"])
def test_a_reader_that_copies_noise_adds_next_to_nothing(neighbours):
    fit, queries, first, labels = fitted(copies_the_last, lambda _: 0, neighbours=neighbours)
    whole = ResidualPrompt(copies_the_last, neighbours=neighbours).fit(fit.clean)
    before = rmse(labels - first.values)
    assert rmse(labels - Fit(whole).predict(queries, first)) > 1.2 * before
    assert rmse(labels - fit.predict(queries, first)) < 1.01 * before
    assert fit.corrector.weights["none"].mean() > 0.7


@pytest.mark.parametrize("share", [0.7, 1, 3])
def test_a_bias_that_only_the_reader_sees_is_removed_though_it_falls_short_or_overshoots(share):
    fit, queries, first, labels = fitted(sees_the_bias(share), bias_of, noise=0.5)
    assert rmse(labels - fit.predict(queries, first)) < 0.53
    weights = fit.corrector.weights
    assert weights["prompt"].min() > 0.99 and not weights["solve"].any()
    np.testing.assert_allclose(weights["none"] + weights["prompt"], 1)


def test_a_useless_reader_leaves_a_shift_that_is_named_as_one():
    fit, queries, first, _ = fitted(sees_the_bias(1), lambda _: 2)
    terms = fit.corrector.explain(queries, first).terms
    assert list(terms) == fit.corrector.terms
    assert terms["shift"].mean() == pytest.approx(2, abs=0.15)
    assert np.abs(terms["prompt"]).mean() < 0.15


def test_a_reader_that_has_the_sign_wrong_is_not_turned_round():
    fit, queries, first, _ = fitted(sees_the_bias(-1), bias_of)
    assert np.abs(fit.corrector.explain(queries, first).terms["prompt"]).max() < 0.05


def test_the_held_out_errors_are_those_of_new_rows():
    fit, queries, first, labels = fitted(sees_the_bias(2), lambda inputs: 1 + bias_of(inputs), problems=30)
    predictions = fit.predict(queries, first)
    assert rmse(fit.errors) == pytest.approx(rmse(labels - predictions), rel=0.04)
    lower, upper = fit.interval(first, predictions, 0.9)
    assert np.mean((lower <= labels) & (labels <= upper)) == pytest.approx(0.9, abs=0.025)


def test_the_shift_follows_the_rows_weights():
    is_heavy = np.arange(EXAMPLES + QUERIES) % 2 == 0
    weights = np.where(is_heavy[:EXAMPLES], 1.8, 0.2)
    fit, queries, first, _ = fitted(sees_the_bias(0), lambda _: 1 + 2 * is_heavy, weights=weights)
    assert np.mean(fit.predict(queries, first) - first.values) == pytest.approx(2.8, abs=0.2)


def test_one_group_cannot_vouch_for_the_prompt():
    fit, queries, first, _ = fitted(copies_the_last, lambda _: 2, problems=2, groups=np.zeros(EXAMPLES, int))
    assert not fit.corrector.explain(queries, first).terms["prompt"].any()
    np.testing.assert_allclose(fit.corrector.held_out, 0, atol=1e-12)
