"""The words for what to bear in mind."""

from collections.abc import Callable
from typing import Any

from ddbias_llm.data.scores import off_scale_warning
from ddbias_llm.findings import Finding
from ddbias_llm.report.wording import Wording, listed, register, say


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


def _systems_without_labels(wording: Wording, systems: list[Any]) -> str:
    return (
        f"There are no labels for {listed(systems)}. The interval there assumes that the judge errs "
        "about as it does for the other systems, so no such system is called the best; label a few of those rows."
    )


def _rows_without_scores(wording: Wording, count: int, labelled: int, systems: list[Any]) -> str:
    whose = f", above all among those of {listed(systems)}" if systems else ""
    opening = _rows_have(f"no score that can be used{whose}.")(wording, count)
    return (
        f"{opening} Such rows may be worse than the others, so they count in the means, where they are estimated from "
        f"their own labels. They have {labelled:,} so far."
    )


def _rows_have(what: str) -> Callable[..., str]:
    def words(wording: Wording, count: int) -> str:
        return f"1 row has {what}" if count == 1 else f"{count:,} rows have {what}"

    return words


register(
    {
        "off scale": lambda _, scale: off_scale_warning(*scale),
        "systems without scores": lambda _, systems: (
            f"No row of {listed(systems)} has a score or a label, so there is no mean."
        ),
        "systems without labels": _systems_without_labels,
        "few labels": "There are only {count} labels; give at least {enough} before you rely on this audit.",
        "picked labels": _picked_labels,
        "unknown rows": _unknown_rows,
        "rows without scores": _rows_without_scores,
        "rows with stand-ins": _rows_have(
            "no score from the first judge. The other judges stand in there for the means, "
            "but not for the judge's own mean or its biases."
        ),
        "empty rows": _rows_have("an empty text. Such rows count in the means by their score or label."),
        "incomplete rows": "{count:,} of {rows:,} rows lack a value in those columns, and were left out.",
    }
)


# The words for what became of the labels in filled sheets, and of the rows of several sheets.

register(
    {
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
        "skipped rows": "In {file}: {skips}",
        "no labels yet": "There are no labels in {file} yet.",
        "rescored answers": (
            "{count:,} answers are in several files with different scores. Each counts once, with its score in {files}."
        ),
    }
)


# The words for how the raters agree, and for those who do not.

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


# The words for whether a later sheet has drifted.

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


register(
    {
        "move": _move,
        "many unscored": "{share:.0%} of its rows have no score on the scale",
        "new systems": lambda _, systems: f"the audit has not seen {listed(systems)}",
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
)
