"""Results as printed text, as Markdown, and in JSON's types."""

import json
import re
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import asdict, is_dataclass
from typing import TYPE_CHECKING, Any

import pandas as pd

from ddbias_llm.data.rows import as_text
from ddbias_llm.report.wording import Wording, confidence, with_interval

if TYPE_CHECKING:
    from ddbias_llm.auditing.comparison import Comparison

LINE_WIDTH = 100
INDENT = "  "
UNKNOWN = "-"  # in the place of a mean
JSON_DECIMALS = 15  # the most that pandas writes


def evaluation_as_text(sentence: str, tables: Mapping[str, pd.DataFrame], remarks: Sequence[str]) -> str:
    """Print the verdict's `sentence`, the tables under their headings, and each remark as a paragraph."""

    def table(figures: pd.DataFrame) -> str:
        return figures.to_string(float_format="{:.3f}".format, na_rep="", index_names=False)

    shown = [f"{heading}:\n{table(figures)}" for heading, figures in tables.items()]
    return paragraphs(wrapped([sentence]), *shown, *(wrapped([remark]) for remark in remarks))


def audit_as_text(
    summary: Sequence[str],
    tables: Sequence[pd.DataFrame],
    remarks: Sequence[str],
    notes: Sequence[str],
    level: float,
    wording: Wording,
) -> str:
    """Print the summary, the `tables` of means, and then the remarks and the notes."""
    shown = paragraphs(*(_table(table, wording) for table in tables))
    return paragraphs(wrapped(summary), f"{_heading(level, wording)}\n{shown}", wrapped(remarks), wrapped(notes))


def _table(means: pd.DataFrame, wording: Wording) -> str:
    return means.to_string(
        formatters=dict.fromkeys(wording.whole_columns, "{:.0f}".format),
        float_format=lambda value: f"{value:z.{wording.figure_places}f}",
        index_names=False,
    )


def grid_as_text(
    means: pd.DataFrame, summaries: Mapping[str, Sequence[str]], notes: Sequence[str], level: float, wording: Wording
) -> str:
    """Print `means`, which is indexed by criterion and system, with the `summaries` under their criteria's names."""
    sections = [f"{name}\n{wrapped(summary, INDENT)}" for name, summary in summaries.items()]
    return paragraphs(f"{_heading(level, wording)}\n{_grid(means, wording)}", *sections, wrapped(notes))


def _grid(means: pd.DataFrame, wording: Wording) -> str:
    """Lay out the systems, best on average first. Criteria that do not fit on a line go on below."""

    def cell(row: pd.Series) -> str:
        return UNKNOWN if pd.isna(row["mean"]) else with_interval(wording.figure, *row[["mean", "lower", "upper"]])

    systems = means["mean"].groupby("system", sort=False).mean().sort_values(ascending=False, kind="stable").index
    cells = means.apply(cell, axis=1)
    grid = pd.DataFrame({name: cells[name] for name in means.index.unique("criterion")}).loc[systems]
    lines = grid.to_string(index_names=False, line_width=LINE_WIDTH).splitlines()
    return "\n".join(line.removesuffix("\\").rstrip() for line in lines)


def _heading(level: float, wording: Wording) -> str:
    return f"{wording.quantity.capitalize()}s, with {confidence(level)} intervals:"


def aligned(cells: pd.DataFrame, name_columns: int) -> str:
    """Print a table of texts, with its first few columns flush left and the others flush right."""
    columns = []
    for number, (heading, texts) in enumerate(cells.items()):
        lines = [str(heading), *texts]
        width = max(map(len, lines))
        columns.append([line.ljust(width) if number < name_columns else line.rjust(width) for line in lines])
    return "\n".join("  ".join(row) for row in zip(*columns, strict=True))


def one_line(name: Any) -> str:
    return " ".join(str(name).split())


def paragraphs(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))


def wrapped(sentences: Sequence[str], indent: str = "") -> str:
    return "\n".join(
        textwrap.fill(sentence, LINE_WIDTH, initial_indent=indent, subsequent_indent=indent) for sentence in sentences
    )


def as_json(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Make each table a list of records, with its index if that has a name, and each dataclass a dictionary."""
    return {name: _plain(value) for name, value in attributes.items()}


def _plain(value: Any) -> Any:
    if isinstance(value, pd.DataFrame):
        table = value.rename(columns=str)
        table = table.reset_index() if any(value.index.names) else table
        return json.loads(table.to_json(orient="records", double_precision=JSON_DECIMALS))
    return asdict(value) if is_dataclass(value) and not isinstance(value, type) else value


# Besides Markdown's own marks, these start HTML, mathematics and a table's cell.
_MARKUP = re.compile(r"[\\`*_\[\]<>&~|$!#]")
# GitHub makes mentions, references, emoji and links of plain text too. An invisible character keeps it from that.
_ACTIVE = re.compile(r"[@#](?=\w)|:(?=[^\s])|(?<=www)(?=\.)|(?<=GH)(?=-\d)", re.IGNORECASE)
_WORD_JOINER = "&#8288;"


def as_markdown(comparison: "Comparison", level: float, wording: Wording) -> str:
    """Write a comparison's decision, its figures and the notes for a pull request."""
    baseline, candidate = escaped(as_text(comparison.baseline)), escaped(as_text(comparison.candidate))
    lower, upper = wording.width(comparison.lower), wording.width(comparison.upper)
    figures = {
        f"{confidence(level)} interval of the difference": f"{lower} to {upper}",
        "difference by the judge alone": wording.width(comparison.judge_difference),
        "margin": wording.width(comparison.margin),
        wording.compared: f"{comparison.differing:,}",
        "of those labelled": f"{comparison.labelled:,}",
    }
    blocks = [
        f"### {comparison.decision.capitalize()}: {candidate} against {baseline}",
        escaped(comparison.sentence),
        markdown_table(pd.DataFrame([figures]), name_columns=0),
        "\n".join(f"- {escaped(note)}" for note in comparison.notes),
    ]
    return paragraphs(*blocks) + "\n"


def markdown_table(cells: pd.DataFrame, name_columns: int) -> str:
    """Write a table of texts that are already escaped, with the same alignment as in `aligned`."""
    rule = ["---"] * name_columns + ["---:"] * (cells.shape[1] - name_columns)
    return "\n".join(f"| {' | '.join(row)} |" for row in (cells.columns, rule, *cells.to_numpy()))


def escaped(text: Any) -> str:
    r"""Return Markdown that shows a text as it is, on one line.

    >>> print(escaped("<b>v_2</b>\n@all"))
    \<b\>v\_2\</b\> @&#8288;all
    """
    line = one_line(text)
    cuts = [0, *(match.end() for match in _ACTIVE.finditer(line))]
    parts = [line[start:end] for start, end in zip(cuts, [*cuts[1:], None], strict=True)]
    return _WORD_JOINER.join(_MARKUP.sub(r"\\\g<0>", part) for part in parts)
