"""A prediction, from rows to a table: the first pass, the features, and the second pass."""

import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from ddbias_llm.core.correctors.base import Explanation
from ddbias_llm.core.correctors.prompt import ResidualPrompt
from ddbias_llm.core.learner import Array, Output
from ddbias_llm.core.two_passes import Fit
from ddbias_llm.data.details import (
    COLUMNS,
    FLAGS,
    TERM_PREFIX,
    warn_of_fit,
    warn_of_mass,
    warn_of_reach,
    warn_of_shortening,
)
from ddbias_llm.data.examples import Examples
from ddbias_llm.data.rows import Row, Rows
from ddbias_llm.data.schema import Schema
from ddbias_llm.errors import InputError, warn
from ddbias_llm.features.base import Featurizer, with_features
from ddbias_llm.models.language_model import LanguageModel
from ddbias_llm.models.prompts.settings import ResolvedPrompt
from ddbias_llm.models.scorers import InContext, Scorer
from ddbias_llm.steps.methods import Method
from ddbias_llm.steps.pairs import AsGiven
from ddbias_llm.steps.probe import Probe, fixed_rows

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
