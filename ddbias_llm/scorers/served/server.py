"""A server as a learner's back end."""

import re
from abc import abstractmethod
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import ClassVar, TypeVar

import numpy as np

from ddbias_llm.data.answers import AnswerSpace
from ddbias_llm.data.rows import MAX_PROMPT_TOKENS, Row
from ddbias_llm.data.thinking import Thinking, thinking_of
from ddbias_llm.learner import Array
from ddbias_llm.scorers.backend import (
    DEFAULT_REPLY_TOKENS,
    ROUNDING,
    Answers,
    Job,
    Questioner,
    Reading,
    ReplySettings,
    current_log,
    find_answer,
    no_answer,
    opening_answer,
    read_reply,
)
from ddbias_llm.scorers.prompts import Example, Messages, Prompts, Wording, thinking_in_chat
from ddbias_llm.scorers.served.api import (
    DEFAULT_WINDOW,
    Api,
    Numerals,
    Step,
    Written,
    spelled,
    split_url,
    steps_from_answer,
)
from ddbias_llm.scorers.served.client import Client, Filtered, Refused, TooLong
from ddbias_llm.scorers.served.llama_cpp import LlamaCpp
from ddbias_llm.scorers.served.model import ServedModel, describe
from ddbias_llm.scorers.served.openai_style import OpenAiStyle

# Finding out which API a server speaks, how long a prompt it takes, and whether it gives hidden states.

API_OF_ENDPOINT = {"/chat/completions": "chat", "/completions": "completions", "/completion": "llama.cpp"}
WRONG_API_STATUSES = (400, 404, 405, 422, 501)


class Connection:
    """`context` is how many tokens a prompt and its reply may have together, if that is known.

    One that `seeks_probabilities` turns to a chat where only that gives them, and finds them among tokens that differ
    from a reply's text. One that `knows_router` asks llama.cpp's router through llama.cpp's own interface. Older fits
    did not, and their first pass must stay what they learned to correct.
    """

    def __init__(
        self,
        served: ServedModel,
        needs_probabilities: bool,
        seeks_probabilities: bool = True,
        knows_router: bool = True,
    ) -> None:
        self.served, self.seeks_probabilities = served, seeks_probabilities
        self.api = _find_api(served, needs_probabilities, seeks_probabilities, knows_router)
        self.context = served.window or self.api.context
        self.window = served.window or min(self.context or DEFAULT_WINDOW, MAX_PROMPT_TOKENS)

    @cached_property
    def has_states(self) -> bool:
        """Finding out costs a request, as does each state."""
        try:
            return isinstance(self.api, LlamaCpp) and bool(self.api.hidden_state("1").size)
        except Refused:  # It was started without --embeddings.
            return False


def _find_api(served: ServedModel, needs_probabilities: bool, seeks_probabilities: bool, knows_router: bool) -> Api:
    """Completions suit probabilities best, since they can be continued. A chat suits a written reply."""
    client = Client(served, "model")
    named = served.api or API_OF_ENDPOINT.get(split_url(served.url)[1])
    if named in (None, "llama.cpp"):
        native = LlamaCpp(served, client)
        if named or (knows_router if native.is_router else native.context):
            return native
    api = OpenAiStyle(served, client, chat=named == "chat" if named else not needs_probabilities)
    try:
        written = api.try_out(needs_probabilities)
    except Refused as refusal:
        if named or refusal.status not in WRONG_API_STATUSES:
            raise
        api = OpenAiStyle(served, client, chat=not api.chat)
        try:
            api.try_out(needs_probabilities)
        except Refused as other:
            raise (refusal if other.status == 404 else other) from None
        return api
    if needs_probabilities and seeks_probabilities and not named and not written.has_probabilities:
        return _chat_with_probabilities(served, client) or api
    return api


def _chat_with_probabilities(served: ServedModel, client: Client) -> Api | None:
    """Ollama's completions take the request for probabilities and give none, while its chat gives them."""
    chat = OpenAiStyle(served, client, chat=True)
    with suppress(Refused):
        if chat.try_out(probabilities=True).has_probabilities:
            return chat
    return None


# Asking a server for each row's answer: by the probabilities of its tokens, or as a written reply.

Result = TypeVar("Result")

SPARE_TOKENS = 4  # for a word before the answer, or for the ".5" or "/10" after it
TURN_TOKENS = 8  # that a chat template adds to each message
SHORTEST_CUT = 20  # characters; a server that finds this too long objects to something else
LEAST_MASS = 0.02  # below it, the answers among the alternatives are strays
NO_PROBABILITIES = "The server gave no log-probabilities, so its written answer is used and numeric_mass is empty."
TRY_A_CHAT = " Some, such as Ollama, give them only with api='chat' (--server-api chat)."
OTHER_TOKENS = (
    "The server's log-probabilities did not spell a reply, so its written answer is used and numeric_mass is empty."
)

_QUALIFIED = re.compile(r"\s*[\d.]+ ?(/|out of|or) ?\d+")  # as in "3/10" and "3 or 4"
# A server does not tell its control tokens, so these are the spellings of the common chat templates.
_CONTROL = re.compile(
    r"<[|\uff5c][^\s<>]{1,40}>|<[^\s<>]{1,40}\|>|<</?SYS>>|\[/?(INST|SYSTEM_PROMPT|THINK|gMASK|\w{0,12}TOOL\w{0,12})\]"
    r"|</?(s|bos|eos|sop|pad|unk|think|(start|end)_of_\w{1,20}|tool_\w{1,20}|(extra_id|SPECIAL)_\d{1,4}|seed:\w{1,20})>"
)


class ServedQuestioner(Prompts):
    weighs: ClassVar[bool]  # whether it needs probabilities

    def __init__(self, server: Connection, wording: Wording, scale: AnswerSpace, replies: ReplySettings) -> None:
        self._server, self._api, self._scale, self._replies = server, server.api, scale, replies
        self._template = self._api.chat_template if isinstance(self._api, LlamaCpp) else ""
        self.prompts = self
        super().__init__(wording, self._room(), _CONTROL)
        self._reader = scale.reader(replies.pattern).with_thinking(self._thinking())

    def length(self, examples: Sequence[Example], query: Row) -> int:
        text = self.wording.plain(examples, query)
        around = TURN_TOKENS * (2 * len(examples) + 8) if self._api.chat or self.wording.cue else 1
        # No token is shorter than a byte, so most prompts fit without being counted.
        certain = len(text.encode()) + around
        return certain if certain <= self.room // 2 else self._api.count_tokens(text) + around

    def ask(self, jobs: Sequence[Job], *, features: bool, batch_size: int | None) -> Generator[Answers]:
        places = [(number, index) for number, job in enumerate(jobs) for index in range(len(job.queries))]
        has_states = features and self.weighs and self._server.has_states

        def answer(place: tuple[int, int]) -> Answers:
            number, index = place
            job = jobs[number]
            query = job.queries[index]
            reading, was_shortened = self._sending(job.context, query, self._read_unless_filtered)
            states: dict[str, Array] = {}
            if has_states:
                states["hidden"], shortened_for_state = self._sending(job.context, query, self._state)
                was_shortened |= shortened_for_state
            elif features and self.weighs:  # Without hidden states, the number is all that tells two texts apart.
                states["hidden"] = np.c_[reading.value]
            answers = Answers.of_one(number, index, reading, **states)
            return answers._replace(shortened=[query] if was_shortened else [])

        return self._api.client.each(answer, places)

    @abstractmethod
    def _room(self) -> int:
        """For a prompt, in tokens."""

    @abstractmethod
    def _prompt(self, examples: Sequence[Example], row: Row) -> str | Messages: ...

    @abstractmethod
    def _read(self, prompt: str | Messages) -> Reading: ...

    def _thinking(self) -> Thinking:
        """Find how a reply to `_prompt` marks its thinking. A chat's server does not tell."""
        return Thinking() if self._api.chat else self.wording.plain_thinking(self._template)

    def _read_unless_filtered(self, prompt: str | Messages) -> Reading:
        try:
            return self._read(prompt)
        except Filtered as refusal:
            return Reading(remark=f"The server would not answer for a text: {refusal.said}")

    def _state(self, prompt: str | Messages) -> Array:
        assert isinstance(self._api, LlamaCpp) and isinstance(prompt, str)
        return self._api.hidden_state(prompt)[None]

    def _sending(
        self, examples: Sequence[Example], query: Row, send: Callable[[str | Messages], Result]
    ) -> tuple[Result, bool]:
        """Send a prompt, and return the result and whether the query was shortened.

        The query is cut to the window as we count it, and further for as long as the server finds it too long.
        """
        row = self.as_text(query)
        if shortened := self.length(examples, row) > self.room:
            row = self.shorten(examples, query)
        while True:
            try:
                return send(self._prompt(examples, row)), shortened
            except TooLong:
                if (length := max(map(len, row)) * 2 // 3) < SHORTEST_CUT:
                    raise
                row = tuple(value[:length] for value in row)
                shortened = True


class Weigher(ServedQuestioner):
    """The expected answer, from the alternatives at the place where the server writes its own."""

    weighs = True
    _thinks = False  # once that has been seen, a short reply is not tried first

    def _room(self) -> int:
        self._numerals = Numerals(self._scale)
        self._tokens = self._numerals.longest + SPARE_TOKENS
        return self._server.window - self._tokens - 1

    def _prompt(self, examples: Sequence[Example], row: Row) -> str | Messages:
        if self._api.chat:
            return [{"role": "system", "content": self._scale.rule}, *self.wording.messages(examples, row, "")[:-1]]
        if self.wording.cue and isinstance(self._api, LlamaCpp):
            apply_template = partial(self._api.apply_template, enable_thinking=False)
            return self.wording.cued(examples, row, apply_template, thinking_of(self._template))
        return self.wording.plain(examples, row)

    def _read(self, prompt: str | Messages) -> Reading:
        if not self._thinks:
            written = self._api.write(prompt, self._tokens, True)
            reading = self._next_word(prompt, written)
            if reading is None and self._shows_enough(prompt, written):
                reading = self._within(prompt, written)
            if reading and not (np.isnan(reading.value) and written.cut):
                return reading
            self._thinks = self._api.chat and not written.text[self._reader.thinking.spoken(written.text)].strip()
        written = self._api.write(prompt, self._whole_reply_tokens(prompt), True)
        return self._next_word(prompt, written) or self._within(prompt, written)

    def _shows_enough(self, prompt: str | Messages, written: Written) -> bool:
        """The first few tokens of a longer reply are enough only if they are an answer and nothing else."""
        if not written.cut or self._reader.opens_alone(written.text):
            return True
        ends_a_line = isinstance(prompt, str) and "\n" in written.text.lstrip()
        return ends_a_line and opening_answer(self._reader, written.text, written.cut) is not None

    def _whole_reply_tokens(self, prompt: str | Messages) -> int:
        most = self._replies.max_tokens or DEFAULT_REPLY_TOKENS
        if self._server.context:
            spent = self._api.count_tokens(prompt if isinstance(prompt, str) else ascii(prompt)) + TURN_TOKENS * 8
            most = min(most, self._server.context - spent)
        return max(most, self._tokens)

    def _next_word(self, prompt: str | Messages, written: Written) -> Reading | None:
        """As for a local model, the answer is a plain prompt's next word, unless next to no probability goes there."""
        if not isinstance(prompt, str) or self._reader.thinking.is_open:
            return None
        value, mass = self._numerals.read(written.steps, partial(self._follow, prompt))
        if (qualified := _QUALIFIED.match(written.text)) and not self._reader.find(qualified[0]):
            return no_answer(self._reader, cut=False)
        return Reading(value, mass) if mass >= LEAST_MASS else None

    def _follow(self, prompt: str, opening: str) -> Sequence[Step]:
        return self._api.write(prompt + opening, max(1, self._numerals.longest - len(opening)), True).steps

    def _within(self, prompt: str | Messages, written: Written) -> Reading:
        """Find the answer in the reply, and weigh the alternatives at its place."""
        text, continues = written.text, isinstance(prompt, str)
        if not (found := find_answer(self._reader, text, written.cut, continues)):
            return no_answer(self._reader, written.cut)
        if not written.has_probabilities:
            return Reading(found.value, remark=NO_PROBABILITIES + TRY_A_CHAT * continues)
        if not (self._server.seeks_probabilities or spelled(written.steps).rstrip().endswith(text.strip())):
            return Reading(found.value)
        if not (steps := steps_from_answer(written.steps, text, found)):
            return Reading(found.value, remark=OTHER_TOKENS)
        if isinstance(prompt, str):
            steps = steps_from_answer(self._with_alternatives(prompt, written.steps, len(steps)), text, found)
        if not (steps and steps[0].probabilities):
            return Reading(found.value, remark=NO_PROBABILITIES)
        if self._numerals.value(text[found.start : found.end]) == found.value:
            value, mass = self._numerals.read(steps, None)
            if mass >= LEAST_MASS:
                return Reading(value, mass)
        return Reading(found.value)

    def _with_alternatives(self, prompt: str, steps: Sequence[Step], from_end: int) -> list[Step]:
        """Ask again for each token of the answer that came without alternatives. It begins `from_end` steps back.

        With a draft model, llama.cpp is sure to give them only for the first token that it writes.
        """
        filled, start = list(steps), len(steps) - from_end
        for place in range(start, min(start + self._numerals.longest, len(steps))):
            if not steps[place].probabilities:
                again = self._api.write(prompt + spelled(steps[:place]), 1, True).steps
                filled[place] = Step(steps[place].token, again[0].probabilities if again else {})
        return filled


class Listener(ServedQuestioner):
    """The answer in a reply that the server writes as it likes."""

    weighs = False

    def _room(self) -> int:
        context = self._server.context
        self._tokens = self._replies.tokens_within(context)
        return min(self._server.window, context - self._tokens) if context else self._server.window

    def _prompt(self, examples: Sequence[Example], row: Row) -> str | Messages:
        messages = self.wording.messages(examples, row, self.wording.cue or "")[:-1]
        if self._api.chat:
            return messages
        if self.wording.cue and isinstance(self._api, LlamaCpp):
            return self._api.apply_template(messages)
        return self.wording.plain(examples, row)

    def _thinking(self) -> Thinking:
        if self.wording.cue and isinstance(self._api, LlamaCpp):
            return thinking_in_chat(self._template, self._api.apply_template)
        return super()._thinking()

    def _read_unless_filtered(self, prompt: str | Messages) -> Reading:
        key = ascii([describe(self._server.served), self._tokens, self._reader, prompt])
        log = current_log.get()
        return log.recall(key) or log.record(key, super()._read_unless_filtered(prompt))

    def _read(self, prompt: str | Messages) -> Reading:
        written = self._api.write(prompt, self._tokens, False)
        chats = self._api.chat or (self.wording.cue and isinstance(self._api, LlamaCpp))
        return read_reply(self._reader, written.text, written.cut, continues=not chats)


QUESTIONERS: dict[str, type[Weigher | Listener]] = {"probabilities": Weigher, "text": Listener}


class Server(Connection):
    rounding = ROUNDING["half"]
    precision = None

    def __init__(
        self, served: ServedModel, reply: str, seeks_probabilities: bool = True, knows_router: bool = True
    ) -> None:
        super().__init__(served, QUESTIONERS[reply].weighs, seeks_probabilities, knows_router)

    def questioner(self, wording: Wording, scale: AnswerSpace, replies: ReplySettings) -> Questioner:
        return QUESTIONERS[replies.kind](self, wording, scale, replies)
