"""llama.cpp's own interface, which also counts tokens, applies the chat template and gives a hidden state."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import numpy as np

from ddbias_llm.core.learner import Array
from ddbias_llm.models.prompts.wording import Messages
from ddbias_llm.models.served.api import Api, Written, expecting, split_url, steps_of
from ddbias_llm.models.served.client import Client, Refused
from ddbias_llm.models.served.model import ServedModel

ALTERNATIVES = 128


class LlamaCpp(Api):
    def __init__(self, served: ServedModel, client: Client) -> None:
        self.client, self._base = client, split_url(served.url)[0].removesuffix("/v1")
        self._named = {"model": served.model} if served.model else {}

    @cached_property
    def context(self) -> int | None:
        with suppress(Refused, KeyError, TypeError):
            return self.client.call(f"{self._base}/props")["default_generation_settings"]["n_ctx"]
        return None

    def count_tokens(self, text: str) -> int:
        with self._asking("tokenize", content=text, add_special=True) as answer:
            return len(answer["tokens"])

    def apply_template(self, messages: Messages, **options: Any) -> str:
        with self._asking("apply-template", messages=messages, chat_template_kwargs=options) as answer:
            return answer["prompt"]

    def write(self, prompt: str | Messages, tokens: int, probabilities: bool) -> Written:
        options = {"n_predict": tokens, "n_probs": ALTERNATIVES * probabilities, "temperature": 0, "cache_prompt": True}
        with self._asking("completion", prompt=prompt, **options) as answer:
            steps = steps_of(answer.get("completion_probabilities") or [])
            return Written(answer.get("content") or "", steps, answer.get("stop_type") == "limit")

    def hidden_state(self, prompt: str) -> Array:
        """Of the last token, unless the server pools them otherwise."""
        with self._asking("embedding", content=prompt) as answer:
            state = np.array(answer[0]["embedding"][-1], dtype=np.float32)
        return state / np.linalg.norm(state)

    @contextmanager
    def _asking(self, endpoint: str, **body: Any) -> Iterator[Any]:
        answer = self.client.call(f"{self._base}/{endpoint}", self._named | body)
        with expecting("the answer that llama.cpp would", f"{self._base}/{endpoint}"):
            yield answer
