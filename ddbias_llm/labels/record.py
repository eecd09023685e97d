"""The record of a draw, which says what its labels stand for and what the raters were asked.

Every drawn row carries a cell `draw-NAME-MARK`, and up to a hundred of them carry `-RECORD` after that. So the record
goes wherever the rows go. NAME is a hash of the record. MARK holds the row's pool and a hash of its exact texts, masked
so that a rater learns nothing from it. RECORD is compressed JSON in Base64, whose fields are in
docs/reference/formats.md.
"""

import json
import math
import re
import shlex
import zlib
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from hashlib import blake2b
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from ddbias_llm.data.replies import ClassReader, ReplyReader
from ddbias_llm.data.statements import word_key
from ddbias_llm.data.tables import Table
from ddbias_llm.errors import InputError
from ddbias_llm.labels.ids import EXACT_BITS, Hashes, RowId, exact_hashes, mix
from ddbias_llm.learner import Flags, Indices

FORMAT = 1
MAX_FINGERPRINTS = 5000  # in one record, which then still fits a workbook's cell
MAX_POOLS = 200
MAX_COPIES = 100  # of the record in one blind sheet
MAX_RECORD_BYTES = 1_000_000
UNCHANGED_SHARE = 0.995  # of a large pool's sample must be there for the rest to count as there too

_POOL_BITS = 64 - EXACT_BITS
_FINGERPRINT_BYTES = 3
_CELL = re.compile(r"draw-([0-9a-f]{8})-([0-9a-f]{16})(?:-([\w=-]+))?", re.ASCII)


class Task(NamedTuple):
    """What the raters were asked. A draw that was told no scale, choices or classes has none."""

    criteria: Sequence[str]  # the columns to fill in
    scale: tuple[float, float] | None = None
    choices: Sequence[str] = ()  # from the lowest value to the highest
    classes: Sequence[str] = ()

    @classmethod
    def of(cls, criteria: Sequence[str], reader: ReplyReader) -> "Task":
        """Describe the labels that a reader takes."""
        if isinstance(reader, ClassReader):
            return cls(criteria, classes=[name for name, _ in reader.words])
        if reader.words:
            return cls(criteria, choices=[word for word, _ in sorted(reader.words, key=lambda choice: choice[1])])
        is_bounded = math.isfinite(reader.low) and math.isfinite(reader.high)
        return cls(criteria, (float(reader.low), float(reader.high)) if is_bounded else None)

    def check(self, reader: ReplyReader, path: Path) -> None:
        """Refuse a file's labels if they were given on another scale, or among other choices, than the reader's."""
        if isinstance(reader, ClassReader):
            return  # A name means the same beside any other classes, and one that is no class is refused later.
        if self.classes and not reader.words:
            raise InputError(
                f"The raters of {path} were asked for classes, which have no order. Give them as classes "
                f"(--classes {shlex.quote(','.join(self.classes))}), or leave that file out."
            )
        if not self._fits(reader):
            raise InputError(
                f"The raters of {path} were asked for {self}, and this command takes {reader}. Give the --scale, "
                "--label-range or --choices that they had, or leave that file out."
            )

    def _fits(self, reader: ReplyReader) -> bool:
        """Say whether the labels still mean what they meant. Choices may have been added, or have new values."""
        if self.scale and math.isfinite(reader.high - reader.low):
            return self.scale == (reader.low, reader.high)
        if not (self.choices and reader.words):
            return True
        value_of = {word_key(word): value for word, value in reader.words}
        values = np.array([value_of.get(word_key(word), np.nan) for word in self.choices])
        return bool(np.isfinite(values).all() and (np.diff(values) >= 0).all())

    def __str__(self) -> str:
        return f"a number from {self.scale[0]:g} to {self.scale[1]:g}" if self.scale else ", ".join(self.choices)


class ShownRows:
    """A sheet's rows as raters see them. A system that gives one text several times has that many different rows."""

    def __init__(self, table: Table, shown: Sequence[str], systems: Indices) -> None:
        self.shown, self._systems = list(shown), systems
        self.texts = exact_hashes(table.cells.iloc[:, [table.position(name) for name in shown]])
        repeats = pd.Series(systems).groupby([systems, self.texts]).cumcount().to_numpy(np.uint64)
        self._keys = mix(self.texts + repeats)
        self.fingerprints = self._keys % np.uint64(256**_FINGERPRINT_BYTES)

    def in_sample(self, one_in: int) -> Flags:
        """Mark one row in so many, by its content alone."""
        return (self._keys >> np.uint64(32)) % np.uint64(one_in) == 0

    def like_their_sample(self, is_sampled: Flags, is_member: Flags) -> Flags:
        """Mark the rows of each kind whose sampled rows are members. A kind without any goes by its system."""
        members = pd.Series(is_member[is_sampled])
        of_kind = members.groupby(self._kinds[is_sampled]).mean().reindex(range(self._kinds.max() + 1))
        of_system = members.groupby(self._systems[is_sampled]).mean().reindex(range(self._systems.max() + 1))
        shares = of_kind.to_numpy(float)[self._kinds]
        return np.where(np.isnan(shares), of_system.to_numpy(float)[self._systems], shares) >= UNCHANGED_SHARE

    @cached_property
    def _kinds(self) -> Indices:
        """Codes for a row's system together with the others that give its answer, since a comparison's pools are so."""
        own = mix(self._systems.astype(np.uint64) + np.uint64(1))
        is_repeat = pd.DataFrame({"text": self.texts, "system": own}).duplicated().to_numpy()
        authors = pd.Series(np.where(is_repeat, np.uint64(0), own)).groupby(self.texts).transform("sum")
        return pd.factorize(mix(authors.to_numpy(np.uint64)) + own)[0]


@dataclass(frozen=True)
class RecordedPool:
    """Rows that had equal chances in a draw."""

    size: int
    chance: float | None  # None where the raters go on until there is a decision
    one_in: int  # A large pool lists only one row in so many.
    fingerprints: Hashes

    @classmethod
    def of(cls, answers: ShownRows, members: Indices, chance: float | None, most_listed: int) -> Self:
        one_in = math.ceil(len(members) / most_listed)
        listed = members[answers.in_sample(one_in)[members]]
        return cls(len(members), chance, one_in, np.unique(answers.fingerprints[listed]))

    def members(self, answers: ShownRows) -> Indices:
        """Find the pool's rows in a sheet, which may have changed since."""
        is_sampled = answers.in_sample(self.one_in)
        is_member = is_sampled.copy()
        is_member[is_sampled] = np.isin(answers.fingerprints[is_sampled], self.fingerprints)
        if self.one_in > 1:
            is_member |= ~is_sampled & answers.like_their_sample(is_sampled, is_member)
        return np.flatnonzero(is_member)

    def count_gone(self, answers: ShownRows) -> int:
        """Count about how many of the pool's rows the sheet no longer has."""
        is_gone = ~np.isin(self.fingerprints, answers.fingerprints[answers.in_sample(self.one_in)])
        return round(self.size * is_gone.sum() / max(len(is_gone), 1))

    def as_json(self) -> dict[str, Any]:
        packed = self.fingerprints.astype("<u8").view(np.uint8).reshape(-1, 8)[:, :_FINGERPRINT_BYTES]
        answers = urlsafe_b64encode(packed.tobytes()).decode()
        return {"size": self.size, "chance": self.chance, "one_in": self.one_in, "answers": answers}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        packed = np.frombuffer(urlsafe_b64decode(fields["answers"]), np.uint8).reshape(-1, _FINGERPRINT_BYTES)
        fingerprints = packed.astype(np.uint64) @ (256 ** np.arange(_FINGERPRINT_BYTES)).astype(np.uint64)
        return cls(int(fields["size"]), fields["chance"], max(int(fields["one_in"]), 1), fingerprints)


@dataclass(frozen=True)
class Record:
    shown: Sequence[str]  # the headers of the columns that the raters saw
    task: Task
    pools: Sequence[RecordedPool]
    seed: int
    round: int  # one more than that of any draw whose labels were given to this one

    @cached_property
    def name(self) -> str:
        return blake2b(self._json, digest_size=4).hexdigest()

    @cached_property
    def text(self) -> str:
        return urlsafe_b64encode(zlib.compress(self._json)).decode()

    @classmethod
    def from_text(cls, text: str) -> Self | None:
        """Read a record. Returns None if it is damaged, which the compression's checksum shows."""
        try:
            unpacking = zlib.decompressobj()
            fields = json.loads(unpacking.decompress(urlsafe_b64decode(text), MAX_RECORD_BYTES))
            if not unpacking.eof:
                return None
            version = int(fields["format"])
            if version <= FORMAT:
                scale = fields["scale"] and tuple(fields["scale"])
                task = Task(fields["criteria"], scale, fields["choices"], fields.get("classes", ()))
                pools = [RecordedPool.from_json(pool) for pool in fields["pools"]]
                return cls(fields["shown"], task, pools, fields["seed"], int(fields["round"]))
        except (ValueError, TypeError, KeyError, zlib.error):
            return None
        raise InputError(f"A draw has format {version}, and this release reads up to {FORMAT}. Upgrade ddbias-llm.")

    @cached_property
    def _json(self) -> bytes:
        about = {"format": FORMAT, "seed": self.seed, "round": self.round, "shown": self.shown}
        task = {name: asked for name, asked in self.task._asdict().items() if asked or name != "classes"}
        pools = [pool.as_json() for pool in self.pools]
        return json.dumps(about | task | {"pools": pools}).encode()


class Mark(NamedTuple):
    """What one row's cell says."""

    draw: str  # the record's name
    pool: int
    exact: int  # the hash of the row's texts, to the letter

    @classmethod
    def parse(cls, cell: str, row_id: RowId) -> "Mark | None":
        if not (match := _CELL.match(cell.strip())):
            return None
        exact, pool = divmod(int(match[2], 16) ^ _mask(match[1], row_id), 2**_POOL_BITS)
        return cls(match[1], pool, exact)

    def cell(self, row_id: RowId) -> str:
        return f"draw-{self.draw}-{(self.exact << _POOL_BITS | self.pool) ^ _mask(self.draw, row_id):016x}"


def record_pools(answers: ShownRows, pools: Sequence[Indices], chances: Sequence[float | None]) -> list[RecordedPool]:
    """List each pool's rows, or a sample of them where all would not fit."""
    all_fit = sum(map(len, pools)) <= MAX_FINGERPRINTS
    most_listed = MAX_FINGERPRINTS if all_fit else MAX_FINGERPRINTS // len(pools)
    return [RecordedPool.of(answers, *pool, most_listed) for pool in zip(pools, chances, strict=True)]


def with_copies(cells: Sequence[str], record: Record) -> list[str]:
    """Add the record to cells all over a blind sheet, so that any part of the sheet has it."""
    every = math.ceil(len(cells) / MAX_COPIES)
    return [cell if row % every else f"{cell}-{record.text}" for row, cell in enumerate(cells)]


def without_record(cell: str) -> str:
    return cell[: match.end(2)] if (match := _CELL.match(cell)) else cell


def completed(cells: Sequence[str]) -> list[str]:
    """Give each cell its draw's record, if any of them has that."""
    matches = [_CELL.fullmatch(cell) for cell in cells]
    texts = {match[1]: match[3] for match in matches if match and match[3]}
    return [
        f"{cell}-{texts[match[1]]}" if match and not match[3] and match[1] in texts else cell
        for cell, match in zip(cells, matches, strict=True)
    ]


def read_records(cells: Iterable[str]) -> dict[str, Record]:
    """Return the records that some cells hold, by their names. One whole copy is enough."""
    records: dict[str, Record] = {}
    for match in filter(None, (_CELL.match(cell.strip()) for cell in cells)):
        if match[3] and match[1] not in records and (record := Record.from_text(match[3])):
            records[match[1]] = record
    return records


def _mask(name: str, row_id: RowId) -> int:
    return int.from_bytes(blake2b(f"{name} {row_id.texts}".encode(), digest_size=8).digest())
