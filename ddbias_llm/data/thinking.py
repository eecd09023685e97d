"""The marks between which a model thinks before it answers."""

import re

from ddbias_llm.data.quoting import Quotations

_TAG = r"(?:\w{1,12}:)?(?:think|thinking|thought)"
_OPENER = re.compile(rf"<{_TAG}>|\[THINK\]|<\|START_THINKING\|>|<\|begin_of_thought\|>|<\|channel\|>analysis", re.I)
_CLOSER = re.compile(
    rf"</{_TAG}>|\[/THINK\]|<\|(?:END_THINKING|START_RESPONSE|end_of_thought|begin_of_solution)\|>"
    r"|<\|channel\|>final<\|message\|>",
    re.I,
)
_END = re.compile(rf"{_OPENER.pattern}|<\|(?:END_RESPONSE|end_of_solution|return)\|>", re.I)
_CLOSER_OF = {
    "<|start_thinking|>": "<|END_THINKING|><|START_RESPONSE|>",
    "<|begin_of_thought|>": "<|end_of_thought|>\n\n",
    "<|channel|>analysis": "<|end|><|start|>assistant<|channel|>final<|message|>",
}


def spoken(reply: str) -> slice:
    """The part after the thinking, which the prompt may have opened. Thinking that never ends leaves nothing.

    >>> reply = "<think>Is it 2?</think>4"
    >>> reply[spoken(reply)]
    '4'
    """
    closers = [closer.span() for closer in _CLOSER.finditer(reply)]
    quotations = Quotations(reply if closers else "")
    start = max((end for begin, end in closers if not quotations.hold(begin, end)), default=0)
    end = _END.search(reply, start)
    return slice(start, end.start() if end else len(reply))


def left_open(text: str) -> str:
    """The mark that began the thinking in which a text ends, if it does."""
    opener = _OPENER.search(text, spoken(text).start)
    return opener[0] if opener else ""


def closer_for(text: str) -> str:
    """What ends the thinking that a text leaves open, if it does.

    >>> closer_for("<seed:think>Okay"), closer_for("<think></think>")
    ('</seed:think>\\n\\n', '')
    """
    if opener := left_open(text):
        return _CLOSER_OF.get(opener.lower(), f"{opener[0]}/{opener[1:]}\n\n")
    return "<|channel|>final<|message|>" if text.endswith("<|start|>assistant") else ""
