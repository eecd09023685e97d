"""How far the first judge can be trusted, gathered from its scorecard and its biases."""

import numpy as np

from ddbias_llm.auditing.analyses.biases import Biases
from ddbias_llm.auditing.analyses.compared import Compared
from ddbias_llm.auditing.analyses.raters import rater_agreement
from ddbias_llm.auditing.analyses.scorecard import Scorecard
from ddbias_llm.auditing.findings import Finding
from ddbias_llm.auditing.scored import ScoredRows
from ddbias_llm.core.agreement import MIDDLE, label_multiplier
from ddbias_llm.core.learner import Array, Indices

MIN_LABELS = 8  # to say anything
MIN_SHARED_ROWS = 5  # with several ratings, to compare the judge with the raters
NEAR = 0.125  # of the range. A score so near its label agrees with it; that is half a point from 1 to 5.
VOTES = (0, 0.5, 1)  # for the first answer, for a tie, and for the second
ROUNDING = 1e-9
LEAST_USEFUL_MULTIPLIER = 1.2
# Where more than this share of the rows are labelled, the scores' worth is given for a smaller share.
MOST_LABELLED, SUPPOSED_SHARE = 0.5, 0.1


def assess_trust(rows: ScoredRows, scorecard: Scorecard, biases: Biases) -> Finding:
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
