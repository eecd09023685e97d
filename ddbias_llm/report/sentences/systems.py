"""The words for which system is ahead."""

from collections.abc import Iterator
from typing import Any

from ddbias_llm.findings import Finding
from ddbias_llm.report.wording import Estimate, Wording, listed, register, say
from ddbias_llm.stats.contrast import Missing, Record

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


# The words for ratings from pairs.

NAMED_LEAGUES = 4


def _separate_leagues(wording: Wording, leagues: list[list[Any]]) -> str:
    shown = "; ".join(map(listed, leagues[:NAMED_LEAGUES]))
    more = "; and so on" if len(leagues) > NAMED_LEAGUES else ""
    return (
        f"The systems form {len(leagues)} leagues that no chain of pairs connects: {shown}{more}. "
        "Win rates, ratings and ranks hold within a league only. To compare two leagues, add pairs between them."
    )


def _self_matches(wording: Wording, count: int, unrated: list[Any]) -> str:
    pairs = "1 pair has" if count == 1 else f"{count:,} pairs have"
    without_rating = f" That leaves no rating for {listed(unrated)}." if unrated else ""
    return f"{pairs} the same system on both sides, which does not count in the ratings.{without_rating}"


register(
    {
        "separate leagues": _separate_leagues,
        "self-matches": _self_matches,
    }
)


# The words for where the order in a slice differs from the overall one.


def _reversals(wording: Wording, count: int, slices: int) -> str:
    if not count:
        return f"In none of the {slices} slices is the order clearly different, though few labels can hide that."
    cases = "1 case" if count == 1 else f"{count} cases"
    return f"The order within a slice clearly differs from the overall one in {cases}, allowing for {slices} slices."


def _reversal(wording: Wording, a: Any, b: Any, difference: float, lower: float, upper: float, **where: Any) -> str:
    interval = f"{wording.width(lower)} to {wording.width(upper)}"
    return f"In {where['slice']}, {a} is ahead of {b} by {wording.width(difference)} ({interval}), but behind overall."


register({"reversals": _reversals, "reversal": _reversal})


# The words for whether a candidate may replace a baseline.


def _comparison(wording: Wording, **facts: Any) -> str:
    if not facts["differing"] and not facts["missing"].share:
        return "Pass: {candidate} gives the same answers as {baseline}.".format(**facts)
    parts = [_decision(wording, **facts), *_missing(**facts), _difference(wording, **facts)]
    if facts["waits_for_missing_answers"]:
        parts.append(_how_to_complete(**facts))
    elif facts["decision"] == "undecided":
        parts += [_judges_suggestion(wording, **facts), _next_step(**facts)]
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


def _judges_suggestion(
    wording: Wording, judge_difference: float, margin: float, record: Record | None, **_: Any
) -> str:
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
