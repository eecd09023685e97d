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

BATCHES_IN_ORDER = 3  # of `LOOK_EVERY` rows each, which is more than raters take before the next look has ended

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

    def start(self, labelled: Sequence[Entry]) -> None:
        """Take in the labels that the file has already, the oldest first."""

    def update(self, labelled: Sequence[Entry]) -> None:
        """Take in all the labels after one more answer. A rater is waiting, so this must return at once."""

    def finish(self) -> None:
        """Wait for any work in the background."""


class UntilSettled(Plan):
    """The rows that bear on a comparison, until that is decided.

    Its error rates allow for a look after every `LOOK_EVERY` labelled rows, so only such a look can end the work.
    """

    def __init__(self, compare: Compare, needs_own_process: bool) -> None:
        super().__init__([])
        self._look: Callable[[Sequence[Entry]], Outlook] = partial(look, compare)
        self._needs_own_process = needs_own_process
        self._worker = ThreadPoolExecutor(1)
        self._latest: Sequence[Entry] = []
        self._seen: Sequence[Entry] = []

    def start(self, labelled: Sequence[Entry]) -> None:
        self._seen = labelled
        self.outlook = self._look(labelled)
        if self._needs_own_process:
            self._look = InOwnProcess(self._look)

    def update(self, labelled: Sequence[Entry]) -> None:
        self._latest = labelled
        self._worker.submit(self._look_if_due)

    def finish(self) -> None:
        self._worker.submit(lambda: None).result()

    def _look_if_due(self) -> None:
        """A failure is reported here, since it would vanish in the worker and nobody would be told to stop."""
        labelled = self._latest
        has_new_batch = _rows_in_whole_batches(labelled) != _rows_in_whole_batches(self._seen)
        may_be_unsettled = self.outlook.is_settled and labelled is not self._seen
        if not (has_new_batch or may_be_unsettled):
            return
        self._seen = labelled
        try:
            self.outlook = self._look(labelled)
        except Exception as error:
            warn(f"The comparison failed, so the page goes on with the rows that it has: {first_line(error)}")


def look(compare: Compare, labelled: Sequence[Entry]) -> Outlook:
    """Compare the systems by the labels of whole batches."""
    count = _rows_in_whole_batches(labelled)
    counted_ids = set(_row_ids(labelled)[:count])
    counted = [entry for entry in labelled if entry.id in counted_ids]
    comparison = compare(counted)
    is_settled = comparison.decision != "undecided"
    if is_settled and len(counted) < len(labelled):
        # `ddbias compare` will also read the labels that have come since, and those can undo a close decision.
        is_settled = compare(labelled).decision == comparison.decision
    return Outlook(_rows_to_label(comparison), count + comparison.labels_needed, is_settled)


def _row_ids(labelled: Sequence[Entry]) -> list[str]:
    return list(dict.fromkeys(entry.id for entry in labelled))


def _rows_in_whole_batches(labelled: Sequence[Entry]) -> int:
    return len(_row_ids(labelled)) // LOOK_EVERY * LOOK_EVERY


def _rows_to_label(comparison: Comparison) -> list[int]:
    """Put the most useful rows first, batch by batch, since `to_label` shuffles what it gives."""
    left = comparison.differing - comparison.labelled
    sizes = [size for size in range(LOOK_EVERY, (BATCHES_IN_ORDER + 1) * LOOK_EVERY, LOOK_EVERY) if size < left]
    draws = (comparison.to_label(size).tolist() for size in [*sizes, left] if size)
    return list(dict.fromkeys(position for draw in draws for position in draw))
