"""The marks between which a model thinks before it answers: the known ones, and those in its chat template."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import dropwhile, zip_longest
from typing import Any

from jinja2.sandbox import ImmutableSandboxedEnvironment

from ddbias_llm.data.statements import Quotations

MARK = re.compile(r"<[^\s<>]{1,40}>|\[/?[A-Za-z_][\w ]{0,40}\]|\u25c1[^\s\u25b7]{1,40}\u25b7")  # such as <|end|>
HARMONY_TURN = "<|start|>assistant"  # It begins each message of gpt-oss, whose channel comes next.

_WORD = r"(?:\w{1,12}:)?(?:think|thinking|thought)"
_SECTION = r"(?:reasoning|scratchpad)"  # Only one that opens the reply is thinking; a later one explains a verdict.
# Each family's opening and closing marks. Some have only one that can be told from prose.
_KNOWN = (
    (rf"<\|?{_WORD}\|?>", rf"<\|?/{_WORD}\|?>"),  # DeepSeek, Qwen and most others
    (r"\u25c1think\u25b7", r"\u25c1/think\u25b7"),  # Kimi
    (r"\[THINK\]", r"\[/THINK\]"),  # Mistral
    (r"<\|START_THINKING\|>", r"<\|(?:END_THINKING|START_RESPONSE)\|>"),  # Cohere
    (r"<\|begin_of_thought\|>", r"<\|(?:end_of_thought|begin_of_solution)\|>"),  # OpenThinker
    (r"<\|inner_prefix\|>", r"<\|inner_suffix\|>"),  # Apertus
    (r"\[unused16\]", r"\[unused17\]"),  # Pangu
    (r"\[Start thinking\]", r"\[End thinking\]"),  # llama.cpp's command line
    (r"<\|channel>(?:thought)?", r"<channel\|>"),  # Gemma 4
    (r"\A\s*(?-i:thought)\n", None),  # the same without its special tokens, where nothing shows the thinking's end
    (r"<\|channel\|>analysis", r"<\|channel\|>final ?(?:<\|constrain\|>)? ?\w{0,20} ?<\|message\|>"),  # gpt-oss
    (r"""\A\s*(?-i:analysis)(?=[^\W_]|["'(\[{])""", r"(?-i:assistantfinal)(?: ?json)?"),  # and without those tokens
    (None, r"\[BEGIN FINAL RESPONSE\]"),  # Apriel
    (None, r"\A\s*Here(?: is|'s) my thought process:(?s:.*?)Here(?: is|'s) my response:"),  # Granite 3.2
    (rf"\A\s*<{_SECTION}>", rf"\A\s*<{_SECTION}>(?s:.*?)</{_SECTION}>"),
)
_OPENERS = [opener for opener, _ in _KNOWN if opener]
_CLOSERS = [closer for _, closer in _KNOWN if closer]
_ENDS_OF_ANSWER = [r"<\|(?:END_RESPONSE|end_of_solution|return)\|>", r"\[END FINAL RESPONSE\]"]
# A prompt ends the thinking with these, where the closing mark is not the opening one with a slash.
_CLOSER_OF = {
    "<|start_thinking|>": "<|END_THINKING|><|START_RESPONSE|>",
    "<|begin_of_thought|>": "<|end_of_thought|>\n\n",
    "<|inner_prefix|>": "<|inner_suffix|>",
    "[unused16]": "[unused17]",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis": f"<|end|>{HARMONY_TURN}<|channel|>final<|message|>",
}


@dataclass(frozen=True)
class Thinking:
    """Finds a reply's thinking by the known marks, and by the `opener` and `closer` of the model's chat template.

    With `is_open`, the prompt has opened the thinking, so that a reply begins inside it.

    >>> reply = "<think>Is it 2?</think>4"
    >>> reply[Thinking().spoken(reply)]
    '4'
    """

    opener: str = ""
    closer: str = ""
    is_open: bool = False

    def spoken(self, reply: str) -> slice:
        """Find the part after the thinking. Thinking that never ends leaves nothing."""
        closers = [closer.span() for closer in self._closers.finditer(reply)]
        quotations = Quotations(reply if closers else "")
        start = max((end for begin, end in closers if not quotations.hold(begin, end)), default=0)
        if self.is_open and not start:
            return slice(0, 0)
        end = self._ends.search(reply, start)
        return slice(start, end.start() if end else len(reply))

    def left_open(self, text: str) -> str:
        """Return the mark that began the thinking in which a text ends, if it does."""
        opener = self._openers.search(text, self.spoken(text).start)
        return opener[0] if opener else ""

    def after(self, ending: str) -> "Thinking":
        """Return these marks for the replies to a prompt whose template puts `ending` after the last request."""
        return Thinking(self.opener, self.closer, is_open=bool(self.left_open(ending)))

    def way_to_answer(self, ending: str) -> str:
        """Return what must follow a prompt's `ending` for the answer to come next, and no thinking.

        >>> Thinking().way_to_answer("<seed:think>Okay"), Thinking().way_to_answer("<think></think>")
        ('</seed:think>\\n\\n', '')
        """
        if ending.endswith(HARMONY_TURN):
            closer = self.closer if HARMONY_TURN in self.closer else _CLOSER_OF["<|channel|>analysis"]
            return closer.rpartition(HARMONY_TURN)[2]
        if not (opener := self.left_open(ending)):
            return ""
        usual = _CLOSER_OF.get(opener.lower()) or re.sub(r"^(.\|?)(.*)", r"\1/\2\n\n", opener)
        is_usual = not self.closer or usual.strip() in self.closer  # Then its spaces stay the same for every model.
        return usual if is_usual else self.closer

    def marks_in(self, template: str) -> list[str]:
        """List the marks of thinking that a model with this chat template may write, each of which may be a token."""
        known = [match[0] for marks in (self._openers, self._closers) for match in marks.finditer(template)]
        return sorted({mark for text in (self.opener, self.closer, *known) for mark in MARK.findall(text)})

    @cached_property
    def _openers(self) -> re.Pattern[str]:
        return _any_of(_OPENERS, self.opener)

    @cached_property
    def _closers(self) -> re.Pattern[str]:
        return _any_of(_CLOSERS, self.closer)

    @cached_property
    def _ends(self) -> re.Pattern[str]:
        """The marks that end an answer. A closer of several marks begins with the one that ends any message."""
        first_marks = MARK.findall(self.closer)[:-1][:1]
        return _any_of([*_OPENERS, *_ENDS_OF_ANSWER], self.opener, *first_marks)


def _any_of(patterns: list[str], *texts: str) -> re.Pattern[str]:
    """Compile the patterns together with some literal texts, in which the spaces may differ."""
    literals = [r"\s*".join(map(re.escape, text.split())) for text in texts if text.strip()]
    return re.compile("|".join([*literals, *patterns]), re.I)


# Finding a model's marks of thinking in its chat template, by filling that in with a few short chats.

# These are private-use characters, which no template has.
_QUESTION, _THOUGHT, _ANSWER = "\ue000", "\ue001", "\ue002"
_THOUGHT_FIELDS = ("reasoning_content", "reasoning", "thinking")  # Templates differ in which of these they read.
_PIECE = re.compile(rf"{MARK.pattern}|\w+|(?s:.)")
_SPLIT_AT = re.compile(r"""\.r?split\(\s*(['"])([^'"\\]{3,60})\1""")
_GENERATION_TAG = re.compile(r"\{%-?\s*(?:end)?generation\s*-?%\}")  # This tag of transformers prints nothing.

_Render = Callable[..., str]


@lru_cache(maxsize=16)
def thinking_of(template: str) -> Thinking:
    """Return the marks that a chat template shows. One that shows none, or does not run, leaves the known marks."""
    render = _renderer(template)
    return (
        _marks_around_a_thought(render)
        or _marks_when_switched_off(render)
        or _marks_cut_from_earlier_turns(render, template)
        or Thinking()
    )


def _renderer(template: str) -> _Render:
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


def _marks_around_a_thought(render: _Render) -> Thinking | None:
    """Find the marks that a template prints around a turn's thinking, which most take as a field of its own."""
    turn = render(_assistant(_ANSWER) | dict.fromkeys(_THOUGHT_FIELDS, _THOUGHT))
    before, _, rest = turn.partition(_THOUGHT)
    closer, has_answer, _ = rest.partition(_ANSWER)
    if not (has_answer and closer.strip()):
        return None
    prompt = render()
    opened = "" if closer.strip() in prompt else _after_common_start(prompt, before)
    return Thinking(_after_common_start(before, prompt) or opened or _from_last_mark(before), closer)


def _marks_when_switched_off(render: _Render) -> Thinking | None:
    """Find the marks of a template that keeps a model from thinking by closing the thinking at once."""
    on, off = render(), render(thinks=False)
    opened, added = _after_common_start(on, off), _after_common_start(off, on)
    if not (on and (marks := MARK.findall(added))):
        return None
    closer = marks[-1]
    opener = opened or added.removesuffix(closer).strip() or _opened_by_prompt(render)
    is_switch = opened and opened != closer.replace("/", "")  # <think_on> and <think_off> are a switch.
    return Thinking(opener, closer) if opener and not is_switch else None


def _marks_cut_from_earlier_turns(render: _Render, template: str) -> Thinking | None:
    """Find the marks of a template that splits an earlier answer at the closing mark, and prints only the rest."""
    for _, closer in _SPLIT_AT.findall(template):
        chat = render(_assistant(_THOUGHT + closer + _ANSWER), {"role": "user", "content": "?"})
        if _ANSWER in chat and _THOUGHT not in chat:
            opened = _opened_by_prompt(render)
            without_slash = closer.replace("/", "") if "/" in closer else ""
            return Thinking(opened if opened and closer not in opened else without_slash, closer)
    return None


def _opened_by_prompt(render: _Render) -> str:
    """Return what the template puts before a new reply and not before an earlier one."""
    header, has_answer, _ = render(_assistant(_ANSWER), {"role": "user", "content": "?"}).partition(_ANSWER)
    return _after_common_start(render(), header) if has_answer else ""


def _assistant(content: str) -> dict[str, Any]:
    return {"role": "assistant", "content": content}


def _after_common_start(text: str, other: str) -> str:
    """Return a text from the first word or mark at which it parts from another.

    >>> _after_common_start("<bot><think>", "<bot></think>"), _after_common_start("<bot>", "<bot><think>")
    ('<think>', '')
    """
    pairs = zip_longest(_PIECE.findall(text), _PIECE.findall(other), fillvalue="")
    return "".join(piece for piece, _ in dropwhile(lambda pair: pair[0] == pair[1], pairs)).strip()


def _from_last_mark(text: str) -> str:
    """Return a text from its last mark on, or "" if it has none."""
    return text[max((mark.start() for mark in MARK.finditer(text)), default=len(text)) :].strip()
