"""Each system's win rate."""

import numpy as np
import pandas as pd

from ddbias_llm.auditing.analyses.base import Settings
from ddbias_llm.auditing.analyses.standings import Standings
from ddbias_llm.auditing.labelling.sampler import Queue, make_queue
from ddbias_llm.auditing.scored import ScoredRows
from ddbias_llm.core.learner import Array, Indices
from ddbias_llm.core.system_means import win_rates


def estimate_arena(rows: ScoredRows, settings: Settings) -> Standings:
    low, high = rows.layout.figure_range(rows.label_range)
    count = len(rows.system_names)
    present, systems = np.unique(rows.systems, return_inverse=True)
    systems = systems.reshape(rows.systems.shape)
    predictions, labels = rows.as_shares(rows.corrected_without_system), rows.as_shares(rows.labels)
    posterior = win_rates(predictions, labels, systems, rows.groups, settings.seed)
    draws = np.full((len(posterior.draws), count), np.nan)
    draws[:, present] = low + (high - low) * posterior.draws
    credit = pd.Series(rows.layout.credit(rows.as_shares(rows.scores)).ravel())
    judge = low + (high - low) * credit.groupby(rows.systems.ravel()).mean().reindex(range(count)).to_numpy()

    def width(systems: Indices, further_labels: Indices) -> Array:
        return (high - low) * posterior.widths(systems, further_labels, settings.level)

    scored = make_queue(systems, np.isnan(rows.labels), width, settings.seed)
    queue = Queue(rows.positions[scored.rows], scored.needs, scored.seed)
    return Standings(draws=draws, judge=judge, leagues=np.zeros(count, int), queue=queue)
