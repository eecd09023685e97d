import numpy as np
import pandas as pd
import pytest

from ddbias_llm import select_unbiased
from tests import tiny


def pool(kind, rows=3000, seed=0):
    """Features, a proxy, and the hidden number that moves both."""
    rng = np.random.default_rng(seed)
    hidden = rng.normal(size=rows)
    proxy = {
        "categorical": np.array(["west", "centre", "east"])[np.digitize(hidden, [-1, 0.3])],
        "numeric": 1000 * hidden,
        # Across the date line, where longitudes jump.
        "place": pd.DataFrame({"Latitude": rng.normal(-17, 1, rows), "lon": (2 * hidden + 360) % 360 - 180}),
        "several": {"noise": rng.choice(["a", "b"], rows), "income": hidden},
    }[kind]
    if kind == "categorical":
        hidden = np.digitize(hidden, [-1, 0.3]).astype(float)
    features = rng.normal(size=(rows, 6)) + np.outer(hidden / hidden.std(), [1, 1, -0.5, 0, 0, 0])
    return features * [1, 100, 1, 1, 1, 1], proxy, hidden


def strongest_correlation(features, hidden):
    return np.abs(np.corrcoef(features[:, :3].T, hidden)[-1, :-1]).max()


@pytest.mark.parametrize("kind", ["categorical", "numeric", "place", "several"])
def test_every_prefix_is_balanced(kind):
    features, proxy, hidden = pool(kind)
    chosen = select_unbiased(features, proxy, k=60)
    assert len(set(chosen.indices)) == 60
    assert chosen.dependence_after < 0.1 < 0.3 < chosen.dependence_before
    assert strongest_correlation(features, hidden) > 0.65
    for size, most in [(15, 0.35), (30, 0.2), (60, 0.15)]:
        first = chosen.indices[:size]
        assert strongest_correlation(features[first], hidden[first]) < most
        assert hidden[first].std() > 0.6 * hidden.std()
    assert list(select_unbiased(features, proxy, k=15).indices) == list(chosen.indices[:15])


def test_levels_keep_their_shares():
    features, proxy, _ = pool("categorical")
    indices = select_unbiased(features, proxy).indices
    for size in (15, 30, 60):
        for level in set(proxy):
            assert abs((proxy[indices[:size]] == level).sum() - size * (proxy == level).mean()) <= 2


@pytest.mark.parametrize("levels", [("high", "low"), (3.5, 2.0), (True, False)])
@pytest.mark.parametrize(("in_pool", "chosen"), [(0.35, 0.5), (0.65, 0.5), (0.1, 0.2), (0.9, 0.8)])
def test_two_levels_are_evened_out_but_a_rare_one_at_most_doubles(levels, in_pool, chosen):
    rng = np.random.default_rng(0)
    is_high = np.arange(600) < 600 * in_pool
    features = rng.normal(size=(600, 4)) + np.outer(is_high, [1, 1, 0, 0])
    indices = select_unbiased(features, np.where(is_high, *levels)).indices
    for size in (15, 30, 60):
        assert abs(is_high[indices[:size]].sum() - size * chosen) <= 1
    assert strongest_correlation(features[indices], is_high[indices]) < 0.2
    np.testing.assert_allclose(features[indices].mean(0), features.mean(0), atol=0.25)


def test_dependence_that_is_not_linear():
    rng = np.random.default_rng(0)
    wide = rng.random(3000) < 0.5
    features = rng.normal(size=(3000, 2)) * np.where(wide, 2, 1)[:, None]
    indices = select_unbiased(features, wide).indices
    radius = np.linalg.norm(features, axis=1)
    assert abs(np.corrcoef(radius[indices], wide[indices])[0, 1]) < 0.15 < 0.45 < np.corrcoef(radius, wide)[0, 1]


@pytest.mark.parametrize("model", [None, "causal", "sentence-transformers/all-MiniLM-L6-v2"])
def test_texts(model, model_folder):
    rng = np.random.default_rng(0)
    mention = rng.random(400) < 0.5
    texts = [rng.choice(tiny.TEXTS) + " The waiter was there." * int(own) for own in mention]
    proxy = mention ^ (rng.random(400) < 0.15)
    indices = select_unbiased(texts, proxy, 40, model=model_folder if model == "causal" else model).indices
    assert abs(np.corrcoef(mention[indices], proxy[indices])[0, 1]) < 0.3


@pytest.mark.parametrize("gap", [0, 6])
def test_a_pool_without_overlap_is_warned_of(gap):
    features = np.random.default_rng(0).normal(size=(2000, 3))
    proxy = features[:, 0] > 0
    features[:, 0] += gap * proxy
    with pytest.warns(UserWarning, match="cannot give 60 rows"):
        select_unbiased(features, proxy)


def test_an_independent_pool_is_not():
    rng = np.random.default_rng(0)
    assert select_unbiased(rng.normal(size=(500, 5)), rng.choice(["a", "b"], 500)).dependence_before < 0.1


def test_bad_input():
    features, proxy, _ = pool("numeric", rows=100)
    holed = features.copy()
    holed[7, 2] = np.nan
    for arguments, cause in [
        ((features, proxy, 101), "more than the pool's 100"),
        ((features, proxy[1:]), "100 rows but 99"),
        ((features, ["one"] * 100), "same in every row"),
        ((features, [f"id{n}" for n in range(100)]), "like an id"),
        ((features, "city"), "a value for each row"),
        ((holed, proxy), "feature 2 .* row 7"),
        ((features, holed[:, 2]), "proxy 0 .* row 7"),
        ((features, {"lat": proxy, "lon": proxy}), "degrees"),
    ]:
        with pytest.raises(ValueError, match=cause):
            select_unbiased(*arguments)


def test_one_contrast_among_many_levels_is_not_diluted():
    rng = np.random.default_rng(0)
    city = rng.integers(12, size=3000)
    features = rng.normal(size=(3000, 6)) + 1.2 * (city % 2)[:, None] * [1, 1, 0, 0, 0, 0]
    chosen = select_unbiased(features, [f"city {n}" for n in city])
    assert chosen.dependence_before > 0.55
    assert abs(np.corrcoef(features[chosen.indices, :2].sum(1), city[chosen.indices] % 2)[0, 1]) < 0.15
