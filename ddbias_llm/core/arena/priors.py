"""How far the labels may differ from the judge, before they are seen. `label_model.py` has the coefficients.

Every prior is the wider, the more the judge disagrees with the labels. A judge can go wrong in three ways:

- An ordinary judge misjudges every system a little. The shifts are normal, with a log-normal deviation.
- A poor judge misjudges every system by much. Its shifts and its stretch have greater deviations.
- Either may be far off for a few systems, such as those of its own family. The judge's rating of such an outlier
  says nothing, so its true rating may be like that of any other system.

One normal prior cannot serve all three: it is too narrow for an outlier, and too wide for the systems beside it.

The intervals come from the open beliefs. Allowing for what is rare adds noise to an estimate whenever the judge is
ordinary, so the estimates come from sceptical beliefs, which ask more of the labels before they move a rating far.
"""

from itertools import product

import numpy as np
from scipy import stats

from ddbias_llm.core.arena.judge import JudgeFit
from ddbias_llm.core.arena.matches import Arena
from ddbias_llm.core.arena.posterior import Beliefs, Prior
from ddbias_llm.core.learner import Array

# The priors' deviations, for a judge that disagrees with the labels as much as those vary. Shifts are in logits.
TRAIT = 0.1  # of position and length, besides a share of the effect that they have on the judge
TRAIT_SHARE = 0.7
DISPUTE = 0.25
EXCESS = 0.6
FURTHER_SURPRISE = 0.2
SHIFT_WITHOUT_VOTE = 1.5
VOTE_NOISE_SHARE = 0.3  # of the chance error in a judge's rating, that is not the labels' too

# The deviations of the shifts and of the stretch are log-normal. Each has a median, and a deviation of its logarithm.
ORDINARY_SHIFT, POOR_SHIFT = (0.14, 0.6), (0.5, 0.4)
ORDINARY_STRETCH, POOR_STRETCH = (0.2, 0.6), (0.4, 0.6)
SHIFT_GRID = np.geomspace(0.025, 2.2, 9)
STRETCH_GRID = np.geomspace(0.08, 1.2, 4)

POOR_JUDGE_CHANCE = 0.4
OUTLIER_ODDS = 0.04  # of a system, before the judge's ratings are seen

# These take the place of the ordinary shift and of those two in the sceptical beliefs.
SCEPTICAL_SHIFT = (0.11, 0.75)
SCEPTICAL_POOR_JUDGE_CHANCE = 0.02
SCEPTICAL_OUTLIER_ODDS = 0.004

OUTLIER_BIAS = 1.5  # the deviation of the judge's error in an outlier's rating, in logits
OUTLIER_MARGIN = 0.3  # by which an outlier's true rating varies more than the judge's ratings of the others do
RATINGS_FREEDOM = 6  # of the Student distribution of the true ratings, which lets a system be far ahead
USUAL_SPREAD = 0.5  # of ratings, in logits
PRIOR_SYSTEMS = 2  # So many imagined systems with that spread temper the one that is seen.

PRIOR_LABELS = 3  # So many imagined labels, as noisy as a coin, temper each estimate of noise.
COIN_VARIANCE = 0.25


def open_beliefs(judge: JudgeFit) -> Beliefs:
    """A system that the judge sets far from all others is the likelier to be an outlier, by Bayes' rule."""
    gaps, variances = _beside_the_others(judge.ratings)
    if_outlier = stats.norm.pdf(gaps, scale=np.sqrt(variances + OUTLIER_BIAS**2))
    if_not = stats.t.pdf(gaps, RATINGS_FREEDOM, scale=np.sqrt(variances))
    return Beliefs(_grid_chances(ORDINARY_SHIFT, POOR_JUDGE_CHANCE), OUTLIER_ODDS * if_outlier / if_not)


def sceptical_beliefs(judge: JudgeFit) -> Beliefs:
    """Only labels count against a system, so one that is truly far ahead keeps its lead."""
    grid_chances = _grid_chances(SCEPTICAL_SHIFT, SCEPTICAL_POOR_JUDGE_CHANCE)
    return Beliefs(grid_chances, np.full(len(judge.ratings), SCEPTICAL_OUTLIER_ODDS))


def _grid_chances(ordinary_shift: tuple[float, float], poor_judge_chance: float) -> Array:
    ordinary = np.outer(_log_normal(SHIFT_GRID, *ordinary_shift), _log_normal(STRETCH_GRID, *ORDINARY_STRETCH))
    poor = np.outer(_log_normal(SHIFT_GRID, *POOR_SHIFT), _log_normal(STRETCH_GRID, *POOR_STRETCH))
    return ((1 - poor_judge_chance) * ordinary + poor_judge_chance * poor).ravel()


def _log_normal(grid: Array, median: float, log_deviation: float) -> Array:
    densities = np.exp(-((np.log(grid / median) / log_deviation) ** 2) / 2)
    return densities / densities.sum()


def _beside_the_others(ratings: Array) -> tuple[Array, Array]:
    """Return how far each rating is above the mean of the others, and the variance among those others."""
    count, centred = len(ratings), ratings - ratings.mean()
    gaps = centred * count / (count - 1)
    squares_of_others = centred @ centred - centred * gaps
    return gaps, (squares_of_others + PRIOR_SYSTEMS * USUAL_SPREAD**2) / (count - 2 + PRIOR_SYSTEMS)


def prior_of(arena: Arena, judge: JudgeFit) -> Prior:
    compared = arena.is_labelled & arena.has_vote
    labels, votes = arena.labels[compared], arena.votes[compared, 0]
    squared_error = tempered_mean((labels - votes) ** 2, COIN_VARIANCE)
    disagreement = min(squared_error / tempered_mean((labels - 0.5) ** 2, COIN_VARIANCE), 1)
    error_size = np.sqrt(disagreement * squared_error / COIN_VARIANCE)

    further_judges = arena.votes.shape[1] - 1
    for_each_further = np.full(further_judges, np.sqrt(disagreement / max(further_judges, 1)))
    vote_noise = VOTE_NOISE_SHARE * disagreement * judge.rating_variances
    other_deviations = np.r_[
        np.hypot(TRAIT * error_size, TRAIT_SHARE * np.sqrt(disagreement) * judge.trait_effects),
        DISPUTE * for_each_further,
        np.full(len(arena.systems_without_votes), SHIFT_WITHOUT_VOTE),
        EXCESS * np.sqrt(disagreement),
        FURTHER_SURPRISE * for_each_further,
    ]
    variances = [
        np.r_[(shift * error_size) ** 2 + vote_noise, stretch**2 * disagreement, other_deviations**2]
        for shift, stretch in product(SHIFT_GRID, STRETCH_GRID)
    ]
    gaps, variances_of_others = _beside_the_others(judge.ratings)
    return Prior(np.array(variances), -gaps, variances_of_others + OUTLIER_MARGIN**2)


def tempered_mean(values: Array, prior_value: float) -> float:
    return float((values.sum() + PRIOR_LABELS * prior_value) / (len(values) + PRIOR_LABELS))
