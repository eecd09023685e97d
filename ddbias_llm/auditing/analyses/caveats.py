"""What to bear in mind when reading an audit: missing scores or labels, and signs that its assumptions fail."""

from collections.abc import Iterator
from itertools import compress

import numpy as np
import pandas as pd
from scipy import stats

from ddbias_llm.auditing.analyses.base import Result, Settings
from ddbias_llm.auditing.findings import Finding
from ddbias_llm.auditing.scored import ScoredRows
from ddbias_llm.core.learner import Array
from ddbias_llm.data.off_scale import is_off_scale

ENOUGH_LABELS = 15
NOT_RANDOM = 0.001  # the p-value below which the labelled rows are taken to be picked
TIE_BREAKING_SEED = (0, 1)  # No sampler has it. Ties broken in the sampler's order would make its draw look picked.


def find_caveats(rows: ScoredRows, settings: Settings) -> Result:
    return Result(notes=list(_caveats(rows)))


def _caveats(rows: ScoredRows) -> Iterator[Finding]:
    if is_off_scale(rows.scores, *rows.label_range):
        yield Finding.of("off scale", scale=rows.label_range)

    has_scores = rows.count_by_system() > 0
    has_labels = rows.sheet.has_labels
    if (unknown := ~has_scores & ~has_labels).any():
        yield Finding.of("systems without scores", systems=list(compress(rows.system_names, unknown)))
    if (unlabelled := has_scores & ~has_labels).any():
        yield Finding.of("systems without labels", systems=list(compress(rows.system_names, unlabelled)))

    if len(rows.sheet.labelled) < ENOUGH_LABELS:
        yield Finding.of("few labels", count=len(rows.sheet.labelled), enough=ENOUGH_LABELS)
    if _look_picked(rows, rows.first_pass):
        yield Finding.of("picked by score")
    elif _look_picked(rows, rows.text_traits["length"].to_numpy()):
        yield Finding.of("picked by length")

    if rows.unscored_count:
        yield _unscored_rows(rows)
    counts = {
        "rows with stand-ins": int(np.isnan(rows.scores).sum()),
        "empty rows": int(rows.is_empty.sum()),
    }
    yield from (Finding.of(code, count=count) for code, count in counts.items() if count)


def _unscored_rows(rows: ScoredRows) -> Finding:
    """Count the rows without a score and their labels, and name the systems that have most of them."""
    unscored = np.setdiff1d(np.arange(len(rows.sheet)), rows.positions)
    shares = pd.Series(rows.sheet.count_by_system(unscored) / rows.sheet.count_by_system(), rows.system_names)
    worst = shares[shares >= shares.max() / 2].sort_values(ascending=False, kind="stable")
    return Finding.of(
        "rows without scores",
        count=len(unscored),
        labelled=int(np.isin(unscored, rows.sheet.labelled).sum()),
        systems=worst.index.tolist() if len(shares) > 1 else [],
    )


def _look_picked(rows: ScoredRows, values: Array) -> bool:
    """Test, after Kolmogorov and Smirnov, that the labelled rows' percentiles within their strata are uniform.

    They are so under a random draw, once ties are broken at random.
    """
    rng = np.random.default_rng(TIE_BREAKING_SEED)
    shuffled = pd.Series(values).sample(frac=1, random_state=rng)
    by_stratum = shuffled.groupby(pd.Series(rows.strata))
    jittered_ranks = by_stratum.rank(method="first") - rng.random(len(values))
    percentiles = (jittered_ranks / by_stratum.transform("size")).sort_index().to_numpy()

    # Rows of one cluster are alike and may have been drawn together, so only the first of each is tested.
    _, first_of_each = np.unique(rows.clusters[rows.labelled], return_index=True)
    tested = percentiles[rows.labelled[first_of_each]]
    return bool(stats.ks_1samp(tested, stats.uniform.cdf).pvalue < NOT_RANDOM)
