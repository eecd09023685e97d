"""Laying several prompts into one forward pass, as a tree in which every shared opening occurs once."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ddbias_llm.learner import Flags
from ddbias_llm.scorers.local.tokens import NumberTrie, Tokens, normalisers, shared_length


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


# Which of a trie's branches a query can do without, once the probabilities of its first digits are known.
#
# On a scale to 100, "7" may go on to any of 70 to 79. Where "7" is unlikely, it matters little which. So the branches
# that start with one digit, a limb, are left out and guessed at where even the worst guess keeps within `MOST_ERROR`.

MOST_ERROR = 0.001  # in a query's expected value, as a share of the scale's range


class Pruning:
    """`trunk` indexes the branches up to the first digit, which every query needs."""

    def __init__(self, trie: NumberTrie) -> None:
        self._trie, anchor = trie, trie.branches[trie.anchor]
        trunk = [anchor[:end] for end in range(len(anchor) + 1)]
        self.trunk = [trie.branches.index(path) for path in trunk]
        forks = [edge for edge in trie.edges if edge[:-1] in trunk and edge not in trunk]
        self._on_way = _opens(trie.edges, forks).double()  # [edges, forks]
        self._in_limb = _opens(forks, trie.branches).double()  # [forks, branches]
        # A skipped branch is taken to stop, or to go on in any legal way, with equal probabilities.
        self._guess = -torch.bincount(trie.option_branch).float().log1p()[trie.option_branch]

        # A limb that starts with a whole number keeps its probability whatever follows, and stays among its values.
        whole = {spelling.tokens for spelling in trie.spellings}
        self._is_number = torch.tensor([fork in whole for fork in forks])
        values = torch.tensor([trie.scale.numbers[spelling.number] for spelling in trie.spellings], dtype=torch.float64)
        in_trunk = torch.isin(trie.option_branch, torch.tensor(self.trunk))
        guessed = trie.read(torch.where(in_trunk, self._on_way[trie.option_edge].T.log(), self._guess)).values
        within = _opens(forks, [spelling.tokens for spelling in trie.spellings])
        furthest = (within * (values - guessed[:, None]).abs()).amax(1) / (trie.scale.high - trie.scale.low)
        self._risk = torch.where(self._is_number & (not trie.scale.coarse), furthest, 1) * self._in_limb.any(1)

    def guesses(self, queries: int) -> Tensor:
        """Log-probabilities for `NumberTrie.read`, to be replaced by those that are computed."""
        return self._guess.repeat(queries, 1)

    def fill(self, known: Tensor, logits: Tensor, places: Tensor) -> None:
        """Put into `known` the rows of `logits`, which `places` [rows, 2] gives to a query and a branch each."""
        row, option = (places[:, 1:] == self._trie.option_branch).nonzero().T
        logits = logits.float()
        known[places[row, 0], option] = logits[row, self._trie.option_token[option]] - normalisers(logits)[row]

    def needed(self, known: Tensor) -> Tensor:
        """The places of the further branches, given the trunk's log-probabilities. No query affects another's."""
        option = known.double().clamp(min=-200).exp()
        edge = option.new_zeros(len(known), len(self._on_way)).index_add(1, self._trie.option_edge, option)
        reached = (edge.log() @ self._on_way).exp()
        errors, order = (reached * self._risk).sort(dim=1, stable=True)
        allowed = MOST_ERROR * reached[:, self._is_number].sum(1, keepdim=True)
        kept = torch.zeros_like(reached).scatter(1, order, (errors.cumsum(1) > allowed).double())
        return (kept @ self._in_limb).nonzero()


pruning_of = lru_cache(maxsize=4)(Pruning)


def _opens(starts: list[Tokens], paths: list[Tokens]) -> Tensor:
    """[starts, paths]"""
    return torch.tensor([[path[: len(start)] == start for path in paths] for start in starts])
