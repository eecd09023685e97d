"""`BatchPredictor` gives each batch what the estimator would, whoever hands it the batches."""

import pickle
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ddbias_llm import BatchPredictor, DDbiasClassifier, DDbiasPipeline, InputError
from ddbias_llm.runtime import batches
from tests import tiny
from tests.allowed_warnings import allowing

pytestmark = allowing("low mass", "few examples", "narrow labels", "far text", "empty text", "unread")
WORDS = ("good", "bad", "slow", "kind", "cold", "soup", "staff", "bill")


def sheet(count, seed=0):
    random = np.random.default_rng(seed)
    label = random.integers(1, 5, count)
    columns = {
        "id": np.arange(count),
        "text": [" ".join(random.choice(WORDS, random.integers(4, 12))) for _ in range(count)],
        "judge": (label + random.integers(0, 2, count)),
        "price": random.uniform(1, 9, count).round(2),
    }
    return pd.DataFrame(columns), label


def fit_of_numbers(folder):
    clean, labels = sheet(40, seed=1)
    pipe = DDbiasPipeline(None, scale=(1, 5))
    pipe.fit(clean["text"], labels, scores=clean[["judge"]], covariates=clean[["price"]]).save(folder)
    return pipe


def fit_of_classes(folder):
    clean, labels = sheet(40, seed=1)
    pipe = DDbiasClassifier(None, classes=[1, 2, 3, 4, 5])
    labels[:3] = 5
    pipe.fit(clean["text"], labels, scores=clean[["judge"]], covariates=clean[["price"]]).save(folder)
    return pipe


@pytest.mark.parametrize("fit", [fit_of_numbers, fit_of_classes])
def test_a_batch_gains_the_estimators_results_and_a_bad_row_spoils_only_itself(fit, tmp_path):
    pipe, (rows, _) = fit(tmp_path), sheet(9)
    rows.index = [7] * len(rows)
    expected = pipe.predict_details(rows["text"], scores=rows[["judge"]], covariates=rows[["price"]])
    predictor = BatchPredictor(tmp_path)
    pd.testing.assert_frame_equal(predictor(rows)[[*rows, *expected]], pd.concat([rows, expected], axis=1))
    probabilities = [f"probability_{name}" for name in getattr(pipe, "classes_", ())]
    assert list(predictor(rows[:0])) == [*rows, *expected, *probabilities]

    spoiled = rows.astype(object)
    spoiled.iloc[2, 3], spoiled.iloc[5, 1] = "dear", b"\xff"
    with pytest.warns(UserWarning, match="empty in rows 2, 5, .*'dear'"):
        results = predictor(spoiled)["prediction"].to_numpy(float)
    assert np.isnan(results[[2, 5]]).all()
    np.testing.assert_allclose(np.delete(results, [2, 5]), np.delete(expected["prediction"], [2, 5]))


def test_what_is_wrong_with_the_columns_is_raised(tmp_path):
    fit_of_numbers(tmp_path)
    predictor, (rows, _) = BatchPredictor(tmp_path), sheet(3)
    for batch, words in [
        (rows.drop(columns="text"), "no columns named 'text'"),
        (rows.assign(prediction=1), "already has a column 'prediction'"),
        (rows.iloc[0].to_dict(), "batched=True"),
    ]:
        with pytest.raises(InputError, match=words):
            predictor(batch)
    renamed = BatchPredictor(tmp_path, text_column="review", score_columns="stars")
    results = renamed(rows.rename(columns={"text": "review", "judge": "stars"}))
    assert results["prediction"].equals(predictor(rows)["prediction"])


def test_it_travels_without_its_model_and_each_process_loads_that_once(tmp_path, monkeypatch):
    clean, labels = sheet(12)
    chats = [[{"role": "user", "content": text}] for text in clean["text"]]
    template = "{% for turn in messages %}{{ turn.content }}{% endfor %} Score:"
    tiny.tokenizer(chat=template).save_pretrained(model := tiny.save(tmp_path / "model"))
    pipe = DDbiasPipeline(model, scale=(1, 5), second_pass="solve", dtype="float32").fit(chats, labels)
    pipe.save(tmp_path / "fit")
    loads, load = [], batches.estimator_of
    monkeypatch.setattr(batches, "estimator_of", lambda *given, **named: loads.append(named) or load(*given, **named))

    predictor = BatchPredictor(tmp_path / "fit")
    before = pickle.dumps(predictor)
    assert not loads
    batch = pd.DataFrame({"messages": [np.array(chat) for chat in chats]})  # as Arrow gives lists to pandas
    for copy in (pickle.loads(before), pickle.loads(before), predictor):
        np.testing.assert_allclose(copy(batch)["prediction"], pipe.predict(chats), atol=1e-4)
    assert [named["dtype"] for named in loads] == ["float32"]
    assert pickle.dumps(predictor) == before


def test_a_model_that_is_down_is_no_bad_row(tmp_path, monkeypatch):
    fit_of_numbers(tmp_path)

    def down(*_, **__):
        raise ConnectionError("The server is down.")

    monkeypatch.setattr(DDbiasPipeline, "run_in_numbers", down)
    monkeypatch.setattr(DDbiasPipeline, "check_model", down)
    with pytest.raises(ConnectionError, match="is down"):
        BatchPredictor(tmp_path)(sheet(3)[0])


def example(word):
    """Returns the block of Python in the manual that has this word."""
    page = (Path(__file__).parents[2] / "docs" / "clusters.md").read_text(encoding="utf-8")
    return next(block for block in re.findall(r"```python\n(.*?)```", page, re.S) if word in block)


@pytest.mark.parametrize("fit", [fit_of_numbers, fit_of_classes])
def test_the_manuals_example_for_datasets(fit, tmp_path, monkeypatch):
    import datasets

    monkeypatch.chdir(tmp_path)
    fit("fit")
    rows, _ = sheet(7)
    names = {"BatchPredictor": BatchPredictor, "dataset": datasets.Dataset.from_pandas(rows)}
    exec(example("batched=True"), names)
    assert list(names["results"]["prediction"]) == BatchPredictor("fit")(rows)["prediction"].tolist()
