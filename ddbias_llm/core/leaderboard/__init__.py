"""Systems' mean labels, from a judge's scores on all their answers and labels on a few. `model.py` has the model."""

from ddbias_llm.core.leaderboard.answers import JudgedRows
from ddbias_llm.core.leaderboard.model import LabelModel

__all__ = ["JudgedRows", "LabelModel"]
