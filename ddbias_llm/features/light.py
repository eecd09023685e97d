"""The features that need no model.

They are a text's length, style and content in any script, its overlap with its context, and the columns that a user
gives. Saved fits depend on every measure in this file, so none may change.
"""

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, reduce
from itertools import pairwise
from operator import iadd, or_
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ddbias_llm.correction.priors import Prior
from ddbias_llm.data.columns import Schema
from ddbias_llm.data.rows import Rows, digest, numbers_in
from ddbias_llm.features.base import RATED, Featurizer, LightSettings
from ddbias_llm.learner import Array, Flags, Indices, Output

LENGTHS = ("log characters", "root characters", "log distinct words")
OVERLAP = "fit"  # The name that saved fits and `explain` give to how a text overlaps its context.


@dataclass
class Light(Featurizer):
    """A row's length, style and content. The prompt's `numeric` fields are left out, and each other has a length."""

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

    def _of(self, texts: "Characters") -> dict[str, Array]:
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


def _style(texts: "Characters", vocabulary: Indices) -> dict[str, Array]:
    """Return every measure of style. `vocabulary` is each text's number of distinct words."""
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


@dataclass
class Overlap(Featurizer):
    """How a text fits its context, such as the question that it answers or the article that it summarises.

    It measures the share of the text's runs of words that are in the context, and the share of the context that the
    text covers. A context is also a category, for the rows that share one. Where it is empty, all of this is missing.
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

        def shared(rows: Indices, hashes: "Hashes", size: int) -> Indices:
            known = pd.Series(keys(context_of[rows], hashes)).isin(keys(*contexts.phrases(size)))
            return texts.count(rows[known.to_numpy()])

        runs = {size: texts.phrases(size) for size in self.phrases}
        shares = [shared(*run, size) / texts.count(run[0]).clip(min=1) for size, run in runs.items()]
        vocabulary = contexts.count(contexts.distinct_phrases(1)[0])[context_of]
        covered = shared(*texts.distinct_phrases(1), 1) / vocabulary.clip(min=1)
        return np.stack([*shares, covered, np.log1p(contexts.lengths)[context_of]], axis=1)


@dataclass
class GivenColumns(Featurizer):
    """The features that a user gives: further judges, covariates, a prompt's numeric fields, and stock texts.

    The rows conform to the `schema`, or have only their texts. What is missing is NaN.
    """

    priors: ClassVar = {
        "repeats": Prior(1, 2.2),
        "category": Prior(0.12, 1.7),
        "number": Prior(0.06, 2.2),
        "fields": Prior(1, 1.7),
        "jury": Prior(0.3, 1.5),
        "judges": Prior(0.08, 1.5),
    }

    schema: Schema

    @classmethod
    def for_fit(cls, schema: Schema, settings: LightSettings) -> Self:
        return cls(schema)

    def _covariate_blocks(self, name: str) -> list[str]:
        kind = self.schema.covariates[name]
        return [f"number: {name}", f"category: {name}"] if kind == "code" else [f"{kind}: {name}"]

    def __call__(self, rows: Rows, first: Output) -> Mapping[str, Array]:
        blocks: dict[str, Any] = {}
        if self.schema.numeric_fields:
            blocks["fields"] = [numbers_in([row[field] for row in rows.texts]) for field in self.schema.numeric_fields]
        if self.schema.stock_texts:
            digests = rows.text_digests
            blocks["repeats"] = [np.where(np.isin(digests, self.schema.stock_texts), digests, np.nan)]
        if rows.scores is not None and self.schema.further_judges:
            blocks["judges"] = rows.scores[list(self.schema.further_judges)].to_numpy().T
        if rows.covariates is not None:
            for name, kind in self.schema.covariates.items():
                column = rows.covariates[name]
                if kind == "category":
                    column = column.map({level: digest(level) for level in set(column) if level})
                blocks |= {block: [column] for block in self._covariate_blocks(name)}
        return {name: np.array(block, dtype=float).T[None] for name, block in blocks.items()}


# A new featurizer that needs no model is a class, and a name in this list.
FEATURIZERS: list[type[Featurizer]] = [Light, Overlap, GivenColumns]


# Counting in many texts at once.

Hashes = NDArray[np.uint64]

# Every character is of one kind.
_PUNCTUATION = ("stop", "question", "exclamation", "comma", "quote", "bracket", "markup", "dash")
KINDS = ("letter", "capital", "digit", "ideograph", "space", "line", "symbol", *_PUNCTUATION)
_NAMED = {
    "line": "\n",
    "stop": ".。\N{DEVANAGARI DANDA}\N{ARABIC FULL STOP}",
    "question": "?¿؟",
    "exclamation": "!¡",
    "comma": ",;:、،؛",
    "quote": "\"'",
    "markup": "*#`|<>_•\\",
}
_BY_CATEGORY = {"Lu": "capital", "Pi": "quote", "Pf": "quote", "Ps": "bracket", "Pe": "bracket", "Pd": "dash"}
_BY_CLASS = {"L": "letter", "M": "letter", "N": "digit", "Z": "space", "C": "space"}
_UNSPACED = ((0x0E00, 0x0EFF), (0x1000, 0x109F), (0x1780, 0x17FF), (0x3040, 0x9FFF))  # each letter stands for a word
_LAST_LISTED = 0x20000  # an ideograph, as nearly all later characters are
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_ROW_BITS = np.uint64(24)
_PART_CHARACTERS = 100_000


class Characters:
    """Many texts as one array of code points, so that counting in them needs no loop in Python.

    Each text is followed by one space, and so none is empty.
    """

    def __init__(self, texts: Sequence[str]) -> None:
        texts = [normalised(text) for text in texts]
        self.lengths = np.array([len(text) for text in texts])
        points = np.frombuffer((" ".join(texts) + " ").encode("utf-32-le"), dtype=np.uint32)
        listed = np.minimum(points, _LAST_LISTED).astype(np.intp)
        kinds, to_lower = _tables(int(listed.max()).bit_length())
        self.kinds, self._lower = kinds.take(listed), (points + to_lower.take(listed)).astype(np.uint64)
        self.rows, self.ends = np.repeat(np.arange(len(texts)), self.lengths + 1), np.cumsum(self.lengths + 1)

    def count(self, rows: Indices) -> Indices:
        """Count how often each text occurs among the `rows`."""
        return np.bincount(rows, minlength=len(self.lengths))

    def count_by(self, rows: Indices, bins: NDArray[np.integer], width: int) -> Indices:
        """Count how often each text occurs with each of `width` bins, as an array [texts, width]."""
        return np.bincount(rows * width + bins, minlength=len(self.lengths) * width).reshape(-1, width)

    def count_grams(self, size: int, bits: int) -> Indices:
        """Count each text's runs of `size` characters in lower case by their hash, as an array [texts, 2**bits]."""
        hashes, rows = _runs(self._lower, size), self.rows << bits
        bins, everything = rows[: len(hashes)], len(self.lengths) << bits
        bins += np.right_shift(hashes, np.uint64(64 - bits), out=hashes).view(np.int64)
        straddling = (self.ends[:, None] - np.arange(1, size)).ravel()
        bins[straddling[(straddling >= 0) & (straddling < len(bins))]] = everything
        return np.bincount(bins, minlength=everything + 1)[:everything].reshape(len(self.lengths), -1)

    def phrases(self, size: int) -> tuple[Indices, Hashes]:
        """Return the text and the hash of every run of `size` words."""
        rows, hashes = self._words[0], _runs(self._words[1], size)
        whole = rows[: len(hashes)] == rows[size - 1 :]
        return rows[: len(hashes)][whole], hashes[whole]

    def distinct_phrases(self, size: int) -> tuple[Indices, Hashes]:
        """Return the `phrases` without repeats within a text. The hashes keep only the bits that `keys` uses."""
        ordered = np.sort(keys(*self.phrases(size)))
        distinct = ordered[np.concatenate([[True], ordered[1:] != ordered[:-1]])[: len(ordered)]]
        return (distinct >> (np.uint64(64) - _ROW_BITS)).astype(np.int64), distinct << _ROW_BITS

    def are(self, *kinds: str) -> Flags:
        """Mark the characters that are of one of these kinds."""
        return reduce(or_, (self.kinds == KINDS.index(kind) for kind in kinds))

    @cached_property
    def _words(self) -> tuple[Indices, Hashes]:
        """The text and the hash of every word. An ideograph is a word by itself."""
        joining, alone = self.are("letter", "capital", "digit"), self.are("ideograph")
        inside = np.flatnonzero(joining | alone)
        starts = np.flatnonzero((alone | ~np.concatenate([[False], joining[:-1]])).take(inside))
        place = np.arange(len(inside)) - np.repeat(starts, np.diff(starts, append=len(inside)))
        mixed = self._lower.take(inside)
        mixed += place.view(np.uint64) << np.uint64(21)
        mixed *= _MULTIPLIER
        mixed ^= mixed >> np.uint64(29)
        return self.rows[inside[starts]], np.add.reduceat(mixed, starts) * _MULTIPLIER


def normalised(text: str) -> str:
    """Return a text as it is measured: in one Unicode form, with one kind of line end and no outer spaces."""
    return unicodedata.normalize("NFKC", text).replace("\r\n", "\n").strip()


def keys(rows: Indices, hashes: Hashes) -> Hashes:
    """Return numbers that are equal for the same hash in the same row."""
    return rows.astype(np.uint64) << (np.uint64(64) - _ROW_BITS) | hashes >> _ROW_BITS


def in_parts(*columns: Sequence[str]) -> list[slice]:
    """Cut the rows into parts, each with few enough characters to stay in the processor's cache."""
    sizes = np.cumsum(np.sum([list(map(len, column)) for column in columns], axis=0, dtype=int) + 1)
    ends = [0, *np.flatnonzero(np.diff(sizes // _PART_CHARACTERS)) + 1, len(sizes)]
    return [slice(*pair) for pair in pairwise(ends)]


def _runs(items: Hashes, size: int) -> Hashes:
    """Return a hash of every run of `size` items."""
    count = max(len(items) - size + 1, 0)
    hashes = items[:count] * _MULTIPLIER
    for offset in range(1, size):
        hashes += items[offset : offset + count]
        hashes *= _MULTIPLIER
    return hashes


@cache
def _tables(bits: int) -> tuple[NDArray[np.uint8], NDArray[np.int32]]:
    """Return the kind of each code point of up to so many `bits`, and the distance to its lower case."""
    characters = list(map(chr, range(min(1 << bits, _LAST_LISTED + 1))))
    categories = list(map(unicodedata.category, characters))
    numbers = {one: KINDS.index(_BY_CATEGORY.get(one) or _BY_CLASS.get(one[0], "symbol")) for one in set(categories)}
    kinds = np.array([numbers[category] for category in categories], dtype=np.uint8)
    for first, last in (*_UNSPACED, (_LAST_LISTED, _LAST_LISTED)):
        kinds[first : last + 1][kinds[first : last + 1] == KINDS.index("letter")] = KINDS.index("ideograph")
    for kind, members in _NAMED.items():
        kinds[[point for point in map(ord, members) if point < len(kinds)]] = KINDS.index(kind)
    return kinds, np.array([ord(one.lower()[0]) - ord(one) for one in characters], dtype=np.int32)
