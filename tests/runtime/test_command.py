"""`ddbias serve` as a process."""

import http.client
import json
import re
import socket
import subprocess
import sys
import time

import httpx
import pytest

from ddbias_llm.web import TOKEN_VARIABLE
from tests.runtime.test_app import FIT, PATIENCE, ROW
from tests.test_light_install import WITHOUT_THEM

PAUSE = 0.01

# Each pass waits for a file. Another file says that one has begun.
HELD = """
import pathlib, time
from ddbias_llm.runtime.predictor import Predictor
predict = Predictor.__call__
def held(predictor, requests):
    pathlib.Path("begun").touch()
    while not pathlib.Path("go").exists():
        time.sleep(0.01)
    return predict(predictor, requests)
Predictor.__call__ = held
"""


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(PAUSE)


def is_closed(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


def send(port):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)
    connection.request("POST", "/predict", json.dumps({"rows": [ROW]}))
    return connection


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM.")
def test_the_light_install_serves_and_sigterm_finishes_what_was_accepted(tmp_path, monkeypatch):
    monkeypatch.delenv(TOKEN_VARIABLE, raising=False)
    script = WITHOUT_THEM.replace("for line in sys.stdin:", HELD + "for line in sys.stdin:")
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, text=True, **pipes) as server:
        try:
            server.stdin.write(f"serve '{FIT}' --port 0")
            server.stdin.close()
            port = int(re.search(r"http://127.0.0.1:(\d+)/predict", server.stdout.readline())[1])
            running = send(port)
            wait_until((tmp_path / "begun").exists)
            waiting = send(port)
            wait_until(lambda: httpx.get(f"http://127.0.0.1:{port}/health").json()["queued_rows"] == 2)
            server.terminate()
            wait_until(lambda: is_closed(port))
            (tmp_path / "go").touch()
            for connection in (running, waiting):
                assert json.load(connection.getresponse())["rows"][0]["first_pass"] == ROW["scores"]["judge"]
                connection.close()
            assert server.wait(PATIENCE) == 0
            assert server.stderr.read().strip() == "exit status 0"
        finally:
            server.kill()


def test_a_mistake_is_one_message(ddbias, tmp_path, monkeypatch):
    monkeypatch.delenv(TOKEN_VARIABLE, raising=False)
    mistakes = {tmp_path.name: [tmp_path], "its own revisions": [FIT, "--revision", "main"]}
    for said, arguments in mistakes.items():
        status, _, errors = ddbias("serve", *arguments, "--port", 0)
        assert status == 2 and said in errors
