"""A server as a learner's back end, and as an embedder."""

import re
from collections.abc import Generator, Sequence
from functools import cached_property, partial

import numpy as np

from ddbias_llm.core.learner import Array
from ddbias_llm.data.answers import AnswerSpace
from ddbias_llm.data.rows import Row
from ddbias_llm.models.backend import MAX_PROMPT_TOKENS, ROUNDING, Answers, Job
from ddbias_llm.models.prompts.fitting import Prompts
from ddbias_llm.models.prompts.wording import Example, Messages, Wording, awaiting_number
from ddbias_llm.models.served.apis import BYTES_PER_TOKEN, LlamaCpp, OpenAiStyle, connect
from ddbias_llm.models.served.client import Client, Refused
from ddbias_llm.models.served.model import ServedModel
from ddbias_llm.models.served.numerals import Numerals, Step
from ddbias_llm.progress import progress

PREAMBLE_TOKENS = 4  # that a chat model may spend on repeating the cue
TURN_TOKENS = 8  # that a chat template adds to each message
EMBEDDING_BATCH = 32

# A server does not tell its control tokens, so whatever is spelled like one is treated as one.
_CONTROL = re.compile(r"<[^\s<>\d][^\s<>]{0,40}>|\[/?[A-Z_]{3,24}\]")


class Server:
    rounding = ROUNDING["half"]

    def __init__(self, served: ServedModel) -> None:
        self.api = connect(served)
        self.window = min(self.api.window, MAX_PROMPT_TOKENS)

    @cached_property
    def has_states(self) -> bool:
        """Finding out costs a request, as does each state."""
        try:
            return isinstance(self.api, LlamaCpp) and bool(self.api.hidden_state("1").size)
        except Refused:  # it was started without --embeddings
            return False

    def questioner(self, wording: Wording, scale: AnswerSpace) -> "ServedQuestioner":
        return ServedQuestioner(self, wording, scale)


class ServedQuestioner(Prompts):
    def __init__(self, server: Server, wording: Wording, scale: AnswerSpace) -> None:
        self._server, self._api, self._numerals = server, server.api, Numerals(scale)
        self._tokens = self._numerals.longest + PREAMBLE_TOKENS * self._api.chat
        super().__init__(wording, server.window - self._tokens - 1, _CONTROL)
        self.prompts = self

    def length(self, examples: Sequence[Example], query: Row) -> int:
        text = self.wording.plain(examples, query)
        around = TURN_TOKENS * (2 * len(examples) + 8) if self._api.chat or self.wording.cue else 1
        # No token is shorter than a byte, so most prompts fit without being counted.
        certain = len(text.encode()) + around
        return certain if certain <= self.room // 2 else self._api.count_tokens(text) + around

    def ask(self, jobs: Sequence[Job], *, features: bool, batch_size: int | None) -> Generator[Answers]:
        places = [(number, index) for number, job in enumerate(jobs) for index in range(len(job.queries))]
        states = features and self._server.has_states

        def answer(place: tuple[int, int]) -> Answers:
            number, index = place
            prompt = self._prompt(jobs[number].context, jobs[number].queries[index])
            values, mass = np.array(self._read(prompt))[:, None]
            vector = values  # without hidden states, the number is all that tells two texts apart
            if states:
                assert isinstance(self._api, LlamaCpp) and isinstance(prompt, str)
                vector = self._api.hidden_state(prompt)
            return Answers(number, np.array([index]), values, mass, {"hidden": vector[None]} if features else {})

        return self._api.client.each(answer, places)

    def _prompt(self, examples: Sequence[Example], query: Row) -> str | Messages:
        row = self.as_text(query)
        if self.length(examples, row) > self.room:
            row = self.shorten(examples, query)
        if self._api.chat:
            scale = self._numerals.answers
            rule = f"Answer with one number from {scale.write(scale.low)} to {scale.write(scale.high)}, and no words."
            return [{"role": "system", "content": rule}, *self.wording.messages(examples, row, cue="")[:-1]]
        if self.wording.cue and isinstance(self._api, LlamaCpp):
            *asked, answer = self.wording.messages(examples, row, self.wording.cue)
            return awaiting_number(self._api.apply_template(asked), answer["content"])
        return self.wording.plain(examples, row)

    def _read(self, prompt: str | Messages) -> tuple[float, float]:
        written = self._api.write(prompt, self._tokens)
        if isinstance(prompt, str):
            return self._numerals.read(written, partial(self._follow, prompt))
        return self._numerals.read(self._after_preamble(written), None)

    def _follow(self, prompt: str, opening: str) -> list[Step]:
        return self._api.write(prompt + opening, max(1, self._numerals.longest - len(opening)))

    def _after_preamble(self, written: list[Step]) -> list[Step]:
        """A chat model may repeat the cue, or open bold type, before its number."""
        cue = (self.wording.cue or self.wording.pattern.strip().rpartition("\n")[2]).casefold()
        for start, step in enumerate(written):
            before = "".join(step.token for step in written[:start]).replace("*", "").strip().casefold()
            if cue.startswith(before) and step.token.strip() and self._numerals.leads_on(step.token):
                return written[start:]
        return written


class ServedEmbedder:
    def __init__(self, served: ServedModel) -> None:
        self._api = OpenAiStyle(served, Client(served, "DDBIAS_EMBEDDER_API_KEY"))

    def __call__(self, texts: Sequence[str]) -> Array:
        room = self._api.window
        cut = [text.encode()[: BYTES_PER_TOKEN * room].decode(errors="ignore") for text in texts]
        batches = [cut[start : start + EMBEDDING_BATCH] for start in range(0, len(cut), EMBEDDING_BATCH)]
        parts = self._api.client.each(self._api.embed, batches)
        return np.concatenate(list(progress("Embedding", iterable=parts, total=len(batches), unit="batch")))
