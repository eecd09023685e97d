"""Which raters' labels cannot be used: those with the scale reversed, at random, or all the same.

A rater is held to what the other raters achieve, never to a fixed standard, since honest raters agree closely on some
tasks and hardly at all on others. A suspect's correlation with a witness lies far below the others', and by more than
chance allows among so many raters (Bonferroni). The witness is the other ratings of the same rows, or else the judge.
The clearest suspect is set aside first, and the rest are then checked without them.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from scipy.special import betaln, ndtr

from ddbias_llm.core.learner import Array, Flags, Indices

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
ROUNDING = 1e-9


class Suspicion(NamedTuple):
    p_value: float
    rater: int
    fault: Fault
    witness: Literal["raters", "judge"]


@dataclass(frozen=True)
class RaterChecks:
    suspects: Mapping[int, Suspicion]  # by rater
    breaks_ties: Flags  # [raters]; whether a rater is called only where the others disagree
    contradiction: tuple[int, int] | None  # two raters who order rows in opposite ways, where neither can be blamed

    @property
    def is_suspect(self) -> Flags:
        return np.isin(np.arange(len(self.breaks_ties)), list(self.suspects))


def check_raters(ratings: Array, scores: Array, strata: Indices) -> RaterChecks:
    """Check `ratings` [rows, raters] against each other, and against a judge's `scores`. Both may hold NaN.

    The judge is heard only within `strata`, so that its bias for a system is not held against that system's rater.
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


def centred(values: Array, strata: Indices) -> Array:
    """Take from each value the mean of its stratum."""
    counts = np.bincount(strata, np.isfinite(values))
    return values - (np.bincount(strata, np.nan_to_num(values)) / counts.clip(1))[strata]


def _find_tie_breakers(ratings: Array) -> Flags:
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
    """Where a few rows hold all the variance, as rare failures do, a correlation rests on those few."""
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
        """Where the judge's scores seldom stand out, the chosen rows may have none that do, and then show little."""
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
