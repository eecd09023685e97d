"""Which rows the page hands out, and when the work is done. A new way to choose them is a subclass of `Plan`."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from ddbias_llm.auditing.comparison import Comparison
from ddbias_llm.auditing.labelling.label_file import Entry
from ddbias_llm.auditing.labelling.page.own_process import InOwnProcess
from ddbias_llm.core.comparison.boundary import LOOK_EVERY
from ddbias_llm.errors import first_line, warn

Compare = Callable[[Sequence[Entry]], Comparison]


@dataclass(frozen=True)
class Outlook:
    """What is to be done, as last seen. It holds nothing of who leads."""

    rows: Sequence[int]  # positions, in the order in which to hand them out; some may be done by now
    goal: int | None = None  # about how many labelled rows will bring a decision, where one is sought
    is_settled: bool = False


class Plan:
    """The rows of one draw, which the labels do not change."""

    def __init__(self, rows: Sequence[int]) -> None:
        self.outlook = Outlook(rows)
        self.asked_again: set[int] = set()  # rows that a further rater is to label, should they have a label already

    def start(self, entries: Sequence[Entry]) -> None:
        """Take in the answers that the file has already, the oldest first."""

    def update(self, entries: Sequence[Entry]) -> None:
        """Take in all the answers after one more. A rater is waiting, so this must return at once."""

    def finish(self) -> None:
        """Wait for any work in the background."""


class UntilSettled(Plan):
    """The rows that bear on a comparison, until that is decided.

    Its error rates allow for a look after every `LOOK_EVERY` labelled rows, so only such a look can end the work.
    """

    def __init__(self, rows: Sequence[int], compare: Compare, needs_own_process: bool) -> None:
        super().__init__(rows)
        self.asked_again = set(rows)
        self._look: Callable[[Sequence[Entry]], tuple[int, bool]] = partial(look, compare)
        self._needs_own_process = needs_own_process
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


def _labelled_rows(entries: Sequence[Entry]) -> list[tuple[str, str]]:
    """List the labelled rows. One that a later draw asked for again counts again."""
    return list(dict.fromkeys((entry.id, entry.draw) for entry in entries if entry.labels))


def _rows_in_whole_batches(entries: Sequence[Entry]) -> int:
    return len(_labelled_rows(entries)) // LOOK_EVERY * LOOK_EVERY
