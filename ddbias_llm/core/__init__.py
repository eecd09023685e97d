"""The method, on arrays. Nothing here knows of text, transformers or files."""

from ddbias_llm.core.learner import Learner, Output
from ddbias_llm.core.two_passes import DDbias, Prediction

__all__ = ["DDbias", "Learner", "Output", "Prediction"]
