"""What a rater may see of a sheet: its rows' ids and texts. Nothing else is kept here, so nothing else can be sent."""

from collections.abc import Iterable, Sequence
from hashlib import blake2b

from ddbias_llm.auditing.labelling.given import name_key
from ddbias_llm.auditing.labelling.ids import RowId, find_rows, make_ids
from ddbias_llm.core.learner import Indices
from ddbias_llm.io.tables import Table


class BlindRows:
    """The rows at some `positions`, and those that `earlier_ids` lead to. Such a row keeps its earlier id."""

    def __init__(
        self,
        table: Table,
        positions: Indices,
        context: str | None,
        texts: Sequence[str],
        systems: Sequence[str],
        earlier_ids: Iterable[str],
    ) -> None:
        shown = [*filter(None, [context]), *texts]
        new_ids = dict(zip(make_ids(table, positions, shown, systems), positions.tolist(), strict=True))
        self.position_of = new_ids | _find(table, set(earlier_ids) - set(new_ids))
        self.id_of = {position: row_id for row_id, position in self.position_of.items()}
        self._contexts = table.column(context).tolist() if context else None
        self._texts = [table.column(name).tolist() for name in texts]

    def context(self, position: int) -> str | None:
        return self._contexts[position] if self._contexts else None

    def texts(self, position: int, is_swapped: bool) -> list[str]:
        texts = [column[position] for column in self._texts]
        return texts[::-1] if is_swapped else texts

    def is_swapped(self, row_id: str, rater: str) -> bool:
        """Toss a coin for a pair's order. It falls the same way after a restart, when the pair may still be open."""
        coin = blake2b(f"{row_id} {name_key(rater)}".encode(errors="replace")).digest()[0] % 2
        return len(self._texts) == 2 and bool(coin)


def _find(table: Table, ids: Iterable[str]) -> dict[str, int]:
    parsed = {text: row_id for text in sorted(ids) if (row_id := RowId.parse(text))}
    found = find_rows(table, parsed.values())
    return {text: found[row_id].position for text, row_id in parsed.items() if row_id in found}
