"""Which text of a pair the words of its choices stand for, such as "model_a" or "tie"."""

import re
import shlex

from ddbias_llm.data.answers import Choices
from ddbias_llm.errors import InputError

# The words by which a choice shows what it says of a pair: -1 for the first text, 0 for a tie and 1 for the second.
SIDE_WORDS = {
    -1: re.compile(r"\b(a|first|left)\b|[a-z] ?1$"),
    0: re.compile(r"\b(tied?|draw|equal|same|both|neither)\b|^a ?= ?b$"),
    1: re.compile(r"\b(b|second|right)\b|[a-z] ?2$"),
}


def check_sides(choices: Choices, has_values: bool, for_buttons: bool = False) -> None:
    """Refuse a pair's choices whose words contradict their order. Buttons also need to know what each word means."""
    middle = (choices.low + choices.high) / 2
    places = {word: (value > middle) - (value < middle) for word, value in choices.values}
    named = {word: side for word in places if (side := _side_named(word)) is not None}
    if has_values:  # They say which side is which, so only a tie can be out of place.
        named = {word: side for word, side in named.items() if not side}
    misplaced = [word for word, side in named.items() if side != places[word]]
    is_plain = has_values or len(places) == 2 or 0 in named.values() or len(named) >= len(places) // 2 * 2
    if (is_plain or not for_buttons) and not misplaced:
        return
    meanings = {-1: "the first text wins", 0: "a tie", 1: "the second text wins"}
    problem = "The page cannot tell which of the --choices stand for which text."
    if misplaced:
        problem = f"In this order of --choices, {misplaced[0]!r} would stand for {meanings[places[misplaced[0]]]!r}."
    sides = {word: _side_named(word) or 0 for word in places}
    example = ",".join(f"{word}={(side + 1) / 2:g}" for word, side in sides.items())
    if not {-1, 1} <= set(sides.values()):
        example = "A=0,tie=0.5,B=1"
    raise InputError(
        f"{problem} Give each its value, from 0 where the first text wins to 1 where the second does, as in "
        f"--choices {shlex.quote(example)}."
    )


def _side_named(choice: str) -> int | None:
    """Return the side that a choice's words name, if they name just one.

    >>> [_side_named(choice) for choice in ("model_a", "tie (bothbad)", "A=B", "Response 2", "A>B", "good")]
    [-1, 0, 0, 1, None, None]
    """
    sides = [side for side, words in SIDE_WORDS.items() if words.search(choice.casefold().replace("_", " "))]
    return 0 if 0 in sides else sides[0] if len(sides) == 1 else None
