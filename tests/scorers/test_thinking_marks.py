"""Marks of thinking that no list knows are found in the chat template."""

import numpy as np
import pytest

from ddbias_llm.data.answers import Scale
from ddbias_llm.data.thinking import Thinking, thinking_of
from ddbias_llm.scorers.prompts import Wording
from tests import tiny
from tests.allowed_warnings import allowing
from tests.scorers.local.test_writer import judge

pytestmark = allowing("no examples", "unread")

DRAFT = "Final score: 2\nOr is it better?"
FIELD = "{% if m.reasoning_content %}<|muse|>{{ m.reasoning_content }}\n<|speak|>{% endif %}{{ m.content }}"
SPLIT = "{{ m.content.split('<|speak|>')[-1] }}"
SWITCH = "{% if enable_thinking is false %}CLOSED{% endif %}"


def chat(turn="{{ m.content }}", opening=""):
    return tiny.CHAT.replace("{{ m.content }}", turn).replace("assistant\n", f"assistant\n{opening}")


# Each with whether it opens the thinking.
TEMPLATES = {
    "a field": (chat(FIELD), False),
    "a field, opened": (chat(FIELD, "<|muse|>\n"), True),
    "a split, opened": (chat(SPLIT, "<|muse|>\n"), True),
    "a switch": (chat(opening=SWITCH.replace("CLOSED", "<|muse|>\n\n<|speak|>")), False),
    "a switch, opened": (chat(opening="<|muse|>" + SWITCH.replace("CLOSED", "<|speak|>")), True),
}


@pytest.mark.parametrize("kind", TEMPLATES)
def test_a_local_models_draft_is_never_its_verdict(kind):
    template, is_opened = TEMPLATES[kind]
    thought = "<|muse|>" * (not is_opened) + DRAFT
    pipe = judge({"Soup": f"{thought}<|speak|>4", "Fish": thought, "Tea": "5"}, template, max_reply_tokens=99)
    np.testing.assert_array_equal(pipe.predict(["Soup", "Fish", "Tea"]), [4, np.nan, np.nan if is_opened else 5])


@pytest.mark.parametrize("kind", TEMPLATES)
def test_the_number_is_weighed_outside_the_thinking(kind):
    tokenizer = tiny.tokenizer(chat=TEMPLATES[kind][0])
    prompt = Wording.of(None, "Rate it.", Scale.of((1, 5))).render(tokenizer, [], ("Soup",))
    assert prompt.endswith("Rating:") and prompt.count("<|muse|>") == prompt.count("<|speak|>")


@pytest.mark.parametrize(
    "template",
    [
        tiny.CHAT,
        chat(opening="<answer>"),
        chat(opening=SWITCH.replace("CLOSED", "<|brief|>")),
        chat(opening="{{ '<|long|>' if enable_thinking else '<|brief|>' }}"),
        "{{ raise_exception('No.') }}",
        "{{ messages.__class__.__mro__ }}",
        "{% broken",
    ],
)
def test_a_template_without_thinking_gives_no_marks(template):
    assert thinking_of(template) == Thinking()
