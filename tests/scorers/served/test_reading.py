"""What is read from a host's reply. Of two texts, the first gets an ordinary answer and the second an odd reply."""

from math import nan

import numpy as np
import pytest

from tests.scorers.served.host import choice, warned

APIS = pytest.mark.parametrize("api", ["chat", "completions"])
STRAY = {"1": 0.001}


def read(host, odd, api="chat", usual="1", **options):
    host.writes = lambda text: odd if "odd" in text else usual
    details, warnings = warned(host.pipeline(api, **options).predict_details, ["plain", "odd"])
    unread = details.loc[1].isna()
    assert details["prediction"].notna()[0]
    assert unread["first_pass"] == unread.all() == ("1 of 2 rows is unread" in warnings and "row 1" in warnings)
    return details.loc[1], warnings


@APIS
@pytest.mark.parametrize("kind", ["probabilities", "text"])
@pytest.mark.parametrize(
    ("reply", "scale", "expected"),
    [
        (["0", ".", "85"], (0, 1), 0.85),
        ("0.85", (0, 1), 0.85),
        (["0", ".", "90"], (0, 1), 0.9),
        (["3", ".", "75"], (1, 5, 0.5), 3.75),
        ([{"Score": 0.999} | STRAY, ":", " 5"], (1, 5), 5),
        ([{"The": 0.999} | STRAY, " rating", " is", " ", "5"], (1, 5), 5),
        ("4.5", (1, 5), 4.5),
        ("7.9", (1, 10), 7.9),
        ("Score: 4", (1, 5), 4),
        ('"4"', (1, 5), 4),
        ('{"score": 4}', (1, 5), 4),
        ('```json\n{"reason": "2 faults", "score": 4}\n```', (1, 5), 4),
        ("On a scale of 1 to 5, I give 4", (1, 5), 4),
        ("4/5", (1, 5), 4),
        ("[[7]]", (1, 10), 7),
        (["[[", "1", "0", "]]"], (1, 10), 10),
        ("$1,200", (0, 5000), 1200),
        ("1,200", (0, 5000), 1200),
        (".8", (0, 1), 0.8),
        ("\u22122", (-5, 5), -2),
        ("\uff14", (1, 5), 4),
        ("Four", (1, 5), 4),
        ("<think>\nfine\n</think>\n\n4", (1, 5), 4),
        ("<think>\n\n</think>\n\n4", (1, 5), 4),
        ("<think>2\nScore: 3. " + "Hmm. " * 200 + "</think>4", (1, 5), 4),
        (["\n", "4"], (1, 5), 4),
        ([" **", "4"], (1, 5), 4),
        ([{"4": 0}], (1, 5), 4),
        ([{"4": 0} | STRAY], (1, 5), 4),
        ([{"4": 1, "3": 0}], (1, 5), 4),
        *[(reply, (1, 5), nan) for reply in ["10", "45", ["10"], "0", "6", "-1", "5.5", "8/10", "3/10", "3 or 4", ""]],
        *[(reply, (1, 5), nan) for reply in ["Great food", "I cannot help with that.", "<think>4"]],
        ("150", (0, 100), nan),
        ("1.5", (0, 1), nan),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_the_number_is_the_one_that_was_stated(host, api, kind, reply, scale, expected):
    row, _ = read(host, reply, api, scale=scale[:2], step=(*scale, None)[2], reply=kind)
    assert row["first_pass"] == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize(
    ("api", "kind", "expected"),
    [
        ("chat", "probabilities", 5),
        ("chat", "text", 5),
        ("completions", "text", 5),
        ("completions", "probabilities", 1),
    ],
)
def test_a_lists_number_is_no_answer_unless_it_is_the_next_word_of_a_template(host, api, kind, expected):
    assert read(host, "1. The food is good. Rating: 5", api, reply=kind)[0]["first_pass"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("reply", "scale", "expected"),
    [
        ([{"9": 0.55, "1": 0.45}], (1, 10), 9.45),
        ([{"1": 0.55, "9": 0.45}, "0"], (1, 10), 9.55),
        ([{"2": 0.55, "1": 0.45}], (1, 10), 1.55),
        ([{"9": 0.5, "10": 0.4, "1": 0.1}], (1, 10), 8.6),
        ([{"9": 0.55, "1": 0.45}, "5"], (0, 100), 97.25),
        (["Score", ":", {" 4": 0.75, " 2": 0.25}], (1, 5), 3.5),
        (["<think>", {"1": 0.5, "2": 0.5}, "</think>", {"4": 0.75, "2": 0.25}], (1, 5), 3.5),
    ],
)
def test_a_chats_alternatives_are_weighed_where_it_answers(host, reply, scale, expected):
    row, _ = read(host, reply, scale=scale)
    assert (row["first_pass"], row["numeric_mass"]) == pytest.approx((expected, 1))


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"logprobs": None},
        {"logprobs": {"content": None}},
        {"logprobs": {"content": [{"token": "4", "logprob": 0, "top_logprobs": []}]}},
        {"logprobs": {"content": [{"token": "4", "logprob": 0, "top_logprobs": None}]}},
        {"message": {"content": [{"type": "thinking", "thinking": "2"}, {"type": "text", "text": "4"}]}},
    ],
)
def test_without_probabilities_the_text_is_read(host, fields):
    host.answers = lambda request: request.text and choice("4", **fields)
    details, warnings = warned(host.pipeline().predict_details, ["one", "two"])
    assert list(details["first_pass"]) == [4, 4] and details["numeric_mass"].isna().all()
    assert warnings.count("no log-probabilities") == 1 and "template" not in warnings


def test_a_refusal_is_unread(host):
    host.answers = lambda request: "odd" in request.text and choice(message={"content": None, "refusal": "No."})
    assert np.isnan(read(host, "4")[0]["prediction"])


@pytest.mark.parametrize(("thinking", "expected"), [(500, 4), (5000, nan)])
@pytest.mark.parametrize(
    "used_up",
    [
        choice(message={"content": "", "reasoning_content": "Is it 2?"}, logprobs=None, finish_reason="length"),
        (400, {"error": "Could not finish the message because max_tokens or model output limit was reached."}),
    ],
)
def test_a_reasoning_host_gets_more_tokens(host, used_up, thinking, expected):
    host.answers = lambda request: request.text and (used_up if request.limit < thinking else choice("4"))
    values, warnings = warned(host.pipeline(served={"concurrency": 1}).predict, ["row a", "row b", "row c"])
    np.testing.assert_array_equal(values, [expected] * 3)
    assert ("thinking" in warnings) == np.isnan(expected) and "template" not in warnings
    assert len(host.asked("row")) == 4


@APIS
@pytest.mark.parametrize(
    ("reply", "choices", "expected"),
    [
        ([{"yes": 0.5, "Yes": 0.1, " YES": 0.1, " no": 0.2, "No": 0.1}], ["no", "yes"], 0.7),
        ([{" No": 0.75, " Yes": 0.25}, ",", " it", " is", " not"], ["no", "yes"], 0.25),
        ([{" B": 0.6, " A": 0.4}], ["A", "B"], 0.6),
        ([{"Im": 0.8, "Polite": 0.2}, "pol", "ite"], ["impolite", "polite"], 0.2),
        (["very", {" good": 0.75, " bad": 0.25}], {"very bad": 1, "fair": 3, "very good": 5}, 4),
        (["Very", " Go", "od"], {"very bad": 1, "fair": 3, "very good": 5}, 5),
        (["Verdict", ":", {" PASS": 0.9, " FAIL": 0.1}], ["fail", "pass"], 0.9),
        (["No", "body", " knows"], ["no", "yes"], nan),
        ("I cannot say.", ["no", "yes"], nan),
    ],
)
def test_choices(host, api, reply, choices, expected):
    row, _ = read(host, reply, api, usual=next(iter(choices)), choices=choices)
    assert row["first_pass"] == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize(("api", "expected"), [("chat", 0.6), ("completions", 0.6 / 0.8)])
def test_a_choice_that_was_only_begun_is_followed_where_that_can_be_done(host, api, expected):
    host.writes = lambda text: (
        [{"polite": 0.5, "pact": 0.5}] if text.endswith(" im") else [{" polite": 0.6, " im": 0.4}]
    )
    values, _ = warned(host.pipeline(api, choices=["impolite", "polite"]).predict, ["Hello"])
    assert values == pytest.approx([expected])


@APIS
@pytest.mark.parametrize("kind", ["probabilities", "text"])
def test_swap_takes_out_a_liking_for_the_first_place(host, api, kind):
    def writes(text):
        first, second = (len(part) for part in f"{text}||".split("|")[1:3])
        return [{"B": 0.6, "A": 0.4} if second > first else {"A": 0.9, "B": 0.1}]

    host.writes = writes
    pipe = host.pipeline(api, instruction="Which? |{a}|{b}|", choices=["A", "B"], swap=("a", "b"), reply=kind)
    pairs = [{"a": "no", "b": "longer"}, {"a": "longer", "b": "no"}, {"a": "one", "b": "two"}]
    details, _ = warned(pipe.predict_details, pairs)
    better = 1 if kind == "text" else 0.75
    np.testing.assert_allclose(details["first_pass"], [better, 1 - better, 0.5])
    assert details["position_bias"][2] < 0


def test_unread_examples_are_left_out_of_a_fit(host):
    labels = [n % 5 + 1 for n in range(20)]
    texts = [f"{'refused' if n < 6 else 'text'} {n} of {label}" for n, label in enumerate(labels)]
    host.writes = lambda text: "Sorry, no." if "refused" in text else text[-1]
    pipe, warnings = warned(host.pipeline(second_pass="solve").fit, texts, labels)
    assert "6 of 20 labelled rows are unread" in warnings and "contradict" not in warnings
    details, _ = warned(pipe.predict_details, ["text 7 of 4"])
    np.testing.assert_allclose(details.loc[0, ["lower", "prediction", "upper"]], 4, atol=0.05)
