"""`swap`: two texts are judged in both orders, so that exchanging them mirrors every result."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from ddbias_llm.core.correctors.base import Corrector
from ddbias_llm.core.correctors.mirrored import Mirrored
from ddbias_llm.core.two_passes import Fit
from ddbias_llm.data.examples import Examples
from ddbias_llm.data.schema import Schema
from ddbias_llm.data.sides import Sides
from ddbias_llm.errors import InputError, warn
from ddbias_llm.features.base import Featurizer
from ddbias_llm.features.difference import Difference
from ddbias_llm.models.both_orders import POSITION_BIAS, BothOrders
from ddbias_llm.models.language_model import LanguageModel
from ddbias_llm.models.prompts.settings import PromptSettings, ResolvedPrompt
from ddbias_llm.steps.methods import Method


class AsGiven:
    """Each row is judged as it is given. `Swapped` changes each step through these methods."""

    columns: ClassVar[list[str]] = []  # that the results gain

    def model(self, model: LanguageModel) -> LanguageModel:
        return model

    def featurizer(self, featurizer: Featurizer) -> Featurizer:
        return featurizer

    def corrector(self, corrector: Corrector) -> Corrector:
        return corrector

    def fit(self, corrector: Corrector, even_noise: float) -> Fit:
        return Fit(corrector, even_noise)

    def without_twins(self, examples: Examples, method: Method) -> Examples:
        return method.without_twins(examples)


@dataclass(frozen=True)
class Swapped(AsGiven):
    """Each row holds a pair of texts, and is judged in both orders."""

    columns: ClassVar = [POSITION_BIAS]

    sides: Sides
    label_range: tuple[float, float]

    def model(self, model: LanguageModel) -> LanguageModel:
        return BothOrders(model, self.sides, self.label_range)

    def featurizer(self, featurizer: Featurizer) -> Featurizer:
        return Difference(featurizer, self.sides)

    def corrector(self, corrector: Corrector) -> Corrector:
        return Mirrored(corrector, self.sides.exchange, self.sides.are_backward)

    def fit(self, corrector: Corrector, even_noise: float) -> Fit:
        """Give all intervals one width, since a band of the scale would not be mirrored."""
        return Fit(corrector, even_noise=1)

    def without_twins(self, examples: Examples, method: Method) -> Examples:
        """Count a pair in the other order as a copy too."""
        backward = self.sides.are_backward(examples.rows.inputs)[0]
        aligned = replace(examples, rows=self.sides.turned(examples.rows, backward))
        return replace(aligned.with_copies_together(), rows=examples.rows)


def with_sides(settings: PromptSettings, swap: Any) -> PromptSettings:
    """Check the argument `swap`. Where there is no prompt to name a row's fields, make them the two sides."""
    if swap is None:
        return settings
    names = list(swap) if isinstance(swap, Sequence) and not isinstance(swap, str) else []
    if not (len(names) == 2 and all(isinstance(name, str) for name in names) and names[0] != names[1]):
        raise InputError(f"swap={swap!r} must name two different fields, such as ('a', 'b').")
    settings = settings.over(PromptSettings(template="{{{}}}\n\n{{{}}}\n\n".format(*names)))
    if missing := [name for name in names if name not in settings.fields]:
        raise InputError(f"swap names {missing[0]!r}, but the prompt's fields are {list(settings.fields)}.")
    return settings


def choose_ordering(swap: Sequence[str] | None, prompt: ResolvedPrompt, schema: Schema) -> AsGiven:
    """Decide whether rows are judged as they are given, or in both orders."""
    if swap is None:
        return AsGiven()
    numbers = np.array(prompt.scale.numbers)
    if not (prompt.scale.coarse or np.allclose(numbers + numbers[::-1], numbers[0] + numbers[-1])):
        raise InputError("With swap, the choices' values must mirror each other, as 0, 0.5 and 1 do.")
    if schema.covariates:
        warn("A covariate is the same in both orders, so with swap it cannot favour a side and has no effect.")
    first, second = map(prompt.wording.fields.index, swap)
    return Swapped(Sides(first, second, (prompt.scale.low, prompt.scale.high)), prompt.label_range)
