"""Reading and writing a table in the format that its name implies."""

import re
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path

import pandas as pd

from ddbias_llm.data.files import replacing
from ddbias_llm.data.rows import name_rows
from ddbias_llm.data.tables import arrow, delimited, jsonl, workbook
from ddbias_llm.data.tables.table import (
    MAX_WHOLE_BYTES,
    Originals,
    Parts,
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
    UNSUPPORTED,
    WORKBOOKS,
    TextFile,
    check_encoding,
    compression_of,
    format_of,
    with_compression,
)
from ddbias_llm.errors import InputError, warn

_JSON_OPENING = re.compile(r'\{\s*["}]|\[\s*[{\]]')

_TYPED_OUTPUTS = (".xlsx", *PARQUET, *JSON, DATASET)
_DELIMITED_OUTPUTS = ("", ".csv", ".tsv", ".txt")
# CSV under such a name would mislead whoever opens it.
_REFUSED_OUTPUTS = (
    *UNSUPPORTED,
    *(".xlsm", ".html", ".htm", ".xml", ".pdf", ".docx", ".yaml", ".feather", ".arrow", ".orc", ".avro"),
    *(".h5", ".pkl", ".pickle", ".npy", ".db", ".sqlite", ".dta", ".sav"),
)
_TYPO_LIKENESS = 0.8  # A suffix that is so like a known one, as .xslx is, counts as a typing error.


def read_table(path: Path, columns: Sequence[str], encoding: str = "utf-8") -> Table:
    """Read a whole table into memory, and leave out a total or an average under its rows."""
    if path.is_file() and path.stat().st_size > MAX_WHOLE_BYTES:
        raise too_large(path)
    with open_table(path, columns, encoding) as file:
        records, size = [], 0
        for record in file.records():
            records.append(record)
            size += size_of(record)
            if size > MAX_WHOLE_BYTES:  # A compressed file's own size does not show this.
                raise too_large(path)
        table = file.table(records)
    if summaries := summary_rows(table.cells):
        check_summaries(path, table.cells, summaries)
        warn(f"{path}, {name_rows(summaries)}: a summary of the rows above is left out.")
    return replace(table, cells=table.cells.drop(summaries), encoding=encoding)


@contextmanager
def open_table(path: Path, columns: Sequence[str], encoding: str = "utf-8") -> Iterator[TableFile]:
    """Open a table that must have all of `columns`. "-" is standard input, and "hf:NAME:SPLIT" a Hub dataset."""
    is_dataset = str(path).startswith(arrow.HUB_PREFIX) or path.is_dir()
    with nullcontext(path) if is_dataset else _on_disk(path) as stored:
        file = arrow.open_dataset(path) if is_dataset else _open_file(path, stored, columns, encoding)
        file.check_has(columns)
        yield file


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
