"""Replies that were cut off, tokens that differ from the text, and hosts that read only a part of a prompt."""

import math

import numpy as np
import pytest

from ddbias_llm import DDbiasPipeline, InputError, ServedModel
from ddbias_llm.features.vectors import ServedEmbedder
from ddbias_llm.fitted import ReadingSettings
from ddbias_llm.scorers.served.server import Server
from tests.scorers.served.host import choice, error, warned

KINDS = pytest.mark.parametrize("kind", ["probabilities", "text"])
YES_NO = {"choices": ["no", "yes"]}
CRITERIA = "Clarity: 5/5\nAccuracy: 1/5, as it invents a source.\nOverall score: 2"
SECOND_THOUGHTS = "Yes, it is clear, but it invents a source and so misleads the reader.\nVerdict: no"


def read(host, api="chat", texts=("row",), **options):
    details, warnings = warned(host.pipeline(api, **options).predict_details, list(texts))
    return details.loc[0], warnings


@pytest.mark.parametrize(
    ("reply", "options", "expected"),
    [
        (CRITERIA, {}, 2),
        ("5 for style, but it invents a source.\nOverall score: 2", {}, 2),
        ("Score: 5 for style, but it invents a source.\nFinal score: 2", {}, 2),
        (SECOND_THOUGHTS, YES_NO, 0),
    ],
)
def test_a_reply_that_was_cut_off_is_asked_for_whole(host, reply, options, expected):
    host.writes = lambda text: reply
    assert read(host, **options)[0]["first_pass"] == expected and len(host.asked("row")) == 2


def test_so_is_a_completion_that_does_not_open_with_its_answer(host):
    host.writes = lambda text: CRITERIA
    assert read(host, "completions")[0]["first_pass"] == 2


@pytest.mark.parametrize(
    ("reply", "options", "expected"), [("4\n\nIt is", {}, 4), ("Score: 4\nIt is", {}, 4), ("Yes. It is", YES_NO, 1)]
)
def test_an_answer_that_stands_alone_costs_one_request(host, reply, options, expected):
    host.writes = lambda text: reply + " very" * 30
    assert read(host, **options)[0]["first_pass"] == expected and len(host.asked("row")) == 1


@KINDS
@pytest.mark.parametrize(
    ("beginning", "options", "expected"),
    [
        ("Clarity: 5/5\nIt is", {}, math.nan),
        ("Yes, it is clear, but it is", YES_NO, math.nan),
        ("4\nIt is", {}, 4),
        ("Fair.\nFinal score: 2\nIt is", {}, 2),
        ("Fair => 2\nIt is", {"score_pattern": r"=> (\d)"}, 2),
    ],
)
def test_a_reply_that_never_ends_is_unread_unless_its_verdict_is_out(host, kind, beginning, options, expected):
    host.writes = lambda text: beginning + " very" * 100
    row, warnings = read(host, reply=kind, max_reply_tokens=40, **options)
    assert row["first_pass"] == pytest.approx(expected, nan_ok=True)
    assert ("max_reply_tokens" in warnings) == math.isnan(expected)


def with_tokens(text, tokens):
    steps = [{token: 1} if isinstance(token, str) else token for token in tokens]
    tops = [[{"token": token, "logprob": math.log(p)} for token, p in step.items()] for step in steps]
    return choice(text, logprobs={"content": [top[0] | {"top_logprobs": top} for top in tops]})


FOUR = {"4": 0.75, "2": 0.25}


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        *[("4", [FOUR, end]) for end in ("<|im_end|>", "</s>", "<extra_id_4>", "")],
        ("4", [FOUR, "\n", "<end_of_turn>"]),
        ("\n\n4", ["<think>", {"4": 0.5, "5": 0.5}, "</think>", "\n\n", FOUR, "<|im_end|>"]),
        ("4", ["<|channel|>", "final", "<|message|>", FOUR, "<|return|>"]),
        ("\U0001f642 Score: 4", ["\ufffd", "\ufffd", " Score", ": ", FOUR, "<|eot_id|>"]),
        ("Score: 4\n\U0001f642", ["Score", ": ", FOUR, "\n", "\\xf0\\x9f", "\\x99\\x82"]),
    ],
    ids=ascii,
)
def test_probabilities_are_used_though_their_tokens_differ_from_the_text(host, text, tokens):
    host.answers = lambda request: request.text and with_tokens(text, tokens)
    row, _ = read(host)
    assert (row["first_pass"], row["numeric_mass"]) == pytest.approx((3.5, 1))


@KINDS
@pytest.mark.parametrize("content", ["", None])
def test_thinking_that_a_host_split_off_is_not_read_from_its_tokens(host, kind, content):
    steps = with_tokens("", ["Overall", " score", ": ", "2", ".", " Wait"])[1]["choices"][0]["logprobs"]
    host.answers = lambda request: request.text and choice(content, logprobs=steps, finish_reason="length")
    row, warnings = read(host, reply=kind)
    assert np.isnan(row["first_pass"]) and "max_reply_tokens" in warnings


def test_a_chat_that_gives_no_alternatives_at_the_answer_says_so(host):
    status, answer = with_tokens("Score: 10", ["Score", ": ", "1", "0"])
    for step in answer["choices"][0]["logprobs"]["content"][1:]:
        step["top_logprobs"] = []
    host.answers = lambda request: request.text and (status, answer)
    row, warnings = read(host, scale=(1, 10))
    assert row["first_pass"] == 10 and "no log-probabilities" in warnings


def test_the_end_of_a_turn_competes_with_a_further_digit(host):
    host.answers = lambda request: request.text and with_tokens("1", ["1", {"<|im_end|>": 0.6, "0": 0.4}])
    assert read(host, scale=(1, 10))[0]["first_pass"] == pytest.approx(0.6 * 1 + 0.4 * 10)


def test_an_older_fit_keeps_the_written_answers_that_it_learned_to_correct(host, monkeypatch, tmp_path):
    steps = [{"yes": 0.6, "no": 0.4}, "<|im_end|>"]
    host.answers = lambda request: request.text and with_tokens("yes", steps)
    monkeypatch.setattr("ddbias_llm.fitting.ReadingSettings", lambda: ReadingSettings(seeks_probabilities=False))
    warned(host.pipeline(**YES_NO, second_pass="solve").fit, [f"row {n}" for n in range(8)], [0, 1] * 4)[0].save(
        tmp_path
    )
    monkeypatch.undo()
    details, _ = warned(lambda: DDbiasPipeline.load(tmp_path).predict_details(["row"]))
    assert details["first_pass"][0] == 1 and read(host, **YES_NO)[0]["first_pass"] == pytest.approx(0.6)


def test_probabilities_of_other_tokens_are_not_dropped_in_silence(host):
    host.answers = lambda request: request.text and with_tokens("4", ["token_id:19"])
    row, warnings = read(host)
    assert row["first_pass"] == 4 and np.isnan(row["numeric_mass"]) and "did not spell a reply" in warnings


def test_the_chat_is_used_where_only_it_gives_probabilities(host):
    host.writes = lambda text: [FOUR]
    host.answers = lambda request: request.route == "/v1/completions" and (200, {"choices": [{"text": "4"}]})
    assert read(host, None)[0]["first_pass"] == pytest.approx(3.5)
    row, warnings = read(host, "completions")
    assert row["first_pass"] == 4 and "--server-api chat" in warnings
    assert not Server(ServedModel(host.url), "probabilities", seeks_probabilities=False).api.chat


def counting(host, count):
    """The host tells the `count` of its prompt's turns. A word is a token, and a turn takes four more."""

    def answers(request):
        turns = [turn["content"] for turn in request.body.get("messages", [])] or [request.text]
        status, answer = choice("2")
        usage = {"prompt_tokens": count([len(turn.replace(".", " .").split()) + 4 for turn in turns])}
        return request.text and (status, answer | {"usage": usage})

    host.answers = answers


@KINDS
@pytest.mark.parametrize("api", ["chat", "completions"])
@pytest.mark.parametrize(("limit", "words"), [(2048, 2060), (2047, 2060), (1000, 1500)])
def test_a_text_is_shortened_for_a_host_that_would_keep_only_a_prompts_end(host, api, kind, limit, words):
    counting(host, lambda turns: min(sum(turns), limit))
    counted = host.answers

    def answers(request):
        """Without the instruction, it answers 5."""
        if answer := counted(request):
            return answer if answer[1]["usage"]["prompt_tokens"] < limit else (200, answer[1] | choice("5")[1])

    host.answers = answers
    texts = [f"{n} " + "word " * words for n in range(5)]
    values, warnings = warned(host.pipeline(api, {"concurrency": 1}, reply=kind).predict, texts)
    assert list(values) == [2] * 5 and "5 rows were too long" in warnings


def test_a_host_that_drops_the_examples_is_refused(host):
    counting(host, lambda turns: sum(turns) if sum(turns) < 300 else turns[0] + sum(turns[-5:]))
    pipe = host.pipeline(first_pass="context", second_pass="solve")
    texts = [f"{n} " + "word " * 50 for n in range(8)]
    with pytest.raises(InputError, match=r"read only \d+ tokens.*--server-window"):
        warned(pipe.fit, texts, [1, 2, 3, 4] * 2)


@pytest.mark.parametrize("count", [sum, lambda turns: sum(turns) // 2, lambda turns: 0], ids=["true", "low", "none"])
def test_a_host_that_reads_it_all_is_not_blamed(host, count):
    counting(host, count)
    texts = ["word " * words for words in range(470, 520)]  # some come to just 512 tokens
    assert "too long" not in read(host, texts=texts, served={"concurrency": 1})[1]
    assert len(host.asked("word")) <= len(texts) + 5


@pytest.mark.parametrize(("words", "is_cut"), [(500, False), (520, True)])
def test_an_embedder_that_cuts_a_text_is_named(host, words, is_cut):
    def answers(request):
        counts = [min(len(text.split()), 512) for text in request.body.get("input", [])]
        vectors = [{"embedding": [1, count]} for count in counts]
        return counts and (200, {"data": vectors, "usage": {"prompt_tokens": sum(counts)}})

    host.answers = answers
    _, warnings = warned(ServedEmbedder(ServedModel(host.url)), ["short", "word " * words])
    assert ("read only a part" in warnings) == is_cut


def test_a_refusal_of_the_longer_prompt_costs_no_row(host):
    counting(host, lambda turns: 256)
    counted = host.answers
    host.answers = lambda request: error(400, "Too long") if "Note." in request.text else counted(request)
    row, warnings = read(host)
    assert row["first_pass"] == 2 and "too long" not in warnings and host.asked("Note.")


def test_an_older_fit_whose_answers_are_read_otherwise_is_refused(host, monkeypatch, tmp_path):
    host.answers = lambda request: request.text and with_tokens("yes", [{"yes": 0.9, "no": 0.1}])
    monkeypatch.setattr("ddbias_llm.fitting.ReadingSettings", lambda: ReadingSettings(seeks_probabilities=False))
    pipe = host.pipeline(**YES_NO, second_pass="solve")
    warned(pipe.fit, [f"row {n}" for n in range(8)], [0, 1] * 4)[0].save(tmp_path)
    host.answers = lambda request: request.text and with_tokens("no", [{"no": 0.9, "yes": 0.1}])
    with pytest.raises(InputError, match="another model"):
        warned(DDbiasPipeline.load, tmp_path)
