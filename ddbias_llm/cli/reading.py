"""How `audit`, `compare` and `label` read their sheets and logs, and where the labels that they ask for go."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument

from ddbias_llm.cli.options import EncodingOptions, IntervalOptions, LogOptions, ScaleOptions, SheetOptions, flags_of
from ddbias_llm.cli.settings import from_the_file
from ddbias_llm.errors import InputError

if TYPE_CHECKING:
    from ddbias_llm.data.tables import Table
    from ddbias_llm.labels.columns import SheetColumns

JudgedFiles = Annotated[list[Path], Argument(help="Sheets of judged rows, or logs of promptfoo, Inspect or DeepEval.")]


@dataclass
class ReadingOptions:
    """The flags that say how to read judged rows and their labels."""

    sheet: SheetOptions
    scale: ScaleOptions
    intervals: IntervalOptions
    encodings: EncodingOptions
    logs: LogOptions = field(default_factory=LogOptions)

    def tables(self, files: Sequence[Path], columns: "SheetColumns", needed: Sequence[str] = ()) -> list["Table"]:
        """Read each sheet and log. A single one must also have the `needed` columns."""
        from ddbias_llm.auditing.sources import read_sources
        from ddbias_llm.labels.arguments import ReadTable

        logs = self.logs
        tables = read_sources(files, columns, logs.metric, self.encodings.of_input, logs.system_from or [], needed)
        if not any(isinstance(table, ReadTable) for table in tables):
            if logs.metric is not None and not from_the_file("metric"):
                raise InputError("--metric chooses among a log's metrics; for a sheet, name its --score-column.")
            if logs.system_from and not from_the_file("system-from"):
                raise InputError("--system-from chooses among a log's fields; for a sheet, name its --system-column.")
        return tables

    def table(self, files: Sequence[Path], columns: "SheetColumns", needed: Sequence[str] = ()) -> "Table":
        """Read the sheets and logs as one table."""
        from ddbias_llm.auditing.sources import stack
        from ddbias_llm.labels.blind_sheet import label_reader

        tables, (*_, choices, classes) = self.tables(files, columns, needed), self.scale.of_labels()
        return stack(tables, columns.with_usual_columns(tables), label_reader(None, None, choices, classes))

    def filled_sheets(self, output: Path | None = None) -> list["Table"]:
        """Read the files of labels, other than an `output` that lies in a folder of them."""
        from ddbias_llm.labels.arguments import as_filled_sheets

        return as_filled_sheets(self.sheet.label_files(output), self.encodings.of_clean)

    def flags(self, further_labels: Path | str | None) -> dict[str, Any]:
        """Return the flags with which a later command reads the same, and a further file of labels."""
        flags, given = (
            flags_of(self.scale, self.intervals, self.encodings, self.logs, self.sheet),
            self.sheet.labels or [],
        )
        is_among_them = further_labels is None or self.reads_labels_in(Path(further_labels))
        return flags | {"--labels": given if is_among_them else [*given, further_labels]}

    def check_is_apart(self, flag: str, output: Path | None) -> None:
        """Refuse an output that holds no labels, and would be read as a file of them the next time."""
        if output and self.reads_labels_in(output):
            raise InputError(f"{flag} {output} would lie among the files of --labels; choose another place.")

    def reads_labels_in(self, path: Path) -> bool:
        """Say whether `--labels` names a file, or a folder in which it would be found."""
        from ddbias_llm.labels.arguments import is_a_table

        given = [one.resolve() for one in self.sheet.labels or []]
        return path.resolve() in given or (is_a_table(path) and any(map(path.resolve().is_relative_to, given)))


def sheet_to_fill(given: Path | None) -> Path | None:
    """Return the blind sheet to write. In a folder, it is the first of todo.xlsx, todo-2.xlsx and so on that is free.

    A sheet in which nothing has been typed is free, so that running a command twice leaves only one.
    """
    from ddbias_llm.labels.blind_sheet import check_unfilled
    from ddbias_llm.report.commands import FIRST_TODO

    if given is None or not given.is_dir() or given.suffix == ".dataset":
        return given
    for number in count(1):
        path = given / FIRST_TODO.with_stem(FIRST_TODO.stem + f"-{number}" * (number > 1))
        with suppress(InputError):
            check_unfilled(path)
            break
    return path
