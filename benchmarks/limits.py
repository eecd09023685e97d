"""Try each stated limit at its size and just past it, in a process with a cap on its memory and time.

python -m benchmarks.limits [NAME ...]
"""

import json
import resource
import sys
import tempfile
import warnings
from collections.abc import Callable
from contextlib import chdir
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd
from scipy import sparse
from typer import Argument

from benchmarks.usage import measured
from ddbias_llm import DDbiasPipeline, InputError, ServedModel, audit, select_unbiased
from ddbias_llm.cli.running import new_app, run
from ddbias_llm.data.tables import read_table, write_table

MOST_BYTES, MOST_SECONDS, REFUSED = 12 * 10**9, 600, 2

Work = Callable[[], Any]

app = new_app()


def sheet(rows: int, systems: int = 1) -> pd.DataFrame:
    random = np.random.default_rng(0)
    label = random.integers(1, 6, rows)
    judge, texts = (label + random.integers(-1, 2, rows)).clip(1, 5), [f"Answer {row}" for row in range(rows)]
    return pd.DataFrame({"text": texts, "label": label, "judge": judge, "system": np.arange(rows) % systems})


def fitting(rows: int = 60, settings: dict[str, Any] | None = None, **given: Any) -> Work:
    table, pipe = sheet(rows), DDbiasPipeline(None, **(settings or {"scale": (1, 5)}))
    return partial(pipe.fit, **{"texts": table["text"], "labels": table["label"], "scores": table["judge"]} | given)


def columns(count: int) -> pd.DataFrame:
    return pd.DataFrame(np.random.default_rng(0).uniform(1, 5, (60, count)))


def reading(name: str, *lines: str) -> Work:
    with Path(name).open("w") as file:
        file.writelines(lines)
    return partial(read_table, Path(name), ["text"])


def writing(texts: list[str]) -> Work:
    return partial(write_table, pd.DataFrame({"text": texts}), Path("out.xlsx"))


def with_choices(count: int) -> Work:
    words = [f"grade{number}x" for number in range(count)]
    return fitting(settings={"choices": words}, labels=words[:60], scores=words[1:61])


def with_sparse(width: int) -> Work:
    return fitting(settings={"scale": (1, 5), "embedder": lambda texts: sparse.eye_array(len(texts), width)})


def auditing(systems: int) -> Work:
    return lambda: str(audit(sheet(10 * systems, systems), scale=(1, 5), system="system"))


def regressing(levels: int) -> Work:
    return partial(audit(sheet(1000, levels).astype({"system": str}), scale=(1, 5)).regress, "system")


def evaluating(groups: int) -> Work:
    return partial(fitting(300)().evaluate, by=np.arange(300) % groups)


def suggesting(count: int) -> Work:
    return partial(fitting()().suggest, sheet(3000)["text"], count)


def selecting(rows: int) -> Work:
    features = np.random.default_rng(0).standard_normal((rows, 8))
    return partial(select_unbiased, features, features[:, 0] + features[:, 1])


def showing(examples: int) -> Work:
    from benchmarks.streaming import prepare

    prepare(Path(), [])
    table, pipe = sheet(examples), DDbiasPipeline("model", template="{text}:", scale=(1, 5), first_pass="context")
    return partial(pipe.fit, table["text"], table["label"])


# The size at each limit, and what prepares the work for a size.
LIMITS: dict[str, tuple[int, Callable[[int], Work]]] = {
    "characters in a field": (10**6, lambda n: fitting(texts=[("ab " * n)[:n], *sheet(59)["text"]])),
    "characters in a cell": (10**7, lambda n: reading("in.csv", "text,id\n", "a" * n, ",1\n")),
    "characters in a line": (10**8, lambda n: reading("in.jsonl", "{}\n", json.dumps({"text": "a" * (n - 13)}), "\n")),
    "megabytes in a table": (1999, lambda n: reading("in.csv", "text\n", *["a" * 999 + "\n"] * (1000 * n))),
    "columns": (16_384, lambda n: reading("in.csv", "text", *(f",c{k}" for k in range(1, n)), "\n", "a," * (n - 1))),
    "rows above the header": (20, lambda n: reading("in.csv", "A title\n" * n, "text,id\na,1\n")),
    "rows in a workbook": (1_048_576, lambda n: writing(["a"] * (n - 1))),
    "characters in a workbook's cell": (32_767, lambda n: writing(["a" * n])),
    "labels": (5000, fitting),
    "examples in prompts": (500, showing),
    "judges": (50, lambda n: fitting(scores=columns(n))),
    "covariates": (50, lambda n: fitting(covariates=columns(n))),
    "proxies": (10, lambda n: fitting(proxy=columns(n))),
    "choices": (100, with_choices),
    "digits": (12, lambda n: fitting(settings={"scale": (0, 10**n - 1)})),
    "sparse features": (16_384, with_sparse),
    "systems": (200, auditing),
    "levels in a regression": (100, regressing),
    "groups in an evaluation": (100, evaluating),
    "suggestions": (500, suggesting),
    "rows in a pool": (10**6, selecting),
    "requests at once": (512, lambda n: partial(ServedModel, "http://localhost/v1", concurrency=n)),
}


@app.command(help="Each limit must be reached, and be refused one step further. The status is 1 if one is not.")
def main(names: Annotated[list[str] | None, Argument(help="By default all.")] = None) -> None:
    failed = False
    for name in names or LIMITS:
        for size, expected in ((LIMITS[name][0], 0), (LIMITS[name][0] + 1, REFUSED)):
            process = get_context("fork").Process(target=attempt, args=(name, size))
            process.start()
            process.join(MOST_SECONDS)
            process.kill()
            if process.exitcode != expected:
                failed = True
                print(f"{size:,} {name}: UNEXPECTED status {process.exitcode}", flush=True)
    sys.exit(failed)


def attempt(name: str, size: int) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        work, refusal = LIMITS[name][1](size), ""
        with measured() as usage:
            try:
                work()
            except InputError as error:
                refusal = str(error)
    print(f"{size:,} {name}: {usage}. {refusal}", flush=True)
    sys.exit(REFUSED if refusal else 0)


if __name__ == "__main__":
    run(app)
