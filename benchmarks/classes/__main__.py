"""Compare `DDbiasClassifier` with its rivals on the real sets of classes, and write the tables.

python -m benchmarks.classes DATA [--setfit PYTHON]
"""

import json
import time
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd
from joblib import Memory
from typer import Argument, Option

from benchmarks.classes.sets import (
    BANKING_TEST_ROWS,
    ENCODER,
    INSTRUCTIONS,
    JUDGED,
    Case,
    Cases,
    loaded_model,
    run_setfit,
)
from ddbias_llm import DDbiasClassifier
from ddbias_llm.cli.running import new_app, run
from ddbias_llm.correction.verdict import FIRST_PASS, OURS
from ddbias_llm.data.tables.formats import as_markdown
from ddbias_llm.features.vectors import load_embedder

SIZES = (15, 60)
BANKING_LABELS, BANKING_DRAWS = 231, 3
RARE_SHARE = 0.03
WITH_POOL = f"{OURS}, with the unlabelled rows"
ONE_JUDGE, ALL_JUDGES, MODEL, BOTH = "One judge", "All judges", "SmolLM2-135M", "SmolLM2-135M and MiniLM"

Record = dict[str, Any]

app = new_app()


@app.command(help="Compare the classifier with its rivals. First passes are kept, so a second run is quick.")
def main(
    data: Annotated[Path, Argument(help="The folder that has classes/*.parquet.")],
    cache: Annotated[Path, Option(help="Where first passes and vectors are kept.")] = Path("runs/classes"),
    output: Path = Path("benchmarks/results/classes.md"),
    draws: Annotated[int, Option(min=1, help="Of the labels, at each size.")] = 12,
    setfit: Annotated[Path | None, Option(help="The Python of an environment that has SetFit.")] = None,
    setfit_draws: Annotated[int, Option(min=1)] = 1,
    development: Annotated[bool, Option("--development", help="Print the cases on which to choose constants.")] = False,
) -> None:
    warnings.simplefilter("ignore", UserWarning)  # of single draws
    cases = Cases(data, cache)
    if development:
        for kind, case in cases.development():
            scored = pd.DataFrame(compare(case, BANKING_LABELS if case.name == "banking" else SIZES[-1], draws))
            print(f"{kind}: {case.name}\n{scored.groupby('method')[['accuracy', 'brier']].mean().round(3)}\n")
        return
    kinds = {
        ONE_JUDGE: [cases.judged(name) for name in JUDGED],
        ALL_JUDGES: [cases.judged(name, judges=None) for name in JUDGED],
        MODEL: [cases.read(name) for name in INSTRUCTIONS],
        BOTH: [cases.read(name, with_encoder=True) for name in INSTRUCTIONS],
    }
    records = pd.DataFrame(
        {"kind": kind, **record}
        for kind, own in kinds.items()
        for case in own
        for size in (SIZES[-1:] if kind == BOTH else SIZES)
        for record in compare(case, size, draws, with_pool=size == SIZES[-1] and kind in (ONE_JUDGE, MODEL))
    )
    rare = pd.DataFrame(record for case in kinds[ONE_JUDGE] for record in compare(with_rare_class(case), 60, draws))
    banking = pd.DataFrame(
        compare(cases.by_similarity("banking", slice(BANKING_TEST_ROWS)), BANKING_LABELS, BANKING_DRAWS)
    )
    sections = [INTRODUCTION.format(draws=draws), *accuracy_tables(records), coverage_table(records, rare)]
    sections.append(banking_table(banking))
    if setfit:
        sections.append(setfit_table(kinds[BOTH], setfit, setfit_draws, cache))
    output.write_text("\n\n".join(sections) + "\n", encoding="utf-8")


def fit(case: Case, clean: pd.DataFrame, **columns: Any) -> DDbiasClassifier:
    instruction = INSTRUCTIONS[case.name] if case.model else None
    classifier = DDbiasClassifier(case.model, case.classes, instruction=instruction, embedder=case.embedder)
    return classifier.fit(clean["text"], clean["label"], scores=case.scores_of(clean), **columns)


def compare(case: Case, size: int, draws: int, with_pool: bool = False) -> Iterator[Record]:
    """Score every method on the rows that a draw leaves unlabelled."""
    for draw in range(draws):
        clean, test = case.draw(size, draw)
        about, scores = {"set": case.name, "size": size}, case.scores_of(test)
        started = time.process_time()
        classifier = fit(case, clean)
        seconds = time.process_time() - started
        evaluation = classifier.evaluate(test["text"], test["label"], scores=scores)
        own = {"seconds": seconds, "coverage": evaluation.coverage, "candidates": evaluation.candidates}
        for method, errors in evaluation.errors.iterrows():
            yield {**about, "method": method, **errors[["accuracy", "brier"]], **(own if method == OURS else {})}

        if with_pool:
            classifier = fit(case, clean, unlabelled=(test["text"], scores))
            probabilities = classifier.predict_proba(test["text"], scores=scores)
            yield {**about, "method": WITH_POOL, **measures(probabilities, test["label"], case.classes)}


def measures(probabilities: np.ndarray, labels: pd.Series, classes: list[Any]) -> Record:
    is_read = ~np.isnan(probabilities[:, 0])
    probabilities, indicators = probabilities[is_read], (labels.to_numpy()[:, None] == np.array(classes))[is_read]
    accuracy = np.mean(probabilities.argmax(1) == indicators.argmax(1))
    return {"accuracy": accuracy, "brier": ((probabilities - indicators) ** 2).sum(1).mean()}


def with_rare_class(case: Case) -> Case:
    """Thin the first class out."""
    is_rare = case.table["label"] == case.classes[0]
    kept = round(RARE_SHARE / (1 - RARE_SHARE) * (~is_rare).sum())
    return replace(case, table=pd.concat([case.table[is_rare][:kept], case.table[~is_rare]]))


INTRODUCTION = """# Results on classes

Written by `python -m benchmarks.classes`; [classes.md](../../docs/classes.md#how-well-it-works) has the method.
Each figure is a mean over {draws} random draws of the labels, on the other rows among a set's first 600.
The judge of `tweet-emotion` was fine-tuned on that task, so it has nothing to correct."""


def accuracy_tables(records: pd.DataFrame) -> Iterator[str]:
    for (kind, size), own in records.sort_values("size", ascending=False, kind="stable").groupby(
        ["kind", "size"], sort=False
    ):
        table = own.pivot_table("accuracy", "method", "set", sort=False)
        table = table.assign(mean=table.mean(axis=1), **{"mean Brier score": own.groupby("method")["brier"].mean()})
        order = [FIRST_PASS, *table.index.difference([FIRST_PASS, OURS, WITH_POOL], sort=False), OURS, WITH_POOL]
        yield f"## {kind}: accuracy with {size} labels\n\n{markdown(table.reindex(order).dropna())}"


def coverage_table(records: pd.DataFrame, rare: pd.DataFrame) -> str:
    ours = pd.concat([records, rare.assign(kind=f"{ONE_JUDGE}, and a class of {RARE_SHARE:.0%}")]).query(
        "method == @OURS"
    )
    by_set = ours.groupby(["kind", "size", "set"], sort=False)[["coverage", "candidates"]].mean()
    table = by_set.groupby(["kind", "size"], sort=False).agg(
        coverage=("coverage", "mean"),
        lowest=("coverage", "min"),
        highest=("coverage", "max"),
        candidates=("candidates", "mean"),
    )
    about = "The share of labels in the 90% sets: the mean over the data sets, and the lowest and the highest of those."
    return f"## Candidates\n\n{about}\n\n{markdown(table.rename_axis(['first pass', 'labels']))}"


def banking_table(records: pd.DataFrame) -> str:
    ours = records.query("method == @OURS").mean(numeric_only=True)
    about = (
        f"{BANKING_LABELS} labels and {BANKING_DRAWS} draws, on the rest of its first half. The first pass is MiniLM's "
        f"similarity to each class's name. After it, a fit takes {ours['seconds']:.1f} seconds of one core. "
        f"The 90% sets hold {ours['coverage']:.1%} of the labels, with {ours['candidates']:.1f} candidates."
    )
    table = records.groupby("method", sort=False)[["accuracy", "brier"]].mean()
    return f"## `banking`, with 77 classes\n\n{about}\n\n{markdown(table)}"


def setfit_table(cases: list[Case], python: Path, draws: int, cache: Path) -> str:
    memory, records = Memory(cache, verbose=0), []
    for case in cases:
        for draw in range(draws):
            clean, test = case.draw(SIZES[-1], draw)
            labels = [case.classes.index(label) for label in clean["label"]]
            rows = {"texts": clean["text"].tolist(), "labels": labels, "queries": test["text"].tolist()}
            peer = memory.cache(run_setfit, ignore=["python"])(json.dumps(rows), python)
            probabilities = np.zeros((len(test), len(case.classes)))
            probabilities[:, np.unique(labels)] = peer["probabilities"]
            results = {
                "SetFit with MiniLM": (probabilities, peer["seconds"]),
                OURS: (fit(case, clean).predict_proba(test["text"]), seconds_to_fit(case, clean)),
            }
            for method, (own, seconds) in results.items():
                scored = measures(own, test["label"], case.classes)
                records.append({"set": case.name, "method": method, "seconds": seconds, **scored})
    own = pd.DataFrame(records)
    table = own.pivot_table("accuracy", "method", "set", sort=False)
    means = own.groupby("method")[["brier", "seconds"]].mean().set_axis(["mean Brier score", "seconds to fit"], axis=1)
    about = (
        f"Accuracy with 60 labels, on {draws} of those draws. DDbias has SmolLM2-135M and MiniLM, and its "
        "seconds of one core include their passes over the labelled rows. Loading the models is not counted."
    )
    return f"## Beside SetFit\n\n{about}\n\n{markdown(table.assign(mean=table.mean(axis=1)).join(means))}"


def seconds_to_fit(case: Case, clean: pd.DataFrame) -> float:
    encoder, instruction = load_embedder(ENCODER), INSTRUCTIONS[case.name]
    classifier = DDbiasClassifier(loaded_model(), case.classes, instruction=instruction, embedder=encoder)
    started = time.process_time()
    classifier.fit(clean["text"], clean["label"])
    return time.process_time() - started


def markdown(table: pd.DataFrame) -> str:
    return as_markdown(table.map(lambda value: f"{value:.3f}" if value < 10 else f"{value:.0f}"))


if __name__ == "__main__":
    run(app)
