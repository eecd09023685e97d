"""The server's paths, its queue and its refusals."""

import asyncio
import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest
import torch
from starlette.testclient import TestClient

from ddbias_llm import DDbiasPipeline
from ddbias_llm.runtime import serving
from ddbias_llm.runtime.predictor import ModelUnavailable, Predictor, Request

RESULTS = ("first_pass", "correction", "prediction", "lower", "upper")
FIT = Path(__file__).parents[1] / "fixtures" / "format-3" / "fair"
ROW = {"text": "cold good bad cold and table", "scores": {"judge": 2.26, "second": 29}}
PATIENCE = 20  # seconds, after which a test that hangs fails


class Gated(Predictor):
    """It starts a pass only while its gate is open, and notes the number of requests in each."""

    def __init__(self):
        super().__init__(DDbiasPipeline.load(FIT))
        self.gate, self.has_begun, self.passes, self.errors = threading.Event(), threading.Event(), [], []
        self.gate.set()

    def __call__(self, requests):
        self.passes.append(len(requests))
        self.has_begun.set()
        assert self.gate.wait(PATIENCE)
        if self.errors:
            raise self.errors.pop()
        return super().__call__(requests)


@pytest.fixture
def predictor():
    return Gated()


@pytest.fixture
def client(predictor):
    served = serving.make_app(predictor, ["localhost"], "secret")
    with TestClient(served, base_url="http://localhost", headers={"Authorization": "Bearer secret"}) as client:
        yield client


def post(client, *rows, **options):
    return client.post("/predict", content=json.dumps({"rows": rows, **options}))


@pytest.mark.parametrize("limit", ["MAX_QUEUED_ROWS", "MAX_QUEUED_BYTES"])
def test_those_that_wait_share_a_pass_and_a_full_queue_refuses_meanwhile(client, predictor, limit, monkeypatch):
    rows = [ROW | {"scores": {"judge": score, "second": 29}} for score in (1, 2, 3, 4)]
    size = 1 if limit == "MAX_QUEUED_ROWS" else len(json.dumps({"rows": rows[:1]}))
    monkeypatch.setattr(serving, limit, len(rows) * size)
    predictor.gate.clear()
    with ThreadPoolExecutor(len(rows)) as clients:
        replies = [clients.submit(post, client, rows[0])]
        assert predictor.has_begun.wait(PATIENCE)
        replies += [clients.submit(post, client, row) for row in rows[1:]]
        while client.get("/health").json()["queued_rows"] < len(rows):
            assert not any(reply.done() for reply in replies)
        refusal = post(client, rows[0])
        predictor.gate.set()
    assert (refusal.status_code, refusal.headers["Retry-After"]) == (503, "1")
    assert [reply.result().json()["rows"][0]["first_pass"] for reply in replies] == [1, 2, 3, 4]
    assert predictor.passes == [1, 3]
    assert post(client, ROW).status_code == 200


def test_a_pass_has_a_limit_and_leaves_out_clients_that_have_gone(predictor, monkeypatch):
    monkeypatch.setattr(serving, "PASS_ROWS", 2)

    async def ask(batcher, has_left):
        return await batcher.submit(Request([ROW], 0.9, False), 0, lambda: asyncio.sleep(0, has_left))

    async def ask_together():
        batcher = serving.Batcher(predictor)
        async with batcher.running():
            return await asyncio.gather(*(ask(batcher, has_left) for has_left in (False, True, False, False)))

    assert [len(results) for results in asyncio.run(ask_together())] == [1, 0, 1, 1]
    assert predictor.passes == [2, 1]


@pytest.mark.skipif(sys.platform != "linux", reason="the slowdown is that of GNU's OpenMP")
def test_the_thread_that_loaded_the_model_gives_up_its_workers(predictor, two_threads):
    async def threads_while_serving():
        async with serving.Batcher(predictor).running():
            await asyncio.sleep(0.1)  # The system lists a thread for a moment after its end.
            return psutil.Process().threads()

    assert torch.ones(1_000_000).sum() == 1_000_000
    before = psutil.Process().threads()
    assert {one.id for one in before} - {one.id for one in asyncio.run(threads_while_serving())}
    assert torch.ones(1_000_000).sum() == 1_000_000


def test_the_server_outlasts_a_model_that_is_down(client, predictor):
    predictor.errors.append(ModelUnavailable())
    assert [post(client, ROW).status_code for _ in range(2)] == [503, 200]


def test_the_limits_of_size(client):
    assert post(client).json() == {"rows": []}
    assert len(post(client, *[ROW] * serving.MAX_REQUEST_ROWS).json()["rows"]) == serving.MAX_REQUEST_ROWS
    assert post(client, *[ROW] * (serving.MAX_REQUEST_ROWS + 1)).status_code == 413
    assert post(client, ROW | {"text": "x" * serving.MAX_REQUEST_BYTES}).status_code == 413
    assert client.post("/predict", content=iter([b" " * serving.MAX_REQUEST_BYTES, b"{}"])).status_code == 413


@pytest.mark.parametrize(
    ("body", "said"),
    [
        (b"\xff{", "not JSON"),
        (b"[]", "not such an object"),
        (b"{}", "`rows`"),
        (b'{"rows": [], "level": 90}', "`level`"),
        (b'{"rows": [], "level": NaN}', "`level`"),
        (b'{"rows": [], "levle": 0.5}', "`levle`"),
    ],
)
def test_a_body_that_is_no_request(client, body, said):
    reply = client.post("/predict", content=body)
    assert reply.status_code == 422 and said in reply.json()["detail"]


def test_odd_values_leave_the_reply_valid(client):
    odd_scores = [float("nan"), float("inf"), 10**400, "\ud83d"]
    rows = [ROW | {"scores": {"judge": score, "second": None}} for score in odd_scores]
    *bad, good = post(client, *rows, ROW | {"text": "cut \ud83d"}).json()["rows"]
    assert all(row["prediction"] is None and row["warnings"] for row in bad)
    assert list(good) == [*RESULTS, "warnings"] and good["first_pass"] == 2.26


def test_a_body_that_stalls_is_given_up(predictor, monkeypatch):
    monkeypatch.setattr(serving, "SECONDS_FOR_A_BODY", 0.01)

    async def stalling():
        yield b"{"
        await asyncio.sleep(PATIENCE)

    transport = httpx.ASGITransport(serving.make_app(predictor, ["localhost"], None))
    sending = httpx.AsyncClient(transport=transport).post("http://localhost/predict", content=stalling())
    assert asyncio.run(sending).status_code == 408


def test_only_health_is_open_to_all(client):
    del client.headers["Authorization"]
    assert [client.get(path).status_code for path in ("/health", "/openapi.json")] == [200, 401]
    assert post(client, ROW).status_code == 401


def test_the_description_has_the_fits_own_fields(client):
    operation = client.get("/openapi.json").json()["paths"]["/predict"]["post"]
    sent, returned = (
        part["content"]["application/json"]["schema"]["properties"]["rows"]["items"]
        for part in (operation["requestBody"], operation["responses"]["200"])
    )
    assert (sent["required"], sent["properties"]["scores"]["required"]) == (list(ROW), list(ROW["scores"]))
    assert set(returned["properties"]) == set(post(client, ROW, explain=True).json()["rows"][0])
