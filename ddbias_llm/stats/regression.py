"""Least squares of the label on some columns, from predictions for all rows and labels for a few.

    coefficient = that of the labels + share * (that of the predictions on all rows - that on the labelled rows)

This is prediction-powered inference with power tuning: Angelopoulos, Duchi and Zrnic (2023), "PPI++". Each coefficient
takes the share that makes it most precise. The standard errors are robust to groups, with the correction for leverage
of Bell and McCaffrey (2002), and degrees of freedom in Satterthwaite's manner.
"""

import numpy as np
from scipy import stats

from ddbias_llm.learner import Array, Flags, Indices
from ddbias_llm.variance import clustered_variance, group_totals, undo_leverage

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
