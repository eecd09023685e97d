"""How to train. The annotations make these the flags of every command that fine-tunes."""

from dataclasses import dataclass
from typing import Annotated, Literal

from typer import Option

DEFAULT_MODEL = "meta-llama/Llama-3.2-3B"


@dataclass(frozen=True)
class TrainingOptions:
    epochs: Annotated[float, Option(min=0.001, max=1000, help="Passes over the training rows.")] = 1.0
    batch_size: Annotated[int, Option(min=1, help="Rows in one forward pass, on each process.")] = 8
    gradient_accumulation: Annotated[int, Option(min=1, help="Batches in one step.")] = 1
    learning_rate: Annotated[
        float | None, Option(min=1e-12, help="Peak rate. By default 1.5e-3, less for models wider than 576.")
    ] = None
    rank: Annotated[int, Option(min=1, help="Of the LoRA matrices.")] = 8
    layers: Annotated[int | None, Option(min=1, help="How many of the top layers to adapt. By default 60%.")] = None
    mixed_precision: Annotated[
        Literal["no", "bf16", "fp16"] | None, Option(help="By default as accelerate is configured.")
    ] = None
    gradient_checkpointing: Annotated[bool, Option(help="Recompute activations, to save memory.")] = False
    save_every: Annotated[int, Option(min=1, help="Steps between checkpoints.")] = 50
    seed: Annotated[int, Option(min=0, help="Of the row order and the adapter's initial weights.")] = 0
