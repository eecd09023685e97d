"""What each step of training shows: a batch of rows, and its share of the episodes."""

import math

import numpy as np
import torch
from datasets import Dataset

from ddbias_llm.finetune.episodes import Episodes
from ddbias_llm.finetune.objective import Lesson
from ddbias_llm.finetune.options import TrainingOptions
from ddbias_llm.lm.encoding import Encoder
from ddbias_llm.lm.learner import RESIDUAL_CODES, residual_shares, residual_wording
from ddbias_llm.lm.local import LocalModel
from ddbias_llm.lm.settings import Resolved


class Curriculum:
    """The same for every run with the same seed, however a step's rows are shared out."""

    def __init__(
        self, local: LocalModel, rows: Dataset, prompt: Resolved, options: TrainingOptions, processes: int
    ) -> None:
        wording, scale, label_range = prompt
        self._rows, self._options = rows, options
        self.encoder = Encoder(local.tokenizer, wording, scale, local.window)
        labels = np.array(rows["label"][:])
        self._targets = torch.tensor(np.interp(labels, label_range, (scale.low, scale.high)))
        self._batches = _batches(len(rows), processes, options)
        self.steps = len(self._batches)
        if options.episodes:
            barred = np.array(rows["barred"][:]) if "barred" in rows.column_names else None
            self._episodes = Episodes(rows["row"][:], barred)
            self._coder = Encoder(local.tokenizer, residual_wording(wording.fields), RESIDUAL_CODES, local.window)

    def lessons(self, step: int, process: int) -> list[list[Lesson]]:
        """For each of the batches that this process accumulates."""
        _, processes, accumulated, _ = self._batches.shape
        count = self._options.episodes
        due = range(step * count // self.steps, (step + 1) * count // self.steps)
        result = []
        for index, batch in enumerate(self._batches[step, process]):
            requests = self.encoder.requests([], [tuple(row) for row in self._rows[batch]["row"]])
            own = due[process * accumulated + index :: processes * accumulated]
            episodes = [self._episode(number, processes * accumulated / len(due)) for number in own]
            result.append([Lesson(requests, self._targets[batch], self.encoder.trie), *episodes])
        return result

    def _episode(self, number: int, weight: float) -> Lesson:
        """Each example whose residual can be known is a query behind those before it."""
        episode = self._episodes.draw(np.random.default_rng([self._options.seed, number]))
        codes = RESIDUAL_CODES.high * residual_shares(episode.residuals[None])[0]
        rows = map(tuple, self._rows[episode.rows]["row"])
        contexts = self._coder.contexts(list(zip(rows, map(RESIDUAL_CODES.write, codes), strict=True)))
        # Long texts take several contexts, of which the first has every so-many-th example.
        shown, codes, knowable = contexts[0], codes[:: len(contexts)], episode.knowable[:: len(contexts)]
        scored = np.flatnonzero(knowable) if knowable.any() else np.array([0])
        requests = [self._coder.requests(shown[:index], [shown[index][0]])[0] for index in scored]
        return Lesson(requests, torch.tensor(codes[scored]), self._coder.trie, weight, nested=True)


def _batches(count: int, processes: int, options: TrainingOptions) -> np.ndarray:
    """Row indices [steps, processes, accumulated batches, batch size]. The next epoch fills up the last step."""
    shape = (processes, options.gradient_accumulation, options.batch_size)
    needed = math.ceil(count * options.epochs / math.prod(shape)) * math.prod(shape)
    rng = np.random.default_rng(options.seed)
    order = np.concatenate([rng.permutation(count) for _ in range(math.ceil(needed / count))])
    return order[:needed].reshape(-1, *shape)
