"""The loss: on the very reading that the pipeline takes, through the same forward passes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ddbias_llm.data.answers import AnswerSpace
from ddbias_llm.models.local.encoding import Request
from ddbias_llm.models.local.model import LocalModel
from ddbias_llm.models.local.numbers import NumberTrie, Reading

ERROR_UNITS_PER_SCALE = 6  # so that the squared error weighs alike on every scale


class Objective(torch.nn.Module):
    """A module, so that one call is one forward pass to the distributed wrapper, however many packs it takes."""

    def __init__(self, local: LocalModel, trie: NumberTrie) -> None:
        super().__init__()
        self.model = local.model
        self._local, self._trie = local, trie

    def forward(self, requests: Sequence[Request], targets: Tensor) -> Tensor:
        whole = [Request((), request.prefix + request.body) for request in requests]  # checkpointing drops caches
        losses = [
            reading_loss(self._trie.read(scored.log_probabilities), targets.cpu()[scored.indices], self._trie.scale)
            for scored in self._local.run(whole, self._trie)
        ]
        return torch.cat(losses).mean().float()


def reading_loss(reading: Reading, targets: Tensor, scale: AnswerSpace) -> Tensor:
    """Cross-entropy on the two numbers around each target, plus the squared error of the expected value."""
    numbers = torch.tensor(scale.numbers, dtype=torch.float64)
    above = torch.searchsorted(numbers, targets).clamp(1, len(numbers) - 1)
    nearness = (targets - numbers[above - 1]) / (numbers[above] - numbers[above - 1])
    log_probability = (reading.shares * reading.mass[:, None]).log().gather(1, torch.stack([above - 1, above], 1))
    cross_entropy = -(log_probability * torch.stack([1 - nearness, nearness], 1)).sum(1)
    return cross_entropy + ((reading.values - targets) * ERROR_UNITS_PER_SCALE / (scale.high - scale.low)) ** 2
