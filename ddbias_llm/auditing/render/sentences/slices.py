"""The words for where the order in a slice differs from the overall one."""

from typing import Any

from ddbias_llm.auditing.render.sentences.base import register
from ddbias_llm.auditing.render.wording import Wording


def _reversals(wording: Wording, count: int, slices: int) -> str:
    if not count:
        return f"In none of the {slices} slices is the order clearly different, though few labels can hide that."
    cases = "1 case" if count == 1 else f"{count} cases"
    return f"The order within a slice clearly differs from the overall one in {cases}, allowing for {slices} slices."


def _reversal(wording: Wording, a: Any, b: Any, difference: float, lower: float, upper: float, **where: Any) -> str:
    interval = f"{wording.width(lower)} to {wording.width(upper)}"
    return f"In {where['slice']}, {a} is ahead of {b} by {wording.width(difference)} ({interval}), but behind overall."


register({"reversals": _reversals, "reversal": _reversal})
