"""OpenAI-style completions, chats and embeddings."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ddbias_llm.core.learner import Array
from ddbias_llm.models.prompts.wording import Messages
from ddbias_llm.models.served.api import Api, Written, expecting, model_card, split_url, step_of, steps_of
from ddbias_llm.models.served.client import Client, Filtered, Refused, TooLong
from ddbias_llm.models.served.dialect import LEAST_TOKENS, Dialect
from ddbias_llm.models.served.model import ServedModel
from ddbias_llm.models.served.truncation import LEAST_CONTEXT, TruncationCheck, prompt_tokens

_USED_UP = re.compile("could not finish the message", re.I)  # how OpenAI may refuse when thinking took every token


class OpenAiStyle(Api):
    def __init__(self, served: ServedModel, client: Client, chat: bool = False) -> None:
        self.client, self.chat, self._served, self._dialect = client, chat, served, Dialect()
        base, endpoint = split_url(served.url)
        self._base = base if endpoint or base.count("/") > 2 else f"{base}/v1"
        self._url = f"{self._base}/chat/completions" if chat else f"{self._base}/completions"
        self._truncation = TruncationCheck()
        self._counts_embedded = False  # whether it has told of enough embedded tokens for a text to have been cut

    @property
    def context(self) -> int | None:
        return self._card.get("max_model_len")

    def try_out(self, probabilities: bool) -> Written:
        """Learn the dialect from one tiny request, before many are under way at once, and give its reply."""
        roles = ["system", "user"] if probabilities else ["user"]
        prompt: str | Messages = [{"role": role, "content": "1"} for role in roles] if self.chat else "1"
        while True:
            try:
                return self.write(prompt, LEAST_TOKENS, probabilities)
            except Filtered:
                return Written("", [], cut=False)
            except Refused as refusal:  # one that names no field is most often about the alternatives
                if refusal.status not in (400, 422) or not (probabilities and self._dialect.alternatives):
                    raise
                self._dialect = self._dialect._replace(**self._dialect.with_fewer_alternatives())

    def write(self, prompt: str | Messages, tokens: int, probabilities: bool) -> Written:
        while True:
            dialect = self._dialect
            try:
                answer = self.client.call(self._url, self._named | dialect.body(prompt, tokens, probabilities))
                break
            except Refused as refusal:
                if _USED_UP.search(refusal.said):
                    return Written("", [], cut=True)
                if other := dialect.after(refusal, tokens):
                    if self._dialect is dialect:  # else another thread has learned more meanwhile
                        self._dialect = other
                elif isinstance(refusal, TooLong) and tokens > max(self.count_tokens(str(prompt)), 2 * LEAST_TOKENS):
                    tokens //= 2  # the prompt and the reply share a window, and the longer of them gives way
                else:
                    raise
        with expecting("a reply", self._url):
            choice = (answer["choices"] or [{"finish_reason": "content_filter"}])[0]
            written, ending = _written(choice), str(choice.get("finish_reason"))
        if ending.startswith("content_filter"):
            raise Filtered(f"{self._url} withheld a reply.", said=ending)
        if self._truncation.was_cut(prompt, prompt_tokens(answer), self._counted):
            raise TooLong(self._truncation.message)
        return written

    def _counted(self, prompt: str | Messages) -> int:
        """Ask for the host's count of a prompt's tokens. It is 0 if the host refuses the prompt."""
        try:
            return prompt_tokens(
                self.client.call(self._url, self._named | self._dialect.body(prompt, LEAST_TOKENS, False))
            )
        except Refused:
            return 0

    def embed(self, texts: Sequence[str]) -> Array:
        url = f"{self._base}/embeddings"
        answer = self.client.call(url, self._named | {"input": list(texts)})
        self._counts_embedded = prompt_tokens(answer) >= LEAST_CONTEXT or self._counts_embedded
        with expecting("embeddings", url):
            items = sorted(answer["data"], key=lambda item: item.get("index") or 0)  # some hosts leave it out
            return np.array([item["embedding"] for item in items], dtype=np.float32).reshape(len(texts), -1)

    def embeds_in_part(self, text: str) -> bool:
        """Tell whether the host cuts this text. A batch's count is a sum, so the text is sent again alone."""
        return self._counts_embedded and self._truncation.was_cut(text, self._embedded(text), self._embedded)

    def _embedded(self, text: str | Messages) -> int:
        try:
            return prompt_tokens(self.client.call(f"{self._base}/embeddings", self._named | {"input": [text]}))
        except Refused:
            return 0

    @cached_property
    def _card(self) -> dict[str, Any]:
        return model_card(self.client, self._base, self._served.model)

    @property
    def _named(self) -> dict[str, str]:
        return {"model": self._card["id"]} if self._card else {}


def _written(choice: dict[str, Any]) -> Written:
    logprobs = choice.get("logprobs") or {}
    if "tokens" in logprobs:
        tokens = logprobs["tokens"] or []
        tops = logprobs.get("top_logprobs") or [None] * len(tokens)
        steps = [step_of(token, (top or {}).items()) for token, top in zip(tokens, tops, strict=True)]
    else:
        steps = steps_of(logprobs.get("content") or [])
    text = (choice.get("message") or {}).get("content") or choice.get("text") or ""
    if isinstance(text, list):  # in parts, of which thinking may be one
        text = "".join(part["text"] for part in text if part["type"] == "text")
    return Written(text, steps, choice.get("finish_reason") == "length")
