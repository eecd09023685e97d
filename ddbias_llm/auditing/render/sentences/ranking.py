"""The words for which system is ahead."""

from typing import Any

from ddbias_llm.auditing.render.sentences.base import Estimate, listed, register
from ddbias_llm.auditing.render.wording import Wording


def _figure(wording: Wording, estimate: Estimate) -> str:
    value, lower, upper = map(wording.figure, estimate)
    return f"{wording.quantity} of {value} ({lower} to {upper})"


def _only_system(wording: Wording, estimate: Estimate, judge: float) -> str:
    return f"The labels point to a {_figure(wording, estimate)}, where the judge says {wording.figure(judge)}."


def _leader(wording: Wording, system: Any, estimate: Estimate, rivals: list[Any], judges_favourite: Any) -> str:
    figure = _figure(wording, estimate)
    alone = "" if judges_favourite is None else f"; the judge alone would pick {judges_favourite}"
    if not rivals:
        return f"{system} is ahead of every other system, with a {figure}{alone}."
    return f"{system} leads with a {figure}, but the labels cannot yet tell it from {listed(rivals)}{alone}."


register(
    {
        "only system": _only_system,
        "leader": _leader,
    }
)
