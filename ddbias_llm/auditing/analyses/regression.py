"""A regression of the label on some of a sheet's columns, over all its rows. `stats/regression.py` has the method."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from ddbias_llm.auditing.scored import Result, ScoredRows, Settings
from ddbias_llm.data.rows import as_text
from ddbias_llm.errors import InputError
from ddbias_llm.findings import Finding
from ddbias_llm.stats.regression import powered_regression
from ddbias_llm.stats.sampling import leeway

INTERCEPT = "intercept"
NUMERIC_TYPES = ("integer", "floating", "mixed-integer-float", "decimal", "boolean")  # as pandas infers them
MAX_LEVELS = 100
MIN_SPARE_LABELS = 2  # beyond one for each coefficient
COLLINEAR = 1e-7  # A column of unit length that has less than this left beside the others follows from them.


@dataclass(frozen=True, kw_only=True)
class Regression(Result):
    coefficients: pd.DataFrame


def regress(rows: ScoredRows, settings: Settings, values: pd.DataFrame) -> Regression:
    """Regress on `values`, which has a line for each scored row. Rows that lack a value are left out.

    A row for which no label counts enters with its corrected score, and the intervals allow for any label there.
    """
    design = _design(values)
    complete = design.notna().all(axis=1).to_numpy()
    design, labels = design[complete], rows.labels[complete]
    is_labelled, predictions = ~np.isnan(labels), rows.corrected[complete]
    _check_determined(design, is_labelled.sum())
    is_unknown = np.isin(np.flatnonzero(complete), rows.unknown) & ~is_labelled
    weights = rows.sampling.among(rows.positions[complete]).weights(is_labelled) + is_unknown
    counted = np.flatnonzero(weights)
    coefficient, lower, upper = powered_regression(
        design=design.to_numpy(),
        predictions=predictions,
        labelled=counted,
        labels=np.where(is_labelled, labels, predictions)[counted],
        groups=rows.groups[complete][counted],
        weights=weights[counted],
        level=settings.level,
        unseen_error=rows.unseen_error,
    )
    if is_unknown.any():
        influence = np.linalg.pinv(design.to_numpy(float))[:, is_unknown]
        least, most = (end - predictions[is_unknown] for end in rows.label_range)
        lower, upper = np.array([lower, upper]) + leeway(influence, least, most)
    table = pd.DataFrame({"coefficient": coefficient, "lower": lower, "upper": upper}, design.columns.rename("term"))
    remarks = [] if complete.all() else [Finding.of("incomplete rows", count=int((~complete).sum()), rows=len(rows))]
    return Regression(coefficients=table, remarks=remarks)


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
