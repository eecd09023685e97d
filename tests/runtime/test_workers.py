"""Runs without a model, which share their parts among workers and write the output as they go."""

import base64
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pandas as pd
import psutil
import pytest
from tqdm import tqdm

from ddbias_llm.data.tables import TableFile
from ddbias_llm.runtime import jobs
from ddbias_llm.runtime.journal import read_header
from tests import tiny
from tests.allowed_warnings import allowing

pytestmark = [
    allowing("suspect label", "empty text"),
    pytest.mark.skipif(os.name != "posix", reason="Windows has no workers."),
]

ROWS = 62
WAITING_RUN = """
import contextlib, itertools, signal, time
from ddbias_llm.runtime.jobs import in_order
signal.signal(signal.SIGINT, signal.default_int_handler)
tasks = zip(itertools.count(), itertools.count())
with contextlib.suppress(KeyboardInterrupt), contextlib.closing(in_order(abs, tasks, 2)) as results:
    for _ in results:
        print(flush=True)
        time.sleep(600)
"""


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(jobs, "progress", lambda *_, **__: tqdm(disable=True))  # A slow start would show a bar.
    monkeypatch.setattr(jobs, "CHUNK_ROWS", 8)
    monkeypatch.setattr(jobs, "CHECKED_AT_ONCE", 8)
    tiny.DEMO[:20].assign(old=[2, 3, 4, 5] * 5).to_csv("clean.csv", index=False)
    texts = ["" if row in (3, 41) else text for row, text in enumerate(tiny.TEXTS[:ROWS])]
    scores = ["unsure" if row in (9, 60) else 1 + row % 5 for row in range(ROWS)]
    pd.DataFrame({"text": texts, "old": scores}).to_csv("in.csv", index=False)
    return ["predict", "--clean", "clean.csv", "--input", "in.csv", "--score-column", "old", "--scale", "1", "5"]


def use_workers(monkeypatch):
    monkeypatch.setattr(jobs, "MIN_ROWS", ROWS)
    monkeypatch.setattr(jobs, "cpu_count", lambda: 2)


@pytest.mark.parametrize("output", ["out.csv", "out.parquet"])
def test_workers_give_the_same_bytes_and_warnings_also_when_resumed(ddbias, killed, command, monkeypatch, output):
    command += ["--output", output]
    alone, written = ddbias(*command), Path(output).read_bytes()
    assert alone[0] == 0 and alone[2].count("cannot be read") == 2
    use_workers(monkeypatch)
    assert (ddbias(*command), Path(output).read_bytes()) == (alone, written)

    Path(output).write_text("earlier output")
    killed(*command)
    assert Path(output).read_text() == "earlier output"
    assert "Resuming after 24 of 62 rows" in ddbias(*command, "--resume")[2]
    assert Path(output).read_bytes() == written


def test_the_input_is_read_twice(ddbias, command, monkeypatch):
    readings, parts = [], TableFile.parts
    monkeypatch.setattr(TableFile, "parts", lambda file, *given: readings.append(file.path) or parts(file, *given))
    assert ddbias(*command, "--output", "out.csv")[0] == 0
    assert readings.count(Path("in.csv")) == 2


def test_a_number_that_a_later_part_makes_ambiguous_is_refused_before_the_fit(ddbias, command, monkeypatch):
    monkeypatch.setattr(jobs, "SET_ASIDE_IN_MEMORY", 1)
    Path("in.csv").write_text("text,old\n" + "Fine.,3\n" * 9 + "Good.,1.250\n" + "Fine.,3\n" * 9 + 'Bad.,"2,5"\n')
    status, _, errors = ddbias(*command, "--clean", "missing.csv")
    assert status == 2 and "row 11: old is '1.250', which is ambiguous" in errors


def test_other_processes_work_and_only_a_few_tasks_are_taken_ahead():
    numbers = iter(range(100))
    results = jobs.in_order(lambda _: os.getpid(), ((number, None) for number in numbers), 2)
    part, worker = next(results)
    results.close()
    assert (part, next(numbers)) == (0, 4) and worker != os.getpid()


def test_a_worker_that_dies_ends_the_run():
    with pytest.raises(ChildProcessError, match="was stopped"):
        list(jobs.in_order(os._exit, [(None, 1)], 2))


@pytest.mark.parametrize("stop", ["kill", "Ctrl+C"])
def test_a_stopped_run_leaves_no_worker(stop):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", WAITING_RUN], start_new_session=True, **pipes) as run:
        run.stdout.readline()
        children = psutil.Process(run.pid).children()
        if stop == "kill":
            run.kill()
        else:
            os.killpg(run.pid, signal.SIGINT)  # A terminal sends it to the workers too.
        try:
            _, errors = run.communicate(timeout=60)  # The pipes stay open while any worker lives.
        finally:
            for child in children:
                with suppress(psutil.NoSuchProcess):
                    child.kill()
    assert len(children) >= 2
    assert stop == "kill" or errors == ""


def test_the_stored_fit_has_no_clean_text(killed, command):
    killed(*command, "--output", "out.csv", parts=1)
    stored = base64.b64decode(read_header(Path("out.csv.partial")).stored_fit)
    assert b"labels" in stored and not any(text[:30].encode() in stored for text in tiny.TEXTS[:20])
