"""The server's three paths, and what it refuses."""

import asyncio
import json
from collections.abc import Sequence
from typing import Annotated, Any

import fastapi
from fastapi import FastAPI, HTTPException, Response, status
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from ddbias_llm.serving.batching import Batcher, QueueFull
from ddbias_llm.serving.openapi import describe
from ddbias_llm.serving.predictor import ModelUnavailable, Predictor, Request
from ddbias_llm.web import guard

MAX_REQUEST_BYTES = 8_000_000
MAX_REQUEST_ROWS = 1000
SECONDS_FOR_A_BODY = 30  # Without a limit, a client that stalls would keep the server from stopping.
SECONDS_BEFORE_A_RETRY = 1
EXAMPLE = '{"rows": [{"text": "..."}], "level": 0.9, "explain": false}'


class Body(BaseModel):
    """Some rows to correct. One that cannot be read gets nulls and a warning, and the others their results."""

    model_config = ConfigDict(extra="forbid", strict=True)

    rows: Annotated[list[Any], Field(json_schema_extra={"maxItems": MAX_REQUEST_ROWS})]
    level: Annotated[float, Field(gt=0, lt=1, description="Coverage of the prediction intervals.")] = 0.9
    explain: Annotated[bool, Field(description="Add a field for each term of the correction.")] = False


def make_app(predictor: Predictor, host_names: Sequence[str], token: str | None) -> ASGIApp:
    batcher = Batcher(predictor)
    app = FastAPI(openapi_url=None, lifespan=lambda _: batcher.running())
    description = describe(predictor, Body.model_json_schema(), needs_token=token is not None)

    @app.post("/predict")
    async def predict(incoming: fastapi.Request) -> Response:
        content = await _receive(incoming)
        try:
            rows = await batcher.submit(_parse(content), len(content), incoming.is_disconnected)
        except QueueFull:
            raise _unavailable("The queue is full; try again.") from None
        except ModelUnavailable:
            raise _unavailable("The model does not answer, and the server's log says why.") from None
        return _reply({"rows": rows})

    @app.get("/health")
    async def health() -> Response:
        return _reply({"status": "ok", "queued_rows": batcher.queued_rows})

    @app.get("/openapi.json")
    async def openapi() -> Response:
        return _reply(description)

    return guard(app, host_names, token, max_bytes=MAX_REQUEST_BYTES, open_paths=["/health"])


async def _receive(incoming: fastapi.Request) -> bytes:
    try:
        return await asyncio.wait_for(incoming.body(), SECONDS_FOR_A_BODY)
    except (TimeoutError, ClientDisconnect):
        problem = f"The body did not arrive within {SECONDS_FOR_A_BODY} seconds."
        raise HTTPException(status.HTTP_408_REQUEST_TIMEOUT, problem, {"Connection": "close"}) from None


def _parse(content: bytes) -> Request:
    """Read a body with Python's own parser, for which a NaN or half of a surrogate pair is one row's affair."""
    try:
        body = Body.model_validate(json.loads(content))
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


def _reply(content: dict[str, Any]) -> Response:
    """Write ASCII, since a warning may quote a text that UTF-8 cannot hold."""
    return Response(json.dumps(content), media_type="application/json")
