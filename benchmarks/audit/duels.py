"""Pairs of real systems, and the ways of labelling one ten rows at a time until there is a decision."""

import json
import subprocess
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import permutations
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from ppi_py import ppi_mean_ci
from scipy.special import ndtr, ndtri, stdtrit

from benchmarks.audit.boards import Board
from ddbias_llm.auditing.analyses.decision import queue_for
from ddbias_llm.auditing.analyses.ranking import judged_rows
from ddbias_llm.learner import Array, Flags, Indices
from ddbias_llm.stats.answers import JudgedRows
from ddbias_llm.stats.contrast import Contrast
from ddbias_llm.stats.decision import LOOK_EVERY, SPARE, Trial
from ddbias_llm.stats.raters import assess_raters
from ddbias_llm.stats.sampling import Pool, unseen_square

MARGIN = 0.05  # of the range
ERROR_RATE = 0.05
PADDING_GAIN = 0.25  # of the range, that the judge gives to a padded answer
WALKS = 20_000
MOST_ROUNDS = 2  # times that a run may label all of its rows, where answers are drawn again
SEEDS_APART = 10_000  # Each draw of a run takes a seed a little above the run's own.

Outcome = tuple[str, int]  # the decision, and the labels that were given until then
Peer = Callable[["Duel", Flags], tuple[float, float] | None]  # the difference and its standard error


@dataclass(frozen=True)
class Duel:
    """The baseline's answers to some questions, and then the candidate's to the same ones."""

    rows: JudgedRows

    @property
    def questions(self) -> int:
        return len(self.rows.labels) // 2

    @property
    def gap(self) -> float:
        return float(self.rows.labels[self.questions :].mean() - self.rows.labels[: self.questions].mean())

    def resampled(self, rng: np.random.Generator) -> Self:
        drawn = rng.integers(self.questions, size=self.questions)
        return replace(self, rows=_take(self.rows, drawn, drawn + self.questions))

    def can_reach(self, gap: float) -> bool:
        """Say whether `with_gap` can close the distance to this gap."""
        closest = self.with_gap(gap, np.random.default_rng(0)).gap
        return (closest - gap) * (self.gap - gap) <= 0

    def with_gap(self, gap: float, rng: np.random.Generator) -> Self:
        """Swap the two labels of random questions until the gap is reached. The judge keeps its wrong view."""
        labels, answers = self.rows.labels.reshape(2, -1).copy(), self.rows.answers.reshape(2, -1)
        direction = np.sign(self.gap - gap)
        leads = direction * (labels[1] - labels[0])
        order = rng.permutation(np.flatnonzero((leads > 0) & (answers[0] != answers[1])))
        closed = 2 * np.cumsum(leads[order]) / self.questions
        swapped = order[: np.searchsorted(closed, abs(self.gap - gap)) + 1]
        labels[:, swapped] = labels[::-1, swapped]
        return replace(self, rows=replace(self.rows, labels=labels.ravel()))

    def padded(self) -> Self:
        """Make the candidate's answers twice as long, and let every judge like them more."""
        rows, is_candidate = self.rows, self.rows.systems == 1
        other_gains = PADDING_GAIN * np.nan_to_num(np.ptp(rows.other_scores, axis=0))
        padded = replace(
            rows,
            scores=(rows.scores + PADDING_GAIN * is_candidate).clip(0, 1),
            other_scores=rows.other_scores + np.outer(is_candidate, other_gains),
            lengths=rows.lengths + np.log(2) * is_candidate,
            answers=np.arange(len(is_candidate)),
        )
        return replace(self, rows=padded)


def duels_of(board: Board) -> Iterator[Duel]:
    rows = judged_rows(board.labelled(np.arange(len(board.table))).rows)
    positions = pd.Series(range(len(rows.labels))).groupby([rows.questions, rows.systems]).first().unstack()
    for pair in permutations(positions, 2):
        baseline, candidate = positions[list(pair)].dropna().to_numpy(int).T
        yield Duel(_take(rows, baseline, candidate))


def _take(rows: JudgedRows, baseline: Indices, candidate: Indices) -> JudgedRows:
    taken = {name: values[np.r_[baseline, candidate]] for name, values in vars(rows).items() if values is not None}
    systems, questions = np.divmod(np.arange(2 * len(baseline)), len(baseline))
    answers = pd.factorize(questions * (rows.answers.max() + 1) + taken["answers"])[0]
    return JudgedRows(**taken | {"systems": systems, "questions": questions, "answers": answers})


class LabelFile(NamedTuple):
    """One draw, all of which one rater has labelled."""

    pools: Sequence[Pool]
    offset: float = 0.0  # that the rater adds to the true labels, within their range

    def labels(self, truth: Array) -> Array:
        drawn = np.concatenate([pool.drawn for pool in self.pools])
        labels = np.full(len(truth), np.nan)
        labels[drawn] = (truth[drawn] + self.offset).clip(0, 1)
        return labels


def run_ours(duel: Duel, seed: int) -> Outcome:
    return settle(duel.rows, [], seed)


def settle(
    rows: JudgedRows, earlier: Sequence[LabelFile], seed: int, offset: float = 0.0, most_labels: float = np.inf
) -> Outcome:
    """Add a file of ten labels at a time, each with a rater of its own, as `ddbias compare` would take them."""
    files, count = list(earlier), 0
    while True:
        ratings = np.reshape([file.labels(rows.labels) for file in files], (len(files), len(rows.labels))).T
        _, raters = assess_raters(ratings, rows.scores, rows.systems[:, None], rows.systems, (0, 1))
        pools = [pool for file in files for pool in file.pools]
        contrast = Contrast.of_answers(replace(rows, labels=raters.labels, rater_loadings=raters.loadings), pools, 0, 1)
        trial = Trial(contrast, MARGIN, ERROR_RATE, over_questions=True)
        if trial.decision != "undecided" or count >= min(most_labels, MOST_ROUNDS * len(rows.labels)):
            return trial.decision, count
        drawn = queue_for(trial, pools, SEEDS_APART * seed).rows[:LOOK_EVERY]
        if not len(drawn):
            return "undecided", count
        files.append(LabelFile([Pool(pool, np.intersect1d(pool, drawn)) for pool in contrast.pools], offset))
        count += len(drawn)


def run_peer(peer: Peer, duel: Duel, seed: int, most_labels: int | None = None) -> Outcome:
    """Label both systems at random, and test at each look with Pocock's boundary for the same error rates."""
    rng = np.random.default_rng(seed)
    turns = np.concatenate([rng.permutation(duel.questions) for _ in range(2)])
    counts = range(LOOK_EVERY, 2 * duel.questions + LOOK_EVERY, LOOK_EVERY)
    for count in counts[: most_labels and most_labels // LOOK_EVERY]:
        if (found := peer(duel, turns < count // 2)) is None:
            continue
        difference, deviation = found
        reach = deviation * stdtrit(count - 1, ndtr(pocock(len(counts))))
        if difference - reach > -MARGIN:
            return "pass", count
        if difference + reach < 0:
            return "fail", count
    return "undecided", count


@cache
def pocock(looks: int) -> float:
    walks = np.random.default_rng(0).standard_normal((WALKS, looks)).cumsum(1)
    return float(np.quantile((walks / np.sqrt(np.arange(1, looks + 1))).max(1), 1 - SPARE * ERROR_RATE))


def labels_alone(duel: Duel, known: Flags) -> tuple[float, float]:
    """Student's test, with the same allowance as ours for errors that the labels have not shown."""
    labels = duel.rows.labels[known].reshape(2, -1)
    variance = (labels.var(1).sum() * labels.shape[1] + unseen_square(labels.ravel())) / (labels.size - 1)
    return labels[1].mean() - labels[0].mean(), np.sqrt(2 * variance / labels.shape[1])


def ppi(duel: Duel, known: Flags) -> tuple[float, float] | None:
    if known.all():
        return labels_alone(duel, known)
    (baseline, one), (candidate, other) = (_ppi_mean(duel.rows, duel.rows.systems == code, known) for code in (0, 1))
    return candidate - baseline, np.hypot(one, other)


def _ppi_mean(rows: JudgedRows, own: Flags, known: Flags) -> Array:
    ends = ppi_mean_ci(rows.labels[own & known], rows.scores[own & known], rows.scores[own & ~known], alpha=0.1)
    return np.array([np.mean(ends), np.ptp(ends) / (2 * ndtri(0.95))])


def cje_through(process: "subprocess.Popen[str]") -> Peer:
    def cje(duel: Duel, known: Flags) -> tuple[float, float] | None:
        rows = duel.rows
        draws: dict[str, list[dict[str, object]]] = {"baseline": [], "candidate": []}
        for row, system in enumerate(np.take(list(draws), rows.systems)):
            label = {"oracle_label": rows.labels[row]} if known[row] else {}
            draws[system].append({"prompt_id": str(rows.questions[row]), "judge_score": rows.scores[row], **label})
        assert process.stdin and process.stdout
        print(json.dumps(draws), file=process.stdin, flush=True)
        return json.loads(process.stdout.readline())

    return cje
