"""The two ways to run requests through a causal LM. They give the same numbers.

The packed path computes a shared prefix once and lays queries end to end behind it, each followed by the number
trie, with a mask that lets a token see only its ancestors. The plain path runs whole sequences, for architectures
that such a mask cannot describe. Both keep gradients, so fine-tuning uses them too.
"""

import inspect
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache

from ddbias_llm.lm.encoding import Request
from ddbias_llm.lm.numbers import NumberTrie, Tokens


class Budget(NamedTuple):
    """The most that one forward pass takes. A single query may exceed `tokens`."""

    tokens: int
    queries: int


class Scored(NamedTuple):
    indices: list[int]  # which requests these are
    log_probabilities: Tensor  # [queries, options], for NumberTrie.read
    features: Tensor | None  # [queries, width]


def run_packed(
    model: Any, requests: Sequence[Request], trie: NumberTrie, budget: Budget, features: bool
) -> Iterator[Scored]:
    sizes = [len(request.body) + len(trie.branches) - 1 for request in requests]
    by_prefix = sorted(range(len(requests)), key=lambda index: requests[index].prefix)
    for prefix, indices in groupby(by_prefix, key=lambda index: requests[index].prefix):
        cache = _cache_prefix(model, prefix) if prefix else None
        for batch in _batches(list(indices), sizes, budget):
            bodies = [requests[index].body for index in batch]
            yield Scored(batch, *_run_pack(model, cache, len(prefix), bodies, trie, features))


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
            tokens = torch.tensor([row + row[-1:] * (width - len(row)) for row in rows], device=model.device)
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
                        span = slice(_pooled_from(len(requests[index].prefix), lengths[index]), lengths[index])
                        summaries.append(_summarise(states, n, [span], [lengths[index] - 1 + len(path)]))
        selected = trie.select(torch.stack([by_branch[branch] for branch in range(len(trie.branches))], 1))
        yield Scored(batch, selected, torch.cat(summaries) if features else None)


def feature_views(width: int, hidden_size: int) -> tuple[int, int]:
    """How a feature vector divides into the answer position's states and the pooled states."""
    return width - hidden_size, hidden_size


def _batches(indices: list[int], sizes: Sequence[int], budget: Budget) -> Iterator[list[int]]:
    batch: list[int] = []
    total = 0
    for index in indices:
        if batch and (total + sizes[index] > budget.tokens or len(batch) == budget.queries):
            yield batch
            batch, total = [], 0
        batch.append(index)
        total += sizes[index]
    if batch:
        yield batch


def _cache_prefix(model: Any, prefix: Tokens) -> DynamicCache:
    cache = DynamicCache()  # without the config, so that no layer drops states outside a sliding window
    tokens = torch.tensor([prefix], device=model.device)
    model.base_model(input_ids=tokens, use_cache=True, **{_cache_argument(model): cache})
    return cache


def _run_pack(
    model: Any, cache: DynamicCache | None, offset: int, bodies: list[Tokens], trie: NumberTrie, features: bool
) -> tuple[Tensor, Tensor | None]:
    paths = trie.branches[1:]
    lineage = torch.tensor([[path[: len(other)] == other for other in paths] for path in paths], dtype=torch.bool)
    size = sum(map(len, bodies)) + len(paths) * len(bodies)
    visible = torch.zeros(size, size, dtype=torch.bool)
    tokens: list[int] = []
    positions: list[int] = []
    keep: list[int] = []
    spans = []
    for body in bodies:
        start, end = len(tokens), len(tokens) + len(body)
        tokens += [*body, *(path[-1] for path in paths)]
        positions += [*range(len(body)), *(len(body) - 1 + len(path) for path in paths)]
        keep += range(end - 1, len(tokens))
        spans.append(slice(start + _pooled_from(offset, offset + len(body)) - offset, end))
        visible[start : len(tokens), start:end] = True
        visible[end : len(tokens), end : len(tokens)] = lineage
    mask = torch.zeros(size, offset + size, dtype=model.dtype)
    mask[:, offset:].masked_fill_(~visible.tril(), torch.finfo(model.dtype).min)
    logits, states = _call(
        model,
        torch.tensor([tokens], device=model.device),
        torch.tensor(keep),
        features,
        attention_mask=mask[None, None].to(model.device),
        position_ids=torch.tensor([positions], device=model.device) + offset,
        use_cache=cache is not None,
        **{_cache_argument(model): cache},
    )
    if cache is not None:
        cache.crop(-size)
    selected = trie.select(logits.view(len(bodies), len(trie.branches), -1))
    return selected, _summarise(states, 0, spans, keep[trie.anchor :: len(trie.branches)]) if features else None


def _call(model: Any, tokens: Tensor, keep: Tensor, features: bool, **inputs: Any) -> tuple[Tensor, Sequence[Tensor]]:
    """Logits at the positions `keep`, and every layer's states if `features`."""
    keep = keep.to(tokens.device)
    trims = "logits_to_keep" in inspect.signature(model.forward).parameters
    if trims:
        inputs["logits_to_keep"] = keep
    inputs.setdefault("attention_mask", torch.ones_like(tokens))
    output = model(input_ids=tokens, output_hidden_states=features, **inputs)
    return output.logits if trims else output.logits[:, keep], output.hidden_states or ()


def _cache_argument(model: Any) -> str:
    return "cache" if "cache" in inspect.signature(model.base_model.forward).parameters else "past_key_values"


def _pooled_from(prefix_length: int, length: int) -> int:
    """Pooling skips a prompt's very first token, whose state is huge and says nothing about the text."""
    return min(max(prefix_length, 1), length - 1)


def _summarise(states: Sequence[Tensor], row: int, spans: list[slice], anchors: list[int]) -> Tensor:
    """The answer position in the top third of the layers, then the query's mean over the middle third.

    States grow with depth, so each is scaled to unit length and every layer counts alike.
    """
    third = max(1, (len(states) - 1) // 3)
    unit = torch.nn.functional.normalize
    top = [unit(state[row, anchors].float(), dim=-1).cpu() for state in states[-third:]]
    middle = unit(torch.stack([state[row] for state in states[-2 * third : -third]]).float(), dim=-1).mean(0)
    return torch.cat([*top, torch.stack([middle[span].mean(0) for span in spans]).cpu()], 1)
