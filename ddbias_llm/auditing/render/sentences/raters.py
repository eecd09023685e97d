"""The words for how the raters agree."""

from ddbias_llm.auditing.render.sentences.base import register
from ddbias_llm.auditing.render.wording import Wording


def _agreement(wording: Wording, rows: int, difference: float, floor: float) -> str:
    return (
        f"Two raters of one row differ by {wording.number(difference)} on average, in {rows:,} rows. So the "
        f"labels are noisy, and {wording.number(floor)} is about the floor of any judge's mean error against them."
    )


register(
    {
        "agreement": _agreement,
    }
)
