"""A run of `ddbias predict` into a folder, on this machine or on a Ray cluster.

Each input file is cut into shards, and each shard becomes one file of results, which appears whole or not at all. Its
name follows from the input alone, so a shard that runs twice gives its rows once, and a rerun skips those that are
there. The folder's `Record` says which run the files belong to.
"""

import hashlib
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args, get_origin

import pandas as pd
import pyarrow as pa
from pydantic import BaseModel, ValidationError

from ddbias_llm.data.columns import InputColumns
from ddbias_llm.data.files import check_is_no_input, check_permitted, is_pattern, is_stream, replacing, root_of
from ddbias_llm.data.tables import Table, check_writable, open_table, write_parts
from ddbias_llm.data.tables.arrow import is_dataset
from ddbias_llm.data.tables.formats import UNFINISHED, RowReader, files_of
from ddbias_llm.data.tables.table import summary_rows
from ddbias_llm.data.tables.text import DATASET, JSON, PARQUET, WORKBOOKS, compression_of, format_of
from ddbias_llm.errors import InputError, warn
from ddbias_llm.findings import Diagnostic, added_up, warn_of
from ddbias_llm.progress import progress
from ddbias_llm.runtime import cluster
from ddbias_llm.runtime.batches import BatchPredictor
from ddbias_llm.runtime.jobs import PART_ROWS, check_unchanged, in_order, stamp_of, workers_for

RECORD = "_ddbias.json"  # Spark, Ray and Arrow pass over names that start with an underscore.
TRIES = ".tries"  # ends the name of a hidden file that has a byte for each worker that began on a shard
MAX_TRIES = 4  # Ray would try for ever, also where a row kills every worker.
LIGHT_ROWS = 32_768  # in a shard that needs no model
FEWEST_SHARDS = 64  # of a large run with a model, so that many workers have something to do
MAX_MODEL_ROWS = 4096  # in a shard that needs a model, so that a kill loses little


class Record(BaseModel):
    """What two runs must have in common for their files to belong in one folder. The digests are part of the format."""

    format: Literal[1] = 1
    input: str  # a digest of the files' names and cells, and of the columns that are read
    settings: str  # a digest of the saved fit, and of the options that change the results
    precision: str | None  # of a local model
    shard_rows: int  # A rerun cuts the input as the first run did.


class Source(NamedTuple):
    """One file of the input, as it was when the run began."""

    path: Path
    folder: Path  # from the root of the input, which the output repeats
    stamp: tuple[int, int] | None
    rows: int
    marks: dict[str, set[str]]  # how it writes the numbers of each column


class Shard(NamedTuple):
    source: Source
    rows: range
    target: Path


class Done(NamedTuple):
    """What a worker reports of a shard."""

    rows: int
    diagnostics: list[Diagnostic]


def names_a_folder(output: Path | None, input: Path) -> bool:
    """Say whether an output is a folder: one that exists, or a new name without a suffix for an input of many files."""
    if output is None or str(output) == "-" or output.suffix == DATASET:
        return False
    has_many_files = is_pattern(input) or (input.is_dir() and not is_dataset(input))
    return output.is_dir() or (has_many_files and not output.suffix and not output.exists())


@dataclass(frozen=True)
class FolderJob:
    """The prediction of every row of an input. `settings` is a digest of the fit and of the options for reading it."""

    predictor: BatchPredictor
    columns: InputColumns
    encoding: str
    escape_formulas: bool
    settings: str

    def write(
        self, input: Path, output: Path | None, inputs: Sequence[Path | None], address: str | None, cpus: int | None
    ) -> None:
        """Write the files that the folder lacks, on the Ray cluster at `address` if there is one."""
        if address is not None:
            cluster.check_address(address)
        folder = _checked_folder(input, output, inputs)
        earlier = _read_record(folder)
        sources, record = self._survey(input)
        if earlier:
            _check_same_run(earlier, record, folder)
        record = earlier or record
        shards = _cut(sources, record.shard_rows, folder)
        waiting = [shard for shard in shards if not shard.target.exists()]
        total, left = (sum(len(shard.rows) for shard in some) for some in (shards, waiting))
        if len(waiting) < len(shards):
            print(f"Resuming after {total - left:,} of {total:,} rows.", file=sys.stderr)

        diagnostics: list[Diagnostic] = []
        if waiting:
            with (
                _unfinished(folder, record),
                progress("Predicting", initial=total - left, total=total, unit="row") as bar,
                self._running(waiting, (folder / RECORD).absolute(), address, cpus) as reports,
            ):
                for done in reports:
                    diagnostics = added_up([*diagnostics, *done.diagnostics])
                    bar.update(done.rows)
        if missing := [shard.target for shard in waiting if not shard.target.exists()]:
            raise InputError(f"{missing[0]} was written, but is not seen here. All nodes must share the folder.")
        for draft in folder.rglob(".[0-9]*.part-*"):  # Killed workers leave these.
            draft.unlink()
        (folder / UNFINISHED).unlink(missing_ok=True)
        warn_of(diagnostics, left)

    def _survey(self, input: Path) -> tuple[list[Source], Record]:
        """Read the input through, for its digest, its counts of rows and the way in which it writes numbers."""
        columns, predictor, root = self.columns, self.predictor, root_of(input)
        read = [dict(columns.texts), list(columns.scores), columns.context, list(columns.covariates)]
        digest, sources, shard_rows = hashlib.sha256(ascii(read).encode()), [], LIGHT_ROWS
        for path in files_of(input):
            name = path.relative_to(root) if path.is_file() else Path()
            stamp, count = stamp_of(path), 0
            marks: dict[str, set[str]] = {column: set() for column in columns.numeric}
            with open_table(path, columns.names, self.encoding) as file:
                digest.update(ascii([name.as_posix(), file.header]).encode())
                longest = 0
                for part in file.parts(LIGHT_ROWS):
                    check_writable(part.cells, Path(f"part{_suffix_for(path)}"))
                    marks = {column: found | part.notations(column) for column, found in marks.items()}
                    for row in part.cells.to_numpy().tolist():
                        digest.update(ascii(row).encode())
                    count, longest = count + len(part.cells), max(longest, len(part.cells))
            if count > longest:  # Parts are shorter where texts are huge, and so must shards be.
                shard_rows = min(shard_rows, longest)
            if summary_rows(part.cells):
                warn(f"{path} ends in what looks like a summary of the rows above, which is predicted too.")
            sources.append(Source(path.absolute() if path.exists() else path, name.parent, stamp, count, marks))
        if predictor.has_model:
            total = sum(source.rows for source in sources)
            shard_rows = min(shard_rows, MAX_MODEL_ROWS, max(PART_ROWS, total // FEWEST_SHARDS))
        options = [self.settings, predictor.explain, predictor.flag_far, self.escape_formulas]
        settings = hashlib.sha256(ascii(options).encode()).hexdigest()
        precision = predictor.loading.get("dtype")
        return sources, Record(input=digest.hexdigest(), settings=settings, precision=precision, shard_rows=shard_rows)

    @contextmanager
    def _running(
        self, shards: list[Shard], record: Path, address: str | None, cpus: int | None
    ) -> Iterator[Iterator[Done]]:
        work, predictor = partial(self._write_shard, record), self.predictor
        with ExitStack() as stack:
            stack.callback(_open_file.close)
            if address is None:
                workers = 1 if predictor.has_model else workers_for(sum(len(shard.rows) for shard in shards))
                finished = in_order(work, ((None, shard) for shard in shards), workers)
                stack.callback(finished.close)
                yield (done for _, done in finished)
            else:
                stack.enter_context(cluster.connected(address))
                needs = cluster.Needs(predictor.has_local_model, predictor.loading.get("device"), cpus)
                yield cluster.in_any_order(work, shards, needs)

    def _write_shard(self, record: Path, shard: Shard) -> Done:
        """Write a shard's file, unless too many workers have died of it. This runs in a worker."""
        source = shard.source
        if not record.exists() or (source.stamp and not source.path.exists()):
            raise InputError(f"Every node must see {source.path} and {record.parent}, under those very names.")
        shard.target.parent.mkdir(parents=True, exist_ok=True)
        tally = shard.target.with_name(f".0.{shard.target.name}{TRIES}")
        with tally.open("ab") as file:
            file.write(b".")
        try:
            if tally.stat().st_size > MAX_TRIES:
                raise InputError(
                    f"{MAX_TRIES} workers died on the {len(shard.rows):,} rows of {source.path} after its first "
                    f"{shard.rows.start:,}, perhaps for lack of memory. The finished files are kept."
                )
            return self._predict_shard(shard)
        finally:
            tally.unlink(missing_ok=True)

    def _predict_shard(self, shard: Shard) -> Done:
        """Predict a shard and write it. A worker's warnings would reach no one, so they become diagnostics."""
        source = shard.source
        with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
            table, numbers = _open_file.rows(source.path, shard.rows, self.columns, self.encoding)
            check_unchanged(source.path, source.stamp)
            named = replace(table, cells=table.cells.set_axis(list(numbers)))
            results, diagnostics = self.predictor.predict_table(named, self.columns, source.marks)
        if format_of(shard.target) in PARQUET:
            results = _with_fixed_types(results, self.predictor.pipe.passes().result_types)
        joined = pd.concat([table.cells, results.set_axis(table.cells.index)], axis=1)
        with replacing(shard.target) as draft:
            write_parts(lambda: [joined], draft, self.escape_formulas, table.originals)
            with draft.open("rb+") as file:
                os.fsync(file.fileno())  # A machine that stops must not leave a finished file empty.
        name = (source.folder / source.path.name).as_posix()
        diagnostics = [replace(one, rows=tuple(f"{row} of {name}" for row in one.rows)) for one in diagnostics]
        said = [Diagnostic("warning", str(one.message)) for one in caught if one.category is UserWarning]
        return Done(len(shard.rows), [*said, *diagnostics])


class _OpenFile:
    """The file that this process last read. Shards come in order, so going on from there reads each file once."""

    def __init__(self) -> None:
        self._stack = ExitStack()
        self._opened: tuple[object, RowReader] | None = None

    def rows(self, path: Path, rows: range, columns: InputColumns, encoding: str) -> tuple[Table, Sequence[Any]]:
        key = path, stamp_of(path), columns.names, encoding
        if not self._opened or self._opened[0] != key or self._opened[1].position > rows.start:
            self.close()
            self._opened = key, RowReader(self._stack.enter_context(open_table(path, columns.names, encoding)))
        return self._opened[1].take(rows)

    def close(self) -> None:
        self._opened = None
        self._stack.close()


_open_file = _OpenFile()


def _cut(sources: Sequence[Source], shard_rows: int, folder: Path) -> list[Shard]:
    """Cut each file into shards, which are numbered in the order of the input. A file without rows is one shard."""
    shards: list[Shard] = []
    for source in sources:
        for start in range(0, max(source.rows, 1), shard_rows):
            target = folder.absolute() / source.folder / f"part-{len(shards):07d}{_suffix_for(source.path)}"
            shards.append(Shard(source, range(start, min(start + shard_rows, source.rows)), target))
    return shards


def _suffix_for(path: Path) -> str:
    """Return the suffix for a file's results, which keep its format as nearly as it can be written."""
    suffix = format_of(path)
    if suffix in PARQUET or is_dataset(path):
        return ".parquet"
    if suffix in WORKBOOKS:
        return ".xlsx"
    return (".jsonl" if suffix in JSON else ".tsv" if suffix == ".tsv" else ".csv") + compression_of(path)


def _with_fixed_types(results: pd.DataFrame, types: dict[str, Any]) -> pd.DataFrame:
    """Give the classes their type also where a shard has none, since readers want one type in all files."""

    def in_arrow(kind: Any) -> pa.DataType:
        return pa.list_(in_arrow(get_args(kind)[0])) if get_origin(kind) is list else pa.scalar(kind()).type

    arrays = {
        name: pd.arrays.ArrowExtensionArray(pa.array(results[name].tolist(), in_arrow(kind), from_pandas=True))
        for name, kind in types.items()
        if kind is not float
    }
    return results.assign(**arrays)


# The folder of results


def _checked_folder(input: Path, output: Path | None, inputs: Sequence[Path | None]) -> Path:
    """Refuse a folder that cannot take the results, and an input that cannot be read a second time."""
    if output is None or str(output) == "-" or not (output.is_dir() or not (output.exists() or output.suffix)):
        raise InputError("--ray writes a folder of files; give --output a folder, or a new name without a suffix.")
    if str(input) == "-" or is_stream(input):
        raise InputError("A run into a folder cannot read standard input or a pipe; name a file.")
    if not output.parent.is_dir():
        raise InputError(f"The output's folder {output.parent} does not exist.")
    root, first = root_of(input), files_of(input)[0]
    beside_first = first.parent.relative_to(root) if first.is_file() else Path()
    check_is_no_input(output, inputs)
    check_is_no_input(output / beside_first / f"part-0000000{_suffix_for(first)}", inputs)
    if input.is_dir() and input.resolve() in output.resolve().parents:
        raise InputError(f"The output {output} is a part of the input {input}; choose another name.")
    check_permitted(output / RECORD)
    return output


def _read_record(folder: Path) -> Record | None:
    """Return the record of an earlier run into this folder, and refuse a folder that holds anything else."""
    if not (folder / RECORD).exists():
        if other := next(folder.glob("[!.]*"), None):
            raise InputError(f"{folder} holds other files, such as {other.name}; choose a new or empty folder.")
        return None
    try:
        return Record.model_validate_json((folder / RECORD).read_bytes())
    except ValidationError:
        raise _cannot_go_on(f"this release did not write {RECORD} in", folder) from None


def _check_same_run(earlier: Record, now: Record, folder: Path) -> None:
    if earlier.input != now.input:
        raise _cannot_go_on("another input gave the files in", folder)
    if earlier.settings != now.settings:
        raise _cannot_go_on("another fit or other options gave the files in", folder)
    if earlier.precision != now.precision:
        raise _cannot_go_on(f"--dtype {earlier.precision}, and not {now.precision}, gave the files in", folder)


def _cannot_go_on(reason: str, folder: Path) -> InputError:
    return InputError(
        f"Cannot resume: {reason} {folder}, which is left as it is. Run the earlier command to finish that work, "
        "choose another --output, or delete that folder to start again."
    )


@contextmanager
def _unfinished(folder: Path, record: Record) -> Iterator[None]:
    """Mark a folder as this run's. A run that fails before its first file takes the marks away again."""
    folder.mkdir(exist_ok=True)
    with replacing(folder / RECORD) as draft:
        draft.write_text(record.model_dump_json(indent=2) + "\n", encoding="utf-8")
    (folder / UNFINISHED).touch()
    for tally in folder.rglob(f".0.part-*{TRIES}"):  # Each run counts anew.
        tally.unlink()
    try:
        yield
    except BaseException:
        if not any(folder.rglob("*part-*")):
            with suppress(OSError):
                (folder / UNFINISHED).unlink()
                (folder / RECORD).unlink()
        raise
