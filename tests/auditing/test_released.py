"""What released audits gave and saved is still there. The fixtures are never regenerated.

Release 0.3 wrote all of them, except that `method-3*.json` are the same audits under method 3.
"""

import json
from pathlib import Path

import pandas as pd
import pytest

from ddbias_llm import Audit, DDbiasPipeline, audit

FOLDER = Path(__file__).parents[1] / "fixtures" / "audit-1"
SINGLE = ["sheet.csv", "--system-column", "system", "--scale", 1, 5]
AUDITED = [*SINGLE, "--labels", "filled.xlsx", "--covariate", "price", "--new", "sheet.csv", "--context-column", ""]
PAIRS = ["pairs.csv", "--labels", "filled-pairs.csv", "--scale", 0, 1]
PAIRS += [part for name in ("text", "system") for side in "ab" for part in (f"--{name}-column", f"{name}_{side}")]

TABLES = {
    "means": ("system", ["rows", "labelled", "judge", "mean", "lower", "upper", "best_rank", "worst_rank"]),
    "differences": (None, ["a", "b", "difference", "lower", "upper"]),
    "biases": ("term", ["effect", "lower", "upper", "found", "sentence"]),
    "rows": (None, ["text", "first_pass", "correction", "prediction", "lower", "upper", "numeric_mass"]),
}


@pytest.fixture(autouse=True)
def _among_the_fixtures(monkeypatch):
    monkeypatch.chdir(FOLDER)


def leaves(value, path=()):
    """Each number, text or truth value of some JSON, under the keys and positions that lead to it."""
    if not isinstance(value, dict | list):
        return {path: value}
    parts = value.items() if isinstance(value, dict) else enumerate(value)
    return {place: leaf for key, part in parts for place, leaf in leaves(part, (*path, key)).items()}


def test_the_attributes_are_there():
    sheet = pd.read_csv("sheet.csv").drop(columns="context")
    result = audit(sheet.assign(second=sheet["truth"]), label=["label", "second"], scale=(1, 5), system="system")
    assert isinstance(result, Audit) and isinstance(result.pipeline, DDbiasPipeline)
    for name, (index, columns) in TABLES.items():
        assert getattr(result, name).index.name == index and set(columns) <= set(getattr(result, name))
    assert result.verdict == "helps" and "The correction helps" in result.sentence
    assert [type(line) for line in result.summary] == [str] * 3 and result.notes == []
    assert (result.agreement.rows, result.agreement.difference, result.agreement.floor) == (12, 0, 0)
    assert "differ by 0.00" in result.agreement.sentence(2)
    drift = result.drift(sheet)
    assert drift.drifted is False and str(drift) == drift.sentence


def test_the_json_has_every_released_field_with_its_type(ddbias):
    now = leaves(json.loads(ddbias("audit", *AUDITED, "--json")[1]))
    released = leaves(json.loads(Path("method-2.json").read_text(encoding="utf-8")))
    assert {place: type(now[place]) for place in released} == {place: type(leaf) for place, leaf in released.items()}


@pytest.mark.parametrize(("flags", "name"), [(AUDITED, "method-3.json"), (PAIRS, "method-3-pairs.json")])
def test_the_figures_are_as_they_were_or_within_their_intervals(ddbias, flags, name):
    now = json.loads(ddbias("audit", *flags, "--json")[1])
    pinned = json.loads(Path(name).read_text(encoding="utf-8"))
    assert (now["verdict"], now["labels"]) == (pinned["verdict"], pinned["labels"])
    effects, pinned_effects = ({bias["term"]: bias["effect"] for bias in one["biases"]} for one in (now, pinned))
    # The sheet's own labels and the filled file's are two raters', which moves the effects a little.
    assert {term: effects[term] for term in pinned_effects} == pytest.approx(pinned_effects, abs=3e-3)
    means = {system["system"]: system["mean"] for system in now["means"]}
    assert all(system["lower"] < means[system["system"]] < system["upper"] for system in pinned["means"])


def test_the_ids_are_the_released_ones(ddbias, tmp_path):
    assert ddbias("label", *SINGLE, "-k", 78, "--output", tmp_path / "todo.csv")[0] == 0
    assert sorted(pd.read_csv(tmp_path / "todo.csv")["id"]) == list(pd.read_csv("ids.csv")["id"])


@pytest.mark.parametrize(("flags", "labels"), [(AUDITED, 42), (PAIRS, 30)])
def test_filled_sheets_find_their_rows(ddbias, flags, labels, tmp_path):
    assert ddbias("audit", *flags, "--output", tmp_path / "rows.csv")[0] == 0
    labelled = pd.read_csv(tmp_path / "rows.csv").dropna(subset="label")
    assert len(labelled) == labels and (labelled["label"] == labelled["truth"]).all()


def test_a_saved_audit_predicts_as_it_did():
    sheet = pd.read_csv("sheet.csv")
    pipe = DDbiasPipeline.load("saved")
    details = pipe.predict_details(sheet["text"], scores=sheet["judge"], covariates=sheet[["price", "system"]])
    pd.testing.assert_frame_equal(details[["prediction", "lower", "upper"]], pd.read_csv("saved.csv"), atol=1e-5)
