"""python -m benchmarks.audit.decisions --data FOLDER [--cje PYTHON]"""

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

from benchmarks.audit import duels
from benchmarks.audit.boards import load_boards
from benchmarks.audit.duels import MARGIN, Duel, Outcome
from ddbias_llm.cli.running import new_app, run
from ddbias_llm.io.tables.markdown import as_markdown

CJE = Path(__file__).with_name("cje_difference.py")
CJE_MOST_LABELS = 200  # It is slow, so a run of it ends here.

Method = Callable[[Duel, int], Outcome]

app = new_app()


def cases(pairs: Sequence[Duel], kind: str, runs: int) -> Iterator[Duel]:
    """Make each run's truth, and give a resample of its questions."""
    gap = 0 if kind == "equal" else -MARGIN
    if kind == "clear":
        suited = [pair for pair in pairs if abs(pair.gap) >= 2 * MARGIN]
    else:
        # The judge then leans to the wrong decision.
        suited = [pair for pair in pairs if (pair.gap < 0) == (kind == "equal") and pair.can_reach(gap)]
    for seed in range(runs):
        rng = np.random.default_rng(seed)
        duel = suited[rng.integers(len(suited))]
        if kind != "clear":
            duel = duel.with_gap(gap, rng)
        yield (duel.padded() if kind == "padded" else duel).resampled(rng)


def measure(pairs: Sequence[Duel], method: Method, runs: int, error_runs: int) -> dict[str, str]:
    def outcomes(kind: str, count: int) -> pd.DataFrame:
        return pd.DataFrame(
            [method(duel, seed) for seed, duel in enumerate(cases(pairs, kind, count))], columns=["decision", "labels"]
        )

    median = outcomes("clear", runs)["labels"].median()
    results = {"median labels": f"{median:.0f}" if np.isfinite(median) else "undecided"}
    wrong = {"equal fails": ("equal", "fail"), "worse passes": ("worse", "pass"), "padded passes": ("padded", "pass")}
    for name, (kind, decision) in wrong.items():
        results[name] = f"{(outcomes(kind, error_runs)['decision'] == decision).mean():.1%}" if error_runs else ""
    return results


def judge_alone(duel: Duel, seed: int) -> Outcome:
    baseline, candidate = duel.rows.scores.reshape(2, -1).mean(1)
    return "pass" if candidate - baseline > -MARGIN else "fail", 0


@app.command(help="Measure how many labels a decision takes and how often it is wrong, and print the table.")
def main(
    data: Annotated[Path, Option(help="The folder of the sets' Parquet files.")],
    cje: Annotated[Path | None, Option(help="The Python of an environment that has cje-eval.")] = None,
    runs: Annotated[int, Option(min=1, help="For each figure.")] = 200,
    cje_runs: Annotated[int, Option(min=1, help="For CJE's median; its errors are not measured.")] = 15,
) -> None:
    warnings.simplefilter("ignore")
    methods: Mapping[str, Method] = {
        "the judge alone": judge_alone,
        "the labels alone": partial(duels.run_peer, duels.labels_alone),
        "ppi_py": partial(duels.run_peer, duels.ppi),
        "DDbias": duels.run_ours,
    }
    results = {}
    with ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = cje and stack.enter_context(subprocess.Popen([cje, "-P", CJE], text=True, **pipes))  # type: ignore[call-overload]
        for board in load_boards(data):
            pairs = list(duels.duels_of(board))
            for name, method in methods.items():
                results[board.name, name] = measure(pairs, method, runs, runs)
            if process:
                method = partial(duels.run_peer, duels.cje_through(process), most_labels=CJE_MOST_LABELS)
                results[board.name, "CJE"] = measure(pairs, method, cje_runs, 0)
    print(as_markdown(pd.DataFrame(results).T.rename_axis(["set", "method"])))


if __name__ == "__main__":
    run(app)
