"""The words for a judge's biases."""

from typing import Any

from ddbias_llm.auditing.findings import Finding
from ddbias_llm.auditing.render.sentences.base import register, say
from ddbias_llm.auditing.render.wording import Wording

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
