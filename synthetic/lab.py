"""Where experiments get their models and run their cases. Both are kept on disk, so a run resumes."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from joblib import Parallel, delayed
from tqdm import tqdm

from ddbias_llm import __version__
from synthetic.generators import Function, Rows, World
from synthetic.linear import LinearTransformer
from synthetic.nonlinear import NonlinearTransformer
from synthetic.presets import NonlinearCase, Preset
from synthetic.training import LinearSchedule, Sampler, regression_prompts, train_linear, train_nonlinear

Record = dict[str, Any]

TEST_QUERIES = 20


class Trial:
    """Test prompts of one world. Every method meets the same functions and the same clean `queries`."""

    def __init__(self, world: World, prompts: int) -> None:
        self.world, self._prompts = world, prompts
        self._rng = np.random.default_rng([world.seed, 5])
        self.function: Function = world.functions(prompts, self._rng)
        self.queries = self.rows(TEST_QUERIES, confounding=0)

    def rows(self, n: int, confounding: Any) -> Rows:
        return self.world.rows(self.function, (self._prompts, n), self._rng, confounding)


@dataclass(frozen=True)
class Lab:
    preset: Preset
    folder: Path
    device: str = "cpu"
    workers: int = 1

    def run(self, study: Callable[..., Iterator[Record]], cases: Iterable[tuple[Any, ...]]) -> pd.DataFrame:
        """The records of `study(lab, *case)` for every case."""
        tasks = [delayed(self._records)(study, case) for case in cases]
        results = Parallel(self.workers, return_as="generator", batch_size=1)(tasks)
        name = study.__module__.rpartition(".")[2].replace("_", "-")
        return pd.DataFrame([record for part in tqdm(results, name, len(tasks), mininterval=5) for record in part])

    def linear(self, world: World, layers: int) -> tuple[LinearTransformer, float]:
        """A trained model, and its loss relative to one step of gradient descent."""
        return self.linear_on(regression_prompts(world), world, layers, self.preset.linear, world.seed)

    def linear_on(
        self, sample: Sampler, name: object, layers: int, schedule: LinearSchedule, seed: int
    ) -> tuple[LinearTransformer, float]:
        def train() -> tuple[Any, float]:
            model, ratio = train_linear(sample, layers, schedule, seed, self.device)
            return model.state_dict(), ratio

        state, ratio = self._kept("models", (name, layers, schedule, seed), train)
        return LinearTransformer(**state).to(self.device).double(), ratio

    def nonlinear(self, case: NonlinearCase, seed: int) -> tuple[World, NonlinearTransformer, float]:
        """A trained model with its world, and how much it uses its context."""
        world, schedule = World(seed, case.strength, family=case.family, link=case.link), self.preset.nonlinear

        def train() -> tuple[Any, float, float]:
            model, use = train_nonlinear(world, case.layers, case.activation, schedule, self.device)
            return model.state_dict(), model.unit, use

        state, unit, use = self._kept("models", (case, schedule, seed), train)
        model = NonlinearTransformer(world.dimensions, case.layers, case.activation, schedule.width, unit)
        model.load_state_dict(state)
        return world, model.to(self.device), use

    def _records(self, study: Callable[..., Iterator[Record]], case: tuple[Any, ...]) -> list[Record]:
        def plain() -> list[Record]:
            return [{key: np.asarray(value).item() for key, value in record.items()} for record in study(self, *case)]

        # Records depend on the package's second passes, so those of another release are not used.
        return self._kept("records", (__version__, study.__module__, study.__name__, case, self.preset), plain)

    def _kept(self, kind: str, key: object, compute: Callable[[], Any]) -> Any:
        path = self.folder / "cache" / kind / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:24]}.pt"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.save(compute(), draft := path.with_suffix(f".{os.getpid()}"))
            draft.replace(path)
        return torch.load(path, weights_only=True)
