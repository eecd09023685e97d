"""Leaving out the unlikely parts of a `NumberTrie`, so that a long scale costs a query fewer tokens."""

from functools import lru_cache

import torch
from torch import Tensor

from ddbias_llm.scorers.local.tokens import NumberTrie, Tokens, as_probabilities, normalisers_of

MAX_PRUNING_ERROR = 0.001  # in a query's expected value, as a share of the scale's range
TWIN_ERROR_SHARE = 0.1  # A guess from a twin is taken to be off by at most this share of its worst case.
NO_TWIN = -1


class Pruning:
    """Finds the branches of a trie that a query can do without, once the probabilities of its first digit are known.

    On a scale to 100, "7" may go on to any of 70 to 79, and where "7" is unlikely it matters little which. The *trunk*
    is the branches up to the first digit, which every query needs. A *fork* is an edge that leaves the trunk, and its
    *limb* is the branches behind it. Limbs are guessed at as long as the worst guess keeps within `MAX_PRUNING_ERROR`.

    A model that writes " 7" also gives a little to "7" without the space, and goes on from both in much the same way.
    The path with the space is the other's *twin*. With `twins`, a skipped limb goes on as its twin does, and where it
    is the rarer of the two, only `TWIN_ERROR_SHARE` of its worst case counts.
    """

    def __init__(self, trie: NumberTrie, twins: bool = True) -> None:
        self._trie = trie
        anchor = trie.branches[trie.anchor]
        trunk = [anchor[:end] for end in range(len(anchor) + 1)]
        self.trunk = [trie.branches.index(path) for path in trunk]
        forks = [edge for edge in trie.edges if edge[:-1] in trunk and edge not in trunk]
        self._on_way = _is_prefix(trie.edges, forks).double()  # [edges, forks]
        self._in_limb = _is_prefix(forks, trie.branches).double()  # [forks, branches]
        # Without a twin, a skipped branch is taken to stop, or to go on in any legal way, with equal probabilities.
        self._guess = -torch.bincount(trie.option_branch).float().log1p()[trie.option_branch]
        space = anchor if twins else ()
        self._twin_fork = _twins(forks, space)
        self._twin_branch = _twins(trie.branches, space)[trie.option_branch]  # for each option
        answers = {spelling.tokens for spelling in trie.spellings}
        self._is_answer = torch.tensor([fork in answers for fork in forks])
        self._risk = self._worst_errors(forks)

    def guesses(self, queries: int) -> Tensor:
        """Make log-probabilities for `NumberTrie.read`, in which `fill` replaces those that are computed."""
        return self._guess.repeat(queries, 1)

    def fill(self, known: Tensor, logits: Tensor, places: Tensor) -> None:
        """Write the rows of `logits` into `known`. `places` [rows, 2] has each row's query and branch."""
        logits = logits.float()
        normalisers = normalisers_of(logits)
        for source in (self._twin_branch, self._trie.option_branch):  # A branch's own row overwrites its twin's.
            row, option = (places[:, 1:] == source).nonzero().T
            known[places[row, 0], option] = logits[row, self._trie.option_token[option]] - normalisers[row]

    def needed(self, known: Tensor) -> Tensor:
        """Return the places of the branches that are needed beyond the trunk. No query affects another's."""
        edge = self._trie.sum_by_edge(as_probabilities(known))
        reached = (edge.log() @ self._on_way).exp()
        is_rarer_twin = (self._twin_fork != NO_TWIN) & (reached < reached[:, self._twin_fork])
        risk = torch.where(is_rarer_twin, TWIN_ERROR_SHARE * self._risk, self._risk)
        errors, order = (reached * risk).sort(dim=1, stable=True)
        allowed = MAX_PRUNING_ERROR * reached[:, self._is_answer].sum(1, keepdim=True)
        kept = torch.zeros_like(reached).scatter(1, order, (errors.cumsum(1) > allowed).double())
        return (kept @ self._in_limb).nonzero()

    def _worst_errors(self, forks: list[Tokens]) -> Tensor:
        """Find how far the guess for each fork's limb can be off, as a share of the scale's range.

        A fork that is itself an answer keeps its probability whatever follows, and stays among its limb's values.
        A guess from a twin may be any of those. Any other fork may be off by the whole range.
        """
        trie, scale = self._trie, self._trie.scale
        in_trunk = torch.isin(trie.option_branch, torch.tensor(self.trunk))
        certain_of_fork = self._on_way[trie.option_edge].T.log()
        guessed = trie.read(torch.where(in_trunk, certain_of_fork, self._guess)).values
        values = torch.tensor([scale.numbers[spelling.number] for spelling in trie.spellings], dtype=torch.float64)
        within = _is_prefix(forks, [spelling.tokens for spelling in trie.spellings])
        lowest, highest = values.where(within, scale.high).amin(1), values.where(within, scale.low).amax(1)
        from_guess = torch.maximum(highest - guessed, guessed - lowest)
        furthest = torch.where(self._twin_fork == NO_TWIN, from_guess, highest - lowest) / (scale.high - scale.low)
        has_limb = self._in_limb.any(1)
        return torch.where(self._is_answer & (not scale.coarse), furthest, 1) * has_limb


pruning_of = lru_cache(maxsize=4)(Pruning)


def _twins(paths: list[Tokens], space: Tokens) -> Tensor:
    """Find the position of each path's twin, which is that path behind the `space`."""
    positions = {path[len(space) :]: place for place, path in enumerate(paths) if path[: len(space)] == space != ()}
    return torch.tensor([positions.get(path, NO_TWIN) if path else NO_TWIN for path in paths])


def _is_prefix(starts: list[Tokens], paths: list[Tokens]) -> Tensor:
    """Tell which paths begin with which starts, as [starts, paths]."""
    return torch.tensor([[path[: len(start)] == start for path in paths] for start in starts])
