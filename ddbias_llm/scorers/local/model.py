"""A causal LM in this process, as a learner's back end."""

from collections.abc import Generator, Iterator, Sequence

import numpy as np
import torch

from ddbias_llm.data.answers import AnswerSpace
from ddbias_llm.errors import InputError
from ddbias_llm.scorers.backend import Answers, Job, Questioner, Reading, ReplySettings, current_log, read_reply
from ddbias_llm.scorers.local.forward import input_device, named_views
from ddbias_llm.scorers.local.runner import Runner, is_out_of_memory, release_memory
from ddbias_llm.scorers.local.tokens import Encoder, TokenPrompts, Tokens
from ddbias_llm.scorers.prompts import Wording

# A local model's expected answer, from the probabilities of its next tokens.

SMALL_JOB_QUERIES = 64  # Such jobs, as neighbourhoods make, have too few packs to share out, and are mapped whole.


class LocalWeigher:
    def __init__(self, runner: Runner, prompts: Encoder) -> None:
        self._runner, self.prompts = runner, prompts

    def ask(self, jobs: Sequence[Job], *, features: bool, batch_size: int | None) -> Generator[Answers]:
        small_jobs: list[Iterator[Answers]] = []
        self._runner.refresh()
        with self._runner.inference():
            for number, job in enumerate(jobs):
                stream = self._answer(number, job, features, batch_size)
                if len(job.queries) <= SMALL_JOB_QUERIES:
                    small_jobs.append(stream)
                else:
                    yield from stream
            for answers in self._runner.map(list, small_jobs):
                yield from answers

    def _answer(self, number: int, job: Job, features: bool, batch_size: int | None) -> Iterator[Answers]:
        trie = self.prompts.trie
        requests = self.prompts.requests(job.context, job.queries)
        for scored in self._runner.run(requests, trie, batch_size=batch_size, features=features):
            reading = trie.read(scored.log_probabilities)
            states = {} if scored.features is None else named_views(scored.features, self._runner.config.hidden_size)
            shortened = [job.queries[index] for index in scored.indices if requests[index].shortened]
            values, mass = reading.values.numpy(), reading.mass.numpy()
            yield Answers(number, np.array(scored.indices), values, mass, states, shortened=shortened)


# A local model that writes a reply, always with its likeliest token.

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
    def __init__(self, local: Runner, wording: Wording, scale: AnswerSpace, replies: ReplySettings) -> None:
        self._local = local
        self._reader = scale.reader(replies.pattern).with_thinking(wording.thinking(local.tokenizer))
        self._tokens = replies.tokens_within(local.window)
        self.prompts = TokenPrompts(local.tokenizer, wording, local.window - self._tokens, local.bos_before_chats)
        ends = [*np.ravel(local.model.generation_config.eos_token_id), local.tokenizer.eos_token_id]
        self._ends = sorted({int(token) for token in ends if token is not None})

    def ask(self, jobs: Sequence[Job], *, features: bool, batch_size: int | None) -> Generator[Answers]:
        self._local.refresh()
        size = (batch_size or BATCH_TEXTS) if self._local.packed_reach else 1  # the others may ignore padding's mask
        for number, job in enumerate(jobs):
            fitted = [self.prompts.fitted(job.context, query) for query in job.queries]
            for index, reading in self._readings([prompt for prompt, _ in fitted], size):
                _, was_shortened = fitted[index]
                shortened = [job.queries[index]] if was_shortened else []
                yield Answers.of_one(number, index, reading)._replace(shortened=shortened)

    def _readings(self, prompts: list[Tokens], batch_size: int) -> Iterator[tuple[int, Reading]]:
        """Give each prompt's position and its reading: first those in the log, and then the others by length."""
        log, waiting = current_log.get(), []
        for index, prompt in enumerate(prompts):
            if reading := log.recall(self._key(prompt)):
                yield index, reading
            else:
                waiting.append(index)
        waiting.sort(key=lambda index: len(prompts[index]))
        for start in range(0, len(waiting), batch_size):
            batch = waiting[start : start + batch_size]
            for index, reading in zip(batch, self._in_memory([prompts[index] for index in batch]), strict=True):
                yield index, log.record(self._key(prompts[index]), reading)

    def _key(self, prompt: Tokens) -> str:
        return ascii([self._local.model.name_or_path, self._tokens, self._reader, prompt])

    def _in_memory(self, prompts: list[Tokens]) -> list[Reading]:
        """In halves, if the device cannot hold them all."""
        try:
            return self._write(prompts)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            if len(prompts) == 1:
                raise InputError(
                    "The device ran out of memory on a single text; use dtype='bfloat16' (--dtype), lower "
                    "max_reply_tokens (--max-reply-tokens), or shorten the texts."
                ) from error
        release_memory()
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
            readings.append(read_reply(self._reader, text, end == len(tokens), continues))
        return readings


class LocalModel(Runner):
    has_states = True

    def questioner(self, wording: Wording, scale: AnswerSpace, replies: ReplySettings) -> Questioner:
        if replies.kind == "text":
            return LocalWriter(self, wording, scale, replies)
        return LocalWeigher(self, Encoder(self.tokenizer, wording, scale, self.window, self.bos_before_chats))
