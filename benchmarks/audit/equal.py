"""How often equal systems get a winner. They are made by dealing each question's real answers out at random."""

import numpy as np
import pandas as pd

from benchmarks.audit.boards import Board
from benchmarks.audit.means import LEVEL
from ddbias_llm.auditing.analyses.ranking import rank_systems
from ddbias_llm.auditing.scored import Settings

SYSTEM_COUNTS = (2, 12)
QUESTIONS = 30
LABELS = (5, 25, 30)


def false_winners(board: Board, draws: int) -> pd.Series:
    shares = {}
    for systems in SYSTEM_COUNTS:
        for labels in LABELS:
            rngs = (np.random.default_rng([systems, labels, draw]) for draw in range(draws))
            winners = [_has_winner(_dealt(board, systems, rng).with_random_labels(labels, rng)) for rng in rngs]
            shares[f"{systems} systems, {labels} labels"] = np.mean(winners)
    return pd.Series(shares)


def _dealt(board: Board, systems: int, rng: np.random.Generator) -> Board:
    by_question = [rows for rows in board.table.groupby("group").indices.values() if len(rows) >= systems]
    chosen = rng.choice(len(by_question), QUESTIONS, replace=False)
    positions = np.concatenate([rng.permutation(by_question[number])[:systems] for number in chosen])
    return board.take(positions, np.tile(np.arange(systems), QUESTIONS), np.repeat(np.arange(QUESTIONS), systems))


def _has_winner(board: Board) -> bool:
    headline = rank_systems(board.rows, Settings(LEVEL, 0)).headline
    assert headline
    return not headline.facts["rivals"]
