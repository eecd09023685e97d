"""Rows that share a pass get the results and the warnings that they would get alone."""

import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ddbias_llm import DDbiasPipeline, ServedModel
from ddbias_llm.errors import InputError
from ddbias_llm.runtime.predictor import BLANK, FAILED, FAR, UNREAD, ModelUnavailable, Predictor, Request
from tests.allowed_warnings import allowing
from tests.format_1 import count_letters, host

RESULTS = ("first_pass", "correction", "prediction", "lower", "upper")
pytestmark = allowing("low mass", "few examples", "narrow labels", "far text", "long text", "stand-in")

FIXTURES = Path(__file__).parents[1] / "fixtures"


def rows_of(file, *columns):
    """Returns a fixture's rows as a client sends them."""
    table = pd.read_csv(FIXTURES / file, dtype={"system": str}).astype(object)
    records = table.where(table.notna(), None).to_dict("records")
    sources = {"scores": ["judge", "second"], "covariates": ["system", "price"]}
    rows = [{"text": record["text"]} for record in records]
    for row, record in zip(rows, records, strict=True):
        row |= {column: {name: record[name] for name in sources[column]} for column in columns if column in sources}
        row |= {"context": record["question"]} if "context" in columns else {}
    return rows


def alone(row, level=0.9):
    return Request([row], level, explain=False)


def numbers(results):
    return pd.DataFrame(results).drop(columns="warnings").astype(float)


@pytest.fixture
def passes(monkeypatch):
    """The number of rows in each pass."""
    sizes, run = [], DDbiasPipeline.run

    def counting(pipe, texts, **rest):
        sizes.append(len(texts))
        return run(pipe, texts, **rest)

    monkeypatch.setattr(DDbiasPipeline, "run", counting)
    return sizes


@pytest.mark.parametrize(
    ("name", "file", "columns"),
    [
        ("format-1/context", "format-1/context.csv", []),
        ("format-2/columns", "format-2/new.csv", ["scores", "context", "covariates"]),
        ("format-2/model", "format-2/new.csv", ["scores", "context", "covariates"]),
        ("format-3/stand-ins", "format-3/new.csv", ["scores"]),
        ("format-3/fair", "format-3/new.csv", ["scores"]),
    ],
)
def test_single_rows_share_a_pass_and_get_the_saved_results(name, file, columns, passes, monkeypatch):
    monkeypatch.chdir((FIXTURES / name).parent)  # The fits name their model by a relative path.
    rows = rows_of(file, *columns)
    predictor = Predictor(DDbiasPipeline.load(FIXTURES / name))
    results = [result for [result] in predictor([Request([row], 0.8, explain=True) for row in rows])]
    expected = pd.read_csv(FIXTURES / f"{name}.csv").filter(regex="|".join(RESULTS))
    pd.testing.assert_frame_equal(numbers(results)[list(expected)], expected, rtol=0, atol=1e-4, check_dtype=False)
    assert passes == [len(rows)]


def test_each_request_has_its_own_level_and_terms():
    pipe = DDbiasPipeline.load(FIXTURES / "format-3/fair")
    row = rows_of("format-3/new.csv", "scores")[0]
    requests = [Request([row], 0.5, True), Request([row], 0.5, False), Request([row], 0.999, False)]
    for request, results in zip(requests, Predictor(pipe)(requests), strict=True):
        expected = pipe.predict_details(row["text"], request.level, scores=[row["scores"]], explain=request.explain)
        pd.testing.assert_frame_equal(numbers(results), expected.drop(columns="numeric_mass"))
        assert ("interval needs" in str(results)) == (request.level == 0.999)


def test_a_pair_is_an_object_of_fields():
    rng = np.random.default_rng(0)
    pairs = [{"a": "long " * rng.integers(1, 9) + str(number), "b": "short " * number} for number in range(1, 31)]
    scores = rng.uniform(0, 1, len(pairs))
    pipe = DDbiasPipeline(None, swap=("a", "b"), scale=(0, 1))
    with warnings.catch_warnings(action="ignore"):
        pipe.fit(pairs, scores**2, scores=scores)
    rows = [{"text": {"b": "short", "a": "long long"}, "scores": 0.6}, {"text": "short", "scores": 0.6}]
    [[good, bad]] = Predictor(pipe)([Request(rows, 0.9, False)])
    assert good["prediction"] == pytest.approx(pipe.predict([rows[0]["text"]], scores=[0.6])[0])
    assert bad["warnings"] == ["`text` must be an object with the fields ['a', 'b']."]


def test_a_bad_row_spoils_only_itself(passes):
    predictor = Predictor(DDbiasPipeline.load(FIXTURES / "format-2/columns"))
    good = rows_of("format-2/new.csv", "scores", "context", "covariates")[1]
    bad = {
        "must be an object": "a text",
        "takes the fields": {"text": "Fine."},
        "has no field 'second'": good | {"scores": {"judge": 3}},
        "must be a text": good | {"context": ["a list"]},
        BLANK: good | {"text": " "},
        UNREAD: good | {"scores": {"judge": float("nan"), "second": None}},
        "'private words' has no answer": good | {"scores": {"judge": "private words", "second": None}},
        "off the scale": good | {"scores": {"judge": -100, "second": None}},
        "is 'cheap'": good | {"covariates": {"system": "b", "price": "cheap"}},
        "the limit is": good | {"text": "x" * 1_000_001},
    }
    [before], results, [after] = predictor([alone(good), Request([*bad.values(), good], 0.9, False), alone(good)])
    assert len(passes) == 1
    [[expected]] = predictor([alone(good)])
    assert expected["prediction"] is not None
    others = [before, results.pop(), after]
    pd.testing.assert_frame_equal(pd.DataFrame(others), pd.DataFrame([expected] * 3), rtol=1e-9)
    for reason, result in zip(bad, results, strict=True):
        assert [result[name] for name in RESULTS] == [None] * len(RESULTS)
        assert reason in " ".join(result["warnings"])
    assert "in row 8 is 'cheap'" in results[8]["warnings"][0]


def test_a_far_or_shortened_text_is_told_so_each_time(monkeypatch):
    monkeypatch.chdir(FIXTURES / "format-1")
    predictor = Predictor(DDbiasPipeline.load("solve", model="model"))
    for _ in range(2):
        [short], [long] = predictor([alone({"text": "Fine soup."}), alone({"text": "Fine soup. " * 2000})])
        assert "shortened" in str(long["warnings"]) and "shortened" not in str(short["warnings"])

    predictor = Predictor(DDbiasPipeline.load(FIXTURES / "format-3/fair"))
    near = rows_of("format-3/clean.csv", "scores")[1]
    [[usual, odd]] = predictor([Request([near, near | {"text": "很好吃!"}], 0.9, False)])
    assert (usual["warnings"], odd["warnings"]) == ([], [FAR])


@pytest.fixture
def touchy():
    """A predictor whose embedder objects to some texts, and the list of reasons for which that is down."""
    outages = []

    def embed(texts):
        if outages or "refused" in texts:
            raise InputError("The embedder refuses.")
        if "crash" in texts:
            raise RuntimeError("private words")
        return count_letters(texts)

    return Predictor(DDbiasPipeline.load(FIXTURES / "format-1/scores", embedder=embed)), outages


@pytest.mark.parametrize(("text", "said"), [("refused", "refuses."), ("crash", FAILED)])
def test_what_an_embedder_says_goes_to_the_row_that_caused_it(touchy, text, said):
    predictor, _ = touchy
    [other], [cause] = predictor([alone({"text": "Fine soup.", "scores": 2}), alone({"text": text, "scores": 2})])
    assert [[other]] == predictor([alone({"text": "Fine soup.", "scores": 2})]) and other["prediction"] is not None
    assert said in str(cause["warnings"]) and "private" not in str(cause)
    assert cause["prediction"] is None


def test_a_text_that_the_encoder_cuts_is_told_so_within_the_shared_pass(passes, monkeypatch):
    monkeypatch.chdir(FIXTURES / "format-1")
    predictor = Predictor(DDbiasPipeline.load("embedder"))
    [short], [long] = predictor([alone({"text": "Fine soup."}), alone({"text": "Fine soup. " * 2000})])
    assert "too long for the embedder" in str(long["warnings"]) and "too long" not in str(short["warnings"])
    assert passes == [2]


def test_columns_may_have_any_names():
    names = ["model_config", "_hidden", "$ref", "cell_0"]
    rng = np.random.default_rng(0)
    scores = pd.DataFrame(rng.uniform(1, 5, (30, len(names))), columns=names)
    with warnings.catch_warnings(action="ignore"):
        pipe = DDbiasPipeline(None, scale=(1, 5)).fit(list(map(str, range(30))), scores.mean(axis=1), scores=scores)
    [[result]] = Predictor(pipe)([alone({"text": "7", "scores": scores.iloc[0, ::-1].to_dict()})])
    assert result["prediction"] == pytest.approx(pipe.predict(["7"], scores=scores[:1])[0])


def test_a_model_that_is_down_is_not_tried_row_by_row(touchy, passes):
    predictor, outages = touchy
    outages.append("maintenance")
    with pytest.raises(ModelUnavailable):
        predictor([alone({"text": "Fine soup.", "scores": 2})] * 3)
    assert passes == [3]


def test_a_served_model():
    with host() as url:
        predictor = Predictor(DDbiasPipeline.load(FIXTURES / "format-1/served", model=ServedModel(url)))
        [results] = predictor([Request(rows_of("format-1/served.csv"), 0.8, False)])
    np.testing.assert_allclose(numbers(results), pd.read_csv(FIXTURES / "format-1/served.csv")[list(RESULTS)], 1e-6)
