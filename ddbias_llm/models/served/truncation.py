"""Noticing that a host reads only a part of a long prompt, as Ollama does, from the tokens that it says it read.

Its tokenizer is unknown, so a count can only raise a doubt. The prompt is then sent again with a longer beginning,
and a host that counts no more tokens for that has dropped some.
"""

import re
from collections.abc import Callable
from typing import Any

from ddbias_llm.models.prompts.wording import Messages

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
