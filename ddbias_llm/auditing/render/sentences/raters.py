"""The words for how the raters agree, and for those who do not."""

from typing import Any

from ddbias_llm.auditing.render.sentences.base import listed, register
from ddbias_llm.auditing.render.wording import Wording

WITNESSES = {"raters": "the other raters'", "judge": "the judge's scores, which the other raters' follow"}
FAULTS = {
    "reversed": "run against {witness}, as if the scale were reversed",
    "random": "have little to do with {witness}, as if they were given at random",
    "constant": "are all the same, unlike the other raters'",
}
REMEDIES = {
    "reversed": "Ask which end of the scale was meant to be good, and turn those labels round if it was the wrong one.",
    "random": "Check that they stand beside the right rows, or have those rows labelled again.",
    "constant": "Have those rows labelled again.",
}


def _agreement(wording: Wording, rows: int, difference: float, floor: float) -> str:
    return (
        f"Two raters of one row differ by {wording.number(difference)} on average, in {rows:,} rows. So the "
        f"labels are noisy, and {wording.number(floor)} is about the floor of any judge's mean error against them."
    )


def _suspect(wording: Wording, rater: Any, labels: int, fault: str, witness: str) -> str:
    sign = FAULTS[fault].format(witness=WITNESSES[witness])
    return (
        f"The {labels:,} labels of the rater {rater} {sign}. They are left out of the {wording.quantity}s and the "
        f"biases, but not of the corrected scores. {REMEDIES[fault]}"
    )


def _contradiction(wording: Wording, one: Any, another: Any) -> str:
    return (
        f"The raters {one} and {another} contradict each other, as if one had the scale reversed, and the judge does "
        "not show which. Their labels cancel out, so the intervals do not hold. Ask each which end of the scale was "
        "meant to be good, or have a third rater label some of the same rows."
    )


def _raters_follow_systems(wording: Wording, systems: list[Any]) -> str:
    return (
        f"Different raters labelled different systems and share too few rows, so for {listed(systems)} a lenient or "
        "strict rater cannot be told from a better or worse system. The intervals are wider for it. Have each rater "
        "label some rows of every system, or ten or more rows that another has labelled."
    )


register(
    {
        "agreement": _agreement,
        "suspect rater": _suspect,
        "raters contradict each other": _contradiction,
        "raters follow systems": _raters_follow_systems,
    }
)
