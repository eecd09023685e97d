"""Whether a candidate may replace a baseline. `stats/decision.py` has the statistics."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Self

import numpy as np

from ddbias_llm.auditing.analyses.ranking import judged_rows
from ddbias_llm.auditing.scored import Result, ScoredRows, Settings
from ddbias_llm.data.rows import as_text
from ddbias_llm.errors import InputError
from ddbias_llm.findings import Finding
from ddbias_llm.labels.columns import Layout
from ddbias_llm.labels.draw import Queue, make_queue
from ddbias_llm.learner import Array, Indices
from ddbias_llm.stats.answers import JudgedRows
from ddbias_llm.stats.contrast import FIRST_OTHER, Contrast, Record, judges_record
from ddbias_llm.stats.decision import Decision, Trial
from ddbias_llm.stats.sampling import Pool

DEFAULT_MARGIN = 0.05  # of the labels' range
NAMES_SHOWN = 12


@dataclass(frozen=True)
class Evidence:
    """All that a comparison needs of a sheet. It takes no fit, so it can be had before there is any label."""

    rows: JudgedRows
    systems: Indices  # [rows, sides]
    system_names: Sequence[Any]
    layout: Layout
    label_range: tuple[float, float]
    pools: Sequence[Pool]  # from which the labels were drawn
    has_questions: bool = True  # whether the sheet says which question each row answers

    @classmethod
    def of(cls, rows: ScoredRows) -> Self:
        """Take the evidence from the rows of an audit."""
        sheet = rows.sheet
        described = rows.system_names, rows.layout, rows.label_range
        return cls(judged_rows(rows), sheet.systems, *described, sheet.label_pools, sheet.has_questions)

    @property
    def unit(self) -> float:
        """The range of a system's figure, of which the statistics take shares."""
        return float(np.ptp(self.layout.figure_range(self.label_range)))

    def code_of(self, name: Any, role: str) -> int:
        """Find a system by its name, which may be given as text where it is a number."""
        names = [as_text(known) for known in self.system_names]
        if as_text(name).strip() not in names:
            more = ", and more" if len(names) > NAMES_SHOWN else ""
            known = ", ".join(map(repr, names[:NAMES_SHOWN]))
            raise InputError(f"The {role} {name!r} is none of the sheet's systems, which are {known}{more}.")
        return names.index(as_text(name).strip())


@dataclass(frozen=True, kw_only=True)
class ComparisonFigures:
    """The decision and the figures behind it. `Comparison` explains each of them."""

    decision: Decision
    baseline: Any
    candidate: Any
    margin: float
    difference: float
    lower: float
    upper: float
    judge_difference: float
    differing: int
    labelled: int
    labels_needed: int
    can_be_settled: bool


@dataclass(frozen=True, kw_only=True)
class ComparisonResult(Result):
    headline: Finding
    figures: ComparisonFigures
    queue: Queue  # of the rows to label
    pools: list[Indices]  # of each system, with a row for each answer that differs


def compare(
    evidence: Evidence, settings: Settings, baseline: Any, candidate: Any, margin: float | None
) -> ComparisonResult:
    """Decide whether the candidate may replace the baseline. Each wrong decision has a chance of (1 - level) / 2."""
    codes = evidence.code_of(baseline, "baseline"), evidence.code_of(candidate, "candidate")
    if codes[0] == codes[1]:
        raise InputError(f"The baseline and the candidate are both {baseline!r}.")
    unit = evidence.unit
    margin = DEFAULT_MARGIN * unit if margin is None else margin
    if not (isinstance(margin, Real) and 0 <= margin < unit):
        raise InputError(f"margin={margin!r} must be a number from 0 to below {unit:g}, in the units of the means.")

    contrast, record = _contrast(evidence, *codes)
    error_rate, over_questions = settings.tails[0], settings.allows_for_other_questions
    trial = Trial(contrast, margin / unit, error_rate, over_questions, record.miss if record else None)
    differs = contrast.weights != 0
    lower, upper = trial.interval
    queue = queue_for(trial, evidence.pools, settings.seed)
    figures = ComparisonFigures(
        decision=trial.decision,
        baseline=evidence.system_names[codes[0]],
        candidate=evidence.system_names[codes[1]],
        margin=float(margin),
        difference=unit * trial.difference,
        lower=unit * lower,
        upper=unit * upper,
        judge_difference=unit * contrast.judge_difference,
        differing=int(differs.sum()),
        labelled=int((differs & contrast.is_labelled).sum()),
        labels_needed=len(queue.rows) if trial.labels_needed is None else trial.labels_needed,
        can_be_settled=trial.labels_needed is not None,
    )
    headline = Finding.of(
        "comparison",
        **vars(figures),
        has_estimate=trial.has_enough_labels,
        on_these_rows=not over_questions,
        record=record and record._replace(miss=unit * record.miss),
        missing=contrast.missing,
        is_paired=contrast.is_paired,
        waits_for_missing_answers=trial.waits_for_missing_answers,
    )
    notes = list(_notes(trial, evidence))
    return ComparisonResult(figures=figures, headline=headline, notes=notes, queue=queue, pools=contrast.pools)


def _contrast(evidence: Evidence, baseline: int, candidate: int) -> tuple[Contrast, Record | None]:
    """Return the difference as a sum of labels, and the judge's record on other systems if it has one."""
    if evidence.layout.systems_have_scores:
        contrast = Contrast.of_answers(evidence.rows, evidence.pools, baseline, candidate, evidence.has_questions)
        return contrast, judges_record(evidence.rows, candidate)
    if not (np.sort(evidence.systems) == sorted([baseline, candidate])).all(1).any():
        raise InputError("No pair has both the baseline and the candidate; their ratings are in the audit's means.")
    return Contrast.of_matches(evidence.rows, evidence.pools, evidence.systems[:, 1], baseline, candidate), None


def queue_for(trial: Trial, earlier: Sequence[Pool], seed: int) -> Queue:
    """Queue each system's differing answers at random, the unlabelled ones first, with the two systems in step."""
    contrast = trial.contrast
    seed += sum(len(pool.drawn) + len(pool.skipped) for pool in earlier)  # This keeps successive draws unrelated.
    unlabelled = contrast.total_by_side(~contrast.is_labelled).astype(int)

    def need(strata: Indices, further_labels: Indices) -> Array:
        is_again, sides = np.divmod(strata, FIRST_OTHER)
        turns = further_labels + is_again * unlabelled[sides]
        return np.where(turns < trial.labels_left[sides], trial.need(sides, turns), 0)

    strata = contrast.sides + FIRST_OTHER * contrast.is_labelled
    queue = make_queue(strata[:, None], contrast.weights != 0, need, seed)
    count = queue.count_above(0)
    return Queue(contrast.positions[queue.rows[:count]], queue.needs[:count], seed)


def _notes(trial: Trial, evidence: Evidence) -> Iterator[Finding]:
    contrast = trial.contrast
    sampling, is_undecided = contrast.sampling, trial.decision == "undecided"
    if not contrast.is_paired and evidence.has_questions:
        yield Finding.of("unpaired comparison")
    if (sampling.is_assumed & ~contrast.is_labelled).any():
        yield Finding.of("labels taken as drawn", is_banded=bool(sampling.is_banded.any()))
    if contrast.is_skipped.any():
        yield Finding.of("answers skipped", count=int(contrast.is_skipped.sum()))
    if is_undecided and contrast.is_unknown.any() and contrast.total_by_side(contrast.is_labelled).any():
        yield Finding.of("answers beyond the labels", count=int(contrast.is_unknown.sum()))
    if contrast.is_labelled.all() and trial.labels_left.any():
        yield Finding.of("raters keep it undecided")
