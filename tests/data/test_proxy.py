import numpy as np
import pandas as pd
import pytest

from tests import tiny
from tests.allowed_warnings import allowing

pytestmark = allowing("low mass", "no examples", "copies")

CLEAN, NEW = tiny.TEXTS[:48], tiny.TEXTS[48:60]


@pytest.fixture
def confounded(make_pipe):
    """Labels that are the first pass, plus 0.8 in the north, where the first pass tends to be high."""
    first = make_pipe().predict(CLEAN + NEW)
    rng = np.random.default_rng(0)
    north = (first[:48] > np.median(first[:48])) ^ (rng.random(48) < 0.2)
    return first[:48] + 0.8 * north - 0.4 + rng.normal(0, 0.02, 48), north, first[48:] - 0.4


def test_without_the_proxy_the_solver_learns_its_effect_from_the_first_pass(make_pipe, confounded):
    labels, north, southern = confounded
    assert np.abs(make_pipe().fit(CLEAN, labels).predict(NEW) - southern - 0.8 * north.mean()).max() > 0.15


@pytest.mark.parametrize("options", [{}, {"second_pass": "prompt", "neighbours": "all"}], ids=str)
def test_the_proxys_effect_is_removed(make_pipe, confounded, options):
    labels, north, southern = confounded
    proxy = np.where(north, "north", "south")
    pipe = make_pipe(**options)
    unadjusted = pipe.fit(CLEAN, labels).predict_details(NEW)
    assert (unadjusted["upper"] - unadjusted["lower"]).min() > 0.5  # The proxy's effect passes for noise.
    for reference, effect in [(None, 0.8 * north.mean()), ("south", 0), ("north", 0.8)]:
        details = pipe.fit(CLEAN, labels, proxy=proxy, proxy_reference=reference).predict_details(NEW)
        np.testing.assert_allclose(details["prediction"], southern + effect, atol=0.05)
        assert (details["upper"] - details["lower"]).max() < 0.25


def test_numeric_and_several_proxies(make_pipe, confounded):
    labels, north, southern = confounded
    proxy = pd.DataFrame({"side": 2.0 * north - 1, "day": ["Sat", "Sun", "Mon"] * 16})
    pipe = make_pipe().fit(CLEAN, labels, proxy=proxy, proxy_reference={"side": 0})
    np.testing.assert_allclose(pipe.predict(NEW), southern + 0.4, atol=0.05)


def test_duplicates_average_their_proxy_with_their_label(make_pipe, confounded):
    labels, north, southern = confounded
    twins = labels[:10] + np.where(north[:10], -0.8, 0.8)
    pipe = make_pipe().fit(CLEAN + CLEAN[:10], [*labels, *twins], proxy=[*north, *~north[:10]], proxy_reference=False)
    np.testing.assert_allclose(pipe.predict(NEW), southern, atol=0.05)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"proxy_reference": "a"}, "no proxy was given"),
        ({"proxy": ["a", "b"] * 24, "proxy_reference": "c"}, "'c' is not a value"),
        ({"proxy": {"x": ["a", "b"] * 24}, "proxy_reference": {"y": "a"}}, "names 'y'"),
        ({"proxy": [0.5, 1] * 24, "proxy_reference": "a"}, "not a number"),
    ],
)
def test_bad_references(make_pipe, options, cause):
    with pytest.raises(ValueError, match=cause):
        make_pipe().fit(CLEAN, tiny.LABELS[:48], **options)
