"""A language model with its prompt and, once fitted, its correction: the state behind a pipeline."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd

from ddbias_llm.core import DDbias, Learner, Output, Prediction
from ddbias_llm.core.intervals import examples_needed
from ddbias_llm.errors import warn
from ddbias_llm.examples import Examples
from ddbias_llm.inputs import as_inputs, as_rows, is_blank, name_rows
from ddbias_llm.lm.wording import Row

if TYPE_CHECKING:
    from ddbias_llm.lm.learner import NumberLearner

COLUMNS = ["first_pass", "correction", "prediction", "lower", "upper", "numeric_mass"]
DEFAULT_NEIGHBOURS = 8
CHUNK_ROWS = 4096  # features are kept for this many queries at a time
LOW_NUMERIC_MASS = 0.05


def fit_core(
    learner: Learner,
    residual_learner: Learner,
    examples: Examples,
    label_range: tuple[float, float],
    neighbours: int | Literal["all"] = DEFAULT_NEIGHBOURS,
    **options: Any,
) -> DDbias:
    """DDbias as the pipeline sets it up for a language model."""
    core = DDbias(
        learner, residual_learner, neighbours=neighbours, balance_signs=True, label_range=label_range, **options
    )
    proxy = None if examples.proxy is None else examples.proxy[None]
    return core.fit(as_inputs(examples.rows), examples.labels[None], examples.groups, proxy)


class Predictor:
    """`said` holds the warnings that are given only once, and is shared with the pipeline's other predictors."""

    def __init__(self, learner: "NumberLearner", said: set[str]) -> None:
        self.learner, self._said = learner, said
        self.residual_learner = learner.for_residuals()
        self.core: DDbias | None = None

    @property
    def fields(self) -> Sequence[str]:
        return self.learner.encoder.wording.fields

    def fit(self, examples: Examples, **options: Any) -> None:
        self.examples = examples
        self.core = fit_core(self.learner, self.residual_learner, examples, self.learner.label_range, **options)
        self._warn_of_labels(self.core)
        self._warn_of_mass(self.core.first_)
        self._warn_of_shortening(examples.rows)

    def details(self, items: pd.Series, level: float | None) -> pd.DataFrame:
        """The `COLUMNS` for each item, empty for a blank one. Without a `level` the intervals stay empty too."""
        rows = as_rows(items, self.fields)
        blank = np.array([is_blank(row) for row in rows], dtype=bool)
        if blank.any():
            warn(f"The text is empty in {name_rows(items.index[blank])}, so the prediction there is empty.")
        if self.core is None and rows:
            warn("No clean examples were given, so nothing was corrected: this is the first pass.", once=self._said)
        elif level is not None and rows and len(self.examples.rows) < examples_needed(level):
            warn(
                f"A {level * 100:g}% interval needs at least {examples_needed(level)} clean examples and there are "
                f"{len(self.examples.rows)}, so the interval is the whole scale."
            )
        table = np.full((len(rows), len(COLUMNS)), np.nan)
        present = np.flatnonzero(~blank)
        for start in range(0, len(present), CHUNK_ROWS):
            chunk = present[start : start + CHUNK_ROWS]
            table[chunk] = self._predict([rows[index] for index in chunk], level)
        self._warn_of_shortening(rows)
        return pd.DataFrame(table, index=items.index, columns=COLUMNS)

    def _predict(self, rows: list[Row], level: float | None) -> Any:
        queries = as_inputs(rows)
        bounds: Any = (np.nan, np.nan) if level is None else self.learner.label_range
        if self.core is None:
            first = self.learner(queries[:, :0], np.zeros((1, 0)), queries)
            result = Prediction(first, first.values)
        else:
            result = self.core.predict(queries)
            bounds = bounds if level is None else self.core.interval(result.values, level)
        self._warn_of_mass(result.first)
        first, values = result.first, result.values
        columns = np.broadcast_arrays(
            first.values, values - first.values, values, *bounds, np.asarray(first.confidence)
        )
        return np.concatenate(columns).T

    def _warn_of_labels(self, core: DDbias) -> None:
        labels, (low, high) = self.examples.labels, self.learner.label_range
        if self.examples.groups.min() == self.examples.groups.max():
            warn("The clean examples are all one text or one group, so the correction cannot be checked on any other.")
        if core.narrow_[0]:
            warn(
                f"The clean labels span only {labels.min():g} to {labels.max():g} of the range {low:g} to {high:g}. "
                "The first pass's slope is kept, and predictions and intervals for texts that belong elsewhere on the "
                "scale cannot be trusted. Add examples from there, or narrow the range."
            )
        if suspects := [self.examples.names[index] for index in np.flatnonzero(core.suspect_[0])]:
            warn(
                f"The other examples contradict the label in {name_rows(suspects)}; it was given less weight. Check it."
            )

    def _warn_of_mass(self, first: Output) -> None:
        if (mass := np.mean(np.asarray(first.confidence))) < LOW_NUMERIC_MASS:
            warn(
                f"The model puts only {mass:.1%} of its probability on the scale's numbers (numeric_mass), so its "
                "first pass may mean little. End the template where a number is the natural next word.",
                once=self._said,
                topic="numeric mass",
            )

    def _warn_of_shortening(self, rows: list[Row]) -> None:
        encoders = self.learner.encoder, self.residual_learner.reader.encoder
        shortened = set().union(*(encoder.shortened for encoder in encoders))
        # Residual prompts are built at prediction time, so clean examples may be among those cut.
        if count := sum(row in shortened for row in rows) + len(shortened.difference(rows)):
            warn(
                f"{count} {'row was' if count == 1 else 'rows were'} too long for the model's "
                f"{self.learner.model.window} tokens, so the longest field was shortened at its end."
            )
        for encoder in encoders:
            encoder.shortened.clear()
