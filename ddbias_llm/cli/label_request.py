"""What `ddbias label` was asked, whether for a sheet or for the page, and the command that reads the labels."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ddbias_llm.cli.options import EncodingOptions, Ends, parse_choices

if TYPE_CHECKING:
    from ddbias_llm.auditing.labelling.draw import DrawColumns
    from ddbias_llm.data.replies import ReplyReader

Flags = Mapping[str, Sequence[object]]  # the values with which each flag is given


@dataclass(frozen=True)
class LabelRequest:
    sheet: Path
    output: Path | None
    rounds: Sequence[Path]  # the files of earlier labels
    columns: "DrawColumns"
    scale: Ends
    step: float | None
    choices: str | None
    seed: int
    encodings: EncodingOptions

    @property
    def reader(self) -> "ReplyReader":
        """The reader of the labels that are asked for."""
        from ddbias_llm.auditing.labelling.drop_down import label_reader

        return label_reader(self.scale, self.step, None if self.choices is None else parse_choices(self.choices))

    def audit_command(self) -> str:
        score = "" if self.columns.criteria else " --score-column JUDGE"
        return self.command("audit", {}) + score

    def command(self, name: str, further_flags: Flags) -> str:
        """Write a command that reads the sheet and all its labels."""
        from ddbias_llm.auditing.labelling.criterion import FLAG, flag_values

        columns, output, encoding = self.columns, self.output, self.encodings.of_input
        flags: Flags = {
            "--labels": [*self.rounds, output if output and str(output) != "-" else "FILLED"],
            "--text-column": [] if list(columns.texts) == ["text"] else columns.texts,
            "--context-column": [columns.context] if columns.context else [],
            "--system-column": columns.systems,
            "--label-column": columns.chosen_raters,
            FLAG: flag_values(columns.criteria),
            "--rater-column": [columns.rater] if columns.rater else [],
            "--input-encoding": [encoding] if encoding != "utf-8" else [],
            "--choices": [self.choices] if self.choices else [],
            **further_flags,
        }
        words = [str(word) for flag, values in flags.items() for value in values for word in (flag, value)]
        scale = "" if self.choices else f" --scale {in_words(self.scale)}"
        return f"ddbias {name} {shlex.join([str(self.sheet), *words])}{scale}"


def in_words(ends: Ends) -> str:
    return f"{ends[0]:.12g} {ends[1]:.12g}" if ends else "LOW HIGH"
