"""Choose rows from a pool: those whose labels can be trusted, and those whose labels would teach a correction most.

`select_unbiased` finds rows among which the features are independent of a proxy for the confounder. `candidates` and
`most_informative` serve `DDbiasPipeline.suggest`.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from sklearn.decomposition import PCA, TruncatedSVD
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import Ridge, RidgeCV
from sklearn.model_selection import KFold
from sklearn.preprocessing import StandardScaler

from ddbias_llm.correction.clean_set import Geometry
from ddbias_llm.data.examples import MAX_CLEAN_EXAMPLES
from ddbias_llm.data.proxy import Proxy, finite_numbers
from ddbias_llm.data.rows import Rows, as_items, as_rows, check_filled
from ddbias_llm.errors import InputError, check_count, require, warn
from ddbias_llm.learner import Array, Indices, Output
from ddbias_llm.scorers.language_model import PromptedModel
from ddbias_llm.scorers.prompts import DEFAULT_SCALE, PromptSettings

MIN_POOL_ROWS = 10
MAX_POOL_ROWS = 1_000_000
MAX_DIMENSIONS = 128
SAMPLE_ROWS = 4000  # on which reductions and penalties are fitted
ANY_TEXT = PromptSettings("Text: {text}\nScore: ", scale=DEFAULT_SCALE)


@dataclass(frozen=True)
class Selection:
    """The rows that were chosen. `indices` are their positions in the pool, best first.

    Dependence is the correlation, from 0 to 1, between the proxy and what the features predict of it out of sample:
    in the whole pool before, and in the chosen rows after. What that prediction misses, it cannot show.
    """

    indices: Indices
    dependence_before: float
    dependence_after: float


def select_unbiased(features: Any, proxy: Any, k: int = 60, *, model: Any = None, seed: int = 0) -> Selection:
    """Rank `k` rows of a pool so that, among them, the features are independent of a proxy for the confounder.

    `features` is a table of numbers, or texts. Texts are represented by the hidden states of `model` (a causal LM or
    a sentence encoder, by Hub name or folder), or else by their words. `proxy` is a column of categories or numbers,
    or a table of several; columns named latitude and longitude count as one place. Labels play no part.
    A pool has 10 to 1,000,000 rows, and a proxy up to ten columns, where a place may also be named lat and lon or lng.

    Returns the `indices`, best first, with `dependence_before` and `dependence_after`.

    Examples
    --------
    >>> import numpy as np
    >>> from ddbias_llm import select_unbiased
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
    """Return a short vector for each row: from a model, from a text's words, or from the table's own numbers."""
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
    """Load a model. Return the fields that a row must have for it, and the function from rows to vectors."""
    require("sentence_transformers", "A local encoder of texts")
    from ddbias_llm.features.encoder import SentenceEncoder
    from ddbias_llm.scorers.local.loading import is_causal, load_model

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
    """Return the leading principal components. Rows are read in parts, so their full vectors need not fit in memory."""
    order = np.random.default_rng(seed).permutation(count)
    parts = map(vectors, _parts(order))
    first = next(parts)
    pca = PCA(min(MAX_DIMENSIONS, *first.shape), random_state=seed).fit(first)
    reduced = [pca.transform(first).astype(np.float32), *(pca.transform(part).astype(np.float32) for part in parts)]
    return np.concatenate(reduced)[np.argsort(order)]


def _words(texts: list[str], seed: int) -> Array:
    """Return the leading components of the texts' TF-IDF vectors, as in latent semantic analysis."""
    weighing = TfidfVectorizer(sublinear_tf=True, min_df=2, max_features=20_000, dtype=np.float32)
    try:
        counts = weighing.fit_transform(texts)
        return TruncatedSVD(min(MAX_DIMENSIONS, *counts.shape), random_state=seed).fit_transform(counts)
    except ValueError as error:
        raise InputError("The texts share too few words to be compared; pass model=, or numeric features.") from error


def _parts(indices: Indices) -> list[Indices]:
    return np.split(indices, range(SAMPLE_ROWS, len(indices), SAMPLE_ROWS))


# Balancing a set of rows, given their features as numbers.

LANDMARKS = 128
FEATURE_MARGIN_WEIGHT = 0.3
PROXY_MARGIN_WEIGHT = 4.0
MAX_DEPENDENCE = 0.2
MIN_SPREAD = 0.35
MAX_OVERSAMPLING = 2  # of the rarer of two levels


def select(features: Array, proxy: Array, k: int, seed: int) -> Selection:
    """Rank `k` rows so that among them the `features` [rows, d] are independent of the encoded `proxy` [rows, p].

    Independence is a property of the set, so rows are added one at a time, each chosen to keep the set closest to the
    product of the pool's two marginals (kernel herding). Every prefix of the ranking is then balanced too. Only a proxy
    with two levels gets other shares than it has in the pool.
    """
    features, proxy = _unit(features), _unit(proxy)
    basis = _with_curves(features, seed)
    propensity, predictable = _by_predictability(_cross_fitted(basis, proxy, seed), proxy)
    before = max(_correlation(propensity, predictable), 0.0)
    shares = _wanted_shares(proxy)
    agreement = (propensity * (predictable - shares @ predictable)).sum(1)
    indices = _herd(basis, proxy - shares @ proxy, agreement, k)
    after = abs(_correlation(propensity[indices], predictable[indices]))
    spread = np.sqrt(propensity[indices].var(0).sum() / max(propensity.var(0).sum(), 1e-30))
    if before > MAX_DEPENDENCE and (after > MAX_DEPENDENCE or spread < MIN_SPREAD):
        problem = (
            f"their dependence is still {after:.2f}" if after > MAX_DEPENDENCE else "they cover only a corner of it"
        )
        warn(
            f"This pool cannot give {k} rows whose features are independent of the proxy: {problem}. Too few rows go "
            "against the pattern. Choose fewer, add such rows, or adjust for the proxy when fitting."
        )
    return Selection(indices, before, after)


def _wanted_shares(proxy: Array) -> Array:
    """Return each row's share in the mix of proxy values that the set is to have.

    The set's labels keep the confounder's mean effect over that mix. Two levels stand for its two sides, and the point
    at which it has no effect may lie anywhere between. So they are evened out, as matched pairs would do it, which
    leaves at most half of their gap. A rare level is raised less, lest a few unusual rows move every prediction.
    """
    is_first = (proxy == proxy[0]).all(1)
    if np.ptp(proxy[~is_first], axis=0).any():
        return np.full(len(proxy), 1 / len(proxy), proxy.dtype)
    is_rarer = is_first if is_first.mean() < 0.5 else ~is_first
    share = min(0.5, MAX_OVERSAMPLING * is_rarer.mean())
    return np.where(is_rarer, share / is_rarer.sum(), (1 - share) / (~is_rarer).sum()).astype(proxy.dtype)


def _herd(features: Array, proxy: Array, agreement: Array, k: int) -> Indices:
    """Greedily minimise the set's squared covariance with the proxy, and the squared drift of its two means.

    The one direction that best predicts the proxy would drown among the features, so its covariance, the sum of the
    rows' `agreement`, counts again. A row is not charged for its own share of that, which would crowd the set into
    the middle of the pool.
    """

    def kernel(by_features: Array, by_proxy: Array) -> Array:
        return by_features * by_proxy + FEATURE_MARGIN_WEIGHT * by_features + PROXY_MARGIN_WEIGHT * by_proxy

    cost = kernel(np.einsum("ij,ij->i", features, features), np.einsum("ij,ij->i", proxy, proxy)).astype(float)
    chosen = np.empty(k, dtype=int)
    for rank in range(k):
        chosen[rank] = best = cost.argmin()
        cost += 2 * kernel(features @ features[best], proxy @ proxy[best])
        cost += agreement * agreement[best]
        cost[best] = np.inf
    return chosen


def _cross_fitted(basis: Array, proxy: Array, seed: int) -> Array:
    """Return what the features predict of each row's proxy, by a ridge regression on the other rows."""
    sample = np.random.default_rng(seed).permutation(len(basis))[:SAMPLE_ROWS]
    penalty = RidgeCV(np.logspace(-2, 3, 11)).fit(basis[sample].astype(float), proxy[sample]).alpha_
    predicted = np.empty_like(proxy)
    for rest, held in KFold(min(5, len(basis)), shuffle=True, random_state=seed).split(basis):
        ridge = Ridge(penalty, fit_intercept=False).fit(basis[rest], proxy[rest])
        predicted[held] = ridge.predict(basis[held]).reshape(len(held), -1)
    return predicted


def _by_predictability(propensity: Array, proxy: Array) -> tuple[Array, Array]:
    """Return the predicted proxy and the true one, with each direction weighted by how much of it is predicted.

    Of a proxy with many levels the features often predict one contrast, whose dependence the others would dilute.
    """
    _, spreads, directions = np.linalg.svd(propensity - propensity.mean(0), full_matrices=False)
    weights = directions.T * spreads / max(spreads[0], 1e-30)
    return _unit(propensity @ weights), _unit(proxy @ weights)


def _with_curves(points: Array, seed: int) -> Array:
    """Return the points beside their RBF features, which get half of the variance."""
    curves = Nystroem(gamma=0.5, n_components=min(LANDMARKS, len(points)), random_state=seed).fit_transform(points)
    return np.hstack([points, _unit(curves)]) / np.float32(np.sqrt(2))


def _unit(points: Array) -> Array:
    """Centre the points, and scale them to a total variance of one."""
    points = (points - points.mean(0, dtype=float).astype(points.dtype)).astype(np.float32, copy=False)
    points /= max(np.sqrt(np.einsum("ij,ij->i", points, points).mean()), 1e-12)
    return points


def _correlation(first: Array, second: Array) -> float:
    return float((_unit(first) * _unit(second)).sum(1).mean())


# Which rows to label next.

MAX_CANDIDATES = 2000  # enough to stand for any pool, and each costs a first pass
MAX_SUGGESTIONS = 500
WIDTH = 4.0  # of the RBF kernel, in mean squared distances
NOISE = 0.1  # a label's variance, where the kernel's is about one


def candidates(pool: Rows, labelled: Indices, k: int, seed: int) -> Indices:
    """Return the positions from which `k` are to be chosen: one for each text that has no label yet.

    `labelled` has the digests of the texts that have one.
    """
    check_count("k", k)
    digests = pool.text_digests
    firsts = np.sort(np.unique(digests, return_index=True)[1])
    found = firsts[~np.isin(digests[firsts], labelled) & ~pool.blank[firsts]]
    if k > min(len(found), MAX_SUGGESTIONS):
        raise InputError(f"k={k} is more than the {len(found):,} new texts, or the limit of {MAX_SUGGESTIONS}.")
    if len(found) > MAX_CANDIDATES:
        return np.sort(np.random.default_rng(seed).choice(found, MAX_CANDIDATES, replace=False))
    return found


def most_informative(rows: Output, labelled: int, k: int) -> Indices:
    """Choose greedily the `k` rows whose labels would most lower a Gaussian process's variance over the unlabelled.

    `rows` is a batch of one that starts with the `labelled` ones. Indices count from the first row after those.
    """
    covariance = WIDTH * np.exp(-Geometry(rows).distances(rows).mean(0)[0] / WIDTH)
    chosen: list[int] = []
    for step in range(labelled + k):
        best = step
        if step >= labelled:
            pool = covariance[labelled:, labelled:]
            gain = np.einsum("ij,ij->j", pool, pool) / (pool.diagonal() + NOISE)
            gain[chosen] = -1
            chosen.append(int(gain.argmax()))
            best = labelled + chosen[-1]
        covariance -= np.outer(covariance[best], covariance[best] / (covariance[best, best] + NOISE))
    return np.array(chosen)
