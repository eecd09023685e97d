"""DDbiasPipeline. A prediction is five steps: rows, a first pass, features, a second pass, and a table."""

import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from numbers import Integral
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, TypeVar

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics import r2_score
from sklearn.utils.metadata_routing import UNUSED

from ddbias_llm.correction.intervals import MeanEstimate, check_level
from ddbias_llm.correction.prompt import ResidualPrompt
from ddbias_llm.correction.selection import candidates, most_informative
from ddbias_llm.correction.two_passes import Corrector, Fit
from ddbias_llm.correction.verdict import Cases
from ddbias_llm.data.columns import Schema
from ddbias_llm.data.examples import Confounded, Examples, by_examples
from ddbias_llm.data.replies import ReplyReader
from ddbias_llm.data.rows import Prompt, Rows, as_column, as_items, as_labels, as_table, check_within
from ddbias_llm.errors import InputError, check_choice, check_count, warn
from ddbias_llm.evaluation import Evaluation
from ddbias_llm.features.base import Featurizer
from ddbias_llm.features.vectors import ConfoundedDirection, HiddenStates, load_embedder
from ddbias_llm.fitted import SECOND_PASSES, Method
from ddbias_llm.learner import Array, Indices, Output
from ddbias_llm.pairs import choose_ordering, with_sides
from ddbias_llm.runtime import saving as saved
from ddbias_llm.scorers.backend import UNRECORDED, Backend, EarlierPrecision, ReplySettings, precision_of_the_run
from ddbias_llm.scorers.base import FIRST_PASSES, Alone, GivenScores, InContext, Scorer
from ddbias_llm.scorers.language_model import MODELS, LanguageModel
from ddbias_llm.scorers.prompts import GuessedPrompt, PromptSettings, ResolvedPrompt
from ddbias_llm.scorers.served.model import ServedModel
from ddbias_llm.scorers.served.server import Server
from ddbias_llm.steps import (
    FLAGS,
    TERM_PREFIX,
    Prediction,
    Probe,
    RowWarnings,
    Steps,
    as_details,
    diagnose_rows,
    warn_of_labels,
    warn_of_mass,
)

Loaded = TypeVar("Loaded")

DEFAULT_NEIGHBOURS = 8
MAX_SHOWN_EXAMPLES = 500
_ANY = (-1e150, 1e150)
LOADING = ("tokenizer", "device", "device_map", "dtype", "revision")
ROUTED = dict.fromkeys(("scores", "context", "covariates"), True)  # what scikit-learn passes on without being asked


class DDbiasPipeline(RegressorMixin, BaseEstimator):
    """Corrects a causal language model's numeric predictions with a few clean examples. The model stays frozen.

    Parameters
    ----------
    model
        A Hub name, a folder, a PEFT adapter, a `ServedModel`, or a loaded model, which is left as it is. It may
        be None where you give `scores`.
    tokenizer
        A tokenizer or its name, where the model's name does not lead to one.
    template
        Literal text with fields such as ``{text}``; the number follows it. ``{{`` is a literal brace.
    instruction
        The alternative to `template`: a request, which may name fields, put through the model's chat template.
    scale, step
        The numbers that the model may write: (low, high) and their spacing. Without a scale, one is guessed from the
        labels, and nothing is clipped to its ends.
    choices
        In place of `scale`: the words that the model may write. Those of a list count 0, 1, 2 and so on; a dict gives
        their values. Labels and scores may be the words or the values.
    swap
        Two fields that hold rival texts. The model is asked in both orders, and exchanging them mirrors every result.
    reply, max_reply_tokens
        "probabilities" weighs the model's next tokens. With "text" it writes up to so many, and its answer is read.
    score_pattern
        A regular expression that finds the answer in a reply or a score, in place of the usual forms.
    label_range
        The labels' (low, high), where it is not the scale's. Results are in these units and clipped to them.
    first_pass
        "alone" shows the model no examples; "context" shows the clean ones.
    second_pass
        "prompt" asks the model for the residual, "solve" fits it as a sum of named terms, "auto" weighs them.
    neighbours
        How many of the nearest clean examples a residual prompt shows, or "all".
    embedder, embedder_revision
        A sentence encoder's name, a `ServedModel`, or a function from a list of texts to vectors, to take features
        from in place of the model; and the branch, tag or commit of one on the Hub.
    seed
        Decides the folds wherever examples are cross-fitted.
    device, dtype, revision
        How a named model is loaded. By default on the best device, in bfloat16 on CUDA and else in float32.
        A CPU with bfloat16 instructions takes bfloat16 too, if the model is accurate in it in a short trial.
        The dtype "int8" is faster on some CPUs, and less exact.
    device_map
        In place of `device`: "auto", or any other of transformers' device maps, spreads a model over several devices.
    batch_size
        The most texts in one forward pass. By default, as many as suit the device.

    Attributes
    ----------
    scale_, label_range_
        The (low, high) in force after `fit`.
    weights_
        The weight that "none", "solve" and "prompt" have in the correction; and "median", in a fit of release 0.1.
    window_
        The model's longest prompt in tokens, or None without a model.
    dtype_
        The precision in which the model runs, such as "bfloat16", or None without a local model.
    """

    _method = Method()
    _earlier: tuple[Any, EarlierPrecision] | None = None  # the model of a fit that was loaded, and its precision
    _as_saved: tuple[float, str | None] | None = None  # that fit's rounding and precision, until the next fit
    __metadata_request__fit: ClassVar = {"texts": UNUSED, "labels": UNUSED, "groups": True, "proxy": True, **ROUTED}
    __metadata_request__predict: ClassVar = {"texts": UNUSED, **ROUTED}
    __metadata_request__score: ClassVar = ROUTED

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
        choices: Sequence[str] | Mapping[str, float] | None = None,
        swap: tuple[str, str] | None = None,
        reply: str = "probabilities",
        max_reply_tokens: int | None = None,
        score_pattern: str | None = None,
        embedder_revision: str | None = None,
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
        self.choices = choices
        self.swap = swap
        self.reply = reply
        self.max_reply_tokens = max_reply_tokens
        self.score_pattern = score_pattern
        self.embedder_revision = embedder_revision

    def fit(
        self,
        texts: Any,
        labels: Any,
        *,
        groups: Any = None,
        proxy: Any = None,
        proxy_reference: Any = None,
        scores: Any = None,
        context: Any = None,
        covariates: Any = None,
        confounded: tuple[Any, Any] | None = None,
    ) -> Self:
        """Learn the correction from clean examples. Rows with the same value in `groups` are held out together.

        With a `proxy` for the confounder (a column, or a table of several), the labels may be confounded: its effect
        is estimated and removed. Predictions are then for its `proxy_reference` level, or else its average.

        `scores` that you already have, on the scale, take the place of the model's first pass, here and from then on.
        In a table of several judges' scores, the first column is the first pass. `context` is what each text answers.
        `covariates` is a table of numbers or categories whose effect, unlike a proxy's, is kept. Later calls need
        whichever of these three you give here. Scores and labels may be replies, such as "Score: 4" or "PASS".

        `confounded` is (texts, labels) that you have in plenty and do not trust. They show which features matter.
        """
        columns = {"scores": scores, "context": context, "covariates": covariates}
        examples = Examples.of(texts, labels, *self._layout(), groups, proxy, proxy_reference, **columns)
        self._warned: set[str] = set()
        steps = self._fitted_on(examples, confounded)
        self._as_saved = None
        return self._adopt(replace(steps, probe=steps.take_probe()))

    def predict(self, texts: Any, *, scores: Any = None, context: Any = None, covariates: Any = None) -> Array:
        """Corrected predictions in input order; NaN for an empty or unread row. `texts` may hold `Prompt`s."""
        return self._details(self._rows(texts, scores, context, covariates))["prediction"].to_numpy(copy=True)

    def predict_details(
        self,
        texts: Any,
        level: float = 0.9,
        *,
        scores: Any = None,
        context: Any = None,
        covariates: Any = None,
        flag_far: bool = False,
        flag_rows: bool = False,
        explain: bool = False,
    ) -> pd.DataFrame:
        """first_pass, correction, prediction, its interval (lower, upper) at `level`, and numeric_mass.

        With `swap` there is also position_bias: how far the model leans to the higher answer, whatever the order.

        `flag_far` adds the column `far`, for texts that are unlike every clean example. `flag_rows` adds `far` and
        `shortened`, in place of the warnings about rows, for a caller that predicts in parts and counts them itself.
        `explain` adds the columns of the method of that name, as `correction_length` and so on.
        """
        check_level(level)
        details = self._details(self._rows(texts, scores, context, covariates), level, explain, quiet=flag_rows)
        return details.drop(columns=[] if flag_rows else ["shortened"] if flag_far else FLAGS)

    def run(
        self,
        texts: Any,
        level: float | None = 0.9,
        *,
        scores: Any = None,
        context: Any = None,
        covariates: Any = None,
        explain: bool = False,
        each_row: bool = False,
    ) -> Prediction:
        """Return the table of `predict_details(flag_rows=True)` together with its diagnostics."""
        parts = list(self._rows(texts, scores, context, covariates))
        table = self._details(parts, level, explain, quiet=True)
        blank = np.zeros(len(table), dtype=bool)
        for _, rows, positions in parts:
            blank[positions] = rows.blank
        return Prediction(table, diagnose_rows(table, blank, parts[0][0].model.window))

    def result_columns(self, explain: bool = False) -> list[str]:
        """Return the names of the columns of the table that `run` gives."""
        return steps_of(self).columns(explain)

    def check_model(self) -> None:
        """Have the model and the embedder read one fixed text. This raises their error if they are down."""
        steps = steps_of(self)
        steps.read_quietly(steps.fixed_rows.take(np.arange(1)))

    def prompt_settings(self) -> PromptSettings:
        """Return the prompt's arguments, with what the model's folder records in place of those that were not given."""
        return self._settings()

    def explain(self, texts: Any, *, scores: Any = None, context: Any = None, covariates: Any = None) -> pd.DataFrame:
        """What was corrected: a column for each term. A row sums to its correction, before that is clipped."""
        self._fitted("explain")
        details = self._details(self._rows(texts, scores, context, covariates), explain=True)
        return details.filter(regex=f"^{TERM_PREFIX}").rename(columns=lambda name: name.removeprefix(TERM_PREFIX))

    def score(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        scores: Any = None,
        context: Any = None,
        covariates: Any = None,
    ) -> float:
        """R² of the predictions for the texts `X` against the labels `y`, less the rows that have none."""
        predictions = self.predict(X, scores=scores, context=context, covariates=covariates)
        labels = as_labels(as_column(y, "labels", len(predictions)), self._layout()[1].on_any_scale())
        if not (known := ~np.isnan(predictions)).any():
            raise InputError("No row has a prediction to score; the warnings say why.")
        weights = None if sample_weight is None else np.asarray(sample_weight)[known]
        return r2_score(labels[known], predictions[known], sample_weight=weights)

    def evaluate(
        self,
        texts: Any = None,
        labels: Any = None,
        *,
        by: Any = None,
        groups: Any = None,
        scores: Any = None,
        context: Any = None,
        covariates: Any = None,
        level: float = 0.9,
    ) -> Evaluation:
        """Whether the correction helps: on the clean examples, each held out in turn, or on a test set if given.

        `by` has a value for each of those rows, and gives the bias in each of its groups. `level` is the coverage of
        the intervals, by which the verdict goes.
        """
        check_level(level)
        steps, clean, fit = self._fitted("evaluate")
        columns = {"scores": scores, "context": context, "covariates": covariates}
        if all(given is None for given in (texts, labels, groups, *columns.values())):
            return Evaluation.of(fit, Cases.of_clean_set(fit, clean), clean, clean, by, steps.parameters["seed"], level)
        if texts is None or labels is None:
            raise InputError("A test set needs both texts and labels; groups, scores and the rest describe its rows.")
        test = Examples.of(texts, labels, *self._layout(), groups, **columns)
        check_within(test.labels, test.rows.names, *steps.prompt.bounds)
        test = steps.prepared(test).without(clean)
        test, scored = test.answered(steps.scorer.score(test.rows))
        cases = Cases.of_test_set(fit, clean, test, steps.with_features(test.rows, scored))
        steps.warn_of_shortening(cases.shortened)
        return Evaluation.of(fit, cases, clean, test, by, steps.parameters["seed"], level)

    def suggest(self, texts: Any, k: int = 10) -> Indices:
        """The positions of the `k` texts whose labels would teach the correction most, best first."""
        judges = ["unknown"] if self.model is None or self.embedder is not None else []  # so that no first pass is made
        steps = getattr(self, "_steps", None) or self._build(None, Schema(judges))
        pool = Rows.of(as_items(texts, "texts"), steps.prompt.wording.fields)
        known = steps.examples.traced().text_digests if steps.examples else np.zeros(0, int)
        chosen = candidates(pool, known, k, self.seed)
        read = steps.read(pool.take(chosen))
        steps.warn_of_shortening(read.shortened)
        parts = [steps.fit.clean.first, read] if steps.fit else [read]
        return chosen[most_informative(Output.joined([Output(one.values, one.views) for one in parts]), len(known), k)]

    def estimate_mean(
        self, texts: Any, level: float = 0.9, *, scores: Any = None, context: Any = None, covariates: Any = None
    ) -> MeanEstimate:
        """The (mean, lower, upper) label of the population from which the texts and the clean examples were drawn."""
        check_level(level)
        _, examples, fit = self._fitted("estimate_mean")
        parts = list(self._rows(texts, scores, context, covariates))
        predictions = self._details(parts)["prediction"].dropna().to_numpy()
        if len(predictions) < 2:
            raise InputError("The mean of a population needs at least two texts from it.")
        estimate = fit.mean(predictions, level, np.any([examples.common_in(rows) for _, rows, _ in parts], axis=0))
        if not fit.clean.one_sided[0]:
            return estimate
        # Labels that were picked from one end do not show how far toward the other the mean lies.
        low, high = fit.clean.bounds
        is_from_top = fit.clean.labels.min() > np.mean(fit.clean.label_range)
        return estimate._replace(lower=low) if is_from_top else estimate._replace(upper=high)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the fit to a folder. It names the model, and has the clean texts only if its prompts show them."""
        steps, examples, fit = self._fitted("save")
        directions = [one.direction for one in steps.featurizers if isinstance(one, ConfoundedDirection)]
        rounding, precision = self._as_saved or (steps.rounding, steps.model.precision)
        probe = steps.probe or steps.take_probe()
        kept = saved.SavedFit(
            parameters=steps.parameters,
            method=steps.method,
            schema=steps.schema,
            rounding=rounding if steps.probe else max(rounding, steps.rounding),
            examples=examples if steps.shows_examples else examples.without_texts(),
            first=fit.clean.first,
            narrow=fit.clean.narrow,
            direction=next(iter(directions), None),
            corrector=fit.corrector.state(),
            precision=precision,
            probe=None if probe is None or probe.values is None else (probe.vectors, probe.values),
            guessed_scale=self.scale_ if steps.prompt.open_ended else None,
        )
        saved.write(Path(folder).expanduser(), kept)
        if steps.shows_examples:
            warn(f"{folder} holds the clean texts, since this fit's prompts show them. Share it as you would those.")
        elif probe is None:
            warn(f"The model or embedder fails on texts that are not yours, so loading {folder} cannot check it.")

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
        score_pattern: str | None = None,
    ) -> Self:
        """A saved pipeline, fitted as it was. `model` and the rest supply what had no name, or has moved."""
        given = {"model": model, "tokenizer": tokenizer, "embedder": embedder, "score_pattern": score_pattern}
        kept = saved.read(folder := Path(folder).expanduser(), given)
        with saved.blaming(folder):
            pipe = cls(**kept.parameters, device=device, device_map=device_map, dtype=dtype, batch_size=batch_size)
        pipe._earlier = pipe.model, EarlierPrecision(kept.precision or UNRECORDED)
        pipe._as_saved = kept.rounding, kept.precision
        prompt = None
        if kept.guessed_scale:
            pipe._check(kept.schema)
            prompt = GuessedPrompt(*replace(pipe._settings(), scale=kept.guessed_scale).resolve())
        steps = pipe._build(kept.examples, kept.schema, kept.method, prompt, seen=kept.first.values[0])
        steps = replace(steps, probe=kept.probe and Probe(steps.fixed_rows, *kept.probe))
        probe = steps.probe
        if probe is None and kept.examples.traces is None:
            probe = Probe.of_examples(kept.examples.rows.texts, kept.first, steps.scorer.reads_first_pass)
        if probe:
            kept.check_model(folder, steps.distance_from(probe) / max(kept.rounding, steps.rounding))
        if kept.direction is not None:
            steps.featurizers.append(ConfoundedDirection(kept.direction))
        clean = kept.examples.as_clean_set(kept.first, steps.prompt.label_range, steps.prompt.open_ended)
        with saved.blaming(folder):
            corrector = pipe._corrector(steps).restore(replace(clean, narrow=kept.narrow), kept.corrector)
            return pipe._adopt(replace(steps, fit=steps.ordering.fit(corrector, kept.method.even_noise)))

    def __sklearn_clone__(self) -> Self:
        """Clones share the model, however late it is loaded, where the default would copy it."""
        copy = type(self)(**self.get_params(deep=False))
        copy._loaded = self.__dict__.setdefault("_loaded", {})
        if self._earlier:
            copy._earlier = self._earlier
        if hasattr(self, "_metadata_request"):
            copy._metadata_request = clone(self._metadata_request, safe=False)
        return copy

    # Predicting

    def _rows(self, texts: Any, scores: Any, context: Any, covariates: Any) -> Iterator[tuple[Steps, Rows, pd.Series]]:
        """Each `Prompt` is corrected by its own examples, and any other text by the fitted ones.

        Gives the steps for each set of examples, their rows, and the positions of those under the caller's index.
        """
        items = as_items(texts, "texts")
        queries = pd.Series([item.query if isinstance(item, Prompt) else item for item in items], items.index, object)
        columns = (
            None if scores is None else as_table(scores, "scores", len(items)),
            None if context is None else as_column(context, "values of context", len(items)),
            None if covariates is None else as_table(covariates, "covariates", len(items)),
        )
        for examples, positions in by_examples(items, lambda pairs: Examples.of_pairs(pairs, *self._layout())):
            if isinstance(examples, Examples):
                steps = self._fitted_on(examples)
            else:
                steps = self._steps if examples == "fitted" and hasattr(self, "_steps") else self._build(None, Schema())
            own = (None if column is None else column.iloc[positions] for column in columns)
            rows = steps.conform(Rows.of(queries.iloc[positions], steps.prompt.wording.fields, *own))
            yield steps, rows, pd.Series(positions, items.index[positions], dtype=int)

    def _details(
        self,
        parts: Iterable[tuple[Steps, Rows, pd.Series]],
        level: float | None = None,
        explain: bool = False,
        quiet: bool = False,
    ) -> pd.DataFrame:
        tables, order = [], []
        for steps, rows, positions in parts:
            tables.append(as_details(steps.details(rows, level, explain, self._once()).set_axis(positions.index)))
            if not quiet:
                RowWarnings().add(tables[-1], rows.blank).warn(steps.model.window)
            order += list(positions)
        return pd.concat(tables).iloc[np.argsort(order)]

    # Fitting

    def _fitted_on(self, examples: Examples, confounded: Any = None) -> Steps:
        if len(examples.rows) > MAX_SHOWN_EXAMPLES and (self.first_pass == "context" or self.neighbours == "all"):
            raise InputError(
                f"first_pass='context' and neighbours='all' show every clean example, and take at most "
                f"{MAX_SHOWN_EXAMPLES}; there are {len(examples.rows)}. Use the defaults, or fewer examples."
            )
        if confounded is not None and self.second_pass == "prompt":
            raise InputError("confounded rows inform 'solve', so they do not apply with second_pass='prompt'.")
        schema = Schema.of(examples.rows)
        self._check(schema)
        settings = self._settings()
        prompt = self._method.prompt(settings, examples, bool(self.swap), self._once())
        check_within(examples.labels, examples.rows.names, *prompt.label_range)
        # A scale that was guessed from the labels sets no bounds to the scores.
        seen = np.array([] if settings.states_range else _ANY)
        steps = self._build(examples, schema, prompt=prompt, seen=seen)
        examples = steps.prepared(examples)
        stand_ins = steps.method.stand_ins(examples.rows, (prompt.scale.low, prompt.scale.high))
        schema = replace(schema, stand_ins=stand_ins)
        steps = replace(
            steps, schema=schema, scorer=self._scorer(steps.model, prompt, examples, schema, steps.method, seen)
        )
        examples, scored = examples.answered(steps.scorer.score_clean(examples))
        steps = replace(
            steps,
            examples=examples,
            scorer=self._scorer(steps.model, prompt, examples, schema, steps.method, scored.values[0]),
        )
        shortened = scored.shortened
        if confounded is not None:
            plenty = Confounded.of(confounded, *self._layout(), examples, self.seed)
            read = steps.read(plenty.rows)
            shortened |= read.shortened
            steps.featurizers.append(ConfoundedDirection.learn(read, plenty.labels[None]))
        first = steps.with_features(examples.rows, scored)
        corrector = self._corrector(steps).fit(examples.as_clean_set(first, prompt.label_range, prompt.open_ended))
        fit = steps.ordering.fit(corrector, steps.method.even_noise)
        warn_of_labels(fit, examples.rows.names)
        warn_of_mass(first.confidence, self._once())
        steps.warn_of_shortening(shortened | first.shortened | corrector.shortened)
        return replace(steps, fit=fit)

    def _adopt(self, steps: Steps) -> Self:
        assert steps.fit is not None
        self._steps, self.window_ = steps, steps.model.window
        self.dtype_ = steps.model.precision
        self.scale_, self.label_range_ = (steps.prompt.scale.low, steps.prompt.scale.high), steps.prompt.label_range
        weights = {name: float(weight[0]) for name, weight in steps.fit.corrector.weights.items()}
        self.weights_ = dict.fromkeys(("none", "solve", "prompt", "median"), 0.0) | weights
        return self

    def _fitted(self, call: str) -> tuple[Steps, Examples, Fit]:
        if not hasattr(self, "_steps"):
            raise NotFittedError(f"{call} needs clean examples; call fit first.")
        assert self._steps.examples and self._steps.fit
        return self._steps, self._steps.examples, self._steps.fit

    # From the arguments to the steps. Torch is imported last, so that no mistake waits for it.

    def _build(
        self,
        examples: Examples | None,
        schema: Schema,
        method: Method | None = None,
        prompt: ResolvedPrompt | None = None,
        seen: Array | None = None,
    ) -> Steps:
        """`seen` is the clean examples' first pass."""
        settings, method = self._settings(), method or self._method
        if prompt is None:
            self._check(schema)
            prompt = settings.resolve(None, self._once())
        ordering = choose_ordering(self.swap, prompt, schema)
        model = ordering.model(self._language_model(prompt, method, fitting=examples is not None))
        vectors: Featurizer = HiddenStates(model)
        if self.embedder is not None:
            options = {"device": self.device, "mean_pooling": method.mean_pooling, "revision": self.embedder_revision}
            vectors = ordering.featurizer(self._load(load_embedder, self.embedder, **options))
        featurizers = [vectors, *map(ordering.featurizer, method.featurizers(schema))]
        parameters = self.get_params(deep=False) | asdict(prompt.as_settings(settings))
        if prompt.open_ended:  # or a loaded fit would take the guess for a stated scale
            parameters["scale"] = None
        scorer = self._scorer(model, prompt, examples, schema, method, seen)
        return Steps(parameters, method, prompt, schema, ordering, model, scorer, featurizers, examples)

    def _scorer(
        self,
        model: LanguageModel,
        prompt: ResolvedPrompt,
        examples: Examples | None,
        schema: Schema,
        method: Method,
        seen: Array | None,
    ) -> Scorer:
        if schema.judges:
            seen = np.array(_ANY) if prompt.open_ended else np.zeros(0) if seen is None else seen
            return GivenScores(model, prompt, seen, schema.stand_ins, may_be_guessed=not method.open_ends)
        return InContext(model, examples, self.seed) if examples and self.first_pass == "context" else Alone(model)

    def _corrector(self, steps: Steps) -> Corrector:
        model, prompts = steps.model, []
        if model.residual_learner and (self.second_pass == "prompt" or not model.has_costly_replies):
            options: dict[str, Any] = {"neighbours": self.neighbours, "balance_signs": True, "seed": self.seed}
            prompts.append(ResidualPrompt(model.residual_learner, **options))
        elif self.second_pass == "prompt":
            raise InputError("This tokenizer cannot write the digits 0 to 6 of a residual prompt; use 'solve'.")
        return steps.ordering.corrector(steps.method.corrector(self.second_pass, *prompts))

    def _settings(self) -> PromptSettings:
        return with_sides(self._worded(), self.swap)

    def _worded(self) -> PromptSettings:
        own = PromptSettings(self.template, self.instruction, self.scale, self.step, self.label_range, self.choices)
        return own.over(self._load(PromptSettings.recorded, self.model, revision=self.revision))

    def _layout(self) -> tuple[Sequence[str], ReplyReader]:
        """A labelled row's fields, and the reader of its label."""
        settings = self._settings()
        return settings.fields, settings.label_reader

    def _replies(self) -> ReplySettings:
        return ReplySettings(self.reply, self.max_reply_tokens, self.score_pattern)

    def _language_model(self, prompt: ResolvedPrompt, method: Method, fitting: bool) -> LanguageModel:
        if self.model is None or isinstance(self.model, LanguageModel):
            return self.model or LanguageModel()
        backend: Backend
        if isinstance(self.model, ServedModel):
            habits = {"seeks_probabilities": method.seeks_probabilities, "knows_router": method.knows_router}
            backend = self._load(Server, self.model, reply=self.reply, **habits)
        else:
            from ddbias_llm.scorers.local.loading import load_model

            options = {name: getattr(self, name) for name in LOADING} | {"bos_before_chats": method.bos_before_chats}
            backend = self._load(load_model, self.model, **options, earlier=self._earlier_precision())
        states = self.embedder is None and method.wants_states(backend)
        if fitting and self.embedder is None and not states:
            warn(
                "The server gives no hidden states, so the correction sees only a text's length, style and spelling. "
                "An embedder (--embedder), such as sentence-transformers/all-MiniLM-L6-v2, adds its meaning."
            )
        return MODELS[self.reply](backend, prompt, self._replies(), states=states, batch_size=self.batch_size)

    def _earlier_precision(self) -> EarlierPrecision | None:
        """Return that of a run which is being resumed, or else that of the saved fit which this model came with."""
        of_the_fit = self._earlier[1] if self._earlier and self._earlier[0] is self.model else None
        return precision_of_the_run() or of_the_fit

    def _check(self, schema: Schema) -> None:
        if schema.judges and self.first_pass == "context":
            raise InputError("first_pass='context' does not apply where your own scores are the first pass.")
        if self.model is None and (not schema.judges or self.second_pass == "prompt"):
            raise InputError(
                "A model is needed, unless you fit with scores (--score-column) and do not ask for 'prompt'."
            )
        if self.model is None or isinstance(self.model, ServedModel):
            for name in (*LOADING, "batch_size"):
                if getattr(self, name) is not None and not (name == "device" and self.embedder is not None):
                    raise InputError(f"{name} applies to a model that runs in this process, and there is none.")
        if self._replies().kind == "text" and schema.judges:
            raise InputError(
                "reply='text' does not apply where your own scores are the first pass; they may be replies."
            )
        if self.swap and not schema.judges and self._worded() != self._settings():
            raise InputError("With swap, give an instruction or a template that names both fields and the answers.")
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


# For long runs and audits, which work with the steps themselves


def use_method(pipe: DDbiasPipeline, method: Method) -> None:
    pipe._method = method


def steps_of(pipe: DDbiasPipeline) -> Steps:
    """Also without a fit."""
    return getattr(pipe, "_steps", None) or pipe._build(None, Schema())


def prompt_settings_of(pipe: DDbiasPipeline) -> PromptSettings:
    return pipe._settings()


def prompt_fields_of(pipe: DDbiasPipeline) -> Sequence[str]:
    return pipe._settings().fields


def label_reader_of(pipe: DDbiasPipeline) -> ReplyReader:
    return pipe._settings().label_reader
