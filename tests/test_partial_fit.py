"""`partial_fit` gives what one fit on all the examples would, also where the earlier texts are gone."""

import io
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ddbias_llm import DDbiasPipeline, InputError
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

FIXTURES = Path(__file__).parent / "fixtures"
FIRST, SECOND, ALL, NEW = slice(15), slice(15, 36), slice(36), slice(36, None)


def table():
    """Copies, a stock answer and groups span both parts, and `size` has too many values for a code only in both."""
    rng, count = np.random.default_rng(0), 42
    texts = [f"{tiny.TEXTS[row][:60]} ({row})" for row in range(count)]
    texts[20], texts[3], texts[17], texts[30], texts[40] = texts[1].upper(), *["No comment."] * 4
    judge = rng.uniform(1.2, 4.8, count)
    judge[20], judge[[3, 17, 30]] = judge[1], 3
    rows = pd.DataFrame({"text": texts, "other": texts[::-1], "judge": judge, "second": rng.normal(judge)})
    return rows.assign(
        label=np.clip(rng.normal(judge - 0.7, 0.4), 1, 5),
        price=rng.lognormal(judge, 0.3),
        group=[f"customer {row % 13}" if row % 3 else None for row in range(count)],
        size=np.arange(count),
        stage=np.r_[np.arange(15) % 2, np.arange(27) % 4],
        city=rng.choice(["York", "Leeds"], count),
        weight=rng.uniform(1, 4, count),
    )


ROWS = table()


def plain(rows):
    return {"texts": rows["text"], "labels": rows["label"], "scores": rows["judge"]}


def every_column(rows):
    columns = {"scores": rows[["judge", "second"]], "covariates": rows[["size", "stage", "city"]]}
    return plain(rows) | columns | {"context": rows["city"], "groups": rows["group"], "sample_weight": rows["weight"]}


STARS = {"scale": (1, 5)}
CASES = {
    "copies": (STARS, plain),
    "every column": (STARS, every_column),
    "no texts": (STARS, lambda rows: plain(rows) | {"texts": None, "scores": rows["judge"].round()}),
    "pairs": (STARS | {"swap": ("text", "other")}, lambda rows: plain(rows) | {"texts": rows[["text", "other"]]}),
    "guessed scale": ({}, lambda rows: plain(rows) | {"labels": rows["label"] + rows["size"] // 20}),
    "prices": (
        {"label_range": (0, math.inf)},
        lambda rows: plain(rows) | {"labels": rows["price"], "scores": np.exp(rows["judge"] - 1)},
    ),
    "logits": ({"label_range": (1, 5)}, lambda rows: plain(rows) | {"scores": 9 * (rows["judge"] - 3.5)}),
}


def details(pipe, arguments):
    of_fit_alone = ("labels", "groups", "sample_weight")
    return pipe.predict_details(**{name: value for name, value in arguments.items() if name not in of_fit_alone})


def reloaded(pipe, folder, **sources):
    pipe.save(folder)
    return DDbiasPipeline.load(folder, **sources)


@pytest.mark.parametrize("case", CASES)
def test_two_parts_give_the_fit_on_all(case, tmp_path):
    options, arguments = CASES[case]
    whole = DDbiasPipeline(None, **options).fit(**arguments(ROWS[ALL]))
    begun = DDbiasPipeline(None, **options).partial_fit(**arguments(ROWS[FIRST]))
    loaded = reloaded(begun, tmp_path).partial_fit(**arguments(ROWS[SECOND]))
    for pipe in (begun.partial_fit(**arguments(ROWS[SECOND])), loaded, reloaded(loaded, tmp_path)):
        pd.testing.assert_frame_equal(details(pipe, arguments(ROWS[NEW])), details(whole, arguments(ROWS[NEW])))
        assert np.array_equal(pipe.fitted_.clean.groups, whole.fitted_.clean.groups)
    pd.testing.assert_frame_equal(loaded.evaluate().errors, whole.evaluate().errors)
    assert ROWS["text"][16][:20] not in (tmp_path / "pipeline.json").read_text()


def test_a_function_is_called_for_the_new_rows_alone(tmp_path):
    by_text, called = ROWS.drop_duplicates("text").set_index("text"), []

    def function(texts):
        called.extend(texts)
        rows = by_text.reindex(texts).fillna({"judge": 3, "second": 3, "price": 9})
        return rows["judge"].to_numpy() - 3, rows[["second", "price"]].to_numpy()

    texts, labels = ROWS["text"], ROWS["label"]
    expected = DDbiasPipeline(function).fit(texts[ALL], labels[ALL]).predict_details(texts[NEW])
    pipe = reloaded(DDbiasPipeline(function).fit(texts[FIRST], labels[FIRST]), tmp_path, model=function)
    called.clear()
    pipe.partial_fit(texts[SECOND], labels[SECOND])
    assert set(called) & set(texts) == set(texts[SECOND])
    pd.testing.assert_frame_equal(reloaded(pipe, tmp_path, model=function).predict_details(texts[NEW]), expected)


def test_the_model_reads_only_the_new_rows(make_pipe, tmp_path, monkeypatch):
    model, (texts, labels) = tiny.model(), (ROWS["text"], ROWS["label"])
    expected = make_pipe(model, second_pass="solve").fit(texts[ALL], labels[ALL]).predict(texts[NEW])
    pipe = reloaded(
        make_pipe(model).fit(texts[FIRST], labels[FIRST]), tmp_path, model=model, tokenizer=tiny.tokenizer()
    )
    learn, read = pipe.passes().model.learn, []
    monkeypatch.setattr(pipe.passes().model, "learn", lambda *given: read.extend(given[2][0]) or learn(*given))
    pipe.partial_fit(texts[SECOND], labels[SECOND])
    assert read == [(text,) for text in texts[SECOND]]
    assert pipe.predict(texts[NEW]) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("earlier", "later", "words"),
    [
        ({"proxy": ROWS["city"][FIRST]}, {}, "made with a proxy"),
        ({"sample_weight": ROWS["weight"][FIRST]}, {}, "needs it too"),
        ({}, {"sample_weight": ROWS["weight"][SECOND]}, "made without sample_weight"),
        ({}, {"scores": None}, "fitted with scores"),
        ({}, {"labels": ROWS["label"][SECOND] + 9}, "outside the range"),
        ({"texts": None}, {}, "without texts"),
        ({"texts": ROWS["size"][FIRST]}, {}, "held numbers"),
    ],
)
def test_a_refusal_names_its_cause_and_keeps_the_fit(earlier, later, words, tmp_path):
    pipe = reloaded(DDbiasPipeline(None, **STARS).fit(**plain(ROWS[FIRST]) | earlier), tmp_path)
    with pytest.raises(InputError, match=words):
        pipe.partial_fit(**plain(ROWS[SECOND]) | later)
    assert len(pipe.fitted_.examples.labels) == 15


def test_a_fit_that_shows_its_examples_in_the_first_pass_is_refused(make_pipe):
    pipe = make_pipe(first_pass="context", second_pass="solve").fit(tiny.TEXTS[:4], tiny.LABELS[:4])
    with pytest.raises(InputError, match="first_pass='context'"):
        pipe.partial_fit(tiny.TEXTS[4:6], tiny.LABELS[4:6])


def test_fits_of_earlier_releases_are_extended_as_far_as_they_can_be():
    oldest = DDbiasPipeline.load(FIXTURES / "format-1" / "solve", model=str(FIXTURES / "format-1" / "model"))
    with pytest.raises(InputError, match="lack today's features"):
        oldest.partial_fit(ROWS["text"], ROWS["label"])
    pipe = DDbiasPipeline.load(FIXTURES / "format-3" / "yes-or-no")
    more = plain(ROWS[SECOND]) | {"scores": ROWS[["judge", "second"]][SECOND]}
    with pytest.raises(InputError, match="which groups"):
        pipe.partial_fit(**more, groups=ROWS["group"][SECOND])
    count = len(pipe.fitted_.examples.labels)
    assert pipe.partial_fit(**more).evaluate().judgement.labels == count + 21


def test_the_command_line_adds_to_a_saved_fit(ddbias, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, part in {"first": FIRST, "second": SECOND, "new": NEW}.items():
        ROWS[part].to_csv(f"{name}.csv", index=False)
    columns = ["--score-column", "judge", "--covariate", "stage"]
    labelled, scale = [*columns, "--group", "group"], ["--scale", 1, 5]
    ddbias("fit", "--clean", "first.csv", "--clean", "second.csv", *labelled, *scale, "--save", "whole")
    ddbias("fit", "--clean", "first.csv", *labelled, *scale, "--save", "parts")
    more = ["fit", "--fitted", "parts", "--clean", "second.csv", *labelled]
    assert ddbias(*more, *scale)[0] == 2
    assert ddbias(*more, "--save", "copy")[0] == 0 and ddbias(*more)[0] == 0
    whole, *others = (
        pd.read_csv(io.StringIO(ddbias("predict", "--fitted", name, "--input", "new.csv", *columns)[1]))
        for name in ("whole", "parts", "copy")
    )
    for other in others:
        pd.testing.assert_frame_equal(other, whole)
