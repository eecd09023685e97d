"""What a fit may have besides the text: several judges, a context, covariates and numeric fields."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ddbias_llm import DDbiasPipeline, InputError
from tests import judged, tiny
from tests.allowed_warnings import allowing
from tests.judged import every_column, pipeline, rmse

pytestmark = allowing("low mass", "no examples", "far text")

ROWS = judged.table(150)
CLEAN, NEW, JUDGES = ROWS[:50], ROWS[50:], ["judge", "second", "third"]


def predictions(columns, rows=ROWS, **options):
    """For the last hundred rows, from the first fifty. `columns` gives the arguments for some rows."""
    pipe = pipeline(**options).fit(rows["text"][:50], rows["label"][:50], **columns(rows[:50]))
    return pipe.predict(rows["text"][50:], **columns(rows[50:]))


def with_covariates(*names):
    return lambda rows: {"scores": rows["judge"], "covariates": rows[list(names)] if names else None}


@pytest.fixture(scope="module")
def pipe():
    return pipeline().fit(CLEAN["text"], CLEAN["label"], **every_column(CLEAN))


@pytest.fixture(scope="module")
def plain_error():
    return rmse(predictions(with_covariates()), NEW["label"])


def test_further_judges_lower_the_error_even_with_gaps(plain_error):
    assert rmse(predictions(lambda rows: {"scores": rows[JUDGES]}), NEW["label"]) < 0.5 * plain_error
    gaps = ROWS.assign(second=ROWS["second"].mask(ROWS.index % 5 == 0), third=ROWS["third"].mask(ROWS.index % 7 == 0))
    assert rmse(predictions(lambda rows: {"scores": rows[JUDGES]}, gaps), NEW["label"]) < 0.75 * plain_error


def test_where_the_first_judge_is_missing_the_others_stand_in(pipe):
    given = every_column(NEW[:2]) | {"scores": [[None, 2, 3], [4, None, ""]]}
    with pytest.warns(UserWarning, match="first judge has no score in row 50,"):
        details = pipe.predict_details(NEW["text"][:2], **given)
    assert list(details["first_pass"]) == [2.5, 4]
    assert details["prediction"].between(1, 5).all()


@pytest.mark.parametrize(
    "form",
    [
        lambda table: table.iloc[:, ::-1].assign(unused=1),
        lambda table: table.reset_index(drop=True),
        lambda table: table.to_numpy(),
        lambda table: table.to_numpy().tolist(),
        lambda table: table.iloc[:, ::-1].to_dict("list"),
        lambda table: table.iloc[:, ::-1].to_dict("records"),
    ],
    ids=["reordered", "other index", "array", "lists", "dict", "records"],
)
def test_tables_are_matched_by_name_or_else_by_position(pipe, form):
    given = every_column(NEW)
    changed = given | {name: form(given[name]) for name in ("scores", "covariates")}
    np.testing.assert_array_equal(pipe.predict(NEW["text"], **changed), pipe.predict(NEW["text"], **given))


def test_a_fit_on_arrays_is_the_fit_on_frames(pipe):
    arrays = {name: column.to_numpy() for name, column in every_column(CLEAN).items()}
    other = pipeline().fit(CLEAN["text"], CLEAN["label"], **arrays)
    np.testing.assert_allclose(*(one.predict(NEW["text"], **every_column(NEW)) for one in (other, pipe)))


def test_a_context_shows_which_texts_are_faithful_to_it():
    rng = np.random.default_rng(0)
    words = np.array([[f"w{number}" for number in rng.permutation(900)[:20]] for _ in range(150)])
    copied = rng.integers(0, 11, 150)
    texts = [" ".join(own[10 - count : 20 - count]) for own, count in zip(words, copied, strict=True)]
    rows = ROWS.assign(text=texts, question=[" ".join(own[:10]) for own in words], label=1.2 + 0.36 * copied)
    rows["judge"] = (rows["label"] + rng.normal(0, 1, 150)).clip(1, 5)
    blind = predictions(with_covariates(), rows)
    seeing = predictions(lambda own: {"scores": own["judge"], "context": own["question"]}, rows)
    assert rmse(seeing, rows["label"][50:]) < 0.4 * rmse(blind, rows["label"][50:])


@pytest.mark.parametrize(
    "written",
    [
        lambda system: system,
        lambda system: system.astype("category"),
        lambda system: system.map({"north": 1, "south": 2, "east": 3}),  # no line fits these
        lambda system: system.map({"north": "007", "south": "07", "east": "7"}),
        lambda system: system.map(judged.SYSTEMS) * 1000 + 0.5,
        lambda system: system.map(judged.SYSTEMS).replace(0, None).astype("Float64"),
        lambda system: system.replace("east", None),
    ],
    ids=["text", "categorical", "codes", "digits as text", "numbers", "missing numbers", "missing levels"],
)
def test_a_covariate_explains_the_bias_however_it_is_written(written, plain_error):
    values = predictions(with_covariates("system"), ROWS.assign(system=written(ROWS["system"])))
    assert rmse(values, NEW["label"]) < 0.4 * plain_error


def test_unseen_levels_and_missing_values_have_no_effect_and_a_wild_number_a_bounded_one(pipe):
    covariates = {"system": ["west", None, "north", " north "], "price": [None, "", 1e4, 1e12]}
    given = every_column(NEW.iloc[[0] * 4]) | {"covariates": covariates}
    terms = pipe.explain(NEW["text"].iloc[[0] * 4], **given)[["system", "price"]].to_numpy()
    assert not terms[:2].any() and terms[2].all()
    np.testing.assert_allclose(terms[2], terms[3])


def test_whole_number_codes_match_as_floats_and_as_text():
    codes = ROWS["system"].map({"north": 1, "south": 2, "east": 3})
    pipe = pipeline().fit(CLEAN["text"], CLEAN["label"], scores=CLEAN["judge"], covariates=codes[:50])
    values = pipe.predict(["good soup"] * 4, scores=[3] * 4, covariates=[2, 2.0, "2", 1])
    np.testing.assert_allclose(values[:3], values[0])
    assert values[0] - values[3] > 1


def test_a_covariate_named_like_a_term_keeps_its_own_column():
    pipe = pipeline().fit(CLEAN["text"], CLEAN["label"], scores=CLEAN["judge"], covariates={"length": CLEAN["system"]})
    terms = pipe.explain(["good soup"], scores=[3], covariates={"length": ["north"]})
    assert terms.loc[0, "covariate length"] < -0.4 < terms.loc[0, "length"]


def test_a_covariate_that_is_an_id_is_pointed_out():
    with pytest.warns(UserWarning, match="'id' is a different text in every row"):
        pipeline().fit(CLEAN["text"], CLEAN["label"], scores=CLEAN["judge"], covariates={"id": CLEAN["text"]})


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"scores": None}, r"fitted with scores.*--score-column"),
        ({"context": None}, r"fitted with context.*--context-column"),
        ({"covariates": None}, r"fitted with covariates.*--covariate"),
        ({"scores": [3, 3]}, r"scores \['judge', 'second', 'third'\], but these are"),
        ({"scores": {"judge": [3, 3], "second": [3], "third": [3, 3]}}, "scores .*differ in length"),
        ({"covariates": {"system": ["a", "b"], "cost": [1, 2]}}, r"\['system', 'price'\], but .* \['system', 'cost'\]"),
        ({"covariates": {"system": ["a", "b"], "price": [1, "dear"]}}, "'price' in row 1 is 'dear'"),
        ({"covariates": {"system": ["a"], "price": [1]}}, "2 texts but 1 rows of covariates"),
        ({"covariates": pd.DataFrame([[1, 2]] * 2, columns=["a", "a"])}, "a name of its own"),
        ({"context": ["Why?"]}, "2 texts but 1 values of context"),
    ],
)
def test_wrong_or_missing_columns_are_named(pipe, change, cause):
    with pytest.raises(InputError, match=cause):
        pipe.predict(["good", "bad"], **every_column(NEW[:2]) | change)


@pytest.mark.parametrize(
    ("second_row", "warning", "unread"),
    [([None] * 3, "1 of 2 rows is unread.*row 1", True), ([3, "good", 3], "'second' cannot be read in row 1", False)],
)
def test_a_score_that_cannot_be_read_is_missing_and_named(pipe, second_row, warning, unread):
    with pytest.warns(UserWarning, match=warning):
        values = pipe.predict(["good", "bad"], **every_column(NEW[:2]) | {"scores": [[3, 3, 3], second_row]})
    assert np.isnan(values).tolist() == [False, unread]


@pytest.mark.parametrize("name", ["context", "covariates"])
def test_a_column_that_the_fit_lacks_is_refused(name):
    pipe = pipeline().fit(CLEAN["text"][:9], CLEAN["label"][:9], scores=CLEAN["judge"][:9])
    with pytest.raises(InputError, match=f"To give {name}"):
        pipe.predict(["good"], scores=[3], **{name: ["a"]})


def test_a_test_set_and_the_mean_take_every_column(pipe):
    values = pipe.predict(NEW["text"], **every_column(NEW))
    errors = pipe.evaluate(NEW["text"], NEW["label"], **every_column(NEW)).errors
    assert errors.loc["DDbias", "error"] == pytest.approx(np.abs(values - NEW["label"]).mean())
    assert {"clean mean", "affine with length"} < set(errors.index) and "brier" not in errors
    assert pipe.estimate_mean(NEW["text"], **every_column(NEW)).mean == pytest.approx(NEW["label"].mean(), abs=0.1)


def test_a_model_takes_a_context_and_covariates_too(make_pipe):
    first, rows = make_pipe().predict(tiny.TEXTS[:40]), ROWS[:40]
    labels = first - rows["system"].map(judged.SYSTEMS) / 2
    pipe = make_pipe().fit(tiny.TEXTS[:30], labels[:30], context=rows["question"][:30], covariates=rows["system"][:30])
    values = pipe.predict(tiny.TEXTS[30:40], context=rows["question"][30:], covariates=rows["system"][30:])
    np.testing.assert_allclose(values, labels[30:], atol=0.15)


def test_a_templates_numeric_fields_are_a_term_that_is_saved(tmp_path):
    rng = np.random.default_rng(0)
    rows = ROWS.assign(food=rng.uniform(-1, 1, 150).round(2), service=rng.uniform(-1, 1, 150).round(2), judge=3)
    rows["label"] = 3 + 1.3 * rows["food"] + 0.6 * rows["service"] + rng.normal(0, 0.05, 150)
    pipe = pipeline(template="{text} Food {food}, service {service}. Stars: ")
    pipe.fit(rows[:30], rows["label"][:30], scores=[3] * 30).save(tmp_path)
    new = rows[30:].astype({"food": object})
    assert rmse(pipe.predict(new, scores=new["judge"]), new["label"]) < 0.12
    new.loc[30:31, "food"] = [None, "unknown"]
    terms = pipe.explain(new, scores=new["judge"])
    assert terms.std().idxmax() == "fields" and np.isfinite(terms).all(axis=None)
    pd.testing.assert_frame_equal(DDbiasPipeline.load(tmp_path).explain(new, scores=new["judge"]), terms)


@pytest.mark.parametrize("scale", [(0, 1), (1, 5)])
def test_two_valued_labels_get_a_brier_score_and_an_accuracy(scale):
    yes, chances = ROWS["label"].to_numpy() > 3.6, ROWS["second"].to_numpy().clip(1, 5) / 5
    labels, scores = (scale[0] + np.ptp(scale) * share for share in (yes, chances))
    pipe = pipeline(scale=scale).fit(CLEAN["text"], labels[:50], scores=scores[:50])
    ours = (pipe.predict(NEW["text"], scores=scores[50:]) - scale[0]) / np.ptp(scale)
    evaluation = pipe.evaluate(NEW["text"], labels[50:], scores=scores[50:])
    for method, values in {"DDbias": ours, "first pass": chances[50:]}.items():
        expected = [np.mean((values - yes[50:]) ** 2), np.mean((values > 0.5) == yes[50:])]
        np.testing.assert_allclose(evaluation.errors.loc[method, ["brier", "accuracy"]], expected)
    assert evaluation.verdict == "helps" and "Brier score" in evaluation.sentence
    assert json.loads(json.dumps(evaluation.to_dict(), allow_nan=False))["errors"]["DDbias"]["accuracy"] > 0.8


def test_so_does_their_report(tmp_path):
    pipe = pipeline(scale=(0, 1)).fit(CLEAN["text"][:10], [0, 1] * 5, scores=[0.4, 0.7] * 5)
    pipe.evaluate().save_report(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text(encoding="utf-8").lower()
    assert "brier" in page and "accuracy" in page


def test_without_a_model_or_an_embedder_torch_is_left_alone(tmp_path):
    code = """
import sys
from ddbias_llm import DDbiasPipeline
from tests.judged import every_column, pipeline, table

rows = table(12)
pipeline().fit(rows["text"], rows["label"], **every_column(rows)).save(sys.argv[1])
pipe = DDbiasPipeline.load(sys.argv[1])
pipe.explain(rows["text"], **every_column(rows)), pipe.evaluate(), pipe.suggest(table(9, seed=1)["text"], 2)
print([name for name in ("torch", "transformers") if name in sys.modules])
"""
    root = Path(__file__).parents[1]
    done = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True, cwd=root)
    assert (done.returncode, done.stdout) == (0, "[]\n"), done.stderr


def test_one_covariate_is_not_taken_for_another():
    pipe = pipeline().fit(CLEAN["text"], CLEAN["label"], **with_covariates("system")(CLEAN))
    with pytest.raises(ValueError, match=r"\['system'\], but these are \['question'\]"):
        pipe.predict(NEW["text"], **with_covariates("question")(NEW))


def test_a_reply_that_was_cut_within_an_emoji_is_read():
    texts, labels = [f"Answer {number}" for number in range(12)], [1, 3, 5] * 4
    pipe = DDbiasPipeline(None, scale=(1, 5)).fit(texts, labels, scores=labels)
    assert pipe.predict_details(["An answer"], scores=["Score: 4 \ud83d"])["first_pass"].tolist() == [4]
