"""Whether a later sheet is so unlike the audited one that the fit needs new labels.

Each measure of a row is compared between the two sheets by a t-test with clusters as its units, and the tests share one
chance of a false alarm, after Bonferroni. Without labels this sees only the scores and the texts, so it misses a judge
that is wrong in a new way and keeps both.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtr

from ddbias_llm.auditing.analyses.base import Result, Settings
from ddbias_llm.auditing.findings import Finding
from ddbias_llm.auditing.scored import ScoredRows
from ddbias_llm.core.learner import Array, Indices
from ddbias_llm.core.mean import standard_error

FALSE_ALARMS = 0.5  # The chance of any false alarm is this share of 1 - level.
# That chance is shared out so among the measures. All traits of style have one share together, as have all systems.
SHARES = {
    "mean score": 8,
    "spread": 2,
    "length": 2,
    "slope on length": 1,
    "style": 2,
    "signed error": 4,
    "error": 4,
    "system's score": 2,
}
LEAST_MOVE = 0.2  # in deviations of one row. Large sheets would prove smaller moves, which do no harm.
ROUNDING = 1e-9
MORE_FAR_TEXTS = 0.5  # A rise by this much in the share of far texts is drift.
MORE_UNSCORED_ROWS = 0.2  # So is this in the share of rows without a score.
MIN_ROWS = 5


@dataclass(frozen=True, kw_only=True)
class DriftResult(Result):
    drifted: bool
    finding: Finding


def find_drift(audited: ScoredRows, settings: Settings, later: ScoredRows) -> DriftResult:
    changes = list(_changes(audited, later, settings.level))
    if changes:
        return DriftResult(drifted=True, finding=Finding.of("drift", changes=changes))
    if len(later) < MIN_ROWS:
        return DriftResult(drifted=False, finding=Finding.of("too few rows for drift", enough=MIN_ROWS))
    return DriftResult(drifted=False, finding=Finding.of("no drift", rows=len(later)))


def _changes(audited: ScoredRows, later: ScoredRows, level: float) -> Iterator[Finding]:
    if _unscored_share(later) > _unscored_share(audited) + MORE_UNSCORED_ROWS:
        yield Finding.of("many unscored", share=_unscored_share(later))

    comparisons = list(_comparisons(audited, later)) if len(later) >= MIN_ROWS else []
    all_shares = sum(comparison.share for comparison in comparisons)
    for comparison in comparisons:
        if comparison.shows_a_move(FALSE_ALARMS * (1 - level) * comparison.share / all_shares):
            yield comparison.finding()

    if strangers := [name for name in later.system_names if name not in audited.system_names]:
        yield Finding.of("new systems", systems=strangers)
    if len(later) and later.is_far.mean() > audited.is_far.mean() + MORE_FAR_TEXTS:
        yield Finding.of("far texts")


def _unscored_share(rows: ScoredRows) -> float:
    return rows.unscored_count / (rows.unscored_count + len(rows))


class _Sample(NamedTuple):
    """A measure of those rows of one sheet that have it."""

    values: Array
    clusters: Indices


class _Comparison(NamedTuple):
    measure: str
    subject: Any  # the trait or the system, for a measure that has several
    share: float  # of the false alarms
    before: _Sample
    after: _Sample

    def shows_a_move(self, p_value_limit: float) -> bool:
        before, after = self.before.values, self.after.values
        if min(len(before), len(after)) < MIN_ROWS:
            return False
        move = after.mean() - before.mean()
        if self.measure == "error" and move < 0:  # A smaller error needs no new labels.
            return False
        row_deviation = np.sqrt((before.var() + after.var()) / 2)
        if abs(move) <= LEAST_MOVE * row_deviation + ROUNDING:
            return False

        errors, freedoms = zip(standard_error(*self.before), standard_error(*self.after), strict=True)
        # A small sheet may lack the rare values that the other has, so each gets at least the common spread.
        least_errors = np.r_[before, after].std() / np.sqrt([len(before), len(after)])
        error_of_move = np.hypot(*np.maximum(errors, least_errors))
        return bool(2 * stdtr(min(freedoms), -abs(move) / error_of_move) <= p_value_limit)

    def finding(self) -> Finding:
        before, after = self.before.values.mean(), self.after.values.mean()
        return Finding.of("move", measure=self.measure, subject=self.subject, before=before, after=after)


def _comparisons(audited: ScoredRows, later: ScoredRows) -> Iterator[_Comparison]:
    def compare(measure: str, values_of: Callable[..., Array], subject: Any = None, among: int = 1) -> _Comparison:
        samples = []
        for rows in (audited, later):
            values = values_of(rows) if subject is None else values_of(rows, subject)
            known = np.isfinite(values)
            samples.append(_Sample(values[known], rows.clusters[known]))
        return _Comparison(measure, subject, SHARES[measure] / among, *samples)

    yield compare("mean score", lambda rows: rows.scores)
    yield compare("spread", lambda rows: np.abs(_centred(rows.scores)))
    yield compare("length", lambda rows: _trait(rows, "length"))
    yield compare("slope on length", lambda rows: _standardised(rows.scores) * _standardised(_trait(rows, "length")))
    for trait in audited.text_traits.columns.drop("length"):
        yield compare("style", _trait, trait, among=audited.text_traits.shape[1])

    if len(later.labelled) >= MIN_ROWS:
        yield compare("signed error", lambda rows: rows.labels - rows.corrected)
        yield compare("error", lambda rows: np.abs(rows.labels - rows.corrected))

    if audited.layout.systems_have_scores and len(audited.system_names) > 1:
        shared = [name for name in audited.system_names if name in later.system_names]
        for name in shared:
            yield compare("system's score", _scores_of_system, name, among=len(shared))


def _trait(rows: ScoredRows, name: str) -> Array:
    return rows.text_traits[name].to_numpy(float)


def _scores_of_system(rows: ScoredRows, name: Any) -> Array:
    return np.where(rows.systems[:, 0] == list(rows.system_names).index(name), rows.scores, np.nan)


def _centred(values: Array) -> Array:
    known = values[np.isfinite(values)]
    return values - known.mean() if len(known) else values


def _standardised(values: Array) -> Array:
    known = values[np.isfinite(values)]
    deviation = known.std(ddof=1) if len(known) > 1 else 0
    return _centred(values) / (deviation or 1)
