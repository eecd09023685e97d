"""Whether a candidate is at most a margin worse than a baseline, from labels that come in a few at a time.

`contrast.py` says which answers matter, `estimate.py` estimates the difference from their labels, `boundary.py` allows
for the repeated looks, and `decision.py` puts them together.
"""

from ddbias_llm.core.comparison.contrast import Contrast
from ddbias_llm.core.comparison.decision import Decision, Trial

__all__ = ["Contrast", "Decision", "Trial"]
