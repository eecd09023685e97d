"""python -m benchmarks.audit.decisions --data FOLDER [--cje PYTHON]"""

import json
import subprocess
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
from typer import Option

from benchmarks.audit import duels, weeks
from benchmarks.audit.boards import load_boards
from benchmarks.audit.duels import MARGIN, Duel, Outcome
from benchmarks.audit.weeks import WEEKS, Week
from ddbias_llm.cli.running import new_app, run
from ddbias_llm.data.files import replacing
from ddbias_llm.data.tables.formats import as_markdown

CJE = Path(__file__).with_name("cje_difference.py")
CJE_MOST_LABELS = 200  # It is slow, so a run of it ends here.
BETTER_RUNS = 10  # of each set and week, with a candidate that is clearly better
OURS = "DDbias"

Method = Callable[[Duel, int], Outcome]

app = new_app()


class Runs:
    """The outcomes of runs, which are kept in a folder so that a benchmark that was stopped goes on from there."""

    def __init__(self, folder: Path, pairs: Mapping[str, Sequence[Duel]]) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._pairs = folder, pairs

    def outcomes(self, name: str, method: Method, board: str, kind: str, count: int) -> pd.DataFrame:
        path = self._folder / f"{name}, {board}, {kind}.json"
        done = json.loads(path.read_text()) if path.exists() else []
        if len(done) < count:
            seeds = range(len(done), count)
            done.extend(map(method, cases(self._pairs[board], kind, seeds), seeds))
            with replacing(path) as draft:
                draft.write_text(json.dumps(done))
        return pd.DataFrame(done[:count], columns=["decision", "labels"])


def cases(pairs: Sequence[Duel], kind: str, seeds: range) -> Iterator[Duel]:
    """Make each run's truth, and give a resample of its questions."""
    gap = 0 if kind == "equal" else -MARGIN
    is_real = kind in ("clear", "better")
    if is_real:
        suited = [pair for pair in pairs if (abs(pair.gap) if kind == "clear" else pair.gap) >= 2 * MARGIN]
    else:
        # The judge then leans to the wrong decision.
        suited = [pair for pair in pairs if (pair.gap < 0) == (kind == "equal") and pair.can_reach(gap)]
    for seed in seeds:
        rng = np.random.default_rng(seed)
        duel = suited[rng.integers(len(suited))]
        if not is_real:
            duel = duel.with_gap(gap, rng)
        yield (duel.padded() if kind == "padded" else duel).resampled(rng)


def measure(outcomes: Callable[[str, int], pd.DataFrame], runs: int, error_runs: int) -> dict[str, str]:
    clear = outcomes("clear", runs)
    median = clear["labels"].where(clear["decision"] != "undecided", np.inf).median()
    results = {
        "median labels": f"{median:.0f}" if np.isfinite(median) else "undecided",
        "mean labels": f"{clear['labels'].mean():.0f}",
    }
    wrong = {"equal fails": ("equal", "fail"), "worse passes": ("worse", "pass"), "padded passes": ("padded", "pass")}
    for name, (kind, decision) in wrong.items():
        results[name] = f"{(outcomes(kind, error_runs)['decision'] == decision).mean():.1%}" if error_runs else ""
    return results


def measure_week(kept: Runs, boards: Sequence[str], week: str, runs: int) -> dict[str, str]:
    """Pool the runs of all sets."""

    def outcomes(name: str, method: Callable[[Week, int], Outcome], kind: str, count: int) -> pd.DataFrame:
        def in_week(duel: Duel, seed: int) -> Outcome:
            return method(WEEKS[week](duel, np.random.default_rng([seed, 1])), seed)

        return pd.concat([kept.outcomes(f"{name}, {week}", in_week, board, kind, count) for board in boards])

    methods = {"the judge alone": weeks.judge_alone, "the labels alone": weeks.labels_alone, OURS: weeks.ours}
    results = {
        name: f"{(outcomes(name, method, 'worse', runs)['decision'] == 'pass').mean():.1%}"
        for name, method in methods.items()
    }
    better = outcomes(OURS, weeks.ours, "better", BETTER_RUNS)
    passed = better[better["decision"] == "pass"]
    labels = f"{passed['labels'].median():.0f}" if len(passed) else ""
    return results | {"a better one passes": f"{len(passed) / len(better):.0%}", "with median new labels": labels}


def judge_alone(duel: Duel, seed: int) -> Outcome:
    return weeks.judge_alone(Week(duel.rows), seed)


@app.command(help="Measure how many labels a decision takes and how often it is wrong, and print the tables.")
def main(
    data: Annotated[Path, Option(help="The folder of the sets' Parquet files.")],
    peers: Annotated[bool, Option(help="Whether the first table has the other methods too.")] = True,
    cje: Annotated[Path | None, Option(help="The Python of an environment that has cje-eval.")] = None,
    runs: Annotated[int, Option(min=1, help="For each set's labels.")] = 200,
    error_runs: Annotated[int, Option(min=0, help="For each set's rates of errors.")] = 100,
    week_runs: Annotated[int, Option(min=0, help="Of each set, for each week.")] = 20,
    cje_runs: Annotated[int, Option(min=1, help="For CJE's median; its errors are not measured.")] = 15,
    keep: Annotated[Path, Option(help="Where finished runs are kept.")] = Path("runs/decisions"),
) -> None:
    warnings.simplefilter("ignore")
    others: Mapping[str, Method] = {
        "the judge alone": judge_alone,
        "the labels alone": partial(duels.run_peer, duels.labels_alone),
        "ppi_py": partial(duels.run_peer, duels.ppi),
    }
    methods = {**(others if peers else {}), OURS: duels.run_ours}
    pairs = {board.name: list(duels.duels_of(board)) for board in load_boards(data)}
    kept, results = Runs(keep, pairs), {}
    with ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = cje and stack.enter_context(subprocess.Popen([cje, "-P", CJE], text=True, **pipes))  # type: ignore[call-overload]
        for board in pairs:
            for name, method in methods.items():
                results[board, name] = measure(partial(kept.outcomes, name, method, board), runs, error_runs)
            if process:
                method = partial(duels.run_peer, duels.cje_through(process), most_labels=CJE_MOST_LABELS)
                results[board, "CJE"] = measure(partial(kept.outcomes, "CJE", method, board), cje_runs, 0)
    print(as_markdown(pd.DataFrame(results).T.rename_axis(["set", "method"])), "\n", flush=True)
    if week_runs:
        by_week = {week: measure_week(kept, list(pairs), week, week_runs) for week in WEEKS}
        print(as_markdown(pd.DataFrame(by_week).T.rename_axis("week")))


if __name__ == "__main__":
    run(app)
