"""A prediction, from rows to a table: the first pass, the features, and the second pass."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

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
from ddbias_llm.data.rows import Rows
from ddbias_llm.data.schema import Schema
from ddbias_llm.errors import InputError, warn
from ddbias_llm.features.base import Featurizer, with_features
from ddbias_llm.methods import Method
from ddbias_llm.models.prompts.settings import Resolved
from ddbias_llm.models.scorers import Scorer
from ddbias_llm.pairs import Order

CHUNK_ROWS = 4096  # features are kept for this many queries at a time
PROBED_EXAMPLES = 5

Measure = Callable[[Rows, Output], Mapping[str, Array]]  # further columns, from some rows' first pass and features


@dataclass(frozen=True)
class Steps:
    """What a pipeline's arguments came to when it was fitted. Without a `fit`, a prediction is the first pass."""

    parameters: dict[str, Any]  # the arguments, with the prompt's defaults spelled out
    method: Method
    prompt: Resolved
    schema: Schema
    order: Order
    scorer: Scorer
    featurizers: list[Featurizer]
    examples: Examples | None = None
    fit: Fit | None = None

    def conform(self, rows: Rows) -> Rows:
        """A column of scores may hold a choice's value in place of its word."""
        reader = self.prompt.scale.reader(self.parameters["score_pattern"])
        return self.schema.conform(rows, replace(reader, numerals=True))

    def details(
        self, rows: Rows, level: float | None, explain: bool, once: set[str], measure: Measure | None = None
    ) -> pd.DataFrame:
        """The `columns` of each row, empty for a blank or unread one. Without a `level`, the intervals are empty."""
        present, parts, names = np.flatnonzero(~rows.blank), [], dict.fromkeys(self.columns(explain))
        for chunk in (present[start : start + CHUNK_ROWS] for start in range(0, len(present), CHUNK_ROWS)):
            scored = self.scorer.score(rows.take(chunk))
            if len(known := np.flatnonzero(~np.isnan(scored.values[0]))):
                scored = scored if len(known) == len(chunk) else scored.take(known)
                first = self.with_features(own := rows.take(chunk[known]), scored)
                measured = measure(own, first) if measure else {}
                names |= dict.fromkeys(measured)
                columns = {**self._columns(own, first, level, once), **measured}
                parts.append(pd.DataFrame(columns, chunk[known], dtype=float))
        table = (pd.concat(parts) if parts else pd.DataFrame()).reindex(range(len(rows)), columns=list(names))
        if len(rows):
            warn_of_fit(len(self.examples.rows) if self.examples else 0, level, once)
            warn_of_mass(table["numeric_mass"].to_numpy(), once)
        if self.fit and parts:
            warn_of_reach(self.fit, table["first_pass"].dropna().to_numpy()[None], once)
        return table

    def _columns(self, rows: Rows, first: Output, level: float | None, once: set[str]) -> dict[str, Any]:
        fit = self.fit
        terms = fit.corrector.explain(rows.inputs, first) if fit else {}
        values = fit.corrected(first, terms) if fit else first.values
        columns: dict[str, Any] = {
            "first_pass": first.values,
            "correction": values - first.values,
            "prediction": values,
            **first.notes,
        }
        if level is not None:
            columns["lower"], columns["upper"] = fit.interval(first, values, level) if fit else self.prompt.label_range
        if first.confidence is not None:
            columns["numeric_mass"] = first.confidence
        cut = self.scorer.model.take_shortened()
        if self.examples and cut.intersection(self.examples.rows.texts).difference(rows.texts):
            warn("Some clean examples were shortened to fit the prompts that show them.", once=once)
        columns |= {"far": fit.reach.far(first) if fit else False, "shortened": [row in cut for row in rows.texts]}
        columns |= {TERM_PREFIX + name: part for name, part in terms.items()}
        return {name: np.broadcast_to(column, values.shape)[0] for name, column in columns.items()}

    def with_features(self, rows: Rows, scored: Output) -> Output:
        first = with_features(self.featurizers, rows, scored)
        if self.fit and "embedding" in first.features:
            now, then = (one.features["embedding"].shape[-1] for one in (first, self.fit.clean.first))
            if now != then:
                raise InputError(f"The embedder now gives {now} numbers for a text, and gave {then} for the fit.")
        return first

    def read(self, rows: Rows) -> Output:
        """From the texts alone, whatever the first pass needs besides."""
        return self.with_features(rows, self.scorer.read(rows))

    def columns(self, explain: bool) -> list[str]:
        terms = self.fit.corrector.terms if self.fit and explain else []
        return [*COLUMNS, *self.order.columns, *FLAGS, *(TERM_PREFIX + term for term in terms)]

    def prepared(self, examples: Examples) -> Examples:
        """Labelled rows as a fit or a test needs them."""
        return self.order.without_twins(replace(examples, rows=self.conform(examples.rows)), self.method)

    @property
    def rounding(self) -> float:
        """How far the first pass and the features may move between runs, relative to their size."""
        return max(self.scorer.model.rounding, *(featurizer.rounding for featurizer in self.featurizers))

    def distance_from(self, first: Output) -> float:
        """How differently some clean examples are read now than in their `first` pass, relative to its size.

        A name says little about weights, so this is what tells two models apart.
        """
        assert self.examples
        ranked = np.argsort(first.values[0], kind="stable")
        chosen = np.unique(ranked[np.linspace(0, len(ranked) - 1, PROBED_EXAMPLES).astype(int)])
        then, now = first.take(chosen), self.read(Rows.of_texts([self.examples.rows.texts[row] for row in chosen]))
        self.scorer.model.take_shortened()
        if then.vectors.shape != now.vectors.shape:
            return np.inf
        moved = np.linalg.norm(np.nan_to_num(now.vectors) - then.vectors) / (np.linalg.norm(then.vectors) or 1)
        shifts = np.nan_to_num(np.abs(now.values - then.values) / np.ptp(self.prompt.label_range), nan=0.5)
        return float(max(moved, shifts.mean() * self.scorer.reads_first_pass))

    def warn_of_shortening(self) -> None:
        warn_of_shortening(len(self.scorer.model.take_shortened()), self.scorer.model.window)
