"""DDbias: predict, fit the residuals of the clean examples, and add the two."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import numpy as np

from ddbias_llm.core.correctors.blend import MEDIAN_PRIOR, blend, held_out_median, rivals
from ddbias_llm.core.correctors.neighbours import Neighbours
from ddbias_llm.core.correctors.prompt import ResidualPrompt
from ddbias_llm.core.correctors.solver import Solution, solve
from ddbias_llm.core.folds import cross_fit, group_codes
from ddbias_llm.core.intervals import half_width
from ddbias_llm.core.kernels import Kernels
from ddbias_llm.core.learner import Array, Flags, Indices, Inputs, Learner, Output
from ddbias_llm.errors import InputError, check_choice, check_count

# Honest samples often miss the last sixth of a range at either end. Labels that cover less than this much of the rest
# come from one part of the scale, and say nothing about how the first pass should be stretched.
MIN_LABEL_SPAN = 0.7
MAX_EXAMPLES_TO_TRY_PROMPT = 200
MIN_GROUPS_FOR_MEDIAN = 40  # on fewer, noisy labels let it win by chance
CANDIDATES = ("none", "solve", "prompt", "median")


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
        learner's features, and "auto" weighs both, no correction and the labels' median by their out-of-sample error.
    neighbours: how many of the nearest clean examples a residual prompt shows, or "all".
    may_prompt: whether "auto" may try the residual prompt.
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
    may_prompt: bool = True
    passes: int = 1
    balance_signs: bool = False
    choose_step: bool = False
    label_range: tuple[float, float] = (-np.inf, np.inf)
    folds: int = 5
    seed: int = 0
    _solution: Solution | None = field(default=None, init=False, repr=False)
    _prompt: ResidualPrompt | None = field(default=None, init=False, repr=False)
    _held_out: Array | None = field(default=None, init=False, repr=False)

    def fit(
        self,
        inputs: Inputs,
        labels: Array,
        groups: Indices | None = None,
        proxy: Array | None = None,
        *,
        scores: Array | None = None,
        guide: Array | None = None,
    ) -> Self:
        """`inputs` and `labels` are [batch, n]. Rows of one of the `groups` [n] are held out together.

        The effect of a `proxy` [batch, n, p] for the confounder is removed: predictions are for a proxy of zero.
        `scores` [batch, n] take the place of the first pass's values. A `guide` comes from `learn_guide`.
        """
        self._take(inputs, labels, groups)
        self.guide_ = guide
        self.narrow_ = spans_too_little(self.labels_, self.label_range)
        self.first_ = self._first_pass(inputs, scores, held_out=self.first_pass == "context")
        self._fit_second_pass(self.labels_ - self.first_.values, proxy)
        return self

    def predict(self, queries: Inputs, *, scores: Array | None = None) -> Prediction:
        first = self._first_pass(queries, scores)
        residual = np.zeros(first.values.shape)
        if self._solution and self.weights_["solve"].any():
            residual += self.weights_["solve"][:, None] * self._solution.predict(self._kernels, first)
        if self._prompt and self.weights_["prompt"].any():
            residual += self.weights_["prompt"][:, None] * self._prompt.predict(queries, first)
        if self.weights_["median"].any():
            median = np.median(self.labels_ - self.proxy_effect_, axis=1, keepdims=True)
            residual += self.weights_["median"][:, None] * (median - first.values)
        return Prediction(first, np.clip(first.values + residual, *self.label_range))

    @property
    def errors_(self) -> Array:
        """Label minus prediction for each clean example, fitted without its group, [batch, n]."""
        if self._held_out is None:  # put off until now, since for a residual prompt it is dear
            assert self._prompt is not None
            self._held_out = self._prompt.held_out
        return self.labels_ - np.clip(self.first_.values + self._held_out + self.proxy_effect_, *self.label_range)

    @property
    def suspect_(self) -> Flags:
        """Labels that the other examples contradict, [batch, n]."""
        return self._solution.suspect if self._solution else np.zeros(self.labels_.shape, dtype=bool)

    @property
    def proxy_effect_(self) -> Array:
        return self._solution.effect if self._solution else np.zeros(self.labels_.shape)

    def interval(self, values: Array, level: float) -> tuple[Array, Array]:
        """Bounds around predictions [batch, m] that hold a new clean label with probability `level`."""
        width = half_width(self.errors_, level)[:, None]
        return np.clip(values - width, *self.label_range), np.clip(values + width, *self.label_range)

    def state(self) -> dict[str, Any]:
        """The arrays from which `restore` rebuilds a fit that has features, without calling a learner."""
        self.errors_  # noqa: B018
        return {
            "first_pass": self.first_.values,
            "features": self.first_.features,
            "views": np.array(self.first_.views, dtype=int),
            "narrow": self.narrow_,
            "held_out": self._held_out,
            **({} if self.guide_ is None else {"guide": self.guide_}),
            **{f"weights.{name}": weight for name, weight in self.weights_.items()},
            **{f"solution.{name}": part for name, part in (self._solution._asdict() if self._solution else {}).items()},
        }

    def restore(self, inputs: Inputs, labels: Array, groups: Indices | None, state: Mapping[str, Any]) -> Self:
        self._take(inputs, labels, groups)
        self.narrow_, self._held_out, self.guide_ = state["narrow"], state["held_out"], state.get("guide")
        self.first_ = Output(state["first_pass"], state["features"], tuple(state["views"]))
        self.weights_ = {name: state[f"weights.{name}"] for name in CANDIDATES}
        self._kernels = Kernels(self.first_, self.narrow_, self.guide_)
        self._solution = Solution(*(state[f"solution.{name}"] for name in Solution._fields))
        self._prompt = self._residual_prompt(self._targets(self._solution)) if self.weights_["prompt"].any() else None
        return self

    def _take(self, inputs: Inputs, labels: Array, groups: Indices | None) -> None:
        self._check_options()
        self.inputs_, self.labels_ = inputs, np.asarray(labels, dtype=float)
        self.groups_ = group_codes(groups, self.labels_.shape[1])
        self._solution = self._prompt = self._held_out = None

    def _first_pass(self, queries: Inputs, scores: Array | None, held_out: bool = False) -> Output:
        inputs, labels = self.inputs_, self.labels_
        if self.first_pass == "in_sample":
            first = self.learner(inputs, labels, queries)
        else:
            first = self.learner(inputs[:, :0], labels[:, :0], queries)
        if self.first_pass == "context":
            # Features behind different folds' examples are not comparable, so those taken behind none are kept.
            if held_out:
                shown = cross_fit(self.learner, inputs, labels, self.groups_, self.folds, self.seed)
            else:
                shown = self.learner(inputs, labels, queries)
            first = replace(first, values=shown.values, confidence=shown.confidence)
        return first if scores is None else replace(first, values=scores, confidence=None)

    def _fit_second_pass(self, residuals: Array, proxy: Array | None) -> None:
        self.weights_ = {name: np.full(len(residuals), float(name == self.second_pass)) for name in CANDIDATES}
        needs_features = self.second_pass != "prompt" or self.neighbours != "all" or proxy is not None
        if self.first_.features is None or (self.first_pass == "in_sample" and not needs_features):
            if needs_features:
                raise InputError("This learner gives no features; use second_pass='prompt' with neighbours='all'.")
            self._prompt = self._residual_prompt(residuals)
            return
        self._kernels = Kernels(self.first_, self.narrow_, self.guide_)
        self._solution = solution = solve(self._kernels, self.first_, residuals, self.groups_, proxy)
        if self.second_pass == "solve":
            self._held_out = solution.held_out
        elif self.second_pass == "prompt":
            self._prompt = self._residual_prompt(self._targets(solution))
        else:
            # A proxy's effect is removed in sample, which would flatter the prompt's held-out errors.
            self._weigh_candidates(solution, residuals - solution.effect, self.may_prompt and proxy is None)

    def _weigh_candidates(self, solution: Solution, residuals: Array, may_prompt: bool) -> None:
        candidates: dict[str, tuple[Array, Array]] = {"solve": (solution.held_out, np.ones(len(residuals)))}
        if self.groups_.max() + 1 >= MIN_GROUPS_FOR_MEDIAN:
            # Labels from one part of the scale are close to their median, whatever the model knows.
            median = held_out_median(self.first_.values + residuals, self.groups_)
            candidates["median"] = median - self.first_.values, MEDIAN_PRIOR * ~self.narrow_
        if may_prompt and residuals.shape[1] <= MAX_EXAMPLES_TO_TRY_PROMPT:
            # A residual prompt is dear, and does about as well as the mean of the neighbours that it shows.
            neighbours = Neighbours(self.first_, self.groups_, 8 if self.neighbours == "all" else self.neighbours)
            promising = rivals(neighbours.mean(solution.winsorised), solution.held_out, residuals)
            if promising.any():
                self._prompt = self._residual_prompt(self._targets(solution))
                candidates["prompt"] = self._prompt.held_out, promising.astype(float)
        weights, self._held_out = blend(candidates, residuals, self.groups_)
        self.weights_ |= weights

    def _targets(self, solution: Solution) -> Array:
        """What a residual prompt shows. With all examples it is the paper's form, and outliers stay as they are."""
        return self.labels_ - self.first_.values - solution.effect if self.neighbours == "all" else solution.winsorised

    def _residual_prompt(self, residuals: Array) -> ResidualPrompt:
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
