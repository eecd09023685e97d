"""Hosts that refuse a field, a row or a length, and hosts of embeddings."""

import numpy as np
import pytest

from ddbias_llm import DDbiasPipeline, ServedModel
from ddbias_llm.errors import InputError
from tests.scorers.served.host import DROP, choice, error, warned

KINDS = pytest.mark.parametrize("kind", ["probabilities", "text"])
TEXTS = ["row a", "row odd", "row c"]


def predict(host, texts=TEXTS, *arguments, **options):
    values, warnings = warned(host.pipeline(*arguments, **options).predict, texts)
    return [None if np.isnan(value) else value for value in values], warnings


def has_system(body):
    return any(turn["role"] == "system" for turn in body.get("messages", []))


FUSSES = {
    "logprobs": (lambda body: "logprobs" in body, error(400, "Unknown name 'logprobs'")),
    "logprobs, 403": (lambda body: "logprobs" in body, error(403, "You are not allowed to request logprobs")),
    "logprobs, unnamed": (lambda body: "logprobs" in body, error(400, "Invalid argument")),
    "max_tokens": (lambda body: "max_tokens" in body, error(400, "Not 'max_tokens'. Use 'max_completion_tokens'.")),
    "temperature": (lambda body: "temperature" in body, error(400, "'temperature' does not support 0")),
    "system": (has_system, error(400, "'messages[0].role' does not support 'system' with this model.")),
    "system, unnamed": (has_system, error(400, "Conversation roles must alternate user/assistant")),
}


@pytest.mark.parametrize("names", [*([name] for name in FUSSES), list(FUSSES)], ids="+".join)
def test_a_field_that_is_refused_is_left_out_from_then_on(host, names):
    host.answers = lambda request: next((FUSSES[name][1] for name in names if FUSSES[name][0](request.body)), None)
    values, warnings = predict(host)
    assert values == [2, 2, 2] and len(host.asked("row")) == 3
    assert ("no log-probabilities" in warnings) == ("logprobs" in names[0])
    assert "one number from 1 to 5" in host.seen[-1].body["messages"][0]["content"]


@pytest.mark.parametrize("least", [2, 16])
def test_a_least_length_of_reply_costs_no_alternatives(host, least):
    host.answers = lambda request: 0 < request.limit < least and error(400, "Invalid 'max_tokens'")
    assert predict(host)[0] == [2, 2, 2] and host.seen[-1].body["top_logprobs"] == 20


@KINDS
@pytest.mark.parametrize(
    "message",
    [
        "max_tokens is too large: 2048. This model supports at most 600 completion tokens, whereas you provided 2048.",
        "Invalid max_tokens value, the valid range of max_tokens is [1, 600]",
        "'max_tokens' or 'max_completion_tokens' is too large: 2048. This model's maximum context length is 640 tokens",
    ],
)
def test_a_greatest_length_of_reply_costs_no_text(host, kind, message):
    host.writes = lambda text: "<think>" + "Hmm. " * 100 + "</think>2"
    host.answers = lambda request: request.limit > 600 and error(400, message)
    values, warnings = predict(host, ["A text of some length. " * 10], reply=kind)
    assert values == [2] and "shortened" not in warnings


@KINDS
@pytest.mark.parametrize(
    "refusal",
    [
        error(400, "The response was filtered", code="content_filter"),
        error(400, "Invalid prompt: it may violate our usage policy", code="invalid_prompt"),
        error(403, "Your input was flagged"),
        choice(message={"role": "assistant"}, finish_reason="content_filter"),
        choice("4", finish_reason="content_filter: PROHIBITED_CONTENT"),
        (200, {"choices": []}),
    ],
)
def test_a_filtered_row_is_unread_and_the_others_are_kept(host, kind, refusal):
    host.answers = lambda request: "odd" in request.text and refusal
    values, warnings = predict(host, reply=kind)
    assert values == [2, None, 2] and "row 1" in warnings and "would not answer" in warnings
    assert len(host.asked("odd")) == 1


@pytest.mark.parametrize(
    "fault",
    [
        error(200, "Upstream fell over"),
        choice("", finish_reason="error", error={"message": "Upstream fell over"}),
        error(520, "Upstream fell over"),
        error(524, "Upstream fell over"),
    ],
)
def test_a_gateways_fault_is_retried_and_then_quoted(host, fault):
    host.answers = lambda request: "odd" in request.text and len(host.asked("odd")) < 3 and fault
    assert predict(host)[0] == [2, 2, 2]
    host.answers = lambda request: "odd" in request.text and fault
    with pytest.raises(ConnectionError, match=r"in 3 tries.*Upstream fell over"):
        predict(host, served={"retries": 2})


def test_no_credit_stops_at_once(host):
    host.answers = lambda request: error(429, "Check your plan", code="insufficient_quota")
    with pytest.raises(InputError, match="Check your plan"):
        predict(host, TEXTS, None)
    assert sum(request.command == "POST" for request in host.seen) == 1


def test_a_harmless_query_is_kept(host, monkeypatch):
    monkeypatch.setenv("DDBIAS_API_KEY", "a-secret")
    path = "/openai/deployments/d/chat/completions?api-version=2024-10-21"
    assert predict(host, TEXTS, None, {"url": host.url + path})[0] == [2, 2, 2]
    assert {(request.path, request.headers["api-key"]) for request in host.asked("row")} == {(path, "a-secret")}


@KINDS
@pytest.mark.parametrize("missing", ["/v1/completions", "/v1/chat/completions"])
@pytest.mark.parametrize("status", [400, 404])
def test_the_interface_that_answers_is_found(host, kind, missing, status):
    host.answers = lambda request: request.path == missing and error(status, "Not here")
    assert predict(host, TEXTS, None, {"url": f"{host.url}/v1"}, reply=kind)[0] == [2, 2, 2]


@pytest.mark.parametrize("fault", [error(500, "Oops"), error(503, "Oops"), (200, b"<html>"), (200, []), DROP])
def test_a_look_up_that_fails_is_skipped(host, fault):
    host.answers = lambda request: request.command == "GET" and fault
    assert predict(host, TEXTS, None, {"model": "judge"})[0] == [2, 2, 2]
    assert sum(request.command == "GET" for request in host.seen) <= 6


@KINDS
@pytest.mark.parametrize(
    "refusal",
    [
        error(400, "This model's maximum context length is 512 tokens."),
        error(
            400, "'max_tokens' is too large. The maximum context length is 512 and your request has 1000 input tokens"
        ),
        error(422, "`inputs` must have less than 512 tokens. Given: 1000"),
        error(413, ""),
    ],
)
def test_a_text_that_the_host_finds_too_long_is_shortened_further(host, kind, refusal):
    host.pages["/v1/models"]["data"][0]["max_model_len"] = 512
    host.answers = lambda request: request.text.count("7") + request.limit > 512 and refusal
    values, warnings = predict(host, ["row", "7" * 1000], reply=kind)
    assert values == [2, 2] and "1 row was too long" in warnings


@pytest.mark.parametrize(
    ("text", "served"),
    [("word " * 40_000 + "end", {"window": 128_000}), ("Use List<String> in <div>x</div> [TODO] <b>[1]</b>", {})],
    ids=["long", "markup"],
)
def test_a_text_is_sent_as_it_is(host, text, served):
    assert "shortened" not in predict(host, [text], served=served)[1] and host.seen[-1].text.endswith(text)


LABELS = [n % 5 + 1 for n in range(20)]
CLEAN = [f"G{'o' * label}d {n}" for n, label in enumerate(LABELS)]
LONG = "word " * 700
TOO_LARGE = error(500, "input (701 tokens) is too large to process. increase the physical batch size")


def embedded(host, texts=CLEAN):
    """The predictions of a fit whose only clue to the label is a count of letters, which the host's vectors hold."""
    pipe = DDbiasPipeline(None, embedder=ServedModel(host.url), scale=(1, 5))
    return warned(lambda: pipe.fit(CLEAN, LABELS, scores=[3] * 20).predict(texts, scores=[3] * len(texts)))


def test_an_embedding_host_gets_batches_that_it_takes(host):
    texts = [f"Good {n}" for n in range(100)]
    expected, _ = embedded(host, texts)
    host.answers = lambda request: len(request.body.get("input", [])) > 10 and error(400, "batch size is invalid")
    host.seen.clear()
    np.testing.assert_allclose(embedded(host, texts)[0], expected)
    assert sum(len(request.body.get("input", [])) > 10 for request in host.seen) == 1


@pytest.mark.parametrize("refusal", [error(413, ""), TOO_LARGE, error(422, "must have less than 512 tokens")])
def test_a_text_too_long_to_embed_is_shortened(host, refusal):
    host.answers = lambda request: any(text.count(" ") > 512 for text in request.body.get("input", [])) and refusal
    values, warnings = embedded(host, [CLEAN[0], LONG])
    assert np.isfinite(values).all() and "1 of 2 texts were too long for the embedder" in warnings
    assert sum(request.body.get("input") == [LONG.strip()] for request in host.seen) <= 1


@pytest.mark.parametrize("index", [lambda n: {}, lambda n: {"index": n} if n else {}], ids=["all", "first"])
def test_embeddings_without_an_index_are_taken_in_order(host, index):
    def answers(request):
        vectors = [[1, len(text) / 100, text.count("o")] for text in request.body.get("input", [])]
        return vectors and (200, {"data": [{"embedding": vector} | index(n) for n, vector in enumerate(vectors)]})

    expected, _ = embedded(host)
    host.answers = answers
    np.testing.assert_allclose(embedded(host)[0], expected)


def test_a_text_too_long_for_llama_cpps_batch_is_shortened(host):
    def answers(request):
        words = request.body.get("content", "").split()
        step = {"token": "2", "top_logprobs": [{"token": "2", "logprob": 0}]}
        return {
            "/props": (200, {"default_generation_settings": {"n_ctx": 4096}}),
            "/tokenize": (200, {"tokens": words}),
            "/completion": (200, {"content": "2", "completion_probabilities": [step]}),
            "/embedding": TOO_LARGE if len(words) > 512 else (200, [{"embedding": [[1, len(words)]]}]),
        }[request.route]

    host.answers = answers
    values, warnings = predict(host, ["row", LONG], None, instruction=None, template="{text}\nStars:")
    assert values == [2, 2] and "1 row was too long" in warnings
    assert sum(request.route == "/embedding" and len(request.body["content"]) > 3000 for request in host.seen) == 1
