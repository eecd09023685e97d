"""A comparison as Markdown, for a pull request."""

import re
from collections.abc import Mapping
from typing import Any

from ddbias_llm.auditing.render.wording import Wording
from ddbias_llm.data.rows import as_text

# Besides Markdown's own marks, these start HTML, mathematics and a table's cell.
_MARKUP = re.compile(r"[\\`*_\[\]<>&~|$!#]")
# GitHub makes mentions, references, emoji and links of plain text too. An invisible character keeps it from that.
_ACTIVE = re.compile(r"[@#](?=\w)|:(?=[^\s])|(?<=www)(?=\.)|(?<=GH)(?=-\d)", re.IGNORECASE)
_WORD_JOINER = "&#8288;"


def comparison_as_markdown(comparison: Mapping[str, Any], wording: Wording) -> str:
    """Write the decision, a table of its figures and the notes. `comparison` has the fields of its JSON."""
    baseline, candidate = (plain(as_text(comparison[role])) for role in ("baseline", "candidate"))
    lower, upper = (wording.width(comparison[end]) for end in ("lower", "upper"))
    figures = {
        f"{100 * comparison['level']:.4g}% interval of the difference": f"{lower} to {upper}",
        "difference by the judge alone": wording.width(comparison["judge_difference"]),
        "margin": wording.width(comparison["margin"]),
        wording.compared: f"{comparison['differing']:,}",
        "of those labelled": f"{comparison['labelled']:,}",
    }
    table = [f"| {' | '.join(cells)} |" for cells in (figures, ["---:"] * len(figures), figures.values())]
    blocks = [
        f"### {comparison['decision'].capitalize()}: {candidate} against {baseline}",
        plain(comparison["sentence"]),
        "\n".join(table),
        "\n".join(f"- {plain(note)}" for note in comparison["notes"]),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def plain(text: str) -> str:
    r"""Return Markdown that shows a text as it is, on one line.

    >>> print(plain("<b>v_2</b>\n@all"))
    \<b\>v\_2\</b\> @&#8288;all
    """
    line = " ".join(text.split())
    cuts = [0, *(match.end() for match in _ACTIVE.finditer(line))]
    parts = [line[start:end] for start, end in zip(cuts, [*cuts[1:], None], strict=True)]
    return _WORD_JOINER.join(_MARKUP.sub(r"\\\g<0>", part) for part in parts)
