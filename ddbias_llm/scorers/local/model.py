"""A causal LM in this process, as a back end.

`LocalModel` chooses how each request runs, and copes with a lack of memory. `BorrowedModel` is one that the caller
loaded. The two questioners read an answer from the next tokens' probabilities, or from a reply that the model writes.
"""

import re
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import psutil
import torch

from ddbias_llm.data.answers import AnswerSpace, Scale
from ddbias_llm.data.rows import MAX_PROMPT_TOKENS
from ddbias_llm.errors import InputError
from ddbias_llm.scorers.backend import (
    ROUNDING,
    AnswerBatch,
    CannotWrite,
    Job,
    Questioner,
    Reading,
    ReplySettings,
    read_reply,
)
from ddbias_llm.scorers.local.adapters import is_tokenwise, runnable, virtual_tokens
from ddbias_llm.scorers.local.copies import has_hooks, register_class, shallow_copy, snapshot
from ddbias_llm.scorers.local.cpu import ARCHITECTURES, side_by_side, tunable, tune_products
from ddbias_llm.scorers.local.forward import (
    SHORT_PREFIX,
    Budget,
    Scored,
    feature_blocks,
    input_device,
    run_packed,
    run_plain,
    run_singly,
)
from ddbias_llm.scorers.local.products import exact_levels
from ddbias_llm.scorers.local.pruning import pruning_of
from ddbias_llm.scorers.local.tokens import NumberTrie, Request, TokenPrompts, Tokens, by_trie, encoder_for
from ddbias_llm.scorers.prompts import Wording

# On a CPU, longer packs lose in the processor's caches what their larger products gain.
CPU_PACK_TOKENS = 384
MIXED_PACK_TOKENS = 768  # Its products are quicker, so the fixed cost of a pass weighs more.
GPU_PACK_TOKENS = 4096
# Pruning takes a second pass, which pays only where a pack holds many queries and each has many branches.
MAX_PRUNED_QUERY_TOKENS = 96
MIN_PRUNED_BRANCHES = 8
# A job of so few queries, as a neighbourhood makes, has too few packs to share out, so a thread takes it whole.
SMALL_JOB_QUERIES = 64
SPARE_MEMORY = 2  # Tuning a borrowed model copies its weights, and needs this many times their size to be free.
REPLIES_AT_ONCE = 8
# These override what a model's folder prefers. A penalty would count the padding, so a reply would depend on its batch.
GREEDY = {
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "return_dict_in_generate": False,
}

_MASKABLE_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
_NO_MEMORY = re.compile(r"out of memory|can't allocate memory|not enough memory|_ALLOC_FAILED")

ForwardPath = Callable[..., Iterator[Scored]]  # one of the ways to run in `forward`


class LocalModel:
    """A model and its tokenizer, as a `Backend`."""

    has_states = True
    bos_before_chats = False  # as `TokenPrompts` describes
    guesses_from_twins = True  # as `Pruning` describes
    device_remark = ""  # why it is not on the device that was asked for

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.model, self.tokenizer = model, tokenizer
        self.config = model.config.get_text_config()
        # Some tokenizers list a few marks past the model's last row, which matter only if a prompt has one.
        self._known_tokens = max(self.config.vocab_size, getattr(model.get_input_embeddings(), "num_embeddings", 0))
        if tokenizer.vocab_size > self._known_tokens:
            raise InputError(
                f"The tokenizer does not fit the model: it has {tokenizer.vocab_size:,} tokens, and the model knows "
                f"{self._known_tokens:,}. Give the model's own as tokenizer (--tokenizer)."
            )
        self.window = _positions(self.config) - virtual_tokens(model)
        self.precision = str(model.dtype).removeprefix("torch.")
        self.rounding = ROUNDING["half" if model.dtype.itemsize < 4 else "float32"]
        self.tuned = False
        self._is_tokenwise = is_tokenwise(model)
        self._packed_reach: int | None = None  # until the paths have been compared
        self._pack_tokens = CPU_PACK_TOKENS if model.device.type == "cpu" else GPU_PACK_TOKENS
        self._halvings = 0  # of a pack, for lack of memory

    @property
    def remarks(self) -> list[str]:
        remarks = [self.device_remark] if self.device_remark else []
        if self.precision == "int8" and not exact_levels():
            remarks.append("This build of PyTorch has no 8-bit products, so dtype='int8' saves memory and no time.")
        return remarks

    def questioner(self, wording: Wording, scale: AnswerSpace, replies: ReplySettings) -> Questioner:
        if replies.kind == "text":
            return LocalReplyQuestioner(self, wording, scale, replies)
        return LocalProbabilityQuestioner(self, wording, scale)

    def tune(self, products: str | None = None) -> None:
        """Give the model faster products on a CPU, where that is known to leave it working.

        `products` is one of `ROUNDED_PRODUCTS`, or None for the model's own precision.
        """
        if tunable(self.model, products):
            self.packed_reach  # noqa: B018  It is decided before rounding can blur the comparison.
            tune_products(self.model, products)
            self.tuned = True
        if products and not self.tuned:
            raise InputError(
                f"dtype={products!r} needs an x86 CPU, and float32 weights of one of {', '.join(ARCHITECTURES)}, "
                "with no adapter or one that can be merged, such as a plain LoRA."
            )
        if products:
            self.precision, self.rounding = products, ROUNDING[products]
        if products == "mixed":
            self._pack_tokens = MIXED_PACK_TOKENS

    def refresh(self) -> None:
        """Catch up with changes to the model before a use. Nobody else can change one that this package loaded."""

    def run(
        self, requests: Sequence[Request], trie: NumberTrie, *, batch_size: int | None = None, features: bool = False
    ) -> Iterator[Scored]:
        """Score each request once, in batches of any order. If memory runs out, batches are halved and stay so."""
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
                except RuntimeError as error:
                    if not _is_out_of_memory(error):
                        raise
                    if budget.tokens == 1:
                        self._halvings = 0
                        raise InputError(
                            "The device ran out of memory on a single text; use dtype='bfloat16' (--dtype), spread "
                            "the model with device_map='auto' (--device-map), or shorten the texts."
                        ) from error
                if waiting:
                    self._halvings += 1
                    _release_memory()

    def prunes(self, trie: NumberTrie) -> bool:
        """Tell whether unlikely branches of this trie are guessed at.

        Words are never pruned, since a judge's tiny probabilities of a word still rank the rows.
        """
        return self.tuned and isinstance(trie.scale, Scale) and len(trie.branches) >= MIN_PRUNED_BRANCHES

    @property
    def map(self) -> Callable[..., Iterator[Any]]:
        """The `map` for work that consists of forward passes."""
        return side_by_side if self.tuned else map

    @property
    def packed_reach(self) -> int:
        """The length of the longest prompt that the packed path gets right: 0, one sliding window, or the `window`.

        If memory is too short to find out, it is 0, and the next use tries again.
        """
        if self._packed_reach is None:
            try:
                self._packed_reach = self._find_packed_reach()
            except RuntimeError as error:
                if not _is_out_of_memory(error):
                    raise
        if self._packed_reach is None:
            _release_memory()
        return self._packed_reach or 0

    @packed_reach.setter
    def packed_reach(self, tokens: int) -> None:
        self._packed_reach = tokens

    def check_tokens(self, tokens: Iterable[int]) -> None:
        """Refuse a token for which the model has no embedding."""
        if (highest := max(tokens, default=0)) >= self._known_tokens:
            raise InputError(
                f"The tokenizer does not fit the model: a prompt has its token {self.tokenizer.decode([highest])!r}, "
                "which the model lacks. Give the model's own as tokenizer (--tokenizer)."
            )

    @contextmanager
    def inference(self) -> Iterator[None]:
        """Turn off dropout and gradients, and put each module's mode back afterwards."""
        training = [module for module in self.model.modules() if module.training]
        try:
            for module in training:
                module.training = False
            with torch.no_grad():
                yield
        finally:
            for module in training:
                module.training = True

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"model": shallow_copy(self.model)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        register_class(state["model"])
        vars(self).update(state)

    def _paths(self, requests: Sequence[Request], trie: NumberTrie) -> Iterator[tuple[ForwardPath, set[int]]]:
        """Give each way to run, with the requests that take it. A request's way depends on no other request."""
        reach = self.packed_reach - trie.depth
        packable = {index for index, request in enumerate(requests) if request.length <= reach}
        pruned: set[int] = set()
        if self.prunes(trie):
            pruned = {index for index in packable if requests[index].own_length <= MAX_PRUNED_QUERY_TOKENS}
            pruning = pruning_of(trie, self.guesses_from_twins)
            yield partial(run_packed, map_packs=self.map, pruning=pruning), set(pruned)
        yield partial(run_packed, map_packs=self.map), packable - pruned
        yield run_plain if self._is_tokenwise else run_singly, set(range(len(requests))) - packable

    def _find_packed_reach(self) -> int:
        layers = set(getattr(self.config, "layer_types", None) or ())
        is_maskable = self.model.is_backend_compatible() and layers <= _MASKABLE_LAYERS
        if not (is_maskable and self._is_tokenwise and self._paths_agree()):
            return 0
        if layers == {"full_attention"}:
            return self.window
        spans = (getattr(self.config, name, None) for name in ("sliding_window", "attention_chunk_size"))
        return min([self.window, *filter(None, spans)])

    def _paths_agree(self) -> bool:
        """Try both paths on a few tokens, since a config does not reveal every way of ignoring masks or positions."""
        try:
            trie = NumberTrie(self.tokenizer, Scale(1, 2, 1), "Number:")
        except CannotWrite:
            return False
        a, b, c, d = (self.tokenizer.encode(digit, add_special_tokens=False)[-1] for digit in "1234")
        prefix = (a, b) * SHORT_PREFIX  # long enough to be cached
        requests = [Request(prefix, (c, d, a)), Request(prefix, (d, c, b))]
        budget = Budget(tokens=64, queries=2)
        with self.inference():
            plain = next(run_plain(self.model, requests, trie, budget, features=False))
            try:
                packed = next(run_packed(self.model, requests, trie, budget, features=False))
            except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
                if _is_out_of_memory(error):  # That says nothing about the model.
                    raise
                return False
        tolerance = max(1e-3, 64 * torch.finfo(self.model.dtype).eps)
        return torch.allclose(packed.log_probabilities, plain.log_probabilities, rtol=0, atol=tolerance)

    def _check_finite(self, scored: Scored) -> None:
        if scored.log_probabilities.isnan().any() or (scored.features is not None and scored.features.isnan().any()):
            dtype = str(self.model.dtype).removeprefix("torch.")
            remedy = "check its weights" if dtype == "float32" else "load it with dtype float32 or bfloat16"
            raise InputError(f"The model's activations overflowed in {dtype} and are not finite; {remedy}.")


class BorrowedModel(LocalModel):
    """A model that the caller loaded. It is left as it is, and a copy that shares its weights is what runs.

    The copy is made again whenever the caller has trained the model, moved it, or switched its adapter.
    """

    def __init__(self, source: Any, tokenizer: Any, products: str | None) -> None:
        self._source, self.tokenizer, self._products = source, tokenizer, products
        self._copied: list[Any] = []  # a snapshot of the source when it was last copied
        self.refresh()

    def refresh(self) -> None:
        if (current := snapshot(self._source)) == self._copied:
            return
        source = runnable(self._source)
        copy = LocalModel(shallow_copy(source), self.tokenizer)
        may_change = copy.model is not source and not has_hooks(source)
        if self._products and not may_change:
            raise InputError(
                f"dtype={self._products!r} does not apply to a loaded model that has hooks; pass its name instead."
            )
        if may_change and (self._products or _has_room_to_tune(source)):
            copy.tune(self._products)
        vars(self).update(vars(copy), _copied=current)

    def __getstate__(self) -> dict[str, Any]:
        kept = ("_source", "tokenizer", "_products", "bos_before_chats", "guesses_from_twins")
        return {name: getattr(self, name) for name in kept}

    def __setstate__(self, state: dict[str, Any]) -> None:
        register_class(state["_source"])
        vars(self).update(state, _copied=[])
        self.refresh()


class LocalProbabilityQuestioner:
    """Reads the expected answer from the probabilities of a local model's next tokens."""

    def __init__(self, local: LocalModel, wording: Wording, scale: AnswerSpace) -> None:
        self._local = local
        self.prompts = encoder_for(local.tokenizer, wording, scale, local.window, local.bos_before_chats)

    def ask(self, jobs: Sequence[Job], *, features: bool, batch_size: int | None) -> Generator[AnswerBatch]:
        small_jobs: list[Iterator[AnswerBatch]] = []
        self._local.refresh()
        with self._local.inference():
            for number, job in enumerate(jobs):
                batches = self._answer(number, job, features, batch_size)
                if len(job.queries) <= SMALL_JOB_QUERIES:
                    small_jobs.append(batches)
                else:
                    yield from batches
            for finished in self._local.map(list, small_jobs):
                yield from finished

    def _answer(self, number: int, job: Job, features: bool, batch_size: int | None) -> Iterator[AnswerBatch]:
        width = self._local.config.hidden_size
        requests = self.prompts.requests(job.context, job.queries)
        for trie, positions in by_trie(requests, self.prompts.trie).items():
            own = [requests[position] for position in positions]
            for scored in self._local.run(own, trie, batch_size=batch_size, features=features):
                distribution = trie.read(scored.log_probabilities)
                queries = [positions[index] for index in scored.indices]
                yield AnswerBatch(
                    job=number,
                    queries=np.array(queries),
                    values=distribution.values.numpy(),
                    mass=distribution.mass.numpy(),
                    states={} if scored.features is None else feature_blocks(scored.features, width),
                    probabilities=None if trie.scale.coarse else distribution.shares.numpy(),
                    shortened=[job.queries[query] for query in queries if requests[query].shortened],
                )


class LocalReplyQuestioner:
    """Has a local model write a reply, always with its likeliest token, and reads the answer in that."""

    def __init__(self, local: LocalModel, wording: Wording, scale: AnswerSpace, replies: ReplySettings) -> None:
        self._local, self._log = local, replies.log
        self._reader = scale.reader(replies.pattern).with_thinking(wording.thinking(local.tokenizer))
        self._reply_tokens = replies.tokens_within(local.window)
        self.prompts = TokenPrompts(local.tokenizer, wording, local.window - self._reply_tokens, local.bos_before_chats)
        ends = [*np.ravel(local.model.generation_config.eos_token_id), local.tokenizer.eos_token_id]
        self._end_tokens = sorted({int(token) for token in ends if token is not None})

    def ask(self, jobs: Sequence[Job], *, features: bool, batch_size: int | None) -> Generator[AnswerBatch]:
        self._local.refresh()
        # A model that cannot take the packed path may ignore the mask of padding too.
        size = (batch_size or REPLIES_AT_ONCE) if self._local.packed_reach else 1
        for number, job in enumerate(jobs):
            fitted = [self.prompts.fitted(job.context, query) for query in job.queries]
            for index, reading in self._readings([prompt for prompt, _ in fitted], size):
                _, was_shortened = fitted[index]
                shortened = [job.queries[index]] if was_shortened else []
                yield AnswerBatch.of_one(number, index, reading, {}, shortened)

    def _readings(self, prompts: list[Tokens], batch_size: int) -> Iterator[tuple[int, Reading]]:
        """Give each prompt's position and its reading: first those in the log, and then the others by length."""
        waiting = []
        for index, prompt in enumerate(prompts):
            if reading := self._log.recall(self._log_key(prompt)):
                yield index, reading
            else:
                waiting.append(index)
        waiting.sort(key=lambda index: len(prompts[index]))
        for start in range(0, len(waiting), batch_size):
            batch = waiting[start : start + batch_size]
            readings = self._read_within_memory([prompts[index] for index in batch])
            for index, reading in zip(batch, readings, strict=True):
                yield index, self._log.record(self._log_key(prompts[index]), reading)

    def _log_key(self, prompt: Tokens) -> str:
        return ascii([self._local.model.name_or_path, self._reply_tokens, self._reader, prompt])

    def _read_within_memory(self, prompts: list[Tokens]) -> list[Reading]:
        """Read the reply to each prompt, in halves if the device cannot hold them all."""
        try:
            return [self._read(reply) for reply in self._write(prompts)]
        except RuntimeError as error:
            if not _is_out_of_memory(error):
                raise
            if len(prompts) == 1:
                raise InputError(
                    "The device ran out of memory on a single text; use dtype='bfloat16' (--dtype), lower "
                    "max_reply_tokens (--max-reply-tokens), or shorten the texts."
                ) from error
        _release_memory()
        half = len(prompts) // 2
        return self._read_within_memory(prompts[:half]) + self._read_within_memory(prompts[half:])

    def _write(self, prompts: list[Tokens]) -> list[list[int]]:
        """Return the tokens that the model writes after each prompt. The prompts are padded on the left."""
        self._local.check_tokens(map(max, prompts))
        pad = self._end_tokens[0] if self._end_tokens else 0
        width, device = max(map(len, prompts)), input_device(self._local.model)
        tokens = [(pad,) * (width - len(prompt)) + prompt for prompt in prompts]
        mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
        with self._local.inference():
            written = self._local.model.generate(
                torch.tensor(tokens, device=device),
                attention_mask=torch.tensor(mask, device=device),
                max_new_tokens=self._reply_tokens,
                eos_token_id=self._end_tokens or None,
                pad_token_id=pad,
                **GREEDY,
            )
        return written[:, width:].tolist()

    def _read(self, reply: list[int]) -> Reading:
        tokenizer = self._local.tokenizer
        end = next((place for place, token in enumerate(reply) if token in self._end_tokens), len(reply))
        # Special tokens are kept, since they may mark the thinking.
        text = tokenizer.decode(reply[:end], clean_up_tokenization_spaces=False)
        continues = not self.prompts.wording.chats_with(tokenizer)
        return read_reply(self._reader, text, end == len(reply), continues)


def _positions(config: Any) -> int:
    """Return how many positions a model can be given, up to this package's own limit."""
    limits = [getattr(config, name, None) for name in ("max_position_embeddings", "max_seq_len")]
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # Past this length it encodes every position of the batch anew.
        limits.append(rope.get("original_max_position_embeddings"))
    return min(limit for limit in (*limits, MAX_PROMPT_TOKENS) if limit and limit > 0)


def _has_room_to_tune(model: Any) -> bool:
    size = sum(weight.nbytes for weight in model.parameters())
    return psutil.virtual_memory().available > SPARE_MEMORY * size


def _is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA's allocator has an error of its own. MPS, the CPU and cuBLAS raise a plain `RuntimeError`."""
    return isinstance(error, torch.OutOfMemoryError) or bool(_NO_MEMORY.search(str(error)))


def _release_memory() -> None:
    """Empty the device's cache. Call this after the `except` block, whose error holds the failed pass's tensors."""
    torch.cuda.empty_cache()
    if torch.backends.mps.is_available():
        torch.mps.empty_cache()
