"""Heads against a line on their logit and ridge on their states, with 60 labels.

python -m benchmarks.heads DATA

DATA holds cebab/CEBaB-v1.1.zip, reviews/ and judges/nq301.parquet. Each head reads its rows once, and a function that
looks up those numbers and states then takes its place.
"""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from joblib import Memory
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from ddbias_llm import DDbiasPipeline
from ddbias_llm.cli.running import new_app, run
from ddbias_llm.correction import baselines
from ddbias_llm.learner import Array
from ddbias_llm.paper.cebab import load_task
from ddbias_llm.scorers.heads import STATES

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
TRAINING_ROWS, BATCH_ROWS, LEARNING_RATE = 1600, 16, 1e-4
ANSWERS = 500
FIRST_SEED = 100

app = new_app()


class Case(NamedTuple):
    name: str
    texts: list[str]
    logits: Array
    states: Array
    labels: Array
    label_range: tuple[float, float]


def read(model: Any, inputs: list[Any]) -> tuple[Array, Array]:
    passes = DDbiasPipeline(model).fit(inputs[:10], np.arange(10)).passes()
    scores = passes.scorer(passes.rows(inputs)[0])
    return scores.values[:, 0], scores.states[STATES]


def read_with_biased_reward(cebab: Path, texts: list[str]) -> tuple[Array, Array]:
    """Train a reward head for one epoch on ratings that are a star off, by whether the service is mentioned."""
    train = load_task("planted", cebab).train
    assert train is not None
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(ENCODER)
    model = AutoModelForSequenceClassification.from_pretrained(ENCODER, num_labels=1).train()
    optimiser = torch.optim.AdamW(model.parameters(), LEARNING_RATE)
    for start in range(0, TRAINING_ROWS, BATCH_ROWS):
        batch = train.iloc[start : start + BATCH_ROWS]
        rewards = torch.tensor((batch["label"] - train["label"].mean()).to_numpy(), dtype=torch.float32)
        model(**tokenizer(list(batch["text"]), padding=True, return_tensors="pt"), labels=rewards).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    return read(model, texts)


def cases(data: Path, cache: Memory) -> Iterator[Case]:
    reviews = pd.concat(pd.read_csv(data / "reviews" / name) for name in ("clean.csv", "new.csv"))
    texts, stars = list(reviews["text"]), reviews["label"].to_numpy()
    logits, states = cache.cache(read)(SENTIMENT, texts)
    yield Case("sentiment", texts, logits, states, stars, (1, 5))

    answers = pd.read_parquet(data / "judges/nq301.parquet").dropna(subset="label")
    answers = answers.drop_duplicates(["context", "text"]).sample(ANSWERS, random_state=1)
    pairs = list(zip(answers["context"], answers["text"], strict=True))
    joined = list(map("\n".join, pairs))
    relevance, pair_states = cache.cache(read)(RERANKER, pairs)
    yield Case("reranker", joined, relevance, pair_states, answers["label"].to_numpy(), (0, 1))

    rewards, reward_states = cache.cache(read_with_biased_reward)(data / "cebab/CEBaB-v1.1.zip", texts)
    yield Case("biased reward", texts, rewards, reward_states, stars, (1, 5))

    asked = [("Was the restaurant good?", text) for text in texts]
    relevance, pair_states = cache.cache(read)(RERANKER, asked)
    yield Case("unsuited reranker", texts, relevance, pair_states, stars, (1, 5))

    on_a_line = 3 + 0.5 * logits / logits.std() + np.random.default_rng(0).normal(0, 0.4, len(texts))
    yield Case("nothing to correct", texts, logits, states, on_a_line.clip(1, 5), (1, 5))


def measure(case: Case, size: int, seed: int) -> dict[str, float]:
    """Return each method's RMSE on the rows that were not drawn, and how far the fit's own figures hold there."""
    position = {text: number for number, text in enumerate(case.texts)}

    def look_up(texts: list[str]) -> tuple[Array, Array]:
        rows = [position[text] for text in texts]
        return case.logits[rows], case.states[rows]

    clean, test = np.split(np.random.default_rng(seed).permutation(len(case.texts)), [size])
    texts, labels = np.array(case.texts, dtype=object), case.labels
    pipe = DDbiasPipeline(look_up, label_range=case.label_range).fit(texts[clean], labels[clean])
    details, fit = pipe.predict_details(texts[test]), pipe.passes().fit
    assert fit
    seen = baselines.Seen(case.logits, case.states, np.zeros(len(texts)))
    rivals = {"mean": baselines.mean, "line": baselines.affine, "ridge": baselines.ridge}
    predictions = {name: rival(seen.take(clean), labels[clean], seen.take(test)) for name, rival in rivals.items()}
    predictions["DDbias"] = details["prediction"].to_numpy()
    errors = {name: values.clip(*case.label_range) - labels[test] for name, values in predictions.items()}
    errors["its own estimate"] = fit.errors
    covered = (details["lower"] <= labels[test]) & (labels[test] <= details["upper"])
    return {name: np.sqrt(np.mean(error**2)) for name, error in errors.items()} | {"covered": covered.mean()}


@app.command(help="RMSE of each method, and the coverage of 90% intervals, as means over random draws of labels.")
def main(data: Path, labels: int = 60, draws: int = 40, cache: Path = Path(".cache/heads")) -> None:
    warnings.simplefilter("ignore", UserWarning)
    table = {
        case.name: pd.DataFrame(measure(case, labels, FIRST_SEED + draw) for draw in range(draws)).mean()
        for case in cases(data, Memory(cache, verbose=0))
    }
    print(pd.DataFrame(table).T.round(3).to_string())


if __name__ == "__main__":
    run(app)
