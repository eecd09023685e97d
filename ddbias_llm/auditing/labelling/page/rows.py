"""What a rater may see of a sheet: its rows' ids and texts. Nothing else is kept here, so nothing else can be sent."""

from collections.abc import Sequence
from hashlib import blake2b

from ddbias_llm.auditing.labelling.draw import Draw
from ddbias_llm.auditing.labelling.ids import RowId, find_rows
from ddbias_llm.auditing.labelling.label_file import Entry, name_key
from ddbias_llm.auditing.labelling.record import Mark
from ddbias_llm.io.tables import Table


class BlindRows:
    """The rows of a draw, and those that `earlier` entries are about. Such a row keeps its earlier id."""

    def __init__(self, draw: Draw, sides: int, earlier: Sequence[Entry]) -> None:
        positions = draw.rows.tolist()
        found = _find(draw.table, earlier, sides)
        self.earlier = [entry for entry, _ in found]  # those of the entries that have a row
        self.position_of = dict(zip(draw.ids, positions, strict=True)) | {entry.id: row for entry, row in found}
        self.id_of = {position: row_id for row_id, position in self.position_of.items()}
        self._record, self._drawn = draw.record, dict(zip(positions, draw.cells, strict=True))
        self._drawn_earlier = {row: entry.draw for entry, row in found}
        shown = [draw.table.column(name).tolist() for name in draw.record.shown]
        self._contexts, self._texts = shown[0] if len(shown) > sides else None, shown[-sides:]

    def draw_of(self, position: int) -> str:
        """Return a row's cell, with the record of the draw that brought it here."""
        if position in self._drawn:
            return f"{self._drawn[position]}-{self._record.text}"
        return self._drawn_earlier[position]

    def context(self, position: int) -> str | None:
        return self._contexts[position] if self._contexts else None

    def texts(self, position: int, is_swapped: bool) -> list[str]:
        texts = [column[position] for column in self._texts]
        return texts[::-1] if is_swapped else texts

    def is_swapped(self, row_id: str, rater: str) -> bool:
        """Toss a coin for a pair's order. It falls the same way after a restart, when the pair may still be open."""
        coin = blake2b(f"{row_id} {name_key(rater)}".encode(errors="replace")).digest()[0] % 2
        return len(self._texts) == 2 and bool(coin)


def _find(table: Table, entries: Sequence[Entry], sides: int) -> list[tuple[Entry, int]]:
    ids = []
    for entry in entries:
        if row_id := RowId.parse(entry.id):
            mark = Mark.parse(entry.draw, row_id)
            ids.append((entry, row_id._replace(exact=mark.exact) if mark else row_id))
    found = find_rows(table, (row_id for _, row_id in ids), sides)
    return [(entry, found[row_id].position) for entry, row_id in ids if row_id in found]
