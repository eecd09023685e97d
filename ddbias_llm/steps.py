"""A prediction, from rows to a table: the first pass, the features, and the second pass."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ddbias_llm.core.learner import Output
from ddbias_llm.core.two_passes import Fit
from ddbias_llm.data.details import COLUMNS, FLAGS, TERM_PREFIX, warn_of_fit, warn_of_mass, warn_of_shortening
from ddbias_llm.data.examples import Examples
from ddbias_llm.data.rows import Row, Rows, is_blank
from ddbias_llm.data.schema import Schema
from ddbias_llm.errors import warn
from ddbias_llm.features.base import Featurizer, with_features
from ddbias_llm.io.saved import Probe
from ddbias_llm.methods import Method
from ddbias_llm.models.prompts.settings import Resolved
from ddbias_llm.models.scorers import Scorer

CHUNK_ROWS = 4096  # features are kept for this many queries at a time


@dataclass(frozen=True)
class Steps:
    """What a pipeline's arguments came to when it was fitted. Without a `fit`, a prediction is the first pass."""

    parameters: dict[str, Any]  # the arguments, with the prompt's defaults spelled out
    method: Method
    prompt: Resolved
    schema: Schema
    scorer: Scorer
    featurizers: list[Featurizer]
    examples: Examples | None = None
    fit: Fit | None = None

    def details(self, rows: Rows, level: float | None, explain: bool, once: set[str]) -> pd.DataFrame:
        """The `COLUMNS` and `FLAGS` of each row, empty for a blank one; with `explain`, also each term.

        Without a `level`, the intervals are empty.
        """
        present = np.flatnonzero([not is_blank(row) for row in rows.texts])
        chunks = [present[start : start + CHUNK_ROWS] for start in range(0, len(present), CHUNK_ROWS)]
        parts = [pd.DataFrame(self._columns(rows.take(chunk), level, once), chunk, dtype=float) for chunk in chunks]
        names = [*COLUMNS, *FLAGS, *(TERM_PREFIX + term for term in self.terms if explain)]
        table = (pd.concat(parts) if parts else pd.DataFrame()).reindex(range(len(rows)), columns=names)
        if len(rows):
            warn_of_fit(len(self.examples.rows) if self.examples else 0, level, once)
            warn_of_mass(table["numeric_mass"].to_numpy(), once)
        return table

    def _columns(self, rows: Rows, level: float | None, once: set[str]) -> dict[str, Any]:
        first, fit = self.first_pass(rows), self.fit
        terms = fit.corrector.explain(rows.inputs, first) if fit else {}
        values = fit.corrected(first, terms) if fit else first.values
        columns: dict[str, Any] = {
            "first_pass": first.values,
            "correction": values - first.values,
            "prediction": values,
        }
        if level is not None:
            columns["lower"], columns["upper"] = fit.interval(first, values, level) if fit else self.prompt.label_range
        if first.confidence is not None:
            columns["numeric_mass"] = first.confidence
        cut = self.scorer.model.take_shortened()
        if cut - set(rows.texts):
            warn("Some clean examples were shortened to fit the prompts that show them.", once=once)
        columns |= {"far": fit.reach.far(first) if fit else False, "shortened": [row in cut for row in rows.texts]}
        columns |= {TERM_PREFIX + name: part for name, part in terms.items()}
        return {name: np.broadcast_to(column, values.shape)[0] for name, column in columns.items()}

    def first_pass(self, rows: Rows) -> Output:
        """With the features."""
        return with_features(self.featurizers, rows, self.scorer.score(rows))

    def read(self, rows: Rows) -> Output:
        """From the texts alone, whatever the first pass needs besides."""
        return with_features(self.featurizers, rows, self.scorer.read(rows))

    @property
    def terms(self) -> list[str]:
        return self.fit.corrector.terms if self.fit else []

    def probe(self, row: Row) -> Probe:
        output = self.read(Rows.of_texts([row]))
        self.scorer.model.take_shortened()
        rounding = max(self.scorer.model.rounding, *(featurizer.rounding for featurizer in self.featurizers))
        return Probe(output.values, output.vectors, rounding)

    def warn_of_shortening(self) -> None:
        warn_of_shortening(len(self.scorer.model.take_shortened()), self.scorer.model.window)
