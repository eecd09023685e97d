"""How far an audit can be trusted: its judge, the labels behind its figures, and the correction of single scores."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import compress
from typing import Any, Literal

import numpy as np
import pandas as pd

from ddbias_llm.auditing.analyses.biases import Biases
from ddbias_llm.auditing.analyses.ranking import Standings
from ddbias_llm.auditing.analyses.raters import rater_agreement
from ddbias_llm.auditing.analyses.scorecard import NEAR, Compared, Scorecard
from ddbias_llm.auditing.scored import Result, ScoredRows, Settings
from ddbias_llm.correction.verdict import Judgement, Verdict
from ddbias_llm.data.scores import is_off_scale
from ddbias_llm.findings import Finding
from ddbias_llm.learner import Array, Flags, Indices
from ddbias_llm.stats.agreement import MIDDLE, Estimate, label_multiplier
from ddbias_llm.variance import ROUNDING, centred

# The judge


MIN_LABELS = 8  # to say anything
MIN_SHARED_ROWS = 5  # with several ratings, to compare the judge with the raters
ENOUGH_LABELS = 15
LEAST_USEFUL_MULTIPLIER = 1.2
MIN_ORDERED_SYSTEMS = 4  # Fewer lie near some line by chance.
# Where more than this share of the rows are labelled, the scores' worth is given for a smaller share.
MOST_LABELLED, SUPPOSED_SHARE = 0.5, 0.1
# A judge's skill is its correlation with the labels, or for classes its kappa.
LEAST_SKILL, GOOD_SKILL = 0.3, 0.6
GOOD_AGREEMENT = 0.8

Grade = Literal["yes", "partly", "no"]


def grade_of(skill: Estimate, agreement: float, is_flawed: bool, helps_the_ranking: bool = False) -> Grade:
    """Say whether a judge can be trusted. Its `skill` is unknown where all its answers or all labels are the same."""
    if skill.lower >= GOOD_SKILL and agreement >= GOOD_AGREEMENT and not is_flawed:
        return "yes"
    if np.isnan(skill.value):
        return "partly" if agreement >= GOOD_AGREEMENT else "no"
    return "partly" if skill.value >= (0 if helps_the_ranking else LEAST_SKILL) else "no"


def assess_trust(rows: ScoredRows, scorecard: Scorecard, biases: Biases, standings: Standings) -> Finding:
    """Say how far the first judge can be trusted, from its scorecard, its biases and what it adds to the ranking."""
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
        labels, strata = compared.labels[has_score], rows.strata[compared.rows][has_score]
        worth = _worth(rows, scores[has_score], labels, strata, _worth_of_the_order(rows, standings))
        raters = _beside_raters(rows, scores[has_score], compared.ratings[has_score], compared)
    is_flawed = biases.table["found"].any() or count < ENOUGH_LABELS or not rows.has_typical_labels
    helps = worth is not None and worth.code == "scores add labels"
    return Finding.of(
        "trust",
        grade=grade_of(scorecard.first_judge["correlation"], scorecard.tally.agreement, is_flawed, helps),
        leaning=biases.leaning,
        is_leaning=biases.is_leaning,
        worth=worth,
        agreement=_agreement(rows, scorecard),
        raters=raters,
    )


def _agreement(rows: ScoredRows, scorecard: Scorecard) -> Finding:
    """Say how often the judge agrees with the labels, in the terms that suit the sheet."""
    share, measures = scorecard.tally.agreement, scorecard.first_judge
    if not scorecard.by_sides:
        within = NEAR * np.ptp(rows.label_range)
        return Finding.of("agrees on a scale", share=share, within=within, error=measures["error"].value)
    if rows.layout.has_position:
        return Finding.of("agrees on pairs", accuracy=share)
    return Finding.of("agrees on passes", accuracy=share, tpr=measures["tpr"].value, tnr=measures["tnr"].value)


def _worth_of_the_order(rows: ScoredRows, standings: Standings) -> float:
    """Estimate how many labels it is worth to know the judge's figures for the systems.

    In a model of small areas (Fay and Herriot 1979), a system's figure has the precision that its labels give, plus 1
    over the spread of the systems. A line through the judge's figures leaves less spread, and the precision that this
    adds is counted in labels. Their noise is the variance within a system, or for matches that of a vote.
    """
    is_known = ~np.isnan(standings.draws[0] + standings.judge)
    draws, sheet = standings.draws[:, is_known], rows.sheet
    systems, labels = draws.shape[1], sheet.labels[sheet.labelled]
    if systems < MIN_ORDERED_SYSTEMS or np.ptp(standings.leagues[is_known]) or len(labels) <= len(is_known):
        return 0
    if rows.layout.systems_have_scores:
        codes = np.unique(sheet.systems[sheet.labelled, 0], return_inverse=True)[1]
        noise = np.sum(centred(labels, codes) ** 2) / (len(labels) - codes.max() - 1)
    else:
        first, second = standings.estimates[sheet.systems[sheet.labelled]].T
        noise = np.nanvar(rows.as_shares(labels) - (second - first))
    line = np.column_stack([np.ones(systems), standings.judge[is_known]])
    residuals = draws - draws @ line @ np.linalg.pinv(line)
    spread, left = draws.var(1, ddof=1).mean(), np.mean(residuals**2) * systems / (systems - 2)
    return float((1 / left - 1 / spread) * noise * systems / sheet.systems.shape[1]) if spread > left > ROUNDING else 0


def _worth(rows: ScoredRows, scores: Array, labels: Array, strata: Indices, of_order: float) -> Finding | None:
    """Say how many labels the present ones are worth with the judge's scores beside them, if that can be told.

    The scores help within each system, and they are worth `of_order` more labels by how they order the systems.
    """
    is_supposed = len(labels) > MOST_LABELLED * len(rows)
    count = max(round(SUPPOSED_SHARE * len(rows)), MIN_LABELS) if is_supposed else len(labels)
    if count > MOST_LABELLED * len(rows):
        return None
    # Labelled pairs are spread over many strata, and show little within each.
    systems = strata if rows.layout.systems_have_scores else np.zeros(len(labels), int)
    multiplier = label_multiplier(rows.as_shares(scores), rows.as_shares(labels), systems, count / len(rows))
    if np.isnan(multiplier):
        return None
    worth = min(multiplier * count + of_order, len(rows.sheet))
    code = "scores add little" if worth < LEAST_USEFUL_MULTIPLIER * count else "scores add labels"
    return Finding.of(
        code, labels=count, worth=worth, is_supposed=is_supposed, is_for_ranking=len(rows.system_names) > 1
    )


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
