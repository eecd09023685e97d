"""How a typed cell is spelled in a format that lacks its type."""

import base64
import json
import math
from typing import Any

import pandas as pd


def as_json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, default=_spelled, allow_nan=False)
    except ValueError:
        return as_json(_finite(value))


def with_nulls(column: pd.Series) -> list[Any]:
    return column.astype(object).where(column.notna(), None).tolist() if column.hasnans else column.tolist()


def flattened(column: pd.Series) -> list[Any]:
    """For formats without nesting or bytes."""
    cells = with_nulls(column)
    if not any(issubclass(kind, list | dict | bytes) for kind in set(map(type, cells))):
        return cells
    return [
        as_json(cell) if isinstance(cell, list | dict) else _spelled(cell) if isinstance(cell, bytes) else cell
        for cell in cells
    ]


def _spelled(value: Any) -> str:
    """
    >>> _spelled(b"a"), _spelled(bytes([255]))
    ('a', 'base64:/w==')
    """
    try:
        return value.decode() if isinstance(value, bytes) else str(value)
    except UnicodeError:
        return f"base64:{base64.b64encode(value).decode()}"


def _finite(value: Any) -> Any:
    """JSON has no NaN and no infinity."""
    if isinstance(value, dict):
        return {key: _finite(own) for key, own in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value
