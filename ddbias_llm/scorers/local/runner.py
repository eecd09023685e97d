"""Running a causal LM in this process: how long a prompt it takes, and which path it can run on."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import torch

from ddbias_llm.data.answers import Scale
from ddbias_llm.data.rows import MAX_PROMPT_TOKENS
from ddbias_llm.errors import InputError
from ddbias_llm.scorers.backend import ROUNDING, CannotWrite
from ddbias_llm.scorers.local.adapters import is_tokenwise, register_class, shallow_copy, virtual_tokens
from ddbias_llm.scorers.local.cpu import ARCHITECTURES, side_by_side, tunable, tune_products
from ddbias_llm.scorers.local.forward import SHORT_PREFIX, Scored, run_packed, run_plain, run_singly
from ddbias_llm.scorers.local.packing import Budget, pruning_of
from ddbias_llm.scorers.local.tokens import NumberTrie, Request

# Running out of memory, which each kind of device reports in its own way.

_NO_MEMORY = re.compile(r"out of memory|can't allocate memory|not enough memory|_ALLOC_FAILED")


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA's allocator has an error of its own. MPS, the CPU and cuBLAS raise a plain `RuntimeError`."""
    return isinstance(error, torch.OutOfMemoryError) or bool(_NO_MEMORY.search(str(error)))


def release_memory() -> None:
    """Call this outside the `except` block, once the error has let go of the failed pass's tensors."""
    torch.cuda.empty_cache()
    if torch.backends.mps.is_available():
        torch.mps.empty_cache()


# On a CPU, longer packs lose in the processor's caches what their larger products gain.
CPU_PACK_TOKENS = 384
GPU_PACK_TOKENS = 4096
# Pruning takes a second pass, which pays only where a pack holds many queries, and each has many branches.
# Words are not pruned, since a judge's tiny probabilities of one still rank the rows.
PRUNED_QUERY_TOKENS, PRUNED_BRANCHES = 96, 8

_MASKABLE_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}


class Runner:
    _packed_reach: int | None = None  # until the paths have been compared
    bos_before_chats = False  # as `TokenPrompts` describes

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.model, self.tokenizer = model, tokenizer
        self.config = model.config.get_text_config()
        # Some tokenizers list a few marks past the model's last row, which matter only if a prompt has one.
        self._rows = max(self.config.vocab_size, getattr(model.get_input_embeddings(), "num_embeddings", 0))
        if tokenizer.vocab_size > self._rows:
            raise InputError(
                f"The tokenizer does not fit the model: it has {tokenizer.vocab_size:,} tokens, and the model knows "
                f"{self._rows:,}. Give the model's own as tokenizer (--tokenizer)."
            )
        self._pack_tokens = CPU_PACK_TOKENS if model.device.type == "cpu" else GPU_PACK_TOKENS
        self._halvings = 0
        self.tuned = False
        self.precision = str(model.dtype).removeprefix("torch.")
        self.rounding = ROUNDING["half" if model.dtype.itemsize < 4 else "float32"]

    @cached_property
    def window(self) -> int:
        """The longest prompt, in tokens."""
        limits = [getattr(self.config, name, None) for name in ("max_position_embeddings", "max_seq_len")]
        rope = getattr(self.config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":  # past this length it re-encodes every position of the batch
            limits.append(rope.get("original_max_position_embeddings"))
        return min(limit for limit in (*limits, MAX_PROMPT_TOKENS) if limit and limit > 0) - virtual_tokens(self.model)

    @property
    def packed_reach(self) -> int:
        """The longest prompt that the packed path gets right: none, one sliding window, or all.

        If memory is too short to find out, it is none for now, and the next use tries again.
        """
        if self._packed_reach is None:
            try:
                self._packed_reach = self._find_packed_reach()
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
        if self._packed_reach is None:
            release_memory()
        return self._packed_reach or 0

    @packed_reach.setter
    def packed_reach(self, tokens: int) -> None:
        self._packed_reach = tokens

    def _find_packed_reach(self) -> int:
        layers = set(getattr(self.config, "layer_types", None) or ())
        is_maskable = self.model.is_backend_compatible() and layers <= _MASKABLE_LAYERS
        if not (is_maskable and is_tokenwise(self.model) and self._paths_agree()):
            return 0
        spans = (getattr(self.config, name, None) for name in ("sliding_window", "attention_chunk_size"))
        return min([self.window, *(span for span in spans if span and layers != {"full_attention"})])

    @property
    def map(self) -> Callable[..., Iterator[Any]]:
        """Over forward passes."""
        return side_by_side if self.tuned else map

    def tune(self, int8: bool) -> None:
        """Change the model for faster products on a CPU, where that is known to leave it working."""
        if tunable(self.model, int8):
            self.packed_reach  # noqa: B018  decided before rounding can blur the comparison
            if tune_products(self.model, int8):
                self.tuned = True
                if int8:
                    self.precision, self.rounding = "int8", ROUNDING["int8"]
                return
        if int8:
            raise InputError(
                f"dtype='int8' needs an x86 CPU, and float32 weights of one of {', '.join(ARCHITECTURES)}, "
                "with no adapter or one that can be merged, such as a plain LoRA."
            )

    def refresh(self) -> None:
        """Before each use. Nobody else can change a model that was loaded here."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"model": shallow_copy(self.model)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        register_class(state["model"])
        vars(self).update(state)

    def run(
        self, requests: Sequence[Request], trie: NumberTrie, *, batch_size: int | None = None, features: bool = False
    ) -> Iterator[Scored]:
        """Score each request once, in batches of any order. They are halved, for good, if memory runs out."""
        self.check_tokens(max(request.prefix + request.body) for request in requests)
        for path, waiting in self._paths(requests, trie):
            while waiting:
                chosen = sorted(waiting)
                budget = Budget(max(1, self._pack_tokens >> self._halvings), batch_size or len(requests))
                try:
                    for scored in path(self.model, [requests[index] for index in chosen], trie, budget, features):
                        self._check_finite(scored)
                        indices = [chosen[index] for index in scored.indices]
                        waiting.difference_update(indices)
                        yield scored._replace(indices=indices)
                    continue
                except RuntimeError as error:
                    if not is_out_of_memory(error):
                        raise
                    if budget.tokens == 1:
                        self._halvings = 0
                        raise InputError(
                            "The device ran out of memory on a single text; use dtype='bfloat16' (--dtype), spread "
                            "the model with device_map='auto' (--device-map), or shorten the texts."
                        ) from error
                self._halvings += 1
                release_memory()

    def _paths(
        self, requests: Sequence[Request], trie: NumberTrie
    ) -> Iterator[tuple[Callable[..., Iterator[Scored]], set[int]]]:
        """Each way to run, and the requests that take it. That depends on no other request."""
        reach, packed = self.packed_reach - max(map(len, trie.branches)), partial(run_packed, map_packs=self.map)
        plain = {index for index, one in enumerate(requests) if len(one.prefix) + len(one.body) > reach}
        rest = set(range(len(requests))) - plain
        if self.tuned and isinstance(trie.scale, Scale) and len(trie.branches) >= PRUNED_BRANCHES:
            short = {index for index in rest if len(requests[index].body) <= PRUNED_QUERY_TOKENS}
            rest -= short
            yield partial(packed, pruning=pruning_of(trie)), short
        yield packed, rest
        yield run_plain if is_tokenwise(self.model) else run_singly, plain

    def check_tokens(self, tokens: Iterable[int]) -> None:
        if (highest := max(tokens, default=0)) >= self._rows:
            raise InputError(
                f"The tokenizer does not fit the model: a prompt has its token {self.tokenizer.decode([highest])!r}, "
                "which the model lacks. Give the model's own as tokenizer (--tokenizer)."
            )

    @contextmanager
    def inference(self) -> Iterator[None]:
        """No dropout and no gradients, with each module's mode put back afterwards."""
        training = [module for module in self.model.modules() if module.training]
        try:
            for module in training:
                module.training = False
            with torch.no_grad():
                yield
        finally:
            for module in training:
                module.training = True

    def _paths_agree(self) -> bool:
        """Try both paths on a few tokens: a config does not reveal every way of ignoring masks or positions."""
        try:
            trie = NumberTrie(self.tokenizer, Scale(1, 2, 1), "Number:")
        except CannotWrite:
            return False
        a, b, c, d = (self.tokenizer.encode(digit, add_special_tokens=False)[-1] for digit in "1234")
        prefix = (a, b) * SHORT_PREFIX  # long enough to be cached
        requests, budget = [Request(prefix, (c, d, a)), Request(prefix, (d, c, b))], Budget(64, 2)
        with self.inference():
            plain = next(run_plain(self.model, requests, trie, budget, features=False))
            try:
                packed = next(run_packed(self.model, requests, trie, budget, features=False))
            except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
                if is_out_of_memory(error):  # which says nothing about the model
                    raise
                return False
        tolerance = max(1e-3, 64 * torch.finfo(self.model.dtype).eps)
        return torch.allclose(packed.log_probabilities, plain.log_probabilities, rtol=0, atol=tolerance)

    def _check_finite(self, scored: Scored) -> None:
        if scored.log_probabilities.isnan().any() or (scored.features is not None and scored.features.isnan().any()):
            dtype = str(self.model.dtype).removeprefix("torch.")
            remedy = "check its weights" if dtype == "float32" else "load it with dtype float32 or bfloat16"
            raise InputError(f"The model's activations overflowed in {dtype} and are not finite; {remedy}.")
