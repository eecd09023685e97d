"""The sets of real judges, and draws of clean and test rows from them."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ddbias_llm import InputError

SIZES = (15, 30, 60)
SCALES = {
    "essays-4": (0, 3),
    "essays-5": (0, 4),
    "summaries-coherence": (1, 5),
    "summaries-consistency": (1, 5),
    "summaries-relevance": (1, 5),
    "stars": (1, 5),
    "dialogues": (1, 4),
    "answers": (0, 1),
    "politeness": (0, 1),
    "code-python": (0, 1),
    "nq301": (0, 1),
    "xstest": (0, 1),
    "hanna": (1, 5),
}
HELD_OUT = ("nq301", "xstest", "hanna")  # No setting of the solver was chosen on these.
DEVELOPMENT = tuple(name for name in SCALES if name not in HELD_OUT)


@dataclass(frozen=True)
class JudgeSet:
    name: str
    table: pd.DataFrame

    @property
    def scale(self) -> tuple[int, int]:
        return SCALES[self.name]

    @property
    def source(self) -> str:
        """Sets of one source share their texts or their judge, so they are left out together."""
        return self.name.partition("-")[0]

    def draw(self, size: int, seed: int) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Clean rows from a random half of the groups, and the other half."""
        rng, groups = np.random.default_rng([size, seed]), pd.factorize(self.table["group"])[0]
        half = np.isin(groups, rng.permutation(groups.max() + 1)[: (groups.max() + 1) // 2])
        return self.table[half].sample(min(size, half.sum()), random_state=rng), self.table[~half]


def load_sets(folder: Path, names: Iterable[str] = DEVELOPMENT) -> list[JudgeSet]:
    """Load those of the named sets that the folder has."""
    paths = [path for name in names if (path := folder / f"{name}.parquet").exists()]
    if not paths:
        raise InputError(f"{folder} has none of the judge sets, such as stars.parquet.")
    return [JudgeSet(path.stem, pd.read_parquet(path).reset_index(drop=True)) for path in paths]


def every_column(rows: pd.DataFrame) -> dict[str, Any]:
    """As the arguments of `fit` and `predict`."""
    return {
        "scores": rows[["judge", *rows.filter(like="judge_")]],
        "context": rows.get("context"),
        "covariates": rows[["system"]] if "system" in rows else None,
    }
