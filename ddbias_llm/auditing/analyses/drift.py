"""Whether a later sheet is so unlike the audited one that the fit needs new labels.

Each measure of a row is compared between the two sheets by a t-test with clusters as its units, and the tests share one
chance of a false alarm, after Bonferroni. Like is compared with like: the audited rows are weighted to the later
sheet's mix of systems, or of matches. Without labels this sees only the scores and the texts, so it misses a judge
that is wrong in a new way and keeps both.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import stdtr

from ddbias_llm.auditing.scored import Result, ScoredRows, Settings
from ddbias_llm.data.rows import as_text
from ddbias_llm.findings import Finding
from ddbias_llm.learner import Array, Flags, Indices
from ddbias_llm.variance import ROUNDING, centred, standard_error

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
MORE_FAR_TEXTS = 0.5  # A rise by this much in the share of far texts is drift.
MORE_UNSCORED_ROWS = 0.2  # So is this in the share of rows without a score.
MIN_ROWS = 5
LEAST_MATCHED_LABELS = 0.5  # Errors are compared within systems if this share of the later labels can be.


@dataclass(frozen=True, kw_only=True)
class DriftResult(Result):
    drifted: bool
    finding: Finding


def find_drift(audited: ScoredRows, settings: Settings, later: ScoredRows) -> DriftResult:
    """Compare a later sheet with the audited one, and name what has moved."""
    before, after = _with_common_strata(audited, later)
    changes = list(_changes(before, after, settings.level))
    if changes:
        return DriftResult(drifted=True, finding=Finding.of("drift", changes=changes))
    if len(later) < MIN_ROWS:
        return DriftResult(drifted=False, finding=Finding.of("too few rows for drift", enough=MIN_ROWS))
    comparable = int(np.isin(after.strata, before.strata).sum())
    if comparable < MIN_ROWS:
        return DriftResult(drifted=False, finding=Finding.of("too few like rows for drift", enough=MIN_ROWS))
    return DriftResult(drifted=False, finding=Finding.of("no drift", rows=comparable))


class _Sample(NamedTuple):
    """A measure of those rows of one sheet that have it."""

    values: Array
    clusters: Indices
    strata: Indices
    weights: Array  # whose mean is 1

    @property
    def mean(self) -> float:
        return float(np.mean(self.weights * self.values))

    def only(self, kept: Flags) -> "_Sample":
        return _Sample(self.values[kept], self.clusters[kept], self.strata[kept], self.weights[kept])

    def about_mean(self) -> "_Sample":
        return self._replace(values=self.values - self.mean) if len(self.values) else self

    @property
    def variance(self) -> float:
        return float(np.mean(self.weights * self.about_mean().values ** 2))


class _Sheet(NamedTuple):
    """One of the two sheets. A stratum is a system, or two systems in one order, and has the same code in both."""

    rows: ScoredRows
    all_strata: Indices  # also of the rows without a score

    @property
    def strata(self) -> Indices:
        return self.all_strata[self.rows.positions]

    def sample(self, values: Array) -> _Sample:
        known = np.isfinite(values)
        return _Sample(values[known], self.rows.clusters[known], self.strata[known], np.ones(known.sum()))

    def unscored(self) -> _Sample:
        is_unscored = np.ones(len(self.all_strata))
        is_unscored[self.rows.positions] = 0
        return _Sample(is_unscored, np.arange(len(is_unscored)), self.all_strata, np.ones(len(is_unscored)))


def _with_common_strata(audited: ScoredRows, later: ScoredRows) -> tuple[_Sheet, _Sheet]:
    codes, names = pd.factorize(pd.Series([*_names(audited), *_names(later)]))
    audited_codes, later_codes = np.split(codes, [len(audited.system_names)])
    systems = np.concatenate([audited_codes[audited.sheet.systems], later_codes[later.sheet.systems]])
    strata = pd.factorize(systems[:, 0] * len(names) + systems[:, -1])[0]
    audited_strata, later_strata = np.split(strata, [len(audited.sheet)])
    return _Sheet(audited, audited_strata), _Sheet(later, later_strata)


def _names(rows: ScoredRows) -> list[str]:
    """Return the systems' names as text, since a number in one sheet may be a text in the other."""
    return [as_text(name) for name in rows.system_names]


def _matched(before: _Sample, after: _Sample) -> tuple[_Sample, _Sample]:
    """Keep the strata that both samples have, and weight the earlier one to the later one's mix of them."""
    before, after = before.only(np.isin(before.strata, after.strata)), after.only(np.isin(after.strata, before.strata))
    if not len(after.values):
        return before, after
    earlier_shares = np.bincount(before.strata)[before.strata] / len(before.strata)
    later_shares = np.bincount(after.strata)[before.strata] / len(after.strata)
    return before._replace(weights=later_shares / earlier_shares), after


def _changes(audited: _Sheet, later: _Sheet, level: float) -> Iterator[Finding]:
    if _rise(audited.unscored(), later.unscored()) > MORE_UNSCORED_ROWS:
        yield Finding.of("many unscored", share=later.unscored().mean)

    measures = list(_measures(audited, later)) if len(later.rows) >= MIN_ROWS else []
    all_shares = sum(measure.share for measure in measures)
    for measure in measures:
        if measure.shows_a_move(FALSE_ALARMS * (1 - level) * measure.share / all_shares):
            yield measure.finding()

    known_names = _names(audited.rows)
    if strangers := [name for name in later.rows.system_names if as_text(name) not in known_names]:
        yield Finding.of("new systems", systems=strangers)
    if _rise(*(sheet.sample(sheet.rows.is_far.astype(float)) for sheet in (audited, later))) > MORE_FAR_TEXTS:
        yield Finding.of("far texts")


def _rise(before: _Sample, after: _Sample) -> float:
    """Return by how much a measure's mean has risen, like for like."""
    before, after = _matched(before, after)
    return after.mean - before.mean if len(after.values) else 0.0


class _MeasurePair(NamedTuple):
    """One measure of the rows, in the audited sheet and in the later one."""

    name: str  # one of the `SHARES`
    before: _Sample
    after: _Sample
    subject: Any = None  # the trait or the system, for a measure that has several
    among: int = 1  # how many subjects the measure has
    unseen_error: float = 0  # that either sample may have missed in one row

    @property
    def share(self) -> float:
        """Its share of the false alarms."""
        return SHARES[self.name] / self.among

    def shows_a_move(self, p_value_limit: float) -> bool:
        """Say whether the mean has moved by enough to matter, and by more than chance explains."""
        samples = self.before, self.after
        if min(len(sample.values) for sample in samples) < MIN_ROWS:
            return False
        move = self.after.mean - self.before.mean
        if self.name == "error" and move < 0:  # A smaller error needs no new labels.
            return False
        row_deviation = np.sqrt((self.before.variance + self.after.variance) / 2)
        if abs(move) <= LEAST_MOVE * row_deviation + ROUNDING:
            return False

        residuals = self._residuals()
        common_spread = np.sqrt(np.mean(np.concatenate(residuals) ** 2))
        errors, freedoms = [], []
        for sample, own_residuals in zip(samples, residuals, strict=True):
            error, freedom = standard_error(sample.weights * own_residuals, sample.clusters)
            # A small sheet may lack the rare values that the other has, so each gets at least the common spread.
            least_error = common_spread * np.linalg.norm(sample.weights) / len(sample.weights)
            errors.append(max(error, least_error, self.unseen_error / len(sample.values)))
            freedoms.append(freedom)
        return bool(2 * stdtr(min(freedoms), -abs(move) / np.linalg.norm(errors)) <= p_value_limit)

    def _residuals(self) -> list[Array]:
        """Return each sample's values less their strata's means in both, enlarged for what those means took up."""
        values = np.concatenate([self.before.values, self.after.values])
        strata = np.concatenate([self.before.strata, self.after.strata])
        sizes = np.bincount(strata)[strata]
        residuals = centred(values, strata) * np.sqrt(sizes / (sizes - 1))
        return np.split(residuals, [len(self.before.values)])

    def finding(self) -> Finding:
        before, after = self.before.mean, self.after.mean
        return Finding.of("move", measure=self.name, subject=self.subject, before=before, after=after)


def _measures(audited: _Sheet, later: _Sheet) -> Iterator[_MeasurePair]:
    """Give each measure by which the two sheets are compared."""

    def samples(values_of: Callable[..., Array], *subject: Any) -> tuple[_Sample, _Sample]:
        return audited.sample(values_of(audited.rows, *subject)), later.sample(values_of(later.rows, *subject))

    scores = _matched(*samples(lambda rows: rows.scores))
    # The lengths of the same rows, so that the two can be multiplied.
    lengths = _matched(*samples(lambda rows: np.where(np.isnan(rows.scores), np.nan, _trait(rows, "length"))))
    yield _MeasurePair("mean score", *scores)
    yield _MeasurePair("spread", _absolute(scores[0].about_mean()), _absolute(scores[1].about_mean()))
    yield _MeasurePair("length", *_matched(*samples(_trait, "length")))
    yield _MeasurePair("slope on length", _product(scores[0], lengths[0]), _product(scores[1], lengths[1]))
    traits = audited.rows.text_traits.columns
    for trait in traits.drop("length"):
        yield _MeasurePair("style", *_matched(*samples(_trait, trait)), trait, len(traits))

    if len(later.rows.labelled) >= MIN_ROWS:
        before, after = _matched_or_pooled(*samples(lambda rows: rows.labels - rows.corrected))
        unseen = audited.rows.unseen_error
        yield _MeasurePair("signed error", before, after, unseen_error=unseen)
        yield _MeasurePair("error", _absolute(before), _absolute(after), unseen_error=unseen)

    if audited.rows.layout.systems_have_scores and len(audited.rows.system_names) > 1:
        shared = [name for name in _names(audited.rows) if name in _names(later.rows)]
        for name in shared:
            yield _MeasurePair("system's score", *_matched(*samples(_scores_of_system, name)), name, len(shared))


def _matched_or_pooled(before: _Sample, after: _Sample) -> tuple[_Sample, _Sample]:
    """Match two samples of labelled rows. If too few have a stratum in common, treat all as one stratum instead."""
    matched = _matched(before, after)
    has_enough = min(len(sample.values) for sample in matched) >= MIN_ROWS
    if has_enough and len(matched[1].values) >= LEAST_MATCHED_LABELS * len(after.values):
        return matched
    return before._replace(strata=np.zeros_like(before.strata)), after._replace(strata=np.zeros_like(after.strata))


def _trait(rows: ScoredRows, name: str) -> Array:
    return rows.text_traits[name].to_numpy(float)


def _scores_of_system(rows: ScoredRows, name: str) -> Array:
    return np.where(rows.systems[:, 0] == _names(rows).index(name), rows.scores, np.nan)


def _absolute(sample: _Sample) -> _Sample:
    return sample._replace(values=np.abs(sample.values))


def _product(one: _Sample, other: _Sample) -> _Sample:
    """Multiply two measures of the same rows in standard units. The product's mean is their correlation."""
    if not len(one.values):
        return one
    deviations = np.sqrt(one.variance * other.variance)
    products = one.about_mean().values * other.about_mean().values
    return one._replace(values=products / deviations if deviations > ROUNDING else np.zeros(len(products)))
