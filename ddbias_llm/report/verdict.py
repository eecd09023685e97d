"""An evaluation's findings in words."""

import math
from collections.abc import Sequence
from typing import Any

import pandas as pd

from ddbias_llm.correction.verdict import FIRST_PASS, MIN_USEFUL_GAIN, OURS, Sensitivity, Verdict

BIAS_TEST_LEVEL = 0.05
MORE_LABELS = 2  # times the present number, that are advised where the labels cannot tell
FEWEST_ADVISED = 30
CONSTANTS = ["clean median", "clean mean"]  # the baselines that give every row the same score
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
}


def verdict(outcome: Verdict, errors: pd.DataFrame, measure: str, labels: int, one_sided: bool, level: float) -> str:
    if one_sided:
        return (
            "The labels come from only one part of the scale, so they cannot tell whether the correction helps. "
            "Add labels from the rest of it, or set the range that labels really take."
        )
    first, ours = errors.loc[FIRST_PASS], errors.loc[OURS, "error"]
    # Labels that are all one group give no interval.
    ends = f"{first['lower']:.2g} to {first['upper']:.2g}"
    interval = f" ({100 * level:g}% interval {ends})" if math.isfinite(first["lower"]) else ""
    figures = (
        f"the {measure} goes from {first['error']:.3g} to {ours:.3g}, a gain of {first['gain']:.2g}{interval}, "
        f"on {labels} labels."
    )
    opening = {
        "helps": "The correction helps",
        "does not help": f"The correction does not help, or by under {MIN_USEFUL_GAIN:.0%}",
        "cannot tell": "There are too few labels to tell whether the correction helps",
    }[outcome]
    best = _best_baseline(errors)
    if best["error"] >= ours:
        return f"{opening}: {figures}"
    baseline = f"A simple baseline, {METHODS[str(best.name)]}, is"
    if f"{best['error']:.3g}" == f"{ours:.3g}":
        return f"{opening}: {figures} {baseline} level with it."
    how = "clearly better" if best["upper"] < 0 else "better here, though within the noise"
    if best["upper"] < 0 or best["error"] < (1 - MIN_USEFUL_GAIN) * ours:
        contrast = f"a {measure} of {best['error']:.3g} against the correction's {ours:.3g}"
        return f"{baseline} {how}, with {contrast}. {opening}: {figures}"
    return f"{opening}: {figures} {baseline} {how}, at {best['error']:.3g}."


def next_step(outcome: Verdict, errors: pd.DataFrame, labels: int, one_sided: bool) -> str:
    if one_sided:
        return "Label rows that are drawn at random, so that they cover the whole scale, and evaluate again."
    if outcome == "cannot tell":
        enough = max(MORE_LABELS * labels, FEWEST_ADVISED)
        return (
            f"Label more rows, drawn at random from many different sources, until you have about {enough:,}, and "
            "evaluate again. It takes about four times the labels to halve the interval on the gain."
        )
    errors_by_method = errors["error"]
    if errors_by_method[[OURS, FIRST_PASS]].min() > (1 - MIN_USEFUL_GAIN) * errors_by_method[CONSTANTS].min():
        return (
            "Do not rely on single scores: corrected or not, they do little better than giving every row the same "
            "one. Try another judge or a clearer prompt."
        )
    best = _best_baseline(errors)
    if best["upper"] < 0 and best["error"] < (1 - MIN_USEFUL_GAIN) * errors_by_method[FIRST_PASS]:
        return f"Use the simple baseline, {METHODS[str(best.name)]}, or add labels and evaluate again."
    if outcome == "helps":
        return "Use the corrected scores for texts like these, and evaluate again when the judge or the texts change."
    return "Keep the scores as they are. If their error is too large for you, try another judge or a clearer prompt."


def _best_baseline(errors: pd.DataFrame) -> pd.Series:
    rivals = errors.drop([OURS, FIRST_PASS])
    return rivals.iloc[int(rivals["error"].argmin())]


def reach(lowest: float, highest: float) -> str:
    return f" This holds for texts like the labelled ones, whose labels run from {lowest:g} to {highest:g}."


def fallback(median_weight: float) -> str:
    if median_weight < 0.5:
        return ""
    return " The prediction is mostly the clean median: the model seems to know little about this task."


def bias(shift: float, margin: float, p_value: float | None) -> str:
    if p_value is None:
        return ""
    level = f"On average the first pass is {abs(shift):.2g} too {'high' if shift > 0 else 'low'} (± {margin:.2g})."
    if p_value <= BIAS_TEST_LEVEL:
        return f"{level} It errs alike on like texts (p = {p_value:.3f}): if the labels are right, it is biased."
    return (
        f"{level} There is no evidence that its errors depend on the text (p = {p_value:.2f}); "
        "labels that share the model's bias would look the same."
    )


def sensitivity(outcome: Verdict, result: Sensitivity | None) -> str:
    if result is None:
        return ""
    if result.share is None or result.strength is None:
        return "No error in the labels could flip this verdict, but labels that share the model's bias would hide it."
    return (
        f'At worst, the verdict "{outcome}" would flip if {result.share:.0%} of the labels were wrong, '
        f"or if every label were off by {result.strength:.2g}."
    )


def suspects(names: Sequence[Any]) -> str:
    return f"Check these labels, which the others contradict: row {', row '.join(map(str, names))}." if names else ""
