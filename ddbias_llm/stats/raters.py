"""Several raters: which of them cannot be trusted, the others' offsets, and the labels net of those."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import numpy as np
from scipy.special import betaln, ndtr, softmax

from ddbias_llm.learner import Array, Flags, Indices
from ddbias_llm.variance import ROUNDING, centred

# Offsets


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


@dataclass(frozen=True)
class RaterOffsets:
    """The raters' offsets and the labels net of them. All numbers are in the labels' units."""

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

        rating = the row's true label + the rater's offset + noise

    The offsets are normal and sum to zero, so a true label is what the average rater would give. Their spread is
    learned, as for any random effect (Searle, Casella and McCulloch, Variance Components, 1992). Two things show an
    offset: the differences between ratings of one row, and those between rows of one system. A model of the systems'
    means sees the second for itself, and knows the judge's scores besides. So the labels are corrected by the first
    alone, and what stays unknown is handed on as loadings.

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
    """What ratings say of the offsets x, whose log-likelihood is `pull @ x - x @ precision @ x / 2`."""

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

    def plus(self, other: _Evidence) -> _Evidence:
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


# Suspect raters

Fault = Literal["reversed", "random", "constant"]

FALSE_ALARMS = 0.03  # Each test's limit on the p-value is this, shared out among the raters.
CLEAR = 0.025  # the p-value at which the judge settles a contradiction, or the other raters vouch for one
SUSPECT_SHARE = 1 / 3  # A suspect has less than this share of the others' correlation.
MIN_ROWS = 4  # for a correlation
MIN_ROWS_FOR_JUDGE = 15  # Among fewer, an honest rater goes against the judge by chance too often.
NORMAL_KURTOSIS = 3
LEAST_UNEXPLAINED = 0.6  # the share of variance that the others' correlation is taken to leave

# A tie-breaker has this share of their rows where the others differ by more than this quantile of their usual gap.
TIE_SHARE = 0.5
TIE_QUANTILE = 0.9


class Suspicion(NamedTuple):
    """What speaks against a rater. Of several, the least is the clearest."""

    p_value: float
    rater: int
    fault: Fault
    witness: Literal["raters", "judge"]


@dataclass(frozen=True)
class RaterChecks:
    """The raters whose ratings cannot count as the others' do."""

    suspects: Mapping[int, Suspicion]  # by rater
    breaks_ties: Flags  # [raters]; whether a rater is called only where the others disagree
    contradiction: tuple[int, int] | None  # two raters who order rows in opposite ways, where neither can be blamed

    @property
    def is_suspect(self) -> Flags:
        return np.isin(np.arange(len(self.breaks_ties)), list(self.suspects))


def check_raters(ratings: Array, scores: Array, strata: Indices) -> RaterChecks:
    """Find the raters whose labels cannot be used: those with the scale reversed, at random, or all the same.

    A rater is held to what the other raters achieve, never to a fixed standard, since honest raters agree closely on
    some tasks and hardly at all on others. A suspect's correlation with a witness lies far below the others', and by
    more than chance allows among so many raters (Bonferroni). The witness is the other ratings of the same rows, or
    else the judge. The clearest suspect is set aside first, and the rest are then checked without them.

    `ratings` [rows, raters] and the judge's `scores` may hold NaN. The judge is heard only within `strata`, so that its
    bias for a system is not held against that system's rater.
    """
    is_labelled = np.isfinite(ratings).any(1)
    scores = centred(scores, strata)[is_labelled]
    ratings, strata = ratings[is_labelled], strata[is_labelled]
    breaks_ties = _find_tie_breakers(ratings)
    ratings[:, breaks_ties] = np.nan  # On the hardest rows alone, an honest rater agrees with nobody.

    limit = FALSE_ALARMS / max(np.isfinite(ratings).any(0).sum(), 1)
    suspects: dict[int, Suspicion] = {}
    while True:
        panel = _Panel(ratings, scores, strata)
        contradiction = panel.contradiction(limit)
        found = [suspicion for suspicion in panel.suspicions() if suspicion.p_value < limit]
        if contradiction and not found:
            found = [suspicion for suspicion in map(panel.against_judge, contradiction) if suspicion.p_value < CLEAR]
        if not found:
            return RaterChecks(suspects, breaks_ties, contradiction)
        clearest = min(found)
        suspects[clearest.rater] = clearest
        ratings[:, clearest.rater] = np.nan


def _find_tie_breakers(ratings: Array) -> Flags:
    """Mark the raters who mostly give a third rating where the first two differ unusually much."""
    has_rated = np.isfinite(ratings)
    counts = has_rated.sum(1)
    gaps = np.nanmax(ratings, axis=1, initial=-np.inf) - np.nanmin(ratings, axis=1, initial=np.inf)
    breaks_ties = np.zeros(ratings.shape[1], bool)
    for rater, is_theirs in enumerate(has_rated.T):
        as_third = is_theirs & (counts > 2)
        usual_gaps = gaps[~is_theirs & (counts > 1)]
        if 2 * as_third.sum() >= is_theirs.sum() > 0 and len(usual_gaps) >= MIN_ROWS:
            others = np.delete(ratings[as_third], rater, axis=1)
            their_gaps = np.nanmax(others, axis=1) - np.nanmin(others, axis=1)
            breaks_ties[rater] = np.mean(their_gaps > np.quantile(usual_gaps, TIE_QUANTILE) + ROUNDING) >= TIE_SHARE
    return breaks_ties


class _Correlation(NamedTuple):
    value: float = 0.0
    variance: float = np.inf  # of its estimate, at most

    @property
    def chance_if_unrelated(self) -> float:
        """The p-value of so high a correlation."""
        return float(ndtr(-self.value / np.sqrt(self.variance)))


def _correlation(ratings: Array, witness: Array, witness_noise: float = 0.0) -> _Correlation:
    """Correlate ratings with a witness, to whose variance `witness_noise` is added. Constant ratings give zero."""
    if len(ratings) < MIN_ROWS or witness.std() < ROUNDING:
        return _Correlation()
    deviations = witness - witness.mean()
    variance = _variance_of_correlation(deviations)
    if ratings.std() < ROUNDING:
        return _Correlation(0.0, variance)
    products = (ratings - ratings.mean()) / ratings.std() * deviations / np.sqrt(witness.var() + witness_noise)
    return _Correlation(float(products.mean()), max(variance, products.var(ddof=1) / len(products)))


def _variance_of_correlation(deviations: Array) -> float:
    """Return the variance of a correlation with a witness that has these deviations from its mean.

    Where a few rows hold all the variance, as rare failures do, a correlation rests on those few.
    """
    squares = deviations**2
    kurtosis = np.mean(squares**2) / np.mean(squares) ** 2
    return float(max(kurtosis / NORMAL_KURTOSIS, 1) / (len(deviations) - 1))


def _shortfall(own: _Correlation, expected: _Correlation) -> tuple[float, Fault]:
    """Return the p-value of a correlation so far below the expected one, and the fault that it looks like."""
    if expected.value <= 0 or own.value >= SUSPECT_SHARE * expected.value:
        return 1.0, "random"
    # A high correlation is estimated more closely, but a perfect one in a few rows may be luck.
    unexplained = max(1 - expected.value**2, LEAST_UNEXPLAINED)
    deviation = np.sqrt(own.variance + unexplained * expected.variance)
    p_value = float(ndtr((own.value - expected.value) / deviation))
    return p_value, "reversed" if 1 - own.chance_if_unrelated < CLEAR else "random"


class _Panel:
    """The ratings that are still trusted, as a list: each has its row, its rater and its value."""

    def __init__(self, ratings: Array, scores: Array, strata: Indices) -> None:
        self._rows, self._raters = np.nonzero(np.isfinite(ratings))
        self._values = ratings[self._rows, self._raters]
        self._deviations = centred(self._values, self._raters)  # from each rater's own mean
        self._scores, self._strata = scores[self._rows], strata[self._rows]
        self._row_count = len(ratings)
        raters = np.unique(self._raters).tolist()
        self._compared = {rater: self._compare(rater) for rater in raters} if len(raters) > 1 else {}

    def suspicions(self) -> Iterator[Suspicion]:
        """Give the clearest suspicion against each rater."""
        for rater, (own, expected) in self._compared.items():
            found = [self._for_constancy(rater)]
            if own.chance_if_unrelated > CLEAR:
                found.append(self.against_judge(rater))
            p_value, fault = _shortfall(own, expected)
            found.append(Suspicion(p_value, rater, fault, "raters"))
            clearest = min(found)
            is_constant = np.ptp(self._values[self._raters == rater]) == 0
            yield clearest._replace(fault="constant") if is_constant else clearest

    def contradiction(self, limit: float) -> tuple[int, int] | None:
        """Return the rater who most clearly goes against the others, if any does, and the one most opposed to them."""
        chances = {rater: 1 - own.chance_if_unrelated for rater, (own, _) in self._compared.items()}
        if min(chances.values(), default=1) >= limit:
            return None
        rater = min(chances, key=chances.__getitem__)
        is_theirs = self._raters == rater
        by_row = np.zeros(self._row_count)
        by_row[self._rows[is_theirs]] = self._deviations[is_theirs]
        products = by_row[self._rows] * self._deviations
        opponent = int(np.argmin(np.bincount(self._raters, products)))
        return (min(rater, opponent), max(rater, opponent)) if opponent != rater else None

    def against_judge(self, rater: int) -> Suspicion:
        """Compare how the rater and the others follow the judge.

        The judge may be blind on some systems. So where nobody else rated the rater's, only a reversal counts.
        """
        is_scored = np.isfinite(self._scores)
        is_theirs, is_others = is_scored & (self._raters == rater), is_scored & (self._raters != rater)
        if is_theirs.sum() < MIN_ROWS_FOR_JUDGE:
            return Suspicion(1.0, rater, "random", "judge")
        in_common = np.isin(self._strata, np.intersect1d(self._strata[is_theirs], self._strata[is_others]))
        own = self._with_judge(is_theirs & in_common)
        p_value, fault = _shortfall(own, self._with_judge(is_others & in_common))
        suspicion = Suspicion(p_value, rater, fault, "judge")
        if self._with_judge(is_others).chance_if_unrelated < CLEAR:
            reversal = Suspicion(1 - self._with_judge(is_theirs).chance_if_unrelated, rater, "reversed", "judge")
            return min(suspicion, reversal)
        return suspicion

    def _with_judge(self, chosen: Flags) -> _Correlation:
        """Correlate the chosen ratings with the judge's scores.

        Where the judge's scores seldom stand out, the chosen rows may have none that do, and then show little.
        """
        found = _correlation(self._deviations[chosen], self._scores[chosen])
        if np.isinf(found.variance):
            return found
        scores = self._scores[np.isfinite(self._scores)]
        variance = _variance_of_correlation(scores - scores.mean()) * (len(scores) - 1) / (chosen.sum() - 1)
        return found._replace(variance=max(found.variance, variance))

    def _compare(self, rater: int) -> tuple[_Correlation, _Correlation]:
        """Return the rater's correlation with another rating of the same row, and what the others' would suggest."""
        is_theirs = self._raters == rater
        rows, values = self._rows[~is_theirs], self._values[~is_theirs]
        counts = np.bincount(rows, minlength=self._row_count)
        means = np.bincount(rows, values, self._row_count) / counts.clip(1)
        variances = np.bincount(rows, (values - means[rows]) ** 2, self._row_count) / counts.clip(1)

        is_shared = is_theirs & (counts[self._rows] > 0)
        shared = self._rows[is_shared]
        if len(shared) < MIN_ROWS:
            return _Correlation(), _Correlation()
        own = _correlation(self._values[is_shared], means[shared], variances[shared].mean())

        among_others = np.flatnonzero(counts > 1)
        if len(among_others) < MIN_ROWS or means[among_others].std() < ROUNDING:
            return own, _Correlation()
        noise = np.mean(variances[among_others] * counts[among_others] / (counts[among_others] - 1))
        # On rows that are much alike, even an honest rater has a low correlation.
        total = min(means[part].var() + variances[part].mean() for part in (among_others, shared))
        variance = _variance_of_correlation(means[among_others] - means[among_others].mean())
        return own, _Correlation(float(1 - noise / max(total, ROUNDING)), variance)

    def _for_constancy(self, rater: int) -> Suspicion:
        """Test a rater who always gives one value, after Fisher, by how often others give it in each stratum."""
        is_theirs = self._raters == rater
        values = self._values[is_theirs]
        if np.ptp(values) > 0:
            return Suspicion(1.0, rater, "constant", "raters")
        agrees = ~is_theirs & (self._values == values[0])
        differs = ~is_theirs & ~agrees
        if len(self._compared) > 2:  # One other rater is not enough, since that one may have the scale reversed.
            differs &= self._raters != np.bincount(self._raters, differs).argmax()
        stands_alone = is_theirs & ~np.isin(self._rows, self._rows[agrees])
        alone, same, other = (np.bincount(self._strata, flags) for flags in (stands_alone, agrees, differs))
        tested = other > 0
        log_chances = betaln(same[tested] + 1 + alone[tested], other[tested]) - betaln(same[tested] + 1, other[tested])
        return Suspicion(float(np.exp(log_chances.sum())), rater, "constant", "raters")
