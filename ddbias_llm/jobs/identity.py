"""What two runs, or two processes of one run, must have in common for their rows to belong in one file."""

import hashlib
from collections.abc import Mapping
from dataclasses import astuple
from typing import Any, NamedTuple, cast

import numpy as np

from ddbias_llm.data.rows import Rows
from ddbias_llm.models.served.model import ServedModel, describe
from ddbias_llm.steps.steps import Steps


class Identity(NamedTuple):
    """The input and the settings are compared exactly. The model's numbers vary a little from machine to machine.

    Journals record this, so what goes into the digests is part of their format.
    """

    input: str
    settings: str
    fit: list[float]  # the clean examples' first pass and errors, as shares of the range
    probe: list[float]  # the features of one text, which other weights would change
    rounding: float
    precision: str | None = None  # of a local model; the first journals did not record it

    @classmethod
    def of(cls, steps: Steps, input_digest: str, level: float) -> "Identity":
        wording, scale, label_range = steps.prompt
        probe = steps.read(Rows.of_texts([("A text by which to know the model.",) * len(wording.fields)]))
        scored, numbers = bool(steps.schema.judges), probe.values[0]
        settings: list[object] = [astuple(wording), astuple(cast(Any, scale)), label_range, scored]
        settings += [steps.rounding, level]
        settings += filter(None, (steps.parameters[name] for name in ("swap", "max_reply_tokens", "score_pattern")))
        settings += ["open-ended"] * steps.prompt.open_ended
        if steps.model.has_costly_replies:  # it was not asked, so only its name tells it from another
            model = steps.parameters["model"]
            settings.append(describe(model) if isinstance(model, ServedModel) else "written")
        if steps.examples and (fit := steps.fit):
            settings += [steps.parameters[name] for name in ("first_pass", "second_pass", "neighbours", "seed")]
            settings += [steps.examples.rows.texts, fit.clean.labels.tolist(), fit.clean.groups.tolist()]
            settings += ["confounded" not in fit.clean.first.features]
            numbers = np.r_[numbers, fit.clean.first.values[0], fit.errors[0], fit.corrector.proxy_effect[0]]
        numbers, features = numbers / np.ptp(label_range), np.nan_to_num(probe.vectors.ravel())
        digest = hashlib.sha256(ascii(settings).encode()).hexdigest()
        fit_numbers = np.nan_to_num(numbers).tolist()
        return cls(input_digest, digest, fit_numbers, features.tolist(), steps.rounding, steps.model.precision)

    @classmethod
    def recorded(cls, header: Mapping[str, Any]) -> "Identity":
        return cls(**{name: header[name] for name in cls._fields if name in header})

    def difference(self, other: "Identity") -> str | None:
        if self.input != other.input:
            return "the input"
        if self.precision and other.precision and self.precision != other.precision:
            return f"the precision (--dtype {self.precision} here, {other.precision} there)"
        tolerance = self.rounding
        same = (
            (self.settings, len(self.probe)) == (other.settings, len(other.probe))
            and np.allclose(self.fit, other.fit, rtol=0, atol=tolerance)
            and np.linalg.norm(np.subtract(self.probe, other.probe)) <= tolerance * np.linalg.norm(self.probe)
        )
        return None if same else "the fit (its model, clean examples or options)"
