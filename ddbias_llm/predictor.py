"""A reader and, once fitted, its correction: the state behind a pipeline."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd

from ddbias_llm.core import DDbias, Learner, Output
from ddbias_llm.core.geometry import Reach
from ddbias_llm.core.learner import Array
from ddbias_llm.data.details import Remarks, warn_of_mass, warn_of_shortening
from ddbias_llm.data.examples import Confounded, Examples
from ddbias_llm.data.rows import as_inputs, as_numbers, as_rows, is_blank, name_rows
from ddbias_llm.errors import InputError, warn
from ddbias_llm.features.confounded import learn_guide
from ddbias_llm.models.prompts.wording import Row
from ddbias_llm.models.scorers import Reader, read_alone

COLUMNS = ["first_pass", "correction", "prediction", "lower", "upper", "numeric_mass"]
FLAGS = ["far", "shortened"]
DEFAULT_NEIGHBOURS = 8
CHUNK_ROWS = 4096  # features are kept for this many queries at a time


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
    guide: Array | None = None,
    **options: Any,
) -> DDbias:
    proxy, scores = (None if part is None else part[None] for part in (examples.proxy, examples.scores))
    core = new_core(learner, residual_learner, label_range, **options)
    return core.fit(as_inputs(examples.rows), examples.labels[None], examples.groups, proxy, scores=scores, guide=guide)


class Predictor:
    """`said` holds the warnings that are given only once, and is shared with the pipeline's other predictors."""

    def __init__(self, reader: Reader, said: set[str]) -> None:
        self.reader, self.said = reader, said
        self.fields, self.label_range = reader.prompt.wording.fields, reader.prompt.label_range
        self.core: DDbias | None = None

    def fit(self, examples: Examples, confounded: Confounded | None, **options: Any) -> None:
        self.examples = examples
        guide = confounded and learn_guide(read_alone(self.reader, confounded.rows), confounded.labels[None])
        self.core = fit_core(self.reader, self.reader.residuals, examples, self.label_range, guide, **options)
        self._warn_of_labels(self.core)
        if self.core.first_.confidence is not None:
            warn_of_mass(self.core.first_.confidence.mean(), self.said)
        self.warn_of_shortening()

    def restore(self, examples: Examples, state: dict[str, Any], **options: Any) -> None:
        self.examples = examples
        self.core = new_core(self.reader, self.reader.residuals, self.label_range, **options)
        self.core.restore(as_inputs(examples.rows), examples.labels[None], examples.groups, state)

    def details(self, items: pd.Series, scores: pd.Series | None, level: float | None) -> pd.DataFrame:
        """The `COLUMNS` and `FLAGS` for each item, empty for a blank one. Without a `level`, so are the intervals."""
        rows = as_rows(items, self.fields)
        present = np.flatnonzero([not is_blank(row) for row in rows])
        given = self.given_scores(None if scores is None else scores.iloc[present])
        table = np.full((len(rows), len(COLUMNS) + len(FLAGS)), np.nan)
        for start in range(0, len(present), CHUNK_ROWS):
            part = slice(start, start + CHUNK_ROWS)
            chunk = [rows[index] for index in present[part]]
            table[present[part]] = self._columns(chunk, None if given is None else given[None, part], level)
        return as_details(table, items.index)

    def probe(self, row: Row) -> Output:
        """How the model reads a row, by which another model can be told from it."""
        output = read_alone(self.reader, [row])
        self.reader.take_shortened()
        return output

    def given_scores(self, scores: pd.Series | None) -> Array | None:
        if self.reader.scored and scores is None:
            raise InputError(
                "This pipeline was fitted with scores, so it needs them here too: scores (--score-column)."
            )
        if scores is not None and not self.reader.scored:
            raise InputError("scores (--score-column) need a pipeline that was fitted with the clean examples' scores.")
        return None if scores is None else self.reader.prompt.in_label_units(as_numbers(scores, "score"))

    def _columns(self, rows: Sequence[Row], scores: Array | None, level: float | None) -> Array:
        core = self.core
        if core:
            result = core.predict(as_inputs(rows), scores=scores)
            first, values = result.first, result.values
        else:
            first = read_alone(self.reader, rows)
            values = first.values
        bounds: Any = (np.nan, np.nan)
        if level is not None:
            bounds = core.interval(values, level) if core else self.label_range
        mass = np.nan if first.confidence is None else first.confidence
        cut = self.reader.take_shortened()
        if cut - set(rows):
            warn("Some clean examples were shortened to fit the prompts that show them.", once=self.said)
        flags = self._reach.far(first) if core else False, [[row in cut for row in rows]]
        return np.concatenate(np.broadcast_arrays(first.values, values - first.values, values, *bounds, mass, *flags)).T

    @cached_property
    def _reach(self) -> Reach:
        assert self.core is not None
        return Reach(self.core.first_, self.core.groups_)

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

    def warn_of_shortening(self) -> None:
        warn_of_shortening(self.reader, len(self.reader.take_shortened()))

    def remarks(self, level: float | None) -> Remarks:
        return Remarks(self.reader, len(self.examples.rows) if self.core else 0, level, self.said)


def as_details(table: Array, index: pd.Index) -> pd.DataFrame:
    names = [*COLUMNS, *FLAGS]
    details = pd.DataFrame(table.reshape(-1, len(names)), index=index, columns=names)
    return details.assign(**{flag: details[flag] == 1 for flag in FLAGS})
