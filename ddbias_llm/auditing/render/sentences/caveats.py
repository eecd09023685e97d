"""The words for what to bear in mind."""

from collections.abc import Callable
from typing import Any

from ddbias_llm.auditing.findings import Finding
from ddbias_llm.auditing.render.sentences.base import listed, register, say
from ddbias_llm.auditing.render.wording import Wording
from ddbias_llm.data.off_scale import off_scale_warning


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
