"""Tables for a paper."""

import math
import re
from pathlib import Path
from typing import Any

import pandas as pd

from ddbias_llm.report.tables import with_intervals
from ddbias_llm.report.wording import Show

PLACES = 3
UNKNOWN = "--"
HEADINGS = {"f1": "$F_1$", "p_value": "$p$", "standard_error": "standard error"}

_SPECIAL = {
    **{mark: rf"\{mark}" for mark in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # At the start of a line, this and the star would be read as arguments of the line break.
    "*": "{*}",
}


class PaperTable(pd.DataFrame):
    """A DataFrame whose `to_latex` needs no arguments to be fit for a paper. A selection from it is one too."""

    @property
    def _constructor(self) -> type["PaperTable"]:
        return PaperTable

    def to_latex(
        self, buf: Any = None, *, caption: str | None = None, label: str | None = None, **options: Any
    ) -> str | None:
        """Write a table for the package booktabs, with escaped names and each figure beside its interval.

        The `caption` is LaTeX, and is not escaped. With any further `options`, pandas lays out the table.
        """
        if options:
            defaults = {"escape": True, "float_format": f"%.{PLACES}f", "na_rep": UNKNOWN}
            return pd.DataFrame(self).to_latex(buf, caption=caption, label=label, **defaults | options)
        lines = _tabular(pd.DataFrame(self))
        if caption or label:
            about = [rf"\{command}{{{text}}}" for command, text in (("caption", caption), ("label", label)) if text]
            lines = [r"\begin{table}", r"\centering", *about, *lines, r"\end{table}"]
        text = "\n".join(lines) + "\n"
        if buf is None:
            return text
        if hasattr(buf, "write"):
            buf.write(text)
        else:
            Path(buf).expanduser().write_text(text, encoding="utf-8")
        return None


def _tabular(table: pd.DataFrame) -> list[str]:
    cells = with_intervals(table, _number, "{} [{}, {}]", _escaped, UNKNOWN)
    is_confusion = table.columns.name is not None  # Its headers are names of classes.
    headings = [HEADINGS[name] if name in HEADINGS and not is_confusion else _escaped(name) for name in cells.table]
    if is_confusion and cells.name_columns:
        headings[0] += rf" / {_escaped(table.columns.name)}"
    alignment = "l" * cells.name_columns + "r" * (len(headings) - cells.name_columns)
    header, *body = (" & ".join(row) + r" \\" for row in (headings, *cells.table.to_numpy().tolist()))
    return [
        rf"\begin{{tabular}}{{{alignment}}}",
        r"\toprule",
        header,
        r"\midrule",
        *body,
        r"\bottomrule",
        r"\end{tabular}",
    ]


def _number(column: Any, size: float) -> Show:
    """Choose how to show a figure. Where it and its interval are small, it gets two significant digits."""
    is_small = column in ("coefficient", "standard_error") and 0 < size < 1
    places = max(PLACES, 1 - math.floor(math.log10(size))) if is_small else PLACES

    def show(value: float) -> str:
        if column == "p_value" and value < 10**-PLACES:
            return f"$<${10**-PLACES}"
        return f"{value:z.{places}f}".replace("inf", r"$\infty$").replace("-", "$-$").replace("$$", "")

    return show


def _escaped(name: Any) -> str:
    r"""Return LaTeX that shows a name as it is, on one line.

    >>> print(_escaped("R&D_2 <50%"))
    R\&D\_2 \textless{}50\%
    """
    return re.sub(r"\s+", " ", str(name)).translate(str.maketrans(_SPECIAL))
