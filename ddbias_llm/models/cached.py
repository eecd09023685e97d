"""Benchmarks keep their dear results on disk, under a digest of all that decides them, and so resume."""

import hashlib
import json
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ddbias_llm.core import Learner, Output
from ddbias_llm.core.learner import Array, Inputs
from ddbias_llm.io.files import replacing
from ddbias_llm.models.language_model import NumberLearner
from ddbias_llm.models.local.loading import load_model
from ddbias_llm.models.prompts.settings import PromptSettings
from ddbias_llm.models.prompts.wording import Row
from ddbias_llm.models.scorers import read_alone

PART_ROWS = 512


def cached(folder: Path, key: Any, compute: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Named arrays, computed unless `key` has been seen."""
    digest = hashlib.sha256(json.dumps(key, default=lambda array: array.tolist()).encode()).hexdigest()
    path = folder / f"{digest[:24]}.npz"
    if not path.exists():
        arrays = compute()
        folder.mkdir(parents=True, exist_ok=True)
        with replacing(path) as draft:
            np.savez(draft, **arrays)
    with np.load(path) as saved:
        return dict(saved)


def remembering(learner: Learner, folder: Path, identity: list[Any]) -> Learner:
    """With its values kept on disk."""

    def read(inputs: Inputs, labels: Array, queries: Inputs, /) -> Output:
        key = [*identity, inputs, labels.round(6), queries]
        return Output(**cached(folder, key, lambda: {"values": learner(inputs, labels, queries).values}))

    return read


def weights_of(model: str) -> list[str] | str:
    """What identifies them: a folder's digests, or else the name."""
    return [_digest(path) for path in sorted(Path(model).glob("*.safetensors"))] or model


class CachedModel:
    """A learner whose first pass on `rows` is computed once. `identity` names the model's weights and prompt."""

    def __init__(self, model: str, settings: PromptSettings, rows: Sequence[Row], folder: Path) -> None:
        wording, scale, self.label_range = settings.resolve()
        self.local = load_model(model)
        self.learner = NumberLearner(self.local, wording, scale, label_range=self.label_range)
        self.identity = [weights_of(model), repr(settings), str(self.local.model.dtype)]
        self._folder = folder
        self._index = {row: index for index, row in enumerate(dict.fromkeys(rows))}
        self._known = self.read_others(list(self._index))

    def read_others(self, rows: Sequence[Row]) -> Output:
        """Any rows, behind no examples. They are kept on disk but not in memory."""
        parts = [
            cached(self._folder, [self.identity, part], partial(self._read, part))
            for part in (rows[start : start + PART_ROWS] for start in range(0, len(rows), PART_ROWS))
        ]
        values, features = (np.concatenate([part[name] for part in parts])[None] for name in ("values", "features"))
        return Output(values, features, tuple(parts[0]["views"]))

    def __call__(self, inputs: Inputs, labels: Array, queries: Inputs, /) -> Output:
        if labels.shape[1]:
            return self.remembering(self.learner)(inputs, labels, queries)
        found = np.array([[self._index[row] for row in problem] for problem in queries])
        return Output(self._known.values[0, found], np.asarray(self._known.features)[0, found], self._known.views)

    def alone(self, rows: Sequence[Row]) -> Output:
        return read_alone(self, rows)

    def remembering(self, learner: Learner) -> Learner:
        """One of this model's learners, with its values kept on disk."""
        return remembering(learner, self._folder, [self.identity, type(learner).__name__])

    def _read(self, rows: Sequence[Row]) -> dict[str, Any]:
        output = read_alone(self.learner, rows)
        return {"values": output.values[0], "features": np.asarray(output.features)[0], "views": output.views}


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
