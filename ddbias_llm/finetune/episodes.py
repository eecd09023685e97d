"""Residual prompts to train on, so that a model learns to find a bias in its context.

Each episode invents a bias: it takes a few families of texts that are worded alike, and gives each its own residual.
Tight families are easy, and start the learning; loose ones ask for more.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer

from ddbias_llm.core.learner import Array, Flags, Indices
from ddbias_llm.errors import InputError
from ddbias_llm.lm.wording import Row

EXAMPLES = 16  # in an episode
FAMILIES = (2, 4)
REACHES = (1, 3, 10)  # a family is drawn from so many times its size of a text's nearest
MAX_WORDS = 5000
NOISE = 0.05  # as a share of the residuals' range
MAX_RELATION = 0.2  # how much commoner a barred trait may be where a word occurs


class Episode(NamedTuple):
    rows: Indices
    residuals: Array
    knowable: Flags  # whether an earlier example is of the same family


class Episodes:
    """Words that go with the trait `barred` [rows] make no family, so that the trait can serve as a test."""

    def __init__(self, rows: Sequence[Row], barred: Flags | None = None) -> None:
        texts = [" ".join(row) for row in rows]
        weighing = TfidfVectorizer(binary=True, token_pattern=r"\S*\w", max_features=MAX_WORDS)
        if len(rows) < 2 * EXAMPLES or not any(map(weighing.build_analyzer(), texts)):
            raise InputError(f"--episodes needs at least {2 * EXAMPLES} training rows with words in them.")
        words = weighing.fit_transform(texts)
        if barred is not None:
            with_trait, total = words[barred].getnnz(0), words.getnnz(0)
            elsewhere = (barred.sum() - with_trait) / (len(rows) - total).clip(min=1)
            words = words[:, np.abs(with_trait / total - elsewhere) <= MAX_RELATION]
        lengths = np.array([len(text) for text in texts])
        self._pool = np.flatnonzero(lengths <= np.median(lengths))  # short texts give more episodes in the same time
        self._words = words[self._pool]

    def draw(self, rng: np.random.Generator) -> Episode:
        count = rng.choice(FAMILIES)
        size, reach = EXAMPLES // count, rng.choice(REACHES)
        chosen: list[int] = []
        for seed in rng.choice(len(self._pool), count, replace=False):
            nearest = np.argsort(-(self._words @ self._words[seed].T).toarray()[:, 0], kind="stable")
            chosen += list(rng.choice(nearest[~np.isin(nearest, chosen)][: size * reach], size, replace=False))
        order = rng.permutation(EXAMPLES)
        family = order // size
        residuals = rng.permutation(np.linspace(0, 1, count))[family] + rng.normal(0, NOISE, EXAMPLES)
        knowable = np.array([own in family[:index] for index, own in enumerate(family)])
        return Episode(self._pool[chosen][order], residuals, knowable)
