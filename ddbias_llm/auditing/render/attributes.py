"""What the analyses offer as an audit's attributes, in the form that callers get: with words in place of findings."""

from dataclasses import asdict, dataclass
from typing import Any

import pandas as pd

from ddbias_llm.auditing.analyses.raters import RaterAgreement
from ddbias_llm.auditing.findings import Finding
from ddbias_llm.auditing.render.sentences import say
from ddbias_llm.auditing.render.wording import Wording


@dataclass(frozen=True)
class Drift:
    drifted: bool
    sentence: str

    def __str__(self) -> str:
        return self.sentence


@dataclass(frozen=True)
class Threshold:
    """Rows with a score of `value` or more pass. The `precision` and the `recall` are those on the labels."""

    value: float
    precision: float
    recall: float
    reached: bool  # whether those figures reach the aim
    sentence: str

    def __str__(self) -> str:
        return self.sentence


class Agreement(RaterAgreement):
    def sentence(self, places: int) -> str:
        """Say it in words, with so many decimal places."""
        return say(self.finding, Wording(places))


def worded(value: Any, wording: Wording) -> Any:
    """Replace each finding by its sentence. In a table, the column `finding` becomes the column `sentence`."""
    if isinstance(value, Finding):
        return say(value, wording)
    if isinstance(value, list):
        return [worded(item, wording) for item in value]
    if isinstance(value, RaterAgreement):
        return Agreement(**asdict(value))
    if isinstance(value, pd.DataFrame) and "finding" in value:
        sentences = value["finding"].map(lambda finding: say(finding, wording))
        return value.assign(sentence=sentences).drop(columns="finding")
    return value
