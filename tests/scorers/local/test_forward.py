"""Both paths against whole strings put through the model one at a time."""

import numpy as np
import pytest
import torch

from ddbias_llm.data.answers import Choices, Scale
from ddbias_llm.data.rows import as_inputs
from ddbias_llm.scorers.backend import Job
from ddbias_llm.scorers.language_model import BY_PROBABILITIES, NumberLearner
from ddbias_llm.scorers.local.loading import load_model
from ddbias_llm.scorers.prompts import Wording
from tests import tiny

EXAMPLES = list(zip(tiny.TEXTS[:4], [1, 4, 10, 7], strict=True))
QUERIES = [*tiny.TEXTS[10:13], "Bad."]
PLAIN_ONLY = {"bloom", "mamba"}


def reference(model, tokenizer, stem, numbers):
    """Expected value and mass, from each whole string's own forward pass."""
    start = len(tokenizer.encode(stem))
    reached = {}
    for text in (lead + str(number) for number in numbers for lead in ("", " ")):
        tokens = torch.tensor([tokenizer.encode(stem + text)], device=model.device)
        with torch.no_grad():
            steps = model(tokens).logits[0, :-1].log_softmax(-1).gather(1, tokens[0, 1:, None])
        reached[text] = tokens[0, start:].tolist(), steps[start - 1 :].sum().exp().item()
    shares = {
        text: own - sum(p for longer, p in reached.values() if longer != tokens and longer[: len(tokens)] == tokens)
        for text, (tokens, own) in reached.items()
    }
    mass = sum(shares.values())
    return sum(int(text) * share for text, share in shares.items()) / mass, mass


def predict(local, examples, queries, ends=(1, 10), template=tiny.TEMPLATE, **options):
    learner = NumberLearner(local, Wording.of(template, None, Scale.of(ends)), Scale.of(ends), **options)
    labels = np.array([[label for _, label in examples]], dtype=float)
    return learner(as_inputs((text,) for text, _ in examples), labels, as_inputs((text,) for text in queries))


def features(local, examples, queries, ends):
    """Each query's blocks side by side. From the backend, since a learner gives none behind examples."""
    questioner = local.questioner(Wording.of(tiny.TEMPLATE, None, Scale.of(ends)), Scale.of(ends), BY_PROBABILITIES)
    job = Job([((text,), str(label)) for text, label in examples], [(text,) for text in queries])
    batches = list(questioner.ask([job], features=True, batch_size=None))
    rows = np.vstack([np.hstack(list(batch.states.values())) for batch in batches])
    return rows[np.concatenate([batch.queries for batch in batches]).argsort()]


def check(local, examples, queries, ends=(1, 10), model=None):
    output, packed_features = predict(local, examples, queries, ends), features(local, examples, queries, ends)
    shown = "".join(f"Review: {text}\nStars: {label}\n\n" for text, label in examples)
    numbers = range(ends[0], ends[1] + 1)
    model = model or local.model
    expected = [reference(model, local.tokenizer, f"{shown}Review: {q}\nStars:", numbers) for q in queries]
    np.testing.assert_allclose(output.values[0], [value for value, _ in expected], atol=1e-4)
    np.testing.assert_allclose(output.confidence[0], [mass for _, mass in expected], rtol=1e-3)
    local.packed_reach = 0
    plain = predict(local, examples, queries, ends)
    np.testing.assert_allclose(output.values, plain.values, atol=1e-4)
    np.testing.assert_allclose(packed_features, features(local, examples, queries, ends), atol=1e-4)


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
@pytest.mark.parametrize("examples", [[], EXAMPLES], ids=["alone", "behind examples"])
def test_tiny_architectures(architecture, examples):
    local = load_model(model := tiny.model(architecture), tokenizer=tiny.tokenizer())
    window = tiny.ARCHITECTURES[architecture].get("sliding_window", 2048)
    assert local.packed_reach == (0 if architecture in PLAIN_ONLY else window)
    check(local, examples, QUERIES, model=model)


def test_the_sliding_window_case_would_go_wrong_if_packed():
    local = load_model(tiny.model("mistral"), tokenizer=tiny.tokenizer())
    right = predict(local, EXAMPLES, QUERIES).values
    local.packed_reach = 2048
    assert np.abs(predict(local, EXAMPLES, QUERIES).values - right).max() > 1e-2


@pytest.mark.parametrize("digits", ["triples", "merged", "pieces"])
def test_tokenizer_types(digits):
    check(load_model(tiny.model(), tokenizer=tiny.tokenizer(digits, bos=True)), EXAMPLES, QUERIES)


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_real_models(name):
    local = load_model(name, device="cpu")
    assert local.packed_reach == local.window
    spaced, bare = (predict(local, [], QUERIES, template=t).values for t in (tiny.TEMPLATE, tiny.TEMPLATE.rstrip()))
    np.testing.assert_array_equal(spaced, bare)
    check(local, [("Good.", 9)], ["Cold soup.", "We loved the pie!"], ends=(8, 10))


@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_accelerators(device):
    if not getattr(torch, device).is_available():
        pytest.skip(f"no {device} device")
    check(load_model(tiny.model().to(device), tokenizer=tiny.tokenizer()), EXAMPLES, QUERIES)


@pytest.mark.parametrize("architecture", ["llama", "bloom"])
def test_deep_tries_agree_between_batch_sizes_and_paths(architecture):
    local = load_model(tiny.untuned(architecture), tokenizer=tiny.tokenizer())
    whole = predict(local, EXAMPLES, QUERIES, (0, 100_000)).values
    local.packed_reach = 0
    np.testing.assert_allclose(predict(local, EXAMPLES, QUERIES, (0, 100_000), batch_size=1).values, whole, rtol=1e-4)


def test_shared_text_is_computed_once_and_nothing_is_padded():
    model, tokenizer = tiny.model(), tiny.tokenizer()
    tokens, logits = [], []
    model.get_input_embeddings().register_forward_hook(lambda _, given, __: tokens.append(given[0].numel()))
    model.lm_head.register_forward_hook(lambda _, given, __: logits.append(given[0].shape[1]))
    local = load_model(model, tokenizer=tokenizer)
    assert local.packed_reach
    del tokens[:], logits[:]
    examples = [(text, 3) for text in tiny.TEXTS[:20]]
    predict(local, examples, tiny.TEXTS[20:60], (1, 5))
    prefix = tokenizer.encode("".join(f"Review: {text}\nStars: 3\n\n" for text, _ in examples) + "Review:")
    bodies = [tuple(tokenizer.encode(f" {text}\nStars: ")) for text in tiny.TEXTS[20:60]]
    openings = {body[:end] for body in bodies for end in range(1, len(body) + 1)}
    assert len(openings) <= sum(tokens) - len(prefix) < sum(map(len, bodies))
    assert sum(logits) == 2 * 40


def answer_batch(local, scale):
    questioner = local.questioner(Wording.of(tiny.TEMPLATE, None, scale), scale, BY_PROBABILITIES)
    return next(questioner.ask([Job([], [("Good.",), ("Cold soup.",)])], features=False, batch_size=None))


@pytest.mark.parametrize("scale", [Scale.of((1, 10)), Choices.of(["no", "not sure", "yes"])])
def test_the_expected_value_is_the_mean_of_the_probabilities_beside_it(scale):
    batch = answer_batch(load_model(tiny.model(), tokenizer=tiny.tokenizer()), scale)
    np.testing.assert_allclose(batch.probabilities.sum(1), [1, 1])
    np.testing.assert_allclose(batch.probabilities @ scale.numbers, batch.values)


def test_probabilities_agree_with_the_value_and_a_coarse_scale_has_none():
    local = load_model(tiny.model(), tokenizer=tiny.tokenizer())
    assert answer_batch(local, Scale.of((0, 1000))).probabilities is None
    pruned = answer_batch(local, Scale.of((0, 100)))
    np.testing.assert_allclose(pruned.probabilities @ np.arange(101), pruned.values)
