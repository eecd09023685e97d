"""The words for whether correcting single scores helps."""

from ddbias_llm.auditing.render.sentences.base import register
from ddbias_llm.auditing.render.wording import Wording
from ddbias_llm.evaluation.sentences import METHODS

VERDICTS = {
    "helps": "Correcting single scores helps",
    "does not help": "Correcting single scores gains little or nothing",
    "cannot tell": "The labels cannot yet tell whether correcting single scores helps",
}
MEASURES = {"brier": "Brier score", "error": "mean error"}


def _correction(
    wording: Wording, verdict: str, measure: str, before: float, after: float, better_baseline: tuple[str, float] | None
) -> str:
    old, new = wording.number(before), wording.number(after)
    change = f"their {MEASURES[measure]} goes from {old} to {new}"
    if old == new:
        change = f"their {MEASURES[measure]} is level with the judge's own, at {new}"
    if better_baseline is None:
        return f"{VERDICTS[verdict]}: {change}."
    method, error = better_baseline
    name = METHODS[method]
    if wording.number(error) == new:
        return f"{VERDICTS[verdict]}: {change}, level with a simple baseline ({name})."
    return f"{VERDICTS[verdict]}: {change}, though a simple baseline ({name}) reaches {wording.number(error)}."


register(
    {
        "correction": _correction,
        "correction unknown": f"{VERDICTS['cannot tell']}: they are no random draw of the sheet's rows.",
        "evaluation": "{evaluation.sentence}",
    }
)
