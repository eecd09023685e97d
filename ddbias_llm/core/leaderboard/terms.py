"""The terms by which an answer's label may differ from the judge's score, each with its prior.

The priors are centred near "the judge is right". They are the wider the more the judge disagrees with the labels,
which `Noise.unexplained` measures, so that a few labels do not overturn a good judge's ranking. The
panel is the mean of the further judges, less the first judge's score.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import sparse

from ddbias_llm.core.leaderboard.answers import Answers, averaging, indicators, scaled_rows
from ddbias_llm.core.leaderboard.noise import Noise
from ddbias_llm.core.leaderboard.sampler import Prior
from ddbias_llm.core.learner import Array, Flags, Indices

# The priors' deviations, in shares of the range.
LEVEL = 0.3
UNSCORED_LEVEL = 0.4
UNSCORED_SHIFT = 0.2
PART_SHIFT = 0.3  # of a stratum against its system's largest, so wide that its own labels decide
# Those of slopes on a score. The first two hold for any judge, and the others for one that explains nothing.
SLOPE_WITHIN = 0.4
JUDGE_WEIGHT = 0.2
SLOPE_BETWEEN = 0.6
PANEL_SLOPE = 0.3
CURVE_BETWEEN = 2.0
# Those of standardised terms, in deviations of the labels' noise.
CURVE = 0.15
LENGTH = 0.15
TRAIT = 0.05
QUESTION_SCORE = 0.08
POPULARITY = 0.04
TURNOUT = 0.5
SLICE = 0.3
TRUE_SYSTEM = 0.6  # times the unexplained share

# The median spread of the systems' shifts is this many deviations of the noise, times a power of the unexplained share.
SHIFT = 0.5
SHIFT_POWER = 1.5
SCEPTICAL_SHIFT = 1.0  # the spread that someone who distrusts any judge would expect
APART = 0.7  # Systems whose mean scores spread by fewer deviations of the noise are close, and get a narrower prior.
CELL_SHARE = 0.6  # of those spreads that is left to a cell, beside the terms of its slice and its system

FAR_OUT = 4  # A standardised term is cut off at so many deviations.
ALIKE = 0.05  # Systems whose answers differ in less than this share are not told apart by their mean scores.
TINY = 1e-12


@dataclass(frozen=True)
class Terms:
    """The columns of each term have a row for each distinct answer."""

    scores: Array  # the judge's, and their mean where it gave none
    is_unscored: Flags
    columns: dict[str, Array]
    authors: sparse.csr_array
    parts: sparse.csr_array  # [answers, parts], the share of an answer's rows in each stratum with its own shift
    are_cells: bool  # whether the systems are cells of a grid of slices and true systems

    @classmethod
    def of(cls, answers: Answers, parts: Indices) -> Self:
        rows = answers.rows
        own_scores = answers.mean_of(rows.scores)
        is_unscored = np.isnan(own_scores)
        mean_score = np.nanmean(own_scores)
        centred = np.nan_to_num(own_scores - mean_score)
        between = _between_systems(answers, centred)

        disagreements = _disagreements(answers.mean_of(rows.other_scores), centred)
        panel = disagreements.sum(1) / max(disagreements.shape[1], 1)
        panel_between = _between_systems(answers, panel)

        by_question = averaging(rows.questions)
        question_scores = by_question @ (centred + panel - between - panel_between)[rows.answers]
        turnout = _turnout(answers)
        columns = {
            "level": np.ones(len(answers)),
            "score within": centred - between,
            "score between": between,
            "panel within": panel - panel_between,
            "panel between": panel_between,
            "further judges": disagreements,
            "curve": _standardised((centred + panel) ** 2),
            "curve between": between**2 - np.mean(between**2),
            "length": _standardised(answers.mean_of(rows.lengths)),
            "traits": _standardised(answers.mean_of(rows.traits)),
            "question's score": _standardised(question_scores[answers.questions]),
            "popularity": _standardised(np.log(answers.counts)),
            "turnout": 2 * (turnout - turnout.mean()),
            "unscored": is_unscored.astype(float),
        }
        if rows.nesting is not None:
            for name, codes in zip(("slices", "true systems"), rows.nesting.T, strict=True):
                columns[name] = (averaging(rows.answers) @ indicators(codes)).toarray()
        shaped = {name: values.reshape(len(answers), -1) for name, values in columns.items()}
        in_parts = averaging(rows.answers) @ indicators(parts)[:, 1:]
        return cls(mean_score + centred, is_unscored, shaped, answers.authors, in_parts, rows.nesting is not None)

    @property
    def matrix(self) -> sparse.csr_array:
        """All columns. The last are the systems' shifts: in their further strata, their unscored answers, and all."""
        unscored_shifts = scaled_rows(self.authors, self.is_unscored.astype(float))[:, self._has_unscored]
        return sparse.hstack(
            [np.hstack(list(self.columns.values())), self.parts, unscored_shifts, self.authors], format="csr"
        )

    def prior(self, noise: Noise) -> Prior:
        """Return the prior of the `matrix`'s coefficients."""
        deviation, unexplained = noise.deviation, noise.unexplained
        closeness = self._closeness(deviation)
        judges = self.columns["further judges"].shape[1]
        panel_weight = unexplained * judges / (judges + 1)  # Beside a poor judge, the others count as much as it does.
        means_and_deviations = {
            "level": (0, LEVEL),
            "score within": (-unexplained / 2, SLOPE_WITHIN),
            "score between": (0, SLOPE_BETWEEN * unexplained),
            "panel within": (panel_weight / 2, PANEL_SLOPE * unexplained),
            "panel between": (panel_weight, PANEL_SLOPE * unexplained),
            "further judges": (0, JUDGE_WEIGHT / np.sqrt(max(judges, 1))),
            "curve": (0, CURVE * deviation),
            "curve between": (0, CURVE_BETWEEN * unexplained),
            "length": (0, LENGTH * deviation * closeness),
            "traits": (0, TRAIT * deviation * closeness),
            "question's score": (0, QUESTION_SCORE * deviation),
            "popularity": (0, POPULARITY * deviation),
            "turnout": (0, TURNOUT * deviation),
            "unscored": (0, UNSCORED_LEVEL),
            "slices": (0, SLICE * deviation),
            "true systems": (0, TRUE_SYSTEM * unexplained * deviation),
        }
        each_column = [means_and_deviations[name] for name, values in self.columns.items() for _ in values.T]
        each_column += [(0, PART_SHIFT)] * self.parts.shape[1]
        each_column += [(0, UNSCORED_SHIFT)] * self._has_unscored.sum()
        means, deviations = np.transpose(each_column)

        noise_of_each = np.sqrt(deviation * noise.system_deviations)  # halfway from the common noise to its own
        noise_of_each *= CELL_SHARE if self.are_cells else 1
        shift_deviations = SHIFT * unexplained**SHIFT_POWER * closeness * noise_of_each
        return Prior(means, deviations, shift_deviations, SCEPTICAL_SHIFT * noise_of_each)

    def _closeness(self, deviation: float) -> float:
        """Return a factor up to 1. Systems that get much the same scores are likely to be judged alike too.

        Few systems can be close by chance, so one more that lies `APART` is added to them.
        """
        system_count = self.authors.shape[1]
        variance = self.columns["score between"].var() / (APART * deviation) ** 2
        return min(np.sqrt(variance + 1 / system_count), 1)

    @property
    def _has_unscored(self) -> Flags:
        return self.authors.T @ self.is_unscored.astype(float) > 0


def _between_systems(answers: Answers, values: Array) -> Array:
    """Return the part of each answer's value that is due to its systems, so that the rest has no mean in any system.

    Where no answer is shared, that is the mean value of its system.
    """
    by_system = averaging(answers.rows.systems) @ answers.copies
    overlap = (by_system @ answers.authors).toarray()
    levels = np.linalg.lstsq(overlap, by_system @ values, rcond=ALIKE)[0]
    return answers.authors @ levels


def _disagreements(other_scores: Array, centred: Array) -> Array:
    """Give each further judge the first one's scale and direction, and return by how much it scores higher."""
    standardised = _standardised(other_scores)
    directions = np.sign(centred @ standardised)
    differences = standardised * directions * centred.std() - centred[:, None]
    differences[np.isnan(other_scores)] = 0
    return differences[:, standardised.any(0)]


def _turnout(answers: Answers) -> Array:
    """Return the share of the systems that answered each answer's question. Hard questions are skipped more often."""
    rows = answers.rows
    system_count = answers.authors.shape[1]
    answered = np.unique(rows.questions * system_count + rows.systems) // system_count
    return np.bincount(answered)[answers.questions] / system_count


def _standardised(values: Array) -> Array:
    """Give each column a mean of 0 and a deviation of 1. What is missing, or never varies, becomes 0."""
    known = np.ma.masked_invalid(values)
    deviations = np.ma.masked_less(known.std(0), TINY)
    return np.ma.filled((known - known.mean(0)) / deviations, 0).clip(-FAR_OUT, FAR_OUT)
