"""Kernel ridge regressions averaged by marginal likelihood, with exact leave-group-out predictions.

A setting is a kernel K and a penalty λ, under which y ~ N(0, s²(K + λI)) with the scale s integrated out. One more
setting says that y is noise. Removing a group changes each setting's evidence in closed form, so the held-out
predictions are nested: not even the averaging weights have seen the rows that they predict.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from ddbias_llm.core.folds import members_by_size
from ddbias_llm.core.learner import Array, Indices

PENALTIES = np.array([0.003, 0.03, 0.1, 0.3, 1, 3])
NOISE_PRIOR = 0.3


class Averaged(NamedTuple):
    dual: Array  # [kernels, batch, n]; a prediction is the sum over kernels of k(query, clean) @ dual
    held_out: Array  # [batch, n]


class AveragedRidge:
    def __init__(self, kernels: Iterable[Array], groups: Indices) -> None:
        """Each kernel is [batch, n, n]."""
        self._members = members_by_size(groups)
        self._vectors, spectra = [], []
        for kernel in kernels:
            values, vectors = np.linalg.eigh(kernel)
            self._vectors.append(vectors)
            spectra.append(values.clip(min=0)[:, None] + PENALTIES[:, None])
        self._spectra = np.stack(spectra)  # [kernels, batch, penalties, n], the eigenvalues of K + λI
        self._blocks = [self._precision_blocks(rows) for rows in self._members]

    def fit(self, targets: Array) -> Averaged:
        n = targets.shape[1]
        pairs = zip(self._vectors, self._spectra, strict=True)
        alpha = np.stack([(targets[:, None] @ vectors / spectrum) @ vectors.mT for vectors, spectrum in pairs])
        misfit = (alpha * targets[:, None]).sum(-1, keepdims=True)  # [kernels, batch, penalties, 1]
        log_det = np.log(self._spectra).sum(-1, keepdims=True)
        power = (targets**2).sum(1, keepdims=True)

        held_out = np.zeros_like(targets)
        for rows, block in zip(self._members, self._blocks, strict=True):
            errors = np.linalg.solve(block, alpha[..., rows, None])[..., 0]  # [kernels, batch, penalties, groups, size]
            weights = _posterior(
                misfit - (errors * alpha[..., rows]).sum(-1),
                log_det + np.linalg.slogdet(block).logabsdet,
                power - (targets[:, rows] ** 2).sum(-1),
                n - rows.shape[1],
            )
            held_out[:, rows] = (weights[..., None] * (targets[:, None, rows] - errors)).sum((0, 2))
        return Averaged((_posterior(misfit, log_det, power, n) * alpha).sum(2), held_out)

    def _precision_blocks(self, rows: Indices) -> Array:
        """The groups' diagonal blocks of (K + λI)⁻¹, [kernels, batch, penalties, groups, size, size]."""
        blocks = []
        for vectors, spectrum in zip(self._vectors, self._spectra, strict=True):
            own = vectors[:, rows]  # [batch, groups, size, n]
            scaled = (own / values[:, None, None] for values in spectrum.swapaxes(0, 1))
            blocks.append(np.stack([left @ own.mT for left in scaled], axis=1))
        return np.stack(blocks)


def _posterior(misfit: Array, log_det: Array, power: Array, n: int) -> Array:
    """Weights [kernels, batch, penalties, cases]. What they leave of 1 is on noise, which predicts zero."""
    kernels, batch, penalties, cases = misfit.shape
    evidence = -(n * np.log(misfit.clip(min=1e-300)) + log_det) / 2 + np.log((1 - NOISE_PRIOR) / kernels / penalties)
    noise = -n * np.log(power.clip(min=1e-300)) / 2 + np.log(NOISE_PRIOR)
    flat = np.concatenate([evidence.swapaxes(0, 1).reshape(batch, -1, cases), noise[:, None]], axis=1)
    return softmax(flat, axis=1)[:, :-1].reshape(batch, kernels, penalties, cases).swapaxes(0, 1)
