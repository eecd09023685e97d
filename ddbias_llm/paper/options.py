"""The settings of fine-tuning and of the Yelp tasks. Their annotations make them the flags of the commands."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from ddbias_llm.errors import InputError

DEFAULT_MODEL = "meta-llama/Llama-3.2-3B"


@dataclass(frozen=True)
class TrainingOptions:
    """How to train an adapter, in the recipe and in `ddbias yelp run`."""

    epochs: Annotated[float, Option(min=0.001, max=1000, help="Passes over the training rows.")] = 1.0
    batch_size: Annotated[int, Option(min=1, help="Rows in one forward pass, on each process.")] = 8
    gradient_accumulation: Annotated[int, Option(min=1, help="Batches in one step.")] = 1
    learning_rate: Annotated[
        float | None, Option(min=1e-12, help="Peak rate. By default 1.5e-3, less for models wider than 576.")
    ] = None
    rank: Annotated[int, Option(min=1, help="The rank of the LoRA matrices.")] = 8
    layers: Annotated[int | None, Option(min=1, help="How many of the top layers to adapt. By default 60%.")] = None
    mixed_precision: Annotated[
        Literal["no", "bf16", "fp16"] | None, Option(help="By default as accelerate is configured.")
    ] = None
    gradient_checkpointing: Annotated[bool, Option(help="Recompute activations, to save memory.")] = False
    save_every: Annotated[int, Option(min=1, help="Steps between checkpoints.")] = 50
    seed: Annotated[int, Option(min=0, help="Seeds the row order and the adapter's initial weights.")] = 0


@dataclass(frozen=True)
class BuildOptions:
    """Which restaurants and reviews `ddbias yelp build` takes, and how it scores them."""

    restaurants: Annotated[int, Option(min=1, max=100_000, help="How many to take, most reviewed first.")] = 6000
    min_reviews: Annotated[int, Option(min=1, help="Leave out restaurants with fewer reviews in the dump.")] = 5
    max_reviews: Annotated[int, Option(min=1, help="Reviews sampled for each restaurant.")] = 100
    min_checkins: Annotated[int, Option(min=1, help="Leave restaurants with fewer out of RPI.")] = 50
    checkin_times: Annotated[
        Literal["utc", "local"] | None,
        Option(help="The check-ins' clock. By default utc for timestamps, and local for older dumps' hourly counts."),
    ] = None
    popularity: Annotated[
        Path | None, Option(help="In place of check-ins: a table of business_id and popularity, 0 to 100.")
    ] = None
    scorer: Annotated[Literal["distilled", "lexicon"], Option(help="lexicon is less accurate, but needs no model.")] = (
        "distilled"
    )
    workers: Annotated[int | None, Option(min=1, help="Processes. By default one for each core.")] = None


@dataclass(frozen=True)
class ComparisonOptions:
    """Which methods `ddbias yelp run` compares, and on how many clean sets and test rows."""

    literal: Annotated[
        bool, Option(help="The paper's form: clean examples in the first pass, and all in the residual prompt.")
    ] = False
    clean_sets: Annotated[int, Option(min=1, max=1000, help="How many clean sets each row is averaged over.")] = 20
    prompted_sets: Annotated[int, Option(min=0, help="How many of those the slow residual prompt gets.")] = 3
    test_rows: Annotated[
        int | None, Option(min=20, help="Score only so many random test restaurants, to save time. By default all.")
    ] = None
    dtype: Annotated[
        Literal["float32", "bfloat16", "float16", "mixed", "int8"] | None,
        Option(help="The precision in which the fine-tuned model answers. By default as for any local model."),
    ] = None

    def __post_init__(self) -> None:
        if self.literal and not self.prompted_sets:
            raise InputError("--literal runs the residual prompt, so it needs --prompted-sets of at least 1.")
