"""Against a real llama-server, through each of its three interfaces."""

import io
import os
import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

from benchmarks.llama_cpp import serving, write_gguf
from ddbias_llm import DDbiasPipeline, ServedModel
from ddbias_llm.data.rows import Rows
from ddbias_llm.scorers.language_model import PromptedModel
from ddbias_llm.scorers.local.loading import load_model
from ddbias_llm.scorers.prompts import PromptSettings
from ddbias_llm.scorers.served.server import Server
from tests import tiny
from tests.allowed_warnings import allowing

pytestmark = allowing("no examples", "no states", "few examples", "narrow labels")

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = {"template": "Review: {text}\nOn a scale of 1 to 5 stars, the reviewer gave it ", "scale": (1, 5)}
TEXTS = ["Cold soup, and a rude waiter.", "We loved the pie!", "Fine, if dear."]
CLEAN = sorted(zip(tiny.TEXTS, tiny.LABELS, strict=True), key=lambda pair: len(pair[0]))[:9]


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    if not (shutil.which("llama-server") or "CI" in os.environ):
        pytest.skip("needs llama-server on the PATH")
    return write_gguf(MODEL, tmp_path_factory.mktemp("gguf") / "model.gguf")


@pytest.fixture(scope="module")
def url(weights):
    with serving(weights, "--threads", "1", "--embeddings", "--pooling", "last", "--ctx-size", "512") as server:
        yield server.url


@pytest.fixture(scope="module")
def local():
    return DDbiasPipeline(MODEL, device="cpu")


@pytest.mark.parametrize(
    ("api", "prompt"),
    [
        (None, TEMPLATE),
        ("completions", TEMPLATE),
        (None, {"instruction": "Rate this review from 1 to 5.", "scale": (1, 5)}),
        (None, {"template": "{text}\n1, 2, 3, 4, 5, 6, 7, 8, 9, ", "scale": (1, 10)}),
    ],
)
def test_the_first_pass_is_the_local_one(url, local, api, prompt):
    expected = clone(local).set_params(**prompt).predict_details(TEXTS)
    served = DDbiasPipeline(ServedModel(url, api=api), **prompt).predict_details(TEXTS)
    np.testing.assert_allclose(served["first_pass"], expected["first_pass"], atol=0.03 * np.ptp(prompt["scale"]) / 4)
    np.testing.assert_allclose(served["numeric_mass"], expected["numeric_mass"], atol=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("api", [None, "completions"])
def test_the_probabilities_of_classes_are_the_local_ones(url, api):
    template = "Is this about the food, the food price or the service?\n{text}\nIt is about the"
    prompt = PromptSettings(template, classes=["service", "food price", "food"]).resolve()
    rows = Rows.of_texts([(text,) for text in TEXTS])
    backends = load_model(MODEL, device="cpu"), Server(ServedModel(url, api=api), "probabilities")
    expected, served = (PromptedModel(backend, prompt, states=False)(rows).values for backend in backends)
    np.testing.assert_allclose(served, expected, atol=0.03)


def test_a_draft_model_leaves_the_first_pass_as_it_is(weights, url):
    drafting = "--model-draft", str(weights), "--spec-type", "draft-simple", "--spec-draft-p-min", "0"
    prompt = {"instruction": "Rate this review from 1 to 5.", "scale": (1, 5)}  # A space comes before the number.
    with serving(weights, "--threads", "1", "--ctx-size", "512", *drafting) as server:
        drafted = DDbiasPipeline(ServedModel(server.url), **prompt).predict(TEXTS[:2])
    np.testing.assert_allclose(drafted, DDbiasPipeline(ServedModel(url), **prompt).predict(TEXTS[:2]), atol=0.03)


@pytest.mark.slow
def test_a_chat_model_follows_examples_that_all_agree(url):
    pipe = DDbiasPipeline(ServedModel(f"{url}/v1/chat/completions"), instruction="Rate this.", scale=(1, 5))
    pipe.set_params(first_pass="context", second_pass="prompt", neighbours="all")
    low, high = (pipe.fit(TEXTS[:2], [label] * 2).predict_details(TEXTS[2:]) for label in (1, 5))
    assert low["first_pass"][0] + 1 < high["first_pass"][0] and high["numeric_mass"][0] > 0.5


@pytest.mark.slow
def test_a_fit_on_the_servers_hidden_states_is_saved_and_loaded(url, ddbias, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame(CLEAN, columns=["text", "label"]).to_csv("clean.csv")
    pd.DataFrame({"text": [text for text, _ in CLEAN]}).to_csv("in.csv")
    options = ["--template", TEMPLATE["template"], "--scale", 1, 5, "--second-pass", "solve"]
    assert ddbias("fit", "--server", url, "--clean", "clean.csv", "--save", "fit", *options)[0] == 0
    result = pd.read_csv(io.StringIO(ddbias("predict", "--fitted", "fit", "--input", "in.csv")[1]))
    errors = result[["first_pass", "prediction"]].sub([label for _, label in CLEAN], axis=0).abs().mean()
    assert errors["prediction"] < errors["first_pass"]


def test_a_long_text_is_shortened_to_the_servers_window(url):
    with pytest.warns(UserWarning, match="1 row was too long for the model's 512 tokens"):
        assert 1 <= DDbiasPipeline(ServedModel(url), **TEMPLATE).predict(["Good food. " * 400])[0] <= 5


@pytest.mark.slow
def test_without_hidden_states_light_features_or_an_embedder_serve(weights, url):
    texts, labels = map(list, zip(*CLEAN, strict=True))
    with serving(weights, "--threads", "1", "--ctx-size", "512") as bare:
        pipe = DDbiasPipeline(ServedModel(bare.url), **TEMPLATE, second_pass="solve")
        with pytest.warns(UserWarning, match=r"no hidden states.*--embedder"):
            light = pipe.fit(texts, labels).predict_details(texts, explain=True)
        embedded = pipe.set_params(embedder=ServedModel(url)).fit(texts, labels).predict_details(texts, explain=True)
    assert set(embedded) ^ set(light) == {"correction_embedding"}
    for details in (light, embedded):
        assert (details["prediction"] - labels).abs().mean() < (details["first_pass"] - labels).abs().mean()


@pytest.mark.parametrize("api", [None, "completions"])
def test_choices_are_weighed_as_by_the_local_model(url, local, api):
    prompt = {"template": "Review: {text}\nIn a word (bad or good), the food was", "choices": ["bad", "good"]}
    expected = clone(local).set_params(**prompt).predict(TEXTS)
    served = DDbiasPipeline(ServedModel(url, api=api), **prompt, max_reply_tokens=20)
    np.testing.assert_allclose(served.predict(TEXTS), expected, atol=0.1)
    assert expected[0] < expected[1]


@pytest.mark.parametrize("api", [None, "chat"])
def test_a_written_reply_is_read_as_the_local_models(url, local, api):
    prompt = {"instruction": "Answer yes or no. Is this about food? {text}", "choices": ["no", "yes"]}
    writing = {"reply": "text", "max_reply_tokens": 60}
    texts = ["We loved the pie!", "The soup was hot."]
    expected = clone(local).set_params(**prompt, **writing).predict(texts)
    served = DDbiasPipeline(ServedModel(url, api=api), **prompt, **writing).predict_details(texts)
    assert np.isin(expected, [0, 1]).all() and list(served["first_pass"]) == list(expected)
    assert served["numeric_mass"].isna().all()
