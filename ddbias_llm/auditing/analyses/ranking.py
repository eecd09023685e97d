"""The systems' means or win rates with their intervals and ranks, all summed up from draws of one posterior.

`core/system_means.py` has the model behind those draws.
"""

from dataclasses import dataclass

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


@dataclass(frozen=True, kw_only=True)
class Ranking(Result):
    means: pd.DataFrame
    standings: Standings


def rank_systems(rows: ScoredRows, settings: Settings) -> Ranking:
    standings = ESTIMATORS[type(rows.layout)](rows, settings)
    present = np.flatnonzero(~np.isnan(standings.draws[0]))
    draws = standings.draws[:, present]
    names = pd.Index(rows.system_names, name="system")
    estimates = pd.DataFrame({"judge": standings.judge[present], **_estimates(draws, settings)}, names[present])
    differences = _differences(estimates["mean"], draws, settings)

    counts = pd.DataFrame({"rows": rows.count_by_system(), "labelled": rows.count_by_system(rows.labelled)}, names)
    means = counts.join(estimates).assign(**standings.columns).sort_values("mean", ascending=False, kind="stable")
    return Ranking(
        attributes={"means": means, "differences": differences, **standings.attributes},
        notes=standings.notes,
        headline=_leader(means, differences),
        means=means,
        standings=standings,
    )


def _estimates(draws: Array, settings: Settings) -> dict[str, Array | Indices]:
    """Return each system's mean, interval and range of ranks from draws [draws, systems]. Rank 1 is the best."""
    lower, upper = np.quantile(draws, settings.tails, axis=0)
    mean = draws.mean(0).clip(lower, upper)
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


def _leader(means: pd.DataFrame, differences: pd.DataFrame) -> Finding:
    """Name the best system, those that cannot be told from it, and the judge's favourite if that is another."""
    name, best = means.index[0], means.iloc[0]
    estimate = best["mean"], best["lower"], best["upper"]
    if len(means) == 1:
        return Finding.of("only system", estimate=estimate, judge=best["judge"])
    could_be_level = (differences["a"] == name) & (differences["lower"] <= 0)
    judge_disagrees = means["judge"].max() > best["judge"]
    return Finding.of(
        "leader",
        system=name,
        estimate=estimate,
        rivals=differences.loc[could_be_level, "b"].tolist(),
        judges_favourite=means["judge"].idxmax() if judge_disagrees else None,
    )
