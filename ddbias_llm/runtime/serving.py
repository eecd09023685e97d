"""The HTTP server of `ddbias serve`: its paths, what it refuses, and the queue from which requests share a pass."""

import asyncio
import ctypes
import json
import sys
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Annotated, Any, Generic, Literal, TypeVar

import fastapi
from fastapi import FastAPI, HTTPException, Response, Security, status
from fastapi.security import HTTPBearer
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from ddbias_llm import __version__
from ddbias_llm.runtime.predictor import ModelUnavailable, Predictor, Request
from ddbias_llm.web import guard

MAX_REQUEST_BYTES = 8_000_000
MAX_REQUEST_ROWS = 1000
SECONDS_FOR_A_BODY = 30  # Without a limit, a client that stalls would keep the server from stopping.
SECONDS_BEFORE_A_RETRY = 1
EXAMPLE = '{"rows": [{"text": "..."}], "level": 0.9, "explain": false}'
REFUSALS = {
    401: "The token is missing or wrong.",
    408: "The body took too long to arrive.",
    413: "The request has too many bytes or rows.",
    422: "The body is not a request.",
    503: "The queue is full, or the model does not answer. Try again after the seconds in Retry-After.",
}

Row = TypeVar("Row")


class Body(BaseModel, Generic[Row]):
    """Some rows to correct. One that cannot be read gets nulls and a warning, and the others their results."""

    model_config = ConfigDict(extra="forbid", strict=True)

    rows: Annotated[list[Row], Field(json_schema_extra={"maxItems": MAX_REQUEST_ROWS})]
    level: Annotated[float, Field(gt=0, lt=1, description="Coverage of the prediction intervals.")] = 0.9
    explain: Annotated[bool, Field(description="Add a field for each term of the correction.")] = False


class Reply(BaseModel, Generic[Row]):
    """A result for each row, in their order."""

    rows: list[Row]


class Health(BaseModel):
    """The fit is loaded."""

    status: Literal["ok"]
    queued_rows: int


def make_app(predictor: Predictor, host_names: Sequence[str], token: str | None) -> ASGIApp:
    """Return the application, with the paths /predict, /health and /openapi.json."""
    batcher = Batcher(predictor)
    app = FastAPI(
        title="ddbias serve", version=__version__, docs_url=None, redoc_url=None, lifespan=lambda _: batcher.running()
    )
    body, reply = Body[predictor.row], Reply[predictor.result]  # type: ignore[name-defined]
    refusals: dict[int | str, Any] = {code: {"description": reason} for code, reason in REFUSALS.items()}

    @app.post(
        "/predict",
        operation_id="predict",
        # This only describes the token. `guard` checks it.
        dependencies=[Security(HTTPBearer(scheme_name="token", auto_error=False))] if token else [],
        openapi_extra={"requestBody": {"required": True, **_content(body)}},
        responses={200: _content(reply), **refusals},
    )
    async def predict(incoming: fastapi.Request) -> Response:
        """Correct some rows."""
        content = await _receive(incoming)
        try:
            rows = await batcher.submit(_parse(content), len(content), incoming.is_disconnected)
        except QueueFull:
            raise _unavailable("The queue is full; try again.") from None
        except ModelUnavailable:
            raise _unavailable("The model does not answer, and the server's log says why.") from None
        # This writes ASCII, since a warning may quote a text that UTF-8 cannot hold.
        return Response(json.dumps({"rows": rows}), media_type="application/json")

    @app.get("/health", operation_id="health")
    async def health() -> Health:
        return Health(status="ok", queued_rows=batcher.queued_rows)

    return guard(app, host_names, token, max_bytes=MAX_REQUEST_BYTES, open_paths=["/health"])


def _content(model: type[BaseModel]) -> dict[str, Any]:
    """Describe a body for OpenAPI, in which a schema's references to its own definitions would lead nowhere."""
    schema = model.model_json_schema(ref_template="{model}")
    definitions = schema.pop("$defs")

    def written_out(part: Any) -> Any:
        if isinstance(part, list):
            return [written_out(item) for item in part]
        if not isinstance(part, dict):
            return part
        if isinstance(part.get("$ref"), str):
            return written_out(definitions[part["$ref"]])
        return {key: written_out(value) for key, value in part.items()}

    return {"content": {"application/json": {"schema": written_out(schema)}}}


async def _receive(incoming: fastapi.Request) -> bytes:
    try:
        return await asyncio.wait_for(incoming.body(), SECONDS_FOR_A_BODY)
    except (TimeoutError, ClientDisconnect):
        problem = f"The body did not arrive within {SECONDS_FOR_A_BODY} seconds."
        raise HTTPException(status.HTTP_408_REQUEST_TIMEOUT, problem, {"Connection": "close"}) from None


def _parse(content: bytes) -> Request:
    """Read a body, but for its rows. Python's own parser lets a NaN or half a surrogate pair spoil only its row."""
    try:
        body = Body[Any].model_validate(json.loads(content))
    except ValidationError as error:
        first = error.errors()[0]
        fault = f"`{first['loc'][0]}`: {first['msg']}" if first["loc"] else "The body is not such an object"
        raise HTTPException(status.HTTP_422_UNPROCESSABLE_CONTENT, f"Send {EXAMPLE}. {fault}.") from None
    except (ValueError, RecursionError):
        raise HTTPException(status.HTTP_422_UNPROCESSABLE_CONTENT, f"Send {EXAMPLE}. The body is not JSON.") from None
    if len(body.rows) > MAX_REQUEST_ROWS:
        problem = f"The request has {len(body.rows):,} rows, and the limit is {MAX_REQUEST_ROWS:,}; send it in parts."
        raise HTTPException(status.HTTP_413_CONTENT_TOO_LARGE, problem)
    return Request(body.rows, body.level, body.explain)


def _unavailable(reason: str) -> HTTPException:
    return HTTPException(status.HTTP_503_SERVICE_UNAVAILABLE, reason, {"Retry-After": str(SECONDS_BEFORE_A_RETRY)})


# The queue of accepted requests, from which each pass takes all that have arrived

MAX_QUEUED_ROWS = 4096  # that wait or are being predicted
MAX_QUEUED_BYTES = 64_000_000
PASS_ROWS = 512  # No further request joins a pass that would then have more.
PATIENCE = 0.1  # how long a pass waits for the last one's clients, as a share of that one's time
MAX_SECONDS_OF_PATIENCE = 0.05
OMP_PAUSE_SOFT = 1  # as OpenMP 5.0 numbers it

Results = list[dict[str, Any]]


class QueueFull(Exception):
    """The request was not accepted, and may be sent again later."""


@dataclass(frozen=True)
class _Entry:
    request: Request
    has_left: Callable[[], Awaitable[bool]]  # whether its client has closed the connection
    results: asyncio.Future[Results]


def release_openmp_workers() -> None:
    """End the OpenMP workers with which this thread loaded the model, since another thread predicts with its own.

    Once workers outnumber the cores, GNU's OpenMP lets them sleep between operations, and a pass takes a third longer.
    """
    if sys.platform == "linux" and (pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)):
        pause(OMP_PAUSE_SOFT)


class Batcher:
    """Runs one pass at a time on a thread of its own, so that the server goes on accepting and refusing meanwhile."""

    def __init__(self, predict: Callable[[Sequence[Request]], list[Results]]) -> None:
        self._predict = predict
        self._waiting: deque[_Entry] = deque()
        self._arrival = asyncio.Event()
        self.queued_rows = 0
        self._queued_bytes = 0

    async def submit(self, request: Request, size: int, has_left: Callable[[], Awaitable[bool]]) -> Results:
        """Return the results of a request of `size` bytes, or raise `QueueFull` at once."""
        rows = len(request.rows)
        if not rows:
            return []
        if self.queued_rows + rows > MAX_QUEUED_ROWS or self._queued_bytes + size > MAX_QUEUED_BYTES:
            raise QueueFull
        entry = _Entry(request, has_left, asyncio.get_running_loop().create_future())
        self._waiting.append(entry)
        self._arrival.set()
        self.queued_rows += rows
        self._queued_bytes += size
        try:
            return await asyncio.shield(entry.results)
        finally:
            self.queued_rows -= rows
            self._queued_bytes -= size

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Work through the queue for as long as the block lasts."""
        release_openmp_workers()
        with ThreadPoolExecutor(max_workers=1, thread_name_prefix="predictor") as thread:
            work = asyncio.create_task(self._work(thread))
            try:
                yield
            finally:
                work.cancel()

    async def _work(self, thread: ThreadPoolExecutor) -> None:
        while True:
            await self._until_waiting(1)
            entries = await self._next_pass()
            started = time.monotonic()
            await self._answer(entries, thread)
            patience = min(PATIENCE * (time.monotonic() - started), MAX_SECONDS_OF_PATIENCE)
            # Those just answered often ask again at once. Without a pause, the first of them would get a pass alone.
            with suppress(TimeoutError):
                await asyncio.wait_for(self._until_waiting(len(self._waiting) + len(entries)), patience)

    async def _until_waiting(self, count: int) -> None:
        while len(self._waiting) < count:
            self._arrival.clear()
            await self._arrival.wait()

    async def _next_pass(self) -> list[_Entry]:
        """Take the oldest requests, less those for which nobody waits any more."""
        entries: list[_Entry] = []
        rows = 0
        while self._waiting and (not entries or rows + len(self._waiting[0].request.rows) <= PASS_ROWS):
            entry = self._waiting.popleft()
            if await entry.has_left():
                entry.results.set_result([])
            else:
                entries.append(entry)
                rows += len(entry.request.rows)
        return entries

    async def _answer(self, entries: list[_Entry], thread: ThreadPoolExecutor) -> None:
        requests = [entry.request for entry in entries]
        try:
            results = await asyncio.get_running_loop().run_in_executor(thread, self._predict, requests)
        except Exception as error:
            for entry in entries:
                entry.results.set_exception(error)
        else:
            for entry, its_results in zip(entries, results, strict=True):
                entry.results.set_result(its_results)
