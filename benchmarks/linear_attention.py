"""Time a training step of the linear transformer in Gram form, and as the paper writes it.

python -m benchmarks.linear_attention
"""

import timeit
from typing import Annotated

import torch
from typer import Option

from ddbias_llm.cli.running import new_app, run
from synthetic.generators import DIMENSIONS
from synthetic.linear import LinearTransformer, gram_of, literal_forward
from synthetic.training import REDRAW_EVERY, linear_loss

app = new_app()


@app.command(help="Time one training step of linear attention in both forms.")
def main(
    examples: Annotated[int, Option(min=1)] = 200,
    layers: Annotated[int, Option(min=1)] = 3,
    batch: Annotated[int, Option(min=1)] = 2000,
) -> None:
    torch.manual_seed(0)
    model = LinearTransformer(*0.05 * torch.randn(2, layers, DIMENSIONS + 1, DIMENSIONS + 1))
    adam = torch.optim.Adam(model.parameters())
    x, y = torch.randn(batch, examples, DIMENSIONS), torch.randn(batch, examples)
    query, label = torch.randn(batch, 1, DIMENSIONS), torch.randn(batch, 1)
    gram = gram_of(x, y)

    def step(loss: torch.Tensor) -> None:
        adam.zero_grad()
        loss.backward()
        adam.step()

    forming, fast, literal = (
        1000 * min(timeit.repeat(work, number=1, repeat=5))
        for work in (
            lambda: gram_of(x, y),
            lambda: step(linear_loss(model, gram, query, label)),
            lambda: step(((literal_forward(model, x, y, query[:, 0]) - label[:, 0]) ** 2).mean()),
        )
    )
    print(f"n = {examples}, {layers} layers, batch {batch}, {torch.get_num_threads()} threads; best of five")
    print(f"literal form: {literal:.0f} ms a step")
    for steps in (REDRAW_EVERY, 1):
        total = fast + forming / steps
        print(f"Gram form, prompts drawn every {steps} step(s): {total:.1f} ms, {literal / total:.0f} times as fast")


if __name__ == "__main__":
    run(app)
