"""For each line of JSON, CJE's difference of two systems and its standard error. It needs only cje-eval."""

import json
import sys

import cje

for line in sys.stdin:
    try:
        result = cje.analyze_dataset(fresh_draws_data=json.loads(line))
    except (ValueError, RuntimeError):  # It refuses too few labels.
        print("null", flush=True)
        continue
    names = result.metadata["target_policies"]
    compared = result.compare_policies(names.index("candidate"), names.index("baseline"))
    print(json.dumps([compared["difference"], compared["se_difference"]]), flush=True)
