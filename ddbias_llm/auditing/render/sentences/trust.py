"""The words for how far a judge can be trusted."""

import math

from ddbias_llm.auditing.findings import Finding
from ddbias_llm.auditing.render.sentences.base import percent, register, say
from ddbias_llm.auditing.render.wording import Wording

SIGNIFICANT_DIGITS = 2  # of the number of labels that the scores are worth
NO_CLEAR_LEANING = {
    "leniency not seen": "It is not clearly lenient or harsh.",
    "leniency possible": "It may be {}, but that could be chance.",
}


def _trust(
    wording: Wording,
    leaning: Finding,
    is_leaning: bool,
    worth: Finding | None,
    agreement: Finding,
    raters: Finding | None,
) -> str:
    """A judge's leaning comes first, and scores of little worth come next."""
    is_worthless = worth is not None and worth.code == "scores add little"
    if is_leaning:
        order = [leaning, worth, agreement, raters] if is_worthless else [leaning, agreement, raters, worth]
    else:
        order = [worth, agreement, raters] if is_worthless else [agreement, raters, worth]
    sentences = [say(finding, wording) for finding in order if finding]
    if leaning.code in NO_CLEAR_LEANING:
        side = "lenient" if leaning.facts["effect"] > 0 else "harsh"
        sentences.append(NO_CLEAR_LEANING[leaning.code].format(side))
    return " ".join(sentences)


def _trust_unknown(wording: Wording, labels: int, leaning: Finding, is_leaning: bool) -> str:
    counted = "One label is" if labels == 1 else f"{labels} labels are"
    too_few = f"{counted} too few to tell how far the judge can be trusted."
    return f"{say(leaning, wording)} {too_few}" if is_leaning else too_few


def _trust_out_of_reach(wording: Wording, leaning: Finding, is_leaning: bool) -> str:
    too_few = "The labels stand for too few of the rows to tell how far the judge can be trusted."
    return f"{say(leaning, wording)} {too_few}" if is_leaning else too_few


def _agrees_on_passes(wording: Wording, accuracy: float, tpr: float, tnr: float) -> str:
    rates = []
    if not math.isnan(tpr):
        rates.append(f"{percent(tpr)} of the rows that should pass")
    if not math.isnan(tnr):
        rates.append(f"{percent(1 - tnr)} of those that should fail")
    passes = f": it passes {' and '.join(rates)}" if rates else ""
    return f"The judge agrees with {percent(accuracy)} of the labels{passes}."


def _agrees_on_pairs(wording: Wording, accuracy: float, **_: float) -> str:
    return f"The judge agrees with {percent(accuracy)} of the labels."


def _agrees_on_a_scale(wording: Wording, share: float, within: float, error: float) -> str:
    return (
        f"The judge agrees with {percent(share)} of the labels to within {within:.3g}, "
        f"and is off by {wording.number(error)} on average."
    )


def _raters_on_passes(wording: Wording, judge: float, raters: float) -> str:
    return (
        f"It agrees with a single rater {percent(1 - judge)} of the time, "
        f"and two raters agree with each other {percent(1 - raters)} of the time."
    )


def _raters_on_a_scale(wording: Wording, judge: float, raters: float) -> str:
    return (
        f"It differs from a single rater by {wording.number(judge)}, "
        f"and two raters differ from each other by {wording.number(raters)}."
    )


def _worth(labels: int, worth: float, is_supposed: bool) -> str:
    rounded = max(round(worth, SIGNIFICANT_DIGITS - len(str(int(worth)))), labels)
    return f"{labels:,} labels {'would be' if is_supposed else 'are'} worth about {rounded:,.0f}"


def _scores_add_labels(wording: Wording, labels: int, worth: float, is_supposed: bool) -> str:
    return f"With its scores, {_worth(labels, worth, is_supposed)}."


def _scores_add_little(wording: Wording, labels: int, worth: float, is_supposed: bool) -> str:
    return f"The judge adds little or nothing to the labels: with its scores, {_worth(labels, worth, is_supposed)}."


register(
    {
        "trust": _trust,
        "trust unknown": _trust_unknown,
        "trust out of reach": _trust_out_of_reach,
        "agrees on passes": _agrees_on_passes,
        "agrees on pairs": _agrees_on_pairs,
        "agrees on a scale": _agrees_on_a_scale,
        "raters on passes": _raters_on_passes,
        "raters on a scale": _raters_on_a_scale,
        "scores add labels": _scores_add_labels,
        "scores add little": _scores_add_little,
    }
)
