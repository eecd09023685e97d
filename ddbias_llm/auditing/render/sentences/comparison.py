"""The words for whether a candidate may replace a baseline."""

from typing import Any

from ddbias_llm.auditing.render.sentences.base import register
from ddbias_llm.auditing.render.wording import Wording
from ddbias_llm.core.comparison.record import Record


def _comparison(wording: Wording, **facts: Any) -> str:
    if not facts["differing"]:
        return "Pass: {candidate} gives the same answers as {baseline}.".format(**facts)
    parts = [_decision(wording, **facts), _difference(wording, **facts)]
    if facts["decision"] == "undecided":
        parts += [_judge_alone(wording, **facts), _next_step(**facts)]
    return " ".join(parts)


def _decision(
    wording: Wording,
    decision: str,
    candidate: Any,
    baseline: Any,
    margin: float,
    lower: float,
    on_these_rows: bool,
    **_: Any,
) -> str:
    allowed, where = wording.width(margin), " on these rows" if on_these_rows else ""
    if decision == "fail":
        return f"Fail: {candidate} is worse than {baseline}{where}, and not shown to be within {allowed} of it."
    if decision == "undecided":
        return f"Undecided: the labels do not yet show whether {candidate} is within {allowed} of {baseline}{where}."
    if lower > 0:
        return f"Pass: {candidate} is better than {baseline}{where}."
    return f"Pass: {candidate} is at most {allowed} worse than {baseline}{where}."


def _difference(
    wording: Wording,
    difference: float,
    lower: float,
    upper: float,
    labelled: int,
    differing: int,
    has_estimate: bool,
    **_: Any,
) -> str:
    labels = f"{labelled:,} of the {differing:,} {wording.compared} have labels"
    if not has_estimate:
        return f"{labels}."
    return (
        f"The difference is {wording.width(difference)} ({wording.width(lower)} to {wording.width(upper)}); {labels}."
    )


def _judge_alone(wording: Wording, judge_difference: float, margin: float, record: Record | None, **_: Any) -> str:
    outcome = "pass" if judge_difference > -margin else "fail"
    sentence = f"The judge alone suggests a {outcome}, with a difference of {wording.width(judge_difference)}"
    if record is None:
        return f"{sentence}."
    return f"{sentence}; among {record.systems} earlier systems it was off by up to about {wording.width(record.miss)}."


def _next_step(labels_needed: int, can_be_settled: bool, **_: Any) -> str:
    if can_be_settled:
        return f"About {labels_needed:,} more labels should settle it."
    if not labels_needed:
        return "No label is left to give, so it takes more questions or a wider margin."
    return f"Even the {labels_needed:,} labels that are left may not settle it; more questions or a wider margin would."


register(
    {
        "comparison": _comparison,
        "questions left out": "{count:,} of the questions were answered by only one system, and are left out.",
    }
)
