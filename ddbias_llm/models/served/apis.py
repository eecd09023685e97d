"""What llama.cpp and OpenAI-style servers are sent, and what they answer."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import numpy as np

from ddbias_llm.core.learner import Array
from ddbias_llm.errors import InputError
from ddbias_llm.models.prompts.wording import Messages
from ddbias_llm.models.served.client import Client, Refused
from ddbias_llm.models.served.model import ServedModel
from ddbias_llm.models.served.numerals import Step

DEFAULT_WINDOW = 4096
BYTES_PER_TOKEN = 3  # where a server does not count tokens: few for English, about right for Chinese

_ENDPOINT = re.compile(r"(.*?)(/chat/completions|/completions|/completion|/embeddings)?/*")
_API_OF = {"/chat/completions": "chat", "/completions": "completions", "/completion": "llama.cpp"}


class OpenAiStyle:
    def __init__(self, served: ServedModel, client: Client, chat: bool = False) -> None:
        self.client, self.chat, self._served = client, chat, served
        base, endpoint = _split(served.url)
        self._base = base if endpoint or base.count("/") > 2 else f"{base}/v1"

    @cached_property
    def window(self) -> int:
        return self._served.window or self._card.get("max_model_len") or DEFAULT_WINDOW

    def count_tokens(self, text: str) -> int:
        return math.ceil(len(text.encode()) / BYTES_PER_TOKEN)

    def write(self, prompt: str | Messages, tokens: int) -> list[Step]:
        return self._write(prompt, tokens, self._most_alternatives)

    def embed(self, texts: Sequence[str]) -> Array:
        url = f"{self._base}/embeddings"
        answer = self.client.call(url, self._named | {"input": list(texts)})
        with _expecting("embeddings", url):
            return np.array([item["embedding"] for item in sorted(answer["data"], key=lambda item: item["index"])])

    @cached_property
    def _card(self) -> dict[str, Any]:
        """The model's entry in the server's list, which not every server has."""
        name, cards = self._served.model, {}
        with suppress(Refused, KeyError, TypeError):
            cards = {card["id"]: card for card in self.client.call(f"{self._base}/models")["data"]}
        if not name and len(cards) > 1:
            raise InputError(f"{self._base} lists {len(cards)} models {list(cards)[:8]}; name one as model (--model).")
        return cards.get(name, {"id": name}) if name else next(iter(cards.values()), {})

    @property
    def _named(self) -> dict[str, str]:
        return {"model": self._card["id"]} if self._card else {}

    @cached_property
    def _most_alternatives(self) -> int:
        """vLLM and OpenAI's chat give 20 tokens' probabilities; OpenAI's completions refuse more than 5."""
        try:
            self._write([{"role": "user", "content": "1"}] if self.chat else "1", 1, 20)
        except Refused as error:
            if error.status not in (400, 422):
                raise
            return 5
        return 20

    def _write(self, prompt: str | Messages, tokens: int, alternatives: int) -> list[Step]:
        url = f"{self._base}/chat/completions" if self.chat else f"{self._base}/completions"
        body = self._named | {"max_tokens": tokens, "temperature": 0}
        if self.chat:
            answer = self.client.call(url, body | {"messages": prompt, "logprobs": True, "top_logprobs": alternatives})
        else:
            answer = self.client.call(url, body | {"prompt": prompt, "logprobs": alternatives})
        with _expecting("log-probabilities", url):
            choice = answer["choices"][0]
            logprobs = choice.get("logprobs")
            if logprobs is None and not (choice["message"]["content"] if self.chat else choice["text"]):
                return []  # the model ended at once
            if "content" in logprobs:  # the chat form, which llama.cpp uses for completions too
                return _steps(logprobs["content"] or [])
            pairs = zip(logprobs["tokens"], logprobs["top_logprobs"], strict=True)
            return [_step(token, top.items()) for token, top in pairs]


class LlamaCpp:
    chat = False

    def __init__(self, served: ServedModel, client: Client) -> None:
        self.client, self._base = client, _split(served.url)[0].removesuffix("/v1")
        self._named = {"model": served.model} if served.model else {}
        self.context: int | None = None  # None where the server does not tell it as llama.cpp would
        with suppress(Refused, KeyError, TypeError):
            self.context = client.call(f"{self._base}/props")["default_generation_settings"]["n_ctx"]
        self.window = served.window or self.context or DEFAULT_WINDOW

    def count_tokens(self, text: str) -> int:
        with self._asking("tokenize", content=text, add_special=True) as answer:
            return len(answer["tokens"])

    def apply_template(self, messages: Messages) -> str:
        options = {"enable_thinking": False}
        with self._asking("apply-template", messages=messages, chat_template_kwargs=options) as answer:
            return answer["prompt"]

    def write(self, prompt: str | Messages, tokens: int) -> list[Step]:
        options = {"n_predict": tokens, "n_probs": 128, "temperature": 0, "cache_prompt": True}
        with self._asking("completion", prompt=prompt, **options) as answer:
            ended_at_once = "completion_probabilities" not in answer and not answer["content"]
            return [] if ended_at_once else _steps(answer["completion_probabilities"])

    def hidden_state(self, prompt: str) -> Array:
        """Of the last token, unless the server pools them otherwise."""
        with self._asking("embedding", content=prompt) as answer:
            state = np.array(answer[0]["embedding"][-1], dtype=np.float32)
        return state / np.linalg.norm(state)

    @contextmanager
    def _asking(self, endpoint: str, **body: Any) -> Iterator[Any]:
        answer = self.client.call(f"{self._base}/{endpoint}", self._named | body)
        with _expecting("the answer that llama.cpp would", f"{self._base}/{endpoint}"):
            yield answer


def connect(served: ServedModel) -> OpenAiStyle | LlamaCpp:
    client, api = Client(served, "DDBIAS_API_KEY"), served.api or _API_OF.get(_split(served.url)[1])
    if api in (None, "llama.cpp"):
        native = LlamaCpp(served, client)
        if api or native.context:
            return native
    return OpenAiStyle(served, client, chat=api == "chat")


def _split(url: str) -> tuple[str, str]:
    """Into the base and the endpoint, if it names one."""
    match = _ENDPOINT.fullmatch(url)
    assert match
    return match[1], match[2] or ""


@contextmanager
def _expecting(what: str, url: str) -> Iterator[None]:
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"{url} did not give {what}; check the URL, the model and api (--server-api).") from error


def _steps(content: list[dict[str, Any]]) -> list[Step]:
    return [_step(at["token"], ((top["token"], top["logprob"]) for top in at["top_logprobs"])) for at in content]


def _step(token: str, alternatives: Iterable[tuple[str, float | None]]) -> Step:
    probabilities: dict[str, float] = defaultdict(float)  # two tokens may be spelled alike
    for other, logprob in alternatives:
        probabilities[other] += 0 if logprob is None else math.exp(logprob)
    return Step(token, probabilities)
