import pytest

from ddbias_llm.data.answers import Scale
from ddbias_llm.scorers.served.api import MAX_FOLLOW_UPS, AnswerWeigher, Step


def weigh(ends, model, follow=True, step=None):
    """`model` gives the next token's probabilities after each text. Also returns the texts that were followed."""
    followed = []

    def write(text):
        followed.append(text)
        steps = []
        while text in model:
            steps.append(Step(max(model[text], key=model[text].get), model[text]))
            text += steps[-1].token
        return steps

    return AnswerWeigher(Scale.of(ends, step)).read(write(""), write if follow else None), followed[1:]


def read(*given, **named):
    reading, followed = weigh(*given, **named)
    return reading.value, reading.mass, followed


def test_spaced_and_bare_spellings_add():
    value, mass, followed = read((1, 5), {"": {" ": 0.5, "4": 0.1, " 2": 0.1, "No": 0.3}, " ": {"4": 0.6, "9": 0.4}})
    assert (value, mass, followed) == (pytest.approx((0.4 * 4 + 0.1 * 2) / 0.5), pytest.approx(0.5), [])


def test_one_and_ten_are_told_apart_by_asking_again():
    model = {"": {"8": 0.6, "1": 0.4}, "1": {"0": 0.75, ".": 0.25}}
    assert read((1, 10), model) == (pytest.approx(4.8 + 3 + 0.1), pytest.approx(1), ["1"])


def test_negative_numbers_and_halves():
    model = {"": {"-": 0.5, "2": 0.5}, "-": {"1": 1}, "-1": {".": 1}, "-1.": {"5": 1}, "2": {"\n": 1}}
    assert read((-5, 5), model, step=0.5)[0] == pytest.approx(0.25)


def test_in_a_chat_other_openings_end_as_the_written_one():
    model = {"": {"8": 0.6, "7": 0.4}, "8": {"5": 1}, "7": {"0": 1}}
    assert read((0, 100), model, follow=False)[0] == pytest.approx(0.6 * 85 + 0.4 * 75)
    assert read((0, 100), model)[0] == pytest.approx(0.6 * 85 + 0.4 * 70)


def test_a_wide_scale_costs_a_bounded_number_of_requests():
    digits = {str(digit): 0.1 for digit in range(10)}
    model = {str(number): digits for number in range(1, 1000)} | {"": {str(digit): 1 / 9 for digit in range(1, 10)}}
    value, mass, followed = read((0, 100_000), model)
    assert value == pytest.approx(5500, rel=0.03) and mass == pytest.approx(1) and len(followed) == MAX_FOLLOW_UPS


@pytest.mark.parametrize("model", [{}, {"": {"Great": 0.9, "45": 0.1}}])
def test_no_number_has_no_value_and_no_mass(model):
    assert read((1, 5), model)[:2] == pytest.approx((float("nan"), 0), nan_ok=True)


def test_the_answers_that_were_shown_come_with_their_probabilities():
    reading, _ = weigh((1, 10), {"": {"8": 0.3, "1": 0.2, "No": 0.5}, "1": {"0": 0.75, ".": 0.25}})
    assert reading.probabilities == pytest.approx([0.1, 0, 0, 0, 0, 0, 0, 0.6, 0, 0.3])


@pytest.mark.parametrize(
    ("ends", "model"),
    [
        ((1, 5), {"": {"3": 1}, "3": {".": 1}, "3.": {"5": 1}}),
        ((0, 1000), {"": {"500": 1}, "500": {"\n": 1}}),
    ],
    ids=["between two steps", "a coarse scale"],
)
def test_no_distribution_is_made_up(ends, model):
    reading, _ = weigh(ends, model, follow=False)
    assert reading.mass == pytest.approx(1) and reading.probabilities is None


def test_a_distribution_has_the_guessed_endings_that_its_mean_has():
    reading, _ = weigh((0, 100), {"": {"8": 0.6, "7": 0.4}, "8": {"5": 1}}, follow=False)
    assert reading.probabilities[[75, 85]] == pytest.approx([0.4, 0.6]) and reading.value == pytest.approx(81)
