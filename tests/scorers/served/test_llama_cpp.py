"""llama.cpp's router, draft models and special tokens, on a mock. test_llama_server.py has the real server."""

import math

import numpy as np
import pytest

from ddbias_llm import InputError, ServedModel
from ddbias_llm.scorers.served.llama_cpp import LlamaCpp
from ddbias_llm.scorers.served.server import Server
from tests import tiny
from tests.scorers.served.host import error, warned
from tests.scorers.test_thinking_marks import DRAFT, TEMPLATES

DIGITS = {"1": 0.4, "2": 0.1, "5": 0.5}


def serve(host, tokens, template=tiny.CHAT, drafts=False, models=()):
    """It writes what is left of `tokens` after the prompt. It is a router if it has `models`."""
    steps = [{token: 1} if isinstance(token, str) else token for token in tokens]
    words = [next(iter(step)) for step in steps]

    def completion(body):
        start = max(count for count in range(len(words)) if body["prompt"].endswith("".join(words[:count])))
        written = []
        for word, step in list(zip(words, steps, strict=True))[start : start + body["n_predict"]]:
            tops = [] if drafts and written else [{"token": top, "logprob": math.log(p)} for top, p in step.items()]
            is_hidden = word.startswith("<|") and word not in body["preserved_tokens"]
            written.append({"token": "" if is_hidden else word, "top_logprobs": tops})
        ending = "limit" if start + len(written) < len(words) else "eos"
        content = "".join(step["token"] for step in written)
        return {"content": content, "completion_probabilities": written, "stop_type": ending}

    def answers(request):
        name = request.body.get("model") or request.path.partition("?model=")[2]
        if models and request.path == "/props":
            return 200, {"role": "router", "default_generation_settings": {"params": None, "n_ctx": 0}}
        if request.route.startswith("/v1"):
            return None
        if models and name not in models:
            return error(400, f"model '{name}' not found")
        if request.route == "/props":
            return 200, {"default_generation_settings": {"n_ctx": 700}, "chat_template": template}
        if request.route == "/apply-template":
            options = {"tokenize": False, "add_generation_prompt": True, **request.body["chat_template_kwargs"]}
            return 200, {
                "prompt": tiny.tokenizer(chat=template).apply_chat_template(request.body["messages"], **options)
            }
        if request.route == "/tokenize":
            return 200, {"tokens": request.body["content"].split()}
        return request.route == "/completion" and (200, completion(request.body))

    host.answers, host.pages = answers, {"/v1/models": {"data": [{"id": name} for name in models]}}


def first_pass(host, **options):
    return warned(host.pipeline(None, **options).predict, ["Soup"])[0][0]


@pytest.mark.parametrize("drafts", [False, True])
@pytest.mark.parametrize(
    ("tokens", "scale", "expected"),
    [
        ([" ", DIGITS, "\n"], (1, 5), 3.1),
        (["Hmm", ".", " Score", ":", " ", DIGITS], (1, 5), 3.1),
        ([" ", "1", {"0": 0.6, "\n": 0.4}], (1, 10), 6.4),
        (["Score", ":", " ", "1", {"0": 0.6, "\n": 0.4}], (1, 10), 6.4),
    ],
)
def test_a_draft_model_changes_no_answer(host, drafts, tokens, scale, expected):
    serve(host, tokens, drafts=drafts)
    assert first_pass(host, scale=scale) == pytest.approx(expected)


@pytest.mark.parametrize("kind", TEMPLATES)
def test_thinking_in_the_templates_special_tokens_is_not_read(host, kind):
    template, is_opened = TEMPLATES[kind]
    thought = ["<|muse|>"] * (not is_opened) + [DRAFT]
    serve(host, [*thought, "<|speak|>", "4"], template)
    assert first_pass(host, reply="text") == 4
    serve(host, thought, template)
    assert np.isnan(first_pass(host, reply="text"))


@pytest.mark.parametrize(("models", "name"), [(["judge"], None), (["other", "judge"], "judge")])
def test_a_router_is_asked_as_a_single_server_is(host, models, name):
    serve(host, [DIGITS], models=models)
    assert first_pass(host, served={"model": name}) == pytest.approx(3.1)
    assert "<|turn|>assistant" in host.seen[-1].text
    assert Server(ServedModel(host.url, model=name), "probabilities").window == 700


@pytest.mark.parametrize(("name", "said"), [(None, "lists 2 models"), ("third", "'third' not found")])
def test_a_router_needs_one_of_its_models(host, name, said):
    serve(host, ["4"], models=["other", "judge"])
    with pytest.raises(InputError, match=said):
        first_pass(host, served={"model": name})


def test_an_older_fit_keeps_to_a_routers_completions(host):
    serve(host, ["4"], models=["judge"])
    assert not isinstance(Server(ServedModel(host.url), "probabilities", knows_router=False).api, LlamaCpp)
