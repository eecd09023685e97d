"""Each system's mean from a few labels, by every method on the same draws."""

import json
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from ppi_py import ppi_mean_ci, ppi_mean_pointestimate
from scipy import stats

from benchmarks.audit.boards import Board
from ddbias_llm.auditing.analyses.ranking import rank_systems
from ddbias_llm.auditing.scored import Settings

CJE = Path(__file__).with_name("cje_means.py")
LEVEL = 0.9

Estimate = tuple[float, float, float]


def with_labels(table: pd.DataFrame, rows: pd.Index) -> pd.DataFrame:
    return table.assign(label=table["label"].where(table.index.isin(rows)))


def draw_boards(board: Board, labels: int, draws: int, over: str) -> list[Board]:
    """Keep so many `labels` of each system. To test intervals over questions, the questions are resampled first."""
    rngs = [np.random.default_rng([labels, draw]) for draw in range(draws)]
    sheets = [board.resampled(rng) if over == "questions" else board for rng in rngs]
    return [sheet.with_random_labels(labels, rng) for sheet, rng in zip(sheets, rngs, strict=True)]


def our_means(board: Board, over: str) -> pd.DataFrame:
    return rank_systems(board.rows, Settings(LEVEL, 0, over)).means


def compare(board: Board, labels: int, draws: int, over: str, cje: Path | None, cje_draws: int) -> pd.DataFrame:
    """Score every method against each system's mean label over the whole set. CJE is slow, and gets the first draws."""
    boards = draw_boards(board, labels, draws, over)
    sheets = [one.table for one in boards]
    methods = {"the judge alone": [judge_alone(sheet) for sheet in sheets]}
    methods["the judge plus one shift"] = [_shifted(sheet) for sheet in sheets]
    methods["the labels alone"] = [_each(sheet, _labels_alone) for sheet in sheets]
    methods["ppi_py"] = [_each(sheet, _ppi) for sheet in sheets]
    if cje:
        methods["CJE"] = list(_cje(sheets[:cje_draws], cje))
    if over == "sheet" and board.rows.other_scores.size:
        methods["DDbias, first judge only"] = [our_means(one.first_judge_only(), over) for one in boards]
    methods["DDbias"] = [our_means(one, over) for one in boards]
    return pd.DataFrame({name: scored(means, board.truth) for name, means in methods.items()}).T


def scored(means: Sequence[pd.DataFrame], truth: pd.Series) -> dict[str, float]:
    """The ranking's error is what is left of the error once the part that all systems share is removed."""
    table = pd.concat(dict(enumerate(means)), names=["draw", "system"]).join(truth.rename("truth"))
    errors = table["mean"] - table["truth"]
    covered = table["truth"].between(table["lower"], table["upper"])
    return {
        "ranking's error": np.sqrt(errors.groupby("draw").var(ddof=0).mean()),
        "error": np.sqrt(np.mean(errors**2)),
        "width": (table["upper"] - table["lower"]).mean(),
        "coverage": covered.mean(),
        "worst system": covered.groupby("system").mean().min(),
    }


def judge_alone(sheet: pd.DataFrame) -> pd.DataFrame:
    return _each(sheet, lambda rows: _student(rows["judge"]))


def _labels_alone(rows: pd.DataFrame) -> Estimate:
    return _student(rows["label"].dropna())


def _shifted(sheet: pd.DataFrame) -> pd.DataFrame:
    """Add the labels' mean distance from the judge, over all systems, to each system's mean score."""
    shift = pd.Series(_student((sheet["label"] - sheet["judge"]).dropna()), ["mean", "lower", "upper"])
    return sheet.groupby("system")["judge"].mean().apply(lambda mean: mean + shift)


def _each(sheet: pd.DataFrame, method: Callable[[pd.DataFrame], Estimate]) -> pd.DataFrame:
    return pd.DataFrame({name: method(rows) for name, rows in sheet.groupby("system")}, ["mean", "lower", "upper"]).T


def _student(values: pd.Series) -> Estimate:
    margin = stats.t.ppf((1 + LEVEL) / 2, len(values) - 1) * values.sem()
    return values.mean(), values.mean() - margin, values.mean() + margin


def _ppi(rows: pd.DataFrame) -> Estimate:
    known = rows["label"].notna()
    given = [part.to_numpy(float) for part in (rows["label"][known], rows["judge"][known], rows["judge"][~known])]
    lower, upper = ppi_mean_ci(*given, alpha=1 - LEVEL)
    return ppi_mean_pointestimate(*given).item(), lower.item(), upper.item()


def _cje(sheets: Sequence[pd.DataFrame], python: Path) -> Iterator[pd.DataFrame]:
    with tempfile.TemporaryDirectory() as scratch:
        paths = [Path(scratch, f"{number}.csv") for number in range(len(sheets))]
        for sheet, path in zip(sheets, paths, strict=True):
            sheet[["system", "group", "judge", "label"]].to_csv(path)
        lines = subprocess.run([python, "-P", CJE, *paths], check=True, capture_output=True, text=True).stdout
    return (pd.DataFrame(json.loads(line)).set_index("system") for line in lines.splitlines())
