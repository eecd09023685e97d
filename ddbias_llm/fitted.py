"""All that differs between releases in how a fit is made. A saved fit, or an unfinished run, keeps its own for good."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar

import numpy as np

from ddbias_llm.correction import legacy as format_1
from ddbias_llm.correction.blend import Blend, Screened
from ddbias_llm.correction.legacy import KernelSolver, LatentSolver
from ddbias_llm.correction.priors import BESIDE_STATES, PRIORS, Tuning
from ddbias_llm.correction.solver import Solver
from ddbias_llm.correction.two_passes import EVEN_NOISE, Corrector
from ddbias_llm.data.columns import Schema
from ddbias_llm.data.examples import Examples
from ddbias_llm.data.rows import Rows, numbers_in
from ddbias_llm.data.scores import Conversion, find_conversions
from ddbias_llm.features.base import Featurizer, LightSettings
from ddbias_llm.features.columns import FEATURIZERS
from ddbias_llm.learner import Array
from ddbias_llm.scorers.backend import Backend
from ddbias_llm.scorers.prompts import GuessedPrompt, PromptSettings, ResolvedPrompt

SECOND_PASSES = ("auto", "prompt", "solve")
USUAL_SCALES = ((0, 1), (1, 5), (0, 5), (0, 10), (0, 100))


def default_tuning() -> Tuning:
    """Return the solver's own priors, together with those that the featurizers declare."""
    priors, beside_states = dict(PRIORS), dict(BESIDE_STATES)
    for featurizer in FEATURIZERS:
        priors |= featurizer.priors
        beside_states |= featurizer.priors_beside_states
    return Tuning(priors, beside_states)


def _with_usual_ends(labels: Array) -> Array:
    """Add the ends of the first usual scale that holds the labels, since a model can write no number beyond its own."""
    holding = [(low, high) for low, high in USUAL_SCALES if low <= labels.min() < labels.max() <= high]
    return np.r_[labels, holding[0]] if holding else labels


@dataclass(frozen=True)
class Method:
    """Today's method. Its fields can be tuned freely, since they are saved. Any other change needs a new `number`."""

    number: ClassVar[int] = 3
    mean_pooling: ClassVar[bool] = False  # of a sentence encoder, whatever its publisher set out
    seeks_probabilities: ClassVar[bool] = True  # in a server's chat, where its completions give none

    tuning: Tuning = field(default_factory=default_tuning)
    light: LightSettings = field(default_factory=LightSettings)
    even_noise: float = EVEN_NOISE
    open_ends: bool = field(default=True, kw_only=True)  # whether labels may lie beyond a scale that was guessed
    knows_router: bool = field(default=True, kw_only=True)  # of llama.cpp, which is else asked as OpenAI's API is
    bos_before_chats: bool = field(default=False, kw_only=True)  # whether a chat gets a BOS that its template lacks

    def record(self) -> dict[str, Any]:
        """Return what is saved of it, which `recorded_method` reads."""
        return {"number": self.number, **asdict(self)}

    def prompt(self, settings: PromptSettings, examples: Examples, swapped: bool, warned: set[str]) -> ResolvedPrompt:
        """Settle the wording and the scale. Where none is stated, the scale is guessed from the examples."""
        labels, scores = examples.labels, examples.rows.scores
        if not self.open_ends:
            return ResolvedPrompt(*settings.resolve(labels, warned))
        if scores is None:  # A pair is mirrored about the middle of its scale, which other ends would move.
            return settings.resolve(labels if swapped else _with_usual_ends(labels), warned)
        prompt, given = settings.resolve(labels, warned), numbers_in(scores.iloc[:, 0])
        # Labels of 0 and 1 are no verdicts if the judge's scores go further.
        goes_further = np.any((given < prompt.scale.low) | (given > prompt.scale.high))
        return GuessedPrompt(*prompt) if goes_further and not settings.states_range else prompt

    def without_twins(self, examples: Examples) -> Examples:
        """See to it that no held-out example has a copy among the others."""
        return examples.with_copies_together()

    def stand_ins(self, clean: Rows, scale: tuple[float, float]) -> list[Conversion]:
        """Find how each further judge's scores are put on the first judge's scale, where that has none."""
        return [] if clean.scores is None else find_conversions(clean.scores, scale)

    def wants_states(self, backend: Backend) -> bool:
        return backend.has_states

    def featurizers(self, schema: Schema) -> list[Featurizer]:
        """Make the featurizers that need no model. A saved method has no priors for later ones, and goes without."""
        known = [kind for kind in FEATURIZERS if set(kind.priors) <= set(self.tuning.priors)]
        return [kind.for_fit(schema, self.light) for kind in known]

    def corrector(self, second_pass: str, *prompts: Corrector) -> Corrector:
        """Make the second pass of this name. `prompts` has the residual prompt, if the model can read one."""
        if second_pass == "solve":
            return self.solver()
        return Screened(self.solver(), *prompts) if second_pass == "prompt" else self.blend(*prompts)

    def solver(self) -> Corrector:
        return Solver(self.tuning)

    def blend(self, *prompts: Corrector) -> Corrector:
        return Blend(self.solver(), *prompts)


@dataclass(frozen=True)
class Format2(Method):
    """The method of releases 0.2 and 0.3."""

    number = 2
    seeks_probabilities = False

    def stand_ins(self, clean: Rows, scale: tuple[float, float]) -> list[Conversion]:
        """Further judges stand in as they are."""
        return []

    def solver(self) -> Corrector:
        return LatentSolver(self.tuning)


@dataclass(frozen=True)
class Format1(Format2):
    """The method of release 0.1."""

    number = 1
    mean_pooling = True

    even_noise: float = 1.0
    open_ends: bool = field(default=False, kw_only=True)
    knows_router: bool = field(default=False, kw_only=True)
    bos_before_chats: bool = field(default=True, kw_only=True)

    def record(self) -> dict[str, Any]:
        return {"number": self.number}

    def without_twins(self, examples: Examples) -> Examples:
        return examples.merged()

    def wants_states(self, backend: Backend) -> bool:
        """A server without hidden states gives its number in their place."""
        return True

    def featurizers(self, schema: Schema) -> list[Featurizer]:
        return []

    def solver(self) -> Corrector:
        return KernelSolver()

    def blend(self, *prompts: Corrector) -> Corrector:
        return format_1.make_blend(*prompts)


def recorded_method(record: Mapping[str, Any]) -> Method:
    if record["number"] == Format1.number:
        return Format1()
    kind = Format2 if record["number"] == Format2.number else Method
    tuning, light = Tuning.of(record["tuning"]), LightSettings(**record["light"])
    # A record that lacks one of these was made as the first release made it.
    later = ("open_ends", "knows_router", "bos_before_chats")
    since_format_4 = {name: bool(record.get(name, getattr(Format1, name))) for name in later}
    return kind(tuning, light, record["even_noise"], **since_format_4)
