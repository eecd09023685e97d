"""The words and the forms of numbers that depend on a sheet's layout and on its scale."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ddbias_llm.findings import Finding
from ddbias_llm.labels.columns import Answers, Layout, Matches, Pairs
from ddbias_llm.report.page import decimal_places


@dataclass(frozen=True)
class Wording:
    """The wording for single answers. Those for the other layouts change what they must."""

    places: int  # decimal ones, that suit the labels' range

    row: ClassVar = "row"
    compared: ClassVar = "answers that differ"  # between two systems
    quantity: ClassVar = "mean"  # a system's figure
    overrates: ClassVar = "is too generous"  # what the judge does where its score lies above the label
    high_score: ClassVar = ""  # what that means, if it needs saying
    share_of_yes: ClassVar = "A mean is the share of rows with the higher of the two labels, such as “yes”."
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
        return f"{value:{sign}z.{self.places}f}"

    def fine_number(self, value: float) -> str:
        """Show a number with one more place, for differences that are often small."""
        return f"{value:z.{self.places + 1}f}"

    def figure(self, value: float, separator: str = "") -> str:
        """Show a system's figure, with a `separator` of thousands."""
        return f"{value:z{separator}.{self.places}f}"

    def grouped_figure(self, value: float) -> str:
        return self.figure(value, ",")

    def width(self, value: float) -> str:
        """Show the width of the interval on a system's figure."""
        return self.figure(value, ",")

    def tick(self, value: float, sign: str = "") -> str:
        """Show a round number on an axis. Zero gets no sign."""
        return f"{value:{sign if value else ''}z,.10g}"

    def signed_tick(self, value: float) -> str:
        return self.tick(value, "+")

    def figure_tick(self, value: float) -> str:
        return self.tick(value)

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

    def figure(self, value: float, separator: str = "") -> str:
        return f"{value:.0%}"

    def width(self, value: float) -> str:
        return f"{100 * value:.0f} points"

    def figure_tick(self, value: float) -> str:
        return f"{self.tick(100 * value)}%"


WORDINGS: dict[type[Layout], type[Wording]] = {Answers: Wording, Pairs: PairWording, Matches: MatchWording}


def wording_for(layout: Layout, label_range: tuple[float, float]) -> Wording:
    return WORDINGS[type(layout)](decimal_places(label_range))


# The table of words for each finding's code, and what the topics' words share.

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
