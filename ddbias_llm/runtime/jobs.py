"""A run from its queries to its output."""

import gc
import hashlib
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from datetime import timedelta
from itertools import islice
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, Any, TypeVar

import numpy as np
import pandas as pd
from joblib import cpu_count
from threadpoolctl import threadpool_limits

from ddbias_llm.data.columns import InputColumns
from ddbias_llm.data.files import check_output, is_stream, remove_drafts
from ddbias_llm.data.rows import Rows, as_items, as_table, is_blank, name_rows
from ddbias_llm.data.tables import Table, TableFile, check_writable, write_parts
from ddbias_llm.data.tables.table import summary_rows
from ddbias_llm.errors import InputError, require, warn
from ddbias_llm.fitted import Method
from ddbias_llm.learner import Array, Flags
from ddbias_llm.pipeline import DDbiasPipeline, steps_of
from ddbias_llm.progress import progress
from ddbias_llm.runtime.journal import Identity, Journal, journal_of, log_of, method_of, precision_of
from ddbias_llm.steps import CHUNK_ROWS, COLUMNS, FLAGS, TERM_PREFIX, RowWarnings, Steps, as_details

# The input of a run. It is checked from end to end first, so that no mistake in it waits for hours of work.

CHECKED_AT_ONCE = 4096
SET_ASIDE_IN_MEMORY = 1_000_000  # bytes, past which cells that wait for their check go to a temporary file


class Queries:
    """`added` are the columns that the output gains, besides the terms if it is to `explain`."""

    def __init__(
        self, file: TableFile, columns: InputColumns, output: Path | None, *, extra: list[str], explain: bool
    ) -> None:
        self._file, self._columns, self._stamp = file, columns, _stamp(file.path)
        self.added, self.explain, self.originals = [*COLUMNS, *extra], explain, file.originals
        if taken := [name for name in file.header if name in self.added or (explain and name.startswith(TERM_PREFIX))]:
            raise InputError(
                f"{file.path} already has a column {taken[0]!r}, which the output adds; rename or remove it."
            )
        self._marks: dict[str, set[str]] = {name: set() for name in columns.numeric}
        self.count = 0
        with SpooledTemporaryFile(SET_ASIDE_IN_MEMORY) as set_aside:
            summaries = self._read_through(output, set_aside)
            self._check_numbers(set_aside)
        if summaries:
            warn(f"{file.path}, {name_rows(summaries)}: what looks like a summary of the rows above is predicted too.")

    def parts(self, rows: int, skip: int = 0) -> Iterator[Table]:
        for part in self._file.parts(rows, skip):
            self._check_unchanged()
            yield part
        self._check_unchanged()

    def of(self, part: Table) -> dict[str, Any]:
        """The arguments of `predict`."""
        return self._columns.arguments(part, self._marks)

    def blank(self, part: Table, among: Flags) -> Flags:
        """Which rows have no text. Only those `among` are looked at."""
        if not among.any():
            return among
        blank, texts = among.copy(), replace(part, cells=part.cells[among]).texts(self._columns.texts)
        blank[among] = [is_blank(tuple(row)) for row in texts.to_numpy()]
        return blank

    def _read_through(self, output: Path | None, set_aside: IO[bytes]) -> list[int]:
        """Count the rows, make their digest and check their texts. Return the last rows that look like a summary.

        How a number is read depends on its whole column, so the scores and covariates are `set_aside` for later.
        """
        columns = self._columns
        text_columns, others = replace(columns, scores=(), covariates=()), [*columns.scores, *columns.covariates]
        # Without the later options this is what format 1 recorded, as it must stay.
        read: list[object] = [self._file.header, columns.texts, next(iter(columns.scores), None), *columns.scores[1:]]
        read += filter(None, [columns.context, columns.covariates, self.explain])
        digest = hashlib.sha256(ascii(read).encode())
        for part in self.parts(CHECKED_AT_ONCE):
            self._marks = {name: marks | part.notations(name) for name, marks in self._marks.items()}
            check_writable(part.cells, output, self.count)
            given = text_columns.arguments(part)
            Rows.of(as_items(given.pop("texts"), "texts"), list(columns.texts), **given)
            if others:
                cells = part.cells.iloc[:, sorted(set(map(part.position, others)))]
                pickle.dump(replace(part, cells=cells, originals=None), set_aside)
            digest.update(ascii(part.cells.to_numpy().tolist()).encode())
            self.count += len(part.cells)
        self.digest = digest.hexdigest()
        return summary_rows(part.cells)

    def _check_numbers(self, set_aside: IO[bytes]) -> None:
        columns, end = replace(self._columns, texts={}, context=None), set_aside.tell()
        set_aside.seek(0)
        while set_aside.tell() < end:
            part = pickle.load(set_aside)
            given = columns.arguments(part, self._marks)
            for name in ("scores", "covariates"):
                if given[name] is not None:
                    as_table(given[name], name, len(part.cells))

    def _check_unchanged(self) -> None:
        if _stamp(self._file.path) != self._stamp:
            raise InputError(f"{self._file.path} changed while it was being read; run again once it is complete.")


def _stamp(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_size, path.stat().st_mtime_ns) if path.is_file() else None


# Copies of this process that work on the parts of a long run, so that it uses several cores.

Part = TypeVar("Part")
Result = TypeVar("Result")

MIN_ROWS = 16_000  # Fewer do not repay starting the workers.
MAX_WORKERS = 8  # One process reads and writes for them all, and further ones would only wait for it.

_work: Callable[[Any], Any]  # In a worker, this is what it does with each task.


def workers_for(rows: int) -> int:
    """Return how many processes should share so many rows.

    Only a fork starts without importing everything again, and only on Linux is it safe with the numerical libraries.
    """
    if rows < MIN_ROWS or sys.platform != "linux":
        return 1
    return min(cpu_count(), MAX_WORKERS)


def in_order(
    work: Callable[[Any], Result], tasks: Iterable[tuple[Part, Any]], workers: int
) -> Iterator[tuple[Part, Result]]:
    """Give each part with the result of `work` on its task, and with the warnings of that work, in the tasks' order.

    Only a few tasks are taken ahead, so memory stays flat. With one worker, this process does the work itself.
    """
    if workers == 1:
        yield from ((part, work(task)) for part, task in tasks)
        return
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start, (work,))
    waiting: deque[tuple[Part, Future]] = deque()
    try:
        for part, task in tasks:
            waiting.append((part, pool.submit(_run, task)))
            if len(waiting) > workers:
                yield _finished(*waiting.popleft())
        while waiting:
            yield _finished(*waiting.popleft())
    except BrokenProcessPool as error:
        raise ChildProcessError("A worker of this run was stopped, perhaps for lack of memory.") from error
    finally:
        pool.shutdown(cancel_futures=True)


def _finished(part: Part, future: Future) -> tuple[Part, Any]:
    result, given = future.result()
    for warning in given:
        warnings.warn(warning, stacklevel=1)
    return part, result


def _start(work: Callable[[Any], Any]) -> None:
    global _work
    _work = work
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent too, which ends the workers.
    threading.Thread(target=_end_with_parent, daemon=True).start()
    threadpool_limits(1)
    gc.freeze()  # A collection would copy the memory that is shared with the parent.


def _end_with_parent() -> None:
    """Wait until the parent is gone. One that is killed cannot end its workers."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _run(task: Any) -> tuple[Any, list[Warning | str]]:
    with warnings.catch_warnings(record=True) as given:
        result = _work(task)
    return result, [warning.message for warning in given]


# The processes that `accelerate launch` started, or this one alone. Only the leader speaks and writes.

Value = TypeVar("Value")

PATIENCE = timedelta(days=1)  # for the slowest process's share of a part; one that dies is noticed at once


class Processes:
    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size, self.leader = rank, size, rank == 0

    @classmethod
    @contextmanager
    def joined(cls) -> Iterator["Processes"]:
        # A job of another kind may have set WORLD_SIZE for everything that it runs; LOCAL_RANK is the launcher's.
        if "LOCAL_RANK" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
            yield cls()
            return
        require("accelerate", "A run on several processes")
        from accelerate import PartialState
        from accelerate.utils import is_cuda_available

        # It gives each process its own GPU as "cuda". Only results travel, so the GPUs need not take part in that.
        state = PartialState(cpu=not is_cuda_available(), backend="gloo", timeout=PATIENCE)
        if not state.is_main_process:
            warnings.simplefilter("ignore")
        try:
            yield cls(state.process_index, state.num_processes)
        finally:
            state.destroy_process_group()

    def check(self, paths: Sequence[Path | None], device_map: str | None) -> None:
        if self.size > 1 and device_map:
            raise InputError("--device-map gives one process every GPU; leave it out, or launch a single process.")
        if self.size > 1 and any(path and (str(path) == "-" or is_stream(path)) for path in paths):
            raise InputError("Several processes cannot share standard input or a pipe; name a file.")

    def gather(self, value: Value) -> list[Value]:
        """Every process's value, in the order of their ranks."""
        if self.size == 1:
            return [value]
        from accelerate.utils import gather_object

        try:
            return gather_object([value])
        except RuntimeError as error:
            raise ConnectionError("Another process of this run has stopped; its message says why.") from error

    def share(self, count: int) -> slice:
        """This process's part of so many rows."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)


PART_ROWS = 512  # for each process; a kill loses at most one part


def check_destination(output: Path | None, inputs: Sequence[Path | None], resume: bool, processes: Processes) -> None:
    if resume and not resumable(output):
        raise InputError("--resume needs the file that the earlier run had as its --output.")
    if processes.leader:
        check_output(output, inputs)
        if file := resumable(output):
            check_output(journal_of(file), inputs)
            check_output(log_of(file), inputs)


def resumable(output: Path | None) -> Path | None:
    """The output, if it is a file."""
    return None if output is None or str(output) == "-" or is_stream(output) else output


def how_it_began(output: Path | None, processes: Processes) -> tuple[Method, str | None]:
    """Return the method and the precision of an unfinished run, by which it is finished too."""
    journal = journal_of(file) if (file := resumable(output)) else None
    return processes.gather((method_of(journal), precision_of(journal)) if journal else (Method(), None))[0]


def predict_file(
    pipe: DDbiasPipeline,
    queries: Queries,
    level: float,
    output: Path | None,
    processes: Processes,
    escape_formulas: bool = True,
) -> None:
    steps = steps_of(pipe)
    identity = Identity.of(steps, queries.digest, level)
    for rank, other in enumerate(processes.gather(identity)):
        if changed := identity.difference(other):
            raise InputError(
                f"Processes {processes.rank} and {rank} differ in {changed}; give each machine the same files."
            )
    if not processes.leader:
        for _ in _results(pipe, queries, level, processes, skip=processes.gather(0)[0]):
            pass
    elif output is None or str(output) == "-":
        with closing(_results(pipe, queries, level, processes, skip=processes.gather(0)[0])) as results:
            write_parts(lambda: _joined(steps, queries, results), None, escape_formulas)
    else:
        with ExitStack() as stack:
            place = Path(stack.enter_context(tempfile.TemporaryDirectory()), "out") if is_stream(output) else output
            journal = stack.enter_context(closing(Journal(journal_of(place), identity, steps.method)))
            if resumed := journal.done:
                print(f"Resuming after {journal.done:,} of {queries.count:,} rows.", file=sys.stderr)
            results = _results(pipe, queries, level, processes, skip=processes.gather(journal.done)[0])
            stack.enter_context(closing(results))
            # Without a model, reading the input once more would be much of the work.
            writes_at_once = _is_light(pipe) and processes.size == 1 and not is_stream(output)
            if not writes_at_once:
                _record(results, journal)
            write_parts(
                lambda: _joined(steps, queries, _all_results(queries, results, journal)),
                output,
                escape_formulas,
                queries.originals,
            )
        journal.path.unlink(missing_ok=True)
        if resumed:
            remove_drafts(output)
            remove_drafts(journal.path)


def _is_light(pipe: DDbiasPipeline) -> bool:
    return pipe.model is None and pipe.embedder is None


def _results(
    pipe: DDbiasPipeline, queries: Queries, level: float, processes: Processes, skip: int
) -> Generator[tuple[Table, Array], None, None]:
    """Each part with all its results, of which this process computes its share."""
    # Examples in a prompt are read anew for each part, and without a model a part's upkeep is most of its cost.
    rows = CHUNK_ROWS if steps_of(pipe).shows_examples or _is_light(pipe) else PART_ROWS
    # The count is of all rows, so that a resumed run computes its last ones as an unbroken run would.
    workers = workers_for(queries.count) if _is_light(pipe) and processes.size == 1 else 1

    def own_arguments(part: Table) -> dict[str, Any]:
        return queries.of(replace(part, cells=part.cells.iloc[processes.share(len(part.cells))]))

    def predicted(arguments: dict[str, Any]) -> Array:
        details = pipe.predict_details(**arguments, level=level, flag_rows=True, explain=queries.explain)
        return details.to_numpy(dtype=float)

    tasks = ((part, own_arguments(part)) for part in queries.parts(rows * processes.size, skip))
    with progress("Predicting", initial=skip, total=queries.count, unit="row", disable=not processes.leader) as bar:
        for part, own in in_order(predicted, tasks, workers):
            yield part, np.concatenate(processes.gather(own))
            bar.update(len(part.cells))


def _record(results: Iterator[tuple[Table, Array]], journal: Journal) -> None:
    for _, table in results:
        journal.add(table)


def _all_results(
    queries: Queries, remaining: Iterator[tuple[Table, Array]], journal: Journal
) -> Iterator[tuple[Table, Array]]:
    """Give every part from the first on, and record the `remaining` ones. An output may ask for them again."""
    if journal.done or not queries.count:
        _record(remaining, journal)
        yield from _recorded(queries, journal)
        return
    for part, table in remaining:
        journal.add(table)
        yield part, table


def _recorded(queries: Queries, journal: Journal) -> Iterator[tuple[Table, Array]]:
    rows = journal.rows()
    for part in queries.parts(CHUNK_ROWS):
        yield part, np.array(list(islice(rows, len(part.cells))))


def _joined(steps: Steps, queries: Queries, results: Iterator[tuple[Table, Array]]) -> Iterator[pd.DataFrame]:
    warnings, names = RowWarnings(), steps.columns(queries.explain)
    shown = [name for name in names if name in queries.added or name not in FLAGS]
    for part, table in results:
        details = as_details(pd.DataFrame(table.reshape(-1, len(names)), part.cells.index, names))
        warnings.add(details, queries.blank(part, details["prediction"].isna().to_numpy()))
        yield pd.concat([part.cells, details[shown]], axis=1)
    warnings.warn(steps.model.window)
