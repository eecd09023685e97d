"""Each system's mean label. `core/leaderboard/` has the model."""

from dataclasses import replace
from itertools import compress

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import ndtri

from ddbias_llm.auditing.analyses.base import Settings
from ddbias_llm.auditing.analyses.standings import Standings
from ddbias_llm.auditing.findings import Finding
from ddbias_llm.auditing.labelling.sampler import Queue, make_queue
from ddbias_llm.auditing.scored import ScoredRows
from ddbias_llm.core.leaderboard import JudgedRows, LabelModel
from ddbias_llm.core.leaderboard.answers import Reach, averaging
from ddbias_llm.core.leaderboard.like_with_like import Weighting, like_with_like, like_with_like_in_slices
from ddbias_llm.core.leaderboard.planning import Planner
from ddbias_llm.core.leaderboard.population import draw_population_means, sampling_covariance
from ddbias_llm.core.learner import Array, Indices

MAX_LEVELS = 12  # of a covariate, that get a term each


def estimate_means(rows: ScoredRows, settings: Settings) -> Standings:
    judged = judged_rows(rows)
    model = LabelModel.fit(judged, _reach(rows), settings.seed)
    weighting = like_with_like(judged.systems, judged.questions, model.expected_labels)
    if not settings.allows_for_other_questions:
        weighting = weighting._replace(weights=averaging(judged.systems), is_adjusted=False)
    standings = _standings(rows, model, weighting.weights, settings)
    return replace(standings, notes=_unlike_questions(rows, weighting))


def estimate_cell_means(cells: ScoredRows, settings: Settings) -> Standings:
    """Do the same for rows whose systems are the cells of a grid of slices and systems. Each slice is a league."""
    judged = judged_rows(cells)
    assert judged.nesting is not None
    model, slices = LabelModel.fit(judged, _reach(cells), settings.seed), judged.nesting[:, 0]
    weights = averaging(judged.systems)
    if settings.allows_for_other_questions:
        weights = like_with_like_in_slices(judged.systems, judged.questions, model.expected_labels, slices)
    slice_of_cell = pd.Series(slices).groupby(judged.systems).first().to_numpy()
    return replace(_standings(cells, model, weights, settings), leagues=slice_of_cell)


def _reach(rows: ScoredRows) -> Reach:
    return Reach.of(rows.sampling, rows.sheet.drawn_within, rows.sheet.is_labelled, rows.is_unknown)


def _standings(rows: ScoredRows, model: LabelModel, weights: sparse.csr_array, settings: Settings) -> Standings:
    systems, within_reach = model.answers.rows.systems, model.within_reach(weights)
    if settings.allows_for_other_questions:
        draws = draw_population_means(model, within_reach, systems)
        sampling_variances = sampling_covariance(model, weights, systems).diagonal()
    else:
        draws = model.draw_means(within_reach)
        sampling_variances = np.zeros(weights.shape[0])
    draws = (draws + model.draw_beyond_reach(weights)).clip(0, 1)

    is_known = (rows.count_by_system() > 0) | rows.sheet.has_labels
    judge = pd.Series(rows.scores).groupby(rows.systems[:, 0]).mean()
    return Standings(
        draws=np.where(is_known, rows.from_shares(draws), np.nan),
        estimates=rows.from_shares(weights @ model.expected_labels),
        judge=judge.reindex(range(len(is_known))).to_numpy(),
        leagues=np.zeros(len(is_known), int),
        queue=_queue(model, Planner.of(model, sampling_variances), np.ptp(rows.label_range), settings),
        attributes={"head_to_head": None},
    )


def judged_rows(rows: ScoredRows) -> JudgedRows:
    """Return all of the sheet's rows for the model, whether they have a score or not."""
    traits = rows.text_traits.to_numpy(float)
    further_traits = np.column_stack([traits[:, 1:], *map(_as_columns, rows.covariates.values())])
    other_scores = pd.concat([rows.other_scores, rows.related_scores], axis=1)
    return JudgedRows(
        labels=rows.as_shares(rows.sheet.labels),
        scores=rows.on_sheet(rows.as_shares(rows.first_pass)),
        other_scores=rows.on_sheet(other_scores.to_numpy(float)),
        lengths=rows.on_sheet(traits[:, 0]),
        traits=rows.on_sheet(further_traits),
        systems=rows.sheet.systems[:, 0],
        questions=rows.sheet.questions,
        answers=rows.sheet.answers,
        rater_loadings=rows.sheet.rater_loadings / np.ptp(rows.label_range),
        nesting=rows.sheet.nesting,
    )


def _as_columns(covariate: pd.Series) -> Array:
    if pd.api.types.is_numeric_dtype(covariate):
        return covariate.to_numpy(float)
    levels = covariate.value_counts().index[:MAX_LEVELS]
    return covariate.to_numpy(object)[:, None] == levels.to_numpy(object)


def _queue(model: LabelModel, planner: Planner, span: float, settings: Settings) -> Queue:
    """Queue one row of each answer that has no label, by the width of its system's interval when its turn comes."""
    rows = model.answers.rows
    deviations_in_width = np.ptp(ndtri(settings.tails))

    def width(systems: Indices, further_labels: Indices) -> Array:
        return span * deviations_in_width * planner.deviations(systems, further_labels)

    queue = make_queue(rows.systems[:, None], ~model.answers.is_labelled[rows.answers], width, settings.seed)
    is_new = ~pd.Series(rows.answers[queue.rows]).duplicated().to_numpy()
    return Queue(queue.rows[is_new], queue.needs[is_new], queue.seed)


def _unlike_questions(rows: ScoredRows, weighting: Weighting) -> list[Finding]:
    if not weighting.is_unlike.any():
        return []
    systems = list(compress(rows.system_names, weighting.is_unlike))
    least = weighting.answered[weighting.is_unlike].min()
    return [Finding.of("unlike questions", systems=systems, answered=least, is_adjusted=weighting.is_adjusted)]
