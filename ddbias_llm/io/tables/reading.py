"""From a name to a table's rows."""

import re
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from ddbias_llm.data.rows import name_rows
from ddbias_llm.errors import InputError, warn
from ddbias_llm.io.tables import arrow, delimited, jsonl, names, workbook
from ddbias_llm.io.tables.header import check_summaries, summary_rows
from ddbias_llm.io.tables.table import MAX_WHOLE_BYTES, Table, TableFile, size_of, too_large
from ddbias_llm.io.tables.text import TextFile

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
