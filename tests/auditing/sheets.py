"""A generated sheet to audit, and scored rows that need no fit."""

import numpy as np
import pandas as pd

from ddbias_llm.auditing.scored import ScoredRows, Settings, SheetRows
from ddbias_llm.labels.columns import Answers
from tests import judged

SETTINGS = Settings(level=0.9, seed=0)
QUALITY = {"wordy": 2.6, "plain": 3.0, "terse": 3.5}
OPTIONS = {"scale": (1, 5), "system": "system"}


def table(rows=450, seed=0, per_word=0.06):
    """The judge likes length, which the worst system has most of."""
    rng = np.random.default_rng(seed)
    system = rng.choice(list(QUALITY), rows)
    words = rng.integers(5, 20, rows) + 25 * (system == "wordy")
    truth = (pd.Series(system).map(QUALITY) + rng.normal(0, 0.5, rows)).clip(1, 5).round(2)
    return pd.DataFrame(
        {
            "text": [" ".join(rng.choice(judged.WORDS, count)) for count in words],
            "system": system,
            "price": (10 * truth + rng.normal(0, 8, rows)).round(1),
            "truth": truth,
            "judge": (truth + per_word * (words - 20) + rng.normal(0, 0.2, rows)).round(2),
            "label": truth.where(np.arange(rows) < 60),
        }
    )


def scored(scores, labels, systems, names=("a", "b", "c"), questions=None, answers=None, **traits):
    """Rows on a scale of 0 to 10 whose correction changes nothing. By default each is a question of its own."""
    each = np.arange(len(scores))
    questions = each if questions is None else questions
    answers = each if answers is None else answers
    no_loadings = np.zeros((len(labels), 0))
    sheet = SheetRows(labels[:, None], ["label"], labels, no_loadings, systems[:, None], questions, questions, answers)
    kept = np.flatnonzero(~np.isnan(scores))
    nowhere = np.zeros(len(kept), dtype=bool)
    return ScoredRows(
        layout=Answers(),
        label_range=(0, 10),
        positions=kept,
        labels=labels[kept],
        first_pass=scores[kept],
        scores=scores[kept],
        other_scores=pd.DataFrame(index=range(len(kept))),
        corrected=scores[kept],
        text_traits=pd.DataFrame({"length": np.ones(len(scores))} | traits).iloc[kept].reset_index(drop=True),
        covariates={},
        is_far=nowhere,
        is_empty=nowhere,
        systems=systems[kept, None],
        system_names=names,
        groups=questions[kept],
        clusters=questions[kept],
        sheet=sheet,
        evaluate_correction=None,
    )
