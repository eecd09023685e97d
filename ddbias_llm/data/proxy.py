"""Proxies for the confounder as numbers: categories, quantities and places on the globe."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from sklearn.cluster import KMeans
from sklearn.metrics.pairwise import euclidean_distances
from sklearn.preprocessing import OneHotEncoder

from ddbias_llm.errors import InputError
from ddbias_llm.learner import Array

LATITUDES = ("latitude", "lat")
LONGITUDES = ("longitude", "lon", "lng", "long")
MAX_PROXIES = 10
MAX_LEVELS = 50  # rarer ones are pooled
MAX_CODES = 20  # whole numbers with no more values than this may be codes, and get a level each as well
LANDMARKS = 12


class Proxy:
    """`values` [rows, width] is centred, and each proxy contributes a total variance of one."""

    def __init__(self, proxy: Any, count: int) -> None:
        frame = _as_frame(proxy)
        if len(frame) != count:
            raise InputError(f"There are {count:,} rows but {len(frame):,} values of the proxy; give one for each.")
        if not 0 < frame.shape[1] <= MAX_PROXIES:
            raise InputError(f"There are {frame.shape[1]} proxies; give between 1 and {MAX_PROXIES}.")
        latitude, longitude = (
            [name for name in frame if str(name).strip().lower() in names][:1] for names in (LATITUDES, LONGITUDES)
        )
        place = latitude + longitude if latitude and longitude else []
        blocks = [*([place] if place else []), *([name] for name in frame if name not in place)]
        self._blocks = [_Block(frame[names]) for names in blocks]
        self.values: Array = np.hstack([block.encode(frame) for block in self._blocks])

    def at(self, reference: Any) -> Array:
        """A reference level, [width]. It may map some of several proxies to values; the others are averaged out."""
        names = [name for block in self._blocks for name in block.names]
        if not isinstance(reference, Mapping):
            values = list(reference) if pd.api.types.is_list_like(reference) else [reference]
            if len(values) != len(names):
                raise InputError(f"The proxies are {names}; give proxy_reference a value for each, or a dict for some.")
            reference = dict(zip(names, values, strict=True))
        if unknown := [name for name in reference if name not in names]:
            raise InputError(f"proxy_reference names {unknown[0]!r}, but the proxies are {names}.")
        return np.concatenate([block.at(reference) for block in self._blocks])


class _Block:
    """One proxy: a column, or latitude with longitude."""

    def __init__(self, frame: pd.DataFrame) -> None:
        self.names = list(frame)
        first = frame.iloc[:, 0]
        self._numeric = len(self.names) == 2 or (pd.api.types.is_numeric_dtype(first) and first.dtype != bool)
        points = self._points(frame) if self._numeric else None
        distinct = len(frame.drop_duplicates())
        if distinct == 1:
            raise InputError(f"The proxy {self.names[0]!r} is the same in every row, so it says nothing.")
        self._levels = self._landmarks = None
        if points is None or (2 < distinct <= MAX_CODES and (points == points.round()).all()):
            encoder = OneHotEncoder(
                max_categories=MAX_LEVELS, handle_unknown="infrequent_if_exist", sparse_output=False
            )
            self._levels = encoder.fit(self._labels(frame))
            if points is None and distinct == len(frame) > 10:
                raise InputError(f"The proxy {self.names[0]!r} is a different text in every row, like an id.")
        elif distinct > 2:
            self._landmarks = KMeans(min(LANDMARKS, distinct), n_init=1, random_state=0).fit(points).cluster_centers_
            self._reach = 2 * np.median(np.sort(euclidean_distances(self._landmarks, squared=True))[:, 1])
        parts = self._parts(frame)
        self._centres = [part.mean(0) for part in parts]
        self._units = [np.sqrt(len(parts) * part.var(0).sum()) for part in parts]

    def encode(self, frame: pd.DataFrame) -> Array:
        scaled = zip(self._parts(frame[self.names]), self._centres, self._units, strict=True)
        return np.hstack([(part - centre) / unit for part, centre, unit in scaled])

    def at(self, reference: Mapping[Any, Any]) -> Array:
        given = {name: [reference[name]] for name in self.names if name in reference}
        if not given:
            return np.zeros(sum(map(len, self._centres)))
        if len(given) < len(self.names):
            raise InputError(f"proxy_reference needs both {self.names[0]!r} and {self.names[1]!r}.")
        frame = pd.DataFrame(given, index=["proxy_reference"])
        if not self._numeric and self._levels and self._labels(frame)[0, 0] not in self._levels.categories_[0]:
            raise InputError(
                f"proxy_reference={frame.iloc[0, 0]!r} is not a value of the proxy {self.names[0]!r}, which has "
                f"{list(self._levels.categories_[0][:10])}."
            )
        return self.encode(frame)[0]

    def _parts(self, frame: pd.DataFrame) -> list[Array]:
        parts = [self._points(frame)] if self._numeric else []
        if self._levels is not None:
            parts.append(self._levels.transform(self._labels(frame)))
        if self._landmarks is not None:
            parts.append(np.exp(-euclidean_distances(parts[0], self._landmarks, squared=True) / self._reach))
        return parts

    def _labels(self, frame: pd.DataFrame) -> Any:
        if self._numeric:
            return self._points(frame)
        return np.array([["" if pd.isna(value) else str(value).strip()] for value in frame.iloc[:, 0]], dtype=object)

    def _points(self, frame: pd.DataFrame) -> Array:
        points = finite_numbers(frame, "proxy")
        if len(self.names) == 1:
            return points
        if (np.abs(points) > [90, 360]).any():
            raise InputError("Latitude and longitude must be in degrees, within ±90 and ±360; are they swapped?")
        latitude, longitude = np.radians(points).T
        return np.stack(
            [np.cos(latitude) * np.cos(longitude), np.cos(latitude) * np.sin(longitude), np.sin(latitude)], 1
        )


def finite_numbers(frame: pd.DataFrame, what: str) -> Array:
    numeric = all(map(pd.api.types.is_numeric_dtype, frame.dtypes))
    numbers = (frame if numeric else frame.apply(pd.to_numeric, errors="coerce")).to_numpy(float, na_value=np.nan)
    for row, column in np.argwhere(~np.isfinite(numbers))[:1]:
        raise InputError(
            f"The {what} {frame.columns.tolist()[column]!r} is missing or not a number in row {frame.index[row]}; "
            "correct it or remove the row."
        )
    return numbers


def _as_frame(proxy: Any) -> pd.DataFrame:
    if not pd.api.types.is_list_like(proxy):
        raise InputError(f"proxy={proxy!r} must hold a value for each row: a column, or a table of several.")
    if not isinstance(proxy, pd.DataFrame | pd.Series | Mapping | np.ndarray):
        proxy = list(proxy)
    return pd.DataFrame(proxy).infer_objects()
