"""Measure the aspect scorers against the labels that CEBaB's crowd workers gave.

python -m benchmarks.aspects [--data CEBaB-v1.1.zip] [--split dev]
"""

import time
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
from typer import Option

from ddbias_llm.cli.running import new_app, run
from ddbias_llm.data.tables.formats import as_markdown
from ddbias_llm.paper.cebab import load_split
from ddbias_llm.paper.yelp.aspects import ASPECTS, Distilled, Sentiment, clauses, lexicon, review_polarities, teacher

COLUMNS = {"food": "food_aspect", "service": "service_aspect", "ambience": "ambiance_aspect"}
POLARITY = {"Positive": 1, "Negative": -1, "unknown": 0}

app = new_app()


@app.command(help="Accuracy of each aspect scorer on three classes: positive, negative, not mentioned.")
def main(
    data: Annotated[Path | None, Option(help="CEBaB's zip. By default from the Hub.")] = None,
    splits: Annotated[list[str] | None, Option("--split", help="dev or test. By default both.")] = None,
) -> None:
    unlabelled = [text for review in load_split("train_inclusive", data)["text"] for text, _ in clauses(review)]
    scorers: dict[str, Sentiment] = {
        "lexicon": lexicon,
        "distilled": Distilled(unlabelled),
        "its teacher": teacher,
    }
    rows = {}
    for split in splits or ["dev", "test"]:
        reviews = load_split(split, data)
        truth = {aspect: reviews[column].map(POLARITY).dropna() for aspect, column in COLUMNS.items()}
        commonest = {aspect: f"{labels.value_counts(normalize=True).max():.1%}" for aspect, labels in truth.items()}
        rows[split, "always the commonest class"] = commonest
        for name, scorer in scorers.items():
            start = time.perf_counter()
            found = pd.DataFrame(review_polarities(list(reviews["text"]), scorer), columns=list(ASPECTS))
            rows[split, name] = {
                **{aspect: f"{np.mean(found[aspect][own.index] == own):.1%}" for aspect, own in truth.items()},
                "reviews a second": f"{len(reviews) / (time.perf_counter() - start):,.0f}",
            }
    print(as_markdown(pd.DataFrame(rows).T.rename_axis(["split", "scorer"])))


if __name__ == "__main__":
    run(app)
