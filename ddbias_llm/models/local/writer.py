"""A local model that writes a reply, always with its likeliest token."""

from collections.abc import Generator, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from ddbias_llm.data.answers import AnswerSpace
from ddbias_llm.errors import InputError
from ddbias_llm.models.backend import Answers, Job
from ddbias_llm.models.local.encoding import TokenPrompts
from ddbias_llm.models.local.forward import input_device
from ddbias_llm.models.local.numbers import Tokens
from ddbias_llm.models.prompts.wording import Wording
from ddbias_llm.models.replying import Reading, ReplySettings, current_log, read_reply

if TYPE_CHECKING:
    from ddbias_llm.models.local.model import LocalModel

BATCH_TEXTS = 8
# In place of what a model's folder prefers. A penalty would count the padding, so a reply would depend on its batch.
GREEDY = {
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "return_dict_in_generate": False,
}


class LocalWriter:
    def __init__(self, local: "LocalModel", wording: Wording, scale: AnswerSpace, replies: ReplySettings) -> None:
        self._local, self._reader = local, scale.reader(replies.pattern)
        self._tokens = replies.tokens_within(local.window)
        self.prompts = TokenPrompts(local.tokenizer, wording, local.window - self._tokens)
        self._opening = wording.open_thinking(local.tokenizer)
        ends = [*np.ravel(local.model.generation_config.eos_token_id), local.tokenizer.eos_token_id]
        self._ends = sorted({int(token) for token in ends if token is not None})

    def ask(self, jobs: Sequence[Job], *, features: bool, batch_size: int | None) -> Generator[Answers]:
        self._local.refresh()
        size = (batch_size or BATCH_TEXTS) if self._local.packed_reach else 1  # the others may ignore padding's mask
        for number, job in enumerate(jobs):
            waiting: dict[int, Tokens] = {}
            for index, query in enumerate(job.queries):
                if reading := current_log.get().recall(self._key(prompt := self.prompts.fitted(job.context, query))):
                    yield Answers.of_one(number, index, reading)
                else:
                    waiting[index] = prompt
            by_length = sorted(waiting, key=lambda index: len(waiting[index]))
            for batch in (by_length[start : start + size] for start in range(0, len(by_length), size)):
                for index, reading in zip(batch, self._in_memory([waiting[index] for index in batch]), strict=True):
                    yield Answers.of_one(number, index, current_log.get().record(self._key(waiting[index]), reading))

    def _key(self, prompt: Tokens) -> str:
        return ascii([self._local.model.name_or_path, self._tokens, self._reader, prompt])

    def _in_memory(self, prompts: list[Tokens]) -> list[Reading]:
        """In halves, if the device cannot hold them all."""
        try:
            return self._write(prompts)
        except torch.OutOfMemoryError as error:
            if len(prompts) == 1:
                raise InputError(
                    "The device ran out of memory on a single text; use dtype='bfloat16' (--dtype), lower "
                    "max_reply_tokens (--max-reply-tokens), or shorten the texts."
                ) from error
        torch.cuda.empty_cache()
        return self._in_memory(prompts[: len(prompts) // 2]) + self._in_memory(prompts[len(prompts) // 2 :])

    def _write(self, prompts: list[Tokens]) -> list[Reading]:
        model, tokenizer, width = self._local.model, self._local.tokenizer, max(map(len, prompts))
        self._local.check_tokens(map(max, prompts))
        pad, device = next(iter(self._ends), 0), input_device(model)
        with self._local.inference():
            written = model.generate(
                torch.tensor([(pad,) * (width - len(prompt)) + prompt for prompt in prompts], device=device),
                attention_mask=(torch.arange(width, 0, -1) <= torch.tensor([[len(p)] for p in prompts]))
                .long()
                .to(device),
                max_new_tokens=self._tokens,
                eos_token_id=self._ends or None,
                pad_token_id=pad,
                **GREEDY,
            )
        readings, continues = [], not self.prompts.wording.chats_with(tokenizer)
        for tokens in written[:, width:].tolist():
            end = next((place for place, token in enumerate(tokens) if token in self._ends), len(tokens))
            text = tokenizer.decode(tokens[:end], clean_up_tokenization_spaces=False)  # thinking's marks included
            readings.append(read_reply(self._reader, self._opening + text, end == len(tokens), continues))
        return readings
