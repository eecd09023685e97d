"""A fit as plain data: all that an estimator learned, apart from the model that it corrects.

A `Fitted` holds arrays, names and settings. It holds no model, scorer or learner, so it pickles small and can go to a
worker. `runtime.saving` writes it to a folder or to bytes, and reads it back.
"""

import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from ddbias_llm.correction.classes import ClassFit
from ddbias_llm.correction.clean_set import CleanSet
from ddbias_llm.correction.line import FitOnLine, LabelLine
from ddbias_llm.correction.priors import BESIDE_STATES, PRIORS, Prior, Tuning
from ddbias_llm.correction.prompt import ResidualPrompt
from ddbias_llm.correction.ratios import InRatios
from ddbias_llm.correction.solver import Solver
from ddbias_llm.correction.two_passes import Blend, Corrector, Fit, Screened, State
from ddbias_llm.data.answers import Classes
from ddbias_llm.data.columns import Schema
from ddbias_llm.data.examples import Examples
from ddbias_llm.data.rows import Rows
from ddbias_llm.errors import InputError, warn
from ddbias_llm.features.base import Featurizer, LightSettings
from ddbias_llm.features.light import FEATURIZERS
from ddbias_llm.learner import Array, Flags, Output
from ddbias_llm.scorers.prompts import PromptSettings, ResolvedPrompt
from ddbias_llm.scorers.served.model import ServedModel


class AnotherModel(InputError):
    """The model in hand is not the one with which a fit was made."""


@dataclass(frozen=True)
class Fitted:
    """The record of one fit."""

    arguments: Mapping[str, Any]  # of the pipeline, as `recorded_arguments` gives them
    prompt: ResolvedPrompt
    reading: "ReadingSettings"
    schema: Schema  # the columns that a row has besides its texts
    examples: Examples
    first: Output  # the examples' first pass and features
    narrow: Flags  # whether the labels come from only one part of their range
    coefficients: State  # what the second pass learned, with its held-out predictions, from which intervals follow
    even_noise: float  # the prior probability that one width of interval suits all rows
    rounding: float  # how far the first pass and the features may move between runs, relative to their size
    direction: Array | None = None  # in which the features predict confounded labels, or unlabelled rows' first pass
    precision: str | None = None  # in which a local model read the examples
    probe: "Probe | None" = None  # how the model read the fixed texts, if it could
    line: LabelLine | None = None  # from the scorer's numbers to the labels, where those numbers have no units

    @property
    def clean(self) -> CleanSet:
        """The clean examples as a second pass sees them."""
        clean = self.examples.as_clean_set(
            self.first, self.prompt.label_range, self.prompt.open_ended, self.prompt.bounds
        )
        return replace(clean, narrow=self.narrow)

    @property
    def prompt_settings(self) -> PromptSettings:
        """The arguments from which the prompt was made."""
        return PromptSettings.among(self.arguments)

    @property
    def shows_examples(self) -> bool:
        """Whether the prompts for a new row show clean examples, so that predicting needs their texts."""
        prompt_weight = self.coefficients.get(f"weights.{ResidualPrompt.name}", 0)
        return self.arguments["first_pass"] == "context" or bool(np.any(prompt_weight))

    def restore(self, corrector: Corrector) -> Fit:
        """Give the coefficients to a new corrector of the fit's kind. Nothing is fitted, and no model is asked.

        A residual prompt within the corrector brings its learner along, which is first used to predict.
        """
        return kind_of_fit(self.prompt, self.line)(corrector.restore(self.clean, self.coefficients), self.even_noise)

    def arguments_with(self, **given: Any) -> dict[str, Any]:
        """Return the pipeline's arguments, in which those that are `given` and not None replace the recorded ones."""
        given = {name: value for name, value in given.items() if value is not None}
        arguments = {**self.arguments, **given}
        if "model" in given and arguments["tokenizer"] is Source.UNNAMED:
            arguments["tokenizer"] = None  # The model may lead to its own.
        for name in SOURCES:
            if arguments[name] is Source.UNNAMED:
                raise InputError(
                    f"This pipeline was fitted with a loaded {name} that has no name; supply it as {name}=."
                )
        for name, revision in REVISIONS.items():
            if name in given and given[name] != self.arguments[name]:
                arguments[revision] = None
        return arguments

    def probe_to_check(self) -> "Probe | None":
        """Return the probe. A fit that has none, but has its examples' texts, is checked on a few of those."""
        if self.probe or self.examples.traces is not None:
            return self.probe
        is_read_alone = not self.schema.judges and self.arguments["first_pass"] == "alone"
        values_repeat = is_read_alone and self.arguments["reply"] == "probabilities"
        return Probe.of_examples(self.examples.rows, self.first, values_repeat)

    def check_model(self, name: object, probe: "Probe", now: Output, rounding: float) -> None:
        """Refuse a model that reads the probe's rows very differently `now`, and warn of one that differs a little.

        `name` is what messages call the fit, and `rounding` is that of the model in hand.
        """
        span = float(np.ptp(self.clean.label_range))
        distance = probe.distance(now, span) / max(self.rounding, rounding)
        if distance > ANOTHER_MODEL:
            raise AnotherModel(
                f"{name} was fitted with another model, tokenizer or embedder than this one (it names "
                f"{self._source}). If that has moved, or was changed in memory, as by merging an adapter, supply it as "
                "model= or embedder=. Otherwise fit again."
            )
        if distance > 1:
            warn(f"The model reads texts a little differently than when {name} was fitted; if it changed, fit again.")

    @property
    def _source(self) -> str:
        for source in (self.arguments["model"], self.arguments["embedder"]):
            if isinstance(source, str | ServedModel):
                return source.url if isinstance(source, ServedModel) else source
        return "one without a name"


# The pipeline's arguments, with names in place of what is loaded.

SOURCES = ("model", "tokenizer", "embedder")
REVISIONS = {"model": "revision", "embedder": "embedder_revision"}
OF_ONE_MACHINE = ("device", "device_map", "dtype", "batch_size", "reply_log")


class Source(Enum):
    """Stands for a model, a tokenizer or an embedder that was given as an object without a name."""

    UNNAMED = "unnamed"


def recorded_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return a pipeline's arguments as plain data, without those that belong to one machine.

    A loaded model becomes its name, a folder its absolute path, and a Hub model is pinned to the commit in hand.
    """
    recorded = {name: value for name, value in arguments.items() if name not in OF_ONE_MACHINE}
    recorded |= {name: _name_of(recorded[name]) for name in SOURCES}
    for name, revision in REVISIONS.items():
        if isinstance(recorded[name], str) and not Path(recorded[name]).is_dir():
            recorded[revision] = _cached_commit(recorded[name], recorded[revision])
    return recorded


def _name_of(source: Any) -> str | ServedModel | Source | None:
    if source is None or isinstance(source, ServedModel):
        return source
    if not isinstance(source, str | os.PathLike):
        has_adapter = hasattr(source, "peft_config")  # Its name would be that of its base.
        source = getattr(source, "name_or_path", None)
        if has_adapter or not source:
            return Source.UNNAMED
    return str(Path(source).resolve()) if Path(source).is_dir() else os.fspath(source)


def _cached_commit(name: str, revision: str | None) -> str | None:
    """Return the commit of a Hub model that was loaded, which is the name of its folder in the Hub's cache."""
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):  # A loaded model may have any name.
        for file in ("adapter_config.json", "config.json"):
            if isinstance(path := try_to_load_from_cache(name, file, revision=revision), str):
                return Path(path).parent.name
    return revision


# How rows become a first pass and features, and which second pass learns from those.

SECOND_PASSES = ("auto", "prompt", "solve")


def _featurizer_names() -> tuple[str, ...]:
    return tuple(kind.__name__ for kind in FEATURIZERS)


@dataclass(frozen=True)
class ReadingSettings:
    """How rows are read. Coefficients hold only for rows that are read as the examples were, so a fit records this.

    A new fit has the defaults.
    """

    featurizers: tuple[str, ...] = field(default_factory=_featurizer_names)  # those that need no model, by class
    light: LightSettings = field(default_factory=LightSettings)
    bos_before_chats: bool = False  # whether a chat gets a BOS that its template lacks
    mean_pooling: bool = False  # whether a sentence encoder's last states are averaged, whatever its publisher set out
    answer_as_state: bool = False  # whether a server that has no hidden states gives its answer in their place
    seeks_probabilities: bool = True  # whether a server's chat is used where its completions give no probabilities
    knows_router: bool = True  # whether llama.cpp's router is asked through its own interface, and not OpenAI's
    keeps_high_scores: bool = False  # whether a whole score a little above the scale counts, and is not missing
    centred_codes: bool = True  # whether the middle digit of a residual prompt stands for the mean of its residuals
    guesses_from_twins: bool = True  # whether a rare "7" without its space is taken to go on as " 7" does

    def __post_init__(self) -> None:
        if unknown := set(self.featurizers) - set(_featurizer_names()):
            raise ValueError(f"the featurizer {min(unknown)} is not known")

    def make_featurizers(self, schema: Schema) -> list[Featurizer]:
        """Make the featurizers that need no model."""
        return [kind.for_fit(schema, self.light) for kind in FEATURIZERS if kind.__name__ in self.featurizers]


def default_tuning() -> Tuning:
    """Return the solver's own priors, together with those that the featurizers declare."""
    priors, beside_states = dict(PRIORS), dict(BESIDE_STATES)
    for featurizer in FEATURIZERS:
        priors |= featurizer.priors
        beside_states |= featurizer.priors_beside_states
    return Tuning(priors, beside_states)


def tuning_for_heads() -> Tuning:
    """Return the priors for the states of a head or a function, beside a first pass that is a line to the labels.

    The line was fitted to these very labels, which flatters the case of no bias, so that case starts less likely. A
    head is linear in its states, and what it misses lies outside their leading directions. So the kernel is nearly
    linear, and does not favour those.
    """
    usual = default_tuning()
    priors = {**usual.priors, "hidden": Prior(4, 1.5)}
    return replace(usual, priors=priors, width=30.0, no_bias_beside_states=0.1)


def kind_of_fit(prompt: ResolvedPrompt, line: LabelLine | None) -> type[Fit]:
    """Return what turns a fitted second pass into predictions for these answers."""
    if isinstance(prompt.scale, Classes):
        return ClassFit
    return FitOnLine if line else Fit


def make_second_pass(name: str, *prompts: Corrector, tuning: Tuning | None = None) -> Corrector:
    """Make one of the `SECOND_PASSES`. `prompts` has the residual prompt, if the model can read one."""
    solver = Solver(tuning or default_tuning())
    if name == "solve":
        return InRatios(solver)
    return InRatios(Screened(solver, *prompts) if name == "prompt" else Blend(solver, *prompts))


# Telling one model from another by how it reads some texts, since a name says little about weights.

# Saved fits record how these were read, so they must never change. They differ in subject and quality, so that a
# judge's answers to them are spread over its scale.
FIXED_TEXTS = (
    "Wonderful in every way. The staff were kind, the food was superb, and we will be back.",
    "Awful. It broke on the first day, and nobody answered my complaints.",
    "It was all right, though a little slow and rather dear.",
    "Water boils at 100 degrees Celsius at sea level, and sooner on a mountain.",
    "the moon is cheese cheese because 7 + 5 = 75",
    "Sorry, I cannot help with that.",
    "def mean(values): return sum(values) / len(values)",
    "El informe es claro, pero omite dos de los tres resultados.",
)
PROBED_EXAMPLES = 5
SHIFT_OF_AN_UNREAD_ROW = 0.5  # of the range
ANOTHER_MODEL = 3  # Readings that differ by more than this many times their rounding come from another model.


def fixed_rows(fields: int, numeric_fields: Collection[int]) -> Rows:
    """Fill a prompt's fields with the fixed texts. The texts of a row differ, or a pair would have no better side."""

    def value(row: int, field: int) -> str:
        position = (row + field) % len(FIXED_TEXTS)
        return str(position + 1) if field in numeric_fields else FIXED_TEXTS[position]

    return Rows.of_texts([tuple(value(row, field) for field in range(fields)) for row in range(len(FIXED_TEXTS))])


class Probe(NamedTuple):
    """How a model read some rows."""

    rows: Rows
    vectors: Array  # [1, rows, width]
    values: Array | None  # [1, rows], or None where they cannot be had again

    @classmethod
    def of_examples(cls, rows: Rows, first: Output, values_repeat: bool) -> Self:
        """Make a probe of a few clean examples, whose first passes are spread from the lowest to the highest."""
        ranked = np.argsort(first.values[0], kind="stable")
        chosen = np.unique(ranked[np.linspace(0, len(ranked) - 1, PROBED_EXAMPLES).astype(int)])
        read = first.take(chosen)
        return cls(Rows.of_texts(rows.take(chosen).texts), read.vectors, read.values if values_repeat else None)

    def distance(self, now: Output, span: float) -> float:
        """Return how differently the rows are read `now`, as a share of the vectors' length or the labels' `span`."""
        if self.vectors.shape != now.vectors.shape:
            return np.inf
        then = np.nan_to_num(self.vectors)
        moved = float(np.linalg.norm(np.nan_to_num(now.vectors) - then) / (np.linalg.norm(then) or 1))
        if self.values is None:
            return moved
        answered = ~(np.isnan(self.values) & np.isnan(now.values))
        shifts = np.nan_to_num(np.abs(now.values - self.values)[answered] / span, nan=SHIFT_OF_AN_UNREAD_ROW)
        return max(moved, float(shifts.mean()) if shifts.size else 0)
