"""Reading a number from a server, which shows only the likeliest tokens along the path that it writes.

As with a local model, a continuation counts as the longest legal number that it starts with.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ddbias_llm.data.answers import AnswerSpace
from ddbias_llm.data.scale import NUMBER

MAX_FOLLOW_UPS = 16  # further requests for one number
MIN_SHARE_TO_FOLLOW = 0.005

_OPENING = re.compile(r"-?([1-9][\d,]*|0)?(\.\d*)?", re.ASCII)


class Step(NamedTuple):
    token: str  # the one that was written
    probabilities: Mapping[str, float]  # of the likeliest


class Numerals:
    """The texts, with or without one leading space, that are a scale's numbers or lead to one.

    >>> from ddbias_llm.data.scale import Scale
    >>> tens = Numerals(Scale.of((1, 10)))
    >>> tens.value(" 10"), tens.value("11"), tens.may_grow("1"), tens.may_grow("2")
    (10.0, None, True, False)
    """

    def __init__(self, answers: AnswerSpace) -> None:
        self.answers = answers
        spellings = [text for number in answers.numbers for text in answers.spellings(number)]
        self._openings = {text[:end] for text in spellings for end in range(len(text))}
        self.longest = 1 + max(map(len, spellings))

    def value(self, text: str) -> float | None:
        return self.answers.read(text.removeprefix(" "))

    def may_grow(self, text: str) -> bool:
        text = text.removeprefix(" ")
        if self.answers.coarse:
            return len(text) < self.longest - 1 and bool(_OPENING.fullmatch(text))
        return text in self._openings

    def leads_on(self, text: str) -> bool:
        return self.may_grow(text) or self.value(text) is not None

    def read(self, written: Sequence[Step], follow: Callable[[str], Sequence[Step]] | None) -> tuple[float, float]:
        """The expected value and the numeric mass. `follow` has the server go on from a text, where it can."""
        known = _by_text("", written)
        opened = sum(share for token, share in known.get("", {}).items() if token and self.leads_on(token))
        waiting: list[tuple[float, str, float | None]] = [(1.0, "", None)]
        total = mass = follow_ups = 0.0
        while waiting:
            waiting.sort(key=lambda entry: entry[0])
            reached, text, value = waiting.pop()
            stopped = reached
            if self.may_grow(text) and text not in known:
                if text and follow and follow_ups < MAX_FOLLOW_UPS and reached >= MIN_SHARE_TO_FOLLOW * opened:
                    known, follow_ups = _by_text(text, follow(text)) | known, follow_ups + 1
                elif (guess := self._completed(text, written)) is not None:
                    value = guess
            for token, share in known.get(text, {}).items() if self.may_grow(text) else ():
                if token and share > 0 and self.leads_on(text + token):
                    longer = self.value(text + token)
                    waiting.append((reached * share, text + token, value if longer is None else longer))
                    stopped -= reached * share
            if value is not None and stopped > 0:
                total, mass = total + stopped * value, mass + stopped
        return (total / mass, min(mass, 1.0)) if mass else ((self.answers.low + self.answers.high) / 2, 0.0)

    def _completed(self, text: str, written: Sequence[Step]) -> float | None:
        """An opening that is not followed goes on as the written number did: beside "85", a "7" stands for 75."""
        number, text = NUMBER.match("".join(step.token for step in written).removeprefix(" ")), text.removeprefix(" ")
        whole = text + (number[0][len(text) :] if number and text else "")
        values = (self.value(whole[:end]) for end in range(len(whole), len(text) - 1, -1))
        return next((value for value in values if value is not None), None)


def _by_text(text: str, steps: Sequence[Step]) -> dict[str, Mapping[str, float]]:
    known: dict[str, Mapping[str, float]] = {}
    for step in steps:
        known.setdefault(text, step.probabilities)
        text += step.token
    return known
