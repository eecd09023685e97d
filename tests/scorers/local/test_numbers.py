import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ddbias_llm.data.answers import Scale
from ddbias_llm.errors import InputError
from ddbias_llm.scorers.local.tokens import NumberTrie
from tests import tiny

STEM = "Stars:"
DIGITS = ["single", "triples", "merged", "pieces"]


def read(tokenizer, scale, answers):
    """Read a scripted model that continues the stem with each text of `answers` at its probability."""
    trie = NumberTrie(tokenizer, scale, STEM)
    skip = len(tokenizer.encode(STEM))
    scripts = {tuple(tokenizer.encode(STEM + text + "\n")[skip:]): share for text, share in answers.items()}
    table = torch.full((len(trie.branches), len(tokenizer)), 1e-30, dtype=torch.float64)
    for row, path in enumerate(trie.branches):
        for tokens, share in scripts.items():
            # A digit token stands for any other of its length: the script's later digits do not depend on it.
            shape = [len(tokenizer.decode([token])) for token in tokens[: len(path)]]
            alike = scale.coarse and shape == [len(tokenizer.decode([token])) for token in path]
            if len(tokens) > len(path) and (tokens[: len(path)] == path or alike):
                table[row, tokens[len(path)]] += share
    return trie.read(trie.select(table.log()[None]))


@pytest.mark.parametrize("digits", DIGITS)
def test_one_and_ten_each_get_their_own_probability(digits):
    reading = read(tiny.tokenizer(digits), Scale.of((1, 10)), {" 1": 0.2, " 10": 0.5, " 7": 0.1, " no": 0.2})
    assert reading.shares[0, [0, 6, 9]].tolist() == pytest.approx([0.25, 0.125, 0.625], abs=1e-5)
    assert reading.mass.item() == pytest.approx(0.8, abs=1e-5)
    assert reading.values.item() == pytest.approx((0.2 + 5 + 0.7) / 0.8, abs=1e-4)


@pytest.mark.parametrize("digits", DIGITS)
def test_spellings_with_and_without_a_space_add(digits):
    reading = read(tiny.tokenizer(digits), Scale.of((1, 10)), {" 8": 0.3, "8": 0.3, " 2": 0.4})
    assert reading.shares[0, 7].item() == pytest.approx(0.6, abs=1e-5)


@pytest.mark.parametrize("digits", DIGITS)
@pytest.mark.parametrize(
    ("ends", "step", "answers", "expected"),
    [
        ((-5, 5), None, {" -3": 0.5, " 3": 0.25, " 0": 0.25}, -0.75),
        ((0, 100), None, {" 100": 0.5, " 10": 0.25, " 1": 0.25}, 52.75),
        ((0, 1), None, {" 0.7": 0.5, " 1.0": 0.25, " 0": 0.25}, 0.6),
        ((0, 1), 0.01, {" 0.45": 0.5, " 0.10": 0.25, " 0.4": 0.25}, 0.35),
        ((1, 5), 0.5, {" 4.5": 0.5, " 4": 0.25, " 2.0": 0.25}, 3.75),
        ((0, 100_000), None, {" 12345": 1.0}, 12345),
        ((0, 100_000), None, {" 12,345": 1.0}, 12345),
        ((0, 100_000), None, {" 199": 1.0}, 199),
        ((0, 100_000), 0.01, {" 19.99": 1.0}, 19.99),
        ((-1000, 1000), None, {" -123": 1.0}, -123),
    ],
)
def test_scales(digits, ends, step, answers, expected):
    scale = Scale.of(ends, step)
    if scale.coarse and digits in ("merged", "triples"):
        pytest.skip("the tiny vocabulary splits long numbers unevenly; GPT-2's is tested on the real tokenizer")
    assert read(tiny.tokenizer(digits), scale, answers).values.item() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("text", "expected"), [(" 12,345", 12345), (" 199", 199), (" 45000", 45000), (" 12345", 12345), (" 7", 7)]
)
def test_prices_in_gpt2_tokens(text, expected):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    assert read(tokenizer, Scale.of((0, 100_000)), {text: 1.0}).values.item() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("ends", "most"), [((1, 5), 2), ((0, 100), 25), ((0, 100_000), 200), ((0, 10**9), 550)])
def test_cost_is_bounded(ends, most):
    assert len(NumberTrie(tiny.tokenizer(), Scale.of(ends), STEM).branches) <= most


def test_a_model_that_writes_no_number_still_reads_finite():
    reading = read(tiny.tokenizer(), Scale.of((1, 5)), {"no": 1.0})
    assert 1 <= reading.values.item() <= 5
    assert reading.mass.item() < 1e-9


@given(st.integers(-500, 500), st.integers(1, 400), st.sampled_from([0.05, 0.25, 0.5, 1, 5]), st.floats(-1e4, 1e4))
def test_written_numbers_are_the_nearest_legal_ones(start, steps, step, value):
    scale = Scale.of((round(start * step, 2), round((start + steps) * step, 2)), step)
    assert abs(float(scale.write(value)) - min(max(value, scale.low), scale.high)) <= step / 2 + 1e-9


@pytest.mark.parametrize(
    ("ends", "step", "cause"),
    [((5, 1), None, "lower one first"), ("15", None, "two finite"), ((1, 5), 3, "divides"), ((1, 5), 0, "above zero")],
)
def test_bad_scales(ends, step, cause):
    with pytest.raises(InputError, match=cause):
        Scale.of(ends, step)
