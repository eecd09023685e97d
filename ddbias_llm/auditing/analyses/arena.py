"""Each system's Bradley-Terry rating and win rate, corrected by the labels. `core/arena/` has the model."""

from itertools import compress

import numpy as np
import pandas as pd
from scipy.special import ndtri

from ddbias_llm.auditing.analyses.base import Settings
from ddbias_llm.auditing.analyses.standings import Standings
from ddbias_llm.auditing.findings import Finding
from ddbias_llm.auditing.labelling.sampler import Queue, make_queue, queue_evenly
from ddbias_llm.auditing.scored import ScoredRows
from ddbias_llm.core.arena.bradley_terry import as_elo, fit_ratings, win_rates
from ddbias_llm.core.arena.head_to_head import head_to_head
from ddbias_llm.core.arena.matches import Arena
from ddbias_llm.core.arena.planning import Planner
from ddbias_llm.core.arena.ratings import CorrectedRatings, allow_for_unknown, correct_ratings
from ddbias_llm.core.learner import Array, Flags, Indices

MAX_FURTHER_JUDGES = 8  # Any others are passed over.


def estimate_arena(rows: ScoredRows, settings: Settings) -> Standings:
    # A system's match against itself says nothing of its rating.
    positions = np.flatnonzero(rows.sheet.systems[:, 0] != rows.sheet.systems[:, 1])
    if not len(positions):
        return _only_self_matches(rows, settings)
    arena = _arena(rows, positions)
    ratings = correct_ratings(arena, settings.allows_for_other_questions, settings.seed)
    is_unknown = rows.is_unknown[positions]
    ratings = allow_for_unknown(arena, ratings, is_unknown, settings.seed)
    draws = win_rates(ratings.draws, arena.leagues)

    is_rated = ~np.isnan(draws[0])
    lower, upper = np.quantile(ratings.draws, settings.tails, axis=0)
    logits = {"rating": ratings.fit.values.clip(lower, upper), "rating_lower": lower, "rating_upper": upper}
    queue = _queue(arena, ratings, draws, is_unknown, settings)
    return Standings(
        draws=draws,
        estimates=win_rates(ratings.fit.values, arena.leagues),
        judge=_judge_alone(rows, arena.leagues),
        leagues=arena.leagues,
        queue=Queue(positions[queue.rows], queue.needs, queue.seed),
        columns={name: np.where(is_rated, as_elo(values), np.nan) for name, values in logits.items()},
        attributes={"head_to_head": _head_to_head(arena, ratings, is_unknown, pd.Index(rows.system_names), settings)},
        notes=_notes(rows, arena),
    )


def _only_self_matches(rows: ScoredRows, settings: Settings) -> Standings:
    """A system wins half of its matches with itself. Such a sheet can still show the judge's biases."""
    count = len(rows.system_names)
    return Standings(
        draws=np.full((1, count), 0.5),
        judge=np.full(count, 0.5),
        leagues=np.zeros(count, int),
        queue=queue_evenly(rows.sheet.strata, ~np.isnan(rows.sheet.labels), settings.seed),
        attributes={"head_to_head": None},
        notes=[Finding.of("self-matches", count=len(rows.sheet), unrated=[])],
    )


def _arena(rows: ScoredRows, positions: Indices) -> Arena:
    """Return these rows of the sheet as matches, whether the judge voted on them or not."""
    further = [_further_votes(rows, scores.to_numpy(float)) for _, scores in rows.other_scores.items()]
    votes = np.column_stack([rows.as_shares(rows.first_pass).clip(0, 1), *further[:MAX_FURTHER_JUDGES]])
    lengths = rows.layout.trait_sign * rows.text_traits["length"].to_numpy(float)
    return Arena(
        system_count=len(rows.system_names),
        systems=rows.sheet.systems[positions],
        votes=rows.on_sheet(votes)[positions],
        labels=rows.as_shares(rows.sheet.labels)[positions],
        lengths=np.nan_to_num(rows.on_sheet(lengths))[positions],
        groups=rows.sheet.groups[positions],
        label_loadings=rows.sheet.rater_loadings[positions] / np.ptp(rows.label_range),
    )


def _further_votes(rows: ScoredRows, scores: Array) -> Array:
    """Turn a further judge's scores into shares of their own range, since it may have a scale of its own."""
    known = scores[~np.isnan(scores)]
    if not len(known) or known.min() == known.max():
        return np.full(len(scores), np.nan)
    return (scores - known.min()) / np.ptp(known)


def _judge_alone(rows: ScoredRows, leagues: Indices) -> Array:
    """Return the win rates by the judge's own votes, which are NaN for a system that has none."""
    is_match = rows.systems[:, 0] != rows.systems[:, 1]
    votes = np.where(is_match, rows.as_shares(rows.scores).clip(0, 1), np.nan)
    rates = win_rates(fit_ratings(rows.systems, votes, leagues).values, leagues)
    return np.where(rows.count_by_system(np.flatnonzero(~np.isnan(votes))) > 0, rates, np.nan)


def _queue(arena: Arena, ratings: CorrectedRatings, draws: Array, is_unknown: Flags, settings: Settings) -> Queue:
    """Queue the unlabelled matches, each with the width that the widest interval will have when its turn comes."""
    planner = Planner(arena, ratings)
    lower, upper = np.quantile(draws, settings.tails, axis=0)
    deviations_in_width = np.ptp(ndtri(settings.tails))
    present = (upper - lower) / deviations_in_width

    def need(systems: Indices, further_labels: Indices) -> Array:
        return planner.rough_deviations(present, systems, further_labels)

    order = make_queue(arena.systems, ~arena.is_labelled, need, settings.seed).rows
    widths = deviations_in_width * planner.widest_along(order)

    # The matches for which no label counts have only the further labels that fall among them.
    unknown_share = pd.Series(np.repeat(is_unknown, 2)).groupby(arena.systems.ravel()).mean().max()
    labels_of_a_system = 2 * is_unknown[order].cumsum() / arena.system_count
    widths = np.hypot(widths, unknown_share / np.sqrt(1 + labels_of_a_system))
    widest = np.nanmax(upper - lower)
    widths[:1] = widest
    return Queue(order, widths.clip(max=widest), settings.seed)


def _head_to_head(
    arena: Arena, ratings: CorrectedRatings, is_unknown: Flags, names: pd.Index, settings: Settings
) -> pd.DataFrame:
    pairs = head_to_head(arena, ratings, settings.allows_for_other_questions)
    lower, upper = (pairs.win_rates + np.outer(ndtri(settings.tails), pairs.deviations)).clip(0, 1)

    # The matches for which no label counts may all have gone either way.
    shares = pd.Series(is_unknown).groupby([arena.systems.min(1), arena.systems.max(1)]).mean()
    unknown = shares.loc[list(map(tuple, np.sort(pairs.systems)))].to_numpy()
    lower, upper = lower * (1 - unknown), upper + (1 - upper) * unknown
    return pd.DataFrame(
        {
            "a": names[pairs.systems[:, 0]],
            "b": names[pairs.systems[:, 1]],
            "votes": pairs.votes,
            "win_rate": pairs.win_rates,
            "lower": lower,
            "upper": upper,
        }
    )


def _notes(rows: ScoredRows, arena: Arena) -> list[Finding]:
    leagues = [list(compress(rows.system_names, arena.leagues == code)) for code in np.unique(arena.leagues)]
    rated = [league for league in leagues if len(league) > 1]
    unrated = [league[0] for league in leagues if len(league) == 1]
    notes = []
    if len(rated) > 1:
        notes.append(Finding.of("separate leagues", leagues=rated))
    if self_matches := len(rows.sheet) - len(arena):
        notes.append(Finding.of("self-matches", count=self_matches, unrated=unrated))
    return notes
