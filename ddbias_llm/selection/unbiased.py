"""`select_unbiased`: the selector, on whatever the caller has for features."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from sklearn.decomposition import PCA, TruncatedSVD
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.preprocessing import StandardScaler

from ddbias_llm.core.learner import Array, Indices
from ddbias_llm.data.examples import MAX_CLEAN_EXAMPLES
from ddbias_llm.data.proxy import Proxy, finite_numbers
from ddbias_llm.data.rows import Rows, as_items, as_rows, check_filled
from ddbias_llm.errors import InputError, check_count, require
from ddbias_llm.models.language_model import PromptedModel
from ddbias_llm.models.prompts.settings import DEFAULT_SCALE, PromptSettings
from ddbias_llm.selection.selector import SAMPLE_ROWS, Selection, select

MIN_POOL_ROWS = 10
MAX_POOL_ROWS = 1_000_000
MAX_DIMENSIONS = 128
ANY_TEXT = PromptSettings("Text: {text}\nScore: ", scale=DEFAULT_SCALE)


def select_unbiased(features: Any, proxy: Any, k: int = 60, *, model: Any = None, seed: int = 0) -> Selection:
    """Rank `k` rows of a pool so that, among them, the features are independent of a proxy for the confounder.

    `features` is a table of numbers, or texts. Texts are represented by the hidden states of `model` (a causal LM or
    a sentence encoder, by Hub name or folder), or else by their words. `proxy` is a column of categories or numbers,
    or a table of several; columns named latitude and longitude count as one place. Labels play no part.

    Returns the `indices`, best first, with `dependence_before` and `dependence_after`.

    >>> rng = np.random.default_rng(0)
    >>> city = rng.choice(["north", "south"], 500)
    >>> scores = rng.normal(size=(500, 3)) + (city == "north")[:, None]
    >>> chosen = select_unbiased(scores, city, k=30)
    >>> len(chosen.indices), chosen.dependence_before > 0.5, chosen.dependence_after < 0.1
    (30, True, True)
    """
    check_count("k", k)
    table = _as_table(features)
    if not MIN_POOL_ROWS <= len(table) <= MAX_POOL_ROWS:
        raise InputError(f"The pool has {len(table):,} rows; it needs between {MIN_POOL_ROWS} and {MAX_POOL_ROWS:,}.")
    if k > min(len(table), MAX_CLEAN_EXAMPLES):
        raise InputError(f"k={k} is more than the pool's {len(table):,} rows or the limit of {MAX_CLEAN_EXAMPLES:,}.")
    encoded = Proxy(proxy, len(table)).values
    return select(_represent(table, model, seed), encoded, k, seed)


def _as_table(features: Any) -> pd.DataFrame:
    if isinstance(features, np.ndarray | pd.DataFrame | pd.Series | dict):
        return pd.DataFrame(features, copy=False).infer_objects()
    if hasattr(features, "detach"):
        return pd.DataFrame(features.detach().cpu().float().numpy())
    return pd.DataFrame(list(as_items(features, "features")))


def _represent(table: pd.DataFrame, model: Any, seed: int) -> Array:
    single_text = table.shape[1] == 1 and not pd.api.types.is_numeric_dtype(table.iloc[:, 0])
    if model is not None:
        fields, embed = _embedding(model)
        rows = Rows.of_texts(_rows(table.iloc[:, 0] if single_text else table, fields))
        return _reduce(lambda part: embed(rows.take(part)), len(rows), seed)
    if single_text:
        return _words([text for (text,) in _rows(table.iloc[:, 0], ("text",))], seed)

    def numbers(part: Indices) -> Array:
        return finite_numbers(table.iloc[part], "feature")

    scaler = StandardScaler()
    for part in _parts(np.arange(len(table))):
        scaler.partial_fit(numbers(part))
    if not scaler.var_.any():
        raise InputError("The features are the same in every row, so there is nothing to balance.")
    return _reduce(lambda part: scaler.transform(numbers(part)), len(table), seed)


def _embedding(model: Any) -> tuple[tuple[str, ...], Callable[[Rows], Array]]:
    """The fields that a row must have, and the function from rows to vectors."""
    require("sentence_transformers", "A local encoder of texts")
    from ddbias_llm.features.encoder import SentenceEncoder
    from ddbias_llm.models.local.loading import is_causal, load_model

    if isinstance(model, str | os.PathLike) and not is_causal(os.fspath(model)):
        encode = SentenceEncoder(os.fspath(model))
        return ("text",), lambda rows: encode(rows.joined)
    prompt = PromptSettings.recorded(model).over(ANY_TEXT).resolve()
    prompted = PromptedModel(load_model(model), prompt)
    return prompt.wording.fields, lambda rows: prompted.read(rows).vectors[0]


def _rows(values: pd.Series | pd.DataFrame, fields: tuple[str, ...]) -> list[tuple[str, ...]]:
    rows = as_rows(as_items(values, "features"), fields)
    check_filled(rows, values.index, "pool's rows")
    return rows


def _reduce(vectors: Callable[[Indices], Array], count: int, seed: int) -> Array:
    """Leading principal components, a part at a time: a large pool's full vectors need not fit in memory."""
    order = np.random.default_rng(seed).permutation(count)
    parts = map(vectors, _parts(order))
    first = next(parts)
    pca = PCA(min(MAX_DIMENSIONS, *first.shape), random_state=seed).fit(first)
    reduced = [pca.transform(first).astype(np.float32), *(pca.transform(part).astype(np.float32) for part in parts)]
    return np.concatenate(reduced)[np.argsort(order)]


def _words(texts: list[str], seed: int) -> Array:
    weighing = TfidfVectorizer(sublinear_tf=True, min_df=2, max_features=20_000, dtype=np.float32)
    try:
        counts = weighing.fit_transform(texts)
        return TruncatedSVD(min(MAX_DIMENSIONS, *counts.shape), random_state=seed).fit_transform(counts)
    except ValueError as error:
        raise InputError("The texts share too few words to be compared; pass model=, or numeric features.") from error


def _parts(indices: Indices) -> list[Indices]:
    return np.split(indices, range(SAMPLE_ROWS, len(indices), SAMPLE_ROWS))
