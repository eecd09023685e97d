"""Reading and writing users' tables, in the format that a name implies. See docs/files.md."""

import sys
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from ddbias_llm.errors import InputError
from ddbias_llm.files import replacing
from ddbias_llm.tables import typed, workbook
from ddbias_llm.tables.delimited import as_delimited, read_delimited
from ddbias_llm.tables.table import Table, find_header

__all__ = ["Table", "check_writable", "read_table", "write_table"]

MAX_FILE_BYTES = 2_000_000_000
JSON_LINES = (".jsonl", ".ndjson", ".json")
UNSUPPORTED = (".xls", ".xlsb", ".ods", ".numbers", ".gz", ".zip")


def read_table(path: Path, columns: Sequence[str], encoding: str = "utf-8") -> Table:
    """A table that has all of `columns`. The path "-" is standard input, and "hf:NAME:SPLIT" a Hub dataset."""
    suffix = path.suffix.lower()
    if str(path).startswith(typed.HUB_PREFIX) or path.is_dir():
        cells = typed.read_dataset(path)
    elif suffix in UNSUPPORTED:
        raise InputError(f"{path} is a {suffix} file, which is not read; unpack it, or save it as .xlsx or .csv.")
    elif str(path) != "-" and path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is over {MAX_FILE_BYTES // 10**9} GB, and tables are read into memory; split it.")
    elif suffix in (".xlsx", ".xlsm"):
        return workbook.read_workbook(path, columns)
    elif suffix == ".parquet":
        cells = typed.read_parquet(path)
    else:
        text = _decode(path, sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes(), encoding)
        if not (suffix in JSON_LINES or (not suffix and text.lstrip().startswith("{"))):
            return read_delimited(path, text, columns)
        cells = typed.read_json_lines(path, text)
    find_header(path, [list(cells.columns)], columns)
    return Table(path, cells)


def check_writable(frame: pd.DataFrame, output: Path | None) -> None:
    """Refuse, before any long work, input columns that the output's format cannot hold."""
    suffix = output.suffix.lower() if output else ""
    if suffix in (*UNSUPPORTED, ".xlsm") or str(output).startswith(typed.HUB_PREFIX):
        raise InputError(f"Cannot write {output}; name a .csv, .tsv, .jsonl, .parquet, .xlsx or .dataset instead.")
    if suffix in (*JSON_LINES, ".parquet", ".dataset") and not frame.columns.is_unique:
        raise InputError(f"{output} cannot hold two columns named {frame.columns[frame.columns.duplicated()][0]!r}.")
    if suffix == ".xlsx":
        workbook.check_fits(frame)


def write_table(frame: pd.DataFrame, output: Path | None) -> None:
    """Without a path, or with "-", CSV goes to standard output."""
    check_writable(frame, output)
    if output is None or str(output) == "-":
        sys.stdout.flush()
        sys.stdout.buffer.write(as_delimited(typed.flattened(frame), ","))
        return
    suffix = output.suffix.lower()
    with replacing(output) as draft:
        if suffix == ".xlsx":
            workbook.write_workbook(typed.flattened(frame), draft)
        elif suffix == ".parquet":
            typed.write_parquet(frame, draft)
        elif suffix == ".dataset":
            typed.write_dataset(frame, draft)
        elif suffix in JSON_LINES:
            typed.write_json_lines(frame, draft)
        else:
            draft.write_bytes(as_delimited(typed.flattened(frame), "\t" if suffix == ".tsv" else ","))


def _decode(path: Path, data: bytes, encoding: str) -> str:
    try:
        text = data.decode(encoding).removeprefix("\N{BYTE ORDER MARK}")
    except UnicodeError as error:
        raise InputError(
            f"{path} is not {encoding} text. Save it as UTF-8, or name its encoding, such as --encoding cp1252 "
            "or --encoding utf-16."
        ) from error
    except LookupError as error:
        raise InputError(f"--encoding {encoding} is not a known text encoding.") from error
    if "\0" in text.partition("\n")[0]:
        raise InputError(f"{path} is not {encoding} text. If it is UTF-16, pass --encoding utf-16-le or utf-16-be.")
    return text
