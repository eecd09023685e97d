"""A reader and, once fitted, its correction: the state behind a pipeline, and the warnings that it gives."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd

from ddbias_llm.core import DDbias, Learner, Output, Prediction
from ddbias_llm.core.geometry import Geometry
from ddbias_llm.core.intervals import examples_needed
from ddbias_llm.core.learner import Array
from ddbias_llm.errors import InputError, warn
from ddbias_llm.examples import Examples
from ddbias_llm.inputs import as_inputs, as_numbers, as_rows, is_blank, name_rows
from ddbias_llm.lm.reader import Reader
from ddbias_llm.lm.wording import Row

COLUMNS = ["first_pass", "correction", "prediction", "lower", "upper", "numeric_mass"]
DEFAULT_NEIGHBOURS = 8
CHUNK_ROWS = 4096  # features are kept for this many queries at a time
LOW_NUMERIC_MASS = 0.05


def new_core(
    learner: Learner,
    residual_learner: Learner | None,
    label_range: tuple[float, float],
    neighbours: int | Literal["all"] = DEFAULT_NEIGHBOURS,
    **options: Any,
) -> DDbias:
    """DDbias as the pipeline sets it up for a language model."""
    options |= {"neighbours": neighbours, "may_prompt": residual_learner is not None, "balance_signs": True}
    return DDbias(learner, residual_learner, label_range=label_range, **options)


def fit_core(
    learner: Learner,
    residual_learner: Learner | None,
    examples: Examples,
    label_range: tuple[float, float],
    **options: Any,
) -> DDbias:
    proxy, scores = (None if part is None else part[None] for part in (examples.proxy, examples.scores))
    core = new_core(learner, residual_learner, label_range, **options)
    return core.fit(as_inputs(examples.rows), examples.labels[None], examples.groups, proxy, scores=scores)


class Predictor:
    """`said` holds the warnings that are given only once, and is shared with the pipeline's other predictors."""

    def __init__(self, reader: Reader, said: set[str]) -> None:
        self.reader, self._said = reader, said
        self.fields, self.label_range = reader.prompt.wording.fields, reader.prompt.label_range
        self.core: DDbias | None = None

    def fit(self, examples: Examples, **options: Any) -> None:
        self.examples = examples
        self.core = fit_core(self.reader, self.reader.residuals, examples, self.label_range, **options)
        self._warn_of_labels(self.core)
        self._warn_of_mass(self.core.first_)
        self.warn_of_shortening()

    def restore(self, examples: Examples, state: dict[str, Any], **options: Any) -> None:
        self.examples = examples
        self.core = new_core(self.reader, self.reader.residuals, self.label_range, **options)
        self.core.restore(as_inputs(examples.rows), examples.labels[None], examples.groups, state)

    def details(self, items: pd.Series, scores: pd.Series | None, level: float | None) -> pd.DataFrame:
        """The `COLUMNS` and `far` for each item, empty for a blank one. Without a `level`, so are the intervals."""
        rows = as_rows(items, self.fields)
        blank = np.array([is_blank(row) for row in rows], dtype=bool)
        present = np.flatnonzero(~blank)
        given = self.given_scores(None if scores is None else scores.iloc[present])
        if blank.any():
            warn(f"The text is empty in {name_rows(items.index[blank])}, so the prediction there is empty.")
        if self.core is None and rows:
            warn("No clean examples were given, so nothing was corrected: this is the first pass.", once=self._said)
        elif level is not None and rows and len(self.examples.rows) < examples_needed(level):
            warn(
                f"A {level * 100:g}% interval needs at least {examples_needed(level)} clean examples and there are "
                f"{len(self.examples.rows)}, so the interval is the whole scale."
            )
        table = np.full((len(rows), len(COLUMNS) + 1), np.nan)
        for part, result in self.predictions([rows[index] for index in present], given):
            table[present[part]] = self._columns(result, level)
        details = pd.DataFrame(table[:, :-1], index=items.index, columns=COLUMNS).assign(far=table[:, -1] == 1)
        # One query in n + 1 is further out than any clean example by chance alone.
        if self.core and details["far"].sum() > 2 * len(rows) / (len(self.examples.rows) + 1):
            warn(
                f"The text is far from every clean example in {name_rows(items.index[details['far']])}, so the "
                "correction and the interval there are guesses. flag_far (--flag-far) marks such rows."
            )
        return details

    def predictions(self, rows: Sequence[Row], scores: Array | None) -> Iterator[tuple[slice, Prediction]]:
        for start in range(0, len(rows), CHUNK_ROWS):
            part = slice(start, start + CHUNK_ROWS)
            if self.core is None:
                first = self.alone(rows[part])
                result = Prediction(first, first.values)
            else:
                result = self.core.predict(as_inputs(rows[part]), scores=None if scores is None else scores[None, part])
            self._warn_of_mass(result.first)
            yield part, result
        self.warn_of_shortening()

    def alone(self, rows: Sequence[Row]) -> Output:
        return self.reader(as_inputs([]), np.zeros((1, 0)), as_inputs(rows))

    def given_scores(self, scores: pd.Series | None) -> Array | None:
        if self.reader.scored and scores is None:
            raise InputError(
                "This pipeline was fitted with scores, so it needs them here too: scores (--score-column)."
            )
        if scores is not None and not self.reader.scored:
            raise InputError("scores (--score-column) need a pipeline that was fitted with the clean examples' scores.")
        return None if scores is None else self.reader.prompt.in_label_units(as_numbers(scores, "score"))

    def _columns(self, result: Prediction, level: float | None) -> Array:
        first, values, core = result.first, result.values, self.core
        bounds: Any = (np.nan, np.nan)
        if level is not None:
            bounds = core.interval(values, level) if core else self.label_range
        far = Geometry(core.first_).far(core.first_, core.groups_, first) if core else False
        mass = np.nan if first.confidence is None else first.confidence
        return np.concatenate(np.broadcast_arrays(first.values, values - first.values, values, *bounds, mass, far)).T

    def _warn_of_labels(self, core: DDbias) -> None:
        labels, (low, high) = self.examples.labels, self.label_range
        if self.examples.groups.min() == self.examples.groups.max():
            warn("The clean examples are all one text or one group, so the correction cannot be checked on any other.")
        if core.narrow_[0]:
            warn(
                f"The clean labels span only {labels.min():g} to {labels.max():g} of the range {low:g} to {high:g}. "
                "The first pass's slope is kept, and predictions and intervals for texts that belong elsewhere on the "
                "scale cannot be trusted. Add examples from there, or narrow the range."
            )
        if suspects := [self.examples.names[index] for index in np.flatnonzero(core.suspect_[0])]:
            warn(f"The other examples contradict the label in {name_rows(suspects)}; check it.")

    def _warn_of_mass(self, first: Output) -> None:
        if first.confidence is not None and (mass := first.confidence.mean()) < LOW_NUMERIC_MASS:
            warn(
                f"The model puts only {mass:.1%} of its probability on the scale's numbers (numeric_mass), so its "
                "first pass may mean little. End the template where a number is the natural next word.",
                once=self._said,
                topic="numeric mass",
            )

    def warn_of_shortening(self) -> None:
        if count := len(self.reader.take_shortened()):
            assert self.reader.numbers is not None
            warn(
                f"{count} {'row was' if count == 1 else 'rows were'} too long for the model's "
                f"{self.reader.numbers.model.window} tokens, so the longest field was shortened at its end."
            )
