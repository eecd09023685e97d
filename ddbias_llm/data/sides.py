"""The two rival texts of a pair, and exchanging them."""

from dataclasses import dataclass, replace

import numpy as np

from ddbias_llm.core.learner import Flags, Inputs
from ddbias_llm.data.rows import Row, Rows, digest, text_key


@dataclass(frozen=True)
class Sides:
    """`first` and `second` are positions among a row's fields. A score high on the `scale` favours the second."""

    first: int
    second: int
    scale: tuple[float, float]

    def exchanged(self, row: Row) -> Row:
        values = list(row)
        values[self.first], values[self.second] = row[self.second], row[self.first]
        return tuple(values)

    def exchange(self, inputs: Inputs) -> Inputs:
        """Exchange the sides of every row in an array."""
        return np.frompyfunc(self.exchanged, 1, 1)(inputs)

    def are_backward(self, inputs: Inputs) -> Flags:
        """Call one order of each pair backward. That goes by a hash of its texts, so it is as fair as a coin."""
        hashes = np.frompyfunc(lambda row: digest(ascii(text_key(row))), 1, 1)
        return (hashes(inputs) > hashes(self.exchange(inputs))).astype(bool)

    def turned(self, rows: Rows, which: Flags) -> Rows:
        """Exchange the sides of some rows, and mirror their scores."""
        texts = [self.exchanged(row) if turn else row for row, turn in zip(rows.texts, which, strict=True)]
        scores = rows.scores
        if scores is not None:
            scores = scores.mask(np.broadcast_to(which[:, None], scores.shape), sum(self.scale) - scores)
        return replace(rows, texts=texts, scores=scores)

    def first_alone(self, rows: Rows) -> Rows:
        """Empty every field but the first side."""
        texts = [tuple(value if place == self.first else "" for place, value in enumerate(row)) for row in rows.texts]
        return replace(rows, texts=texts)
