"""Running a text classifier from the Hub on short texts."""

from collections.abc import Sequence

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from ddbias_llm.learner import Array
from ddbias_llm.progress import progress
from ddbias_llm.scorers.local.loading import choose_device, loading

BATCH_TEXTS = 32
MAX_TOKENS = 64


@torch.no_grad()
def probability_of(label: str, name: str, texts: Sequence[str]) -> Array:
    """Return the probability that the classifier `name` gives to `label`, for each text."""
    with loading(name):
        tokenizer = AutoTokenizer.from_pretrained(name)
        model = AutoModelForSequenceClassification.from_pretrained(name).to(choose_device(None)).eval()
    shares = np.zeros(len(texts))
    by_length = np.argsort([len(text) for text in texts])
    for start in progress("Labelling a sample", iterable=range(0, len(texts), BATCH_TEXTS), unit="batch"):
        batch = by_length[start : start + BATCH_TEXTS]
        tokens = tokenizer(
            [texts[n] for n in batch], padding=True, truncation=True, max_length=MAX_TOKENS, return_tensors="pt"
        )
        probabilities = model(**tokens.to(model.device)).logits.softmax(-1)
        shares[batch] = probabilities[:, model.config.label2id[label]].cpu().numpy()
    return shares
