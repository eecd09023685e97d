"""From a name to a table's rows."""

import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

from ddbias_llm.errors import InputError
from ddbias_llm.io.tables import arrow, delimited, jsonl, workbook
from ddbias_llm.io.tables.table import Table, TableFile, find_header

MAX_WHOLE_BYTES = 2_000_000_000
UNSUPPORTED = (".xls", ".xlsb", ".ods", ".numbers", ".gz", ".zip")


def read_table(path: Path, columns: Sequence[str], encoding: str = "utf-8") -> Table:
    """The whole of `open_table`."""
    if path.is_file():
        _check_size(path, path)
    with open_table(path, columns, encoding) as file:
        return file.table(list(file.records()))


@contextmanager
def open_table(path: Path, columns: Sequence[str], encoding: str = "utf-8") -> Iterator[TableFile]:
    """A table that has all of `columns`. The path "-" is standard input, and "hf:NAME:SPLIT" a Hub dataset."""
    if (suffix := path.suffix.lower()) in UNSUPPORTED and not path.is_dir():
        raise InputError(f"{path} is a {suffix} file, which is not read; unpack it, or save it as .xlsx or .csv.")
    is_dataset = str(path).startswith(arrow.HUB_PREFIX) or path.is_dir()
    with nullcontext(path) if is_dataset else _on_disk(path) as stored:
        file = arrow.open_dataset(path) if is_dataset else _open_file(path, stored, columns, encoding)
        find_header(path, [file.header], columns)
        yield file


def _open_file(path: Path, stored: Path, columns: Sequence[str], encoding: str) -> TableFile:
    suffix = path.suffix.lower()
    if suffix in (".xlsx", ".xlsm"):
        return workbook.open_workbook(path, columns)
    if suffix == ".parquet":
        return arrow.open_parquet(path)
    lines = partial(_lines, path, stored, encoding)
    opening = next(filter(None, map(str.lstrip, lines())), "")[:1]
    if suffix in jsonl.SUFFIXES and opening == "[":
        _check_size(path, stored)
        return jsonl.open_array(path, "".join(lines()))
    if suffix in jsonl.SUFFIXES or (not suffix and opening == "{"):
        return jsonl.open_lines(path, lines)
    return delimited.open_delimited(path, lines, columns)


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


def _lines(path: Path, stored: Path, encoding: str) -> Iterator[str]:
    try:
        with stored.open(encoding=encoding, newline="") as file:
            first = file.readline().removeprefix("\N{BYTE ORDER MARK}")
            if "\0" in first:
                raise InputError(
                    f"{path} is not {encoding} text. If it is UTF-16, pass --encoding utf-16-le or utf-16-be."
                )
            yield first
            yield from file
    except UnicodeError as error:
        raise InputError(
            f"{path} is not {encoding} text. Save it as UTF-8, or name its encoding, such as --encoding cp1252 "
            "or --encoding utf-16."
        ) from error
    except LookupError as error:
        raise InputError(f"--encoding {encoding} is not a known text encoding.") from error


def _check_size(path: Path, stored: Path) -> None:
    if stored.stat().st_size > MAX_WHOLE_BYTES:
        raise InputError(f"{path} is over {MAX_WHOLE_BYTES // 10**9} GB, and would be read into memory; split it.")
