"""The method, on arrays. Nothing here knows of text, transformers or files."""

from ddbias_llm.core.ddbias import DDbias, Prediction
from ddbias_llm.core.learner import Learner, Output

__all__ = ["DDbias", "Learner", "Output", "Prediction"]
