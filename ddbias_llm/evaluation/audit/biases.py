"""How much a judge overrates each kind of row: least squares on its errors in the labelled rows.

Terms go together, as when one system writes all the long answers. So the plainest bias is named first, and another
only if it still shows beside those. Its effect remains the plain contrast over the whole sheet.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import stdtr, stdtrit

from ddbias_llm.core.learner import Array, Indices
from ddbias_llm.evaluation.audit.judged import Judged
from ddbias_llm.evaluation.audit.terms import Term

# How the chance of a false finding is shared out among the families that a sheet has, and evenly within each.
SHARES = {"length": 4, "position": 2, "system": 3, "covariate": 3, "style": 1}
FALSE_FINDINGS = 0.5  # of 1 - level, for all terms together
MIN_ROWS = 2  # on either side of a contrast
MIN_FREEDOM = 3
MAX_ROWS = 10_000  # of more, a sample is taken


class _Estimate(NamedTuple):
    value: float = np.nan
    error: float = np.nan
    freedom: int = 1

    @property
    def p_value(self) -> float:
        return float(np.nan_to_num(2 * stdtr(self.freedom, -abs(self.value) / self.error), nan=1))


def biases_table(terms: Sequence[Term], judged: Judged, level: float, places: int) -> pd.DataFrame:
    """Sentences have so many decimal `places`."""
    rows = np.random.default_rng(0).permutation(judged.compared)[:MAX_ROWS]
    tests = _Tests(terms, rows, judged.errors[rows], judged.groups[rows])
    found, records = tests.found(level), {}
    for number, term in enumerate(terms):
        effect, error, freedom = tests.contrast(number, found)
        lower, upper = effect + stdtrit(freedom, [(1 - level) / 2, (1 + level) / 2]) * error
        shown = number in found and lower * upper > 0
        explained = bool(set(found) - {number}) and tests.own(number, found).p_value > 1 - level
        sentence = _sentence(term, effect, lower, upper, shown, explained, places)
        records[term.name] = effect, lower, upper, shown, sentence
    table = pd.DataFrame(records.values(), list(records), ["effect", "lower", "upper", "found", "sentence"])
    return table.astype({"found": bool}).rename_axis("term").sort_values("found", ascending=False, kind="stable")


def _sentence(term: Term, effect: float, lower: float, upper: float, found: bool, explained: bool, places: int) -> str:
    if np.isnan(effect):
        return f"There are too few labels to tell how the judge treats {term.phrase}."
    if lower <= 0 <= upper:
        return f"No bias shows for {term.phrase}: {effect:+z.{places}f} ({lower:z.{places}f} to {upper:z.{places}f})."
    verb, (least, most) = "overrate" if effect > 0 else "underrate", sorted([abs(lower), abs(upper)])
    size = f"{term.phrase} by {abs(effect):.{places}f} ({least:.{places}f} to {most:.{places}f})"
    if found:
        return f"The judge {verb}s {size}."
    doubt = "a bias that was found may explain that" if explained else "among so many terms that could be chance"
    return f"The judge may {verb} {size}, but {doubt}."


class _Tests:
    """Terms are known by their number."""

    def __init__(self, terms: Sequence[Term], labelled: Indices, errors: Array, groups: Indices) -> None:
        self._terms, self._errors, self._groups = terms, errors, pd.factorize(groups)[0]
        rows = len(terms[0].values) if terms else 0
        sample = np.random.default_rng(0).permutation(rows)[:MAX_ROWS]
        self._seen, self._all = (
            np.array([np.ones(len(own)), *(term.values[own] / term.span for term in terms)]).T
            for own in (labelled, sample)
        )

    def found(self, level: float) -> list[int]:
        """Forward selection with Bonferroni's limits, style last; then without what later terms have explained."""
        sizes = Counter(term.family for term in self._terms)
        budget = FALSE_FINDINGS * (1 - level) / max(sum(SHARES[family] for family in sizes), 1)
        limits = [budget * SHARES[term.family] / sizes[term.family] for term in self._terms]
        found: list[int] = []
        for late in (False, True):
            waiting = [number for number, term in enumerate(self._terms) if (term.family == "style") == late]
            while odds := {n: self.own(n, found).p_value / limits[n] for n in waiting if n not in found}:
                if odds[best := min(odds, key=odds.__getitem__)] > 1:
                    break
                found.append(best)
        for number in list(found):
            if self.own(number, found).p_value > 1 - level:
                found.remove(number)
        return found

    def own(self, number: int, found: list[int]) -> _Estimate:
        """Its slope beside the terms that were found."""
        columns = self._columns(number, found)
        return self._estimate(number, columns, np.eye(len(columns))[self._place(number)])

    def contrast(self, number: int, found: list[int]) -> _Estimate:
        """Its slope alone over all rows. The other terms' part in that is known better than the labels show it."""
        columns = self._columns(number, found)
        alone = columns[: self._place(number) + 1]
        weights = np.linalg.lstsq(self._all[:, alone], self._all[:, columns])[0][-1]
        return self._estimate(number, columns, weights)

    def _place(self, number: int) -> int:
        """Among its columns. A pair's position is the intercept."""
        return int(self._terms[number].family != "position")

    def _columns(self, number: int, found: list[int]) -> list[int]:
        """The intercept, the term, and those of the others that leave it room."""
        columns = [0, number + 1][: self._place(number) + 1]
        for other in found:
            if np.linalg.matrix_rank(self._seen[:, [*columns, other + 1]]) > len(columns):
                columns.append(other + 1)
        return columns

    def _estimate(self, number: int, columns: list[int], weights: Array) -> _Estimate:
        """Of a weighted sum of the coefficients, with the larger of its classical and its robust standard error."""
        design, values = self._seen[:, columns], self._seen[:, number + 1]
        freedom = min(len(design) - len(columns), self._groups.max(initial=0))
        unusual = len(values) - np.unique(values, return_counts=True)[1].max(initial=0)
        if freedom < MIN_FREEDOM or (self._place(number) and unusual < MIN_ROWS):
            return _Estimate()
        inverse = np.linalg.pinv(design)
        influence, residuals = weights @ inverse, self._errors - design @ (inverse @ self._errors)
        left_out = residuals / (1 - np.einsum("ij,ji->i", design, inverse)).clip(min=0.1)
        classical = influence @ influence * (residuals @ residuals) / (len(design) - len(columns))
        robust = (np.bincount(self._groups, influence * left_out) ** 2).sum()
        error = np.sqrt(max(classical, robust)) + 1e-9 * (np.abs(self._errors).max() or 1)
        return _Estimate(float(influence @ self._errors), float(error), int(freedom))
