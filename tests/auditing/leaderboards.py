"""Simulated leaderboards on a scale of 0 to 10, in which every system answers the same questions."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from ddbias_llm.auditing.analyses.ranking import rank_systems
from ddbias_llm.auditing.scored import Settings
from tests.auditing.sheets import scored


@dataclass
class Board:
    rng: np.random.Generator
    systems: np.ndarray
    questions: np.ndarray
    answers: np.ndarray
    truth: np.ndarray
    scores: np.ndarray

    @classmethod
    def of(cls, seed, means, questions=100, judge_adds=0, judge_noise=1.0, difficulty=1.0):
        rng = np.random.default_rng(seed)
        systems, asked = np.divmod(np.arange(len(means) * questions), questions)
        hardness = rng.normal(0, difficulty, questions)
        truth = (np.take(means, systems) + hardness[asked] + rng.normal(0, 1, len(systems))).clip(0, 10)
        scores = truth + np.broadcast_to(judge_adds, len(means))[systems] + rng.normal(0, judge_noise, len(systems))
        return cls(rng, systems, asked, np.arange(len(systems)), truth, scores.clip(0, 10))

    @property
    def sheet_means(self):
        return pd.Series(self.truth).groupby(self.systems).mean()

    def only(self, kept):
        arrays = {name: getattr(self, name)[kept] for name in ("systems", "questions", "truth", "scores")}
        return replace(self, answers=np.arange(kept.sum()), **arrays)

    def draw(self, labels):
        """Return so many random rows of each system."""
        counts = np.broadcast_to(labels, self.systems.max() + 1)
        rows = (self.rng.permutation(np.flatnonzero(self.systems == code))[:k] for code, k in enumerate(counts))
        return np.concatenate(list(rows))

    def rows(self, labelled):
        labels = np.where(np.isin(np.arange(len(self.truth)), labelled), self.truth, np.nan)
        return scored(self.scores, labels, self.systems, range(self.systems.max() + 1), self.questions, self.answers)

    def rank(self, labels, over="questions"):
        return rank_systems(self.rows(self.draw(labels)), Settings(0.9, 0, over))


def winner(ranking):
    """The system that is said to be ahead of every other, if any is."""
    facts = ranking.headline.facts
    return None if facts["rivals"] or facts["unlabelled_above"] else facts["system"]


def covered(ranking, truth):
    means = ranking.means.sort_index()
    return ((means["lower"] <= truth) & (truth <= means["upper"])).to_numpy()
