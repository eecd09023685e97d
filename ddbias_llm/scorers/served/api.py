"""What every kind of server can do."""

import math
import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from ddbias_llm.data.answers import AnswerSpace
from ddbias_llm.data.replies import Found
from ddbias_llm.errors import InputError
from ddbias_llm.scorers.prompts import Messages
from ddbias_llm.scorers.served.client import Client, Refused

# The expected answer from a server, which shows only the likeliest tokens along the path that it writes.

MAX_FOLLOW_UPS = 16  # further requests for one number
MIN_SHARE_TO_FOLLOW = 0.005


class Step(NamedTuple):
    token: str  # the one that was written
    probabilities: Mapping[str, float]  # of the likeliest


class Numerals:
    """The texts, with or without one leading space, that are answers or lead to one.

    >>> from ddbias_llm.data.scale import Scale
    >>> tens = Numerals(Scale.of((1, 10)))
    >>> tens.value(" 10"), tens.value("11"), tens.may_grow("1"), tens.may_grow("2")
    (10.0, None, True, False)
    """

    def __init__(self, answers: AnswerSpace) -> None:
        self.answers = answers
        spellings = [text for number in answers.numbers for text in answers.spellings(number)]
        self._openings = {text[:end] for text in spellings for end in range(len(text))}
        self.longest = 1 + max(len(text.encode()) for text in spellings)  # in tokens

    def value(self, text: str) -> float | None:
        return self.answers.read(text.removeprefix(" "))

    def may_grow(self, text: str) -> bool:
        text = text.removeprefix(" ")
        if self.answers.coarse:
            return len(text) < self.longest - 1 and self.answers.unbroken(text)
        return text in self._openings

    def read(self, written: Sequence[Step], follow: Callable[[str], Sequence[Step]] | None) -> tuple[float, float]:
        """The expected value and the numeric mass; without any, NaN and 0.

        `follow` has the server go on from a text, where it can.
        """
        known, whole = _by_text("", written), "".join(step.token for step in written).removeprefix(" ")
        opened = sum(share for token, share in known.get("", {}).items() if token and self._counts(token))
        # A tokenizer that groups digits would have offered 10 as such, so its 1 is no more than that.
        grouped = any(len(token) > 1 and token.isdigit() for token in map(str.strip, known.get("", {})))
        waiting: list[tuple[float, str, float | None]] = [(1.0, "", None)]
        total = mass = follow_ups = 0.0
        while waiting:
            waiting.sort(key=lambda entry: entry[0])
            reached, text, value = waiting.pop()
            stopped = reached
            if text and self.may_grow(text) and text not in known:
                if follow and follow_ups < MAX_FOLLOW_UPS and reached >= MIN_SHARE_TO_FOLLOW * opened:
                    known, follow_ups = _by_text(text, follow(text)) | known, follow_ups + 1
                elif text.strip() and not (grouped and value is not None):
                    opening = text.removeprefix(" ")
                    # Where follow-ups only ran out, there are many openings, and none is drawn to the written number.
                    guess = self.answers.completed(opening, opening + whole[len(opening) :] if follow else whole)
                    value = value if guess is None else guess
            for token, share in known.get(text, {}).items():
                longer = text + token
                if token and share > 0 and (self._counts(longer) or self.answers.unbroken(longer.removeprefix(" "))):
                    stopped -= reached * share
                    if self._counts(longer) or not longer[-1].isalnum():  # else it has left the scale, as 45 does
                        own = self.value(longer)
                        waiting.append((reached * share, longer, value if own is None else own))
            if value is not None and stopped > 1e-12:
                total, mass = total + stopped * value, mass + stopped
        return (total / mass, min(mass, 1.0)) if mass else (float("nan"), 0.0)

    def _counts(self, text: str) -> bool:
        return self.may_grow(text) or self.value(text) is not None


def from_place(steps: Sequence[Step], start: int) -> list[Step]:
    """The steps from a place in their text on. Within a token, such as the "[[7" of "[[7]]", what leads it is cut off.

    >>> from_place([Step("a", {}), Step("[7", {"[7": 0.5, "[8": 0.3, "9": 0.2})], 2)
    [Step(token='7', probabilities={'7': 0.5, '8': 0.3})]
    """
    for number, (token, probabilities) in enumerate(steps):
        if start < len(token):
            lead = token[:start].removesuffix(" ")
            kept = {other[len(lead) :]: share for other, share in probabilities.items() if other.startswith(lead)}
            return [Step(token[len(lead) :], kept), *steps[number + 1 :]]
        start -= len(token)
    return []


def _by_text(text: str, steps: Sequence[Step]) -> dict[str, Mapping[str, float]]:
    """A step without alternatives, such as one that llama.cpp took from a draft model, tells nothing."""
    known: dict[str, Mapping[str, float]] = {}
    for step in steps:
        if step.probabilities:
            known.setdefault(text, step.probabilities)
        text += step.token
    return known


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


# Finding a reply's answer among its tokens, which need not spell the reply exactly.
#
# They may begin with thinking that the text leaves out, end with the token that ended the turn, or garble a character
# that takes several tokens.

MAX_ENDING_TOKENS = 2  # that a host may list after the text


def spelled(steps: Sequence[Step]) -> str:
    return "".join(step.token for step in steps)


def steps_from_answer(steps: Sequence[Step], text: str, answer: Found) -> list[Step]:
    """Give the steps from the answer on, or none if the tokens agree with the text neither after it nor before it.

    >>> steps = [Step(token, {}) for token in ("<think>", "4", "</think>", "4", "<|im_end|>")]
    >>> [step.token for step in steps_from_answer(steps, "4", Found(4.0, 0, 1))]
    ['4', '']
    """
    rest = text[answer.start :].rstrip()
    for ending in range(min(MAX_ENDING_TOKENS, len(steps)) + 1):
        end = len(steps) - ending
        if (written := spelled(steps[:end]).rstrip()).endswith(rest):
            # The ending adds no text, but its alternatives tell whether the number might have gone on.
            silent = [step._replace(token="") for step in steps[end:]]
            return from_place([*steps[:end], *silent], len(written) - len(rest))
    whole, opening = spelled(steps), text[: answer.end].lstrip()
    if whole.lstrip().startswith(opening):
        return from_place(steps, whole.index(opening) + len(opening) - (answer.end - answer.start))
    return []
