import subprocess
import sys
import warnings

import datasets
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.model_selection import cross_val_predict

from ddbias_llm import DDbiasPipeline, Prompt
from ddbias_llm.fitting import Builder
from tests import tiny
from tests.allowed_warnings import allowing

pytestmark = allowing(
    "low mass",
    "no examples",
    "few examples",
    "one group",
    "copies",
    "suspect label",
    "narrow labels",
    "far text",
    "empty text",
    "long text",
)

CLEAN, LABELS, NEW = tiny.TEXTS[:15], tiny.LABELS[:15], tiny.TEXTS[40:48]
MODES = [
    {"second_pass": "auto"},
    {"second_pass": "solve", "first_pass": "context"},
    {"second_pass": "prompt", "neighbours": 3},
    {"second_pass": "prompt", "neighbours": "all", "first_pass": "context"},
]


def warned(action, about):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
    return [str(warning.message) for warning in caught if about in str(warning.message)]


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_predictions_do_not_depend_on_batch_order_or_companions(make_pipe, mode):
    pipe = make_pipe(**mode).fit(CLEAN, LABELS)
    details = pipe.predict_details(NEW)
    assert list(details) == ["first_pass", "correction", "prediction", "lower", "upper", "numeric_mass"]
    np.testing.assert_allclose(details["correction"], details["prediction"] - details["first_pass"])
    assert (np.diff(details[["lower", "prediction", "upper"]].assign(top=5)) >= 0).all()
    assert details["correction"].abs().max() > 0
    np.testing.assert_allclose(pipe.predict([*tiny.TEXTS[50:60], *NEW[::-1]])[:9:-1], details["prediction"], atol=1e-4)
    np.testing.assert_array_equal(pipe.predict(NEW), details["prediction"])  # A, then B, then A
    one_by_one = make_pipe(batch_size=1, **mode).fit(CLEAN, LABELS)
    np.testing.assert_allclose(one_by_one.predict(NEW), details["prediction"], atol=1e-4)


@pytest.mark.parametrize("second_pass", ["auto", "solve", "prompt"])
def test_a_shift_is_removed(make_pipe, second_pass):
    first = make_pipe().predict(tiny.TEXTS)
    pipe = make_pipe(second_pass=second_pass).fit(CLEAN, first[:15] + 0.5)
    np.testing.assert_allclose(pipe.predict(NEW), first[40:48] + 0.5, atol=0.03)


def test_long_inputs_go_through_in_chunks(make_pipe, monkeypatch):
    pipe = make_pipe().fit(CLEAN, LABELS)
    whole = pipe.predict(NEW)
    monkeypatch.setattr("ddbias_llm.prediction.CHUNK_ROWS", 3)
    np.testing.assert_allclose(pipe.predict(NEW), whole, atol=1e-4)
    assert pipe.predict([]).shape == (0,)


@pytest.mark.parametrize(
    "wrap",
    [
        np.array,
        lambda texts: np.array(texts)[:, None],
        lambda texts: pd.Series(texts, index=range(100, 100 - len(texts), -1)),
        lambda texts: pd.DataFrame({"other": 1, "text": texts}),
        lambda texts: [{"text": text} for text in texts],
        lambda texts: datasets.Dataset.from_dict({"text": texts}),
        lambda texts: datasets.Dataset.from_dict({"text": texts})["text"],
    ],
)
def test_kinds_of_input(make_pipe, wrap):
    expected = make_pipe().fit(CLEAN, LABELS).predict(NEW)
    np.testing.assert_array_equal(make_pipe().fit(wrap(CLEAN), pd.Series(LABELS)).predict(wrap(NEW)), expected)


def test_rows_with_several_fields(make_pipe):
    pipe = make_pipe(template="Food {food}, service {service}. Stars: ")
    joined = make_pipe(template="Food {text}. Stars: ").predict(["0.5, service 2"])
    np.testing.assert_allclose(pipe.predict(pd.DataFrame({"service": [2.0], "food": [0.5]})), joined, atol=1e-5)
    with pytest.raises(ValueError, match="no field 'service'"):
        pipe.predict([{"food": 1}])
    with pytest.raises(ValueError, match="pass dicts or a DataFrame"):
        pipe.predict(["text"])


def test_prompts_bring_their_own_examples(make_pipe, monkeypatch):
    pipe = make_pipe().fit(CLEAN, LABELS)
    before = pipe.predict(NEW)
    other = list(zip(tiny.TEXTS[15:30], [1, 5, 5] * 5, strict=True))
    expected = make_pipe().fit(*zip(*other, strict=True)).predict(NEW)
    fits = []
    fit = Builder.fit
    monkeypatch.setattr(Builder, "fit", lambda *given: fits.append(1) or fit(*given))
    mixed = pipe.predict([Prompt(other, NEW[0]), NEW[1], Prompt(examples=list(other), query=NEW[2])])
    np.testing.assert_allclose(mixed, [expected[0], before[1], expected[2]], atol=1e-4)
    assert len(fits) == 1
    np.testing.assert_array_equal(pipe.predict(NEW), before)


def test_without_examples_it_is_the_first_pass_and_says_so_once(make_pipe):
    pipe = make_pipe()
    assert len(warned(lambda: (pipe.predict(NEW), pipe.predict(NEW)), "nothing was corrected")) == 1
    np.testing.assert_allclose(pipe.predict(NEW), make_pipe().fit(CLEAN, LABELS).predict_details(NEW)["first_pass"])


def test_label_range_maps_the_first_pass(make_pipe):
    percent = make_pipe(label_range=(0, 100)).fit(CLEAN, (np.array(LABELS) - 1) * 25).predict_details(NEW)
    stars = make_pipe().fit(CLEAN, LABELS).predict_details(NEW)
    for column in ("first_pass", "prediction", "lower"):
        np.testing.assert_allclose(percent[column], (stars[column] - 1) * 25, atol=1e-6)


def test_where_the_scale_comes_from(make_pipe):
    pipe = make_pipe(scale=None, template=None)
    assert warned(lambda: pipe.predict(NEW), "1 to 5, by default")
    assert warned(lambda: pipe.fit(CLEAN[:3], [0.5, 3, 8.2]), "0 to 10, from the labels")
    assert pipe.scale_ == (0, 10)
    assert warned(lambda: pipe.fit(CLEAN[:3], [-1.5, 3, 8.2]), "-2 to 9, from the labels")


def test_scikit_learn_habits(model_folder, monkeypatch):
    assert DDbiasPipeline("no such model", scale="wrong").get_params()["scale"] == "wrong"
    from ddbias_llm.scorers.local import loading

    loads, load = [], loading.load_model
    monkeypatch.setattr(loading, "load_model", lambda *given, **named: loads.append(1) or load(*given, **named))
    pipe = DDbiasPipeline(model_folder, template=tiny.TEMPLATE, scale=(1, 5))
    assert cross_val_predict(pipe, CLEAN, LABELS, cv=3).shape == (15,)
    assert not hasattr(clone(pipe.fit(CLEAN, LABELS)), "weights_")
    assert len(loads) == 1
    model = tiny.model()
    assert clone(DDbiasPipeline(model)).model is model


def test_importing_and_help_leave_torch_alone():
    code = (
        "import sys; from ddbias_llm import *; from ddbias_llm.cli import app\n"
        "app(['predict', '--help'], standalone_mode=False); assert 'torch' not in sys.modules"
    )
    assert (
        "--second-pass"
        in subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout
    )


def test_scores_and_a_function_as_embedder_leave_torch_alone(tmp_path):
    code = """
import sys
from ddbias_llm import DDbiasPipeline

def embed(texts):
    return [[len(text), text.count("a")] for text in texts]

texts, labels = ["a" * (n % 5) + "b" * n for n in range(1, 21)], [1 + n % 5 for n in range(1, 21)]
pipe = DDbiasPipeline(None, embedder=embed, scale=(1, 5)).fit(texts, labels, scores=[3] * 20)
(prediction,) = pipe.predict(["aaaabbbbb"], scores=[3])
assert prediction > 4
print(pipe.evaluate().verdict)
pipe.save(sys.argv[1])
assert DDbiasPipeline.load(sys.argv[1], embedder=embed).predict(["aaaabbbbb"], scores=[3]) == prediction
assert "torch" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "helps\n"), done.stderr


def test_low_numeric_mass_warns_once(make_pipe):
    pipe = make_pipe()
    assert len(warned(lambda: pipe.fit(CLEAN, LABELS).predict(NEW), "numeric_mass")) == 1
    details = pipe.predict_details(NEW)
    assert np.isfinite(details).all(axis=None)
    assert details["numeric_mass"].max() < 0.05


def test_shortened_rows_are_counted(make_pipe):
    pipe = make_pipe(tiny.model(max_position_embeddings=64)).fit(CLEAN, LABELS)
    (message,) = warned(lambda: pipe.predict(["very " * 99, "Fine.", "so " * 99]), "too long")
    assert message.startswith("2 rows were")


def test_flag_rows_gives_columns_in_place_of_the_warnings_about_rows(make_pipe):
    pipe = make_pipe(tiny.model(max_position_embeddings=64)).fit(CLEAN, LABELS)
    texts = ["very " * 99, "Fine.", "", "so " * 99]
    details, plain = pipe.predict_details(texts, flag_rows=True), pipe.predict_details(texts, flag_far=True)
    pd.testing.assert_frame_equal(details, plain.assign(shortened=[True, False, False, True]))
    assert details["far"].any()
    for about in ("too long", "is empty", "is far"):
        assert warned(lambda: pipe.predict_details(texts), about)
        assert not warned(lambda: pipe.predict_details(texts, flag_rows=True), about)


def test_every_example_counts_when_they_need_several_contexts(make_pipe):
    def first_pass(labels):
        pipe = make_pipe(tiny.model(max_position_embeddings=160), first_pass="context", second_pass="solve")
        return pipe.fit(CLEAN[:8], labels).predict_details(NEW[:1])["first_pass"][0]

    assert len({first_pass([5 if row == changed else 1 for row in range(8)]) for changed in range(9)}) == 9


def test_an_interval_beyond_the_examples_is_the_whole_scale(make_pipe):
    pipe = make_pipe().fit(CLEAN, LABELS)
    with pytest.warns(UserWarning, match="99% interval needs at least 99 clean examples and there are 15"):
        details = pipe.predict_details(NEW, level=0.99)
    assert (details[["lower", "upper"]] == [1, 5]).all(axis=None)


@pytest.mark.parametrize("mode", MODES, ids=str)
@pytest.mark.parametrize("labels", [[4], [1, 5], [3] * 10], ids=str)
def test_degenerate_clean_sets_give_finite_answers(make_pipe, mode, labels):
    assert np.isfinite(make_pipe(**mode).fit(CLEAN[: len(labels)], labels).predict_details(NEW[:2])).all(axis=None)


def test_duplicates_are_held_out_together_and_counted(make_pipe):
    twice = make_pipe()
    labels = [*LABELS, *LABELS[:5]]
    labels[0], labels[15] = 2, 4
    assert warned(lambda: twice.fit([*CLEAN, *(f" {t.upper()}" for t in CLEAN[:5])], labels), "rows 15, 16, 17, 18, 19")
    assert twice.passes().fit.clean.groups.tolist() == [*range(15), *range(5)]
    assert twice.evaluate().to_dict()["labels"] == 20


def test_groups_that_share_a_text_become_one(make_pipe):
    pipe = make_pipe().fit([*CLEAN[:5], CLEAN[0]], LABELS[:6], groups=["a", "a", "b", None, None, "b"])
    assert pipe.passes().fit.clean.groups.tolist() == [0, 0, 0, 1, 2, 0]


def test_suspect_labels_and_one_ended_labels_are_reported(make_pipe):
    labels = make_pipe().predict(tiny.TEXTS[:30]) + np.linspace(-0.1, 0.1, 30)
    labels[7] = 1 if labels[7] > 3 else 5
    assert warned(lambda: make_pipe().fit(tiny.TEXTS[:30], labels), "contradict the label in row 7;")
    assert warned(lambda: make_pipe().fit(CLEAN, [3.5, 4, 5] * 5), "span only 3.5 to 5")
    assert not warned(lambda: make_pipe(scale=(0, 6)).fit(CLEAN, [1, 4, 5] * 5), "span only")


@pytest.mark.parametrize(
    ("label", "cause"), [(None, "missing"), (np.nan, "missing"), ("good", "'good'"), (np.inf, "inf"), (7, "outside")]
)
def test_a_bad_label_is_named_by_its_row(make_pipe, label, cause):
    with pytest.raises(ValueError, match=f"row 2 .*{cause}"):
        make_pipe().fit(CLEAN[:4], [1, 5, label, 3])


def test_empty_queries_keep_their_rows(make_pipe):
    pipe = make_pipe().fit(CLEAN, LABELS)
    with pytest.warns(UserWarning, match="empty in rows 0, 2, 3"):
        predictions = pipe.predict(["", NEW[0], None, " \n"])
    np.testing.assert_allclose(predictions, [np.nan, pipe.predict(NEW[:1])[0], np.nan, np.nan])


def test_options_that_do_not_apply_are_never_ignored(make_pipe):
    assert warned(lambda: make_pipe(second_pass="solve", neighbours=4).fit(CLEAN, LABELS), "neighbours=4 has no effect")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"instruction": "Rate."}, "not both"),
        ({"second_pass": "both"}, "choose from"),
        ({"first_pass": "in_sample"}, "choose from"),
        ({"neighbours": 0}, "at least 1"),
        ({"batch_size": 1.5}, "batch_size"),
        ({"label_range": (3, 3)}, "label_range"),
    ],
)
def test_bad_options(make_pipe, options, cause):
    with pytest.raises(ValueError, match=cause):
        make_pipe(**options).fit(CLEAN, LABELS)


def test_limits_of_size(make_pipe):
    for texts, labels, cause in [
        (["a"] * 5001, [1] * 5001, "5,000"),
        (["a" * 1_000_001], [1], "limit is 1,000,000"),
        (CLEAN, LABELS[1:], "15 texts but 14 labels"),
        (["a", ""], [1, 2], "no text in row 1"),
    ]:
        with pytest.raises(ValueError, match=cause):
            make_pipe().fit(texts, labels)
