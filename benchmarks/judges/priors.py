"""Choose the solver's priors, and show how well that works on a source of judges that had no say in it.

python -m benchmarks.judges.priors --data FOLDER
"""

import warnings
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from typer import Option

from benchmarks.judges.protocol import errors, rival
from benchmarks.judges.sets import SIZES, JudgeSet, every_column, load_sets
from ddbias_llm import DDbiasPipeline
from ddbias_llm.cli.running import new_app, run
from ddbias_llm.correction.clean_set import CleanSet
from ddbias_llm.correction.priors import Tuning
from ddbias_llm.correction.solver import Solver
from ddbias_llm.correction.two_passes import Fit
from ddbias_llm.data.tables.formats import as_markdown
from ddbias_llm.fitted import default_tuning
from ddbias_llm.learner import Array

# The medians from which the search starts. Each is tried alone at a third of that, and at three times.
START = {"shift": 1, "slope": 0.4, "curve": 0.02, "length": 0.04, "style": 0.06, "content": 0.15, "fit": 0.06}
START |= {"category": 0.12, "jury": 0.3, "judges": 0.08}
CHANGES = [(kind, factor) for kind in START for factor in (1 / 3, 3)]
MIN_GAIN = 0.0005  # in the mean over sources of the log of the error
FIRST_SEED = 1000  # so that no draw is one of the benchmark's

Change = tuple[str, float]

app = new_app()


@app.command(help="Choose the priors' medians, leaving out one source of judges at a time.")
def main(
    data: Annotated[Path, Option(help="The folder of the sets' Parquet files.")],
    draws: Annotated[int, Option(min=1, help="Of the clean set, at each size.")] = 8,
    workers: Annotated[int, Option(help="Processes. By default one for each core.")] = -1,
) -> None:
    sets, parallel = load_sets(data), Parallel(workers)
    tried = [tuning_with([]), *(tuning_with([change]) for change in CHANGES)]
    scores = np.array(parallel(delayed(log_ratios)(one, tried, draws) for one in sets))  # [sets, tried, sizes]
    gains = pd.DataFrame((scores[:, :1] - scores[:, 1:]).mean(-1), [one.source for one in sets], CHANGES)
    gains = gains.groupby(level=0).mean()
    jobs = [(one, [tuning_with(chosen(gains.drop(one.source))), tuning_with(chosen(gains))]) for one in sets]
    final = np.array(parallel(delayed(log_ratios)(*job, draws) for job in jobs))
    names = pd.Index(["the start", "chosen without the set's source", "chosen on all"], name="priors")
    table = pd.DataFrame(np.exp(np.concatenate([scores[:, :1], final], axis=1).mean(0)), names, SIZES)
    print(as_markdown(table.map("{:.3f}".format)))
    print("\nChosen on all:", {kind: round(START[kind] * factor, 3) for kind, factor in chosen(gains)})


def chosen(gains: pd.DataFrame) -> list[Change]:
    """From [sources, changes]: for each kind, the better change if it is worth making."""
    ranked = sorted(zip(gains.mean(), CHANGES, strict=True))
    return list({kind: factor for gain, (kind, factor) in ranked if gain > MIN_GAIN}.items())


def tuning_with(changes: Iterable[Change]) -> Tuning:
    medians = START | {kind: START[kind] * factor for kind, factor in changes}
    tuning = default_tuning()
    changed = {kind: tuning.priors[kind]._replace(median=median) for kind, median in medians.items()}
    return replace(tuning, priors={**tuning.priors, **changed})


def log_ratios(data: JudgeSet, tunings: list[Tuning], draws: int) -> Array:
    """Of the RMSE to affine recalibration's, [tunings, sizes]."""
    table, labels = data.table, data.table["label"].to_numpy(float)
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        pipe = DDbiasPipeline(None, scale=data.scale).fit(table["text"][:2], labels[:2], **every_column(table[:2]))
    passes = pipe.passes()
    rows, _ = passes.rows(table["text"], **every_column(table))
    first = passes.with_features(rows, passes.first_pass(rows))
    totals = np.zeros((1 + len(tunings), len(SIZES)))
    for column, size in enumerate(SIZES):
        for seed in range(FIRST_SEED, FIRST_SEED + draws):
            clean, test = data.draw(size, seed)
            known = CleanSet.of(None, first.take(clean.index), labels[None, clean.index], clean["group"], data.scale)
            new = first.take(test.index)
            ours = [Fit(Solver(tuning).fit(known)).predict(None, new)[0] for tuning in tunings]
            totals[:, column] += [
                errors(one, test["label"])["RMSE"] for one in (rival("affine", data, clean, test), *ours)
            ]
    return np.log(totals[1:] / totals[0])


if __name__ == "__main__":
    run(app)
