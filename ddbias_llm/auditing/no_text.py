"""How scores and votes without texts go through a pipeline, which needs a text for every row.

Each row gets a placeholder from which the method reads nothing. All placeholders have one length and one style, and
they are shorter than the runs of characters by which a text's content is measured.
"""

from collections.abc import Sequence
from string import ascii_lowercase

import pandas as pd

from ddbias_llm.features.settings import SIZES, LightSettings
from ddbias_llm.steps.methods import Method

METHOD_WITHOUT_TEXTS = Method(light=LightSettings(grams=(max(SIZES),), bits=min(SIZES)))
DIGITS = 7  # of the number in a placeholder


def placeholders(fields: Sequence[str], index: pd.Index, numbered: bool) -> pd.DataFrame:
    """Return a placeholder for each row and field. Labelled rows must be `numbered`, or they would count as copies."""
    numbers = pd.Series([f"{row + 1:0{DIGITS}}" for row in range(len(index))] if numbered else "0" * DIGITS, index)
    return pd.DataFrame({field: letter + numbers for letter, field in zip(ascii_lowercase, fields, strict=False)})
