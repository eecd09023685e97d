"""Simulated labels of awkward shapes. Each shape draws a first pass, and labels whose expected value it is."""

from collections.abc import Callable
from functools import cache
from importlib.resources import files
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.random import Generator

from ddbias_llm.correction.model import Censored
from ddbias_llm.learner import Array

Draw = Callable[[Generator, int], tuple[Array, Array]]

WORDS_IN_A_TEXT = (5, 60)


class Shape(NamedTuple):
    scale: tuple[float, float]
    draw: Draw  # It returns the first pass and the labels of so many rows.


def bell(rng: Generator, rows: int) -> tuple[Array, Array]:
    """Normal noise, far from either end."""
    first_pass = rng.uniform(30, 70, rows)
    return first_pass, first_pass + rng.normal(0, 6, rows).clip(-30, 30)


def cut_off_at_zero(rng: Generator, rows: int) -> tuple[Array, Array]:
    """A normal number that is cut off at the ends, so that a third of the labels are 0."""
    latent, noise = rng.normal(13, 15, rows), 25
    return Censored(0, 100).expected(latent, noise), rng.normal(latent, noise).clip(0, 100)


def often_zero(rng: Generator, rows: int) -> tuple[Array, Array]:
    """A third of the labels are 0, and the others are spread around a mean of their own."""
    chance, share = rng.beta(6, 3, rows), rng.beta(5, 7, rows)
    labels = 100 * (rng.random(rows) < chance) * rng.beta(4 * share, 4 * (1 - share))
    return 100 * chance * share, labels


def mostly_five(rng: Generator, rows: int) -> tuple[Array, Array]:
    """Whole stars, of which three in five are the top one."""
    share = rng.beta(6, 1, rows)
    return 1 + 4 * share, 1.0 + rng.binomial(4, share)


def long_tail(rng: Generator, rows: int) -> tuple[Array, Array]:
    """Log-normal amounts, like prices, in the lowest part of a wide scale."""
    first_pass, log_noise = rng.lognormal(4, 0.5, rows), 0.7
    return first_pass, first_pass * rng.lognormal(-(log_noise**2) / 2, log_noise, rows)


def counts(rng: Generator, rows: int) -> tuple[Array, Array]:
    """Poisson counts, like a day's demand."""
    first_pass = rng.gamma(2, 1.5, rows)
    return first_pass, 1.0 * rng.poisson(first_pass)


def three_grades(rng: Generator, rows: int) -> tuple[Array, Array]:
    """Labels of 1, 2 or 3."""
    share = rng.beta(2, 2, rows)
    return 1 + 2 * share, 1.0 + rng.binomial(2, share)


def whole_scores(rng: Generator, rows: int) -> tuple[Array, Array]:
    """The first pass is a whole star too, and mostly equals the label. Any correction adds to the absolute error."""
    first_pass = 1.0 * rng.integers(1, 6, rows)
    slips = rng.choice([-1, 0, 1], rows, p=[0.2, 0.6, 0.2])
    at_an_end = np.isin(first_pass, (1, 5))
    return first_pass, first_pass + np.where(at_an_end, 0, slips)


def half_stars(rng: Generator, rows: int) -> tuple[Array, Array]:
    """Half stars, nearly all from 3 to 4.5."""
    share = rng.beta(8, 6, rows)
    return 2.5 + 2 * share, 2.5 + rng.binomial(4, share) / 2


def yes_or_no(a: float, b: float) -> Draw:
    """Labels of 0 or 1, whose probabilities follow the beta distribution with these two parameters."""

    def draw(rng: Generator, rows: int) -> tuple[Array, Array]:
        chance = rng.beta(a, b, rows)
        return chance, 1.0 * (rng.random(rows) < chance)

    return draw


def yes_or_no_judge(rng: Generator, rows: int) -> tuple[Array, Array]:
    """Labels of 0 or 1, and a first pass that is only ever 0.25 or 0.9."""
    chance = rng.choice([0.25, 0.9], rows, p=[1 / 3, 2 / 3])
    return chance, 1.0 * (rng.random(rows) < chance)


SHAPES = {
    "bell-shaped": Shape((0, 100), bell),
    "piled up: cut off at 0": Shape((0, 100), cut_off_at_zero),
    "piled up: often 0": Shape((0, 100), often_zero),
    "piled up: mostly 5": Shape((1, 5), mostly_five),
    "skewed: prices": Shape((0, 10_000), long_tail),
    "skewed: counts": Shape((0, 100), counts),
    "coarse: three grades": Shape((1, 3), three_grades),
    "coarse: whole scores": Shape((1, 5), whole_scores),
    "narrow: half stars": Shape((1, 5), half_stars),
    "two-valued: even": Shape((0, 1), yes_or_no(1, 1)),
    "two-valued: rare": Shape((0, 1), yes_or_no(0.5, 4.5)),
    "two-valued: mostly sure": Shape((0, 1), yes_or_no(0.2, 0.2)),
    "two-valued: two scores": Shape((0, 1), yes_or_no_judge),
}


def simulate(shape: Shape, rows: int, rng: Generator) -> pd.DataFrame:
    """Draw a table of `text`, `first_pass` and `label`. The texts are random words, and say nothing of the labels."""
    texts = [" ".join(rng.choice(_review_words(), length)) for length in rng.integers(*WORDS_IN_A_TEXT, rows)]
    first_pass, labels = shape.draw(rng, rows)
    return pd.DataFrame({"text": texts, "first_pass": first_pass, "label": labels})


@cache
def _review_words() -> np.ndarray:
    reviews = pd.read_csv(files("ddbias_llm.data") / "demo_reviews.csv")["text"]
    return np.array(" ".join(reviews).split())
