"""The caller's clean examples, checked and with duplicates merged."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from ddbias_llm.clean.proxy import Proxy
from ddbias_llm.core.learner import Array, Indices
from ddbias_llm.errors import InputError, warn
from ddbias_llm.inputs import as_column, as_items, as_numbers, as_rows, is_blank, name_rows, text_key
from ddbias_llm.lm.wording import Row

MAX_CLEAN_EXAMPLES = 5000


@dataclass(frozen=True)
class Examples:
    rows: list[Row]
    labels: Array
    groups: Indices
    names: list[Any]  # what messages call each row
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
    ) -> "Examples":
        items = as_items(texts, "texts")
        if not 0 < len(items) <= MAX_CLEAN_EXAMPLES:
            raise InputError(
                f"There are {len(items):,} clean examples; give between 1 and {MAX_CLEAN_EXAMPLES:,}. "
                "15 to 60 are usually enough."
            )
        rows = as_rows(items, fields)
        numbers = as_numbers(as_column(labels, "labels", len(rows)).set_axis(items.index), "label")
        if blank := [name for name, row in zip(items.index, rows, strict=True) if is_blank(row)]:
            raise InputError(f"The clean examples have no text in {name_rows(blank)}; fill it in or remove the row.")
        codes = np.arange(len(rows))
        if groups is not None:
            # A row without a group is related to no other.
            given = pd.factorize(as_column(groups, "groups", len(rows)).replace("", None))[0]
            codes = np.where(given < 0, len(rows) + codes, given)
        if proxy is None:
            if reference is not None:
                raise InputError("proxy_reference is a level of the proxy, but no proxy was given.")
            return cls(rows, numbers, codes, list(items.index))
        encoded = Proxy(proxy, len(rows))
        offsets = encoded.values if reference is None else encoded.values - encoded.at(reference)
        return cls(rows, numbers, codes, list(items.index), offsets)

    @classmethod
    def of_pairs(cls, pairs: Sequence[Any], fields: Sequence[str]) -> "Examples":
        for index, pair in enumerate(pairs):
            if not isinstance(pair, list | tuple | np.ndarray) or len(pair) != 2:
                raise InputError(f"Example {index} of a Prompt is {pair!r:.80}, but must be a pair: (text, label).")
        return cls.of([text for text, _ in pairs], [label for _, label in pairs], fields)

    def merged(self) -> "Examples":
        """One row per text, with its mean label. Left apart, a copy would vouch for its twin when that is held out."""
        text = pd.factorize(pd.Series(map(text_key, self.rows)))[0]
        first = np.unique(text, return_index=True)[1]
        if len(first) == len(text):
            return self
        repeats = [
            name for name, own, kept in zip(self.names, range(len(text)), first[text], strict=True) if own != kept
        ]
        warn(f"Duplicate clean texts ({name_rows(repeats)}) were merged with their first copy and the labels averaged.")
        # Groups that share a text become one.
        size = int(self.groups.max()) + 1
        links = coo_array((np.ones(len(text)), (self.groups, self.groups[first[text]])), shape=(size, size))
        groups = connected_components(links, directed=False)[1][self.groups[first]]
        labels = pd.Series(self.labels).groupby(text).mean().to_numpy()
        proxy = None if self.proxy is None else pd.DataFrame(self.proxy).groupby(text).mean().to_numpy()
        return Examples([self.rows[n] for n in first], labels, groups, [self.names[n] for n in first], proxy)
