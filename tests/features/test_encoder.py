"""A tiny sentence encoder, against its states as transformers gives them.

It is published with CLS pooling, a prompt, lower case and a limit of 16 tokens, all of which format 1 ignored.
"""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense
from sklearn.feature_extraction.text import HashingVectorizer
from transformers import AutoConfig, AutoModel, AutoTokenizer, T5EncoderModel

from ddbias_llm import DDbiasPipeline, InputError
from ddbias_llm.data.rows import Rows
from ddbias_llm.features.encoder import SentenceEncoder
from tests import tiny
from tests.allowed_warnings import allowing
from tests.format_1 import FOLDER

pytestmark = allowing("long text")

ENCODER, TEXTS = str(FOLDER / "encoder"), tiny.TEXTS[:12]


@torch.no_grad()
def pooled(texts, pooling, as_text=True):
    tokenizer, model = AutoTokenizer.from_pretrained(ENCODER), AutoModel.from_pretrained(ENCODER).eval()
    texts, limit = ([f"query: {text.lower()}" for text in texts], 16) if pooling == "cls" else (texts, 96)
    options = {"split_special_tokens": as_text, "truncation": True, "max_length": limit, "return_tensors": "pt"}
    states = (model(**tokenizer(text, **options)).last_hidden_state[0] for text in texts)
    vectors = torch.stack([one[0] if pooling == "cls" else one.mean(0) for one in states])
    return torch.nn.functional.normalize(vectors).numpy()


def embeddings(pipe):
    """Of the TEXTS. A saved fit has none of its own."""
    return pipe.passes().read(Rows.of_texts([(text,) for text in TEXTS])).features["embedding"][0]


def test_a_new_fit_pools_as_the_encoder_was_published(tmp_path):
    pipe = DDbiasPipeline(None, embedder=ENCODER, scale=(1, 5)).fit(TEXTS, tiny.LABELS[:12], scores=[3] * 12)
    pipe.save(tmp_path)
    for one in (pipe, DDbiasPipeline.load(tmp_path)):
        np.testing.assert_allclose(embeddings(one), pooled(TEXTS, "cls"), atol=1e-5)
    assert np.abs(embeddings(pipe) - pooled(TEXTS, "mean")).max() > 0.05


def test_a_fit_in_format_1_keeps_the_mean_also_when_saved_again(tmp_path):
    pipe = DDbiasPipeline.load(FOLDER / "embedder", model=FOLDER / "model", embedder=ENCODER)
    pipe.save(tmp_path)
    for one in (pipe, DDbiasPipeline.load(tmp_path)):
        np.testing.assert_allclose(embeddings(one), pooled(TEXTS, "mean"), atol=1e-5)


@pytest.mark.parametrize("pooling", ["cls", "mean"])
def test_special_tokens_in_a_text_stay_text(pooling):
    texts = [f"{token} soup." for token in AutoTokenizer.from_pretrained(ENCODER).all_special_tokens]
    vectors = SentenceEncoder(ENCODER, mean_pooling=pooling == "mean")(texts)
    np.testing.assert_allclose(vectors, pooled(texts, pooling), atol=1e-5)
    assert np.abs(vectors - pooled(texts, pooling, as_text=False)).max(1).min() > 1e-3


def encoder(folder, kind="bert", **settings):
    """With a tokenizer that has no pad token, and states no limit."""
    sizes = {"vocab_size": 700, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model(kind, **sizes, **settings)
    (T5EncoderModel(config) if kind == "t5" else AutoModel.from_config(config)).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    ("kind", "settings"), [("roberta", {"max_position_embeddings": 514}), ("t5", {}), ("bert", {})]
)
def test_padding_and_long_texts(tmp_path, kind, settings):
    embed, texts = SentenceEncoder(encoder(tmp_path, kind, **settings)), ["Good.", " ".join(tiny.TEXTS[:30])]
    together = embed(texts)
    np.testing.assert_allclose(together[:1], embed(texts[:1]), atol=1e-5)
    assert np.isfinite(together).all() and (kind == "t5") == (embed([texts[1] + " Bad."]) != embed(texts[1:])).any()


def test_a_causal_model_serves_only_if_it_was_published_as_an_embedder(tmp_path):
    folder = str(tiny.save(tmp_path / "model", "qwen3"))
    with pytest.raises(InputError, match="pass it as the model"):
        SentenceEncoder(folder)
    published = SentenceTransformer(folder)
    published.append(Dense(32, 6)).save(str(tmp_path / "embedder"))
    config = tmp_path / "embedder" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"architectures": ["Qwen3ForCausalLM"]}))
    assert SentenceEncoder(str(config.parent))(TEXTS).shape == (12, 6)


@pytest.mark.parametrize("lost", ["encoder.layer", "pooler"])
def test_missing_weights_are_refused_if_they_are_used(tmp_path, lost):
    folder, file = encoder(tmp_path), tmp_path / "model.safetensors"
    save_file({name: one.clone() for name, one in load_file(file).items() if lost not in name}, file)
    if lost == "pooler":
        assert SentenceEncoder(folder)(TEXTS).shape == (12, 16)
    else:
        with pytest.raises(InputError, match=r"lacks weights such as encoder\.layer"):
            SentenceEncoder(folder)


def fit(embedder):
    return DDbiasPipeline(None, embedder=embedder, scale=(1, 5)).fit(TEXTS, tiny.LABELS[:12], scores=[3] * 12)


@pytest.mark.parametrize(
    "kind", [lambda rows: rows, lambda rows: pd.DataFrame(rows.toarray()), lambda rows: iter(rows.toarray())]
)
def test_what_a_function_may_return(kind):
    hashed = HashingVectorizer(n_features=32).transform
    np.testing.assert_allclose(embeddings(fit(lambda texts: kind(hashed(texts)))), hashed(TEXTS).toarray(), atol=1e-6)


@pytest.mark.parametrize(
    ("embedder", "said"),
    [
        (HashingVectorizer().transform, "n_features"),
        (lambda texts: [[0] * len(text) for text in texts], "a vector of numbers"),
        (lambda texts: np.eye(len(texts), 8 if len(texts) > 1 else 6), "gives 6 numbers for a text, and gave 8"),
    ],
)
def test_other_results_are_named(embedder, said):
    with pytest.raises(InputError, match=said):
        fit(embedder).predict(TEXTS[:1], scores=[3])
