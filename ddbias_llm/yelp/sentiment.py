"""The polarity of a clause, from -1 to 1.

A transformer is accurate but too slow for millions of clauses, so it labels a sample of the dump's own and
a linear model learns to imitate it. Nothing trained is shipped.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.linear_model import Ridge
from vaderSentiment.vaderSentiment import SentimentIntensityAnalyzer

from ddbias_llm.core.learner import Array

TEACHER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TAUGHT_CLAUSES = 20_000

_PHRASES = HashingVectorizer(
    ngram_range=(1, 2), token_pattern=r"[\w']+", n_features=2**18, alternate_sign=False, binary=True
)


def lexicon(clauses: Sequence[str]) -> Array:
    """VADER's word list and rules, which need no model."""
    return np.array([_vader().polarity_scores(clause)["compound"] for clause in clauses])


def teacher(clauses: Sequence[str]) -> Array:
    # Imported here, because the processes that score reviews import this module and must stay small.
    from ddbias_llm.models.local.classifier import probability_of

    return 2 * probability_of("POSITIVE", TEACHER, clauses) - 1


class Distilled:
    """Ridge regression of the teacher's polarities on words, word pairs and the lexicon's polarity."""

    def __init__(self, clauses: Sequence[str]) -> None:
        distinct = sorted(set(clauses))
        sample = [distinct[n] for n in np.random.default_rng(0).permutation(len(distinct))[:TAUGHT_CLAUSES]]
        self._ridge = Ridge(alpha=0.5).fit(_features(sample), teacher(sample))

    def __call__(self, clauses: Sequence[str]) -> Array:
        return self._ridge.predict(_features(clauses)).clip(-1, 1)


def _features(clauses: Sequence[str]) -> sparse.csr_matrix:
    return sparse.hstack([_PHRASES.transform(clauses), lexicon(clauses)[:, None]], format="csr")


@cache
def _vader() -> SentimentIntensityAnalyzer:
    return SentimentIntensityAnalyzer()
