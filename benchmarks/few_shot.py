"""Time queries behind a shared few-shot prefix against the transformers pipeline, and check the first pass against it.

python -m benchmarks.few_shot
"""

import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import torch
from transformers import pipeline

from ddbias_llm import DDbiasPipeline
from ddbias_llm.cli.demo import INSTRUCTION, MODEL, REVIEWS

EXAMPLES, QUERIES = 60, 128
PEER_QUERIES = 3  # The pipeline reads each query alone, so its time is scaled up from so many.
WORDS = 10  # of each review
SCALE = (1, 5)


def timed(call: Callable[..., Any], *arguments: Any, **options: Any) -> float:
    start = time.perf_counter()
    call(*arguments, **options)
    return time.perf_counter() - start


def expected_digit(model: Any, tokenizer: Any, tokens: list[int]) -> float:
    """Return the mean of the scale's digits as the next token, from transformers' own forward pass."""
    digits = np.arange(SCALE[0], SCALE[1] + 1)
    with torch.no_grad():
        logits = model(torch.tensor([tokens])).logits[0, -1, tokenizer.convert_tokens_to_ids(list(map(str, digits)))]
    return float(logits.softmax(0).numpy() @ digits)


def main() -> None:
    warnings.simplefilter("ignore", UserWarning)
    reviews = pd.read_csv(REVIEWS)
    words = [text.split() for text in reviews["text"]]
    texts = list(dict.fromkeys(" ".join(own[start : start + WORDS]) for start in (0, 1, 2) for own in words))
    examples = list(zip(texts[:EXAMPLES], reviews["label"].round().astype(int)[:EXAMPLES], strict=True))
    queries = texts[EXAMPLES : EXAMPLES + QUERIES]
    assert len(queries) == QUERIES

    prefix = "".join(f"Review: {text}\nStars: {label}\n\n" for text, label in examples)
    strings = [f"{prefix}Review: {query}\nStars: " for query in queries]
    system = {"role": "system", "content": INSTRUCTION}
    shots = [
        {"role": role, "content": content}
        for text, label in examples
        for role, content in (("user", text), ("assistant", str(label)))
    ]
    chats = [[system, *shots, {"role": "user", "content": query}] for query in queries]

    peer = pipeline("text-generation", MODEL, dtype="float32", device="cpu")
    model, tokenizer = peer.model, peer.tokenizer
    assert tokenizer
    alone, in_context = (
        DDbiasPipeline(model, tokenizer=tokenizer, scale=SCALE, dtype="float32", first_pass=first_pass)
        for first_pass in ("alone", "context")
    )
    chat = [system, chats[0][-1]]
    rendered = str(tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True))
    for name, row, text in [
        ("string", strings[0], strings[0]),
        ("chat", chat, rendered),
        ("rendered", rendered, rendered),
    ]:
        difference = alone.predict([row])[0] - expected_digit(model, tokenizer, tokenizer.encode(text))
        print(f"{name}: the first pass differs from transformers' by {abs(difference):.1e}")

    in_context.predict([chat])
    peer("Hello", max_new_tokens=1)
    peer_seconds = {
        name: timed(peer, rows[:PEER_QUERIES], max_new_tokens=1, do_sample=False) * QUERIES / PEER_QUERIES
        for name, rows in (("strings", strings), ("chats", chats))
    }
    for name, pipe, rows in [("strings", alone, strings), ("chats", alone, chats), ("chats", in_context, chats)]:
        seconds, theirs = timed(pipe.predict, rows), peer_seconds[name]
        print(f"{name}, {pipe.first_pass}: {seconds:.1f} s, the pipeline {theirs:.0f} s, {theirs / seconds:.0f} times")


if __name__ == "__main__":
    main()
