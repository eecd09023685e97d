"""Whether a judge is lenient or harsh overall: the weighted mean of its errors, as `core/agreement.py` estimates it.

The labels are net of the raters' offsets, and what stays unknown of those widens the interval. So do the rows
for which no label counts, whose corrected scores stand in for their labels in the figure itself.
"""

import numpy as np

from ddbias_llm.auditing.analyses.base import Settings
from ddbias_llm.auditing.analyses.compared import Compared
from ddbias_llm.auditing.findings import Finding
from ddbias_llm.auditing.scored import ScoredRows
from ddbias_llm.core.agreement import Estimate, draw_measures, estimate_of

FALSE_FINDINGS = 0.15  # A fair judge is found lenient or harsh with this share of 1 - level.
MIN_GROUPS = 4
ROUNDING = 1e-9  # of the range


def find_leniency(rows: ScoredRows, settings: Settings) -> Finding:
    """Like every bias it is the judge's own, so the interval allows for other questions under either `over`."""
    compared = Compared.of(rows, is_finite=False)
    sample, span = compared.sample, np.ptp(rows.label_range)
    positions = rows.positions[compared.rows]
    scores, labels = rows.scores[compared.rows], rows.sheet.labels[positions]
    has_score = np.isfinite(scores)
    if len(np.unique(sample.groups[has_score])) < MIN_GROUPS:
        return _finding("leniency unknown", Estimate(), span)

    unknown = rows.unknown[np.isfinite(rows.scores[rows.unknown])]
    total = sample.weights[has_score].sum() + len(unknown)
    shares = sample.weights * has_score / total
    offset = float(
        shares[has_score] @ (scores - labels)[has_score] + (rows.scores - rows.corrected)[unknown].sum() / total
    )
    scores, labels, unknown_scores = map(rows.as_shares, (scores, labels, rows.scores[unknown]))
    draws = draw_measures(scores, labels, sample, compared.two_valued, settings.seed, unknown_scores)
    rater_deviation = np.linalg.norm(shares @ rows.sheet.rater_loadings[positions])
    rater_noise = np.random.default_rng([settings.seed, 1]).normal(0, rater_deviation, len(draws["offset"]))
    offsets = span * draws["offset"] + rater_noise

    estimate = estimate_of(offset, offsets, sample, settings.level)
    strict = estimate_of(offset, offsets, sample, 1 - FALSE_FINDINGS * (1 - settings.level))
    if _excludes_zero(strict, span):
        return _finding("leniency found", estimate, span)
    if rows.is_much_unknown:
        return _finding("leniency unknown", estimate._replace(value=np.nan), span)
    return _finding("leniency possible" if _excludes_zero(estimate, span) else "leniency not seen", estimate, span)


def _excludes_zero(estimate: Estimate, span: float) -> bool:
    return max(estimate.lower, -estimate.upper) > ROUNDING * span


def _finding(code: str, estimate: Estimate, span: float) -> Finding:
    return Finding.of(code, effect=estimate.value, lower=estimate.lower, upper=estimate.upper, span=span)
