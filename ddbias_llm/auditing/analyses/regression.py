"""A regression of the label on some of a sheet's columns, over all its rows. `stats/regression.py` has the method."""

from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import stats

from ddbias_llm.auditing.analyses.scorecard import Compared
from ddbias_llm.auditing.scored import MUCH, ScoredRows
from ddbias_llm.data.rows import as_text
from ddbias_llm.data.tables import Table
from ddbias_llm.errors import InputError, check_choice, warn
from ddbias_llm.labels.arguments import Names, as_names
from ddbias_llm.learner import Array, Flags, Indices
from ddbias_llm.stats.regression import powered_logistic, powered_regression
from ddbias_llm.stats.sampling import Sampling, leeway

INTERCEPT = "intercept"
NUMERIC_TYPES = ("integer", "floating", "mixed-integer-float", "decimal", "boolean")  # as pandas infers them
MAX_LEVELS = 100
MIN_SPARE_LABELS = 2  # beyond one for each coefficient
COLLINEAR = 1e-7  # A column of unit length that has less than this left beside the others follows from them.


class Outcomes(NamedTuple):
    """What is to be explained, with an entry for each row that takes part. By default it is whether a class holds."""

    labels: Array  # NaN in most rows
    predictions: Array  # held-out ones in the labelled rows
    groups: Indices
    sampling: Sampling
    is_unknown: Flags  # whether no label counts for a row
    positions: Indices | slice = slice(None)  # in the sheet
    label_range: tuple[float, float] = (0, 1)
    unseen_error: float = 1

    @classmethod
    def of_scores(cls, rows: ScoredRows, link: str) -> Self:
        """Take the scored rows of an ordinary audit. For log odds, the labels must have two values."""
        sampling, is_unknown = rows.sampling.among(rows.positions), np.isin(np.arange(len(rows)), rows.unknown)
        design = rows.groups, sampling, is_unknown, rows.positions
        if link != "logit":
            return cls(rows.labels, rows.corrected, *design, rows.label_range, rows.unseen_error)
        if not Compared.of(rows, is_finite=False).two_valued:
            low, high = rows.label_range
            raise InputError(f"link='logit' needs two-valued labels: each must be {low:g} or {high:g}.")
        return cls(rows.as_shares(rows.labels), rows.as_shares(rows.corrected).clip(0, 1), *design)


def regress_on(table: Table, columns: Names, outcomes: Outcomes, level: float, link: str) -> pd.DataFrame:
    """Regress on some of a table's columns. Rows that lack a value are left out, with a warning.

    A row for which no label counts enters with its prediction, and the intervals allow for any label there.
    """
    check_choice("link", link, ["identity", "logit"])
    if not (names := as_names(columns, "regress")):
        raise InputError("regress takes the name of at least one column.")
    design = _design(table.values(names).iloc[outcomes.positions])
    complete = design.notna().all(axis=1).to_numpy()
    design, labels, predictions = design[complete], outcomes.labels[complete], outcomes.predictions[complete]
    is_labelled = ~np.isnan(labels)
    _check_determined(design, is_labelled.sum())
    if lacking := int((~complete).sum()):
        warn(f"{lacking:,} of {len(complete):,} rows lack a value in those columns, and were left out.")

    is_unknown = outcomes.is_unknown[complete] & ~is_labelled
    weights = outcomes.sampling.among(complete).weights(is_labelled) + is_unknown
    counted, matrix, groups = np.flatnonzero(weights), design.to_numpy(float), outcomes.groups[complete]
    sample = matrix, predictions, counted, np.where(is_labelled, labels, predictions)[counted]
    figures = {}
    if link == "logit":
        _check_for_log_odds(labels[is_labelled], is_unknown)
        coefficient, errors, freedom, influence = powered_logistic(*sample, groups, weights[counted])
        margins = stats.t.ppf((1 + level) / 2, freedom) * errors
        lower, upper, figures = coefficient - margins, coefficient + margins, {"standard_error": errors}
    else:
        doubt = level, outcomes.unseen_error
        coefficient, lower, upper = powered_regression(*sample, groups[counted], weights[counted], *doubt)
        influence = np.linalg.pinv(matrix)
    least, most = (end - predictions[is_unknown] for end in outcomes.label_range)
    room = leeway(influence[:, is_unknown], least, most)
    if link == "logit":
        nearest_to_zero = np.clip(0, *coefficient + room)
        figures["p_value"] = 2 * stats.t.sf(np.abs(nearest_to_zero) / errors, freedom)
    ends = {"lower": lower + room[0], "upper": upper + room[1]}
    return pd.DataFrame({"coefficient": coefficient, **ends, **figures}, design.columns.rename("term"))


def _check_for_log_odds(labels: Array, is_unknown: Flags) -> None:
    """Refuse labels that leave the log odds without a bound."""
    if np.ptp(labels) == 0:
        raise InputError(
            f"{'All' if labels[0] else 'None'} of the {len(labels):,} labels have the outcome, so they cannot show "
            "what it depends on; label more rows."
        )
    if is_unknown.mean() > MUCH:
        raise InputError(
            f"No label stands for {is_unknown.sum():,} of the {len(is_unknown):,} rows, so the odds could be anything. "
            "Label rows that `ddbias label` draws at random."
        )


def _design(values: pd.DataFrame) -> pd.DataFrame:
    """Take numbers as they are, and set each category against its first level. What is missing is NaN."""
    design = {INTERCEPT: np.ones(len(values))}
    for name, column in values.items():
        cells = column.astype(object).where(column.notna()).infer_objects()
        if pd.api.types.infer_dtype(cells) in NUMERIC_TYPES:
            design[name] = cells.to_numpy(float, na_value=np.nan)
            continue
        cells = cells.map(as_text).str.strip()
        levels = sorted(set(cells) - {""})
        if len(levels) > MAX_LEVELS:
            raise InputError(f"{name!r} has {len(levels):,} different values; the limit is {MAX_LEVELS}.")
        for level in levels[1:] or levels:  # A single level is kept, so that it is named as constant.
            design[f"{name}: {level}"] = np.where(cells == "", np.nan, cells == level)
    return pd.DataFrame(design).replace([np.inf, -np.inf], np.nan)


def _check_determined(design: pd.DataFrame, labels: int) -> None:
    """Refuse a design with too few labels for its columns, or with a column that follows from the others."""
    if labels < design.shape[1] + MIN_SPARE_LABELS:
        raise InputError(f"There are {labels} labelled rows for {design.shape[1]} coefficients; label more rows.")
    centred = design - design.mean() * (design.columns != INTERCEPT)
    lengths = np.linalg.norm(centred, axis=0).clip(min=np.finfo(float).tiny)
    left_beside_earlier = np.abs(np.diagonal(np.linalg.qr((centred / lengths).to_numpy(), mode="r")))
    if len(redundant := design.columns[left_beside_earlier < COLLINEAR]):
        raise InputError(f"{redundant[0]!r} is constant, or follows from the columns before it; leave it out.")
