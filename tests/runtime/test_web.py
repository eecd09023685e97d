"""Where the servers listen, and whose requests they answer."""

import signal
import socket
import subprocess
import sys

import pytest
from fastapi import FastAPI, Request
from starlette.testclient import TestClient

from ddbias_llm.errors import InputError
from ddbias_llm.web import TOKEN_VARIABLE, choose_token, guard, listen


@pytest.fixture(autouse=True)
def no_token(monkeypatch):
    monkeypatch.delenv(TOKEN_VARIABLE, raising=False)


def client(**options):
    app = FastAPI()

    @app.post("/{path}")
    async def size(request: Request):
        return len(await request.body())

    with listen() as listener:
        guarded = guard(app, listener.host_names, listener.token, max_bytes=10, **options)
        return TestClient(guarded, base_url="http://localhost:8000")


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"host": "[::1]:8000"}, 200),
        ({"origin": "http://localhost:8000"}, 200),
        ({"host": "other.invalid"}, 400),
        ({"origin": "http://other.invalid"}, 403),
        ({"origin": "http://localhost:8001"}, 403),
        ({"origin": "null"}, 403),
    ],
)
def test_other_hosts_and_origins_are_refused(headers, status):
    assert client().post("/rows", headers=headers).status_code == status


def test_a_large_request_is_refused_whether_or_not_it_gives_its_length():
    assert client().post("/rows", content=b"x" * 10).json() == 10
    assert client().post("/rows", content=b"x" * 11).status_code == 413
    assert client().post("/rows", content=iter([b"x" * 6] * 2)).status_code == 413


def test_a_token_is_asked_for_except_on_open_paths(monkeypatch):
    monkeypatch.setenv(TOKEN_VARIABLE, "secret")
    post = client(open_paths=["/open"], linked_paths=["/linked"]).post
    paths = ["/open", "/linked?token=secret", "/linked?token=%C3%A9", "/rows?token=secret", "/rows"]
    assert [post(path).status_code for path in paths] == [200, 200, 401, 401, 401]
    assert post("/rows", headers={"authorization": "Bearer secret"}).status_code == 200
    assert post("/rows", headers={"authorization": "Bearer other"}).status_code == 401


def test_the_token_alone_decides_since_a_proxy_brings_other_names(monkeypatch):
    proxied = {"host": "judge.invalid", "origin": "https://judge.invalid:8443"}
    assert TOKEN_VARIABLE in client().post("/rows", headers=proxied).json()["detail"]
    monkeypatch.setenv(TOKEN_VARIABLE, "secret")
    assert client().post("/rows", headers=proxied).status_code == 401
    assert client().post("/rows", headers=proxied | {"authorization": "Bearer secret"}).status_code == 200


LONG_REPLIES = """
from starlette.responses import Response
from ddbias_llm import web
web.SECONDS_TO_READ = 0.2
with web.listen() as listener:
    listener.run(Response(bytes(30_000_000)), listener.url, seconds_to_finish=None)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM.")
def test_a_client_that_does_not_read_cannot_keep_the_server_from_stopping():
    with subprocess.Popen([sys.executable, "-c", LONG_REPLIES], stdout=subprocess.PIPE, text=True) as server:
        try:
            port = int(server.stdout.readline().rpartition(":")[2])
            with socket.create_connection(("127.0.0.1", port), timeout=60) as stalled:
                stalled.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
                assert stalled.recv(12) == b"HTTP/1.1 200"
                server.terminate()
                assert server.wait(60) == -signal.SIGTERM
        finally:
            server.kill()


def test_only_loopback_goes_without_a_token():
    assert choose_token("::1", makes_token=True) is None
    assert choose_token("0.0.0.0", makes_token=True) != choose_token("0.0.0.0", makes_token=True)
    with pytest.raises(InputError, match=TOKEN_VARIABLE):
        choose_token("0.0.0.0", makes_token=False)


def test_a_taken_port_is_named():
    with listen() as first:
        port = int(first.url.removeprefix("http://127.0.0.1:"))
        with pytest.raises(InputError, match=f"Port {port} is taken"), listen(port=port):
            pass
