"""The table of results, and the warnings about what is in it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import pandas as pd

from ddbias_llm.core.intervals import examples_needed
from ddbias_llm.core.learner import Array, Flags
from ddbias_llm.core.two_passes import Fit
from ddbias_llm.data.rows import MAX_PROMPT_TOKENS, NAMED_ROWS, name_rows
from ddbias_llm.errors import warn

COLUMNS = ["first_pass", "correction", "prediction", "lower", "upper", "numeric_mass"]
FLAGS = ["far", "shortened"]
TERM_PREFIX = "correction_"  # of the column of each term
LOW_NUMERIC_MASS = 0.05
MANY_FAR = 0.2  # a few texts in a hundred are far by chance alone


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
