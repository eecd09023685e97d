"""What every kind of server can do."""

import math
import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from ddbias_llm.errors import InputError
from ddbias_llm.models.prompts.wording import Messages
from ddbias_llm.models.served.client import Client, Refused
from ddbias_llm.models.served.numerals import Step

BYTES_PER_TOKEN = 3  # where a server does not count tokens: few for English, about right for Chinese
DEFAULT_WINDOW = 4096

_ENDPOINT = re.compile(r"(.*?)(/chat/completions|/completions|/completion|/embeddings)?/*")


class Written(NamedTuple):
    text: str
    steps: Sequence[Step]  # none where the server gives no probabilities
    cut: bool  # whether it ran out of tokens

    @property
    def has_probabilities(self) -> bool:
        return any(step.probabilities for step in self.steps)


class Api(ABC):
    client: Client
    chat = False  # whether a prompt is a list of messages

    @property
    @abstractmethod
    def context(self) -> int | None:
        """The tokens that a prompt and its reply may have together, if the server tells."""

    @abstractmethod
    def write(self, prompt: str | Messages, tokens: int, probabilities: bool) -> Written: ...

    def count_tokens(self, text: str) -> int:
        return math.ceil(len(text.encode()) / BYTES_PER_TOKEN)


def split_url(url: str) -> tuple[str, str]:
    """Into the base and the endpoint, if it names one. The client adds the query."""
    match = _ENDPOINT.fullmatch(url.partition("?")[0])
    assert match
    return match[1], match[2] or ""


def model_card(client: Client, base: str, name: str | None) -> dict[str, Any]:
    """Find the model's entry in the server's list, which not every server has. Without a name it is the only one."""
    cards = {}
    with suppress(Refused, KeyError, TypeError):
        cards = {card["id"]: card for card in client.call(f"{base}/models")["data"]}
    if not name and len(cards) > 1:
        raise InputError(f"{base} lists {len(cards)} models {list(cards)[:8]}; name one as model (--model).")
    return cards.get(name, {"id": name}) if name else next(iter(cards.values()), {})


@contextmanager
def expecting(what: str, url: str) -> Iterator[None]:
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"{url} did not give {what}; check the URL, the model and api (--server-api).") from error


def steps_of(content: Iterable[dict[str, Any]]) -> list[Step]:
    """From the chat form of log-probabilities, which llama.cpp uses everywhere."""
    return [
        step_of(at["token"], ((top["token"], top["logprob"]) for top in at.get("top_logprobs") or [])) for at in content
    ]


def step_of(token: str, alternatives: Iterable[tuple[str, float | None]]) -> Step:
    probabilities: dict[str, float] = defaultdict(float)  # two tokens may be spelled alike
    for other, logprob in alternatives:
        probabilities[other] += 0 if logprob is None else math.exp(min(logprob, 0))
    return Step(token, probabilities)
