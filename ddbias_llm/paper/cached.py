"""A local model whose answers are kept on disk, so that a long comparison can resume."""

import hashlib
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from joblib import Memory

from ddbias_llm.data.rows import Row, Rows
from ddbias_llm.learner import Array, Inputs, Learner, Output
from ddbias_llm.scorers.language_model import LanguageModel, PromptedModel, ResidualLearner
from ddbias_llm.scorers.local.loading import load_model
from ddbias_llm.scorers.prompts import PromptSettings

PART_ROWS = 512


class CachedModel(LanguageModel):
    """A model to pass to a pipeline that has the same `settings`.

    The `known` rows are read once, at the start, and only those can be asked about without examples.

    A residual prompt names each field of a row on a line of its own. With `as_text`, it shows that one text instead.
    """

    gives_states = True

    def __init__(
        self,
        name: str,
        settings: PromptSettings,
        known: Sequence[Row],
        folder: Path,
        *,
        dtype: str | None = None,
        as_text: Callable[[Row], str] | None = None,
    ) -> None:
        local = load_model(name, dtype=dtype)
        model = PromptedModel(local, settings.resolve())
        identity = [weights_of(name), settings, dtype or str(local.model.dtype)]
        assert model.residual_learner
        self.window, self.rounding = model.window, model.rounding
        reader = ResidualLearner(local, ["text"]) if as_text else model.residual_learner
        remembered = remembering(reader, folder, [*identity, "centred residuals"])
        self.residual_learner = _on_texts(remembered, as_text) if as_text else remembered
        self._learn = remembering(model.learn, folder, identity)

        rows = list(dict.fromkeys(known))
        self._position = {row: position for position, row in enumerate(rows)}
        parts = [Rows.of_texts(rows[start : start + PART_ROWS]).inputs for start in range(0, len(rows), PART_ROWS)]
        self._known = Output.joined([self._learn(part[:, :0], np.zeros((1, 0)), part) for part in parts])

    def learn(self, inputs: Inputs, labels: Array, queries: Inputs, /) -> Output:
        if labels.shape[1]:
            return self._learn(inputs, labels, queries)
        return self._known.take(np.array([self._position[row] for row in queries[0]]))


def remembering(learner: Learner, folder: Path, identity: list[Any]) -> Learner:
    """Wrap a learner so that its outputs are kept in the `folder`. `identity` names its weights and prompt."""
    ask = Memory(folder, verbose=0).cache(_ask, ignore=["call"])

    def read(inputs: Inputs, labels: Array, queries: Inputs, /) -> Output:
        # The key is text, since joblib's hash of objects depends on which of them are one and the same.
        key = ascii([identity, inputs.tolist(), labels.round(6).tolist(), queries.tolist()])
        return ask(hashlib.sha256(key.encode()).hexdigest(), partial(learner, inputs, labels, queries))

    return read


def _on_texts(learner: Learner, as_text: Callable[[Row], str]) -> Learner:
    """Wrap a learner of single texts so that it takes rows of several fields."""
    convert = np.frompyfunc(lambda row: (as_text(row),), 1, 1)
    return lambda inputs, labels, queries: learner(convert(inputs), labels, convert(queries))


def weights_of(model: str) -> list[str] | str:
    """Return what identifies a model's weights: the digests of a folder's files, or else its name."""
    return [_digest(path) for path in sorted(Path(model).glob("*.safetensors"))] or model


def _ask(key: str, call: Any) -> Output:
    return call()


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
