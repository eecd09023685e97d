"""Heads, pipelines and functions as the model, and numbers that have no scale."""

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForSequenceClassification

from ddbias_llm import DDbiasPipeline, audit
from ddbias_llm.errors import InputError
from ddbias_llm.runtime.predictor import Predictor, Request
from tests import tiny
from tests.allowed_warnings import allowing

pytestmark = allowing("no examples", "far text", "suspect label", "narrow labels")

TEXTS, LABELS = tiny.TEXTS[:24], np.array(tiny.LABELS[:24])
NEW = ["Good.", "Bad.", "Fine.", "Cold soup, and a rude waiter.", "Good."]
TABLE = pd.DataFrame({"query": [f"Visit {number}?" for number in range(24)], "passage": TEXTS})
CHATS = [[{"role": "user", "content": "Review us."}, {"role": "assistant", "content": text}] for text in TEXTS]


def head(architecture="bert", labels=2, **settings):
    torch.manual_seed(0)
    sizes = tiny.ARCHITECTURES.get(architecture, tiny.ARCHITECTURES["gpt_neox"])
    names = {"num_labels": labels} if isinstance(labels, int) else {"id2label": dict(enumerate(labels))}
    config = AutoConfig.for_model(architecture, **{"vocab_size": 700, "pad_token_id": 1} | sizes | names | settings)
    return AutoModelForSequenceClassification.from_config(config).eval()


def saved(model, folder):
    model.save_pretrained(folder)
    tiny.tokenizer(chat=tiny.CHAT).save_pretrained(folder)
    return folder


@torch.no_grad()
def logits(model, texts):
    """transformers' own pass over each text or pair alone."""
    rows = [[text] if isinstance(text, str) else text for text in texts]
    return np.array([model(**tiny.tokenizer()(*row, return_tensors="pt")).logits[0].numpy() for row in rows])


def unfitted(model, inputs, **arguments):
    return DDbiasPipeline(model, **{"tokenizer": tiny.tokenizer()} | arguments).predict(inputs)


def log_length(texts):
    return [np.log(len(text)) for text in texts]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(("kind", "pad"), [("bert", 1), ("roberta", 1), ("llama", 1), ("llama", None), ("gpt2", 1)])
def test_two_labels_give_the_difference_of_the_logits(kind, pad, side):
    model, tokenizer = head(kind, pad_token_id=pad), tiny.tokenizer()
    tokenizer.padding_side = side
    expected = logits(model, NEW) @ [-1, 1]
    model.train()
    np.testing.assert_allclose(unfitted(model, NEW, tokenizer=tokenizer), expected, atol=1e-5)
    assert model.training and not model.base_model._forward_hooks


@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_the_states_are_those_that_the_head_reads(kind):
    model = head(kind, labels=1)
    pipe = DDbiasPipeline(model, tokenizer=tiny.tokenizer()).fit(TEXTS, LABELS)
    states = torch.tensor(pipe.fitted_.first.features["hidden: head"][0])
    with torch.no_grad():
        found = model.score(states) if kind == "llama" else model.classifier(model.bert.pooler(states[:, None]))
    np.testing.assert_allclose(found, logits(model, TEXTS), atol=1e-5)


@pytest.mark.parametrize(
    ("names", "choices", "values"),
    [
        (["3 stars", "1 star", "2 stars"], None, [3, 1, 2]),
        (["Positive", "Negative", "Neutral"], None, [1, -1, 0]),
        (["fair", "good", "poor"], ["poor", "fair", "good"], [1, 2, 0]),
    ],
)
def test_ordered_labels_give_their_expected_value(names, choices, values):
    model = head(labels=names)
    expected = torch.tensor(logits(model, NEW)).softmax(1).numpy() @ values
    np.testing.assert_allclose(unfitted(model, NEW, choices=choices), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "arguments", "inputs", "cause"),
    [
        ({"labels": ["billing", "bug", "other"]}, {}, NEW, "no known order.*--classes"),
        ({"labels": 3}, {}, NEW, "no known order"),
        ({"problem_type": "multi_label_classification"}, {}, NEW, "separate outputs"),
        ({}, {"instruction": "Rate it."}, NEW, "instruction applies to a language model"),
        ({}, {"second_pass": "prompt"}, NEW, "applies to a language model"),
        ({}, {}, TABLE.assign(title="a"), "one text or a pair"),
        ({}, {}, CHATS, "Row 0 is a chat, but this model has no chat template"),
    ],
)
def test_what_a_head_cannot_do(settings, arguments, inputs, cause):
    with pytest.raises(InputError, match=cause):
        unfitted(head(**settings), inputs, **arguments)


def test_a_long_text_is_cut_to_the_positions_that_the_model_has():
    with pytest.warns(UserWarning, match="too long for the model's 38 tokens"):
        assert np.isfinite(unfitted(head("roberta", max_position_embeddings=40), ["very " * 200])).all()


def test_a_template_makes_one_text():
    model = head(labels=1)
    expected = logits(model, [f"Q: {query} A: {passage}" for query, passage in TABLE.to_numpy()])[:, 0]
    np.testing.assert_allclose(unfitted(model, TABLE, template="Q: {query} A: {passage}"), expected, atol=1e-5)


def test_a_cross_encoder_is_fitted_saved_and_served(tmp_path):
    model = head(labels=1)
    pipe = DDbiasPipeline(saved(model, tmp_path / "model"), label_range=(1, 5)).fit(TABLE[:16], LABELS[:16])
    own = logits(model, TABLE.to_numpy().tolist())[:, 0]
    details = pipe.predict_details(TABLE[["passage", "query"]])
    np.testing.assert_allclose(details["first_pass"], np.polyval(np.polyfit(own[:16], LABELS[:16], 1), own), atol=1e-3)
    test = pipe.evaluate(TABLE[["passage", "query"]][16:], LABELS[16:])
    assert test.errors["error"]["DDbias"] == pytest.approx(np.abs(details["prediction"] - LABELS)[16:].mean(), abs=1e-4)

    pipe.save(tmp_path / "fit")
    loaded = DDbiasPipeline.load(tmp_path / "fit")
    pd.testing.assert_frame_equal(loaded.predict_details(TABLE), details, atol=1e-4)
    ((served,),) = Predictor(loaded)([Request([{"text": TABLE.iloc[20].to_dict()}], 0.9, False)])
    assert served["upper"] == pytest.approx(details["upper"][20], abs=1e-4)
    with pytest.raises(InputError, match="another model"):
        DDbiasPipeline.load(tmp_path / "fit", model=head(labels=1, initializer_range=0.3), tokenizer=tiny.tokenizer())


def test_a_reward_model_reads_a_whole_chat_also_through_an_adapter(model_folder, tmp_path):
    base = AutoModelForSequenceClassification.from_pretrained(model_folder, num_labels=1)
    model = get_peft_model(base, LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)).eval()
    tokenizer = tiny.tokenizer(chat=tiny.CHAT)
    few_shot = [{"role": role, "content": "4"} for role in ("user", "assistant", "user", "assistant", "user")]
    chats = [*CHATS[:3], few_shot]
    expected = logits(model, tokenizer.apply_chat_template(chats, tokenize=False))[:, 0]
    for source in (model, saved(model, tmp_path / "adapter")):
        np.testing.assert_allclose(unfitted(source, chats, tokenizer=tokenizer), expected, atol=1e-5)

    pipe = DDbiasPipeline(tmp_path / "adapter").fit(CHATS, LABELS)
    pipe.save(tmp_path / "fit")
    np.testing.assert_allclose(DDbiasPipeline.load(tmp_path / "fit").predict(chats), pipe.predict(chats), atol=1e-4)


def test_a_head_that_was_added_in_memory_is_asked_for(model_folder, tmp_path):
    model = AutoModelForSequenceClassification.from_pretrained(model_folder, num_labels=1)
    DDbiasPipeline(model).fit(TEXTS, LABELS).save(tmp_path)
    with pytest.raises(InputError, match="supply that model as model="):
        DDbiasPipeline.load(tmp_path)
    assert DDbiasPipeline.load(tmp_path, model=model).fitted_.line


@allowing("low mass")
def test_a_pipeline_gives_what_its_model_does(model_folder, tmp_path):
    folder = saved(head(), tmp_path)
    classify = transformers.pipeline("text-classification", str(folder), device="cpu")
    np.testing.assert_allclose(DDbiasPipeline(classify).predict(NEW), DDbiasPipeline(folder).predict(NEW), atol=1e-5)
    write, prompt = transformers.pipeline("text-generation", str(model_folder)), {"template": tiny.TEMPLATE}
    found = [DDbiasPipeline(model, scale=(1, 5), **prompt).predict(NEW) for model in (write, model_folder)]
    np.testing.assert_allclose(*found, atol=1e-3)
    with pytest.raises(InputError, match="task is 'feature-extraction'"):
        DDbiasPipeline(transformers.pipeline("feature-extraction", str(model_folder))).predict(NEW)


def test_the_commands_run_a_cross_encoder(ddbias, tmp_path):
    folder, table = saved(head(labels=1), tmp_path / "model"), tmp_path / "rows.csv"
    TABLE.assign(label=LABELS).to_csv(table, index=False)
    flags = "--model", folder, "--template", "{query} {passage}", "--label-range", 1, 5
    assert ddbias("fit", *flags, "--clean", table, "--save", tmp_path / "fit")[0] == 0
    assert ddbias("predict", "--fitted", tmp_path / "fit", "--input", table, "--output", tmp_path / "out.csv")[0] == 0
    expected = DDbiasPipeline(folder, label_range=(1, 5)).fit(TABLE, LABELS).predict(TABLE)
    np.testing.assert_allclose(pd.read_csv(tmp_path / "out.csv")["prediction"], expected, atol=1e-3)


# Functions


@pytest.mark.parametrize("inputs", [TEXTS, CHATS, TABLE.to_dict("records"), list(TABLE.itertuples(False, None))])
def test_a_function_gets_its_inputs_as_they_were_given(inputs):
    seen = []
    DDbiasPipeline(lambda rows: seen.extend(rows) or np.zeros(len(rows)), batch_size=5).predict(inputs)
    assert seen == inputs


def test_a_table_s_labels_are_no_input():
    seen = []
    table = pd.DataFrame({"id": TEXTS[::-1], "text": TEXTS, "stars": LABELS})
    DDbiasPipeline(lambda rows: seen.extend(rows) or log_length(rows)).fit(table, LABELS)
    assert seen[: len(TEXTS)] == TEXTS


def test_a_function_s_vectors_are_features():
    vectors = np.random.default_rng(0).normal(size=(260, 3))
    labels, texts = vectors[:, 0] + vectors[:, 1], [f"row {number}" for number in range(260)]

    def look_up(rows):
        own = vectors[[texts.index(row) for row in rows]]
        return 100 * own[:, 0], own

    predictions = DDbiasPipeline(look_up).fit(texts[:60], labels[:60]).predict(texts[60:])
    assert np.abs(predictions - labels[60:]).mean() < 0.2


def test_a_function_is_supplied_again_and_checked(tmp_path):
    pipe = DDbiasPipeline(log_length, label_range=(1, 5)).fit(TEXTS, LABELS)
    pipe.save(tmp_path)
    loaded = DDbiasPipeline.load(tmp_path, model=log_length)
    pd.testing.assert_frame_equal(loaded.predict_details(NEW), pipe.predict_details(NEW))
    np.testing.assert_allclose(loaded.fit(TEXTS, LABELS).predict(NEW), pipe.predict(NEW))
    for model, cause in [(None, "supply it as model="), (lambda rows: list(map(len, rows)), "another model")]:
        with pytest.raises(InputError, match=cause):
            DDbiasPipeline.load(tmp_path, model=model)


def test_a_function_that_draws_its_numbers_still_loads(tmp_path):
    def noisy(rows, random=np.random.default_rng(0)):  # noqa: B008
        return random.normal(size=len(rows))

    with pytest.warns(UserWarning, match="cannot check it"):
        DDbiasPipeline(noisy).fit(TEXTS, LABELS).save(tmp_path)
    assert np.isfinite(DDbiasPipeline.load(tmp_path, model=noisy).predict(NEW)).all()


def test_a_function_with_a_scale_keeps_its_units():
    pipe = DDbiasPipeline(log_length, scale=(0, 10), label_range=(0, 5)).fit(TEXTS, LABELS)
    np.testing.assert_allclose(pipe.predict_details(NEW)["first_pass"], np.array(log_length(NEW)) / 2)


@allowing("unread")
def test_what_a_function_must_give():
    with pytest.warns(UserWarning, match="no finite number or vector in rows 0, 2"):
        found = DDbiasPipeline(lambda _: [None, 2, np.inf]).predict(NEW[:3])
    np.testing.assert_equal(found, [np.nan, 2, np.nan])
    for given, cause in [([1], "one number for each"), (["a", "b"], "must give numbers"), (([1, 2], [[1]]), "vector")]:
        with pytest.raises(InputError, match=cause):
            DDbiasPipeline(lambda _, given=given: given).predict(NEW[:2])


# Numbers without a scale


def test_no_held_out_error_has_seen_its_label():
    """The number tells the groups apart, so a line through all of them would seem to predict each."""
    groups = np.arange(24) // 8
    labels = np.array([2.0, 2.0, 4.0])[groups] + np.tile([-0.1, 0.1], 12)
    number_of = dict(zip(TEXTS, np.array([0, 0, 9])[groups], strict=True))
    pipe = DDbiasPipeline(lambda rows: [number_of[row] for row in rows]).fit(TEXTS, labels, groups=groups)
    for fit in (pipe, DDbiasPipeline.from_fitted(pipe.fitted_, model=pipe.model)):
        errors = fit.evaluate().errors["error"]
        assert errors["first pass"] == errors["affine"] > 0.7 and errors["DDbias"] > 0.7
        assert np.abs(fit.passes().fit.errors[0, 16:]).min() > 1.8


@pytest.mark.parametrize("unit", [lambda y: 4 * y - 13, lambda y: y / 5.1, lambda y: -20 * y, lambda y: 2 * y])
def test_scores_that_plainly_have_other_units_need_no_scale(unit, tmp_path):
    DDbiasPipeline(None, label_range=(1, 5)).fit(TEXTS, LABELS, scores=unit(LABELS)).save(tmp_path)
    replies = [f"Score: {score:.6f}" for score in unit(np.array([2, 4]))]
    np.testing.assert_allclose(DDbiasPipeline.load(tmp_path).predict(NEW[:2], scores=replies), [2, 4], atol=0.05)


@allowing("off scale", "unread", "no scale")
def test_failed_calls_are_no_other_units():
    scores = np.where(np.arange(24) % 2, LABELS, np.tile([0, 0, -1, 0, -999, 0], 4))
    fitted = DDbiasPipeline(None, label_range=(1, 5)).fit(TEXTS, LABELS, scores=scores).fitted_
    assert fitted.line is None and len(fitted.examples.labels) == 12


@allowing("no scale", "off scale")
def test_an_audit_needs_the_judge_s_scale():
    with pytest.raises(InputError, match="not in the labels' units"):
        audit(pd.DataFrame({"text": TEXTS, "judge": 20 * LABELS, "label": LABELS}), label_range=(1, 5))


def test_the_line_follows_the_weights_and_further_examples():
    weights, numbers = np.arange(1.0, 25), log_length(TEXTS)
    pipe = DDbiasPipeline(log_length, label_range=(1, 5)).fit(TEXTS[:12], LABELS[:12], sample_weight=weights[:12])
    pipe.partial_fit(TEXTS[12:], LABELS[12:], sample_weight=weights[12:])
    expected = np.polyval(np.polyfit(numbers, LABELS, 1, w=np.sqrt(weights)), numbers)
    np.testing.assert_allclose(pipe.predict_details(TEXTS)["first_pass"], expected)
