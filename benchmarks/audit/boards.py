"""Fully labelled leaderboards, from which a benchmark hides most labels."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from benchmarks.judges.sets import JudgeSet, load_sets
from ddbias_llm.auditing.scored import ScoredRows, SheetRows
from ddbias_llm.auditing.scoring import Judge
from ddbias_llm.auditing.sheet import Sheet
from ddbias_llm.labels.arguments import as_table
from ddbias_llm.learner import Indices

LEADERBOARDS = ("summaries-coherence", "summaries-consistency", "summaries-relevance", "nq301", "xstest", "hanna")
FAIR = "nothing to correct"
FAIR_NOISE = 0.4  # of the judge that is the label plus noise, on a scale of 1 to 5
FITTED_EVERY = 30  # The correction of single scores plays no part in the means, so it is fitted once, on a few rows.


@dataclass(frozen=True)
class Board:
    """A table with every label, and its rows as an audit's analyses get them."""

    name: str
    table: pd.DataFrame
    rows: ScoredRows

    @classmethod
    def of(cls, data: JudgeSet) -> Self:
        table, judge = data.table, Judge(None, scale=data.scale)
        scores = ["judge", *table.filter(like="judge_")]
        columns = judge.columns("text", scores, "system", "context", "group", None, [])
        few_labels = table.assign(label=table["label"].where(table.index % FITTED_EVERY == 0))
        sheet = Sheet.of(as_table(few_labels, []), columns, judge.label_reader)
        return cls(data.name, table, judge.fit(sheet).score(sheet, None).rows)

    @cached_property
    def truth(self) -> pd.Series:
        return self.table.groupby("system")["label"].mean()

    def first_judge_only(self) -> Self:
        return replace(self, rows=replace(self.rows, other_scores=self.rows.other_scores.iloc[:, :0]))

    def labelled(self, positions: Indices) -> Self:
        """Hide every label but those of these rows."""
        labels = self.table["label"].where(self.table.index.isin(positions))
        values = labels.to_numpy(float)
        sheet = replace(self.rows.sheet, labels=values, ratings=values[:, None], pools=None)
        return replace(self, table=self.table.assign(label=labels), rows=replace(self.rows, labels=values, sheet=sheet))

    def with_random_labels(self, count: int, rng: np.random.Generator) -> Self:
        """Keep so many labels of each system."""
        shuffled = self.table.sample(frac=1, random_state=rng)
        return self.labelled(shuffled.groupby("system").head(count).index.to_numpy())

    def resampled(self, rng: np.random.Generator) -> Self:
        """Draw as many questions again, with replacement. A question that is drawn twice counts as two."""
        by_question = list(self.table.groupby("group").indices.values())
        drawn = [by_question[number] for number in rng.integers(len(by_question), size=len(by_question))]
        positions = np.concatenate(drawn)
        questions = np.repeat(np.arange(len(drawn)), [len(rows) for rows in drawn])
        return self.take(positions, self.table["system"].to_numpy()[positions], questions)

    def take(self, positions: Indices, systems: np.ndarray, questions: Indices) -> Self:
        """Make a board of these rows, with other names of systems and codes of questions."""
        table = self.table.iloc[positions].reset_index(drop=True).assign(system=systems, group=questions)
        codes, names = pd.factorize(systems)
        labels, each = table["label"].to_numpy(float), np.arange(len(table))
        answers = pd.factorize(questions * len(self.table) + self.rows.sheet.answers[positions])[0]
        no_raters = np.zeros((len(table), 0))
        sheet = SheetRows(labels[:, None], ["label"], labels, no_raters, codes[:, None], questions, questions, answers)
        arrays = ("first_pass", "scores", "corrected", "is_far", "is_empty")
        tables = ("other_scores", "text_traits")
        rows = replace(
            self.rows,
            **{name: getattr(self.rows, name)[positions] for name in arrays},
            **{name: getattr(self.rows, name).iloc[positions].reset_index(drop=True) for name in tables},
            positions=each,
            labels=labels,
            systems=codes[:, None],
            system_names=list(names),
            groups=questions,
            clusters=questions,
            sheet=sheet,
        )
        return replace(self, table=table, rows=rows)


def load_boards(folder: Path) -> list[Board]:
    """Load the leaderboards, and add one whose judge is the label plus noise."""
    sets = load_sets(folder, LEADERBOARDS)
    boards = [Board.of(one) for one in sets]
    table = sets[0].table[["text", "context", "group", "system", "label"]]
    noise = np.random.default_rng(0).normal(0, FAIR_NOISE, len(table))
    fair = JudgeSet(sets[0].name, table.assign(judge=(table["label"] + noise).clip(*sets[0].scale)))
    return [*boards, replace(Board.of(fair), name=FAIR)]
