"""Features of a text that need no model: its length, its style and its content, in any script."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import iadd
from typing import ClassVar, Self

import numpy as np

from ddbias_llm.core.additive.priors import Prior
from ddbias_llm.core.learner import Array, Indices, Output
from ddbias_llm.data.rows import Rows
from ddbias_llm.data.schema import Schema
from ddbias_llm.features.base import Featurizer
from ddbias_llm.features.characters import KINDS, Characters, in_parts, normalised
from ddbias_llm.features.settings import RATED, LightSettings

LENGTHS = ("log characters", "root characters", "log distinct words")


@dataclass
class Light(Featurizer):
    """A prompt's `numeric` fields are no text. Of the others, each has its own length."""

    priors: ClassVar = {"length": Prior(0.04, 2.2), "style": Prior(0.02, 1.7), "content": Prior(0.15, 1.7)}
    # Hidden states see most of what these features see.
    priors_beside_states: ClassVar = {
        "length": Prior(0.01, 2.2),
        "style": Prior(0.015, 1.7),
        "content": Prior(0.04, 1.7),
    }

    settings: LightSettings
    numeric: Sequence[int]

    @classmethod
    def for_fit(cls, schema: Schema, settings: LightSettings) -> Self:
        return cls(settings, schema.numeric_fields)

    @property
    def column_names(self) -> Mapping[str, Sequence[str]]:
        return {"length": LENGTHS, "style": self.settings.style}

    def __call__(self, rows: Rows, first: Output) -> Mapping[str, Array]:
        fields = [field for number, field in enumerate(zip(*rows.texts, strict=True)) if number not in self.numeric]
        texts = ["\n".join(row) for row in zip(*fields, strict=True)] or [""] * len(rows)
        parts = [self._of(Characters(texts[part])) for part in in_parts(texts)]
        blocks = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        if len(fields) > 1:
            lengths = np.log1p([[len(normalised(value)) for value in field] for field in fields]).T
            blocks["length"] = np.hstack([blocks["length"], lengths])
        return {name: block[None] for name, block in blocks.items()}

    def _of(self, texts: Characters) -> dict[str, Array]:
        vocabulary, bits = texts.count(texts.distinct_phrases(1)[0]), self.settings.bits
        style = _style(texts, vocabulary)
        counts = reduce(iadd, (texts.count_grams(size, bits) for size in self.settings.grams))
        if (single := texts.lengths == 1).any():  # too short for any longer run
            counts[single] += texts.count_grams(2, bits)[single]
        return {
            "length": np.stack([np.log1p(texts.lengths), np.sqrt(texts.lengths), np.log1p(vocabulary)], axis=1),
            "style": np.stack([style[name] for name in self.settings.style], axis=1),
            "content": np.sqrt(counts / np.sum(counts, axis=1, keepdims=True).clip(min=1), dtype=np.float32),
        }


def _style(texts: Characters, vocabulary: Indices) -> dict[str, Array]:
    counts = dict(zip(KINDS, texts.count_by(texts.rows, texts.kinds, len(KINDS)).T, strict=True))
    words, length = texts.count(texts.phrases(1)[0]), texts.lengths.clip(min=1)
    letters = counts["letter"] + counts["capital"] + counts["digit"] + counts["ideograph"]
    sentences = counts["stop"] + counts["question"] + counts["exclamation"]
    items = texts.are("line")[:-1] & texts.are("dash", "markup", "digit")[1:]
    closing = texts.are("stop", "question", "exclamation", "quote", "bracket")
    return {
        "word variety": vocabulary / words.clip(min=1),
        "pair variety": texts.count(texts.distinct_phrases(2)[0]) / (words - 1).clip(min=1),
        "word length": np.log1p(letters / words.clip(min=1)),
        "sentence length": np.log1p(words / sentences.clip(min=1)),
        "list items": np.sqrt(texts.count(texts.rows[1:][items]) / length),
        "finished": 1.0 * closing[texts.ends - 2],
        **{kind: np.sqrt(counts[kind] / length) for kind in RATED},
    }
