"""What two runs, or two processes of one run, must have in common for their rows to belong in one file."""

import hashlib
from dataclasses import astuple
from typing import NamedTuple

import numpy as np

from ddbias_llm.predictor import Predictor


class Identity(NamedTuple):
    """The input and the settings are compared exactly. The model's numbers vary a little from machine to machine.

    Journals record this, so what goes into the digests is part of their format.
    """

    input: str
    settings: str
    fit: list[float]  # the clean examples' first pass and errors, as shares of the range
    probe: list[float]  # the features of one text, which other weights would change
    rounding: float

    @classmethod
    def of(cls, predictor: Predictor, input_digest: str, level: float) -> "Identity":
        core, reader = predictor.core, predictor.reader
        wording, scale, label_range = reader.prompt
        settings: list[object] = [astuple(wording), astuple(scale), label_range, reader.scored, reader.rounding, level]
        probe = predictor.probe(("A text by which to know the model.",) * len(predictor.fields))
        fit = probe.values[0]
        if core:
            settings += [core.first_pass, core.second_pass, core.neighbours, core.seed, predictor.examples.rows]
            settings += [core.labels_.tolist(), core.groups_.tolist(), core.guide_ is None]
            fit = np.r_[fit, core.first_.values[0], core.errors_[0], core.proxy_effect_[0]]
        digest = hashlib.sha256(ascii(settings).encode()).hexdigest()
        shares = fit / np.ptp(predictor.label_range)
        return cls(
            input_digest, digest, shares.tolist(), np.ravel(np.asarray(probe.features)).tolist(), reader.rounding
        )

    def difference(self, other: "Identity") -> str | None:
        if self.input != other.input:
            return "the input"
        tolerance = self.rounding
        same = (
            (self.settings, len(self.probe)) == (other.settings, len(other.probe))
            and np.allclose(self.fit, other.fit, rtol=0, atol=tolerance)
            and np.linalg.norm(np.subtract(self.probe, other.probe)) <= tolerance * np.linalg.norm(self.probe)
        )
        return None if same else "the fit (its model, clean examples or options)"
