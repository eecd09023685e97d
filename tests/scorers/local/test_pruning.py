"""Leaving out unlikely digits' continuations keeps within the stated error."""

import numpy as np
import pytest
import torch

from ddbias_llm.data.answers import Scale
from ddbias_llm.scorers.local import forward
from ddbias_llm.scorers.local.cpu import ARCHITECTURES, tunable
from ddbias_llm.scorers.local.loading import load_model
from ddbias_llm.scorers.local.pruning import MAX_PRUNING_ERROR, TWIN_ERROR_SHARE, Pruning
from ddbias_llm.scorers.local.tokens import NumberTrie
from tests import tiny
from tests.scorers.local.test_forward import EXAMPLES, features, predict

on_x86 = pytest.mark.skipif(not tunable(tiny.model()), reason="needs an x86 CPU")


def pruned_errors(trie, logits, twins):
    """Each query's error as a share of the range, and the branches that were computed beyond the trunk."""
    pruning, queries = Pruning(trie, twins), len(logits)
    known, places = pruning.guesses(queries), torch.cartesian_prod(torch.arange(queries), torch.tensor(pruning.trunk))
    pruning.fill(known, logits[*places.T], places)
    if len(places := pruning.needed(known)):
        pruning.fill(known, logits[*places.T], places)
    errors = (trie.read(known).values - trie.read(trie.select(logits)).values).abs()
    return errors / (trie.scale.high - trie.scale.low), places


@pytest.mark.parametrize("twins", [False, True])
@pytest.mark.parametrize("digits", ["single", "triples", "merged", "pieces"])
@pytest.mark.parametrize("scale", [(0, 100, 1), (-50, 50, 1), (20, 120, 1), (1, 5, 0.1), (0, 1, 0.01), (0, 9999, 1)])
def test_the_error_is_bounded_whatever_the_model_says(digits, scale, twins):
    trie = NumberTrie(tiny.tokenizer(digits), Scale(*scale), "Stars:")
    queries = 200
    torch.manual_seed(0)
    logits = torch.full((queries, len(trie.branches), 700), -30.0)
    spread = torch.linspace(0.5, 8, queries)[:, None]
    logits[:, trie.option_branch, trie.option_token] = spread * torch.randn(queries, len(trie.option_token))
    logits[..., 1] = spread * torch.randn(queries, len(trie.branches))  # stopping
    errors, places = pruned_errors(trie, logits, twins)
    assert errors.max() <= MAX_PRUNING_ERROR / (TWIN_ERROR_SHARE if twins else 1)
    if (digits, scale[:2]) == ("single", (0, 100)):
        assert errors.max() > MAX_PRUNING_ERROR / 10 and len(places) < 0.6 * queries * len(trie.branches)


@pytest.mark.parametrize(("unspaced", "is_skipped"), [(0.01, True), (0.2, False)])
def test_rare_digits_without_their_space_go_on_as_those_with_it(unspaced, is_skipped):
    tokenizer = tiny.tokenizer("single")
    trie = NumberTrie(tokenizer, Scale(0, 100, 1), "Stars:")
    [space], digits = trie.branches[trie.anchor], tokenizer.convert_tokens_to_ids(list("0123456789"))
    chances = torch.full((1, len(trie.branches), 700), 1e-12)
    chances[..., digits], chances[..., 1] = 0.02, 0.8  # Most numbers stop after a digit.
    chances[0, 0, digits], chances[0, 0, space], chances[0, 0, 1] = unspaced / 10, 1 - unspaced, 1e-12
    chances[0, trie.anchor, 1] = 1e-12
    errors, places = pruned_errors(trie, chances.log(), twins=True)
    _, without_twins = pruned_errors(trie, chances.log(), twins=False)
    assert errors.max() < 1e-6
    assert (len(places) == 10 < len(without_twins)) == is_skipped  # " 1" to " 9", and " 10"


def opinionated(architecture):
    model = tiny.model(architecture, tie_word_embeddings=False, final_logit_softcapping=None)
    with torch.no_grad():
        model.get_output_embeddings().weight.mul_(4)
    return model


@on_x86
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("examples", [[], EXAMPLES[:1]], ids=["alone", "behind an example"])
def test_a_tuned_model_computes_less_and_agrees(architecture, examples, monkeypatch):
    queries, positions, call = [text[:30] for text in tiny.TEXTS[10:22]], [], forward._call
    pruned, whole = (
        load_model(model, tokenizer=tiny.tokenizer())
        for model in (opinionated(architecture), tiny.with_hook(opinionated(architecture)))
    )
    for local in (pruned, whole):
        local.packed_reach = 2048
    examples = [(text[:12], label) for text, label in examples]

    def counting(model, tokens, keep, *given, **inputs):
        positions[-1] += len(keep)
        return call(model, tokens, keep, *given, **inputs)

    monkeypatch.setattr(forward, "_call", counting)
    outputs = []
    for local, size in ((pruned, None), (whole, None), (pruned, 1)):
        positions.append(0)
        outputs.append(predict(local, examples, queries, (0, 100), batch_size=size).values)
    assert positions[0] < 0.7 * positions[1]
    np.testing.assert_allclose(outputs[0], outputs[1], atol=100 * MAX_PRUNING_ERROR)
    np.testing.assert_allclose(outputs[0], outputs[2], atol=2e-3)
    np.testing.assert_allclose(*(features(local, examples, queries, (0, 100)) for local in (pruned, whole)), atol=1e-4)
