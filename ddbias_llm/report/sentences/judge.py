"""The words for a judge's biases."""

import math
from typing import Any

from ddbias_llm.findings import Finding
from ddbias_llm.report.verdict import METHODS
from ddbias_llm.report.wording import Estimate, Wording, percent, register, say
from ddbias_llm.stats.agreement import Aim, Cutoff

NAMED_BIASES = 2
# A judge is "far" or "a little" too lenient by more or less than these shares of the range.
FAR, A_LITTLE = 0.2, 0.05

TEXTS_WITH_A_TRAIT = {
    "length": "long answers",
    "copying": "answers that copy from their context",
    "lists": "answers with lists",
    "formatting": "heavily formatted answers",
    "numbers": "answers with many numbers",
    "exclamations": "answers with exclamations",
    "long words": "answers with long words",
    "long sentences": "answers with long sentences",
    "varied words": "answers with varied words",
}
# With what each kind of subject is compared. Long answers are compared with short ones.
COMPARED_WITH = {
    "texts with a trait": "those with little of that",
    "a system's answers": "the other systems'",
    "rows high in a covariate": "those with a low one",
    "rows of a level": "the other rows",
}


def _bias(wording: Wording, subject: Finding, effect: float, lower: float, upper: float, ending: str = "s") -> str:
    """Give a phrase such as "overrates long answers by 0.6 (0.3 to 0.9)". The verb gets this `ending`."""
    verb = "overrate" if effect > 0 else "underrate"
    least, most = map(wording.number, sorted([abs(lower), abs(upper)]))
    size = f"{wording.number(abs(effect))} ({least} to {most})"
    return f"{verb}{ending} {say(subject, wording)} by {size}{_comparison(subject)}"


def _comparison(subject: Finding) -> str:
    """Say against which rows an effect is measured, since the judge may well be too generous with both."""
    others = "short ones" if subject.facts.get("trait") == "length" else COMPARED_WITH.get(subject.code)
    return f" compared with {others}" if others else ""


def _bias_unknown(wording: Wording, subject: Finding, **_: float) -> str:
    return f"There are too few labels to tell how the judge treats {say(subject, wording)}."


def _bias_not_seen(wording: Wording, subject: Finding, effect: float, lower: float, upper: float) -> str:
    size = f"{wording.number(effect, '+')} ({wording.number(lower)} to {wording.number(upper)})"
    return f"No bias shows for {say(subject, wording)}: {size}{_comparison(subject)}."


def _bias_found(wording: Wording, **facts: Any) -> str:
    return f"The judge {_bias(wording, **facts)}."


def _bias_possible(wording: Wording, **facts: Any) -> str:
    return f"The judge may {_bias(wording, **facts, ending='')}, but among so many terms that could be chance."


def _bias_explained(wording: Wording, **facts: Any) -> str:
    return f"The judge may {_bias(wording, **facts, ending='')}, but a bias that was found may explain that."


def _leniency(wording: Wording, effect: float, lower: float, upper: float, span: float) -> str:
    """Give a phrase such as "far too lenient: its scores are 0.5 (0.4 to 0.6) above the labels on average"."""
    degree = "far too" if abs(effect) > FAR * span else "a little too" if abs(effect) < A_LITTLE * span else "too"
    manner, side = ("lenient", "above") if effect > 0 else ("harsh", "below")
    least, most = map(wording.number, sorted([abs(lower), abs(upper)]))
    size = f"{wording.number(abs(effect))} ({least} to {most})"
    return f"{degree} {manner}: its scores are {size} {side} the labels on average"


def _leniency_found(wording: Wording, **facts: float) -> str:
    return f"The judge is {_leniency(wording, **facts)}."


def _leniency_possible(wording: Wording, **facts: float) -> str:
    return f"The judge may be {_leniency(wording, **facts)}, but among so many terms that could be chance."


def _leniency_not_seen(wording: Wording, effect: float, lower: float, upper: float, span: float) -> str:
    offset = f"{wording.number(effect, '+')} ({wording.number(lower)} to {wording.number(upper)})"
    return f"The judge is not clearly lenient or harsh: its scores less the labels are {offset} on average."


def _biases(wording: Wording, found: list[Finding], labels: int, is_leaning: bool) -> str:
    """This follows the words on trust, which have said whether the judge leans one way overall."""
    if not found:
        bias = "other bias" if is_leaning else "bias of the judge"
        counted = "one label" if labels == 1 else f"{labels:,} labels"
        return f"No {bias} stands out in {counted}, though a small one could hide in so few."
    named = " and ".join(_bias(wording, **bias.facts) for bias in found[:NAMED_BIASES])
    more = f"; {len(found) - NAMED_BIASES} more found" if len(found) > NAMED_BIASES else ""
    return f"The judge {named}{more}."


register(
    {
        "texts with a trait": lambda _, trait: TEXTS_WITH_A_TRAIT[trait],
        "second answers": "the second answer of a pair",
        "a system's answers": "the answers of {system}",
        "rows high in a covariate": "rows with a high {covariate}",
        "rows of a level": "rows whose {covariate} is {level}",
        "bias unknown": _bias_unknown,
        "bias not seen": _bias_not_seen,
        "bias found": _bias_found,
        "bias possible": _bias_possible,
        "bias explained": _bias_explained,
        "all answers": "all answers",
        "leniency unknown": "There are too few labels to tell whether the judge is lenient or harsh.",
        "leniency not seen": _leniency_not_seen,
        "leniency found": _leniency_found,
        "leniency possible": _leniency_possible,
        "biases": _biases,
    }
)


# The words for how far a judge can be trusted.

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


# The words for which of several judges is best, and for the score from which rows should pass.


def _judges(
    wording: Wording, leader: tuple[str, float], runner_up: tuple[str, float], is_clear: bool, combined: Estimate
) -> str:
    name, rival = leader[0], runner_up[0]
    error, rival_error = wording.number(leader[1]), wording.number(runner_up[1])
    if error == rival_error:
        errors = f"{name} is level with {rival}, at a mean error of {error}"
    else:
        errors = f"{name} has a mean error of {error}, and {rival} is next with {rival_error}"
    verdict = f"The best judge is {name}" if is_clear else "The labels cannot tell which judge is best"
    return f"{verdict}: after recalibration, {errors}. {_combining(wording, name, *combined)}"


def _combining(wording: Wording, leader: str, difference: float, lower: float, upper: float) -> str:
    if upper < 0:
        verdict = f"beats {leader}"
    elif lower > 0:
        verdict = f"does worse than {leader}"
    else:
        verdict = f"is not shown to beat {leader}"
    change = f"{wording.number(difference, '+')} ({wording.number(lower)} to {wording.number(upper)})"
    return f"Combining the judges {verdict}: the error changes by {change}."


def _threshold(wording: Wording, cutoff: Cutoff, aim: Aim, wanted: float, labels: int) -> str:
    precision, recall = (
        f"{percent(value)} ({percent(lower)} to {percent(upper)})"
        for value, lower, upper in (cutoff.precision, cutoff.recall)
    )
    rule = f"a score of {cutoff.value:g} or more"
    figures = f"a precision of {precision} and a recall of {recall}"
    target = f"a {aim} of {100 * wanted:g}%"
    same_labels = f"It was chosen on the same {labels:,} labels, so these figures may flatter it"
    if cutoff.reach == "missed":
        return f"The judge cannot reach {target} on these labels. The nearest is {rule}, with {figures}. {same_labels}."
    if cutoff.reach == "seen":
        doubt = f"they are too few to show that it reaches {target} on other rows"
        return f"Passing {rule} gives {figures}. {same_labels}, and {doubt}."
    return f"Passing {rule} gives {figures}. {same_labels}; the whole interval therefore had to reach {target}."


register(
    {
        "judges": _judges,
        "judges unknown": "There are too few labels to tell which judge is best, or whether combining them helps.",
        "threshold": _threshold,
    }
)


# The words for whether correcting single scores helps.

VERDICTS = {
    "helps": "Correcting single scores helps",
    "does not help": "Correcting single scores gains little or nothing",
    "cannot tell": "The labels cannot yet tell whether correcting single scores helps",
}
MEASURES = {"brier": "Brier score", "error": "mean error"}


def _correction(
    wording: Wording, verdict: str, measure: str, before: float, after: float, better_baseline: tuple[str, float] | None
) -> str:
    old, new = wording.number(before), wording.number(after)
    change = f"their {MEASURES[measure]} goes from {old} to {new}"
    if old == new:
        change = f"their {MEASURES[measure]} is level with the judge's own, at {new}"
    if better_baseline is None:
        return f"{VERDICTS[verdict]}: {change}."
    method, error = better_baseline
    name = METHODS[method]
    if wording.number(error) == new:
        return f"{VERDICTS[verdict]}: {change}, level with a simple baseline ({name})."
    return f"{VERDICTS[verdict]}: {change}, though a simple baseline ({name}) reaches {wording.number(error)}."


register(
    {
        "correction": _correction,
        "correction unknown": f"{VERDICTS['cannot tell']}: they are no random draw of the sheet's rows.",
        "evaluation": "{evaluation.sentence}",
    }
)
