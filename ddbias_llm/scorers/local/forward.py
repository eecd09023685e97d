"""The three ways to run requests through a causal LM, which give the same numbers.

The packed path computes a shared prefix once. It lays the queries behind that as a tree, each followed by the number
trie, with a mask that lets a token see only its ancestors. The plain path runs whole sequences, for architectures
that such a mask cannot describe. Both keep gradients, so fine-tuning uses them too. The single path is for adapters
that act on a sequence as a whole.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize
from transformers import DynamicCache

from ddbias_llm.learner import Array, Flags
from ddbias_llm.scorers.local.adapters import unwrapped
from ddbias_llm.scorers.local.attention import MAX_ORDERED_KEYS, SparseMask
from ddbias_llm.scorers.local.cpu import last_layer_only_at
from ddbias_llm.scorers.local.pruning import Pruning
from ddbias_llm.scorers.local.tokens import NumberTrie, Request, Tokens, shared_length

SHORT_PREFIX = 4  # Repeating so many tokens in every pack costs less than a cache.


class Budget(NamedTuple):
    """The most that one forward pass takes. A single query may exceed `tokens`."""

    tokens: int
    queries: int


class Scored(NamedTuple):
    """The result of one batch of requests."""

    indices: list[int]  # which requests these are
    log_probabilities: Tensor  # [queries, options], for `NumberTrie.read`
    features: Tensor | None  # [queries, width], which `feature_blocks` divides


def run_packed(
    model: Any,
    requests: Sequence[Request],
    trie: NumberTrie,
    budget: Budget,
    features: bool,
    map_packs: Callable[..., Iterator[Scored]] = map,
    pruning: Pruning | None = None,
) -> Iterator[Scored]:
    """Score the requests in packs, behind a cache of each prefix.

    With `pruning`, a pack stops at the first digit, and a second forward pass adds the branches that matter.
    """
    branches = [trie.branches[index] for index in pruning.trunk] if pruning else trie.branches
    anchor = branches.index(trie.branches[trie.anchor])

    def score(batch: list[int], prompts: dict[int, Tokens], prefix: Tokens, shared: _Cache | None) -> Scored:
        pack = Pack([prompts[index] for index in batch], branches)
        offset = 0 if shared is None else len(prefix)
        cache = _Cache(behind=shared) if pruning else shared
        logits, states = _run_pack(model, cache, offset, pack, torch.tensor(pack.answers).ravel(), features)
        summary = None
        if features:
            spans = [path[_pooled_from(requests[own]) - offset :] for own, path in zip(batch, pack.paths, strict=True)]
            summary = _summarise(states, 0, spans, [answer[anchor] for answer in pack.answers])
        if not pruning:
            return Scored(batch, trie.select(logits.view(len(batch), len(branches), -1)), summary)

        known = pruning.guesses(len(batch))
        pruning.fill(known, logits, torch.cartesian_prod(torch.arange(len(batch)), torch.tensor(pruning.trunk)))
        if len(places := pruning.needed(known)):
            computed = len(pack.tokens)
            ends = torch.tensor([pack.follow(query, trie.branches[branch]) for query, branch in places.tolist()])
            logits, _ = _run_pack(model, cache, offset, pack, ends, features=False, start=computed)
            pruning.fill(known, logits, places)
        return Scored(batch, known, summary)

    by_prefix = sorted(range(len(requests)), key=lambda index: requests[index].prefix)
    for prefix, indices in groupby(by_prefix, key=lambda index: requests[index].prefix):
        shared = _Cache.of(model, prefix) if len(prefix) > SHORT_PREFIX else None
        uncached = prefix if shared is None else ()
        prompts = {index: uncached + requests[index].body for index in indices}
        batches = list(_packed_batches(prompts, len(branches) - 1, budget))
        yield from map_packs(partial(score, prompts=prompts, prefix=prefix, shared=shared), batches)


def run_plain(
    model: Any, requests: Sequence[Request], trie: NumberTrie, budget: Budget, features: bool
) -> Iterator[Scored]:
    """Score the requests as padded sequences, one for each request and each tip of the trie.

    A tip is a branch that no other extends. The other branches are scored on the way to a tip.
    """
    tips = [path for path in trie.branches if not any(other[:-1] == path for other in trie.branches[1:])]
    tip_of = [next(n for n, tip in enumerate(tips) if tip[: len(path)] == path) for path in trie.branches]
    for batch in _padded_batches([request.length * len(tips) for request in requests], budget):
        own = [requests[index] for index in batch]
        ends = torch.tensor([request.length - 1 for request in own])
        by_branch, summaries = {}, []
        tips_at_once = max(1, budget.tokens // sum(request.length for request in own))
        for first in range(0, len(tips), tips_at_once):
            chosen = tips[first : first + tips_at_once]
            tokens = _padded([request.prefix + request.body + tip for tip in chosen for request in own])
            keep = (ends[:, None] + torch.arange(max(map(len, chosen)) + 1)).unique()
            keep = keep[keep < tokens.shape[1]]
            logits, states = _call(model, tokens.to(input_device(model)), keep, features, use_cache=False)
            for branch, path in enumerate(trie.branches):
                if not first <= tip_of[branch] < first + len(chosen):
                    continue
                rows = (tip_of[branch] - first) * len(batch) + torch.arange(len(batch))
                by_branch[branch] = logits[rows, torch.searchsorted(keep, ends + len(path))]
                if features and branch == trie.anchor:
                    for row, request in zip(rows.tolist(), own, strict=True):
                        summaries.append(_summarise_sequence(states, row, request, path))
        selected = trie.select(torch.stack([by_branch[branch] for branch in range(len(trie.branches))], 1))
        yield Scored(batch, selected, torch.cat(summaries) if features else None)


def run_singly(
    model: Any, requests: Sequence[Request], trie: NumberTrie, budget: Budget, features: bool
) -> Iterator[Scored]:
    """Give each branch of each request a forward pass of its own, in which an adapter sees no other token."""
    inputs = {"use_cache": False} | ({"logits_to_keep": 1} if _trims_logits(unwrapped(model)) else {})
    for index, request in enumerate(requests):
        logits, summary = [], None
        for branch, path in enumerate(trie.branches):
            tokens = torch.tensor([request.prefix + request.body + path], device=input_device(model))
            summarises = features and branch == trie.anchor
            output = model(
                input_ids=tokens, attention_mask=torch.ones_like(tokens), output_hidden_states=summarises, **inputs
            )
            logits.append(output.logits[0, -1])
            if summarises:
                # The states of a learned prompt come before those of the tokens.
                states = [state[:, -tokens.shape[1] :] for state in _states(model, output)]
                summary = _summarise_sequence(states, 0, request, path)
        yield Scored([index], trie.select(torch.stack(logits)[None]), summary)


def feature_blocks(features: Tensor, hidden_size: int) -> dict[str, Array]:
    """Divide features into the states at the answer's position and the states pooled over the text."""
    return {"hidden: answer": features[:, :-hidden_size].numpy(), "hidden: text": features[:, -hidden_size:].numpy()}


def input_device(model: Any) -> torch.device:
    """Return the device for a model's inputs.

    Weights that are kept on disk have no device, and the hooks that fetch them also move the inputs.
    """
    return torch.device("cpu") if model.device.type == "meta" else model.device


class Pack:
    """Several prompts in one forward pass, as a tree in which every shared opening occurs once.

    Each prompt is followed by the number trie's `branches`. Nodes are numbered with parents first.

    >>> pack = Pack([(7, 8), (7, 9)], branches=[(), (0,)])
    >>> pack.tokens, pack.depths, pack.answers
    ([7, 8, 0, 9, 0], [0, 1, 2, 1, 2], [[1, 2], [3, 4]])
    """

    ROOT = -1

    def __init__(self, prompts: Sequence[Tokens], branches: Sequence[Tokens]) -> None:
        self.tokens: list[int] = []
        self.depths: list[int] = []
        self.paths: list[list[int]] = []  # each prompt's nodes
        self.answers: list[list[int]] = []  # for each prompt, the node at which each branch ends
        self._nodes: dict[tuple[int, int], int] = {}  # by parent and token
        for number, prompt in enumerate(prompts):
            self.paths.append(self._add(self.ROOT, prompt))
            self.answers.append([self.follow(number, branch) for branch in branches])

    def follow(self, prompt: int, branch: Tokens) -> int:
        """Return the node at which a branch ends behind one of the prompts, adding the nodes that are new."""
        end = self.paths[prompt][-1]
        return self._add(end, branch)[-1] if branch else end

    def ancestry(self) -> Flags:
        """Tell which nodes each node sees, as [nodes, nodes]. They are itself and its ancestors."""
        visible = np.eye(len(self.tokens), dtype=bool)
        for (parent, _), node in self._nodes.items():
            if parent != self.ROOT:
                visible[node, :node] = visible[parent, :node]
        return visible

    def _add(self, parent: int, tokens: Tokens) -> list[int]:
        path = []
        for token in tokens:
            node = self._nodes.setdefault((parent, token), len(self.tokens))
            if node == len(self.tokens):
                self.tokens.append(token)
                self.depths.append(0 if parent == self.ROOT else self.depths[parent] + 1)
            path.append(node)
            parent = node
        return path


class _Cache(DynamicCache):
    """The keys and values of one forward pass. Later passes only read them, so those may run side by side."""

    def __init__(self, behind: "_Cache | None" = None) -> None:
        super().__init__()  # It gets no config, so that no layer drops the states outside a sliding window.
        self._behind = behind
        self.filled = False

    @classmethod
    def of(cls, model: Any, prefix: Tokens) -> "_Cache":
        cache = cls()
        tokens = torch.tensor([prefix], device=input_device(model))
        # A short opening gets the bits that it would within a pack. For a long one, PyTorch's causal kernel is quicker.
        mask = _mask(model, Pack([prefix], []).ancestry(), 0) if len(prefix) <= MAX_ORDERED_KEYS else None
        with last_layer_only_at(tokens.new_empty(0)):
            model.base_model(input_ids=tokens, attention_mask=mask, use_cache=True, **{_cache_argument(model): cache})
        cache.filled = True
        return cache

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        if self.filled:
            layer = self.layers[layer_idx]
            keys, values = torch.cat([layer.keys, keys], -2), torch.cat([layer.values, values], -2)
        else:
            keys, values = super().update(keys, values, layer_idx, *args, **kwargs)
        return (keys, values) if self._behind is None else self._behind.update(keys, values, layer_idx)


def _packed_batches(prompts: dict[int, Tokens], branch_tokens: int, budget: Budget) -> Iterator[list[int]]:
    """Divide the keys of `prompts` into batches. Sorting puts the prompts that open alike into one pack."""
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


def _padded_batches(sizes: Sequence[int], budget: Budget) -> Iterator[list[int]]:
    """Divide the indices of `sizes` into batches of similar size, each of which is padded to its last and largest."""
    batch: list[int] = []
    for index in sorted(range(len(sizes)), key=sizes.__getitem__):
        if batch and ((len(batch) + 1) * sizes[index] > budget.tokens or len(batch) == budget.queries):
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch


def _padded(rows: list[Tokens]) -> Tensor:
    """Pad the rows on the right, where no earlier position can see the padding, so that it needs no mask."""
    width = max(map(len, rows))
    return torch.tensor([row + row[-1:] * (width - len(row)) for row in rows])


def _run_pack(
    model: Any, cache: _Cache | None, offset: int, pack: Pack, keep: Tensor, features: bool, start: int = 0
) -> tuple[Tensor, Sequence[Tensor]]:
    """Run a pack's nodes from `start` on, and return the logits at the nodes `keep` and the states.

    The cache holds the `offset` tokens of the prefix, and the nodes before `start`.
    """
    device = input_device(model)
    logits, states = _call(
        model,
        torch.tensor([pack.tokens[start:]], device=device),
        keep - start,
        features,
        attention_mask=_mask(model, pack.ancestry()[start:], offset),
        position_ids=torch.tensor([pack.depths[start:]], device=device) + offset,
        use_cache=cache is not None,
        **{_cache_argument(model): cache},
    )
    if cache is not None:
        cache.filled = True
    return logits[0], states


def _mask(model: Any, visible: Flags, offset: int) -> Tensor:
    """Make the additive mask under which tokens see the `visible` nodes, and the `offset` keys before those."""
    mask = torch.zeros(1, 1, len(visible), offset + visible.shape[1], dtype=model.dtype)
    mask[..., offset:].masked_fill_(torch.from_numpy(~visible), torch.finfo(model.dtype).min)
    device = input_device(model)
    return SparseMask.of(mask) if device.type == "cpu" else mask.to(device)


def _call(model: Any, tokens: Tensor, keep: Tensor, features: bool, **inputs: Any) -> tuple[Tensor, Sequence[Tensor]]:
    """Return the logits at the positions `keep`, and with `features` every layer's states.

    The last layer's states are valid only at those positions.
    """
    trims = _trims_logits(model)
    if trims:
        # This is a list, since a device map would move a tensor to the first device while the states lie on the last.
        inputs["logits_to_keep"] = keep.tolist()
    inputs.setdefault("attention_mask", torch.ones_like(tokens))
    with last_layer_only_at(keep):
        output = model(input_ids=tokens, output_hidden_states=features, **inputs)
    logits = output.logits if trims else output.logits[:, keep]
    return logits, _states(model, output)


def _trims_logits(model: Any) -> bool:
    return "logits_to_keep" in inspect.signature(model.forward).parameters


def _cache_argument(model: Any) -> str:
    return "cache" if "cache" in inspect.signature(model.base_model.forward).parameters else "past_key_values"


def _states(model: Any, output: Any) -> list[Tensor]:
    """Return each layer's states as [batch, tokens, width]. Gemma 3n has several streams, and its layers act on one."""
    stream = getattr(model.config.get_text_config(), "altup_active_idx", None)
    return [state if stream is None or state.ndim == 3 else state[stream] for state in output.hidden_states or ()]


def _pooled_from(request: Request) -> int:
    """Return where pooling starts. It skips a prompt's first token, whose state is huge and tells nothing."""
    return min(max(request.length - request.own_length, 1), request.length - 1)


def _summarise_sequence(states: Sequence[Tensor], row: int, request: Request, anchor: Tokens) -> Tensor:
    """Compute the features of a row of the batch that holds one request, followed by the trie's `anchor`."""
    span = range(_pooled_from(request), request.length)
    return _summarise(states, row, [span], [request.length - 1 + len(anchor)])


def _summarise(states: Sequence[Tensor], row: int, spans: Sequence[Sequence[int]], anchors: list[int]) -> Tensor:
    """Compute the features of the queries in one row of the batch, each of which has a span and an anchor.

    They are the state at the anchor in each of the top third of the layers, and then the span's mean over the middle
    third. States grow with depth, so each is scaled to unit length and every layer counts alike.
    """
    third = max(1, (len(states) - 1) // 3)
    top = [normalize(state[row, anchors].float(), dim=-1).cpu() for state in states[-third:]]
    # The type is named, since transformers changes the default one while another thread loads a model.
    pooling = torch.zeros(len(spans), states[0].shape[1], dtype=torch.float32)
    for weights, span in zip(pooling, spans, strict=True):
        weights[span] = 1 / len(span) / third
    # Layers may lie on different devices.
    middle = (pooling.to(state.device) @ normalize(state[row].float(), dim=-1) for state in states[-2 * third : -third])
    return torch.cat([*top, torch.stack([pooled.cpu() for pooled in middle]).sum(0)], 1)
