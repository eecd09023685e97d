"""Making a model faster on an x86 CPU. The model must be this package's to change, and cannot be trained afterwards.

`tune_products` replaces its linear maps with those of `products`, and `side_by_side` runs two forward passes at once.
"""

import copy
import math
import platform
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.pytorch_utils import Conv1D

from ddbias_llm.scorers.local.adapters import LINEAR_LAYERS, adapted_layers, is_mergeable, is_tokenwise
from ddbias_llm.scorers.local.products import (
    ROUNDED_PRODUCTS,
    Bfloat16Gate,
    LinearMaker,
    can_pack,
    exact_linear,
    in_blocks,
)

Item = TypeVar("Item")
Result = TypeVar("Result")

# These are tested. Others may read a layer's weights without calling it, or change its input in place.
ARCHITECTURES = (
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "gemma",
    "gemma2",
    "gemma3_text",
    "phi",
    "phi3",
    "gpt2",
    "gpt_neox",
    "smollm3",
)
# In those architectures, the linear maps of each group read the same input, in this order.
JOINED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
SILU = (SiLUActivation, nn.SiLU)
# The first feed-forward parts write the huge state of a prompt's first token, to which every later token attends.
# Rounding their last product does the most harm, so in this share of the layers "mixed" leaves it in float32.
EXACT_LAYERS = 1 / 8

WORKERS = 2
MIN_PARALLEL_ITEMS = 3


def tunable(model: Any, products: str | None = None) -> bool:
    """Tell whether this CPU, and the model's architecture, weights and adapters, allow `tune_products`.

    An adapter must be merged, which in half precision would round its small updates away.
    """
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    if not (is_x86 and model.config.model_type in ARCHITECTURES and is_tokenwise(model)):
        return False
    needs_float32 = products or adapted_layers(model.base_model)
    dtypes = (torch.float32,) if needs_float32 else (torch.float32, torch.bfloat16)
    is_uniform = all(weight.device.type == "cpu" and weight.dtype == model.dtype for weight in model.parameters())
    return is_uniform and model.dtype in dtypes and all(map(is_mergeable, _adapted_in_layers(model)))


def tune_products(model: Any, products: str | None) -> None:
    """Replace the linear maps of a `tunable` model's layers, with their adapters merged in. No weight is written to.

    `products` is one of `ROUNDED_PRODUCTS`, or None for the model's own precision.
    """
    base, in_layers = model.base_model, _adapted_in_layers(model)
    make_linear = ROUNDED_PRODUCTS[products] if products else exact_linear
    feed_forwards = [name for name, _ in base.named_modules() if name.endswith(".mlp")]
    first_feed_forwards = []
    if products == "mixed":
        first_feed_forwards = feed_forwards[: math.ceil(EXACT_LAYERS * len(feed_forwards))]
        for name in feed_forwards[len(first_feed_forwards) :]:
            base.set_submodule(name, _with_fused_gate(base.get_submodule(name)))
    linear = [name for name, module in _outside_adapters(base) if type(module) in LINEAR_LAYERS or module in in_layers]
    exact = {[name for name in linear if name.startswith(f"{part}.")][-1] for part in first_feed_forwards}
    for names in _by_input(linear):
        layers = [_merged(base.get_submodule(name)) for name in names]
        replacements = _joined(layers, exact_linear if exact.issuperset(names) else make_linear)
        for name, replacement in zip(names, replacements, strict=True):
            base.set_submodule(name, replacement)
    for name in feed_forwards:
        base.set_submodule(name, FeedForward(base.get_submodule(name), last=name == feed_forwards[-1]))
    # The head stays exact, and the memory that rounding saves pays for a packed copy of it.
    if products and type(head := model.get_output_embeddings()) is nn.Linear:
        bias = None if head.bias is None else head.bias.detach()
        model.set_output_embeddings(exact_linear(head.weight.detach(), bias))


def _with_fused_gate(part: Any) -> nn.Module:
    """Give a feed-forward part a `Bfloat16Gate` if it is built as Llama's is, and else return it as it is."""
    if not (isinstance(getattr(part, "act_fn", None), SILU) and hasattr(part, "gate_proj") and can_pack(torch.float32)):
        return part
    gate, up = _merged(part.gate_proj), _merged(part.up_proj)
    if gate.bias is not None or up.bias is not None:
        return part
    return nn.Sequential(Bfloat16Gate(gate.weight.detach(), up.weight.detach()), part.down_proj)


def _adapted_in_layers(model: Any) -> set[Any]:
    """Find the adapted layers that tuning merges. It leaves the embeddings and the head as they are."""
    return set(adapted_layers(model.base_model)) - set(adapted_layers(model.get_input_embeddings()))


def _outside_adapters(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Give the named submodules, without looking inside adapted layers."""
    for name, child in module.named_children():
        yield prefix + name, child
        if not isinstance(child, BaseTunerLayer):
            yield from _outside_adapters(child, f"{prefix}{name}.")


def _merged(module: Any) -> Any:
    """Return a plain layer that does what an adapted one does, and leave the adapted one as it is."""
    if not isinstance(module, BaseTunerLayer):
        return module
    layer = copy.deepcopy(module)
    if not (layer.disable_adapters or layer.merged):
        layer.merge()
    return layer.get_base_layer()


def _by_input(names: list[str]) -> list[list[str]]:
    """Divide the names of linear maps into groups that read one input."""
    groups: dict[tuple[str, tuple[str, ...]], list[str]] = defaultdict(list)
    for name in names:
        parent, _, own = name.rpartition(".")
        groups[parent, next((group for group in JOINED if own in group), (own,))].append(name)
    return list(groups.values())


def _joined(layers: list[Any], make_linear: LinearMaker) -> list[nn.Module]:
    """Make a replacement for each of the linear maps that read one input. Together they compute a single product."""
    weights = [(layer.weight.T if isinstance(layer, Conv1D) else layer.weight).detach() for layer in layers]
    bias = None
    if any(layer.bias is not None for layer in layers):
        pairs = zip(layers, weights, strict=True)
        bias = torch.cat([own.new_zeros(len(own)) if one.bias is None else one.bias.detach() for one, own in pairs])
    if len(layers) == 1:
        return [make_linear(weights[0].contiguous(), bias)]
    whole = JoinedLinear(make_linear(torch.cat(weights), bias), [len(weight) for weight in weights])
    return [PartOfJoined(whole, index) for index in range(len(layers))]


class JoinedLinear(nn.Module):
    """Several linear maps of one input as a single product, so that the input is padded, rounded and read once."""

    _this_thread = threading.local()  # the last product, whose parts are asked for one after the other

    def __init__(self, linear: nn.Module, widths: list[int]) -> None:
        super().__init__()
        self.linear, self._widths = linear, widths

    def forward(self, inputs: Tensor, index: int) -> Tensor:
        """Return the output of the map at `index`."""
        owner, given, parts = getattr(self._this_thread, "last", None) or (None, None, ())
        if owner is not self or given is not inputs:
            parts = self.linear(inputs).split(self._widths, -1)
        self._this_thread.last = None if index == len(parts) - 1 else (self, inputs, parts)
        return parts[index]


class PartOfJoined(nn.Module):
    """Stands where one of the maps of a `JoinedLinear` stood."""

    def __init__(self, joined: JoinedLinear, index: int) -> None:
        super().__init__()
        self.joined, self._index = joined, index

    def forward(self, inputs: Tensor) -> Tensor:
        return self.joined(inputs, self._index)


class FeedForward(nn.Module):
    """Runs a layer's feed-forward part in blocks of rows, which keeps its wide inner states in the processor's caches.

    No later token depends on the output of the `last` layer, so that one skips the positions that are not read.
    """

    this_pass = threading.local()  # set by `last_layer_only_at`, since transformers passes this module no arguments

    def __init__(self, whole: nn.Module, last: bool) -> None:
        super().__init__()
        self.whole, self._last = whole, last

    def forward(self, inputs: Tensor) -> Tensor:
        positions = getattr(self.this_pass, "positions", None)
        if not self._last or positions is None:
            return in_blocks(self.whole, inputs)
        outputs = torch.zeros_like(inputs)
        if len(positions):
            outputs[:, positions] = in_blocks(self.whole, inputs[:, positions])
        return outputs


@contextmanager
def last_layer_only_at(positions: Tensor) -> Iterator[None]:
    """Tell a tuned model that, in this thread's next forward pass, its last layer is read at these positions alone."""
    FeedForward.this_pass.positions = positions
    try:
        yield
    finally:
        FeedForward.this_pass.positions = None


def side_by_side(function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """Map a function that needs no gradients over two items at a time, each on half of PyTorch's threads.

    This is faster than `map`, since within one forward pass only the large operations use every thread, and the
    threads wait while Python makes the next call. Called from one of its own workers, it is `map`.
    """
    threads = torch.get_num_threads()
    is_in_worker = threading.current_thread().name.startswith(__name__)
    if threads % WORKERS or len(items) < MIN_PARALLEL_ITEMS or is_in_worker:
        yield from map(function, items)
        return
    paired = (len(items) - 1) // WORKERS * WORKERS  # The last item is often small, and would leave a worker idle.
    with ThreadPoolExecutor(WORKERS, thread_name_prefix=__name__) as pool:
        ready = threading.Barrier(WORKERS)  # This makes each worker take one of the next tasks.
        list(pool.map(_set_up_worker, [threads // WORKERS] * WORKERS, [ready] * WORKERS))
        torch.set_num_threads(threads)  # A thread's count is its own, but the last one set is also the default.
        running: deque[Future[Result]] = deque()
        for item in items[:paired]:
            running.append(pool.submit(function, item))
            if len(running) > WORKERS:
                yield running.popleft().result()
        yield from (future.result() for future in running)
    yield from map(function, items[paired:])


def _set_up_worker(threads: int, ready: threading.Barrier) -> None:
    torch.get_num_threads()  # A thread's first call resets its count to the default.
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    ready.wait()
