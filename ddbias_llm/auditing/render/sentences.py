"""The words for every finding. Each function takes the wording and a finding's facts, and gives its text."""

from collections.abc import Callable, Sequence
from typing import Any

from ddbias_llm.auditing.findings import Finding
from ddbias_llm.auditing.render.wording import Wording
from ddbias_llm.data.off_scale import off_scale_warning

NAMED_SYSTEMS = 3
NAMED_BIASES = 2
NAMED_CHANGES = 3

Estimate = tuple[float, float, float]  # a value, and the ends of its interval


def say(finding: Finding, wording: Wording) -> str:
    """Put a finding into words."""
    words = WORDS[finding.code]
    return words.format(**finding.facts) if isinstance(words, str) else words(wording, **finding.facts)


def listed(names: Sequence[Any]) -> str:
    """List the first few names.

    >>> listed(["a"]), listed(["a", "b", "c"]), listed(list("abcde"))
    ('a', 'a, b and c', 'a, b, c and 2 more')
    """
    shown = [str(name) for name in names[:NAMED_SYSTEMS]]
    if len(names) > NAMED_SYSTEMS:
        shown.append(f"{len(names) - NAMED_SYSTEMS} more")
    *earlier, last = shown
    return f"{', '.join(earlier)} and {last}" if earlier else last


# The ranking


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


# Biases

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


# The correction, and the raters

VERDICTS = {
    "helps": "Correcting single scores helps",
    "does not help": "Correcting single scores gains little or nothing",
    "cannot tell": "The labels cannot yet tell whether correcting single scores helps",
}
MEASURES = {"brier": "Brier score", "error": "mean error"}


def _correction(
    wording: Wording, verdict: str, measure: str, before: float, after: float, better_baseline: tuple[str, float] | None
) -> str:
    change = f"their {MEASURES[measure]} goes from {wording.number(before)} to {wording.number(after)}"
    if better_baseline is None:
        return f"{VERDICTS[verdict]}: {change}."
    name, error = better_baseline
    return f"{VERDICTS[verdict]}: {change}, though a simple baseline ({name}) reaches {wording.number(error)}."


def _agreement(wording: Wording, rows: int, difference: float, floor: float) -> str:
    return (
        f"Two raters of one row differ by {wording.number(difference)} on average, in {rows:,} rows. So the "
        f"labels are noisy, and {wording.number(floor)} is about the floor of any judge's mean error against them."
    )


# Caveats

NOT_RANDOM = (
    "are unlike the others', as if they were not drawn at random. "
    "If so, the intervals do not hold; `ddbias label` draws at random."
)


def _systems_without_labels(wording: Wording, systems: list[Any]) -> str:
    return (
        f"There are no labels for {listed(systems)}. The interval there is wide, and assumes that the judge errs "
        "about as it does for the other systems; label a few of those rows."
    )


def _rows_have(what: str) -> Callable[..., str]:
    def words(wording: Wording, count: int) -> str:
        return f"1 row has {what}" if count == 1 else f"{count:,} rows have {what}"

    return words


# Drift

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


# For each code, a function, or a text into which the facts are filled.
WORDS: dict[str, str | Callable[..., str]] = {
    "only system": _only_system,
    "leader": _leader,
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
    "correction": _correction,
    "evaluation": "{evaluation.sentence}",
    "agreement": _agreement,
    "off scale": lambda _, scale: off_scale_warning(*scale),
    "systems without scores": lambda _, systems: f"No row of {listed(systems)} has a score, so there is no mean.",
    "systems without labels": _systems_without_labels,
    "few labels": "There are only {count} labels; give at least {enough} before you rely on this audit.",
    "picked by score": f"The labelled rows' scores {NOT_RANDOM}",
    "picked by length": f"The labelled rows' lengths {NOT_RANDOM}",
    "rows without scores": _rows_have("no score that can be used, and the means leave such rows out."),
    "rows with stand-ins": _rows_have(
        "no score from the first judge. The other judges stand in there for the means, "
        "but not for the judge's own mean or its biases."
    ),
    "empty rows": _rows_have("an empty text. Such rows count in the means by their score or label."),
    "incomplete rows": "{count:,} of {rows:,} rows lack a value in those columns, and were left out.",
    "move": _move,
    "many unscored": "{share:.0%} of its rows have no score on the scale",
    "new systems": lambda _, systems: f"the audit has not seen {listed(systems)}",
    "far texts": "most texts are unlike every labelled one",
    "drift": _drift,
    "too few rows for drift": "The new sheet has too few scored rows to show any drift; give at least {enough}.",
    "no drift": (
        "No drift shows in the new sheet's {rows:,} scored rows: its scores and texts look like the audited ones. "
        "Only labels can show a judge that errs in a new way with the same scores."
    ),
}
