"""The verdict on a correction in words, for an evaluation and for an audit, and what else an evaluation found."""

import math
from collections.abc import Sequence
from typing import Any

from ddbias_llm.correction.verdict import FIRST_PASS, MIN_USEFUL_GAIN, OURS, Judgement, Sensitivity, Verdict
from ddbias_llm.report.wording import Show, confidence, listed, upper_first

BIAS_TEST_LEVEL = 0.05
MORE_LABELS = 2  # times the present number, that are advised where the labels cannot tell
FEWEST_ADVISED = 30
CONSTANTS = ["clean median", "clean mean", "label shares"]  # the baselines that give every row the same score
# What each row of `Evaluation.errors` is called in a sentence or a report.
METHODS = {
    OURS: "the corrected scores",
    FIRST_PASS: "the scores as they are",
    "clean median": "always the labels' median",
    "clean mean": "always the labels' mean",
    "mean shift": "the scores plus a constant",
    "affine": "a line through the scores",
    "affine with length": "a line through scores and lengths",
    "isotonic": "a rising curve through the scores",
    "neighbours' mean residual": "the scores less their error on like rows",
    "ridge on the labels": "the text alone without the scores",
    "label shares": "always the labels' shares",
    "batch calibration": "batch calibration",
    "logistic on the first pass": "logistic regression on the first pass",
    "logistic on the vectors": "logistic regression on the texts and the first pass",
}
OPENINGS = {
    "helps": "{} helps",
    "helps, but not enough": "{} helps, but not enough",
    "does harm": "{} does harm",
    "does not help": f"{{}} does not help, or by under {MIN_USEFUL_GAIN:.0%}",
    "cannot tell": "the labels cannot yet tell whether {} helps",
}
UNRELIABLE = "Do not rely on single {}: corrected or not, they do little better than giving every row the same one."


def outcome(judgement: Judgement) -> str:
    """Name the verdict for a reader, to whom a harm and a help that leaves the scores useless are cases apart."""
    if judgement.does_harm:
        return "does harm"
    is_in_vain = judgement.verdict == "helps" and _is_unreliable(judgement)
    return "helps, but not enough" if is_in_vain else judgement.verdict


def _is_unreliable(judgement: Judgement) -> bool:
    """Say whether the scores, corrected or not, hardly beat a constant. An open verdict leaves that open too."""
    errors = judgement.errors["error"]
    is_near_constant = errors[[OURS, FIRST_PASS]].min() > (1 - MIN_USEFUL_GAIN) * errors.filter(CONSTANTS).min()
    return judgement.verdict != "cannot tell" and bool(is_near_constant)


def in_full(judgement: Judgement) -> str:
    """Give the verdict with the gain and its interval. Name any better baseline, and a much better one first."""
    if judgement.is_one_sided:
        return (
            "The labels come from only one part of the scale, so they cannot tell whether the correction helps. "
            "Add labels from the rest of it, or set the range that labels really take."
        )
    show = "{:.3g}".format
    first, best = judgement.errors.loc[FIRST_PASS], judgement.best_baseline
    gain, lower, upper = first[["gain", "lower", "upper"]]
    if judgement.does_harm:
        gain, lower, upper = -gain, -upper, -lower
    size = f"a {'loss' if judgement.does_harm else 'gain'} of {gain:.2g}"
    if math.isfinite(lower):  # Labels that are all of one group give no interval.
        size += f" ({confidence(judgement.level)} interval {lower:.2g} to {upper:.2g})"
    verdict = (
        f"{opening(outcome(judgement), 'the correction')}: {_change(judgement, show)}, {size}, "
        f"on {judgement.labels} labels."
    )
    if best["error"] >= judgement.errors["error"][[OURS, FIRST_PASS]].min():
        return verdict
    if not judgement.does_harm and (best["upper"] < 0 or _is_well_beaten(judgement)):
        return f"{_baseline(judgement, show)} {verdict}"
    return f"{verdict} {_baseline(judgement, show)}"


def in_brief(judgement: Judgement, show: Show) -> str:
    """Give the verdict for an audit's summary, where it must be told from the correction of the systems' means."""
    sentences = [f"{opening(outcome(judgement))}: {_change(judgement, show)}."]
    if _is_unreliable(judgement):
        sentences.append(UNRELIABLE.format("scores"))
    elif judgement.does_harm:
        sentences.append("Keep the judge's own.")
    if _is_well_beaten(judgement):
        sentences.append(_baseline(judgement, show))
    return " ".join(sentences)


def opening(outcome: str, subject: str = "correcting single scores") -> str:
    return upper_first(OPENINGS[outcome].format(subject))


def _change(judgement: Judgement, show: Show) -> str:
    before, after = map(show, judgement.errors["error"][[FIRST_PASS, OURS]])
    change = f"stays at {after}" if before == after else f"goes from {before} to {after}"
    return f"the {judgement.measure.name} {change}"


def _baseline(judgement: Judgement, show: Show) -> str:
    """Say how the best baseline does, given that its error is below the correction's."""
    best = judgement.best_baseline
    theirs, ours = show(best["error"]), show(judgement.errors["error"][OURS])
    baseline = f"A simple baseline, {METHODS[str(best.name)]}, is"
    if theirs == ours:
        return f"{baseline} level with the correction."
    how = "clearly better" if best["upper"] < 0 else "better here, though within the noise"
    return f"{baseline} {how}, with a {judgement.measure.name} of {theirs} against the correction's {ours}."


def _is_well_beaten(judgement: Judgement) -> bool:
    errors, best = judgement.errors["error"], judgement.best_baseline["error"]
    return _is_well_below(best, errors[OURS]) and best < errors[FIRST_PASS]


def _is_well_below(error: float, other: float) -> bool:
    return error < (1 - MIN_USEFUL_GAIN) * other


def next_step(judgement: Judgement, answers: str = "scores") -> str:
    """Advise what to do with the `answers`, given the verdict and the baselines."""
    if judgement.is_one_sided:
        return "Label rows that are drawn at random, so that they cover the whole scale, and evaluate again."
    if judgement.verdict == "cannot tell":
        enough = max(MORE_LABELS * judgement.labels, FEWEST_ADVISED)
        return (
            f"Label more rows, drawn at random from many different sources, until you have about {enough:,}, and "
            "evaluate again. It takes about four times the labels to halve the interval on the gain."
        )
    errors, best = judgement.errors["error"], judgement.best_baseline
    if _is_unreliable(judgement):
        return f"{UNRELIABLE.format(answers)} Try another judge or a clearer prompt."
    if best["upper"] < 0 and _is_well_below(best["error"], errors[FIRST_PASS]):
        return f"Use the simple baseline, {METHODS[str(best.name)]}, or add labels and evaluate again."
    if judgement.verdict == "helps":
        return (
            f"Use the corrected {answers} for texts like these, and evaluate again when the judge or the texts change."
        )
    return (
        f"Keep the {answers} as they are. If their error is too large for you, try another judge or a clearer prompt."
    )


def reach(lowest: float, highest: float) -> str:
    return f"This holds for texts like the labelled ones, whose labels run from {lowest:g} to {highest:g}."


def bias(shift: float, margin: float, p_value: float) -> str:
    level = f"On average the first pass is {abs(shift):.2g} too {'high' if shift > 0 else 'low'} (± {margin:.2g})."
    if p_value <= BIAS_TEST_LEVEL:
        return f"{level} It errs alike on like texts (p = {p_value:.3f}): if the labels are right, it is biased."
    return (
        f"{level} There is no evidence that its errors depend on the text (p = {p_value:.2f}); "
        "labels that share the model's bias would look the same."
    )


def sensitivity(verdict: Verdict, result: Sensitivity) -> str:
    if result.share is None or result.strength is None:
        return "No error in the labels could flip this verdict, but labels that share the model's bias would hide it."
    return (
        f'At worst, the verdict "{verdict}" would flip if {result.share:.0%} of the labels were wrong, '
        f"or if every label were off by {result.strength:.2g}."
    )


def worsened(groups: Sequence[Any]) -> str:
    return f"The correction does harm in {listed(groups)}, where it makes the bias clearly larger."


def suspects(names: Sequence[Any]) -> str:
    return f"Check these labels, which the others contradict: row {', row '.join(map(str, names))}."
