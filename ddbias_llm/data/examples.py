"""The caller's clean examples, checked, and with their copies found."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from ddbias_llm.correction.clean_set import CleanSet
from ddbias_llm.data.proxy import Proxy
from ddbias_llm.data.replies import ReplyReader
from ddbias_llm.data.rows import (
    STOCK_COPIES,
    Prompt,
    Rows,
    as_column,
    as_items,
    as_labels,
    as_rows,
    check_filled,
    name_rows,
    text_key,
)
from ddbias_llm.errors import InputError, warn
from ddbias_llm.learner import Array, Flags, Indices, Output

MAX_CLEAN_EXAMPLES = 5000
MIN_CONFOUNDED, MAX_CONFOUNDED = 20, 2000


class Traces(NamedTuple):
    """What an evaluation and a suggestion need to know of each text."""

    lengths: Indices  # in characters
    text_digests: Indices


@dataclass(frozen=True)
class Examples:
    rows: Rows
    labels: Array
    groups: Indices
    positions: Indices  # of each row among those that the caller gave
    given: int  # how many those were
    proxy: Array | None = None  # [rows, p], zero at the reference level
    digests: Indices | None = None  # of the rows, once copies have been looked for
    traces: Traces | None = None  # of the texts, where those have been left out

    @classmethod
    def of(
        cls,
        texts: Any,
        labels: Any,
        fields: Sequence[str],
        reader: ReplyReader,
        groups: Any = None,
        proxy: Any = None,
        reference: Any = None,
        **columns: Any,
    ) -> "Examples":
        """The `reader` is for the labels. `columns` are the further arguments of `Rows.of`."""
        items = as_items(texts, "texts")
        if not 0 < len(items) <= MAX_CLEAN_EXAMPLES:
            raise InputError(
                f"There are {len(items):,} labelled rows; give between 1 and {MAX_CLEAN_EXAMPLES:,}. "
                "15 to 60 are usually enough."
            )
        rows = Rows.of(items, fields, **columns)
        numbers = as_labels(as_column(labels, "labels", len(rows)).set_axis(items.index), reader)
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
    def of_pairs(cls, pairs: Sequence[Any], fields: Sequence[str], reader: ReplyReader) -> "Examples":
        for index, pair in enumerate(pairs):
            if not isinstance(pair, list | tuple | np.ndarray) or len(pair) != 2:
                raise InputError(f"Example {index} of a Prompt is {pair!r:.80}, but must be a pair: (text, label).")
        return cls.of([text for text, _ in pairs], [label for _, label in pairs], fields, reader)

    def as_clean_set(self, first: Output, label_range: tuple[float, float], open_ended: bool = False) -> CleanSet:
        proxy = None if self.proxy is None else self.proxy[None]
        clean = CleanSet.of(self.rows.inputs, first, self.labels[None], self.groups, label_range, proxy, self.digests)
        return replace(clean, open_ended=open_ended)

    def traced(self) -> Traces:
        return self.traces or Traces(np.array([len(text) for text in self.rows.joined]), self.rows.text_digests)

    def without_texts(self) -> "Examples":
        """Empty every text. A row's name may be a text too, so positions stand in for names that are no numbers."""
        is_numbered = all(isinstance(name, int) for name in self.rows.names)
        names = self.rows.names if is_numbered else self.positions.tolist()
        return replace(self, rows=Rows([("",) * len(row) for row in self.rows.texts], names), traces=self.traced())

    def with_copies_together(self) -> "Examples":
        """In one group, since a copy would vouch for its twin when that is held out."""
        copy, first = self._copies(
            digests := self.rows.digests, "are held out with their first copy, and still counted"
        )
        # A stock answer says nothing of its group, and would chain most groups into one.
        stock = np.bincount(copy)[copy] >= STOCK_COPIES
        groups = _linked(np.where(stock, self.groups.max() + 1 + copy, self.groups), first[copy])
        return replace(self, groups=groups, digests=digests)

    def merged(self) -> "Examples":
        """As format 1 did: one row for each text, with its mean label and score."""
        digests = self.rows.text_digests
        text, first = self._copies(digests, "were merged with their first copy and the labels averaged")
        groups = self.groups if len(first) == len(text) else _linked(self.groups, first[text])[first]
        labels, proxy, scores = (
            None if part is None else pd.DataFrame(part).groupby(text).mean()
            for part in (self.labels, self.proxy, self.rows.scores)
        )
        assert labels is not None
        rows, offsets = replace(self.rows.take(first), scores=scores), None if proxy is None else proxy.to_numpy()
        return Examples(rows, labels[0].to_numpy(), groups, self.positions[first], self.given, offsets, digests[first])

    def without(self, clean: "Examples") -> "Examples":
        """As a test set: less the rows that are clean examples too. Both have been searched for copies."""
        assert self.digests is not None and clean.digests is not None
        fresh = np.flatnonzero(~np.isin(self.digests, clean.digests))
        if not len(fresh):
            raise InputError("Every test text is a clean example too; evaluate without a test set to hold each out.")
        if len(fresh) < len(self.rows):
            warn(f"{len(self.rows) - len(fresh)} test rows are clean examples too, and were left out.")
        return self.take(fresh)

    def answered(self, first: Output) -> tuple["Examples", Output]:
        """Those that have a first pass, and that."""
        known = ~np.isnan(first.values[0])
        if not known.any():
            raise InputError("No labelled row has a score or an answer that can be read; the warnings say why.")
        if known.all():
            return self, first
        names = [self.rows.names[row] for row in np.flatnonzero(~known)]
        warn(f"{len(names)} of {len(known)} labelled rows are unread, so the fit leaves them out: {name_rows(names)}.")
        return self.take(np.flatnonzero(known)), first.take(np.flatnonzero(known))

    def take(self, rows: Indices) -> "Examples":
        proxy, digests = (None if part is None else part[rows] for part in (self.proxy, self.digests))
        parts = self.labels[rows], self.groups[rows], self.positions[rows]
        return Examples(self.rows.take(rows), *parts, self.given, proxy, digests)  # type: ignore[arg-type]

    def common_in(self, population: Rows) -> Flags:
        """Which of these rows are repeated both here and there."""
        own = pd.Series(self.digests)
        if not own.duplicated().any():
            return np.zeros(len(own), dtype=bool)
        theirs = pd.Series(population.digests)
        return (own.duplicated(keep=False) & own.isin(theirs[theirs.duplicated()])).to_numpy()

    def _copies(self, digests: Indices, fate: str) -> tuple[Indices, Indices]:
        """A number for each row that its copies share, and the first row with each number."""
        copy = pd.factorize(digests)[0]
        first = np.unique(copy, return_index=True)[1]
        if repeats := [self.rows.names[row] for row in np.setdiff1d(np.arange(len(copy)), first)]:
            warn(f"Duplicate texts ({name_rows(repeats)}) {fate}.")
        return copy, first


def _linked(groups: Indices, partners: Indices) -> Indices:
    """Each row's group and its partner's become one."""
    size = int(groups.max()) + 1
    links = coo_array((np.ones(len(groups)), (groups, groups[partners])), shape=(size, size))
    return connected_components(links, directed=False)[1][groups]


class Confounded(NamedTuple):
    """Labelled rows that are plentiful and not trusted."""

    rows: Rows
    labels: Array

    @classmethod
    def of(cls, pair: Any, fields: Sequence[str], reader: ReplyReader, clean: Examples, seed: int) -> "Confounded":
        """One of each text and no clean one, which they would fit too well; a sample, since each costs a pass."""
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise InputError("confounded must be a pair: (texts, labels).")
        items = as_items(pair[0], "the confounded texts")
        rows = as_rows(items, fields)
        labels = as_column(pair[1], "confounded labels", len(rows)).set_axis(items.index)
        numbers = as_labels(labels, reader.on_any_scale(), "confounded label")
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
    items: pd.Series, read: Callable[[Sequence[Any]], Examples]
) -> list[tuple[Examples | Literal["fitted", "none"], list[int]]]:
    """The items' positions, gathered by the clean examples that apply to them. `read` takes a `Prompt`'s."""
    sources: dict[Any, Examples | Literal["fitted", "none"]] = {"fitted": "fitted", "none": "none"}
    positions = defaultdict(list)
    key_of: dict[int, Any] = {}  # Prompts mostly share one list of examples, which is then read once
    for position, item in enumerate(items):
        if isinstance(item, Prompt) and id(item.examples) not in key_of:
            key: Any = "none"
            if pairs := list(item.examples):
                examples = read(pairs)
                key = (tuple(examples.rows.texts), tuple(examples.labels))
                sources[key] = examples
            key_of[id(item.examples)] = key
        positions[key_of[id(item.examples)] if isinstance(item, Prompt) else "fitted"].append(position)
    return [(sources[key], where) for key, where in positions.items()] or [("fitted", [])]
