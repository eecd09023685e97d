"""How a text fits its context, such as the question that it answers or the article that it summarises."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ddbias_llm.core.learner import Array, Indices, Output
from ddbias_llm.data.rows import Rows, digest
from ddbias_llm.features.base import Featurizer
from ddbias_llm.features.characters import Characters, Hashes, in_parts, keys


@dataclass
class Overlap(Featurizer):
    """The share of a text's runs of so many words that are in its context, and the share of the context that it covers.

    A context is also a category, for the rows that share one. Where it is empty, all of this is missing.
    """

    phrases: Sequence[int]

    def __call__(self, rows: Rows, first: Output) -> Mapping[str, Array]:
        if rows.context is None:
            return {}
        texts = rows.joined
        fit = np.concatenate([self._of(texts[part], rows.context[part]) for part in in_parts(texts, rows.context)])
        codes = np.array([[digest(context)] for context in rows.context], dtype=float)
        empty = np.array([[not context] for context in rows.context])
        return {"fit": np.where(empty, np.nan, fit)[None], "context": np.where(empty, np.nan, codes)[None]}

    def _of(self, joined: list[str], given: list[str]) -> Array:
        context_of, distinct = pd.factorize(np.array(given, dtype=object))
        texts, contexts = Characters(joined), Characters(distinct)

        def shared(rows: Indices, hashes: Hashes, size: int) -> Indices:
            known = pd.Series(keys(context_of[rows], hashes)).isin(keys(*contexts.phrases(size)))
            return texts.count(rows[known.to_numpy()])

        runs = {size: texts.phrases(size) for size in self.phrases}
        shares = [shared(*run, size) / texts.count(run[0]).clip(min=1) for size, run in runs.items()]
        vocabulary = contexts.count(contexts.distinct_phrases(1)[0])[context_of]
        covered = shared(*texts.distinct_phrases(1), 1) / vocabulary.clip(min=1)
        return np.stack([*shares, covered, np.log1p(contexts.lengths)[context_of]], axis=1)
