"""Handing rows to several raters, and taking their answers."""

import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from itertools import islice
from pathlib import Path
from typing import Literal, NamedTuple

from ddbias_llm.auditing.labelling.label_file import Entry, Label, append_entry, name_key
from ddbias_llm.auditing.labelling.page.plans import Plan
from ddbias_llm.auditing.labelling.page.rows import BlindRows
from ddbias_llm.auditing.labelling.record import without_record
from ddbias_llm.core.comparison.boundary import LOOK_EVERY

HOLD_SECONDS = 180  # after a page was last heard from; a browser may let a hidden tab report only once a minute
RETURN_SECONDS = 10  # after a restart, within which the open pages say which rows they show
COPIES_OF_A_RECORD = 3  # lines carry it after each start, and the others only its name
MOMENT = timedelta(microseconds=1)

Stage = Literal["open", "settled", "done"]


class Hold(NamedTuple):
    position: int
    renewed: float


class Progress(NamedTuple):
    stage: Stage
    done: int  # rows
    total: int
    is_estimate: bool  # whether the total is
    second_opinions_left: int
    skipped: int


class Desk:
    """Each row goes to one rater, except that `overlap` labelled rows go to a second. Calls must come one at a time."""

    def __init__(self, path: Path, rows: BlindRows, plan: Plan, overlap: int) -> None:
        self.rows, self.plan = rows, plan
        self._path, self._overlap = path, overlap
        self._entries: dict[tuple[int, str], Entry] = {}  # by position and rater, in the order of their first answers
        self._raters_of: dict[int, set[str]] = defaultdict(set)
        self._holds: dict[str, Hold] = {}
        self._lines_by_record: Counter[str] = Counter()
        for entry in rows.earlier:
            self._record(entry)
        self._asked_again = {rows.position_of[entry.id] for entry in self._labelled} & plan.asked_again
        plan.start(self.entries)
        self._not_heard_from = {key for _, key in self._entries}
        self._started = time.monotonic()

    @property
    def entries(self) -> list[Entry]:
        return list(self._entries.values())

    def entry(self, rater: str, position: int) -> Entry | None:
        return self._entries.get((position, name_key(rater)))

    def history(self, rater: str) -> list[int]:
        """Return the rows that a rater has answered, the first one first."""
        own_key = name_key(rater)
        return [position for position, key in self._entries if key == own_key]

    def next_row(self, rater: str, on_screen: int | None = None) -> int | None:
        """Return the row that a rater holds, or else a new one. After a restart, they hold the row `on_screen`."""
        key, now = name_key(rater), time.monotonic()
        self._not_heard_from.discard(key)
        own = self._holds.pop(key, None)
        self._holds = {other: hold for other, hold in self._holds.items() if now - hold.renewed < HOLD_SECONDS}
        if self.plan.outlook.is_settled:
            return None
        position = own.position if own else on_screen
        if position is None or self.entry(rater, position):
            position = self._choose(key)
        if position is not None:
            self._holds[key] = Hold(position, now)
        return position

    def release(self, rater: str) -> None:
        self._holds.pop(name_key(rater), None)

    def save(self, rater: str, position: int, labels: Mapping[str, Label], skip: str, note: str, swapped: bool) -> None:
        """Put an answer on the disk. It replaces the rater's earlier one, even if that came from a faster clock."""
        row_id, draw = self.rows.id_of[position], self.rows.draw_of(position)
        entry = Entry(row_id, rater, datetime.now(UTC), labels, skip, note, swapped, draw)
        if earlier := self.entry(rater, position):
            entry = replace(entry, id=earlier.id, draw=earlier.draw, time=max(entry.time, earlier.time + MOMENT))
        short = without_record(entry.draw)
        record = entry.draw.removeprefix(short)
        has_copies = self._lines_by_record[record] >= COPIES_OF_A_RECORD
        append_entry(self._path, replace(entry, draw=short) if has_copies else entry)
        self._lines_by_record[record] += 1
        self._asked_again.discard(position)
        self._record(entry)
        self.plan.update(self.entries)

    def progress(self) -> Progress:
        outlook = self.plan.outlook
        skipped = sum(bool(entry.skip) for entry in self._entries.values())
        second_opinions_left = max(self._overlap - self._count_labelled_twice(), 0)
        second_opinions_left = min(second_opinions_left, len(self._labelled_by_one()))
        left = len(outlook.rows) - len(self._raters_of.keys() & outlook.rows)
        stage: Stage = "settled" if outlook.is_settled else "open" if left else "done"
        if outlook.goal is None:
            return Progress(stage, len(outlook.rows) - left, len(outlook.rows), False, second_opinions_left, skipped)
        done = len({entry.id for entry in self._labelled})
        next_look = (done // LOOK_EVERY + 1) * LOOK_EVERY
        total = min(max(outlook.goal, next_look), done + left) if stage == "open" else done
        return Progress(stage, done, total, stage == "open", second_opinions_left, skipped)

    def _choose(self, key: str) -> int | None:
        """Second opinions come first, so that they are there whenever the raters stop."""
        held = {hold.position for hold in self._holds.values()}
        second_opinions = self._count_labelled_twice() + len(held & self._raters_of.keys())
        if second_opinions < self._overlap:
            for position in self._labelled_by_one():
                if position not in held and key not in self._raters_of[position]:
                    return position
        free = (row for row in self.plan.outlook.rows if self._is_open(row, key) and row not in held)

        # Just after a restart, the first free rows may still be on other raters' screens.
        has_just_started = time.monotonic() - self._started < RETURN_SECONDS
        first_free = list(islice(free, 1 + has_just_started * len(self._not_heard_from)))
        return first_free[-1] if first_free else None

    def _is_open(self, position: int, key: str) -> bool:
        raters = self._raters_of.get(position, ())
        return not raters or (position in self._asked_again and key not in raters)

    def _record(self, entry: Entry) -> None:
        position, key = self.rows.position_of[entry.id], name_key(entry.rater)
        self._entries[position, key] = entry
        self._raters_of[position].add(key)

    @property
    def _labelled(self) -> list[Entry]:
        return [entry for entry in self._entries.values() if entry.labels]

    def _labelled_by_one(self) -> list[int]:
        """Return the rows that only one rater has seen, and has labelled."""
        labelled = (position for (position, _), entry in self._entries.items() if entry.labels)
        return [position for position in labelled if len(self._raters_of[position]) == 1]

    def _count_labelled_twice(self) -> int:
        counts = Counter(position for (position, _), entry in self._entries.items() if entry.labels)
        return sum(count > 1 for count in counts.values())
