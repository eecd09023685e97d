"""The paper's theory on synthetic transformers. `DDbiasPipeline` takes either transformer as its model."""

from synthetic.generators import Rows, World
from synthetic.linear import LinearTransformer
from synthetic.nonlinear import NonlinearTransformer
from synthetic.training import LinearSchedule, NonlinearSchedule, regression_prompts, train_linear, train_nonlinear

__all__ = [
    "LinearSchedule",
    "LinearTransformer",
    "NonlinearSchedule",
    "NonlinearTransformer",
    "Rows",
    "World",
    "regression_prompts",
    "train_linear",
    "train_nonlinear",
]
