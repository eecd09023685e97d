"""The training loop, on one process or several."""

import hashlib
import json
import math
import shutil
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from datasets import Dataset
from transformers import get_cosine_schedule_with_warmup

from ddbias_llm.data.rows import check_within
from ddbias_llm.errors import InputError, warn
from ddbias_llm.finetune.adapter import add_adapter
from ddbias_llm.finetune.checkpoint import CHECKPOINT, RunFolder
from ddbias_llm.finetune.objective import Objective
from ddbias_llm.finetune.options import TrainingOptions
from ddbias_llm.io.files import replacing
from ddbias_llm.models.local.encoding import Encoder
from ddbias_llm.models.local.loading import load_model
from ddbias_llm.models.prompts.settings import RECORD, PromptSettings, find_file
from ddbias_llm.progress import progress

RATE_TIMES_WIDTH = 1.5e-3 * 576  # 1.5e-3 suits SmolLM2-135M, and the best rate falls with a model's width
WARM_UP_SHARE = 0.1


def finetune(model: str, rows: Dataset, settings: PromptSettings, output: Path, options: TrainingOptions) -> None:
    """Train an adapter on a `training_set` and leave it in `output`, resuming the same run if it was begun there."""
    labels = np.array(rows["label"][:])
    wording, scale, label_range = resolved = settings.resolve(labels)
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
    encoder = Encoder(local.tokenizer, wording, scale, local.window, folder.bos_before_chats)
    local.packed_reach  # noqa: B018  decided while the model is still untouched
    torch.manual_seed(options.seed)
    adapted = add_adapter(local.model, options.rank, options.layers)
    if options.gradient_checkpointing:
        local.model.gradient_checkpointing_enable({"use_reentrant": False})
        local.model.disable_input_require_grads()
    accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        folder.claim()

    targets = torch.tensor(np.interp(labels, label_range, (scale.low, scale.high)))
    rate = options.learning_rate or RATE_TIMES_WIDTH / max(local.config.hidden_size, 576)
    run = _Run(accelerator, folder, options, encoder, rows, targets)
    run.train(Objective(local, encoder.trie).train(), batches, rate)

    if accelerator.is_main_process:
        if run.shortened:
            warn(f"{len(run.shortened)} rows were too long for the model's {local.window} tokens, and shortened.")
        adapted.save_pretrained(output)
        # safetensors lets only the owner read its files, and a model's folder is there to be shared.
        shutil.copymode(output / "adapter_config.json", output / "adapter_model.safetensors")
        local.tokenizer.save_pretrained(output)
        with replacing(output / RECORD) as draft:  # last, since it marks the run as finished
            draft.write_text(resolved.as_settings(settings).as_record(), encoding="utf-8")
        (output / CHECKPOINT).unlink(missing_ok=True)
    accelerator.wait_for_everyone()
    accelerator.end_training()


@dataclass
class _Run:
    accelerator: Accelerator
    folder: RunFolder
    options: TrainingOptions
    encoder: Encoder
    rows: Dataset
    targets: torch.Tensor
    shortened: set[int] = field(default_factory=set)  # the rows that were cut to fit, so far

    def train(self, objective: Any, batches: np.ndarray, rate: float) -> None:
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
                accelerator.clip_grad_norm_(weights, 1.0)
                optimiser.step()
                optimiser.zero_grad()
                schedule.step()
                if accelerator.is_main_process and (step + 1) % self.options.save_every == 0:
                    self.folder.save(step + 1, weights, parts)
                bar.set_postfix(loss=f"{loss:.2f}", refresh=False)
                bar.update()

    def _accumulate(self, objective: Any, batches: np.ndarray) -> float:
        total = 0.0
        for count, batch in enumerate(batches, start=1):
            requests = self.encoder.requests([], [tuple(row) for row in self.rows[batch]["row"]])
            self.shortened.update(row for row, request in zip(batch, requests, strict=True) if request.shortened)
            with nullcontext() if count == len(batches) else self.accelerator.no_sync(objective):
                loss = objective(requests, self.targets[batch]) / len(batches)
                self.accelerator.backward(loss)
            total += loss.item()
        return total


def _batches(count: int, processes: int, options: TrainingOptions) -> np.ndarray:
    """Row indices [steps, processes, accumulated batches, batch size]. The next epoch fills up the last step."""
    shape = (processes, options.gradient_accumulation, options.batch_size)
    needed = math.ceil(count * options.epochs / math.prod(shape)) * math.prod(shape)
    rng = np.random.default_rng(options.seed)
    order = np.concatenate([rng.permutation(count) for _ in range(math.ceil(needed / count))])
    return order[:needed].reshape(-1, *shape)


def _fingerprint(model: str, rows: Dataset, settings: PromptSettings, options: TrainingOptions, processes: int) -> str:
    """Of all that decides the result. How a step's rows are shared out does not, so that may change on resuming."""
    decisive = {name: getattr(options, name) for name in ("epochs", "learning_rate", "rank", "layers", "seed")}
    step_rows = options.batch_size * options.gradient_accumulation * processes
    digest = hashlib.sha256(json.dumps([model, settings.as_dict(), decisive, step_rows]).encode())
    for batch in rows.iter(1000):
        digest.update(json.dumps([batch["row"], batch["label"]]).encode())
    return digest.hexdigest()
