"""`DDbiasPipeline`, the estimator that users call.

`fitting` turns its arguments into `Passes`, and those take rows to a table of results (`prediction`). What a fit has
learned is a `Fitted`, which is plain data. Below this file a diagnostic is data too, and here it becomes a warning.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics import r2_score
from sklearn.utils.metadata_routing import UNUSED

from ddbias_llm.correction.intervals import MeanEstimate, check_level
from ddbias_llm.correction.selection import candidates, most_informative
from ddbias_llm.correction.two_passes import Fit
from ddbias_llm.correction.verdict import Cases
from ddbias_llm.data.chats import as_few_shot, has_turns, is_chat, is_one_chat
from ddbias_llm.data.columns import Schema
from ddbias_llm.data.examples import Examples, gather_prompts
from ddbias_llm.data.rows import (
    Prompt,
    Rows,
    as_column,
    as_items,
    as_labels,
    as_prompts,
    as_table,
    check_within,
    queries_of,
)
from ddbias_llm.errors import InputError, warn
from ddbias_llm.evaluation import Evaluation
from ddbias_llm.extending import Extender
from ddbias_llm.findings import Diagnostic, summary
from ddbias_llm.fitted import Fitted, recorded_arguments
from ddbias_llm.fitting import DEFAULT_NEIGHBOURS, Builder, record_of, take_probe
from ddbias_llm.learner import Array, Indices, Output
from ddbias_llm.prediction import FLAGGED_KINDS, FLAGS, TERM_PREFIX, Passes, Prediction, diagnose_shortening
from ddbias_llm.runtime import saving
from ddbias_llm.scorers.arrays import takes_arrays, vector_as_text
from ddbias_llm.scorers.backend import UNRECORDED, ReplyLog
from ddbias_llm.scorers.prompts import USUAL_REQUEST, PromptSettings, UnusablePrompt, Whole

ROUTED = dict.fromkeys(("scores", "context", "covariates"), True)  # what scikit-learn passes on without being asked
ROUTED_TO_FIT = {"texts": UNUSED, "labels": UNUSED, "groups": True, "sample_weight": True, **ROUTED}


class _Part(NamedTuple):
    """The rows of a call that the same clean examples correct."""

    passes: Passes
    rows: Rows
    positions: pd.Series  # among all rows of the call, under the caller's index
    diagnostics: list[Diagnostic]  # from making the passes and reading the rows


class DDbiasPipeline(RegressorMixin, BaseEstimator):
    """Corrects a causal language model's numeric predictions with a few clean examples. The model stays frozen.

    Parameters
    ----------
    model
        A Hub name, a folder, a PEFT adapter, a `ServedModel`, or a loaded model or `transformers` pipeline, which is
        left as it is. It is a causal language model or one with a head, such as a classifier or a reward model. It may
        also be a function from a list of inputs to numbers, or None where you give `scores`. A model with a method
        `learn`, such as a transformer of `synthetic`, takes arrays in place of texts.
    tokenizer
        A tokenizer or its name, where the model's name does not lead to one.
    template
        Literal text with fields such as ``{text}``; the number follows it. ``{{`` is a literal brace.
    instruction
        The alternative to `template`: a request, which may name fields, put through the model's chat template.
        With neither, what you pass is the prompt: a string as it is written, or a chat through that template.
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
        An end may be infinite, as in (0, math.inf). Answers and scores are then in the labels' units.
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
    reply_log
        Where the readings of written replies are kept, so that a long job pays for none twice.

    Attributes
    ----------
    scale_, label_range_
        The (low, high) in force after `fit`.
    weights_
        The weight that "none", "solve" and "prompt" have in the correction.
    fitted_
        All that the fit has learned, as plain data without the model. `from_fitted` makes a pipeline of it.
    window_
        The model's longest prompt in tokens, or None without a model.
    dtype_
        The precision in which the model runs, such as "bfloat16", or None without a local model.
    """

    _passes: Passes | None = None  # once it is fitted
    _record: Fitted | None = None  # the same fit as plain data, once that has been asked for
    _earlier: tuple[Any, str] | None = None  # the model that came with a saved fit, and the precision of that fit
    _said: frozenset[str] = frozenset()  # the kinds of warning that were given since the fit, and are not repeated

    __metadata_request__fit: ClassVar = {"proxy": True, **ROUTED_TO_FIT}
    __metadata_request__partial_fit: ClassVar = ROUTED_TO_FIT
    __metadata_request__predict: ClassVar = {"texts": UNUSED, **ROUTED}
    __metadata_request__score: ClassVar = {"sample_weight": True, **ROUTED}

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
        reply_log: ReplyLog | None = None,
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
        self.reply_log = reply_log

    # Fitting.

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
        sample_weight: Any = None,
    ) -> Self:
        """Learn the correction from clean examples. Rows with the same value in `groups` are held out together.

        With a `proxy` for the confounder (a column, or a table of several), the labels may be confounded: its effect
        is estimated and removed. Predictions are then for its `proxy_reference` level, or else its average.

        `scores` that you already have, on the scale, take the place of the model's first pass, here and from then on.
        In a table of several judges' scores, the first column is the first pass. `context` is what each text answers.
        `covariates` is a table of numbers or categories whose effect, unlike a proxy's, is kept. Later calls need
        whichever of these three you give here. Scores and labels may be replies, such as "Score: 4" or "PASS".
        Scores that have no texts are fitted, and then predicted, with `texts=None`.

        `confounded` is (texts, labels) that you have in plenty and do not trust. They show which features matter.

        `sample_weight` is one over each row's chance of being labelled, or any multiple of that. A row with a weight
        of zero is left out.
        """
        builder = self._builder(has_scores=scores is not None)
        if scores is None or not builder.writes_answers:
            texts = self._items(texts)
            if isinstance(confounded, list | tuple) and len(confounded) == 2:
                confounded = self._items(confounded[0], what="the confounded texts"), confounded[1]
        columns = {"scores": scores, "context": context, "covariates": covariates, "sample_weight": sample_weight}
        examples = builder.examples(texts, labels, groups=groups, proxy=proxy, reference=proxy_reference, **columns)
        passes = builder.fit(examples, confounded)
        self._said = frozenset()
        self._warn(builder.diagnostics)
        return self._adopt(replace(passes, probe=take_probe(passes)))

    def partial_fit(
        self,
        texts: Any,
        labels: Any,
        *,
        groups: Any = None,
        scores: Any = None,
        context: Any = None,
        covariates: Any = None,
        sample_weight: Any = None,
    ) -> Self:
        """Add clean examples to the fit, also to a loaded one, and learn the correction again from all of them.

        Only the new rows get a first pass. They need the columns that the fit has. Before any fit, this is `fit`.
        """
        columns = {"scores": scores, "context": context, "covariates": covariates, "sample_weight": sample_weight}
        if self._passes is None:
            return self.fit(texts, labels, groups=groups, **columns)
        extender = Extender(self._passes)
        passes = extender.extend(
            texts if texts is None else self._items(texts, self._passes), labels, groups=groups, **columns
        )
        self._said = frozenset()
        self._warn(extender.diagnostics)
        return self._adopt(passes)

    def suggest(self, texts: Any, k: int = 10) -> Indices:
        """Return the positions of the `k` texts whose labels would teach the correction most, best first."""
        passes, items = self._passes, self._items(texts, self._passes)
        diagnostics: list[Diagnostic] = []
        if passes is None:
            # Where the features do not come from the model, a column of scores stands in for its first pass.
            judges = ["unknown"] if self.model is None or self.embedder is not None else []
            passes, diagnostics = self._unfitted(Schema(judges), items)
        pool = Rows.of(items, passes.prompt.wording.fields)
        labelled = passes.examples.traced().text_digests if passes.examples else np.zeros(0, int)
        chosen = candidates(pool, labelled, k, self.seed)
        read = passes.read(pool.take(chosen))
        self._warn([*diagnostics, *read.diagnostics, *diagnose_shortening(read.shortened, passes.window)], len(chosen))

        outputs = [passes.fit.clean.first, read] if passes.fit else [read]
        vectors = Output.joined([Output(one.values, one.views) for one in outputs])
        return chosen[most_informative(vectors, len(labelled), k)]

    # Predicting.

    def predict(self, texts: Any, *, scores: Any = None, context: Any = None, covariates: Any = None) -> Array:
        """Return the corrected predictions, with NaN for an empty or unread row. `texts` may hold `Prompt`s.

        Before a fit, a chat whose earlier assistant turns are all answers is a `Prompt` too, with those as examples.
        """
        table, diagnostics = self.run(texts, None, scores=scores, context=context, covariates=covariates)
        self._warn(diagnostics, len(table))
        return table["prediction"].to_numpy(copy=True)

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
        """Return a table of first_pass, correction, prediction, its interval (lower, upper), and numeric_mass.

        The interval holds a row's label with probability `level`. With `swap` there is also position_bias: how far the
        model leans to the higher answer, whatever the order.

        `flag_far` adds the column `far`, for texts that are unlike every clean example. `flag_rows` adds `far` and
        `shortened`, in place of the warnings about rows, for a caller that predicts in parts and counts them itself.
        `explain` adds the columns of the method of that name, as `correction_length` and so on.
        """
        check_level(level)
        table, diagnostics = self.run(
            texts, level, scores=scores, context=context, covariates=covariates, explain=explain
        )
        if flag_rows:
            self._warn([one for one in diagnostics if one.kind not in FLAGGED_KINDS], len(table))
            return table
        self._warn(diagnostics, len(table))
        return table.drop(columns="shortened" if flag_far else FLAGS)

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
        """Return the table of `predict_details(flag_rows=True)` together with its diagnostics, and warn of nothing.

        Without a `level` the intervals are empty. With `each_row`, no diagnostic rests on several rows: each row gets
        those that it would get in a call of its own, as the clients of a server should.
        """
        if level is not None:
            check_level(level)
        return _predict(self._parts(texts, scores, context, covariates), level, explain=explain, each_row=each_row)

    def explain(self, texts: Any, *, scores: Any = None, context: Any = None, covariates: Any = None) -> pd.DataFrame:
        """Return what was corrected, with a column for each term. A row sums to its correction before clipping."""
        self._fitted("explain")
        table, diagnostics = self.run(texts, None, scores=scores, context=context, covariates=covariates, explain=True)
        self._warn(diagnostics, len(table))
        return table.filter(regex=f"^{TERM_PREFIX}").rename(columns=lambda name: name.removeprefix(TERM_PREFIX))

    def estimate_mean(
        self, texts: Any, level: float = 0.9, *, scores: Any = None, context: Any = None, covariates: Any = None
    ) -> MeanEstimate:
        """Estimate the mean label of the population from which the texts and the clean examples were drawn.

        The result is (mean, lower, upper), with an interval at `level`.
        """
        check_level(level)
        _, examples, fit = self._fitted("estimate_mean")
        parts = self._parts(texts, scores, context, covariates)
        table, diagnostics = _predict(parts, None)
        self._warn(diagnostics, len(table))
        predictions = table["prediction"].dropna().to_numpy()
        if len(predictions) < 2:
            raise InputError("The mean of a population needs at least two texts from it.")
        estimate = fit.mean(predictions, level, np.any([examples.common_in(part.rows) for part in parts], axis=0))
        if not fit.clean.one_sided[0]:
            return estimate
        # Labels that were picked from one end do not show how far toward the other the mean lies.
        low, high = fit.clean.bounds
        is_from_top = fit.clean.labels.min() > np.mean(fit.clean.label_range)
        return estimate._replace(lower=low) if is_from_top else estimate._replace(upper=high)

    # Evaluating.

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
        """Return R² of the predictions for the texts `X` against the labels `y`, over the rows that have one."""
        predictions = self.predict(X, scores=scores, context=context, covariates=covariates)
        reader = self.prompt_settings().label_reader.on_any_scale()
        labels = as_labels(as_column(y, "labels", len(predictions)), reader)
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
        sample_weight: Any = None,
    ) -> Evaluation:
        """Find whether the correction helps: on the clean examples, each held out in turn, or on a test set if given.

        `by` has a value for each of those rows, and gives the bias in each of its groups. `level` is the coverage of
        the intervals, by which the verdict goes. `sample_weight` is a test set's; the clean examples keep their own.
        """
        check_level(level)
        passes, clean, fit = self._fitted("evaluate")
        columns = {"groups": groups, "scores": scores, "context": context, "covariates": covariates}
        columns["sample_weight"] = sample_weight
        if all(given is None for given in (texts, labels, *columns.values())):
            test, cases = clean, Cases.of_clean_set(fit, clean)
        elif texts is None or labels is None:
            raise InputError("A test set needs both texts and labels; groups, scores and the rest describe its rows.")
        else:
            test = self._builder().keep_fields(passes).examples(self._items(texts, passes), labels, **columns)
            test, first = _read_test_set(passes, clean, test)
            cases = Cases.of_test_set(fit, clean, test, first)
            self._warn([*first.diagnostics, *diagnose_shortening(cases.shortened, passes.window)], len(test.rows))
        return Evaluation.of(fit, cases, clean, test, by, passes.arguments["seed"], level)

    # The fit apart from its model.

    @property
    def fitted_(self) -> Fitted:
        """The record of the fit. It is made on first use, since a residual prompt may have to ask the model for it."""
        if self._record is None:
            self._record = record_of(self._fitted("fitted_")[0])
        return self._record

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the fit to a folder. It names the model, and has the clean texts only if its prompts show them."""
        passes, _, _ = self._fitted("save")
        fitted = self.fitted_
        if fitted.probe is None:
            fitted = replace(fitted, probe=take_probe(passes), rounding=max(fitted.rounding, passes.rounding))
        saving.save(fitted, Path(folder).expanduser())
        if fitted.shows_examples:
            warn(f"{folder} holds the clean texts, since this fit's prompts show them. Share it as you would those.")
        elif fitted.probe is None:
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
        reply_log: ReplyLog | None = None,
    ) -> Self:
        """Open a saved pipeline, fitted as it was. `model` and the rest supply what had no name, or has moved."""
        folder = Path(folder).expanduser()
        sources = {"model": model, "tokenizer": tokenizer, "embedder": embedder}
        machine = {"device": device, "dtype": dtype, "batch_size": batch_size, "device_map": device_map}
        replies = {"score_pattern": score_pattern, "reply_log": reply_log}
        return cls.from_fitted(saving.load(folder), name=folder, **sources, **machine, **replies)

    @classmethod
    def from_fitted(cls, fitted: Fitted, *, name: object = "This pipeline", **arguments: Any) -> Self:
        """Give the record of a fit its model again. The `arguments` are those of `load`, and messages use `name`."""
        pipe = cls(**fitted.arguments_with(**arguments))
        pipe._earlier = pipe.model, fitted.precision or UNRECORDED
        builder = pipe._builder()
        passes = builder.restore(fitted, name)
        pipe._warn(builder.diagnostics)
        pipe._adopt(passes)
        pipe._record = replace(fitted, arguments=recorded_arguments(passes.arguments))
        return pipe

    # For long jobs, servers and audits.

    def prompt_settings(self) -> PromptSettings:
        """Return the prompt's arguments, with what the model's folder records in place of those that were not given."""
        return self._builder().settings

    def passes(self) -> Passes:
        """Return the parts that make a prediction, with the model loaded. Before a fit there is no second pass."""
        return self._passes or self._unfitted(Schema())[0]

    def result_columns(self, explain: bool = False) -> list[str]:
        """Return the names of the columns of the table that `run` gives."""
        return self.passes().columns(explain)

    def check_model(self) -> None:
        """Have the model and the embedder read one fixed text. This raises their error if they are down."""
        passes = self.passes()
        passes.read(passes.fixed_rows.take(np.arange(1)))

    def __sklearn_clone__(self) -> Self:
        """Make a clone that shares the model, however late that is loaded. The default would copy it."""
        copy = type(self)(**self.get_params(deep=False))
        copy._loaded = self.__dict__.setdefault("_loaded", {})
        if self._earlier:
            copy._earlier = self._earlier
        if hasattr(self, "_metadata_request"):
            copy._metadata_request = clone(self._metadata_request, safe=False)
        return copy

    # Helpers.

    def _builder(self, has_scores: bool = False) -> Builder:
        """Make a builder. Texts that have scores are no prompts, so a model reads them behind the usual request."""
        precision = self._earlier[1] if self._earlier and self._earlier[0] is self.model else None
        arguments, loaded = self.get_params(deep=False), self.__dict__.setdefault("_loaded", {})
        builder = Builder(arguments, loaded, precision)
        if has_scores and builder.writes_answers and builder.settings.takes_whole_prompts:
            return Builder(arguments | {"instruction": USUAL_REQUEST}, loaded, precision)
        return builder

    def _items(self, texts: Any, passes: Passes | None = None, what: str = "texts") -> pd.Series:
        """Return one item for each row, as the `passes` take them, or else as a new fit would."""
        if self.model is None or (passes and passes.schema.judges):
            return as_items(texts, what)  # Texts that have scores are no prompts.
        if takes_arrays(self.model):
            return as_prompts(as_items(texts, what), vector_as_text)
        builder = self._builder()
        is_whole = isinstance(passes.prompt.wording, Whole) if passes else builder.settings.takes_whole_prompts
        items = as_items([texts] if is_whole and is_one_chat(texts) else texts, what)
        if is_whole and (passes or builder.name_fields(queries_of(items)).settings.takes_whole_prompts):
            return as_prompts(items)
        if names := [name for name, item in items.items() if has_turns(item)]:
            raise InputError(
                f"Row {names[0]} is a chat, which is a whole prompt, but there is a template or an instruction, given "
                "or recorded with the model or the fit. Pass the texts that fill it, or use a pipeline without one."
            )
        return items

    def _with_few_shot_prompts(self, items: pd.Series) -> pd.Series:
        """Make a `Prompt` of each chat whose earlier assistant turns are all answers."""
        if not (any(isinstance(item, str) and is_chat(item) for item in items) and self._builder().writes_answers):
            return items
        prompt = self.prompt_settings().resolve()
        reader = prompt.score_reader(self.score_pattern)
        lists: dict[tuple[Any, ...], list[Any]] = {}  # Equal examples become one list, which is then read once.

        @cache
        def label_of(reply: str) -> float | None:
            found = None if "\n" in reply.strip() else reader.find(reply)  # A numbered list is no answer.
            return float(prompt.in_label_units(np.array(found.value))) if found else None

        def as_prompt(item: Any) -> Any:
            if not (isinstance(item, str) and (few_shot := as_few_shot(item, label_of))):
                return item
            examples, query = few_shot
            return Prompt(lists.setdefault(tuple(examples), examples), query)

        return pd.Series([as_prompt(item) for item in items], items.index, object)

    def _unfitted(self, schema: Schema, items: pd.Series | None = None) -> tuple[Passes, list[Diagnostic]]:
        builder = self._builder().name_fields(items)
        return builder.unfitted(schema), builder.diagnostics

    def _fitted(self, call: str) -> tuple[Passes, Examples, Fit]:
        """Return the parts of the fit, or refuse the `call` that needs them."""
        if not (self._passes and self._passes.examples and self._passes.fit):
            raise NotFittedError(f"{call} needs clean examples; call fit first.")
        return self._passes, self._passes.examples, self._passes.fit

    def _adopt(self, passes: Passes) -> Self:
        """Keep fitted passes, and set the attributes that describe them."""
        assert passes.fit
        self._passes, self._record = passes, None
        self.scale_ = passes.prompt.scale.low, passes.prompt.scale.high
        self.label_range_ = passes.prompt.limits or passes.prompt.label_range
        self.window_, self.dtype_ = passes.window, passes.precision
        weights = {name: float(weight[0]) for name, weight in passes.fit.corrector.weights.items()}
        self.weights_ = dict.fromkeys(("none", "solve", "prompt"), 0.0) | weights
        return self

    def _parts(self, texts: Any, scores: Any, context: Any, covariates: Any) -> list[_Part]:
        """Read a call's rows. Each `Prompt` is corrected by its own examples, and any other text by the fitted ones."""
        if texts is None and self._passes:
            rows, unreadable = self._passes.rows(None, scores=scores, context=context, covariates=covariates)
            return [_Part(self._passes, rows, pd.Series(range(len(rows)), rows.names, dtype=int), unreadable)]
        items = self._items(texts, self._passes)
        if not self._passes:
            items = self._with_few_shot_prompts(items)
        columns = {
            "scores": None if scores is None else as_table(scores, "scores", len(items)),
            "context": None if context is None else as_column(context, "values of context", len(items)),
            "covariates": None if covariates is None else as_table(covariates, "covariates", len(items)),
        }
        queries = queries_of(items)

        def part(passes: Passes, diagnostics: list[Diagnostic], positions: list[int]) -> _Part:
            own = {name: None if column is None else column.iloc[positions] for name, column in columns.items()}
            rows, unreadable = passes.rows(queries.iloc[positions], **own)
            return _Part(
                passes, rows, pd.Series(positions, items.index[positions], dtype=int), diagnostics + unreadable
            )

        parts = []
        plain = [position for position, item in enumerate(items) if not isinstance(item, Prompt)]
        if plain or items.empty:
            passes, diagnostics = (self._passes, []) if self._passes else self._unfitted(Schema(), queries)
            parts.append(part(passes, diagnostics, plain))
        if len(plain) < len(items):
            for examples, positions in gather_prompts(items, self._builder().name_fields(queries).examples_of_pairs):
                builder = self._builder().name_fields(queries)
                try:
                    passes = builder.fit(examples) if examples else builder.unfitted(Schema())
                except UnusablePrompt as refusal:
                    raise UnusablePrompt(refusal.fault, name=f"row {items.index[positions[0]]}") from None
                parts.append(part(passes, builder.diagnostics, positions))
        return parts

    def _warn(self, diagnostics: Iterable[Diagnostic], rows: int = 0) -> None:
        """Give the diagnostics of a call with so many rows as warnings. Some kinds are given once between two fits."""
        for one in summary(diagnostics, rows):
            if one.kind not in self._said:
                self._said |= {one.kind} if one.once else set()
                warn(one.words)


def _predict(parts: Sequence[_Part], level: float | None, **options: Any) -> Prediction:
    """Predict each part, and put the rows back in the caller's order."""
    tables, diagnostics = [], []
    for part in parts:
        table, found = part.passes.predict(part.rows, level, **options)
        tables.append(table.set_axis(part.positions.index))
        diagnostics += [*part.diagnostics, *found]
    order = np.argsort(np.concatenate([part.positions for part in parts]))
    return Prediction(pd.concat(tables).iloc[order], diagnostics)


def _read_test_set(passes: Passes, clean: Examples, test: Examples) -> tuple[Examples, Output]:
    """Return the test rows that are no clean examples and have an answer, with their first pass and features."""
    check_within(test.labels, test.rows.names, *passes.prompt.bounds)
    rows, unreadable = passes.conform(test.rows)
    test, copies = passes.ordering.with_copies_together(replace(test, rows=rows))
    test, left_out = test.without(clean)
    scored = passes.first_pass(test.rows)
    test, scored = test.answered(replace(scored, diagnostics=[*unreadable, *copies, *left_out, *scored.diagnostics]))
    return test, passes.with_features(test.rows, scored)
