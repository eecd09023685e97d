"""A small softmax transformer for in-context regression."""

from typing import Literal

import torch
from torch import Tensor, nn

from ddbias_llm.learner import Array, Inputs, Output
from synthetic.generators import check_dimensions

Activation = Literal["relu", "elu"]

HEADS = 4
PROMPTS_AT_ONCE = 256


class Block(nn.Module):
    def __init__(self, width: int, activation: Activation) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.query, self.key_value, self.out = (
            nn.Linear(width, width),
            nn.Linear(width, 2 * width),
            nn.Linear(width, width),
        )
        bend = {"relu": nn.ReLU, "elu": nn.ELU}[activation]()
        self.mlp = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 2 * width), bend, nn.Linear(2 * width, width))
        # Attention starts out on similar tokens, which shortens the plateau before a model learns in context.
        with torch.no_grad():
            self.key_value.weight[:width] = self.query.weight.mul_(2)

    def forward(self, tokens: Tensor, n: int) -> Tensor:
        """Every token [batch, n + m, width] attends to the n examples alone, so queries do not see each other."""
        normed = self.norm(tokens)
        parts = self.query(normed), *self.key_value(normed[:, :n]).chunk(2, -1)
        query, key, value = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in parts)
        attended = nn.functional.scaled_dot_product_attention(query, key, value)
        tokens = tokens + self.out(attended.transpose(1, 2).flatten(2))
        return tokens + self.mlp(tokens)


class NonlinearTransformer(nn.Module):
    """A token is (x, y, 0) for an example and (x, 0, 1) for a query. Labels are divided by `unit` on the way in.

    Examples
    --------
    >>> import numpy as np
    >>> from synthetic import NonlinearTransformer
    >>> model = NonlinearTransformer(dimensions=5, layers=1, activation="relu", width=16, unit=1.0)
    >>> model.learn(np.ones((1, 20, 5)), np.ones((1, 20)), np.ones((1, 3, 5))).values.shape
    (1, 3)
    """

    def __init__(self, dimensions: int, layers: int, activation: Activation, width: int, unit: float) -> None:
        super().__init__()
        self.unit = unit
        self.embed, self.read = nn.Linear(dimensions + 2, width), nn.Linear(width, 1)
        self.blocks = nn.ModuleList(Block(width, activation) for _ in range(layers))

    def forward(self, x: Tensor, y: Tensor, queries: Tensor) -> Tensor:
        pad, n = nn.functional.pad, x.shape[1]
        examples = pad(torch.cat([x, y[..., None] / self.unit], -1), (0, 1))
        tokens = self.embed(torch.cat([examples, pad(pad(queries, (0, 1)), (0, 1), value=1)], 1))
        for block in self.blocks:
            tokens = block(tokens, n)
        return self.read(tokens[:, n:])[..., 0] * self.unit

    @torch.no_grad()
    def learn(self, inputs: Inputs, labels: Array, queries: Inputs, /) -> Output:
        """The model as a `Learner`."""
        check_dimensions(queries, self.embed.in_features - 2)
        parts = (
            torch.as_tensor(part).to(self.read.weight).split(PROMPTS_AT_ONCE) for part in (inputs, labels, queries)
        )
        return Output(torch.cat([self(*part) for part in zip(*parts, strict=True)]).cpu().numpy(), {"hidden": queries})
