"""The words for every finding of an audit, topic by topic. Each topic ends with a table from codes to `Words`."""

import math
import string
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd

from ddbias_llm.data.scores import off_scale_warning
from ddbias_llm.findings import Finding
from ddbias_llm.report import verdict
from ddbias_llm.report.wording import Wording, counted, listed, percent, with_interval
from ddbias_llm.stats.agreement import Aim, Cutoff
from ddbias_llm.stats.contrast import Missing, Record

Words = str | Callable[..., str]  # a template for the facts, or a function of the wording and the facts
Estimate = tuple[float, float, float]  # a value, and the ends of its interval


def say(finding: Finding, wording: Wording) -> str:
    """Put a finding into words.

    >>> say(Finding.of("systems without scores", systems=["old", "new"]), Wording(2))
    'No row of old and new has a score or a label, so there is no mean.'
    """
    words = WORDS[finding.code]
    if isinstance(words, str):
        return _Template(wording).format(words, **finding.facts)
    return words(wording, **finding.facts)


@dataclass
class _Template(string.Formatter):
    """Fills the facts into a template, with a few formats besides Python's own."""

    wording: Wording

    def format_field(self, value: Any, format_spec: str) -> str:
        match format_spec:
            case "listed":
                return listed(value)
            case "number":
                return self.wording.number(value)
            case "percent":
                return percent(value)
            case "said":
                return say(value, self.wording)
            case "width":
                return self.wording.width(value)
        return format(value, format_spec)


def _signed(wording: Wording, value: float, lower: float, upper: float) -> str:
    """Show an estimate with its sign, as in "+0.3 (-0.1 to 0.7)"."""
    return f"{wording.number(value, '+')} ({wording.number(lower)} to {wording.number(upper)})"


def _size(wording: Wording, value: float, lower: float, upper: float) -> str:
    """Show an estimate without its sign, for a sentence whose words give the direction."""
    return with_interval(wording.number, abs(value), *sorted([abs(lower), abs(upper)]))


# Which system is ahead: overall, in a league, and in a slice.

NAMED_LEADERS = 6
NAMED_LEAGUES = 4


def _figure(wording: Wording, estimate: Estimate) -> str:
    return f"{wording.quantity} of {with_interval(wording.figure, *estimate)}"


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
    """Say how clearly a system leads. Its `league` is empty if that has all the systems."""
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


def _judge_alone(leader: Any, favourites: list[Any]) -> str:
    if not favourites:
        return ""
    if len(favourites) == 1:
        return f"; the judge alone would pick {favourites[0]}"
    first = leader if leader in favourites else favourites[0]
    others = [name for name in favourites if name != first]
    return f"; the judge alone puts {first} first, level with {listed(others)}"


def _leaders_of_leagues(wording: Wording, leaders: list[Finding]) -> str:
    sentences = [f"The systems form {len(leaders)} leagues that never meet, so no system leads them all."]
    sentences += [say(leader, wording) for leader in leaders[:NAMED_LEADERS]]
    if len(leaders) > NAMED_LEADERS:
        sentences.append("The table ranks the other leagues.")
    return " ".join(sentences)


def _unlike_questions(wording: Wording, systems: list[Any], answered: float, is_adjusted: bool) -> str:
    share = f"{'only' if len(systems) == 1 else 'as few as'} {answered:.0%}"
    opening = f"{listed(systems)} answered {share} of the questions, which may be the easier or the harder ones."
    if is_adjusted:
        return f"{opening} To compare like with like, the means allow for how the other systems did on the rest."
    return f"{opening} These means are over each system's own rows, so they do not compare like with like."


def _separate_leagues(wording: Wording, leagues: list[list[Any]]) -> str:
    shown = "; ".join(map(listed, leagues[:NAMED_LEAGUES]))
    more = "; and so on" if len(leagues) > NAMED_LEAGUES else ""
    return (
        f"The systems form {len(leagues)} leagues that no chain of pairs connects: {shown}{more}. "
        "Win rates, ratings and ranks hold within a league only. To compare two leagues, add pairs between them."
    )


def _self_matches(wording: Wording, count: int, unrated: list[Any]) -> str:
    without_rating = f" That leaves no rating for {listed(unrated)}." if unrated else ""
    return f"{_have(count, 'pair')} the same system on both sides, which does not count in the ratings.{without_rating}"


def _reversals(wording: Wording, count: int, slices: int) -> str:
    if not count:
        return f"In none of the {slices} slices is the order clearly different, though few labels can hide that."
    cases = counted(count, "case")
    return f"The order within a slice clearly differs from the overall one in {cases}, allowing for {slices} slices."


def _weakness(
    wording: Wording, kind: str, part: Any, system: Any, estimate: Estimate, elsewhere: float, has_systems: bool
) -> str:
    whose = f"{system} is" if has_systems else "The answers are"
    where, others = ("in", "in the other slices") if kind == "slice" else ("on", "on the other criteria")
    figures = f"a {_figure(wording, estimate)} against {wording.figure(elsewhere)} {others}"
    return f"{whose} weak {where} {part}, with {figures}."


SYSTEMS: dict[str, Words] = {
    "only system": _only_system,
    "leader": _leader,
    "league without labels": (
        "The league of {systems:listed} has no labels, and only labels can show which of them is best."
    ),
    "leaders of leagues": _leaders_of_leagues,
    "unlike questions": _unlike_questions,
    "separate leagues": _separate_leagues,
    "self-matches": _self_matches,
    "reversals": _reversals,
    "weakness": _weakness,
    "reversal": (
        "In {slice}, {a} is ahead of {b} by {difference:width} ({lower:width} to {upper:width}), but behind overall."
    ),
}


# Whether a candidate may replace a baseline.


def _comparison(wording: Wording, **facts: Any) -> str:
    if not facts["differing"] and not facts["missing"].share:
        return "Pass: {candidate} gives the same answers as {baseline}.".format(**facts)
    parts = [_decision(wording, **facts), *_missing(**facts), _difference(wording, **facts)]
    if facts["waits_for_missing_answers"]:
        parts.append(_how_to_complete(**facts))
    elif facts["decision"] == "undecided":
        parts += [_judges_suggestion(wording, **facts), _next_step(**facts)]
    return " ".join(parts)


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


def _missing(missing: Missing, is_paired: bool, candidate: Any, baseline: Any, **_: Any) -> Iterator[str]:
    for name, count, other in ((candidate, missing.of_candidate, baseline), (baseline, missing.of_baseline, candidate)):
        if count and is_paired:
            yield f"{name} lacks {count:,} of the answers to the questions of {other}, and those could be good or bad."
        elif count:
            yield f"{name} has {count:,} fewer rows than {other}, and if they were lost they could be good or bad."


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
    return f"The difference is {with_interval(wording.width, difference, lower, upper)}; {labels}."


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


DECISIONS: dict[str, Words] = {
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


# The judge's biases.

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
    """Return a phrase such as "overrates long answers by 0.6 (0.3 to 0.9)". The verb gets this `ending`."""
    verb = "overrate" if effect > 0 else "underrate"
    size = _size(wording, effect, lower, upper)
    return f"{verb}{ending} {say(subject, wording)} by {size}{_compared_with(subject)}"


def _compared_with(subject: Finding) -> str:
    """Say against which rows an effect is measured, since the judge may well be too generous with both."""
    others = "short ones" if subject.facts.get("trait") == "length" else COMPARED_WITH.get(subject.code)
    return f" compared with {others}" if others else ""


def _bias_not_seen(wording: Wording, subject: Finding, effect: float, lower: float, upper: float) -> str:
    size = _signed(wording, effect, lower, upper)
    return f"No bias shows for {say(subject, wording)}: {size}{_compared_with(subject)}."


def _leniency(wording: Wording, effect: float, lower: float, upper: float, span: float) -> str:
    """Return a phrase such as "far too lenient: its scores are 0.5 (0.4 to 0.6) above the labels on average"."""
    degree = "far too" if abs(effect) > FAR * span else "a little too" if abs(effect) < A_LITTLE * span else "too"
    manner, side = ("lenient", "above") if effect > 0 else ("harsh", "below")
    size = _size(wording, effect, lower, upper)
    return f"{degree} {manner}: its scores are {size} {side} the labels on average"


def _leniency_not_seen(wording: Wording, effect: float, lower: float, upper: float, span: float) -> str:
    offset = _signed(wording, effect, lower, upper)
    return f"The judge is not clearly lenient or harsh: its scores less the labels are {offset} on average."


def _biases(wording: Wording, found: list[Finding], labels: int, is_leaning: bool) -> str:
    """Sum up the biases. This follows the words on trust, which have said whether the judge leans one way."""
    if not found:
        bias = "other bias" if is_leaning else "bias of the judge"
        few = "one label" if labels == 1 else f"{labels:,} labels"
        return f"No {bias} stands out in {few}, though a small one could hide in so few."
    named = " and ".join(_bias(wording, **bias.facts) for bias in found[:NAMED_BIASES])
    more = f"; {len(found) - NAMED_BIASES} more found" if len(found) > NAMED_BIASES else ""
    return f"The judge {named}{more}."


def _around(phrase: Callable[..., str], sentence: str) -> Words:
    """Make words that set the `phrase` for some facts into a sentence."""
    return lambda wording, **facts: sentence.format(phrase(wording, **facts))


_possible_bias = partial(_bias, ending="")
BY_CHANCE = "but among so many terms that could be chance"

BIASES: dict[str, Words] = {
    "texts with a trait": lambda _, trait: TEXTS_WITH_A_TRAIT[trait],
    "second answers": "the second answer of a pair",
    "a system's answers": "the answers of {system}",
    "rows high in a covariate": "rows with a high {covariate}",
    "rows of a level": "rows whose {covariate} is {level}",
    "bias unknown": "There are too few labels to tell how the judge treats {subject:said}.",
    "bias not seen": _bias_not_seen,
    "bias found": _around(_bias, "The judge {}."),
    "bias possible": _around(_possible_bias, f"The judge may {{}}, {BY_CHANCE}."),
    "bias explained": _around(_possible_bias, "The judge may {}, but a bias that was found may explain that."),
    "all answers": "all answers",
    "leniency unknown": "There are too few labels to tell whether the judge is lenient or harsh.",
    "leniency not seen": _leniency_not_seen,
    "leniency found": _around(_leniency, "The judge is {}."),
    "leniency possible": _around(_leniency, f"The judge may be {{}}, {BY_CHANCE}."),
    "biases": _biases,
}


# How far a judge can be trusted.

SIGNIFICANT_DIGITS = 2  # of the number of labels that the scores are worth
GRADES = {
    "yes": "Yes, the judge can be trusted on rows like these.",
    "partly": "Partly: the judge's figures need the labels' correction.",
    "no": "No, the judge follows the labels too little to be trusted.",
}
NOT_YET = "No, not yet: {} to tell how far the judge can be trusted."
NO_CLEAR_LEANING = {
    "leniency not seen": "It is not clearly lenient or harsh.",
    "leniency possible": "It may be {}, but that could be chance.",
}


def _trust(
    wording: Wording,
    grade: str,
    leaning: Finding,
    is_leaning: bool,
    worth: Finding | None,
    agreement: Finding,
    raters: Finding | None,
) -> str:
    """Answer first. A judge's leaning is the first of the reasons, and scores of little worth come next."""
    is_worthless = worth is not None and worth.code == "scores add little"
    if is_leaning:
        order = [leaning, worth, agreement, raters] if is_worthless else [leaning, agreement, raters, worth]
    else:
        order = [worth, agreement, raters] if is_worthless else [agreement, raters, worth]
    sentences = [GRADES[grade], *(say(finding, wording) for finding in order if finding)]
    if leaning.code in NO_CLEAR_LEANING:
        side = "lenient" if leaning.facts["effect"] > 0 else "harsh"
        sentences.append(NO_CLEAR_LEANING[leaning.code].format(side))
    return " ".join(sentences)


def _trust_unknown(wording: Wording, labels: int, leaning: Finding, is_leaning: bool) -> str:
    too_few = NOT_YET.format("one label is too few" if labels == 1 else f"{labels} labels are too few")
    return f"{too_few} {say(leaning, wording)}" if is_leaning else too_few


def _trust_out_of_reach(wording: Wording, leaning: Finding, is_leaning: bool) -> str:
    too_few = NOT_YET.format("the labels stand for too few of the rows")
    return f"{too_few} {say(leaning, wording)}" if is_leaning else too_few


def _agrees_on_passes(wording: Wording, accuracy: float, tpr: float, tnr: float) -> str:
    rates = []
    if not math.isnan(tpr):
        rates.append(f"{percent(tpr)} of the rows that should pass")
    if not math.isnan(tnr):
        rates.append(f"{percent(1 - tnr)} of those that should fail")
    passes = f": it passes {' and '.join(rates)}" if rates else ""
    return f"The judge agrees with {percent(accuracy)} of the labels{passes}."


def _raters_on_passes(wording: Wording, judge: float, raters: float) -> str:
    return (
        f"It agrees with a single rater {percent(1 - judge)} of the time, "
        f"and two raters agree with each other {percent(1 - raters)} of the time."
    )


def _worth(wording: Wording, labels: int, worth: float, is_supposed: bool, is_for_ranking: bool) -> str:
    rounded = max(round(worth, SIGNIFICANT_DIGITS - len(str(int(worth)))), labels)
    purpose = " for the ranking" if is_for_ranking else ""
    return f"{labels:,} labels {'would be' if is_supposed else 'are'} worth about {rounded:,.0f}{purpose}"


TRUST: dict[str, Words] = {
    "trust": _trust,
    "trust unknown": _trust_unknown,
    "trust out of reach": _trust_out_of_reach,
    "agrees on passes": _agrees_on_passes,
    "agrees on pairs": "The judge agrees with {accuracy:percent} of the labels.",
    "agrees on a scale": (
        "The judge agrees with {share:percent} of the labels to within {within:.3g}, "
        "and is off by {error:number} on average."
    ),
    "raters on passes": _raters_on_passes,
    "raters on a scale": (
        "It differs from a single rater by {judge:number}, and two raters differ from each other by {raters:number}."
    ),
    "scores add labels": _around(_worth, "With its scores, {}."),
    "scores add little": _around(_worth, "The judge adds little or nothing to the labels: with its scores, {}."),
}


# Which of several judges is best, the score from which rows should pass, and whether correcting single scores helps.


def _judges(
    wording: Wording, leader: tuple[str, float], runner_up: tuple[str, float], is_clear: bool, combined: Estimate
) -> str:
    name, rival = leader[0], runner_up[0]
    error, rival_error = wording.number(leader[1]), wording.number(runner_up[1])
    if error == rival_error:
        errors = f"{name} is level with {rival}, at a mean error of {error}"
    else:
        errors = f"{name} has a mean error of {error}, and {rival} is next with {rival_error}"
    outcome = f"The best judge is {name}" if is_clear else "The labels cannot tell which judge is best"
    return f"{outcome}: after recalibration, {errors}. {_combining(wording, name, *combined)}"


def _combining(wording: Wording, leader: str, difference: float, lower: float, upper: float) -> str:
    if upper < 0:
        outcome = f"beats {leader}"
    elif lower > 0:
        outcome = f"does worse than {leader}"
    else:
        outcome = f"is not shown to beat {leader}"
    return f"Combining the judges {outcome}: the error changes by {_signed(wording, difference, lower, upper)}."


def _threshold(wording: Wording, cutoff: Cutoff, aim: Aim, wanted: float, labels: int) -> str:
    precision, recall = with_interval(percent, *cutoff.precision), with_interval(percent, *cutoff.recall)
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


SCORES: dict[str, Words] = {
    "judges": _judges,
    "judges unknown": "There are too few labels to tell which judge is best, or whether combining them helps.",
    "threshold": _threshold,
    "correction in brief": lambda wording, judgement: verdict.in_brief(judgement, wording.number),
    "correction unknown": f"{verdict.opening('cannot tell')}: they are no random draw of the sheet's rows.",
    "evaluation": "{evaluation.sentence}",
}


# What to bear in mind: missing scores and labels, and what became of the labels in filled sheets.


def _have(count: int, noun: str) -> str:
    return f"{counted(count, noun)} {'has' if count == 1 else 'have'}"


def _picked_labels(wording: Wording, by: str, systems: list[Any], unknown: Finding | None) -> str:
    whose = f", above all for {listed(systems)}" if systems else ""
    return (
        f"The labelled rows' {by} are unlike the others'{whose}, as if they were not drawn at random. "
        f"So each label stands only for rows with {by} like its own."
    ) + (f" {say(unknown, wording)}" if unknown else "")


def _unknown_rows(wording: Wording, count: int, systems: list[Any]) -> str:
    whose = f", above all of {listed(systems)}" if systems else ""
    return (
        f"No label stands for {count:,} of the rows{whose}, since none was drawn from among them. The intervals allow "
        "for any labels there, and a measure that depends much on them has no figure. "
        "Label rows that `ddbias label` draws from this sheet."
    )


def _rows_without_scores(wording: Wording, count: int, labelled: int, systems: list[Any]) -> str:
    whose = f", above all among those of {listed(systems)}" if systems else ""
    return (
        f"{_have(count, 'row')} no score that can be used{whose}. Such rows may be worse than the others, so they "
        f"count in the means, where they are estimated from their own labels. They have {labelled:,} so far."
    )


def _rows_have(what: str) -> Words:
    return lambda _, count: f"{_have(count, 'row')} {what}"


NOTES: dict[str, Words] = {
    "off scale": lambda _, scale: off_scale_warning(*scale),
    "systems without scores": "No row of {systems:listed} has a score or a label, so there is no mean.",
    "systems without labels": (
        "There are no labels for {systems:listed}. The interval there assumes that the judge errs about as it does "
        "for the other systems, so no such system is called the best; label a few of those rows."
    ),
    "few labels": "There are only {count} labels; give at least {enough} before you rely on this audit.",
    "picked labels": _picked_labels,
    "unknown rows": _unknown_rows,
    "rows without scores": _rows_without_scores,
    "rows with stand-ins": _rows_have(
        "no score from the first judge. The other judges stand in there for the means, "
        "but not for the judge's own mean or its biases."
    ),
    "empty rows": _rows_have("an empty text. Such rows count in the means by their score or label."),
    "labels without a row": (
        "In {file}, {count:,} of the {total:,} labels found no row with the same answer to the same question."
    ),
    "labels of lookalikes": (
        "In {file}, {count:,} of the {total:,} labels went to a row that shows the same text but may not be the "
        "one drawn, since the sheet has changed."
    ),
    "labelled answers changed": (
        "The answers that were labelled in {file} have changed more often than the others, as when the failures "
        "that raters found are mended. The other labels count for their own answers alone."
    ),
    "labels without a record": (
        "{count:,} labels do not show what they were drawn from, since their files are of an earlier release or "
        "lack the column 'draw'. They count for their own answers, and stand for no others."
    ),
    "retired labels": "{count:,} labels are of systems that are not in these files, so they play no part here.",
    "repeated runs": (
        "{rows:,} rows repeat a system's answer to a question, and are taken as further runs of the judge. "
        "Each answer counts once."
    ),
    "runs disagree": (
        "The judge's runs disagree on {count:,} of the {total:,} answers that it judged again, most in {worst}. "
        "`disagreeing_runs` lists them all."
    ),
    "skipped rows": "In {file}: {skips}",
    "no labels yet": "There are no labels in {file} yet.",
    "rescored answers": (
        "{count:,} answers are in several files with different scores. Each counts once, with its score in {files}."
    ),
}


# How the raters agree, and which of them do not.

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


def _suspect(wording: Wording, rater: Any, labels: int, fault: str, witness: str) -> str:
    sign = FAULTS[fault].format(witness=WITNESSES[witness])
    return (
        f"The {labels:,} labels of the rater {rater} {sign}. They are left out of the {wording.quantity}s and the "
        f"biases, but not of the corrected scores. {REMEDIES[fault]}"
    )


RATERS: dict[str, Words] = {
    "agreement": (
        "Two raters of one row differ by {difference:number} on average, in {rows:,} rows. So the labels are noisy, "
        "and {floor:number} is about the floor of any judge's mean error against them."
    ),
    "suspect rater": _suspect,
    "raters contradict each other": (
        "The raters {one} and {another} contradict each other, as if one had the scale reversed, and the judge does "
        "not show which. Their labels cancel out, so the intervals do not hold. Ask each which end of the scale was "
        "meant to be good, or have a third rater label some of the same rows."
    ),
    "raters follow systems": (
        "Different raters labelled different systems and share too few rows, so for {systems:listed} a lenient or "
        "strict rater cannot be told from a better or worse system. The intervals are wider for it. Have each rater "
        "label some rows of every system, or ten or more rows that another has labelled."
    ),
}


# Whether a later sheet has drifted.

NAMED_CHANGES = 3

MOVES = {  # For each measure, the words for a rise and for a fall.
    "mean score": ("the judge's mean score rose from {means}", "the judge's mean score fell from {means}"),
    "spread": ("the scores are more spread out", "the scores are less spread out"),
    "length": ("the texts are longer", "the texts are shorter"),
    "slope on length": ("the scores favour length more", "the scores favour length less"),
    "style": ("the texts have more {subject}", "the texts have less {subject}"),
    "signed error": ("its labels lie above the corrected scores", "its labels lie below the corrected scores"),
    "error": ("the corrected error rose from {means}", "the corrected error fell from {means}"),
    "system's score": (
        "the mean score of {subject} rose from {means}",
        "the mean score of {subject} fell from {means}",
    ),
}


def _move(wording: Wording, measure: str, subject: Any, before: float, after: float) -> str:
    rise, fall = MOVES[measure]
    means = f"{wording.number(before)} to {wording.number(after)}"
    return (rise if after > before else fall).format(subject=subject, means=means)


def _drift(wording: Wording, changes: list[Finding]) -> str:
    named = [say(change, wording) for change in changes[:NAMED_CHANGES]]
    if len(changes) > NAMED_CHANGES:
        named.append("and more")
    return f"The new sheet has drifted: {'; '.join(named)}. Label some of its rows, and audit it afresh."


DRIFT: dict[str, Words] = {
    "move": _move,
    "many unscored": "{share:.0%} of its rows have no score on the scale",
    "new systems": "the audit has not seen {systems:listed}",
    "far texts": "most texts are unlike every labelled one",
    "drift": _drift,
    "too few rows for drift": "The new sheet has too few scored rows to show any drift; give at least {enough}.",
    "too few like rows for drift": (
        "The new sheet has too few scored rows of systems or matches that the audit has scores for, so it cannot "
        "show any drift; give at least {enough}."
    ),
    "no drift": (
        "No drift shows in the new sheet's {rows:,} scored rows: its scores and texts look like the audited ones. "
        "Only labels can show a judge that errs in a new way with the same scores."
    ),
}


# Classes that have no order.

NAMED_DIFFERENCES = 3


def _largest_share(wording: Wording, name: Any, estimate: Estimate, judge: float, rivals: list[Any]) -> str:
    by_judge = "" if math.isnan(judge) else f", where the judge says {percent(judge)}"
    doubt = (
        f" Its interval overlaps with {'that' if len(rivals) == 1 else 'those'} of {listed(rivals)}." if rivals else ""
    )
    return f"The largest share is that of {name}, at {with_interval(percent, *estimate)}{by_judge}.{doubt}"


def _share_differences(wording: Wording, between: str, clear: pd.DataFrame, has_systems: bool) -> str:
    if clear.empty:
        return f"The labels do not show that any class's share differs between the {between}."
    named = []
    for row in clear.head(NAMED_DIFFERENCES).to_dict("records"):
        more, less = (row["a"], row["b"]) if row["difference"] > 0 else (row["b"], row["a"])
        low, size, high = sorted(abs(100 * row[name]) for name in ("difference", "lower", "upper"))
        within = f", for {row['within']}" if has_systems and between == "slices" else ""
        points = f"{size:.0f} points ({low:.0f} to {high:.0f})"
        named.append(f"{row['class']} is {points} more common in {more} than in {less}{within}")
    if len(clear) > NAMED_DIFFERENCES:
        named.append(f"and {len(clear) - NAMED_DIFFERENCES:,} more")
    return f"The {between} differ: {'; '.join(named)}."


def _agrees_on_classes(
    wording: Wording,
    grade: str,
    accuracy: Estimate,
    kappa: Estimate,
    mistake: tuple[Any, Any, int] | None,
    misjudged: tuple[list[Any], list[Any]],
    weak: dict[str, list[Any]],
) -> str:
    beyond_chance = "" if math.isnan(kappa[0]) else f", with a kappa of {wording.number(kappa[0])}"
    sentences = [GRADES[grade], f"The judge agrees with {_rate(accuracy)} of the labels{beyond_chance}."]
    hows = zip(misjudged, ("too often", "too seldom"), strict=True)
    if faults := [f"{listed(names)} {how}" for names, how in hows if names]:
        sentences.append(f"It answers {', and '.join(faults)}.")
    if weak["recall"]:
        sentences.append(f"It misses most rows of {listed(weak['recall'])}.")
    if weak["precision"]:
        sentences.append(f"It is mostly wrong when it answers {listed(weak['precision'])}.")
    if mistake:
        sentences.append("Its commonest mistake is to say {} where the label is {}, in {:,} rows.".format(*mistake))
    return " ".join(sentences)


def _corrected_classes(wording: Wording, accuracy: Estimate, judge: float) -> str:
    sentence = f"The corrected classes agree with {_rate(accuracy)} of the labels, each found without its own."
    if round(accuracy[0], 2) < round(judge, 2):
        how = "does harm" if accuracy[2] < judge else "may do harm"
        return f"{sentence} That is below the judge's {percent(judge)}, so correcting single rows {how}."
    return sentence


def _rate(estimate: Estimate) -> str:
    return percent(estimate[0]) if math.isnan(estimate[1]) else with_interval(percent, *estimate)


def _votes(wording: Wording, agreement: float, rows: int, ties: int) -> str:
    by_lot = f" A lot decides {counted(ties, 'tie')}." if ties else ""
    return (
        f"Two raters of one row agree {percent(agreement)} of the time, in {counted(rows, 'row')}. "
        f"Such a row has the class that most of its raters gave.{by_lot}"
    )


CLASSES: dict[str, Words] = {
    "largest share": _largest_share,
    "share differences": _share_differences,
    "agrees on classes": _agrees_on_classes,
    "corrected classes": _corrected_classes,
    "votes": _votes,
    "classes without labels": (
        "There are no labels of {classes:listed}. The labels show only about how large such a share can be at most."
    ),
    "rows without answers": _rows_have(
        "no answer of the judge's that names a class. They count in the shares, but not in the judge's own figures."
    ),
}

WORDS = CLASSES | SYSTEMS | DECISIONS | BIASES | TRUST | SCORES | NOTES | RATERS | DRIFT
