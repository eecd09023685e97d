"""What the estimators for numbers and for classes share: reading a call's rows, and keeping, saving and loading a fit.

A `Builder` turns an estimator's arguments into `Passes`, and those take rows to a table of results. What a fit has
learned is a `Fitted`, which is plain data. Below this file a diagnostic is data too, and here it becomes a warning.
"""

import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, clone
from sklearn.exceptions import NotFittedError
from sklearn.utils.metadata_routing import UNUSED

from ddbias_llm.correction.intervals import check_level
from ddbias_llm.correction.selection import candidates, most_informative
from ddbias_llm.correction.two_passes import Fit
from ddbias_llm.data.chats import as_few_shot, has_turns, is_chat, is_one_chat
from ddbias_llm.data.columns import Schema
from ddbias_llm.data.examples import Examples, gather_prompts
from ddbias_llm.data.rows import (
    Prompt,
    Rows,
    as_column,
    as_items,
    as_prompts,
    as_table,
    check_within,
    queries_of,
)
from ddbias_llm.errors import InputError, warn
from ddbias_llm.extending import Extender
from ddbias_llm.features.base import placeholders
from ddbias_llm.findings import Diagnostic, summary
from ddbias_llm.fitted import Fitted, recorded_arguments
from ddbias_llm.fitting import Builder, record_of, take_probe
from ddbias_llm.learner import Indices, Output
from ddbias_llm.prediction import Passes, Prediction, diagnose_shortening
from ddbias_llm.runtime import saving
from ddbias_llm.scorers.arrays import takes_arrays, vector_as_text
from ddbias_llm.scorers.backend import UNRECORDED, ReplyLog
from ddbias_llm.scorers.prompts import USUAL_REQUEST, PromptSettings, UnusablePrompt, Whole

ROUTED = dict.fromkeys(("scores", "context", "covariates"), True)  # what scikit-learn passes on without being asked
ROUTED_TO_FIT = {"texts": UNUSED, "labels": UNUSED, "groups": True, "sample_weight": True, **ROUTED}


class Part(NamedTuple):
    """The rows of a call that the same clean examples correct."""

    passes: Passes
    rows: Rows
    positions: pd.Series  # among all rows of the call, under the caller's index
    diagnostics: list[Diagnostic]  # from making the passes and reading the rows


class Estimator(BaseEstimator):
    """The base of `DDbiasPipeline` and `DDbiasClassifier`."""

    model: Any
    embedder: Any
    score_pattern: str | None
    seed: int

    _builder_kind: ClassVar[type[Builder]] = Builder
    _extender_kind: ClassVar[type[Extender]] = Extender

    _passes: Passes | None = None  # once it is fitted
    _record: Fitted | None = None  # the same fit as plain data, once that has been asked for
    _earlier: tuple[Any, str] | None = None  # the model that came with a saved fit, and the precision of that fit
    _said: frozenset[str] = frozenset()  # the kinds of warning that were given since the fit, and are not repeated
    _unsaid: Collection[str] = ()  # the kinds of warning that the caller reports in its own way

    __metadata_request__fit: ClassVar = ROUTED_TO_FIT
    __metadata_request__partial_fit: ClassVar = ROUTED_TO_FIT
    __metadata_request__predict: ClassVar = {"texts": UNUSED, **ROUTED}
    __metadata_request__score: ClassVar = {"sample_weight": True, **ROUTED}

    # Fitting.

    def _fit(self, texts: Any, labels: Any, plenty: Any, **columns: Any) -> Self:
        """Fit to labelled rows. `plenty` has the rows without trusted labels, as the builder takes them."""
        builder = self._builder(has_scores=columns["scores"] is not None)
        if columns["scores"] is None or not builder.writes_answers:
            texts = self._items(texts)
            if isinstance(plenty, list | tuple) and len(plenty) == 2:
                plenty = self._items(plenty[0], what=f"the {builder.plentiful_rows} texts"), plenty[1]
        passes = builder.fit(builder.examples(texts, labels, **columns), plenty)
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

        The result equals one `fit` on all the examples, with these exceptions. A language model and pairs keep a scale
        that was guessed, and further judges keep their conversions. The first part decides whether scores need a line
        to the labels, and what confounded rows teach. "auto" tries the residual prompt only while the fit has texts.

        A fit is refused if it has a proxy or `first_pass="context"`, or if an earlier release left out what is needed.
        So is a `sample_weight` for only one of the parts.
        """
        columns = {"scores": scores, "context": context, "covariates": covariates, "sample_weight": sample_weight}
        if self._passes is None:
            return self.fit(texts, labels, groups=groups, **columns)
        extender = self._extender_kind(self._passes)
        passes = extender.extend(
            texts if texts is None else self._items(texts, self._passes), labels, groups=groups, **columns
        )
        self._said = frozenset()
        self._warn(extender.diagnostics)
        return self._adopt(passes)

    def suggest(self, texts: Any, k: int = 10) -> Indices:
        """Return the positions of the `k` texts whose labels would teach the correction most, best first.

        At most 500 are chosen, from a random 2,000. Their labels are no random sample, as intervals and verdicts need.
        """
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
        vectors = Output.joined([Output(one.values[:1], one.views) for one in outputs])
        return chosen[most_informative(vectors, len(labelled), k)]

    # Predicting.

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

        Each of the `diagnostics` has a `kind`, the `rows` that it is about, and a `message(total)` for so many rows.
        """
        columns = {"scores": scores, "context": context, "covariates": covariates}
        table, diagnostics = self.run_in_numbers(texts, level, explain=explain, each_row=each_row, **columns)
        return Prediction(self._present(table), diagnostics)

    def run_in_numbers(
        self, texts: Any, level: float | None, *, explain: bool = False, each_row: bool = False, **columns: Any
    ) -> Prediction:
        """Return what `run` does as numbers and flags alone, which is how a long job records its results."""
        if level is not None:
            check_level(level)
        return predict_parts(self._parts(texts, **columns), level, explain=explain, each_row=each_row)

    def _test_set(self, texts: Any, labels: Any, **columns: Any) -> tuple[Examples, Output] | None:
        """Read the test set of `evaluate`, if one is given. Return its rows with their first pass and features."""
        passes, clean, _ = self._fitted("evaluate")
        if all(given is None for given in (texts, labels, *columns.values())):
            return None
        if labels is None or (texts is None and passes.reads_texts):
            raise InputError("A test set needs both texts and labels; groups, scores and the rest describe its rows.")
        items = texts if texts is None else self._items(texts, passes)
        test = self._builder().keep_fields(passes).examples(items, labels, **columns)
        if not passes.reads_texts:  # Rows without texts are numbered, and must not pass for the clean examples.
            fields = passes.prompt.wording.fields
            numbered = placeholders(fields, range(test.given), numbered=True, after=clean.given).iloc[test.positions]
            test = replace(test, rows=replace(test.rows, texts=list(numbered.itertuples(index=False, name=None))))
        test, first = _read_test_set(passes, clean, test)
        self._warn([*first.diagnostics, *diagnose_shortening(first.shortened, passes.window)], len(test.rows))
        return test, first

    # The fit apart from its model.

    @property
    def fitted_(self) -> Fitted:
        """The record of the fit. It is made on first use, since a residual prompt may have to ask the model for it."""
        if self._record is None:
            self._record = record_of(self._fitted("fitted_")[0])
        return self._record

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the fit to a folder. It names the model, and has the clean texts only if its prompts show them.

        An earlier fit there stays whole until the new one is. Two saves take turns by the file `.saving`, for up to 30
        seconds; if a killed process left that file, delete it.
        """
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
        """Open a saved pipeline, fitted as it was. `model` and the rest supply what had no name, or has moved.

        A local model is also found if it was moved together with the fit. The device and the batch size are not saved.
        The model reads eight fixed texts again. If it reads them a little differently than at the fit there is a
        warning, and if very differently it is refused. That check cannot be made of a function that fails on those
        texts or draws its numbers, nor of a server that gives only written replies.
        """
        folder = Path(folder).expanduser()
        sources = {"model": model, "tokenizer": tokenizer, "embedder": embedder}
        machine = {"device": device, "dtype": dtype, "batch_size": batch_size, "device_map": device_map}
        replies = {"score_pattern": score_pattern, "reply_log": reply_log}
        return cls.from_fitted(saving.load(folder), name=folder, **sources, **machine, **replies)

    @classmethod
    def from_fitted(cls, fitted: Fitted, *, name: object = "This pipeline", **arguments: Any) -> Self:
        """Give the record of a fit its model again. The `arguments` are those of `load`, and messages use `name`."""
        recorded, own = fitted.arguments_with(**arguments), cls._get_param_names()
        if ("classes" in recorded) != ("classes" in own):
            kind, estimator = (
                ("classes", "DDbiasClassifier") if "classes" in recorded else ("numbers", "DDbiasPipeline")
            )
            raise InputError(f"{name} was fitted to {kind}; open it with {estimator}.load.")
        pipe = cls(**{name: value for name, value in recorded.items() if name in own})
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
        """Return the names of the columns of the table that `run_in_numbers` gives."""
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
        builder = self._builder_kind(arguments, loaded, precision)
        if has_scores and builder.writes_answers and builder.settings.takes_whole_prompts:
            return self._builder_kind(arguments | {"instruction": USUAL_REQUEST}, loaded, precision)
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
        builder = self._builder()
        reader = builder.settings.resolve().score_reader(self.score_pattern)
        lists: dict[tuple[Any, ...], list[Any]] = {}  # Equal examples become one list, which is then read once.

        @cache
        def label_of(reply: str) -> Any:
            found = None if "\n" in reply.strip() else reader.find(reply)  # A numbered list is no answer.
            return builder.as_label(found.value) if found else None

        def as_prompt(item: Any) -> Any:
            if not (isinstance(item, str) and (few_shot := as_few_shot(item, label_of))):
                return item
            examples, query = few_shot
            return Prompt(lists.setdefault(tuple(examples), examples), query)

        return pd.Series([as_prompt(item) for item in items], items.index, object)

    def _present(self, table: pd.DataFrame) -> pd.DataFrame:
        """Turn results that are numbers into those that users get."""
        return table

    def _describe(self, passes: Passes) -> None:
        """Set the attributes that say which answers fitted passes give."""
        raise NotImplementedError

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
        self._describe(passes)
        self.window_, self.dtype_ = passes.window, passes.precision
        weights = {name: float(weight[0]) for name, weight in passes.fit.corrector.weights.items()}
        self.weights_ = dict.fromkeys(("none", "solve", "prompt"), 0.0) | weights
        return self

    def _parts(self, texts: Any, scores: Any = None, context: Any = None, covariates: Any = None) -> list[Part]:
        """Read a call's rows. Each `Prompt` is corrected by its own examples, and any other text by the fitted ones."""
        if texts is None and self._passes:
            rows, unreadable = self._passes.rows(None, scores=scores, context=context, covariates=covariates)
            return [Part(self._passes, rows, pd.Series(range(len(rows)), rows.names, dtype=int), unreadable)]
        items = self._items(texts, self._passes)
        if not self._passes:
            items = self._with_few_shot_prompts(items)
        columns = {
            "scores": None if scores is None else as_table(scores, "scores", len(items)),
            "context": None if context is None else as_column(context, "values of context", len(items)),
            "covariates": None if covariates is None else as_table(covariates, "covariates", len(items)),
        }
        queries = queries_of(items)

        def part(passes: Passes, diagnostics: list[Diagnostic], positions: list[int]) -> Part:
            own = {name: None if column is None else column.iloc[positions] for name, column in columns.items()}
            rows, unreadable = passes.rows(queries.iloc[positions], **own)
            return Part(passes, rows, pd.Series(positions, items.index[positions], dtype=int), diagnostics + unreadable)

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

    @contextmanager
    def without_warnings(self, *kinds: str) -> Iterator[None]:
        """Leave out the warnings of these kinds of `Diagnostic`, for a caller that reports them in its own way."""
        self._unsaid = kinds
        try:
            yield
        finally:
            del self._unsaid

    def _warn(self, diagnostics: Iterable[Diagnostic], rows: int = 0) -> None:
        """Give the diagnostics of a call with so many rows as warnings. Some kinds are given once between two fits."""
        for one in summary(diagnostics, rows):
            if one.kind not in self._said and one.kind not in self._unsaid:
                self._said |= {one.kind} if one.once else set()
                warn(one.words)


def predict_parts(parts: Sequence[Part], level: float | None, **options: Any) -> Prediction:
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
