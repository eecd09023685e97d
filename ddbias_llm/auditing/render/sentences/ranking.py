"""The words for which system is ahead."""

from typing import Any

from ddbias_llm.auditing.findings import Finding
from ddbias_llm.auditing.render.sentences.base import Estimate, listed, register, say
from ddbias_llm.auditing.render.wording import Wording

NAMED_LEADERS = 6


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
    league: list[Any],
) -> str:
    """The `league` is empty if it has all the systems."""
    figure = _figure(wording, estimate)
    where = f" in the league of {listed(league)}" if league else ""
    where += " on these rows" if on_these_rows else ""
    alone = _judge_alone(system, judges_favourites)
    if unlabelled_above:
        undecided = f", and the labels cannot yet tell it from {listed(rivals)}" if rivals else ""
        return (
            f"Of the systems with labels, {system} leads{where} with a {figure}{undecided}. "
            f"Only labels can show whether the higher scores of {listed(unlabelled_above)} are deserved."
        )
    if not rivals:
        ahead = "ahead" if league else "ahead of every other system"
        return f"{system} is {ahead}{where}, with a {figure}{alone}."
    if level := [name for name in rivals if wording.figure(later_means[name]) == wording.figure(estimate[0])]:
        which = "them apart" if level == rivals else f"it from {listed(rivals)}"
        undecided = f", and the labels cannot yet tell {which}"
        return f"{system} is level with {listed(level)} at the top{where}, with a {figure}{undecided}{alone}."
    return f"{system} leads{where} with a {figure}, but the labels cannot yet tell it from {listed(rivals)}{alone}."


def _league_without_labels(wording: Wording, systems: list[Any]) -> str:
    return f"The league of {listed(systems)} has no labels, and only labels can show which of them is best."


def _leaders_of_leagues(wording: Wording, leaders: list[Finding]) -> str:
    sentences = [f"The systems form {len(leaders)} leagues that never meet, so no system leads them all."]
    sentences += [say(leader, wording) for leader in leaders[:NAMED_LEADERS]]
    if len(leaders) > NAMED_LEADERS:
        sentences.append("The table ranks the other leagues.")
    return " ".join(sentences)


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
        "league without labels": _league_without_labels,
        "leaders of leagues": _leaders_of_leagues,
        "unlike questions": _unlike_questions,
    }
)
