"""Each system's mean label over its rows, from predictions for all of them and labels for a few.

The predictions do not know the systems. What they miss of a system is one shift on the logit scale, so a system near an
end of the range can neither move far nor be noisy. The shifts share a heavy-tailed prior, whose centre and width are
learned: ordinary systems lend each other their labels, and an unusual one is not pulled in. All of it is done on grids.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from scipy.optimize import brentq
from scipy.special import expit, logit, ndtri, softmax

from ddbias_llm.core.learner import Array, Indices

DRAWS = 4000
DOUBT = 0.02  # the least by which a prediction is taken to be inside the range
BINS = 64  # of a system's predictions
FURTHEST = 10.0  # shift
WIDTH_MEDIAN, WIDTH_LOG_DEVIATION = 0.6, 0.7  # of the shifts' Cauchy prior, in deviations of one label's noise
OVERLAP = 1.2  # held-out errors share their training rows, so they vary more together than one by one
NOISE_ROWS = 8  # a system's noise is the common one, as if so many of its labels had shown it


@dataclass(frozen=True)
class SystemMeans:
    """Everything is a share of the labels' range."""

    draws: Array  # [draws, systems], from the posterior
    noise: Array  # [systems], the variance of one label around its prediction
    unlabelled: Array  # [systems], how many rows
    rows: Array

    def widths(self, systems: Indices, more: Indices, level: float) -> Array:
        """How wide the intervals of these `systems` should be with so many `more` labels each."""
        tails = np.quantile(self.draws, [(1 - level) / 2, (1 + level) / 2], axis=0)
        quantile, left = ndtri((1 + level) / 2), self.unlabelled.clip(min=1)
        # The unlabelled rows' mean is unknown by the system's shift, and by their own noise.
        shift = (np.ptp(tails, axis=0) / (2 * quantile) * self.rows / left) ** 2 - self.noise / left
        noise, left = self.noise[systems], self.unlabelled[systems] - more
        later = 1 / (1 / shift.clip(min=1e-12)[systems] + more / noise)
        return 2 * quantile * np.sqrt(left**2 * later + left * noise) / self.rows[systems]


def system_means(predictions: Array, labels: Array, systems: Indices, groups: Indices, seed: int) -> SystemMeans:
    """`labels` are NaN in most rows, and the `predictions` are held out in the others. `systems` are codes from 0."""
    rng, known = np.random.default_rng(seed), ~np.isnan(labels)
    offsets = logit(predictions.clip(DOUBT, 1 - DOUBT))
    members = pd.Series(systems).groupby(systems).indices
    parts = [_System.of(offsets[rows], labels[rows]) for _, rows in sorted(members.items())]
    fitted = expit(offsets[known] + np.array([part.peak for part in parts])[systems[known]])
    noise = _Noise.of(labels[known], fitted, systems[known], groups[known], len(parts))
    unit = float(np.sqrt(noise.common / _variance(offsets[known]).mean()))

    shifts = _draw_shifts(parts, noise, unit, rng)
    shifts += rng.standard_t(noise.groups, (DRAWS, 1)) * noise.of_groups / _variance(offsets[known]).mean()
    totals, variances = [], []
    for part, own, dispersion in zip(parts, shifts.T, noise.dispersions, strict=True):
        latent = part.others + own[:, None]
        variance = dispersion * _variance(latent).mean(1)
        guessed = part.unlabelled * expit(latent).mean(1) + rng.normal(0, np.sqrt(part.unlabelled * variance))
        totals.append(part.total + guessed.clip(0, part.unlabelled))
        variances.append(variance.mean())
    rows = np.bincount(systems).astype(float)
    return SystemMeans(np.transpose(totals) / rows, np.array(variances), rows - np.bincount(systems, known), rows)


def win_rates(predictions: Array, labels: Array, sides: Indices, groups: Indices, seed: int) -> SystemMeans:
    """For pairs of systems, `sides` [rows, 2], of which a label says how far the second one wins."""
    predictions, labels = np.r_[1 - predictions, predictions], np.r_[1 - labels, labels]
    apart = system_means(predictions, labels, sides.T.ravel(), np.tile(groups, 2), seed)
    # One system's luck is its opponents' loss, so the draws are put in an order that has that correlation.
    meetings = np.zeros((len(apart.rows), len(apart.rows)))
    np.add.at(meetings, tuple(sides.T), 1)
    covariance = np.diag(apart.rows + 1e-9) - meetings - meetings.T
    normal = np.random.default_rng(seed).multivariate_normal(0 * apart.rows, covariance, DRAWS, check_valid="ignore")
    draws = np.take_along_axis(np.sort(apart.draws, axis=0), normal.argsort(0).argsort(0), axis=0)
    draws -= np.average(draws, axis=1, weights=apart.rows)[:, None] - 0.5
    return SystemMeans(draws.clip(0, 1), apart.noise, apart.unlabelled, apart.rows)


def _variance(latent: Array) -> Array:
    return expit(latent) * expit(-latent)


def _binned(values: Array) -> Array:
    return values if 0 < len(values) <= BINS else np.quantile(np.r_[values, 0][: len(values) or 1], _BIN_MIDDLES)


_BIN_MIDDLES = (np.arange(BINS) + 0.5) / BINS


class _System(NamedTuple):
    labelled: int
    total: float  # of the labels
    seen: Array  # the labelled rows' offsets, binned
    unlabelled: int
    others: Array
    peak: float  # the shift that suits the labels best

    @classmethod
    def of(cls, offsets: Array, labels: Array) -> Self:
        known = ~np.isnan(labels)
        count, total, seen = int(known.sum()), float(labels[known].sum()), _binned(offsets[known])
        peak = brentq(lambda shift: total - count * expit(seen + shift).mean() - shift / FURTHEST**2, -40, 40)
        return cls(count, total, seen, len(labels) - count, _binned(offsets[~known]), peak)

    def deviance(self, shifts: Array) -> Array:
        """Twice the quasi-binomial log-likelihood that these shifts lose against the best of them."""
        height = self.total * shifts - self.labelled * np.logaddexp(0, self.seen + shifts[:, None]).mean(1)
        return 2 * (height.max() - height)


class _Noise(NamedTuple):
    """A dispersion is a label's variance over that of a yes or no with the same mean."""

    common: float
    dispersions: Array  # [systems]
    freedom: Array  # [systems], of those
    clustering: float  # by how much related rows of one system raise the variance of its mean
    of_groups: float  # the deviation that groups which span systems add to every mean
    groups: int

    @classmethod
    def of(cls, labels: Array, fitted: Array, systems: Indices, groups: Indices, count: int) -> Self:
        errors, spreads = labels - fitted, fitted * (1 - fitted)
        cells = pd.Series(errors).groupby([systems, groups]).sum()
        by_cell, by_group = (cells**2).sum(), cells.groupby(level=1).sum() ** 2
        related = by_cell / max(errors @ errors, 1e-12), np.sqrt(max(by_group.sum() - by_cell, 0)) / len(labels)
        clustering = max(related[0], 1), related[1], max(len(by_group) - 1, 1)
        if np.isin(labels, (0, 1)).all():
            return cls(1.0, np.ones(count), np.full(count, 1e6), *clustering)
        rows, squares, room = (np.bincount(systems, part, count) for part in (None, errors**2, spreads))
        own = (rows - 1).clip(min=0)  # degrees of freedom
        # Labels that all agree with the predictions have only missed the errors, so one of the smallest step is added.
        step = min(np.diff(np.unique(np.r_[labels, 0, 1])).min(), 0.25) if own.any() else 0.25
        common = min((squares.sum() + step**2) / room.sum() * len(labels) / max(own.sum(), 1), 1.0)
        dispersions = (squares * rows / room.clip(min=1e-12) + NOISE_ROWS * common) / (own + NOISE_ROWS)
        return cls(common, dispersions, np.minimum(own + NOISE_ROWS, max(own.sum(), 1)), *clustering)


def _grid(centre: float, scale: float, points: int) -> tuple[Array, Array]:
    """Dense within a few `scale`s of the centre, and sparse far off: its points, and the edges of their cells."""
    edges = centre + scale * np.sinh(np.linspace(-1, 1, points + 1) * np.arcsinh(FURTHEST / scale))
    return (edges[1:] + edges[:-1]) / 2, edges


def _draw_shifts(parts: list[_System], noise: _Noise, unit: float, rng: np.random.Generator) -> Array:
    """[draws, systems]"""
    counts, peaks = np.array([(part.labelled, part.peak) for part in parts]).T
    centres, centre_edges = _grid(float(np.median(peaks[counts > 0])), unit / np.sqrt(counts.sum()), 41)
    normal = np.linspace(-2.5, 2.5, 11)
    widths = unit * WIDTH_MEDIAN * np.exp(WIDTH_LOG_DEVIATION * normal)
    if np.count_nonzero(counts) == 1:  # then the centre is that system's shift
        widths = widths / 20
    # Jeffreys's prior for the centre, which keeps labels that are all at one end from proving certainty.
    seen = np.concatenate([part.seen for part in parts if part.labelled])
    jeffreys = np.sqrt(_variance(_binned(seen) + centres[:, None]).mean(1))
    log_weights = np.log(np.diff(centre_edges) * jeffreys)[:, None] - normal**2 / 2
    posteriors = {}
    for number in np.flatnonzero(counts):
        part, freedom = parts[number], noise.freedom[number]
        points, edges = _grid(part.peak, unit / np.sqrt(part.labelled), 81)
        misfit = part.deviance(points) / (OVERLAP * noise.dispersions[number] * noise.clustering)
        prior = np.diff(np.arctan((edges - centres[:, None, None]) / widths[:, None]))
        joint = (prior * np.exp(-(freedom + 1) / 2 * np.log1p(misfit / freedom))).clip(min=1e-300)
        log_weights += np.log(joint.sum(-1))
        posteriors[number] = edges, (joint.cumsum(-1) / joint.sum(-1, keepdims=True)).reshape(-1, len(points))

    drawn = rng.choice(log_weights.size, DRAWS, p=softmax(log_weights).ravel())
    # Nothing shows that a system without labels is like the others.
    centre, width = centres[drawn // len(widths)], widths[drawn % len(widths)].clip(min=unit)
    shifts = centre[:, None] + width[:, None] * rng.standard_t(4, (DRAWS, len(parts)))
    for number, (edges, shares) in posteriors.items():
        cells = (shares[drawn, :-1] < rng.random((DRAWS, 1))).sum(1)
        shifts[:, number] = rng.uniform(edges[cells], edges[cells + 1])
    return shifts
