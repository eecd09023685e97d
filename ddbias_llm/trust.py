"""The pipeline's calls that say whether to trust a correction, and what to label next."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ddbias_llm.core.intervals import examples_needed
from ddbias_llm.core.learner import Indices
from ddbias_llm.core.mean import MeanEstimate, powered_mean
from ddbias_llm.data.examples import Examples
from ddbias_llm.data.rows import as_column, as_inputs, as_items, as_rows, as_text, check_within, is_blank, text_key
from ddbias_llm.errors import InputError, check_count, warn
from ddbias_llm.evaluation.cases import Cases
from ddbias_llm.evaluation.evaluation import Evaluation
from ddbias_llm.evaluation.report import Texts
from ddbias_llm.models.scorers import read_alone
from ddbias_llm.predictor import Predictor
from ddbias_llm.selection.suggestion import most_informative

MAX_GROUPS = 100
MAX_CANDIDATES = 2000
MAX_SUGGESTIONS = 500


def evaluate(predictor: Predictor, test: Examples | None, by: Any) -> Evaluation:
    core, clean = predictor.core, predictor.examples
    assert core is not None
    judged = test or clean
    if test is not None:
        check_within(test.labels, test.names, *predictor.label_range)
        seen = set(map(text_key, clean.rows))
        fresh = [index for index, row in enumerate(test.rows) if text_key(row) not in seen]
        if not fresh:
            raise InputError("Every test text is a clean example too; evaluate without a test set to hold each out.")
        if len(fresh) < len(test.rows):
            warn(f"{len(test.rows) - len(fresh)} test rows are clean examples too, and were left out.")
        judged = test.take(np.array(fresh)).merged()
    groups = None
    if by is not None:
        groups = (
            as_column(by, "values of by", judged.given)
            .iloc[judged.positions]
            .map(lambda value: as_text(value).strip() or "(empty)")
        )
        if groups.nunique() > MAX_GROUPS:
            raise InputError(f"by (--by) has {groups.nunique():,} different values; the limit is {MAX_GROUPS}.")
    if test is None:
        cases = Cases.of_clean_set(core)
    else:
        scores = predictor.given_scores(None if judged.scores is None else pd.Series(judged.scores))
        result = core.predict(as_inputs(judged.rows), scores=None if scores is None else scores[None])
        predictor.warn_of_shortening()
        cases = Cases.of_test_set(core, result.first, result.values[0], judged.labels, judged.groups)
    return Evaluation(core, cases, _texts(clean), _texts(judged), groups)


def suggest(predictor: Predictor, texts: Any, k: int, seed: int) -> Indices:
    check_count("k", k)
    rows = as_rows(as_items(texts, "texts"), predictor.fields)
    known = set(map(text_key, predictor.examples.rows)) if predictor.core else set()
    first_of = {text_key(row): index for index, row in reversed(list(enumerate(rows))) if not is_blank(row)}
    candidates = np.array(sorted(index for key, index in first_of.items() if key not in known), dtype=int)
    if k > min(len(candidates), MAX_SUGGESTIONS):
        raise InputError(f"k={k} is more than the {len(candidates):,} new texts, or the limit of {MAX_SUGGESTIONS}.")
    if len(candidates) > MAX_CANDIDATES:  # enough to stand for any pool, and each costs a first pass
        candidates = np.sort(np.random.default_rng(seed).choice(candidates, MAX_CANDIDATES, replace=False))
    pool = read_alone(predictor.reader, [rows[index] for index in candidates])
    predictor.warn_of_shortening()
    labelled = np.asarray(predictor.core.first_.features if predictor.core else np.asarray(pool.features)[:, :0])
    both = replace(pool, features=np.concatenate([labelled, np.asarray(pool.features)], axis=1))
    return candidates[most_informative(both, labelled.shape[1], k)]


def estimate_mean(predictor: Predictor, predictions: pd.Series, level: float) -> MeanEstimate:
    examples_needed(level)
    core, present = predictor.core, predictions.dropna().to_numpy()
    assert core is not None
    if len(present) < 2:
        raise InputError("The mean of a population needs at least two texts from it.")
    if core.narrow_[0]:
        warn("The clean labels come from one part of the scale; unless the texts do too, this estimate is wrong.")
    estimate = powered_mean(present, core.errors_[0], core.groups_, level)
    return MeanEstimate(*(float(value) for value in np.clip(estimate, *core.label_range)))


def _texts(examples: Examples) -> Texts:
    return Texts(examples.names, [" | ".join(row) for row in examples.rows])
