"""Handing the rows of a draw to several raters, taking their answers, and knowing when the work is done."""

import multiprocessing
import signal
import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import partial
from hashlib import blake2b
from itertools import islice
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Generic, Literal, NamedTuple, Protocol, TypeVar

from ddbias_llm.data.tables import Table
from ddbias_llm.errors import first_line, warn
from ddbias_llm.labels.draw import Draw
from ddbias_llm.labels.filled import Entry, Label, append_entry, name_key
from ddbias_llm.labels.ids import RowId, find_rows
from ddbias_llm.labels.record import Mark, without_record
from ddbias_llm.stats.decision import LOOK_EVERY

Result = TypeVar("Result")

HOLD_SECONDS = 180  # after a page was last heard from; a browser may let a hidden tab report only once a minute
RETURN_SECONDS = 10  # after a restart, within which the open pages say which rows they show
COPIES_OF_A_RECORD = 3  # lines carry it after each start, and the others only its name
MAX_ROWS_IN_A_THREAD = 5000  # On a larger sheet, a comparison beside the server would make the raters wait.
MOMENT = timedelta(microseconds=1)

Stage = Literal["open", "settled", "done"]


class BlindRows:
    """The rows of a draw, and those that `earlier` entries are about. Such a row keeps its earlier id.

    Only their ids and texts are kept here, so nothing else can be sent to a rater.
    """

    def __init__(self, draw: Draw, sides: int, earlier: Sequence[Entry]) -> None:
        positions = draw.rows.tolist()
        found = _find(draw.table, earlier, sides)
        self.earlier = [entry for entry, _ in found]  # those of the entries that have a row
        self.position_of = dict(zip(draw.ids, positions, strict=True)) | {entry.id: row for entry, row in found}
        self.id_of = {position: row_id for row_id, position in self.position_of.items()}
        self._record, self._drawn = draw.record, dict(zip(positions, draw.cells, strict=True))
        self._drawn_earlier = {row: entry.draw for entry, row in found}
        shown = [draw.table.column(name).tolist() for name in draw.record.shown]
        self._contexts, self._texts = shown[0] if len(shown) > sides else None, shown[-sides:]

    def draw_of(self, position: int) -> str:
        """Return a row's cell, with the record of the draw that brought it here."""
        if position in self._drawn:
            return f"{self._drawn[position]}-{self._record.text}"
        return self._drawn_earlier[position]

    def context(self, position: int) -> str | None:
        return self._contexts[position] if self._contexts else None

    def texts(self, position: int, is_swapped: bool) -> list[str]:
        texts = [column[position] for column in self._texts]
        return texts[::-1] if is_swapped else texts

    def is_swapped(self, row_id: str, rater: str) -> bool:
        """Toss a coin for a pair's order. It falls the same way after a restart, when the pair may still be open."""
        coin = blake2b(f"{row_id} {name_key(rater)}".encode(errors="replace")).digest()[0] % 2
        return len(self._texts) == 2 and bool(coin)


@dataclass(frozen=True)
class Outlook:
    """What is to be done, as last seen. It holds nothing of who leads."""

    rows: Sequence[int]  # positions, in the order in which to hand them out; some may be done by now
    goal: int | None = None  # about how many labelled rows will bring a decision, where one is sought
    is_settled: bool = False


class Plan:
    """The rows of one draw, which the labels do not change. A new way to end the work is a subclass."""

    def __init__(self, draw: Draw) -> None:
        self.outlook = Outlook(draw.rows.tolist())
        self.asked_again: set[int] = set()  # rows that a further rater is to label, should they have a label already

    def start(self, entries: Sequence[Entry]) -> None:
        """Take in the answers that the file has already, the oldest first."""

    def update(self, entries: Sequence[Entry]) -> None:
        """Take in all the answers after one more. A rater is waiting, so this must return at once."""

    def finish(self) -> None:
        """Wait for any work in the background."""


class Standing(Protocol):
    """What the page needs to know of a comparison."""

    @property
    def decision(self) -> str: ...

    @property
    def labels_needed(self) -> int: ...


Compare = Callable[[Sequence[Entry]], Standing]


class UntilSettled(Plan):
    """The rows that bear on a comparison, until that is decided.

    Its error rates allow for a look after every `LOOK_EVERY` labelled rows, so only such a look can end the work.
    """

    def __init__(self, draw: Draw, compare: Compare) -> None:
        super().__init__(draw)
        self.asked_again = set(self.outlook.rows)
        self._look: Callable[[Sequence[Entry]], tuple[int, bool]] = partial(look, compare)
        self._needs_own_process = len(draw.table.cells) > MAX_ROWS_IN_A_THREAD
        self._worker = ThreadPoolExecutor(1)
        self._latest: Sequence[Entry] = []
        self._seen: Sequence[Entry] = []

    def start(self, entries: Sequence[Entry]) -> None:
        self._seen = entries
        self.outlook = Outlook(self.outlook.rows, *self._look(entries))
        if self._needs_own_process:
            self._look = InOwnProcess(self._look)

    def update(self, entries: Sequence[Entry]) -> None:
        self._latest = entries
        self._worker.submit(self._look_if_due)

    def finish(self) -> None:
        self._worker.submit(lambda: None).result()

    def _look_if_due(self) -> None:
        """A failure is reported here, since it would vanish in the worker and nobody would be told to stop."""
        entries = self._latest
        has_new_batch = _rows_in_whole_batches(entries) != _rows_in_whole_batches(self._seen)
        may_be_unsettled = self.outlook.is_settled and entries is not self._seen
        if not (has_new_batch or may_be_unsettled):
            return
        self._seen = entries
        try:
            self.outlook = Outlook(self.outlook.rows, *self._look(entries))
        except Exception as error:
            warn(f"The comparison failed, so the page goes on with the rows that it has: {first_line(error)}")


class Hold(NamedTuple):
    position: int
    renewed: float


class Progress(NamedTuple):
    stage: Stage
    done: int  # rows
    total: int
    is_estimate: bool  # whether the total is
    skipped: int
    second_opinions_done: int
    second_opinions_left: int


class Desk:
    """Each row goes to one rater, except that `overlap` labelled rows go to a second. Calls must come one at a time."""

    def __init__(self, path: Path, rows: BlindRows, plan: Plan, overlap: int) -> None:
        self.rows, self.plan = rows, plan
        self.path, self._overlap = path, overlap
        self._entries: dict[tuple[int, str], Entry] = {}  # by position and rater, in the order of their first answers
        self._raters_of: dict[int, set[str]] = defaultdict(set)
        self._holds: dict[tuple[str, str], Hold] = {}  # by rater and browser tab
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

    def next_row(self, rater: str, tab: str, on_screen: int | None = None) -> int | None:
        """Return the row that a rater's tab holds, or else a new one. After a restart, it holds the row `on_screen`."""
        key, now = name_key(rater), time.monotonic()
        self._not_heard_from.discard(key)
        own = self._holds.pop((key, tab), None)
        self._holds = {
            (other, its_tab): hold
            for (other, its_tab), hold in self._holds.items()
            if now - hold.renewed < HOLD_SECONDS and (hold.position, other) not in self._entries
        }
        if self.plan.outlook.is_settled:
            return None
        position = own.position if own else on_screen
        if position is None or self.entry(rater, position):
            position = self._choose(key)
        if position is not None:
            self._holds[key, tab] = Hold(position, now)
        return position

    def release(self, rater: str, tab: str) -> None:
        self._holds.pop((name_key(rater), tab), None)

    def save(self, rater: str, position: int, labels: Mapping[str, Label], skip: str, note: str, swapped: bool) -> None:
        """Put an answer on the disk. It replaces the rater's earlier one, even if that came from a faster clock."""
        row_id, draw = self.rows.id_of[position], self.rows.draw_of(position)
        entry = Entry(row_id, rater, datetime.now(UTC), labels, skip, note, swapped, draw)
        if earlier := self.entry(rater, position):
            entry = replace(entry, id=earlier.id, draw=earlier.draw, time=max(entry.time, earlier.time + MOMENT))
        short = without_record(entry.draw)
        record = entry.draw.removeprefix(short)
        has_copies = self._lines_by_record[record] >= COPIES_OF_A_RECORD
        append_entry(self.path, replace(entry, draw=short) if has_copies else entry)
        self._lines_by_record[record] += 1
        self._asked_again.discard(position)
        self._record(entry)
        self.plan.update(self.entries)

    def progress(self) -> Progress:
        outlook = self.plan.outlook
        skipped = sum(bool(entry.skip) for entry in self._entries.values())
        left = len(outlook.rows) - len(self._raters_of.keys() & outlook.rows)
        stage: Stage = "settled" if outlook.is_settled else "open" if left else "done"
        twice = min(self._count_labelled_twice(), self._overlap)
        to_repeat = 0 if outlook.is_settled else min(self._overlap - twice, len(self._labelled_by_one()) + left)
        if outlook.goal is None:
            return Progress(stage, len(outlook.rows) - left, len(outlook.rows), False, skipped, twice, to_repeat)
        done = len({entry.id for entry in self._labelled})
        next_look = (done // LOOK_EVERY + 1) * LOOK_EVERY
        total = min(max(outlook.goal, next_look), done + left) if stage == "open" else done
        return Progress(stage, done, total, stage == "open", skipped, twice, to_repeat)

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
        if first_free:
            return first_free[-1]

        # The last rows may be held by a tab that this rater has closed.
        return next((hold.position for (other, _), hold in self._holds.items() if other == key), None)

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


def look(compare: Compare, entries: Sequence[Entry]) -> tuple[int, bool]:
    """Compare by the labels of whole batches. Returns about how many rows a decision takes, and whether it is there."""
    count = _rows_in_whole_batches(entries)
    uncounted = set(_labelled_rows(entries)[count:])
    comparison = compare([entry for entry in entries if (entry.id, entry.draw) not in uncounted])
    is_settled = comparison.decision != "undecided"
    if is_settled and uncounted:
        # `ddbias compare` will also read the labels that have come since, and those can undo a close decision.
        is_settled = compare(entries).decision == comparison.decision
    return count + comparison.labels_needed, is_settled


def _find(table: Table, entries: Sequence[Entry], sides: int) -> list[tuple[Entry, int]]:
    ids = []
    for entry in entries:
        if row_id := RowId.parse(entry.id):
            mark = Mark.parse(entry.draw, row_id)
            ids.append((entry, row_id._replace(exact=mark.exact) if mark else row_id))
    found = find_rows(table, (row_id for _, row_id in ids), sides)
    return [(entry, found[row_id].position) for entry, row_id in ids if row_id in found]


class InOwnProcess(Generic[Result]):
    """Calls a function in another process, where it cannot keep requests waiting for the interpreter's lock.

    The function is pickled once. Unlike a pool's worker, its process ends by itself when this one is killed.
    """

    def __init__(self, function: Callable[[Any], Result]) -> None:
        context = multiprocessing.get_context("spawn")  # A forked process would keep the server's port.
        self._connection, other_end = context.Pipe()
        with other_end:
            context.Process(target=_answer_calls, args=(other_end,), daemon=True).start()
        self._connection.send(function)

    def __call__(self, argument: Any) -> Result:
        self._connection.send(argument)
        result, problem = self._connection.recv()
        if problem:
            raise RuntimeError(problem)
        return result


def _answer_calls(connection: Connection) -> None:
    """Ctrl+C and the function's warnings are left to the caller, who has called it once already."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    warnings.simplefilter("ignore")
    with suppress(EOFError, OSError):
        function = connection.recv()
        while True:
            argument = connection.recv()
            try:
                reply = function(argument), ""
            except Exception as error:
                reply = None, first_line(error)
            connection.send(reply)


def _labelled_rows(entries: Sequence[Entry]) -> list[tuple[str, str]]:
    """List the labelled rows. One that a later draw asked for again counts again."""
    return list(dict.fromkeys((entry.id, entry.draw) for entry in entries if entry.labels))


def _rows_in_whole_batches(entries: Sequence[Entry]) -> int:
    return len(_labelled_rows(entries)) // LOOK_EVERY * LOOK_EVERY
