"""Weeks in which a comparison starts with earlier labels or lost rows, all of which flatter the candidate."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd
from scipy.special import ndtr, stdtrit

from benchmarks.audit.duels import MARGIN, Duel, LabelFile, Outcome, pocock, settle
from ddbias_llm.learner import Array, Indices
from ddbias_llm.stats.answers import JudgedRows
from ddbias_llm.stats.decision import LOOK_EVERY
from ddbias_llm.stats.sampling import Pool, unseen_square

EARLIER_LABELS = 20  # of each system that was labelled before
EARLIER_SHARE = 0.3  # of the questions, from which an earlier draw was made
RATER_OFFSET = 0.075  # of the range, by which one rater is strict and the other lenient
NEW_JUDGES_FAVOUR = 0.1  # of the range
MOST_LABELS = 200  # that are given in a week


@dataclass(frozen=True)
class Week:
    rows: JudgedRows  # with their true labels
    earlier: Sequence[LabelFile] = ()
    offset: float = 0.0  # of this week's raters


def nothing_wrong(duel: Duel, rng: np.random.Generator) -> Week:
    return Week(duel.rows, [LabelFile([_draw(np.arange(duel.questions), rng)])])


def second_push(duel: Duel, rng: np.random.Generator) -> Week:
    """The first push changed only the answers in which the candidate does best."""
    baseline, candidate = duel.rows.labels.reshape(2, -1)
    changed = _lowest(baseline - candidate, round(EARLIER_SHARE * duel.questions), rng)
    return Week(duel.rows, [LabelFile([_draw(changed, rng), _draw(duel.questions + changed, rng)])])


def promoted_baseline(duel: Duel, rng: np.random.Generator) -> Week:
    """As last week's candidate, the baseline differed from its rival only in the hardest questions."""
    hard = _lowest(duel.rows.labels.reshape(2, -1).mean(0), round(EARLIER_SHARE * duel.questions), rng)
    return Week(duel.rows, [LabelFile([_draw(hard, rng)])])


def new_rater(duel: Duel, rng: np.random.Generator) -> Week:
    return Week(duel.rows, [LabelFile([_draw(np.arange(duel.questions), rng)], -RATER_OFFSET)], RATER_OFFSET)


def new_judge(duel: Duel, rng: np.random.Generator) -> Week:
    """Both systems were labelled, and then a judge rescored them who is half noise and favours the candidate."""
    rows = duel.rows
    scores = (rows.scores + rng.permutation(rows.scores)) / 2 + NEW_JUDGES_FAVOUR * rows.systems
    pools = [_draw(own, rng) for own in np.arange(len(scores)).reshape(2, -1)]
    return Week(replace(rows, scores=scores.clip(0, 1)), [LabelFile(pools)])


def lost_rows(share: float, duel: Duel, rng: np.random.Generator) -> Week:
    """The candidate's run lost its worst answers."""
    lost = duel.questions + _lowest(duel.rows.labels[duel.questions :], round(share * duel.questions), rng)
    kept = {name: np.delete(values, lost, 0) for name, values in vars(duel.rows).items() if values is not None}
    return Week(JudgedRows(**kept | {"answers": pd.factorize(kept["answers"])[0]}))


def picked_by_score(sign: int, duel: Duel, rng: np.random.Generator) -> Week:
    """The sheet's own column has labels for each system's lowest scores, or with a negative sign its highest."""
    baseline, candidate = (_lowest(sign * own, EARLIER_LABELS, rng) for own in duel.rows.scores.reshape(2, -1))
    is_labelled = np.isin(np.arange(2 * duel.questions), np.r_[baseline, duel.questions + candidate])
    return Week(duel.rows, [LabelFile([Pool.assumed(is_labelled)])])


WEEKS: Mapping[str, Callable[[Duel, np.random.Generator], Week]] = {
    "nothing wrong": nothing_wrong,
    "a second push": second_push,
    "a promoted baseline": promoted_baseline,
    "a new rater": new_rater,
    "a new judge": new_judge,
    "a tenth of the rows lost": partial(lost_rows, 0.1),
    "most rows lost": partial(lost_rows, 0.8),
    "lowest scores labelled": partial(picked_by_score, 1),
    "highest scores labelled": partial(picked_by_score, -1),
}


def _draw(members: Indices, rng: np.random.Generator) -> Pool:
    return Pool(np.sort(members), rng.permutation(members)[:EARLIER_LABELS])


def _lowest(values: Array, count: int, rng: np.random.Generator) -> Indices:
    """Return the places of the lowest values, with ties broken at random."""
    return np.lexsort((rng.random(len(values)), values))[:count]


def ours(week: Week, seed: int) -> Outcome:
    return settle(week.rows, week.earlier, seed, week.offset, MOST_LABELS)


def judge_alone(week: Week, seed: int) -> Outcome:
    baseline, candidate = (week.rows.scores[week.rows.systems == code].mean() for code in (0, 1))
    return "pass" if candidate - baseline > -MARGIN else "fail", 0


def labels_alone(week: Week, seed: int) -> Outcome:
    """Student's test on every label, however it came about. Each new one goes to the system that has fewer."""
    rows = week.rows
    known = np.fmax.reduce([np.full(len(rows.labels), np.nan), *(file.labels(rows.labels) for file in week.earlier)])
    new = (rows.labels + week.offset).clip(0, 1)
    unlabelled = np.random.default_rng(seed).permutation(np.flatnonzero(np.isnan(known)))
    systems = rows.systems[unlabelled]
    turns = np.bincount(rows.systems, ~np.isnan(known))[systems] + pd.Series(systems).groupby(systems).cumcount()
    queue = unlabelled[np.argsort(turns.to_numpy(), kind="stable")][:MOST_LABELS]
    counts = range(0, len(queue) + LOOK_EVERY, LOOK_EVERY)
    for count in counts:
        known[queue[:count]] = new[queue[:count]]
        baseline, candidate = (known[(rows.systems == code) & ~np.isnan(known)] for code in (0, 1))
        if not (len(baseline) and len(candidate)):
            continue
        labels = np.r_[baseline, candidate]
        squares = baseline.var() * len(baseline) + candidate.var() * len(candidate) + unseen_square(labels)
        deviation = np.sqrt(squares / (len(labels) - 1) * (1 / len(baseline) + 1 / len(candidate)))
        reach = deviation * stdtrit(len(labels) - 1, ndtr(pocock(len(counts))))
        difference = candidate.mean() - baseline.mean()
        if difference - reach > -MARGIN or difference + reach < 0:
            return "pass" if difference - reach > -MARGIN else "fail", count
    return "undecided", len(queue)
