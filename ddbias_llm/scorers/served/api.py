"""What every kind of server can do, and how an expected answer is read from the tokens that it writes.

A server shows only the likeliest tokens at each step of the one reply that it writes. `steps_from_answer` finds the
answer among those steps, and `AnswerWeigher` weighs the alternatives there.
"""

import math
import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np

from ddbias_llm.data.answers import AnswerSpace
from ddbias_llm.data.chats import Messages
from ddbias_llm.data.replies import Found
from ddbias_llm.errors import InputError
from ddbias_llm.scorers.backend import Reading
from ddbias_llm.scorers.served.client import Client, Refused

BYTES_PER_TOKEN = 3  # This stands in where a server counts no tokens. It is few for English, and right for Chinese.
DEFAULT_WINDOW = 4096
MAX_FOLLOW_UPS = 16  # further requests for one answer
MIN_SHARE_TO_FOLLOW = 0.005  # An opening with less of the answers' probability is not worth a request.
NEGLIGIBLE = 1e-12  # A smaller probability is what rounding left over.
MAX_ENDING_TOKENS = 2  # A host may list so many tokens after the text, such as the one that ended the turn.

_ENDPOINT = re.compile(r"(.*?)(/chat/completions|/completions|/completion|/embeddings)?/*")


class Step(NamedTuple):
    """A token that a server wrote, and the probabilities of the likeliest tokens at its place."""

    token: str
    probabilities: Mapping[str, float]


class Written(NamedTuple):
    """A server's reply."""

    text: str
    steps: Sequence[Step]  # none where the server gives no probabilities
    cut: bool  # whether it ran out of tokens

    @property
    def has_probabilities(self) -> bool:
        return any(step.probabilities for step in self.steps)


class Api(ABC):
    """One of the interfaces through which a server is asked."""

    client: Client
    chat = False  # whether a prompt is a list of messages

    @property
    @abstractmethod
    def context(self) -> int | None:
        """How many tokens a prompt and its reply may have together, if the server tells."""

    @abstractmethod
    def write(self, prompt: str | Messages, tokens: int, probabilities: bool) -> Written:
        """Have the server write at most `tokens` tokens, each its likeliest, with their `probabilities` if asked."""

    def count_tokens(self, text: str) -> int:
        """Count a text's tokens, or estimate their number where the server cannot count them."""
        return math.ceil(len(text.encode()) / BYTES_PER_TOKEN)


def split_url(url: str) -> tuple[str, str]:
    """Split a URL into its base and its endpoint, which may be empty. The query is left out, as the client adds it."""
    match = _ENDPOINT.fullmatch(url.partition("?")[0])
    assert match
    return match[1], match[2] or ""


def model_card(client: Client, base: str, name: str | None) -> dict[str, Any]:
    """Find the model's entry in the server's list, which not every server has. Without a name it is the only one."""
    cards = {}
    with suppress(Refused, KeyError, TypeError):
        cards = {card["id"]: card for card in client.look_up(f"{base}/models")["data"]}
    if name:
        return cards.get(name, {"id": name})
    if len(cards) > 1:
        raise InputError(f"{base} lists {len(cards)} models {list(cards)[:8]}; name one as model (--model).")
    return next(iter(cards.values()), {})


@contextmanager
def expecting(what: str, url: str) -> Iterator[None]:
    """Turn a failure to read a server's JSON into a message that says `what` was expected."""
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"{url} did not give {what}; check the URL, the model and api (--server-api).") from error


def steps_of(content: Iterable[dict[str, Any]]) -> list[Step]:
    """Read log-probabilities in the form of OpenAI's chat, which llama.cpp uses everywhere."""
    return [
        step_of(place["token"], ((top["token"], top["logprob"]) for top in place.get("top_logprobs") or []))
        for place in content
    ]


def step_of(token: str, alternatives: Iterable[tuple[str, float | None]]) -> Step:
    """Make a step from the alternatives' log-probabilities. Those of tokens that are spelled alike are added up."""
    probabilities: dict[str, float] = defaultdict(float)
    for other, logprob in alternatives:
        probabilities[other] += 0 if logprob is None else math.exp(min(logprob, 0))
    return Step(token, probabilities)


def spelled(steps: Sequence[Step]) -> str:
    """Join the tokens that were written."""
    return "".join(step.token for step in steps)


def steps_from_answer(steps: Sequence[Step], text: str, answer: Found) -> list[Step]:
    """Give the steps from the answer on, or none if the tokens agree with the text neither after it nor before it.

    The tokens need not spell the reply exactly. They may begin with thinking that the text leaves out, end with the
    token that ended the turn, or garble a character that takes several tokens.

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
            return _steps_from([*steps[:end], *silent], len(written) - len(rest))
    whole, opening = spelled(steps), text[: answer.end].lstrip()
    if whole.lstrip().startswith(opening):
        return _steps_from(steps, whole.index(opening) + len(opening) - (answer.end - answer.start))
    return []


def _steps_from(steps: Sequence[Step], start: int) -> list[Step]:
    """Give the steps from a place in their text on. If that is within a token, the token's beginning is cut off.

    >>> _steps_from([Step("a", {}), Step("[7", {"[7": 0.5, "[8": 0.3, "9": 0.2})], 2)
    [Step(token='7', probabilities={'7': 0.5, '8': 0.3})]
    """
    for number, (token, probabilities) in enumerate(steps):
        if start < len(token):
            lead = token[:start].removesuffix(" ")
            kept = {other[len(lead) :]: share for other, share in probabilities.items() if other.startswith(lead)}
            return [Step(token[len(lead) :], kept), *steps[number + 1 :]]
        start -= len(token)
    return []


class _Opening(NamedTuple):
    """A text with which the answer may begin."""

    probability: float
    text: str
    value: float | None  # of the longest answer with which the text starts


class AnswerWeigher:
    """Computes the expected answer from the alternatives that a server shows. A text may have one leading space.

    >>> from ddbias_llm.data.answers import Scale
    >>> tens = AnswerWeigher(Scale.of((1, 10)))
    >>> tens.value(" 10"), tens.value("11"), tens.may_grow("1"), tens.may_grow("2")
    (10.0, None, True, False)
    """

    def __init__(self, answers: AnswerSpace) -> None:
        self.answers = answers
        spellings = [text for number in answers.numbers for text in answers.spellings(number)]
        self.longest = 1 + max(len(text.encode()) for text in spellings)  # the most tokens that an answer can take

    def value(self, text: str) -> float | None:
        """Return the value of a text that is an answer, or else None."""
        return self.answers.read(text.removeprefix(" "))

    def may_grow(self, text: str) -> bool:
        """Tell whether a longer answer may begin with this text."""
        text = text.removeprefix(" ")
        if self.answers.coarse:
            return len(text) < self.longest - 1 and self.answers.unbroken(text)
        return self.answers.begins(text)

    def read(self, written: Sequence[Step], follow: Callable[[str], Sequence[Step]] | None) -> Reading:
        """Weigh the answers that the steps show. Without any, the value is NaN and the mass 0.

        Openings are taken up in order of probability. Where one may grow and the server did not write it, `follow`
        has the server go on from there. If that is not possible or not worth a request, its ending is guessed.
        """
        next_tokens = _next_tokens("", written)
        first = next_tokens.get("", {})
        first_mass = sum(share for token, share in first.items() if token and self._leads_to_answer(token))
        # A tokenizer that groups digits would have offered 10 as one token, so its 1 is no more than 1.
        groups_digits = any(len(token) > 1 and token.isdigit() for token in map(str.strip, first))
        waiting = [_Opening(1.0, "", None)]
        chances: dict[float, float] = defaultdict(float)
        follow_ups = 0
        while waiting:
            waiting.sort(key=lambda opening: opening.probability)
            reached, text, value = waiting.pop()
            values = [] if value is None else [value]
            if text and self.may_grow(text) and text not in next_tokens:
                if follow and follow_ups < MAX_FOLLOW_UPS and reached >= MIN_SHARE_TO_FOLLOW * first_mass:
                    next_tokens = _next_tokens(text, follow(text)) | next_tokens
                    follow_ups += 1
                elif text.strip() and not (groups_digits and value is not None):
                    values = self._guess_ending(text, written, can_follow=follow is not None) or values
            longer, goes_on = self._continuations(_Opening(reached, text, value), next_tokens.get(text, {}))
            waiting += longer
            if reached - goes_on > NEGLIGIBLE:
                for one in values:
                    chances[one] += (reached - goes_on) / len(values)
        return self._summarise(chances)

    def _continuations(self, opening: _Opening, alternatives: Mapping[str, float]) -> tuple[list[_Opening], float]:
        """Return the longer openings to which the next token leads, and the probability that the text goes on at all.

        A text that goes on may also leave the scale, as 45 does on a scale to 10, and is then no answer.
        """
        longer, goes_on = [], 0.0
        for token, share in alternatives.items():
            text = opening.text + token
            leads_to_answer = self._leads_to_answer(text)
            if not (token and share > 0 and (leads_to_answer or self.answers.unbroken(text.removeprefix(" ")))):
                continue
            goes_on += opening.probability * share
            if leads_to_answer or not text[-1].isalnum():
                value = self.value(text)
                longer.append(_Opening(opening.probability * share, text, opening.value if value is None else value))
        return longer, goes_on

    def _guess_ending(self, text: str, written: Sequence[Step], can_follow: bool) -> list[float]:
        """Guess the answers that an opening would become, from the scale and the answer that was written."""
        opening, whole = text.removeprefix(" "), spelled(written).removeprefix(" ")
        if can_follow:  # The follow-ups ran out, so there are many openings, and none is drawn to the written number.
            whole = opening + whole[len(opening) :]
        return self.answers.completed(opening, whole)

    def _summarise(self, chances: Mapping[float, float]) -> Reading:
        """Make a reading from each value's probability. It has a distribution if all are among the `numbers`."""
        mass = sum(chances.values())
        if not mass:
            return Reading(mass=0.0)
        expected = sum(value * chance for value, chance in chances.items()) / mass
        probabilities = None
        if not self.answers.coarse and chances.keys() <= set(self.answers.numbers):
            probabilities = np.array([chances.get(number, 0.0) for number in self.answers.numbers]) / mass
        return Reading(expected, min(mass, 1.0), probabilities=probabilities)

    def _leads_to_answer(self, text: str) -> bool:
        return self.may_grow(text) or self.value(text) is not None


def _next_tokens(text: str, steps: Sequence[Step]) -> dict[str, Mapping[str, float]]:
    """Map each text that the steps pass through, starting from `text`, to the probabilities of the next token.

    A step without alternatives, such as one that llama.cpp took from a draft model, is left out.
    """
    known: dict[str, Mapping[str, float]] = {}
    for step in steps:
        if step.probabilities:
            known.setdefault(text, step.probabilities)
        text += step.token
    return known
