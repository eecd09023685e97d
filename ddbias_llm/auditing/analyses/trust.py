"""How far an audit can be trusted: its judge, the labels behind its figures, and the correction of single scores."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from ddbias_llm.auditing.analyses.biases import Biases
from ddbias_llm.auditing.analyses.raters import rater_agreement
from ddbias_llm.auditing.analyses.scorecard import Compared, Scorecard
from ddbias_llm.auditing.scored import Result, ScoredRows, Settings
from ddbias_llm.correction.verdict import Judgement, Verdict
from ddbias_llm.data.scores import is_off_scale
from ddbias_llm.findings import Finding
from ddbias_llm.learner import Array, Flags, Indices
from ddbias_llm.stats.agreement import MIDDLE, label_multiplier
from ddbias_llm.variance import ROUNDING

# The judge


MIN_LABELS = 8  # to say anything
MIN_SHARED_ROWS = 5  # with several ratings, to compare the judge with the raters
NEAR = 0.125  # of the range. A score so near its label agrees with it; that is half a point from 1 to 5.
VOTES = (0, 0.5, 1)  # for the first answer, for a tie, and for the second
LEAST_USEFUL_MULTIPLIER = 1.2
# Where more than this share of the rows are labelled, the scores' worth is given for a smaller share.
MOST_LABELLED, SUPPOSED_SHARE = 0.5, 0.1


def assess_trust(rows: ScoredRows, scorecard: Scorecard, biases: Biases) -> Finding:
    """Say how far the first judge can be trusted, from its scorecard and its biases."""
    compared = scorecard.compared
    scores = rows.scores[compared.rows]
    has_score = np.isfinite(scores)
    count = int(has_score.sum())
    if count < MIN_LABELS:
        return Finding.of("trust unknown", labels=count, leaning=biases.leaning, is_leaning=biases.is_leaning)
    if np.isnan(scorecard.first_judge["accuracy" if compared.two_valued else "error"].value):
        return Finding.of("trust out of reach", leaning=biases.leaning, is_leaning=biases.is_leaning)

    # These two take the labelled rows as they are, without weights.
    worth = raters = None
    if rows.has_typical_labels:
        worth = _worth(rows, scores[has_score], compared.labels[has_score], rows.strata[compared.rows][has_score])
        raters = _beside_raters(rows, scores[has_score], compared.ratings[has_score], compared)
    return Finding.of(
        "trust",
        leaning=biases.leaning,
        is_leaning=biases.is_leaning,
        worth=worth,
        agreement=_agreement(rows, scores, scorecard),
        raters=raters,
    )


def _agreement(rows: ScoredRows, scores: Array, scorecard: Scorecard) -> Finding:
    """Say how often the judge agrees with the labels, in the terms that suit the sheet."""
    compared, measures = scorecard.compared, scorecard.first_judge
    if compared.two_valued:
        code = "agrees on pairs" if rows.layout.has_position else "agrees on passes"
        return Finding.of(code, **{name: measures[name].value for name in ("accuracy", "tpr", "tnr")})
    span, has_score = np.ptp(rows.label_range), np.isfinite(scores)
    is_near = np.abs(scores - compared.labels) <= (NEAR + ROUNDING) * span
    share = np.average(is_near[has_score], weights=compared.sample.weights[has_score])
    if rows.layout.has_position and np.isin(rows.as_shares(scores[has_score]), VOTES).all():
        return Finding.of("agrees on pairs", accuracy=share)
    return Finding.of("agrees on a scale", share=share, within=NEAR * span, error=measures["error"].value)


def _worth(rows: ScoredRows, scores: Array, labels: Array, strata: Indices) -> Finding | None:
    """Say how many labels the present ones are worth with the judge's scores beside them, if that can be told."""
    is_supposed = len(labels) > MOST_LABELLED * len(rows)
    count = max(round(SUPPOSED_SHARE * len(rows)), MIN_LABELS) if is_supposed else len(labels)
    if count > MOST_LABELLED * len(rows):
        return None
    # Labelled pairs are spread over many strata, and show little within each.
    systems = strata if rows.layout.systems_have_scores else np.zeros(len(labels), int)
    multiplier = label_multiplier(rows.as_shares(scores), rows.as_shares(labels), systems, count / len(rows))
    if np.isnan(multiplier):
        return None
    code = "scores add little" if multiplier < LEAST_USEFUL_MULTIPLIER else "scores add labels"
    return Finding.of(code, labels=count, worth=multiplier * count, is_supposed=is_supposed)


def _beside_raters(rows: ScoredRows, scores: Array, ratings: Array, compared: Compared) -> Finding | None:
    """Set the judge against one rater at a time, as the raters are set against each other, and on the same rows."""
    is_shared = np.isfinite(ratings).sum(1) > 1
    if is_shared.sum() < MIN_SHARED_ROWS:
        return None
    scores, ratings = scores[is_shared], ratings[is_shared]
    if compared.two_valued:
        scores, ratings = (rows.as_shares(scores) > MIDDLE).astype(float), rows.as_shares(ratings)
    judge = np.nanmean(np.abs(ratings - scores[:, None]), axis=1).mean()
    among_raters = rater_agreement(ratings)
    assert among_raters
    code = "raters on passes" if compared.two_valued else "raters on a scale"
    return Finding.of(code, judge=float(judge), raters=among_raters.difference)


# Caveats

ENOUGH_LABELS = 15
NOTED_SHARE = 0.05  # of a system's rows, from which on it is noted that no label stands for them


def find_caveats(rows: ScoredRows, settings: Settings) -> Result:
    """Note the missing scores and labels, and the rows that the labels cannot stand for."""
    return Result(notes=list(_caveats(rows)))


def _caveats(rows: ScoredRows) -> Iterator[Finding]:
    if is_off_scale(rows.scores, *rows.label_range):
        yield Finding.of("off scale", scale=rows.label_range)

    has_scores = rows.count_by_system() > 0
    has_labels = rows.sheet.has_labels
    if (without_either := ~has_scores & ~has_labels).any():
        yield Finding.of("systems without scores", systems=list(compress(rows.system_names, without_either)))
    if (unlabelled := has_scores & ~has_labels).any():
        yield Finding.of("systems without labels", systems=list(compress(rows.system_names, unlabelled)))

    if len(rows.sheet.labelled) < ENOUGH_LABELS:
        yield Finding.of("few labels", count=len(rows.sheet.labelled), enough=ENOUGH_LABELS)
    unknown = _unknown_rows(rows)
    if rows.sampling.is_banded.any():
        by = "scores" if rows.sampling_by_score.is_banded.any() else "lengths"
        yield Finding.of("picked labels", by=by, systems=_most_affected(rows, rows.sampling.is_banded), unknown=unknown)
    elif unknown:
        yield unknown

    if rows.unscored_count:
        yield _unscored_rows(rows)
    counts = {
        "rows with stand-ins": int(np.isnan(rows.scores).sum()),
        "empty rows": int(rows.is_empty.sum()),
    }
    yield from (Finding.of(code, count=count) for code, count in counts.items() if count)


def _unknown_rows(rows: ScoredRows) -> Finding | None:
    """Count the rows for which no label counts, unless they are too few to matter."""
    if not len(rows.unknown) and _shares(rows, rows.is_unknown).max() <= NOTED_SHARE:
        return None
    return Finding.of("unknown rows", count=int(rows.is_unknown.sum()), systems=_most_affected(rows, rows.is_unknown))


def _unscored_rows(rows: ScoredRows) -> Finding:
    """Count the rows without a score and their labels, and name the systems that have most of them."""
    is_unscored = np.isnan(rows.on_sheet(rows.corrected))
    return Finding.of(
        "rows without scores",
        count=int(is_unscored.sum()),
        labelled=int(is_unscored[rows.sheet.labelled].sum()),
        systems=_most_affected(rows, is_unscored),
    )


def _most_affected(rows: ScoredRows, is_affected: Flags) -> list[Any]:
    """Name the systems with the largest shares of such rows, unless the sheet has only one."""
    shares = _shares(rows, is_affected)
    worst = shares[shares >= shares.max() / 2].sort_values(ascending=False, kind="stable")
    return worst.index.tolist() if len(shares) > 1 else []


def _shares(rows: ScoredRows, is_affected: Flags) -> pd.Series:
    counts = rows.sheet.count_by_system(np.flatnonzero(is_affected))
    return pd.Series(counts / rows.sheet.count_by_system(), rows.system_names)


# The correction


@dataclass(frozen=True, kw_only=True)
class Correction(Result):
    verdict: Verdict
    finding: Finding  # the verdict with its figures
    judgement: Judgement  # the evaluation's, which takes the labels for a random draw


def judge_correction(rows: ScoredRows, settings: Settings) -> Correction:
    """Say whether correcting single scores helps, by the pipeline's own evaluation."""
    evaluation = rows.evaluate_correction(level=settings.level)
    judgement = evaluation.judgement
    if not rows.has_typical_labels:
        unknown = Finding.of("correction unknown")
        return Correction(verdict="cannot tell", finding=unknown, headline=unknown, judgement=judgement)
    in_full = Finding.of("evaluation", evaluation=evaluation)
    headline = Finding.of("correction in brief", judgement=judgement)
    return Correction(
        verdict=judgement.verdict, finding=in_full, headline=headline, remarks=[in_full], judgement=judgement
    )
