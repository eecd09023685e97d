"""Many texts as one array of code points, so that counting in them needs no loop in Python."""

import unicodedata
from collections.abc import Sequence
from functools import cache, cached_property, reduce
from itertools import pairwise
from operator import or_

import numpy as np
from numpy.typing import NDArray

from ddbias_llm.core.learner import Flags, Indices

Hashes = NDArray[np.uint64]

# Every character is of one kind. Saved fits depend on these, as on all else in this file.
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
    """Each text is followed by one space, and so none is empty."""

    def __init__(self, texts: Sequence[str]) -> None:
        texts = [normalised(text) for text in texts]
        self.lengths = np.array([len(text) for text in texts])
        points = np.frombuffer((" ".join(texts) + " ").encode("utf-32-le"), dtype=np.uint32)
        listed = np.minimum(points, _LAST_LISTED).astype(np.intp)
        kinds, to_lower = _tables(int(listed.max()).bit_length())
        self.kinds, self._lower = kinds.take(listed), (points + to_lower.take(listed)).astype(np.uint64)
        self.rows, self.ends = np.repeat(np.arange(len(texts)), self.lengths + 1), np.cumsum(self.lengths + 1)

    def count(self, rows: Indices) -> Indices:
        """How often each text occurs among the `rows`."""
        return np.bincount(rows, minlength=len(self.lengths))

    def count_by(self, rows: Indices, bins: NDArray[np.integer], width: int) -> Indices:
        """The same for each of `width` bins, [texts, width]."""
        return np.bincount(rows * width + bins, minlength=len(self.lengths) * width).reshape(-1, width)

    def count_grams(self, size: int, bits: int) -> Indices:
        """For each text, how many of its runs of so many characters have each hash, in lower case: [texts, 2**bits]."""
        hashes, rows = _runs(self._lower, size), self.rows << bits
        bins, everything = rows[: len(hashes)], len(self.lengths) << bits
        bins += np.right_shift(hashes, np.uint64(64 - bits), out=hashes).view(np.int64)
        straddling = (self.ends[:, None] - np.arange(1, size)).ravel()
        bins[straddling[(straddling >= 0) & (straddling < len(bins))]] = everything
        return np.bincount(bins, minlength=everything + 1)[:everything].reshape(len(self.lengths), -1)

    def phrases(self, size: int) -> tuple[Indices, Hashes]:
        """The text and the hash of every run of so many words."""
        rows, hashes = self._words[0], _runs(self._words[1], size)
        whole = rows[: len(hashes)] == rows[size - 1 :]
        return rows[: len(hashes)][whole], hashes[whole]

    def distinct_phrases(self, size: int) -> tuple[Indices, Hashes]:
        """Each once for each text. `keys` takes these hashes for the whole ones."""
        ordered = np.sort(keys(*self.phrases(size)))
        distinct = ordered[np.concatenate([[True], ordered[1:] != ordered[:-1]])[: len(ordered)]]
        return (distinct >> (np.uint64(64) - _ROW_BITS)).astype(np.int64), distinct << _ROW_BITS

    def are(self, *kinds: str) -> Flags:
        return reduce(or_, (self.kinds == KINDS.index(kind) for kind in kinds))

    @cached_property
    def _words(self) -> tuple[Indices, Hashes]:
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
    return unicodedata.normalize("NFKC", text).replace("\r\n", "\n").strip()


def keys(rows: Indices, hashes: Hashes) -> Hashes:
    """Equal for the same hash in the same row."""
    return rows.astype(np.uint64) << (np.uint64(64) - _ROW_BITS) | hashes >> _ROW_BITS


def in_parts(*columns: Sequence[str]) -> list[slice]:
    """Of the rows, each with few enough characters to stay in the processor's cache."""
    sizes = np.cumsum(np.sum([list(map(len, column)) for column in columns], axis=0, dtype=int) + 1)
    ends = [0, *np.flatnonzero(np.diff(sizes // _PART_CHARACTERS)) + 1, len(sizes)]
    return [slice(*pair) for pair in pairwise(ends)]


def _runs(items: Hashes, size: int) -> Hashes:
    count = max(len(items) - size + 1, 0)
    hashes = items[:count] * _MULTIPLIER
    for offset in range(1, size):
        hashes += items[offset : offset + count]
        hashes *= _MULTIPLIER
    return hashes


@cache
def _tables(bits: int) -> tuple[NDArray[np.uint8], NDArray[np.int32]]:
    """The kind of each code point of up to so many `bits`, and how far off its lower case is."""
    characters = list(map(chr, range(min(1 << bits, _LAST_LISTED + 1))))
    categories = list(map(unicodedata.category, characters))
    numbers = {one: KINDS.index(_BY_CATEGORY.get(one) or _BY_CLASS.get(one[0], "symbol")) for one in set(categories)}
    kinds = np.array([numbers[category] for category in categories], dtype=np.uint8)
    for first, last in (*_UNSPACED, (_LAST_LISTED, _LAST_LISTED)):
        kinds[first : last + 1][kinds[first : last + 1] == KINDS.index("letter")] = KINDS.index("ideograph")
    for kind, members in _NAMED.items():
        kinds[[point for point in map(ord, members) if point < len(kinds)]] = KINDS.index(kind)
    return kinds, np.array([ord(one.lower()[0]) - ord(one) for one in characters], dtype=np.int32)
