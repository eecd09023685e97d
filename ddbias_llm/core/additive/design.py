"""One problem laid out for the solver: its observations, its terms, and their columns on the clean examples."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from ddbias_llm.core.additive.averaged import fit_averaged
from ddbias_llm.core.additive.links import Censored, Link, Observations, Probit
from ddbias_llm.core.additive.model import AdditiveModel
from ddbias_llm.core.additive.outliers import fit_robustly
from ddbias_llm.core.additive.point import fit_point
from ddbias_llm.core.additive.posterior import Posterior
from ddbias_llm.core.additive.priors import NUISANCES, Draws, Tuning
from ddbias_llm.core.additive.terms import FirstPassTerms, Term, first_pass_blocks, make_terms
from ddbias_llm.core.clean_set import CleanSet
from ddbias_llm.core.learner import Array, Indices

MANY_EXAMPLES = 200
CENSORINGS = 3  # A label may be exact, or at either end.
MIN_EXAMPLES_FOR_OUTLIERS = 8


class Diagnosis(NamedTuple):
    """What a fit says of each clean example."""

    held_out: Array  # its residual as predicted without its group, less the `proxy_effect`
    trust: Array  # 1, or less for a label that the others contradict
    proxy_effect: Array


@dataclass(frozen=True)
class Design:
    """Copies of an example are one observation, so there may be fewer observations than examples."""

    tuning: Tuning
    link: Link
    labels: Array  # [examples]
    first_pass: Array  # [examples]
    proxy: Array | None  # [examples, width]
    observation_of: Indices  # [examples]
    rows: Indices  # [observations], an example that stands for each
    seen: Observations
    groups: Indices  # [observations]
    kinds: list[str]  # of the terms, which name their priors
    terms: list[Term]
    blocks: dict[str, Array]  # the features of the observations

    @classmethod
    def of(cls, clean: CleanSet, problem: int, tuning: Tuning, first_pass_terms: FirstPassTerms) -> Self:
        labels = clean.labels[problem]
        first_pass, features = clean.first.of_problem(problem)
        ends = clean.bounds
        link = Probit(*ends, tuning.doubt) if clean.two_valued[problem] else Censored.of(labels, *ends)
        seen, rows, observation_of = _merge_copies(link.observe(labels, first_pass), clean.copies)

        blocks = first_pass_blocks(link.latent(first_pass)) | features
        blocks["group"] = _shared_groups(clean)
        proxy = None if clean.proxy is None else clean.proxy[problem]
        if proxy is not None:  # Copies may differ in it, so it is averaged like their labels.
            blocks["proxy"] = pd.DataFrame(proxy).groupby(observation_of).transform("mean").to_numpy()
        blocks = {name: block[rows] for name, block in blocks.items()}
        kinds, terms = map(list, zip(*make_terms(blocks, link, tuning, first_pass_terms), strict=True))
        return cls(
            tuning,
            link,
            labels,
            first_pass,
            proxy,
            observation_of,
            rows,
            seen,
            clean.groups[rows],
            kinds,
            terms,
            blocks,
        )

    @cached_property
    def columns(self) -> list[Array]:
        """Each term's columns, as an array [observations, width]."""
        return [term.basis(self.blocks[term.block]) for term in self.terms]

    @property
    def latent_first_pass(self) -> Array:
        """The observations' first pass, in the link's latent units."""
        return self.link.latent(self.first_pass)[self.rows]

    @property
    def spread(self) -> float:
        """The deviation of the latent first pass, or zero where no term may stretch it."""
        return float(self.latent_first_pass.std()) if "slope" in self.kinds else 0.0

    def fit(self, draws: Draws, seen: Observations) -> Posterior:
        """Fit the terms to these observations, by the method that suits their number."""
        method = fit_averaged if len(self.rows) <= MANY_EXAMPLES else fit_point
        return method(np.hstack(self.columns), seen, draws, self.groups)

    def fit_robustly(self, draws: Draws) -> tuple[Posterior, Array]:
        """Fit the terms with wrong labels weighed down. Also return the trust in each observation."""
        can_tell = len(self.rows) >= MIN_EXAMPLES_FOR_OUTLIERS and self.groups.max() > 0
        limit = self.tuning.outlier if can_tell else np.inf
        return fit_robustly(partial(self.fit, draws), self.seen, self.latent_first_pass, limit)

    def conclude(self, posterior: Posterior, trust: Array) -> tuple[AdditiveModel, Diagnosis]:
        """Turn a fit into the model that predicts new rows, and into what it says of the clean examples."""
        widths = [columns.shape[1] for columns in self.columns]
        coefficients = np.split(posterior.coefficients.copy(), np.cumsum(widths)[:-1])
        uncertainty = float(np.median(posterior.deviation)) - posterior.noise
        deviation = max(posterior.noise + self.tuning.moderation * uncertainty, 1e-12)

        moved_by_proxy = np.zeros(len(self.first_pass))
        if self.proxy is not None:
            # Its term is the last, and the shift the first. Predictions are for a proxy of zero.
            moved_by_proxy = self.proxy @ coefficients[-1]
            coefficients[0] -= self.blocks["proxy"].mean(0) @ coefficients[-1]
        latent = self.link.latent(self.first_pass) + posterior.held_out[self.observation_of]
        with_proxy = self.link.expected(latent, deviation)
        without_proxy = self.link.expected(latent - moved_by_proxy, deviation)
        diagnosis = Diagnosis(without_proxy - self.first_pass, trust[self.observation_of], with_proxy - without_proxy)

        kept = [number for number, kind in enumerate(self.kinds) if kind not in NUISANCES]
        terms = [self.terms[number] for number in kept]
        return AdditiveModel(terms, [coefficients[number] for number in kept], self.link, deviation), diagnosis


def _shared_groups(clean: CleanSet) -> Array:
    """Return each example's group, or NaN for a group that is only the copies of one row.

    What such copies show should be kept for that row, and not be put down to their group.
    """
    different = pd.Series(clean.copies).groupby(clean.groups).transform("nunique").to_numpy()
    return np.where(different > 1, clean.groups, np.nan)[:, None]


def _merge_copies(seen: Observations, copies: Indices) -> tuple[Observations, Indices, Indices]:
    """Make a row's copies one observation with all their weight, or their agreement would pass for a lack of noise.

    Also return an example for each observation, and the observation of each example.
    """
    observation_of = pd.factorize(CENSORINGS * copies + seen.censoring)[0]
    _, rows, counts = np.unique(observation_of, return_index=True, return_counts=True)
    target = np.bincount(observation_of, seen.target) / counts
    return Observations(target, seen.censoring[rows], counts / counts.min(), seen.has_free_noise), rows, observation_of
