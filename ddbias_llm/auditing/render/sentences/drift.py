"""The words for whether a later sheet has drifted."""

from typing import Any

from ddbias_llm.auditing.findings import Finding
from ddbias_llm.auditing.render.sentences.base import listed, register, say
from ddbias_llm.auditing.render.wording import Wording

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
