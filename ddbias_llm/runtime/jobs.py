"""A long run of `ddbias predict`, from its input to its output, in flat memory.

The input is checked first, and then predicted part by part. Each part's results go into a journal, from which a run
that stopped resumes, and the output is written from the input and those results. The processes that `accelerate`
launched share each part. A run without a model hands whole parts to joblib's workers.
"""

import base64
import hashlib
import os
import pickle
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from itertools import chain, islice
from pathlib import Path
from tempfile import SpooledTemporaryFile, TemporaryDirectory
from typing import IO, Any, TypeVar

import numpy as np
import pandas as pd
from joblib import Parallel, cpu_count, delayed, parallel_config

from ddbias_llm.data.columns import InputColumns
from ddbias_llm.data.files import check_output, is_stream, remove_drafts
from ddbias_llm.data.rows import Rows, as_items, as_table, is_blank, name_rows
from ddbias_llm.data.tables import Table, TableFile, check_writable, write_parts
from ddbias_llm.data.tables.formats import files_of
from ddbias_llm.data.tables.table import check_free, summary_rows
from ddbias_llm.errors import InputError, require, warn
from ddbias_llm.estimator import Estimator
from ddbias_llm.findings import Diagnostic, added_up, warn_of
from ddbias_llm.learner import Array, Flags
from ddbias_llm.prediction import CHUNK_ROWS, COLUMNS, FLAGGED_KINDS, FLAGS, TERM_PREFIX, as_details, diagnose_rows
from ddbias_llm.progress import progress
from ddbias_llm.runtime import saving
from ddbias_llm.runtime.journal import FORMAT, THE_FIT, Header, Journal, cannot_resume, journal_of, log_of, read_header
from ddbias_llm.scorers.served.model import ServedModel, describe

PART_ROWS = 512  # for each process; a kill loses at most one part
PROBED_TEXT = "A text by which to know the model."  # Journals record how it was read, so it must never change.

RECHECKED_ROWS = 32  # of a journal that stored no fit
REPEATABLE_METHOD = 3  # A fit that such a journal's run made by any other method cannot be made again.
EARLIER_FIT = "earlier_fit"  # the column that marks the rows of such a fit

Parts = Iterator[tuple[Table, Array]]  # each with its results


def resumable(output: Path | None) -> Path | None:
    """Return the output if it is a file, since only a run to a file can resume."""
    return None if output is None or str(output) == "-" or is_stream(output) else output


def check_destination(output: Path | None, inputs: Sequence[Path | None], resume: bool, processes: "Processes") -> None:
    """Refuse an output that cannot be written, or that would replace an input."""
    if resume and not resumable(output):
        raise InputError("--resume needs the file that the earlier run had as its --output.")
    if processes.leader:
        check_output(output, inputs)
        if file := resumable(output):
            check_output(journal_of(file), inputs)
            check_output(log_of(file), inputs)


def unfinished_run(output: Path | None, processes: "Processes") -> Header | None:
    """Return the header of the journal that an earlier run left beside this output, if one did."""
    file = resumable(output)
    return processes.from_leader(read_header(journal_of(file)) if file and processes.leader else None)


@dataclass(frozen=True)
class Job:
    """The prediction of every row of an input.

    `settings` is a digest of the options and the files that the pipeline came from. A run that `makes_its_fit` stores
    that in its journal. With `may_change_fit`, it finishes a journal whose fit was not stored and cannot be had again.
    """

    pipe: Estimator
    queries: "Queries"
    level: float
    processes: "Processes"
    settings: str
    makes_its_fit: bool
    may_change_fit: bool

    def write(self, output: Path | None, escape_formulas: bool = True) -> None:
        """Write the input with its results, to standard output if there is no file."""
        header, processes = self._header(), self.processes
        for rank, other in enumerate(processes.gather(header)):
            if changed := header.difference(other):
                raise InputError(
                    f"Processes {processes.rank} and {rank} differ in {changed}; give each machine the same files."
                )
        if not processes.leader:
            for _ in self._predicted(skip=processes.from_leader(0)):
                pass
        elif output is None or str(output) == "-":
            with closing(self._predicted(skip=processes.from_leader(0))) as parts:
                write_parts(lambda: self._joined(parts), None, escape_formulas)
        else:
            self._write_through_journal(header, output, escape_formulas)

    @property
    def _columns(self) -> list[str]:
        return self.pipe.result_columns(self.queries.explain)

    @property
    def _is_light(self) -> bool:
        """Whether one process runs it with no model, so that reading and writing are much of the work."""
        return self.pipe.model is None and self.pipe.embedder is None and self.processes.size == 1

    def _header(self) -> Header:
        passes, model = self.pipe.passes(), self.pipe.model
        read = passes.read(Rows.of_texts([(PROBED_TEXT,) * len(passes.prompt.wording.fields)]))
        writer = ascii(describe(model)) if isinstance(model, ServedModel) else "local"
        return Header(
            format=FORMAT,
            input=self.queries.digest,
            settings=self.settings,
            rounding=passes.rounding,
            probe=np.nan_to_num(read.vectors).ravel().tolist(),
            answer=np.nan_to_num(read.values[0]).item() / passes.span,
            writer=hashlib.sha256(writer.encode()).hexdigest() if passes.has_costly_replies else None,
            precision=passes.precision,
            columns=self._columns,
        )

    def _write_through_journal(self, header: Header, output: Path, escape_formulas: bool) -> None:
        if self.makes_its_fit and resumable(output):
            header.stored_fit = base64.b64encode(saving.to_bytes(self.pipe.fitted_)).decode()
        with ExitStack() as stack:
            place = Path(stack.enter_context(TemporaryDirectory()), "out") if is_stream(output) else output
            journal = stack.enter_context(closing(Journal(journal_of(place), header)))
            if not journal.header.is_current:
                self._migrate(journal, header)
            if resumed := journal.done:
                print(f"Resuming after {journal.done:,} of {self.queries.count:,} rows.", file=sys.stderr)
            remaining = stack.enter_context(closing(self._predicted(skip=self.processes.from_leader(journal.done))))
            # A light run writes as it goes, since reading the input once more would be much of its work.
            if not self._is_light or is_stream(output):
                _record(remaining, journal)
            write_parts(
                lambda: self._joined(self._all_parts(remaining, journal), journal.header.earlier_rows),
                output,
                escape_formulas,
                self.queries.originals,
            )
        journal.path.unlink(missing_ok=True)
        if resumed:
            remove_drafts(output)
            remove_drafts(journal.path)

    def _predicted(self, skip: int) -> Generator[tuple[Table, Array], None, None]:
        """Yield each part after the first `skip` rows with all its results. This process computes its share of them."""
        queries, processes = self.queries, self.processes
        # Examples in a prompt are read anew for each part, and without a model a part's upkeep is most of its cost.
        rows = CHUNK_ROWS if self.pipe.passes().shows_examples or self._is_light else PART_ROWS
        # The count is of all rows, so that a resumed run computes its last ones as an unbroken run would.
        workers = workers_for(queries.count) if self._is_light else 1

        def own_share(part: Table) -> dict[str, Any]:
            return queries.arguments(replace(part, cells=part.cells.iloc[processes.share(len(part.cells))]))

        tasks = ((part, own_share(part)) for part in queries.parts(rows * processes.size, skip))
        finished = in_order(partial(_predict, self.pipe, self.level, queries.explain), tasks, workers)
        bar = progress("Predicting", initial=skip, total=queries.count, unit="row", disable=not processes.leader)
        said = set(FLAGGED_KINDS)  # Those are given once, for all the rows.
        with closing(finished), bar:
            for part, own in finished:
                tables, diagnostics = zip(*processes.gather(own), strict=True)
                news = [one for one in chain(*diagnostics) if one.kind not in said]
                warn_of(news, len(part.cells))
                said.update(one.kind for one in news if one.once)
                yield part, np.concatenate(tables)
                bar.update(len(part.cells))

    def _all_parts(self, remaining: Parts, journal: Journal) -> Parts:
        """Yield every part from the first on, and record the `remaining` ones. An output may ask for them again."""
        if journal.done or not self.queries.count:
            _record(remaining, journal)
            yield from self._recorded(journal)
            return
        for part, results in remaining:
            journal.add(results)
            yield part, results

    def _recorded(self, journal: Journal) -> Parts:
        rows = chain.from_iterable(journal.parts())
        for part in self.queries.parts(CHUNK_ROWS):
            yield part, np.array(list(islice(rows, len(part.cells))))

    def _joined(self, parts: Parts, earlier_rows: int = 0) -> Iterator[pd.DataFrame]:
        """Yield each part's cells beside its results, and then give the warnings about all the rows."""
        names, passes = self._columns, self.pipe.passes()
        hidden = [flag for flag in FLAGS if flag not in self.queries.added]
        diagnostics: list[Diagnostic] = []
        done = 0
        for part, results in parts:
            details = as_details(pd.DataFrame(results.reshape(-1, len(names)), part.cells.index, names))
            blank = self.queries.blank(part, details["prediction"].isna().to_numpy())
            diagnostics = added_up([*diagnostics, *diagnose_rows(details, blank, passes.window)])
            joined = pd.concat([part.cells, passes.present(details).drop(columns=hidden)], axis=1)
            if earlier_rows:
                joined[EARLIER_FIT] = done + np.arange(len(joined)) < earlier_rows
            done += len(joined)
            yield joined
        warn_of(diagnostics, done)
        if earlier_rows:
            without_terms = " Their terms are empty, since that run did not name them." * self.queries.explain
            warn(
                f"The first {earlier_rows:,} rows were kept from an earlier run, whose fit was not this one. The "
                f"column {EARLIER_FIT} marks them.{without_terms} For one fit throughout, run the command again."
            )

    # Journals in formats 1 to 3, which stored no fit

    def _migrate(self, journal: Journal, header: Header) -> None:
        """Give a journal this run's header. Its rows stay, and are marked unless this run's fit gives the same."""
        if self._repeats(journal):
            journal.rewrite(header, journal.parts())
            return
        named = len(self.pipe.result_columns(explain=False))
        width = next(journal.parts()).shape[1]
        if not (self.may_change_fit and (width >= named if self.queries.explain else width == named)):
            refusal = cannot_resume(f"{THE_FIT} has changed since", journal.path)
            advice = (
                f" If only ddbias-llm has changed, add --resume: that keeps the {journal.done:,} finished rows, "
                "predicts the others with a new fit, and marks which are which."
            )
            raise InputError(f"{refusal}{advice * (self.makes_its_fit and not self.may_change_fit)}")
        self.queries.check_free([EARLIER_FIT])
        empty_terms = ((0, 0), (0, len(header.columns) - named))
        header.earlier_rows = journal.done
        journal.rewrite(
            header, (np.pad(part[:, :named], empty_terms, constant_values=np.nan) for part in journal.parts())
        )

    def _repeats(self, journal: Journal) -> bool:
        """Say whether this run's fit gives the results that a journal has, by predicting some of its rows again."""
        if not journal.done:
            return True
        if self.makes_its_fit and journal.header.method.get("number") != REPEATABLE_METHOD:
            return False
        if next(journal.parts()).shape[1] != len(self._columns):
            return False
        passes, compared = self.pipe.passes(), slice(COLUMNS.index("upper") + 1)
        tolerance = max(passes.rounding, journal.header.rounding) * passes.span
        for part, recorded in self._recorded(journal):
            if not len(recorded):
                break
            predicted = np.flatnonzero(~np.isnan(recorded[:, COLUMNS.index("prediction")]))
            if len(chosen := predicted[:RECHECKED_ROWS]):
                arguments = self.queries.arguments(replace(part, cells=part.cells.iloc[chosen]))
                again, _ = _predict(self.pipe, self.level, self.queries.explain, arguments)
                return np.allclose(again[:, compared], recorded[chosen, compared], rtol=0, atol=tolerance)
        return True


def _predict(pipe: Estimator, level: float, explain: bool, arguments: dict[str, Any]) -> tuple[Array, list[Diagnostic]]:
    """Return the results of one part as numbers, and its diagnostics, in a form that travels small."""
    table, diagnostics = pipe.run_in_numbers(**arguments, level=level, explain=explain)
    return table.to_numpy(dtype=float), added_up(diagnostics)


def _record(parts: Parts, journal: Journal) -> None:
    for _, results in parts:
        journal.add(results)


# The input

CHECKED_AT_ONCE = 4096
SET_ASIDE_IN_MEMORY = 1_000_000  # bytes, past which cells that wait for their check go to a temporary file


class Queries:
    """The input of a run. It is checked from end to end first, so that no mistake in it waits for hours of work.

    The output gains the columns that are `added`, and one for each term if it is to `explain`.
    """

    def __init__(
        self, file: TableFile, columns: InputColumns, output: Path | None, *, added: list[str], explain: bool
    ) -> None:
        self._file, self._columns = file, columns
        self._stamps = {path: stamp_of(path) for path in files_of(file.path)}
        self.added, self.explain, self.originals = added, explain, file.originals
        terms = [name for name in file.header if explain and name.startswith(TERM_PREFIX)]
        self.check_free([*self.added, *terms])
        self._marks: dict[str, set[str]] = {name: set() for name in columns.numeric}
        self.count = 0
        with SpooledTemporaryFile(SET_ASIDE_IN_MEMORY) as set_aside:
            summaries = self._read_through(output, set_aside)
            self._check_numbers(set_aside)
        if summaries:
            warn(f"{file.path}, {name_rows(summaries)}: what looks like a summary of the rows above is predicted too.")

    def check_free(self, names: Collection[str]) -> None:
        """Refuse an input that has a column with one of the names that the output adds."""
        check_free(self._file.path, self._file.header, names)

    def parts(self, rows: int, skip: int = 0) -> Iterator[Table]:
        """Yield the table in parts of so many rows, without the first `skip`."""
        for part in self._file.parts(rows, skip):
            if len(self._stamps) == 1:  # A folder may have thousands of files, so those are looked at once.
                self._check_unchanged()
            yield part
        self._check_unchanged()

    def arguments(self, part: Table) -> dict[str, Any]:
        """Return a part as the arguments of `predict`."""
        return self._columns.arguments(part, self._marks)

    def blank(self, part: Table, among: Flags) -> Flags:
        """Return which rows of a part have no text. Only the rows that `among` marks are looked at."""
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
        # Journals record this digest, so what goes into it must never change.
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
        for path, stamp in self._stamps.items():
            check_unchanged(path, stamp)


def check_unchanged(path: Path, stamp: tuple[int, int] | None) -> None:
    if stamp_of(path) != stamp:
        raise InputError(f"{path} changed while it was being read; run again once it is complete.")


def stamp_of(path: Path) -> tuple[int, int] | None:
    """Return a file's size and the time of its last change."""
    return (path.stat().st_size, path.stat().st_mtime_ns) if path.is_file() else None


# The workers of a run without a model

Part = TypeVar("Part")
Result = TypeVar("Result")

MIN_ROWS = 80_000  # Fewer do not repay the imports with which each worker starts.
MAX_WORKERS = 8  # One process reads and writes for them all, and further ones would only wait for it.
SECONDS_BETWEEN_LOOKS = 0.2  # that a worker takes at whether its parent lives


def workers_for(rows: int) -> int:
    """Return how many processes should share so many rows. On Windows a worker would not notice its parent's end."""
    if rows < MIN_ROWS or os.name != "posix":
        return 1
    return min(cpu_count(), MAX_WORKERS)


def in_order(
    work: Callable[[Any], Result], tasks: Iterable[tuple[Part, Any]], workers: int
) -> Generator[tuple[Part, Result], None, None]:
    """Yield each part with the result of `work` on its task, in the tasks' order.

    joblib would take tasks as fast as its workers finish them, however slowly the results are used. So it gets one
    round of them at a time, and memory stays flat. During a round, this process hands on the last and reads the next.
    """
    if workers == 1:
        yield from ((part, work(task)) for part, task in tasks)
        return
    with parallel_config("loky", inner_max_num_threads=1, initializer=_end_with, initargs=(os.getpid(),)):
        parallel = Parallel(workers, return_as="generator", batch_size=1, max_nbytes=None)
    waiting = iter(tasks)
    parts: list[Part] = []
    running: Iterable[Result] = ()
    try:
        while (coming := list(islice(waiting, workers))) or parts:
            finished = list(zip(parts, running, strict=True))
            parts = [part for part, _ in coming]
            if coming:
                # The first round starts the workers, which inherit that Ctrl+C is ignored. This process ends them.
                with nullcontext() if finished else _ignoring_ctrl_c():
                    running = parallel([delayed(work)(task) for _, task in coming])
            yield from finished
    except BrokenExecutor as error:
        raise ChildProcessError("A worker of this run was stopped, perhaps for lack of memory.") from error
    finally:
        # A run that stops early waits for its round, since joblib prints a traceback if one is cancelled too soon.
        with suppress(Exception):
            list(running)


@contextmanager
def _ignoring_ctrl_c() -> Iterator[None]:
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)


def _end_with(parent: int) -> None:
    """Make this worker end once its parent is gone, since a process that is killed cannot end its workers."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(SECONDS_BETWEEN_LOOKS)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


# Several processes, on one machine or more

Value = TypeVar("Value")

PATIENCE = timedelta(days=1)  # for the slowest process's share of a part; one that dies is noticed at once


class Processes:
    """The processes that `accelerate launch` started, or this one alone. Only the leader speaks and writes."""

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size, self.leader = rank, size, rank == 0

    @classmethod
    @contextmanager
    def joined(cls) -> Iterator["Processes"]:
        """Join the other processes of this run, if there are any, for as long as the block lasts."""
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
        """Refuse what several processes cannot share."""
        if self.size > 1 and device_map:
            raise InputError("--device-map gives one process every GPU; leave it out, or launch a single process.")
        if self.size > 1 and any(path and (str(path) == "-" or is_stream(path)) for path in paths):
            raise InputError("Several processes cannot share standard input or a pipe; name a file.")

    def gather(self, value: Value) -> list[Value]:
        """Return every process's value, in the order of their ranks."""
        if self.size == 1:
            return [value]
        from accelerate.utils import gather_object

        try:
            return gather_object([value])
        except RuntimeError as error:
            raise ConnectionError("Another process of this run has stopped; its message says why.") from error

    def from_leader(self, value: Value) -> Value:
        """Return the leader's value in every process."""
        return self.gather(value)[0]

    def share(self, count: int) -> slice:
        """Return this process's part of so many rows."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)
