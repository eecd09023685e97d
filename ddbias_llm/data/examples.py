"""Labelled rows as a caller gives them, checked and read: clean examples, test sets, and confounded rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from ddbias_llm.correction.clean_set import NO_BOUNDS, CleanSet
from ddbias_llm.data.proxy import Proxy
from ddbias_llm.data.replies import ReplyReader
from ddbias_llm.data.rows import (
    STOCK_COPIES,
    LabelReader,
    Prompt,
    Rows,
    as_column,
    as_items,
    as_labels,
    as_rows,
    as_text,
    check_filled,
    digest,
    numbers_in,
    text_key,
)
from ddbias_llm.errors import InputError
from ddbias_llm.findings import Diagnostic, about_rows, summary
from ddbias_llm.learner import Array, Flags, Indices, Output, group_codes
from ddbias_llm.variance import relative_weights

MAX_CLEAN_EXAMPLES = 5000
MIN_CONFOUNDED, MAX_CONFOUNDED = 20, 2000
NO_GROUP = -1  # in place of the digest of a group's name


class Traces(NamedTuple):
    """What an evaluation and a suggestion need to know of each text."""

    lengths: Indices  # in characters
    text_digests: Indices


@dataclass(frozen=True)
class Examples:
    """Rows with trusted labels. The rows of a group are held out together."""

    rows: Rows
    labels: Array
    groups: Indices
    positions: Indices  # of each row among those that the caller gave
    given: int  # how many those were
    proxy: Array | None = None  # [rows, p], zero at the reference level
    digests: Indices | None = None  # of the rows, once copies have been looked for
    traces: Traces | None = None  # of the texts, where those have been left out
    weights: Array | None = None  # as the caller gave them, inverse to each row's chance of being labelled
    group_digests: Indices | None = None  # of the name of each row's group; an earlier release's fit has none

    @classmethod
    def of(
        cls,
        texts: Any,
        labels: Any,
        fields: Sequence[str],
        reader: LabelReader,
        groups: Any = None,
        proxy: Any = None,
        reference: Any = None,
        sample_weight: Any = None,
        **columns: Any,
    ) -> "Examples":
        """Check and read a caller's rows. The `reader` reads the labels, and `columns` go on to `Rows.of`."""
        items = as_items(texts, "texts")
        if not 0 < len(items) <= MAX_CLEAN_EXAMPLES:
            raise InputError(
                f"There are {len(items):,} labelled rows; give between 1 and {MAX_CLEAN_EXAMPLES:,}. "
                "15 to 60 are usually enough."
            )
        rows = Rows.of(items, fields, **columns)
        numbers = as_labels(as_column(labels, "labels", len(rows)).set_axis(items.index), reader)
        check_filled(rows.texts, items.index, "labelled rows")
        weights = None if sample_weight is None else _as_weights(sample_weight, items.index)
        group_digests = np.full(len(rows), NO_GROUP)
        if groups is not None:
            names = map(as_text, as_column(groups, "groups", len(rows)))
            group_digests = np.array([digest(name) if name else NO_GROUP for name in names])
        offsets = None
        if proxy is not None:
            encoded = Proxy(proxy, len(rows))
            offsets = encoded.values if reference is None else encoded.values - encoded.at(reference)
            if reference is None and weights is not None and np.ptp(weights):
                offsets = offsets - np.average(offsets, axis=0, weights=weights)
        elif reference is not None:
            raise InputError("proxy_reference is a level of the proxy, but no proxy was given.")
        labelled = rows, numbers, _group_codes(group_digests), np.arange(len(rows)), len(rows)
        examples = cls(*labelled, offsets, weights=weights, group_digests=group_digests)
        return examples if weights is None else examples.take(np.flatnonzero(weights))

    @classmethod
    def of_pairs(cls, pairs: Sequence[Any], fields: Sequence[str], reader: LabelReader) -> "Examples":
        """Check and read the (text, label) pairs of a `Prompt`."""
        for index, pair in enumerate(pairs):
            if not isinstance(pair, list | tuple | np.ndarray) or len(pair) != 2:
                raise InputError(f"Example {index} of a Prompt is {pair!r:.80}, but must be a pair: (text, label).")
        return cls.of([text for text, _ in pairs], [label for _, label in pairs], fields, reader)

    def as_clean_set(
        self,
        first: Output,
        label_range: tuple[float, float],
        open_ended: bool = False,
        bounds: tuple[float, float] = NO_BOUNDS,
    ) -> CleanSet:
        """Return the examples, with this first pass, as a second pass takes them.

        A first pass with several outputs has the probabilities of classes. Each label then becomes their indicators.
        """
        if (classes := len(first.values)) > 1:
            indicators = self.labels == np.arange(classes)[:, None]
            clean = CleanSet.of(self.rows.inputs, first, indicators, self.groups, (0, 1), copies=self.digests)
            return replace(clean, narrow=np.zeros(classes, bool), weights=relative_weights(self.weights))
        proxy = None if self.proxy is None else self.proxy[None]
        clean = CleanSet.of(self.rows.inputs, first, self.labels[None], self.groups, label_range, proxy, self.digests)
        return replace(clean, open_ended=open_ended, weights=relative_weights(self.weights)).within(bounds)

    def traced(self) -> Traces:
        """Return the traces of the texts, whether or not the texts are still there."""
        return self.traces or Traces(np.array([len(text) for text in self.rows.joined]), self.rows.text_digests)

    def without_texts(self) -> "Examples":
        """Empty every text. A row's name may be a text too, so positions stand in for names that are no numbers."""
        is_numbered = all(isinstance(name, int) for name in self.rows.names)
        names = self.rows.names if is_numbered else self.positions.tolist()
        return replace(self, rows=Rows([("",) * len(row) for row in self.rows.texts], names), traces=self.traced())

    def with_copies_together(self) -> tuple["Examples", list[Diagnostic]]:
        """Put the copies of a row into its group, since a copy would vouch for its twin when that is held out."""
        return self._with_copies_of(self.rows.digests)

    def followed_by(self, more: "Examples") -> tuple["Examples", list[Diagnostic]]:
        """Put `more` examples after these, with the groups and copies of both parts together.

        Both have been searched for copies. The result has no proxy, and of its rows' columns only the texts.
        """

        def both(name: str) -> Any:
            parts = getattr(self, name), getattr(more, name)
            return None if any(part is None for part in parts) else np.concatenate(parts)

        positions = self.given + more.positions
        names = positions.tolist() if more.rows.names == more.positions.tolist() else more.rows.names
        group_digests = both("group_digests")
        groups = np.r_[self.groups, self.groups.max() + 1 + more.groups]
        joined = Examples(
            rows=Rows([*self.rows.texts, *more.rows.texts], [*self.rows.names, *names]),
            labels=both("labels"),
            groups=groups if group_digests is None else _group_codes(group_digests),
            positions=np.r_[self.positions, positions],
            given=self.given + more.given,
            traces=self.traces and Traces(*map(np.concatenate, zip(self.traces, more.traced(), strict=True))),
            weights=both("weights"),
            group_digests=group_digests,
        )
        return joined._with_copies_of(both("digests"))

    def _with_copies_of(self, digests: Indices) -> tuple["Examples", list[Diagnostic]]:
        copy = pd.factorize(digests)[0]  # a number for each row, which its copies share
        first = np.unique(copy, return_index=True)[1]
        # A stock answer says nothing of its group, and would chain most groups into one.
        is_stock = np.bincount(copy)[copy] >= STOCK_COPIES
        groups = _linked(np.where(is_stock, self.groups.max() + 1 + copy, self.groups), first[copy])

        repeats = [self.rows.names[row] for row in np.setdiff1d(np.arange(len(copy)), first)]
        words = "Duplicate texts ({rows}) are held out with their first copy, and still counted."
        return replace(self, groups=groups, digests=digests), about_rows("copies", words, repeats)

    def without(self, clean: "Examples") -> tuple["Examples", list[Diagnostic]]:
        """Leave out of a test set the rows that are clean examples too. Both have been searched for copies."""
        assert self.digests is not None and clean.digests is not None
        is_clean = np.isin(self.digests, clean.digests)
        if is_clean.all():
            raise InputError("Every test text is a clean example too; evaluate without a test set to hold each out.")
        names = [self.rows.names[row] for row in np.flatnonzero(is_clean)]
        words = "{count} test rows are clean examples too, and were left out."
        return self.take(np.flatnonzero(~is_clean)), about_rows("clean test rows", words, names)

    def answered(self, first: Output) -> tuple["Examples", Output]:
        """Return the examples that have a first pass, and that pass. Its diagnostics then tell of the others too."""
        is_known = ~np.isnan(first.values[0])
        if not is_known.any():
            reasons = [one.words for one in summary(first.diagnostics, len(is_known))]
            raise InputError(" ".join(["No labelled row has a score or an answer that can be read.", *reasons]))
        if is_known.all():
            return self, first
        names = [self.rows.names[row] for row in np.flatnonzero(~is_known)]
        words = f"{{count}} of {len(is_known)} labelled rows are unread, so the fit leaves them out: {{rows}}."
        first = replace(first, diagnostics=[*first.diagnostics, *about_rows("unread examples", words, names)])
        return self.take(np.flatnonzero(is_known)), first.take(np.flatnonzero(is_known))

    def take(self, rows: Indices) -> "Examples":
        """Return some of the examples, by their positions."""
        arrays: dict[str, Any] = {name: own[rows] for name, own in vars(self).items() if isinstance(own, np.ndarray)}
        return replace(self, rows=self.rows.take(rows), traces=None, **arrays)

    def common_in(self, population: Rows) -> Flags:
        """Mark the examples that have copies both among the examples and in the `population`."""
        own = pd.Series(self.digests)
        if not own.duplicated().any():
            return np.zeros(len(own), dtype=bool)
        theirs = pd.Series(population.digests)
        return (own.duplicated(keep=False) & own.isin(theirs[theirs.duplicated()])).to_numpy()


def _as_weights(given: Any, names: pd.Index) -> Array:
    """Check and read `sample_weight`."""
    items = as_column(given, "values of sample_weight", len(names))
    weights = numbers_in(items)
    if len(faulty := np.flatnonzero(~(weights >= 0))):
        raise InputError(
            f"The sample_weight in row {names[faulty[0]]} is {items.tolist()[faulty[0]]!r:.60}; give a finite "
            "number that is not negative, such as one over the row's chance of being labelled."
        )
    if not weights.any():
        raise InputError("Every sample_weight is zero, which leaves no labelled row.")
    return weights


def _group_codes(group_digests: Indices) -> Indices:
    """Number the groups in the order in which they first occur. A row without a group is related to no other."""
    count = len(group_digests)
    codes = np.where(group_digests == NO_GROUP, count + np.arange(count), pd.factorize(group_digests)[0])
    return group_codes(codes, count)


def _linked(groups: Indices, partners: Indices) -> Indices:
    """Return the groups after each row's has been joined with its partner's."""
    size = int(groups.max()) + 1
    links = coo_array((np.ones(len(groups)), (groups, groups[partners])), shape=(size, size))
    return connected_components(links, directed=False)[1][groups]


class Confounded(NamedTuple):
    """Labelled rows that are plentiful and not trusted."""

    rows: Rows
    labels: Array
    diagnostics: list[Diagnostic]

    @classmethod
    def of(cls, pair: Any, fields: Sequence[str], reader: ReplyReader, clean: Examples, seed: int) -> "Confounded":
        """Check and read a pair of (texts, labels), and keep a sample of them, since each costs a pass of the model.

        Each text is kept once. Texts of the clean examples are left out, since they would be fitted too well.
        """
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
        diagnostics = []
        if len(usable) > MAX_CONFOUNDED:
            words = f"A random {MAX_CONFOUNDED:,} of the {len(usable):,} confounded rows are used."
            diagnostics.append(Diagnostic("sampled", words))
            usable = usable.sample(MAX_CONFOUNDED, random_state=seed)
        return cls(Rows.of_texts([rows[index] for index in usable.index]), numbers[usable.index], diagnostics)


def gather_prompts(
    items: pd.Series, read: Callable[[Sequence[Any]], Examples]
) -> list[tuple[Examples | None, list[int]]]:
    """Gather the positions of the `Prompt`s among the items by their examples, which are None where they have none.

    `read` checks and reads the pairs of one `Prompt`.
    """
    gathered: dict[Any, tuple[Examples | None, list[int]]] = {}
    key_of: dict[int, Any] = {}  # Prompts mostly share one list of examples, which is then read once.
    for position, item in enumerate(items):
        if not isinstance(item, Prompt):
            continue
        if id(item.examples) not in key_of:
            pairs = list(item.examples)
            examples = read(pairs) if pairs else None
            key = (tuple(examples.rows.texts), tuple(examples.labels)) if examples else None
            key_of[id(item.examples)] = key
            gathered.setdefault(key, (examples, []))
        gathered[key_of[id(item.examples)]][1].append(position)
    return list(gathered.values())
