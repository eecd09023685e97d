"""The words for which system is ahead."""

from typing import Any

from ddbias_llm.auditing.render.sentences.base import Estimate, listed, register
from ddbias_llm.auditing.render.wording import Wording


def _figure(wording: Wording, estimate: Estimate) -> str:
    value, lower, upper = map(wording.figure, estimate)
    return f"{wording.quantity} of {value} ({lower} to {upper})"


def _only_system(wording: Wording, estimate: Estimate, judge: float) -> str:
    return f"The labels point to a {_figure(wording, estimate)}, where the judge says {wording.figure(judge)}."


def _leader(
    wording: Wording,
    system: Any,
    estimate: Estimate,
    rivals: list[Any],
    later_means: dict[Any, float],
    unlabelled_above: list[Any],
    judges_favourites: list[Any],
    on_these_rows: bool,
) -> str:
    figure = _figure(wording, estimate)
    where = " on these rows" if on_these_rows else ""
    alone = _judge_alone(system, judges_favourites)
    if unlabelled_above:
        undecided = f", and the labels cannot yet tell it from {listed(rivals)}" if rivals else ""
        return (
            f"Of the systems with labels, {system} leads{where} with a {figure}{undecided}. "
            f"Only labels can show whether the higher scores of {listed(unlabelled_above)} are deserved."
        )
    if not rivals:
        return f"{system} is ahead of every other system{where}, with a {figure}{alone}."
    if level := [name for name in rivals if wording.figure(later_means[name]) == wording.figure(estimate[0])]:
        which = "them apart" if level == rivals else f"it from {listed(rivals)}"
        undecided = f", and the labels cannot yet tell {which}"
        return f"{system} is level with {listed(level)} at the top{where}, with a {figure}{undecided}{alone}."
    return f"{system} leads{where} with a {figure}, but the labels cannot yet tell it from {listed(rivals)}{alone}."


def _judge_alone(leader: Any, favourites: list[Any]) -> str:
    if not favourites:
        return ""
    if len(favourites) == 1:
        return f"; the judge alone would pick {favourites[0]}"
    first = leader if leader in favourites else favourites[0]
    others = [name for name in favourites if name != first]
    return f"; the judge alone puts {first} first, level with {listed(others)}"


def _unlike_questions(wording: Wording, systems: list[Any], answered: float, is_adjusted: bool) -> str:
    share = f"{'only' if len(systems) == 1 else 'as few as'} {answered:.0%}"
    opening = f"{listed(systems)} answered {share} of the questions, which may be the easier or the harder ones."
    if is_adjusted:
        return f"{opening} To compare like with like, the means allow for how the other systems did on the rest."
    return f"{opening} These means are over each system's own rows, so they do not compare like with like."


register(
    {
        "only system": _only_system,
        "leader": _leader,
        "unlike questions": _unlike_questions,
    }
)
