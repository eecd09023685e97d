import warnings
from dataclasses import replace

import numpy as np
import pytest

from ddbias_llm import audit, draw_labels
from ddbias_llm.auditing.analyses.drift import find_drift
from tests.allowed_warnings import allowing
from tests.auditing.sheets import OPTIONS, SETTINGS, scored, table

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


def rows_of(rng, systems, shift=0.0):
    """The systems differ in their scores, their lengths and the judge's error."""
    count = len(systems)
    scores = rng.normal(3 + 2 * systems, 0.5 + 0.3 * systems)
    labels = np.where(rng.random(count) < 0.3, scores + rng.normal(systems - 1, 0.5), np.nan)
    return scored(scores + shift, labels, systems, length=rng.normal(systems), lists=rng.normal(size=count))


@pytest.mark.parametrize("mix", [[0], [2], [0, 0, 0, 0, 1, 2]])
@pytest.mark.parametrize(("shift", "least", "most"), [(0, 0, 0.1), (1, 0.95, 1)])
def test_another_mix_of_systems_is_no_drift_and_hides_none(mix, shift, least, most):
    rng = np.random.default_rng(0)
    sheets = ((rows_of(rng, np.arange(240) % 3), rows_of(rng, np.resize(mix, 90), shift)) for _ in range(60))
    assert least <= np.mean([find_drift(audited, SETTINGS, later).drifted for audited, later in sheets]) <= most


def test_one_system_alone_is_compared_with_its_own_share_of_unscored_rows(sheet):
    def mostly_unscored(rows):
        return rows.assign(judge=rows["judge"].mask((rows["system"] == "wordy") & (rows.index >= 150)))

    with warnings.catch_warnings(action="ignore"):
        result = audit(mostly_unscored(sheet), **OPTIONS)
        later = mostly_unscored(table(seed=1).drop(columns="label"))
        assert not result.drift(later[later["system"] == "wordy"]).drifted
        assert "no score" in result.drift(later.replace({"system": {"wordy": "plain"}})).sentence


def test_a_system_that_is_a_number_in_one_sheet_and_a_text_in_the_other_is_the_same():
    audited = rows(np.random.default_rng(0))
    later = replace(audited, system_names=["1", "2", "3"])
    assert not find_drift(replace(audited, system_names=[1, 2, 3]), SETTINGS, later).drifted


def test_names_that_differ_in_case_are_warned_of_in_audit_label_and_drift(sheet, result):
    mixed = sheet.assign(system=sheet["system"].mask(sheet.index % 2 == 0, sheet["system"].replace("plain", "Plain")))
    both = "'[Pp]lain' and '[Pp]lain'"
    with pytest.warns(UserWarning, match=both):
        audit(mixed[:120], **OPTIONS)
    with pytest.warns(UserWarning, match=both):
        draw_labels(mixed, system="system")
    with pytest.warns(UserWarning, match=both):
        result.drift(sheet.replace({"system": {"plain": "Plain"}}))


def test_a_later_sheet_needs_neither_the_labels_nor_the_raters_names(sheet):
    audited = sheet[:150].rename(columns={"label": "human"}).assign(who="ann")
    result = audit(audited, label="human", rater="who", **OPTIONS)
    assert not result.drift(audited.drop(columns="who")).drifted
    assert not result.drift(audited.drop(columns=["who", "human"])).drifted
