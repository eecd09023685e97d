"""Local language models, heads and functions as the first pass for classes."""

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from scipy.special import expit, softmax

from ddbias_llm import DDbiasClassifier
from ddbias_llm.data.answers import Classes
from ddbias_llm.data.rows import Rows, as_inputs
from ddbias_llm.errors import InputError
from ddbias_llm.scorers.backend import ReplySettings
from ddbias_llm.scorers.base import NUMERIC_MASS
from ddbias_llm.scorers.heads import STATES, function_model, own_classes
from ddbias_llm.scorers.language_model import PromptedModel, WritingModel
from ddbias_llm.scorers.local import tokens
from ddbias_llm.scorers.local.classifier import Head
from ddbias_llm.scorers.local.loading import load_model
from ddbias_llm.scorers.local.model import LocalReplyQuestioner
from ddbias_llm.scorers.prompts import PromptSettings
from tests import tiny
from tests.allowed_warnings import allowing
from tests.test_heads import head, logits, saved

TEXTS = ["Cold soup.", "A rude waiter, and a long wait."]
ROWS = Rows.of_texts([(text,) for text in TEXTS])
NAMES = ["wine", "food and wine", "food", "food was cold"]
TOPICS = ["other", "billing", "bug"]


def prompt_for(classes, **wording):
    return PromptSettings(classes=classes, **wording).resolve()


@torch.no_grad()
def chance_of(model, tokenizer, prompt, continuation):
    """The product of each token's probability, from one plain pass."""
    start, whole = len(tokenizer.encode(prompt)), tokenizer.encode(prompt + continuation)
    steps = model(torch.tensor([whole])).logits[0].double().softmax(-1)
    return np.prod([steps[place - 1, whole[place]].item() for place in range(start, len(whole))])


@pytest.mark.parametrize(("architecture", "digits"), [("llama", "single"), ("llama", "pieces"), ("mamba", "merged")])
@pytest.mark.parametrize("template", ["Review: {text}\nTopic:", None])
def test_names_that_span_tokens_and_share_beginnings_are_exact(architecture, digits, template, monkeypatch):
    monkeypatch.setattr(Classes, "styles", lambda self, number: [self.write(number)])
    monkeypatch.setattr(tokens, "MAX_STYLE_BRANCHES", 0)
    model, tokenizer = tiny.model(architecture), tiny.tokenizer(digits)
    prompts = [f"Review: {text}\nTopic:" for text in TEXTS]
    chances = np.array([[chance_of(model, tokenizer, one, f" {name}") for name in sorted(NAMES)] for one in prompts])
    chances[:, 0] -= chances[:, 1] + chances[:, 2]  # "food" counts where it does not go on to a longer name.
    scorer = PromptedModel(load_model(model, tokenizer=tokenizer), prompt_for(NAMES, template=template))
    scores = scorer(ROWS if template else Rows.of_texts([(one,) for one in prompts]))
    np.testing.assert_allclose(scores.values, chances / chances.sum(1, keepdims=True), rtol=1e-3)
    np.testing.assert_allclose(scores.notes[NUMERIC_MASS], chances.sum(1), rtol=1e-3)


def test_a_style_counts_for_every_name_or_for_none():
    few = tokens.trie_for(tiny.tokenizer(), Classes.of(["food", "the"]), "Topic:")
    assert {" food", " Food", " the", " The"} <= {one.text for one in few.spellings}
    names = [f"{first} {second}" for first in ("food", "wine", "service") for second in ("was cold", "was late", "ok")]
    many = tokens.trie_for(tiny.tokenizer(), Classes.of(names), "Topic:")
    assert len(set(np.bincount([one.number for one in many.spellings]))) == 1
    assert len(many.spellings) < sum(len(many.scale.spellings(number)) for number in many.scale.numbers)


def test_many_names_are_weighed_up_to_the_word_that_tells_them_apart(monkeypatch):
    monkeypatch.setattr(tokens, "MAX_NAME_BRANCHES", 3)
    model, tokenizer = tiny.model(), tiny.tokenizer()
    words = {"food was cold today": " food was cold", "food was late": " food was late", "zucchini_soup": " zucchini"}
    chances = np.array([chance_of(model, tokenizer, f"{TEXTS[0]} Topic:", opening) for opening in words.values()])
    prompt = prompt_for(list(words), template="{text} Topic:")
    scores = PromptedModel(load_model(model, tokenizer=tokenizer), prompt)(ROWS)
    np.testing.assert_allclose(scores.values[0], chances / chances.sum(), rtol=1e-3)
    trained_on = tokens.trie_for(tokenizer, prompt.scale, "Topic:").in_full
    assert [tokenizer.decode(one.tokens).strip() for one in trained_on.spellings] == list(words)


@pytest.mark.parametrize("instruction", ["Which topic?", "Which topic has {text}?"])
def test_the_list_of_classes_is_in_the_prefix_that_rows_share(instruction):
    tokenizer = tiny.tokenizer(chat=tiny.CHAT)
    prompt = prompt_for({"wine": "all drinks", "food": ""}, instruction=instruction)
    first, second = tokens.encoder_for(tokenizer, prompt.wording, prompt.scale, 512).requests([], ROWS.texts)
    assert first.prefix == second.prefix
    assert "Classes:\n- wine: all drinks\n- food\n\nWhich topic" in tokenizer.decode(first.prefix)


def test_a_template_gets_the_list_only_for_its_descriptions():
    plain, described = (prompt_for(one, template="{text}:").wording for one in (["a", "b"], {"a": "first", "b": ""}))
    assert plain.plain([], ("x",)) == "x:" and described.plain([], ("x",)) == "Classes:\n- a: first\n- b\n\nx:"


def test_examples_show_their_classes_by_name():
    local = load_model(tiny.model(), tokenizer=tiny.tokenizer())
    model = PromptedModel(local, prompt_for(NAMES, template="{text} Topic:"))
    shown = model.learn(as_inputs([("Sour.",)]), np.array([[3]]), ROWS.inputs)
    by_hand = model(Rows.of_texts([(f"Sour. Topic: wine\n\n{text}",) for text in TEXTS]))
    np.testing.assert_allclose(shown.values.T, by_hand.values, rtol=1e-3)


def test_a_written_class_has_all_the_probability_and_states_take_their_own_pass(monkeypatch):
    tokenizer, replies = tiny.tokenizer(), iter([" Food and wine.\n", " Who knows"])
    monkeypatch.setattr(LocalReplyQuestioner, "_write", lambda *_: [[*tokenizer.encode(next(replies)), 1]])
    local, prompt = load_model(tiny.model(), tokenizer=tokenizer), prompt_for(NAMES, instruction="Which topic?")
    model = WritingModel(local, prompt, ReplySettings("text"), batch_size=1)
    scores = model(ROWS)
    np.testing.assert_array_equal(scores.values, [[0, 1, 0, 0], [np.nan] * 4])
    assert [one.rows for one in scores.diagnostics] == [(1,)]
    states = PromptedModel(local, prompt)(ROWS).states["hidden: text"]
    np.testing.assert_allclose(model.read(ROWS).features["hidden: text"][0], states, atol=1e-5)


def read_head(model, classes):
    prompt = prompt_for(classes)
    return Head(model, tiny.tokenizer(), prompt.wording, prompt.scale)(ROWS)


def test_a_head_is_matched_to_the_classes_by_name(tmp_path):
    model = head(labels=["OTHER", "billing", "bug"])
    scores = read_head(model, ["bug", "other", "billing"])
    np.testing.assert_allclose(scores.values, softmax(logits(model, TEXTS), axis=1)[:, [1, 2, 0]], atol=1e-5)
    assert own_classes(model) == own_classes(saved(model, tmp_path)) == ["OTHER", "billing", "bug"]
    with pytest.raises(InputError, match="are not this head's"):
        read_head(model, ["bug", "billing"])


def test_a_head_without_names_has_numbers_for_classes(tmp_path):
    model = head(labels=2)
    assert own_classes(saved(model, tmp_path)) == [0, 1] and own_classes(tiny.model()) is None
    np.testing.assert_allclose(read_head(model, [1, 0]).values, softmax(logits(model, TEXTS), axis=1), atol=1e-5)
    with pytest.raises(InputError, match="id2label"):
        read_head(model, ["ham", "spam"])


@pytest.mark.parametrize(
    ("label", "classes", "column", "is_assumed"),
    [("LABEL_0", [1, 0], 1, False), ("apt", ["apt", "off"], 0, False), ("LABEL_0", ["off", "apt"], 0, True)],
)
def test_one_logit_tells_two_classes_apart(label, classes, column, is_assumed):
    model = head(labels=[label])
    scores = read_head(model, classes)
    np.testing.assert_allclose(scores.values[:, column], expit(logits(model, TEXTS)[:, 0]), atol=1e-5)
    assert bool(scores.diagnostics) == is_assumed


@allowing("no examples")
def test_a_pipeline_of_transformers_brings_its_classes_and_its_probabilities():
    pipe = transformers.pipeline("text-classification", head(labels=TOPICS), tokenizer=tiny.tokenizer(), device="cpu")
    expected = [[one["score"] for one in sorted(row, key=lambda one: one["label"])] for row in pipe(TEXTS, top_k=None)]
    for classifier in (DDbiasClassifier(pipe), DDbiasClassifier(lambda texts: pipe(texts, top_k=None), TOPICS)):
        np.testing.assert_allclose(classifier.predict_proba(TEXTS), expected, atol=1e-5)


def read_function(given, classes=TOPICS):
    return function_model(lambda _: given, prompt_for(classes))(ROWS)


@pytest.mark.parametrize(
    "given",
    [
        [[0.1, 0.2, 0.7], [1, 0, 0]],
        ([0.1, 0.2, 0.7], [1, 0, 0]),
        torch.tensor([[0.1, 0.2, 0.7], [1, 0, 0]], requires_grad=True),
        [{"Bug": 0.7, "other": 0.1, "billing": 0.2}, {"other": 0.9}],
        pd.DataFrame({"bug": [0.7, 0], "billing": [0.2, 0], "other": [0.1, 1]}),
        {"bug": [0.7, 0], "billing": [0.2, 0], "other": [0.1, 1]},
        [[{"label": name, "score": p} for name, p in zip(TOPICS, [0.1, 0.2, 0.7], strict=True)], "Topic: other"],
    ],
)
def test_a_function_gives_probabilities_in_any_form(given):
    for answer in (given, (given, np.eye(2))):
        scores = read_function(answer)
        np.testing.assert_allclose(scores.values, [[0.2, 0.7, 0.1], [0, 0, 1]], atol=1e-6)
    np.testing.assert_array_equal(scores.states[STATES], np.eye(2))


def test_a_function_gives_names_and_what_is_none_is_counted():
    scores = read_function([{"label": "bug", "score": 0.6}, "shipping"])
    np.testing.assert_array_equal(scores.values, [[0, 1, 0], [np.nan] * 3])
    assert [one.rows for one in scores.diagnostics] == [(1,)]
    np.testing.assert_array_equal(read_function(np.array([7, 3]), [7, 3]).values, [[0, 1], [1, 0]])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["bug"], "for each of 2 inputs"),
        (np.full((2, 2), 0.5), "each of 3 classes"),
        ([[2, -1, 0]] * 2, "softmax"),
        ([{"bugs": 1}] * 2, "the nearest is 'bug'"),
        ([0.3, 0.9], "no class"),
    ],
)
def test_a_function_that_gives_something_else_is_refused(given, message):
    with pytest.raises(InputError, match=message):
        read_function(given)
