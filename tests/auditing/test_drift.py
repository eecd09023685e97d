import numpy as np
import pytest

from ddbias_llm.auditing.analyses.drift import find_drift
from tests.allowed_warnings import allowing
from tests.auditing.sheets import SETTINGS, scored, table

pytestmark = allowing("unread", "off scale")


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda new: new, "No drift"),
        (lambda new: new.assign(label=new["truth"]), "No drift"),
        (lambda new: new.assign(judge=new["judge"] + 0.5 * new["judge"].std()), "mean score rose"),
        (lambda new: new.assign(judge=new["judge"].sample(frac=1, random_state=0).to_numpy()), "favour length less"),
        (lambda new: new.assign(judge=20 * new["judge"]), "no score on the scale"),
        (lambda new: new.assign(text=new["text"] + " " + new["text"]), "texts are longer"),
        (lambda new: new.replace({"system": {"plain": "novel"}}), "has not seen novel"),
        (lambda new: new.assign(label=(new["truth"] - 0.5).clip(1, 5)), "labels lie below"),
    ],
)
def test_drift(result, change, said):
    drift = result.drift(change(table(300, seed=1).drop(columns="label")))
    assert said in drift.sentence and drift.drifted is (said != "No drift")


def rows(rng, shift=0.0, errors=None):
    scores, systems = rng.normal(5, 1, 200), np.arange(200) % 3
    labels = np.full(200, np.nan) if errors is None else scores + rng.normal(0, errors, 200)
    return scored(scores + shift, labels, systems, length=rng.normal(size=200), lists=rng.normal(size=200))


@pytest.mark.parametrize(("shift", "least", "most"), [(0, 0, 0.08), (0.5, 0.95, 1)])
def test_an_unchanged_judge_seldom_drifts_and_a_shifted_one_nearly_always(shift, least, most):
    rng = np.random.default_rng(0)
    assert least <= np.mean([find_drift(rows(rng), SETTINGS, rows(rng, shift)).drifted for _ in range(300)]) <= most


def test_a_larger_error_is_drift_and_a_smaller_one_is_not():
    rng = np.random.default_rng(0)
    precise, noisy = rows(rng, errors=0.3), rows(rng, errors=1)
    (change,) = find_drift(precise, SETTINGS, noisy).finding.facts["changes"]
    assert change.facts["measure"] == "error" and change.facts["after"] > change.facts["before"]
    assert not find_drift(noisy, SETTINGS, precise).drifted
