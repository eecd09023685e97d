"""python -m benchmarks.audit.scorecard --data FOLDER

How often the scorecard's intervals cover, and how often its findings are right, with 60 labels.
"""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, NoReturn

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn import metrics
from typer import Option

from benchmarks.judges.sets import SCALES, JudgeSet, load_sets
from ddbias_llm.auditing.analyses.biases import find_biases
from ddbias_llm.auditing.analyses.scorecard import (
    IN_LABEL_UNITS,
    Compared,
    compare_judges,
    find_threshold,
    score_judges,
)
from ddbias_llm.auditing.scored import ScoredRows, Settings, SheetRows
from ddbias_llm.cli.running import new_app, run
from ddbias_llm.data.tables.formats import as_markdown
from ddbias_llm.labels.columns import Answers
from ddbias_llm.learner import Array
from ddbias_llm.stats.agreement import Estimate, measure_agreement

LABELS = 60
GENERATED_ROWS = 3000
AIM = 0.9  # of a threshold's precision
FINDING_CASES = ("nothing to correct", "code-python", "summaries-consistency", "nq301")  # These take longer.
SETTINGS = Settings(level=0.9, seed=0)

app = new_app()


@dataclass(frozen=True)
class Case:
    name: str
    table: pd.DataFrame  # with every label
    scale: tuple[float, float]

    @classmethod
    def of(cls, data: JudgeSet) -> "Case":
        return cls(data.name, data.table.dropna(subset=["judge", "label"]).reset_index(drop=True), data.scale)

    @property
    def is_two_valued(self) -> bool:
        return bool(self.table["label"].isin(self.scale).all())

    @cached_property
    def lengths(self) -> Array:
        has_texts = "text" in self.table
        return np.log1p(self.table["text"].str.len().to_numpy(float)) if has_texts else np.zeros(len(self.table))

    def codes(self, column: str, default: np.ndarray) -> np.ndarray:
        return pd.factorize(self.table[column])[0] if column in self.table else default

    def rows(self, rng: np.random.Generator | None, *judges: Array) -> ScoredRows:
        """Keep 60 labels, as many of each system, or without `rng` all of them. No correction is fitted."""
        count = len(self.table)
        each, nowhere = np.arange(count), np.zeros(count, bool)
        systems, groups = self.codes("system", np.zeros(count, int))[:, None], self.codes("group", each)
        labels = self.table["label"].to_numpy(float, copy=True)
        if rng is not None:
            order = rng.permutation(count)
            turns = pd.Series(systems[order, 0]).groupby(systems[order, 0]).cumcount()
            labels[order[np.argsort(turns.to_numpy(), kind="stable")[LABELS:]]] = np.nan
        scores, *others = judges or [self.table["judge"].to_numpy(float)]
        return ScoredRows(
            layout=Answers(),
            label_range=self.scale,
            positions=each,
            labels=labels,
            first_pass=scores,
            scores=scores,
            other_scores=pd.DataFrame({f"judge_{number}": other for number, other in enumerate(others)}, each),
            corrected=scores,
            text_traits=pd.DataFrame({"length": self.lengths}),
            covariates={},
            is_far=nowhere,
            is_empty=nowhere,
            systems=systems,
            system_names=list(range(systems.max() + 1)),
            groups=groups,
            clusters=groups,
            sheet=SheetRows(labels[:, None], ["label"], labels, np.zeros((count, 0)), systems, groups, groups, each),
            evaluate_correction=_not_fitted,
        )

    def fair_judge(self, rng: np.random.Generator, noise: float = 1.0) -> Array:
        """Return the labels plus noise, by default as much as the set's own judge has."""
        deviation = (self.table["judge"] - self.table["label"]).std()
        return self.table["label"].to_numpy(float) + rng.normal(0, noise * deviation, len(self.table))

    def true_measures(self) -> pd.Series:
        """Return the measures on all rows, by scikit-learn and pandas."""
        scores, labels = self.table["judge"], self.table["label"]
        truth = {
            "offset": scores.mean() - labels.mean(),
            "error": metrics.mean_absolute_error(labels, scores),
            "correlation": scores.corr(labels),
        }
        if self.is_two_valued:
            is_good, passes = labels == self.scale[1], scores > np.mean(self.scale)
            truth |= {
                "tpr": metrics.recall_score(is_good, passes),
                "tnr": metrics.recall_score(~is_good, ~passes),
                "accuracy": metrics.accuracy_score(is_good, passes),
                "kappa": metrics.cohen_kappa_score(is_good, passes),
            }
        return pd.Series(truth)


def _not_fitted() -> NoReturn:
    raise NotImplementedError("This benchmark fits no correction.")


def generated_cases() -> Iterator[Case]:
    rng = np.random.default_rng(0)
    systems = np.arange(GENERATED_ROWS) % 3
    labels = rng.integers(1, 6, GENERATED_ROWS).astype(float)
    fair = labels + rng.normal(0, 0.4, GENERATED_ROWS)
    yield Case("nothing to correct", pd.DataFrame({"label": labels, "judge": fair, "system": systems}), (1, 5))
    favouring = pd.DataFrame({"label": labels, "judge": fair + (systems == 0), "system": systems})
    yield Case("one system favoured", favouring, (1, 5))
    for failures in (0.05, 0.3):
        is_good = rng.random(GENERATED_ROWS) > failures
        passes = rng.random(GENERATED_ROWS) < np.where(is_good, 0.92, 0.3)
        table = pd.DataFrame({"label": is_good, "judge": passes}, dtype=float)
        yield Case(f"{failures:.0%} failures, verdicts", table, (0, 1))
        confidence = expit(rng.normal(np.where(is_good, 1.5, -0.7), 1.2))
        yield Case(f"{failures:.0%} failures, probabilities", table.assign(judge=confidence), (0, 1))


def coverage(case: Case, draws: int) -> dict[str, str]:
    """Among the draws in which a measure has a value, give the share whose interval holds that of all rows."""
    truth = case.true_measures()
    estimates = [_estimates(case.rows(rng), case.is_two_valued) for rng in _generators(draws)]
    shares = {}
    for name, value in truth.items():
        known = pd.DataFrame([estimate[name] for estimate in estimates]).dropna(subset="value")
        share = value / np.ptp(case.scale) if name in IN_LABEL_UNITS else value
        shares[name] = _percent((known["lower"] <= share) & (share <= known["upper"]))
    fully_labelled = score_judges(case.rows(None), SETTINGS).table.loc["judge", truth.index]
    return {"largest gap to scikit-learn": f"{(fully_labelled - truth).abs().max():.0e}"} | shares


def findings(case: Case, draws: int) -> dict[str, str]:
    records = []
    for rng in _generators(draws):
        fair = [case.fair_judge(rng) for _ in range(5)]
        unbiased = find_biases(case.rows(rng, fair[0]), SETTINGS).table["found"]
        two = compare_judges(case.rows(rng, *fair[:2]), SETTINGS)
        five = compare_judges(case.rows(rng, *fair), SETTINGS)
        unequal = compare_judges(case.rows(rng, fair[0], case.fair_judge(rng, noise=0.5)), SETTINGS)
        records.append(
            {
                "leniency found": find_biases(case.rows(rng), SETTINGS).is_leaning,
                "unbiased: leniency found": unbiased["overall"],
                "unbiased: anything found": unbiased.any(),
                "one of two equals called best": two.best_judge is not None,
                "one of five equals called best": five.best_judge is not None,
                "half the noise called best": unequal.best_judge == "judge_0",
                "combining five beats the best": five.table.loc["combined", "upper"] < 0,
            }
        )
    return {name: _percent(flags) for name, flags in pd.DataFrame(records).items()}


def thresholds(case: Case, draws: int) -> dict[str, str]:
    """Say how often the aim is said to be shown, and how often such a cutoff then misses it on all rows."""
    scores, labels = case.table["judge"], case.table["label"]
    shares: dict[str, str] = {}
    for aim in ("precision", "recall"):
        aims = (AIM, None) if aim == "precision" else (None, AIM)
        cutoffs = [find_threshold(case.rows(rng), SETTINGS, *aims)[0] for rng in _generators(draws)]
        measure = metrics.precision_score if aim == "precision" else metrics.recall_score
        true = {value: measure(labels, scores >= value) for value in {cutoff.value for cutoff in cutoffs}}
        is_shown = np.array([cutoff.reach == "shown" for cutoff in cutoffs])
        falls_short = np.array([true[cutoff.value] < AIM for cutoff in cutoffs])
        shares |= {f"{aim}: shown": _percent(is_shown), f"{aim}: shown but false": _percent(is_shown & falls_short)}
    return shares


def _estimates(rows: ScoredRows, is_two_valued: bool) -> dict[str, Estimate]:
    """Return the scorecard's first row alone, in shares of the range."""
    compared = Compared.of(rows, is_finite=False)
    scores, labels = rows.as_shares(rows.scores[compared.rows]), rows.as_shares(compared.labels)
    return measure_agreement(scores, labels, compared.sample, is_two_valued, SETTINGS.level, SETTINGS.seed)


def _generators(draws: int) -> Iterator[np.random.Generator]:
    return (np.random.default_rng([LABELS, draw]) for draw in range(draws))


def _percent(flags: np.ndarray | pd.Series) -> str:
    return f"{np.mean(flags):.1%}"


def _table(measure: Callable[[Case, int], dict[str, str]], cases: list[Case], draws: int) -> str:
    table = pd.DataFrame([measure(case, draws) for case in cases], pd.Index([case.name for case in cases], name="set"))
    return as_markdown(table.fillna(""))


@app.command(help="Measure the scorecard's intervals, findings and thresholds, and print the tables.")
def main(
    data: Annotated[Path, Option(help="The folder of the sets' Parquet files.")],
    draws: Annotated[int, Option(min=1, help="Of the labelled rows, for coverage and thresholds.")] = 400,
    finding_draws: Annotated[int, Option(min=1, help="Of the labelled rows, for the findings.")] = 200,
) -> None:
    warnings.simplefilter("ignore")
    cases = [*generated_cases(), *map(Case.of, load_sets(data, SCALES))]
    print(_table(coverage, cases, draws), flush=True, end="\n\n")
    print(_table(thresholds, [case for case in cases if case.is_two_valued], draws), flush=True, end="\n\n")
    print(_table(findings, [case for case in cases if case.name in FINDING_CASES], finding_draws))


if __name__ == "__main__":
    run(app)
