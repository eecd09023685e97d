"""The tests and intervals behind a verdict, over many simulated clean sets."""

import numpy as np
import pytest

from ddbias_llm.correction.clean_set import CleanSet, Geometry
from ddbias_llm.correction.intervals import powered_mean
from ddbias_llm.correction.two_passes import Fit
from ddbias_llm.correction.verdict import PairedComparison, hsic_p_value
from ddbias_llm.fitted import make_second_pass
from ddbias_llm.learner import Output

DRAWS, N = 400, 30
ROWS = np.arange(N)


def sample(shift_of, spread_of=lambda x: 0.5):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(DRAWS, N + 200, 4))
    return x, x[..., 0] + shift_of(x) + spread_of(x) * rng.normal(size=x.shape[:2])


def simulate(*truth, fits):
    """A fit for the first draws, with its comparison on the clean set, and its gain on 200 queries."""
    x, y = (part[:fits] for part in sample(*truth))
    clean, new = (Output(rows[..., 0], {"hidden": rows}) for rows in (x[:, :N], x[:, N:]))
    fit = Fit(make_second_pass("auto").fit(CleanSet.of(x[:, :N], clean, y[:, :N])))
    held_out = zip(fit.clean.labels - fit.errors, fit.clean.first.values, strict=True)
    values = fit.predict(x[:, N:], new)
    gains = (np.abs(new.values - y[:, N:]) - np.abs(values - y[:, N:])).mean(1)
    return fit, [PairedComparison(ours, first, ROWS, cross_fitted=True) for ours, first in held_out], gains, values


def found_biased(*truth):
    x, y = (part[:, :N] for part in sample(*truth))
    first = Output(x[..., 0], {"hidden": x})
    problems = zip(Geometry(first).distances(first)[0], y - first.values, strict=True)
    return np.mean([hsic_p_value(distances, residuals, ROWS) <= 0.05 for distances, residuals in problems])


def helps(fit, comparisons):
    return np.mean([one.verdict(labels) == "helps" for one, labels in zip(comparisons, fit.clean.labels, strict=True)])


@pytest.mark.parametrize(
    "spread_of", [lambda x: 0.5, lambda x: np.where(x[..., 1] > 0, 1, 0.1)], ids=["equal", "unequal"]
)
def test_false_alarms_are_rare(spread_of):
    assert found_biased(lambda x: 0, spread_of) <= 0.07
    assert helps(*simulate(lambda x: 0, spread_of, fits=60)[:2]) <= 0.07


def test_a_real_bias_is_found_and_the_intervals_cover():
    fit, comparisons, gains, predictions = simulate(lambda x: x[..., 1], fits=200)
    assert min(found_biased(lambda x: x[..., 1]), helps(fit, comparisons)) >= 0.9
    intervals = np.array([one.gain(labels) for one, labels in zip(comparisons, fit.clean.labels, strict=True)])
    assert np.mean((intervals[:, 1] <= gains) & (gains <= intervals[:, 2])) >= 0.87
    problems = zip(predictions, fit.clean.labels - fit.errors, fit.clean.labels, strict=True)
    means = np.array([powered_mean(*problem, ROWS, 0.9) for problem in problems])
    assert 0.87 <= np.mean((means[:, 1] <= 0) & (means[:, 2] >= 0)) <= 0.97


@pytest.mark.parametrize("kind", ["strength", "share"])
def test_sensitivity_owns_up_to_the_contamination_that_made_a_verdict(kind):
    """The model is right, and only contaminated labels say that it needs correcting."""
    amount, moved = {
        "strength": (0.7, lambda x: 0.7 * np.sign(x[..., 1])),
        "share": (0.5, lambda x: 3.0 * (np.argsort(np.argsort(x[:, :N, 1])) >= N / 2)[:, np.arange(N + 200) % N]),
    }[kind]
    fit, comparisons, _, _ = simulate(moved, lambda x: 0.2, fits=40)
    misled = [
        (one, labels)
        for one, labels in zip(comparisons, fit.clean.labels, strict=True)
        if one.verdict(labels) == "helps"
    ]
    reported = np.array([getattr(one.sensitivity(labels), kind) for one, labels in misled])
    assert len(misled) > 20
    assert np.mean(reported <= amount) >= 0.95


def test_less_contamination_than_reported_leaves_the_verdict():
    fit, comparisons, _, _ = simulate(lambda x: x[..., 1], fits=40)
    rng, kept, shares = np.random.default_rng(1), [], []
    for one, labels in zip(comparisons, fit.clean.labels, strict=True):
        if one.verdict(labels) == "helps":
            limit = one.sensitivity(labels)
            shares.append(limit.share)
            contaminated = rng.permutation(N) < round(limit.share * N) - 1
            kept.append(one.verdict(np.where(contaminated, one.rival, labels)) == "helps")
            kept.append(one.verdict(labels + 0.9 * limit.strength * rng.choice([-1, 1], N)) == "helps")
    assert np.mean(kept) >= 0.95
    assert np.median(shares) > 1 / N
