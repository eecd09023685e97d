"""The linear-attention transformer, in Gram form.

A layer maps the prompt M, with a column for each example, to M + (1/n) S M C (MᵀTM), where C masks the query. That is
A M with A = I + S G T and G = M C Mᵀ / n. So only the small matrix G need be carried, and a layer maps it to A G Aᵀ.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from ddbias_llm.learner import Array, Inputs, Output
from synthetic.generators import check_dimensions


class LinearTransformer(torch.nn.Module):
    """`value` holds each layer's S and `key_query` its T: [layers, d + 1, d + 1], or with a batch axis after layers.

    Examples
    --------
    These weights take one step of gradient descent, which finds the line through a single example.

    >>> import numpy as np
    >>> import torch
    >>> from synthetic import LinearTransformer
    >>> value, key_query = torch.tensor([[[0.0, 0], [0, 1]]]), torch.tensor([[[-1.0, 0], [0, 0]]])
    >>> x, y, query = np.array([[[1.0]]]), np.array([[2.0]]), np.array([[[3.0]]])
    >>> LinearTransformer(value, key_query).learn(x, y, query).values.tolist()
    [[6.0]]
    """

    def __init__(self, value: Tensor, key_query: Tensor) -> None:
        super().__init__()
        self.value, self.key_query = torch.nn.Parameter(value), torch.nn.Parameter(key_query)

    def layers(self, gram: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each layer's G and A, [batch, d + 1, d + 1]."""
        identity = torch.eye(gram.shape[-1], dtype=gram.dtype, device=gram.device)
        for index, (value, key_query) in enumerate(zip(self.value, self.key_query, strict=True)):
            update = identity + (gram @ value.mT).mT @ key_query  # G is symmetric, and this order is one product
            yield gram, update
            if index + 1 < len(self.value):
                gram = update @ gram @ update.mT

    def forward(self, gram: Tensor) -> Tensor:
        """The weights [batch, d] by which the context makes the model multiply a query."""
        *earlier, last = (update for _, update in self.layers(gram))
        row = last[:, -1]
        for update in reversed(earlier):
            row = (row[..., None] * update).sum(1)
        return -row[:, :-1]

    @torch.no_grad()
    def learn(self, inputs: Inputs, labels: Array, queries: Inputs, /) -> Output:
        """The model as a `Learner`."""
        check_dimensions(queries, self.value.shape[-1] - 1)
        x, y, query = (torch.as_tensor(part).to(self.value) for part in (inputs, labels, queries))
        return Output((query @ self(gram_of(x, y))[..., None])[..., 0].cpu().numpy(), {"hidden": queries})


def gram_of(x: Tensor, y: Tensor) -> Tensor:
    rows = torch.cat([x, y[..., None]], -1)
    return rows.mT @ rows / max(rows.shape[1], 1)


def literal_forward(model: LinearTransformer, x: Tensor, y: Tensor, query: Tensor) -> Tensor:
    """The paper's formula as written, for one query [batch, d]. It is the reference for tests and timings."""
    n = x.shape[1]
    prompt = torch.cat([torch.cat([x, query[:, None]], 1), torch.nn.functional.pad(y, (0, 1))[..., None]], -1).mT
    mask = torch.diag((torch.arange(n + 1) < n).to(x))
    for value, key_query in zip(model.value, model.key_query, strict=True):
        prompt = prompt + value @ prompt @ mask @ (prompt.mT @ key_query @ prompt) / n
    return -prompt[:, -1, -1]


def constructed(weights: Array, layers: int = 1) -> LinearTransformer:
    """Lemma 1's unbiased model, in float64. It holds each prompt's true `weights` [batch, d], so it is a yardstick."""
    batch, d = weights.shape
    value = torch.zeros(layers, batch, d + 1, d + 1, dtype=torch.float64)
    value[..., -1, :-1] = torch.as_tensor(weights)
    key_query = -0.5 * torch.diag(torch.tensor([1.0] * d + [0.0], dtype=torch.float64))
    return LinearTransformer(value, key_query.repeat(layers, 1, 1))
