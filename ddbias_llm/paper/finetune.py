"""Fine-tuning a causal LM with LoRA to write a number or a class, on one process or several.

`training_set` checks the rows, and `finetune` trains on them. The loss is taken on the very reading that the pipeline
makes, through the same forward passes.
"""

import hashlib
import json
import math
import re
import shutil
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from torch import Tensor
from transformers import get_cosine_schedule_with_warmup
from transformers.pytorch_utils import Conv1D

from ddbias_llm.data.answers import AnswerSpace, Classes
from ddbias_llm.data.files import replacing
from ddbias_llm.data.replies import ReplyReader
from ddbias_llm.data.rows import as_items, as_labels, as_rows, check_filled, check_within, text_key
from ddbias_llm.errors import InputError, warn
from ddbias_llm.paper.options import TrainingOptions
from ddbias_llm.progress import progress
from ddbias_llm.scorers.local.loading import FINGERPRINT, load_model, was_trained_with_bos
from ddbias_llm.scorers.local.model import LocalModel
from ddbias_llm.scorers.local.tokens import (
    AnswerDistribution,
    NumberTrie,
    Request,
    RequestEncoder,
    WholeEncoder,
    by_trie,
    encoder_for,
)
from ddbias_llm.scorers.prompts import RECORD, PromptSettings, UnusablePrompt, find_file

# The default learning rate suits SmolLM2-135M, which has this width. The best rate falls as a model gets wider.
BASE_RATE = 1.5e-3
BASE_WIDTH = 576
WARM_UP_SHARE = 0.1
MAX_GRADIENT_NORM = 1.0
ERROR_UNITS_PER_SCALE = 6  # so that the squared error weighs alike on every scale
DEFAULT_LAYER_SHARE = 0.6  # gradients then stop short of the lowest layers, which saves their backward pass

# State-space layers use these weights directly, so an adapter around the module would never be called.
_BYPASSED_IN_MAMBA = ("dt_proj", "out_proj")
_MAMBA = re.compile("Mamba|FalconH1Mixer")

CHECKPOINT = "checkpoint.pt"
FINGERPRINT_FORMAT = "format-2"


def training_set(
    inputs: pd.DataFrame, labels: pd.Series, held_out: Iterable[pd.DataFrame] = (), reader: ReplyReader | None = None
) -> Dataset:
    """Check the training rows like clean examples, and return them with the columns `name`, `row` and `label`.

    `inputs` has a column for each of the prompt's fields, in their order. A row is left out if its text is also in one
    of the `held_out` tables, which will judge the model.
    """
    fields = list(inputs.columns)
    rows = as_rows(as_items(inputs, "texts"), fields)
    check_filled(rows, inputs.index, "training rows")
    taken = {text_key(row) for table in held_out for row in as_rows(as_items(table, "texts"), fields)}
    kept = [index for index, row in enumerate(rows) if text_key(row) not in taken]
    if not kept:
        raise InputError("There are no training rows" + (" once the held-out ones are left out." if rows else "."))
    if len(kept) < len(rows):
        warn(f"{len(rows) - len(kept)} training rows were left out, because their texts are among the held-out ones.")
    columns = {"name": list(map(str, inputs.index)), "row": rows, "label": as_labels(labels, reader or ReplyReader())}
    return Dataset.from_dict(columns).select(kept)


def finetune(model: str, rows: Dataset, settings: PromptSettings, output: Path, options: TrainingOptions) -> None:
    """Train an adapter on a `training_set` and leave it in `output`, resuming the same run if it was begun there."""
    labels = np.array(rows["label"][:])
    resolved = settings.resolve(labels)
    wording, scale, label_range = resolved.wording, resolved.scale, resolved.label_range
    if remark := settings.guess_remark(labels) or settings.order_remark:
        warn(remark)
    check_within(labels, rows["name"][:], *label_range)
    if find_file(model, "adapter_config.json"):
        raise InputError(f"{model!r} is an adapter; fine-tune its base model, or merge the two first.")
    model = str(Path(model).resolve()) if Path(model).is_dir() else model  # the adapter must find it from anywhere
    accelerator = Accelerator(
        cpu=not torch.accelerator.is_available(),
        mixed_precision=options.mixed_precision,
        kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=True, broadcast_buffers=False)],
    )
    batches = _batches(len(rows), accelerator.num_processes, options)
    folder = RunFolder(output, _fingerprint(model, rows, settings, options, accelerator.num_processes))
    if folder.finished:
        return

    local = load_model(model, device=accelerator.device, trainable=True)
    encoder = encoder_for(local.tokenizer, wording, scale, local.window, folder.bos_before_chats)
    if settings.takes_whole_prompts:
        _check_prompts(encoder, rows)
    local.packed_reach  # noqa: B018  Reading it decides how prompts are packed, while the model is still untouched.
    torch.manual_seed(options.seed)
    adapted = _add_adapter(local.model, options.rank, options.layers)
    if options.gradient_checkpointing:
        local.model.gradient_checkpointing_enable({"use_reentrant": False})
        local.model.disable_input_require_grads()
    accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        folder.claim()

    targets = torch.tensor(np.interp(labels, label_range, (scale.low, scale.high)))
    rate = options.learning_rate or BASE_RATE * BASE_WIDTH / max(local.config.hidden_size, BASE_WIDTH)
    run = _Run(accelerator, folder, options, encoder, rows, targets)
    run.train(Objective(local, encoder.trie).train(), batches, rate)

    if accelerator.is_main_process:
        if run.shortened:
            warn(f"{len(run.shortened)} rows were too long for the model's {local.window} tokens, and shortened.")
        folder.finish(adapted, local.tokenizer, resolved.as_settings(settings))
    accelerator.wait_for_everyone()
    accelerator.end_training()


def _check_prompts(encoder: RequestEncoder | WholeEncoder, rows: Dataset) -> None:
    """Refuse a whole prompt that the model cannot take before training begins, and not when its turn comes."""
    for name, row in zip(rows["name"][:], rows["row"][:], strict=True):
        try:
            encoder.requests([], [tuple(row)])
        except UnusablePrompt as refusal:
            raise UnusablePrompt(refusal.fault, name=f"row {name}") from None


def _batches(count: int, processes: int, options: TrainingOptions) -> np.ndarray:
    """Return shuffled row indices, as an array [steps, processes, accumulated batches, batch size].

    The last step is filled up from the next epoch.
    """
    shape = (processes, options.gradient_accumulation, options.batch_size)
    needed = math.ceil(count * options.epochs / math.prod(shape)) * math.prod(shape)
    rng = np.random.default_rng(options.seed)
    order = np.concatenate([rng.permutation(count) for _ in range(math.ceil(needed / count))])
    return order[:needed].reshape(-1, *shape)


def _fingerprint(model: str, rows: Dataset, settings: PromptSettings, options: TrainingOptions, processes: int) -> str:
    """Return a digest of all that decides the trained weights.

    How a step's rows are shared among batches and processes does not, so that may change on resuming.
    """
    decisive = {name: getattr(options, name) for name in ("epochs", "learning_rate", "rank", "layers", "seed")}
    step_rows = options.batch_size * options.gradient_accumulation * processes
    if settings.takes_whole_prompts:  # The same settings have also stood for the usual request.
        decisive["whole_prompts"] = True
    digest = hashlib.sha256(json.dumps([model, settings.as_dict(), decisive, step_rows]).encode())
    for batch in rows.iter(1000):
        digest.update(json.dumps([batch["row"], batch["label"]]).encode())
    return digest.hexdigest()


def _add_adapter(model: Any, rank: int, layers: int | None) -> Any:
    """Add LoRA to every linear map of the top `layers`, in place, and return the PEFT wrapper that can save it."""
    stacks = [(name, module) for name, module in model.named_modules() if isinstance(module, torch.nn.ModuleList)]
    path, stack = max(stacks, key=lambda named: sum(weight.numel() for weight in named[1].parameters()))
    if layers is not None and layers > len(stack):
        raise InputError(f"--layers {layers} is more than the model's {len(stack)}.")
    bypassed = _BYPASSED_IN_MAMBA if any(_MAMBA.search(type(module).__name__) for module in stack.modules()) else ()
    count = layers or max(1, round(DEFAULT_LAYER_SHARE * len(stack)))
    targets = {
        f"{path}.{index}.{name}": module
        for index in range(len(stack) - count, len(stack))
        for name, module in stack[index].named_modules()
        if _is_linear(module) and not name.endswith(bypassed)
    }
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=2 * rank,
        target_modules=list(targets),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in targets.values()),
    )
    return get_peft_model(model, config)


def _is_linear(module: Any) -> bool:
    """Tell whether a module is a plain linear map. A router of experts may derive from `Linear`, but is none."""
    return isinstance(module, torch.nn.Linear | Conv1D) and "Router" not in type(module).__name__


class RunFolder:
    """An output folder, which belongs to the one run that has this `fingerprint` of its model, rows and settings.

    Its checkpoint holds the adapter's weights and the optimiser's state, and never the frozen model.
    """

    def __init__(self, path: Path, fingerprint: str) -> None:
        self.path, self._fingerprint = path, fingerprint
        mark = path / FINGERPRINT
        started = path.exists() and any(file != mark for file in path.iterdir())
        if started and not (mark.exists() and mark.read_text().split()[:1] == [fingerprint]):
            raise InputError(
                f"{path} holds other files, or a run with other data or settings; choose a new output folder, "
                "or remove this one to start again."
            )
        self.bos_before_chats = (path / CHECKPOINT).exists() and was_trained_with_bos(mark)  # A run ends as it began.

    @property
    def finished(self) -> bool:
        return (self.path / RECORD).exists()

    def claim(self) -> None:
        """Mark the folder as this run's. A run that is resumed keeps the mark that it began with."""
        self.path.mkdir(parents=True, exist_ok=True)
        if not (self.path / CHECKPOINT).exists():
            (self.path / FINGERPRINT).write_text(f"{self._fingerprint} {FINGERPRINT_FORMAT}")

    def save(self, step: int, weights: list[torch.Tensor], parts: list[Any]) -> None:
        """Write a checkpoint. `parts` are the optimiser, its schedule and any loss scaler."""
        with replacing(self.path / CHECKPOINT) as draft:
            torch.save({"step": step, "weights": weights, "parts": [part.state_dict() for part in parts]}, draft)

    def restore(self, weights: list[torch.Tensor], parts: list[Any]) -> int:
        """Load the checkpoint, if there is one, and return the number of steps that were already taken."""
        if not (self.path / CHECKPOINT).exists():
            return 0
        state = torch.load(self.path / CHECKPOINT, map_location="cpu", weights_only=True)
        for weight, saved in zip(weights, state["weights"], strict=True):
            weight.data.copy_(saved)
        for part, saved in zip(parts, state["parts"], strict=False):  # a loss scaler exists only in float16
            part.load_state_dict(saved)
        return state["step"]

    def finish(self, adapted: Any, tokenizer: Any, settings: PromptSettings) -> None:
        """Save all that a pipeline needs to load the trained model, and delete the checkpoint."""
        adapted.save_pretrained(self.path)
        # safetensors lets only the owner read its files, and a model's folder is there to be shared.
        shutil.copymode(self.path / "adapter_config.json", self.path / "adapter_model.safetensors")
        tokenizer.save_pretrained(self.path)
        with replacing(self.path / RECORD) as draft:  # It comes last, since it marks the run as finished.
            draft.write_text(settings.as_record(), encoding="utf-8")
        (self.path / CHECKPOINT).unlink(missing_ok=True)


@dataclass
class _Run:
    """The training loop, as one process runs it."""

    accelerator: Accelerator
    folder: RunFolder
    options: TrainingOptions
    encoder: RequestEncoder | WholeEncoder
    rows: Dataset
    targets: torch.Tensor
    shortened: set[int] = field(default_factory=set)  # the rows that were cut to fit, so far

    def train(self, objective: Any, batches: np.ndarray, rate: float) -> None:
        """Take the steps that the folder's checkpoint lacks, with AdamW and a cosine schedule."""
        accelerator, steps = self.accelerator, len(batches)
        weights = [weight for weight in objective.parameters() if weight.requires_grad]
        optimiser = torch.optim.AdamW(weights, lr=rate, weight_decay=0)
        schedule = get_cosine_schedule_with_warmup(optimiser, int(WARM_UP_SHARE * steps), steps)
        parts = [optimiser, schedule, *filter(None, [accelerator.scaler])]
        done = self.folder.restore(weights, parts)
        objective, optimiser = accelerator.prepare(objective, optimiser)
        with progress("Training", initial=done, total=steps, disable=not accelerator.is_main_process) as bar:
            for step in range(done, steps):
                torch.manual_seed(self.options.seed + step)  # so that dropout is the same after resuming
                loss = self._accumulate(objective, batches[step, accelerator.process_index])
                accelerator.clip_grad_norm_(weights, MAX_GRADIENT_NORM)
                optimiser.step()
                optimiser.zero_grad()
                schedule.step()
                if accelerator.is_main_process and (step + 1) % self.options.save_every == 0:
                    self.folder.save(step + 1, weights, parts)
                bar.set_postfix(loss=f"{loss:.2f}", refresh=False)
                bar.update()

    def _accumulate(self, objective: Any, batches: np.ndarray) -> float:
        """Add up the gradients of one step's batches, and return their mean loss."""
        total = 0.0
        for count, batch in enumerate(batches, start=1):
            requests = self.encoder.requests([], [tuple(row) for row in self.rows[batch]["row"]])
            self.shortened.update(row for row, request in zip(batch, requests, strict=True) if request.shortened)
            with nullcontext() if count == len(batches) else self.accelerator.no_sync(objective):
                loss = objective(requests, self.targets[batch]) / len(batches)
                self.accelerator.backward(loss)
            total += loss.item()
        return total


class Objective(torch.nn.Module):
    """The mean loss of a batch.

    It is a module so that the distributed wrapper sees one forward pass in a call, however many packs the call takes.
    """

    def __init__(self, local: LocalModel, trie: NumberTrie) -> None:
        super().__init__()
        self.model = local.model
        self._local, self._trie = local, trie

    def forward(self, requests: Sequence[Request], targets: Tensor) -> Tensor:
        whole = [Request((), request.prefix + request.body) for request in requests]  # checkpointing drops caches
        groups = [(trie.in_full, positions) for trie, positions in by_trie(requests, self._trie).items()]
        losses = [
            reading_loss(trie.read(scored.log_probabilities), targets.cpu()[positions][scored.indices], trie.scale)
            for trie, positions in groups
            for scored in self._local.run([whole[position] for position in positions], trie)
        ]
        return torch.cat(losses).mean().float()


def reading_loss(reading: AnswerDistribution, targets: Tensor, scale: AnswerSpace) -> Tensor:
    """Return the cross-entropy on the two numbers around each target, plus the expected value's squared error.

    A class is one of the numbers, and has no distance from another, so its loss is the cross-entropy alone.
    """
    numbers = torch.tensor(scale.numbers, dtype=torch.float64)
    above = torch.searchsorted(numbers, targets).clamp(1, len(numbers) - 1)
    nearness = (targets - numbers[above - 1]) / (numbers[above] - numbers[above - 1])
    log_probability = (reading.shares * reading.mass[:, None]).log().gather(1, torch.stack([above - 1, above], 1))
    cross_entropy = -(log_probability * torch.stack([1 - nearness, nearness], 1)).sum(1)
    if isinstance(scale, Classes):
        return cross_entropy
    error = (reading.values - targets) * ERROR_UNITS_PER_SCALE / (scale.high - scale.low)
    return cross_entropy + error**2
