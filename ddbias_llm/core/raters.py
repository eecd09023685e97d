"""Raters' offsets, and the labels net of them.

    rating = the row's true label + the rater's offset + noise

The offsets are normal and sum to zero, so a true label is what the average rater would give. Their spread is learned,
as for any random effect (Searle, Casella and McCulloch, Variance Components, 1992). Two things show an offset: the
differences between ratings of one row, and those between rows of one system. A model of the systems' means sees the
second for itself, and knows the judge's scores besides. So the labels are corrected by the first alone, and what stays
unknown is handed on as loadings.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy.special import softmax

from ddbias_llm.core.learner import Array, Flags, Indices
from ddbias_llm.core.rater_checks import RaterChecks, check_raters

# The prior of the offsets' spread is log-normal on a grid. Spreads are shares of the labels' range. It is wide,
# because two or three raters say little of their spread, and an offset that is shrunk too far passes for a system's.
SPREADS = np.geomspace(0.005, 0.7, 40)
MEDIAN_SPREAD = 0.25
SPREAD_LOG_DEVIATION = 0.7

# The prior of a noise's variance counts as so many rows, which show this share of the ratings' variance.
NOISE_PRIOR_ROWS = 3
NOISE_PRIOR_SHARE = 0.25
LEAST_DEVIATION = 0.05  # of the ratings, as a share of the range

# An occasional rater has fewer labels than this, and less than this share of the busiest rater's.
OCCASIONAL_LABELS = 5
OCCASIONAL_SHARE = 0.1

SPARE_FACTORS = 8  # are kept beyond one for each system
SYSTEM_EMPHASIS = 100  # In choosing factors, moving a system's mean counts so much more than scattering its rows.
NEGLIGIBLE_LOADING = 1e-4  # as a share of the range
ROUNDING = 1e-9


@dataclass(frozen=True)
class RaterOffsets:
    """All numbers are in the labels' units."""

    labels: Array  # [rows], net of the offsets that shared rows show, and NaN where there is no rating
    loadings: Array  # [rows, factors]; what stays unknown adds these times standard normal numbers to the labels
    means: Array  # [raters], given all the evidence; NaN for a rater who has no offset
    deviations: Array  # [raters], of their posterior
    system_doubts: Array  # [systems], the deviation that the offsets leave in a system's lead over the others


def assess_raters(
    ratings: Array, scores: Array, systems: Indices, strata: Indices, label_range: tuple[float, float]
) -> tuple[RaterChecks, RaterOffsets]:
    """Check the raters, and estimate the offsets without the suspects' ratings.

    A tie-breaker has no offset: that rater sees only contested rows, which do not show how they would rate the rest.
    An occasional rater has one, but is no part of the average rater, since a few labels would then move all the others.
    """
    checks = check_raters(ratings, scores, strata)
    trusted = np.where(checks.is_suspect, np.nan, ratings) if checks.suspects else ratings
    counts = np.isfinite(trusted).sum(0)
    is_occasional = counts < min(OCCASIONAL_LABELS, OCCASIONAL_SHARE * counts.max(initial=0))
    low, high = label_range
    return checks, estimate_offsets(trusted, systems, high - low, ~checks.breaks_ties, is_occasional)


def estimate_offsets(
    ratings: Array, systems: Indices, label_span: float, has_offset: Flags, is_occasional: Flags | bool = False
) -> RaterOffsets:
    """Estimate the raters' offsets, and take them out of the labels.

    Parameters
    ----------
    ratings
        An array [rows, raters], which is NaN where a rater gave none.
    systems
        Codes [rows, sides]. Of two sides, a high rating favours the second.
    label_span
        The width of the labels' range.
    has_offset
        Which raters have an offset. The others' ratings count as they are.
    is_occasional
        Which raters are left out of the average rater, from whom the offsets are measured.
    """
    labelled = np.flatnonzero(np.isfinite(ratings).any(1))
    given = ratings[labelled]
    labels = np.full(len(ratings), np.nan)
    labels[labelled] = np.nansum(given, axis=1) / np.isfinite(given).sum(1)
    has_offset = has_offset & np.isfinite(given).any(0)
    means, deviations = np.where(has_offset, 0.0, np.nan), np.where(has_offset, 0.0, np.nan)
    system_count = systems.max(initial=0) + 1
    if has_offset.sum() < 2:
        return RaterOffsets(labels, np.zeros((len(ratings), 0)), means, deviations, np.zeros(system_count))

    is_regular = np.logical_not(is_occasional) & has_offset
    in_average = (is_regular if is_regular.any() else has_offset)[has_offset]
    average = in_average / in_average.sum()

    # A row's label holds this share of each offset, beyond what the average rater's label would hold.
    shares = np.isfinite(given[:, has_offset]) / np.isfinite(given).sum(1, keepdims=True)
    shares -= shares.sum(1, keepdims=True) * average
    shares[np.abs(shares) < ROUNDING] = 0
    design = _system_design(systems[labelled], system_count)

    variance = max(float(np.nanvar(given)), (LEAST_DEVIATION * label_span) ** 2)
    within_rows = _Evidence.within_rows(given[:, has_offset], variance)
    both = within_rows.plus(_Evidence.between_rows(labels[labelled], shares, design, variance))
    spreads = SPREADS * label_span
    spread_weights = both.weigh(spreads)

    shared_means, shared_root = within_rows.posterior(spreads, spread_weights)
    labels[labelled] -= shares @ shared_means
    factors = _main_factors(shares @ shared_root, design, NEGLIGIBLE_LOADING * label_span)
    loadings = np.zeros((len(ratings), factors.shape[1]))
    loadings[labelled] = factors

    offsets, root = both.posterior(spreads, spread_weights)
    means[has_offset] = offsets - average @ offsets
    deviations[has_offset] = np.linalg.norm(root - average @ root, axis=1)
    return RaterOffsets(labels, loadings, means, deviations, _system_doubts(shares @ root, design))


class _Evidence(NamedTuple):
    """The log-likelihood of the offsets x is `pull @ x - x @ precision @ x / 2`."""

    precision: Array
    pull: Array

    @classmethod
    def within_rows(cls, ratings: Array, variance: float) -> Self:
        """Compare each rating with the mean of its row."""
        shared = ratings[np.isfinite(ratings).sum(1) > 1]
        has_rated = np.isfinite(shared).astype(float)
        counts = has_rated.sum(1, keepdims=True)
        gaps = np.nan_to_num(shared - np.nansum(shared, axis=1, keepdims=True) / counts)
        gram = np.diag(has_rated.sum(0)) - has_rated.T @ (has_rated / counts)
        return cls._scaled(gram, gaps.sum(0), np.sum(gaps**2), np.sum(counts - 1), variance)

    @classmethod
    def between_rows(cls, labels: Array, shares: Array, design: Array, variance: float) -> Self:
        """Compare each label with what its systems explain."""
        basis = _orthonormal(np.column_stack([np.ones(len(design)), design]))
        gaps = labels - basis @ (basis.T @ labels)
        share_gaps = shares - basis @ (basis.T @ shares)
        freedom = len(labels) - basis.shape[1]
        return cls._scaled(share_gaps.T @ share_gaps, share_gaps.T @ gaps, np.sum(gaps**2), freedom, variance)

    @classmethod
    def _scaled(cls, gram: Array, products: Array, squares: float, freedom: float, variance: float) -> Self:
        """Divide a least-squares problem by the posterior mean of its noise's variance."""
        values, vectors = np.linalg.eigh(gram)
        is_seen = values > ROUNDING * max(values.max(), 1)
        explained = np.sum((products @ vectors[:, is_seen]) ** 2 / values[is_seen])
        residual_squares = max(squares - explained, 0) + NOISE_PRIOR_ROWS * NOISE_PRIOR_SHARE * variance
        noise = residual_squares / (freedom - is_seen.sum() + NOISE_PRIOR_ROWS - 2)
        return cls(gram / noise, products / noise)

    def plus(self, other: "_Evidence") -> "_Evidence":
        return _Evidence(self.precision + other.precision, self.pull + other.pull)

    def weigh(self, spreads: Array) -> Array:
        """Return the posterior probability of each spread."""
        _, pulls, variances = self._along_axes(spreads)
        log_evidence = (np.log(variances / spreads[:, None] ** 2) + variances * pulls**2).sum(1) / 2
        log_prior = -((np.log(SPREADS / MEDIAN_SPREAD) / SPREAD_LOG_DEVIATION) ** 2) / 2
        return softmax(log_evidence + log_prior)

    def posterior(self, spreads: Array, weights: Array) -> tuple[Array, Array]:
        """Return the offsets' mean, and a matrix that gives their covariance when multiplied by its transpose."""
        axes, pulls, variances = self._along_axes(spreads)
        means_by_spread = variances * pulls
        mean = weights @ means_by_spread
        within_spreads = np.diag(np.sqrt(weights @ variances))
        between_spreads = (means_by_spread - mean).T * np.sqrt(weights)
        root = axes @ np.hstack([within_spreads, between_spreads])
        return axes @ mean, root

    def _along_axes(self, spreads: Array) -> tuple[Array, Array, Array]:
        """Return the precision's axes, the pull along each, and the posterior's variances [spreads, axes]."""
        precisions, axes = np.linalg.eigh(self.precision)
        return axes, self.pull @ axes, 1 / (precisions.clip(0) + spreads[:, None] ** -2)


def _system_design(systems: Indices, count: int) -> Array:
    """Give each row 1 for the system that a high label favours, and -1 for its opponent if it has one."""
    rows = np.arange(len(systems))
    design = np.zeros((len(systems), count))
    design[rows, systems[:, -1]] = 1
    design[rows[:, None], systems[:, :-1]] -= 1
    return design


def _orthonormal(columns: Array) -> Array:
    """Return an orthonormal basis for the span of some columns."""
    values, vectors = np.linalg.eigh(columns.T @ columns)
    is_spanned = values > ROUNDING * values.max()
    return columns @ (vectors[:, is_spanned] / np.sqrt(values[is_spanned]))


def _main_factors(loadings: Array, design: Array, negligible: float) -> Array:
    """Rotate the factors, and keep those that move the systems' means most. The rest pass for noise in the labels."""
    on_systems = _orthonormal(np.column_stack([np.ones(len(design)), design])).T @ loadings
    _, axes = np.linalg.eigh(loadings.T @ loadings + SYSTEM_EMPHASIS * on_systems.T @ on_systems)
    main = loadings @ axes[:, ::-1][:, : design.shape[1] + SPARE_FACTORS]
    return main[:, np.abs(main).max(0) > negligible]


def _system_doubts(loadings: Array, design: Array) -> Array:
    """Return the deviation that the factors give to each system's mean, less the mean of the other systems' means."""
    counts = np.abs(design).sum(0)
    has_labels = counts > 0
    doubts = np.zeros(len(counts))
    if (compared := has_labels.sum()) > 1:
        on_means = design.T[has_labels] @ loadings / counts[has_labels, None]
        doubts[has_labels] = np.linalg.norm(on_means - on_means.mean(0), axis=1) * compared / (compared - 1)
    return doubts
