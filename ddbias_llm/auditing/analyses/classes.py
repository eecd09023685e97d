"""The analyses of an audit of classes: their shares, the differences in those, and how well the judges tell them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ddbias_llm.auditing.analyses.scorecard import CORRECTED, as_record
from ddbias_llm.auditing.analyses.trust import ENOUGH_LABELS, MIN_LABELS, NOTED_SHARE, grade_of
from ddbias_llm.auditing.scored import NEGLIGIBLE_SHARE, UNSEEN_LABELS, Result, Settings
from ddbias_llm.findings import Finding
from ddbias_llm.learner import Array, Indices
from ddbias_llm.stats.agreement import ClassAgreement, measure_classes
from ddbias_llm.stats.sampling import LabelledSample
from ddbias_llm.stats.shares import NO_CLASS, ClassifiedRows, share_differences
from ddbias_llm.tally import Tally

DECIMALS = 9  # beyond which two shares differ only by rounding
WEAK = 0.5  # A precision or a recall whose whole interval lies below this is a weakness.
SYSTEM, SLICE, CLASS = "system", "slice", "class"  # the levels of the tables' indexes
DIFFERENCE_COLUMNS = ["between", "within", "a", "b", CLASS, "difference", "lower", "upper"]


@dataclass(frozen=True)
class ClassRows(ClassifiedRows):
    """The rows of a sheet with all that an analysis of classes needs. Arrays have an entry for each of them."""

    classes: pd.Index  # sorted
    answers: pd.DataFrame  # with a column for each judge, the audited one first; positions, or `NO_CLASS`
    systems: pd.Categorical
    slices: pd.Categorical | None
    votes: pd.DataFrame  # each rater's label: the `position` of its row, and that of its class as the `value`

    @cached_property
    def judged(self) -> Indices:
        """The audited judge's answers."""
        return self.answers.iloc[:, 0].to_numpy()

    @cached_property
    def compared(self) -> Indices:
        """The rows that have both a label and an answer of the audited judge."""
        return np.flatnonzero(self.is_labelled & (self.judged != NO_CLASS))

    def parts(self, by_slice: bool) -> dict[tuple[Any, ...], Indices]:
        """Return the rows of each system, or of each system in each slice, under their names."""
        levels = [self.slices, self.systems] if by_slice and self.slices is not None else [self.systems]
        codes = pd.DataFrame({number: level.codes for number, level in enumerate(levels)})
        found = sorted(codes.groupby(list(codes)).indices.values(), key=lambda rows: codes.iloc[rows[0]].tolist())
        return {tuple(level[rows[0]] for level in levels): rows for rows in found}


# The shares and their differences


def estimate_shares(rows: ClassRows, settings: Settings, by_slice: bool = False) -> pd.DataFrame:
    """Return a row for each class in each system, or in each system of each slice."""
    tables, keys = [], []
    for names, members in rows.parts(by_slice).items():
        shares = rows.shares_in(members, settings.level, not settings.allows_for_other_questions).with_ends
        answers, labelled = (_count(classes[members], rows.classes) for classes in (rows.judged, rows.labels))
        judge = answers / (answers.sum() or np.nan)
        tables.append(pd.DataFrame({**shares._asdict(), "judge": judge, "labelled": labelled}))
        keys += [(*names, name) for name in rows.classes]
    levels = [SLICE, SYSTEM, CLASS] if by_slice else [SYSTEM, CLASS]
    return pd.concat(tables).set_axis(pd.MultiIndex.from_tuples(keys, names=levels))


def _count(positions: Indices, classes: pd.Index) -> Indices:
    return np.bincount(positions[positions != NO_CLASS], minlength=len(classes))


class Rivals(NamedTuple):
    """Parts of a sheet whose shares are compared with each other."""

    between: str  # "systems" or "slices"
    within: Any  # the system whose slices they are, or None
    rows: dict[Any, Indices]


def _rivals(rows: ClassRows) -> list[Rivals]:
    """List the systems, and then the slices of each system, as far as there are several."""
    systems = Rivals("systems", None, {system: members for (system,), members in rows.parts(by_slice=False).items()})
    slices = {system: Rivals("slices", system, {}) for system in systems.rows}
    for (part, system), members in () if rows.slices is None else rows.parts(by_slice=True).items():
        slices[system].rows[part] = members
    return [rivals for rivals in (systems, *slices.values()) if len(rivals.rows) > 1]


def estimate_differences(rows: ClassRows, settings: Settings) -> pd.DataFrame:
    """Return each class's share in `a` less that in `b`, for each two systems, and each two slices of a system."""
    tables = [_differences(rows, rivals, settings, settings.level) for rivals in _rivals(rows)]
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame(columns=DIFFERENCE_COLUMNS)


def _differences(rows: ClassRows, rivals: Rivals, settings: Settings, level: float) -> pd.DataFrame:
    parts = [
        rows.shares_in(members, level, not settings.allows_for_other_questions) for members in rivals.rows.values()
    ]
    names, classes = pd.Index(list(rivals.rows), dtype=object), rows.classes
    a, b = (names[side].repeat(len(classes)) for side in np.triu_indices(len(names), 1))
    keys = [rivals.between, pd.Series([rivals.within] * len(a), dtype=object), a, b, np.resize(classes, len(a))]
    figures = share_differences(parts, level).reshape(3, -1)
    return pd.DataFrame(dict(zip(DIFFERENCE_COLUMNS, [*keys, *figures], strict=True)))


def _at_once(level: float, count: int) -> float:
    """Return the level at which so many intervals all hold together, by Bonferroni's inequality."""
    return 1 - (1 - level) / count


def summarise_shares(rows: ClassRows, settings: Settings) -> list[Finding]:
    """Name the commonest class of a single system, and the differences that stand out among all of their kind."""
    findings = []
    if len(rows.systems.categories) == 1:
        shares = estimate_shares(rows, settings).droplevel(SYSTEM)
        name, *others = shares["share"].sort_values(ascending=False, kind="stable").index
        rivals = [other for other in others if shares.at[other, "upper"] > shares.at[name, "lower"]]
        *estimate, judge = shares.loc[name, ["share", "lower", "upper", "judge"]]
        findings.append(Finding.of("largest share", name=name, estimate=estimate, judge=judge, rivals=rivals))
    for between in ("systems", "slices"):
        of_kind = [one for one in _rivals(rows) if one.between == between]
        if not (pairs := sum(math.comb(len(one.rows), 2) for one in of_kind)):
            continue
        strict, usual = (
            pd.concat([_differences(rows, one, settings, level) for one in of_kind], ignore_index=True)
            for level in (_at_once(settings.level, pairs * len(rows.classes)), settings.level)
        )
        clearness = np.maximum(strict["lower"], -strict["upper"])
        clear = usual.loc[clearness[clearness > 0].sort_values(ascending=False, kind="stable").index]
        has_systems = len(rows.systems.categories) > 1
        findings.append(Finding.of("share differences", between=between, clear=clear, has_systems=has_systems))
    return findings


# The judges


@dataclass(frozen=True, kw_only=True)
class ClassScorecard(Result):
    table: pd.DataFrame  # of the audited judge, with a row for each class
    judges: pd.DataFrame  # over all classes, with a row for each judge and one for the corrected classes
    confusion: pd.DataFrame
    tally: Tally  # the same, with the labels' weights
    weak: dict[str, list[Any]]  # the classes with a low "precision", and with a low "recall"


def score_classes(rows: ClassRows, settings: Settings) -> ClassScorecard:
    """Measure each judge and the corrected classes against the labels."""
    names = [f"{name} (judge)" if name == CORRECTED else name for name in rows.answers]
    has_answer = (rows.answers != NO_CLASS).any(axis=1)
    corrected = np.where(has_answer, rows.probabilities.argmax(1), NO_CLASS)
    first, *others = (_measure(answers, rows, settings) for answers in (*rows.answers.to_numpy().T, corrected))
    judges = pd.DataFrame([as_record(one.overall) for one in (first, *others)], pd.Index([*names, CORRECTED]))
    table = pd.DataFrame(map(as_record, first.by_class), rows.classes)
    table["labelled"] = _count(rows.labels[rows.compared], rows.classes)

    weights = _sample(rows.judged, rows, settings)[0].weights if len(rows.compared) else None
    tally = Tally.of_classes(rows.classes, rows.judged[rows.compared], rows.labels[rows.compared], weights)
    confusion = tally.counts.astype(int).rename_axis(index="judge", columns="label")
    weak = {
        name: table[table[f"{name}_upper"] < WEAK].sort_values(name, kind="stable").dropna(subset=name).index.tolist()
        for name in ("precision", "recall")
    }
    if len(rows.compared) < MIN_LABELS or np.isnan(first.overall["accuracy"].value):
        code = "trust unknown" if len(rows.compared) < MIN_LABELS else "trust out of reach"
        facts = {"labels": len(rows.compared)} if code == "trust unknown" else {}
        headline, remarks = Finding.of(code, leaning=None, is_leaning=False, **facts), []
    else:
        accuracy, misjudged = first.overall["accuracy"], _misjudged_shares(rows, settings)
        is_flawed = any([*misjudged, *weak.values()]) or len(rows.compared) < ENOUGH_LABELS
        grade = grade_of(first.overall["kappa"], accuracy.value, is_flawed or bool(rows.sampling.is_banded.any()))
        mistakes = {"mistake": _commonest_mistake(confusion), "misjudged": misjudged, "weak": weak}
        headline = Finding.of("agrees on classes", grade=grade, **first.overall, **mistakes)
        remarks = [Finding.of("corrected classes", accuracy=others[-1].overall["accuracy"], judge=accuracy.value)]
    judges = judges.rename_axis("judge")
    return ClassScorecard(
        table=table, judges=judges, confusion=confusion, tally=tally, weak=weak, headline=headline, remarks=remarks
    )


def _measure(answers: Indices, rows: ClassRows, settings: Settings) -> ClassAgreement:
    """Measure one judge over the rows that it answered."""
    compared = rows.is_labelled & (answers != NO_CLASS)
    if not compared.any():
        return ClassAgreement.unknown(len(rows.classes))
    sample, unknown = _sample(answers, rows, settings)
    return measure_classes(answers[compared], rows.labels[compared], sample, unknown, settings.level, settings.seed)


def _sample(answers: Indices, rows: ClassRows, settings: Settings) -> tuple[LabelledSample, Indices]:
    """Describe the labels as a sample of the rows that a judge answered, and count its answers that none stands for."""
    answered = np.flatnonzero(answers != NO_CLASS)
    sampling = rows.sampling.merged_if_thin(rows.systems.codes.astype(int)).among(answered)
    is_labelled = rows.is_labelled[answered]
    is_unknown = sampling.is_unknown(is_labelled)
    if is_unknown.mean() <= min(UNSEEN_LABELS / is_labelled.sum(), NEGLIGIBLE_SHARE):
        is_unknown &= sampling.is_banded
    is_finite = not settings.allows_for_other_questions
    sample = LabelledSample.of(np.flatnonzero(is_labelled), sampling, rows.questions[answered], is_finite)
    return sample, _count(answers[answered][is_unknown], rows.classes)


def _commonest_mistake(confusion: pd.DataFrame) -> tuple[Any, Any, int] | None:
    """Return the judge's answer, the label and their count, if one mistake is more common than all the others."""
    counts: Array = confusion.to_numpy() * (1 - np.eye(len(confusion), dtype=int))
    if np.count_nonzero(counts == counts.max()) > 1 or counts.max() < 2:
        return None
    answer, label = np.unravel_index(counts.argmax(), counts.shape)
    return confusion.index[answer], confusion.columns[label], int(counts.max())


def _misjudged_shares(rows: ClassRows, settings: Settings) -> tuple[list[Any], list[Any]]:
    """Name the classes that the judge clearly gives too often, and too seldom, among the rows that it answered."""
    answered, level = np.flatnonzero(rows.judged != NO_CLASS), _at_once(settings.level, len(rows.classes))
    _, lower, upper = rows.shares_in(answered, level, is_finite=True).with_ends
    judge = _count(rows.judged, rows.classes) / len(answered)
    excess = pd.Series(judge - judge.clip(lower, upper), rows.classes).round(DECIMALS).sort_values(kind="stable")
    return excess.index[excess > 0][::-1].tolist(), excess.index[excess < 0].tolist()


# The raters, and what to bear in mind


def compare_votes(rows: ClassRows) -> Finding | None:
    """Say how often two raters of one row agree, if any row has several."""
    counts = rows.votes.groupby(["position", "value"]).size()
    raters, most = counts.groupby("position").sum(), counts.groupby("position").transform("max")
    if not (is_shared := raters > 1).any():
        return None
    agreeing = (counts * (counts - 1)).groupby("position").sum() / (raters * (raters - 1)).clip(lower=1)
    ties = int(((counts == most).groupby("position").sum() > 1).sum())
    return Finding.of("votes", agreement=agreeing[is_shared].mean(), rows=int(is_shared.sum()), ties=ties)


def find_class_caveats(rows: ClassRows) -> Iterator[Finding]:
    """Note the missing answers and labels, and the rows that the labels cannot stand for."""
    if (count := int(rows.is_labelled.sum())) < ENOUGH_LABELS:
        yield Finding.of("few labels", count=count, enough=ENOUGH_LABELS)
    if unseen := list(compress(rows.classes, _count(rows.labels, rows.classes) == 0)):
        yield Finding.of("classes without labels", classes=unseen)

    is_unknown = rows.sampling.is_unknown(rows.is_labelled)
    shares = pd.Series(is_unknown).groupby(rows.systems, observed=True).mean()
    systems: Sequence[Any] = shares.index[shares > NOTED_SHARE].tolist()
    unknown = Finding.of("unknown rows", count=int(is_unknown.sum()), systems=systems if len(shares) > 1 else [])
    if rows.sampling.is_banded.any():
        yield Finding.of("picked labels", by="answers or lengths", systems=[], unknown=unknown if systems else None)
    elif systems:
        yield unknown
    if count := int((rows.judged == NO_CLASS).sum()):
        yield Finding.of("rows without answers", count=count)
