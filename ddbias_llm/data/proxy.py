"""Encoding the proxies of a confounder as numbers. A proxy is a category, a quantity or a place on the globe."""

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
MAX_LEVELS = 50  # Rarer categories are pooled.
MAX_CODES = 20  # Whole numbers with no more values than this may be codes, so each value is a category as well.
MAX_ALL_DIFFERENT = 10  # In more rows than this, a text that never repeats is an id.
LANDMARKS = 12  # A quantity or a place is also described by its nearness to so many typical values.


class Proxy:
    """The proxies of some rows. `values` [rows, width] is centred, and each proxy adds a total variance of one."""

    def __init__(self, proxy: Any, count: int) -> None:
        frame = _as_frame(proxy)
        if len(frame) != count:
            raise InputError(f"There are {count:,} rows but {len(frame):,} values of the proxy; give one for each.")
        if not 0 < frame.shape[1] <= MAX_PROXIES:
            raise InputError(f"There are {frame.shape[1]} proxies; give between 1 and {MAX_PROXIES}.")
        self._encoders = [_ProxyEncoder(frame[names]) for names in _columns_of_each_proxy(frame)]
        self.values: Array = np.hstack([encoder.encode(frame) for encoder in self._encoders])

    def at(self, reference: Any) -> Array:
        """Encode a reference level as [width]. A dict may name only some proxies, and the rest are at their mean."""
        names = [name for encoder in self._encoders for name in encoder.names]
        if not isinstance(reference, Mapping):
            values = list(reference) if pd.api.types.is_list_like(reference) else [reference]
            if len(values) != len(names):
                raise InputError(f"The proxies are {names}; give proxy_reference a value for each, or a dict for some.")
            reference = dict(zip(names, values, strict=True))
        if unknown := [name for name in reference if name not in names]:
            raise InputError(f"proxy_reference names {unknown[0]!r}, but the proxies are {names}.")
        return np.concatenate([encoder.at(reference) for encoder in self._encoders])


def _columns_of_each_proxy(frame: pd.DataFrame) -> list[list[Any]]:
    """Group the columns by proxy. A latitude and a longitude make one together, and any other column makes its own."""
    latitudes = [name for name in frame if str(name).strip().lower() in LATITUDES]
    longitudes = [name for name in frame if str(name).strip().lower() in LONGITUDES]
    if not (latitudes and longitudes):
        return [[name] for name in frame]
    place = [latitudes[0], longitudes[0]]
    return [place, *([name] for name in frame if name not in place)]


class _ProxyEncoder:
    """Encodes one proxy, which is a column or a latitude with a longitude.

    A category is one-hot. A quantity or a place is its coordinates, together with Gaussian bumps around the centres
    of k-means, so that its effect need not be linear. A code is both a quantity and a category.
    """

    def __init__(self, frame: pd.DataFrame) -> None:
        self.names = list(frame)
        first = frame.iloc[:, 0]
        self._is_numeric = len(self.names) == 2 or (pd.api.types.is_numeric_dtype(first) and first.dtype != bool)
        points = self._points(frame) if self._is_numeric else None
        distinct = len(frame.drop_duplicates())
        if distinct == 1:
            raise InputError(f"The proxy {self.names[0]!r} is the same in every row, so it says nothing.")
        self._levels = self._landmarks = None
        if points is None or (2 < distinct <= MAX_CODES and (points == points.round()).all()):
            encoder = OneHotEncoder(
                max_categories=MAX_LEVELS, handle_unknown="infrequent_if_exist", sparse_output=False
            )
            self._levels = encoder.fit(self._categories(frame))
            if points is None and distinct == len(frame) > MAX_ALL_DIFFERENT:
                raise InputError(f"The proxy {self.names[0]!r} is a different text in every row, like an id.")
        elif distinct > 2:
            self._landmarks = KMeans(min(LANDMARKS, distinct), n_init=1, random_state=0).fit(points).cluster_centers_
            to_nearest_other = np.sort(euclidean_distances(self._landmarks, squared=True))[:, 1]
            self._bandwidth = 2 * np.median(to_nearest_other)
        parts = self._features(frame)
        self._centres = [part.mean(0) for part in parts]
        self._spreads = [np.sqrt(len(parts) * part.var(0).sum()) for part in parts]

    def encode(self, frame: pd.DataFrame) -> Array:
        scaled = zip(self._features(frame[self.names]), self._centres, self._spreads, strict=True)
        return np.hstack([(part - centre) / spread for part, centre, spread in scaled])

    def at(self, reference: Mapping[Any, Any]) -> Array:
        """Encode this proxy's part of a reference level. It is zero, the mean, if the reference does not name it."""
        given = {name: [reference[name]] for name in self.names if name in reference}
        if not given:
            return np.zeros(sum(map(len, self._centres)))
        if len(given) < len(self.names):
            raise InputError(f"proxy_reference needs both {self.names[0]!r} and {self.names[1]!r}.")
        frame = pd.DataFrame(given, index=["proxy_reference"])
        if not self._is_numeric and self._levels and self._categories(frame)[0, 0] not in self._levels.categories_[0]:
            raise InputError(
                f"proxy_reference={frame.iloc[0, 0]!r} is not a value of the proxy {self.names[0]!r}, which has "
                f"{list(self._levels.categories_[0][:10])}."
            )
        return self.encode(frame)[0]

    def _features(self, frame: pd.DataFrame) -> list[Array]:
        """Return the blocks of features before they are centred and scaled."""
        parts = [self._points(frame)] if self._is_numeric else []
        if self._levels is not None:
            parts.append(self._levels.transform(self._categories(frame)))
        if self._landmarks is not None:
            parts.append(np.exp(-euclidean_distances(parts[0], self._landmarks, squared=True) / self._bandwidth))
        return parts

    def _categories(self, frame: pd.DataFrame) -> Any:
        if self._is_numeric:
            return self._points(frame)
        return np.array([["" if pd.isna(value) else str(value).strip()] for value in frame.iloc[:, 0]], dtype=object)

    def _points(self, frame: pd.DataFrame) -> Array:
        """Return a quantity as it is, and a place as a point on the unit sphere."""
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
    """Return a frame as an array of numbers. Refuse a cell that is missing or is not a finite number."""
    numeric = all(map(pd.api.types.is_numeric_dtype, frame.dtypes))
    numbers = (frame if numeric else frame.apply(pd.to_numeric, errors="coerce")).to_numpy(float, na_value=np.nan)
    if not np.isfinite(numbers).all():
        row, column = np.argwhere(~np.isfinite(numbers))[0]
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
