"""The labelled rows with every judge's score, on which the scorecard and its relatives are measured."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from ddbias_llm.auditing.scored import ScoredRows
from ddbias_llm.core.labelled_sample import LabelledSample
from ddbias_llm.core.learner import Array, Indices

CORRECTED, COMBINED = "corrected", "combined"  # the rows that follow the judges' in their tables
STRAYS = 0.05  # the share of a judge's scores that may lie off the scale, if it is on that scale
MARGIN = 0.5  # of the scale, by which an estimate may overshoot it
BOTTOM = 0.2  # of the scale. A judge that never leaves it, though the first one does, has a smaller scale.


@dataclass(frozen=True)
class Compared:
    """Arrays have an entry for each labelled row that has a score, and numbers are in the labels' units."""

    rows: Indices  # among the scored rows
    ratings: Array  # [rows, raters], without those of a suspect rater
    labels: Array  # the mean of those
    sample: LabelledSample
    two_valued: bool  # whether every rating is at one end of the range or the other

    @classmethod
    def of(cls, rows: ScoredRows, is_finite: bool) -> Self:
        labelled = np.flatnonzero(~np.isnan(rows.sheet.labels[rows.positions]))
        ratings = np.delete(rows.sheet.ratings[rows.positions[labelled]], list(rows.sheet.suspect_raters), axis=1)
        is_rated = np.isfinite(ratings).any(1)
        labelled, ratings = labelled[is_rated], ratings[is_rated]
        sample = sample_of(rows, labelled, is_finite)
        return cls(labelled, ratings, np.nanmean(ratings, axis=1), sample, _is_two_valued(ratings, rows))


def sample_of(rows: ScoredRows, labelled: Indices, is_finite: bool) -> LabelledSample:
    """Describe some labelled rows as a sample of the scored ones."""
    sampling, questions = rows.sampling.among(rows.positions), rows.sheet.questions[rows.positions]
    return LabelledSample.of(labelled, sampling, questions, is_finite)


def judges_scores(rows: ScoredRows, kept: Indices | slice) -> pd.DataFrame:
    """Return each judge's scores of some rows under its name, the first judge's first.

    All are converted as the first judge's are, so a judge on another scale is not in the labels' units.
    """
    others = rows.from_scale(rows.other_scores.iloc[kept].to_numpy(float))
    names = [rows.judge_name, *rows.other_scores]
    names = [f"{name} (judge)" if name in (CORRECTED, COMBINED) else name for name in names]
    return pd.DataFrame(np.column_stack([rows.scores[kept], others]), columns=names)


def shares_the_scale(rows: ScoredRows) -> list[bool]:
    """Say for each judge whether its scores are on the first one's scale, as far as their values show."""
    return [True, *(_is_on_scale(scores.dropna().to_numpy(float), rows) for _, scores in rows.other_scores.items())]


def _is_on_scale(scores: Array, rows: ScoredRows) -> bool:
    if not len(scores):
        return False
    shares = rows.as_shares(rows.from_scale(scores))
    beyond = np.maximum(-shares, shares - 1)
    is_stray = (beyond > MARGIN) | ((beyond > 0) & (scores % 1 == 0))
    stays_low = shares.max() <= BOTTOM < rows.as_shares(rows.first_pass).max() and np.ptp(scores) > 0
    return bool(is_stray.mean() <= STRAYS and not stays_low)


def _is_two_valued(ratings: Array, rows: ScoredRows) -> bool:
    """Ratings that all have full marks are no sign of it, if the scale has whole steps between its ends."""
    given = np.unique(ratings[np.isfinite(ratings)])
    has_no_steps = np.ptp(rows.label_range) == 1
    return bool(np.isin(given, rows.label_range).all() and (len(given) == 2 or has_no_steps))
