"""Each system in each slice, and where the order differs from the overall one.

The ranking's own estimators run on the cells of the grid, as if each were a system, so the cells lend each other their
labels. A reversal is a one-sided test of a difference, with Bonferroni's allowance for all slices and pairs of systems.
"""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.special import ndtri

from ddbias_llm.auditing.analyses.arena import estimate_arena
from ddbias_llm.auditing.analyses.base import Result, Settings
from ddbias_llm.auditing.analyses.means import estimate_cell_means
from ddbias_llm.auditing.analyses.ranking import means_table, rank_systems
from ddbias_llm.auditing.findings import Finding
from ddbias_llm.auditing.layouts import Answers, Matches, Pairs
from ddbias_llm.auditing.scored import ScoredRows
from ddbias_llm.core.learner import Array

ESTIMATORS = {Answers: estimate_cell_means, Pairs: estimate_cell_means, Matches: estimate_arena}
REVERSAL_COLUMNS = ["slice", "a", "b", "difference", "lower", "upper"]
REVERSALS_PRINTED = 10
ROUNDING = 1e-6  # Figures that differ by less than this share of the range are equal.


def rank_slices(rows: ScoredRows, settings: Settings) -> Result:
    slices = rows.sheet.slices
    if slices is None:
        return Result(attributes={"slices": None, "reversals": None})
    cells = _as_cells(rows, slices)
    standings = ESTIMATORS[type(rows.layout)](cells, settings)
    table = means_table(cells, standings, settings)
    slice_codes, system_codes = np.transpose(cells.system_names)[:, table.index]
    table = table.assign(slice=slices.categories[slice_codes], system=pd.Index(rows.system_names)[system_codes])
    table = table.iloc[np.argsort(slice_codes, kind="stable")]

    reversals = _reversals(table, standings.draws, rank_systems(rows, settings).means["mean"], settings)
    findings = [Finding.of("reversal", **record) for record in reversals.to_dict("records")]
    table["league"] = table.groupby("slice", sort=False)["league"].rank(method="dense")
    if table["league"].max() == 1:
        table = table.drop(columns="league")
    count = Finding.of("reversals", count=len(findings), slices=len(slices.categories))
    return Result(
        attributes={"slices": table.set_index(["slice", "system"]), "reversals": reversals.assign(finding=findings)},
        remarks=[count, *findings[:REVERSALS_PRINTED]] if len(rows.system_names) > 1 else [],
    )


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
        is_clear = differences > threshold * deviations + ROUNDING * np.abs(means).max()
        for a, b in np.argwhere(is_clear & (overall_means[:, None] < overall_means)):
            lower, upper = np.quantile(own_draws[:, a] - own_draws[:, b], settings.tails)
            difference = differences[a, b]
            names = league["slice"].iloc[a], *league["system"].iloc[[a, b]]
            found.append((*names, difference, min(lower, difference), max(upper, difference)))
    return pd.DataFrame(found, columns=REVERSAL_COLUMNS).sort_values("lower", ascending=False, ignore_index=True)
