"""Keeping a text in CSV from running as a spreadsheet's formula, in a way that can be undone.

A text that a spreadsheet would run is written behind an apostrophe. One that already has apostrophes there gets one
more, so that no two texts are written alike. A quoted sign, as in `'=' assigns`, is how other programs' files have
such texts, so it is read and written as it stands. The rare text `=' assigns` gets two apostrophes instead.
"""

import re

# A number with a sign is no formula. Stored ids depend on this pattern.
FORMULA = re.compile(r"[=@\t\r]|[-+](?![.,]?\d[\d.,]*([eE][+-]?\d+)?\Z)")

_ENDS_A_QUOTATION = re.compile(r"[\w=+@.-]+'(?!\w)")


def protect(text: str) -> str:
    """Return the cell that stands for a text.

    >>> [protect(text) for text in ("=1+1", "-1.5", "'=1+1", "'Tis", "'=' assigns")]
    ["'=1+1", '-1.5', "''=1+1", "'Tis", "'=' assigns"]
    """
    bare = text.lstrip("'")
    if not FORMULA.match(bare):
        return text
    if _ENDS_A_QUOTATION.match(bare) and text in (bare, f"'{bare}"):
        return f"''{bare}" if text == bare else text
    return f"'{text}"


def restore(cell: str) -> str:
    """Return the text that a cell stands for."""
    bare = cell.lstrip("'")
    if cell == bare or not FORMULA.match(bare):
        return cell
    if _ENDS_A_QUOTATION.match(bare) and cell in (f"'{bare}", f"''{bare}"):
        return bare if cell == f"''{bare}" else cell
    return cell[1:]
