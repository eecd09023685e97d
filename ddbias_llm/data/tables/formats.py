"""From a name to a table's rows."""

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
from ddbias_llm.data.tables import text as names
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
from ddbias_llm.data.tables.text import TextFile
from ddbias_llm.errors import InputError, warn

_JSON_OPENING = re.compile(r'\{\s*["}]|\[\s*[{\]]')


def read_table(path: Path, columns: Sequence[str], encoding: str = "utf-8") -> Table:
    """The whole of `open_table`, less a total or an average under it."""
    if path.is_file() and path.stat().st_size > MAX_WHOLE_BYTES:
        raise too_large(path)
    with open_table(path, columns, encoding) as file:
        records, size = [], 0
        for record in file.records():
            records.append(record)
            if (size := size + size_of(record)) > MAX_WHOLE_BYTES:  # a packed file's own size does not tell
                raise too_large(path)
        table = file.table(records)
    if summaries := summary_rows(table.cells):
        check_summaries(path, table.cells, summaries)
        warn(f"{path}, {name_rows(summaries)}: a summary of the rows above is left out.")
    return replace(table, cells=table.cells.drop(summaries), encoding=encoding)


@contextmanager
def open_table(path: Path, columns: Sequence[str], encoding: str = "utf-8") -> Iterator[TableFile]:
    """A table that has all of `columns`. The path "-" is standard input, and "hf:NAME:SPLIT" a Hub dataset."""
    is_dataset = str(path).startswith(arrow.HUB_PREFIX) or path.is_dir()
    with nullcontext(path) if is_dataset else _on_disk(path) as stored:
        file = arrow.open_dataset(path) if is_dataset else _open_file(TextFile(path, stored, encoding), columns)
        file.check_has(columns)
        yield file


def _open_file(text: TextFile, columns: Sequence[str]) -> TableFile:
    path, kind = text.path, names.format_of(text.path)
    if kind in names.UNREAD or (kind in names.BINARY and names.packing_of(path)):
        whole = kind + names.packing_of(path)
        raise InputError(f"{path} is a {whole} file, which is not read; unpack it, or save it as .xlsx or .csv.")
    if kind in names.WORKBOOKS:
        return workbook.open_workbook(path, text.stored, columns)
    if kind in names.PARQUET:
        return arrow.open_parquet(path, [text.stored])
    try:
        b"a".decode(text.encoding, "ignore")
    except (LookupError, ValueError) as error:
        raise InputError(f"--encoding {text.encoding} is not a known text encoding.") from error
    text = text.preferring_utf8()
    try:
        is_json = kind in names.JSON or (kind != ".csv" and _JSON_OPENING.match(text.opening()))
        return (jsonl.open_json if is_json else delimited.open_delimited)(text, columns)
    except InputError as error:
        if real := text.real_format():
            raise InputError(f"{path} is {real}.") from error
        raise


@contextmanager
def _on_disk(path: Path) -> Iterator[Path]:
    """A table is read more than once, so what comes through a pipe is kept in a temporary file."""
    if str(path) != "-" and path.is_file():
        yield path
        return
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch, "input")
        with nullcontext(sys.stdin.buffer) if str(path) == "-" else path.open("rb") as pipe, copy.open("wb") as file:
            shutil.copyfileobj(pipe, file)
        yield copy


# From rows to a file, or to standard output.

_TYPED = (".xlsx", *names.PARQUET, *names.JSON, names.DATASET)
_DELIMITED = ("", ".csv", ".tsv", ".txt")
_OTHERS = (
    ".xlsm .html .htm .xml .pdf .docx .yaml .feather .arrow .orc .avro .h5 .pkl .pickle .npy .db .sqlite .dta .sav"
)


def check_format(output: Path | None) -> None:
    """Refuse a name that promises another format than it would get."""
    if output is None:
        return
    kind = names.format_of(output)
    unknown = kind not in (*_TYPED, *_DELIMITED)
    other = kind in (*names.UNREAD, *_OTHERS.split()) or (unknown and get_close_matches(kind, _TYPED, cutoff=0.8))
    if other or (kind in names.BINARY and names.packing_of(output)) or str(output).startswith(arrow.HUB_PREFIX):
        raise InputError(f"Cannot write {output}; name a .csv, .tsv, .jsonl, .parquet, .xlsx or .dataset instead.")
    if unknown:
        warn(f"{kind} names no known format, so {output} is written as CSV.")


def check_writable(frame: pd.DataFrame, output: Path | None, rows_before: int = 0) -> None:
    """Refuse, before any long work, input columns that the output's format cannot hold."""
    if not rows_before:
        check_format(output)
    kind = names.format_of(output) if output else ""
    if kind == ".xlsx":
        workbook.check_fits(frame, rows_before)
    elif kind in _TYPED and not frame.columns.is_unique:
        raise InputError(f"{output} cannot hold two columns named {frame.columns[frame.columns.duplicated()][0]!r}.")


def write_table(
    frame: pd.DataFrame, output: Path | None, escape_formulas: bool = True, originals: Originals | None = None
) -> None:
    check_writable(frame, output)
    write_parts(lambda: [frame], output, escape_formulas, originals)


def write_parts(
    parts: Parts, output: Path | None, escape_formulas: bool = True, originals: Originals | None = None
) -> None:
    """Without a path, or with "-", CSV goes to standard output as it comes. Other outputs may call `parts` again.

    `escape_formulas` is for delimited text; the other formats keep a text apart from a formula anyway. Columns that
    the `originals` have are copied from there into a format that has their types.
    """
    if output is None or str(output) == "-":
        sys.stdout.flush()
        delimited.write_delimited(parts(), sys.stdout.buffer, ",", escape_formulas)
        return
    kind = names.format_of(output)
    with replacing(output) as draft:
        if kind == names.DATASET:
            arrow.write_dataset(parts, originals, draft)
            return
        with draft.open("wb") as plain, names.packed(plain, output, "wb") as file:
            if kind == ".xlsx":
                workbook.write_workbook(parts(), file)
            elif kind in names.PARQUET:
                arrow.write_parquet(parts, originals, file)
            elif kind in names.JSON:
                jsonl.write_lines(parts(), file)
            else:
                delimited.write_delimited(parts(), file, "\t" if kind == ".tsv" else ",", escape_formulas)


# A table of results, to print or to paste into a page.


def as_markdown(table: pd.DataFrame) -> str:
    flat = table.reset_index().fillna("")
    lines = [list(flat.columns), ["---"] * flat.shape[1], *flat.to_numpy()]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)
