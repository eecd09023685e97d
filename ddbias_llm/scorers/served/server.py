"""A server as a back end.

`Server` finds out which API it speaks, how long a prompt it takes, and whether it gives hidden states. The two
questioners read each row's answer from the probabilities of its tokens, or from a reply that it writes freely.
"""

import re
from abc import abstractmethod
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import TypeVar

import numpy as np

from ddbias_llm.data.answers import AnswerSpace
from ddbias_llm.data.chats import Messages
from ddbias_llm.data.rows import MAX_PROMPT_TOKENS, Row
from ddbias_llm.data.thinking import Thinking, thinking_of
from ddbias_llm.learner import Array
from ddbias_llm.scorers.backend import (
    DEFAULT_REPLY_TOKENS,
    ROUNDING,
    AnswerBatch,
    Job,
    Questioner,
    Reading,
    ReplySettings,
    find_answer,
    no_answer,
    opening_answer,
    read_reply,
)
from ddbias_llm.scorers.prompts import Example, Prompts, WholeChat, Wording, thinking_in_chat
from ddbias_llm.scorers.served.api import (
    DEFAULT_WINDOW,
    AnswerWeigher,
    Api,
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

Result = TypeVar("Result")

API_OF_ENDPOINT = {"/chat/completions": "chat", "/completions": "completions", "/completion": "llama.cpp"}
WRONG_API_STATUSES = (400, 404, 405, 422, 501)

SPARE_TOKENS = 4  # for a word before the answer, or for the ".5" or "/10" after it
TURN_TOKENS = 8  # A chat template adds about so many to each message.
SPARE_TURNS = 8  # The room of so many messages is kept for the query's own turns and a template's system prompt.
SHORTEST_CUT = 20  # A server that finds a text of so few characters too long objects to something else.
LEAST_MASS = 0.02  # Below this probability, the answers among the alternatives are strays.

NO_PROBABILITIES = "The server gave no log-probabilities, so its written answer is used and numeric_mass is empty."
TRY_A_CHAT = " Some, such as Ollama, give them only with api='chat' (--server-api chat)."
OTHER_TOKENS = (
    "The server's log-probabilities did not spell a reply, so its written answer is used and numeric_mass is empty."
)

_QUALIFIED_NUMBER = re.compile(r"\s*[\d.]+ ?(/|out of|or) ?\d+")  # as in "3/10" and "3 or 4"
# A server does not tell its control tokens, so these are the spellings of the common chat templates.
_CONTROL = re.compile(
    r"<[|\uff5c][^\s<>]{1,40}>|<[^\s<>]{1,40}\|>|<</?SYS>>|\[/?(INST|SYSTEM_PROMPT|THINK|gMASK|\w{0,12}TOOL\w{0,12})\]"
    r"|</?(s|bos|eos|sop|pad|unk|think|(start|end)_of_\w{1,20}|tool_\w{1,20}|(extra_id|SPECIAL)_\d{1,4}|seed:\w{1,20})>"
)


class Server:
    """A `Backend` behind HTTP, for one kind of `reply`.

    Two settings are saved with a fit, since its first pass must stay the one that it learned to correct. With
    `seeks_probabilities`, a chat is used where only that gives probabilities, and they are found among tokens that
    differ from a reply's text. With `knows_router`, llama.cpp's router is asked through llama.cpp's own interface.
    """

    rounding = ROUNDING["half"]
    precision = None
    remarks = ()

    def __init__(
        self, served: ServedModel, reply: str, seeks_probabilities: bool = True, knows_router: bool = True
    ) -> None:
        self.served, self.seeks_probabilities = served, seeks_probabilities
        self._needs_probabilities = reply == "probabilities"
        self.api = _find_api(served, self._needs_probabilities, seeks_probabilities, knows_router)
        self.context = served.window or self.api.context  # for a prompt and its reply together, if it is known
        self.window = served.window or min(self.context or DEFAULT_WINDOW, MAX_PROMPT_TOKENS)

    @cached_property
    def has_states(self) -> bool:
        """Whether it gives hidden states. Finding that out costs a request, as does each state."""
        try:
            return isinstance(self.api, LlamaCpp) and bool(self.api.hidden_state("1").size)
        except Refused:  # It was started without --embeddings.
            return False

    @cached_property
    def chat_api(self) -> Api:
        """The API for a chat that the user wrote. Plain completions take none, so it goes to the same server's chat."""
        if self.api.chat or isinstance(self.api, LlamaCpp):
            return self.api
        chat = OpenAiStyle(self.served, self.api.client, chat=True)
        chat.try_out(self._needs_probabilities)
        return chat

    def questioner(self, wording: Wording, scale: AnswerSpace, replies: ReplySettings) -> Questioner:
        kind = ServedReplyQuestioner if replies.kind == "text" else ServedProbabilityQuestioner
        return kind(self, wording, scale, replies)


class ServedQuestioner(Prompts):
    """Sends one prompt for each query, several at a time. A prompt may have `room` tokens."""

    def __init__(self, server: Server, wording: Wording, scale: AnswerSpace, replies: ReplySettings, room: int) -> None:
        super().__init__(wording, room, _CONTROL)
        self.prompts = self
        self._server, self._scale, self._replies = server, scale, replies
        self._api = server.chat_api if isinstance(wording, WholeChat) else server.api
        self._template = self._api.chat_template if isinstance(self._api, LlamaCpp) else ""
        # A chat goes through the server's chat template, which only llama.cpp lets a client apply.
        self._templater = self._api if wording.is_chat and isinstance(self._api, LlamaCpp) else None
        self._reader = scale.reader(replies.pattern).with_thinking(self._thinking())

    def length(self, examples: Sequence[Example], query: Row) -> int:
        text = self.wording.plain(examples, query)
        added = TURN_TOKENS * (2 * len(examples) + SPARE_TURNS) if self._api.chat or self.wording.is_chat else 1
        # No token is shorter than a byte, so most prompts are known to fit without a request that counts them.
        at_most = len(text.encode()) + added
        return at_most if at_most <= self.room // 2 else self._api.count_tokens(text) + added

    def ask(self, jobs: Sequence[Job], *, features: bool, batch_size: int | None) -> Generator[AnswerBatch]:
        places = [(number, index) for number, job in enumerate(jobs) for index in range(len(job.queries))]
        wants_states = features and self._replies.kind == "probabilities"
        has_states = wants_states and self._server.has_states

        def answer(place: tuple[int, int]) -> AnswerBatch:
            number, index = place
            examples, query = jobs[number].context, jobs[number].queries[index]
            reading, was_shortened = self._sending(examples, query, self._read_unless_filtered)
            states: dict[str, Array] = {}
            if has_states:
                states["hidden"], shortened_for_state = self._sending(examples, query, self._state)
                was_shortened |= shortened_for_state
            elif wants_states:  # Without hidden states, the number is all that tells two texts apart.
                states["hidden"] = np.array([[reading.value]])
            return AnswerBatch.of_one(number, index, reading, states, [query] if was_shortened else [])

        return self._api.client.each(answer, places)

    @abstractmethod
    def _prompt(self, examples: Sequence[Example], row: Row) -> str | Messages:
        """Make the prompt in the form that the server's API takes."""

    @abstractmethod
    def _read(self, prompt: str | Messages) -> Reading:
        """Send a prompt, and read the answer."""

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

        The query is cut to fit the `room`, and then by a third for as long as the server finds it too long.
        """
        row = self.as_text(query)
        if shortened := self.length(examples, row) > self.room:
            row = self.shorten(examples, query)
        length = max(map(len, row))
        while True:
            try:
                return send(self._prompt(examples, row)), shortened
            except TooLong:
                if (length := length * 2 // 3) < SHORTEST_CUT:
                    raise
                row = tuple(self.wording.cut(value, length) for value in row)
                shortened = True


class ServedProbabilityQuestioner(ServedQuestioner):
    """Reads the expected answer from the alternatives at the place where the server writes its own.

    It asks for a few tokens first, and for a whole reply only if those do not settle the answer.
    """

    def __init__(self, server: Server, wording: Wording, scale: AnswerSpace, replies: ReplySettings) -> None:
        self._weigher = AnswerWeigher(scale)
        self._few_tokens = self._weigher.longest + SPARE_TOKENS
        self._model_thinks = False  # Once it has been seen to think, a few tokens are not tried first.
        super().__init__(server, wording, scale, replies, room=server.window - self._few_tokens - 1)

    def _prompt(self, examples: Sequence[Example], row: Row) -> str | Messages:
        if self._api.chat:
            listing = "" if self.wording.header else self._scale.listing  # A header has it already.
            return self.wording.sent(examples, row, listing + self._scale.rule)
        if self._templater:
            apply_template = partial(self._templater.apply_template, enable_thinking=False)
            return self.wording.cued(examples, row, apply_template, thinking_of(self._template))
        return self.wording.plain(examples, row)

    def _read(self, prompt: str | Messages) -> Reading:
        if not self._model_thinks:
            written = self._api.write(prompt, self._few_tokens, probabilities=True)
            reading = self._read_next_word(prompt, written)
            if reading is None and self._shows_enough(prompt, written):
                reading = self._read_within(prompt, written)
            if reading and not (np.isnan(reading.value) and written.cut):
                return reading
            spoken = written.text[self._reader.thinking.spoken(written.text)]
            self._model_thinks = self._api.chat and not spoken.strip()
        written = self._api.write(prompt, self._whole_reply_tokens(prompt), probabilities=True)
        return self._read_next_word(prompt, written) or self._read_within(prompt, written)

    def _shows_enough(self, prompt: str | Messages, written: Written) -> bool:
        """Tell whether a few tokens settle the answer. Of a longer reply, they must be an answer and nothing else."""
        if not written.cut or self._reader.opens_alone(written.text):
            return True
        ends_a_line = isinstance(prompt, str) and "\n" in written.text.lstrip()
        return ends_a_line and opening_answer(self._reader, written.text, written.cut) is not None

    def _whole_reply_tokens(self, prompt: str | Messages) -> int:
        """Return how many tokens a whole reply may take behind this prompt."""
        most = self._replies.max_tokens or DEFAULT_REPLY_TOKENS
        if self._server.context:
            spent = (
                self._api.count_tokens(prompt if isinstance(prompt, str) else ascii(prompt)) + TURN_TOKENS * SPARE_TURNS
            )
            most = min(most, self._server.context - spent)
        return max(most, self._few_tokens)

    def _read_next_word(self, prompt: str | Messages, written: Written) -> Reading | None:
        """Read the answer as the next word after a plain prompt, as for a local model.

        Return None for a chat, and where next to no probability goes to an answer.
        """
        if not isinstance(prompt, str) or self._reader.thinking.is_open:
            return None
        reading = self._weigher.read(written.steps, partial(self._follow, prompt))
        if (qualified := _QUALIFIED_NUMBER.match(written.text)) and not self._reader.find(qualified[0]):
            return no_answer(self._reader, cut=False)
        return reading if reading.mass >= LEAST_MASS else None

    def _follow(self, prompt: str, opening: str) -> Sequence[Step]:
        """Have the server go on from an opening of the answer that it did not write itself."""
        tokens = max(1, self._weigher.longest - len(opening))
        return self._api.write(prompt + opening, tokens, probabilities=True).steps

    def _read_within(self, prompt: str | Messages, written: Written) -> Reading:
        """Find the answer in the reply, and weigh the alternatives at its place."""
        text, continues = written.text, isinstance(prompt, str)
        if not (found := find_answer(self._reader, text, written.cut, continues)):
            return no_answer(self._reader, written.cut)
        if not written.has_probabilities:
            return Reading(found.value, remark=NO_PROBABILITIES + TRY_A_CHAT if continues else NO_PROBABILITIES)
        if not (self._server.seeks_probabilities or spelled(written.steps).rstrip().endswith(text.strip())):
            return Reading(found.value)
        if not (steps := steps_from_answer(written.steps, text, found)):
            return Reading(found.value, remark=OTHER_TOKENS)
        if isinstance(prompt, str):
            steps = steps_from_answer(self._with_alternatives(prompt, written.steps, len(steps)), text, found)
        if not (steps and steps[0].probabilities):
            return Reading(found.value, remark=NO_PROBABILITIES)
        if self._weigher.value(text[found.start : found.end]) == found.value:
            reading = self._weigher.read(steps, follow=None)
            if reading.mass >= LEAST_MASS:
                return reading
        return Reading(found.value)

    def _with_alternatives(self, prompt: str, steps: Sequence[Step], from_end: int) -> list[Step]:
        """Ask again for each token of the answer that came without alternatives. It begins `from_end` steps back.

        With a draft model, llama.cpp is sure to give them only for the first token that it writes.
        """
        filled, start = list(steps), len(steps) - from_end
        for place in range(start, min(start + self._weigher.longest, len(steps))):
            if not steps[place].probabilities:
                again = self._api.write(prompt + spelled(steps[:place]), 1, probabilities=True).steps
                filled[place] = Step(steps[place].token, again[0].probabilities if again else {})
        return filled


class ServedReplyQuestioner(ServedQuestioner):
    """Reads the answer in a reply that the server writes as it likes."""

    def __init__(self, server: Server, wording: Wording, scale: AnswerSpace, replies: ReplySettings) -> None:
        self._reply_tokens = replies.tokens_within(server.context)
        room = min(server.window, server.context - self._reply_tokens) if server.context else server.window
        super().__init__(server, wording, scale, replies, room)

    def _prompt(self, examples: Sequence[Example], row: Row) -> str | Messages:
        if self._api.chat:
            return self.wording.sent(examples, row)
        if self._templater:
            return self.wording.opened(examples, row, self._templater.apply_template)
        return self.wording.plain(examples, row)

    def _thinking(self) -> Thinking:
        if self._templater:
            return thinking_in_chat(self._template, self._templater.apply_template)
        return super()._thinking()

    def _read_unless_filtered(self, prompt: str | Messages) -> Reading:
        key = ascii([describe(self._server.served), self._reply_tokens, self._reader, prompt])
        log = self._replies.log
        return log.recall(key) or log.record(key, super()._read_unless_filtered(prompt))

    def _read(self, prompt: str | Messages) -> Reading:
        written = self._api.write(prompt, self._reply_tokens, probabilities=False)
        is_chat = self._api.chat or self._templater is not None
        return read_reply(self._reader, written.text, written.cut, continues=not is_chat)


def _find_api(served: ServedModel, needs_probabilities: bool, seeks_probabilities: bool, knows_router: bool) -> Api:
    """Return the API that the user or the URL names, or else the best one that the server answers through.

    llama.cpp's own comes first. After it, completions suit probabilities best, since they can be continued, and a
    chat suits a written reply.
    """
    client = Client(served, "model")
    named = served.api or API_OF_ENDPOINT.get(split_url(served.url)[1])
    if named in (None, "llama.cpp"):
        native = LlamaCpp(served, client)
        if named or (knows_router if native.is_router else native.context):
            return native
    is_chat = named == "chat" if named else not needs_probabilities
    api = OpenAiStyle(served, client, is_chat)
    try:
        written = api.try_out(needs_probabilities)
    except Refused as refusal:
        if named or refusal.status not in WRONG_API_STATUSES:
            raise
        api = OpenAiStyle(served, client, not is_chat)
        try:
            api.try_out(needs_probabilities)
        except Refused as other:
            raise (refusal if other.status == 404 else other) from None
        return api
    if needs_probabilities and seeks_probabilities and not named and not written.has_probabilities:
        return _chat_with_probabilities(served, client) or api
    return api


def _chat_with_probabilities(served: ServedModel, client: Client) -> Api | None:
    """Return the server's chat if it gives probabilities, as Ollama's does although its completions give none."""
    chat = OpenAiStyle(served, client, chat=True)
    with suppress(Refused):
        if chat.try_out(probabilities=True).has_probabilities:
            return chat
    return None
