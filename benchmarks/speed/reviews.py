"""The texts that the speed benchmarks time."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from ddbias_llm.paper.cebab import load_split

CLEAN = 60  # the first reviews are the clean examples
JOINED = 10  # reviews make a long text


def load_reviews(data: Path | None) -> pd.DataFrame:
    """One review of each original, since its edits open alike and would flatter the sharing of openings."""
    splits = [load_split(split, data).sample(frac=1, random_state=0) for split in ("train_inclusive", "dev", "test")]
    return pd.concat(splits).drop_duplicates("original_id").drop_duplicates("text")


def clean_examples(reviews: pd.DataFrame) -> tuple[tuple[str, float], ...]:
    return tuple(zip(reviews["text"][:CLEAN], reviews["label"][:CLEAN], strict=True))


def long_texts(texts: Sequence[str], stride: int = JOINED) -> tuple[str, ...]:
    """A shorter `stride` gives more of them. They then overlap, but each still opens with a review of its own."""
    return tuple(" ".join(texts[start : start + JOINED]) for start in range(0, len(texts), stride))
