"""The first passes. Each kind is a `Scorer`, and `make_scorer` chooses among them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from ddbias_llm.core.folds import cross_fit
from ddbias_llm.core.learner import Output
from ddbias_llm.data.examples import Examples
from ddbias_llm.data.rows import Rows, name_rows
from ddbias_llm.errors import warn
from ddbias_llm.models.language_model import LanguageModel
from ddbias_llm.models.prompts.settings import Resolved

FIRST_PASSES = ("alone", "context")


@dataclass
class Scorer(ABC):
    """Rows to values in the labels' units, with a confidence and hidden states where they come at no cost."""

    model: LanguageModel

    @abstractmethod
    def score(self, rows: Rows) -> Output: ...

    def score_clean(self, examples: Examples) -> Output:
        """Without the sight of a row's own label."""
        return self.score(examples.rows)

    def read(self, rows: Rows) -> Output:
        """From the texts alone, for rows of which only the features are wanted."""
        return self.model.read(rows)


class Alone(Scorer):
    """The model's answer, behind no examples."""

    def score(self, rows: Rows) -> Output:
        return self.model.read(rows)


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
    """Scores that the user already has. A model, if there is one, serves the second pass alone."""

    prompt: Resolved

    def score(self, rows: Rows) -> Output:
        """The first judge's, and where that is missing the mean of the others."""
        assert rows.scores is not None
        first = rows.scores.iloc[:, 0].to_numpy()
        if len(missing := np.flatnonzero(np.isnan(first))):
            first = np.where(
                np.isnan(first), rows.scores.mean(axis=1).clip(self.prompt.scale.low, self.prompt.scale.high), first
            )
            warn(
                f"The first judge has no score in {name_rows([rows.names[row] for row in missing])}, "
                "so the first pass there is the mean of the other judges."
            )
        return Output(self.prompt.in_label_units(first)[None])

    def read(self, rows: Rows) -> Output:
        return (self.model if self.model.gives_states else LanguageModel()).read(rows)


def make_scorer(
    model: LanguageModel, prompt: Resolved, examples: Examples | None, *, scored: bool, first_pass: str, seed: int
) -> Scorer:
    if scored:
        return GivenScores(model, prompt)
    return InContext(model, examples, seed) if examples and first_pass == "context" else Alone(model)
