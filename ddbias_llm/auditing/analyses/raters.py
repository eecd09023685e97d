"""Each rater's offset and agreement with the others, and the floor that their noise sets to any judge's error."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import compress

import numpy as np
import pandas as pd
from scipy.special import ndtri

from ddbias_llm.auditing.scored import Result, ScoredRows, Settings
from ddbias_llm.findings import Finding
from ddbias_llm.learner import Array
from ddbias_llm.stats.raters import RaterChecks, RaterOffsets, assess_raters
from ddbias_llm.variance import ROUNDING

MIN_CORRELATED_ROWS = 3
# Where the offsets leave a deviation of this share of the range in a system's lead, they cannot be told from it.
CONFOUNDED = 0.08


@dataclass(frozen=True)
class RaterAgreement:
    """How far two ratings of one row differ."""

    rows: int  # that have several ratings
    difference: float  # the mean absolute one between two ratings of a row
    floor: float  # the mean absolute error that even a perfect judge would have against the averaged labels

    @property
    def finding(self) -> Finding:
        return Finding.of("agreement", **asdict(self))


@dataclass(frozen=True, kw_only=True)
class RaterComparison(Result):
    table: pd.DataFrame  # with a row for each rater who gave a label
    agreement: RaterAgreement | None  # None unless some row has several ratings


def compare_raters(rows: ScoredRows, settings: Settings) -> RaterComparison:
    """Set each rater beside the others. `stats/raters.py` has the model of their offsets."""
    sheet = rows.sheet
    scores = rows.on_sheet(rows.first_pass)
    checks, offsets = assess_raters(sheet.ratings, scores, sheet.systems, sheet.strata, rows.label_range)
    ratings = sheet.ratings[np.isfinite(sheet.ratings).any(1)]
    agreement = rater_agreement(ratings)

    lower, upper = offsets.means + np.outer(ndtri(settings.tails), offsets.deviations)
    table = pd.DataFrame(
        {
            "labels": np.isfinite(ratings).sum(0),
            "offset": offsets.means,
            "offset_lower": lower,
            "offset_upper": upper,
            **_agreement_by_rater(ratings, checks),
            "suspect": checks.is_suspect,
        },
        pd.Index(sheet.rater_names, name="rater"),
    )
    return RaterComparison(
        table=table[table["labels"] > 0],
        agreement=agreement,
        remarks=[agreement.finding] if agreement else [],
        notes=[*_suspects(table, checks), *_confounding(rows, offsets)],
    )


def rater_agreement(ratings: Array) -> RaterAgreement | None:
    """Measure the agreement of `ratings` [rows, raters]. Return None unless some row has several.

    For the floor, each rating is the row's true label plus independent noise of one size. The difference of two ratings
    then has √2 times that noise, and the mean of k ratings has 1/√k of it.
    """
    counts = np.isfinite(ratings).sum(1)
    if not (counts > 1).any():
        return None
    shared, sizes = np.sort(ratings[counts > 1]), counts[counts > 1, None]
    # In a sorted row, a rating is the higher one in a pair with each before it, and the lower one with each after it.
    before = np.arange(ratings.shape[1])
    after = sizes - 1 - before
    above_lowest = shared - shared[:, :1]
    pairs = sizes * (sizes - 1) / 2
    difference = float(np.nansum(above_lowest * (before - after) / pairs, axis=1).mean())
    floor = float(np.mean(difference / np.sqrt(2 * counts)))
    return RaterAgreement(len(shared), difference, floor)


def _agreement_by_rater(ratings: Array, checks: RaterChecks) -> dict[str, Array]:
    """Compare each rater with the mean of the others on the same rows. Suspects are not among those others."""
    trusted = np.where(checks.is_suspect, np.nan, ratings)
    sums, counts = np.nansum(trusted, axis=1), np.isfinite(trusted).sum(1)
    differences, correlations = np.full((2, ratings.shape[1]), np.nan)
    shared_counts = np.zeros(ratings.shape[1], int)
    for rater, (given, counted) in enumerate(zip(ratings.T, trusted.T, strict=True)):
        other_counts = counts - np.isfinite(counted)
        is_shared = np.isfinite(given) & (other_counts > 0)
        own = given[is_shared]
        others = (sums - np.nan_to_num(counted))[is_shared] / other_counts[is_shared]
        shared_counts[rater] = len(own)
        if len(own):
            differences[rater] = np.abs(own - others).mean()
        if len(own) >= MIN_CORRELATED_ROWS and min(own.std(), others.std()) > ROUNDING:
            correlations[rater] = np.corrcoef(own, others)[0, 1]
    return {"shared": shared_counts, "difference": differences, "correlation": correlations}


def _suspects(table: pd.DataFrame, checks: RaterChecks) -> Iterator[Finding]:
    for rater, suspicion in checks.suspects.items():
        name, labels = table.index[rater], int(table["labels"].iloc[rater])
        yield Finding.of("suspect rater", rater=name, labels=labels, fault=suspicion.fault, witness=suspicion.witness)
    if checks.contradiction:
        one, another = table.index[list(checks.contradiction)]
        yield Finding.of("raters contradict each other", one=one, another=another)


def _confounding(rows: ScoredRows, offsets: RaterOffsets) -> Iterator[Finding]:
    low, high = rows.label_range
    is_confounded = offsets.system_doubts > CONFOUNDED * (high - low)
    if is_confounded.any():
        yield Finding.of("raters follow systems", systems=list(compress(rows.system_names, is_confounded)))
