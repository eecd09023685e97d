"""A prediction, from rows to a table: the first pass, the features, and the second pass."""

import warnings
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from ddbias_llm.correction.intervals import examples_needed
from ddbias_llm.correction.prompt import ResidualPrompt
from ddbias_llm.correction.two_passes import Explanation, Fit
from ddbias_llm.data.columns import Schema
from ddbias_llm.data.examples import Examples
from ddbias_llm.data.rows import MAX_PROMPT_TOKENS, NAMED_ROWS, Row, Rows, name_rows
from ddbias_llm.errors import InputError, warn
from ddbias_llm.features.base import Featurizer, with_features
from ddbias_llm.findings import Diagnostic, about_rows
from ddbias_llm.fitted import Method
from ddbias_llm.learner import Array, Flags, Output
from ddbias_llm.pairs import AsGiven
from ddbias_llm.scorers.base import InContext, Scorer
from ddbias_llm.scorers.language_model import LanguageModel
from ddbias_llm.scorers.prompts import ResolvedPrompt

# Telling one model from another by how it reads some fixed texts, since a name says little about weights.

# Saved fits record how these were read, so they must never change. They differ in subject and quality, so that a
# judge's answers to them are spread over its scale.
FIXED_TEXTS = (
    "Wonderful in every way. The staff were kind, the food was superb, and we will be back.",
    "Awful. It broke on the first day, and nobody answered my complaints.",
    "It was all right, though a little slow and rather dear.",
    "Water boils at 100 degrees Celsius at sea level, and sooner on a mountain.",
    "the moon is cheese cheese because 7 + 5 = 75",
    "Sorry, I cannot help with that.",
    "def mean(values): return sum(values) / len(values)",
    "El informe es claro, pero omite dos de los tres resultados.",
)
PROBED_EXAMPLES = 5
SHIFT_OF_AN_UNREAD_ROW = 0.5  # of the range


def fixed_rows(fields: int, numeric_fields: Collection[int]) -> Rows:
    """Fill a prompt's fields with the fixed texts. The texts of a row differ, or a pair would have no better side."""

    def value(row: int, field: int) -> str:
        position = (row + field) % len(FIXED_TEXTS)
        return str(position + 1) if field in numeric_fields else FIXED_TEXTS[position]

    return Rows.of_texts([tuple(value(row, field) for field in range(fields)) for row in range(len(FIXED_TEXTS))])


class Probe(NamedTuple):
    """How a model read some rows."""

    rows: Rows
    vectors: Array  # [1, rows, width]
    values: Array | None  # [1, rows], or None where they cannot be had again

    @classmethod
    def of_examples(cls, texts: Sequence[Row], first: Output, values_repeat: bool) -> Self:
        """Make one from the first pass of some clean examples. Fits before format 4 have no other."""
        ranked = np.argsort(first.values[0], kind="stable")
        chosen = np.unique(ranked[np.linspace(0, len(ranked) - 1, PROBED_EXAMPLES).astype(int)])
        read = first.take(chosen)
        return cls(Rows.of_texts([texts[row] for row in chosen]), read.vectors, read.values if values_repeat else None)

    def distance(self, now: Output, span: float) -> float:
        """Return how differently the rows are read `now`, as a share of the vectors' length or the labels' `span`."""
        if self.vectors.shape != now.vectors.shape:
            return np.inf
        then = np.nan_to_num(self.vectors)
        moved = float(np.linalg.norm(np.nan_to_num(now.vectors) - then) / (np.linalg.norm(then) or 1))
        if self.values is None:
            return moved
        answered = ~(np.isnan(self.values) & np.isnan(now.values))
        shifts = np.nan_to_num(np.abs(now.values - self.values)[answered] / span, nan=SHIFT_OF_AN_UNREAD_ROW)
        return max(moved, float(shifts.mean()) if shifts.size else 0)


# The table of results, and the warnings about what is in it.

COLUMNS = ["first_pass", "correction", "prediction", "lower", "upper", "numeric_mass"]
FLAGS = ["far", "shortened"]
TERM_PREFIX = "correction_"  # of the column of each term
LOW_NUMERIC_MASS = 0.05
MANY_FAR = 0.2  # a few texts in a hundred are far by chance alone


class Prediction(NamedTuple):
    """The results of some rows, and what a user should know of them."""

    table: pd.DataFrame
    diagnostics: list[Diagnostic]


def diagnose_rows(table: pd.DataFrame, blank: Flags, window: int | None) -> list[Diagnostic]:
    """Return what a table of results shows of single rows. `window` is the model's longest prompt, in tokens."""
    unread = np.isnan(table["prediction"].to_numpy()) & ~blank
    empty_results = "unread, with no score or answer that can be used, so the results there are empty: {rows}."
    return [
        *about_rows("blank", "The text is empty in {rows}, so the prediction there is empty.", table.index[blank]),
        *about_rows(
            "unread",
            "{count:,} of {total:,} rows are " + empty_results,
            table.index[unread],
            words_for_one="1 of {total:,} rows is " + empty_results,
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
    limit = f"the model's {window} tokens" if window else "the model's context"
    if window == MAX_PROMPT_TOKENS:
        limit = f"this package's cap of {window:,} tokens, which a ServedModel's window (--server-window) lifts"
    too_long = f"too long for {limit}, so the longest field was shortened at its end."
    return about_rows("shortened", "{count} rows were " + too_long, rows, words_for_one="1 row was " + too_long)


def as_details(table: pd.DataFrame) -> pd.DataFrame:
    """From one that has the `FLAGS` as numbers."""
    columns = dict(zip(table.columns.tolist(), table.to_numpy(float).T, strict=True))
    return pd.DataFrame(columns | {flag: columns[flag] == 1 for flag in FLAGS}, table.index)


@dataclass
class MarkedRows:
    """A count of rows, and the names of the first."""

    count: int = 0
    first: list[Any] = field(default_factory=list)

    def add(self, names: pd.Index) -> None:
        self.count += len(names)
        self.first += list(names[: NAMED_ROWS - len(self.first)])

    def __str__(self) -> str:
        return name_rows(self.first, self.count)


class RowWarnings:
    """Gathered over any number of tables, so that a long run gives each of them once."""

    def __init__(self) -> None:
        self._blank, self._unread, self._far = MarkedRows(), MarkedRows(), MarkedRows()
        self._rows = self._shortened = 0

    def add(self, details: pd.DataFrame, blank: Flags) -> Self:
        self._rows += len(details)
        unread = np.isnan(details["prediction"].to_numpy()) & ~blank
        for marked, rows in ((self._blank, blank), (self._unread, unread), (self._far, details["far"].to_numpy())):
            if rows.any():
                marked.add(details.index[rows])
        self._shortened += details["shortened"].to_numpy().sum()
        return self

    def warn(self, window: int | None) -> None:
        if self._blank.count:
            warn(f"The text is empty in {self._blank}, so the prediction there is empty.")
        if self._unread.count:
            warn(
                f"{self._unread.count:,} of {self._rows:,} rows {'is' if self._unread.count == 1 else 'are'} unread, "
                f"with no score or answer that can be used, so the results there are empty: {self._unread}."
            )
        warn_of_shortening(self._shortened, window)
        if self._far.count > MANY_FAR * self._rows:
            warn(
                f"The text is far from every clean example in {self._far}, so the correction and the interval there "
                "are guesses. flag_far (--flag-far) marks such rows."
            )


def warn_of_shortening(count: int, window: int | None) -> None:
    if count:
        limit = f"the model's {f'{window} tokens' if window else 'context'}"
        if window == MAX_PROMPT_TOKENS:
            limit = f"this package's cap of {window:,} tokens, which a ServedModel's window (--server-window) lifts"
        warn(
            f"{count} {'row was' if count == 1 else 'rows were'} too long for {limit}, "
            "so the longest field was shortened at its end."
        )


def warn_of_fit(examples: int, level: float | None, once: set[str]) -> None:
    if not examples:
        warn("No clean examples were given, so nothing was corrected: this is the first pass.", once=once)
    elif level is not None and examples < examples_needed(level):
        warn(
            f"A {level * 100:g}% interval needs at least {examples_needed(level)} clean examples and there are "
            f"{examples}, so the interval is the whole scale."
        )


def warn_of_mass(masses: Array | None, once: set[str]) -> None:
    if masses is None or np.isnan(masses).all():
        return
    if (mass := np.nanmean(masses)) < LOW_NUMERIC_MASS:
        warn(
            f"The model puts only {mass:.1%} of its probability on the scale's numbers (numeric_mass), so its "
            "first pass may mean little. End the template where a number is the natural next word.",
            once=once,
            topic="numeric mass",
        )


def warn_of_reach(fit: Fit, first_pass: Array, once: set[str]) -> None:
    """Warn if the labels are narrow beside rows with this first pass. The fit has warned of one-sided labels."""
    clean = fit.clean
    if clean.too_narrow_for(first_pass)[0] and not clean.one_sided[0]:
        warn(
            f"The clean labels span only {clean.labels.min():g} to {clean.labels.max():g}, and the first pass puts "
            "many of these texts beyond every clean example. Predictions and intervals there cannot be trusted, and "
            "the verdict does not cover them. Add examples from that part of the scale.",
            once=once,
        )


def warn_of_labels(fit: Fit, names: Sequence[Any]) -> None:
    labels, (low, high) = fit.clean.labels, fit.clean.label_range
    if fit.clean.group_count == 1:
        warn("The clean examples are all one text or one group, so the correction cannot be checked on any other.")
    if fit.clean.one_sided[0]:
        warn(
            f"The clean labels span only {labels.min():g} to {labels.max():g} of the range {low:g} to {high:g}. "
            "The first pass's slope is kept, and predictions and intervals for texts that belong elsewhere on the "
            "scale cannot be trusted. Add examples from there, or narrow the range."
        )
    if suspects := [names[int(index)] for index in np.flatnonzero(fit.corrector.suspect[0])]:
        warn(f"The other examples contradict the label in {name_rows(suspects)}; check it.")


CHUNK_ROWS = 4096  # Features are kept for this many queries at a time.

Measure = Callable[[Rows, Output], Mapping[str, Array]]  # further columns, from some rows' first pass and features


@dataclass(frozen=True)
class Steps:
    """What a pipeline's arguments came to when it was fitted. Without a `fit`, a prediction is the first pass."""

    parameters: dict[str, Any]  # the arguments, with the prompt's defaults spelled out
    method: Method
    prompt: ResolvedPrompt
    schema: Schema
    ordering: AsGiven
    model: LanguageModel  # which the scorer, a featurizer and the corrector may all use
    scorer: Scorer
    featurizers: list[Featurizer]
    examples: Examples | None = None
    fit: Fit | None = None
    probe: Probe | None = None  # how the model read the fixed texts when it was fitted

    @property
    def shows_examples(self) -> bool:
        """Whether the prompts for a new row show clean examples."""
        weight = self.fit.corrector.weights.get(ResidualPrompt.name, 0) if self.fit else 0
        return isinstance(self.scorer, InContext) or bool(np.any(weight))

    # Predicting

    def conform(self, rows: Rows) -> Rows:
        """Give the rows the fit's columns."""
        return self.schema.conform(rows, self.prompt.score_reader(self.parameters["score_pattern"]))

    def columns(self, explain: bool) -> list[str]:
        """Return the names of the columns of `details`."""
        terms = self.fit.corrector.terms if self.fit and explain else []
        return [*COLUMNS, *self.ordering.columns, *FLAGS, *(TERM_PREFIX + term for term in terms)]

    def details(
        self, rows: Rows, level: float | None, explain: bool, once: set[str], measure: Measure | None = None
    ) -> pd.DataFrame:
        """Return each row's results, which are empty for a blank or unread row.

        Without a `level` the intervals are empty. `measure` may add columns, and `once` has the warnings already given.
        """
        present = np.flatnonzero(~rows.blank)
        table = {name: np.full(len(rows), np.nan) for name in self.columns(explain)}
        for start in range(0, len(present), CHUNK_ROWS):
            chunk = present[start : start + CHUNK_ROWS]
            scored = self.scorer.score(rows.take(chunk))
            answered = np.flatnonzero(~np.isnan(scored.values[0]))
            if not len(answered):
                continue
            if len(answered) < len(chunk):
                chunk, scored = chunk[answered], scored.take(answered)
            queries = rows.take(chunk)
            first = self.with_features(queries, scored)
            measured = measure(queries, first) if measure else {}
            table |= {name: np.full(len(rows), np.nan) for name in measured if name not in table}
            for name, column in {**self._results(queries, first, level, once), **measured}.items():
                if name in table:
                    table[name][chunk] = column

        if len(rows):
            warn_of_fit(len(self.examples.rows) if self.examples else 0, level, once)
            warn_of_mass(table["numeric_mass"], once)
        first_pass = table["first_pass"][~np.isnan(table["first_pass"])]
        if self.fit and len(first_pass):
            warn_of_reach(self.fit, first_pass[None], once)
        return pd.DataFrame(np.stack(list(table.values())).T, columns=list(table), copy=False)

    def _results(self, rows: Rows, first: Output, level: float | None, once: set[str]) -> dict[str, Any]:
        """Return the columns of some rows that have a first pass and features."""
        fit = self.fit
        explanation = fit.corrector.explain(rows.inputs, first) if fit else Explanation({})
        values = fit.corrected(first, explanation.terms) if fit else first.values
        columns: dict[str, Any] = {
            "first_pass": first.values,
            "correction": values - first.values,
            "prediction": values,
            **first.notes,
        }
        if level is not None:
            columns["lower"], columns["upper"] = fit.interval(first, values, level) if fit else self.prompt.bounds
        if first.confidence is not None:
            columns["numeric_mass"] = first.confidence
        columns["far"] = fit.reach.far(first) if fit else False

        shortened = first.shortened | explanation.shortened
        if self.examples and shortened.intersection(self.examples.rows.texts).difference(rows.texts):
            warn("Some clean examples were shortened to fit the prompts that show them.", once=once)
        columns["shortened"] = [row in shortened for row in rows.texts]
        columns |= {TERM_PREFIX + name: part for name, part in explanation.terms.items()}
        return {name: np.broadcast_to(column, values.shape)[0] for name, column in columns.items()}

    def warn_of_shortening(self, shortened: Collection[Row]) -> None:
        warn_of_shortening(len(shortened), self.model.window)

    # Features

    def with_features(self, rows: Rows, scored: Output) -> Output:
        """Add the rows' features to their first pass."""
        first = with_features(self.featurizers, rows, scored)
        if self.fit and "embedding" in first.features:
            now, then = (output.features["embedding"].shape[-1] for output in (first, self.fit.clean.first))
            if now != then:
                raise InputError(f"The embedder now gives {now} numbers for a text, and gave {then} for the fit.")
        return first

    def read(self, rows: Rows) -> Output:
        """Return the features of the texts alone, whatever the first pass needs besides."""
        return self.with_features(rows, self.scorer.read(rows))

    def named_features(self, first: Output) -> dict[tuple[str, str], Array]:
        """Return each feature that has a name, as an array [rows], under the names of its block and its column."""
        return {
            (block, column): first.features[block][0, :, position]
            for featurizer in self.featurizers
            for block, columns in featurizer.column_names.items()
            if block in first.features
            for position, column in enumerate(columns)
        }

    # Fitting

    def prepared(self, examples: Examples) -> Examples:
        """Return labelled rows as a fit or a test needs them: in the fit's columns, and with their copies marked."""
        conforming = replace(examples, rows=self.conform(examples.rows))
        return self.ordering.without_twins(conforming, self.method)

    # Telling one model from another

    @property
    def rounding(self) -> float:
        """How far the first pass and the features may move between runs, relative to their size."""
        return max(self.model.rounding, *(featurizer.rounding for featurizer in self.featurizers))

    @property
    def fixed_rows(self) -> Rows:
        return fixed_rows(len(self.prompt.wording.fields), self.schema.numeric_fields)

    def read_quietly(self, rows: Rows) -> Output:
        """Read rows that the user did not ask about, so that no warning about them is given."""
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            return self.read(rows)

    def take_probe(self) -> Probe | None:
        """Read the fixed texts, if that can be done. An embedder that looks up its own texts may fail on any other."""
        try:
            read = self.read_quietly(self.fixed_rows)
        except Exception:
            return None
        return Probe(self.fixed_rows, read.vectors, read.values)

    def distance_from(self, probe: Probe) -> float:
        return probe.distance(self.read_quietly(probe.rows), float(np.ptp(self.prompt.label_range)))
