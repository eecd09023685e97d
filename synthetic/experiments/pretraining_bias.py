"""Theorem 1: the loss's gradient differs between trained and constructed weights, in proportion to r_j."""

from collections.abc import Iterator
from itertools import product

import pandas as pd
import torch
from matplotlib.figure import Figure
from torch import Tensor

from synthetic.figures import COLOURS, MARKERS, panels, with_legend
from synthetic.generators import CONTEXT, DIMENSIONS, Distribution, Linear, Rows, World
from synthetic.lab import TEST_QUERIES, Lab, Record, Trial
from synthetic.linear import LinearTransformer, constructed, gram_of


def gradients(model: LinearTransformer, context: Rows, queries: Rows) -> Tensor:
    """dL/dG^j of the paper's equation 86, [layers, features, d + 1, d + 1].

    G^j is the product of S's last row and T's column j: a layer adds Σ_j x_j ⟨Gram matrix, G^j⟩ to a query's label.
    """
    x, y, query, label = (torch.as_tensor(part).to(model.value) for part in (*context[:2], *queries[:2]))
    nudge = x.new_zeros(len(model.value), DIMENSIONS, DIMENSIONS + 1, DIMENSIONS + 1, requires_grad=True)
    query = torch.nn.functional.pad(query, (0, 1))
    for own, (gram, update) in zip(nudge, model.layers(gram_of(x, y)), strict=True):
        added = query[..., :-1] @ torch.einsum("bst,jst->bj", gram, own)[..., None]
        query = query @ update.mT + torch.nn.functional.pad(added, (DIMENSIONS, 0))
    return torch.autograd.grad(((query[..., -1] + label) ** 2).mean(), nudge)[0].cpu()


def study(lab: Lab, seed: int, layers: int, case: tuple[Distribution, float]) -> Iterator[Record]:
    world = World(seed, strength=case[1], distribution=case[0])
    trial = Trial(world, 5 * lab.preset.prompts)
    assert isinstance(trial.function, Linear)
    context, queries = trial.rows(CONTEXT, confounding=1), trial.rows(TEST_QUERIES, confounding=1)
    models = lab.linear(world, layers)[0], constructed(trial.function.weights, layers)
    trained, unbiased = (gradients(model, context, queries) for model in models)
    divergence = torch.linalg.matrix_norm(trained - unbiased)
    about = {"seed": seed, "distribution": world.distribution, "strength": world.strength, "layers": layers}
    for layer, feature in product(range(layers), range(DIMENSIONS)):
        where = {"layer": layer + 1, "feature": feature + 1, "r_j": world.r[feature]}
        yield {**about, **where, "divergence": float(divergence[layer, feature])}


def run(lab: Lab) -> pd.DataFrame:
    return lab.run(study, product(range(lab.preset.seeds), (1, 3), [("isotropic", 0.0), *lab.preset.linear_cases]))


def summary(records: pd.DataFrame) -> pd.DataFrame:
    isotropic = records.query("distribution == 'isotropic'")
    table = isotropic.pivot_table("divergence", ["layers", "layer"], "strength")
    table["rank correlation with r_j"] = isotropic.groupby(["layers", "layer"]).apply(
        lambda own: own["divergence"].corr(own["r_j"], method="spearman")
    )
    return table


def plot(records: pd.DataFrame) -> Figure:
    groups = records.query("distribution == 'isotropic'").groupby(["layers", "layer"])
    figure, grid = panels("Theorem 1: gradient divergence of each feature, a point for each seed and strength", 1, 4)
    for axes, ((layers, layer), own) in zip(grid[0], groups, strict=True):
        for index, (feature, points) in enumerate(own.groupby("feature")):
            style = {"color": COLOURS[index], "marker": MARKERS[index], "s": 14}
            axes.scatter(points["r_j"], points["divergence"], label=f"feature {feature}", **style)
        axes.set(title=f"layer {layer} of {layers}", xlabel="$r_j$", ylabel="divergence", yscale="log")
    return with_legend(figure)
