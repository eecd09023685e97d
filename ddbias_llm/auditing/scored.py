"""What every analysis takes and gives: the `ScoredRows` of a sheet and the `Settings`, and a `Result`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ddbias_llm.correction.intervals import check_level
from ddbias_llm.errors import InputError
from ddbias_llm.evaluation import Evaluation
from ddbias_llm.findings import Finding
from ddbias_llm.labels.columns import Layout, strata_of
from ddbias_llm.learner import Array, Flags, Indices
from ddbias_llm.stats.sampling import Pool, Sampling, unseen_square

# Rows outside every pool do not bear on the measures of the judge while they are no more than so many labels stand
# for, since the intervals allow for as many unseen errors; and no more than this share of the rows.
UNSEEN_LABELS, NEGLIGIBLE_SHARE = 2, 0.05
MUCH = 0.25  # of the rows or the labels, from which on they decide a figure
MOST = 0.5
POPULATIONS = ("questions", "sheet")  # for which intervals may hold


@dataclass(frozen=True)
class SheetRows:
    """What is known of every row of the sheet, whether it has a score or not."""

    ratings: Array  # [rows, raters], as they were given and mostly NaN
    rater_names: Sequence[Any]
    labels: Array  # net of the raters' offsets and without a suspect's ratings; NaN in most rows
    # [rows, factors]. What stays unknown of the raters' offsets adds these times standard normal numbers to the labels.
    rater_loadings: Array
    systems: Indices  # [rows, sides]
    groups: Indices
    questions: Indices  # the groups, or failing those the contexts, if every system has several
    answers: Indices  # Rows with equal codes give the same answer to the same question.
    slices: pd.Categorical | None = None
    # Where the `systems` are cells of a grid, [rows, 2] of the slice and the true system to which each belongs.
    nesting: Indices | None = None
    true_strata: Indices | None = None  # and the `strata` of those true systems
    suspect_raters: Sequence[int] = ()  # as columns of the `ratings`
    pools: Sequence[Pool] | None = None  # from which the labels were drawn; by default they are a draw of all rows
    has_questions: bool = True  # whether the sheet has a column that says which question each row answers

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def labelled(self) -> Indices:
        return np.flatnonzero(~np.isnan(self.labels))

    @property
    def strata(self) -> Indices:
        return strata_of(self.systems)

    @property
    def drawn_within(self) -> Indices:
        """The strata within which labels are drawn, which are those of the true systems."""
        return self.strata if self.true_strata is None else self.true_strata

    @property
    def is_labelled(self) -> Flags:
        return ~np.isnan(self.labels)

    @property
    def label_pools(self) -> Sequence[Pool]:
        return [Pool.assumed(self.is_labelled)] if self.pools is None else self.pools

    @property
    def has_labels(self) -> Flags:
        """Whether each system has a labelled row, or gives only answers that were labelled in other systems' rows."""
        is_unknown = ~np.isin(self.answers, self.answers[self.labelled])
        return (self.count_by_system(self.labelled) > 0) | (self.count_by_system(np.flatnonzero(is_unknown)) == 0)

    def count_by_system(self, rows: Indices | slice = slice(None)) -> Indices:
        """Count for each system how many of these rows it is in."""
        return np.bincount(self.systems[rows].ravel(), minlength=self.systems.max() + 1)


@dataclass(frozen=True)
class ScoredRows:
    """The rows of a sheet that have a score, with all that an analysis may need of them.

    Arrays have an entry for each scored row, and numbers are in the labels' units. A labelled row's corrected scores
    come from a fit that has not seen its label.
    """

    layout: Layout
    label_range: tuple[float, float]
    positions: Indices  # in the sheet
    labels: Array  # the mean of the ratings as they were given; NaN in most rows

    first_pass: Array  # the judge's score, or the other judges' where they stand in for it
    scores: Array  # the judge's own score, which is NaN where others stand in
    other_scores: pd.DataFrame  # of the further judges, each on its own scale
    corrected: Array

    text_traits: pd.DataFrame  # measures of the texts, with "length" first
    covariates: Mapping[str, pd.Series]  # as numbers or as text
    is_far: Flags  # whether a text is unlike every labelled one
    is_empty: Flags  # whether a row has no text

    systems: Indices  # [rows, sides], as positions among the `system_names`
    system_names: Sequence[Any]  # also of systems that have no scored row
    groups: Indices  # Rows of one group may err together.
    clusters: Indices  # the groups, or failing those the contexts

    sheet: SheetRows
    evaluate_correction: Callable[..., Evaluation]  # It takes a while, so it is left to the analysis that wants it.
    # The judge's scores on other criteria. They help to estimate the means, but are no rival judge and no stand-in.
    related_scores: pd.DataFrame = field(default_factory=pd.DataFrame)
    judge_name: str = "judge"  # the column of the `scores`
    scale: tuple[float, float] | None = None  # on which the judge gave them, by default the `label_range`

    def __len__(self) -> int:
        return len(self.positions)

    @property
    def unscored_count(self) -> int:
        """How many of the sheet's rows are not among these."""
        return len(self.sheet) - len(self)

    @property
    def labelled(self) -> Indices:
        return np.flatnonzero(~np.isnan(self.labels))

    @property
    def judge_errors(self) -> Array:
        """By how much the judge overrates each row, beside the average rater. It is NaN without a score or a label."""
        return self.scores - self.sheet.labels[self.positions]

    @property
    def compared(self) -> Indices:
        """The rows in which the judge's error is known."""
        return np.flatnonzero(~np.isnan(self.judge_errors))

    @property
    def strata(self) -> Indices:
        """Codes for the sets of rows within which labels are drawn at random."""
        return strata_of(self.systems)

    @cached_property
    def sampling_by_score(self) -> Sampling:
        """The strata of the sheet's rows by the pools, and by bands of the score where labels were picked by it."""
        sampling = Sampling.of(self.sheet.label_pools, self.sheet.drawn_within)
        return sampling.banded(self.on_sheet(self.first_pass), questions=self.sheet.questions)

    @cached_property
    def sampling(self) -> Sampling:
        """What each label of the sheet counts for. The strata are also divided by length, if labels were picked so."""
        lengths = self.on_sheet(self.text_traits["length"].to_numpy(float))
        sampling = self.sampling_by_score.banded(lengths, questions=self.sheet.questions)
        return sampling.evened(self.on_sheet(self.first_pass)).merged_if_thin(self.sheet.drawn_within)

    @cached_property
    def is_unknown(self) -> Flags:
        """Whether no label counts for each of the sheet's rows, so that it may hold anything.

        A system without any label is left to the others' labels, unless most of those were picked.
        """
        sheet, sampling = self.sheet, self.sampling
        is_unknown = sampling.is_unknown(sheet.is_labelled) & ~np.isin(sheet.answers, sheet.answers[sheet.labelled])
        if sampling.is_banded[sheet.labelled].sum() > MOST * len(sheet.labelled):
            return is_unknown
        return is_unknown & ~self._lacks_labels

    @cached_property
    def unknown(self) -> Indices:
        """The scored rows for which no label counts, as far as they bear on the measures of the judge."""
        is_unknown = self.is_unknown[self.positions]
        negligible = len(self) * min(UNSEEN_LABELS / max(len(self.labelled), 1), NEGLIGIBLE_SHARE)
        if is_unknown.sum() <= negligible:
            is_unknown &= self.sampling.is_banded[self.positions]
        return np.flatnonzero(is_unknown)

    @property
    def is_much_unknown(self) -> bool:
        """Whether so many rows are `unknown` that they decide a figure."""
        return len(self.unknown) > MUCH * len(self)

    @property
    def has_typical_labels(self) -> bool:
        """Whether the labelled rows are like the sheet's without any weights."""
        is_picked = (self.sampling.is_banded | ~self.sampling.is_drawn)[self.sheet.labelled]
        return not self.is_much_unknown and bool(is_picked.sum() <= MUCH * len(is_picked))

    @property
    def _lacks_labels(self) -> Flags:
        """Whether each of the sheet's rows is of a system without labels, or of a pair that a draw passed over."""
        sheet = self.sheet
        systems = sheet.systems if sheet.nesting is None else sheet.nesting[:, 1:]
        is_of_new_system = ~np.isin(systems, systems[sheet.labelled]).all(1)
        is_passed_over = self.sampling.is_covered & ~np.isin(sheet.drawn_within, sheet.drawn_within[sheet.labelled])
        return is_of_new_system | is_passed_over

    @property
    def unseen_error(self) -> float:
        """The size of an error that an interval allows for although no label has shown one, in the labels' units."""
        shares = self.as_shares(self.labels[self.labelled])
        return float(np.ptp(self.label_range) * np.sqrt(unseen_square(shares))) if len(shares) else 0.0

    def as_shares(self, values: Array) -> Array:
        """Turn values in the labels' units into shares of their range."""
        low, high = self.label_range
        return (values - low) / (high - low)

    def from_shares(self, shares: Array) -> Array:
        """Turn shares of the labels' range into the labels' units."""
        low, high = self.label_range
        return low + (high - low) * shares

    def from_scale(self, scores: Array) -> Array:
        """Turn scores on the judge's scale into the labels' units."""
        if self.scale is None or self.scale == self.label_range:
            return scores
        low, high = self.scale
        return self.from_shares((scores - low) / (high - low))

    def to_scale(self, values: Array) -> Array:
        """Turn values in the labels' units into scores on the judge's scale."""
        if self.scale is None or self.scale == self.label_range:
            return values
        low, high = self.scale
        return low + (high - low) * self.as_shares(values)

    def on_sheet(self, values: Array) -> Array:
        """Give each of the sheet's rows its value, or NaN if it has no score."""
        spread = np.full((len(self.sheet), *values.shape[1:]), np.nan)
        spread[self.positions] = values
        return spread

    def count_by_system(self, rows: Indices | slice = slice(None)) -> Indices:
        """Count for each system how many of these rows it is in."""
        return np.bincount(self.systems[rows].ravel(), minlength=len(self.system_names))


@dataclass(frozen=True)
class Settings:
    """How an audit's intervals are made."""

    level: float = 0.9  # the probability with which each interval holds
    seed: int = 0
    over: str = "questions"  # Intervals allow for other questions like the sheet's, or hold for the "sheet" alone.

    def __post_init__(self) -> None:
        check_level(self.level)
        if self.over not in POPULATIONS:
            raise InputError(f"over={self.over!r} must be 'questions' or 'sheet'.")

    @property
    def allows_for_other_questions(self) -> bool:
        return self.over == "questions"

    @property
    def tails(self) -> tuple[float, float]:
        """The quantiles at which an interval ends."""
        return (1 - self.level) / 2, (1 + self.level) / 2


@dataclass(frozen=True, kw_only=True)
class Result:
    """What an analysis has to say. Each analysis extends this with typed fields for its figures.

    In a table, the column `finding` holds what there is to say about each row. `Audit` puts it into words.
    """

    headline: Finding | None = None  # for the summary
    remarks: Sequence[Finding] = ()  # that are printed below it
    notes: Sequence[Finding] = ()  # to bear in mind, of which the caller is warned
