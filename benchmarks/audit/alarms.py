"""How often an audit finds a bias or a drift, where there is one and where there is none."""

from typing import Any

import numpy as np
import pandas as pd

from benchmarks.audit.means import with_labels
from benchmarks.judges.sets import JudgeSet
from ddbias_llm import audit

LABELS, ROWS, NEW_ROWS = 60, 400, 150


def alarms(data: JudgeSet, draws: int) -> pd.Series:
    """The audited sheet and the later one come from different groups."""
    columns: dict[str, Any] = {name: name for name in ("system", "context", "group") if name in data.table}
    records = []
    for draw in range(draws):
        rng = np.random.default_rng([LABELS, draw])
        table, later = data.draw(ROWS, draw)
        later = later.sample(min(NEW_ROWS, len(later)), random_state=rng).drop(columns="label")
        sheet = with_labels(table, table.sample(LABELS, random_state=rng).index)
        fair = table["label"] + rng.normal(0, (table["judge"] - table["label"]).std(), len(table))
        real, unbiased = (audit(one, scale=data.scale, **columns) for one in (sheet, sheet.assign(judge=fair)))
        shift = rng.choice([-0.5, 0.5]) * data.table["judge"].std()
        records.append(
            {
                "length found": real.biases.loc["length", "found"],
                "anything found": real.biases["found"].any(),
                "the same, for the label plus noise": unbiased.biases["found"].any(),
                "drift, shifted judge": real.drift(later.assign(judge=later["judge"] + shift)).drifted,
                "drift, same judge": real.drift(later).drifted,
            }
        )
    return pd.DataFrame(records).mean()
