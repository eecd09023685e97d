"""The caller's clean examples, checked and with duplicates merged."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from ddbias_llm.core.clean_set import CleanSet
from ddbias_llm.core.learner import Array, Indices, Output
from ddbias_llm.data.proxy import Proxy
from ddbias_llm.data.rows import (
    Prompt,
    Rows,
    as_column,
    as_items,
    as_numbers,
    as_rows,
    check_filled,
    name_rows,
    text_key,
)
from ddbias_llm.errors import InputError, warn

MAX_CLEAN_EXAMPLES = 5000
MIN_CONFOUNDED, MAX_CONFOUNDED = 20, 2000


@dataclass(frozen=True)
class Examples:
    rows: Rows
    labels: Array
    groups: Indices
    positions: Indices  # of each row among those that the caller gave
    given: int  # how many those were
    proxy: Array | None = None  # [rows, p], zero at the reference level

    @classmethod
    def of(
        cls,
        texts: Any,
        labels: Any,
        fields: Sequence[str],
        groups: Any = None,
        proxy: Any = None,
        reference: Any = None,
        scores: Any = None,
    ) -> "Examples":
        items = as_items(texts, "texts")
        if not 0 < len(items) <= MAX_CLEAN_EXAMPLES:
            raise InputError(
                f"There are {len(items):,} labelled rows; give between 1 and {MAX_CLEAN_EXAMPLES:,}. "
                "15 to 60 are usually enough."
            )
        rows = Rows.of(items, fields, scores)
        numbers = as_numbers(as_column(labels, "labels", len(rows)).set_axis(items.index), "label")
        check_filled(rows.texts, items.index, "labelled rows")
        codes = np.arange(len(rows))
        if groups is not None:
            # A row without a group is related to no other.
            given = pd.factorize(as_column(groups, "groups", len(rows)).replace("", None))[0]
            codes = np.where(given < 0, len(rows) + codes, given)
        offsets = None
        if proxy is not None:
            encoded = Proxy(proxy, len(rows))
            offsets = encoded.values if reference is None else encoded.values - encoded.at(reference)
        elif reference is not None:
            raise InputError("proxy_reference is a level of the proxy, but no proxy was given.")
        return cls(rows, numbers, codes, np.arange(len(rows)), len(rows), offsets)

    @classmethod
    def of_pairs(cls, pairs: Sequence[Any], fields: Sequence[str]) -> "Examples":
        for index, pair in enumerate(pairs):
            if not isinstance(pair, list | tuple | np.ndarray) or len(pair) != 2:
                raise InputError(f"Example {index} of a Prompt is {pair!r:.80}, but must be a pair: (text, label).")
        return cls.of([text for text, _ in pairs], [label for _, label in pairs], fields)

    def as_clean_set(self, first: Output, label_range: tuple[float, float]) -> CleanSet:
        proxy = None if self.proxy is None else self.proxy[None]
        return CleanSet.of(self.rows.inputs, first, self.labels[None], self.groups, label_range, proxy)

    def merged(self) -> "Examples":
        """One row per text, with its mean label. Left apart, a copy would vouch for its twin when that is held out."""
        text = pd.factorize(pd.Series(map(text_key, self.rows.texts)))[0]
        first = np.unique(text, return_index=True)[1]
        if len(first) == len(text):
            return self
        repeats = [
            name for name, own, kept in zip(self.rows.names, range(len(text)), first[text], strict=True) if own != kept
        ]
        warn(f"Duplicate texts ({name_rows(repeats)}) were merged with their first copy and the labels averaged.")
        # Groups that share a text become one.
        size = int(self.groups.max()) + 1
        links = coo_array((np.ones(len(text)), (self.groups, self.groups[first[text]])), shape=(size, size))
        groups = connected_components(links, directed=False)[1][self.groups[first]]
        labels, proxy, scores = (
            None if part is None else pd.DataFrame(part).groupby(text).mean().to_numpy().reshape(-1, *part.shape[1:])
            for part in (self.labels, self.proxy, self.rows.scores)
        )
        rows = replace(self.rows.take(first), scores=scores)
        return Examples(rows, np.asarray(labels), groups, self.positions[first], self.given, proxy)

    def without(self, clean: "Examples") -> "Examples":
        """As a test set: less the texts that are clean examples too."""
        seen = set(map(text_key, clean.rows.texts))
        fresh = np.flatnonzero([text_key(row) not in seen for row in self.rows.texts])
        if not len(fresh):
            raise InputError("Every test text is a clean example too; evaluate without a test set to hold each out.")
        if len(fresh) < len(self.rows):
            warn(f"{len(self.rows) - len(fresh)} test rows are clean examples too, and were left out.")
        return Examples(
            self.rows.take(fresh), self.labels[fresh], self.groups[fresh], self.positions[fresh], self.given
        )


class Confounded(NamedTuple):
    """Labelled rows that are plentiful and not trusted."""

    rows: Rows
    labels: Array

    @classmethod
    def of(cls, pair: Any, fields: Sequence[str], clean: Examples, seed: int) -> "Confounded":
        """One of each text and no clean one, which they would fit too well; a sample, since each costs a pass."""
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise InputError("confounded must be a pair: (texts, labels).")
        items = as_items(pair[0], "the confounded texts")
        rows = as_rows(items, fields)
        labels = as_column(pair[1], "confounded labels", len(rows)).set_axis(items.index)
        numbers = as_numbers(labels, "confounded label")
        check_filled(rows, items.index, "confounded rows")
        keys = pd.Series(map(text_key, rows), dtype=object)
        usable = keys[~keys.duplicated() & ~keys.isin(set(map(text_key, clean.rows.texts)))]
        if len(usable) < MIN_CONFOUNDED:
            raise InputError(
                f"confounded has {len(usable)} different texts besides the clean ones; give at least {MIN_CONFOUNDED}, "
                "and hundreds if you can."
            )
        if len(usable) > MAX_CONFOUNDED:
            warn(f"A random {MAX_CONFOUNDED:,} of the {len(usable):,} confounded rows are used.")
            usable = usable.sample(MAX_CONFOUNDED, random_state=seed)
        return cls(Rows.of_texts([rows[index] for index in usable.index]), numbers[usable.index])


def by_examples(
    items: pd.Series, fields: Callable[[], Sequence[str]]
) -> list[tuple[Examples | Literal["fitted", "none"], list[int]]]:
    """The items' positions, gathered by the clean examples that apply to them."""
    sources: dict[Any, Examples | Literal["fitted", "none"]] = {"fitted": "fitted", "none": "none"}
    positions = defaultdict(list)
    key_of: dict[int, Any] = {}  # Prompts mostly share one list of examples, which is then read once
    for position, item in enumerate(items):
        if isinstance(item, Prompt) and id(item.examples) not in key_of:
            key: Any = "none"
            if pairs := list(item.examples):
                examples = Examples.of_pairs(pairs, fields())
                key = (tuple(examples.rows.texts), tuple(examples.labels))
                sources[key] = examples
            key_of[id(item.examples)] = key
        positions[key_of[id(item.examples)] if isinstance(item, Prompt) else "fitted"].append(position)
    return [(sources[key], where) for key, where in positions.items()] or [("fitted", [])]
