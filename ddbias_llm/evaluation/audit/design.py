"""The columns of a regression."""

import numpy as np
import pandas as pd

from ddbias_llm.data.rows import as_text
from ddbias_llm.errors import InputError

INTERCEPT = "intercept"
MAX_COEFFICIENTS = 100


def design_of(values: pd.DataFrame) -> pd.DataFrame:
    """Numbers as they are, and each category against its first level. What is missing is NaN."""
    design = {INTERCEPT: np.ones(len(values))}
    for name, column in values.items():
        cells = column.astype(object).where(column.notna()).infer_objects()
        if pd.api.types.infer_dtype(cells) in ("integer", "floating", "mixed-integer-float", "decimal", "boolean"):
            design[name] = cells.to_numpy(float, na_value=np.nan)
            continue
        cells = cells.map(as_text).str.strip()
        if len(levels := sorted(set(cells) - {""})) > MAX_COEFFICIENTS:
            raise InputError(f"{name!r} has {len(levels):,} different values; the limit is {MAX_COEFFICIENTS}.")
        design |= {f"{name}: {level}": np.where(cells == "", np.nan, cells == level) for level in levels[1:] or levels}
    return pd.DataFrame(design).replace([np.inf, -np.inf], np.nan)


def check_determined(design: pd.DataFrame, labels: int) -> None:
    if labels < design.shape[1] + 2:
        raise InputError(f"There are {labels} labelled rows for {design.shape[1]} coefficients; label more rows.")
    scaled = design - design.mean() * (design.columns != INTERCEPT)
    scaled = (scaled / np.linalg.norm(scaled, axis=0).clip(min=1e-300)).to_numpy()
    for name in design.columns[np.abs(np.diagonal(np.linalg.qr(scaled, mode="r"))) < 1e-7][:1]:
        raise InputError(f"{name!r} is constant, or follows from the columns before it; leave it out.")
