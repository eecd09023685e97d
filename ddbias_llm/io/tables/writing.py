"""From rows to a file, or to standard output."""

import sys
from pathlib import Path

import pandas as pd

from ddbias_llm.errors import InputError
from ddbias_llm.io.files import replacing
from ddbias_llm.io.tables import arrow, delimited, jsonl, workbook
from ddbias_llm.io.tables.reading import UNSUPPORTED
from ddbias_llm.io.tables.table import Parts


def check_writable(frame: pd.DataFrame, output: Path | None, rows_before: int = 0) -> None:
    """Refuse, before any long work, input columns that the output's format cannot hold."""
    suffix = output.suffix.lower() if output else ""
    if suffix in (*UNSUPPORTED, ".xlsm") or str(output).startswith(arrow.HUB_PREFIX):
        raise InputError(f"Cannot write {output}; name a .csv, .tsv, .jsonl, .parquet, .xlsx or .dataset instead.")
    if suffix in (*jsonl.SUFFIXES, ".parquet", ".dataset") and not frame.columns.is_unique:
        raise InputError(f"{output} cannot hold two columns named {frame.columns[frame.columns.duplicated()][0]!r}.")
    if suffix == ".xlsx":
        workbook.check_fits(frame, rows_before)


def write_table(frame: pd.DataFrame, output: Path | None, escape_formulas: bool = False) -> None:
    check_writable(frame, output)
    write_parts(lambda: [frame], output, escape_formulas)


def write_parts(parts: Parts, output: Path | None, escape_formulas: bool = False) -> None:
    """Without a path, or with "-", CSV goes to standard output as it comes. Other outputs may call `parts` again.

    `escape_formulas` is for delimited text; the other formats keep a text apart from a formula anyway.
    """
    if output is None or str(output) == "-":
        sys.stdout.flush()
        delimited.write_delimited(map(jsonl.flattened, parts()), sys.stdout.buffer, ",", escape_formulas)
        return
    suffix = output.suffix.lower()
    with replacing(output) as draft:
        if suffix == ".xlsx":
            workbook.write_workbook(map(jsonl.flattened, parts()), draft)
        elif suffix == ".parquet":
            arrow.write_parquet(parts, draft)
        elif suffix == ".dataset":
            arrow.write_dataset(parts, draft)
        elif suffix in jsonl.SUFFIXES:
            jsonl.write_lines(parts(), draft)
        else:
            delimiter = "\t" if suffix == ".tsv" else ","
            with draft.open("wb") as file:
                delimited.write_delimited(map(jsonl.flattened, parts()), file, delimiter, escape_formulas)
