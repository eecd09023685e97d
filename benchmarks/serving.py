"""`ddbias serve` under clients that send single rows, against `predict_details` on many rows at once.

    python -m benchmarks.serving [--data CEBaB-v1.1.zip] [--minutes 10]

The two sides take turns, so that other work on the machine slows both alike. One server lasts through all turns, and
`minutes` counts only the time in which it is under load. Neither side's start is timed.
"""

import argparse
import http.client
import json
import re
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil

from benchmarks.speed.reviews import CLEAN, load_reviews
from benchmarks.speed.sides import TEMPLATE
from ddbias_llm import DDbiasPipeline

CLIENTS = 16
TURNS = 6
PART_ROWS = 256  # that `predict_details` gets in each turn
WARM_UP_SECONDS = 3
TIMEOUT_SECONDS = 120
MEGABYTE = 1e6


@dataclass
class Load:
    """What the clients saw in one turn."""

    seconds: float = 0.0
    waits: list[float] = field(default_factory=list)  # the seconds of each request that got a prediction
    errors: list[str] = field(default_factory=list)
    predictions: dict[str, float] = field(default_factory=dict)


@contextmanager
def running_server(fit: str, dtype: str) -> Iterator[tuple[int, psutil.Process]]:
    """Yield the port and the process of a server."""
    command = [sys.executable, "-m", "ddbias_llm", "serve", fit, "--port", "0", "--dtype", dtype]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            [port] = re.findall(r":(\d+)/predict", server.stdout.readline())
            yield int(port), psutil.Process(server.pid)
        finally:
            server.terminate()


def ask(connection: http.client.HTTPConnection, text: str) -> float:
    connection.request("POST", "/predict", json.dumps({"rows": [{"text": text}]}).encode())
    reply = connection.getresponse()
    content = reply.read()
    if reply.status != http.HTTPStatus.OK:
        raise ValueError(f"The status is {reply.status}.")
    [row] = json.loads(content)["rows"]
    if row["prediction"] is None:
        raise ValueError(f"There is no prediction: {row['warnings']}")
    return row["prediction"]


def put_under_load(port: int, texts: Iterator[str], seconds: float) -> Load:
    """Have each client send its next row as soon as it has the last one's result."""
    load, start = Load(), time.perf_counter()

    def client(_: int) -> None:
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=TIMEOUT_SECONDS)) as connection:
            while (sent := time.perf_counter()) < start + seconds:
                text = next(texts)
                try:
                    load.predictions[text] = ask(connection, text)
                    load.waits.append(time.perf_counter() - sent)
                except (OSError, ValueError, http.client.HTTPException) as error:
                    load.errors.append(repr(error))
                    connection.close()

    with ThreadPoolExecutor(CLIENTS) as clients:
        list(clients.map(client, range(CLIENTS)))
    load.seconds = time.perf_counter() - start
    return load


def cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


def compare(pipe: DDbiasPipeline, port: int, server: psutil.Process, texts: list[str], minutes: float) -> None:
    """Print a line for each turn, and then the totals."""
    for_server, for_predict = cycle(texts), cycle(texts)
    put_under_load(port, for_server, WARM_UP_SECONDS)
    loads, ratios, predict_seconds = [], [], 0.0
    predict_cpu, server_cpu_before = 0.0, cpu_seconds(server)
    expected: dict[str, float] = {}
    print("| turn | predict, rows/s | serve, rows/s | ratio | errors | server's memory, MB |\n" + "|---" * 6 + "|")
    for turn in range(1, TURNS + 1):
        part = list(islice(for_predict, PART_ROWS))
        start, cpu_before = time.perf_counter(), time.process_time()
        expected |= zip(part, pipe.predict_details(part)["prediction"], strict=True)
        seconds = time.perf_counter() - start
        predict_seconds += seconds
        predict_cpu += time.process_time() - cpu_before

        load = put_under_load(port, for_server, 60 * minutes / TURNS)
        loads.append(load)
        predicted, served = PART_ROWS / seconds, len(load.waits) / load.seconds
        ratios.append(served / predicted)
        memory = server.memory_info().rss / MEGABYTE
        cells = f"{turn} | {predicted:.1f} | {served:.1f} | {ratios[-1]:.0%} | {len(load.errors)} | {memory:.0f}"
        print(f"| {cells} |", flush=True)

    waits = [wait for load in loads for wait in load.waits]
    errors = [error for load in loads for error in load.errors]
    predicted, served = TURNS * PART_ROWS / predict_seconds, len(waits) / sum(load.seconds for load in loads)
    results = [result for load in loads for result in load.predictions.items()]
    differences = [abs(prediction - expected[text]) for text, prediction in results if text in expected]
    print(f"\npredict: {predicted:.1f} rows/s. serve: {served:.1f} rows/s, or {served / predicted:.0%}.")
    print(f"The median turn's ratio is {statistics.median(ratios):.0%}.")
    predicted, served = TURNS * PART_ROWS / predict_cpu, len(waits) / (cpu_seconds(server) - server_cpu_before)
    print(f"In a second of CPU time: {predicted:.1f} and {served:.1f} rows, or {served / predicted:.0%}.")
    print(f"{len(waits):,} requests were answered, and {len(errors)} failed.", *sorted(set(errors)))
    print(f"Half took under {np.median(waits):.2f} s, and 99% under {np.quantile(waits, 0.99):.2f} s.")
    print(f"The largest of {len(differences):,} differences from predict's results is {max(differences):.1e}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="CEBaB's zip. By default from the Hub.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--minutes", type=float, default=10)
    options = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)

    reviews = load_reviews(options.data)
    pipe = DDbiasPipeline(options.model, template=TEMPLATE, scale=(1, 5), dtype=options.dtype)
    pipe.fit(reviews["text"][:CLEAN], reviews["label"][:CLEAN])
    print(f"{options.model} in {options.dtype}; the correction's weights are {pipe.weights_}.\n")
    with TemporaryDirectory() as fit:
        pipe.save(fit)
        with running_server(fit, options.dtype) as (port, server):
            compare(pipe, port, server, list(reviews["text"][CLEAN:]), options.minutes)


if __name__ == "__main__":
    main()
