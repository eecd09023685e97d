"""A local model's expected answer, from the probabilities of its next tokens."""

from collections.abc import Generator, Iterator, Sequence

import numpy as np

from ddbias_llm.models.backend import Answers, Job
from ddbias_llm.models.local.encoding import Encoder
from ddbias_llm.models.local.forward import named_views
from ddbias_llm.models.local.runner import Runner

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
