"""Several judges, a context, covariates and --explain, all without a model."""

import io
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ddbias_llm.runtime import jobs as job
from tests import judged
from tests.judged import every_column

JUDGES = ["--score-column", "judge", "--score-column", "second", "--score-column", "third"]
COLUMNS = [*JUDGES, "--context-column", "question", "--covariate", "system", "--covariate", "price"]
FIT = ["--clean", "clean.csv", "--scale", 1, 5]

ROWS = judged.table(54).replace({"system": {"north": "007", "south": "7", "east": "12"}})
ROWS.loc[[4, 33], ["second", "price"]] = np.nan
CLEAN, NEW = ROWS[:30], ROWS[30:].sort_values("system")  # so that the last part has only codes that look like numbers


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(job, "CHUNK_ROWS", 8)
    CLEAN.to_csv("clean.csv", index=False)
    NEW.to_csv("new.csv", index=False)


@pytest.fixture(scope="module")
def pipe():
    return judged.pipeline().fit(CLEAN["text"], CLEAN["label"], **every_column(CLEAN))


@pytest.fixture(params=["clean", "fitted"])
def source(request, ddbias, files):
    if request.param == "clean":
        return [*FIT, *COLUMNS]
    assert ddbias("fit", *FIT, *COLUMNS, "--save", "fit")[:2] == (0, "")
    return ["--fitted", "fit", *COLUMNS]


def read(result):
    status, output, errors = result
    assert status == 0, errors
    return pd.read_csv(io.StringIO(output), dtype={"system": str})


def test_predict_gives_the_pipelines_numbers_and_terms(ddbias, source, pipe):
    table = read(ddbias("predict", *source, "--input", "new.csv", "--explain"))
    expected = NEW.join(pipe.predict_details(NEW["text"], **every_column(NEW), explain=True))
    pd.testing.assert_frame_equal(table, expected.reset_index(drop=True), atol=1e-5, check_dtype=False)


def test_a_category_stays_one_in_a_file_where_it_looks_like_a_number(ddbias, source, pipe):
    rows = NEW[NEW["system"] != "007"]
    rows.to_csv("new.csv", index=False)
    expected = pipe.predict(rows["text"], **every_column(rows))
    np.testing.assert_allclose(
        read(ddbias("predict", *source, "--input", "new.csv"))["prediction"], expected, atol=1e-5
    )
    result = json.loads(ddbias("evaluate", *source, "--test", "new.csv", "--json")[1])
    assert result["errors"]["DDbias"]["error"] == pytest.approx(np.abs(expected - rows["label"]).mean())


def test_suggest_needs_only_the_texts(ddbias, source, pipe):
    NEW[["text"]].to_csv("new.csv", index=False)
    chosen = read(ddbias("suggest", *source, "--input", "new.csv", "-k", 3))
    assert list(chosen["text"]) == list(NEW["text"].iloc[pipe.suggest(NEW["text"], 3)])


def test_an_empty_input_gets_every_column(ddbias, source):
    whole = read(ddbias("predict", *source, "--input", "new.csv", "--explain"))
    NEW[:0].to_csv("new.csv", index=False)
    empty = read(ddbias("predict", *source, "--input", "new.csv", "--explain"))
    assert empty.empty and list(empty) == list(whole)


def test_an_explained_run_resumes_only_as_one(ddbias, killed, source):
    command = ["predict", *source, "--input", "new.csv"]
    killed(*command, "--explain", "--output", "out.csv", parts=2)
    status, _, errors = ddbias(*command, "--output", "out.csv", "--resume")
    assert status == 2 and "Cannot resume" in errors
    assert "Resuming after 16 of 24 rows" in ddbias(*command, "--explain", "--output", "out.csv", "--resume")[2]
    assert Path("out.csv").read_text() == ddbias(*command, "--explain")[1]


def test_a_saved_fit_takes_its_columns_in_any_order_and_spelling(ddbias):
    ddbias("fit", *FIT, *COLUMNS, "--save", "fit")
    command, backwards = ["predict", "--fitted", "fit", "--input", "new.csv"], np.reshape(COLUMNS, (-1, 2))[::-1]
    expected = read(ddbias(*command, *COLUMNS))["prediction"]
    NEW.rename(columns=str.upper).to_csv("new.csv", index=False, sep=";", decimal=",")
    pd.testing.assert_series_equal(read(ddbias(*command, *backwards.ravel()))["prediction"], expected)


def test_a_fit_from_python_reads_its_whole_number_codes_from_a_file(ddbias):
    clean, new = (rows.assign(system=rows["system"].map({"007": 1, "7": 2, "12": 3})) for rows in (CLEAN, NEW))
    pipe = judged.pipeline().fit(clean["text"], clean["label"], **every_column(clean))
    pipe.save("fit")
    new.to_csv("new.csv", index=False)
    table = read(ddbias("predict", "--fitted", "fit", *COLUMNS, "--input", "new.csv"))
    np.testing.assert_allclose(table["prediction"], pipe.predict(new["text"], **every_column(new)), atol=1e-5)


@pytest.mark.parametrize(
    ("columns", "rows", "cause"),
    [
        (COLUMNS[:-4], NEW, "fitted with covariates"),
        (COLUMNS[:-2], NEW, r"\['system', 'price'\], but these are \['system'\]"),
        (COLUMNS[2:], NEW, r"\['judge', 'second', 'third'\], but these are"),
        (COLUMNS, NEW.drop(columns="question"), "no column 'question'"),
        (COLUMNS, NEW.assign(price=[1] * 23 + ["dear"]), "row 25: price is 'dear'"),
        ([*COLUMNS, "--explain"], NEW.assign(correction_length=0), "already has a column 'correction_length'"),
    ],
)
def test_a_mistake_is_one_message_and_no_output(ddbias, pipe, columns, rows, cause):
    pipe.save("fit")
    rows.to_csv("new.csv", index=False)
    status, output, errors = ddbias("predict", "--fitted", "fit", *columns, "--input", "new.csv")
    assert (status, output) == (2, "")
    assert re.fullmatch(f"Error: .*{cause}.*\n", errors)


def test_the_clean_file_may_be_a_pipe(ddbias, monkeypatch):
    expected = read(ddbias("predict", *FIT, *COLUMNS, "--input", "new.csv"))
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(Path("clean.csv").read_bytes())))
    piped = read(ddbias("predict", "--clean", "-", "--scale", 1, 5, *COLUMNS, "--input", "new.csv"))
    pd.testing.assert_frame_equal(piped, expected)
