"""The first judge's score from which rows should pass, for a wanted precision or recall. See `core/cutoff.py`."""

from numbers import Real

import numpy as np

from ddbias_llm.auditing.analyses.base import Settings
from ddbias_llm.auditing.analyses.compared import Compared, sample_of
from ddbias_llm.auditing.findings import Finding
from ddbias_llm.auditing.scored import ScoredRows
from ddbias_llm.core.cutoff import Aim, Cutoff, choose_cutoff
from ddbias_llm.errors import InputError

DECIMALS = 12  # to which a score is rounded after a change of units


def find_threshold(
    rows: ScoredRows, settings: Settings, precision: float | None, recall: float | None
) -> tuple[Cutoff, Finding]:
    """Return the cutoff on the judge's own scale, and what there is to say about it."""
    aim, wanted = _aim(precision, recall)
    compared = Compared.of(rows, is_finite=not settings.allows_for_other_questions)
    if not compared.two_valued:
        low, high = rows.label_range
        raise InputError(f"threshold needs two-valued labels, such as pass and fail: each must be {low:g} or {high:g}.")
    if rows.is_much_unknown:
        raise InputError(
            f"No label stands for {len(rows.unknown):,} of the {len(rows):,} rows, so no threshold can be shown. "
            "Label rows that `ddbias label` draws at random."
        )
    has_score = np.isfinite(rows.scores[compared.rows])
    kept, labels = compared.rows[has_score], rows.as_shares(compared.labels[has_score])
    if not labels.any():
        raise InputError("No row with a score has the higher of the two labels yet; label more rows first.")

    sample = sample_of(rows, kept, compared.sample.is_finite)
    scores = rows.to_scale(rows.scores)
    unknown = scores[rows.unknown]
    cutoff = choose_cutoff(scores[kept], labels, sample, aim, wanted, settings.level, unknown[np.isfinite(unknown)])
    if rows.scale not in (None, rows.label_range):
        cutoff = cutoff._replace(value=round(cutoff.value, DECIMALS))
    return cutoff, Finding.of("threshold", cutoff=cutoff, aim=aim, wanted=wanted, labels=len(kept))


def _aim(precision: float | None, recall: float | None) -> tuple[Aim, float]:
    if (precision is None) == (recall is None):
        raise InputError("threshold takes either precision or recall, as in threshold(precision=0.9).")
    aim: Aim = "recall" if precision is None else "precision"
    wanted = recall if precision is None else precision
    if not (isinstance(wanted, Real) and 0 < wanted <= 1):
        raise InputError(f"{aim}={wanted!r} must be a number above 0 and at most 1.")
    return aim, float(wanted)
