"""The flags with which `audit` and `compare` read judged rows and their labels."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from ddbias_llm.errors import InputError

Names = list[str] | None
AsJson = Annotated[bool, Option("--json", help="Print JSON in place of text.")]


@dataclass
class SheetOptions:
    score_column: Annotated[Names, Option(help="The judge's scores, by default judge. Repeat for further judges.")] = (
        None
    )
    score_pattern: Annotated[str | None, Option(help="A regular expression whose group is the score.")] = None
    text_column: Annotated[Names, Option(help="The judged text, by default text. Twice for pairs.")] = None
    no_text: Annotated[bool, Option("--no-text", help="The scores or votes have no texts.")] = False
    system_column: Annotated[Names, Option(help="Who wrote it, by default system. Twice for pairs.")] = None
    label_column: Annotated[Names, Option(help="The labels, by default label. Repeat for several raters.")] = None
    labels: Annotated[list[Path] | None, Option(help="A sheet from `ddbias label`, filled in. Repeatable.")] = None
    rater_column: Annotated[str | None, Option(help="Who gave each label, if all are in one column.")] = None
    context_column: Annotated[str | None, Option(help="What each text answers or summarises.")] = None
    group: Annotated[str | None, Option(help="Column whose equal values mark related rows.")] = None

    def columns(self) -> dict[str, Any]:
        """Return the arguments of `Judge.columns` that are the same for every criterion."""
        if self.no_text and self.text_column:
            raise InputError("Give --text-column or --no-text, not both.")
        return {
            "text": None if self.no_text else self.text_column or ["text"],
            "system": self.system_column,
            "context": self.context_column,
            "group": self.group,
            "rater": self.rater_column,
        }


@dataclass
class IntervalOptions:
    over: Annotated[
        str, Option(help="questions: intervals allow for other questions like these. sheet: for these rows only.")
    ] = "questions"
    level: Annotated[float, Option(help="Of every interval.")] = 0.9
    seed: Annotated[int, Option(help="Of the draws behind the intervals.")] = 0
