"""The description of the server, with the fields and the terms of its own fit."""

from collections.abc import Sequence
from typing import Any

from ddbias_llm import __version__
from ddbias_llm.serving.predictor import RESULTS, Predictor

Json = dict[str, Any]

REFUSALS = {
    "401": "The token is missing or wrong.",
    "408": "The body took too long to arrive.",
    "413": "The request has too many bytes or rows.",
    "422": "The body is not a request.",
    "503": "The queue is full, or the model does not answer. Try again after the seconds in Retry-After.",
}
_TEXT = {"type": ["string", "null"]}
_VALUE = {"type": ["number", "string", "boolean", "null"]}
_NUMBER = {"type": ["number", "null"]}


def describe(predictor: Predictor, body: Json, needs_token: bool) -> Json:
    """Return the OpenAPI document. `body` is the schema of a request whose rows may be anything."""
    rows = body["properties"]["rows"] | {"items": _row(predictor)}
    request = body | {"properties": body["properties"] | {"rows": rows}}
    reply = _object({"rows": {"type": "array", "items": _result(predictor)}})
    refusals = {status: {"description": reason} for status, reason in REFUSALS.items()}
    predict = {
        "operationId": "predict",
        "summary": "Correct some rows.",
        "security": [{"token": []}] if needs_token else [],
        "requestBody": {"required": True, **_content(request)},
        "responses": {"200": {"description": "A result for each row, in their order.", **_content(reply)}, **refusals},
    }
    state = _object({"status": {"const": "ok"}, "queued_rows": {"type": "integer"}})
    health = {"operationId": "health", "responses": {"200": {"description": "The fit is loaded.", **_content(state)}}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "ddbias serve", "version": __version__},
        "paths": {"/predict": {"post": predict}, "/health": {"get": health}},
        "components": {"securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    }


def _row(predictor: Predictor) -> Json:
    fields = predictor.fields
    schemas = {
        "text": _one_or_named(fields.texts, _TEXT),
        "scores": _one_or_named(fields.judges, _VALUE),
        "context": _TEXT,
        "covariates": _object(dict.fromkeys(fields.covariates, _VALUE)),
    }
    return _object({name: schemas[name] for name in fields.needed}) | {"additionalProperties": False}


def _result(predictor: Predictor) -> Json:
    always = {**dict.fromkeys(RESULTS, _NUMBER), "warnings": {"type": "array", "items": {"type": "string"}}}
    terms = dict.fromkeys(predictor.terms, _NUMBER | {"description": "Only with explain."})
    return _object(always) | {"properties": always | terms}


def _one_or_named(names: Sequence[str], schema: Json) -> Json:
    return schema if len(names) == 1 else _object(dict.fromkeys(names, schema))


def _object(properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _content(schema: Json) -> Json:
    return {"content": {"application/json": {"schema": schema}}}
