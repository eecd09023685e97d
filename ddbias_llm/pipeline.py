"""DDbiasPipeline: the few calls that a user makes."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.exceptions import NotFittedError

from ddbias_llm import trust
from ddbias_llm.assembly import Assembly
from ddbias_llm.core.intervals import examples_needed
from ddbias_llm.core.learner import Array, Indices
from ddbias_llm.core.mean import MeanEstimate
from ddbias_llm.data.examples import Examples, by_examples
from ddbias_llm.data.rows import Prompt, as_column, as_items
from ddbias_llm.errors import InputError
from ddbias_llm.evaluation.evaluation import Evaluation
from ddbias_llm.io import saved as storage
from ddbias_llm.predictor import COLUMNS, DEFAULT_NEIGHBOURS, Predictor


class DDbiasPipeline(RegressorMixin, BaseEstimator):
    """Corrects a causal language model's numeric predictions with a few clean examples. The model stays frozen.

    Parameters
    ----------
    model
        A Hub name, a folder, a PEFT adapter, a `ServedModel`, or a loaded model, which is left as it is.
    tokenizer
        A tokenizer or its name, where the model's name does not lead to one.
    template
        Literal text with fields such as ``{text}``; the number follows it. ``{{`` is a literal brace.
    instruction
        The alternative to `template`: a request, which may name fields, put through the model's chat template.
    scale, step
        The numbers that the model may write: (low, high) and their spacing.
    label_range
        The labels' (low, high), where it is not the scale's. Results are in these units and clipped to them.
    first_pass
        "alone" shows the model no examples; "context" shows the clean ones.
    second_pass
        "prompt" asks the model for the residual, "solve" fits it on hidden states, "auto" weighs them.
    neighbours
        How many of the nearest clean examples a residual prompt shows, or "all".
    embedder
        A sentence encoder's name, a `ServedModel`, or a function from a list of texts to vectors, to take features
        from in place of the model. With it and `scores`, `model` may be None.
    seed
        Decides the folds wherever examples are cross-fitted.
    device, dtype, revision
        How a named model is loaded. By default on the best device, in bfloat16 on CUDA and else in float32.
        The dtype "int8" is faster on a CPU, and less exact.
    device_map
        In place of `device`: "auto", or any other of transformers' device maps, spreads a model over several devices.
    batch_size
        The most texts in one forward pass. By default, as many as suit the device.

    Attributes
    ----------
    scale_, label_range_
        The (low, high) in force after `fit`.
    weights_
        The weight that "none", "solve", "prompt" and the labels' "median" have in the correction.
    """

    def __init__(
        self,
        model: Any,
        *,
        tokenizer: Any = None,
        template: str | None = None,
        instruction: str | None = None,
        scale: tuple[float, float] | None = None,
        step: float | None = None,
        label_range: tuple[float, float] | None = None,
        first_pass: str = "alone",
        second_pass: str = "auto",
        neighbours: int | Literal["all"] = DEFAULT_NEIGHBOURS,
        seed: int = 0,
        device: Any = None,
        dtype: Any = None,
        batch_size: int | None = None,
        revision: str | None = None,
        embedder: Any = None,
        device_map: Any = None,
    ) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.template = template
        self.instruction = instruction
        self.scale = scale
        self.step = step
        self.label_range = label_range
        self.first_pass = first_pass
        self.second_pass = second_pass
        self.neighbours = neighbours
        self.seed = seed
        self.device = device
        self.dtype = dtype
        self.batch_size = batch_size
        self.revision = revision
        self.embedder = embedder
        self.device_map = device_map

    def fit(
        self,
        texts: Any,
        labels: Any,
        *,
        groups: Any = None,
        proxy: Any = None,
        proxy_reference: Any = None,
        scores: Any = None,
        confounded: tuple[Any, Any] | None = None,
    ) -> Self:
        """Learn the correction from clean examples. Rows with the same value in `groups` are held out together.

        With a `proxy` for the confounder (a column, or a table of several), the labels may be confounded: its effect
        is estimated and removed. Predictions are then for its `proxy_reference` level, or else its average.

        `scores` that you already have, on the scale, take the place of the model's first pass, here and from then on.

        `confounded` is (texts, labels) that you have in plenty and do not trust. They show which features matter.
        """
        examples = Examples.of(texts, labels, self._assembly().settings.fields, groups, proxy, proxy_reference, scores)
        said: set[str] = set()
        return self._adopt(self._assembly().fitted(examples, said, confounded), said)

    def predict(self, texts: Any, *, scores: Any = None) -> Array:
        """Corrected predictions in input order; NaN for an empty text. `texts` may hold `Prompt`s."""
        return self._details(texts, scores, None)["prediction"].to_numpy(copy=True)

    def predict_details(
        self, texts: Any, level: float = 0.9, *, scores: Any = None, flag_far: bool = False
    ) -> pd.DataFrame:
        """first_pass, correction, prediction, its interval (lower, upper) at `level`, and numeric_mass.

        `flag_far` adds the column `far`, for texts that are unlike every clean example.
        """
        examples_needed(level)
        return self._details(texts, scores, level)[[*COLUMNS, "far"] if flag_far else COLUMNS]

    def evaluate(
        self, texts: Any = None, labels: Any = None, *, by: Any = None, groups: Any = None, scores: Any = None
    ) -> Evaluation:
        """Whether the correction helps: on the clean examples, each held out in turn, or on a test set if given.

        `by` has a value for each of those rows, and gives the bias in each of its groups.
        """
        predictor = self._fitted("evaluate")
        if (texts is None) != (labels is None) or (texts is None and not (groups is None and scores is None)):
            raise InputError("A test set needs both texts and labels; groups and scores describe its rows.")
        test = None if texts is None else Examples.of(texts, labels, predictor.fields, groups, scores=scores)
        return trust.evaluate(predictor, test, by)

    def suggest(self, texts: Any, k: int = 10) -> Indices:
        """The positions of the `k` texts whose labels would teach the correction most, best first."""
        fitted = getattr(self, "_predictor", None)
        predictor = fitted or self._assembly().unfitted(None, set(), scored=self.embedder is not None)
        return trust.suggest(predictor, texts, k, self.seed)

    def estimate_mean(self, texts: Any, level: float = 0.9, *, scores: Any = None) -> MeanEstimate:
        """The (mean, lower, upper) label of the population from which the texts and the clean examples were drawn."""
        examples_needed(level)
        predictor = self._fitted("estimate_mean")
        return trust.estimate_mean(predictor, self._details(texts, scores, None)["prediction"], level)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the fit to a folder. It contains the clean texts, and names the model without copying it."""
        predictor = self._fitted("save")
        storage.write(Path(folder), predictor, self._fitted_with)

    @classmethod
    def load(
        cls,
        folder: str | os.PathLike[str],
        *,
        model: Any = None,
        tokenizer: Any = None,
        embedder: Any = None,
        device: Any = None,
        dtype: Any = None,
        batch_size: int | None = None,
        device_map: Any = None,
    ) -> Self:
        """A saved pipeline, fitted as it was. `model` and the rest supply what had no name, or has moved."""
        saved = storage.read(Path(folder))
        given = {"model": model, "tokenizer": tokenizer, "embedder": embedder}
        here = {"device": device, "device_map": device_map, "dtype": dtype, "batch_size": batch_size}
        pipe = cls(**saved.parameters_with(given), **here)
        said: set[str] = set()
        predictor = pipe._assembly().unfitted(saved.examples, said, scored=saved.scored)
        storage.check_same_model(saved, predictor, Path(folder))
        predictor.restore(saved.examples, saved.arrays, **pipe._assembly().method)
        return pipe._adopt(predictor, said)

    def __sklearn_clone__(self) -> Self:
        """Clones share the model, however late it is loaded, where the default would copy it."""
        clone = type(self)(**self.get_params(deep=False))
        clone._loaded = self.__dict__.setdefault("_loaded", {})
        return clone

    def _adopt(self, predictor: Predictor, said: set[str]) -> Self:
        assert predictor.core is not None
        prompt = predictor.reader.prompt
        self._predictor, self._said = predictor, said
        self._fitted_with = self.get_params(deep=False) | asdict(prompt.as_settings(self._assembly().settings))
        self.scale_, self.label_range_ = (prompt.scale.low, prompt.scale.high), prompt.label_range
        self.weights_ = {name: float(weight[0]) for name, weight in predictor.core.weights_.items()}
        return self

    def _fitted(self, call: str) -> Predictor:
        if not hasattr(self, "_predictor"):
            raise NotFittedError(f"{call} needs clean examples; call fit first.")
        return self._predictor

    def _details(self, texts: Any, scores: Any, level: float | None) -> pd.DataFrame:
        items = as_items(texts, "texts")
        if scores is not None:
            scores = as_column(scores, "scores", len(items)).set_axis(items.index)
        said = self.__dict__.setdefault("_said", set())
        queries = pd.Series([item.query if isinstance(item, Prompt) else item for item in items], items.index, object)
        parts, order = [], []
        for examples, positions in by_examples(items, lambda: self._assembly().settings.fields):
            if examples == "fitted":
                predictor = predictor_of(self)
            elif isinstance(examples, Examples):
                predictor = self._assembly().fitted(examples, said)
            else:
                predictor = self._assembly().unfitted(None, said)
            own_scores = None if scores is None else scores.iloc[positions]
            parts.append(predictor.details(queries.iloc[positions], own_scores, level))
            predictor.remarks(level).note(parts[-1]).warn()
            order += positions
        return pd.concat(parts).iloc[np.argsort(order)]

    def _assembly(self) -> Assembly:
        return Assembly(self.get_params(deep=False), self.__dict__.setdefault("_loaded", {}))


def predictor_of(pipe: DDbiasPipeline) -> Predictor:
    """The fitted one, or else one that gives the first pass."""
    if hasattr(pipe, "_predictor"):
        return pipe._predictor
    return pipe._assembly().unfitted(None, pipe.__dict__.setdefault("_said", set()))
