"""Finding a model's marks of thinking in its chat template, by filling that in with a few short chats."""

import re
from collections.abc import Callable
from functools import lru_cache
from itertools import dropwhile, zip_longest
from typing import Any

from jinja2.sandbox import ImmutableSandboxedEnvironment

from ddbias_llm.data.thinking import MARK, Thinking

# Private-use characters, which no template has.
_QUESTION, _THOUGHT, _ANSWER = "\ue000", "\ue001", "\ue002"
_THOUGHT_FIELDS = ("reasoning_content", "reasoning", "thinking")  # of a message; templates differ in the one they read
_PIECE = re.compile(rf"{MARK.pattern}|\w+|(?s:.)")
_SPLIT_AT = re.compile(r"""\.r?split\(\s*(['"])([^'"\\]{3,60})\1""")
_GENERATION_TAG = re.compile(r"\{%-?\s*(?:end)?generation\s*-?%\}")  # transformers' own, which prints nothing

Render = Callable[..., str]


@lru_cache(maxsize=16)
def thinking_of(template: str) -> Thinking:
    """Return the marks that a chat template shows. One that shows none, or does not run, leaves the known marks."""
    render = _renderer(template)
    marks = _around_a_thought(render) or _when_switched_off(render) or _cut_from_earlier_turns(render, template)
    return marks or Thinking()


def _renderer(template: str) -> Render:
    """Make a function that gives the template's text after a question and any further turns, or "" if that fails."""
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    compiled = lru_cache(lambda: sandbox.from_string(_GENERATION_TAG.sub("", template)))

    def render(*turns: dict[str, Any], thinks: bool = True) -> str:
        try:
            text = compiled().render(
                messages=[{"role": "user", "content": _QUESTION}, *turns],
                add_generation_prompt=not turns,
                enable_thinking=thinks,
                thinking=thinks,
                bos_token="",
                eos_token="",
                strftime_now=str,
            )
        except Exception:  # A template is a program, and may refuse a chat in any way.
            return ""
        return text.partition(_QUESTION)[2]

    return render


def _around_a_thought(render: Render) -> Thinking | None:
    """Most templates print a turn's thinking where it is given as a field of its own."""
    turn = render(_assistant(_ANSWER) | dict.fromkeys(_THOUGHT_FIELDS, _THOUGHT))
    before, _, rest = turn.partition(_THOUGHT)
    closer, has_answer, _ = rest.partition(_ANSWER)
    if not (has_answer and closer.strip()):
        return None
    prompt = render()
    opened = "" if closer.strip() in prompt else _beyond(prompt, before)
    return Thinking(_beyond(before, prompt) or opened or _from_last_mark(before), closer)


def _when_switched_off(render: Render) -> Thinking | None:
    """Some keep a model from thinking by closing the thinking at once."""
    on, off = render(), render(thinks=False)
    opened, added = _beyond(on, off), _beyond(off, on)
    if not (on and (marks := MARK.findall(added))):
        return None
    closer = marks[-1]
    opener = opened or added.removesuffix(closer).strip() or _opened_by_prompt(render)
    is_switch = opened and opened != closer.replace("/", "")  # as <think_on> and <think_off> would be
    return Thinking(opener, closer) if opener and not is_switch else None


def _cut_from_earlier_turns(render: Render, template: str) -> Thinking | None:
    """Others split an earlier answer at the closing mark, and print only what follows it."""
    for _, closer in _SPLIT_AT.findall(template):
        chat = render(_assistant(_THOUGHT + closer + _ANSWER), {"role": "user", "content": "?"})
        if _ANSWER in chat and _THOUGHT not in chat:
            opened = _opened_by_prompt(render)
            without_slash = closer.replace("/", "") if "/" in closer else ""
            return Thinking(opened if opened and closer not in opened else without_slash, closer)
    return None


def _opened_by_prompt(render: Render) -> str:
    """Return what the template puts before a new reply and not before an earlier one."""
    header, has_answer, _ = render(_assistant(_ANSWER), {"role": "user", "content": "?"}).partition(_ANSWER)
    return _beyond(render(), header) if has_answer else ""


def _assistant(content: str) -> dict[str, Any]:
    return {"role": "assistant", "content": content}


def _beyond(text: str, other: str) -> str:
    """Return a text from the first word or mark at which it parts from another.

    >>> _beyond("<bot><think>", "<bot></think>"), _beyond("<bot>", "<bot><think>")
    ('<think>', '')
    """
    pairs = zip_longest(_PIECE.findall(text), _PIECE.findall(other), fillvalue="")
    return "".join(own for own, _ in dropwhile(lambda pair: pair[0] == pair[1], pairs)).strip()


def _from_last_mark(text: str) -> str:
    return text[max((mark.start() for mark in MARK.finditer(text)), default=len(text)) :].strip()
