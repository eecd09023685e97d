"""The systems' means or win rates with their intervals and ranks, all summed up from draws of one posterior.

`estimate_means` gives those draws for single answers, and `estimate_arena` for matches. `rank_systems` sums them up for
the whole sheet, and `rank_slices` for each slice.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import ndtri

from ddbias_llm.auditing.scored import Result, ScoredRows, Settings
from ddbias_llm.findings import Finding
from ddbias_llm.labels.columns import Answers, Matches, Pairs
from ddbias_llm.labels.draw import Queue, make_queue, queue_evenly
from ddbias_llm.learner import Array, Flags, Indices
from ddbias_llm.stats.answers import JudgedRows, LabelReach, Weighting, like_with_like, like_with_like_in_slices
from ddbias_llm.stats.arena import CorrectedRatings, WinRateForecast, allow_for_unknown, correct_ratings, head_to_head
from ddbias_llm.stats.bradley_terry import Arena, as_elo, fit_ratings, win_rates
from ddbias_llm.stats.leaderboard import AnswerModel, MeanForecast, draw_population_means, sampling_covariance
from ddbias_llm.variance import averaging

# Ranks and leaders

# A system is ahead of all others if the chance that any of them is better is below this share of 1 - level. Two equal
# systems then get a winner half as often as the level allows, which leaves room for a judge that favours one of them.
DOUBT_SHARE = 0.25
TIE = 1e-6  # Figures that differ by less than this share are equal.


@dataclass(frozen=True, kw_only=True)
class Ranking(Result):
    headline: Finding
    means: pd.DataFrame
    differences: pd.DataFrame
    leaders: pd.DataFrame | None  # of each league, where there are several
    standings: Standings


def rank_systems(rows: ScoredRows, settings: Settings) -> Ranking:
    """Give each system its figure, interval and range of ranks, and name the leader of each league."""
    standings = _estimate(rows, settings)
    names = pd.Index(rows.system_names, name="system")
    means = _means_table(rows, standings, settings)
    means.index = names[means.index]
    leagues = [league for _, league in means.groupby("league")]
    draws = pd.DataFrame(standings.draws, columns=names)
    differences = [_differences(one["mean"], draws.reindex(columns=one.index).to_numpy(), settings) for one in leagues]
    leaders = [_leader(league, draws, names[rows.sheet.has_labels], settings) for league in leagues]
    if len(leagues) == 1:
        means = means.drop(columns="league")
    return Ranking(
        means=means,
        differences=pd.concat(differences, ignore_index=True),
        leaders=_leaders_table(leaders) if len(leagues) > 1 else None,
        notes=standings.notes,
        headline=Finding.of("leaders of leagues", leaders=leaders) if len(leagues) > 1 else leaders[0],
        standings=standings,
    )


def _estimate(rows: ScoredRows, settings: Settings) -> Standings:
    """Run the estimator that suits the sheet's layout."""
    estimators = {Answers: estimate_means, Pairs: estimate_means, Matches: estimate_arena}
    return estimators[type(rows.layout)](rows, settings)


def _means_table(rows: ScoredRows, standings: Standings, settings: Settings) -> pd.DataFrame:
    """Return a row for each system under its code, league by league and best first. Those without a figure are last."""
    tables = []
    for number, league in enumerate(_leagues(standings), 1):
        draws = standings.draws[:, league]
        points = standings.estimates[league]
        table = pd.DataFrame({"judge": standings.judge[league], **_summarise(points, draws, settings)}, league)
        tables.append(table.sort_values("mean", ascending=False, kind="stable").assign(league=number))
    ranked = pd.concat(tables)

    sheet = rows.sheet
    counts = pd.DataFrame({"rows": sheet.count_by_system(), "labelled": sheet.count_by_system(sheet.labelled)})
    means = counts.join(ranked).assign(**standings.columns)
    return means.loc[[*ranked.index, *counts.index.difference(ranked.index)]]


def _leagues(standings: Standings) -> list[Indices]:
    """Return the systems that have a figure, in sets that can be ranked together. The largest set comes first."""
    known = np.flatnonzero(~np.isnan(standings.draws[0]))
    codes = standings.leagues[known]
    return sorted((known[codes == code] for code in np.unique(codes)), key=len, reverse=True)


def _summarise(points: Array, draws: Array, settings: Settings) -> dict[str, Array | Indices]:
    """Return each system's mean, interval and range of ranks from draws [draws, systems]. Rank 1 is the best."""
    lower, upper = np.quantile(draws, settings.tails, axis=0)
    mean = points.clip(lower, upper)
    rank = pd.Series(mean).rank(method="min", ascending=False).to_numpy()

    # Systems that tie in a draw each get the best of their ranks for the one end, and the worst for the other.
    low_tail, high_tail = settings.tails
    best_in_each = pd.DataFrame(draws).rank(axis=1, method="min", ascending=False)
    worst_in_each = pd.DataFrame(draws).rank(axis=1, method="max", ascending=False)
    best = np.quantile(best_in_each, low_tail, axis=0, method="lower")
    worst = np.quantile(worst_in_each, high_tail, axis=0, method="higher")

    # The first place goes by the same test as the summary's leader, which holds for all systems at once.
    order = np.argsort(-mean, kind="stable")
    if len(rivals := order[_rivals(draws[:, order], settings)]):
        contenders = [order[0], *rivals]
        best[contenders], worst[contenders] = 1, worst[contenders].clip(min=2)
    return {
        "mean": mean,
        "lower": lower,
        "upper": upper,
        "best_rank": np.minimum(best, rank).astype(int),
        "worst_rank": np.maximum(worst, rank).astype(int),
    }


def _differences(means: pd.Series, draws: Array, settings: Settings) -> pd.DataFrame:
    """Return each system `a` less each system `b` that has a lower mean, with an interval."""
    order = np.argsort(-means.to_numpy(), kind="stable")
    means = means.iloc[order]
    by_system = np.ascontiguousarray(draws.T[order])
    # One system at a time, since all pairs' draws together could fill the memory.
    bounds = [np.quantile(by_system[a] - by_system[a + 1 :], settings.tails, axis=1) for a in range(len(means) - 1)]
    lower, upper = np.hstack([np.zeros((2, 0)), *bounds])
    a, b = np.triu_indices(len(means), 1)
    difference = means.to_numpy()[a] - means.to_numpy()[b]
    return pd.DataFrame(
        {
            "a": means.index[a],
            "b": means.index[b],
            "difference": difference,
            "lower": np.minimum(lower, difference),
            "upper": np.maximum(upper, difference),
        }
    )


def _leader(means: pd.DataFrame, draws: pd.DataFrame, with_labels: pd.Index, settings: Settings) -> Finding:
    """Name a league's best system that has labels, those that cannot be told from it, and the judge's favourites."""
    candidates = means.index[means.index.isin(with_labels)]
    name = means.index[0] if candidates.empty else candidates[0]
    best = means.loc[name]
    estimate = best["mean"], best["lower"], best["upper"]
    if len(draws.columns) == 1:
        return Finding.of("only system", estimate=estimate, judge=best["judge"])

    if candidates.empty:
        return Finding.of("league without labels", systems=means.index.tolist())

    place = means.index.get_loc(name)
    contest = means.index[place:]
    favourites = means.index[np.isclose(means["judge"], means["judge"].max(), rtol=TIE, atol=0)]
    return Finding.of(
        "leader",
        system=name,
        estimate=estimate,
        rivals=contest[_rivals(draws.reindex(columns=contest).to_numpy(), settings)].tolist(),
        later_means=means["mean"].iloc[place + 1 :].to_dict(),
        unlabelled_above=means.index[:place].tolist(),
        judges_favourites=[] if favourites.tolist() == [name] else favourites.tolist(),
        on_these_rows=not settings.allows_for_other_questions,
        league=means.index.tolist() if len(means) < len(draws.columns) else [],
    )


def _leaders_table(leaders: list[Finding]) -> pd.DataFrame:
    """Give a row for each league. One without labels has no leader."""
    numbers = pd.RangeIndex(1, len(leaders) + 1, name="league")
    systems = pd.Series([leader.facts.get("system") for leader in leaders], numbers, dtype=object)
    return pd.DataFrame({"system": systems, "finding": leaders})


def _rivals(draws: Array, settings: Settings) -> Indices:
    """Find the later systems that could be better than all others, in draws [draws, systems] with the leader first.

    As many are ruled out as safely can be all at once, the least likely first.
    """
    top = draws.max(1, keepdims=True)
    is_top = (draws >= top - TIE * np.abs(top))[:, 1:]
    weakest_first = np.argsort(is_top.mean(0), kind="stable")
    doubts = np.logical_or.accumulate(is_top[:, weakest_first], axis=1).mean(0)
    return 1 + np.sort(weakest_first[doubts > DOUBT_SHARE * (1 - settings.level)])


# Slices

REVERSAL_COLUMNS = ["slice", "a", "b", "difference", "lower", "upper"]
REVERSALS_PRINTED = 10
WEAKNESS_COLUMNS = ["system", "mean", "lower", "upper", "elsewhere"]
LEAST_FALL = 0.1  # of the range, for a weakness


@dataclass(frozen=True, kw_only=True)
class SliceRanking(Result):
    """The tables are None for a sheet without slices."""

    slices: pd.DataFrame | None = None
    reversals: pd.DataFrame | None = None
    weaknesses: pd.DataFrame | None = None


def rank_slices(rows: ScoredRows, settings: Settings) -> SliceRanking:
    """Rank the systems in each slice, and find where the order differs from the overall one.

    The ranking's own estimators run on the cells of the grid, as if each were a system, so the cells lend each other
    their labels. A reversal is a one-sided test of a difference, with Bonferroni's allowance for all slices and pairs
    of systems.
    """
    slices = rows.sheet.slices
    if slices is None:
        return SliceRanking()
    cells = _as_cells(rows, slices)
    standings = _estimate(cells, settings)
    table = _means_table(cells, standings, settings)
    slice_codes, system_codes = np.transpose(cells.system_names)[:, table.index]
    table = table.assign(slice=slices.categories[slice_codes], system=pd.Index(rows.system_names)[system_codes])
    table = table.iloc[np.argsort(slice_codes, kind="stable")]

    reversals = _reversals(table, standings.draws, rank_systems(rows, settings).means["mean"], settings)
    findings = [Finding.of("reversal", **record) for record in reversals.to_dict("records")]
    table["league"] = table.groupby("slice", sort=False)["league"].rank(method="dense")
    if table["league"].max() == 1:
        table = table.drop(columns="league")
    count = Finding.of("reversals", count=len(findings), slices=len(slices.categories))
    table = table.set_index(["slice", "system"])
    weaknesses = find_weaknesses(table, rows, settings)
    return SliceRanking(
        slices=table,
        reversals=reversals.assign(finding=findings),
        weaknesses=weaknesses,
        remarks=[
            *([count, *findings[:REVERSALS_PRINTED]] if len(rows.system_names) > 1 else []),
            *weaknesses["finding"][:REVERSALS_PRINTED],
        ],
    )


def find_weaknesses(means: pd.DataFrame, rows: ScoredRows, settings: Settings) -> pd.DataFrame:
    """Find where a system does much and clearly worse than `elsewhere`, the deepest fall first.

    The `means` are indexed by part, such as a slice or a criterion, and by system. A cell is set against the system's
    mean in the other parts, by a one-sided test with Bonferroni's allowance for all cells. The test takes the cells'
    errors to be unrelated, which is cautious, since they go together.
    """
    kind, means = means.index.names[0], means.dropna(subset="mean")
    quantile = ndtri(settings.tails[1])

    def over_the_others(values: pd.Series) -> pd.Series:
        return values.groupby("system", sort=False).transform("sum") - values

    other_rows = over_the_others(means["rows"]).replace(0, np.nan)
    elsewhere = over_the_others(means["rows"] * means["mean"]) / other_rows
    their_margin = (
        over_the_others((means["rows"] * (means["mean"] - means["lower"])) ** 2).clip(lower=0) ** 0.5 / other_rows
    )
    deviations = np.hypot(means["upper"] - means["mean"], their_margin) / quantile
    least = LEAST_FALL * np.ptp(rows.layout.figure_range(rows.label_range))
    falls = elsewhere - means["mean"]
    is_weak = falls > np.maximum(ndtri(1 - (1 - settings.level) / max(len(means), 2)) * deviations, least)

    weak = means.assign(elsewhere=elsewhere)[is_weak].iloc[np.argsort(-falls[is_weak].to_numpy(), kind="stable")]
    weak = weak.reset_index()[[kind, *WEAKNESS_COLUMNS]]
    about = {"kind": kind, "has_systems": len(rows.system_names) > 1}
    findings = [
        Finding.of("weakness", part=part, system=system, estimate=estimate, elsewhere=others, **about)
        for part, system, *estimate, others in weak.itertuples(index=False)
    ]
    return weak.assign(finding=pd.Series(findings, dtype=object))


def _as_cells(rows: ScoredRows, slices: pd.Categorical) -> ScoredRows:
    """Make each system in each slice a system of its own, whose name is the codes of that slice and that system."""
    sheet, system_count = rows.sheet, len(rows.system_names)
    slice_codes = slices.codes.astype(int)
    present, cells = np.unique(slice_codes[:, None] * system_count + sheet.systems, return_inverse=True)
    cells = cells.reshape(sheet.systems.shape)
    nesting = np.column_stack([slice_codes, sheet.systems[:, 0]])
    sheet = replace(sheet, systems=cells, nesting=nesting, true_strata=sheet.strata)
    names = [divmod(cell, system_count) for cell in present]
    return replace(rows, sheet=sheet, systems=cells[rows.positions], system_names=names)


def _reversals(table: pd.DataFrame, draws: Array, overall: pd.Series, settings: Settings) -> pd.DataFrame:
    """Find each system `a` that is clearly ahead of a system `b` in a slice, although it is behind it overall."""
    leagues = [league for _, league in table.groupby("league")]
    comparisons = sum(len(league) * (len(league) - 1) // 2 for league in leagues)
    threshold = ndtri(1 - (1 - settings.level) / max(comparisons, 2))
    found = []
    for league in leagues:
        own_draws, means = draws[:, league.index], league["mean"].to_numpy()
        covariance = np.atleast_2d(np.cov(own_draws.T))
        deviations = np.sqrt((covariance.diagonal() + covariance.diagonal()[:, None] - 2 * covariance).clip(min=0))
        differences = means[:, None] - means
        overall_means = overall.reindex(league["system"]).to_numpy()
        is_clear = differences > threshold * deviations + TIE * np.abs(means).max()
        for a, b in np.argwhere(is_clear & (overall_means[:, None] < overall_means)):
            lower, upper = np.quantile(own_draws[:, a] - own_draws[:, b], settings.tails)
            difference = differences[a, b]
            names = league["slice"].iloc[a], *league["system"].iloc[[a, b]]
            found.append((*names, difference, min(lower, difference), max(upper, difference)))
    return pd.DataFrame(found, columns=REVERSAL_COLUMNS).sort_values("lower", ascending=False, ignore_index=True)


# What an estimator gives


@dataclass(frozen=True, kw_only=True)
class Standings:
    """What an estimator of the systems' figures gives the ranking.

    Arrays have an entry for each of the sheet's systems, and figures are in the units in which they are shown.
    """

    draws: Array  # [draws, systems], from the posterior; NaN for a system of which nothing is known
    estimates: Array
    judge: Array  # the figures by the judge alone
    leagues: Indices  # Systems with different codes have never been compared, and are not ranked together.
    # The sheet's unlabelled rows, by the width of the interval that each would narrow when its turn comes.
    queue: Queue
    columns: Mapping[str, Array] = field(default_factory=dict)  # further ones for the table of means
    head_to_head: pd.DataFrame | None = None
    notes: Sequence[Finding] = ()


# Single answers

MAX_LEVELS = 12  # of a covariate, that get a term each


def estimate_means(rows: ScoredRows, settings: Settings) -> Standings:
    """Estimate each system's mean label by an `AnswerModel`.

    Where the systems are the cells of a grid of slices and true systems, each slice is a league.
    """
    judged = judged_rows(rows)
    reach = LabelReach.of(rows.sampling, rows.sheet.drawn_within, rows.sheet.is_labelled, rows.is_unknown)
    model = AnswerModel.fit(judged, reach, settings.seed)
    weights = averaging(judged.systems)
    if judged.nesting is not None:
        slices = judged.nesting[:, 0]
        if settings.allows_for_other_questions:
            weights = like_with_like_in_slices(judged.systems, judged.questions, model.expected_labels, slices)
        slice_of_cell = pd.Series(slices).groupby(judged.systems).first().to_numpy()
        return replace(_standings(rows, model, weights, settings), leagues=slice_of_cell)

    weighting = like_with_like(judged.systems, judged.questions, model.expected_labels)
    if not settings.allows_for_other_questions:
        weighting = weighting._replace(weights=weights, is_adjusted=False)
    return replace(_standings(rows, model, weighting.weights, settings), notes=_unlike_questions(rows, weighting))


def _standings(rows: ScoredRows, model: AnswerModel, weights: sparse.csr_array, settings: Settings) -> Standings:
    """Draw the means that `weights` [systems, rows] make, and queue the rows to label next."""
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
        queue=_queue_of_answers(model, MeanForecast.of(model, sampling_variances), np.ptp(rows.label_range), settings),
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


def _queue_of_answers(model: AnswerModel, forecast: MeanForecast, span: float, settings: Settings) -> Queue:
    """Queue one row of each answer that has no label, by the width of its system's interval when its turn comes."""
    rows = model.answers.rows
    deviations_in_width = np.ptp(ndtri(settings.tails))

    def width(systems: Indices, further_labels: Indices) -> Array:
        return span * deviations_in_width * forecast.deviations(systems, further_labels)

    queue = make_queue(rows.systems[:, None], ~model.answers.is_labelled[rows.answers], width, settings.seed)
    is_new = ~pd.Series(rows.answers[queue.rows]).duplicated().to_numpy()
    return Queue(queue.rows[is_new], queue.needs[is_new], queue.seed)


def _unlike_questions(rows: ScoredRows, weighting: Weighting) -> list[Finding]:
    if not weighting.is_unlike.any():
        return []
    systems = list(compress(rows.system_names, weighting.is_unlike))
    least = weighting.answered[weighting.is_unlike].min()
    return [Finding.of("unlike questions", systems=systems, answered=least, is_adjusted=weighting.is_adjusted)]


# Matches

MAX_FURTHER_JUDGES = 8  # Any others are passed over.


def estimate_arena(rows: ScoredRows, settings: Settings) -> Standings:
    """Estimate each system's Bradley-Terry rating and win rate, as `correct_ratings` corrects them by the labels."""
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
    queue = _queue_of_matches(arena, ratings, draws, is_unknown, settings)
    return Standings(
        draws=draws,
        estimates=win_rates(ratings.fit.values, arena.leagues),
        judge=_judge_alone(rows, arena.leagues),
        leagues=arena.leagues,
        queue=Queue(positions[queue.rows], queue.needs, queue.seed),
        columns={name: np.where(is_rated, as_elo(values), np.nan) for name, values in logits.items()},
        head_to_head=_head_to_head(arena, ratings, is_unknown, pd.Index(rows.system_names), settings),
        notes=_notes(rows, arena),
    )


def _only_self_matches(rows: ScoredRows, settings: Settings) -> Standings:
    """Give every system a win rate of a half, for a sheet in which systems only meet themselves.

    Such a sheet can still show the judge's biases.
    """
    count = len(rows.system_names)
    return Standings(
        draws=np.full((1, count), 0.5),
        estimates=np.full(count, 0.5),
        judge=np.full(count, 0.5),
        leagues=np.zeros(count, int),
        queue=queue_evenly(rows.sheet.strata, ~np.isnan(rows.sheet.labels), settings.seed),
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


def _queue_of_matches(
    arena: Arena, ratings: CorrectedRatings, draws: Array, is_unknown: Flags, settings: Settings
) -> Queue:
    """Queue the unlabelled matches, each with the width that the widest interval will have when its turn comes."""
    forecast = WinRateForecast(arena, ratings)
    lower, upper = np.quantile(draws, settings.tails, axis=0)
    deviations_in_width = np.ptp(ndtri(settings.tails))
    present = (upper - lower) / deviations_in_width

    def need(systems: Indices, further_labels: Indices) -> Array:
        return forecast.rough_deviations(present, systems, further_labels)

    order = make_queue(arena.systems, ~arena.is_labelled, need, settings.seed).rows
    widths = deviations_in_width * forecast.widest_along(order)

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
    """Return the table of win rates for each two systems that met."""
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
