"""A fit that put a BOS before a chat whose template has none predicts as it did, and a new fit adds none."""

import numpy as np
import pytest
from tokenizers import processors
from transformers import AutoTokenizer

from ddbias_llm import DDbiasPipeline
from tests import format_1, tiny
from tests.allowed_warnings import allowing

pytestmark = allowing("low mass", "far text")

MODEL, FIT = format_1.FOLDER / "model", format_1.FOLDER.with_name("format-3") / "added-bos"
TEXTS, AS_RELEASED = ["Lovely soup.", "Cold fries."], [2.979898, 3.025110]


def tokenizer(adds_bos):
    result = AutoTokenizer.from_pretrained(MODEL)
    if adds_bos:
        bos = [("<s>", result.bos_token_id)]
        result.backend_tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=bos)
    result.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant: "
    return result


def test_an_earlier_fit_keeps_its_bos_when_it_is_saved_again(tmp_path):
    for folder in (FIT, tmp_path):
        pipe = DDbiasPipeline.load(folder, model=MODEL, tokenizer=tokenizer(adds_bos=True))
        np.testing.assert_allclose(pipe.predict(TEXTS), AS_RELEASED, atol=1e-4)
        pipe.save(tmp_path)


def test_fitting_again_drops_it():
    earlier = DDbiasPipeline.load(FIT, model=MODEL, tokenizer=tokenizer(adds_bos=True))
    without = DDbiasPipeline(MODEL, tokenizer=tokenizer(False), instruction="Rate.", scale=(1, 5), second_pass="solve")
    again, right = (pipe.fit(tiny.TEXTS[:8], tiny.LABELS[:8]).predict(TEXTS) for pipe in (earlier, without))
    assert again == pytest.approx(right, abs=1e-4)
