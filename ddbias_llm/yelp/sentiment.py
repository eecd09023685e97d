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
from ddbias_llm.progress import progress

TEACHER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TAUGHT_CLAUSES = 20_000
BATCH_CLAUSES = 32

_PHRASES = HashingVectorizer(
    ngram_range=(1, 2), token_pattern=r"[\w']+", n_features=2**18, alternate_sign=False, binary=True
)


def lexicon(clauses: Sequence[str]) -> Array:
    """VADER's word list and rules, which need no model."""
    return np.array([_vader().polarity_scores(clause)["compound"] for clause in clauses])


def teacher(clauses: Sequence[str]) -> Array:
    import torch  # here, because the processes that score reviews import this module and must stay small
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    from ddbias_llm.models.local.loading import choose_device, explained

    with explained(TEACHER):
        tokenizer = AutoTokenizer.from_pretrained(TEACHER)
        model = AutoModelForSequenceClassification.from_pretrained(TEACHER).to(choose_device(None)).eval()
    polarities, by_length = np.zeros(len(clauses)), np.argsort([len(clause) for clause in clauses])
    for start in progress("Labelling a sample", iterable=range(0, len(clauses), BATCH_CLAUSES), unit="batch"):
        batch = by_length[start : start + BATCH_CLAUSES]
        tokens = tokenizer(
            [clauses[n] for n in batch], padding=True, truncation=True, max_length=64, return_tensors="pt"
        )
        with torch.no_grad():
            shares = model(**tokens.to(model.device)).logits.softmax(-1).cpu().numpy()
        polarities[batch] = 2 * shares[:, model.config.label2id["POSITIVE"]] - 1
    return polarities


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
