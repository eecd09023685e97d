"""Pairwise judges: exchanging the two texts mirrors every result."""

import io

import numpy as np
import pandas as pd
import pytest

from ddbias_llm import DDbiasPipeline
from ddbias_llm.errors import InputError
from tests import judged
from tests.allowed_warnings import allowing
from tests.format_1 import count_letters

pytestmark = allowing("order of choices", "low mass", "no examples", "few examples", "far text")

SIDES = {"choices": ["A", "tie", "B"], "swap": ("a", "b")}
ASKED = {"instruction": "{question}\nA: {a}\nB: {b}\nA or B?", **SIDES}


def pairs(count, seed=0):
    """The text that says "good" more often wins, and the judge also likes the longer one."""
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame({"a": judged.texts(rng, count), "b": judged.texts(rng, count)})
    lead, longer = (rows["b"].str.count(word) - rows["a"].str.count(word) for word in ("good", " "))
    label, judge = (np.array(SIDES["choices"])[np.sign(x).astype(int) + 1] for x in (lead, lead + longer // 5))
    return rows.assign(label=label, judge=judge, question=rng.choice(["Is the soup warm?", "Good table?"], count))


def exchanged(rows):
    other = rows[["label", "judge"]].replace({"A": "B", "B": "A"})
    return rows.assign(a=rows["b"], b=rows["a"], **other)


def assert_mirrored(details, other, total, tolerance):
    for name, twin in {"first_pass": "first_pass", "prediction": "prediction", "lower": "upper"}.items():
        np.testing.assert_allclose(details[name] + other[twin], total, rtol=0, atol=tolerance, err_msg=name)
    np.testing.assert_allclose(details["position_bias"], other["position_bias"], atol=tolerance)
    assert details["correction"].abs().max() > 1e-3


def test_the_first_pass_averages_both_orders(model_folder):
    rows = pairs(3)
    rows.loc[2, "b"] = rows["a"][2]
    single = DDbiasPipeline(model_folder, **ASKED | {"swap": None})
    given, other = single.predict(rows), single.predict(exchanged(rows))
    details = DDbiasPipeline(model_folder, **ASKED).predict_details(rows)
    np.testing.assert_allclose(details["first_pass"], (given + 2 - other) / 2, atol=1e-5)
    np.testing.assert_allclose(details["position_bias"], (given + other) / 2 - 1, atol=1e-5)
    assert details["first_pass"][2] == 1


@pytest.mark.parametrize(
    "options",
    [
        {"label_range": (-1, 1)},
        {"second_pass": "prompt", "neighbours": 3},
        {"second_pass": "solve", "first_pass": "context"},
        {"second_pass": "solve", "embedder": count_letters},
    ],
    ids=["auto", "prompt", "context", "embedder"],
)
@pytest.mark.filterwarnings("ignore:.* holds the clean texts")
def test_a_models_results_are_mirrored_also_once_saved(model_folder, tmp_path, options):
    clean, new = pairs(10), pairs(3, seed=1)
    pipe = DDbiasPipeline(model_folder, **ASKED, **options).fit(clean, clean["label"])
    pipe.save(tmp_path / "fit")
    loaded = DDbiasPipeline.load(tmp_path / "fit", embedder=options.get("embedder"))
    details = pipe.predict_details(new, 0.5)
    assert_mirrored(details, loaded.predict_details(exchanged(new), 0.5), sum(pipe.label_range_), 1e-4)


def test_confounded_rows_leave_the_results_mirrored(model_folder):
    clean, new, plenty = pairs(12), pairs(3, seed=1), pairs(24, seed=2)
    pipe = DDbiasPipeline(model_folder, **ASKED, second_pass="solve")
    pipe.fit(clean, clean["label"], confounded=(plenty, plenty["label"]))
    assert_mirrored(pipe.predict_details(new, 0.5), pipe.predict_details(exchanged(new), 0.5), 2, 1e-4)


@pytest.mark.parametrize("full", [False, True])
def test_given_scores_are_mirrored_and_corrected(full, tmp_path):
    def columns(rows):
        lengths = rows["b"].str.len() / (rows["a"].str.len() + rows["b"].str.len())
        further = {"scores": rows[["judge"]].assign(second=2 * lengths), "context": rows["question"]}
        return further if full else {"scores": rows["judge"]}

    clean, new = pairs(50), pairs(60, seed=1)
    pipe = DDbiasPipeline(None, **SIDES).fit(clean, clean["label"], **columns(clean))
    pipe.save(tmp_path / "fit")
    details = pipe.predict_details(new, 0.5, **columns(new))
    other = DDbiasPipeline.load(tmp_path / "fit").predict_details(exchanged(new), 0.5, **columns(exchanged(new)))
    assert_mirrored(details, other, 2, 1e-5)
    truth = new["label"].map(SIDES["choices"].index)
    assert judged.rmse(details["prediction"], truth) < judged.rmse(details["first_pass"], truth)
    assert pipe.evaluate().sentence
    assert pipe.evaluate(new, new["label"], **columns(new)).sentence


def test_the_order_of_the_clean_pairs_sides_does_not_matter():
    clean, new = pairs(30), pairs(5, seed=1)
    winner_first = clean.mask(clean["label"] == "B", exchanged(clean))
    given, turned = (
        DDbiasPipeline(None, **SIDES).fit(rows, rows["label"], scores=rows["judge"]).predict(new, scores=new["judge"])
        for rows in (clean, winner_first)
    )
    np.testing.assert_allclose(given, turned, atol=1e-5)


def test_a_pair_in_the_other_order_is_a_copy():
    clean = pd.concat([pairs(8), exchanged(pairs(8))[:1]], ignore_index=True)
    with pytest.warns(UserWarning, match=r"Duplicate texts \(row 8\)"):
        DDbiasPipeline(None, **SIDES).fit(clean, clean["label"], scores=clean["judge"])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"swap": "ab"}, "two different fields"),
        ({"swap": ("a", "a")}, "two different fields"),
        ({"swap": ("a", "c")}, "swap names 'c'"),
        ({"instruction": None}, "names both fields"),
        ({"choices": {"A": 0, "tie": 0.2, "B": 1}}, "mirror each other"),
    ],
)
def test_bad_settings(model_folder, options, cause):
    with pytest.raises(InputError, match=cause):
        DDbiasPipeline(model_folder, **ASKED | options).predict(pairs(2))


def test_the_command_line(ddbias, model_folder, tmp_path):
    (rows := pairs(8)).to_csv(clean := tmp_path / "clean.csv", index=False)
    options = "--model", model_folder, "--instruction", ASKED["instruction"], "--choices", "A,tie,B", "--swap", "a", "b"
    status, _, errors = ddbias("fit", *options, "--second-pass", "solve", "--clean", clean, "--save", tmp_path / "fit")
    assert status == 0, errors
    results = pd.read_csv(io.StringIO(ddbias("predict", "--fitted", tmp_path / "fit", "--input", clean)[1]))
    expected = DDbiasPipeline(model_folder, **ASKED, second_pass="solve").fit(rows, rows["label"]).predict_details(rows)
    pd.testing.assert_frame_equal(results[expected.columns], expected, atol=1e-4)
