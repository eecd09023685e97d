"""DDbias: predict, fit the residuals of the clean examples, and add the two."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, Self

import numpy as np

from ddbias_llm.core.blend import Blend, rivals
from ddbias_llm.core.folds import cross_fit, group_codes
from ddbias_llm.core.intervals import half_width
from ddbias_llm.core.learner import Array, Flags, Indices, Inputs, Learner, Output, SecondPass
from ddbias_llm.core.neighbours import Neighbours
from ddbias_llm.core.prompting import ResidualPrompt
from ddbias_llm.core.solver import ResidualSolver
from ddbias_llm.errors import InputError, check_choice, check_count

# Honest samples often miss the last sixth of a range at either end. Labels that cover less than this much of the rest
# come from one part of the scale, and say nothing about how the first pass should be stretched.
MIN_LABEL_SPAN = 0.7
MAX_EXAMPLES_TO_TRY_PROMPT = 200
CANDIDATES = ("none", "solve", "prompt")


@dataclass(frozen=True)
class Prediction:
    first: Output
    values: Array  # [batch, m]


@dataclass(eq=False)
class DDbias:
    """Corrects `learner` on a batch of independent problems, each with its own clean examples.

    first_pass: "alone" shows the learner no examples. "context" shows the clean ones, and cross-fits their residuals.
        "in_sample" shows them and takes residuals as they come, which suits only a learner that cannot copy labels.
    second_pass: "prompt" asks `residual_learner` (by default `learner`) for the residual, "solve" fits it on the
        learner's features, and "auto" weighs both and no correction by their out-of-sample error.
    neighbours: how many of the nearest clean examples a residual prompt shows, or "all".
    passes: residual prompts in a row, each on what the earlier ones left. The paper's method is one.
    balance_signs: also prompt with the negated residuals, and halve the difference.
    choose_step: scale each residual prompt's answer to fit the clean residuals, in place of adding it whole. The fit
        is out of sample unless the first pass is "in_sample".
    label_range: predictions are clipped to it.

    >>> def doubler(inputs, labels, queries):
    ...     return Output(2 * queries[..., 0], features=queries)
    >>> x = np.linspace(0, 1, 20).reshape(1, 20, 1)
    >>> DDbias(doubler, second_pass="solve").fit(x, x[..., 0] + 1).predict(np.array([[[0.5]]])).values.round(2)
    array([[1.5]])
    """

    learner: Learner
    residual_learner: Learner | None = None
    first_pass: str = "alone"
    second_pass: str = "auto"
    neighbours: int | Literal["all"] = "all"
    passes: int = 1
    balance_signs: bool = False
    choose_step: bool = False
    label_range: tuple[float, float] = (-np.inf, np.inf)
    folds: int = 5
    seed: int = 0

    def fit(self, inputs: Inputs, labels: Array, groups: Indices | None = None, proxy: Array | None = None) -> Self:
        """`inputs` and `labels` are [batch, n]. Rows of one of the `groups` [n] are held out together.

        The effect of a `proxy` [batch, n, p] for the confounder is removed: predictions are for a proxy of zero.
        """
        self._check_options()
        self.inputs_, self.labels_, self.proxy_ = inputs, np.asarray(labels, dtype=float), proxy
        self.groups_ = group_codes(groups, self.labels_.shape[1])
        self.narrow_ = spans_too_little(self.labels_, self.label_range)
        self.first_ = self._first_pass(inputs, held_out=self.first_pass == "context")
        self.second_ = self._fit_second_pass(self.labels_ - self.first_.values)
        vars(self).pop("errors_", None)
        return self

    def predict(self, queries: Inputs) -> Prediction:
        first = self._first_pass(queries)
        residual = self.second_.predict(queries, first)
        return Prediction(first, np.clip(first.values + residual, *self.label_range))

    @cached_property
    def errors_(self) -> Array:
        """Label minus prediction for each clean example, fitted without its group, [batch, n]."""
        return self.labels_ - np.clip(
            self.first_.values + self.second_.held_out + self.proxy_effect_, *self.label_range
        )

    def interval(self, values: Array, level: float) -> tuple[Array, Array]:
        """Bounds around predictions [batch, m] that hold a new clean label with probability `level`."""
        width = half_width(self.errors_, level)[:, None]
        return np.clip(values - width, *self.label_range), np.clip(values + width, *self.label_range)

    def _first_pass(self, queries: Inputs, held_out: bool = False) -> Output:
        inputs, labels = self.inputs_, self.labels_
        if self.first_pass == "alone":
            return self.learner(inputs[:, :0], labels[:, :0], queries)
        if held_out:
            first = cross_fit(self.learner, inputs, labels, self.groups_, self.folds, self.seed)
        else:
            first = self.learner(inputs, labels, queries)
        if self.first_pass == "in_sample" or not self._needs_features:
            return first
        # Features behind different folds' examples are not comparable, so all are taken behind none.
        alone = self.learner(inputs[:, :0], labels[:, :0], queries)
        return replace(first, features=alone.features, views=alone.views)

    def _fit_second_pass(self, residuals: Array) -> SecondPass:
        self.suspect_, self.proxy_effect_ = np.zeros(residuals.shape, dtype=bool), np.zeros_like(residuals)
        self.weights_ = {name: np.full(len(residuals), float(name == self.second_pass)) for name in CANDIDATES}
        if not self._needs_features:
            return self._prompt(residuals)
        if self.first_.features is None:
            raise InputError("This learner gives no features; use second_pass='prompt' with neighbours='all'.")
        solver = ResidualSolver(self.first_, residuals, self.groups_, fix_slope=self.narrow_, proxy=self.proxy_)
        self.suspect_, self.proxy_effect_, residuals = solver.suspect, solver.effect, residuals - solver.effect
        if self.second_pass != "auto":
            return solver if self.second_pass == "solve" else self._prompt(solver.winsorised)
        candidates: dict[str, tuple[SecondPass, Array]] = {"solve": (solver, np.ones(len(residuals)))}
        if residuals.shape[1] <= MAX_EXAMPLES_TO_TRY_PROMPT:
            # A residual prompt is dear, and does about as well as the mean of the neighbours that it shows.
            neighbours = Neighbours(self.first_, self.groups_, 8 if self.neighbours == "all" else self.neighbours)
            promising = rivals(neighbours.mean(solver.winsorised), solver.held_out, residuals)
            if promising.any():
                candidates["prompt"] = self._prompt(solver.winsorised), promising
        blend = Blend(candidates, residuals, self.groups_)
        self.weights_ |= blend.weights
        return blend

    def _prompt(self, residuals: Array) -> ResidualPrompt:
        return ResidualPrompt(
            self.residual_learner or self.learner,
            self.inputs_,
            residuals,
            self.groups_,
            neighbours=None if self.neighbours == "all" else Neighbours(self.first_, self.groups_, self.neighbours),
            passes=self.passes,
            balance_signs=self.balance_signs,
            choose_step=self.choose_step,
            in_sample=self.first_pass == "in_sample",
            folds=self.folds,
            seed=self.seed,
        )

    @property
    def _needs_features(self) -> bool:
        return self.second_pass != "prompt" or self.neighbours != "all" or self.proxy_ is not None

    def _check_options(self) -> None:
        check_choice("first_pass", self.first_pass, ("alone", "context", "in_sample"))
        check_choice("second_pass", self.second_pass, ("auto", "prompt", "solve"))
        check_count("passes", self.passes)
        if self.neighbours != "all":
            check_count("neighbours", self.neighbours)


def spans_too_little(labels: Array, label_range: tuple[float, float]) -> Flags:
    """Whether each problem's labels come from only one part of the range, [batch]."""
    low, high = label_range
    if not np.isfinite(high - low):
        return np.zeros(len(labels), dtype=bool)
    low, high = low + (high - low) / 6, high - (high - low) / 6
    return np.ptp(np.clip(labels, low, high), axis=1) < MIN_LABEL_SPAN * (high - low)
