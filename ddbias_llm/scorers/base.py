"""The first passes. Each kind is a `Scorer`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ddbias_llm.data.examples import Examples
from ddbias_llm.data.rows import Rows, name_rows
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
from ddbias_llm.errors import InputError, warn
from ddbias_llm.learner import Array, Output, cross_fit
from ddbias_llm.scorers.language_model import LanguageModel
from ddbias_llm.scorers.prompts import ResolvedPrompt

FIRST_PASSES = ("alone", "context")


@dataclass
class Scorer(ABC):
    """Rows to values in the labels' units, with a confidence and hidden states where they come at no cost.

    The value of a row that has no answer is NaN.
    """

    model: LanguageModel

    @abstractmethod
    def score(self, rows: Rows) -> Output: ...

    def score_clean(self, examples: Examples) -> Output:
        """Without the sight of a row's own label."""
        return self.score(examples.rows)

    def read(self, rows: Rows) -> Output:
        """From the texts alone, for rows of which only the features are wanted."""
        return self.model.read(rows)

    @property
    def reads_first_pass(self) -> bool:
        """Whether the values of `read` are those of `score`."""
        return False


class Alone(Scorer):
    """The model's answer, behind no examples."""

    def score(self, rows: Rows) -> Output:
        return self.model.answer(rows)

    @property
    def reads_first_pass(self) -> bool:
        return not self.model.has_costly_replies


@dataclass
class InContext(Scorer):
    """The model's answer behind the clean examples, whose own answers are cross-fitted."""

    shown: Examples
    seed: int

    def score(self, rows: Rows) -> Output:
        return self.model.learn(self.shown.rows.inputs, self.shown.labels[None], rows.inputs)

    def score_clean(self, examples: Examples) -> Output:
        return cross_fit(self.model.learn, examples.rows.inputs, examples.labels[None], examples.groups, self.seed)


@dataclass
class GivenScores(Scorer):
    """Scores that the user already has. A model, if there is one, serves the second pass alone.

    A number that `is_no_score` on the scale is missing. The values `seen` in the clean examples widen that scale.
    """

    prompt: ResolvedPrompt
    seen: Array  # in the labels' units
    stand_ins: Sequence[Conversion] = ()
    may_be_guessed: bool = False  # of the scale of a fit in format 3 or earlier, which does not record that

    def score(self, rows: Rows) -> Output:
        """Return the first judge's scores. Where one is missing the further judges stand in, and a note says so."""
        assert rows.scores is not None
        scores, scale = self._on_scale(rows.scores.iloc[:, 0]), self.prompt.scale
        stands_in = np.zeros(len(scores), dtype=bool)
        if (missing := np.isnan(scores)).any():
            others = stand_in_scores(rows.scores, self.stand_ins, self._ends)
            others = others if self.prompt.open_ended else others.clip(scale.low, scale.high)
            stands_in = missing & ~np.isnan(others)
            scores = np.where(stands_in, others, scores)
        if stands_in.any():
            warn(
                f"The first judge has no score in {name_rows(rows.scores.index[stands_in])}, "
                "so the first pass there is the mean of the other judges, on the first one's scale."
            )
        return Output(self.prompt.in_label_units(scores)[None], notes={STAND_IN: stands_in.astype(float)[None]})

    def score_clean(self, examples: Examples) -> Output:
        """Refuse scores in other units than were named, since all that is said of the judge would then be wrong."""
        assert examples.rows.scores is not None
        if is_mostly_off(examples.rows.scores.iloc[:, 0].to_numpy(), *self._ends):
            raise InputError(off_scale_warning(self.prompt.scale.low, self.prompt.scale.high))
        return self.score(examples.rows)

    def read(self, rows: Rows) -> Output:
        return (self.model if self.model.gives_states else LanguageModel()).read(rows)

    @property
    def _ends(self) -> tuple[float, float]:
        """The ends of the scale in its own units, widened by the values that were `seen`."""
        scale, (least, most) = self.prompt.scale, self.prompt.label_range
        unit = (scale.high - scale.low) / (most - least)
        below, above = least - self.seen.min(initial=least), self.seen.max(initial=most) - most
        return scale.low - unit * below, scale.high + unit * above

    def _on_scale(self, given: pd.Series) -> Array:
        scores, scale = given.to_numpy(), self.prompt.scale
        if is_off_scale(scores, scale.low, scale.high):
            warn(off_scale_warning(scale.low, scale.high))
        lost = is_no_score(scores, *self._ends)
        if self.may_be_guessed:
            lost &= (scores <= 0) | is_far_off(scores, *self._ends)
        # Beyond a guessed scale, nothing tells a score from a failed call's code.
        like_code = is_no_score(scores, scale.low, scale.high) & (scores <= 0)
        kept = self.prompt.open_ended & ~lost & (like_code | is_far_off(scores, scale.low, scale.high))
        fates = {"counts as missing": lost, "was kept, since that scale is a guess; give scale (--scale)": kept}
        for fate, rows in fates.items():
            if rows.any():
                warn(
                    f"The score in {name_rows(given.index[rows])} is off the scale of {scale.low:g} to {scale.high:g}, "
                    f"as {scores[rows][0]:g} is, and {fate}."
                )
        return np.where(lost, np.nan, scores)
