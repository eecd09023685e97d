"""Prompts as text: templates, instructions and chat templates. Users' values are only ever pasted in."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from typing import Any

from ddbias_llm.data.rows import Row
from ddbias_llm.errors import InputError

Example = tuple[Row, str]  # a row and the number that follows it
Messages = list[dict[str, str]]

ANSWER_CUE = "Rating:"

_PART = re.compile(r"\{\{|\}\}|\{([^\W\d][\w .-]*)\}|[{}]")
# Some chat templates print today's date, which would make predictions drift from day to day.
_TODAY = re.compile(r"""strftime_now\((['"])(.*?)\1\)""")
_FIXED_DAY = date(2025, 1, 1)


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
    def of(cls, template: str | None, instruction: str | None, low: float, high: float) -> "Wording":
        if template is not None and instruction is not None:
            raise InputError("Give either template or instruction, not both.")
        for name, text in (("template", template), ("instruction", instruction)):
            if text is not None and not (isinstance(text, str) and text.strip()):
                raise InputError(f"{name}={text!r} must be a text that is not empty.")
        if template is not None:
            if not parse(template)[1]:
                raise InputError(f"template={template!r} names no field; put {{text}} where the input belongs.")
            return cls(template.rstrip(" "))
        literals, names = parse(instruction or f"Rate this text from {low:.12g} to {high:.12g}.")
        if instruction and names:
            return cls(instruction.strip(), cue=ANSWER_CUE)
        return cls("{text}", header=literals[0].strip() + "\n\n", cue=ANSWER_CUE)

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
        if not (self.cue and tokenizer.chat_template):
            return self.plain(examples, query)
        *asked, answer = self.messages(examples, query, self.cue)
        template = _TODAY.sub(lambda call: repr(_FIXED_DAY.strftime(call[2])), tokenizer.get_chat_template())
        text = tokenizer.apply_chat_template(
            asked, chat_template=template, tokenize=False, add_generation_prompt=True, enable_thinking=False
        )
        return awaiting_number(text, answer["content"])

    def plain(self, examples: Sequence[Example], query: Row) -> str:
        """The same without a chat template."""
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


def _join(text: str, number: str) -> str:
    return text + number if not number or text[-1:].isspace() else f"{text} {number}"


def awaiting_number(text: str, cue: str) -> str:
    """A chat template's text, continued to the cue outside any thinking."""
    if opened := re.search(r"(<|\[)(think|thinking|THINK)(>|\])\s*$", text):
        text += f"{opened[1]}/{opened[2]}{opened[3]}\n\n"
    elif text.endswith("<|start|>assistant"):  # the harmony format, whose thinking is a channel
        text += "<|channel|>final<|message|>"
    return text + cue
