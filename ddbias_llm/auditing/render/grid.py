"""The audits of several criteria as printed text: a grid of systems by criteria, and each criterion's summary."""

import textwrap
from collections.abc import Mapping, Sequence

import pandas as pd

from ddbias_llm.auditing.render.plain import LINE_WIDTH
from ddbias_llm.auditing.render.wording import Wording

INDENT = "  "
UNKNOWN = "-"


def as_text(
    means: pd.DataFrame, summaries: Mapping[str, Sequence[str]], notes: Sequence[str], level: float, wording: Wording
) -> str:
    """Print `means`, which is indexed by criterion and system, with the `summaries` under their criteria's names."""
    heading = f"{wording.quantity.capitalize()}s, with {level * 100:g}% intervals:"
    sections = [f"{name}\n{_wrapped(summary, INDENT)}" for name, summary in summaries.items()]
    return "\n\n".join(filter(None, [f"{heading}\n{_grid(means, wording)}", *sections, _wrapped(notes)]))


def _grid(means: pd.DataFrame, wording: Wording) -> str:
    """Lay out the systems, best on average first. Criteria that do not fit on a line go on below."""

    def cell(row: pd.Series) -> str:
        mean, lower, upper = map(wording.figure, row[["mean", "lower", "upper"]])
        return UNKNOWN if pd.isna(row["mean"]) else f"{mean} ({lower} to {upper})"

    systems = means["mean"].groupby("system", sort=False).mean().sort_values(ascending=False, kind="stable").index
    cells = means.apply(cell, axis=1)
    grid = pd.DataFrame({name: cells[name] for name in means.index.unique("criterion")}).loc[systems]
    lines = grid.to_string(index_names=False, line_width=LINE_WIDTH).splitlines()
    return "\n".join(line.removesuffix("\\").rstrip() for line in lines)


def _wrapped(sentences: Sequence[str], indent: str = "") -> str:
    return "\n".join(
        textwrap.fill(sentence, LINE_WIDTH, initial_indent=indent, subsequent_indent=indent) for sentence in sentences
    )
