"""`ddbias predict --ray` on real clusters, which stay on 127.0.0.1 and ask no cloud where they are."""

import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pandas as pd
import psutil
import pytest

from ddbias_llm import BatchPredictor, DDbiasPipeline
from ddbias_llm.runtime import cluster
from tests.allowed_warnings import allowing
from tests.runtime.test_batches import example, fit_of_numbers, sheet

pytestmark = allowing("low mass", "few examples", "narrow labels", "far text")
PREDICT = ["predict", "--fitted", "fit", "--input", "in", "--output", "out"]
SECONDS = 600


@contextmanager
def two_nodes():
    """Yields the address of a cluster of two nodes with one CPU each."""
    with cluster.on_loopback():
        from ray.cluster_utils import Cluster

        nodes = Cluster()
        try:
            for _ in range(2):
                nodes.add_node(num_cpus=1, node_ip_address=cluster.LOOPBACK, **cluster.PRIVATE_NODE)
            yield nodes.address
        finally:
            nodes.shutdown()


def write_input(rows, files):
    Path("in").mkdir()
    for number, part in rows.groupby(rows.index * files // len(rows)):
        part.to_parquet(f"in/{number:03d}.parquet", index=False)


def own_workers():
    """Returns the workers that this test's nodes have started."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            found += [process] * ("MapWorker" in " ".join(process.cmdline()))
    return found


def own_addresses():
    """Returns every address on which this test's processes listen, or to which they are connected."""
    found = set()
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if "ray" in " ".join(process.cmdline()):  # Other tests may have left their browser open.
                found |= {end.ip for one in process.net_connections() for end in (one.laddr, one.raddr) if end}
    return {address.removeprefix("::ffff:") for address in found}


@contextmanager
def running(*flags):
    """Starts the command, and yields once it has written a file. It must then end well."""
    with subprocess.Popen([sys.executable, "-m", "ddbias_llm", *PREDICT, *flags]) as command:
        try:
            deadline = time.monotonic() + SECONDS
            while not any(Path("out").glob("part-*")):
                assert command.poll() is None and time.monotonic() < deadline
                time.sleep(0.01)
            yield
            assert command.wait(SECONDS) == 0
        finally:
            command.kill()


def test_with_a_worker_killed_midway_each_row_comes_out_once_as_from_one_process(ddbias, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fit_of_numbers("fit")
    write_input(sheet(600)[0], files=30)
    columns = ["--score-column", "judge", "--covariate", "price"]
    assert ddbias(*PREDICT[:-1], "whole.parquet", *columns)[0] == 0

    with two_nodes() as address, running(*columns, "--ray", address):
        workers = own_workers()
        assert len({worker.ppid() for worker in workers}) == 2
        busiest = max(workers, key=lambda worker: worker.cpu_times().user)
        busiest.kill()
        assert len(list(Path("out").glob("part-*"))) < 20
        assert own_addresses() == {cluster.LOOPBACK}
    pd.testing.assert_frame_equal(pd.read_parquet("out"), pd.read_parquet("whole.parquet"), rtol=1e-9)
    assert len(list(Path("out").iterdir())) == 30 + 1


@pytest.mark.slow
def test_a_cluster_of_its_own_runs_a_local_model_on_loopback(ddbias, model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    clean, labels = sheet(12, seed=1)
    DDbiasPipeline(model_folder, scale=(1, 5), second_pass="solve", dtype="float32").fit(clean["text"], labels).save(
        "fit"
    )
    write_input(sheet(200)[0], files=10)
    assert ddbias(*PREDICT[:-1], "whole.parquet")[0] == 0
    with running("--ray", "local"):
        assert own_addresses() == {cluster.LOOPBACK}
        commands = [" ".join(process.cmdline()) for process in psutil.Process().children(recursive=True)]
        assert not any("dashboard.py" in command for command in commands)
    pd.testing.assert_frame_equal(pd.read_parquet("out"), pd.read_parquet("whole.parquet"), atol=1e-4)
    assert "--dtype float32, and not bfloat16" in ddbias(*PREDICT, "--dtype", "bfloat16")[2]


@pytest.mark.slow
def test_the_manuals_example_for_ray_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fit_of_numbers("fit")
    rows, _ = sheet(20)
    script = f"""
import pandas as pd
from ddbias_llm import BatchPredictor
from ddbias_llm.runtime import cluster
with cluster.connected("local"):
    import ray.data
    dataset = ray.data.from_pandas(pd.read_parquet("in.parquet"))
    exec({example("map_batches")!r})
    results.to_pandas().to_parquet("out.parquet")
"""
    rows.to_parquet("in.parquet")
    subprocess.run([sys.executable, "-c", script], check=True, timeout=SECONDS)
    assert pd.read_parquet("out.parquet")["prediction"].tolist() == BatchPredictor("fit")(rows)["prediction"].tolist()
