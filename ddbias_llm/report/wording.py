"""How numbers and lists are shown, and the words that depend on a sheet's layout."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

if TYPE_CHECKING:
    from ddbias_llm.labels.columns import Layout

NAMES_LISTED = 3
EXACT_DECIMALS = 9  # Beyond these, a number differs only by rounding.

Show = Callable[[float], str]  # It turns a number into text.


@dataclass(frozen=True)
class Wording:
    """The wording for single answers. Those for the other layouts change what they must."""

    places: int  # decimal ones, that suit the labels' range
    words: Mapping[float, str] = field(default_factory=dict)  # for the values that have one, such as "pass" for 1

    row: ClassVar = "row"
    compared: ClassVar = "answers that differ"  # between two systems
    quantity: ClassVar = "mean"  # a system's figure
    overrates: ClassVar = "is too generous"  # what the judge does where its score lies above the label
    high_score: ClassVar = ""  # what that means, if it needs saying
    share_of_yes: ClassVar = "A mean is the share of rows that are labelled “{}”."
    only_question: ClassVar = "How good are the answers?"  # that a sheet without systems answers
    right_when_high: ClassVar = "Passes what should pass"
    right_when_low: ClassVar = "Fails what should fail"
    about_quantity: ClassVar = ""
    about_estimates: ClassVar = (
        "A mean starts from the judge's, and moves as far as the labels show that it should. Labelled answers count "
        "as they are, and a statistical model of the judge's errors fills in the others."
    )
    about_counts: ClassVar = ""
    whole_columns: ClassVar[tuple[str, ...]] = ()  # of the table of means, that are shown without decimals
    # The ends of a plot's axis for a trait of style.
    style_ends: ClassVar = ("low", "high")

    @property
    def figure_places(self) -> int:
        """The decimal places of a system's figure in a table."""
        return self.places

    @property
    def width_places(self) -> int:
        """The decimal places to which `width` shows a number."""
        return self.places

    def number(self, value: float, sign: str = "") -> str:
        """Show a number in the labels' units."""
        return fixed(value, self.places, sign)

    def word(self, value: float) -> str | None:
        return self.words.get(round(value, EXACT_DECIMALS))

    def answer(self, value: float) -> str:
        """Show a score or a label by its word, or else as a number with the words on either side of it.

        >>> [Wording(2, {0: "fail", 1: "pass"}).answer(value) for value in (1, 0.25)]
        ['pass', '0.25 (between fail and pass)']
        """
        if word := self.word(value):
            return word
        below, above = [one for one in self.words if one < value], [one for one in self.words if one > value]
        if not (below and above):
            return self.number(value)
        return f"{self.number(value)} (between {self.words[max(below)]} and {self.words[min(above)]})"

    def fine_number(self, value: float) -> str:
        """Show a number with one more place, for differences that are often small."""
        return fixed(value, self.places + 1)

    def figure(self, value: float) -> str:
        """Show a system's figure."""
        return self.number(value)

    def width(self, value: float) -> str:
        """Show a difference between systems' figures, or the width of the interval on one."""
        return self.number(value)

    def figure_tick(self, value: float) -> str:
        return tick(value)

    def length_ends(self, log_lengths: np.ndarray) -> list[str]:
        """Name the ends of a plot's axis for the texts' length."""
        return [f"{np.expm1(end):,.0f} characters" for end in log_lengths]


class PairWording(Wording):
    row = "pair"
    compared = "pairs between them"
    overrates = "favours the second answer too much"
    high_score = "; a high score favours the second answer"
    share_of_yes = ""
    right_when_high = "Picks the second when it is better"
    right_when_low = "Picks the first when it is better"
    only_question = "How often does the second answer win?"
    style_ends = ("more in the first", "more in the second")

    def length_ends(self, log_lengths: np.ndarray) -> list[str]:
        return ["first is longer", "second is longer"]


class MatchWording(PairWording):
    """A win rate is shown as a whole percentage, and as a share with one more place in a printed table."""

    quantity = "win rate"
    whole_columns = ("rating", "rating_lower", "rating_upper")
    about_quantity = (
        "A win rate is against every other system equally. A rating that is 400 higher means odds of ten to one."
    )
    about_estimates = (
        "Each system gets a Bradley-Terry rating on the Elo scale, whose mean is 1,000, and its win rate follows from "
        "the ratings. They start from the judge's votes, and move as far as the labels show that they should."
    )
    about_counts = ", and a pair counts for both of its systems"

    @property
    def figure_places(self) -> int:
        return self.places + 1

    @property
    def width_places(self) -> int:
        return 2

    def figure(self, value: float) -> str:
        return f"{value:.0%}"

    def width(self, value: float) -> str:
        return f"{100 * value:.0f} points"

    def figure_tick(self, value: float) -> str:
        return f"{tick(100 * value)}%"


def wording_for(
    layout: "Layout", label_range: tuple[float, float], choices: Sequence[tuple[str, float]] = ()
) -> Wording:
    """Choose the wording for single answers, for pairs, or for pairs whose systems are rated against each other."""
    places, (low, high) = decimal_places(label_range), label_range
    words = {
        round(value, EXACT_DECIMALS): " or ".join(word for word, its_value in choices if its_value == value)
        for _, value in choices
    }
    if not layout.has_position:
        return Wording(places, words)
    words = words or {low: "first wins", (low + high) / 2: "tie", high: "second wins"}
    return PairWording(places, words) if layout.systems_have_scores else MatchWording(places, words)


def decimal_places(label_range: tuple[float, float]) -> int:
    """Return the decimal places that show a hundredth of the range.

    >>> decimal_places((1, 5)), decimal_places((0, 100))
    (2, 0)
    """
    low, high = label_range
    return max(0, 2 - math.floor(math.log10(high - low)))


def fixed(value: float, places: int, sign: str = "") -> str:
    return f"{value:{sign}z,.{places}f}"


def tick(value: float, sign: str = "") -> str:
    """Show a round number on an axis. Zero gets no sign."""
    return f"{value:{sign if value else ''}z,.10g}"


def percent(share: float) -> str:
    """Show a share as a whole percentage, which is 0% or 100% only if the share is.

    >>> percent(0.5), percent(0.999), percent(1.0)
    ('50%', '99%', '100%')
    """
    is_between = 0 < round(share, EXACT_DECIMALS) < 1
    return f"{min(max(share, 0.01), 0.99) if is_between else share:z.0%}"


def confidence(level: float) -> str:
    """Show an interval's level, such as "90%" or "97.5%"."""
    return f"{100 * level:.4g}%"


def with_interval(show: Show, value: float, lower: float, upper: float) -> str:
    return f"{show(value)} ({show(lower)} to {show(upper)})"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(names: Sequence[Any]) -> str:
    """List the first few names.

    >>> listed(["a"]), listed(["a", "b", "c"]), listed(list("abcde"))
    ('a', 'a, b and c', 'a, b, c and 2 more')
    """
    shown = [str(name) for name in names[:NAMES_LISTED]]
    if len(names) > NAMES_LISTED:
        shown.append(f"{len(names) - NAMES_LISTED} more")
    *earlier, last = shown
    return f"{', '.join(earlier)} and {last}" if earlier else last


def upper_first(text: str) -> str:
    return text[:1].upper() + text[1:]
