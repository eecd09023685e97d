"""CJE's means and 90% intervals for each sheet that is named, as lines of JSON. It needs only cje-eval."""

import csv
import json
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import cje

csv.field_size_limit(10**8)

for name in sys.argv[1:]:
    draws: dict[str, list[dict[str, Any]]] = defaultdict(list)
    with Path(name).open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            label = {"oracle_label": float(row["label"])} if row["label"] else {}
            draws[row["system"]].append({"prompt_id": row["group"], "judge_score": float(row["judge"]), **label})
    result = cje.analyze_dataset(fresh_draws_data=dict(draws))
    lower, upper = result.confidence_interval(alpha=0.1)
    columns = {"mean": result.estimates, "lower": lower, "upper": upper}
    print(json.dumps({"system": result.metadata["target_policies"], **{k: list(v) for k, v in columns.items()}}))
