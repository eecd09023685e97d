"""Whether correcting single scores helps, as the pipeline's own evaluation has it."""

from dataclasses import dataclass

from ddbias_llm.auditing.analyses.base import Result, Settings
from ddbias_llm.auditing.findings import Finding
from ddbias_llm.auditing.scored import ScoredRows
from ddbias_llm.evaluation.baseline_table import BaselineTable
from ddbias_llm.evaluation.cases import FIRST_PASS, OURS
from ddbias_llm.evaluation.verdict import MIN_USEFUL_GAIN


@dataclass(frozen=True, kw_only=True)
class Correction(Result):
    baselines: BaselineTable


def judge_correction(rows: ScoredRows, settings: Settings) -> Correction:
    evaluation = rows.evaluate_correction(level=settings.level)
    if not rows.has_typical_labels:
        unknown = Finding.of("correction unknown")
        attributes = {"verdict": "cannot tell", "sentence": unknown}
        return Correction(attributes=attributes, headline=unknown, baselines=evaluation.baseline_table())
    measure = "brier" if "brier" in evaluation.errors else "error"
    errors = evaluation.errors[measure]
    baselines = errors.drop([FIRST_PASS, OURS])
    is_beaten = baselines.min() < (1 - MIN_USEFUL_GAIN) * errors[OURS]
    headline = Finding.of(
        "correction",
        verdict=evaluation.verdict,
        measure=measure,
        before=errors[FIRST_PASS],
        after=errors[OURS],
        better_baseline=(baselines.idxmin(), baselines.min()) if is_beaten else None,
    )
    in_full = Finding.of("evaluation", evaluation=evaluation)
    return Correction(
        attributes={"verdict": evaluation.verdict, "sentence": in_full},
        headline=headline,
        remarks=[in_full],
        baselines=evaluation.baseline_table(),
    )
