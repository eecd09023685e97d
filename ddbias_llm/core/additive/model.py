"""A fitted sum of terms. It predicts from its own fields alone, so that no later tuning changes a saved fit."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self, get_args

import numpy as np

from ddbias_llm.core.additive.bases import Basis, effect
from ddbias_llm.core.additive.links import Link
from ddbias_llm.core.additive.terms import Term, first_pass_blocks
from ddbias_llm.core.learner import Array

_PARTS = {kind.__name__: kind for kind in (*get_args(Basis), *get_args(Link))}  # saved fits use these names


@dataclass(frozen=True)
class AdditiveModel:
    terms: list[Term]
    coefficients: list[Array]
    link: Link
    deviation: float  # of a new latent label around its prediction
    no_bias: float = 0.0  # the weight of no correction
    applied: float = 1.0  # the share of the correction that is made; 1 where `no_bias` is already in the coefficients

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([*(term.name for term in self.terms), "curve"]))

    def explain(self, first_pass: Array, features: Mapping[str, Array]) -> dict[str, Array]:
        """Return each term's part of the correction, in the labels' units."""
        latent = self.link.latent(first_pass)
        blocks = {**features, **first_pass_blocks(latent)}
        parts = {name: np.zeros(len(latent)) for name in self.names}
        for term, coefficients in zip(self.terms, self.coefficients, strict=True):
            parts[term.name] += effect(term.basis, blocks[term.block], coefficients)

        # The link bends the sum, and every term is bent alike. What it does to the first pass alone is a curve.
        total = sum(parts.values())
        without_terms = self.link.expected(latent, self.deviation)
        with_terms = self.link.expected(latent + total, self.deviation)
        bend = np.divide(with_terms - without_terms, total, out=np.ones(len(latent)), where=np.abs(total) > 1e-12)
        parts = {name: bend * part for name, part in parts.items()}
        parts["curve"] += without_terms - first_pass
        return {name: self.applied * part for name, part in parts.items()}

    def state(self) -> dict[str, Any]:
        """Return what is saved, as arrays and plain values under flat names."""
        state: dict[str, Any] = {
            "terms": [term[:2] for term in self.terms],
            "deviation": self.deviation,
            "no_bias": self.no_bias,
            "applied": self.applied,
        }
        for number, (term, coefficients) in enumerate(zip(self.terms, self.coefficients, strict=True)):
            state |= {f"coefficients.{number}": coefficients, **_flattened(term.basis, f"basis.{number}")}
        return state | _flattened(self.link, "link")

    @classmethod
    def restored(cls, state: Mapping[str, Any]) -> Self:
        terms = [Term(name, block, _rebuilt(state, f"basis.{n}")) for n, (name, block) in enumerate(state["terms"])]
        if not all(isinstance(term.name, str) for term in terms):
            raise ValueError("a term has no name")
        coefficients = [state[f"coefficients.{number}"] for number in range(len(terms))]
        return cls(
            terms,
            coefficients,
            _rebuilt(state, "link"),
            float(state["deviation"]),
            float(state["no_bias"]),
            float(state["applied"]),
        )


def _flattened(part: Basis | Link, prefix: str) -> dict[str, Any]:
    """Return a part's class and fields under a prefix. Numbers become arrays too, since JSON has no infinity."""
    return {prefix: type(part).__name__} | {f"{prefix}.{name}": np.asarray(value) for name, value in vars(part).items()}


def _rebuilt(state: Mapping[str, Any], prefix: str) -> Any:
    kind = _PARTS[state[prefix]]
    return kind(*(state[f"{prefix}.{field.name}"][()] for field in fields(kind)))
