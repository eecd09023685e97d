"""The table of words for each finding's code, and what the topics' words share."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ddbias_llm.auditing.findings import Finding
from ddbias_llm.auditing.render.wording import Wording

NAMED_SYSTEMS = 3
EXACT_DECIMALS = 9  # Beyond these, a number differs only by rounding.

Estimate = tuple[float, float, float]  # a value, and the ends of its interval
Words = str | Callable[..., str]  # a text into which the facts are filled, or a function of the wording and the facts

WORDS: dict[str, Words] = {}


def register(words: Mapping[str, Words]) -> None:
    """Add the words for some codes."""
    WORDS.update(words)


def say(finding: Finding, wording: Wording) -> str:
    """Put a finding into words."""
    words = WORDS[finding.code]
    return words.format(**finding.facts) if isinstance(words, str) else words(wording, **finding.facts)


def listed(names: Sequence[Any], conjunction: str = "and") -> str:
    """List the first few names.

    >>> listed(["a"]), listed(["a", "b", "c"]), listed(list("abcde"))
    ('a', 'a, b and c', 'a, b, c and 2 more')
    """
    shown = [str(name) for name in names[:NAMED_SYSTEMS]]
    if len(names) > NAMED_SYSTEMS:
        shown.append(f"{len(names) - NAMED_SYSTEMS} more")
    *earlier, last = shown
    return f"{', '.join(earlier)} {conjunction} {last}" if earlier else last


def percent(share: float) -> str:
    """Show a share as a whole percentage, which is 0% or 100% only if the share is.

    >>> percent(0.5), percent(0.999), percent(1.0)
    ('50%', '99%', '100%')
    """
    is_between = 0 < round(share, EXACT_DECIMALS) < 1
    return f"{min(max(share, 0.01), 0.99) if is_between else share:z.0%}"
