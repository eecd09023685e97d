import numpy as np
import pytest

from ddbias_llm.paper.baselines import dmcee_style, plain_regression, sc_style


def confounded(seed, strength=1.0):
    """Ten features that share a hidden cause of the label, and noisy proxies of it."""
    rng = np.random.default_rng(seed)
    hidden = rng.normal(size=3000)
    features = rng.normal(size=(3000, 10)) + 0.8 * hidden[:, None]
    truth = features[:, :4] @ [0.5, -0.4, 0.3, -0.2]
    labels = truth + strength * hidden + rng.normal(0, 0.3, 3000)
    proxies = hidden[:, None] + rng.normal(0, 0.3, (3000, 30))
    return features[:2000], labels[:2000], proxies[:2000], features[2000:], truth[2000:]


@pytest.mark.parametrize("seed", range(3))
def test_each_beats_plain_regression_where_its_assumption_holds(seed):
    features, labels, proxies, queries, truth = confounded(seed)
    plain = np.abs(plain_regression(features, labels, queries) - truth).mean()
    assert np.abs(dmcee_style(features, labels, proxies, queries) - truth).mean() < 0.2 * plain
    assert np.abs(sc_style(features, labels, queries) - truth).mean() < 0.4 * plain


def test_without_confounding_plain_regression_is_right_and_sc_removes_a_real_effect():
    features, labels, _, queries, truth = confounded(0, strength=0)
    plain = np.abs(plain_regression(features, labels, queries) - truth).mean()
    assert plain < 0.05 < np.abs(sc_style(features, labels, queries) - truth).mean()
