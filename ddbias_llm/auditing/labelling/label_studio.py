"""Label Studio's exports of a blind sheet, as a filled sheet with a row for each annotation.

Its JSON has a task for each row, with our columns under `data`. Its CSV has those columns, and one for each control.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from ddbias_llm.auditing.labelling.blind_sheet import DRAW, ID, LABEL, NOTES
from ddbias_llm.auditing.labelling.label_table import RATER, SKIP, TIME, LabelTable
from ddbias_llm.errors import InputError
from ddbias_llm.io.tables import Table
from ddbias_llm.io.tables.header import header_key

ABOUT_AN_ANNOTATION = ("annotator", "annotation_id", "created_at", "updated_at", "lead_time")
OTHER_BOOKKEEPING = ("agreement", "history")
RENAMED_DATA = "_data_"  # opens the header of one of our columns that has a control's name
SKIP_REASON = "skipped in Label Studio"
LABEL_VALUES = ("rating", "number", "choices")  # the fields in which the controls keep a label


def from_label_studio(table: Table) -> Table:
    """Return an export as a filled sheet, and any other table as it is."""
    if table.has("annotations") and table.has("data"):
        return _as_label_table(table, list(_annotations(table)))
    if all(map(table.has, ABOUT_AN_ANNOTATION)):
        return _as_label_table(table, list(_flat_annotations(table)))
    return table


def _annotations(table: Table) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, data, annotations in table.cells[["data", "annotations"]].itertuples():
        try:
            for annotation in annotations:
                yield number, {ID: data[ID], DRAW: data.get(DRAW), **_answers(annotation)}
        except (KeyError, TypeError, AttributeError) as error:
            raise InputError(
                f"{table.path}, task {number} is not a task of Label Studio's with the {ID!r} of a blind sheet."
            ) from error


def _answers(annotation: Mapping[str, Any]) -> dict[str, Any]:
    is_skipped = annotation.get("was_cancelled")
    results = [] if is_skipped else annotation["result"]
    values = {result["from_name"]: result["value"] for result in results if "value" in result}
    labels = {name: _label(value) for name, value in values.items() if set(value) & set(LABEL_VALUES)}
    notes = [line for value in values.values() if isinstance(value.get("text"), list) for line in value["text"]]
    rater = annotation.get("completed_by")
    return {
        **labels,
        NOTES: "\n".join(notes),
        RATER: rater.get("email", rater.get("id")) if isinstance(rater, Mapping) else rater,
        TIME: annotation.get("updated_at"),
        SKIP: SKIP_REASON if is_skipped else None,
    }


def _flat_annotations(table: Table) -> Iterator[tuple[int, dict[str, Any]]]:
    if len(table.cells) and table.column(ID).str.isdigit().all():
        raise InputError(
            f"{table.path} has Label Studio's own numbers in place of the rows' ids, as its JSON-MIN has. "
            "Export the project as JSON or CSV."
        )
    dropped = set(map(header_key, [ID, NOTES, DRAW, *ABOUT_AN_ANNOTATION, *OTHER_BOOKKEEPING]))
    kept = [name for name in table.cells if header_key(name) not in dropped]
    kept = [name for name in kept if not str(name).strip().lower().startswith(RENAMED_DATA)]
    about = {ID: table.column(ID), RATER: table.column("annotator"), TIME: table.column("updated_at")}
    about |= {name: table.column(name) for name in (NOTES, DRAW) if table.has(name)}
    for number in table.cells.index[table.filled("annotation_id")]:
        cells = {name: _unpacked(table.cells.at[number, name]) for name in kept}
        yield number, cells | {name: column[number] for name, column in about.items()}


def _unpacked(cell: Any) -> Any:
    """Take the label out of a cell such as `[{"rating": 4}]`."""
    if not (isinstance(cell, str) and cell.startswith(tuple(f'[{{"{field}":' for field in LABEL_VALUES))):
        return cell
    try:
        (value,) = json.loads(cell)
    except ValueError:
        return cell
    return _label(value)


def _label(value: Mapping[str, Any]) -> Any:
    """Return a control's label. Several choices stay a list."""
    label = next(value[field] for field in LABEL_VALUES if field in value)
    if not isinstance(label, list):
        return label
    return label[0] if len(label) == 1 else label or None


def _as_label_table(table: Table, annotations: list[tuple[int, dict[str, Any]]]) -> LabelTable:
    """Keep each rater's latest annotation of a row. A task's further annotations get numbers after the last task."""
    if not annotations:
        raise InputError(f"{table.path} holds no annotations yet.")
    numbers, rows = zip(*annotations, strict=True)
    index = pd.Series(numbers)
    is_further = index.duplicated()
    index[is_further] = index.max() + is_further.cumsum()[is_further]
    cells = pd.DataFrame(list(rows), index=index.to_numpy(), dtype=object)
    times = pd.to_datetime(cells[TIME], utc=True, format="ISO8601", errors="coerce")
    cells[TIME] = (times - pd.Timestamp(0, tz="UTC")).dt.total_seconds()
    cells = cells.sort_values(TIME, kind="stable", na_position="first")
    cells = cells.drop_duplicates([ID, RATER], keep="last").sort_index().astype(object)

    controls = cells.columns.difference([ID, RATER, NOTES, DRAW, TIME, SKIP])
    has_several = cells[controls].map(lambda label: isinstance(label, list)).any(axis=1)
    if has_several.any():
        raise InputError(f"{table.path}, row {has_several.idxmax()} has several choices for one label; keep one.")
    if len(controls) == 1:
        cells = cells.rename(columns={controls[0]: LABEL})
    return LabelTable(table.path, cells.where(cells.notna(), None))
