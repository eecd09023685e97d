"""Whether a later sheet is so unlike the audited one that the fit needs new labels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import stdtr

from ddbias_llm.core.learner import Array, Flags, Indices
from ddbias_llm.core.mean import standard_error
from ddbias_llm.evaluation.audit.judged import Judged
from ddbias_llm.evaluation.audit.sentences import listed

FALSE_ALARMS = 0.5  # of 1 - level, for all tests together
LEAST_MOVE = 0.2  # in deviations of one row; large sheets would prove smaller ones, which do no harm
MOSTLY = 0.5
MIN_ROWS = 5


@dataclass(frozen=True)
class Drift:
    drifted: bool
    sentence: str

    def __str__(self) -> str:
        return self.sentence


class _Test(NamedTuple):
    weight: float  # its share of the false alarms
    up: str  # what it means if the measure has risen
    down: str
    before: tuple[Array, Indices]  # a measure of each row, and the rows' groups
    after: tuple[Array, Indices]

    def finding(self, limit: float, places: int) -> str | None:
        (old, old_groups), (new, new_groups) = (
            (values[np.isfinite(values)], groups[np.isfinite(values)]) for values, groups in (self.before, self.after)
        )
        if min(len(old), len(new)) < MIN_ROWS:
            return None
        move, spread = new.mean() - old.mean(), np.sqrt((old.var() + new.var()) / 2)
        if abs(move) <= LEAST_MOVE * spread + 1e-9:
            return None
        errors, freedoms = zip(standard_error(old, old_groups), standard_error(new, new_groups), strict=True)
        # A small sheet may lack the rare values that the other has, so each has at least the common spread.
        error = np.hypot(*np.maximum(errors, np.r_[old, new].std() / np.sqrt([len(old), len(new)])))
        if 2 * stdtr(min(freedoms), -abs(move) / error) > limit:
            return None
        means = f"{old.mean():.{places}f} to {new.mean():.{places}f}"
        return (self.up if move > 0 else self.down).replace("{means}", means)


def find_drift(old: Judged, new: Judged, level: float, places: int) -> Drift:
    """Without labels this sees only the scores and the texts: a judge that is wrong in a new way may keep both."""
    tests = list(_tests(old, new)) if len(new.measures) >= MIN_ROWS else []
    budget = FALSE_ALARMS * (1 - level) / max(sum(test.weight for test in tests), 1)
    findings = list(filter(None, (test.finding(budget * test.weight, places) for test in tests)))
    if strangers := [name for name in new.names if name not in old.names]:
        findings.append(f"the audit has not seen {listed(strangers)}")
    if new.measures["far"].mean() > MOSTLY + old.measures["far"].mean():
        findings.append("most texts are unlike every labelled one")
    if new.lost_share > LEAST_MOVE + old.lost_share:
        findings.insert(0, f"{new.lost_share:.0%} of its rows have no score on the scale")
    if findings:
        said = "; ".join(findings[:3]) + ("; and more" if len(findings) > 3 else "")
        return Drift(True, f"The new sheet has drifted: {said}. Label some of its rows, and audit it afresh.")
    if len(new.measures) < MIN_ROWS:
        return Drift(False, f"The new sheet has too few scored rows to show any drift; give at least {MIN_ROWS}.")
    return Drift(
        False,
        f"No drift shows in the new sheet's {len(new.measures):,} scored rows: its scores and texts look like the "
        "audited ones. Only labels can show a judge that errs in a new way with the same scores.",
    )


def _tests(old: Judged, new: Judged) -> Iterator[_Test]:
    def test(weight: float, up: str, down: str, values: Sequence[Any], rows: Sequence[Flags | slice] = ()) -> _Test:
        sides = zip((old, new), values, rows or [slice(None)] * 2, strict=True)
        before, after = ((np.asarray(own, float)[which], sheet.clusters[which]) for sheet, own, which in sides)
        return _Test(weight, up, down, before, after)

    def of(name: str) -> list[pd.Series]:
        return [old.measures[name], new.measures[name]]

    scores = [pd.Series(sheet.scores) for sheet in (old, new)]
    yield test(8, "the judge's mean score rose from {means}", "the judge's mean score fell from {means}", scores)
    spreads = [(own - own.mean()).abs() for own in scores]
    yield test(2, "the scores are more spread out", "the scores are less spread out", spreads)
    yield test(2, "the texts are longer", "the texts are shorter", of("length"))
    slopes = [_standardised(score) * _standardised(length) for score, length in zip(scores, of("length"), strict=True)]
    yield test(1, "the scores favour length more", "the scores favour length less", slopes)
    for name in old.traits[1:]:
        yield test(2 / len(old.traits), f"the texts have more {name}", f"the texts have less {name}", of(name))
    errors = [sheet.labels - sheet.measures["prediction"] for sheet in (old, new)]
    if np.isfinite(errors[1]).sum() >= MIN_ROWS:
        yield test(4, "its labels lie above the corrected scores", "its labels lie below the corrected scores", errors)
        sizes = [own.abs() for own in errors]
        yield test(4, "the corrected error rose from {means}", "", sizes)
    shared = [name for name in old.names if name in new.names] if old.sides.shape[1] == 1 and len(old.names) > 1 else []
    for name in shared:
        rows = [sheet.sides[:, 0] == list(sheet.names).index(name) for sheet in (old, new)]
        moved = (f"the mean score of {name} {verb} from {{means}}" for verb in ("rose", "fell"))
        yield test(2 / len(shared), next(moved), next(moved), scores, rows)


def _standardised(values: pd.Series) -> pd.Series:
    return (values - values.mean()) / (values.std() or 1)
