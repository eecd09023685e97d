"""The posterior of a linear model's coefficients, with each observation's prediction from the other groups.

With the noise's deviation as the unit, the model is

    latent residual = columns @ coefficients + Normal(0, 1 / weight),   coefficients ~ Normal(means, variances).

`fit_averaged` suits few examples, and `fit_point` many. `fit_robustly` repeats either with wrong labels weighed down.
`fit_outputs` is `fit_averaged` for a residual with one output for each class.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.ndimage import median_filter
from scipy.special import logsumexp, softmax
from scipy.stats import norm, rankdata
from sklearn.model_selection import GroupKFold

from ddbias_llm.correction.model import Observations, Parabolas
from ddbias_llm.correction.priors import Draws
from ddbias_llm.learner import Array, Indices, members_by_size


class Evidence(NamedTuple):
    """The log of the labels' marginal likelihood, up to a constant that depends on the observations alone."""

    whole: float
    held_out: Array  # [n], of the labels outside each one's group


class Posterior(NamedTuple):
    """What a fit gives, by either method."""

    seen: Observations  # to which it was fitted
    coefficients: Array  # [columns]
    held_out: Array  # [n], each latent residual as predicted without its group
    deviation: Array  # [n], of the error of that prediction
    noise: float  # the part of that deviation which more examples would not remove
    evidence: Evidence | None  # of an average over draws; a single estimate has none


# Few examples.

NEWTON_STEPS = 6
CLOSE_ENOUGH = 0.03  # in deviations of the noise


class _Process(NamedTuple):
    """Each draw's Gaussian process, with the censored labels approximated around their likeliest errors.

    In units of the noise, the observed vector is precision * target - peak. The precision is not known yet, so those
    two are kept as a pair of columns, and everything is solved for both.
    """

    prior_mean: Array  # [draws, n], of the latent residuals
    parabolas: Parabolas  # each part [draws, n]
    covariance: Array  # [draws, n, n]
    observed: Array  # [draws, n, 2]
    solved: Array  # [draws, n, 2], the inverse of the covariance times the observed
    products: Array  # [draws, 2, 2], the observed times the solved
    dual: Array  # [draws, n], the solved pair combined at the likeliest precision


def fit_averaged(columns: Array, seen: Observations, draws: Draws, groups: Indices) -> Posterior:
    """Fit `columns` [n, width] by a Gaussian process for each draw of the prior, averaged by marginal likelihood.

    A censored label's likelihood gets Laplace's approximation, and the noise's deviation is set to its likeliest value.
    The rows of one of the `groups` are held out together. Removing a group changes the predictions and each draw's
    evidence in closed form, so the held-out predictions are nested: not even the draws' weights have seen the rows that
    they predict. See Rasmussen and Williams (2006), "Gaussian Processes for Machine Learning", sections 3.4 and 5.4.
    """
    process = _fit_process(columns, seen, draws)
    # The part of each draw's log prior and log likelihood that does not depend on the noise's deviation.
    by_row = process.parabolas.height - np.log(process.parabolas.curvature) / 2
    constant = draws.log_weights + by_row.sum(1) - np.linalg.slogdet(process.covariance).logabsdet / 2
    log_joint, noise = _at_likeliest_noise(seen, process.products, constant, seen.is_exact.sum())
    weights = softmax(log_joint)
    coefficients = draws.means + draws.variances * (noise[:, None] * process.dual @ columns)

    held_out, deviation, held_out_evidence = _hold_out_of_process(process, seen, constant, by_row, groups)
    evidence = Evidence(float(logsumexp(log_joint)), held_out_evidence)
    return Posterior(seen, weights @ coefficients, held_out, deviation, float(weights @ noise), evidence)


def _fit_process(columns: Array, seen: Observations, draws: Draws) -> _Process:
    """Find each draw's likeliest errors by Newton's method. Without censored labels one step is exact."""
    kernels = _kernels(columns, draws.variances)
    prior_mean = draws.means @ columns.T
    errors = np.zeros_like(prior_mean)
    for _ in range(NEWTON_STEPS):
        parabolas = seen.approximate(errors)
        covariance = kernels + np.eye(len(columns)) / parabolas.curvature[:, None]
        observed = np.stack([seen.target - prior_mean, parabolas.peak], axis=-1)
        solved = np.linalg.solve(covariance, observed)
        products = observed.mT @ solved
        precision = seen.likeliest_precision(products, seen.is_exact.sum())
        dual = precision[:, None] * solved[..., 0] - solved[..., 1]

        earlier_errors, errors = errors, parabolas.peak + dual / parabolas.curvature
        if np.abs(errors - earlier_errors)[:, ~seen.is_exact].max(initial=0) < CLOSE_ENOUGH:
            break
    return _Process(prior_mean, parabolas, covariance, observed, solved, products, dual)


def _kernels(columns: Array, variances: Array) -> Array:
    """Return each draw's covariance of the terms' sum between the rows, as an array [draws, n, n]."""
    return (columns * variances[:, None]) @ columns.T


def _at_likeliest_noise(seen: Observations, products: Array, constant: Array, exact_rows: Array) -> tuple[Array, Array]:
    """Return the log of each draw's prior times its likelihood, and the deviation of the noise at which that holds."""
    precision = seen.likeliest_precision(products, exact_rows)
    misfit = precision**2 * products[..., 0, 0] - 2 * precision * products[..., 0, 1] + products[..., 1, 1]
    return constant + seen.worth * exact_rows * np.log(precision) - misfit / 2, 1 / precision


def _hold_out_of_process(
    process: _Process, seen: Observations, constant: Array, by_row: Array, groups: Indices
) -> tuple[Array, Array, Array]:
    """Return each row's prediction without its group, the deviation of its error, and the other rows' evidence."""
    predictions, deviations, evidence = np.zeros((3, len(groups)))
    for rows, error_covariance, log_volume in _each_group(np.linalg.inv(process.covariance), groups):
        errors = error_covariance @ process.solved[:, rows]
        products = process.products[:, None] - process.solved[:, rows].mT @ errors
        others_constant = constant[:, None] - by_row[:, rows].sum(-1) + log_volume / 2
        exact_rows = seen.is_exact.sum() - seen.is_exact[rows].sum(-1)
        log_joint, noise = _at_likeliest_noise(seen, products, others_constant, exact_rows)
        evidence[rows] = logsumexp(log_joint, axis=0)[:, None]

        weights, noise = softmax(log_joint, axis=0)[..., None], noise[..., None]
        fitted = process.observed[:, rows] - errors
        means = process.prior_mean[:, rows] + fitted[..., 0] - noise * fitted[..., 1]
        fit_variance = np.einsum("dgii->dgi", error_covariance) - 1 / process.parabolas.curvature[:, rows]
        variances = noise**2 * (1 + fit_variance.clip(min=0))
        predictions[rows] = (weights * means).sum(0)
        deviations[rows] = np.sqrt((weights * (variances + (means - predictions[rows]) ** 2)).sum(0))
    return predictions, deviations, evidence


def _each_group(inverse: Array, groups: Indices) -> Iterator[tuple[Indices, Array, Array]]:
    """Yield the rows [groups, size] of all the groups of one size, with what holding each group out takes.

    That is the covariance [draws, groups, size, size] of its rows' errors given all other rows, and the log of that
    matrix's determinant. `inverse` is that of each draw's covariance between all rows.
    """
    for rows in members_by_size(groups):
        block = inverse[:, rows[:, :, None], rows[:, None]]
        yield rows, np.linalg.inv(block), -np.linalg.slogdet(block).logabsdet


# Several outputs.


class Outputs(NamedTuple):
    """Residuals that have several outputs, with the features whose slope is the same for all of those."""

    targets: Array  # [n, outputs], less what the slopes' prior means account for
    shared: Array  # [n, outputs, slopes]
    slope_variances: Array  # [slopes], in units of the noise's
    weight: Array  # [n]
    worth: float  # how many independent outputs those of one row count as in the evidence

    def take(self, rows: Indices) -> "Outputs":
        return self._replace(targets=self.targets[rows], shared=self.shared[rows], weight=self.weight[rows])


class JointPosterior(NamedTuple):
    """What a fit of several outputs gives."""

    coefficients: Array  # [columns, outputs]
    slopes: Array
    held_out: Array  # [n, outputs], each target as predicted without its group
    held_out_slopes: Array  # [n, slopes], those of the fit without each row's group
    draw_weights: Array


def fit_outputs(columns: Array, seen: Outputs, draws: Draws, groups: Indices) -> JointPosterior:
    """Fit `columns` [n, width] to every output, by the same Gaussian processes as `fit_averaged`.

    Each output has its own coefficients under one prior, so one factorisation serves them all. The shared slopes are
    explicit basis functions with a normal prior, as in section 2.7 of Rasmussen and Williams (2006).
    """
    count, outputs = seen.targets.shape
    covariance = _kernels(columns, draws.variances) + np.diag(1 / seen.weight)
    inverse = np.linalg.inv(covariance)
    observed = np.concatenate([seen.targets[..., None], seen.shared], axis=-1)  # [n, outputs, 1 + slopes]
    solved = inverse @ observed.reshape(count, -1)  # [draws, n, outputs * (1 + slopes)]
    width = observed.shape[-1]
    products = observed.reshape(-1, width).T @ solved.reshape(len(solved), -1, width)
    log_volume = np.linalg.slogdet(covariance).logabsdet

    def conclude(products: Array, log_volume: Array, rows: int) -> tuple[Array, Array]:
        """Return the weights of the draws, and under each the multiples of the observed that make up the errors."""
        precision = products[..., 1:, 1:] + np.diag(1 / seen.slope_variances)
        slopes = np.linalg.solve(precision, products[..., 1:, :1])[..., 0]
        misfit = (products[..., 0, 0] - np.vecdot(slopes, products[..., 1:, 0])).clip(min=1e-12)
        log_likelihood = -(seen.worth * (log_volume + rows * np.log(misfit)) + np.linalg.slogdet(precision)[1]) / 2
        weights = softmax(log_likelihood.T + draws.log_weights, axis=-1).T
        return weights, np.concatenate([np.ones_like(misfit)[..., None], -slopes], axis=-1)

    held_out, held_out_slopes = np.zeros((count, outputs)), np.zeros((count, width - 1))
    for rows, error_covariance, own_volume in _each_group(inverse, groups):
        own = solved[:, rows]  # [draws, groups, size, outputs * (1 + slopes)]
        errors = (error_covariance @ own).reshape(*own.shape[:2], -1, width)
        others = products[:, None] - own.reshape(errors.shape).mT @ errors
        own_weights, own_multiples = conclude(others, log_volume[:, None] - own_volume, count - rows.shape[1])
        mixture = own_weights[..., None] * own_multiples
        held_out[rows] = seen.targets[rows] - (errors @ mixture[..., None]).sum(0).reshape(*rows.shape, outputs)
        held_out_slopes[rows] = -mixture.sum(0)[:, None, 1:]

    weights, multiples = conclude(products, log_volume, count)
    duals = (solved.reshape(len(solved), -1, width) @ multiples[..., None]).reshape(len(solved), count, outputs)
    coefficients = np.einsum("d,dw,dwk->wk", weights, draws.variances, columns.T @ duals)
    return JointPosterior(coefficients, -weights @ multiples[:, 1:], held_out, held_out_slopes, weights)


# Many examples.

STEPS = 6
FOLDS = 10


def fit_point(columns: Array, seen: Observations, draws: Draws, groups: Indices) -> Posterior:
    """Fit `columns` [n, width] with one estimate of each term's variance, at a cost that grows linearly with n.

    Many examples settle those variances, so only the medians of the `draws` are used, and the prior means are zero.
    Each step is one of Newton's on the coefficients, and one of MacKay's (1992, "Bayesian interpolation") on the
    variances.
    """
    exact = seen.is_exact
    gram_of_exact = _gram(columns[exact], seen.weight[exact])  # No step changes these rows' part.
    errors = np.zeros(len(columns))
    multiples = np.ones(draws.term_of_column.max() + 1)  # of each term's median variance
    for _ in range(STEPS):
        variances = draws.median_variances * multiples[draws.term_of_column]
        _, curvature, peak = seen.approximate(errors)
        hessian = gram_of_exact + _gram(columns[~exact], curvature[~exact]) + np.diag(1 / variances)
        covariance = np.linalg.inv(hessian)

        # The observed vector is precision * target - peak. Both parts are solved for, to find the precision.
        observed = np.stack([seen.target, peak], axis=1)
        moments = columns.T @ (curvature[:, None] * observed)
        solved = covariance @ moments
        products = (curvature * observed.T) @ observed - moments.T @ solved
        precision = seen.likeliest_precision(products, exact.sum())
        coefficients = solved @ [precision, -1]
        errors = precision * seen.target - columns @ coefficients

        # The prior counts as one more coefficient of its median size.
        effective_counts = np.bincount(draws.term_of_column, 1 - covariance.diagonal() / variances)
        squares = np.bincount(draws.term_of_column, coefficients**2 / draws.median_variances)
        multiples = (squares + 1) / (effective_counts + 1)

    held_out, variance = _hold_out_of_estimate(columns, curvature, observed @ [precision, -1], hessian, groups)
    noise = float(1 / precision)
    return Posterior(seen, noise * coefficients, noise * held_out, noise * np.sqrt(variance), noise, None)


def _hold_out_of_estimate(
    columns: Array, weights: Array, observed: Array, hessian: Array, groups: Indices
) -> tuple[Array, Array]:
    """Return each row's prediction without its fold, and the variance of that one's error. The variances stay fixed."""
    predictions, variance = np.zeros(len(columns)), np.ones(len(columns))
    folds = min(FOLDS, groups.max() + 1)
    if folds == 1:
        return predictions, variance
    weighted = weights * observed
    moments = columns.T @ weighted
    for _, held in GroupKFold(folds).split(groups, groups=groups):
        held_columns = columns[held]
        factor = cho_factor(hessian - _gram(held_columns, weights[held]))
        coefficients = cho_solve(factor, moments - held_columns.T @ weighted[held])
        predictions[held] = held_columns @ coefficients
        variance[held] += np.einsum("ij,ji->i", held_columns, cho_solve(factor, held_columns.T))
    return predictions, variance


def _gram(columns: Array, weights: Array) -> Array:
    weighted = columns * np.sqrt(weights)[:, None]
    return weighted.T @ weighted


# Telling a wrong label from a rare true one.

# Gross errors hide one another. So the first round sets aside more than it can prove, and the later ones decide.
ROUNDS = (0.75, 1, 1, 1)  # as shares of the limit
NEGLIGIBLE = 0.03  # A change this small in the noise's variance is not worth another fit.
AGREEING_COPIES = 2  # A label that has more weight than this was given several times, and is no slip.

# Several gross errors swell the deviation, so those are held against the bulk of the errors.
BULK = 0.8  # the share of the labels that are taken to be right
GROSS = 1.5  # in deviations of the labels
LEAST_BULK_DEVIATION = 0.3

# Widening the limit.
BY_CHANCE = 1.3  # Even noise often seems this much wider on one side, or in one place.
MOST_WIDENING = 4.0
SOFTENING = 0.1  # in deviations; it is added to both parts of a ratio of errors
NEIGHBOURS_SHARE, LEAST_NEIGHBOURS = 0.1, 4  # on each side of a row, whose errors show its noise
EXTREME_SHARE = 0.1  # of the rows, that count as being at one end
WIDENING_IF_FORESEEN = 2

# The weight falls as 1 / excess², and past this excess over the limit as 1 / excess⁴.
STEEPER_FROM = 1.5
MOST_EXCESS = 1e4


def fit_robustly(
    fit: Callable[[Observations], Posterior], seen: Observations, first_pass: Array, limit: float
) -> tuple[Posterior, Array]:
    """Return the fit with wrong labels weighed down, and the trust in each label. `first_pass` is in latent units.

    This is iteratively reweighted least squares, as for Huber's (1964) M-estimators, but on held-out errors. A label
    keeps its whole weight up to the `limit`, in deviations of its error. Past that its weight falls faster than its
    error grows, so that its pull on the fit is bounded. The limit is wider wherever a large error is to be expected.
    """
    posterior = fit(seen)
    trust: Array = np.ones(len(first_pass))
    for share in ROUNDS:
        revised = _trust(seen, first_pass, posterior, share * limit)
        errors = _in_deviations(seen.target - posterior.held_out, posterior)
        if np.mean(np.abs(revised - trust) * errors**2) < NEGLIGIBLE:
            break
        trust = revised
        posterior = fit(seen._replace(weight=seen.weight * trust))
    return posterior, _trust(seen, first_pass, posterior, limit)


def _trust(seen: Observations, first_pass: Array, posterior: Posterior, limit: float) -> Array:
    """Return each label's weight, which is 1 unless its held-out error passes `limit` deviations."""
    missed_by = seen.target - posterior.held_out
    is_beyond_its_end = seen.censoring * missed_by < 0  # A censored label agrees with anything beyond it.
    missed_by[is_beyond_its_end | (seen.weight > AGREEING_COPIES)] = 0
    errors = _in_deviations(missed_by, posterior)
    sizes = np.abs(errors)
    if seen.has_free_noise:
        bulk_deviation = np.clip(np.quantile(sizes, BULK) / norm.ppf((1 + BULK) / 2), LEAST_BULK_DEVIATION, 1)
        is_gross = np.abs(missed_by) > GROSS * (first_pass + seen.target).std()
        sizes = np.where(is_gross, sizes / bulk_deviation, sizes)

    predictions = first_pass + posterior.held_out
    widening = np.maximum(_tail_ratio(errors), _local_noise_ratio(errors, predictions)) / BY_CHANCE
    limits = (
        limit * widening.clip(1, MOST_WIDENING) * _widening_if_foreseen(errors, np.stack([first_pass, predictions]))
    )
    excess = (sizes / limits).clip(1, MOST_EXCESS)
    return 1 / (excess * np.maximum(excess / STEEPER_FROM, 1)) ** 2


def _in_deviations(errors: Array, posterior: Posterior) -> Array:
    return errors / posterior.deviation.clip(min=1e-100)


def _tail_ratio(errors: Array) -> Array:
    """Say how much further the bulk of the errors reaches on each error's side than on the other, as with prices."""
    low, middle, high = np.quantile(errors, [1 - BULK, 0.5, BULK])
    below, above = middle - low + SOFTENING, high - middle + SOFTENING
    return np.where(errors < 0, below / above, above / below)


def _local_noise_ratio(errors: Array, predictions: Array) -> Array:
    """Say how much larger the errors are among the rows with like predictions than among all."""
    order = np.argsort(predictions)
    neighbours = max(LEAST_NEIGHBOURS, int(NEIGHBOURS_SHARE * len(errors)))
    local = np.empty(len(errors))
    local[order] = median_filter(np.abs(errors[order]), size=2 * neighbours + 1, mode="mirror")
    return (local + SOFTENING) / (np.median(np.abs(errors)) + SOFTENING)


def _widening_if_foreseen(errors: Array, guesses: Array) -> Array:
    """Give more room to a label at the end where one of the `guesses` [2, n] already put its row."""
    rank_from_bottom, rank_from_top = rankdata(guesses, "max", axis=1), rankdata(-guesses, "max", axis=1)
    rank_from_its_end = np.where(errors < 0, rank_from_bottom, rank_from_top).min(0)
    return np.where(rank_from_its_end <= max(1, EXTREME_SHARE * len(errors)), WIDENING_IF_FORESEEN, 1)
