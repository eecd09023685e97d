"""Whether the constants of the means' model carry over to a source on which they were not chosen."""

from collections.abc import Sequence
from itertools import product
from unittest import mock

import numpy as np
import pandas as pd

from benchmarks.audit.boards import Board
from benchmarks.audit.means import draw_boards, our_means, scored
from ddbias_llm.stats import leaderboard

LABELS = 10
CHOICES = {"SHIFT": (0.25, 0.5, 1.0), "SHIFT_POWER": (0.75, 1.5), "APART": (0.35, 0.7)}


def leave_sources_out(boards: Sequence[Board], draws: int) -> pd.DataFrame:
    """Choose the constants that matter most on all sources but one, and give the ranking's error on that one."""
    settings = list(product(*CHOICES.values()))
    errors = pd.DataFrame({board.name: [_error(board, setting, draws) for setting in settings] for board in boards})
    shipped = settings.index(tuple(getattr(leaderboard, name) for name in CHOICES))
    sources = errors.columns.str.partition("-").get_level_values(0)
    results = {}
    for name, source in zip(errors, sources, strict=True):
        best = np.log(errors.loc[:, sources != source]).mean(axis=1).idxmin()
        results[name] = {
            "chosen on the other sources": errors[name][best],
            "as shipped": errors[name][shipped],
            "worst setting": errors[name].max(),
        }
    return pd.DataFrame(results).T.rename_axis("set")


def _error(board: Board, setting: Sequence[float], draws: int) -> float:
    with mock.patch.multiple(leaderboard, **dict(zip(CHOICES, setting, strict=True))):  # type: ignore[call-overload]
        means = [our_means(one, "sheet") for one in draw_boards(board, LABELS, draws, "sheet")]
    return scored(means, board.truth)["ranking's error"]
