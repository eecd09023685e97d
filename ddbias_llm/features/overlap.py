"""How a text fits its context, such as the question that it answers or the article that it summarises."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
import pandas as pd

from ddbias_llm.core.additive.priors import Prior
from ddbias_llm.core.learner import Array, Indices, Output
from ddbias_llm.data.rows import Rows, digest
from ddbias_llm.data.schema import Schema
from ddbias_llm.features.base import Featurizer
from ddbias_llm.features.characters import Characters, Hashes, in_parts, keys
from ddbias_llm.features.settings import LightSettings

OVERLAP = "fit"  # The name that saved fits and `explain` give to how a text overlaps its context.


@dataclass
class Overlap(Featurizer):
    """The share of a text's runs of so many words that are in its context, and the share of the context that it covers.

    A context is also a category, for the rows that share one. Where it is empty, all of this is missing.
    """

    priors: ClassVar = {OVERLAP: Prior(0.06, 1.7), "context": Prior(0.1, 1.5)}

    phrases: Sequence[int]

    @classmethod
    def for_fit(cls, schema: Schema, settings: LightSettings) -> Self:
        return cls(settings.phrases)

    @property
    def column_names(self) -> Mapping[str, Sequence[str]]:
        shares = [f"shared runs of {size}" for size in self.phrases]
        return {OVERLAP: [*shares, "context covered", "log context characters"]}

    def __call__(self, rows: Rows, first: Output) -> Mapping[str, Array]:
        if rows.context is None:
            return {}
        texts = rows.joined
        parts = in_parts(texts, rows.context)
        overlap = np.concatenate([self._of(texts[part], rows.context[part]) for part in parts])
        codes = np.array([[digest(context)] for context in rows.context], dtype=float)
        empty = np.array([[not context] for context in rows.context])
        return {OVERLAP: np.where(empty, np.nan, overlap)[None], "context": np.where(empty, np.nan, codes)[None]}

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
