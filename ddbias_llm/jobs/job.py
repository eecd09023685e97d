"""A run from its queries to its output."""

import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd

from ddbias_llm.core.learner import Array
from ddbias_llm.errors import InputError
from ddbias_llm.io.files import check_output, is_stream, remove_drafts
from ddbias_llm.io.tables import Table, write_parts
from ddbias_llm.jobs.identity import Identity
from ddbias_llm.jobs.journal import Journal
from ddbias_llm.jobs.processes import Team
from ddbias_llm.jobs.queries import Queries
from ddbias_llm.predictor import CHUNK_ROWS, Predictor, as_details
from ddbias_llm.progress import progress

PART_ROWS = 512  # for each process; a kill loses at most one part


def check_destination(output: Path | None, inputs: Sequence[Path | None], resume: bool, team: Team) -> None:
    if resume and (output is None or str(output) == "-" or is_stream(output)):
        raise InputError("--resume needs the file that the earlier run had as its --output.")
    if team.leader:
        check_output(output, inputs)
        check_output(output and _journal_of(output), inputs)


def predict_file(
    predictor: Predictor, queries: Queries, level: float, output: Path | None, resume: bool, team: Team
) -> None:
    identity = Identity.of(predictor, queries.digest, level)
    for rank, other in enumerate(team.gather(identity)):
        if changed := identity.difference(other):
            raise InputError(f"Processes {team.rank} and {rank} differ in {changed}; give each machine the same files.")
    if not team.leader:
        for _ in _results(predictor, queries, level, team, skip=team.gather(0)[0]):
            pass
    elif output is None or str(output) == "-":
        results = _results(predictor, queries, level, team, skip=team.gather(0)[0])
        write_parts(lambda: _joined(predictor, queries, level, results), None)
    else:
        with ExitStack() as stack:
            place = Path(stack.enter_context(tempfile.TemporaryDirectory()), "out") if is_stream(output) else output
            journal = stack.enter_context(closing(Journal(_journal_of(place), identity, resume)))
            if journal.done:
                print(f"Resuming after {journal.done:,} of {queries.count:,} rows.", file=sys.stderr)
            for _, table in _results(predictor, queries, level, team, skip=team.gather(journal.done)[0]):
                journal.add(table)
            write_parts(lambda: _joined(predictor, queries, level, _recorded(queries, journal)), output)
        journal.path.unlink(missing_ok=True)
        if resume:
            remove_drafts(output)
            remove_drafts(journal.path)


def _journal_of(output: Path) -> Path:
    return output.with_name(f"{output.name}.partial")


def _results(
    predictor: Predictor, queries: Queries, level: float, team: Team, skip: int
) -> Iterator[tuple[Table, Array]]:
    """Each part with all its results, of which this process computes its share."""
    # Examples in a prompt are read anew for each part, which larger parts make up for.
    core = predictor.core
    rows = CHUNK_ROWS if core and (core.first_pass == "context" or core.weights_["prompt"].any()) else PART_ROWS
    with progress("Predicting", initial=skip, total=queries.count, unit="row", disable=not team.leader) as bar:
        for part in queries.parts(rows * team.size, skip):
            own = replace(part, cells=part.cells.iloc[team.share(len(part.cells))])
            details = predictor.details(*queries.of(own), level)
            yield part, np.concatenate(team.gather(details.to_numpy(dtype=float)))
            bar.update(len(part.cells))


def _recorded(queries: Queries, journal: Journal) -> Iterator[tuple[Table, Array]]:
    rows = journal.rows()
    for part in queries.parts(CHUNK_ROWS):
        yield part, np.array(list(islice(rows, len(part.cells))))


def _joined(
    predictor: Predictor, queries: Queries, level: float, results: Iterator[tuple[Table, Array]]
) -> Iterator[pd.DataFrame]:
    remarks = predictor.remarks(level)
    for part, table in results:
        details = as_details(table, part.cells.index)
        remarks.note(details)
        yield pd.concat([part.cells, details[queries.added]], axis=1)
    remarks.warn()
