"""The residual prompt: the learner is shown the clean examples with their residuals in place of their labels.

`ResidualPrompt` asks the learner, and `Neighbours` chooses the examples that each query is shown.
"""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Literal, Self

import numpy as np

from ddbias_llm.correction.clean_set import CleanSet, Geometry
from ddbias_llm.correction.two_passes import Corrector, Explanation
from ddbias_llm.findings import Diagnostic
from ddbias_llm.learner import Array, Indices, Inputs, Learner, Output, cross_fit

MAX_EXAMPLES_TO_TRY = 200
TRIAL_NEIGHBOURS = 8  # So many stand in for a prompt that shows all the examples.
RIVAL_STANDARD_ERRORS = 2  # With a margin of one, most prompts that pass are lucky, and lose on new texts.


@dataclass(eq=False)
class ResidualPrompt(Corrector):
    """The paper's second pass.

    neighbours: how many of the nearest clean examples a prompt shows. With "all", the paper's form, outliers among the
        residuals stay as they are.
    passes: prompts in a row, each on what the earlier ones left. The paper's method is one.
    balance_signs: also prompt with the negated residuals, and halve the difference.
    choose_step: scale each prompt's answer to fit the clean residuals, in place of adding it whole.
    in_sample: between passes, predict the clean examples from a prompt that shows them. That suits only a learner
        that cannot copy labels.
    """

    name = "prompt"

    learner: Learner
    _: KW_ONLY
    neighbours: int | Literal["all"] = "all"
    passes: int = 1
    balance_signs: bool = False
    choose_step: bool = False
    in_sample: bool = False
    seed: int = 0
    _held_out: dict[int, Output] = field(default_factory=dict, init=False)  # of each pass, once it has been needed

    def fit(self, clean: CleanSet) -> Self:
        self.clean = clean
        inputs, residuals = clean.inputs, clean.residuals
        self._neighbours = None
        if self.neighbours != "all":
            self._neighbours = Neighbours(clean.first, clean.groups, self.neighbours)
            residuals = _bounded(clean)
        self._targets: list[Array] = []
        self._steps: list[Array] = []
        self._held_out = {}
        for index in range(self.passes):
            self._targets.append(residuals)
            step: Array = np.ones((len(residuals), 1))
            if self.choose_step or index + 1 < self.passes:
                fitted = self._ask(inputs, residuals, inputs).values if self.in_sample else self._held_out_of(index)
                step = _best_step(fitted, residuals) if self.choose_step else step
                residuals = residuals - step * fitted
            self._steps.append(step)
        return self

    def prior(self, clean: CleanSet, rival: Array) -> Array:
        """Return 1 for each problem in which a prompt is worth trying, and 0 for the others.

        A prompt is costly, and does about as well as the mean of the neighbours that it shows. So it is tried only
        where that mean clearly beats both the rival and no correction. It is not tried with a proxy, whose effect is
        removed in sample and would flatter it, nor on rows that are only numbers, which are better fitted than read.
        """
        features = clean.first.features
        only_numbers = "fields" in features and not features["content"].any()
        if clean.proxy is not None or only_numbers or len(clean.groups) > MAX_EXAMPLES_TO_TRY:
            return np.zeros(len(rival))
        count = TRIAL_NEIGHBOURS if self.neighbours == "all" else self.neighbours
        errors = np.abs(clean.residuals - Neighbours(clean.first, clean.groups, count).mean(_bounded(clean)))
        gains = np.abs([clean.residuals - rival, clean.residuals]) - errors
        margins = RIVAL_STANDARD_ERRORS * gains.std(-1) / np.sqrt(len(clean.groups)) + 1e-12
        return (gains.mean(-1) > margins).all(0).astype(float)

    @property
    def held_out(self) -> Array:
        return np.sum([step * self._held_out_of(index) for index, step in enumerate(self._steps)], axis=0)

    @property
    def shortened(self) -> frozenset[Any]:
        return frozenset[Any]().union(*(output.shortened for output in self._held_out.values()))

    @property
    def diagnostics(self) -> Sequence[Diagnostic]:
        return [one for output in self._held_out.values() for one in output.diagnostics]

    def explain(self, queries: Inputs, first: Output) -> Explanation:
        shown = self._neighbours.of(first) if self._neighbours else None
        total = np.zeros(first.values.shape)
        shortened: frozenset[Any] = frozenset()
        diagnostics: list[Diagnostic] = []
        for residuals, step in zip(self._targets, self._steps, strict=True):
            if not step.any():
                continue
            if shown is None:
                answers = self._ask(self.clean.inputs, residuals, queries)
            else:
                answers = self._ask_each(shown, residuals, queries)
            total += step * answers.values
            shortened |= answers.shortened
            diagnostics += answers.diagnostics
        return Explanation({self.name: total}, shortened, diagnostics)

    def _held_out_of(self, index: int) -> Array:
        """Return one pass's answer for each clean example, from a prompt that lacks its group."""
        if index not in self._held_out:
            inputs, residuals = self.clean.inputs, self._targets[index]
            if self._neighbours:
                self._held_out[index] = self._ask_each(self._neighbours.held_out, residuals, inputs)
            else:
                self._held_out[index] = cross_fit(self._ask, inputs, residuals, self.clean.groups, self.seed)
        return self._held_out[index].values

    def _ask_each(self, shown: Indices, residuals: Array, queries: Inputs) -> Output:
        """Ask one prompt for each query, with the examples that are `shown` to it, [batch, m, count]."""
        batch, m, count = shown.shape
        problem, query = np.divmod(np.arange(batch * m)[:, None], m)
        rows = shown.reshape(batch * m, count).copy()  # Torch cannot index with a reversed view.
        output = self._ask(self.clean.inputs[problem, rows], residuals[problem, rows], queries[problem, query])
        return replace(output, values=output.values.reshape(batch, m))

    def _ask(self, inputs: Inputs, residuals: Array, queries: Inputs) -> Output:
        """Ask one prompt for each problem, with all these examples."""
        if not residuals.shape[1]:
            return Output(np.zeros(queries.shape[:2]))
        given = self.learner(inputs, residuals, queries)
        if not self.balance_signs:
            return Output(given.values, shortened=given.shortened, diagnostics=given.diagnostics)
        negated = self.learner(inputs, -residuals, queries)
        return Output(
            (given.values - negated.values) / 2,
            shortened=given.shortened | negated.shortened,
            diagnostics=[*given.diagnostics, *negated.diagnostics],
        )


def _bounded(clean: CleanSet) -> Array:
    """Return the residuals with their outliers pulled in, if a solver has looked for those."""
    return clean.residuals if clean.bounded is None else clean.bounded


def _best_step(fitted: Array, residuals: Array) -> Array:
    """Return the least-squares multiple of a pass's answers, between none and all of them, [batch, 1]."""
    power = (fitted**2).sum(1, keepdims=True)
    return np.clip((fitted * residuals).sum(1, keepdims=True) / np.maximum(power, 1e-300), 0, 1)


# Which clean examples a query is shown.

LATER_VIEW_SHARE = 0.15  # of a distance, for all views but the first together
TIE = 1e-9  # the share by which equal distances may differ


class Neighbours:
    """Each clean example has a neighbourhood, with itself last. A query takes the one that is nearest on average.

    Its own neighbours would be slightly better, but this way there are at most n contexts, however many queries.
    """

    def __init__(self, clean: Output, groups: Indices, count: int) -> None:
        self._geometry = Geometry(clean)
        between = self._distances(clean)  # [batch, n, n]
        self._around = _nearest_last(between, count)
        self._members = np.zeros_like(between)  # [batch, example, neighbourhood]
        np.put_along_axis(self._members.mT, self._around, 1, axis=-1)

        # Each clean example gets a neighbourhood by the same rule as a query, as if its group were not there.
        in_other_group = groups[:, None] != groups
        barred = np.where(in_other_group, 0, np.inf)
        usable_members = (in_other_group @ self._members).clip(min=1)
        mean_distances = (between * in_other_group) @ self._members / usable_members
        centre = (mean_distances + barred).argmin(-1)
        from_centre = np.take_along_axis(between, centre[..., None], axis=1) + barred
        outside_largest_group = len(groups) - np.bincount(groups).max()
        self.held_out = _nearest_last(from_centre, min(count, outside_largest_group))

    def of(self, queries: Output) -> Indices:
        """Return the examples that each query is shown, as an array [batch, m, count]."""
        distances = self._distances(queries)
        totals = distances @ self._members
        # Neighbourhoods with the same members tie, and the one whose last example is nearest wins.
        is_nearest = totals <= totals.min(-1, keepdims=True) * (1 + TIE)
        centre = np.where(is_nearest, distances, np.inf).argmin(-1)
        return np.take_along_axis(self._around, centre[..., None], axis=1)

    def mean(self, residuals: Array) -> Array:
        """Return the mean residual around each clean example, without its group, as an array [batch, n]."""
        shown = np.take_along_axis(residuals[:, None], self.held_out, axis=-1)
        return shown.sum(-1) / max(shown.shape[-1], 1)

    def _distances(self, output: Output) -> Array:
        first, *later = self._geometry.distances(output)
        return (1 - LATER_VIEW_SHARE) * first + LATER_VIEW_SHARE * np.mean(later, axis=0) if later else first


def _nearest_last(distances: Array, count: int) -> Indices:
    return np.argsort(distances, axis=-1, kind="stable")[..., :count][..., ::-1]
