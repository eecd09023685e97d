"""The criteria on which a sheet's rows are judged, and each one's columns in the judged sheet and in a blind one."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any, Self

from ddbias_llm.data.tables import Table
from ddbias_llm.data.tables.table import header_key
from ddbias_llm.errors import InputError, warn
from ddbias_llm.labels.arguments import Names, as_names
from ddbias_llm.labels.blind_sheet import DRAW, ID, LABEL, NOTES

CriteriaArgument = Mapping[str, tuple[Names, Names]]

FLAG = "--criterion"
# In its value, a backslash makes a sign part of a name.
_SIGN = re.compile(r"[=:]")
_ESCAPED_SIGN = re.compile(r"\\([=:])")
_FLAG_VALUE = re.compile(r"((?:\\=|[^=])+?)(?<!\\)=((?:\\:|[^:])+?)(?<!\\):((?:\\:|[^:])+)")

USUAL_CRITERION = re.compile(
    r"accura(cy|te)|adequacy|clarity|coheren(ce|cy|t)|complete(ness)?|complexity|concise(ness)?|consisten(cy|t)"
    r"|correct(ness)?|coverage|creativity|empathy|engag(ement|ing(ness)?)|factual(ity)?|faithful(ness)?|fluen(cy|t)"
    r"|grammar|grounded(ness)?|hallucination|harm(ful|less)(ness)?|helpful(ness)?|honesty|informative(ness)?"
    r"|naturalness|originality|polite(ness)?|readability|relevan(ce|cy|t)|safety|style|surprise|tone|toxicity"
    r"|truthful(ness)?|useful(ness)?|verbosity"
)
# Words that say what kind of column it is, and nothing about its criterion.
LABEL_WORDS = frozenset({"label", "labels", "human", "gold", "rating", "score", "true"})
JUDGE_WORDS = frozenset({"judge", "llm", "gpt", "auto", "score"})

Words = frozenset[str]


@dataclass(frozen=True)
class Criterion:
    name: str  # also the header of its column in a blind sheet
    scores: Sequence[str]  # the audited judge's first
    labels: Sequence[str]  # one for each rater

    @classmethod
    def of(cls, name: Any, columns: Any) -> Self:
        """Check one entry of the argument `criteria`."""
        if not (isinstance(name, str) and name.strip()):
            raise InputError(f"A criterion's name must be a word, such as 'coherence', and not {name!r}.")
        if header_key(name) in (ID, NOTES, DRAW):
            raise InputError(f"A criterion cannot be called {name!r}, since a blind sheet has such a column already.")
        if not (isinstance(columns, tuple | list) and len(columns) == 2 and all(map(_is_given, columns))):
            raise InputError(f"The criterion {name!r} takes two columns, (score, label); each may be a list.")
        score, label = columns
        return cls(name, as_names(score, f"The score of {name!r}"), as_names(label, f"The label of {name!r}"))

    @property
    def headers(self) -> list[str]:
        """The headers under which a filled sheet may hold its labels."""
        return [self.name, *self.labels]


def as_criteria(given: Any) -> list[Criterion]:
    """Check the argument `criteria`. Each column of labels must belong to one criterion."""
    if not (isinstance(given, Mapping) and given):
        raise InputError('criteria takes names with their columns, such as {"tone": ("judge_tone", "label_tone")}.')
    criteria = [Criterion.of(name, columns) for name, columns in given.items()]
    owners = Counter(key for criterion in criteria for key in set(map(header_key, criterion.headers)))
    if shared := [key for key, count in owners.items() if count > 1]:
        raise InputError(f"Each criterion needs a name and labels of its own, but two have {shared[0]!r}.")
    scores = {header_key(score) for criterion in criteria for score in criterion.scores}
    if both := [label for criterion in criteria for label in criterion.labels if header_key(label) in scores]:
        raise InputError(f"The column {both[0]!r} cannot be a label and a score too.")
    return criteria


def parse_criteria(values: Sequence[str]) -> list[Criterion]:
    """Read the values of `--criterion`. A name that comes again gains a further judge or rater."""
    columns: dict[str, tuple[list[str], list[str]]] = {}
    for value in values:
        match = _FLAG_VALUE.fullmatch(value)
        parts = [_ESCAPED_SIGN.sub(r"\1", part.strip()) for part in match.groups()] if match else []
        if not (parts and all(parts)):
            raise InputError(
                f"{FLAG} takes NAME=SCORE:LABEL, such as tone=judge_tone:label_tone, and not {value!r}. "
                "Write a colon in a column's name as \\:."
            )
        name, score, label = parts
        scores, labels = columns.setdefault(name, ([], []))
        scores.append(score)
        labels.append(label)
    return as_criteria(columns) if columns else []


def flag_values(criteria: Sequence[Criterion]) -> list[str]:
    """Return the values of `--criterion` that name these criteria."""
    return [
        f"{_escaped(criterion.name)}={_escaped(score or criterion.scores[0])}:{_escaped(label or criterion.labels[0])}"
        for criterion in criteria
        for score, label in zip_longest(criterion.scores, criterion.labels)
    ]


def check_filled(criteria: Sequence[Criterion], filled_sheets: Sequence[Table], needs_labels: bool = True) -> None:
    """Refuse a sheet that was drawn for other criteria. If labels are needed, also refuse having only unfilled ones."""
    names = [criterion.name for criterion in criteria]
    with_rows = [filled for filled in filled_sheets if criteria and len(filled.cells)]
    unfilled = [filled for filled in with_rows if not any(_filled_headers(one, filled) for one in criteria)]
    for filled in unfilled:
        if (needs_labels and len(unfilled) == len(with_rows)) or not any(map(filled.has, names)):
            raise InputError(
                f"{filled.path} holds no labels in any of the columns {names}. Fill them in and save it, or if it has "
                f"no such columns, name the criteria that it was drawn for; it has {list(filled.cells.columns)}."
            )
        warn(f"There are no labels in {filled.path} yet.")


def sheets_about(labels: Sequence[str], criteria: Sequence[Criterion], filled_sheets: Sequence[Table]) -> list[Table]:
    """Return the filled sheets as if they had asked only about the criterion that has these columns of `labels`.

    Those that say nothing about it are left out. Without criteria, the sheets stay as they are.
    """
    if not criteria:
        return list(filled_sheets)
    criterion = next(criterion for criterion in criteria if list(criterion.labels) == list(labels))
    other_keys = {header_key(header) for other in criteria if other != criterion for header in other.headers}
    return [_part(filled, criterion, other_keys) for filled in filled_sheets if _filled_headers(criterion, filled)]


def warn_of_mixed_criteria(label_headers: Sequence[str], sheet_headers: Iterable[str]) -> None:
    """Warn if the columns of labels look like several criteria. `sheet_headers` are those of the judged sheet.

    The values cannot tell, since real raters may agree less than two criteria do. So the headers decide.
    """
    label_headers = list(dict.fromkeys(label_headers))
    other_headers = [_words(header) for header in sheet_headers if header not in label_headers]
    judged = {words - JUDGE_WORDS for words in other_headers if words & JUDGE_WORDS}
    topics = {header: topic for header in label_headers if (topic := _topic(header, judged))}

    # Beside a column with no topic, "fluency" is another question, whereas "ann_fluency" may be another rater.
    is_bare = any(_words(header) - LABEL_WORDS == topic for header, topic in topics.items())
    is_beside_others = is_bare and len(topics) < len(label_headers)
    if len(set(topics.values())) > 1 or is_beside_others:
        looks = "looks like a criterion" if len(topics) == 1 else "look like criteria"
        warn(
            f"Among the columns of labels, {list(topics)} {looks} and not like raters. Raters' labels are averaged "
            f"into one. To audit each criterion, give {FLAG} NAME=SCORE:LABEL for each, or call audit_criteria."
        )


def _part(filled: Table, criterion: Criterion, other_keys: set[str]) -> Table:
    """Drop the other criteria's columns, and give this one's the header under which its labels are looked for."""
    label_keys = set(map(header_key, criterion.labels))
    name_key = header_key(criterion.name)
    headers = _filled_headers(criterion, filled)
    if name_key in label_keys or criterion.name not in headers:
        return _without(filled, other_keys)
    if len(headers) > 1:
        raise InputError(f"{filled.path} has labels in both {headers[0]!r} and {headers[1]!r}. Keep one of the two.")

    # Beside several named raters, whoever filled in the criterion's column is one more.
    header = criterion.labels[0] if len(criterion.labels) == 1 else LABEL
    part = _without(filled, (other_keys | label_keys | {LABEL}) - {name_key})
    return replace(part, cells=part.cells.rename(columns=lambda old: header if header_key(old) == name_key else old))


def _without(table: Table, header_keys: set[str]) -> Table:
    is_kept = [header_key(header) not in header_keys for header in table.cells.columns]
    return replace(table, cells=table.cells.loc[:, is_kept])


def _filled_headers(criterion: Criterion, filled: Table) -> list[str]:
    return [header for header in criterion.headers if filled.has(header) and filled.filled(header).any()]


def _is_given(names: Any) -> bool:
    return names is not None and (not hasattr(names, "__len__") or len(names) > 0)


def _escaped(name: str) -> str:
    return _SIGN.sub(r"\\\g<0>", name)


def _topic(header: str, judged: set[Words]) -> Words:
    """Return the words of a header that name a criterion: a usual one, or one that has a judge's column too."""
    words = _words(header) - LABEL_WORDS
    usual = frozenset(filter(USUAL_CRITERION.fullmatch, words))
    return usual or (words if words in judged else frozenset())


def _words(header: str) -> Words:
    """Split a header into words of two or more letters, also where a capital begins a new one."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(header))
    return frozenset(re.findall(r"[^\W\d_]{2,}", spaced.casefold()))
