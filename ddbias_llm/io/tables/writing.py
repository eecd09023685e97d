"""From rows to a file, or to standard output."""

import sys
from difflib import get_close_matches
from pathlib import Path

import pandas as pd

from ddbias_llm.errors import InputError, warn
from ddbias_llm.io.files import replacing
from ddbias_llm.io.tables import arrow, delimited, jsonl, names, workbook
from ddbias_llm.io.tables.originals import Originals
from ddbias_llm.io.tables.table import Parts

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
