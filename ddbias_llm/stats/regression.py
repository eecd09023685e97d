"""Regressions of the label on some columns, from predictions for all rows and labels for a few. For least squares:

    coefficient = that of the labels + share * (that of the predictions on all rows - that on the labelled rows)

This is prediction-powered inference with power tuning: Angelopoulos, Duchi and Zrnic (2023), "PPI++". Each coefficient
takes the share that makes it most precise. The standard errors are robust to groups, with the correction for leverage
of Bell and McCaffrey (2002), and degrees of freedom in Satterthwaite's manner.
"""

from typing import NamedTuple

import numpy as np
from scipy import stats
from scipy.special import expit

from ddbias_llm.learner import Array, Flags, Indices
from ddbias_llm.variance import TINY, clustered_variance, group_totals, undo_leverage

SINGULAR = 1e-10  # The labelled rows say nothing of a direction in which they have less of the squared length.
LEAST_FREEDOM = 0.5  # With less, an interval is infinite.


def powered_regression(
    design: Array,
    predictions: Array,
    labelled: Indices,
    labels: Array,
    groups: Indices,
    weights: Array,
    level: float,
    unseen_error: float = 0,
) -> tuple[Array, Array, Array]:
    """Return the population's coefficients, and their lower and upper bounds, each [p].

    `design` [N, p] has full rank. `predictions` [N] are held-out ones at the `labelled` rows [n], each of which counts
    for its `weights` [n] of rows. Those of one of the `groups` [n] may be correlated. A coefficient that the labelled
    rows cannot determine is that of the predictions, and has infinite bounds. No standard error is less than what one
    `unseen_error` in a label could do to its coefficient.
    """
    # An influence says how much each row's value adds to each coefficient.
    basis, triangle = np.linalg.qr(design)  # so that no tolerance depends on the columns' units
    to_coefficients = np.linalg.inv(triangle)
    influence_of_all = basis @ to_coefficients.T
    root_weights = np.sqrt(weights)[:, None]
    labelled_basis, influence, is_determined = _labelled_fit(root_weights * basis[labelled], to_coefficients)

    outcomes = root_weights * np.column_stack([labels, predictions[labelled]])
    of_labels, of_labelled_predictions = outcomes.T @ influence
    of_all_predictions = predictions @ influence_of_all

    # Each row's part in the error of the labels' coefficients, and in that of the predictions' difference.
    groups = np.unique(groups, return_inverse=True)[1]
    residuals = outcomes - labelled_basis @ (labelled_basis.T @ outcomes)
    enlarged = undo_leverage(influence, labelled_basis, groups)
    label_parts = enlarged * residuals[:, :1]
    prediction_parts = enlarged * residuals[:, 1:] * (1 - 1 / root_weights**2)
    prediction_residuals = predictions - basis @ (basis.T @ predictions)
    unlabelled_parts = np.delete(influence_of_all * prediction_residuals[:, None], labelled, axis=0)
    unlabelled_variance = (unlabelled_parts**2).sum(0)

    covariance = (group_totals(label_parts, groups) * group_totals(prediction_parts, groups)).sum(0)
    variance = clustered_variance(prediction_parts, groups) + unlabelled_variance
    share = np.divide(covariance, variance, out=np.zeros_like(variance), where=variance > 0).clip(0, 1)
    share[~is_determined] = 1
    coefficients = of_labels + share * (of_all_predictions - of_labelled_predictions)
    labelled_variance = clustered_variance(label_parts - share * prediction_parts, groups)
    standard_errors = np.sqrt(labelled_variance + share**2 * unlabelled_variance)
    standard_errors = standard_errors.clip(min=unseen_error * np.abs(root_weights * influence).max(0))

    freedom = np.zeros(len(coefficients))
    freedom[is_determined] = _freedom(
        root_weights * influence[:, is_determined], root_weights * enlarged[:, is_determined], groups
    )
    quantiles = stats.t.ppf((1 + level) / 2, freedom.clip(LEAST_FREEDOM))
    margins = np.where(freedom > LEAST_FREEDOM, quantiles * standard_errors, np.inf)
    return coefficients, coefficients - margins, coefficients + margins


def _labelled_fit(weighted_basis: Array, to_coefficients: Array) -> tuple[Array, Array, Flags]:
    """Return an orthonormal basis of the labelled rows, their influence, and which coefficients they determine."""
    left, singular_values, right = np.linalg.svd(weighted_basis, full_matrices=False)
    kept = singular_values**2 > SINGULAR
    directions = to_coefficients @ right[kept].T  # in which those rows can move the coefficients
    is_determined = (directions**2).sum(1) > (1 - SINGULAR) * (to_coefficients**2).sum(1)
    return left[:, kept], left[:, kept] / singular_values[kept] @ directions.T, is_determined


def _freedom(influence: Array, enlarged: Array, groups: Indices) -> Array:
    """Return the effective number of groups behind each coefficient, less the part that the fit has used up."""
    by_group = group_totals(influence**2, groups)
    effective_groups = by_group.sum(0) ** 2 / (by_group**2).sum(0)
    return effective_groups * by_group.sum(0) / (enlarged**2).sum(0)


# Logistic regression

MAX_STEPS = 200
LONGEST_STEP = 2.0  # in any row's log odds
SETTLED = 1e-7  # the step, in log odds, at which a fit is done
LEAST_PSEUDO_ROWS = 0.25  # as a part of Firth's
FEWER_RELIANCES = (1, 0.5, 0.25, 0)  # the parts of the best reliance that are tried until a fit is finite


class Logistic(NamedTuple):
    """The coefficients in log odds, with all that describes their doubt. Arrays are [p]."""

    coefficient: Array
    standard_error: Array  # which is infinite where the labelled rows cannot determine the coefficient
    freedom: float
    influence: Array  # [p, N], by how much each row's label moves each coefficient, to first order


def powered_logistic(
    design: Array, predictions: Array, labelled: Indices, labels: Array, groups: Indices, weights: Array
) -> Logistic:
    """Fit the population's logistic regression. The arguments are those of `powered_regression`, with `groups` [N].

    The coefficients solve the estimating equation of PPI++, in which p is a row's fitted probability:

        reliance * Σ x (prediction - p) + Σ weight x (label - p - reliance * (prediction - p)) = 0

    The first sum is over all rows, and the second over the labelled ones. Few labels often separate the classes, so
    they are joined by the pseudo-rows of Firth (1993), which keep the coefficients finite. The standard errors are
    robust to groups, and count those pseudo-rows, which stand for errors that no label has shown.
    """
    basis, triangle = np.linalg.qr(design)
    to_coefficients, own = np.linalg.inv(triangle), basis[labelled]
    _, _, is_determined = _labelled_fit(np.sqrt(weights)[:, None] * own, to_coefficients)

    # The best reliance is that of the errors' least variance, measured where the labels alone are fitted.
    fitted, leverages, _ = _fit_logistic(basis, predictions, labelled, labels, weights, 0, 1)
    spread = weights * (weights - 1) * leverages / (weights * fitted[labelled] * (1 - fitted[labelled])).clip(min=TINY)
    of_labels, of_predictions = labels - fitted[labelled], predictions[labelled] - fitted[labelled]
    best = np.clip(spread @ (of_labels * of_predictions) / max(spread @ of_predictions**2, TINY), 0, 1)
    for reliance in best * np.array(FEWER_RELIANCES):
        # The pseudo-rows undo a bias that shrinks with the variance, so they shrink too, though more slowly.
        left = spread @ (of_labels - reliance * of_predictions) ** 2 / max(spread @ of_labels**2, TINY)
        pseudo = np.sqrt(left).clip(LEAST_PSEUDO_ROWS, 1) if reliance else 1
        fitted, leverages, solution = _fit_logistic(basis, predictions, labelled, labels, weights, reliance, pseudo)
        if solution is not None:
            break
    assert solution is not None

    masses = np.full(len(basis), reliance)
    masses[labelled] += weights * (1 - reliance + pseudo * leverages)
    inverse = np.linalg.pinv(basis.T * (masses * fitted * (1 - fitted)) @ basis, hermitian=True)
    influence = to_coefficients @ inverse @ basis.T
    residuals = reliance * (predictions - fitted)
    residuals[labelled] += weights * (labels - fitted[labelled] - residuals[labelled])
    codes, group_count = np.unique(groups, return_inverse=True)[1], len(np.unique(groups[labelled]))
    of_pseudo_rows = weights**2 * pseudo * leverages * (fitted[labelled] ** 2 + (1 - fitted[labelled]) ** 2) / 2
    variance = clustered_variance((influence * residuals).T, codes) + influence[:, labelled] ** 2 @ of_pseudo_rows
    errors = np.where(is_determined & (group_count > 1), np.sqrt(variance), np.inf)
    return Logistic(to_coefficients @ solution, errors, max(group_count - design.shape[1], 1), influence)


def _fit_logistic(
    basis: Array, predictions: Array, labelled: Indices, labels: Array, weights: Array, reliance: float, pseudo: float
) -> tuple[Array, Array, Array | None]:
    """Solve the equation by Newton's method. Return each row's probability, the labels' leverages, and the solution.

    That is None if the steps do not settle, as when the corrected predictions leave a class less than no rows.
    """
    solution, own = np.zeros(basis.shape[1]), basis[labelled]
    for _ in range(MAX_STEPS):
        fitted = expit(basis @ solution)
        variances = fitted * (1 - fitted)
        scaled = np.sqrt(weights * variances[labelled])[:, None] * own
        leverages = (scaled * np.linalg.pinv(scaled, rcond=np.sqrt(SINGULAR)).T).sum(1)
        masses, targets = np.full(len(basis), float(reliance)), reliance * predictions
        masses[labelled] += weights * (1 - reliance + pseudo * leverages)
        targets[labelled] += weights * (labels - reliance * predictions[labelled] + pseudo * leverages / 2)
        information = basis.T * (masses * variances) @ basis
        step = np.linalg.pinv(information, SINGULAR, hermitian=True) @ (basis.T @ (targets - masses * fitted))
        length = np.abs(basis @ step).max()
        solution += step / max(length / LONGEST_STEP, 1)
        if length < SETTLED:
            break
    is_solved = np.abs(basis.T @ (targets - masses * fitted)).max() < np.sqrt(SETTLED)
    return fitted, leverages, solution if is_solved or not reliance else None
