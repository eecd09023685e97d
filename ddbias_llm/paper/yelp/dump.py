"""Reading the Yelp Open Dataset, in today's layout or an older one.

`Dump` parses its JSON Lines files, loose or in their tar, block by block on every core. It hands each line to one of
the `read_` functions, which returns None for a line that is not wanted and raises an error for a faulty one.
"""

import hashlib
import re
import tarfile
import zlib
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

import numpy as np
import orjson
import pandas as pd
from joblib import Parallel, delayed

from ddbias_llm.errors import InputError, first_line
from ddbias_llm.learner import Indices
from ddbias_llm.progress import progress

BLOCK_BYTES = 4 << 20
MAX_LINE_BYTES = 32 << 20  # the longest real line, one business's check-ins, has about 1 MB
MAX_NAMED_LINES = 5  # of the bad ones in each file

Item = TypeVar("Item")
Record = dict[str, Any]

_NAME = re.compile(r"(?:yelp_academic_dataset_)?(business|review|checkin)\.json")


@dataclass
class LineCount:
    """How many lines a file has, and how many of them could not be read."""

    lines: int = 0
    bad: int = 0
    first_bad: list[int] = field(default_factory=list)  # line numbers


class Dump:
    """The dump's files, by their kind: business, review or checkin. `counts` has those that have been parsed."""

    def __init__(self, path: Path, workers: int) -> None:
        self.workers = workers
        self.counts: dict[str, LineCount] = {}
        self._archive: Path | None = None
        self._files: dict[str, Any] = {}
        if path.is_dir():
            self._files = {kind: file for file in sorted(path.iterdir()) if (kind := _kind_of(file.name))}
            archives = [file for file in path.iterdir() if file.name.endswith((".tar", ".tar.gz", ".tgz"))]
            self._archive = archives[0] if len(archives) == 1 and not self._files else None
        else:
            self._archive = path
        if self._archive:
            with _archive_errors(self._archive), tarfile.open(self._archive) as archive:
                members = progress("Listing the archive", iterable=archive, unit="file")
                self._files = {kind: one for one in members if one.isfile() and (kind := _kind_of(one.name))}
        for kind in ("business", "review"):
            if kind not in self._files:
                raise InputError(
                    f"{path} has no yelp_academic_dataset_{kind}.json; name the dump's folder or tar file."
                )

    def has(self, kind: str) -> bool:
        return kind in self._files

    def parse(self, kind: str, read: Callable[[Record], Item | None]) -> Iterator[Item]:
        """Yield what `read` makes of each line, in order. A line that is no JSON, or that it refuses, is counted."""
        count = self.counts[kind] = LineCount()
        tasks = (delayed(_parse_block)(block, read) for block in self._blocks(kind))
        for items, lines, bad in Parallel(self.workers, return_as="generator", batch_size=1)(tasks):
            count.first_bad += [count.lines + number for number in bad[: MAX_NAMED_LINES - len(count.first_bad)]]
            count.lines, count.bad = count.lines + lines, count.bad + len(bad)
            yield from items

    def _blocks(self, kind: str) -> Iterator[bytes]:
        with (
            self._open(kind) as (file, size),
            progress(f"Reading {kind}", total=size, unit="B", unit_scale=True) as bar,
        ):
            while block := file.read(BLOCK_BYTES):
                rest = file.readline(MAX_LINE_BYTES)
                if len(rest) == MAX_LINE_BYTES:
                    raise InputError(f"The {kind} file has a line of over 32 MB; it must hold one JSON object a line.")
                bar.update(len(block) + len(rest))
                yield block + rest

    @contextmanager
    def _open(self, kind: str) -> Iterator[tuple[IO[bytes], int]]:
        entry = self._files[kind]
        if self._archive is None:
            with entry.open("rb") as file:
                yield file, entry.stat().st_size
            return
        with _archive_errors(self._archive), tarfile.open(self._archive) as archive:
            file = archive.extractfile(entry)
            assert file is not None
            yield file, entry.size


def _kind_of(path: str) -> str | None:
    match = _NAME.fullmatch(Path(path).name)
    return match[1] if match else None


@contextmanager
def _archive_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (tarfile.TarError, EOFError, zlib.error) as error:
        raise InputError(
            f"{path} is not a whole tar archive ({first_line(error).rstrip(':')}). If it is Yelp's zip, unzip it and "
            "name the tar inside; if the download broke off, fetch it again."
        ) from error


def _parse_block(block: bytes, read: Callable[[Record], Item | None]) -> tuple[list[Item], int, list[int]]:
    """Return a block's items, its number of lines, and the numbers of its bad lines."""
    items, bad = [], []
    lines = block.removeprefix(b"\xef\xbb\xbf").splitlines()
    for number, line in enumerate(lines, start=1):
        try:
            if line.strip() and (item := read(orjson.loads(line))) is not None:
                items.append(item)
        except (AttributeError, KeyError, TypeError, ValueError):
            bad.append(number)
    return items, len(lines), bad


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
    """Read a business, if it is a restaurant."""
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
    """Return the restaurant, a key that shuffles its reviews alike in any order of the file, and the text in UTF-8."""
    if record["business_id"] not in wanted or not record["text"].strip():
        return None
    text = record["text"].encode()
    return record["business_id"], hashlib.blake2b(text, digest_size=8).digest(), text


def read_checkins(record: Record, *, zones: Mapping[str, str], clock: str | None) -> tuple[str, Indices] | None:
    """Return the restaurant and its check-ins by local [weekday, hour].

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
    """Yield the day from Sunday, the hour and the count, in each layout that the dump has had.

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
