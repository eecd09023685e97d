"""python -m benchmarks.audit.classes --data FOLDER

How often the intervals of an audit of classes cover, and how wide they are, beside simpler methods on the same draws.
"""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd
from ppi_py import ppi_logistic_ci, ppi_mean_ci, ppi_mean_pointestimate
from scipy import stats
from sklearn import metrics
from sklearn.linear_model import LogisticRegression
from typer import Option

from ddbias_llm import InputError, audit
from ddbias_llm.cli.running import new_app, run
from ddbias_llm.data.tables.formats import as_markdown
from ddbias_llm.learner import Array

SETS = ("discourse", "emotion", "ideology", "manners", "positions", "tweet-emotion")
LEVEL = 0.9
ROWS = 600  # of each sheet
RARE = 0.03
TILT = 2.0  # the factor by which every second class is more common in the second system
OURS, ALL_JUDGES = "DDbias", "DDbias, all judges"

Record = dict[str, Any]

app = new_app()


@dataclass(frozen=True)
class Population:
    """A set's rows, each with its chance of being drawn. So all true figures are known."""

    table: pd.DataFrame
    chances: Array

    @classmethod
    def of(cls, table: pd.DataFrame, shares: pd.Series) -> "Population":
        """Weigh the rows so that the classes have these shares."""
        chances = table["label"].map(shares / table["label"].value_counts()).to_numpy(float)
        return cls(table, chances / chances.sum())

    @property
    def shares(self) -> pd.Series:
        return pd.Series(self.chances).groupby(self.table["label"]).sum()

    def with_rare(self, name: str) -> "Population":
        others = self.shares.drop(name)
        return self.of(self.table, pd.concat([others / others.sum() * (1 - RARE), pd.Series({name: RARE})]))

    def tilted(self, spared: str) -> "Population":
        factors = pd.Series(np.resize([TILT, 1], len(self.shares)), self.shares.index)
        return self.of(self.table, self.shares * factors.mask(factors.index == spared, 1))

    def sheet(self, rows: int, labels: int, rng: np.random.Generator) -> pd.DataFrame:
        """Draw rows with replacement, of which the first few keep their labels."""
        drawn = self.table.iloc[rng.choice(len(self.table), rows, p=self.chances)].reset_index(drop=True)
        return drawn.assign(label=drawn["label"].where(drawn.index < labels))


def outcome(truth: float, value: float, lower: float, upper: float) -> Record:
    return {"covered": lower <= truth <= upper, "width": upper - lower, "error": abs(value - truth)}


def audited(sheet: pd.DataFrame, classes: pd.Index, **columns: Any) -> Any:
    """Audit the answers, with their texts if the sheet has kept those."""
    return audit(sheet, text="text" if "text" in sheet else None, classes=list(classes), level=LEVEL, **columns)


def rival_shares(sheet: pd.DataFrame, name: str) -> Iterator[tuple[str, tuple[float, float, float]]]:
    is_labelled = sheet["label"].notna().to_numpy()
    labels, answers = (1.0 * (sheet[column] == name).to_numpy() for column in ("label", "judge"))
    for method, values in {"the judge alone": answers, "the labels alone": labels[is_labelled]}.items():
        ends = stats.binomtest(int(values.sum()), len(values)).proportion_ci(LEVEL, "wilson")
        yield method, (values.mean(), *ends)
    arrays = labels[is_labelled], answers[is_labelled], answers[~is_labelled]
    tuning = {} if answers.std() else {"lam": 0}  # ppi_py divides by the answers' variance.
    figures = ppi_mean_pointestimate(*arrays, **tuning), *ppi_mean_ci(*arrays, alpha=1 - LEVEL, **tuning)
    yield "ppi_py", tuple(float(np.clip(np.ravel(figure)[0], 0, 1)) for figure in figures)  # type: ignore[misc]


def one_system(population: Population, labels: int, rare: str | None, rng: np.random.Generator) -> Iterator[Record]:
    """Score the shares, the scorecard and a regression on one sheet. With a `rare` class, only that one counts."""
    sheet, truth = population.sheet(ROWS, labels, rng), population.shares
    result = audited(sheet, truth.index)
    ours = {OURS: result.shares.loc["all"]}
    if len(judges := list(sheet.filter(like="judge"))) > 1:
        ours[ALL_JUDGES] = audited(sheet, truth.index, score=judges).shares.loc["all"]
    for name in [rare] if rare else truth.index:
        found = {method: tuple(table.loc[name, ["share", "lower", "upper"]]) for method, table in ours.items()}
        about = {"figure": "share", "has_label": (sheet["label"] == name).any()}
        for method, figures in (dict(rival_shares(sheet, name)) | found).items():
            yield about | {"method": method} | outcome(truth[name], *figures)
    yield from _scorecard(population, result, rare)
    yield from _regression(population, sheet, result, rare or rng.choice(truth.index))


def _scorecard(population: Population, result: Any, rare: str | None) -> Iterator[Record]:
    table, classes = population.table, population.shares.index
    answered = table["judge"].isin(classes).to_numpy()
    pairs, weights = (table["label"][answered], table["judge"][answered]), population.chances[answered]
    by_class = metrics.precision_recall_fscore_support(*pairs, labels=classes, sample_weight=weights)
    truths = [
        (measure, result.scorecard.loc[name], truth)
        for measure, values in zip(("precision", "recall", "f1"), by_class, strict=False)
        for name, truth in zip(classes, values, strict=True)
        if rare in (None, name)
    ]
    for measure, score in {"accuracy": metrics.accuracy_score, "kappa": metrics.cohen_kappa_score}.items():
        truths.append((measure, result.judges.iloc[0], score(*pairs, sample_weight=weights)))
    for measure, row, truth in truths:
        if not np.isnan(row[measure]):
            figures = row[[measure, f"{measure}_lower", f"{measure}_upper"]]
            yield {"figure": measure, "method": OURS} | outcome(truth, *figures)


def _regression(population: Population, sheet: pd.DataFrame, result: Any, name: str) -> Iterator[Record]:
    """Score the slopes of one class on a text's length, and on a made-up column that goes with the classes."""
    columns, table = ["length", "marked"], population.table
    fit = LogisticRegression(C=np.inf, tol=1e-8).fit(table[columns], table["label"] == name, population.chances * ROWS)
    try:
        ours = result.regress(columns, of=name).loc[columns, ["coefficient", "lower", "upper"]].to_numpy()
    except InputError:  # No label has the class.
        return
    design, is_labelled = np.column_stack([np.ones(len(sheet)), sheet[columns]]), sheet["label"].notna().to_numpy()
    labels, answers = (1.0 * (sheet[column] == name).to_numpy() for column in ("label", "judge"))
    labelled = design[is_labelled], labels[is_labelled], answers[is_labelled]
    try:
        ends = np.array(ppi_logistic_ci(*labelled, design[~is_labelled], answers[~is_labelled], alpha=1 - LEVEL))
    except (ValueError, np.linalg.LinAlgError):
        ends = np.full((2, design.shape[1]), np.nan)
    for method, slopes in {OURS: ours, "ppi_py": np.vstack([ends.mean(0), ends]).T[1:]}.items():
        for truth, figures in zip(fit.coef_[0], slopes, strict=True):
            yield {"figure": "logistic slope", "method": method} | outcome(truth, *figures)


def two_systems(population: Population, labels: int, rare: str | None, rng: np.random.Generator) -> Iterator[Record]:
    """Score the differences between two systems, each with half of the rows and half of the labels."""
    populations = {"a": population, "b": population.tilted(spared=rare or "")}
    parts = [one.sheet(ROWS // 2, labels // 2, rng).assign(system=name) for name, one in populations.items()]
    truth = populations["a"].shares - populations["b"].shares
    differences = audited(pd.concat(parts, ignore_index=True), truth.index).differences.set_index("class")
    for name in [rare] if rare else truth.index:
        figures = differences.loc[name, ["difference", "lower", "upper"]]
        yield {"figure": "difference", "method": OURS} | outcome(truth[name], *figures)


def load(path: Path, texts: bool) -> Population:
    table = pd.read_parquet(path)
    lengths = np.log1p(table["text"].str.len())
    chances = np.where(pd.factorize(table["label"], sort=True)[0] % 2, 0.35, 0.65)
    marked = np.random.default_rng(0).random(len(table)) < chances
    table = table.assign(length=(lengths - lengths.mean()) / lengths.std(), marked=1.0 * marked)
    return Population.of(table if texts else table.drop(columns="text"), table["label"].value_counts())


def measure(data: Path, labels: list[int], draws: int, texts: bool) -> Iterator[Record]:
    for number, name in enumerate(SETS):
        whole = load(data / f"{name}.parquet", texts)
        for count in labels:
            for draw in range(2 * draws):
                rng = np.random.default_rng([number, count, draw])
                rare = whole.shares.index[draw // 2 % len(whole.shares)] if draw % 2 else None
                population = whole.with_rare(rare) if rare else whole
                about = {"set": name, "labels": count, "classes": "of 3%" if rare else "as given"}
                for experiment in (one_system, two_systems):
                    yield from (about | record for record in experiment(population, count, rare, rng))


def _coverage_and_width(records: pd.DataFrame, rows: list[str], width: str = "mean") -> pd.DataFrame:
    figures = records.groupby([*rows, "method"], sort=False).agg({"covered": "mean", "width": width})
    cells = figures.apply(lambda row: f"{row['covered']:.1%}, {row['width']:.3f}", axis=1)
    table = cells.unstack("method")[records["method"].unique()].fillna("")
    return table.set_axis([", ".join(map(str, np.atleast_1d(key))) for key in table.index]).rename_axis(", ".join(rows))


@app.command(help="Measure the intervals of an audit of classes, and print the tables.")
def main(
    data: Annotated[Path, Option(help="The folder of the sets' Parquet files.")],
    labels: Annotated[list[int], Option(help="On each sheet. Repeatable.")] = [60],  # noqa: B006
    draws: Annotated[int, Option(min=1, help="Of each set, as given and with a rare class.")] = 80,
    texts: Annotated[bool, Option(help="Give the audit the texts, which the other methods cannot read.")] = False,
) -> None:
    warnings.simplefilter("ignore")
    records = pd.DataFrame(measure(data, labels, draws, texts))
    shares, others = (records[(records["figure"] == "share") == wanted] for wanted in (True, False))
    first_judge = shares[shares["method"] != ALL_JUDGES]
    errors = shares.pivot_table("error", "set", "method", sort=False).map("{:.3f}".format, na_action="ignore")
    tables = {
        "Shares": _coverage_and_width(first_judge, ["classes", "labels"]),
        "Shares by set": _coverage_and_width(shares, ["classes", "labels", "set"]),
        "Shares of a class that no label has": _coverage_and_width(
            first_judge[first_judge["has_label"].eq(False)], ["classes", "labels"]
        ),
        "Absolute error of the shares": errors.fillna(""),
        "Other figures, with the median width": _coverage_and_width(others, ["figure", "classes", "labels"], "median"),
    }
    for heading, table in tables.items():
        print(f"## {heading}\n\n{as_markdown(table)}\n")


if __name__ == "__main__":
    run(app)
