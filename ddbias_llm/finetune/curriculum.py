"""What each step of training shows: a batch of rows, and its share of the episodes."""

import math

import numpy as np
import torch
from datasets import Dataset

from ddbias_llm.core.learner import Array
from ddbias_llm.finetune.episodes import Episodes
from ddbias_llm.finetune.objective import Lesson
from ddbias_llm.finetune.options import TrainingOptions
from ddbias_llm.lm.encoding import Encoder
from ddbias_llm.lm.learner import RESIDUAL_CODES, residual_shares, residual_wording
from ddbias_llm.lm.local import LocalModel
from ddbias_llm.lm.settings import Resolved

UNSCORED_EXAMPLES = 3  # at the start of an episode, where its rule cannot yet be known


class Curriculum:
    """The same for every run with the same seed, however a step's rows are shared out."""

    def __init__(
        self, local: LocalModel, rows: Dataset, prompt: Resolved, options: TrainingOptions, processes: int
    ) -> None:
        wording, scale, label_range = prompt
        self._local, self._rows, self._options = local, rows, options
        self.encoder = Encoder(local.tokenizer, wording, scale, local.window)
        labels = np.array(rows["label"][:])
        self._targets = torch.tensor(np.interp(labels, label_range, (scale.low, scale.high)))
        self._batches = _batches(len(rows), processes, options)
        self.steps = len(self._batches)
        if options.episodes:
            barred = np.array(rows["barred"][:]) if "barred" in rows.column_names else None
            self._episodes = Episodes(rows["row"][:], labels, self._meanings, barred)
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
        """Each example is a query behind those before it."""
        chosen, residuals = self._episodes.draw(np.random.default_rng([self._options.seed, number]))
        codes = RESIDUAL_CODES.high * residual_shares(residuals[None])[0]
        examples = [
            (tuple(row), RESIDUAL_CODES.write(code)) for row, code in zip(self._rows[chosen]["row"], codes, strict=True)
        ]
        contexts = self._coder.contexts(examples)  # long texts take several, and the first has every so-many-th
        shown, codes = contexts[0], codes[:: len(contexts)]
        first = min(UNSCORED_EXAMPLES, len(shown) - 1)
        requests = [self._coder.requests(shown[:count], [shown[count][0]])[0] for count in range(first, len(shown))]
        return Lesson(requests, torch.tensor(codes[first:]), self._coder.trie, weight, nested=True)

    def _meanings(self, words: list[str]) -> Array:
        table = self._local.model.get_input_embeddings().weight.detach()
        spelled = self._local.tokenizer([f" {word}" for word in words], add_special_tokens=False)["input_ids"]
        return torch.stack([table[tokens].float().mean(0) for tokens in spelled]).cpu().numpy()


def _batches(count: int, processes: int, options: TrainingOptions) -> np.ndarray:
    """Row indices [steps, processes, accumulated batches, batch size]. The next epoch fills up the last step."""
    shape = (processes, options.gradient_accumulation, options.batch_size)
    needed = math.ceil(count * options.epochs / math.prod(shape)) * math.prod(shape)
    rng = np.random.default_rng(options.seed)
    order = np.concatenate([rng.permutation(count) for _ in range(math.ceil(needed / count))])
    return order[:needed].reshape(-1, *shape)
