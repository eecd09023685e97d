"""Fit SetFit at its defaults, in an environment of its own: python setfit_peer.py ENCODER < rows.json

It reads the labelled `texts`, their `labels` and the `queries`, and prints each query's probabilities and the seconds.
"""

import json
import sys
import time
from contextlib import redirect_stdout
from tempfile import TemporaryDirectory

if __name__ == "__main__":
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    given = json.load(sys.stdin)
    with TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        model = SetFitModel.from_pretrained(sys.argv[1])
        arguments = TrainingArguments(output_dir=folder, report_to="none", save_strategy="no")
        rows = Dataset.from_dict({"text": given["texts"], "label": given["labels"]})
        started = time.process_time()
        Trainer(model, arguments, rows).train()
        seconds = time.process_time() - started
        probabilities = model.predict_proba(given["queries"], as_numpy=True)
    print(json.dumps({"probabilities": probabilities.tolist(), "seconds": seconds}))
