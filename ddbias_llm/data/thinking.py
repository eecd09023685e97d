"""The marks between which a model thinks before it answers."""

import re
from dataclasses import dataclass
from functools import cached_property

from ddbias_llm.data.quoting import Quotations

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
# What a prompt needs to end the thinking, where that is not the opening mark with a slash.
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
        """A closer of several marks begins with the one that ends any message, and so the answer too."""
        first_marks = MARK.findall(self.closer)[:-1][:1]
        return _any_of([*_OPENERS, *_ENDS_OF_ANSWER], self.opener, *first_marks)


def _any_of(patterns: list[str], *texts: str) -> re.Pattern[str]:
    """Compile the patterns together with some literal texts, in which the spaces may differ."""
    literals = [r"\s*".join(map(re.escape, text.split())) for text in texts if text.strip()]
    return re.compile("|".join([*literals, *patterns]), re.I)
