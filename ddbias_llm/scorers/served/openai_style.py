"""OpenAI-style completions, chats and embeddings.

Hosts differ in the fields that they take, which a `Dialect` learns, and some drop a part of a long prompt without
saying so, which a `TruncationCheck` notices.
"""

import re
import sys
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ddbias_llm.data.chats import Messages
from ddbias_llm.learner import Array
from ddbias_llm.scorers.served.api import Api, Written, expecting, model_card, split_url, step_of, steps_of
from ddbias_llm.scorers.served.client import Client, Filtered, Refused, TooLong
from ddbias_llm.scorers.served.model import ServedModel

ALTERNATIVES = (20, 5, 0)  # vLLM and OpenAI's chat give 20, and OpenAI's completions refuse more than 5.
LEAST_TOKENS = 16  # Some hosts refuse to write fewer.

LEAST_CONTEXT = 64  # A smaller count of a prompt's tokens tells nothing about a cut.
ROUND_CONTEXT = 256  # The usual context lengths are multiples of this.
ROUND_WITHIN = 4  # A host may keep so many tokens of its context free.
LEEWAY = 0.9  # After a low count that proved whole, the next doubt needs one this much lower.
PADDING = "Note. " * 8

_LIMIT = r"max_\w*tokens"
_OVER_THE_CAP = re.compile(rf"{_LIMIT}.*(at most|maximum|less than|valid range|<=)", re.I)
_ABOUT_THE_PROMPT = re.compile(r"context|input|prompt", re.I)
_USED_UP = re.compile("could not finish the message", re.I)  # OpenAI may refuse so when thinking took every token.
# Tokenizers seldom join these: two Chinese, Japanese or Korean signs, a word, three digits, and a run of punctuation.
_PIECE = re.compile(r"[\u3040-\ud7af]{1,2}|[^\W\d_]{1,12}|\d{1,3}|(?:[^\w\s]|_){1,8}")


class OpenAiStyle(Api):
    """A host that speaks OpenAI's API, through its completions or, with `chat`, its chat completions."""

    def __init__(self, served: ServedModel, client: Client, chat: bool = False) -> None:
        self.client, self.chat, self._served = client, chat, served
        base, endpoint = split_url(served.url)
        has_path = endpoint or base.count("/") > 2
        self._base = base if has_path else f"{base}/v1"
        self._url = f"{self._base}/chat/completions" if chat else f"{self._base}/completions"
        self._dialect = Dialect()
        self._truncation = TruncationCheck()
        self._gives_counts = False  # whether the host has counted enough tokens in a batch for a cut to show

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
            except Refused as refusal:  # A refusal that names no field is most often about the alternatives.
                if refusal.status not in (400, 422) or not (probabilities and self._dialect.alternatives):
                    raise
                self._dialect = self._dialect.with_fewer_alternatives()

    def write(self, prompt: str | Messages, tokens: int, probabilities: bool) -> Written:
        try:
            answer = self._complete(prompt, tokens, probabilities)
        except Refused as refusal:
            if _USED_UP.search(refusal.said):
                return Written("", [], cut=True)
            raise
        with expecting("a reply", self._url):
            choice = (answer["choices"] or [{"finish_reason": "content_filter"}])[0]
            written, ending = _written(choice), str(choice.get("finish_reason"))
        if ending.startswith("content_filter"):
            raise Filtered(f"{self._url} withheld a reply.", said=ending)
        if self._truncation.was_cut(prompt, _prompt_tokens(answer), self._count_prompt):
            raise TooLong(self._truncation.message)
        return written

    def embed(self, texts: Sequence[str]) -> Array:
        """Return a vector for each text, as [texts, width]."""
        url = f"{self._base}/embeddings"
        answer = self._post(url, {"input": list(texts)})
        if _prompt_tokens(answer) >= LEAST_CONTEXT:
            self._gives_counts = True
        with expecting("embeddings", url):
            items = sorted(answer["data"], key=lambda item: item.get("index") or 0)  # Some hosts give no index.
            return np.array([item["embedding"] for item in items], dtype=np.float32).reshape(len(texts), -1)

    def embeds_in_part(self, text: str) -> bool:
        """Tell whether the host cuts this text. A batch's count is a sum, so the text is sent again alone."""
        return self._gives_counts and self._truncation.was_cut(text, self._count_embedded(text), self._count_embedded)

    def _complete(self, prompt: str | Messages, tokens: int, probabilities: bool) -> Any:
        """Ask for a reply, and change the request for as long as the host's refusals suggest how."""
        while True:
            dialect = self._dialect
            try:
                return self._post(self._url, dialect.body(prompt, tokens, probabilities))
            except Refused as refusal:
                if _USED_UP.search(refusal.said):
                    raise
                if other := dialect.after(refusal, tokens):
                    if self._dialect is dialect:  # Otherwise another thread has learned more meanwhile.
                        self._dialect = other
                elif isinstance(refusal, TooLong) and tokens > max(self.count_tokens(str(prompt)), 2 * LEAST_TOKENS):
                    tokens //= 2  # The prompt and the reply share a window, and the longer of them gives way.
                else:
                    raise

    def _count_prompt(self, prompt: str | Messages) -> int:
        return self._count(self._url, self._dialect.body(prompt, LEAST_TOKENS, probabilities=False))

    def _count_embedded(self, text: str | Messages) -> int:
        return self._count(f"{self._base}/embeddings", {"input": [text]})

    def _count(self, url: str, body: dict[str, Any]) -> int:
        """Ask for the host's count of a request's tokens. It is 0 if the host refuses the request."""
        try:
            return _prompt_tokens(self._post(url, body))
        except Refused:
            return 0

    def _post(self, url: str, body: dict[str, Any]) -> Any:
        model = {"model": self._card["id"]} if self._card else {}
        return self.client.post(url, model | body)

    @cached_property
    def _card(self) -> dict[str, Any]:
        return model_card(self.client, self._base, self._served.model)


class Dialect(NamedTuple):
    """The fields of a request that a host takes, as far as its refusals have shown."""

    limit_field: str = "max_tokens"
    least_tokens: int = 1
    most_tokens: int = sys.maxsize
    temperature: bool = True
    system_message: bool = True
    alternatives: int = ALTERNATIVES[0]

    def body(self, prompt: str | Messages, tokens: int, probabilities: bool) -> dict[str, Any]:
        """Make the body of a request for at most `tokens` tokens, without the model's name."""
        body: dict[str, Any] = {self.limit_field: max(min(tokens, self.most_tokens), self.least_tokens)}
        if self.temperature:
            body["temperature"] = 0
        count = self.alternatives if probabilities else 0
        if isinstance(prompt, str):
            return body | {"prompt": prompt} | ({"logprobs": count} if count else {})
        if prompt[0]["role"] == "system" and not self.system_message:
            rule, first, *rest = prompt
            prompt = [first | {"content": f"{rule['content']}\n\n{first['content']}"}, *rest]
        return body | {"messages": prompt} | ({"logprobs": True, "top_logprobs": count} if count else {})

    def after(self, refusal: Refused, tokens: int) -> "Dialect | None":
        """Return the dialect without what the host names as the fault in a request for `tokens`.

        Return None if nothing is left to change.
        """
        if refusal.status not in (400, 403, 422) or isinstance(refusal, Filtered):
            return None
        half = min(tokens, self.most_tokens) // 2
        if half >= LEAST_TOKENS and _OVER_THE_CAP.search(refusal.said) and not _ABOUT_THE_PROMPT.search(refusal.said):
            return self._replace(most_tokens=half)
        if isinstance(refusal, TooLong):
            return None
        remedies = {
            r"max_completion_tokens": self._replace(limit_field="max_completion_tokens"),
            _LIMIT: self._replace(least_tokens=LEAST_TOKENS) if tokens < LEAST_TOKENS else self,
            r"temperature": self._replace(temperature=False),
            r"log.?prob": self.with_fewer_alternatives(),
            r"\bsystem\b|developer instruction|roles must alternate": self._replace(system_message=False),
        }
        suggested = (dialect for fault, dialect in remedies.items() if re.search(fault, refusal.said, re.I))
        return next((dialect for dialect in suggested if dialect != self), None)

    def with_fewer_alternatives(self) -> "Dialect":
        return self._replace(alternatives=next((count for count in ALTERNATIVES if count < self.alternatives), 0))


class TruncationCheck:
    """Notices that a host reads only a part of a long prompt, as Ollama does, from the tokens that it says it read.

    The host's tokenizer is unknown, so a low or round count can only raise a doubt. The prompt is then sent again with
    a longer beginning, and a host that counts no more tokens for that has dropped some. What that showed is remembered.
    """

    def __init__(self) -> None:
        self._least_share = 1.0  # the tokens for each piece of a prompt, below which a count is low
        self._highest = 0  # the highest count that is taken to be within the host's limit
        self._cut_counts: list[int] = []  # the counts of the prompts that proved to be cut

    def was_cut(self, prompt: str | Messages, counted: int, count: Callable[[str | Messages], int]) -> bool:
        """Tell whether the host cut this prompt, of which it `counted` so many tokens. `count` sends another."""
        if counted < LEAST_CONTEXT:
            return False
        if counted in self._cut_counts:
            return True
        share = counted / max(1, _pieces(prompt))
        is_low = share < self._least_share
        is_round = counted > self._highest and -counted % ROUND_CONTEXT <= ROUND_WITHIN
        if is_low or is_round:
            if (longer := count(_padded(prompt))) == counted:
                self._cut_counts.append(counted)
                return True
            self._highest = max(self._highest, longer - 1)  # The longer one may itself have met the limit.
        if is_low:
            self._least_share = share * LEEWAY
        self._highest = max(self._highest, counted)
        return False

    @property
    def message(self) -> str:
        """Explain the refusal of a prompt that the host still cuts when its text has been shortened to nothing."""
        count = self._cut_counts[-1]
        return (
            f"The server read only {count:,} tokens of a longer prompt, and dropped the instruction or the "
            "examples. Raise its context length (for Ollama, OLLAMA_CONTEXT_LENGTH or num_ctx), or give that length "
            "as window (--server-window)."
        )


def _prompt_tokens(answer: Any) -> int:
    """Read a host's count of a prompt's tokens, which is 0 if it gives none."""
    match answer:
        case {"usage": {"prompt_tokens": int(count)}}:
            return count
        case _:
            return 0


def _pieces(prompt: str | Messages) -> int:
    """Count the pieces of a prompt, each of which takes at least one token in most tokenizers."""
    texts = [prompt] if isinstance(prompt, str) else [f"{turn['role']}: {turn['content']}" for turn in prompt]
    return sum(len(_PIECE.findall(text)) for text in texts)


def _padded(prompt: str | Messages) -> str | Messages:
    """Lengthen a prompt's beginning. In a chat that is the user's first turn, since hosts keep the system's."""
    if isinstance(prompt, str):
        return PADDING + prompt
    first = next(turn for turn in prompt if turn["role"] != "system")
    return [turn | {"content": PADDING + turn["content"]} if turn is first else turn for turn in prompt]


def _written(choice: dict[str, Any]) -> Written:
    """Read one choice of a completion or a chat completion."""
    logprobs = choice.get("logprobs") or {}
    if "tokens" in logprobs:
        tokens = logprobs["tokens"] or []
        tops = logprobs.get("top_logprobs") or [None] * len(tokens)
        steps = [step_of(token, (top or {}).items()) for token, top in zip(tokens, tops, strict=True)]
    else:
        steps = steps_of(logprobs.get("content") or [])
    text = (choice.get("message") or {}).get("content") or choice.get("text") or ""
    if isinstance(text, list):  # The reply is in parts, of which thinking may be one.
        text = "".join(part["text"] for part in text if part["type"] == "text")
    return Written(text, steps, choice.get("finish_reason") == "length")
