"""Runs without a model, which share their parts among workers and write the output as they go."""

import multiprocessing
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pandas as pd
import psutil
import pytest

from ddbias_llm.data.tables import TableFile
from ddbias_llm.runtime import jobs as job
from ddbias_llm.runtime import jobs as queries
from ddbias_llm.runtime import jobs as workers
from tests import tiny
from tests.allowed_warnings import allowing

pytestmark = [
    allowing("suspect label", "empty text"),
    pytest.mark.skipif(sys.platform != "linux", reason="Workers are forked only on Linux."),
]

ROWS = 62
WAITING_RUN = """
import itertools, time
from ddbias_llm.jobs.workers import in_order
for _ in in_order(abs, zip(itertools.count(), itertools.count()), 2):
    print(flush=True)
    time.sleep(60)
"""


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(job, "CHUNK_ROWS", 8)
    monkeypatch.setattr(queries, "CHECKED_AT_ONCE", 8)
    tiny.DEMO[:20].assign(old=[2, 3, 4, 5] * 5).to_csv("clean.csv", index=False)
    texts = ["" if row in (3, 41) else text for row, text in enumerate(tiny.TEXTS[:ROWS])]
    scores = ["unsure" if row in (9, 60) else 1 + row % 5 for row in range(ROWS)]
    pd.DataFrame({"text": texts, "old": scores}).to_csv("in.csv", index=False)
    return ["predict", "--clean", "clean.csv", "--input", "in.csv", "--score-column", "old", "--scale", "1", "5"]


def use_workers(monkeypatch):
    monkeypatch.setattr(workers, "MIN_ROWS", ROWS)
    monkeypatch.setattr(workers, "cpu_count", lambda: 3)


@pytest.mark.parametrize("output", ["out.csv", "out.parquet"])
def test_workers_give_the_same_bytes_and_warnings_also_when_resumed(ddbias, killed, command, monkeypatch, output):
    command += ["--output", output]
    alone, written = ddbias(*command), Path(output).read_bytes()
    assert alone[0] == 0 and alone[2].count("cannot be read") == 2
    use_workers(monkeypatch)
    assert (ddbias(*command), Path(output).read_bytes()) == (alone, written)

    Path(output).write_text("earlier output")
    of_other_tests = set(multiprocessing.active_children())
    killed(*command)
    assert Path(output).read_text() == "earlier output"
    assert set(multiprocessing.active_children()) <= of_other_tests
    assert "Resuming after 24 of 62 rows" in ddbias(*command, "--resume")[2]
    assert Path(output).read_bytes() == written


def test_the_input_is_read_twice(ddbias, command, monkeypatch):
    readings, parts = [], TableFile.parts
    monkeypatch.setattr(TableFile, "parts", lambda file, *given: readings.append(file.path) or parts(file, *given))
    assert ddbias(*command, "--output", "out.csv")[0] == 0
    assert readings.count(Path("in.csv")) == 2


def test_a_number_that_a_later_part_makes_ambiguous_is_refused_before_the_fit(ddbias, command, monkeypatch):
    monkeypatch.setattr(queries, "SET_ASIDE_IN_MEMORY", 1)
    Path("in.csv").write_text("text,old\n" + "Fine.,3\n" * 9 + "Good.,1.250\n" + "Fine.,3\n" * 9 + 'Bad.,"2,5"\n')
    status, _, errors = ddbias(*command, "--clean", "missing.csv")
    assert status == 2 and "row 11: old is '1.250', which is ambiguous" in errors


def test_other_processes_work_and_only_a_few_tasks_are_taken_ahead():
    numbers = iter(range(100))
    results = workers.in_order(lambda _: os.getpid(), ((number, None) for number in numbers), 2)
    part, worker = next(results)
    results.close()
    assert (part, next(numbers)) == (0, 3) and worker != os.getpid()


def test_a_worker_that_dies_ends_the_run():
    with pytest.raises(ChildProcessError, match="was stopped"):
        list(workers.in_order(os._exit, [(None, 1)], 2))


def test_a_killed_run_leaves_no_worker():
    with subprocess.Popen([sys.executable, "-c", WAITING_RUN], stdout=subprocess.PIPE) as run:
        run.stdout.readline()
        children = psutil.Process(run.pid).children()
        run.kill()
        try:
            run.communicate(timeout=30)  # The pipe stays open while any worker lives.
        finally:
            for child in children:
                with suppress(psutil.NoSuchProcess):
                    child.kill()
    assert len(children) == 2
