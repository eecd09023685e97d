"""Reading and writing a table in the format that its name implies. A folder or a pattern may hold one in parts."""

import re
import shutil
import sys
import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from difflib import get_close_matches
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from ddbias_llm.data.files import is_pattern, matches, replacing, root_of
from ddbias_llm.data.rows import name_rows
from ddbias_llm.data.tables import arrow, delimited, jsonl, workbook
from ddbias_llm.data.tables.table import (
    MAX_WHOLE_BYTES,
    Originals,
    Parts,
    Record,
    Table,
    TableFile,
    check_summaries,
    size_of,
    summary_rows,
    too_large,
)
from ddbias_llm.data.tables.text import (
    BINARY,
    DATASET,
    JSON,
    PARQUET,
    TABLES,
    UNSUPPORTED,
    WORKBOOKS,
    TextFile,
    check_encoding,
    compression_of,
    format_of,
    with_compression,
)
from ddbias_llm.errors import InputError, warn

UNFINISHED = "_UNFINISHED"  # This file lies in a folder of results until all its parts are there.

_JSON_OPENING = re.compile(r'\{\s*["}]|\[\s*[{\]]')

_TYPED_OUTPUTS = (".xlsx", *PARQUET, *JSON, DATASET)
_DELIMITED_OUTPUTS = ("", ".csv", ".tsv", ".txt")
# CSV under such a name would mislead whoever opens it.
_REFUSED_OUTPUTS = (
    *UNSUPPORTED,
    *(".xlsm", ".html", ".htm", ".xml", ".pdf", ".docx", ".yaml", ".feather", ".arrow", ".orc", ".avro"),
    *(".h5", ".pkl", ".pickle", ".npy", ".db", ".sqlite", ".dta", ".sav"),
)
_ROWS_AT_ONCE = 16_384
_OF = " of "  # between a row's number and its file's name
_TYPO_LIKENESS = 0.8  # A suffix that is so like a known one, as .xslx is, counts as a typing error.


def files_of(path: Path, kinds: Collection[str] = TABLES) -> list[Path]:
    """Return the files that a pattern matches or a folder holds, in the order of their names, or else the path itself.

    A folder gives its Parquet files or, if it has none, those whose formats are of these `kinds`. Hidden files, a
    spreadsheet's locks and markers such as _SUCCESS are passed over.
    """
    if arrow.is_dataset(path):
        return [path]
    if is_pattern(path):
        found = [one for one in matches(path) if arrow.is_dataset(one) or (one.is_file() and not _is_marker(one))]
        if not found:
            raise InputError(f"No file matches {path}.")
        return found
    if not path.is_dir():
        return [path]
    found = [one for one in matches(path / "**" / "*") if format_of(one) in kinds and not _is_marker(one)]
    if (path / UNFINISHED).exists():
        raise InputError(f"{path} is the output of a run that has not finished; run that command again first.")
    files = [one for one in found if one.is_file()]
    files = [file for file in files if format_of(file) in PARQUET] or files
    if not files:
        raise InputError(f"{path} is a folder with neither tables nor a saved dataset; name a file.")
    if nested := [file for file in files if file.parent != path]:
        raise InputError(
            f"{path} has tables in folders of their own, such as {nested[0]}. To read those too, without the folders' "
            f"names, give the pattern '{path / '**' / '*'}{nested[0].suffix}'."
        )
    return files


def _is_marker(file: Path) -> bool:
    return file.name.startswith(("_", "~$"))


def are_parquet(files: Sequence[Path]) -> bool:
    return all(format_of(file) in PARQUET and not compression_of(file) for file in files)


def read_table(path: Path, columns: Sequence[str], encoding: str = "utf-8") -> Table:
    """Read a whole table into memory, and leave out a total or an average under its rows."""
    if path.is_file() and path.stat().st_size > MAX_WHOLE_BYTES:
        raise too_large(path)
    with open_table(path, columns, encoding) as file:
        table = _whole(file)
    summaries = []
    for cells in _by_file(table.cells):
        if found := summary_rows(cells):
            check_summaries(path, cells, found)
            warn(f"{path}, {name_rows(found)}: a summary of the rows above is left out.")
            summaries += found
    return replace(table, cells=table.cells.drop(summaries) if summaries else table.cells, encoding=encoding)


def _whole(file: TableFile) -> Table:
    """Read all the rows, a part at a time, since a record takes more memory than its row of a table."""
    parts: list[Table] = []
    size, unread = 0, file.records()
    while not parts or len(parts[-1].cells) == _ROWS_AT_ONCE:
        records: list[Record] = []
        shared: dict[str, str] = {}
        for number, cells in islice(unread, _ROWS_AT_ONCE):
            size += size_of((number, cells))
            if size > MAX_WHOLE_BYTES:  # A compressed file's own size does not show this.
                raise too_large(file.path)
            # Equal texts, such as the names of systems or a question with many answers, are held once.
            records.append((number, [shared.setdefault(cell, cell) if type(cell) is str else cell for cell in cells]))
        parts.append(file.table(records))
    filled = [part.cells for part in parts if len(part.cells)]
    return replace(parts[0], cells=pd.concat(filled)) if len(filled) > 1 else parts[0]


def _by_file(cells: pd.DataFrame) -> list[pd.DataFrame]:
    """Split the cells of a table into those of each file from which it was read."""
    if pd.api.types.is_integer_dtype(cells.index):
        return [cells]
    return [own for _, own in cells.groupby(lambda row: row.partition(_OF)[2], sort=False)]


@contextmanager
def open_table(path: Path, columns: Sequence[str], encoding: str = "utf-8") -> Iterator[TableFile]:
    """Open a table that must have all of `columns`. "-" is standard input, and "hf:NAME:SPLIT" a Hub dataset."""
    with ExitStack() as stack:
        if arrow.is_dataset(path):
            file = arrow.open_dataset(path)
        elif (files := files_of(path)) == [path]:
            file = _open_file(path, stack.enter_context(_on_disk(path)), columns, encoding)
        elif are_parquet(files):
            file = arrow.open_parquet(path, files)
        else:
            file = _one_after_another(path, [stack.enter_context(open_table(one, columns, encoding)) for one in files])
        file.check_has(columns)
        yield file


def _one_after_another(path: Path, files: Sequence[TableFile]) -> TableFile:
    """Make one table of files that have the same columns, in any order. Its rows are named as in "3 of a.csv"."""
    header, root = files[0].header, root_of(path)
    for file in files:
        if file.header != header and sorted(file.header) != sorted(set(header)):
            raise InputError(
                f"The files in {path} differ in their columns: {files[0].path} has {header!r:.200}, and {file.path} "
                f"has {file.header!r:.200}."
            )

    def records() -> Iterator[Record]:
        for file in files:
            order = range(len(header)) if file.header == header else list(map(file.header.index, header))
            name = file.path.relative_to(root).as_posix()
            for number, cells in file.records():
                yield f"{number}{_OF}{name}", [cells[position] for position in order]

    # Semicolons make a number such as 1.234 doubtful, so they count if any file has them.
    return TableFile(path, header, records, ";" if any(file.delimiter == ";" for file in files) else ",")


class RowReader:
    """Reads ranges of an open table's rows, each later than the last, in one pass over it."""

    def __init__(self, file: TableFile) -> None:
        self._file, self._records, self.position = file, file.records(), 0
        self._originals = file.originals and arrow.OriginalRows(file.originals)

    def take(self, rows: range) -> tuple[Table, Sequence[Any]]:
        """Return the rows at these positions, and the numbers that they have in the file."""
        skipped, self.position = rows.start - self.position, rows.stop
        if self._originals:
            return self._originals.as_table(self._file.path, rows), range(rows.start + 1, rows.stop + 1)
        table = self._file.table(list(islice(self._records, skipped, skipped + len(rows))))
        return table, table.cells.index.tolist()


@contextmanager
def _on_disk(path: Path) -> Iterator[Path]:
    """Yield a file that can be read more than once. What comes through a pipe is copied to a temporary one."""
    if str(path) != "-" and path.is_file():
        yield path
        return
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch, "input")
        with nullcontext(sys.stdin.buffer) if str(path) == "-" else path.open("rb") as pipe, copy.open("wb") as file:
            shutil.copyfileobj(pipe, file)
        yield copy


def _open_file(path: Path, stored: Path, columns: Sequence[str], encoding: str) -> TableFile:
    suffix = format_of(path)
    if suffix in UNSUPPORTED or _is_compressed_binary(path):
        suffixes = suffix + compression_of(path)
        raise InputError(f"{path} is a {suffixes} file, which is not read; unpack it, or save it as .xlsx or .csv.")
    if suffix in WORKBOOKS:
        return workbook.open_workbook(path, stored, columns)
    if suffix in PARQUET:
        return arrow.open_parquet(path, [stored])

    check_encoding(encoding)
    text = TextFile(path, stored, encoding)
    try:
        if suffix in JSON or (suffix != ".csv" and _JSON_OPENING.match(text.opening())):
            return jsonl.open_json(text, columns)
        return delimited.open_delimited(text, columns)
    except InputError as error:
        if description := text.other_format():
            raise InputError(f"{path} is {description}.") from error
        raise


def _is_compressed_binary(path: Path) -> bool:
    return format_of(path) in BINARY and bool(compression_of(path))


def write_table(
    frame: pd.DataFrame, output: Path | None, escape_formulas: bool = True, originals: Originals | None = None
) -> None:
    """Check and write a table that is held in memory. `write_parts` explains the arguments."""
    check_writable(frame, output)
    write_parts(lambda: [frame], output, escape_formulas, originals)


def write_parts(
    parts: Parts, output: Path | None, escape_formulas: bool = True, originals: Originals | None = None
) -> None:
    """Write a table part by part.

    Without a path, or with "-", CSV goes to standard output as it comes. Other outputs may call `parts` more than once.
    `escape_formulas` is for delimited text, since the other formats keep a text apart from a formula anyway. Columns
    that the `originals` have are copied from there into a format that has their types.
    """
    if output is None or str(output) == "-":
        sys.stdout.flush()
        delimited.write_delimited(parts(), sys.stdout.buffer, ",", escape_formulas)
        return
    suffix = format_of(output)
    with replacing(output) as draft:
        if suffix == DATASET:
            arrow.write_dataset(parts, originals, draft)
            return
        with draft.open("wb") as plain, with_compression(plain, output, "wb") as file:
            if suffix == ".xlsx":
                workbook.write_workbook(parts(), file)
            elif suffix in PARQUET:
                arrow.write_parquet(parts, originals, file)
            elif suffix in JSON:
                jsonl.write_lines(parts(), file)
            else:
                delimited.write_delimited(parts(), file, "\t" if suffix == ".tsv" else ",", escape_formulas)


def check_writable(frame: pd.DataFrame, output: Path | None, rows_before: int = 0) -> None:
    """Refuse, before any long work, an output whose format is not written or cannot hold these rows."""
    if output is None:
        return
    if not rows_before:
        _check_output_name(output)
    suffix = format_of(output)
    if suffix == ".xlsx":
        workbook.check_fits(frame, rows_before)
    elif suffix in _TYPED_OUTPUTS and not frame.columns.is_unique:
        raise InputError(f"{output} cannot hold two columns named {frame.columns[frame.columns.duplicated()][0]!r}.")


def _check_output_name(output: Path) -> None:
    """Refuse a name that promises another format than the file would get."""
    suffix = format_of(output)
    is_known = suffix in (*_TYPED_OUTPUTS, *_DELIMITED_OUTPUTS)
    is_typo = not is_known and get_close_matches(suffix, _TYPED_OUTPUTS, cutoff=_TYPO_LIKENESS)
    is_on_hub = str(output).startswith(arrow.HUB_PREFIX)
    if suffix in _REFUSED_OUTPUTS or is_typo or is_on_hub or _is_compressed_binary(output):
        raise InputError(f"Cannot write {output}; name a .csv, .tsv, .jsonl, .parquet, .xlsx or .dataset instead.")
    if not is_known:
        warn(f"{suffix} names no known format, so {output} is written as CSV.")


def as_markdown(table: pd.DataFrame) -> str:
    """Return a table of results in Markdown, with its index as the first columns."""
    flat = table.reset_index().fillna("")
    lines = [list(flat.columns), ["---"] * flat.shape[1], *flat.to_numpy()]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)
