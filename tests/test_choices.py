"""Answers that are words, and scores and labels that are replies."""

import io
from string import capwords

import numpy as np
import pandas as pd
import pytest
import torch

from ddbias_llm import DDbiasPipeline, Prompt
from ddbias_llm.errors import InputError
from tests import judged, tiny
from tests.allowed_warnings import allowing

pytestmark = allowing("low mass", "no examples", "unread")

WORDS = ["Yes" if label > 3 else "NO" for label in tiny.LABELS]
GRADES = {"poor": 1, "fair": 2, "good": 4}


def by_brute_force(model, tokenizer, prompt, choices):
    """The expected value and the mass, from a whole pass over each spelling."""
    start, reached = len(tokenizer.encode(prompt)), {}
    for word, value in choices.items():
        for text in {word, word.lower(), word.upper(), word.capitalize(), capwords(word)}:
            for tokens in (tokenizer.encode(prompt + lead + text) for lead in ("", " ")):
                if tokens[:start] == tokenizer.encode(prompt):
                    steps = model(torch.tensor([tokens])).logits[0].double().log_softmax(-1)
                    chance = sum(steps[n - 1, tokens[n]] for n in range(start, len(tokens))).exp().item()
                    reached[tuple(tokens)] = value, chance
    stopped = {}
    for path in sorted(reached, key=len, reverse=True):
        stopped[path] = reached[path][1] - sum(own for longer, own in stopped.items() if longer[: len(path)] == path)
    mass = sum(stopped.values())
    return sum(reached[path][0] * own for path, own in stopped.items()) / mass, mass


@pytest.mark.parametrize(("digits", "architecture"), [("single", "llama"), ("merged", "bloom"), ("pieces", "gpt2")])
@pytest.mark.parametrize(
    "choices",
    [
        {"no": 0, "yes": 1},
        {"A": 0, "A=B": 0.5, "B": 1},
        {"the": -1, "the food": 3, "was": 0},
        {"so bad": 1, "it is": 2, "1st": 2},
    ],
    ids=",".join,
)
def test_the_first_pass_is_the_expected_value_of_the_words(make_pipe, digits, architecture, choices):
    model, tokenizer = tiny.model(architecture), tiny.tokenizer(digits)
    details = make_pipe(model, tokenizer=tokenizer, scale=None, choices=choices).predict_details(["Good."])
    value, mass = by_brute_force(model, tokenizer, "Review: Good.\nStars:", choices)
    assert details["first_pass"][0] == pytest.approx(value, abs=1e-5)
    assert details["numeric_mass"][0] == pytest.approx(mass, rel=1e-4)


@pytest.mark.parametrize("options", [{"second_pass": "prompt"}, {"first_pass": "context", "second_pass": "solve"}])
@pytest.mark.filterwarnings("ignore:.* holds the clean texts")
def test_words_and_values_give_one_fit_which_is_evaluated_and_saved(model_folder, tmp_path, options):
    pipe = DDbiasPipeline(model_folder, instruction="Is it good?", choices=["no", "yes"], **options)
    expected = pipe.fit(tiny.TEXTS[:10], [word == "Yes" for word in WORDS[:10]]).predict_details(tiny.TEXTS[10:13])
    pipe.fit(tiny.TEXTS[:10], WORDS[:10]).save(tmp_path / "fit")
    loaded = DDbiasPipeline.load(tmp_path / "fit")
    pd.testing.assert_frame_equal(loaded.predict_details(tiny.TEXTS[10:13]), expected, atol=1e-5)
    assert expected["correction"].abs().max() > 0
    assert loaded.scale_ == (0, 1)
    assert loaded.evaluate(tiny.TEXTS[10:16], WORDS[10:16]).sentence


def test_a_prompts_examples_may_have_words(make_pipe):
    pipe = make_pipe(scale=None, choices=GRADES, second_pass="solve")
    words, values = (
        pipe.predict([Prompt(list(zip(tiny.TEXTS, labels, strict=False)), "Fine.")])
        for labels in (["Poor", "GOOD", "fair"], [1, 4, 2])
    )
    np.testing.assert_allclose(words, values)


def test_words_are_mapped_onto_a_label_range():
    texts, words = tiny.TEXTS[:12], ["poor", "fair", "good"] * 4
    pipe = DDbiasPipeline(None, choices=GRADES, label_range=(0, 90)).fit(texts, words, scores=words)
    details = pipe.predict_details(texts[:3], scores=["POOR", "Grade: fair", 4])
    np.testing.assert_allclose(details[["first_pass", "prediction"]].T, [[0, 30, 90]] * 2, atol=1)


def test_unread_scores_are_named_and_their_rows_left_out():
    rows = judged.table(20)
    scores = rows["judge"].round().clip(1, 5)
    replies, labels = scores.map("Score: {:g}".format), rows["label"].map("{}/5".format)
    replies[[2, 5]] = "I cannot say.", "8/10"
    with pytest.warns(UserWarning, match="2 of 20 labelled rows are unread, so the fit leaves them out: rows 2, 5"):
        pipe = judged.pipeline().fit(rows["text"], labels, scores=replies)
    with pytest.warns(UserWarning, match="2 of 20 rows are unread.*rows 2, 5"):
        predictions = pipe.predict(rows["text"], scores=replies)
    kept, scores = rows.drop([2, 5]), scores.drop([2, 5])
    plain = judged.pipeline().fit(kept["text"], kept["label"], scores=scores)
    assert np.isnan(predictions[[2, 5]]).all()
    np.testing.assert_allclose(predictions[kept.index], plain.predict(kept["text"], scores=scores), atol=1e-6)
    assert pipe.score(rows["text"], labels, np.ones(20), scores=replies) == pytest.approx(
        plain.score(kept["text"], kept["label"], scores=scores)
    )


def test_unreadable_labels_are_an_error_that_names_and_counts_them():
    with pytest.raises(InputError, match=r"row 1 is 'maybe'.*rows 2, 3, .* and 2 more"):
        DDbiasPipeline(None, choices=["no", "yes"]).fit(tiny.TEXTS[:12], ["yes", *["maybe"] * 11], scores=WORDS[:12])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"choices": "no,yes"}, "must be a list"),
        ({"choices": {"no", "yes"}}, "must be a list"),
        ({"choices": iter(["no", "yes"])}, "must be a list"),
        ({"choices": ["yes"]}, "at least two"),
        ({"choices": ["yes", "YES"]}, "twice"),
        ({"choices": ["", "yes"]}, "one line"),
        ({"choices": {"no": 0, "yes": "1"}}, "finite number"),
        ({"choices": ["no", "yes"], "scale": (0, 1)}, "one or the other"),
    ],
)
def test_bad_choices(options, cause):
    with pytest.raises(InputError, match=cause):
        DDbiasPipeline(None, **options).fit(tiny.TEXTS[:4], WORDS[:4], scores=WORDS[:4])


def test_the_command_line_with_a_model(ddbias, model_folder, tmp_path):
    pd.DataFrame({"text": tiny.TEXTS, "label": WORDS})[:10].to_csv(clean := tmp_path / "clean.csv", index=False)
    options = "--model", model_folder, "--instruction", "Good?", "--choices", "no,yes", "--second-pass", "solve"
    status, output, errors = ddbias("predict", *options, "--clean", clean, "--input", clean)
    assert status == 0, errors
    pipe = DDbiasPipeline(model_folder, instruction="Good?", choices=["no", "yes"], second_pass="solve")
    expected = pipe.fit(tiny.TEXTS[:10], WORDS[:10]).predict(tiny.TEXTS[:10])
    np.testing.assert_allclose(pd.read_csv(io.StringIO(output))["prediction"], expected, atol=1e-4)


def test_a_pattern_on_the_command_line_is_saved_with_the_fit(ddbias, tmp_path):
    words = ["poor", "fair", "good"] * 4
    judge = [*(f"Score: 1 => {word}" for word in words[:-1]), "good enough"]
    pd.DataFrame({"text": tiny.TEXTS[:12], "label": words, "judge": judge}).to_csv(clean := tmp_path / "clean.csv")
    options = "--choices", "poor=1,fair=2,good=4", "--score-pattern", r"=> (\w+)", "--score-column", "judge"
    status, _, errors = ddbias("fit", "--clean", clean, *options, "--save", tmp_path / "fit")
    assert status == 0, errors
    _, output, errors = ddbias("predict", "--fitted", tmp_path / "fit", "--input", clean, "--score-column", "judge")
    np.testing.assert_array_equal(pd.read_csv(io.StringIO(output))["first_pass"], [*([1, 2, 4] * 4)[:-1], np.nan])
    assert "1 of 12 rows is unread" in errors
