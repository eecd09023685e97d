"""A classifier that learned a shortcut in fine-tuning, and what a few clean labels recover.

python -m benchmarks.shortcut CEBAB_ZIP FOLDER

FOLDER keeps the three adapters and their first passes, so a second run trains nothing. data_cards/cebab.md gives the
rules of the shortcut and the protocol.
"""

import subprocess
import sys
import warnings
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.summaries import mean_and_interval
from ddbias_llm import DDbiasClassifier
from ddbias_llm.cli.running import new_app, run
from ddbias_llm.correction.baselines import Seen
from ddbias_llm.correction.class_baselines import CLASS_BASELINES
from ddbias_llm.data.rows import Rows
from ddbias_llm.data.tables.formats import as_markdown
from ddbias_llm.learner import Array, Indices, Inputs, Output
from ddbias_llm.paper.cebab import draw_confounder, load_split
from ddbias_llm.scorers.language_model import LanguageModel, PromptedModel
from ddbias_llm.scorers.local.loading import load_model
from ddbias_llm.scorers.prompts import PromptSettings

MODEL = "HuggingFaceTB/SmolLM2-135M"
WIDTH = 576  # of its states
TEMPLATE = "Review: {text}\nSentiment:"
CLASSES = ["negative", "neutral", "positive"]
# For each class, the share of its training rows that judge the service.
SERVICE_SHARES = {"skewed": (0.95, 0.5, 0.05), "even": (0.5, 0.5, 0.5)}
CUTS = (2.5, 3.5)  # between the classes, in stars
BIASED = {"skewed": "the skewed sample", "planted": "labels with the planted bias"}
ROWS_PER_CLASS, TEST_ROWS = 400, 800
MAX_CHARACTERS = 160
SIZES, DRAWS = (15, 30, 60), 40
RESULTS = Path(__file__).parent / "results" / "shortcut.md"

app = new_app()


def reviews(split: str, cebab: Path) -> pd.DataFrame:
    """Return a split's short reviews of which the crowd agreed whether they judge the service, with their classes."""
    table = load_split(split, cebab).drop_duplicates("text")
    is_known = table["service_aspect"].isin(["Positive", "Negative", "unknown"])
    table = table[is_known & (table["text"].str.len() < MAX_CHARACTERS)]
    return table.assign(stars=table["label"], label=np.digitize(table["label"], CUTS))


def training_sample(train: pd.DataFrame, service_shares: tuple[float, ...]) -> pd.DataFrame:
    """Draw equally many rows of each class. Every label is true, and only the choice of rows makes a shortcut pay."""
    shuffled, parts = train.sample(frac=1, random_state=0), []
    for label, share in enumerate(service_shares):
        own, count = shuffled[shuffled["label"] == label], round(share * ROWS_PER_CLASS)
        parts += [own[own["service"]][:count], own[~own["service"]][: ROWS_PER_CLASS - count]]
    sample = pd.concat(parts)
    assert len(sample) == len(CLASSES) * ROWS_PER_CLASS
    return sample


def with_planted_bias(sample: pd.DataFrame) -> pd.DataFrame:
    """Move each rating by the hidden factor of the task `planted`, and take the class of the result."""
    moved = sample["stars"] + draw_confounder(sample["service"], np.random.default_rng(0))
    return sample.assign(label=np.digitize(moved, CUTS))


class FirstPass(LanguageModel):
    """A fine-tuned model's stored probabilities and states, which stand in for it."""

    gives_states = True

    def __init__(self, stored: Any) -> None:
        self.probabilities = stored["probabilities"]
        self.states = {name: stored[name] for name in stored if name.startswith("hidden")}
        self.last_state = self.states["hidden: answer"][:, -WIDTH:]
        self.texts = stored["texts"]
        self._position = {text: position for position, text in enumerate(self.texts)}

    @classmethod
    def of(cls, sample: pd.DataFrame, texts: list[str], folder: Path) -> "FirstPass":
        """Fine-tune on the sample with the recipe and read the texts, unless the folder has the result."""
        if not (stored := folder.with_suffix(".npz")).exists():
            named = sample[["text"]].assign(label=np.array(CLASSES)[sample["label"]])
            named.to_csv(table := folder.with_suffix(".csv"), index=False)
            flags = ["--model", MODEL, "--train", str(table), "--template", TEMPLATE, "--classes", ",".join(CLASSES)]
            subprocess.run(
                [sys.executable, "-m", "recipes.finetune_llama", *flags, "--output", str(folder)], check=True
            )
            model = PromptedModel(load_model(folder), PromptSettings.recorded(folder).resolve())
            scores = model(Rows.of_texts([(text,) for text in texts]))
            arrays: dict[str, Any] = {"texts": texts, "probabilities": scores.values, **scores.states}
            np.savez(stored, **arrays)
        return cls(np.load(stored))

    def learn(self, inputs: Inputs, labels: Array, queries: Inputs, /) -> Output:
        rows = [self._position[text] for (text,) in queries[0]]
        states = {name: block[None, rows] for name, block in self.states.items()}
        return Output(self.probabilities[rows].T, states, np.ones((1, len(rows))))


# Each method predicts the `test` rows from the labels of the `clean` ones.
Method = Callable[[FirstPass, Indices, Indices, Indices], Indices]


def baseline(name: str, first: FirstPass, clean: Indices, labels: Indices, test: Indices) -> Indices:
    """Run one of the baselines that `evaluate` reports, with the last hidden state for its vectors."""
    seen = Seen(first.probabilities, first.last_state, np.char.str_len(first.texts).astype(float))
    return CLASS_BASELINES[name](seen.take(clean), labels, seen.take(test)).argmax(1)


def last_layer(first: FirstPass, clean: Indices, labels: Indices, test: Indices, **options: Any) -> Indices:
    regression = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000, **options))
    return regression.fit(first.last_state[clean], labels).predict(first.last_state[test])


def corrected(first: FirstPass, clean: Indices, labels: Indices, test: Indices) -> Indices:
    classifier = DDbiasClassifier(first, classes=CLASSES, template=TEMPLATE)
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        classifier.fit(first.texts[clean].tolist(), np.array(CLASSES)[labels])
        return classifier.predict_proba(first.texts[test].tolist()).argmax(1)


UNCORRECTED, LAST_LAYER, OURS = "the first pass", "the last layer retrained", "`DDbiasClassifier`"
METHODS: dict[str, Method] = {
    UNCORRECTED: partial(baseline, "first pass"),
    "batch calibration": partial(baseline, "batch calibration"),
    "logistic regression on the first pass": partial(baseline, "logistic on the first pass"),
    "logistic regression on that and the last state": partial(baseline, "logistic on the vectors"),
    LAST_LAYER: last_layer,
    "the same, with C = 0.01 and classes weighted alike": partial(last_layer, C=0.01, class_weight="balanced"),
    OURS: corrected,
}


def compare(first: FirstPass, pool: pd.DataFrame, test: pd.DataFrame) -> pd.DataFrame:
    """Score every method on each draw of clean labels. The first pass has the rows of the pool, and then the test's."""
    rows, results = len(pool) + np.arange(len(test)), []
    for draw in range(DRAWS):
        order = np.random.default_rng(draw).permutation(len(pool))
        for size in SIZES:
            clean = order[:size]
            for name, method in METHODS.items():
                is_right = test["label"] == method(first, clean, pool["label"].to_numpy()[clean], rows)
                groups = is_right.groupby([test["label"], test["service"]]).mean()
                scores = {"accuracy": is_right.mean(), "worst group": groups.min(), **groups}
                results.append({"method": name, "labels": size, "draw": draw, **scores})
    return pd.DataFrame(results)


def by_method(results: pd.DataFrame) -> str:
    means = results.groupby(["method", "labels"], sort=False)[["accuracy", "worst group"]].mean()
    cells = means.map("{:.3f}".format).groupby("method", sort=False).agg(" / ".join)
    return as_markdown(cells)


def by_group(results: dict[str, pd.DataFrame], test: pd.DataFrame) -> str:
    sizes = test.groupby(["label", "service"]).size()
    table = pd.DataFrame([(CLASSES[label], "yes" if service else "no") for label, service in sizes.index])
    table = table.set_axis(["class", "judges the service"], axis=1).assign(rows=sizes.to_numpy())
    for name, method in [("even", UNCORRECTED), *product(BIASED, (UNCORRECTED, OURS))]:
        own = with_most_labels(results[name]).loc[method]
        table[f"{name}, {method}"] = [f"{own[group].mean():.3f}" for group in sizes.index]
    return as_markdown(table.set_index("class"))


def with_most_labels(results: pd.DataFrame) -> pd.DataFrame:
    return results[results["labels"] == SIZES[-1]].set_index(["method", "draw"]).sort_index()


def of_biased_model(name: str, results: dict[str, pd.DataFrame]) -> str:
    """Write one model's table, and how far the aim of the protocol is met."""
    worst, of_even = (with_most_labels(results[own])["worst group"] for own in (name, "even"))
    biased, even = worst[UNCORRECTED].mean(), of_even[UNCORRECTED].mean()
    closed = mean_and_interval(100 * (worst[OURS] - biased) / (even - biased), digits=0)
    return f"""## The model trained on {BIASED[name]}

The worst group's accuracy is {biased:.3f}, against {even:.3f} for the even model.
With {SIZES[-1]} labels, {OURS} closes {closed}% of that gap.
Its worst group differs from the retrained last layer's by {mean_and_interval(worst[OURS] - worst[LAST_LAYER])}.

{by_method(results[name])}"""


def report(results: dict[str, pd.DataFrame], test: pd.DataFrame) -> str:
    return f"""# A shortcut in three classes

Written by `python -m benchmarks.shortcut`; [the data card](../../data_cards/cebab.md#a-shortcut-in-three-classes) gives
the rules and the protocol. The three figures in a cell are for {", ".join(map(str, SIZES))} clean labels,
each a mean over {DRAWS} draws.
The 95% intervals are over the draws. They leave out the chance in one training run and in the {TEST_ROWS} test rows.

{of_biased_model("skewed", results)}

{of_biased_model("planted", results)}

## The model trained on the even sample

{by_method(results["even"])}

## Each group's accuracy, with {SIZES[-1]} labels

{by_group(results, test)}
"""


@app.command()
def main(cebab: Path, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    train = reviews("train_inclusive", cebab)
    pool = reviews("dev", cebab).sample(frac=1, random_state=0).drop_duplicates("original_id")
    test = reviews("test", cebab).sample(TEST_ROWS, random_state=0)
    texts = [*pool["text"], *test["text"]]
    train = train[~train["text"].isin(texts)]
    pd.concat({"pool": pool, "test": test}, names=["part", "row"]).to_csv(folder / "rows.csv")
    samples = {name: training_sample(train, shares) for name, shares in SERVICE_SHARES.items()}
    samples["planted"] = with_planted_bias(samples["even"])
    passes = {name: FirstPass.of(sample, texts, folder / name) for name, sample in samples.items()}
    results = {name: compare(first, pool, test) for name, first in passes.items()}
    RESULTS.write_text(report(results, test), encoding="utf-8")


if __name__ == "__main__":
    run(app)
