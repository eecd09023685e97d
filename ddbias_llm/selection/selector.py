"""Choosing a set of rows in which the features are independent of a proxy for the confounder.

Independence is a property of the set, so rows are added one at a time, each chosen to keep the set closest to the
product of the pool's two marginals (kernel herding). Every prefix of the ranking is then balanced too.
"""

from dataclasses import dataclass

import numpy as np
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import Ridge, RidgeCV
from sklearn.model_selection import KFold

from ddbias_llm.core.learner import Array, Indices
from ddbias_llm.errors import warn

SAMPLE_ROWS = 4000  # on which reductions and penalties are fitted
LANDMARKS = 128
FEATURE_MARGIN_WEIGHT = 0.3
PROXY_MARGIN_WEIGHT = 4.0
MAX_DEPENDENCE = 0.2
MIN_SPREAD = 0.35


@dataclass(frozen=True)
class Selection:
    """`indices` are positions in the pool, best first.

    Dependence is the correlation, from 0 to 1, between the proxy and what the features predict of it out of sample:
    in the whole pool before, and in the chosen rows after. What that prediction misses, it cannot show.
    """

    indices: Indices
    dependence_before: float
    dependence_after: float


def select(features: Array, proxy: Array, k: int, seed: int) -> Selection:
    """`features` [rows, d] and the encoded `proxy` [rows, p] are finite."""
    features, proxy = _unit(features), _unit(proxy)
    basis = _with_curves(features, seed)
    propensity, predictable = _by_predictability(_cross_fitted(basis, proxy, seed), proxy)
    before = max(_correlation(propensity, predictable), 0.0)
    indices = _herd(basis, proxy, (propensity * predictable).sum(1), k)
    after = abs(_correlation(propensity[indices], predictable[indices]))
    spread = np.sqrt(propensity[indices].var(0).sum() / max(propensity.var(0).sum(), 1e-30))
    if before > MAX_DEPENDENCE and (after > MAX_DEPENDENCE or spread < MIN_SPREAD):
        problem = (
            f"their dependence is still {after:.2f}" if after > MAX_DEPENDENCE else "they cover only a corner of it"
        )
        warn(
            f"This pool cannot give {k} rows whose features are independent of the proxy: {problem}. Too few rows go "
            "against the pattern. Choose fewer, add such rows, or adjust for the proxy when fitting."
        )
    return Selection(indices, before, after)


def _herd(features: Array, proxy: Array, agreement: Array, k: int) -> Indices:
    """Greedily minimise the set's squared covariance with the proxy, and the squared drift of its two means.

    The one direction that best predicts the proxy would drown among the features, so its covariance, the sum of the
    rows' `agreement`, counts again. A row is not charged for its own share of that, which would crowd the set into
    the middle of the pool.
    """

    def kernel(by_features: Array, by_proxy: Array) -> Array:
        return by_features * by_proxy + FEATURE_MARGIN_WEIGHT * by_features + PROXY_MARGIN_WEIGHT * by_proxy

    cost = kernel(np.einsum("ij,ij->i", features, features), np.einsum("ij,ij->i", proxy, proxy)).astype(float)
    chosen = np.empty(k, dtype=int)
    for rank in range(k):
        chosen[rank] = best = cost.argmin()
        cost += 2 * kernel(features @ features[best], proxy @ proxy[best])
        cost += agreement * agreement[best]
        cost[best] = np.inf
    return chosen


def _cross_fitted(basis: Array, proxy: Array, seed: int) -> Array:
    """What the features predict of each row's proxy, from a ridge regression on the other rows."""
    sample = np.random.default_rng(seed).permutation(len(basis))[:SAMPLE_ROWS]
    penalty = RidgeCV(np.logspace(-2, 3, 11)).fit(basis[sample].astype(float), proxy[sample]).alpha_
    predicted = np.empty_like(proxy)
    for rest, held in KFold(min(5, len(basis)), shuffle=True, random_state=seed).split(basis):
        ridge = Ridge(penalty, fit_intercept=False).fit(basis[rest], proxy[rest])
        predicted[held] = ridge.predict(basis[held]).reshape(len(held), -1)
    return predicted


def _by_predictability(propensity: Array, proxy: Array) -> tuple[Array, Array]:
    """Both, with each direction weighted by how much of it is predicted.

    Of a proxy with many levels the features often predict one contrast, whose dependence the others would dilute.
    """
    _, spreads, directions = np.linalg.svd(propensity - propensity.mean(0), full_matrices=False)
    weights = directions.T * spreads / max(spreads[0], 1e-30)
    return _unit(propensity @ weights), _unit(proxy @ weights)


def _with_curves(points: Array, seed: int) -> Array:
    """The points beside their RBF features, in equal parts."""
    curves = Nystroem(gamma=0.5, n_components=min(LANDMARKS, len(points)), random_state=seed).fit_transform(points)
    return np.hstack([points, _unit(curves)]) / np.float32(np.sqrt(2))


def _unit(points: Array) -> Array:
    """Centred, with a total variance of one."""
    points = (points - points.mean(0, dtype=float).astype(points.dtype)).astype(np.float32, copy=False)
    points /= max(np.sqrt(np.einsum("ij,ij->i", points, points).mean()), 1e-12)
    return points


def _correlation(first: Array, second: Array) -> float:
    return float((_unit(first) * _unit(second)).sum(1).mean())
