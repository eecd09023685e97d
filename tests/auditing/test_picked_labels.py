from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from ddbias_llm import audit
from ddbias_llm.auditing.analyses.biases import find_leniency
from ddbias_llm.auditing.analyses.ranking import rank_systems
from ddbias_llm.auditing.analyses.scorecard import score_judges
from ddbias_llm.auditing.analyses.trust import find_caveats
from ddbias_llm.auditing.scored import Settings
from ddbias_llm.errors import InputError
from ddbias_llm.stats.sampling import Pool

pytestmark = pytest.mark.filterwarnings("ignore:(The labelled rows'|No label stands for):UserWarning")

ROWS = 200
OPTIONS = {"text": None, "scale": (0, 1), "system": "system"}
SETTINGS = Settings(0.9, 0)


def verdicts():
    """The judge passes 80% of the rows. A tenth of those should fail, and half of the others should pass."""
    place = np.tile(np.arange(ROWS), 3)
    judge = place >= 40
    truth = np.where(judge, place % 10 != 0, place % 2 == 0)
    table = pd.DataFrame({"system": np.repeat(list("abc"), ROWS), "judge": 1.0 * judge, "truth": 1.0 * truth})
    return table.assign(place=place, odd=place % 7 < 3)


def labelled(table, is_labelled):
    return table.assign(label=table["truth"].where(is_labelled))


@pytest.fixture(scope="module")
def failures_only():
    table = verdicts()
    return audit(labelled(table, table["place"] < 12), **OPTIONS, by="odd")


@pytest.fixture(scope="module")
def half_failures():
    table = verdicts()
    return audit(labelled(table, table["place"].between(20, 59)), **OPTIONS)


def test_labels_of_failures_alone_leave_the_passed_rows_open(failures_only):
    for means in (failures_only.means, failures_only.slices):
        assert (means["lower"] < 0.2).all() and (means["upper"] > 0.85).all()
    overall = failures_only.biases.loc["overall"]
    assert overall["lower"] < -0.02 < overall["upper"] and not failures_only.biases["found"].any()
    intercept = failures_only.regress("odd").loc["intercept"]
    assert intercept["lower"] < 0.2 and intercept["upper"] > 0.85


def test_labels_of_failures_alone_give_no_figure_for_the_judge(failures_only, tmp_path):
    assert failures_only.scorecard.loc["judge", ["accuracy", "tpr", "tnr", "offset"]].isna().all()
    assert "too few of the rows" in failures_only.trust
    assert any("No label stands for 480 of the rows" in note for note in failures_only.notes)
    with pytest.raises(InputError, match="No label stands for 480 of the 600 rows"):
        failures_only.threshold(precision=0.9)
    failures_only.save_report(tmp_path / "report.html")
    assert "nan" not in (tmp_path / "report.html").read_text("utf-8").split() + str(failures_only).split()


def test_picked_labels_give_no_verdict_on_correcting(half_failures):
    assert half_failures.verdict == "cannot tell" and "no random draw" in half_failures.summary[-1]


def test_further_labels_can_narrow_what_picked_ones_leave_open(failures_only):
    assert 10 < failures_only.labels_needed(0.4) < 150


def test_every_measure_weighs_the_verdicts_by_their_shares(half_failures):
    measures = half_failures.scorecard.loc["judge"]
    assert measures[["accuracy", "tpr", "offset"]].tolist() == pytest.approx([0.82, 0.72 / 0.82, -0.02])
    assert half_failures.biases.loc["overall", "effect"] == pytest.approx(-0.02)
    assert half_failures.regress("odd")["coefficient"] @ [1, verdicts()["odd"].mean()] == pytest.approx(0.82, abs=0.01)
    assert half_failures.threshold(recall=0.7).recall == pytest.approx(0.72 / 0.82)
    assert half_failures.means["mean"].tolist() == pytest.approx([0.82] * 3, abs=0.03)


def test_labels_of_short_answers_do_not_stand_for_long_ones():
    table = verdicts().assign(judge=1.0)
    table["text"] = [
        "word " * (1 + place) + system for place, system in zip(table["place"], table["system"], strict=True)
    ]
    result = audit(labelled(table, table["place"] < 10), scale=(0, 1), system="system")
    assert "lengths are unlike" in result.notes[0] and (result.means["upper"] - result.means["lower"] > 0.9).all()


@pytest.fixture(scope="module")
def grown():
    """System a has rows from 400 on that may be taken to have come after the draw. Their scores look fine."""
    rng = np.random.default_rng(0)
    truth = rng.uniform(0.6, 0.9, 550)
    table = pd.DataFrame({"system": ["b"] * 200 + ["a"] * 350, "truth": truth, "judge": rng.normal(truth, 0.05)})
    table["judge"] = table["judge"].clip(0, 1)
    return audit(labelled(table, (table.index < 400) & (table.index % 20 == 0)), **OPTIONS)._scored


def drawn_from(rows, count, *further_pools):
    drawn = rows.sheet.labelled[rows.sheet.labelled < count]
    return replace(rows, sheet=replace(rows.sheet, pools=[Pool(np.arange(count), drawn), *further_pools]))


def with_labels(rows, positions, value):
    labels = rows.labels.copy()
    labels[positions] = value
    return replace(rows, labels=labels, sheet=replace(rows.sheet, labels=labels, ratings=labels[:, None]))


@pytest.mark.parametrize("over", ["questions", "sheet"])
def test_old_labels_do_not_stand_for_rows_that_came_later(grown, over):
    rows = drawn_from(grown, 400)
    means = rank_systems(rows, Settings(0.9, 0, over)).means
    assert means.loc["a", ["lower", "upper"]].tolist() == pytest.approx([0.75 * 200 / 350, 300 / 350], abs=0.03)
    assert means.loc["b", "upper"] - means.loc["b", "lower"] < 0.1
    assert find_leniency(rows, SETTINGS).facts["upper"] > 0.75 * 150 / 550 - 0.01
    (note,) = find_caveats(rows, SETTINGS).notes
    assert (note.facts["count"], note.facts["systems"]) == (150, ["a"])


def test_later_rows_are_estimated_from_their_own_draw(grown):
    drawn = np.arange(400, 550, 30)
    rows = drawn_from(with_labels(grown, drawn, 0.0), 400, Pool(np.arange(400, 550), drawn))
    found = rank_systems(rows, SETTINGS).means.loc["a"]
    assert found["lower"] < 0.75 * 200 / 350 < found["upper"] < found["lower"] + 0.15


def test_a_label_that_was_not_drawn_counts_for_its_own_row_alone(grown):
    before = drawn_from(grown, 550)
    after = with_labels(before, np.arange(1, 11), 0.0)
    first, second = (rank_systems(rows, Settings(0.9, 0, "sheet")).means["mean"] for rows in (before, after))
    assert second["a"] == pytest.approx(first["a"])
    assert first["b"] - second["b"] == pytest.approx(0.75 * 10 / 200, abs=0.005)


def test_a_handful_of_new_rows_changes_next_to_nothing(grown):
    before, after = drawn_from(grown, 550), drawn_from(grown, 547)
    first, second = (rank_systems(rows, SETTINGS).means[["mean", "lower", "upper"]] for rows in (before, after))
    assert np.abs(first - second).to_numpy().max() < 0.007 and not find_caveats(after, SETTINGS).notes
    first, second = (score_judges(rows, SETTINGS).first_judge["error"] for rows in (before, after))
    assert second == pytest.approx(first, abs=0.001)
