"""llama.cpp's own interface, which also counts tokens, applies the chat template and gives a hidden state."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import numpy as np

from ddbias_llm.data.chats import Messages
from ddbias_llm.data.thinking import thinking_of
from ddbias_llm.learner import Array
from ddbias_llm.scorers.served.api import Api, Written, expecting, model_card, split_url, steps_of
from ddbias_llm.scorers.served.client import Client, Refused
from ddbias_llm.scorers.served.model import ServedModel

ALTERNATIVES = 128  # how many of the likeliest tokens are asked for at each step


class LlamaCpp(Api):
    """A llama.cpp server, or its router in front of several models."""

    def __init__(self, served: ServedModel, client: Client) -> None:
        self.client, self._model = client, served.model
        self._base = split_url(served.url)[0].removesuffix("/v1")

    @property
    def context(self) -> int | None:
        match self._model_properties:
            case {"default_generation_settings": {"n_ctx": int(tokens)}}:
                return tokens or None
            case _:
                return None

    @property
    def is_router(self) -> bool:
        """Whether the server starts one of several models for each request, as it does with --models-dir."""
        return self._server_properties.get("role") == "router"

    @property
    def chat_template(self) -> str:
        return str(self._model_properties.get("chat_template") or "")

    def count_tokens(self, text: str) -> int:
        with self._asking("tokenize", content=text, add_special=True) as answer:
            return len(answer["tokens"])

    def apply_template(self, messages: Messages, **options: Any) -> str:
        with self._asking("apply-template", messages=messages, chat_template_kwargs=options) as answer:
            return answer["prompt"]

    def write(self, prompt: str | Messages, tokens: int, probabilities: bool) -> Written:
        alternatives = ALTERNATIVES if probabilities else 0
        options = {"n_predict": tokens, "n_probs": alternatives, "temperature": 0, "cache_prompt": True}
        with self._asking("completion", prompt=prompt, preserved_tokens=self._thinking_marks, **options) as answer:
            steps = steps_of(answer.get("completion_probabilities") or [])
            return Written(answer.get("content") or "", steps, answer.get("stop_type") == "limit")

    def hidden_state(self, prompt: str) -> Array:
        """Return the last token's hidden state at unit length, unless the server pools the states otherwise."""
        with self._asking("embedding", content=prompt) as answer:
            state = np.array(answer[0]["embedding"][-1], dtype=np.float32)
        return state / np.linalg.norm(state)

    @cached_property
    def _server_properties(self) -> dict[str, Any]:
        with suppress(Refused):
            if isinstance(properties := self.client.look_up(f"{self._base}/props"), dict):
                return properties
        return {}

    @cached_property
    def _model_properties(self) -> dict[str, Any]:
        """A router tells a model's properties only when the model is named, and loads it for that."""
        return (
            self.client.look_up(f"{self._base}/props", **self._model_field)
            if self.is_router
            else self._server_properties
        )

    @cached_property
    def _model_field(self) -> dict[str, str]:
        """The part of a request that names the model, if it needs a name."""
        name = self._model
        if not name and self.is_router:
            name = model_card(self.client, f"{self._base}/v1", None).get("id")
        return {"model": name} if name else {}

    @cached_property
    def _thinking_marks(self) -> list[str]:
        """The marks that the server must be told to keep, since it leaves special tokens out of a reply."""
        return thinking_of(self.chat_template).marks_in(self.chat_template)

    @contextmanager
    def _asking(self, endpoint: str, **body: Any) -> Iterator[Any]:
        """Post to an endpoint and give its answer. A failure to read that answer becomes a message for the user."""
        answer = self.client.post(f"{self._base}/{endpoint}", self._model_field | body)
        with expecting("the answer that llama.cpp would", f"{self._base}/{endpoint}"):
            yield answer
