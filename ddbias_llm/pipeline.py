"""DDbiasPipeline: the few calls that a user makes."""

from collections import defaultdict
from collections.abc import Callable
from numbers import Integral
from typing import Any, Literal, Self, TypeVar

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, RegressorMixin

from ddbias_llm.core.intervals import examples_needed
from ddbias_llm.core.learner import Array
from ddbias_llm.errors import InputError, check_choice, check_count, warn
from ddbias_llm.examples import Examples
from ddbias_llm.inputs import Prompt, as_items, check_within
from ddbias_llm.lm.settings import PromptSettings
from ddbias_llm.predictor import DEFAULT_NEIGHBOURS, Predictor

Loaded = TypeVar("Loaded")

MAX_SHOWN_EXAMPLES = 500


class DDbiasPipeline(RegressorMixin, BaseEstimator):
    """Corrects a causal language model's numeric predictions with a few clean examples. The model stays frozen.

    Parameters
    ----------
    model
        A Hub name, a folder, a PEFT adapter or a loaded model, which is left as it is.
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
    seed
        Decides the folds wherever examples are cross-fitted.
    device, dtype, revision
        How a named model is loaded. By default on the best device, in bfloat16 on CUDA and else in float32.
    batch_size
        The most texts in one forward pass. By default, as many as suit the device.

    Attributes
    ----------
    scale_, label_range_
        The (low, high) in force after `fit`.
    weights_
        The weight that "none", "solve" and "prompt" have in the correction.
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

    def fit(
        self, texts: Any, labels: Any, *, groups: Any = None, proxy: Any = None, proxy_reference: Any = None
    ) -> Self:
        """Learn the correction from clean examples. Rows with the same value in `groups` are held out together.

        With a `proxy` for the confounder (a column, or a table of several), the labels may be confounded: its effect
        is estimated and removed. Predictions are then for its `proxy_reference` level, or else its average.
        """
        examples = Examples.of(texts, labels, self._settings().fields, groups, proxy, proxy_reference)
        said: set[str] = set()
        predictor = self._fit_predictor(examples, said)
        assert predictor.core is not None
        self._predictor, self._said = predictor, said
        self.scale_ = (predictor.learner.scale.low, predictor.learner.scale.high)
        self.label_range_ = predictor.learner.label_range
        self.weights_ = {name: float(weight[0]) for name, weight in predictor.core.weights_.items()}
        return self

    def predict(self, texts: Any) -> Array:
        """Corrected predictions in input order; NaN for an empty text. `texts` may hold `Prompt`s."""
        return self._details(texts, None)["prediction"].to_numpy(copy=True)

    def predict_details(self, texts: Any, level: float = 0.9) -> pd.DataFrame:
        """first_pass, correction, prediction, its interval (lower, upper) at `level`, and numeric_mass."""
        examples_needed(level)
        return self._details(texts, level)

    def __sklearn_clone__(self) -> Self:
        """Clones share the model, however late it is loaded, where the default would copy it."""
        clone = type(self)(**self.get_params(deep=False))
        clone._loaded = self.__dict__.setdefault("_loaded", {})
        return clone

    def _details(self, texts: Any, level: float | None) -> pd.DataFrame:
        items = as_items(texts, "texts")
        said = self.__dict__.setdefault("_said", set())
        queries = pd.Series([item.query if isinstance(item, Prompt) else item for item in items], items.index, object)
        parts, order = [], []
        for examples, positions in self._by_examples(items):
            if examples == "fitted" and hasattr(self, "_predictor"):
                predictor = self._predictor
            elif isinstance(examples, Examples):
                predictor = self._fit_predictor(examples, said)
            else:
                predictor = self._new_predictor(None, said)
            parts.append(predictor.details(queries.iloc[positions], level))
            order += positions
        return pd.concat(parts).iloc[np.argsort(order)]

    def _by_examples(self, items: pd.Series) -> list[tuple[Examples | Literal["fitted", "none"], list[int]]]:
        """The items' positions, gathered by the clean examples that apply to them."""
        sources: dict[Any, Examples | Literal["fitted", "none"]] = {"fitted": "fitted", "none": "none"}
        positions = defaultdict(list)
        key_of: dict[int, Any] = {}  # Prompts mostly share one list of examples, which is then read once
        for position, item in enumerate(items):
            if isinstance(item, Prompt) and id(item.examples) not in key_of:
                key: Any = "none"
                if pairs := list(item.examples):
                    examples = Examples.of_pairs(pairs, self._settings().fields)
                    key = (tuple(examples.rows), tuple(examples.labels))
                    sources[key] = examples
                key_of[id(item.examples)] = key
            positions[key_of[id(item.examples)] if isinstance(item, Prompt) else "fitted"].append(position)
        return [(sources[key], where) for key, where in positions.items()] or [("fitted", [])]

    def _fit_predictor(self, examples: Examples, said: set[str]) -> Predictor:
        if len(examples.rows) > MAX_SHOWN_EXAMPLES and (self.first_pass == "context" or self.neighbours == "all"):
            raise InputError(
                f"first_pass='context' and neighbours='all' show every clean example, and take at most "
                f"{MAX_SHOWN_EXAMPLES}; there are {len(examples.rows)}. Use the defaults, or fewer examples."
            )
        predictor = self._new_predictor(examples, said)
        predictor.fit(
            examples.merged(),
            first_pass=self.first_pass,
            second_pass=self.second_pass,
            neighbours=self.neighbours,
            seed=self.seed,
        )
        return predictor

    def _new_predictor(self, examples: Examples | None, said: set[str]) -> Predictor:
        self._check_options()
        wording, scale, label_range = self._settings().resolve(examples.labels if examples else None, said)
        if examples:
            check_within(examples.labels, examples.names, *label_range)

        # Only now, so that a mistake above is reported without waiting for torch.
        from ddbias_llm.lm.learner import NumberLearner
        from ddbias_llm.lm.loading import load_model

        model = self._once(
            load_model, tokenizer=self.tokenizer, device=self.device, dtype=self.dtype, revision=self.revision
        )
        learner = NumberLearner(model, wording, scale, label_range=label_range, batch_size=self.batch_size)
        return Predictor(learner, said)

    def _settings(self) -> PromptSettings:
        given = PromptSettings(self.template, self.instruction, self.scale, self.step, self.label_range)
        return given.over(self._once(PromptSettings.recorded, revision=self.revision))

    def _check_options(self) -> None:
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

    def _once(self, load: Callable[..., Loaded], **options: Any) -> Loaded:
        """What `load` makes of the model, kept for this pipeline and its clones."""
        loaded, key = self.__dict__.setdefault("_loaded", {}), (load, self.model, *options.values())
        if key not in loaded:
            loaded[key] = load(self.model, **options)
        return loaded[key]
