"""A second pass for pairs, whose correction changes its sign when the two sides are exchanged."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from ddbias_llm.core.clean_set import CleanSet
from ddbias_llm.core.correctors.base import Corrector, Explanation, State
from ddbias_llm.core.learner import Array, Flags, Inputs, Output


@dataclass(eq=False)
class Mirrored(Corrector):
    """This is for features that are one side's less the other's.

    The `inner` corrector sees each clean pair once, since both orders would count its label twice. It sees the pairs
    that are `backward` turned round: which those are must follow from a pair's sides alone, and not from its label.
    Then a clean set with the winner always first teaches as much as any.
    """

    inner: Corrector
    exchange: Callable[[Inputs], Inputs]
    backward: Callable[[Inputs], Flags]

    def fit(self, clean: CleanSet) -> Self:
        self.inner.fit(self._turned(clean, self.backward(clean.inputs)))
        return self

    def restore(self, clean: CleanSet, state: State) -> Self:
        # A fit from before format 4 does not record them, but has the texts from which they follow.
        backward = state["backward"] if "backward" in state else self.backward(clean.inputs)
        self.inner.restore(self._turned(clean, backward), state)
        return self

    def explain(self, queries: Inputs, first: Output) -> Explanation:
        given = self.inner.explain(queries, first)
        exchanged = self.inner.explain(self.exchange(queries), self._mirrored(first, -np.ones(first.values.shape)))
        terms = {name: (given.terms[name] - exchanged.terms[name]) / 2 for name in given.terms}
        return Explanation(terms, given.shortened | exchanged.shortened)

    def state(self) -> State:
        return {**self.inner.state(), "backward": self._signs < 0}

    @property
    def terms(self) -> list[str]:
        return self.inner.terms

    @property
    def held_out(self) -> Array:
        return self._signs * self.inner.held_out

    @property
    def weights(self) -> Mapping[str, Array]:
        return self.inner.weights

    @property
    def suspect(self) -> Flags:
        return self.inner.suspect

    @property
    def shortened(self) -> frozenset[Any]:
        return self.inner.shortened

    @property
    def proxy_effect(self) -> Array:
        return self._signs * self.inner.proxy_effect

    def _turned(self, clean: CleanSet, backward: Flags) -> CleanSet:
        """Return the clean set with its backward pairs turned round, and remember which those are."""
        self._middle = sum(clean.label_range) / 2
        self._signs = np.where(backward, -1.0, 1.0)
        low, high = clean.label_range
        labels = np.where(backward, np.interp(clean.labels, [low, high], [high, low]), clean.labels)
        turned = CleanSet.of(
            np.where(backward, self.exchange(clean.inputs), clean.inputs),
            self._mirrored(clean.first, self._signs),
            labels,
            clean.groups,
            clean.label_range,
            None if clean.proxy is None else self._signs[..., None] * clean.proxy,
            clean.copies,
        )
        self.clean = replace(clean, narrow=turned.narrow)
        return replace(turned, open_ended=clean.open_ended)

    def _mirrored(self, first: Output, signs: Array) -> Output:
        """Mirror the first pass and the features of the rows whose sign is -1."""
        features = {name: block * signs[..., None].astype(block.dtype) for name, block in first.features.items()}
        return Output(self._middle + signs * (first.values - self._middle), features)
