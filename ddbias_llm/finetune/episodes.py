"""Residual prompts to train on, so that a model learns to find a bias in its context.

Each episode invents a bias: a rule splits the training rows in two, and one side's residuals are higher.
"""

from collections.abc import Callable, Sequence

import numpy as np
from sklearn.feature_extraction.text import CountVectorizer

from ddbias_llm.core.learner import Array, Flags, Indices
from ddbias_llm.errors import InputError
from ddbias_llm.lm.wording import Row

EXAMPLES = 16  # in an episode
MAX_WORDS = 2000
FAMILY_SIZES = (1, 3, 6)  # a rule asks for any of a word and those nearest to it in meaning
WORD_SHARE = 0.8  # of the episodes; the rest go by the label or the length
NOISE = (0.05, 0.3)  # the least and the most, as a share of the distance between the two sides
MAX_RELATION = 0.2  # how much commoner a barred trait may be on one side of a rule


class Episodes:
    """`meanings` gives words' vectors. No rule is related to the trait `barred` [rows], so that it can be a test."""

    def __init__(
        self, rows: Sequence[Row], labels: Array, meanings: Callable[[list[str]], Array], barred: Flags | None = None
    ) -> None:
        texts = [" ".join(row) for row in rows]
        lengths = np.array([len(text) for text in texts])
        general = [np.flatnonzero(values > np.median(values)) for values in (labels, lengths)]
        self._count, self._barred = len(rows), barred
        general, by_word = ([*filter(self._usable, rules)] for rules in (general, self._word_rules(texts, meanings)))
        if not general + by_word:
            raise InputError(f"--episodes needs at least {2 * EXAMPLES} training rows that differ in words or labels.")
        self.rules = general + by_word  # each as the rows on one side
        weights = np.sqrt([len(rule) for rule in by_word])
        chances = np.r_[np.full(len(general), (1 - WORD_SHARE) / 2), WORD_SHARE * weights / max(weights.sum(), 1)]
        self._chances = chances / chances.sum()

    def draw(self, rng: np.random.Generator) -> tuple[Indices, Array]:
        """Rows and their residuals."""
        inside = self.rules[rng.choice(len(self.rules), p=self._chances)]
        count = rng.integers(EXAMPLES // 3, EXAMPLES - EXAMPLES // 3 + 1)
        outside = np.setdiff1d(np.arange(self._count), inside)
        rows = np.r_[rng.choice(inside, count, replace=False), rng.choice(outside, EXAMPLES - count, replace=False)]
        residuals = rng.choice([-1, 1]) * (np.arange(EXAMPLES) < count) + rng.normal(0, rng.uniform(*NOISE), EXAMPLES)
        order = rng.permutation(EXAMPLES)
        return rows[order], residuals[order]

    def _word_rules(self, texts: list[str], meanings: Callable[[list[str]], Array]) -> list[Indices]:
        counter = CountVectorizer(
            binary=True, stop_words="english", token_pattern=r"[^\W\d]{3,}", max_features=MAX_WORDS
        )
        if not any(map(counter.build_analyzer(), texts)):
            return []
        present = counter.fit_transform(texts).tocsc()
        # One barred word would taint a family, however little it adds to it.
        words = [word for word in range(present.shape[1]) if self._unrelated(present[:, word].indices)]
        if not words:
            return []
        vectors = meanings(list(counter.get_feature_names_out()[words]))
        vectors = vectors - vectors.mean(0)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)
        present = present[:, words]
        seeds = np.flatnonzero(present.getnnz(0) >= EXAMPLES // 2)
        nearest = np.argsort(-vectors[seeds] @ vectors.T, axis=1)
        return [np.unique(present[:, family[:size]].indices) for family in nearest for size in FAMILY_SIZES]

    def _usable(self, rule: Indices) -> bool:
        return EXAMPLES <= len(rule) <= self._count - EXAMPLES and self._unrelated(rule)

    def _unrelated(self, rule: Indices) -> bool:
        if self._barred is None or len(rule) == self._count:
            return True
        return bool(abs(self._barred[rule].mean() - np.delete(self._barred, rule).mean()) <= MAX_RELATION)
