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

from benchmarks.judges.sets import JudgeSet
from ddbias_llm import audit

CJE = Path(__file__).with_name("cje_means.py")
LEVEL = 0.9

Estimate = tuple[float, float, float]


def with_labels(table: pd.DataFrame, rows: pd.Index) -> pd.DataFrame:
    return table.assign(label=table["label"].where(table.index.isin(rows)))


def compare(data: JudgeSet, labels: int, draws: int, cje_python: Path | None) -> pd.DataFrame:
    """With so many `labels` for each system. The truth is a system's mean label over all its rows."""
    systems = data.table.groupby("system")
    rngs = (np.random.default_rng([labels, draw]) for draw in range(draws))
    sheets = [with_labels(data.table, systems.sample(labels, random_state=rng).index) for rng in rngs]
    methods = {name: [_each(sheet, method) for sheet in sheets] for name, method in _SIMPLE.items()}
    if cje_python:
        methods["CJE"] = list(_cje(sheets, cje_python))
    columns = {"system": "system", "context": "context", "group": "group"}
    methods["DDbias"] = [audit(sheet, scale=data.scale, **columns).means for sheet in sheets]  # type: ignore[arg-type]
    return pd.DataFrame({name: _scored(means, systems["label"].mean()) for name, means in methods.items()}).T


def _scored(means: Sequence[pd.DataFrame], truth: pd.Series) -> dict[str, float]:
    table = pd.concat(means).join(truth.rename("truth"))
    covered = table["truth"].between(table["lower"], table["upper"])
    return {
        "error": np.sqrt(np.mean((table["mean"] - table["truth"]) ** 2)),
        "width": (table["upper"] - table["lower"]).mean(),
        "coverage": covered.mean(),
        "worst system": covered.groupby(level=0).mean().min(),
    }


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


_SIMPLE: dict[str, Callable[[pd.DataFrame], Estimate]] = {
    "the judge's mean": lambda rows: _student(rows["judge"]),
    "the labels' mean": lambda rows: _student(rows["label"].dropna()),
    "ppi_py": _ppi,
}
