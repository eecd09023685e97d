"""reply="text" with a model in this process."""

import numpy as np
import pytest
import torch

from ddbias_llm import DDbiasPipeline
from ddbias_llm.errors import InputError
from ddbias_llm.scorers.backend import Reading
from tests import tiny
from tests.allowed_warnings import allowing
from tests.scripted import writer

pytestmark = allowing("no examples", "unread")


def judge(replies, chat=tiny.CHAT, **options):
    tokenizer = tiny.tokenizer(chat=chat)
    defaults = {"instruction": "Rate it.", "scale": (1, 5), "reply": "text", "max_reply_tokens": 60}
    return DDbiasPipeline(writer(tokenizer, replies), tokenizer=tokenizer, **defaults | options)


def test_the_final_answer_is_read_and_the_other_rows_are_named():
    replies = {"Soup": "<think>Score: 2?</think>\n4", "Fish": "Sorry.", "Rice is long": "Score: 5", "Tea": "8/10"}
    with pytest.warns(UserWarning, match="2 of 4 rows are unread.*rows 1, 3"):
        details = judge(replies).predict_details(list(replies))
    np.testing.assert_array_equal(details["first_pass"], [4, np.nan, 5, np.nan])
    assert details.iloc[[1, 3]].isna().all(axis=None)


@pytest.mark.parametrize("opened", [False, True])
def test_thinking_that_uses_up_the_tokens_is_unread(opened):
    chat = tiny.CHAT.replace("assistant\n", "assistant\n<think>\n" if opened else "assistant\n")
    pipe = judge({"Soup": "<think>" * (not opened) + "Score: 2\nOr is it better than that?</think>4"}, chat)
    assert pipe.predict(["Soup"]) == [4]
    with pytest.warns(UserWarning, match="raise max_reply_tokens"):
        assert np.isnan(pipe.set_params(max_reply_tokens=18).predict(["Soup"])).all()


def test_a_template_is_answered_by_what_follows_it():
    pipe = judge({"Soup": " 4\n\nReview: Bad\nScore: 1"}, None, instruction=None, template=tiny.TEMPLATE)
    assert pipe.predict(["Soup"]) == [4]


def test_choices_a_pattern_and_both_orders():
    options = {"instruction": "{a} or {b}?", "scale": None, "choices": ["A", "B"], "swap": ("a", "b")}
    pipe = judge({"Soup?": "B=b", "Fish?": "B=a", "Tea?": "B=b"}, **options, score_pattern=r"=(\w)")
    details = pipe.predict_details([("Fish", "Soup"), ("Soup", "Fish"), ("Tea", "Soup")])
    assert details[["first_pass", "position_bias"]].to_numpy().tolist() == [[1, 0], [0, 0], [0.5, 0.5]]


@pytest.mark.parametrize("first_pass", ["alone", "context"])
@pytest.mark.filterwarnings("ignore:.* holds the clean texts")
def test_a_fit_leaves_out_unread_rows_and_loading_writes_nothing(first_pass, tmp_path):
    replies = {text: "No." if row == 3 else f"{row % 3 + 1}" for row, text in enumerate(tiny.TEXTS[:10])}
    pipe = judge(replies, first_pass=first_pass)
    with pytest.warns(UserWarning, match="1 of 8 labelled rows are unread.*row 3"):
        pipe.fit(tiny.TEXTS[:8], tiny.LABELS[:8])
    pipe.save(tmp_path / "fit")
    loaded = DDbiasPipeline.load(tmp_path / "fit", model=pipe.model, tokenizer=pipe.tokenizer)
    assert len(pipe.model.prompts) == 8
    expected = pipe.predict(tiny.TEXTS[8:10])
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(loaded.predict(tiny.TEXTS[8:10]), expected, atol=1e-6)


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "mamba"])
def test_a_batch_writes_each_texts_likeliest_tokens_whatever_the_folder_prefers(architecture, tmp_path, monkeypatch):
    model, tokenizer, texts = tiny.model(architecture), tiny.tokenizer(), ["Bad.", tiny.TEXTS[0]]
    model.generation_config.update(
        do_sample=True, repetition_penalty=0.1, num_return_sequences=2, return_dict_in_generate=True
    )
    model.save_pretrained(tmp_path)
    written = set()
    monkeypatch.setattr(
        "ddbias_llm.scorers.local.model.read_reply", lambda reader, text, *_: written.add(text) or Reading(3)
    )
    options = {"template": "Review: {text}", "scale": (1, 5), "reply": "text", "max_reply_tokens": 5}
    DDbiasPipeline(tmp_path, tokenizer=tokenizer, **options).predict(texts)

    def greedy(text):
        tokens = tokenizer.encode(f"Review: {text}")
        for _ in range(5):
            tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
        return tokenizer.decode(tokens[-5:])

    assert written == set(map(greedy, texts))


def test_a_batch_that_runs_out_of_memory_is_halved():
    pipe = judge({"Soup": "4", "Fish": "2", "Tea": "1"})
    generate, most = pipe.model.generate, [1]

    def cramped(tokens, **options):
        if len(tokens) > most[0]:
            raise torch.OutOfMemoryError
        return generate(tokens, **options)

    pipe.model.generate = cramped
    assert pipe.predict(["Soup", "Fish", "Tea"]).tolist() == [4, 2, 1]
    most[0] = 0
    with pytest.raises(InputError, match="out of memory on a single text"):
        pipe.predict(["Soup"])


def test_a_long_text_leaves_room_for_the_reply():
    pipe = judge({"Soup": "4"}, max_reply_tokens=1990)
    with pytest.warns(UserWarning, match="shortened"):
        assert pipe.predict(["Soup and more. " * 50]) == [4]
    assert len(pipe.tokenizer.encode(pipe.model.prompts[0])) <= 2048 - 1990


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"max_reply_tokens": 2048}, "no room"), ({"max_reply_tokens": 0}, "max_reply"), ({"reply": "words"}, "reply=")],
)
def test_bad_settings(options, cause):
    with pytest.raises(InputError, match=cause):
        judge({}, **options).predict(["Soup"])
