"""Laying several prompts into one forward pass, as a tree in which every shared opening occurs once."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ddbias_llm.core.learner import Flags
from ddbias_llm.models.local.numbers import Tokens, shared_length


class Budget(NamedTuple):
    """The most that one forward pass takes. A single query may exceed `tokens`."""

    tokens: int
    queries: int


class Pack:
    """Nodes are numbered with parents first. Each prompt is followed by the number trie's `branches`.

    >>> pack = Pack([(7, 8), (7, 9)], branches=[(), (0,)])
    >>> pack.tokens, pack.depths, pack.answers
    ([7, 8, 0, 9, 0], [0, 1, 2, 1, 2], [[1, 2], [3, 4]])
    """

    def __init__(self, prompts: Sequence[Tokens], branches: Sequence[Tokens]) -> None:
        self.tokens: list[int] = []
        self.depths: list[int] = []
        self._nodes: dict[tuple[int, int], int] = {}  # by parent and token
        self.paths: list[list[int]] = []  # each prompt's nodes
        self.answers: list[list[int]] = []  # for each prompt, the node at which each branch ends
        for number, prompt in enumerate(prompts):
            self.paths.append(self._add(-1, prompt))
            self.answers.append([self.follow(number, branch) for branch in branches])

    def follow(self, prompt: int, branch: Tokens) -> int:
        """The node at which a branch ends behind one of the prompts. It is added if it is new."""
        end = self.paths[prompt][-1]
        return [end, *self._add(end, branch)][-1]

    def ancestry(self) -> Flags:
        """[nodes, nodes]: a node sees itself and its ancestors."""
        visible = np.eye(len(self.tokens), dtype=bool)
        for (parent, _), node in self._nodes.items():
            if parent >= 0:
                visible[node, :node] = visible[parent, :node]
        return visible

    def _add(self, node: int, tokens: Tokens) -> list[int]:
        path = []
        for token in tokens:
            parent, node = node, self._nodes.setdefault((node, token), len(self.tokens))
            if node == len(self.tokens):
                self.tokens.append(token)
                self.depths.append(self.depths[parent] + 1 if parent >= 0 else 0)
            path.append(node)
        return path


def packs(prompts: dict[int, Tokens], branch_tokens: int, budget: Budget) -> Iterator[list[int]]:
    """The prompts' keys in batches. Sorting puts those that open alike side by side."""
    batch: list[int] = []
    total = 0
    for key in sorted(prompts, key=prompts.__getitem__):
        size = len(prompts[key]) + branch_tokens
        added = size - shared_length(prompts[batch[-1]], prompts[key]) if batch else size
        if batch and (total + added > budget.tokens or len(batch) == budget.queries):
            yield batch
            batch, total, added = [], 0, size
        batch.append(key)
        total += added
    if batch:
        yield batch
