"""The words and the forms of numbers that depend on a sheet's layout and on its scale."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ddbias_llm.auditing.layouts import Answers, Layout, Matches, Pairs
from ddbias_llm.evaluation.pages import decimal_places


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
