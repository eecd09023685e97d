"""The three ways to run requests through a causal LM. They give the same numbers.

The packed path computes a shared prefix once and lays queries behind it as a tree, each followed by the number
trie, with a mask that lets a token see only its ancestors. The plain path runs whole sequences, for architectures
that such a mask cannot describe. Both keep gradients, so fine-tuning uses them too. The single path is for adapters
that act on a sequence as a whole.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache

from ddbias_llm.learner import Array
from ddbias_llm.scorers.local.adapters import unwrapped
from ddbias_llm.scorers.local.cpu import SparseMask, only_at
from ddbias_llm.scorers.local.packing import Budget, Pack, Pruning, packs
from ddbias_llm.scorers.local.tokens import NumberTrie, Request, Tokens

SHORT_PREFIX = 4  # tokens; repeating these in every pack costs less than a cache


class Scored(NamedTuple):
    indices: list[int]  # which requests these are
    log_probabilities: Tensor  # [queries, options], for NumberTrie.read
    features: Tensor | None  # [queries, width]


def run_packed(
    model: Any,
    requests: Sequence[Request],
    trie: NumberTrie,
    budget: Budget,
    features: bool,
    map_packs: Callable[..., Iterator[Scored]] = map,
    pruning: Pruning | None = None,
) -> Iterator[Scored]:
    """With `pruning`, a pack stops at the first digit, and a second pass adds the branches that matter."""
    branches = [trie.branches[index] for index in pruning.trunk] if pruning else trie.branches
    anchor = branches.index(trie.branches[trie.anchor])

    def score(batch: list[int], prompts: dict[int, Tokens], prefix: Tokens, shared: _Cache | None) -> Scored:
        pack, offset = Pack([prompts[index] for index in batch], branches), 0 if shared is None else len(prefix)
        cache, size = _Cache(behind=shared) if pruning else shared, len(pack.tokens)
        logits, states = _run_pack(model, cache, offset, pack, torch.tensor(pack.answers).ravel(), features)
        summary = None
        if features:
            spans = [path[_pooled_from(len(prefix), offset + len(path)) - offset :] for path in pack.paths]
            summary = _summarise(states, 0, spans, [answer[anchor] for answer in pack.answers])
        if not pruning:
            return Scored(batch, trie.select(logits.view(len(batch), len(branches), -1)), summary)
        known = pruning.guesses(len(batch))
        pruning.fill(known, logits, torch.cartesian_prod(torch.arange(len(batch)), torch.tensor(pruning.trunk)))
        if len(places := pruning.needed(known)):
            ends = torch.tensor([pack.follow(query, trie.branches[branch]) for query, branch in places.tolist()])
            pruning.fill(known, _run_pack(model, cache, offset, pack, ends, False, start=size)[0], places)
        return Scored(batch, known, summary)

    by_prefix = sorted(range(len(requests)), key=lambda index: requests[index].prefix)
    for prefix, indices in groupby(by_prefix, key=lambda index: requests[index].prefix):
        shared = _Cache.of(model, prefix) if len(prefix) > SHORT_PREFIX else None
        prompts = {index: (prefix if shared is None else ()) + requests[index].body for index in indices}
        batches = list(packs(prompts, len(branches) - 1, budget))
        yield from map_packs(partial(score, prompts=prompts, prefix=prefix, shared=shared), batches)


def run_plain(
    model: Any, requests: Sequence[Request], trie: NumberTrie, budget: Budget, features: bool
) -> Iterator[Scored]:
    # A path that another extends is scored on the way along that one.
    tips = [path for path in trie.branches if not any(other[:-1] == path for other in trie.branches[1:])]
    tip_of = [next(n for n, tip in enumerate(tips) if tip[: len(path)] == path) for path in trie.branches]
    lengths = [len(request.prefix) + len(request.body) for request in requests]
    by_length = sorted(range(len(requests)), key=lengths.__getitem__)
    for batch in _batches(by_length, [length * len(tips) for length in lengths], budget):
        ends = torch.tensor([lengths[index] - 1 for index in batch])
        by_branch, summaries = {}, []
        tips_at_once = max(1, budget.tokens // sum(lengths[index] for index in batch))
        for first in range(0, len(tips), tips_at_once):
            chosen = tips[first : first + tips_at_once]
            rows = [requests[index].prefix + requests[index].body + tip for tip in chosen for index in batch]
            # Padding goes on the right, where no earlier position can see it, so it needs no mask.
            width = max(map(len, rows))
            tokens = torch.tensor([row + row[-1:] * (width - len(row)) for row in rows], device=input_device(model))
            keep = (ends[:, None] + torch.arange(max(map(len, chosen)) + 1)).unique()
            keep = keep[keep < width]
            logits, states = _call(model, tokens, keep, features, use_cache=False)
            for branch, path in enumerate(trie.branches):
                if not first <= tip_of[branch] < first + len(chosen):
                    continue
                row = (tip_of[branch] - first) * len(batch) + torch.arange(len(batch))
                by_branch[branch] = logits[row, torch.searchsorted(keep, ends + len(path))]
                if features and branch == trie.anchor:
                    for n, index in zip(row.tolist(), batch, strict=True):
                        span = range(_pooled_from(len(requests[index].prefix), lengths[index]), lengths[index])
                        summaries.append(_summarise(states, n, [span], [lengths[index] - 1 + len(path)]))
        selected = trie.select(torch.stack([by_branch[branch] for branch in range(len(trie.branches))], 1))
        yield Scored(batch, selected, torch.cat(summaries) if features else None)


def run_singly(
    model: Any, requests: Sequence[Request], trie: NumberTrie, budget: Budget, features: bool
) -> Iterator[Scored]:
    """Give each branch of each request a forward pass of its own, in which an adapter sees no other token."""
    inputs = {"use_cache": False} | ({"logits_to_keep": 1} if _trims(unwrapped(model)) else {})
    for index, (prefix, body, _) in enumerate(requests):
        logits, summary = [], None
        for branch, path in enumerate(trie.branches):
            tokens = torch.tensor([prefix + body + path], device=input_device(model))
            summarises = features and branch == trie.anchor
            output = model(
                input_ids=tokens, attention_mask=torch.ones_like(tokens), output_hidden_states=summarises, **inputs
            )
            logits.append(output.logits[0, -1])
            if summarises:
                length, size = len(prefix + body), tokens.shape[1]
                states = [state[:, -size:] for state in _states(model, output)]  # A learned prompt comes before them.
                summary = _summarise(states, 0, [range(_pooled_from(len(prefix), length), length)], [size - 1])
        yield Scored([index], trie.select(torch.stack(logits)[None]), summary)


def named_views(features: Tensor, hidden_size: int) -> dict[str, Array]:
    """The answer position's states, and the states pooled over the text."""
    return {"hidden: answer": features[:, :-hidden_size].numpy(), "hidden: text": features[:, -hidden_size:].numpy()}


def _batches(indices: list[int], sizes: Sequence[int], budget: Budget) -> Iterator[list[int]]:
    """`indices` are in order of size, and a batch is padded to its last."""
    batch: list[int] = []
    for index in indices:
        if batch and ((len(batch) + 1) * sizes[index] > budget.tokens or len(batch) == budget.queries):
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch


class _Cache(DynamicCache):
    """The keys and values of one pass. Later passes read them and add nothing, so that they may run side by side."""

    def __init__(self, behind: "_Cache | None" = None) -> None:
        super().__init__()  # without the config, so that no layer drops states outside a sliding window
        self._behind, self.filled = behind, False

    @classmethod
    def of(cls, model: Any, prefix: Tokens) -> "_Cache":
        cache, tokens = cls(), torch.tensor([prefix], device=input_device(model))
        with only_at(tokens[0, :0]):
            model.base_model(input_ids=tokens, use_cache=True, **{_cache_argument(model): cache})
        cache.filled = True
        return cache

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        if self.filled:
            layer = self.layers[layer_idx]
            keys, values = torch.cat([layer.keys, keys], -2), torch.cat([layer.values, values], -2)
        else:
            keys, values = super().update(keys, values, layer_idx, *args, **kwargs)
        return (keys, values) if self._behind is None else self._behind.update(keys, values, layer_idx)


def _run_pack(
    model: Any, cache: _Cache | None, offset: int, pack: Pack, keep: Tensor, features: bool, start: int = 0
) -> tuple[Tensor, Sequence[Tensor]]:
    """Logits at the nodes `keep`, and the states. The cache holds `offset` tokens, and the nodes before `start`."""
    size, device = len(pack.tokens), input_device(model)
    mask = torch.zeros(size - start, offset + size, dtype=model.dtype)
    mask[:, offset:].masked_fill_(torch.from_numpy(~pack.ancestry()[start:]), torch.finfo(model.dtype).min)
    logits, states = _call(
        model,
        torch.tensor([pack.tokens[start:]], device=device),
        keep - start,
        features,
        attention_mask=SparseMask.of(mask[None, None]) if device.type == "cpu" else mask[None, None].to(device),
        position_ids=torch.tensor([pack.depths[start:]], device=device) + offset,
        use_cache=cache is not None,
        **{_cache_argument(model): cache},
    )
    if cache is not None:
        cache.filled = True
    return logits[0], states


def _call(model: Any, tokens: Tensor, keep: Tensor, features: bool, **inputs: Any) -> tuple[Tensor, Sequence[Tensor]]:
    """Logits at the positions `keep`, and every layer's states if `features`; the last layer's hold only there."""
    trims = _trims(model)
    if trims:
        # A device map's hooks would move a tensor to the first device, and it indexes the states on the last.
        inputs["logits_to_keep"] = keep.tolist()
    inputs.setdefault("attention_mask", torch.ones_like(tokens))
    with only_at(keep):
        output = model(input_ids=tokens, output_hidden_states=features, **inputs)
    return output.logits if trims else output.logits[:, keep], _states(model, output)


def _trims(model: Any) -> bool:
    return "logits_to_keep" in inspect.signature(model.forward).parameters


def _states(model: Any, output: Any) -> list[Tensor]:
    """Return each layer's states as [batch, tokens, width]. Gemma 3n has several streams, and its layers act on one."""
    stream = getattr(model.config.get_text_config(), "altup_active_idx", None)
    return [state if stream is None or state.ndim == 3 else state[stream] for state in output.hidden_states or ()]


def input_device(model: Any) -> torch.device:
    """Where inputs go. Weights that are kept on disk have no device, and the hooks that fetch them move the inputs."""
    return torch.device("cpu") if model.device.type == "meta" else model.device


def _cache_argument(model: Any) -> str:
    return "cache" if "cache" in inspect.signature(model.base_model.forward).parameters else "past_key_values"


def _pooled_from(prefix_length: int, length: int) -> int:
    """Pooling skips a prompt's very first token, whose state is huge and says nothing about the text."""
    return min(max(prefix_length, 1), length - 1)


def _summarise(states: Sequence[Tensor], row: int, spans: Sequence[Sequence[int]], anchors: list[int]) -> Tensor:
    """The answer position in the top third of the layers, then the query's mean over the middle third.

    States grow with depth, so each is scaled to unit length and every layer counts alike.
    """
    third = max(1, (len(states) - 1) // 3)
    unit = torch.nn.functional.normalize
    top = [unit(state[row, anchors].float(), dim=-1).cpu() for state in states[-third:]]
    # The type is named, since transformers changes the default one while another thread loads a model.
    pooling = torch.zeros(len(spans), states[0].shape[1], dtype=torch.float32)
    for weights, span in zip(pooling, spans, strict=True):
        weights[span] = 1 / len(span) / third
    # Layers may lie on different devices.
    middle = (pooling.to(state.device) @ unit(state[row].float(), dim=-1) for state in states[-2 * third : -third])
    return torch.cat([*top, torch.stack([pooled.cpu() for pooled in middle]).sum(0)], 1)
