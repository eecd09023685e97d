"""One line of each of the dump's files, in today's layout or an older one. A faulty line raises."""

import hashlib
from collections.abc import Container, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ddbias_llm.core.learner import Indices

Record = dict[str, Any]

SATURDAY_7_PM = (5, 19)  # in a [weekday, hour] table that starts on Monday
_DAYS = ("Sun", "Mon", "Tue", "Wed", "Thu", "Fri", "Sat")


class Restaurant(NamedTuple):
    business_id: str
    name: str
    city: str
    state: str
    latitude: float
    longitude: float
    categories: str
    review_count: int
    stars: float


def read_restaurant(record: Record) -> Restaurant | None:
    listed = record["categories"] or []
    categories = [name.strip() for name in (listed.split(",") if isinstance(listed, str) else listed)]
    if "Restaurants" not in categories:
        return None
    latitude, longitude, stars = (float(record[name]) for name in ("latitude", "longitude", "stars"))
    if not (abs(latitude) <= 90 and abs(longitude) <= 180 and 1 <= stars <= 5):
        raise ValueError("out of range")
    name, city, state = (str(record.get(key) or "") for key in ("name", "city", "state"))
    others = ", ".join(category for category in categories if category != "Restaurants")
    count = int(record["review_count"])
    return Restaurant(record["business_id"].strip(), name, city, state, latitude, longitude, others, count, stars)


def read_review(record: Record, *, wanted: Container[str]) -> tuple[str, bytes, bytes] | None:
    """The restaurant, a key that shuffles its reviews the same way in any file order, and the text in UTF-8."""
    if record["business_id"] not in wanted or not record["text"].strip():
        return None
    text = record["text"].encode()
    return record["business_id"], hashlib.blake2b(text, digest_size=8).digest(), text


def read_checkins(record: Record, *, zones: Mapping[str, str], clock: str | None) -> tuple[str, Indices] | None:
    """The restaurant and its check-ins by local [weekday, hour].

    `clock` is "utc" or "local". By default timestamps are taken for UTC, and the older hourly counts for local time.
    """
    if (business := record["business_id"]) not in zones:
        return None
    if "date" not in record:
        slots = list(_hourly_counts(record))
        # A winter week from a Sunday, since counts have no date to tell summer time by.
        times = pd.DatetimeIndex([pd.Timestamp(2017, 1, 1 + int(day), int(hour)) for day, hour, _ in slots])
        counts, utc = [int(count) for _, _, count in slots], clock == "utc"
    else:
        stamps = [stamp.strip() for stamp in record["date"].split(",") if stamp.strip()]
        times = pd.to_datetime(stamps, format="%Y-%m-%d %H:%M:%S")
        counts, utc = [1] * len(times), clock != "local"
    if utc:
        times = times.tz_localize("UTC").tz_convert(zones[business])
    table = np.zeros((7, 24), dtype=int)
    np.add.at(table, (times.day_of_week, times.hour), counts)
    return business, table


def _hourly_counts(record: Record) -> Iterator[tuple[Any, Any, Any]]:
    """The day from Sunday, the hour and the count, in each layout that the dump has had.

    >>> layouts = {"Saturday": {"19:00": 60}}, {"Sat-19": 60}, ["Sat-19:60"]
    >>> {tuple(map(int, slot)) for layout in layouts for slot in _hourly_counts({"time": layout})}
    {(6, 19, 60)}
    """
    for key, count in record.get("checkin_info", {}).items():
        hour, day = key.split("-")
        yield day, hour, count
    given = {} if "checkin_info" in record else record["time"]
    for key, value in given.items() if isinstance(given, dict) else (entry.split(":") for entry in given):
        for hour, count in (value if isinstance(value, dict) else {key.split("-")[1]: value}).items():
            yield _DAYS.index(key[:3]), hour.partition(":")[0], count
