"""The words for whether correcting single scores helps."""

from ddbias_llm.auditing.render.sentences.base import register
from ddbias_llm.auditing.render.wording import Wording

VERDICTS = {
    "helps": "Correcting single scores helps",
    "does not help": "Correcting single scores gains little or nothing",
    "cannot tell": "The labels cannot yet tell whether correcting single scores helps",
}
MEASURES = {"brier": "Brier score", "error": "mean error"}


def _correction(
    wording: Wording, verdict: str, measure: str, before: float, after: float, better_baseline: tuple[str, float] | None
) -> str:
    change = f"their {MEASURES[measure]} goes from {wording.number(before)} to {wording.number(after)}"
    if better_baseline is None:
        return f"{VERDICTS[verdict]}: {change}."
    name, error = better_baseline
    return f"{VERDICTS[verdict]}: {change}, though a simple baseline ({name}) reaches {wording.number(error)}."


register(
    {
        "correction": _correction,
        "evaluation": "{evaluation.sentence}",
    }
)
