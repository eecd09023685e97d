"""What an estimator of the systems' figures gives the ranking. Single answers have one, and matches another."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ddbias_llm.auditing.findings import Finding
from ddbias_llm.auditing.labelling.sampler import Queue
from ddbias_llm.core.learner import Array, Indices


@dataclass(frozen=True, kw_only=True)
class Standings:
    """Arrays have an entry for each of the sheet's systems, and figures are in the units in which they are shown."""

    draws: Array  # [draws, systems], from the posterior; NaN for a system of which nothing is known
    estimates: Array | None = None  # where they are not the means of the draws
    judge: Array  # the figures by the judge alone
    leagues: Indices  # Systems with different codes have never been compared, and are not ranked together.
    # The sheet's unlabelled rows, by the width of the interval that each would narrow when its turn comes.
    queue: Queue
    columns: Mapping[str, Array] = field(default_factory=dict)  # further ones for the table of means
    attributes: Mapping[str, Any] = field(default_factory=dict)  # further ones for the audit
    notes: Sequence[Finding] = ()
