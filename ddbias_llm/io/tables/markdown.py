"""A table of results, to print or to paste into a page."""

import pandas as pd


def as_markdown(table: pd.DataFrame) -> str:
    flat = table.reset_index().fillna("")
    lines = [list(flat.columns), ["---"] * flat.shape[1], *flat.to_numpy()]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)
