"""Prompts as text: templates, instructions and chat templates. Users' values are only ever pasted in."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property, partial
from typing import Any

from ddbias_llm.data.answers import AnswerSpace
from ddbias_llm.data.rows import Row
from ddbias_llm.data.thinking import Thinking
from ddbias_llm.errors import InputError
from ddbias_llm.models.prompts.thinking_marks import thinking_of

Example = tuple[Row, str]  # a row and the number that follows it
Messages = list[dict[str, str]]

_PART = re.compile(r"\{\{|\}\}|\{([^\W\d][\w .-]*)\}|[{}]")
# Some chat templates print today's date, which would make predictions drift from day to day.
_TODAY = re.compile(r"""strftime_now\((['"])(.*?)\1\)""")
_FIXED_DAY = date(2025, 1, 1)
_MARK = "\ue000"  # a private-use character, which no prompt has


def escape(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


def parse(pattern: str) -> tuple[list[str], list[str]]:
    """Split a pattern into its literal pieces and the field names between them.

    >>> parse("Q: {question} {{ok}}")
    (['Q: ', ' {ok}'], ['question'])
    """
    literals, names, position = [""], [], 0
    for match in _PART.finditer(pattern):
        literals[-1] += pattern[position : match.start()]
        position = match.end()
        if match[1]:
            names.append(match[1])
            literals.append("")
        elif len(match[0]) == 2:
            literals[-1] += match[0][0]
        else:
            raise InputError(
                f"The brace in {pattern[max(match.start() - 15, 0) : position + 15]!r} is not part of a field such as "
                "{text}; write {{ or }} for a literal brace."
            )
    literals[-1] += pattern[position:]
    return literals, names


@dataclass(frozen=True)
class Wording:
    """How a row becomes a prompt. `pattern` is repeated for each example, after a `header` that is given once.

    With a `cue`, the pattern is a request that the cue answers, in the model's chat format if it has one.
    """

    pattern: str
    header: str = ""
    cue: str | None = None

    @classmethod
    def of(cls, template: str | None, instruction: str | None, answers: AnswerSpace) -> "Wording":
        if template is not None and instruction is not None:
            raise InputError("Give either template or instruction, not both.")
        for name, text in (("template", template), ("instruction", instruction)):
            if text is not None and not (isinstance(text, str) and text.strip()):
                raise InputError(f"{name}={text!r} must be a text that is not empty.")
            if text and re.search("[\ud800-\udfff]", text):  # as bytes in another encoding give on the command line
                raise InputError(f"{name}={text!a:.80} has a broken character; give it in UTF-8.")
        if template is not None:
            if not parse(template)[1]:
                raise InputError(f"template={template!r} names no field; put {{text}} where the input belongs.")
            return cls(template.rstrip(" "))
        literals, names = parse(instruction or escape(answers.request))
        if instruction and names:
            return cls(instruction.strip(), cue=answers.cue)
        return cls("{text}", header=literals[0].strip() + "\n\n", cue=answers.cue)

    @cached_property
    def fields(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self._parts[1]))

    @property
    def slots(self) -> int:
        """How many times the pattern pastes in a value."""
        return len(self._parts[1])

    @cached_property
    def _parts(self) -> tuple[list[str], list[str]]:
        return parse(self.pattern)

    def line_openings(self) -> list[str]:
        """How the prompt's own lines begin: a value's line that began so could pass for an example."""
        first, *rest = self._parts[0]
        lines = [*first.split("\n"), *(line for literal in rest for line in literal.split("\n")[1:]), self.cue or ""]
        return [line.strip() for line in lines if line.strip()]

    def render(self, tokenizer: Any, examples: Sequence[Example], query: Row) -> str:
        """The prompt up to the query's number, without the space that may lead it."""
        if not self.chats_with(tokenizer):
            return self.plain(examples, query)
        thinking = thinking_of(tokenizer.get_chat_template())
        return self.cued(examples, query, partial(_chat, tokenizer, enable_thinking=False), thinking)

    def render_open(self, tokenizer: Any, examples: Sequence[Example], query: Row) -> str:
        """The prompt for a reply in the model's own words, with thinking if that is its habit."""
        if not self.chats_with(tokenizer):
            return self.plain(examples, query)
        return _chat(tokenizer, self.messages(examples, query, self.cue or "")[:-1])

    def thinking(self, tokenizer: Any) -> Thinking:
        """How a reply to `render_open` marks its thinking."""
        if self.chats_with(tokenizer):
            return thinking_in_chat(tokenizer.get_chat_template(), partial(_chat, tokenizer))
        return self.plain_thinking(tokenizer.get_chat_template() if tokenizer.chat_template else "")

    def plain_thinking(self, template: str) -> Thinking:
        """The same after a `plain` prompt, which opens the thinking only if it ends with the mark."""
        marks = thinking_of(template)
        opener = marks.left_open(self.pattern)
        return marks.after(opener if not self.cue and self.pattern.rstrip().endswith(opener) else "")

    def chats_with(self, tokenizer: Any) -> bool:
        return bool(self.cue and tokenizer.chat_template)

    def cued(
        self, examples: Sequence[Example], query: Row, apply_template: Callable[[Messages], str], thinking: Thinking
    ) -> str:
        """A chat template's text, continued to the cue outside any thinking."""
        *asked, answer = self.messages(examples, query, self.cue or "")
        text = apply_template(asked)
        ending = text.rpartition(asked[-1]["content"].strip() or "\n\n")[2]
        return text + thinking.way_to_answer(ending) + answer["content"]

    def plain(self, examples: Sequence[Example], query: Row) -> str:
        """The prompt up to the query's number, without a chat template."""
        ending = f"\n{self.cue}" if self.cue else ""
        return "\n\n".join(_join(request + ending, number) for request, number in self._turns(examples, query))

    def messages(self, examples: Sequence[Example], query: Row, cue: str) -> Messages:
        """A chat in which each answer is `cue` and a number, but for the last, which is still `cue` alone."""
        return [
            {"role": role, "content": content}
            for request, number in self._turns(examples, query)
            for role, content in (("user", request), ("assistant", _join(cue, number).lstrip()))
        ]

    def _turns(self, examples: Sequence[Example], query: Row) -> Iterator[tuple[str, str]]:
        for index, (row, number) in enumerate([*examples, (query, "")]):
            yield ("" if index else self.header) + self._fill(row), number

    def _fill(self, row: Row) -> str:
        values: Mapping[str, str] = dict(zip(self.fields, row, strict=True))
        literals, names = self._parts
        return literals[0] + "".join(values[name] + literal for name, literal in zip(names, literals[1:], strict=True))


def thinking_in_chat(template: str, apply_template: Callable[[Messages], str]) -> Thinking:
    """Return a chat template's marks of thinking, and whether a reply begins inside them."""
    ending = apply_template([{"role": "user", "content": _MARK}]).rpartition(_MARK)[2]
    return thinking_of(template).after(ending)


def _join(text: str, number: str) -> str:
    return text + number if not number or text[-1:].isspace() else f"{text} {number}"


def _chat(tokenizer: Any, messages: Messages, **options: Any) -> str:
    template = _TODAY.sub(lambda call: repr(_FIXED_DAY.strftime(call[2])), tokenizer.get_chat_template())
    return tokenizer.apply_chat_template(
        messages, chat_template=template, tokenize=False, add_generation_prompt=True, **options
    )
