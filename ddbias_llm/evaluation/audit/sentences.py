"""An audit's answer and its caveats in words."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from ddbias_llm.data.off_scale import scale_warning
from ddbias_llm.evaluation.audit.judged import Judged
from ddbias_llm.evaluation.cases import FIRST_PASS, OURS
from ddbias_llm.evaluation.verdict import MIN_USEFUL_GAIN

FEW_LABELS = 15
NOT_RANDOM = 0.001  # the p-value below which the labelled rows are taken to be picked
NAMED = 3


def ranking(means: pd.DataFrame, differences: pd.DataFrame, paired: bool, places: int) -> str:
    best = next(means.itertuples())

    def figure(value: float) -> str:
        return f"{value:.0%}" if paired else f"{value:z.{places}f}"

    what = f"{'win rate' if paired else 'mean'} of {figure(best.mean)} ({figure(best.lower)} to {figure(best.upper)})"
    if len(means) == 1:
        return f"The labels point to a {what}, where the judge says {figure(best.judge)}."
    rivals = differences.loc[(differences["a"] == best.Index) & (differences["lower"] <= 0), "b"].tolist()
    favourite = means["judge"].fillna(-np.inf).idxmax()
    alone = f"; the judge alone would pick {favourite}" if means.loc[favourite, "judge"] > best.judge else ""
    if not rivals:
        return f"{best.Index} is ahead of every other system, with a {what}{alone}."
    return f"{best.Index} leads with a {what}, but the labels cannot yet tell it from {listed(rivals)}{alone}."


def biases(table: pd.DataFrame, labels: int) -> str:
    found = [text.removeprefix("The judge ").removesuffix(".") for text in table.loc[table["found"], "sentence"]]
    if not found:
        return f"No bias of the judge stands out in {labels:,} labels, though a small one could hide in so few."
    more = f"; {len(found) - 2} more found" if len(found) > 2 else ""
    return f"The judge {' and '.join(found[:2])}{more}."


def correction(verdict: str, errors: pd.DataFrame, places: int) -> str:
    """`errors` are those of an `Evaluation`."""
    opening = {
        "helps": "Correcting single scores helps",
        "does not help": "Correcting single scores gains little or nothing",
        "cannot tell": "The labels cannot yet tell whether correcting single scores helps",
    }[verdict]
    measure, name = ("brier", "Brier score") if "brier" in errors else ("error", "mean error")
    (before, after), rivals = errors.loc[[FIRST_PASS, OURS], measure], errors[measure].drop([FIRST_PASS, OURS])
    ahead = rivals.min() < (1 - MIN_USEFUL_GAIN) * after
    rival = f", though a simple baseline ({rivals.idxmin()}) reaches {rivals.min():.{places}f}" if ahead else ""
    return f"{opening}: their {name} goes from {before:.{places}f} to {after:.{places}f}{rival}."


def notes(
    judged: Judged, means: pd.DataFrame, label_range: tuple[float, float], lost: int, empty: int
) -> Iterator[str]:
    """`lost` rows have no score, and `empty` ones no text."""
    if other_scale := scale_warning(judged.scores, *label_range):
        yield other_scale
    if names := means.index[means["rows"] == 0].tolist():
        yield f"No row of {listed(names)} has a score, so there is no mean."
    if names := means.index[(means["labelled"] == 0) & (means["rows"] > 0)].tolist():
        yield (
            f"There are no labels for {listed(names)}. The interval there is wide, and assumes that the judge errs "
            "about as it does for the other systems; label a few of those rows."
        )
    if len(judged.labelled) < FEW_LABELS:
        yield f"There are only {len(judged.labelled)} labels; give at least {FEW_LABELS} before you rely on this audit."
    for measure, name in {"first_pass": "scores", "length": "lengths"}.items():
        if _picked(judged, measure):
            yield (
                f"The labelled rows' {name} are unlike the others', as if they were not drawn at random. "
                "If so, the intervals do not hold; `ddbias label` draws at random."
            )
            break
    if lost:
        yield f"{_rows(lost)} no score that can be used, and the means leave such rows out."
    if stand_ins := int(np.isnan(judged.scores).sum()):
        yield (
            f"{_rows(stand_ins)} no score from the first judge. The other judges stand in there for the means, "
            "but not for the judge's own mean or its biases."
        )
    if empty:
        yield f"{_rows(empty)} an empty text. Such rows count in the means by their score or label."


def listed(names: list[Any]) -> str:
    """
    >>> listed(["a"]), listed(["a", "b", "c"]), listed(list("abcde"))
    ('a', 'a, b and c', 'a, b, c and 2 more')
    """
    shown = [*map(str, names[:NAMED]), *[f"{len(names) - NAMED} more"] * (len(names) > NAMED)]
    return " and ".join(filter(None, [", ".join(shown[:-1]), shown[-1]]))


def _rows(count: int) -> str:
    return "1 row has" if count == 1 else f"{count:,} rows have"


def _picked(judged: Judged, measure: str) -> bool:
    """Under a random draw, the labelled rows' percentiles within their systems are uniform."""
    rng, values = np.random.default_rng(0), judged.measures[measure].reset_index(drop=True)
    within = values.iloc[rng.permutation(len(values))].groupby(pd.Series(judged.strata))
    percentiles = ((within.rank(method="first") - rng.random(len(values))) / within.transform("size")).sort_index()
    # Rows of one group are alike, and may have been drawn together.
    rows = judged.labelled[np.unique(judged.clusters[judged.labelled], return_index=True)[1]]
    return bool(stats.ks_1samp(percentiles.iloc[rows], stats.uniform.cdf).pvalue < NOT_RANDOM)
