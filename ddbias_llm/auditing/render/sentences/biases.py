"""The words for a judge's biases."""

from typing import Any

from ddbias_llm.auditing.findings import Finding
from ddbias_llm.auditing.render.sentences.base import register, say
from ddbias_llm.auditing.render.wording import Wording

NAMED_BIASES = 2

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


def _bias(wording: Wording, subject: Finding, effect: float, lower: float, upper: float, ending: str = "s") -> str:
    """Give a phrase such as "overrates long answers by 0.6 (0.3 to 0.9)". The verb gets this `ending`."""
    verb = "overrate" if effect > 0 else "underrate"
    least, most = map(wording.number, sorted([abs(lower), abs(upper)]))
    return f"{verb}{ending} {say(subject, wording)} by {wording.number(abs(effect))} ({least} to {most})"


def _bias_unknown(wording: Wording, subject: Finding, **_: float) -> str:
    return f"There are too few labels to tell how the judge treats {say(subject, wording)}."


def _bias_not_seen(wording: Wording, subject: Finding, effect: float, lower: float, upper: float) -> str:
    interval = f"{wording.number(lower)} to {wording.number(upper)}"
    return f"No bias shows for {say(subject, wording)}: {wording.number(effect, '+')} ({interval})."


def _bias_found(wording: Wording, **facts: Any) -> str:
    return f"The judge {_bias(wording, **facts)}."


def _bias_possible(wording: Wording, **facts: Any) -> str:
    return f"The judge may {_bias(wording, **facts, ending='')}, but among so many terms that could be chance."


def _bias_explained(wording: Wording, **facts: Any) -> str:
    return f"The judge may {_bias(wording, **facts, ending='')}, but a bias that was found may explain that."


def _biases(wording: Wording, found: list[Finding], labels: int) -> str:
    if not found:
        return f"No bias of the judge stands out in {labels:,} labels, though a small one could hide in so few."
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
        "biases": _biases,
    }
)
