"""The marks between which a model thinks before it answers."""

import re

_TAG = r"(?:\w{1,12}:)?(?:think|thinking|thought)"
_OPENER = re.compile(rf"<{_TAG}>|\[THINK\]|<\|START_THINKING\|>|<\|begin_of_thought\|>|<\|channel\|>analysis", re.I)
_CLOSER = re.compile(
    rf"</{_TAG}>|\[/THINK\]|<\|END_THINKING\|>|<\|end_of_thought\|>|<\|channel\|>final<\|message\|>", re.I
)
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
    start = max((closer.end() for closer in _CLOSER.finditer(reply)), default=0)
    opener = _OPENER.search(reply, start)
    return slice(start, opener.start() if opener else len(reply))


def closer_for(text: str) -> str:
    """What ends the thinking that a text leaves open, if it does.

    >>> closer_for("<seed:think>Okay"), closer_for("<think></think>")
    ('</seed:think>\\n\\n', '')
    """
    if opener := _OPENER.match(text, spoken(text).stop):
        return _CLOSER_OF.get(opener[0].lower(), f"{opener[0][0]}/{opener[0][1:]}\n\n")
    return "<|channel|>final<|message|>" if text.endswith("<|start|>assistant") else ""
