"""The way from rows to a table of results: the first pass, the features, the second pass, and the diagnostics."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd

from ddbias_llm.correction.intervals import examples_needed
from ddbias_llm.correction.line import LabelLine
from ddbias_llm.correction.prompt import ResidualPrompt
from ddbias_llm.correction.two_passes import Corrector, Explanation, Fit
from ddbias_llm.data.columns import Schema
from ddbias_llm.data.examples import Examples
from ddbias_llm.data.replies import ReplyReader
from ddbias_llm.data.rows import MAX_PROMPT_TOKENS, Rows, as_items
from ddbias_llm.errors import InputError
from ddbias_llm.features.base import WITHOUT_TEXTS, Featurizer, placeholders
from ddbias_llm.features.vectors import VectorSource
from ddbias_llm.findings import Diagnostic, about_rows
from ddbias_llm.fitted import Probe, ReadingSettings, fixed_rows, kind_of_fit
from ddbias_llm.learner import Array, Flags, Indices, Output
from ddbias_llm.pairs import AsGiven
from ddbias_llm.scorers.backend import ROUNDING
from ddbias_llm.scorers.base import MOSTLY_OFF_SCALE, NUMERIC_MASS, Scorer, by_name, in_own_units
from ddbias_llm.scorers.heads import STATES, NumericModel
from ddbias_llm.scorers.language_model import InContext, LanguageModel
from ddbias_llm.scorers.prompts import ResolvedPrompt

COLUMNS = ["first_pass", "correction", "prediction", "lower", "upper", NUMERIC_MASS]
FLAGS = ["far", "shortened"]
TERM_PREFIX = "correction_"  # of the column of each term
CHUNK_ROWS = 4096  # Features are kept for this many rows at a time.

Measure = Callable[[Output], Mapping[str, Array]]  # gives further columns, from some rows' first pass and features


class Prediction(NamedTuple):
    """The results of some rows, and what a user should know of them."""

    table: pd.DataFrame
    diagnostics: list[Diagnostic]


@dataclass(frozen=True)
class Passes:
    """The two passes, with their model loaded and ready for rows. Without a `fit`, a prediction is the first pass."""

    prompt: ResolvedPrompt
    scorer: Scorer
    arguments: Mapping[str, Any] = field(default_factory=dict)  # the pipeline's, with the prompt's defaults spelled out
    reading: ReadingSettings = field(default_factory=ReadingSettings)
    schema: Schema = field(default_factory=Schema)
    ordering: AsGiven = field(default_factory=AsGiven)
    model: LanguageModel | NumericModel | None = None  # It may be the scorer too, and may read the residual prompts.
    embedder: VectorSource | None = None
    featurizers: Sequence[Featurizer] = ()
    examples: Examples | None = None
    fit: Fit | None = None
    probe: Probe | None = None  # how the model read the fixed texts when it was fitted
    line: LabelLine | None = None  # from the scorer's numbers to the labels, where those numbers have no units

    _too_few: ClassVar = (
        "A {percent:g}% interval needs at least {needed} clean examples and there are {count}, so the interval is the "
        "whole scale."
    )

    # From what a caller passes to rows.

    def rows(
        self, texts: Any, *, scores: Any = None, context: Any = None, covariates: Any = None
    ) -> tuple[Rows, list[Diagnostic]]:
        """Check and read the arguments of a prediction. No model is asked. A fit without texts takes None for them."""
        fields = self.prompt.wording.fields
        if texts is None and scores is not None and not self.reads_texts:
            texts = placeholders(fields, scores, numbered=False)
        return self.conform(Rows.of(as_items(texts, "texts"), fields, scores, context, covariates))

    def conform(self, rows: Rows) -> tuple[Rows, list[Diagnostic]]:
        """Give the rows the fit's columns, and read the numbers in their scores."""
        return self.schema.conform(rows, self._score_reader)

    @cached_property
    def _score_reader(self) -> ReplyReader:
        prompt = in_own_units(self.prompt, self.line.usual) if self.line else self.prompt
        return prompt.score_reader(self.arguments.get("score_pattern"))

    # From rows to a table.

    def predict(
        self,
        rows: Rows,
        level: float | None = None,
        *,
        explain: bool = False,
        each_row: bool = False,
        measure: Measure | None = None,
    ) -> Prediction:
        """Return each row's results under its name. They are empty for a blank or unread row.

        The options are those of `DDbiasPipeline.run`, and `measure` may add columns.
        """
        blank = rows.blank
        if not self.reads_texts and len(set(rows.texts)) == 1 and not blank.any():
            table, diagnostics = self._correct_each_kind(rows, level, explain, measure)
        else:
            table, diagnostics = self._correct_in_chunks(rows, blank, None, level, explain, measure)
        table = as_details(table.set_axis(pd.Index(rows.names)))
        if each_row:
            diagnostics = [one for one in diagnostics if one.kind != MOSTLY_OFF_SCALE]
        if len(rows):
            diagnostics += self._diagnose_examples(level)
            diagnostics += diagnose_mass(table[NUMERIC_MASS], each_row)
            diagnostics += self._diagnose_reach(table["first_pass"].dropna(), each_row)
        return Prediction(table, diagnostics + diagnose_rows(table, blank, self.window))

    def columns(self, explain: bool = False) -> list[str]:
        """Return the names of the columns that `predict` gives."""
        terms = self.fit.corrector.terms if self.fit and explain else []
        return [*self._own_columns, *FLAGS, *(TERM_PREFIX + term for term in terms)]

    @property
    def _own_columns(self) -> list[str]:
        return [*COLUMNS, *self.ordering.columns]

    @property
    def result_types(self) -> dict[str, Any]:
        """The main columns that `present` gives, each with the type of its values."""
        return dict.fromkeys(COLUMNS[: COLUMNS.index(NUMERIC_MASS)], float)

    def present(self, table: pd.DataFrame) -> pd.DataFrame:
        """Turn a table that `predict` gave, which holds only numbers and flags, into the one that users get."""
        return table

    def _correct_in_chunks(
        self,
        rows: Rows,
        blank: Flags,
        known: Output | None,
        level: float | None,
        explain: bool,
        measure: Measure | None,
    ) -> Prediction:
        """Fill a table of numbers, a chunk of rows at a time. `known` is the rows' first pass, if that is made."""
        present = np.flatnonzero(~blank)
        table = {name: np.full(len(rows), np.nan) for name in self.columns(explain)}
        diagnostics: list[Diagnostic] = []
        for start in range(0, len(present), CHUNK_ROWS):
            chunk = present[start : start + CHUNK_ROWS]
            scored = self.first_pass(rows.take(chunk)) if known is None else known.take(chunk)
            answered = np.flatnonzero(~np.isnan(scored.values[0]))
            if not len(answered):
                diagnostics += scored.diagnostics
                continue
            if len(answered) < len(chunk):
                chunk, scored = chunk[answered], scored.take(answered)
            queries = rows.take(chunk)
            first = self.with_features(queries, scored)
            results, of_second_pass = self._second_pass(queries, first, level)
            diagnostics += [*first.diagnostics, *of_second_pass]

            measured = measure(first) if measure else {}
            table |= {name: np.full(len(rows), np.nan) for name in measured if name not in table}
            for name, column in {**results, **measured}.items():
                if name in table:
                    table[name][chunk] = column
        return Prediction(pd.DataFrame(np.stack(list(table.values())).T, columns=list(table), copy=False), diagnostics)

    def _correct_each_kind(self, rows: Rows, level: float | None, explain: bool, measure: Measure | None) -> Prediction:
        """Correct rows without texts. Those that are alike in every column are corrected once, which saves much."""
        context = None if rows.context is None else pd.Series(rows.context)
        given = [table.reset_index(drop=True) for table in (rows.scores, rows.covariates, context) if table is not None]
        columns = pd.concat(given, axis=1, ignore_index=True)
        kinds = columns.groupby(list(columns), dropna=False, sort=False).ngroup().to_numpy()
        firsts: Indices = np.unique(kinds, return_index=True)[1]

        scored = self.first_pass(rows)  # It sees every row, so that its diagnostics name them all.
        distinct, known = rows.take(firsts), replace(scored.take(firsts), diagnostics=())
        table, _ = self._correct_in_chunks(distinct, distinct.blank, known, level, explain, measure)
        return Prediction(table.iloc[kinds], list(scored.diagnostics))

    def first_pass(self, rows: Rows) -> Output:
        """Return the scorer's values, with such features as came with them."""
        first = self.in_label_units(self.scorer(rows).as_output())
        if self.fit and not self.schema.judges and not np.isnan(first.values).all():
            now, then = (np.shape(one.features.get(STATES, [[[]]]))[-1] for one in (first, self.fit.clean.first))
            if now != then:
                raise InputError(f"The model now gives vectors of {now} numbers, and gave {then} for the fit.")
        return first

    def in_label_units(self, output: Output) -> Output:
        """Apply the `line`, if there is one."""
        return self.line(output) if self.line else output

    def with_features(self, rows: Rows, first: Output) -> Output:
        """Add the rows' features to their first pass. Hidden states cost a pass unless the first brought them."""
        lacks_states = self.model and self.model.gives_states and not first.views
        for source in filter(None, [self.model if lacks_states else None, self.embedder]):
            read = source.read(rows)
            self._check_width(read)
            first = replace(
                first,
                features={**first.features, **read.views},
                shortened=first.shortened | read.shortened,
                diagnostics=[*first.diagnostics, *read.diagnostics],
            )
        for featurizer in self.featurizers:
            first = replace(first, features={**first.features, **featurizer(rows, first)})
        return first

    def _check_width(self, read: Output) -> None:
        if self.fit and "embedding" in read.features:
            now, then = (output.features["embedding"].shape[-1] for output in (read, self.fit.clean.first))
            if now != then:
                raise InputError(f"The embedder now gives {now} numbers for a text, and gave {then} for the fit.")

    def _second_pass(self, rows: Rows, first: Output, level: float | None) -> tuple[dict[str, Array], list[Diagnostic]]:
        """Return the columns of some rows that have a first pass and features."""
        fit = self.fit
        explanation = fit.corrector.explain(rows.inputs, first) if fit else Explanation({})
        values = fit.corrected(first, explanation.terms) if fit else first.values
        shortened = first.shortened | explanation.shortened
        columns: dict[str, Any] = {
            "far": fit.reach.far(first)[0] if fit else False,
            "shortened": [row in shortened for row in rows.texts],
            **{name: note[0] for name, note in first.notes.items()},
            **self._results(first, values, explanation.terms, level),
        }
        diagnostics = by_name(explanation.diagnostics, rows)
        if self.examples and shortened.intersection(self.examples.rows.texts).difference(rows.texts):
            words = "Some clean examples were shortened to fit the prompts that show them."
            diagnostics.append(Diagnostic("shortened examples", words, once=True))
        return columns, diagnostics

    def _results(self, first: Output, values: Array, terms: Mapping[str, Array], level: float | None) -> dict[str, Any]:
        """Return the columns that follow from some rows' corrected `values`, and from the `terms` of the correction."""
        columns: dict[str, Any] = {
            "first_pass": first.values,
            "correction": values - first.values,
            "prediction": values,
            **{TERM_PREFIX + name: part for name, part in terms.items()},
        }
        if level is not None:
            bounds = self.fit.interval(first, values, level) if self.fit else self.prompt.bounds
            columns["lower"], columns["upper"] = bounds
        return {name: np.broadcast_to(column, values.shape)[0] for name, column in columns.items()}

    def _diagnose_examples(self, level: float | None) -> list[Diagnostic]:
        """Say if there are no clean examples, or too few for an interval."""
        if not self.examples:
            words = "No clean examples were given, so nothing was corrected: this is the first pass."
            return [Diagnostic("no examples", words, once=True)]
        count = len(self.examples.rows)
        if level is None or count >= examples_needed(level):
            return []
        words = self._too_few.format(percent=level * 100, needed=examples_needed(level), count=count)
        return [Diagnostic("few examples", words)]

    def _diagnose_reach(self, first_pass: pd.Series, each_row: bool) -> list[Diagnostic]:
        """Say if the labels are narrow beside rows with this first pass. One-sided labels are the fit's to report."""
        if not self.fit or first_pass.empty or self.fit.clean.one_sided[0]:
            return []
        clean, values = self.fit.clean, first_pass.to_numpy()
        words = (
            f"The clean labels span only {clean.labels.min():g} to {clean.labels.max():g}, and the first pass puts "
            "many of these texts beyond every clean example. Predictions and intervals there cannot be trusted, and "
            "the verdict does not cover them. Add examples from that part of the scale."
        )
        if each_row:
            return about_rows("reach", words, first_pass.index[clean.too_narrow_for(values[:, None])], once=True)
        return [Diagnostic("reach", words, once=True)] if clean.too_narrow_for(values[None])[0] else []

    # Fitting, and reading texts for their features alone.

    def learn(self, examples: Examples, first: Output, corrector: Corrector) -> Self:
        """Return these passes with the `corrector` fitted to clean examples that have this first pass and features."""
        prompt = self.prompt
        clean = examples.as_clean_set(
            replace(first, diagnostics=()), prompt.label_range, prompt.open_ended, prompt.bounds
        )
        kind = kind_of_fit(prompt, self.line)
        fit = kind(self.ordering.corrector(corrector).fit(clean), self.ordering.even_noise)
        return replace(self, examples=examples, fit=fit)

    def read(self, rows: Rows) -> Output:
        """Return the features of the texts alone, and the model's answers if those come at no further cost."""
        if self.model and (self.model.gives_states or not self.schema.judges):
            return self.with_features(rows, self.in_label_units(self.model.read(rows)))
        return self.with_features(rows, Output(np.zeros((1, len(rows)))))

    def named_features(self, first: Output) -> dict[tuple[str, str], Array]:
        """Return each feature that has a name, as an array [rows], under the names of its block and its column."""
        return {
            (block, column): first.features[block][0, :, position]
            for featurizer in self.featurizers
            for block, columns in featurizer.column_names.items()
            if block in first.features
            for position, column in enumerate(columns)
        }

    # What a long job, a server or a saved fit needs to know.

    @property
    def window(self) -> int | None:
        """The model's longest prompt, in tokens."""
        return self.model.window if self.model else None

    @property
    def precision(self) -> str | None:
        """The precision of a model that runs in this process."""
        return self.model.precision if self.model else None

    @property
    def rounding(self) -> float:
        """How far the first pass and the features may move between runs, relative to their size."""
        return max([ROUNDING["float32"], *(source.rounding for source in (self.model, self.embedder) if source)])

    @property
    def span(self) -> float:
        """The width of the range of a first pass."""
        return float(np.ptp(self.prompt.label_range))

    @property
    def has_costly_replies(self) -> bool:
        """Whether the model writes a reply for each row."""
        return bool(self.model and self.model.has_costly_replies)

    @property
    def reads_texts(self) -> bool:
        return self.reading.light != WITHOUT_TEXTS

    @property
    def shows_examples(self) -> bool:
        """Whether the prompts for a new row show clean examples."""
        weight = self.fit.corrector.weights.get(ResidualPrompt.name, 0) if self.fit else 0
        return isinstance(self.scorer, InContext) or bool(np.any(weight))

    @property
    def fixed_rows(self) -> Rows:
        """The rows by whose reading one model is told from another."""
        return fixed_rows(len(self.prompt.wording.fields), self.schema.numeric_fields)


def as_details(table: pd.DataFrame) -> pd.DataFrame:
    """Turn a table of results that holds only numbers into one whose `FLAGS` are true or false."""
    columns = dict(zip(table.columns.tolist(), table.to_numpy(float).T, strict=True))
    return pd.DataFrame(columns | {flag: columns[flag] == 1 for flag in FLAGS}, table.index)


# The diagnostics that follow from a table of results.

FLAGGED_KINDS = ("blank", "unread", "shortened", "far")  # those of `diagnose_rows`, which the table itself shows
LOW_NUMERIC_MASS = 0.05
MANY_FAR = 0.2  # A few texts in a hundred are far by chance alone.


def diagnose_rows(table: pd.DataFrame, blank: Flags, window: int | None) -> list[Diagnostic]:
    """Report the rows that are blank, unread, shortened or far. `window` is the model's longest prompt, in tokens."""
    unread = np.isnan(table["prediction"].to_numpy()) & ~blank
    no_results = "unread, with no score or answer that can be used, so the results there are empty: {rows}."
    return [
        *about_rows("blank", "The text is empty in {rows}, so the prediction there is empty.", table.index[blank]),
        *about_rows(
            "unread",
            "{count:,} of {total:,} rows are " + no_results,
            table.index[unread],
            words_for_one="1 of {total:,} rows is " + no_results,
        ),
        *diagnose_shortening(table.index[table["shortened"].to_numpy()], window),
        *about_rows(
            "far",
            "The text is far from every clean example in {rows}, so the correction and the interval there are guesses. "
            "flag_far (--flag-far) marks such rows.",
            table.index[table["far"].to_numpy()],
            tolerated=MANY_FAR,
        ),
    ]


def diagnose_shortening(rows: Iterable[Hashable], window: int | None) -> list[Diagnostic]:
    """Report the rows that were cut to fit a prompt."""
    limit = f"the model's {window} tokens" if window else "the model's context"
    if window == MAX_PROMPT_TOKENS:
        limit = f"this package's cap of {window:,} tokens, which a ServedModel's window (--server-window) lifts"
    too_long = f"too long for {limit}, so the longest field was shortened at its end, or a whole prompt in its middle."
    return about_rows("shortened", "{count} rows were " + too_long, rows, words_for_one="1 row was " + too_long)


def diagnose_mass(masses: pd.Series, each_row: bool = False) -> list[Diagnostic]:
    """Say if the model gives the legal answers little probability: on average, or else in `each_row`."""
    words = (
        "The model puts only {quote} of its probability on the legal answers (numeric_mass), so its first pass may "
        "mean little. End the template or the prompt where an answer is the natural next word."
    )
    if each_row:
        low = masses[masses < LOW_NUMERIC_MASS]
        return about_rows("low mass", words, low.index, quotes=tuple(f"{mass:.1%}" for mass in low), once=True)
    mean = masses.mean()
    return [Diagnostic("low mass", words.format(quote=f"{mean:.1%}"), once=True)] if mean < LOW_NUMERIC_MASS else []
