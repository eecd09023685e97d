"""Ids that find a sheet's rows again by their content, and tell a rater nothing.

An id is `id-NAMES-TEXTS-ROW[SYSTEMS]-TWINS`, in hexadecimal hashes. NAMES finds the columns that were shown, and TEXTS
the rows that have those texts. Among such twins ROW, of all cells, finds the one drawn. If cells have changed since,
its SYSTEMS do, and TWINS says whether that can be trusted. Filled sheets outlive releases, so no hash may change.
"""

import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, reduce
from hashlib import blake2b
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ddbias_llm.data.replies import MISSING
from ddbias_llm.data.rows import as_text
from ddbias_llm.data.tables.delimited import unescaped
from ddbias_llm.data.tables.table import Table, header_key
from ddbias_llm.learner import Indices

Hashes = NDArray[np.uint64]

EXACT_BITS = 40

_NAME_DIGITS, _TEXT_DIGITS, _ROW_DIGITS, _SYSTEM_DIGITS = 2, 12, 8, 4
_NO_TWINS, _IN_OTHER_SYSTEMS, _IN_ITS_SYSTEM = range(3)
_ID = re.compile(r"id-((?:[0-9a-f]{2}){1,3})-([0-9a-f]{12})-([0-9a-f]{8})((?:[0-9a-f]{4}){0,2})-([012])")
_NUMBER = re.compile(r"-?\d+([.,]\d+)?([eE][+-]?\d+)?", re.ASCII)


class RowId(NamedTuple):
    names: tuple[int, ...]
    texts: int
    row: int
    systems: tuple[int, ...]
    twins: int
    exact: int | None = None  # the `exact_hashes` of its texts, which a draw's record adds

    @classmethod
    def parse(cls, text: str) -> "RowId | None":
        if not (match := _ID.fullmatch(text.strip().lower())):
            return None
        names, texts, row, systems, twins = match.groups()
        return cls(
            _split(names, _NAME_DIGITS), int(texts, 16), int(row, 16), _split(systems, _SYSTEM_DIGITS), int(twins)
        )

    def __str__(self) -> str:
        names = "".join(f"{name:0{_NAME_DIGITS}x}" for name in self.names)
        systems = "".join(f"{system:0{_SYSTEM_DIGITS}x}" for system in self.systems)
        return f"id-{names}-{self.texts:0{_TEXT_DIGITS}x}-{self.row:0{_ROW_DIGITS}x}{systems}-{self.twins}"


class Found(NamedTuple):
    position: int
    shown: tuple[int, ...]  # the positions of the columns
    exact: int  # the `exact_hashes` of the row's texts
    has_question: bool  # among those texts
    certain: bool  # else the row has the texts that were shown, and may answer another question than the one drawn


def make_ids(sheet: Table, positions: Indices, shown: Sequence[str], systems: Sequence[str]) -> list[RowId]:
    """Return the ids of the rows at these positions, of which raters see the `shown` columns."""
    shown_columns = [sheet.position(name) for name in shown]
    system_columns = [sheet.position(name) for name in systems]
    names = tuple(_name_tags(sheet)[shown_columns].tolist())

    # Only the drawn rows and their twins, which show the same texts, need all their cells hashed.
    texts = text_hashes(sheet.cells.iloc[:, shown_columns])
    twins = np.flatnonzero(np.isin(texts, texts[positions]))
    texts = texts[twins]
    cells = _cell_hashes(sheet.cells.iloc[twins])
    row_tags = _row_tags(texts, cells)
    system_tags = _system_tags(texts, cells[:, system_columns])

    has_twin = pd.Series(texts).duplicated(keep=False)
    has_twin_in_its_system = pd.DataFrame(np.column_stack([texts, system_tags])).duplicated(keep=False)
    kinds = np.select([has_twin_in_its_system, has_twin], [_IN_ITS_SYSTEM, _IN_OTHER_SYSTEMS], _NO_TWINS)
    return [
        RowId(names, int(texts[at]), int(row_tags[at]), tuple(system_tags[at].tolist()), int(kinds[at]))
        for at in np.searchsorted(twins, positions)
    ]


def find_rows(sheet: Table, ids: Iterable[RowId], sides: int = 1) -> dict[RowId, Found]:
    """Find each id's row, whatever the order of the ids. An id that no row fits is left out.

    A row has so many `sides` that were judged. A column that was shown before those is their question.
    """
    ids = sorted(set(ids), key=lambda row_id: (str(row_id), row_id.exact or 0))
    found: dict[RowId, Found] = {}
    for names, shown in _shown_columns(sheet, ids):
        if left := [row_id for row_id in ids if row_id.names == names and row_id not in found]:
            found |= _find_among_twins(sheet, left, shown, sides, {row.position for row in found.values()})
    return found


def are_of_other_systems(ids: Iterable[str], sheet: Table, systems: Sequence[str]) -> list[bool]:
    """Say for each id whether it was drawn from a system that the sheet's columns of `systems` do not name."""
    row_ids = [RowId.parse(text) for text in ids]
    if not (row_ids and systems):
        return [False] * len(row_ids)
    headers = [sheet.cells.columns[sheet.position(name)] for name in systems]
    names = list(dict.fromkeys(_text(cell) for name in systems for cell in sheet.cells.iloc[:, sheet.position(name)]))
    cells = _cell_hashes(pd.DataFrame(dict.fromkeys(headers, names))).reshape(1, -1)

    def is_of_another(row_id: RowId) -> bool:
        return not np.isin(row_id.systems, _system_tags(np.array([row_id.texts], np.uint64), cells)).all()

    return [row_id is not None and is_of_another(row_id) for row_id in row_ids]


def text_hashes(shown: pd.DataFrame) -> Hashes:
    """Return a hash of each row's cells that survives a spreadsheet, which may turn 3.10 into 3.1."""
    return _tag(_row_hashes(shown, _plain), _TEXT_DIGITS)


def exact_hashes(shown: pd.DataFrame) -> Hashes:
    """Return a hash of each row's cells that tells 3.10 from 3.1, and N/A from nothing."""
    return _tag(_row_hashes(shown, _as_written), EXACT_BITS // 4)


def mix(hashes: Hashes) -> Hashes:
    """Scramble the bits with the finalizer of SplitMix64."""
    hashes = (hashes ^ (hashes >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    hashes = (hashes ^ (hashes >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return hashes ^ (hashes >> np.uint64(31))


def _row_hashes(cells: pd.DataFrame, normalise: Callable[[str], str]) -> Hashes:
    by_column = (_hashes(column, normalise) for _, column in cells.items())
    return reduce(lambda earlier, column: mix(earlier) + column, by_column)


def _shown_columns(sheet: Table, ids: Sequence[RowId]) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """Give the ids' tags of headers, each with the positions of columns. A tag is short, so several may have it."""
    header_tags = _name_tags(sheet)
    for names in dict.fromkeys(row_id.names for row_id in ids):
        for shown in product(*(np.flatnonzero(header_tags == name).tolist() for name in names)):
            yield names, shown


def _rows_with_texts(sheet: Table, ids: list[RowId], shown: tuple[int, ...]) -> tuple[Indices, Hashes, Hashes]:
    """Return the positions of the rows that show some id's texts, and the hashes of their texts and of their cells."""
    texts = text_hashes(sheet.cells.iloc[:, list(shown)])
    positions = np.flatnonzero(np.isin(texts, np.array([row_id.texts for row_id in ids], np.uint64)))
    return positions, texts[positions], _cell_hashes(sheet.cells.iloc[positions])


def _find_unchanged(ids: list[RowId], texts: Hashes, cells: Hashes) -> dict[RowId, int]:
    """Find among some rows those whose cells are all as they were, though the sheet may have gained columns."""
    found: dict[RowId, int] = {}
    for columns in _earlier_columns(cells.shape[1]):
        if len(found) == len(ids):
            break
        keys = zip(texts.tolist(), _row_tags(texts, cells[:, columns]).tolist(), strict=True)
        place_of = {key: place for place, key in enumerate(keys)}
        for row_id in ids:
            if row_id not in found and (row_id.texts, row_id.row) in place_of:
                found[row_id] = place_of[row_id.texts, row_id.row]
    return found


def _find_among_twins(
    sheet: Table, ids: list[RowId], shown: tuple[int, ...], sides: int, taken: set[int]
) -> dict[RowId, Found]:
    """Find ids among the rows that have their texts in the `shown` columns. Other ids already lead to those `taken`."""
    positions, texts, cells = _rows_with_texts(sheet, ids, shown)
    shown_cells = sheet.cells.iloc[positions, list(shown)]
    exact = exact_hashes(shown_cells)
    has_question = [len(shown) > sides and bool(_text(cell).strip()) for cell in shown_cells.iloc[:, 0]]
    with_texts = pd.Series(positions).groupby(texts).indices
    twins_of = {}
    for row_id in (row_id for row_id in ids if row_id.texts in with_texts):
        twins = with_texts[row_id.texts]
        twins_of[row_id] = twins if row_id.exact is None else twins[exact[twins] == row_id.exact]

    unchanged = _find_unchanged(list(twins_of), texts, cells)
    unchanged = {row_id: twin for row_id, twin in unchanged.items() if twin in twins_of[row_id]}

    def found_at(twin: int, is_the_one_drawn: bool) -> Found:
        # Without its question, an answer such as "Yes" may be any of several.
        is_certain = is_the_one_drawn or has_question[twin]
        return Found(int(positions[twin]), shown, int(exact[twin]), has_question[twin], is_certain)

    found = {row_id: found_at(twin, True) for row_id, twin in unchanged.items()}

    # The other ids settle for a row with the same texts, and of the same systems if there is one.
    taken = taken | {row.position for row in found.values()}
    cell_tags = _system_tags(texts, cells)
    for row_id, twins in twins_of.items():
        if row_id in found or not len(twins):
            continue
        if row_id.systems == tuple(cell_tags[twins[0], list(shown)].tolist()):
            continue  # It showed only its systems, and those do not tell one row from another.
        own = twins
        for system in row_id.systems:
            own = own[(cell_tags[own] == system).any(axis=1)]
        may_be_any = has_question[twins[0]] or row_id.twins == _NO_TWINS
        candidates = twins if may_be_any and not len(own) else own
        if len(candidates):
            twin = next((twin for twin in candidates if positions[twin] not in taken), candidates[0])
            found[row_id] = found_at(twin, len(candidates) == 1 and row_id.twins != _IN_ITS_SYSTEM)
            taken.add(found[row_id].position)
    return found


def _earlier_columns(count: int) -> Iterator[list[int]]:
    """Give the sets of columns that a sheet may have had: all, all but some at the end, or all but one."""
    yield from (list(range(end)) for end in range(count, 0, -1))
    yield from ([column for column in range(count) if column != added] for added in range(count - 1))


def _row_tags(texts: Hashes, cells: Hashes) -> Hashes:
    """Rows that are equal in every cell are told apart by how many came before."""
    rows = texts + cells.sum(axis=1, dtype=np.uint64)
    return _tag(mix(rows) + pd.Series(rows).groupby(rows).cumcount().to_numpy(np.uint64), _ROW_DIGITS)


def _system_tags(texts: Hashes, cells: Hashes) -> Hashes:
    """Mix the cells with the texts, so that the ids of one system's rows have nothing in common."""
    return _tag(texts[:, None] + cells, _SYSTEM_DIGITS)


def _name_tags(sheet: Table) -> Hashes:
    return _tag(_hashes(map(header_key, sheet.cells.columns), _plain), _NAME_DIGITS)


def _cell_hashes(cells: pd.DataFrame) -> Hashes:
    names = _hashes(map(header_key, cells.columns), _plain)
    return mix(np.column_stack([_hashes(column, _plain) for _, column in cells.items()]) + names)


def _hashes(cells: Iterable[Any], normalise: Callable[[str], str]) -> Hashes:
    digest = lru_cache(10_000)(lambda text: blake2b(normalise(text).encode(errors="replace"), digest_size=8).digest())
    texts = (cell if isinstance(cell, str) else _text(cell) for cell in cells)
    return np.frombuffer(b"".join(map(digest, texts)), "<u8")


def _text(cell: Any) -> str:
    return json.dumps(cell, ensure_ascii=False, default=str) if isinstance(cell, list | dict) else as_text(cell)


def _as_written(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip().replace("\r\n", "\n"))


def _plain(text: str) -> str:
    """Return a cell without what another file format or a spreadsheet would change.

    >>> [_plain(text) for text in ("4.0", "3,50", "TRUE", "N/A", "'=1", " a\\r\\nb ")]
    ['4', '3.5', 'true', '', '=1', 'a\\nb']
    """
    text = _as_written(unescaped(text))
    if len(text) <= len("false") and text.upper() in (*MISSING, "TRUE", "FALSE"):
        return "" if text.upper() in MISSING else text.lower()
    if not text.isdigit() and _NUMBER.fullmatch(text):
        return f"{float(text.replace(',', '.')):.12g}"
    return text


def _tag(hashes: Hashes, digits: int) -> Hashes:
    """Shorten hashes to so many hexadecimal digits."""
    return mix(hashes) >> np.uint64(64 - 4 * digits)


def _split(text: str, digits: int) -> tuple[int, ...]:
    return tuple(int(text[start : start + digits], 16) for start in range(0, len(text), digits))
