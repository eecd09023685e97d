"""The words for whether a candidate may replace a baseline."""

from collections.abc import Iterator
from typing import Any

from ddbias_llm.auditing.render.sentences.base import register
from ddbias_llm.auditing.render.wording import Wording
from ddbias_llm.core.comparison.pairing import Missing
from ddbias_llm.core.comparison.record import Record


def _comparison(wording: Wording, **facts: Any) -> str:
    if not facts["differing"] and not facts["missing"].share:
        return "Pass: {candidate} gives the same answers as {baseline}.".format(**facts)
    parts = [_decision(wording, **facts), *_missing(**facts), _difference(wording, **facts)]
    if facts["waits_for_missing_answers"]:
        parts.append(_how_to_complete(**facts))
    elif facts["decision"] == "undecided":
        parts += [_judge_alone(wording, **facts), _next_step(**facts)]
    return " ".join(parts)


def _missing(missing: Missing, is_paired: bool, candidate: Any, baseline: Any, **_: Any) -> Iterator[str]:
    for name, count, other in ((candidate, missing.of_candidate, baseline), (baseline, missing.of_baseline, candidate)):
        if count and is_paired:
            yield f"{name} lacks {count:,} of the answers to the questions of {other}, and those could be good or bad."
        elif count:
            yield f"{name} has {count:,} fewer rows than {other}, and if they were lost they could be good or bad."


def _how_to_complete(is_paired: bool, **_: Any) -> str:
    if is_paired:
        return (
            "Labels are unlikely to settle it. Add the missing answers, with a row for each one that failed, or take "
            "out the questions that only one system was meant to answer."
        )
    return (
        "Labels are unlikely to settle it. Add the missing rows, or name the column of the questions with context "
        "(--context-column) if the systems were asked different ones."
    )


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
    if not differing:
        return "The answers that both gave are the same."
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


def _taken_as_drawn(wording: Wording, is_banded: bool) -> str:
    if is_banded:
        return (
            "The labels in the sheet itself seem to have been picked by the judge's score, so each stands only for "
            "answers with like scores. Rows that are drawn at random settle it sooner."
        )
    return "The labels in the sheet itself have no record of their draw, and are taken to be a random one."


register(
    {
        "comparison": _comparison,
        "labels taken as drawn": _taken_as_drawn,
        "unpaired comparison": (
            "The two systems answered mostly different questions, so their means are compared unpaired. That takes "
            "the two sets of questions to be alike, and both runs to be complete."
        ),
        "answers skipped": (
            "Raters skipped {count:,} of the drawn rows. Each could have any label, and so could the unlabelled rows "
            "that it stands for. If a system's answer is itself broken, give it the lowest label."
        ),
        "answers beyond the labels": (
            "Too few labels were drawn from among {count:,} of the differing answers, so those could have any label."
        ),
        "raters keep it undecided": (
            "Every differing answer has a label, but the raters may differ in how strict they are. Answers of both "
            "systems are drawn again, for one person to label."
        ),
    }
)
