"""Warnings fail a test. A file names here those kinds that its set-up brings on and that it is not about."""

import pytest

KINDS = {
    "low mass": "The model puts only|The model would not go on with an answer",
    "no examples": "No clean examples were given",
    "no scale": "No scale was given",
    "order of choices": "The choices count",
    "no classes": "No classes were given",
    "unseen class": "No label is",
    "no states": "The server gives no hidden states",
    "few examples": r"A [\d.]+% (interval|set of candidates) needs",
    "one group": "The clean examples are all one",
    "copies": "Duplicate texts",
    "suspect label": "The other examples contradict",
    "narrow labels": "The clean labels span only",
    "far text": "The text is far",
    "empty text": r"The text is empty|\d+ rows have an empty text",
    "long text": r"\d+ (rows|of \d+ texts) were too long",
    "unreadable text": "The embedder cannot read",
    "unread": r"\d+ of \d+ (labelled )?rows (is|are) unread|A reply had no answer|The score cannot be read",
    "no score": r"No row of .* has a score|.*rows have no score",
    "off scale": "Nearly all scores are off|The score in .* is off the scale",
    "stand-in": "The first judge has no (score|answer)",
    "few labels": r"There are only \d+ labels|There are no labels for",
    "picked labels": "The labelled rows' scores are unlike",
    "held-out rows": r"\d+ training rows were left out",
}


def allowing(*kinds):
    """Returns a mark under which the warnings of these kinds pass."""
    return pytest.mark.filterwarnings(*(f"ignore:{KINDS[kind]}:UserWarning" for kind in kinds))
