"""A typed input's own columns. Python's objects cannot give back every type, so an output copies them from here."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from ddbias_llm.core.learner import Indices


@dataclass(frozen=True)
class Originals:
    schema: pa.Schema
    batches: Callable[[], Iterable[pa.Table]]

    def without(self, names: Iterable[str]) -> "Originals":
        """Less columns that an output has changed."""
        gone = set(names) & set(self.schema.names)
        schema = pa.schema(field for field in self.schema if field.name not in gone)
        return Originals(schema, lambda: (batch.drop_columns(list(gone)) for batch in self.batches()))

    def taker(self) -> Callable[[Indices], dict[str, pa.ChunkedArray]]:
        """It gives the rows with some numbers, which count from 1 and are all higher than those of the call before."""
        batches, held, start = iter(self.batches()), list[pa.Table](), 1

        def take(numbers: Indices) -> dict[str, pa.ChunkedArray]:
            nonlocal held, start
            rows, count = numbers - start, numbers.max() + 1 - start
            while sum(len(batch) for batch in held) < count:
                held.append(next(batches))
            table = pa.concat_tables(held)
            held, start = [table.slice(count)], start + count
            table = table.slice(0, count) if np.array_equal(rows, np.arange(count)) else table.take(rows)
            return dict(zip(table.column_names, table.columns, strict=True))

        return take
