"""Whether a candidate is at most a margin worse than a baseline, from labels that come in a few at a time.

`pairing.py` finds the missing answers, `contrast.py` says which answers matter and which labels stand for them,
`estimate.py` estimates the difference, `boundary.py` allows for repeated looks, and `decision.py` puts them together.
"""

from ddbias_llm.core.comparison.contrast import Contrast
from ddbias_llm.core.comparison.decision import Decision, Trial

__all__ = ["Contrast", "Decision", "Trial"]
