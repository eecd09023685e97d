"""Least squares of the label on some columns, from predictions for all rows and labels for a few (PPI++)."""

import numpy as np
from scipy import stats

from ddbias_llm.core.learner import Array, Indices

TINY = 1e-10


def powered_regression(
    design: Array, predictions: Array, labelled: Indices, labels: Array, groups: Indices, strata: Indices, level: float
) -> tuple[Array, Array, Array]:
    """The population's coefficients, and their lower and upper bounds, each [p].

    `design` [N, p] has full rank. `predictions` [N] are held-out ones at the `labelled` rows [n], which were drawn at
    random within `strata` [N]; those of one of the `groups` [n] may be correlated.

    A coefficient is that of the labels, plus a share of what the predictions' coefficient on all rows differs from
    theirs on the labelled rows. Each takes the share that makes it most precise. A coefficient that the labelled rows
    cannot determine is that of the predictions, and has infinite bounds.
    """
    basis, triangle = np.linalg.qr(design)  # so that no tolerance depends on the columns' units
    inverse, weights = np.linalg.inv(triangle), _weights(labelled, strata)
    root = np.sqrt(weights)[:, None]
    left, sizes, right = np.linalg.svd(root * basis[labelled], full_matrices=False)
    left, sizes, right = (part[..., sizes**2 > TINY] for part in (left, sizes, right.T))
    seen = ((inverse @ right) ** 2).sum(1) > (1 - TINY) * (inverse**2).sum(1)

    everywhere, sampled = basis @ inverse.T, left / sizes @ (inverse @ right).T  # each row's part in each coefficient
    known = root * np.c_[labels, predictions[labelled]]
    residuals, (of_labels, of_predictions) = known - left @ (left.T @ known), known.T @ sampled
    unlabelled = np.delete(everywhere * (predictions - basis @ (basis.T @ predictions))[:, None], labelled, axis=0)

    groups = np.unique(groups, return_inverse=True)[1]
    enlarged = _undo_leverage(sampled, left, groups)
    own = _totals(enlarged * residuals[:, :1], groups)
    borrowed = _totals(enlarged * residuals[:, 1:] * (1 - 1 / root**2), groups)
    rest = (unlabelled**2).sum(0)
    cost = (borrowed**2).sum(0) + rest
    share = np.divide((own * borrowed).sum(0), cost, out=np.zeros_like(cost), where=cost > 0).clip(0, 1)
    share[~seen] = 1

    coefficients = of_labels + share * (predictions @ everywhere - of_predictions)
    spread = np.sqrt(((own - share * borrowed) ** 2).sum(0) + share**2 * rest)
    parts = _totals((root * sampled) ** 2, groups)[:, seen]
    freedom = np.zeros(len(seen))
    freedom[seen] = parts.sum(0) ** 3 / (parts**2).sum(0) / ((root * enlarged[:, seen]) ** 2).sum(0)
    margins = np.where(freedom > 0.5, stats.t.ppf((1 + level) / 2, freedom.clip(0.5)) * spread, np.inf)
    return coefficients, coefficients - margins, coefficients + margins


def _weights(labelled: Indices, strata: Indices) -> Array:
    """How many rows each labelled one stands for."""
    _, strata, rows = np.unique(strata, return_inverse=True, return_counts=True)
    drawn = np.bincount(strata[labelled], minlength=len(rows))
    return (rows / drawn)[strata[labelled]] if drawn.all() else np.full(len(labelled), len(strata) / len(labelled))


def _undo_leverage(parts: Array, basis: Array, groups: Indices) -> Array:
    """Enlarge each group's parts by as much as the fit shrinks its residuals: Bell and McCaffrey's CR2."""
    enlarged = parts.copy()
    for rows in np.split(np.argsort(groups), np.bincount(groups).cumsum()[:-1]):
        axes, sizes, _ = np.linalg.svd(basis[rows], full_matrices=False)
        enlarged[rows] += axes * ((1 - sizes**2).clip(TINY) ** -0.5 - 1) @ (axes.T @ parts[rows])
    return enlarged


def _totals(values: Array, groups: Indices) -> Array:
    return np.column_stack([np.bincount(groups, column) for column in values.T])
