"""A failed call leaves no score, while a judge may write about failures."""

import numpy as np
import pytest

from ddbias_llm import DDbiasPipeline
from ddbias_llm.data.replies import ReplyReader
from tests.allowed_warnings import allowing
from tests.data.test_replies import value

FIVE = ReplyReader(1, 5)
NOTICES = [
    *["Rate limit exceeded (3/5)", "Service unavailable (2/5)", "Overloaded (1/5)", "Retrying 2/5", "Timeout (2/5)"],
    *["429 Too Many Requests (2/5)", "HTTP 503 (1/5)", "Error 529 (2/5)", "502 Bad Gateway [3/5]", "Failed (2/5)"],
    *["Connection reset by peer (4/5)", "Request timed out, 3/5", "Internal server error (1/5)", "Retry #2/5"],
    *["Retrying in 2s (2/5)", "Retrying request to /chat/completions in 0.8 seconds (1/5)", "Reconnecting... 2/5"],
    *["Attempt 2/5 failed", "Attempt (2/5)", "Try 2 of 5", "Max retries exceeded (5/5)", "Quota exhausted: 5/5"],
    *[
        "2025-01-02T03:04:05Z WARNING [judge] Rate limited (3/5)",
        "gpt-4o: Overloaded (1/5)",
        "Loading model, waiting (1/5)",
    ],
    *["The server is overloaded. Please try again (2/5)", "OpenAI API error (2/5)", "openai.APIError: busy (2/5)"],
    *[
        "Judge call failed, defaulting to score: 3",
        "Request timed out. Score: 1",
        "Could not parse the reply. Score: 1",
    ],
    *["Something broke, retrying (2/5)", "An unexpected error occurred (1/5)", "Retrying 1/5\nRetrying 1/5"],
    *["Overloaded: 2/5", "Accuracy: 2/5\nProcessing: 4/5"],
    *['{"score": 1, "reason": "Rate limit exceeded"}', "{'score': 3, 'explanation': 'Request timed out.'}"],
]
VERDICTS = [
    *["Good answer (2/5)", "Nice try (2/5)", "Too many errors (2/5)", "Timeout handling is missing. 2/5"],
    *["Rate limit errors are not handled. Score: 2", "Retrying is not implemented (2/5)", "Error in step 3. Score: 2"],
    *["The code keeps retrying forever. 2/5", "It crashes: connection refused. Score: 2", "Error-prone (2/5)"],
    *["Rate limit exceeded (1/5)\nRetrying 3/5\nScore: 2", "Error: the date is wrong.\nScore: 2", "Timeouts: 2/5"],
    *["Word limit exceeded. Score: 2", "The attempt failed to convince. Score: 2", "Try to be clearer. 2/5"],
    *["Failed to get the right answer. Score: 2", "The service was busy, the reviewer says. Score: 2"],
    *["Processing: it is slow. Score: 2", "Busy, cluttered layout. Score: 2", "Evaluation: failed. Score: 2"],
    *['{"score": 2, "reason": "Error: the date is wrong."}', '{"score": 2, "reason": "Timeout handling is weak."}'],
]


def test_a_notice_of_a_failed_call_is_no_score():
    assert {reply: got for reply in NOTICES if (got := value(FIVE, reply))} == {}


def test_a_judge_may_write_about_failures():
    assert [reply for reply in VERDICTS if value(FIVE, reply) != 2] == []


@pytest.mark.parametrize(
    ("scale", "label_range", "code"),
    [((1, 5), None, 0), ((1, 5), None, 6), ((0, 100), None, -1), ((1, 10), (0, 1), 0), ((1, 10), (0.1, 0.7), 11)],
)
def test_a_whole_number_off_the_scale_is_missing_and_counted(scale, label_range, code):
    texts = [f"answer {number}" for number in range(21)]
    scores, labels = np.linspace(*scale, 21), np.linspace(*label_range or scale, 21)
    scores[3] = code
    with pytest.warns(UserWarning) as caught:
        pipe = DDbiasPipeline(None, scale=scale, label_range=label_range).fit(texts, labels, scores=scores)
        predictions = pipe.predict(texts[:4], scores=[code, *scale, scale[1] + 0.1])
    said = "\n".join(str(one.message) for one in caught)
    assert np.isnan(predictions).tolist() == [True, False, False, False]
    assert "1 of 21 labelled rows are unread" in said and "1 of 4 rows is unread" in said


@allowing("no scale", "stand-in")
def test_a_guessed_scale_loses_and_clips_no_score():
    texts, labels = [f"answer {number}" for number in range(20)], np.tile([2, 3, 4, 5], 5)
    pipe = DDbiasPipeline(None).fit(texts, labels, scores=np.c_[labels, labels])
    with pytest.warns(UserWarning, match="row 2 is off the scale .* was kept"):
        details = pipe.predict_details(texts[:3], scores=[[1, 1], [None, 1], [0, 1]])
    assert list(details["first_pass"]) == [1, 1, 0]
