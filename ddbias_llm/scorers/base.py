"""What makes a first pass. A `Scorer` turns rows into `Scores`, and the simplest one reads scores that a user has."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol, Self

import numpy as np
import pandas as pd

from ddbias_llm.data.answers import Scale
from ddbias_llm.data.rows import Row, Rows
from ddbias_llm.data.scores import (
    STAND_IN,
    Conversion,
    is_far_off,
    is_mostly_off,
    is_no_score,
    is_off_scale,
    off_scale_warning,
    stand_in_scores,
)
from ddbias_llm.errors import InputError
from ddbias_llm.findings import Diagnostic, about_rows
from ddbias_llm.learner import Array, Output
from ddbias_llm.scorers.prompts import GuessedPrompt, ResolvedPrompt

NUMERIC_MASS = "numeric_mass"  # the note of how much probability a language model gave to the scale's numbers
MOSTLY_OFF_SCALE = "mostly off scale"  # the kind of a diagnostic that only several rows together can show
ANY_VALUE = np.array([-1e150, 1e150])  # A scale that is widened to hold these sets no bounds.


class Scorer(Protocol):
    """Anything that makes a first pass: given scores, a language model, a classification head, or a function."""

    def __call__(self, rows: Rows, /) -> "Scores":
        """Score each row. A row's scores must not depend on the other rows."""


@dataclass(frozen=True)
class Scores:
    """A scorer's answer for some rows.

    States that come at no further cost become features. Their blocks are named "hidden", or as in "hidden: text".
    """

    values: Array  # [rows, outputs], in the labels' units if they have any; NaN for a row that has no answer
    states: Mapping[str, Array] = field(default_factory=dict)  # each [rows, width]
    notes: Mapping[str, Array] = field(default_factory=dict)  # further columns for the results, each [rows]
    shortened: frozenset[Row] = frozenset()  # the texts, of these rows or of examples, that were cut to fit the scorer
    diagnostics: Sequence[Diagnostic] = ()

    @classmethod
    def of_learner(cls, output: Output, rows: Rows) -> Self:
        """Take a learner's output for these rows, as a batch of one."""
        notes = {name: column[0] for name, column in output.notes.items()}
        if output.confidence is not None:
            notes[NUMERIC_MASS] = output.confidence[0]
        states = {name: block[0] for name, block in output.features.items()}
        return cls(output.values.T, states, notes, output.shortened, by_name(output.diagnostics, rows))

    def as_output(self) -> Output:
        """Return them as a second pass takes them: a batch with a problem for each output, all with the same states."""
        features, notes = ({name: array[None] for name, array in own.items()} for own in (self.states, self.notes))
        return Output(self.values.T, features, None, notes, self.shortened, self.diagnostics)


def by_name(diagnostics: Iterable[Diagnostic], rows: Rows) -> list[Diagnostic]:
    """Name the rows that a learner's diagnostics are about. A learner knows a row only by its texts."""
    named = []
    for one in diagnostics:
        texts = set(one.rows)
        names = [name for name, row in zip(rows.names, rows.texts, strict=True) if row in texts]
        named.append(replace(one, rows=tuple(names)))
    return named


@dataclass(frozen=True)
class GivenScores:
    """The scorer of rows that bring their own scores. Where the first judge has none, the further ones stand in.

    A number that `is_no_score` on the scale is missing. The values `seen` in the clean examples widen that scale.
    """

    prompt: ResolvedPrompt
    stand_ins: Sequence[Conversion] = ()
    seen: Array = field(default_factory=lambda: np.zeros(0))  # in the labels' units
    keeps_high_scores: bool = False  # whether a whole score a little above the scale counts, and is not missing

    def __call__(self, rows: Rows, /) -> Scores:
        assert rows.scores is not None
        names, scale = pd.Index(rows.names), self.prompt.scale
        scores, diagnostics = self._on_scale(rows.scores.iloc[:, 0].to_numpy(), names)
        stands_in = np.zeros(len(scores), dtype=bool)
        if (missing := np.isnan(scores)).any():
            others = stand_in_scores(rows.scores, self.stand_ins, self.ends)
            others = others if self.prompt.open_ended else others.clip(scale.low, scale.high)
            stands_in = missing & ~np.isnan(others)
            scores = np.where(stands_in, others, scores)
            words = (
                "The first judge has no score in {rows}, "
                "so the first pass there is the mean of the other judges, on the first one's scale."
            )
            diagnostics += about_rows("stand-in", words, names[stands_in])
        values = self.prompt.in_label_units(scores)[:, None]
        return Scores(values, notes={STAND_IN: stands_in.astype(float)}, diagnostics=diagnostics)

    @property
    def ends(self) -> tuple[float, float]:
        """The ends of the scale in its own units, widened by the values that were `seen`. A guessed scale has none."""
        scale, (least, most) = self.prompt.scale, self.prompt.label_range
        seen = ANY_VALUE if self.prompt.open_ended else self.seen
        unit = (scale.high - scale.low) / (most - least)
        below, above = least - seen.min(initial=least), seen.max(initial=most) - most
        return scale.low - unit * below, scale.high + unit * above

    def _on_scale(self, scores: Array, names: pd.Index) -> tuple[Array, list[Diagnostic]]:
        """Return the scores with NaN for each that is no score, and the diagnostics of those off the scale."""
        if self.prompt.limits:  # An estimate may pass a stated end, but a whole number there is a failed call's code.
            low, high = self.prompt.limits
            is_code = ((scores < low) | (scores > high)) & (scores % 1 == 0)
            words = f"The score in {{rows}} is outside the labels' range of {low:g} to {high:g}, and counts as missing."
            return np.where(is_code, np.nan, scores), about_rows("off scale", words, names[is_code])
        low, high = self.prompt.scale.low, self.prompt.scale.high
        is_lost = is_no_score(scores, *self.ends)
        if self.keeps_high_scores:
            is_lost &= (scores <= 0) | is_far_off(scores, *self.ends)
        # Beyond a guessed scale, nothing tells a score from a failed call's code.
        is_like_code = is_no_score(scores, low, high) & (scores <= 0)
        is_doubtful = self.prompt.open_ended & ~is_lost & (is_like_code | is_far_off(scores, low, high))

        diagnostics = []
        if is_off_scale(scores, low, high):
            diagnostics.append(Diagnostic(MOSTLY_OFF_SCALE, off_scale_warning(low, high)))
        fates = {
            "counts as missing": is_lost,
            "was kept, since that scale is a guess; give scale (--scale)": is_doubtful,
        }
        for fate, which in fates.items():
            if which.any():
                words = f"The score in {{rows}} is off the scale of {low:g} to {high:g}, as {{quote}} is, and {fate}."
                quotes = tuple(f"{score:g}" for score in scores[which])
                diagnostics += about_rows("off scale", words, names[which], quotes=quotes)
        return np.where(is_lost, np.nan, scores), diagnostics


@dataclass(frozen=True)
class GivenClasses:
    """The scorer of rows that bring a judge's answers or probabilities. Where it has none, further judges stand in.

    The rows' scores begin with the probability of each of the `classes`, if they `have_probabilities`. Any other
    column has the position of a judge's answer.
    """

    classes: int
    have_probabilities: bool

    def __call__(self, rows: Rows, /) -> Scores:
        assert rows.scores is not None
        columns = rows.scores.to_numpy(float)
        own, others = np.split(columns, [self.classes if self.have_probabilities else 1], axis=1)
        values = own.copy() if self.have_probabilities else self._shares_of_votes(own)
        is_missing = np.isnan(values[:, 0])
        values[is_missing] = self._shares_of_votes(others[is_missing])
        stands_in = is_missing & ~np.isnan(values[:, 0])
        words = "The first judge has no answer in {rows}, so the first pass there is the vote of the other judges."
        diagnostics = about_rows("stand-in", words, pd.Index(rows.names)[stands_in])
        return Scores(values, notes={STAND_IN: stands_in.astype(float)}, diagnostics=diagnostics)

    def _shares_of_votes(self, answers: Array) -> Array:
        """Return each class's share of the answers [rows, judges], or NaN for a row that has none."""
        votes = (answers[..., None] == np.arange(self.classes)).sum(1)
        totals = votes.sum(1, keepdims=True)
        return np.divide(votes, totals, out=np.full(votes.shape, np.nan), where=totals > 0)


def in_own_units(prompt: ResolvedPrompt, usual: tuple[float, float]) -> ResolvedPrompt:
    """Return the prompt under which scores without a scale are read as they are. Most of them lie within `usual`."""
    return GuessedPrompt(prompt.wording, Scale(*usual, 1), usual)


def read_example_scores(rows: Rows, prompt: ResolvedPrompt, stand_ins: Sequence[Conversion], is_stated: bool) -> Scores:
    """Read the clean examples' scores. Only a scale that `is_stated` sets bounds to them.

    Scores in other units than were named are refused, since all that is said of the judge would then be wrong.
    """
    assert rows.scores is not None
    given = GivenScores(prompt, stand_ins, seen=np.zeros(0) if is_stated else ANY_VALUE)
    if is_mostly_off(rows.scores.iloc[:, 0].to_numpy(), *given.ends):
        raise InputError(off_scale_warning(prompt.scale.low, prompt.scale.high))
    return given(rows)
