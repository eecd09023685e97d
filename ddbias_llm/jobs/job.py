"""A run from its queries to its output."""

import sys
import tempfile
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ddbias_llm.core.learner import Array
from ddbias_llm.data.details import FLAGS, RowWarnings, as_details
from ddbias_llm.errors import InputError
from ddbias_llm.io.files import check_output, is_stream, remove_drafts
from ddbias_llm.io.tables import Table, write_parts
from ddbias_llm.jobs.identity import Identity
from ddbias_llm.jobs.journal import Journal, journal_of, method_of, precision_of
from ddbias_llm.jobs.processes import Processes
from ddbias_llm.jobs.queries import Queries
from ddbias_llm.jobs.reply_log import log_of
from ddbias_llm.jobs.workers import in_order, workers_for
from ddbias_llm.pipeline import DDbiasPipeline, steps_of
from ddbias_llm.progress import progress
from ddbias_llm.steps.methods import Method
from ddbias_llm.steps.steps import CHUNK_ROWS, Steps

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
