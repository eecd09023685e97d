"""How a model is asked for its number.

`PromptSettings` are the user's arguments, or those that fine-tuning recorded in a model's folder. They resolve to a
scale and a `Wording`, which turns rows into the text of a prompt or into a chat. `Prompts` fits rows into a model's
window. Users' values are only ever pasted in, and stay text. Without a template or an instruction the wording is
`Whole`: each row is a prompt that the user wrote, and nothing in it is changed.
"""

import json
import math
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from datetime import date
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ddbias_llm.data import chats
from ddbias_llm.data.answers import AnswerSpace, Choices, Classes, Scale, check_range
from ddbias_llm.data.chats import Messages
from ddbias_llm.data.replies import ReplyReader
from ddbias_llm.data.rows import Row
from ddbias_llm.data.thinking import Thinking, thinking_of
from ddbias_llm.errors import InputError, require
from ddbias_llm.learner import Array

Example = tuple[Row, str]  # a row and the number that follows it

DEFAULT_SCALE = (1, 5)
YES_OR_NO = (0, 1)  # Labels with only these values are verdicts, whose scale is no guess.
RECORD = "ddbias_prompt.json"  # the file in which fine-tuning records the settings
RECORD_FORMAT = 4  # Format 2 adds `choices`, 3 whole prompts, and 4 `classes`. A record has the earliest that holds it.
# This instruction stands for the request that suits the answers, such as "Rate this text from 1 to 5."
USUAL_REQUEST = "{the usual request?}"
# Examples leave the rest of the window to the query, so that no query's context depends on the other queries.
EXAMPLE_SHARE = 0.75
PLACEHOLDER = "\ue000"  # This private-use character stands in for a text, to find the text's place in a prompt.

_NUMERIC_SETTINGS = ("scale", "step", "label_range", "choices")
_BRACES = re.compile(r"\{\{|\}\}|\{([^\W\d][\w .-]*)\}|[{}]")  # an escaped brace, a field, or a stray brace
_SURROGATE = re.compile("[\ud800-\udfff]")  # Bytes in another encoding become these on the command line.
# Some chat templates print today's date, which would make predictions drift from day to day.
_TODAY = re.compile(r"""strftime_now\((['"])(.*?)\1\)""")
_FIXED_DAY = date(2025, 1, 1)


class UnusablePrompt(InputError):
    """A model cannot take one whole prompt. A back end knows the `row` only by its text, so a scorer names it."""

    def __init__(self, fault: str, row: Row = (), name: str = "one of the rows") -> None:
        super().__init__(f"The prompt in {name} {fault}")
        self.fault, self.row = fault, row


@dataclass(frozen=True)
class PromptSettings:
    """The arguments of an estimator that decide the prompt and the answers, under the same names."""

    template: str | None = None
    instruction: str | None = None
    scale: tuple[float, float] | None = None
    step: float | None = None
    label_range: tuple[float, float] | None = None
    choices: Any = None
    classes: Any = None

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> "PromptSettings":
        """Pick the settings from an estimator's arguments, which have either a scale or classes."""
        return cls(**{name: arguments.get(name) for name in vars(cls())})

    def arguments(self) -> dict[str, Any]:
        """Return the settings as the arguments of a pipeline or, if they have classes, of a classifier."""
        if self.classes is not None:
            return {"template": self.template, "instruction": self.instruction, "classes": self.classes}
        return {name: value for name, value in asdict(self).items() if name != "classes"}

    @classmethod
    def recorded(cls, model: Any, revision: str | None = None) -> "PromptSettings":
        """Read the settings that a model's folder or Hub repository records. They are empty if it has no `RECORD`."""
        path = find_file(os.fspath(model), RECORD, revision) if isinstance(model, str | os.PathLike) else None
        if path is None:
            return cls()
        try:
            record = json.loads(path.read_text(encoding="utf-8-sig"))
            if record.pop("format") <= RECORD_FORMAT:
                return cls(**record)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"{path} is damaged ({error}); restore or remove it.") from error
        raise InputError(f"{path} was written by a newer ddbias-llm; upgrade to use this model.")

    def as_record(self) -> str:
        """Return the text of a `RECORD` with these settings."""
        earliest = 3 if self.takes_whole_prompts else 1 if self.choices is None else 2
        earliest = earliest if self.classes is None else 4
        return json.dumps({"format": earliest, **self.as_dict()}, indent=2) + "\n"

    def as_dict(self) -> dict[str, Any]:
        """Return the settings in the form that records, and the digests of unfinished training runs, depend on."""
        return {name: value for name, value in self.arguments().items() if name != "choices" or value is not None}

    def over(self, defaults: "PromptSettings") -> "PromptSettings":
        """Return these settings, with the wording and the answers each taken from `defaults` if they are not given."""
        settings = self
        if self.takes_whole_prompts:
            settings = replace(settings, template=defaults.template, instruction=defaults.instruction)
        if self.scale is None and self.choices is None and self.classes is None:
            unset = [name for name in (*_NUMERIC_SETTINGS, "classes") if getattr(self, name) is None]
            settings = replace(settings, **{name: getattr(defaults, name) for name in unset})
        return settings

    @property
    def takes_whole_prompts(self) -> bool:
        """Whether each row is itself the prompt, as it is with no template and no instruction."""
        return self.template is None and self.instruction is None

    @property
    def fields(self) -> tuple[str, ...]:
        """The names of the fields that a row must have."""
        return Wording.of(self.template, self.instruction, Scale.of(DEFAULT_SCALE)).fields

    @property
    def states_range(self) -> bool:
        """Whether the user stated the range of the labels, which is otherwise guessed."""
        return any(given is not None for given in (self.scale, self.choices, self.label_range, self.classes))

    @property
    def limits(self) -> tuple[float, float] | None:
        """The `label_range`, if it has an infinite end. Answers and scores are then in the labels' own units."""
        if self.label_range is None:
            return None
        low, high = check_range("label_range", self.label_range, may_be_open=True)
        return None if math.isfinite(high - low) else (low, high)

    @property
    def words(self) -> list[str]:
        """The words that a score or a label may be."""
        if self.classes is None:
            return list(self.choices or ())
        return [word for word, _ in self.resolve().scale.reader().words]

    @property
    def label_reader(self) -> ReplyReader:
        """The reader of labels, which knows their range and the words that stand for them."""
        if not self.states_range:
            return ReplyReader()
        prompt = self.resolve()
        if self.classes is not None:
            return prompt.scale.reader()
        words = [(word, float(prompt.in_label_units(np.array(value)))) for word, value in prompt.scale.reader().words]
        return ReplyReader(*prompt.bounds, words)

    def resolve(self, labels: Array | None = None) -> "ResolvedPrompt":
        """Check the settings and fill in their defaults. A scale that is not given is guessed from the `labels`."""
        scale: AnswerSpace
        if self.classes is not None:
            if given := [name for name in _NUMERIC_SETTINGS if getattr(self, name) is not None]:
                raise InputError(f"classes have no order, so they take no {given[0]}; give one or the other.")
            scale = Classes.of(self.classes)
        elif self.choices is None:
            scale = Scale.of(self._guess_scale(labels)[0] if self.scale is None else self.scale, self.step)
        elif self.scale is None and self.step is None:
            scale = Choices.of(self.choices)
        else:
            raise InputError("choices take the place of scale and step; give one or the other.")
        ends = (scale.low, scale.high)
        if self.limits:
            if self.choices is not None:
                raise InputError("choices are spread over the label_range, so both of its ends must be finite.")
            return GuessedPrompt(Wording.of(self.template, self.instruction, scale), scale, ends, self.limits)
        label_range = ends if self.label_range is None else check_range("label_range", self.label_range)
        is_yes_or_no = labels is not None and np.isin(labels, YES_OR_NO).all()
        kind = ResolvedPrompt if self.states_range or is_yes_or_no else GuessedPrompt
        return kind(Wording.of(self.template, self.instruction, scale), scale, label_range)

    def guess_remark(self, labels: Array | None = None) -> str:
        """Say which scale `resolve` takes where none was given, and why. The text is empty if one was given."""
        if self.scale is not None or self.choices is not None or self.classes is not None:
            return ""
        (low, high), origin = self._guess_scale(labels)
        return f"No scale was given, so it is {low:.12g} to {high:.12g}, {origin}. Set scale to be sure."

    @property
    def order_remark(self) -> str:
        """Say which order was assumed for a list of three or more `choices`. For any other answers it is empty."""
        if self.choices is None or isinstance(self.choices, Mapping):
            return ""
        words = [word for word, _ in Choices.of(self.choices).values]
        if len(words) < 3:
            return ""
        return (
            f"The choices count 0 to {len(words) - 1} in the order given, {' < '.join(words)}. If they have no order, "
            "give them as classes (--classes). If they have, giving each its value ends this message."
        )

    def _guess_scale(self, labels: Array | None) -> tuple[tuple[float, float], str]:
        """Return the ends of the scale, and in words where they came from."""
        if self.limits:
            known = [*filter(math.isfinite, self.limits), *(DEFAULT_SCALE if labels is None else labels)]
            low, high = math.floor(min(known)), math.ceil(max(known))
            return (low, max(high, low + 1)), "by default" if labels is None else "from the labels"
        if self.label_range is not None:
            return check_range("label_range", self.label_range), "from label_range"
        if labels is None:
            return DEFAULT_SCALE, "by default"
        low, high = math.floor(labels.min()), math.ceil(labels.max())
        if low == high:
            raise InputError(f"All labels are {low}, so they do not reveal the scale; set scale (--scale).")
        return (low, high), "from the labels"


class ResolvedPrompt(NamedTuple):
    """A wording, the answers that the model may give, and the labels' range onto which those are mapped."""

    wording: "Wording"
    scale: AnswerSpace
    label_range: tuple[float, float]
    limits: tuple[float, float] | None = None  # a stated range with an infinite end; `label_range` is then the scale's

    @property
    def open_ended(self) -> bool:
        """Whether labels and scores may lie beyond the ends of the scale."""
        return False

    @property
    def bounds(self) -> tuple[float, float]:
        """The least and the greatest value that a label can have."""
        return self.limits or ((-math.inf, math.inf) if self.open_ended else self.label_range)

    def score_reader(self, pattern: str | None) -> ReplyReader:
        """Make the reader of a judge's scores, which may hold a choice's value in place of its word."""
        reader = replace(self.scale.reader(pattern), numerals=True)
        # On a scale from 0 to 1, "80%" means 0.8, and a reader for any scale would take it for 80.
        reads_shares = (self.scale.low, self.scale.high) == YES_OR_NO and not self.limits
        return reader.on_any_scale() if self.open_ended and not reads_shares else reader

    def in_label_units(self, scores: Array) -> Array:
        """Map numbers linearly from the scale onto the labels' range. They may lie beyond its ends."""
        low, high = self.label_range
        return low + (scores - self.scale.low) * ((high - low) / (self.scale.high - self.scale.low))

    def as_settings(self, given: PromptSettings) -> PromptSettings:
        """Return `given` with every default spelled out, since a later release may change the defaults."""
        instruction = escape(self.scale.request) if given.instruction == USUAL_REQUEST else given.instruction
        return replace(given, instruction=instruction, **self.scale.arguments())


class GuessedPrompt(ResolvedPrompt):
    """A prompt whose scale nobody stated. The guess gives the units, but its ends are no bounds."""

    @property
    def open_ended(self) -> bool:
        return True


@dataclass(frozen=True)
class Wording:
    """How a row becomes a prompt. `pattern` is repeated for each example, after a `header` that is given once.

    A template has no `cue`, and the number follows its pattern directly. An instruction has one, such as "Rating:".
    Its pattern is a request that the cue and the number answer, in the model's chat format if it has one.
    A list of classes opens the header, where a model computes it once for all rows.
    """

    pattern: str
    header: str = ""
    cue: str | None = None

    @classmethod
    def of(cls, template: str | None, instruction: str | None, answers: AnswerSpace) -> "Wording":
        """Make the wording of a template or an instruction. With neither, rows are whole prompts."""
        if template is None and instruction is None:
            return Whole()
        if template is not None and instruction is not None:
            raise InputError("Give either template or instruction, not both.")
        for name, text in (("template", template), ("instruction", instruction)):
            if text is not None and not (isinstance(text, str) and text.strip()):
                raise InputError(f"{name}={text!r} must be a text that is not empty.")
            if text and _SURROGATE.search(text):
                raise InputError(f"{name}={text!a:.80} has a broken character; give it in UTF-8.")
        if template is not None:
            if not parse(template)[1]:
                raise InputError(f"template={template!r} names no field; put {{text}} where the input belongs.")
            return cls(template.rstrip(" "), header=answers.listing if answers.is_described else "")
        assert instruction
        literals, names = parse(escape(answers.request) if instruction == USUAL_REQUEST else instruction)
        if names:
            return cls(instruction.strip(), header=answers.listing, cue=answers.cue)
        return cls("{text}", header=answers.listing + literals[0].strip() + "\n\n", cue=answers.cue)

    @cached_property
    def fields(self) -> tuple[str, ...]:
        """The names of the pattern's fields, each once, in the order of a row's values."""
        return tuple(dict.fromkeys(self._parts[1]))

    @property
    def slots(self) -> int:
        """How many times the pattern pastes in a value."""
        return len(self._parts[1])

    @cached_property
    def _parts(self) -> tuple[list[str], list[str]]:
        return parse(self.pattern)

    @property
    def is_chat(self) -> bool:
        """Whether the prompt is a chat, where the model takes one."""
        return bool(self.cue)

    def form(self, examples: Sequence[Example], query: Row) -> "Wording":
        """Return the wording that these rows take, which only whole prompts can change."""
        return self

    def cut(self, value: str, length: int) -> str:
        """Shorten a field to about so many characters."""
        return value[:length]

    def line_openings(self) -> list[str]:
        """List how the prompt's own lines begin. A line of a user's text that began so could pass for an example."""
        first, *rest = self._parts[0]
        lines = [*first.split("\n"), *(line for literal in rest for line in literal.split("\n")[1:]), self.cue or ""]
        return [line.strip() for line in lines if line.strip()]

    def render(self, tokenizer: Any, examples: Sequence[Example], query: Row) -> str:
        """Return the prompt up to the query's number, without the space that may lead the number."""
        if not self.chats_with(tokenizer):
            return self.plain(examples, query)
        thinking = thinking_of(tokenizer.get_chat_template())
        return self.cued(examples, query, partial(_chat, tokenizer, enable_thinking=False), thinking)

    def render_open(self, tokenizer: Any, examples: Sequence[Example], query: Row) -> str:
        """Return the prompt for a reply in the model's own words, with thinking if that is its habit."""
        if not self.chats_with(tokenizer):
            return self.plain(examples, query)
        return self.opened(examples, query, partial(_chat, tokenizer))

    def thinking(self, tokenizer: Any) -> Thinking:
        """Find how a reply to `render_open` marks its thinking."""
        if self.chats_with(tokenizer):
            return thinking_in_chat(tokenizer.get_chat_template(), partial(_chat, tokenizer))
        return self.plain_thinking(tokenizer.get_chat_template() if tokenizer.chat_template else "")

    def plain_thinking(self, template: str) -> Thinking:
        """Find how a reply to a `plain` prompt marks its thinking. A prompt that ends with the mark opens it."""
        marks = thinking_of(template)
        opener = marks.left_open(self.pattern)
        return marks.after(opener if not self.cue and self.pattern.rstrip().endswith(opener) else "")

    def chats_with(self, tokenizer: Any) -> bool:
        """Tell whether the prompt goes through this tokenizer's chat template."""
        return bool(self.is_chat and tokenizer.chat_template)

    def cued(
        self, examples: Sequence[Example], query: Row, apply_template: Callable[[Messages], str], thinking: Thinking
    ) -> str:
        """Return the chat as its template writes it, continued past any thinking up to the cue."""
        *asked, answer = self.messages(examples, query, self.cue or "")
        text = apply_template(asked)
        ending = text.rpartition(asked[-1]["content"].strip() or "\n\n")[2]
        return text + thinking.way_to_answer(ending) + answer["content"]

    def opened(self, examples: Sequence[Example], query: Row, apply_template: Callable[[Messages], str]) -> str:
        """Return the chat as its template writes it, up to where the model's reply begins."""
        return apply_template(self.sent(examples, query))

    def sent(self, examples: Sequence[Example], query: Row, rule: str = "") -> Messages:
        """Return the turns that a model is to answer. A `rule` asks for the answer alone, and replaces the cue."""
        system = [{"role": "system", "content": rule}] if rule else []
        return [*system, *self.messages(examples, query, "" if rule else self.cue or "")[:-1]]

    def plain(self, examples: Sequence[Example], query: Row) -> str:
        """Return the prompt up to the query's number, without a chat template."""
        ending = f"\n{self.cue}" if self.cue else ""
        return "\n\n".join(_join(request + ending, number) for request, number in self._turns(examples, query))

    def messages(self, examples: Sequence[Example], query: Row, cue: str) -> Messages:
        """Make a chat in which each answer is `cue` and a number, except the last, which is `cue` alone."""
        return [
            {"role": role, "content": content}
            for request, number in self._turns(examples, query)
            for role, content in (("user", request), ("assistant", _join(cue, number).lstrip()))
        ]

    def _turns(self, examples: Sequence[Example], query: Row) -> Iterator[tuple[str, str]]:
        """Give each example's request and number, and then the query's request with an empty number."""
        for index, (row, number) in enumerate([*examples, (query, "")]):
            header = self.header if index == 0 else ""
            yield header + self.fill(row), number

    def fill(self, row: Row) -> str:
        """Paste a row's values into the pattern."""
        values: Mapping[str, str] = dict(zip(self.fields, row, strict=True))
        literals, names = self._parts
        return literals[0] + "".join(values[name] + literal for name, literal in zip(names, literals[1:], strict=True))


@dataclass(frozen=True)
class Whole(Wording):
    """The wording of prompts that the user wrote whole. Strings stay as they are, and `WholeChat` takes the chats."""

    pattern: str = "{text}"

    def form(self, examples: Sequence[Example], query: Row) -> Wording:
        texts = [*query, *(text for (text,), _ in examples)]
        return WholeChat() if any(map(chats.is_chat, texts)) else Whole()

    def cut(self, value: str, length: int) -> str:
        """Cut out the middle, of each turn in a chat, since a prompt's end leads to the answer."""
        if chats.is_chat(value):
            return chats.packed([turn | {"content": self.cut(turn["content"], length)} for turn in chats.turns(value)])
        return value if len(value) <= length else value[: length // 2] + value[len(value) - (length + 1) // 2 :]

    def sent(self, examples: Sequence[Example], query: Row, rule: str = "") -> Messages:
        *asked, begun = self.messages(examples, query, "")
        if begun["content"]:
            fault = "ends with the assistant's turn, which a chat server cannot continue; end it with the user's."
            raise UnusablePrompt(fault, query)
        return asked

    def messages(self, examples: Sequence[Example], query: Row, cue: str) -> Messages:
        """Put the examples after the query's system turns. The last turn is what the assistant has begun to say."""
        system, conversation = _system_and_rest(query, "")
        shown = [turn for row, number in examples for turn in _system_and_rest(row, number)[1]]
        return [*system, *shown, *conversation]


@dataclass(frozen=True)
class WholeChat(Whole):
    """The wording of chats that the user wrote whole. One that ends with the assistant's turn is continued."""

    @property
    def is_chat(self) -> bool:
        return True

    def render(self, tokenizer: Any, examples: Sequence[Example], query: Row) -> str:
        with _templating(tokenizer, query):
            return super().render(tokenizer, examples, query)

    def render_open(self, tokenizer: Any, examples: Sequence[Example], query: Row) -> str:
        with _templating(tokenizer, query):
            return super().render_open(tokenizer, examples, query)

    def opened(self, examples: Sequence[Example], query: Row, apply_template: Callable[[Messages], str]) -> str:
        *asked, begun = self.messages(examples, query, "")
        return apply_template(asked) + begun["content"]


def _system_and_rest(row: Row, number: str) -> tuple[Messages, Messages]:
    """Split a whole prompt after its system turns, and end it with the assistant's turn that gives the number."""
    system, rest = chats.after_system(row[0])
    begun = rest.pop()["content"] if rest[-1]["role"] == "assistant" else ""
    return system, [*rest, {"role": "assistant", "content": _join(begun, number) if begun else number}]


@contextmanager
def _templating(tokenizer: Any, query: Row) -> Iterator[None]:
    """Refuse a chat for a model that has no chat template, or whose template objects to it."""
    from jinja2 import TemplateError

    if not tokenizer.chat_template:
        fault = "is a chat, but the model has no chat template; pass strings, or choose an instruction-tuned model."
        raise UnusablePrompt(fault, query)
    try:
        yield
    except TemplateError as error:
        fault = f"is a chat that the model's template refuses ({error}); change its turns, or pass it as a string."
        raise UnusablePrompt(fault, query) from error


class Contexts(NamedTuple):
    """Examples, dealt into lists that each fit a prompt."""

    dealt: list[list[Example]]
    shortened: Sequence[Row] = ()  # the rows that were too long even alone


class Prompts(ABC):
    """Fits rows into the prompts of one model. A back end supplies the count of tokens.

    A prompt may have `room` tokens, and `control` finds the spellings of the model's control tokens.
    """

    def __init__(self, wording: Wording, room: int, control: re.Pattern[str]) -> None:
        self.wording, self.room, self._control = wording, room, control
        # A run of spaces is tried once, from its start, and never given back, so the time is linear.
        openings = any_of(wording.line_openings()).pattern
        self._forged_line = re.compile(rf"(?<!\s)[^\S\r\n]*+[\r\n]\s*+(?={openings})")

    @abstractmethod
    def length(self, examples: Sequence[Example], query: Row) -> int:
        """Count the tokens of the whole prompt."""

    def contexts(self, examples: Sequence[Example]) -> Contexts:
        """Deal the examples into as few contexts as hold them all, and shorten any that is too long by itself."""
        if not examples:
            return Contexts([[]])
        blank = ("",) * len(self.wording.fields)
        empty = self.length([], blank)
        room = empty + int((self.room - empty) * EXAMPLE_SHARE)
        shown = [(self.as_text(row), number) for row, number in examples]
        if self.length(shown, blank) <= room:
            return Contexts([shown])
        shortened = []
        for index, (row, number) in enumerate(shown):
            if self.length([(row, number)], blank) > room:
                shortened.append(examples[index][0])
                shown[index] = self._cut([(blank, number)], row, room), number
        for count in range(2, len(shown)):
            dealt = [shown[start::count] for start in range(count)]
            if all(self.length(context, blank) <= room for context in dealt):
                return Contexts(dealt, shortened)
        return Contexts([[example] for example in shown], shortened)

    def as_text(self, row: Row) -> Row:
        """Break the spelling of control tokens with a space, and join lines that imitate the prompt's own.

        A whole prompt is the user's own structure, and stays as it is.
        """
        if isinstance(self.wording, Whole):
            return row
        texts = (chats.readable(value).strip() for value in row)
        values = (self._control.sub(lambda token: f"{token[0][0]} {token[0][1:]}", text) for text in texts)
        return tuple(self._forged_line.sub(" ", value.replace("\r\n", "\n")) for value in values)

    def shorten(self, examples: Sequence[Example], query: Row) -> Row:
        """Return a query that is too long `as_text`, and cut so that its prompt fits."""
        return self._cut(examples, self.as_text(query), self.room)

    def _cut(self, examples: Sequence[Example], row: Row, room: int) -> Row:
        """Cut the longest fields, by as little as makes the prompt fit."""
        fits, too_long = 0, max(map(len, row))
        while too_long - fits > 1:
            length = (fits + too_long) // 2
            if self.length(examples, tuple(self.wording.cut(value, length) for value in row)) <= room:
                fits = length
            else:
                too_long = length
        if not fits and isinstance(self.wording, Whole):
            raise UnusablePrompt(f"has too many turns for the model's {self.room} tokens; leave some out.", row)
        if not fits:
            raise InputError(
                f"The template or instruction leaves no room for the text in the model's {self.room} tokens; "
                "shorten it, or choose a model with a longer context."
            )
        return tuple(self.wording.cut(value, fits) for value in row)


def escape(text: str) -> str:
    """Double a text's braces, so that a pattern takes it literally."""
    return text.replace("{", "{{").replace("}", "}}")


def parse(pattern: str) -> tuple[list[str], list[str]]:
    """Split a pattern into its literal pieces and the field names between them.

    >>> parse("Q: {question} {{ok}}")
    (['Q: ', ' {ok}'], ['question'])
    """
    literals, names, position = [""], [], 0
    for match in _BRACES.finditer(pattern):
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


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Compile a pattern that matches the longest of these texts. With no texts it matches nothing."""
    return re.compile("|".join(map(re.escape, sorted(set(texts), key=len, reverse=True))) or "(?!)")


def find_file(name: str, filename: str, revision: str | None = None) -> Path | None:
    """Return the path of a file in a model's folder or Hub repository, or None if it has no such file."""
    if Path(name).is_dir():
        return path if (path := Path(name, filename)).is_file() else None
    require("huggingface_hub", "A model from the Hub")
    from huggingface_hub import hf_hub_download  # It is slow to import, and work without a model seldom needs it.

    try:
        return Path(hf_hub_download(name, filename, revision=revision))
    except (OSError, ValueError):  # If the fault is more than a missing file, loading the weights will report it.
        return None


def thinking_in_chat(template: str, apply_template: Callable[[Messages], str]) -> Thinking:
    """Return a chat template's marks of thinking, and whether a reply begins inside them."""
    ending = apply_template([{"role": "user", "content": PLACEHOLDER}]).rpartition(PLACEHOLDER)[2]
    return thinking_of(template).after(ending)


def _join(text: str, number: str) -> str:
    """Put the number after the text, with a space between them unless the text ends in one."""
    return text + number if not number or text[-1:].isspace() else f"{text} {number}"


def _chat(tokenizer: Any, messages: Messages, **options: Any) -> str:
    """Apply the tokenizer's chat template, with a fixed day in place of today's date."""
    template = _TODAY.sub(lambda call: repr(_FIXED_DAY.strftime(call[2])), tokenizer.get_chat_template())
    return tokenizer.apply_chat_template(
        messages, chat_template=template, tokenize=False, add_generation_prompt=True, **options
    )
