"""How well each judge and the corrected scores agree with the labels. `stats/agreement.py` has the estimators.

Besides the scorecard, this compares several judges, finds a threshold, and lists the rows where the judge is off.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd

from ddbias_llm.auditing.scored import Result, ScoredRows, Settings
from ddbias_llm.auditing.sheet import Sheet
from ddbias_llm.data.tables import Table
from ddbias_llm.errors import InputError
from ddbias_llm.findings import Finding
from ddbias_llm.labels.blind_sheet import NOTES
from ddbias_llm.labels.join import has_notes
from ddbias_llm.learner import Array, Indices
from ddbias_llm.stats.agreement import MIDDLE, Aim, Cutoff, Estimate, choose_cutoff, measure_agreement, recalibrate
from ddbias_llm.stats.sampling import LabelledSample
from ddbias_llm.tally import Tally
from ddbias_llm.variance import ROUNDING

# The scorecard


IN_LABEL_UNITS = ("offset", "error")
ON_ANY_SCALE = ("correlation",)


@dataclass(frozen=True, kw_only=True)
class Scorecard(Result):
    table: pd.DataFrame  # with a row for each judge, and one for the corrected scores
    confusion: pd.DataFrame
    tally: Tally  # of the first judge
    by_sides: bool  # whether that judge agrees with a label by being on its side of the middle, or by being near it
    compared: Compared
    first_judge: Mapping[str, Estimate]  # by measure


def score_judges(rows: ScoredRows, settings: Settings) -> Scorecard:
    """Measure each judge and the corrected scores against the labels."""
    compared = Compared.of(rows, is_finite=not settings.allows_for_other_questions)
    scores = _judges_scores(rows, slice(None)).assign(**{CORRECTED: rows.corrected})
    estimates = [
        _measure(column.to_numpy(), is_on_scale, compared, rows, settings)
        for (_, column), is_on_scale in zip(scores.items(), [*_shares_the_scale(rows), True], strict=True)
    ]
    table = pd.DataFrame(map(as_record, estimates), pd.Index(scores.columns, name="judge"))
    tally, by_sides = _tally(rows, compared)
    confusion = _count_confusion(rows, compared)
    return Scorecard(
        table=table, confusion=confusion, tally=tally, by_sides=by_sides, compared=compared, first_judge=estimates[0]
    )


def _measure(
    scores: Array, is_on_scale: bool, compared: Compared, rows: ScoredRows, settings: Settings
) -> dict[str, Estimate]:
    """Return each measure of one judge in the labels' units. A judge on another scale has only a correlation."""
    shares, labels = rows.as_shares(scores), rows.as_shares(compared.labels)
    estimates = measure_agreement(
        shares[compared.rows],
        labels,
        compared.sample,
        compared.two_valued,
        settings.level,
        settings.seed,
        shares[rows.unknown],
    )
    for name in IN_LABEL_UNITS:
        estimates[name] = Estimate(*np.multiply(estimates[name], np.ptp(rows.label_range)).tolist())
    return {name: found if is_on_scale or name in ON_ANY_SCALE else Estimate() for name, found in estimates.items()}


def as_record(estimates: Mapping[str, Estimate]) -> dict[str, float]:
    record: dict[str, float] = {}
    for name, (value, lower, upper) in estimates.items():
        record |= {name: value, f"{name}_lower": lower, f"{name}_upper": upper}
    return record


# The confusion table

MAX_VALUES = 11  # that get a row or a column each, as on a scale of 0 to 10
BINS = 5
DECIMALS = 6  # to which two values must agree to be one
NEAR = 0.125  # of the range. A score so near its label agrees with it; that is half a point from 1 to 5.
VOTES = (0, 0.5, 1)  # for the first answer, for a tie, and for the second
BY_DISTANCE = ("lower", "about the same", "higher")  # a label, beside the judge's score


def _count_confusion(rows: ScoredRows, compared: Compared) -> pd.DataFrame:
    """Return a row for each of the judge's answers and a column for each label, both rising.

    Where either has many values, they are put in bins of equal width, which are named as in "1 to 1.8".
    """
    scores = rows.scores[compared.rows]
    has_score = np.isfinite(scores)
    answers = _classes(scores[has_score], rows.scores[np.isfinite(rows.scores)], rows.label_range)
    possible_labels = np.r_[compared.labels, rows.label_range] if compared.two_valued else compared.labels
    labels = _classes(compared.labels[has_score], possible_labels, rows.label_range)
    counts = np.zeros((len(answers.categories), len(labels.categories)), int)
    np.add.at(counts, (answers.codes, labels.codes), 1)
    return pd.DataFrame(counts, answers.categories.rename("judge"), labels.categories.rename("label"))


def _tally(rows: ScoredRows, compared: Compared) -> tuple[Tally, bool]:
    """Count where the first judge agrees with the labels, and say whether that goes by sides.

    A pass or a fail agrees with the raters who gave the same, and a vote with a label on its side. Any other score
    agrees with a label that is near it.
    """
    has_score = np.isfinite(rows.scores[compared.rows])
    scores, labels = rows.scores[compared.rows][has_score], compared.labels[has_score]
    weights, shares = compared.sample.weights[has_score], rows.as_shares(scores)
    if compared.two_valued:
        ends, high = pd.Index(rows.label_range), rows.as_shares(labels)
        answers = pd.Categorical.from_codes((shares > MIDDLE).astype(int), ends)
        return Tally.of(answers, pd.DataFrame(np.c_[1 - high, high], None, ends), np.eye(2, dtype=bool), weights), True
    if rows.layout.has_position and np.isin(shares, VOTES).all():
        sides = np.sign([shares - MIDDLE, rows.as_shares(labels).round(DECIMALS) - MIDDLE]).astype(int) + 1
        return Tally.of_classes(pd.Index(rows.from_shares(np.array(VOTES))), sides[0], sides[1], weights), True

    near = (NEAR + ROUNDING) * np.ptp(rows.label_range)
    answers, values = (_classes(part, part, rows.label_range) for part in (scores, labels))
    if answers.categories.dtype.kind in "if" and values.categories.dtype.kind in "if":
        agrees = np.abs(np.subtract.outer(answers.categories.to_numpy(), values.categories.to_numpy())) <= near
    else:  # A cell of two bins would hold rows that agree and rows that do not.
        places = 1 + (labels - scores > near) - (scores - labels > near)
        values = pd.Categorical.from_codes(places, pd.Index(BY_DISTANCE))
        agrees = np.tile([False, True, False], (len(answers.categories), 1))
    return Tally.of(answers, pd.get_dummies(values), agrees, weights), False


def _classes(values: Array, possible: Array, label_range: tuple[float, float]) -> pd.Categorical:
    distinct = np.unique(possible.round(DECIMALS))
    if len(distinct) <= MAX_VALUES:
        names = distinct.astype(int) if (distinct % 1 == 0).all() else distinct
        return pd.Categorical.from_codes(np.searchsorted(distinct, values.round(DECIMALS)), pd.Index(names))
    edges = np.linspace(*label_range, BINS + 1).round(DECIMALS)
    bins = [f"{low:zg} to {high:zg}" for low, high in pairwise(edges)]
    return pd.Categorical.from_codes(np.digitize(values.round(DECIMALS), edges[1:-1]), pd.Index(bins))


# Several judges

JUDGES_COLUMNS = ["error", "difference", "lower", "upper"]


@dataclass(frozen=True, kw_only=True)
class JudgeComparison(Result):
    table: pd.DataFrame  # with a row for each judge, and if there are several, one for their combination
    best_judge: str | None = None  # if there are several, and the labels can tell
    finding: Finding | None = None  # if there are several


def compare_judges(rows: ScoredRows, settings: Settings) -> JudgeComparison:
    """Find which judge is best after recalibration, and whether combining the judges beats it.

    A judge is chosen for rows yet to come, so these intervals allow for other questions under either `over`.
    """
    compared = Compared.of(rows, is_finite=False)
    scores = _judges_scores(rows, compared.rows)
    names = list(scores)
    table = pd.DataFrame(np.nan, pd.Index([*names, COMBINED], name="judge"), JUDGES_COLUMNS)
    best = None
    if compared.sample.group_count > 1 and not rows.is_much_unknown:
        recalibrated = recalibrate(scores.to_numpy(), rows.as_shares(compared.labels), compared.sample)
        figures = np.column_stack([recalibrated.errors, *recalibrated.differences(settings.level)])
        table[JUDGES_COLUMNS] = np.ptp(rows.label_range) * figures
        best = recalibrated.best(settings.level)

    if len(names) == 1:
        return JudgeComparison(table=table.iloc[:1])
    finding = _verdict(table, is_clear=best is not None, labels=len(compared.rows))
    best_judge = None if best is None else names[best]
    return JudgeComparison(table=table, best_judge=best_judge, finding=finding, remarks=[finding])


def _verdict(table: pd.DataFrame, is_clear: bool, labels: int) -> Finding:
    if table["lower"].isna().any():
        return Finding.of("judges unknown", labels=labels)
    ranked = table["error"].iloc[:-1].sort_values(kind="stable")
    leader, runner_up, *_ = ranked.items()
    combined = tuple(table.iloc[-1][["difference", "lower", "upper"]])
    return Finding.of("judges", leader=leader, runner_up=runner_up, is_clear=is_clear, combined=combined)


# A threshold

CUTOFF_DECIMALS = 12  # to which a score is rounded after a change of units


def find_threshold(
    rows: ScoredRows, settings: Settings, precision: float | None, recall: float | None
) -> tuple[Cutoff, Finding]:
    """Find the first judge's score from which rows should pass, for a wanted precision or recall.

    Return the cutoff on the judge's own scale, and what there is to say about it.
    """
    aim, wanted = _aim(precision, recall)
    compared = Compared.of(rows, is_finite=not settings.allows_for_other_questions)
    if not compared.two_valued:
        low, high = rows.label_range
        raise InputError(f"threshold needs two-valued labels, such as pass and fail: each must be {low:g} or {high:g}.")
    if rows.is_much_unknown:
        raise InputError(
            f"No label stands for {len(rows.unknown):,} of the {len(rows):,} rows, so no threshold can be shown. "
            "Label rows that `ddbias label` draws at random."
        )
    has_score = np.isfinite(rows.scores[compared.rows])
    kept, labels = compared.rows[has_score], rows.as_shares(compared.labels[has_score])
    if not labels.any():
        raise InputError("No row with a score has the higher of the two labels yet; label more rows first.")

    sample = _sample_of(rows, kept, compared.sample.is_finite)
    scores = rows.to_scale(rows.scores)
    unknown = scores[rows.unknown]
    cutoff = choose_cutoff(scores[kept], labels, sample, aim, wanted, settings.level, unknown[np.isfinite(unknown)])
    if rows.scale not in (None, rows.label_range):
        cutoff = cutoff._replace(value=round(cutoff.value, CUTOFF_DECIMALS))
    return cutoff, Finding.of("threshold", cutoff=cutoff, aim=aim, wanted=wanted, labels=len(kept))


def _aim(precision: float | None, recall: float | None) -> tuple[Aim, float]:
    if (precision is None) == (recall is None):
        raise InputError("threshold takes either precision or recall, as in threshold(precision=0.9).")
    aim: Aim = "recall" if precision is None else "precision"
    wanted = recall if precision is None else precision
    if not (isinstance(wanted, Real) and 0 < wanted <= 1):
        raise InputError(f"{aim}={wanted!r} must be a number above 0 and at most 1.")
    return aim, float(wanted)


# Disagreements


def find_disagreements(sheet: Sheet, rows: ScoredRows, compared: Compared, limit: int | None = None) -> pd.DataFrame:
    """List the rows whose score is not their label, worst first. The `error` is the score less the label."""
    scores = rows.scores[compared.rows]
    errors = scores - compared.labels
    differing = np.flatnonzero(np.abs(errors) > ROUNDING * np.ptp(rows.label_range))
    worst = differing[np.argsort(-np.abs(errors[differing]), kind="stable")][:limit]
    positions = rows.positions[compared.rows[worst]]
    table = {"judge": scores[worst], "label": compared.labels[worst], "error": errors[worst], "position": positions}
    return _described(sheet, positions, table)


def list_notes(sheet: Sheet) -> pd.DataFrame:
    """List the rows on which a rater wrote a note in a filled sheet, or that one skipped."""
    positions = np.array(sorted(sheet.ratings.remarks), int)
    return _described(sheet, positions, {"position": positions})


def with_notes(cells: pd.DataFrame, sheet: Sheet) -> pd.DataFrame:
    """Add those notes to a sheet's rows, if there are any."""
    if not sheet.ratings.remarks:
        return cells
    return cells.assign(rater_notes=_all_notes([""] * len(sheet), sheet, np.arange(len(sheet))))


def _described(sheet: Sheet, positions: Indices, table: dict[str, Any]) -> pd.DataFrame:
    """Put the systems, the texts and the notes of some rows after the columns of a `table` on them."""
    columns, part = sheet.columns, Table(sheet.table.path, sheet.table.cells.iloc[positions])
    names = np.array(sheet.system_names, dtype=object)
    shown = {column: names[sheet.systems[positions, side]] for side, column in enumerate(columns.systems)}
    shown |= {name: part.column(name).to_numpy() for name in filter(None, [columns.context, *columns.texts.values()])}
    table |= {f"{name} (sheet)" if name in (*table, NOTES) else name: values for name, values in shown.items()}
    has_own_notes = has_notes(part) and NOTES not in shown
    own_notes = part.column(NOTES).tolist() if has_own_notes else [""] * len(positions)
    return pd.DataFrame(table | {NOTES: _all_notes(own_notes, sheet, positions)}, part.cells.index)


def _all_notes(own_notes: list[str], sheet: Sheet, positions: Indices) -> list[str]:
    """Give each row its different notes, one to a line."""
    joined = sheet.ratings.remarks
    by_row = ([own, *joined.get(position, ())] for own, position in zip(own_notes, positions, strict=True))
    return ["\n".join(dict.fromkeys(filter(None, map(str.strip, notes)))) for notes in by_row]


# The labelled rows

CORRECTED, COMBINED = "corrected", "combined"  # the rows that follow the judges' in their tables
STRAYS = 0.05  # the share of a judge's scores that may lie off the scale, if it is on that scale
MARGIN = 0.5  # of the scale, by which an estimate may overshoot it
BOTTOM = 0.2  # of the scale. A judge that never leaves it, though the first one does, has a smaller scale.


@dataclass(frozen=True)
class Compared:
    """The labelled rows that have a score, on which the judges are measured.

    Arrays have an entry for each of them, and numbers are in the labels' units.
    """

    rows: Indices  # among the scored rows
    ratings: Array  # [rows, raters], without those of a suspect rater
    labels: Array  # the mean of those
    sample: LabelledSample
    two_valued: bool  # whether every rating is at one end of the range or the other

    @classmethod
    def of(cls, rows: ScoredRows, is_finite: bool) -> Self:
        """Find those rows. `is_finite` says that the sheet's own rows are the whole population."""
        labelled = np.flatnonzero(~np.isnan(rows.sheet.labels[rows.positions]))
        ratings = np.delete(rows.sheet.ratings[rows.positions[labelled]], list(rows.sheet.suspect_raters), axis=1)
        is_rated = np.isfinite(ratings).any(1)
        labelled, ratings = labelled[is_rated], ratings[is_rated]
        sample = _sample_of(rows, labelled, is_finite)
        return cls(labelled, ratings, np.nanmean(ratings, axis=1), sample, _is_two_valued(ratings, rows))


def _sample_of(rows: ScoredRows, labelled: Indices, is_finite: bool) -> LabelledSample:
    """Describe some labelled rows as a sample of the scored ones."""
    sampling, questions = rows.sampling.among(rows.positions), rows.sheet.questions[rows.positions]
    return LabelledSample.of(labelled, sampling, questions, is_finite)


def _judges_scores(rows: ScoredRows, kept: Indices | slice) -> pd.DataFrame:
    """Return each judge's scores of some rows under its name, the first judge's first.

    All are converted as the first judge's are, so a judge on another scale is not in the labels' units.
    """
    others = rows.from_scale(rows.other_scores.iloc[kept].to_numpy(float))
    names = [rows.judge_name, *rows.other_scores]
    names = [f"{name} (judge)" if name in (CORRECTED, COMBINED) else name for name in names]
    return pd.DataFrame(np.column_stack([rows.scores[kept], others]), columns=names)


def _shares_the_scale(rows: ScoredRows) -> list[bool]:
    """Say for each judge whether its scores are on the first one's scale, as far as their values show."""
    return [True, *(_is_on_scale(scores.dropna().to_numpy(float), rows) for _, scores in rows.other_scores.items())]


def _is_on_scale(scores: Array, rows: ScoredRows) -> bool:
    if not len(scores):
        return False
    shares = rows.as_shares(rows.from_scale(scores))
    beyond = np.maximum(-shares, shares - 1)
    is_stray = (beyond > MARGIN) | ((beyond > 0) & (scores % 1 == 0))
    stays_low = shares.max() <= BOTTOM < rows.as_shares(rows.first_pass).max() and np.ptp(scores) > 0
    return bool(is_stray.mean() <= STRAYS and not stays_low)


def _is_two_valued(ratings: Array, rows: ScoredRows) -> bool:
    """Say whether the ratings take only the two ends of the range.

    Ratings that all have full marks are no sign of that, if the scale has whole steps between its ends.
    """
    given = np.unique(ratings[np.isfinite(ratings)])
    has_no_steps = np.ptp(rows.label_range) == 1
    return bool(np.isin(given, rows.label_range).all() and (len(given) == 2 or has_no_steps))
