"""Benchmark records, summed up over draws."""

import pandas as pd
from scipy import stats


def mean_and_interval(values: pd.Series, digits: int = 3) -> str:
    """The mean over draws and the half-width of its 95% interval.

    >>> mean_and_interval(pd.Series([1.0, 2.0, 3.0]), digits=1)
    '2.0 ± 2.5'
    """
    if len(values) < 2 or values.max() - values.min() < 1e-9:
        return f"{values.mean():.{digits}f}"
    return f"{values.mean():.{digits}f} ± {stats.t.ppf(0.975, len(values) - 1) * values.sem():.{digits}f}"


def summary(
    records: pd.DataFrame, rows: list[str], columns: str, value: str = "error", digits: int = 3
) -> pd.DataFrame:
    """`value` over draws, with rows and columns in the order in which they first occur."""
    cells = records.groupby([*rows, columns], sort=False)[value].agg(mean_and_interval, digits=digits)
    return cells.unstack(columns, sort=False)
