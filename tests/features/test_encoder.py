"""A tiny sentence encoder, against its states as transformers gives them.

It is published with CLS pooling, a prompt, lower case and a limit of 16 tokens, all of which format 1 ignored.
"""

import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoTokenizer

from ddbias_llm import DDbiasPipeline
from ddbias_llm.features.encoder import SentenceEncoder
from tests import tiny
from tests.format_1 import FOLDER

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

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
    """Of the clean texts, made afresh."""
    return pipe._steps.read(pipe._steps.examples.rows).features["embedding"][0]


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
        np.testing.assert_allclose(embeddings(one), pooled(one._steps.examples.rows.joined, "mean"), atol=1e-5)


@pytest.mark.parametrize("pooling", ["cls", "mean"])
def test_special_tokens_in_a_text_stay_text(pooling):
    texts = [f"{token} soup." for token in AutoTokenizer.from_pretrained(ENCODER).all_special_tokens]
    vectors = SentenceEncoder(ENCODER, mean_pooling=pooling == "mean")(texts)
    np.testing.assert_allclose(vectors, pooled(texts, pooling), atol=1e-5)
    assert np.abs(vectors - pooled(texts, pooling, as_text=False)).max(1).min() > 1e-3
