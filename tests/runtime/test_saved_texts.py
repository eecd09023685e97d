"""A saved fit, and an unfinished run, hold the user's texts only where prompts show them."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ddbias_llm import DDbiasPipeline
from tests import judged, tiny
from tests.allowed_warnings import allowing
from tests.format_1 import FOLDER, count_letters

pytestmark = allowing("low mass", "suspect label", "far text")

SECRET = "Marigold"


def holds(folder, word):
    return any(word.lower().encode() in path.read_bytes().lower() for path in Path(folder).iterdir())


@pytest.fixture
def rows():
    rows = judged.table(30)
    private = {name: rows[name].astype(str) + f" {SECRET} Lane" for name in ("text", "question", "system")}
    replies = [f"{SECRET} did well.\nScore: {score:.1f}" for score in rows["judge"].clip(1, 5)]
    return rows.assign(**private, judge=replies).set_axis([f"{SECRET} {row}" for row in rows.index])


def test_no_column_is_kept_and_the_loaded_fit_does_all_that_it_did(rows, tmp_path):
    columns = {"scores": rows["judge"], "context": rows["question"], "covariates": rows[["system"]]}
    pipe = judged.pipeline().fit(rows["text"], rows["label"], groups=rows["question"], **columns)
    pipe.save(tmp_path / "fit")
    assert not holds(tmp_path / "fit", SECRET)
    loaded = DDbiasPipeline.load(tmp_path / "fit")
    np.testing.assert_array_equal(*(one.predict(rows["text"], **columns) for one in (loaded, pipe)))
    pd.testing.assert_frame_equal(loaded.evaluate().errors, pipe.evaluate().errors)
    pool = [*rows["text"].str.upper(), *tiny.TEXTS[:5]]
    assert list(loaded.suggest(pool, 5)) == list(pipe.suggest(pool, 5)) and min(loaded.suggest(pool, 5)) == len(rows)
    loaded.evaluate().save_report(tmp_path / "report.html")
    assert "does not keep the text" in (tmp_path / "report.html").read_text()


def test_nor_are_a_pairs_sides(rows, tmp_path):
    pairs = pd.DataFrame({"a": rows["text"].to_numpy(), "b": tiny.TEXTS[:30]})
    pipe = DDbiasPipeline(None, scale=(1, 5), swap=("a", "b")).fit(pairs, rows["label"], scores=rows["judge"])
    pipe.save(tmp_path)
    assert not holds(tmp_path, SECRET)
    pd.testing.assert_frame_equal(DDbiasPipeline.load(tmp_path).evaluate().errors, pipe.evaluate().errors)


@pytest.mark.parametrize("options", [{"second_pass": "prompt"}, {"first_pass": "context", "second_pass": "solve"}])
def test_a_fit_whose_prompts_show_the_texts_keeps_them_and_says_so(model_folder, tmp_path, options):
    texts = [f"{SECRET}: {text}" for text in tiny.TEXTS[:10]]
    pipe = DDbiasPipeline(model_folder, scale=(1, 5), **options).fit(texts, tiny.LABELS[:10])
    with pytest.warns(UserWarning, match="holds the clean texts"):
        pipe.save(tmp_path)
    assert holds(tmp_path, SECRET)
    pipe.set_params(first_pass="alone", second_pass="solve").fit(texts, tiny.LABELS[:10]).save(tmp_path)
    assert not holds(tmp_path, SECRET)


def test_an_older_fit_sheds_its_texts_when_it_is_saved_again(tmp_path):
    folder = shutil.copytree(FOLDER / "scores", tmp_path / "fit")
    assert holds(folder, " the ")
    DDbiasPipeline.load(folder, embedder=count_letters).save(folder)
    assert not holds(folder, " the ")


def test_an_unfinished_run_holds_none(rows, killed, tmp_path):
    rows.to_csv(tmp_path / "rows.csv")
    (tmp_path / "run").mkdir()
    files = ["--clean", tmp_path / "rows.csv", "--input", tmp_path / "rows.csv", "--output", tmp_path / "run/out.csv"]
    killed("predict", *files, "--score-column", "judge", "--context-column", "question", "--scale", 1, 5, parts=1)
    assert (tmp_path / "run/out.csv.partial").exists() and not holds(tmp_path / "run", SECRET)
