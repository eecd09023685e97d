"""DDbiasPipeline: the few calls that a user makes."""

import os
from collections.abc import Callable, Hashable
from dataclasses import asdict, replace
from numbers import Integral
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.exceptions import NotFittedError

from ddbias_llm import storage, trust
from ddbias_llm.core.intervals import examples_needed
from ddbias_llm.core.learner import Array, Indices
from ddbias_llm.core.mean import MeanEstimate
from ddbias_llm.errors import InputError, check_choice, check_count, warn
from ddbias_llm.evaluation.evaluation import Evaluation
from ddbias_llm.examples import Confounded, Examples, by_examples
from ddbias_llm.inputs import Prompt, as_column, as_items, check_within
from ddbias_llm.lm.backend import Backend
from ddbias_llm.lm.learner import NumberLearner
from ddbias_llm.lm.reader import Reader
from ddbias_llm.lm.served.model import ServedModel
from ddbias_llm.lm.served.server import Server
from ddbias_llm.lm.settings import PromptSettings
from ddbias_llm.predictor import COLUMNS, DEFAULT_NEIGHBOURS, Predictor

Loaded = TypeVar("Loaded")

MAX_SHOWN_EXAMPLES = 500
LOADING = ("tokenizer", "device", "device_map", "dtype", "revision")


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
        examples = Examples.of(texts, labels, self._settings().fields, groups, proxy, proxy_reference, scores)
        said: set[str] = set()
        return self._adopt(self._fit_predictor(examples, said, confounded), said)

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
        if hasattr(self, "_predictor"):
            return trust.suggest(self._predictor, texts, k, self.seed)
        return trust.suggest(self._new_predictor(None, set(), scored=self.embedder is not None), texts, k, self.seed)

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
        predictor = pipe._new_predictor(saved.examples, said, scored=saved.scored)
        storage.check_same_model(saved, predictor, Path(folder))
        predictor.restore(saved.examples, saved.arrays, **pipe._method())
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
        self._fitted_with = self.get_params(deep=False) | asdict(prompt.as_settings(self._settings()))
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
        for examples, positions in by_examples(items, lambda: self._settings().fields):
            if examples == "fitted":
                predictor = predictor_of(self)
            elif isinstance(examples, Examples):
                predictor = self._fit_predictor(examples, said)
            else:
                predictor = self._new_predictor(None, said, scored=False)
            own_scores = None if scores is None else scores.iloc[positions]
            parts.append(predictor.details(queries.iloc[positions], own_scores, level))
            predictor.remarks(level).note(parts[-1]).warn()
            order += positions
        return pd.concat(parts).iloc[np.argsort(order)]

    def _fit_predictor(self, examples: Examples, said: set[str], confounded: Any = None) -> Predictor:
        if len(examples.rows) > MAX_SHOWN_EXAMPLES and (self.first_pass == "context" or self.neighbours == "all"):
            raise InputError(
                f"first_pass='context' and neighbours='all' show every clean example, and take at most "
                f"{MAX_SHOWN_EXAMPLES}; there are {len(examples.rows)}. Use the defaults, or fewer examples."
            )
        if confounded is not None and self.second_pass == "prompt":
            raise InputError("confounded rows guide 'solve', so they do not apply with second_pass='prompt'.")
        predictor = self._new_predictor(examples, said, scored=examples.scores is not None)
        if confounded is not None:
            confounded = Confounded.of(confounded, predictor.fields, examples, self.seed)
        if examples.scores is not None:
            examples = replace(examples, scores=predictor.reader.prompt.in_label_units(examples.scores))
        predictor.fit(examples.merged(), confounded, **self._method())
        return predictor

    def _new_predictor(self, examples: Examples | None, said: set[str], *, scored: bool) -> Predictor:
        self._check_options(scored)
        prompt = self._settings().resolve(examples.labels if examples else None, said)
        if examples:
            check_within(examples.labels, examples.names, *prompt.label_range)

        numbers = embed = None
        if self.model is not None:
            model = self._backend(fitting=examples is not None)
            numbers = NumberLearner(
                model, prompt.wording, prompt.scale, label_range=prompt.label_range, batch_size=self.batch_size
            )
        if self.embedder is not None:
            from ddbias_llm.lm.embedding import as_embed

            embed = self._once(as_embed, self.embedder, device=self.device)
        return Predictor(Reader(prompt, numbers, embed, scored), said)

    def _backend(self, fitting: bool) -> Backend:
        if not isinstance(self.model, ServedModel):
            from ddbias_llm.lm.loading import load_model  # only now, so that no mistake waits for torch

            return self._once(load_model, self.model, **{name: getattr(self, name) for name in LOADING})
        server = self._once(Server, self.model, features=self.embedder is None)
        if fitting and self.embedder is None and not server.has_states:
            remedy = "Give an embedder (--embedder), such as sentence-transformers/all-MiniLM-L6-v2."
            if self.second_pass == "auto":
                warn(f"The server gives no hidden states, so the correction only recalibrates its numbers. {remedy}")
            elif self.second_pass == "solve" or self.neighbours != "all":
                raise InputError(f"The server gives no hidden states, which 'solve' and neighbours need. {remedy}")
        return server

    def _method(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("first_pass", "second_pass", "neighbours", "seed")}

    def _settings(self) -> PromptSettings:
        given = PromptSettings(self.template, self.instruction, self.scale, self.step, self.label_range)
        return given.over(self._once(PromptSettings.recorded, self.model, revision=self.revision))

    def _check_options(self, scored: bool) -> None:
        if scored and self.first_pass == "context":
            raise InputError("first_pass='context' does not apply where your own scores are the first pass.")
        if self.model is None and (not scored or self.embedder is None or self.second_pass == "prompt"):
            raise InputError("A model is needed, unless you give scores and an embedder and do not ask for 'prompt'.")
        if self.model is None or isinstance(self.model, ServedModel):
            for name in (*LOADING, "batch_size"):
                if getattr(self, name) is not None and not (name == "device" and self.embedder is not None):
                    raise InputError(f"{name} applies to a model that runs in this process, and there is none.")
        check_choice("first_pass", self.first_pass, ("alone", "context"))
        check_choice("second_pass", self.second_pass, ("auto", "prompt", "solve"))
        if self.neighbours != "all":
            check_count("neighbours", self.neighbours, alternative=", or 'all'")
        if self.batch_size is not None:
            check_count("batch_size", self.batch_size)
        if not (isinstance(self.seed, Integral) and 0 <= self.seed < 2**32):
            raise InputError(f"seed={self.seed!r} must be a whole number from 0 to 2**32 - 1.")
        if self.second_pass == "solve" and self.neighbours != DEFAULT_NEIGHBOURS:
            warn(f"neighbours={self.neighbours!r} has no effect with second_pass='solve', which shows no examples.")

    def _once(self, load: Callable[..., Loaded], source: Any, **options: Any) -> Loaded:
        """What `load` makes of a model or embedder, kept for this pipeline and its clones."""
        loaded = self.__dict__.setdefault("_loaded", {})
        key = (load, *(part if isinstance(part, Hashable) else id(part) for part in (source, *options.values())))
        if key not in loaded:
            loaded[key] = load(source, **options)
        return loaded[key]


def predictor_of(pipe: DDbiasPipeline) -> Predictor:
    """The fitted one, or else one that gives the first pass."""
    if hasattr(pipe, "_predictor"):
        return pipe._predictor
    return pipe._new_predictor(None, pipe.__dict__.setdefault("_said", set()), scored=False)
