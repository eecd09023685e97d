"""OpenAI-style completions, chats and embeddings."""

import re
import sys
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ddbias_llm.learner import Array
from ddbias_llm.scorers.prompts import Messages
from ddbias_llm.scorers.served.api import Api, Written, expecting, model_card, split_url, step_of, steps_of
from ddbias_llm.scorers.served.client import Client, Filtered, Refused, TooLong
from ddbias_llm.scorers.served.model import ServedModel

# Which fields of a request an OpenAI-style host takes. It is learned from the host's refusals.

ALTERNATIVES = (20, 5, 0)  # vLLM and OpenAI's chat give 20; OpenAI's completions refuse more than 5
LEAST_TOKENS = 16  # that some hosts will write

_LIMIT = r"max_\w*tokens"
_OVER_THE_CAP = re.compile(rf"{_LIMIT}.*(at most|maximum|less than|valid range|<=)", re.I)
_ABOUT_THE_PROMPT = re.compile(r"context|input|prompt", re.I)


class Dialect(NamedTuple):
    limit_field: str = "max_tokens"
    least_tokens: int = 1
    most_tokens: int = sys.maxsize
    temperature: bool = True
    system_message: bool = True
    alternatives: int = ALTERNATIVES[0]

    def body(self, prompt: str | Messages, tokens: int, probabilities: bool) -> dict[str, Any]:
        body: dict[str, Any] = {self.limit_field: max(min(tokens, self.most_tokens), self.least_tokens)}
        if self.temperature:
            body["temperature"] = 0
        count = self.alternatives * probabilities
        if isinstance(prompt, str):
            return body | {"prompt": prompt} | ({"logprobs": count} if count else {})
        if prompt[0]["role"] == "system" and not self.system_message:
            rule, first, *rest = prompt
            prompt = [first | {"content": f"{rule['content']}\n\n{first['content']}"}, *rest]
        return body | {"messages": prompt} | ({"logprobs": True, "top_logprobs": count} if count else {})

    def after(self, refusal: Refused, tokens: int) -> "Dialect | None":
        """Without what the host names as the fault in a request for `tokens`, or None if nothing is left to change."""
        if refusal.status not in (400, 403, 422) or isinstance(refusal, Filtered):
            return None
        half = min(tokens, self.most_tokens) // 2
        if half >= LEAST_TOKENS and _OVER_THE_CAP.search(refusal.said) and not _ABOUT_THE_PROMPT.search(refusal.said):
            return self._replace(most_tokens=half)
        if isinstance(refusal, TooLong):
            return None
        changes: dict[str, dict[str, Any]] = {
            r"max_completion_tokens": {"limit_field": "max_completion_tokens"},
            _LIMIT: {"least_tokens": LEAST_TOKENS} if tokens < LEAST_TOKENS else {},
            r"temperature": {"temperature": False},
            r"log.?prob": self.with_fewer_alternatives(),
            r"\bsystem\b|developer instruction|roles must alternate": {"system_message": False},
        }
        others = (self._replace(**own) for fault, own in changes.items() if re.search(fault, refusal.said, re.I))
        return next((other for other in others if other != self), None)

    def with_fewer_alternatives(self) -> dict[str, Any]:
        return {"alternatives": next((count for count in ALTERNATIVES if count < self.alternatives), 0)}


# Noticing that a host reads only a part of a long prompt, as Ollama does, from the tokens that it says it read.
#
# Its tokenizer is unknown, so a count can only raise a doubt. The prompt is then sent again with a longer beginning,
# and a host that counts no more tokens for that has dropped some.

LEAST_CONTEXT = 64  # tokens; a smaller count tells nothing
ROUND_CONTEXT = 256  # the usual contexts are multiples of this
ROUND_WITHIN = 4  # tokens, which a host may keep free
LEEWAY = 0.9  # after a low count that proved whole, the next doubt needs one this much lower
PADDING = "Note. " * 8

# Tokenizers seldom join these: two Chinese, Japanese or Korean signs, a word, three digits, and a run of punctuation.
_PIECE = re.compile(r"[\u3040-\ud7af]{1,2}|[^\W\d_]{1,12}|\d{1,3}|(?:[^\w\s]|_){1,8}")


class TruncationCheck:
    """It settles a doubt with one request, and remembers what that showed."""

    def __init__(self) -> None:
        self._least_share = 1.0  # the tokens for each piece of a prompt, below which a count is low
        self._highest = 0  # the highest count that is taken to be within the host's limit
        self._kept: list[int] = []  # the counts of the prompts that proved to be cut

    def was_cut(self, prompt: str | Messages, counted: int, count: Callable[[str | Messages], int]) -> bool:
        """Tell whether the host cut this prompt, of which it `counted` so many tokens. `count` sends another."""
        if counted < LEAST_CONTEXT:
            return False
        if counted in self._kept:
            return True
        share = counted / max(1, _pieces(prompt))
        is_low = share < self._least_share
        is_round = counted > self._highest and -counted % ROUND_CONTEXT <= ROUND_WITHIN
        if is_low or is_round:
            if (longer := count(_padded(prompt))) == counted:
                self._kept.append(counted)
                return True
            self._highest = max(self._highest, longer - 1)  # the longer one may itself have met the limit
        if is_low:
            self._least_share = share * LEEWAY
        self._highest = max(self._highest, counted)
        return False

    @property
    def message(self) -> str:
        """Explain the refusal of a prompt that the host still cuts when its text has been shortened to nothing."""
        return (
            f"The server read only {self._kept[-1]:,} tokens of a longer prompt, and dropped the instruction or the "
            "examples. Raise its context length (for Ollama, OLLAMA_CONTEXT_LENGTH or num_ctx), or give that length "
            "as window (--server-window)."
        )


def prompt_tokens(answer: Any) -> int:
    """Read a host's count of a prompt's tokens, which is 0 if it gives none."""
    match answer:
        case {"usage": {"prompt_tokens": int(count)}}:
            return count
        case _:
            return 0


def _pieces(prompt: str | Messages) -> int:
    texts = [prompt] if isinstance(prompt, str) else [f"{turn['role']}: {turn['content']}" for turn in prompt]
    return sum(len(_PIECE.findall(text)) for text in texts)


def _padded(prompt: str | Messages) -> str | Messages:
    """The padding goes into the user's first turn, since a host that drops whole turns keeps the system's."""
    if isinstance(prompt, str):
        return PADDING + prompt
    first = next(turn for turn in prompt if turn["role"] != "system")
    return [turn | {"content": PADDING + turn["content"]} if turn is first else turn for turn in prompt]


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
