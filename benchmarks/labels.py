"""Labels that were drawn with unequal chances, and labels that have no upper bound.

python -m benchmarks.labels weights JUDGES_FOLDER
python -m benchmarks.labels amounts --yelp YELP_FOLDER
"""

import math
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import typer
from numpy.random import Generator

from benchmarks.judges.protocol import RATINGS
from benchmarks.judges.sets import JudgeSet, load_sets
from ddbias_llm import DDbiasPipeline
from ddbias_llm.correction.baselines import Seen, affine
from ddbias_llm.data.tables.formats import as_markdown
from ddbias_llm.learner import Array, Indices

LABELS, TEST_ROWS = 60, 400
SETS = ("essays-4", "summaries-coherence", "stars", "answers", "politeness", "code-python", "hanna")
ODDS = 5  # of a label for a row in the favoured half, against one in the other
FAVOURED: dict[str, Callable[[pd.DataFrame], pd.Series]] = {
    "high labels": lambda rows: rows["label"],
    "overrated rows": lambda rows: rows["judge"] - rows["label"],
    "high scores": lambda rows: rows["judge"],
}

app = typer.Typer()


@app.command()
def weights(folder: Path, draws: int = 20) -> None:
    """Errors are root mean squared ones, relative to that with random labels, and averaged over the sets."""
    sets = load_sets(folder, SETS)
    for title, cases in {"Real labels": sets, "Nothing to correct": [_unbiased(data) for data in sets[:2]]}.items():
        records = pd.DataFrame([one for data in cases for draw in range(draws) for one in _weighted(data, draw)])
        with_random = records.query("favoured == 'none' and method == 'DDbias'").groupby("set")["error"].mean()
        records["error"] /= records.pop("set").map(with_random)
        means = records.groupby(["favoured", "method"], sort=False).mean().astype(float)
        print(title, as_markdown(means.round(3)), sep="\n")


def _unbiased(data: JudgeSet) -> JudgeSet:
    """The real texts and scores, with labels whose expected value is the judge's score."""
    (low, high), rng = data.scale, np.random.default_rng(0)
    shares = rng.binomial(RATINGS, (data.table["judge"] - low) / (high - low)) / RATINGS
    return JudgeSet(data.name, data.table.assign(label=low + (high - low) * shares))


def _weighted(data: JudgeSet, draw: int) -> Iterator[dict[str, Any]]:
    rng, pool = np.random.default_rng([draw, 1]), data.table
    for name, key in {"none": lambda rows: 0 * rows["label"], **FAVOURED}.items():
        chances = np.where(key(pool) > key(pool).mean(), ODDS, 1.0)
        chosen = _systematic_sample(chances, rng)
        clean, test = pool.iloc[chosen], pool.sample(TEST_ROWS, random_state=draw)
        test = test[~test.index.isin(clean.index)]
        methods = {"DDbias": None} if name == "none" else {"DDbias": None, "weighted": 1 / chances[chosen]}
        for method, own in methods.items():
            pipe = DDbiasPipeline(None, scale=data.scale)
            pipe.fit(clean["text"], clean["label"], scores=clean["judge"], sample_weight=own)
            result = pipe.predict_details(test["text"], scores=test["judge"])
            mean = pipe.estimate_mean(test["text"], scores=test["judge"])
            yield {"set": data.name, "favoured": name, "method": method} | {
                "error": _rmse(result["prediction"], test["label"]),
                "labels covered": test["label"].between(result["lower"], result["upper"]).mean(),
                "mean covered": mean.lower <= pool["label"].mean() <= mean.upper,
            }
        known, new = (Seen(rows["judge"].to_numpy(float), np.zeros(0), np.zeros(0)) for rows in (clean, test))
        line = affine(known._replace(weights=1 / chances[chosen]), clean["label"].to_numpy(float), new)
        error = _rmse(line.clip(*data.scale), test["label"])
        yield {"set": data.name, "favoured": name, "method": "weighted line", "error": error}


def _systematic_sample(chances: Array, rng: Generator) -> Indices:
    """Draw different rows, each with a probability that is exactly proportional to its chance."""
    order = rng.permutation(len(chances))
    ends = np.cumsum(chances[order]) * LABELS / chances.sum()
    return order[np.searchsorted(ends, rng.random() + np.arange(LABELS))]


def _rmse(values: Any, labels: Any) -> float:
    return float(np.sqrt(np.mean((values - labels) ** 2)))


@app.command()
def amounts(yelp: Path | None = None, draws: int = 60) -> None:
    """Errors are mean absolute ones, relative to that of a fit to logarithms that were taken by hand."""
    cases: dict[str, Callable[[Generator], pd.DataFrame]] = {
        "prices, biased guesses": partial(_prices, slope=0.7, noise=0.4),
        "prices, noisy": partial(_prices, slope=0.7, noise=0.8),
        "prices, nothing to correct": partial(_prices, slope=1, noise=0.4),
        "counts with zeros": _counts,
        "even noise": _even_noise,
    }
    if yelp:
        cases["Yelp check-ins"] = partial(_sample_of, _check_ins(yelp))
    means = {
        name: pd.DataFrame([_amounts(make(np.random.default_rng(draw))) for draw in range(draws)]).mean()
        for name, make in cases.items()
    }
    table = pd.DataFrame(means).T.rename_axis("labels")
    errors = ["DDbias", "first pass", "line"]
    table[errors] = table[errors].div(table.pop("by hand"), axis=0)
    print(as_markdown(table.round(3)))


def _amounts(rows: pd.DataFrame) -> dict[str, float]:
    clean, test = rows[:LABELS], rows[LABELS:]
    pipe = DDbiasPipeline(None, label_range=(0, math.inf)).fit(clean["text"], clean["label"], scores=clean["guess"])
    result = pipe.predict_details(test["text"], scores=test["guess"])

    offset = float(rows["label"].min() == 0)
    logs = np.log(rows[["label", "guess"]] + offset)
    by_hand = DDbiasPipeline(None).fit(clean["text"], logs["label"][:LABELS], scores=logs["guess"][:LABELS])
    predictions = {
        "DDbias": result["prediction"],
        "by hand": (np.exp(by_hand.predict(test["text"], scores=logs["guess"][LABELS:])) - offset).clip(min=0),
        "first pass": test["guess"],
        "line": np.polyval(np.polyfit(clean["guess"], clean["label"], 1), test["guess"]).clip(min=0),
    }
    is_covered = test["label"].between(result["lower"], result["upper"])
    return {name: np.abs(values - test["label"]).mean() for name, values in predictions.items()} | {
        "covered": is_covered.mean(),
        "top tenth by label": is_covered[test["label"].nlargest(TEST_ROWS // 10).index].mean(),
        "top tenth by guess": is_covered[test["guess"].nlargest(TEST_ROWS // 10).index].mean(),
        "in ratios": "ratios" in pipe.fitted_.coefficients,
    }


def _table(rng: Generator, labels: Array, guesses: Array) -> pd.DataFrame:
    texts = [" ".join(map(str, rng.integers(1000, size=words))) for words in rng.integers(3, 20, len(labels))]
    return pd.DataFrame({"text": texts, "label": labels, "guess": guesses})


def _prices(rng: Generator, slope: float, noise: float) -> pd.DataFrame:
    """Log-normal prices around a median of which the guesses show the share `slope`, in logarithms."""
    levels = rng.normal(0, 1, LABELS + TEST_ROWS)
    return _table(rng, 50 * rng.lognormal(levels, noise), 50 * slope * np.exp(slope * levels))


def _counts(rng: Generator) -> pd.DataFrame:
    """Negative binomial counts, whose mean is half the guess."""
    means = rng.lognormal(1.5, 1, LABELS + TEST_ROWS)
    return _table(rng, 1.0 * rng.poisson(means * rng.gamma(4, 1 / 4, len(means))), 2 * means)


def _even_noise(rng: Generator) -> pd.DataFrame:
    """Positive labels whose errors do not grow, which should not be fitted in ratios."""
    levels = rng.uniform(20, 200, LABELS + TEST_ROWS)
    return _table(rng, np.abs(rng.normal(levels, 8)), levels + 15)


def _check_ins(folder: Path) -> pd.DataFrame:
    """Each business of Yelp's 2013 release that has check-ins, with its number of reviews as the guess."""
    businesses, visits = (
        pd.read_json(folder / f"yelp_academic_dataset_{name}.json", lines=True) for name in ("business", "checkin")
    )
    rows = businesses.merge(visits, on="business_id")
    texts = rows["name"].astype(str) + ": " + rows["categories"].str.join(", ")
    counts = [sum(by_hour.values()) for by_hour in rows["checkin_info"]]
    return pd.DataFrame({"text": texts, "label": counts, "guess": rows["review_count"]})


def _sample_of(rows: pd.DataFrame, rng: Generator) -> pd.DataFrame:
    return rows.sample(LABELS + TEST_ROWS, random_state=rng, ignore_index=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)
    app()
