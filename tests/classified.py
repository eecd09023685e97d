"""Simulated tickets whose words hint at their class, with judges of known accuracy."""

import numpy as np
import pandas as pd

CLASSES = ["bug", "billing", "other"]
WORDS = {"bug": "crash error freeze", "billing": "invoice refund card", "other": "hello thanks idea"}
FILLER = ["the", "a", "my", "please", "today", "again", "it", "we"]


def answers(labels, accuracy, rng, classes=CLASSES):
    """A judge that is right so often, and otherwise names another class at random."""
    wrong = [rng.choice([name for name in classes if name != label]) for label in labels]
    return np.where(rng.random(len(labels)) < accuracy, labels, wrong)


def tickets(count, seed=0, shares=None, hints=0.0, accuracy=0.7):
    """A share `hints` of the texts have a word of their class."""
    rng = np.random.default_rng(seed)
    labels = rng.choice(CLASSES, count, p=shares)
    hinted = [rng.choice(WORDS[label].split()) if rng.random() < hints else "" for label in labels]
    texts = [f"{hint} {' '.join(rng.choice(FILLER, 6))} {rng.integers(10**6)}" for hint in hinted]
    return pd.DataFrame({"text": texts, "label": labels, "judge": answers(labels, accuracy, rng)})


def count_words(texts):
    """An embedder that sees only the hints."""
    return np.array([[any(word in text for word in own.split()) for own in WORDS.values()] for text in texts], float)
