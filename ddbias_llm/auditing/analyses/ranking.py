"""The systems' means or win rates with their intervals and ranks, all summed up from draws of one posterior.

`means.py` gives those draws for single answers, and `arena.py` for matches.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ddbias_llm.auditing.analyses.arena import estimate_arena
from ddbias_llm.auditing.analyses.base import Result, Settings
from ddbias_llm.auditing.analyses.means import estimate_means
from ddbias_llm.auditing.analyses.standings import Standings
from ddbias_llm.auditing.findings import Finding
from ddbias_llm.auditing.layouts import Answers, Matches, Pairs
from ddbias_llm.auditing.scored import ScoredRows
from ddbias_llm.core.learner import Array, Indices

ESTIMATORS = {Answers: estimate_means, Pairs: estimate_means, Matches: estimate_arena}
# A system is ahead of all others if the chance that any of them is better is below this share of 1 - level. Two equal
# systems then get a winner half as often as the level allows, which leaves room for a judge that favours one of them.
DOUBT_SHARE = 0.25
ROUNDING = 1e-6  # Figures that differ by less than this share are equal.


@dataclass(frozen=True, kw_only=True)
class Ranking(Result):
    means: pd.DataFrame
    standings: Standings


def rank_systems(rows: ScoredRows, settings: Settings) -> Ranking:
    standings = ESTIMATORS[type(rows.layout)](rows, settings)
    names = pd.Index(rows.system_names, name="system")
    means = means_table(rows, standings, settings)
    means.index = names[means.index]
    leagues = [league for _, league in means.groupby("league")]
    draws = pd.DataFrame(standings.draws, columns=names)
    differences = [_differences(one["mean"], draws.reindex(columns=one.index).to_numpy(), settings) for one in leagues]
    leaders = [_leader(league, draws, names[rows.sheet.has_labels], settings) for league in leagues]
    if len(leagues) == 1:
        means = means.drop(columns="league")
    return Ranking(
        attributes={
            "means": means,
            "differences": pd.concat(differences, ignore_index=True),
            "leaders": _leaders_table(leaders) if len(leagues) > 1 else None,
            **standings.attributes,
        },
        notes=standings.notes,
        headline=Finding.of("leaders of leagues", leaders=leaders) if len(leagues) > 1 else leaders[0],
        means=means,
        standings=standings,
    )


def means_table(rows: ScoredRows, standings: Standings, settings: Settings) -> pd.DataFrame:
    """Return a row for each system under its code, league by league and best first. Those without a figure are last."""
    tables = []
    for number, league in enumerate(_leagues(standings), 1):
        draws = standings.draws[:, league]
        points = draws.mean(0) if standings.estimates is None else standings.estimates[league]
        table = pd.DataFrame({"judge": standings.judge[league], **_estimates(points, draws, settings)}, league)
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


def _estimates(points: Array, draws: Array, settings: Settings) -> dict[str, Array | Indices]:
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
    favourites = means.index[np.isclose(means["judge"], means["judge"].max(), rtol=ROUNDING, atol=0)]
    return Finding.of(
        "leader",
        system=name,
        estimate=estimate,
        rivals=_rivals(draws[name], draws.reindex(columns=means.index[place + 1 :]), settings),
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


def _rivals(leader: pd.Series, others: pd.DataFrame, settings: Settings) -> list[Any]:
    """Return the systems that are left when the leader is said to beat as many as it safely can, all at once."""
    is_no_worse = others.ge(leader - ROUNDING * leader.abs(), axis=0)
    weakest_first = is_no_worse.iloc[:, np.argsort(is_no_worse.mean().to_numpy(), kind="stable")]
    doubts = weakest_first.cummax(axis=1).mean()
    return [name for name in others if doubts[name] > DOUBT_SHARE * (1 - settings.level)]
