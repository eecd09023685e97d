"""What a label stands for: the record of its draw, through files and through a sheet's changes."""

from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from ddbias_llm import InputError, draw_labels
from ddbias_llm.auditing.comparison import Contest
from ddbias_llm.auditing.scored import Settings
from ddbias_llm.auditing.scoring import Judge
from ddbias_llm.auditing.sheet import Sheet
from ddbias_llm.data.tables import read_table, write_table
from ddbias_llm.labels import record
from ddbias_llm.labels.arguments import TypedTable, as_filled_sheets, as_table
from ddbias_llm.labels.filled import Entry, label_table
from ddbias_llm.stats.sampling import Sampling

JUDGE = Judge(None, scale=(1, 5))
COLUMNS = JUDGE.columns("text", None, "system", "context", None, None, [])


def answers(system, count, start=0, word="answer"):
    numbers = range(start, start + count)
    texts = [f"{system} {word} {number}" for number in numbers]
    return pd.DataFrame({"context": [f"q{n}" for n in numbers], "system": system, "text": texts, "judge": 3})


SHEET = pd.concat([answers("a", 100), answers("b", 100)], ignore_index=True)


def read(sheet, filled):
    return Sheet.of(as_table(sheet, []), COLUMNS, JUDGE.label_reader, as_filled_sheets(filled))


def stood_for(sheet, filled):
    """Return the texts for which some label stands."""
    found = read(sheet, filled)
    sampling = Sampling.of([pool for pool in found.ratings.pools if pool.origin == "record"], found.systems[:, 0])
    return set(sheet["text"][np.isin(sampling.strata, sampling.strata[sampling.is_drawn])])


@pytest.mark.parametrize("suffixes", [["xlsx", "csv"], ["csv", "xlsx"], ["jsonl"], ["parquet", "tsv"]])
def test_the_record_survives_converting_sorting_and_losing_rows(tmp_path, suffixes):
    filled = draw_labels(SHEET, 150).assign(label=4).sort_values("text").iloc[1::10]
    for suffix in suffixes:
        write_table(filled, path := tmp_path / f"filled.{suffix}")
        filled = read_table(path, ["id"]).cells
    grown = pd.concat([SHEET, answers("a", 50, start=100), answers("c", 100)]).sample(frac=1, random_state=0)
    assert stood_for(grown, path) == set(SHEET["text"])


def test_one_whole_copy_of_the_record_is_enough_and_none_is_no_record():
    filled = draw_labels(SHEET, 20).assign(label=4)
    cut = filled.assign(draw=filled["draw"].str[:255])
    assert stood_for(SHEET, pd.concat([cut[1:], filled[:1]])) == set(SHEET["text"])
    assert [pool.origin for pool in read(SHEET, cut).ratings.pools] == ["file"]


def test_a_record_of_a_later_release_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(record, "FORMAT", 2)
        filled = draw_labels(SHEET, 2).assign(label=4)
    with pytest.raises(InputError, match=r"format 2.*Upgrade"):
        read(SHEET, filled)


def test_one_answer_that_was_in_the_pool_does_not_bring_in_its_new_repeats():
    before = SHEET.assign(context="", text=SHEET["text"].mask(SHEET.index == 0, "Error"))
    after = before.assign(text=before["text"].mask(before.index < 60, "Error"))
    filled = draw_labels(before, 20).assign(label=4)
    pools = read(after, filled).ratings.pools
    assert sum(after["text"][np.unique(np.concatenate([pool.members for pool in pools]))] == "Error") == 1


def test_labels_stand_for_nothing_once_the_failures_among_them_were_mended():
    filled = draw_labels(SHEET, 30).assign(label=4)
    failures = filled["text"][filled["text"].str.startswith("b")][:4]
    mended = SHEET.assign(text=SHEET["text"].mask(SHEET["text"].isin(failures), "mended"))
    assert stood_for(mended, filled) == set(SHEET["text"][:100])
    assert "labelled answers changed" in [note.code for note in read(mended, filled).ratings.notes]

    rewritten = SHEET.assign(text=SHEET["text"].mask(SHEET.index >= 160, "rewritten"))
    assert stood_for(rewritten, filled) == set(SHEET["text"][:160])


def test_a_large_pool_fits_a_cell_and_counts_for_each_system_that_is_unchanged():
    large = pd.concat([answers("a", 8000), answers("b", 8000), answers("small", 20)], ignore_index=True)
    filled = draw_labels(large, 30).assign(label=4)
    assert filled["draw"].str.len().max() < 25_000
    grown = pd.concat([large, answers("a", 5, start=8000), answers("b", 500, start=8000)], ignore_index=True)
    covered = grown["text"].isin(stood_for(grown, filled))
    assert covered[:8000].all() and covered[16_000:16_020].all() and not covered[16_025:].any()


def test_pools_with_equal_chances_are_one_where_the_systems_are_pooled():
    sheet = pd.concat([answers(f"s{number}", 20) for number in range(10)], ignore_index=True)
    pools = read(sheet, draw_labels(sheet, 30).assign(label=4)).ratings.pools
    assert Sampling.of(pools, np.zeros(200, int)).strata.max() == 0
    uneven = sheet.assign(system=np.where(sheet.index < 20, "few", "many"))
    pools = read(uneven, draw_labels(uneven, 30).assign(label=4)).ratings.pools
    assert np.bincount(Sampling.of(pools, np.zeros(200, int)).strata).tolist() == [20, 180]


QUESTIONS = 12
SPELLINGS = ["1,000", "1", "3.10", "3.1", "N/A", "null", "yes"]


class History:
    """Pushes, draws, merges and relabelling at random, with a plain account of what should count."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.texts = self.rng.choice(np.array(SPELLINGS, object), (2, QUESTIONS))
        self.sheets, self.branches, self.clock = [], [[], []], 0
        self.latest = {}  # for each rater, question and text, the label
        self.pools = []  # of each draw, as sets of questions with their texts

    @property
    def table(self):
        rows = pd.DataFrame({"system": np.repeat(["old", "new"], QUESTIONS), "text": self.texts.ravel()})
        scores = 1 + (rows["text"].map(SPELLINGS.index) + self.clock // 6) % 5  # The judge changes now and then.
        return rows.assign(context=[f"q{n}" for n in range(QUESTIONS)] * 2, judge=scores)

    @property
    def files(self):
        return [*self.sheets, *(label_table(Path(f"{n}.jsonl"), own) for n, own in enumerate(self.branches))]

    def compare(self, files):
        question = Settings(0.9, 0), "old", "new", 0.2
        return Contest(JUDGE, [as_table(self.table, [])], COLUMNS, files, *question).compare()

    def push(self):
        is_changed = self.rng.random(QUESTIONS) < 0.4
        self.texts[1, is_changed] = self.rng.choice(SPELLINGS, is_changed.sum())

    def promote(self):
        self.texts[0] = self.texts[1]
        self.push()

    def merge(self):
        self.branches[0] = [*self.branches[1], *self.branches[0]]

    def draw(self, files):
        compared = self.compare(files)
        count = min(len(compared.comparison.queue.rows), 6)
        if not count:
            return pd.DataFrame(columns=["id", "context", "text", "draw"])
        differing = self.table[np.tile(self.texts[0] != self.texts[1], 2)]
        self.pools.append(set(zip(differing["context"], differing["text"], strict=True)))
        return compared.draw(count).blind_sheet()

    def fill_sheet(self):
        path, rows = Path(f"{len(self.sheets)}.csv"), self.draw(self.files)
        rows["label"] = self.rng.integers(1, 6, len(rows))
        self.sheets.append(TypedTable(path, rows))
        self.latest |= {(path, row.context, row.text): row.label for row in rows.itertuples()}

    def relabel_on_a_branch(self):
        """The branch has not seen the other files, so one rater meets some answers again."""
        branch = self.branches[self.rng.integers(2)]
        for row in self.draw([]).itertuples():
            self.clock += 1
            label = int(self.rng.integers(1, 6))
            branch.append(
                Entry(row.id, "ann", datetime.fromtimestamp(self.clock, UTC), {"label": label}, draw=row.draw)
            )
            self.latest["ann", row.context, row.text] = label


STEPS = [History.push, History.promote, History.merge, History.fill_sheet, History.relabel_on_a_branch]


@settings(max_examples=20, derandomize=True, deadline=None, database=None, phases=[Phase.generate])
@given(st.integers(0, 10**6), st.lists(st.sampled_from(STEPS), min_size=5, max_size=9))
def test_in_any_history_a_label_counts_once_for_its_own_answer_whatever_the_order(seed, steps):
    history = History(seed)
    for step in steps:
        step(history)
    compared = history.compare(history.files)
    keys = list(zip(history.table["context"], history.table["text"], strict=True))

    ratings = compared.sheet.ratings.table
    counted = sorted((keys[row], label) for (_, row), label in ratings.unstack().dropna().items())
    expected = sorted((tuple(key), label) for (_, *key), label in history.latest.items() if tuple(key) in keys)
    assert counted == expected
    for pool in compared.sheet.ratings.pools:
        assert any({keys[row] for row in pool.members} <= drawn_from for drawn_from in history.pools)

    shuffled = history.compare([history.files[number] for number in history.rng.permutation(len(history.files))])
    assert shuffled.comparison.to_dict() == compared.comparison.to_dict()


@pytest.mark.parametrize(
    ("name", "labels", "pool_sizes"), [("filled.xlsx", 8, [12, 12, 24]), ("labels.jsonl", 6, [28, 28, 40])]
)
def test_stored_records_give_their_pools(name, labels, pool_sizes):
    folder = Path(__file__).parents[1] / "fixtures" / "draws-1"
    sheet = read(folder / "sheet.csv", folder / name)
    is_labelled = ~np.isnan(sheet.labels)
    assert sheet.labels[is_labelled].tolist() == sheet.table.column("text").str[-1].astype(int)[is_labelled].tolist()
    assert is_labelled.sum() == labels and [len(pool.members) for pool in sheet.ratings.pools] == pool_sizes
