"""DDbiasPipeline. A prediction is five steps: rows, a first pass, features, a second pass, and a table."""

import os
from collections.abc import Callable, Hashable
from dataclasses import asdict, astuple, dataclass, replace
from numbers import Integral
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.exceptions import NotFittedError

from ddbias_llm.core.correctors import DEFAULT_NEIGHBOURS, SECOND_PASSES, make_corrector
from ddbias_llm.core.correctors.base import Corrector
from ddbias_llm.core.intervals import examples_needed
from ddbias_llm.core.learner import Array, Indices, Output
from ddbias_llm.core.mean import MeanEstimate, powered_mean
from ddbias_llm.core.two_passes import Fit
from ddbias_llm.data.details import (
    COLUMNS,
    FLAGS,
    RowWarnings,
    as_details,
    warn_of_fit,
    warn_of_labels,
    warn_of_mass,
    warn_of_shortening,
)
from ddbias_llm.data.examples import Confounded, Examples, by_examples
from ddbias_llm.data.rows import Prompt, Row, Rows, as_column, as_items, check_within, is_blank
from ddbias_llm.errors import InputError, check_choice, check_count, warn
from ddbias_llm.evaluation.cases import Cases
from ddbias_llm.evaluation.evaluation import Evaluation
from ddbias_llm.features.base import Featurizer, with_features
from ddbias_llm.features.confounded import ConfoundedDirection
from ddbias_llm.features.embedder import load_embedder
from ddbias_llm.features.hidden import HiddenStates
from ddbias_llm.io import saved
from ddbias_llm.models.backend import Backend
from ddbias_llm.models.language_model import LanguageModel, PromptedModel
from ddbias_llm.models.prompts.settings import PromptSettings, Resolved
from ddbias_llm.models.scorers import FIRST_PASSES, Scorer, make_scorer
from ddbias_llm.models.served.model import ServedModel
from ddbias_llm.models.served.server import Server
from ddbias_llm.selection.suggestion import candidates, most_informative

Loaded = TypeVar("Loaded")

CHUNK_ROWS = 4096  # features are kept for this many queries at a time
MAX_SHOWN_EXAMPLES = 500
LOADING = ("tokenizer", "device", "device_map", "dtype", "revision")


@dataclass(frozen=True)
class _Steps:
    """What a pipeline's arguments came to when it was fitted. Without a `fit`, a prediction is the first pass."""

    parameters: dict[str, Any]  # the arguments, with the prompt's defaults spelled out
    method: int
    prompt: Resolved
    scored: bool
    scorer: Scorer
    featurizers: list[Featurizer]
    examples: Examples | None = None
    fit: Fit | None = None

    def first_pass(self, rows: Rows) -> Output:
        return with_features(self.featurizers, rows, self.scorer.score(rows))

    def read(self, rows: Rows) -> Output:
        """From the texts alone, whatever the first pass needs besides."""
        return with_features(self.featurizers, rows, self.scorer.read(rows))

    def probe(self, row: Row) -> saved.Probe:
        output = self.read(Rows.of_texts([row]))
        self.scorer.model.take_shortened()
        rounding = max(self.scorer.model.rounding, *(featurizer.rounding for featurizer in self.featurizers))
        return saved.Probe(output.values, output.vectors, rounding)

    def warn_of_shortening(self) -> None:
        warn_of_shortening(len(self.scorer.model.take_shortened()), self.scorer.model.window)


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
    window_
        The model's longest prompt in tokens, or None without a model.
    """

    _method = saved.METHOD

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
        self._warned: set[str] = set()
        return self._adopt(self._fitted_on(examples, confounded))

    def predict(self, texts: Any, *, scores: Any = None) -> Array:
        """Corrected predictions in input order; NaN for an empty text. `texts` may hold `Prompt`s."""
        return self._details(texts, scores, None)["prediction"].to_numpy(copy=True)

    def predict_details(
        self, texts: Any, level: float = 0.9, *, scores: Any = None, flag_far: bool = False, flag_rows: bool = False
    ) -> pd.DataFrame:
        """first_pass, correction, prediction, its interval (lower, upper) at `level`, and numeric_mass.

        `flag_far` adds the column `far`, for texts that are unlike every clean example. `flag_rows` adds `far` and
        `shortened`, in place of the warnings about rows, for a caller that predicts in parts and counts them itself.
        """
        examples_needed(level)
        details = self._details(texts, scores, level, quiet=flag_rows)
        return details if flag_rows else details[[*COLUMNS, "far"] if flag_far else COLUMNS]

    def evaluate(
        self, texts: Any = None, labels: Any = None, *, by: Any = None, groups: Any = None, scores: Any = None
    ) -> Evaluation:
        """Whether the correction helps: on the clean examples, each held out in turn, or on a test set if given.

        `by` has a value for each of those rows, and gives the bias in each of its groups.
        """
        steps, clean, fit = self._fitted("evaluate")
        if (texts is None) != (labels is None) or (texts is None and not (groups is None and scores is None)):
            raise InputError("A test set needs both texts and labels; groups and scores describe its rows.")
        if texts is None:
            return Evaluation(fit, Cases.of_clean_set(fit), clean, clean, by, steps.parameters["seed"])
        test = Examples.of(texts, labels, steps.prompt.wording.fields, groups, scores=scores)
        check_within(test.labels, test.rows.names, *steps.prompt.label_range)
        test = test.without(clean).merged()
        cases = Cases.of_test_set(fit, test, steps.first_pass(test.rows))
        steps.warn_of_shortening()
        return Evaluation(fit, cases, clean, test, by, steps.parameters["seed"])

    def suggest(self, texts: Any, k: int = 10) -> Indices:
        """The positions of the `k` texts whose labels would teach the correction most, best first."""
        steps = getattr(self, "_steps", None) or self._build(None, scored=self.embedder is not None)
        pool = Rows.of(as_items(texts, "texts"), steps.prompt.wording.fields)
        known = steps.examples.rows.texts if steps.examples else []
        chosen = candidates(pool.texts, known, k, self.seed)
        parts = [*([steps.fit.clean.first] if steps.fit else []), steps.read(pool.take(chosen))]
        steps.warn_of_shortening()
        return chosen[most_informative(Output.joined(parts), len(known), k)]

    def estimate_mean(self, texts: Any, level: float = 0.9, *, scores: Any = None) -> MeanEstimate:
        """The (mean, lower, upper) label of the population from which the texts and the clean examples were drawn."""
        examples_needed(level)
        *_, fit = self._fitted("estimate_mean")
        predictions = self._details(texts, scores, None)["prediction"].dropna().to_numpy()
        if len(predictions) < 2:
            raise InputError("The mean of a population needs at least two texts from it.")
        if fit.clean.narrow[0]:
            warn("The clean labels come from one part of the scale; unless the texts do too, this estimate is wrong.")
        estimate = powered_mean(predictions, fit.errors[0], fit.clean.groups, level)
        return MeanEstimate(*(float(value) for value in np.clip(estimate, *fit.clean.label_range)))

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the fit to a folder. It contains the clean texts, and names the model without copying it."""
        steps, examples, fit = self._fitted("save")
        directions = [one.direction for one in steps.featurizers if isinstance(one, ConfoundedDirection)]
        parts = examples, fit.clean.first, fit.clean.narrow, next(iter(directions), None), fit.corrector.state()
        probe = steps.probe(examples.rows.texts[0])
        saved.write(Path(folder), saved.SavedFit(steps.parameters, steps.method, steps.scored, probe, *parts))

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
        kept = saved.read(Path(folder), {"model": model, "tokenizer": tokenizer, "embedder": embedder})
        pipe = cls(**kept.parameters, device=device, device_map=device_map, dtype=dtype, batch_size=batch_size)
        steps = pipe._build(kept.examples, scored=kept.scored, method=kept.method)
        if not kept.probe.matches(steps.probe(kept.examples.rows.texts[0]), steps.prompt.label_range):
            raise InputError(
                f"{folder} was fitted with another model, tokenizer or embedder than this one (it was {kept.source}); "
                "load it with that, or fit again."
            )
        if kept.direction is not None:
            steps.featurizers.append(ConfoundedDirection(kept.direction))
        clean = replace(kept.examples.as_clean_set(kept.first, steps.prompt.label_range), narrow=kept.narrow)
        return pipe._adopt(replace(steps, fit=Fit(pipe._corrector(steps).restore(clean, kept.corrector))))

    def __sklearn_clone__(self) -> Self:
        """Clones share the model, however late it is loaded, where the default would copy it."""
        copy = type(self)(**self.get_params(deep=False))
        copy._loaded = self.__dict__.setdefault("_loaded", {})
        return copy

    # Predicting

    def _details(self, texts: Any, scores: Any, level: float | None, quiet: bool = False) -> pd.DataFrame:
        """Each `Prompt` is corrected by its own examples, and any other text by the fitted ones."""
        items = as_items(texts, "texts")
        scores = None if scores is None else as_column(scores, "scores", len(items))
        queries = pd.Series([item.query if isinstance(item, Prompt) else item for item in items], items.index, object)
        parts, order = [], []
        for examples, positions in by_examples(items, lambda: self._settings().fields):
            if isinstance(examples, Examples):
                steps = self._fitted_on(examples)
            else:
                steps = self._steps if examples == "fitted" and hasattr(self, "_steps") else self._build(None)
            own = None if scores is None else scores.iloc[positions]
            rows = Rows.of(queries.iloc[positions], steps.prompt.wording.fields, own)
            parts.append(as_details(self._predict(steps, rows, level), items.index[positions]))
            if not quiet:
                RowWarnings().add(parts[-1]).warn(steps.scorer.model.window)
            order += positions
        return pd.concat(parts).iloc[np.argsort(order)]

    def _predict(self, steps: _Steps, rows: Rows, level: float | None) -> Array:
        """The `COLUMNS` and `FLAGS` of each row, empty for a blank one. Without a `level`, so are the intervals."""
        table, fit = np.full((len(rows), len(COLUMNS) + len(FLAGS)), np.nan), steps.fit
        present = np.flatnonzero([not is_blank(row) for row in rows.texts])
        for start in range(0, len(present), CHUNK_ROWS):
            chunk = rows.take(positions := present[start : start + CHUNK_ROWS])
            first = steps.first_pass(chunk)
            values = fit.predict(chunk.inputs, first) if fit else first.values
            bounds: Any = (np.nan, np.nan)
            if level is not None:
                bounds = fit.interval(values, level) if fit else steps.prompt.label_range
            cut = steps.scorer.model.take_shortened()
            if cut - set(chunk.texts):
                warn("Some clean examples were shortened to fit the prompts that show them.", once=self._once())
            mass = np.nan if first.confidence is None else first.confidence
            flags = fit.reach.far(first) if fit else False, [[row in cut for row in chunk.texts]]
            columns = np.broadcast_arrays(first.values, values - first.values, values, *bounds, mass, *flags)
            table[positions] = np.concatenate(columns).T
        if len(rows):
            warn_of_fit(len(steps.examples.rows) if steps.examples else 0, level, self._once())
            warn_of_mass(table[:, COLUMNS.index("numeric_mass")], self._once())
        return table

    # Fitting

    def _fitted_on(self, examples: Examples, confounded: Any = None) -> _Steps:
        if len(examples.rows) > MAX_SHOWN_EXAMPLES and (self.first_pass == "context" or self.neighbours == "all"):
            raise InputError(
                f"first_pass='context' and neighbours='all' show every clean example, and take at most "
                f"{MAX_SHOWN_EXAMPLES}; there are {len(examples.rows)}. Use the defaults, or fewer examples."
            )
        if confounded is not None and self.second_pass == "prompt":
            raise InputError("confounded rows inform 'solve', so they do not apply with second_pass='prompt'.")
        steps = self._build(examples, scored=examples.rows.scores is not None)
        examples = steps.examples or examples  # with duplicates merged
        if confounded is not None:
            plenty = Confounded.of(confounded, steps.prompt.wording.fields, examples, self.seed)
            steps.featurizers.append(ConfoundedDirection.learn(steps.read(plenty.rows), plenty.labels[None]))
        first = with_features(steps.featurizers, examples.rows, steps.scorer.score_clean(examples))
        fit = Fit(self._corrector(steps).fit(examples.as_clean_set(first, steps.prompt.label_range)))
        warn_of_labels(fit, examples.rows.names)
        warn_of_mass(first.confidence, self._once())
        steps.warn_of_shortening()
        return replace(steps, fit=fit)

    def _adopt(self, steps: _Steps) -> Self:
        assert steps.fit is not None
        self._steps, self.window_ = steps, steps.scorer.model.window
        self.scale_, self.label_range_ = (steps.prompt.scale.low, steps.prompt.scale.high), steps.prompt.label_range
        weights = {name: float(weight[0]) for name, weight in steps.fit.corrector.weights.items()}
        self.weights_ = dict.fromkeys(("none", "solve", "prompt", "median"), 0.0) | weights
        return self

    def _fitted(self, call: str) -> tuple[_Steps, Examples, Fit]:
        if not hasattr(self, "_steps"):
            raise NotFittedError(f"{call} needs clean examples; call fit first.")
        assert self._steps.examples and self._steps.fit
        return self._steps, self._steps.examples, self._steps.fit

    # From the arguments to the steps. Torch is imported last, so that no mistake waits for it.

    def _build(self, examples: Examples | None, *, scored: bool = False, method: int | None = None) -> _Steps:
        self._check(scored)
        settings, method = self._settings(), method or self._method
        prompt = settings.resolve(examples.labels if examples else None, self._once())
        if examples:
            check_within(examples.labels, examples.rows.names, *prompt.label_range)
            examples = examples.merged()
        model = self._language_model(prompt, fitting=examples is not None)
        scorer = make_scorer(model, prompt, examples, scored=scored, first_pass=self.first_pass, seed=self.seed)
        featurizer: Featurizer = HiddenStates(model)
        if self.embedder is not None:
            featurizer = self._load(load_embedder, self.embedder, device=self.device, mean_pooling=method == 1)
        parameters = self.get_params(deep=False) | asdict(prompt.as_settings(settings))
        return _Steps(parameters, method, prompt, scored, scorer, [featurizer], examples)

    def _corrector(self, steps: _Steps) -> Corrector:
        return make_corrector(self.second_pass, steps.scorer.model.residual_learner, self.neighbours, self.seed)

    def _settings(self) -> PromptSettings:
        own = PromptSettings(self.template, self.instruction, self.scale, self.step, self.label_range)
        return own.over(self._load(PromptSettings.recorded, self.model, revision=self.revision))

    def _language_model(self, prompt: Resolved, fitting: bool) -> LanguageModel:
        if self.model is None or isinstance(self.model, LanguageModel):
            return self.model or LanguageModel()
        backend: Backend
        if isinstance(self.model, ServedModel):
            backend = self._load(Server, self.model)
        else:
            from ddbias_llm.models.local.loading import load_model

            backend = self._load(load_model, self.model, **{name: getattr(self, name) for name in LOADING})
        if fitting and self.embedder is None and not backend.has_states:
            remedy = "Give an embedder (--embedder), such as sentence-transformers/all-MiniLM-L6-v2."
            if self.second_pass == "auto":
                warn(f"The server gives no hidden states, so the correction only recalibrates its numbers. {remedy}")
            elif self.second_pass == "solve" or self.neighbours != "all":
                raise InputError(f"The server gives no hidden states, which 'solve' and neighbours need. {remedy}")
        return PromptedModel(backend, prompt, states=self.embedder is None, batch_size=self.batch_size)

    def _check(self, scored: bool) -> None:
        if scored and self.first_pass == "context":
            raise InputError("first_pass='context' does not apply where your own scores are the first pass.")
        if self.model is None and (not scored or self.embedder is None or self.second_pass == "prompt"):
            raise InputError("A model is needed, unless you give scores and an embedder and do not ask for 'prompt'.")
        if self.model is None or isinstance(self.model, ServedModel):
            for name in (*LOADING, "batch_size"):
                if getattr(self, name) is not None and not (name == "device" and self.embedder is not None):
                    raise InputError(f"{name} applies to a model that runs in this process, and there is none.")
        check_choice("first_pass", self.first_pass, FIRST_PASSES)
        check_choice("second_pass", self.second_pass, SECOND_PASSES)
        if self.neighbours != "all":
            check_count("neighbours", self.neighbours, alternative=", or 'all'")
        if self.batch_size is not None:
            check_count("batch_size", self.batch_size)
        if not (isinstance(self.seed, Integral) and 0 <= int(self.seed) < 2**32):
            raise InputError(f"seed={self.seed!r} must be a whole number from 0 to 2**32 - 1.")
        if self.second_pass == "solve" and self.neighbours != DEFAULT_NEIGHBOURS:
            warn(f"neighbours={self.neighbours!r} has no effect with second_pass='solve', which shows no examples.")

    def _load(self, load: Callable[..., Loaded], source: Any, **options: Any) -> Loaded:
        """Once for a pipeline and its clones."""
        loaded = self.__dict__.setdefault("_loaded", {})
        key = (load, *(part if isinstance(part, Hashable) else id(part) for part in (source, *options.values())))
        if key not in loaded:
            loaded[key] = load(source, **options)
        return loaded[key]

    def _once(self) -> set[str]:
        """The warnings that have been given since the last fit, and are not repeated."""
        return self.__dict__.setdefault("_warned", set())


class Format1Pipeline(DDbiasPipeline):
    """Fits as the first release did, to finish a run that it began."""

    _method = 1


def window_of(pipe: DDbiasPipeline) -> int | None:
    """The model's longest prompt in tokens, also without a fit."""
    return (getattr(pipe, "_steps", None) or pipe._build(None)).scorer.model.window


def fingerprint(pipe: DDbiasPipeline, level: float) -> tuple[list[object], Array, saved.Probe]:
    """By which a run knows its pipeline again: settings, numbers as shares of the range, and a probe of the model.

    Journals record this, so it is part of their format.
    """
    steps = getattr(pipe, "_steps", None) or pipe._build(None)
    wording, scale, label_range = steps.prompt
    probe = steps.probe(("A text by which to know the model.",) * len(wording.fields))
    settings: list[object] = [astuple(wording), astuple(scale), label_range, steps.scored, probe.rounding, level]
    numbers = probe.value[0]
    if steps.examples and (fit := steps.fit):
        settings += [steps.parameters[name] for name in ("first_pass", "second_pass", "neighbours", "seed")]
        settings += [steps.examples.rows.texts, fit.clean.labels.tolist(), fit.clean.groups.tolist()]
        settings += ["confounded" not in fit.clean.first.features]
        numbers = np.r_[numbers, fit.clean.first.values[0], fit.errors[0], fit.corrector.proxy_effect[0]]
    return settings, numbers / np.ptp(label_range), probe
