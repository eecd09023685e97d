"""The joined labels as each rater's numbers, and the pools of rows that they stand for."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import pandas as pd
from scipy.stats import hypergeom

from ddbias_llm.data.answers import Classes
from ddbias_llm.data.replies import ClassReader, ReplyReader
from ddbias_llm.data.rows import as_labels, as_text, check_within, name_rows
from ddbias_llm.data.tables import Table
from ddbias_llm.data.tables.table import header_key
from ddbias_llm.errors import InputError, warn
from ddbias_llm.findings import Finding
from ddbias_llm.labels.blind_sheet import LABEL, advice_on_words
from ddbias_llm.labels.columns import SheetColumns
from ddbias_llm.labels.criteria import sheets_about, warn_of_mixed_criteria
from ddbias_llm.labels.filled import describe_skips, name_key
from ddbias_llm.labels.ids import are_of_other_systems
from ddbias_llm.labels.join import LOST, File, Joined, Request, join_labels
from ddbias_llm.labels.record import RecordedPool, ShownRows
from ddbias_llm.labels.runs import Runs
from ddbias_llm.learner import Array, Indices
from ddbias_llm.stats.sampling import Origin, Pool

MAX_RATERS = 1000
MAX_CELLS = 100_000_000  # of rows times raters, which take 8 bytes each
UNNAMED_RATER = "(no name)"
WRITTEN_BY_AN_AUDIT = ("first_pass", "prediction")  # the columns that mark a sheet as an audit's output
VOTE = ["position", "value"]
SAME_LABEL = 1e-4  # Labels that differ by less were only rounded in a file.
SAME_CHANCE = 1.2  # Pools whose chances differ by no more than this factor, as rounding makes them, are also one pool.
SINGLED_OUT = 0.05  # the p-value below which answers are taken to have been changed because of their labels


@dataclass(frozen=True)
class Ratings:
    table: pd.DataFrame  # with a row for each of the sheet's answers and a column for each rater, mostly NaN
    pools: Sequence[Pool]
    notes: list[Finding]  # on the labels that count for less than they might seem to
    remarks: dict[int, list[str]]  # that the raters wrote, by the rows' positions
    next_round: int
    votes: pd.DataFrame  # each label's `position` and `value`, for classes, of which no mean can be taken
    retired: int  # how many labels are of systems that the sheet does not have

    @property
    def notes_for_a_decision(self) -> list[Finding]:
        unrecorded = {row for pool in self.pools if pool.origin == "file" for row in pool.drawn}
        return [*self.notes, Finding.of("labels without a record", count=len(unrecorded))] if unrecorded else self.notes


def read_ratings(
    table: Table,
    columns: SheetColumns,
    reader: ReplyReader,
    filled_sheets: Sequence[Table],
    strata: Indices,
    must_be_certain: bool = False,
    runs: Runs | None = None,
) -> Ratings:
    """Join and read a sheet's labels. `strata` are codes for its rows' systems, and its `runs` may be known.

    With `must_be_certain`, as for a decision, a label is left out where it may be that of another answer.
    """
    runs = runs or Runs.find(table, columns)
    filled_sheets = sheets_about(columns.chosen_raters, columns.criteria, filled_sheets)
    joined = join_labels(table, filled_sheets, Request(columns.chosen_raters, columns.rater, reader, columns.sides))
    if not columns.criteria:
        warn_of_mixed_criteria(list(joined.labels["column"].unique()), table.cells.columns)
    labels = joined.labels.assign(value=_values(joined, reader))
    if must_be_certain:
        labels["position"] = labels["position"].where(labels["certain"], LOST)
    is_retired = labels["position"].to_numpy() == LOST
    is_retired[is_retired] = are_of_other_systems(labels.loc[is_retired, "id"], table, columns.systems)
    retired = int((is_retired & (labels["skip"] == "")).sum())
    notes = list(_notes(labels.assign(is_retired=is_retired), joined.files))

    labels = _without_outdated_copies(labels, joined.files, columns)
    found = labels[labels["position"] != LOST]
    found = found.assign(rater=_raters(found, joined.files, columns))
    labels.loc[found.index, "position"] = found["position"] = _one_row_for_each_answer(found)
    latest = _latest(found, joined)
    current = latest.dropna(subset="value")
    has_label = np.isin(runs.answers, runs.answers[current["position"]])
    recorded = list(_recorded_pools(table, strata, labels, joined, has_label))
    pools = [*_assumed_pools(current, joined, len(table.cells)), *(one for one in recorded if isinstance(one, Pool))]
    notes += [one for one in recorded if isinstance(one, Finding)]

    # From here on, a position is that of an answer. A label that was copied to each of its runs is one vote.
    latest = latest.assign(position=runs.answers[latest["position"]])
    current = latest.dropna(subset="value")
    votes = current
    if runs.repeats:
        pools, votes = [_of_answers(pool, runs) for pool in pools], current.drop_duplicates(["rater", *VOTE])
    ratings = _by_rater(current, len(runs.firsts))
    return Ratings(ratings, pools, notes, _remarks(latest), joined.next_round, votes[VOTE], retired)


def _of_answers(pool: Pool, runs: Runs) -> Pool:
    members, drawn, skipped = (np.unique(runs.answers[rows]) for rows in (pool.members, pool.drawn, pool.skipped))
    return replace(pool, members=members, drawn=drawn, skipped=skipped)


def _remarks(labels: pd.DataFrame) -> dict[int, list[str]]:
    """Collect each row's notes, and the reasons for which it was skipped."""
    remarks: dict[int, list[str]] = {}
    written = labels[(labels["skip"] != "") | (labels["note"] != "")]
    for position, skip, note in written[["position", "skip", "note"]].itertuples(index=False):
        remarks.setdefault(position, []).extend(filter(None, [skip and f"Skipped: {skip}", note]))
    return remarks


def _values(joined: Joined, reader: ReplyReader) -> Array:
    """Turn the labels into numbers, and skips into NaN. A wrong label is refused under its file's name and its row."""
    values = np.full(len(joined.labels), np.nan)
    for (number, column), given in joined.labels[joined.labels["skip"] == ""].groupby(["file", "column"], sort=False):
        file, labels = joined.files[number], given["label"].set_axis(given["row"]).infer_objects()
        if isinstance(reader, ClassReader):
            values[given.index] = _read_classes(file, given["label"].set_axis(given["row"]), reader)
        elif not reader.words and (advice := advice_on_words(labels)):
            raise InputError(
                f"{file.path}: the label in row {labels.index[0]} is {as_text(labels.iloc[0])!r:.60}, and most in "
                f"{column!r} are words. {advice}"
            )
        elif file.rows is None:
            values[given.index] = _read_filled(file, column, labels, reader)
        else:
            values[given.index] = as_labels(labels, reader, LABEL if column == LABEL else f"{column!r} label")
            check_within(values[given.index], labels.index, reader.low, reader.high)
    return values


def _read_classes(file: File, labels: pd.Series, reader: ClassReader) -> Array:
    """Read labels that are each a class's name and nothing more."""
    try:
        Classes.of([name for name, _ in reader.words]).positions(labels, labels.index)
    except InputError as error:
        raise InputError(f"{file.path}: {error}") from error
    return reader.column(labels)


def _read_filled(file: File, column: str, labels: pd.Series, reader: ReplyReader) -> Array:
    numbers = reader.column(labels)
    if len(unread := labels[np.isnan(numbers)]):
        expected = reader if isinstance(unread.iloc[0], str) and np.isfinite(reader.high) else "a finite number"
        others = f" The same goes for {name_rows(list(unread.index[1:]))}." if len(unread) > 1 else ""
        raise InputError(
            f"{file.path}, row {unread.index[0]}: {column} is {as_text(unread.iloc[0])!r:.60}, which is not "
            f"{expected}; correct it or empty the cell.{others}"
        )
    for index in np.flatnonzero((numbers < reader.low) | (numbers > reader.high))[:1]:
        raise InputError(
            f"{file.path}, row {labels.index[index]}: {column} is {numbers[index]:g}, outside the range "
            f"{reader.low:g} to {reader.high:g}; correct it, or set label_range (--label-range) if the labels are in "
            "other units than the scale."
        )
    return numbers


def _notes(labels: pd.DataFrame, files: Sequence[File]) -> Iterator[Finding]:
    """Say what is amiss with each filled sheet. Labels of systems that have been retired are to be expected."""
    for number, file in enumerate(files):
        if file.rows is not None:
            continue
        answers = labels[labels["file"] == number]
        if not (answers["skip"] == "").any():
            yield Finding.of("no labels yet", file=file.path)
        answers = answers[~answers["is_retired"]]
        given = answers[answers["skip"] == ""]
        is_lost = given["position"] == LOST
        if skips := describe_skips(answers["skip"].tolist()):
            yield Finding.of("skipped rows", file=file.path, skips=skips)
        counts = {"labels without a row": is_lost.sum(), "labels of lookalikes": (~is_lost & ~given["certain"]).sum()}
        for code, count in counts.items():
            if count:
                yield Finding.of(code, file=file.path, count=int(count), total=len(given))


def _without_outdated_copies(labels: pd.DataFrame, files: Sequence[File], columns: SheetColumns) -> pd.DataFrame:
    """Drop the judged sheet's copies of labels that a filled sheet has, and warn of those that have since changed."""
    is_own = labels["file"].isin([number for number, file in enumerate(files) if file.rows is not None])
    newer = labels[~is_own & labels["value"].notna()]
    if not len(newer):
        return labels
    outdated = []
    people = labels.loc[is_own, "person"].map(name_key)
    for (number, column, person), own in labels[is_own].groupby(["file", "column", people], sort=False):
        # An audit writes the joined labels into the first column of labels, whatever its name.
        is_written = column == columns.raters[0] and all(map(files[number].table.has, WRITTEN_BY_AN_AUDIT))
        if person:
            copied = newer[newer["person"].map(name_key) == person]
        else:
            copied = newer if is_written else newer[newer["column"].map(header_key) == header_key(column)]
        new_values = own["position"].map(copied.groupby("position")["value"].mean())
        outdated += own.index[new_values.notna()].tolist()
        is_changed = (new_values - own["value"]).abs() > SAME_LABEL
        is_one_of_them = pd.MultiIndex.from_frame(own[VOTE]).isin(pd.MultiIndex.from_frame(copied[VOTE]))
        if len(changed := own.loc[is_changed & ~is_one_of_them, "row"]):
            paths = ", ".join(str(files[other].path) for other in copied["file"].unique())
            where = f"the column {column!r} of {files[number].path}, {name_rows(list(changed))}"
            warn(f"The labels of {paths} replace other ones in {where}.")
    return labels.drop(outdated)


def _raters(labels: pd.DataFrame, files: Sequence[File], columns: SheetColumns) -> pd.Series:
    """Name who gave each label. Nothing says that two files without names are by one person, so each is a rater."""
    sources = labels.groupby(["file", "column", "person"], sort=False)
    are_columns_names = len(columns.chosen_raters) > 1

    def stated_name(column: str, person: str) -> str:
        return person or (column if are_columns_names and header_key(column) != LABEL else "")

    keys = list(sources.size().index)
    unnamed = list(dict.fromkeys(number for number, *source in keys if not stated_name(*source)))
    are_files_alike = len({files[number].path.name for number in unnamed}) < len(unnamed)
    are_sheets_several = sum(files[number].rows is not None for number in unnamed) > 1

    first_spellings: dict[str, str] = {}
    names = []
    for number, column, person in keys:
        if name := stated_name(column, person):
            names.append(first_spellings.setdefault(name_key(name), name))
        elif len(unnamed) == 1 or (files[number].rows is not None and not are_sheets_several):
            names.append(UNNAMED_RATER if columns.rater else column)
        else:
            names.append(str(files[number].path) if are_files_alike else files[number].path.name)
    return pd.Series(np.array(names, object)[sources.ngroup()], labels.index)


def _one_row_for_each_answer(labels: pd.DataFrame) -> pd.Series:
    """Return the labels' positions. A rater who met one answer in several draws has those labels in one row."""
    same = labels.groupby(["rater", "answer"])
    was_met_again = (labels["answer"] != 0) & (same["draw"].transform("nunique") > 1)
    return labels["position"].mask(was_met_again, same["position"].transform("min"))


def _latest(labels: pd.DataFrame, joined: Joined) -> pd.DataFrame:
    """Keep each rater's latest answer about each row: by the clock if all have a time, or else by their rounds."""
    is_repeated = labels.duplicated(["rater", "position"], keep=False)
    rounds = {name: record.round for name, record in joined.records.items()}
    outdated = []
    for _, same in labels[is_repeated].groupby(["rater", "position"], sort=False):
        order = same["time"] if same["time"].notna().all() else same["draw"].map(rounds).fillna(0)
        last = same[order == order.max()]
        outdated += same.index.difference(last.index).tolist()
        # One answer can be in a file under several ids, if several systems gave it. Those labels are averaged.
        are_twins = last["file"].nunique() == 1 and last["id"].is_unique
        if last["value"].max() - last["value"].min() > SAME_LABEL and not are_twins:
            raise _two_labels(last.loc[sorted([last["value"].idxmin(), last["value"].idxmax()])], joined.files)
    return labels.drop(outdated)


def _two_labels(both: pd.DataFrame, files: Sequence[File]) -> InputError:
    one, other = both.itertuples()
    where = f"{files[one.file].path}, rows {one.row} and {other.row}"
    if one.file != other.file:
        where = f"{files[one.file].path}, row {one.row} and {files[other.file].path}, row {other.row}"
    whose = f" from {one.person}" if one.person else ""
    advice = "" if one.person else ", give each rater a column or a file, or name them in a --rater-column"
    return InputError(
        f"{where}: one row has two labels{whose}, {as_text(one.label)!r:.40} and {as_text(other.label)!r:.40}, and "
        f"nothing says which is the later. Keep one{advice}."
    )


def _by_rater(labels: pd.DataFrame, rows: int) -> pd.DataFrame:
    codes, names = pd.factorize(labels["rater"])
    limit = min(MAX_RATERS, MAX_CELLS // max(rows, 1))
    if len(names) > limit:
        raise InputError(
            f"There are {len(names):,} different raters; the limit is {limit:,} for a sheet of {rows:,} rows. "
            "Give the raters with the fewest labels one name, or leave out rater (--rater-column)."
        )
    means = labels["value"].groupby([labels["position"].to_numpy(), codes]).mean()
    ratings = np.full((rows, len(names)), np.nan)
    ratings[means.index.get_level_values(0), means.index.get_level_values(1)] = means
    return pd.DataFrame(ratings, columns=list(names), copy=False)


def _assumed_pools(labels: pd.DataFrame, joined: Joined, rows: int) -> Iterator[Pool]:
    """Take the labels that have no record as a draw of their own sheet's rows, or of all rows."""
    for number, own in labels[labels["draw"] == ""].groupby("file"):
        members = joined.files[number].rows
        origin: Origin = "file" if members is None else "column"
        yield Pool(np.arange(rows) if members is None else np.unique(members), np.unique(own["position"]), origin)


def _recorded_pools(
    table: Table, strata: Indices, labels: pd.DataFrame, joined: Joined, has_label: np.ndarray
) -> Iterator[Pool | Finding]:
    """Give the pools of each draw as far as the sheet still has their rows, or say why one no longer counts."""
    answers_showing = cache(lambda shown: ShownRows(table, shown, strata))
    for name, of_draw in labels[labels["draw"] != ""].groupby("draw"):
        record = joined.records[name]
        if (of_draw["position"] == LOST).all() or not all(map(table.has, record.shown)):
            continue
        answers, pools = answers_showing(tuple(record.shown)), []
        for number, recorded in enumerate(record.pools):
            own = of_draw[of_draw["pool"] == number].drop_duplicates("id")
            if _were_singled_out(own, recorded, answers):
                yield Finding.of("labelled answers changed", file=joined.files[own["file"].iloc[0]].path)
                continue
            found = np.unique(own.loc[own["position"] != LOST, "position"])
            pools.append(Pool(recorded.members(answers), found[has_label[found]], skipped=found[~has_label[found]]))
        yield from pools
        chances = [recorded.chance or 0 for recorded in record.pools]
        if len(pools) == len(chances) > 1 and 0 < max(chances) <= SAME_CHANCE * min(chances):
            yield _united(pools)


def _were_singled_out(labels: pd.DataFrame, pool: RecordedPool, answers: ShownRows) -> bool:
    """Test whether a pool has lost more of its labelled answers than chance allows, by Fisher's exact test.

    That happens when people mend the failures that the raters found. The labels that are left are then too good.
    """
    lost = int((labels["position"] == LOST).sum())
    if not 1 < lost < len(labels):
        return False
    gone = max(pool.count_gone(answers), lost)
    return bool(hypergeom.sf(lost - 1, pool.size, gone, len(labels)) < SINGLED_OUT)


def _united(pools: Sequence[Pool]) -> Pool:
    members, drawn, skipped = (
        np.unique(np.concatenate(parts))
        for parts in zip(*((p.members, p.drawn, p.skipped) for p in pools), strict=True)
    )
    return Pool(members, drawn, skipped=skipped)
