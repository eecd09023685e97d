"""Labels whose range has an infinite end, and fitting in ratios."""

import io
import json
import math

import numpy as np
import pandas as pd
import pytest

from ddbias_llm import DDbiasPipeline, InputError
from tests import tiny

POSITIVE = (0, math.inf)


def prices(count=660):
    rng = np.random.default_rng(0)
    levels = rng.normal(size=count)
    texts = [" ".join(map(str, words)) for words in rng.integers(1000, size=(count, 4))]
    return pd.DataFrame({"text": texts, "guess": 30 * np.exp(0.7 * levels), "label": 50 * rng.lognormal(levels, 0.4)})


def fit(rows, **options):
    return DDbiasPipeline(None, **{"label_range": POSITIVE} | options).fit(
        rows["text"], rows["label"], scores=rows["guess"]
    )


def details(pipe, rows, **options):
    return pipe.predict_details(rows["text"], scores=rows["guess"], **options)


def is_in_ratios(pipe):
    return "ratios" in pipe.fitted_.coefficients


@pytest.mark.parametrize("unit", [1e-4, 1, 1e6])
def test_prices_are_fitted_as_their_logarithms_would_be(unit):
    rows = prices().eval(f"label = label * {unit}").eval(f"guess = guess * {unit}")
    clean, new = rows[:60], rows[60:]
    result = details(fit(clean), new, explain=True)
    logs = rows.assign(label=np.log(rows["label"]), guess=np.log(rows["guess"]))
    by_hand = np.exp(details(fit(logs[:60], label_range=(-math.inf, math.inf)), logs[60:])["prediction"])
    assert result["prediction"].to_numpy() == pytest.approx(by_hand, rel=0.02)
    assert result.filter(like="correction_").sum(axis=1).to_numpy() == pytest.approx(result["correction"])
    is_covered = new["label"].between(result["lower"], result["upper"])
    assert is_covered.mean() > 0.85 and is_covered[new["guess"].nlargest(60).index].mean() > 0.8


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_ratings_and_even_noise_stay_in_their_units():
    rng, rows = np.random.default_rng(0), prices(60)
    level = rng.uniform(30, 300, 60)
    assert not is_in_ratios(fit(rows.assign(guess=level, label=rng.normal(level, 5))))
    stars = rows.assign(label=np.ceil(rows["label"] / 60).clip(1, 5), guess=np.ceil(rows["guess"] / 40).clip(1, 5))
    assert not is_in_ratios(fit(stars, label_range=None)) and not is_in_ratios(fit(stars, label_range=(1, 5)))
    assert is_in_ratios(fit(rows, label_range=None))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_further_judge_counts_in_ratios_too(tmp_path):
    rows = prices(140)
    scores = rows[["guess"]].assign(other=rows["label"] * np.random.default_rng(1).lognormal(2, 0.05, 140))
    DDbiasPipeline(None, label_range=POSITIVE).fit(rows["text"][:40], rows["label"][:40], scores=scores[:40]).save(
        tmp_path
    )
    predictions = DDbiasPipeline.load(tmp_path).predict(rows["text"][40:], scores=scores[40:])
    assert np.abs(np.log(predictions / rows["label"][40:])).mean() < 0.1


@pytest.mark.filterwarnings("ignore:The other examples contradict")
def test_counts_may_be_zero():
    rows = prices(260).eval("label = label // 25").eval("guess = guess // 15")
    pipe = fit(rows[:60])
    result = details(pipe, rows[60:])
    assert is_in_ratios(pipe) and (rows["label"][:60] == 0).any() and result["lower"].min() == 0
    assert rows["label"][60:].between(result["lower"], result["upper"]).mean() > 0.85


def test_only_the_stated_end_is_a_bound():
    pipe = fit(rows := prices(30))
    with pytest.warns(UserWarning) as said:
        huge, zero, failed = pipe.predict(rows["text"][:3], scores=[1e7, 0, -1])
    assert huge > 1e7 and 0 <= zero < rows["label"].min() and np.isnan(failed)
    assert "outside the labels' range of 0 to inf" in str(said[0].message)
    assert pipe.evaluate(["Dear."], ["1000000"], scores=[9e5]).errors.loc["first pass", "error"] == 1e5
    with pytest.raises(InputError, match="label in row 0"):
        fit(rows.assign(label=-rows["label"]))


def test_the_command_line_saves_and_loads_an_open_range(ddbias, tmp_path):
    rows = prices(30)
    rows.to_csv(file := tmp_path / "prices.csv", index=False)
    columns, folder = ["--score-column", "guess"], tmp_path / "fit"
    assert ddbias("fit", "--clean", file, *columns, "--label-range", 0, "inf", "--save", folder)[0] == 0
    assert json.loads((folder / "pipeline.json").read_text())["parameters"]["label_range"] == [0, None]
    assert DDbiasPipeline.load(folder).label_range_ == POSITIVE
    status, output, _ = ddbias("predict", "--fitted", folder, "--input", file, *columns)
    names = ["prediction", "lower", "upper"]
    expected = details(fit(rows), rows)[names].to_numpy()
    assert status == 0 and pd.read_csv(io.StringIO(output))[names].to_numpy() == pytest.approx(expected, rel=1e-3)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_model_answers_in_the_units_of_unbounded_labels(make_pipe, tmp_path):
    labels = np.multiply(tiny.LABELS[:12], 10)
    pipe = make_pipe(label_range=POSITIVE, second_pass="solve").fit(tiny.TEXTS[:12], labels)
    result = pipe.predict_details(tiny.TEXTS[12:15])
    assert result["first_pass"].between(1, 5).all() and (result["prediction"] > 5).all()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"label_range": (math.inf, 0)}, "lower one first"),
        ({"label_range": (0, math.nan)}, "lower one first"),
        ({"scale": POSITIVE}, "finite"),
        ({"choices": ["no", "yes"]}, "must be finite"),
        ({"template": "{text} {guess}", "swap": ("text", "guess")}, "must be finite"),
    ],
)
def test_what_needs_two_ends_is_refused(options, words):
    rows, pipe = prices(9), DDbiasPipeline(None, **{"label_range": POSITIVE} | options)
    with pytest.raises(InputError, match=words):
        pipe.fit(rows, rows["label"], scores=rows["guess"])
