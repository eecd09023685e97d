"""The words for which of several judges is best, and for the score from which rows should pass."""

from ddbias_llm.auditing.render.sentences.base import Estimate, percent, register
from ddbias_llm.auditing.render.wording import Wording
from ddbias_llm.core.cutoff import Aim, Cutoff


def _judges(
    wording: Wording, leader: tuple[str, float], runner_up: tuple[str, float], is_clear: bool, combined: Estimate
) -> str:
    name, rival = leader[0], runner_up[0]
    error, rival_error = wording.number(leader[1]), wording.number(runner_up[1])
    if error == rival_error:
        errors = f"{name} is level with {rival}, at a mean error of {error}"
    else:
        errors = f"{name} has a mean error of {error}, and {rival} is next with {rival_error}"
    verdict = f"The best judge is {name}" if is_clear else "The labels cannot tell which judge is best"
    return f"{verdict}: after recalibration, {errors}. {_combining(wording, name, *combined)}"


def _combining(wording: Wording, leader: str, difference: float, lower: float, upper: float) -> str:
    if upper < 0:
        verdict = f"beats {leader}"
    elif lower > 0:
        verdict = f"does worse than {leader}"
    else:
        verdict = f"is not shown to beat {leader}"
    change = f"{wording.number(difference, '+')} ({wording.number(lower)} to {wording.number(upper)})"
    return f"Combining the judges {verdict}: the error changes by {change}."


def _threshold(wording: Wording, cutoff: Cutoff, aim: Aim, wanted: float, labels: int) -> str:
    precision, recall = (
        f"{percent(value)} ({percent(lower)} to {percent(upper)})"
        for value, lower, upper in (cutoff.precision, cutoff.recall)
    )
    rule = f"a score of {cutoff.value:g} or more"
    figures = f"a precision of {precision} and a recall of {recall}"
    target = f"a {aim} of {100 * wanted:g}%"
    same_labels = f"It was chosen on the same {labels:,} labels, so these figures may flatter it"
    if cutoff.reach == "missed":
        return f"The judge cannot reach {target} on these labels. The nearest is {rule}, with {figures}. {same_labels}."
    if cutoff.reach == "seen":
        doubt = f"they are too few to show that it reaches {target} on other rows"
        return f"Passing {rule} gives {figures}. {same_labels}, and {doubt}."
    return f"Passing {rule} gives {figures}. {same_labels}; the whole interval therefore had to reach {target}."


register(
    {
        "judges": _judges,
        "judges unknown": "There are too few labels to tell which judge is best, or whether combining them helps.",
        "threshold": _threshold,
    }
)
