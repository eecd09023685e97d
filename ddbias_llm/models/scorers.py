"""The first passes. Each kind is a `Scorer`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ddbias_llm.core.folds import cross_fit
from ddbias_llm.core.learner import Array, Output
from ddbias_llm.data.examples import Examples
from ddbias_llm.data.off_scale import is_off_scale, off_scale_warning
from ddbias_llm.data.rows import Rows, name_rows
from ddbias_llm.data.stand_ins import STAND_IN, Conversion, stand_in_scores
from ddbias_llm.errors import warn
from ddbias_llm.models.language_model import LanguageModel
from ddbias_llm.models.prompts.settings import ResolvedPrompt

FIRST_PASSES = ("alone", "context")
MOST_BEYOND = 0.5  # of the scale's span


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

    A number may lie a little beyond the scale and the values `seen` in the clean examples, as an estimate can. One
    that lies further off is a code such as -1, or on another scale.
    """

    prompt: ResolvedPrompt
    seen: Array  # in the labels' units
    stand_ins: Sequence[Conversion] = ()

    def score(self, rows: Rows) -> Output:
        """Return the first judge's scores. Where one is missing the further judges stand in, and a note says so."""
        assert rows.scores is not None
        scores, scale = self._on_scale(rows.scores.iloc[:, 0]), self.prompt.scale
        stands_in = np.zeros(len(scores), dtype=bool)
        if (missing := np.isnan(scores)).any():
            others = stand_in_scores(rows.scores, self.stand_ins).clip(scale.low, scale.high)
            stands_in = missing & ~np.isnan(others)
            scores = np.where(stands_in, others, scores)
        if stands_in.any():
            warn(
                f"The first judge has no score in {name_rows(rows.scores.index[stands_in])}, "
                "so the first pass there is the mean of the other judges, on the first one's scale."
            )
        return Output(self.prompt.in_label_units(scores)[None], notes={STAND_IN: stands_in.astype(float)[None]})

    def read(self, rows: Rows) -> Output:
        return (self.model if self.model.gives_states else LanguageModel()).read(rows)

    def _on_scale(self, given: pd.Series) -> Array:
        scores, known = given.to_numpy(), np.r_[self.prompt.label_range, self.seen]
        if is_off_scale(scores, self.prompt.scale.low, self.prompt.scale.high):
            warn(off_scale_warning(self.prompt.scale.low, self.prompt.scale.high))
        values = self.prompt.in_label_units(scores)
        beyond = np.fmax(known.min() - values, values - known.max()) / np.ptp(known)
        lost = beyond >= MOST_BEYOND
        for fate, rows in {"counts as missing": lost, "was kept": ~lost & (beyond > 0) & (scores % 1 == 0)}.items():
            if rows.any():
                warn(
                    f"The score in {name_rows(given.index[rows])} is off the scale of {self.prompt.scale.low:g} to "
                    f"{self.prompt.scale.high:g}, as {scores[rows][0]:g} is, and {fate}; correct it, or the scale."
                )
        return np.where(lost, np.nan, scores)
