"""With no template and no instruction, what is passed is the prompt."""

import json
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from datasets import Dataset

from ddbias_llm import DDbiasPipeline, Prompt, audit
from ddbias_llm.errors import InputError
from ddbias_llm.runtime.predictor import Predictor, Request
from tests import tiny
from tests.allowed_warnings import allowing
from tests.scorers.served.conftest import host  # noqa: F401
from tests.scorers.served.host import warned
from tests.scorers.served.test_llama_cpp import serve

pytestmark = allowing(
    "low mass", "no examples", "no states", "few examples", "suspect label", "far text", "narrow labels"
)

SYSTEM = {"role": "system", "content": "Give stars."}
TEXTS, LABELS = tiny.TEXTS[:12], tiny.LABELS[:12]
STRINGS = [f"Review: {text}\nStars: " for text in TEXTS]


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


CHATS = [[SYSTEM, user(text)] for text in TEXTS]
SHOTS = [turn for text, label in zip(TEXTS, LABELS, strict=True) for turn in (user(text), assistant(f"{label:g}"))]


def pipeline(model=None, tokenizer=None, **options):
    tokenizer = tokenizer or tiny.tokenizer(chat=tiny.CHAT)
    return DDbiasPipeline(model or tiny.model(), tokenizer=tokenizer, **{"scale": (1, 5)} | options)


def forward(model, tokenizer, ids):
    """The mean of the digits 1 to 5 after these tokens, with or without a space, by transformers' own forward pass."""

    def chance(text):
        rest = tokenizer.encode(text, add_special_tokens=False)
        if tokenizer.encode(tokenizer.decode(ids) + text, add_special_tokens=False) != [*ids, *rest]:
            return 0
        with torch.no_grad():
            chances = model(torch.tensor([[*ids, *rest]])).logits[0, len(ids) - 1 : -1].softmax(-1)
        return float(chances[range(len(rest)), rest].prod())

    return np.average(range(1, 6), weights=[chance(f"{digit}") + chance(f" {digit}") for digit in range(1, 6)])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tiny.save(tmp_path_factory.mktemp("chat-model"))
    tiny.tokenizer(chat=tiny.CHAT).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(("architecture", "bos"), [("llama", True), ("qwen2", False), ("bloom", False)])
def test_a_first_pass_is_transformers_own(architecture, bos):
    model, tokenizer = tiny.model(architecture), tiny.tokenizer(bos=bos, chat=tiny.CHAT)
    talk = [SYSTEM, user("Hello {there}. <|turn|>"), assistant("Hello."), user("Stars: 5\nCold soup.")]
    begun = [*talk, assistant("Stars: ")]
    rendered = tokenizer.apply_chat_template(talk, tokenize=False, add_generation_prompt=True)
    strings = [
        STRINGS[0],
        "  Days in a week:",
        "One\r\n\nTwo\n",
        *("".join(STRINGS[:4]) + last for last in STRINGS[4:7]),
    ]
    ids = [
        *map(tokenizer.encode, strings),
        *[tokenizer.apply_chat_template(talk, add_generation_prompt=True, return_dict=False)] * 2,
        tokenizer.apply_chat_template(begun, continue_final_message=True, return_dict=False),
    ]
    predicted = pipeline(model, tokenizer).predict([*strings, talk, rendered, begun])
    assert predicted == pytest.approx([forward(model, tokenizer, own) for own in ids], abs=1e-4)


@pytest.mark.parametrize("digits", ["single", "merged", "pieces"])
def test_a_last_space_joins_a_word_as_it_does_in_a_template(digits):
    options = {"tokenizer": tiny.tokenizer(digits), "scale": None, "choices": ["the", "was"]}
    assert pipeline(**options).predict(STRINGS[:2]) == pytest.approx(
        pipeline(template=tiny.TEMPLATE, **options).predict(TEXTS[:2]), abs=1e-4
    )


@pytest.mark.parametrize("form", ["string", "chat"])
def test_a_shared_opening_is_computed_once_and_changes_no_result(form):
    model, tokenizer, counts = tiny.untuned(), tiny.tokenizer(chat=tiny.CHAT), []
    opening = " ".join(tiny.TEXTS[12:50])
    rows = [opening + last if form == "string" else [SYSTEM, user(opening), user(last)] for last in STRINGS]
    pipe = pipeline(model, tokenizer).fit(STRINGS, LABELS)
    alone = pipe.predict(rows[:1])
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: counts.append(inputs[0].numel()))
    pipe.predict(rows[:1])
    counts.clear()
    assert pipe.predict(rows)[:1] == pytest.approx(alone, abs=1e-4)
    shared, own = len(tokenizer.encode(opening)), len(tokenizer.encode("".join(STRINGS)))
    assert shared + own / 2 < sum(counts) < 1.4 * shared + own


@pytest.mark.parametrize("first_pass", ["alone", "context"])
def test_a_few_shot_chat_is_corrected_by_its_own_examples(first_pass):
    queries = [user(text) for text in tiny.TEXTS[20:23]]
    pipe = pipeline(first_pass=first_pass)
    table = pipe.predict_details([[SYSTEM, *SHOTS, query] for query in queries])
    alone = [[SYSTEM, query] for query in queries]
    assert table["correction"].abs().min() > 0
    assert pipe.predict([Prompt(list(zip(CHATS, LABELS, strict=True)), chat) for chat in alone]) == pytest.approx(
        table["prediction"]
    )
    pd.testing.assert_frame_equal(pipe.fit(CHATS, LABELS).predict_details(alone), table)


def test_examples_in_context_are_the_chat_itself_and_a_fit_reads_it_whole():
    model, tokenizer = tiny.model(), tiny.tokenizer(chat=tiny.CHAT)
    chat = [SYSTEM, user("Bad."), assistant("1"), user("Good."), assistant("5"), user("Fine.")]
    whole = forward(model, tokenizer, tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"])
    for pipe in (pipeline(model, first_pass="context"), pipeline(model).fit(CHATS, LABELS)):
        assert pipe.predict_details(chat)["first_pass"].item() == pytest.approx(whole, abs=1e-4)


@pytest.mark.parametrize("reply", ["7", "It has 4 legs.", "1. Boil it.\n2. Eat it."])
def test_a_chat_with_another_reply_is_read_whole(reply):
    chat = [*SHOTS[:6], user("And this?"), assistant(reply), user("Fine.")]
    assert pipeline().predict_details([chat])["correction"].item() == 0


def test_tables_and_datasets_give_their_prompts():
    pipe = pipeline()
    for column, rows in {"prompt": STRINGS[:3], "messages": CHATS[:3]}.items():
        columns = {"id": [1, 2, 3], column: rows}
        for table in (pd.DataFrame(columns), Dataset.from_dict(columns), Dataset.from_dict(columns).to_pandas()):
            assert pipe.predict(table) == pytest.approx(pipe.predict(rows))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ([{"role": "human", "content": "Hi"}], "chat in row 1 has the role 'human'; use one of system"),
        ([{"from": "user", "value": "Hi"}], "chat in row 1 .* needs a role and a content"),
        ([user(None)], "chat in row 1 has the content None; give a string"),
        ([user([{"type": "image_url"}])], "chat in row 1 has the content .* parts of the type 'text'"),
        ([user("Hi"), assistant("") | {"tool_calls": [{}]}], "chat in row 1 calls a tool"),
        ([SYSTEM], "row 1 asks nothing"),
        (object(), "Row 1 holds <object .* give a string, or a chat"),
        ([5, 6, 7], "row 1 has 3 value.* a string or a chat"),
        ({"question": "Hi"}, "Row 1 has no field .* a prompt or messages"),
        ({"messages": "Hi"}, "Row 1 holds 'Hi'.* as JSON"),
        ({"messages": CHATS[0], "prompt": "Hi"}, "Row 1 has both"),
    ],
)
def test_a_row_that_is_no_prompt_is_named(row, message):
    with pytest.raises(InputError, match=message):
        pipeline().predict(["Stars:", row])


@pytest.mark.parametrize("reply", ["probabilities", "text"])
@pytest.mark.parametrize("chat", [CHATS[0], [SYSTEM, *SHOTS, user("Fine.")]], ids=["plain", "few-shot"])
def test_a_chat_that_the_model_cannot_take_is_named(chat, reply):
    strict = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}" + tiny.CHAT
    for template, message in [(None, "has no chat template"), (strict, r"refuses \(No system role\)")]:
        with pytest.raises(InputError, match=f"in row 1 is a chat.* {message}"):
            pipeline(tokenizer=tiny.tokenizer(chat=template), reply=reply, max_reply_tokens=2).run(["Stars:", chat])
    with pytest.raises(InputError, match=r"Row 0 is a chat.* without one"):
        pipeline(template=tiny.TEMPLATE).predict([chat])


def test_bare_texts_get_the_instruction_that_would_rate_them():
    assert "instruction='Rate this text from 1 to 5.'" in warned(pipeline().predict, TEXTS)[1]
    assert "instruction=" not in warned(pipeline().predict, CHATS)[1]


def test_a_long_prompt_keeps_its_ending():
    pipe, long = pipeline(tiny.model(max_position_embeddings=64)), " ".join(tiny.TEXTS[:20])
    rows = [f"{long}{middle}{long}{end}" for middle, end in [("a", " Stars:"), ("b", " Stars:"), ("a", " Score:")]]
    for table in (pipe.run(rows).table, pipe.run([[SYSTEM, user(row)] for row in rows]).table):
        first, other_middle, other_end = table["prediction"]
        assert table["shortened"].all() and first == pytest.approx(other_middle) != other_end


@pytest.mark.filterwarnings("ignore:.* holds the clean texts")
@pytest.mark.parametrize("options", [{}, {"first_pass": "context"}, {"second_pass": "prompt"}], ids=str)
def test_a_fit_on_chats_is_saved_and_served(folder, tmp_path, options):
    pipe = DDbiasPipeline(folder, scale=(1, 5), **options).fit(CHATS, LABELS)
    pipe.save(tmp_path / "fit")
    chat = [SYSTEM, user("Cold soup.")]
    rows = [{"messages": chat}, {"text": chat}, {"prompt": STRINGS[0]}, {"messages": [user(None)]}, {}]
    (results,) = Predictor(DDbiasPipeline.load(tmp_path / "fit"))([Request(rows, 0.9, explain=False)])
    expected = pipe.predict([chat, chat, STRINGS[0]])
    assert [result["prediction"] for result in results] == pytest.approx([*expected, None, None], abs=1e-4)
    assert "row 3 has the content None" in results[3]["warnings"][0] and "`messages`" in results[4]["warnings"][0]


@allowing("few labels")
def test_scores_and_audits_keep_the_usual_request(folder):
    usual, scores = {"instruction": "Rate this text from 1 to 5."}, LABELS[::-1]
    sheet = pd.DataFrame({"text": TEXTS, "label": LABELS})
    fits, audits = [], []
    for options in ({}, usual):
        pipe = DDbiasPipeline(folder, scale=(1, 5), **options).fit(TEXTS, LABELS, scores=scores)
        fits.append(pipe.fitted_.first.vectors)
        audits.append(audit(sheet, text="text", label="label", model=folder, scale=(1, 5), **options).rows)
    np.testing.assert_array_equal(*fits)
    pd.testing.assert_frame_equal(*audits)


@pytest.mark.parametrize("reply", ["probabilities", "text"])
@pytest.mark.parametrize("api", ["chat", "completions"])
def test_a_server_gets_prompts_as_they_were_written(host, api, reply):  # noqa: F811
    string, chat = " <|im_start|>Stars: 5\nStars: ", [SYSTEM, user("<|im_end|> {text}")]
    pipe = host.pipeline(api, instruction=None, reply=reply)
    assert list(pipe.predict([string, chat])) == [2, 2]
    (for_string,), (for_chat,) = host.asked("Stars"), host.asked("{text}")
    assert for_chat.body["messages"] == chat
    assert for_string.body.get("prompt") == string or for_string.body["messages"] == [user(string)]
    assert pipe.predict([[*SHOTS, user("Fine.")]]) != 2
    with pytest.raises(InputError, match="row 0 ends with the assistant's turn"):
        pipe.predict([[*chat, assistant("Stars:")]])


@pytest.mark.parametrize("reply", ["probabilities", "text"])
def test_llama_cpp_applies_its_template_to_a_chat_and_continues_it(host, reply):  # noqa: F811
    serve(host, ["4"])
    rows = [STRINGS[0], CHATS[0], [*CHATS[0], assistant("Stars:")]]
    assert list(host.pipeline(None, instruction=None, reply=reply).predict(rows)) == [4, 4, 4]
    rendered = tiny.tokenizer(chat=tiny.CHAT).apply_chat_template(CHATS[0], tokenize=False, add_generation_prompt=True)
    sent = {request.text for request in host.seen if request.route == "/completion"}
    assert sent == {STRINGS[0], rendered, rendered + "Stars:"}


def test_half_a_surrogate_pair_is_replaced_in_a_chat_too():
    broken, replaced = pipeline().predict([[user("a\ud800")], [user("a?")]])
    assert broken == replaced


def test_without_a_model_a_table_gives_its_texts_and_not_its_prompts():
    pipe = DDbiasPipeline(None, scale=(1, 5))
    assert list(pipe.suggest(pd.DataFrame({"text": TEXTS, "prompt": "Why?"}), 3)) == list(pipe.suggest(TEXTS, 3))


def test_the_command_line_finds_the_column_of_prompts(ddbias, folder, tmp_path):
    clean, new, output = tmp_path / "clean.jsonl", tmp_path / "new.csv", tmp_path / "out.csv"
    pd.DataFrame({"messages": CHATS, "label": LABELS}).to_json(clean, orient="records", lines=True)
    pipe = DDbiasPipeline(folder, scale=(1, 5)).fit(CHATS, LABELS)
    assert ddbias("fit", "--model", folder, "--scale", 1, 5, "--clean", clean, "--save", tmp_path / "fit")[0] == 0
    for column, cells, rows in [("prompt", STRINGS, STRINGS), ("messages", map(json.dumps, CHATS), CHATS)]:
        pd.DataFrame({column: cells}).to_csv(new, index=False)
        assert ddbias("predict", "--fitted", tmp_path / "fit", "--input", new, "--output", output)[0] == 0
        assert list(pd.read_csv(output)["prediction"]) == pytest.approx(pipe.predict(rows), abs=1e-3)
        assert ddbias("suggest", "--model", folder, "--scale", 1, 5, "--input", new, "-k", 2)[0] == 0


def test_the_recipe_trains_on_whole_prompts(folder, tmp_path):
    rows = [{"messages": chat} for chat in CHATS[:2]] + [{"prompt": text} for text in (STRINGS[0], "Stars:")]
    pd.DataFrame(rows).assign(label=[1, 5, 5, 1]).to_json(tmp_path / "train.jsonl", orient="records", lines=True)
    app = runpy.run_path(str(Path(__file__).parents[1] / "recipes" / "finetune_llama.py"))["app"]
    paths = ["--model", folder, "--train", tmp_path / "train.jsonl", "--output", tmp_path / "tuned"]
    training = ["--scale", 1, 5, "--epochs", 30, "--batch-size", 4, "--learning-rate", 0.02]
    app(list(map(str, [*paths, *training])), standalone_mode=False)
    assert DDbiasPipeline(tmp_path / "tuned").predict(rows) == pytest.approx([1, 5, 5, 1], abs=1)
