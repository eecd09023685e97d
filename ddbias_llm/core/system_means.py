"""Each system's mean label over its rows, from predictions for all of them and labels for a few.

Labels and predictions are shares of the range, and the predictions do not know the systems. For row i of system s:

    expected label = expit(logit(prediction_i) + shift_s)
    variance       = dispersion_s * expected * (1 - expected)
    shift_s        ~ Cauchy(centre, width)

This is a quasi-binomial model (Wedderburn 1974) with a random effect for each system. On the logit scale, a system near
an end of the range can neither move far nor be noisy. The centre and the width are learned, so ordinary systems lend
each other their labels, and the heavy tails keep an unusual one from being pulled in. A system's mean takes its labels
as they are, and its other rows from the model. The posterior is computed on grids, and returned as draws.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from scipy.optimize import brentq
from scipy.special import expit, logit, ndtri, softmax

from ddbias_llm.core.label_noise import LabelNoise
from ddbias_llm.core.learner import Array, Indices

DRAWS = 4000
END_MARGIN = 0.02  # A prediction is taken to lie at least this far inside the range.
BINS = 64  # More predictions than this are summed up by so many quantiles.

# The prior. Its unit is the deviation of one label's noise, on the logit scale.
WIDTH_MEDIAN = 0.6
WIDTH_LOG_DEVIATION = 0.7
LONE_SYSTEM_NARROWING = 20  # With one labelled system, the centre is that system's shift, and the width next to none.
UNLABELLED_FREEDOM = 4  # of the Student distribution from which a system without labels gets its shift
HELD_OUT_OVERLAP = 1.2  # Held-out errors share their training rows, so they vary more together than one by one.

# The grids.
LARGEST_SHIFT = 10.0
CENTRE_POINTS = 41
SHIFT_POINTS = 81
WIDTH_NORMAL_SCORES = np.linspace(-2.5, 2.5, 11)
TINY = 1e-12


@dataclass(frozen=True)
class SystemMeans:
    """Everything is a share of the labels' range."""

    draws: Array  # [draws, systems], from the posterior
    noise: Array  # [systems], the variance of one label around its prediction
    unlabelled: Array  # [systems], how many rows
    rows: Array

    def widths(self, systems: Indices, further_labels: Indices, level: float) -> Array:
        """Predict how wide the intervals of these `systems` will be with so many further labels each.

        The unlabelled rows' mean is unknown by the system's shift and by their own noise, and labels lessen both.
        """
        quantile = ndtri((1 + level) / 2)
        lower, upper = np.quantile(self.draws, [(1 - level) / 2, (1 + level) / 2], axis=0)
        unlabelled = self.unlabelled.clip(min=1)
        deviation_of_unlabelled_mean = (upper - lower) / (2 * quantile) * self.rows / unlabelled
        shift_variance = (deviation_of_unlabelled_mean**2 - self.noise / unlabelled).clip(min=TINY)

        noise = self.noise[systems]
        left = self.unlabelled[systems] - further_labels
        later_shift_variance = 1 / (1 / shift_variance[systems] + further_labels / noise)
        return 2 * quantile * np.sqrt(left**2 * later_shift_variance + left * noise) / self.rows[systems]


def system_means(predictions: Array, labels: Array, systems: Indices, groups: Indices, seed: int) -> SystemMeans:
    """Draw the means. `labels` are NaN in most rows, and the `predictions` are held out in the others.

    `systems` are codes from 0, and the rows of one of the `groups` may err together.
    """
    rng = np.random.default_rng(seed)
    labelled = ~np.isnan(labels)
    logits = logit(predictions.clip(END_MARGIN, 1 - END_MARGIN))
    rows_of = pd.Series(systems).groupby(systems).indices
    summaries = [_System.of(logits[rows], labels[rows]) for _, rows in sorted(rows_of.items())]

    best_shifts = np.array([system.best_shift for system in summaries])
    fitted = expit(logits[labelled] + best_shifts[systems[labelled]])
    noise = LabelNoise.of(labels[labelled], fitted, systems[labelled], groups[labelled], len(summaries))
    mean_slope = _binomial_variance(logits[labelled]).mean()  # of expit, which turns a shift into a share
    shifts = _draw_shifts(summaries, noise, float(np.sqrt(noise.common_dispersion / mean_slope)), rng)
    shifts += rng.standard_t(noise.group_freedom, (DRAWS, 1)) * noise.group_deviation / mean_slope

    totals, variances = [], []
    for system, system_shifts, dispersion in zip(summaries, shifts.T, noise.dispersions, strict=True):
        shifted = system.unlabelled_logits + system_shifts[:, None]  # [draws, bins]
        variance = dispersion * _binomial_variance(shifted).mean(1)
        expected_total = system.unlabelled * expit(shifted).mean(1)
        unlabelled_total = expected_total + rng.normal(0, np.sqrt(system.unlabelled * variance))
        totals.append(system.label_total + unlabelled_total.clip(0, system.unlabelled))
        variances.append(variance.mean())
    rows = np.bincount(systems).astype(float)
    return SystemMeans(np.transpose(totals) / rows, np.array(variances), rows - np.bincount(systems, labelled), rows)


def win_rates(predictions: Array, labels: Array, systems: Indices, groups: Indices, seed: int) -> SystemMeans:
    """Draw the win rates for pairs of `systems` [rows, 2], where a label says how far the second one wins.

    Each row counts once for each of its systems. One system's luck is its opponents' loss, so the draws are then put in
    an order that has that correlation, as Iman and Conover (1982) do.
    """
    for_both_sides = np.r_[1 - predictions, predictions], np.r_[1 - labels, labels]
    apart = system_means(*for_both_sides, systems.T.ravel(), np.tile(groups, 2), seed)

    count = len(apart.rows)
    meetings = np.zeros((count, count))
    np.add.at(meetings, tuple(systems.T), 1)
    covariance = np.diag(apart.rows + 1e-9) - meetings - meetings.T
    normal = np.random.default_rng(seed).multivariate_normal(np.zeros(count), covariance, DRAWS, check_valid="ignore")
    ranks = normal.argsort(0).argsort(0)
    draws = np.take_along_axis(np.sort(apart.draws, axis=0), ranks, axis=0)

    overall = np.average(draws, axis=1, weights=apart.rows)  # All systems together win half of their matches.
    return SystemMeans((draws - (overall[:, None] - 0.5)).clip(0, 1), apart.noise, apart.unlabelled, apart.rows)


class _System(NamedTuple):
    """All that the model needs of one system's rows."""

    labelled: int
    label_total: float
    labelled_logits: Array  # of the predictions, binned
    unlabelled: int
    unlabelled_logits: Array
    best_shift: float  # which suits its labels best, under a very wide prior

    @classmethod
    def of(cls, logits: Array, labels: Array) -> Self:
        known = ~np.isnan(labels)
        count, total, labelled_logits = int(known.sum()), float(labels[known].sum()), _binned(logits[known])

        def score(shift: float) -> float:
            return total - count * expit(labelled_logits + shift).mean() - shift / LARGEST_SHIFT**2

        best_shift = brentq(score, -4 * LARGEST_SHIFT, 4 * LARGEST_SHIFT)
        return cls(count, total, labelled_logits, len(labels) - count, _binned(logits[~known]), best_shift)

    def deviance(self, shifts: Array) -> Array:
        """Return twice the quasi-binomial log-likelihood that these shifts lose against the best of them."""
        normaliser = np.logaddexp(0, self.labelled_logits + shifts[:, None]).mean(1)
        log_likelihood = self.label_total * shifts - self.labelled * normaliser
        return 2 * (log_likelihood.max() - log_likelihood)


def _draw_shifts(systems: list[_System], noise: LabelNoise, unit: float, rng: np.random.Generator) -> Array:
    """Draw each system's shift from its posterior. Returns an array [draws, systems].

    First the centre and the width are drawn from their grid, and then each shift given those.
    """
    labelled = {number: system for number, system in enumerate(systems) if system.labelled}
    all_labels = sum(system.labelled for system in systems)
    typical_shift = float(np.median([system.best_shift for system in labelled.values()]))
    centres, centre_edges = _grid(typical_shift, unit / np.sqrt(all_labels), CENTRE_POINTS)
    widths = unit * WIDTH_MEDIAN * np.exp(WIDTH_LOG_DEVIATION * WIDTH_NORMAL_SCORES)
    if len(labelled) == 1:
        widths = widths / LONE_SYSTEM_NARROWING

    # Jeffreys's prior for the centre keeps labels that are all at one end from proving certainty.
    logits = _binned(np.concatenate([system.labelled_logits for system in labelled.values()]))
    jeffreys = np.sqrt(_binomial_variance(logits + centres[:, None]).mean(1))
    log_posterior = np.log(np.diff(centre_edges) * jeffreys)[:, None] - WIDTH_NORMAL_SCORES**2 / 2  # [centres, widths]

    distributions = {}
    for number, system in labelled.items():
        points, edges = _grid(system.best_shift, unit / np.sqrt(system.labelled), SHIFT_POINTS)
        misfit = system.deviance(points) / (HELD_OUT_OVERLAP * noise.dispersions[number] * noise.design_effect)
        freedom = noise.freedom[number]  # The dispersion is uncertain, so the likelihood has Student's tails.
        likelihood = np.exp(-(freedom + 1) / 2 * np.log1p(misfit / freedom))
        cauchy = np.diff(np.arctan((edges - centres[:, None, None]) / widths[:, None]))  # [centres, widths, points]
        joint = (cauchy * likelihood).clip(min=1e-300)
        log_posterior += np.log(joint.sum(-1))
        cumulative = joint.cumsum(-1) / joint.sum(-1, keepdims=True)
        distributions[number] = edges, cumulative.reshape(-1, SHIFT_POINTS)

    drawn = rng.choice(log_posterior.size, DRAWS, p=softmax(log_posterior).ravel())
    drawn_centres, drawn_widths = np.divmod(drawn, len(widths))
    # Nothing shows that a system without labels is like the others, so its width is at least one unit.
    spread = widths[drawn_widths, None].clip(min=unit)
    shifts = centres[drawn_centres, None] + spread * rng.standard_t(UNLABELLED_FREEDOM, (DRAWS, len(systems)))
    for number, (edges, cumulative) in distributions.items():
        cells = (cumulative[drawn, :-1] < rng.random((DRAWS, 1))).sum(1)
        shifts[:, number] = rng.uniform(edges[cells], edges[cells + 1])
    return shifts


def _grid(centre: float, scale: float, points: int) -> tuple[Array, Array]:
    """Return the points of a grid, and the edges of their cells. It is dense within a few `scale`s of the centre."""
    edges = centre + scale * np.sinh(np.linspace(-1, 1, points + 1) * np.arcsinh(LARGEST_SHIFT / scale))
    return (edges[1:] + edges[:-1]) / 2, edges


def _binomial_variance(logits: Array) -> Array:
    return expit(logits) * expit(-logits)


def _binned(logits: Array) -> Array:
    """Return a few values that are distributed like these. Without any, zero stands in."""
    if not len(logits):
        return np.zeros(BINS)
    return logits if len(logits) <= BINS else np.quantile(logits, (np.arange(BINS) + 0.5) / BINS)
