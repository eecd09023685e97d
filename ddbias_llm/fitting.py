"""The way from a pipeline's arguments to its `Passes`: check them, load what they name, and fit or restore the rest.

Torch is imported last, so that no mistake in the arguments waits for it.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from numbers import Integral
from types import SimpleNamespace
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
import pandas as pd

from ddbias_llm.correction.line import LabelLine, usual_ends
from ddbias_llm.correction.prompt import ResidualPrompt
from ddbias_llm.correction.two_passes import Corrector, Fit
from ddbias_llm.data.answers import Choices
from ddbias_llm.data.columns import Schema, diagnose_covariates
from ddbias_llm.data.examples import Confounded, Examples
from ddbias_llm.data.replies import ReplyReader
from ddbias_llm.data.rows import LabelReader, as_items, check_columns, check_within, name_rows, numbers_in
from ddbias_llm.data.scores import find_conversions, have_other_units
from ddbias_llm.data.sides import check_sides
from ddbias_llm.errors import InputError, check_choice, check_count
from ddbias_llm.features.base import WITHOUT_TEXTS, placeholders
from ddbias_llm.features.light import GivenColumns
from ddbias_llm.features.vectors import ConfoundedDirection, load_embedder
from ddbias_llm.findings import Diagnostic, summary
from ddbias_llm.fitted import (
    SECOND_PASSES,
    AnotherModel,
    Fitted,
    Probe,
    ReadingSettings,
    make_second_pass,
    recorded_arguments,
    tuning_for_heads,
)
from ddbias_llm.learner import Array, Output
from ddbias_llm.pairs import AsGiven, choose_ordering, with_sides
from ddbias_llm.prediction import Passes, diagnose_mass, diagnose_shortening
from ddbias_llm.scorers.arrays import ArrayModel, arguments_for_arrays, takes_arrays
from ddbias_llm.scorers.backend import Backend, ReplyLog, ReplySettings
from ddbias_llm.scorers.base import (
    NUMERIC_MASS,
    GivenScores,
    Scorer,
    Scores,
    by_name,
    in_own_units,
    read_example_scores,
)
from ddbias_llm.scorers.heads import (
    STATES,
    NumericModel,
    OnScale,
    function_model,
    has_head,
    is_function,
    out_of_pipeline,
    template_for,
)
from ddbias_llm.scorers.language_model import MODELS, InContext, LanguageModel, cross_fitted_scores
from ddbias_llm.scorers.prompts import GuessedPrompt, PromptSettings, ResolvedPrompt
from ddbias_llm.scorers.served.model import ServedModel
from ddbias_llm.scorers.served.server import Server

Loaded = TypeVar("Loaded")
Model = LanguageModel | NumericModel

FIRST_PASSES = ("alone", "context")
DEFAULT_NEIGHBOURS = 8
MAX_SHOWN_EXAMPLES = 500
LOADING = ("tokenizer", "device", "device_map", "dtype", "revision")  # the arguments that only a local model takes
USUAL_SCALES = ((0, 1), (1, 5), (0, 5), (0, 10), (0, 100))


class Builder:
    """Makes the `Passes` for one call of a pipeline, and gathers in `diagnostics` what it notices on the way.

    `loaded` keeps the models between calls. A local model takes the `precision` of a saved fit, if one is given.
    """

    plentiful_rows: ClassVar = "confounded"  # what the rows without trusted labels are called
    _passes_kind: ClassVar[type[Passes]] = Passes
    _direction_kind: ClassVar[type[ConfoundedDirection]] = ConfoundedDirection

    def __init__(self, arguments: Mapping[str, Any], loaded: dict[Hashable, Any], precision: str | None = None) -> None:
        self._reading = ReadingSettings()
        if takes_arrays(arguments["model"]):
            arguments = arguments_for_arrays(arguments)
            self._reading = ReadingSettings(featurizers=(GivenColumns.__name__,))  # A vector has no style or spelling.
        self._given = given = SimpleNamespace(**arguments)
        given.model, given.tokenizer = out_of_pipeline(given.model, given.tokenizer)
        self._loaded, self._precision = loaded, precision
        self._is_worded = given.template is not None or given.instruction is not None
        self.diagnostics: list[Diagnostic] = []

    @cached_property
    def settings(self) -> PromptSettings:
        """The prompt's arguments, with what the model's folder records in place of those that were not given."""
        settings = with_sides(self._worded(), self._given.swap)
        if settings.classes is not None:
            raise InputError("This model was fine-tuned on classes, so DDbiasClassifier is what corrects it.")
        return settings

    @property
    def label_reader(self) -> LabelReader:
        return self.settings.label_reader

    def as_label(self, answer: float) -> Any:
        """Return the label that stands for an answer which was read from a reply."""
        return float(self.settings.resolve().in_label_units(np.array(answer)))

    @cached_property
    def writes_answers(self) -> bool:
        """Whether the model, if there is one, is a language model. A head or a function computes its number."""
        model, revision = self._given.model, self._given.revision
        return not (is_function(model) or self._load(has_head, model, revision=revision))

    def name_fields(self, texts: Any) -> Self:
        """Where a head or a function has no template, take the fields of its rows from these inputs."""
        if texts is not None and not self.writes_answers and not self._is_worded:
            self._use_template(template_for(as_items(texts, "texts")))
        return self

    def keep_fields(self, passes: Passes) -> Self:
        """Read further rows with the fields that these fitted passes have."""
        if not self.writes_answers:
            self._use_template(passes.arguments["template"])
        return self

    def _use_template(self, template: str | None) -> None:
        self._given.template, self._is_worded = template, True
        vars(self).pop("settings", None)

    def examples(self, texts: Any, labels: Any, **columns: Any) -> Examples:
        """Check and read labelled rows. `columns` are the further arguments of `Examples.of`."""
        if texts is None and columns.get("scores") is not None:
            if self._given.model is not None or self._given.embedder is not None:
                raise InputError("A model or an embedder needs texts to read; give them, or leave it out.")
            self._reading = ReadingSettings(light=WITHOUT_TEXTS)
            texts = placeholders(self.settings.fields, columns["scores"], numbered=True)
        elif not self.writes_answers:
            self.name_fields(texts := as_items(texts, "texts"))
        return Examples.of(texts, labels, self.settings.fields, self.label_reader, **columns)

    def examples_of_pairs(self, pairs: Sequence[Any]) -> Examples:
        """Check and read the (text, label) pairs of a `Prompt`."""
        return Examples.of_pairs(pairs, self.settings.fields, self.label_reader)

    def unfitted(self, schema: Schema) -> Passes:
        """Make the passes that give the first pass alone."""
        self._check(schema)
        prompt = self._resolve_prompt(None) if self.writes_answers else self.settings.resolve()
        ordering = self._ordering(prompt, schema)
        return self._passes(prompt, schema, ordering, self._model(prompt, ordering), None, np.zeros(0))

    def fit(self, examples: Examples, confounded: Any = None) -> Passes:
        """Make the first pass over the clean examples, and learn the correction from it."""
        schema = Schema.of(examples.rows)
        self._check_fit(examples, confounded)
        self._check(schema)
        self.diagnostics += diagnose_covariates(examples.rows)
        usual = self._ends_in_other_units(examples)
        needs_line = bool(usual) or not (schema.judges or self.writes_answers or self._is_on_scale)
        prompt = self.settings.resolve(examples.labels) if needs_line else self._prompt_for(examples)
        of_scores = in_own_units(prompt, usual) if usual else prompt
        check_within(examples.labels, examples.rows.names, *prompt.bounds)
        ordering = self._ordering(prompt, schema)

        rows, unreadable = schema.conform(examples.rows, of_scores.score_reader(self._given.score_pattern))
        examples, copies = ordering.with_copies_together(replace(examples, rows=rows))
        if rows.scores is not None:
            ends = of_scores.scale.low, of_scores.scale.high
            schema = replace(schema, stand_ins=find_conversions(rows.scores, ends))
        model = self._model(prompt, ordering)
        self._diagnose_states(model)
        scored = self._score_examples(examples, of_scores, schema, model).as_output()
        examples, scored = examples.answered(replace(scored, diagnostics=[*unreadable, *copies, *scored.diagnostics]))

        line = LabelLine.of(scored.values[0], examples.labels, examples.weights) if needs_line else None
        passes = self._passes(prompt, schema, ordering, model, examples, scored.values[0], line)
        scored = passes.in_label_units(scored)
        if confounded is not None:
            passes, shortened = self._with_direction(passes, confounded)
            scored = replace(scored, shortened=scored.shortened | shortened)
        first = passes.with_features(examples.rows, scored)
        passes = passes.learn(examples, first, self._second_pass(model, bool(line) and STATES in first.features))
        self.diagnostics += summary(diagnose_fit(passes, first), len(examples.rows))
        return passes

    def restore(self, fitted: Fitted, name: object) -> Passes:
        """Give a fit its model, and check that this is the one that it was made with. Messages call the fit `name`."""
        self._reading = fitted.reading
        if fitted.line and not fitted.schema.judges and self.writes_answers:
            raise AnotherModel(
                f"{name} was fitted with a head or a function, and this model is neither. If the head was added or "
                "trained in memory, supply that model as model=."
            )
        self._check(fitted.schema)
        ordering = self._ordering(fitted.prompt, fitted.schema)
        model = self._model(fitted.prompt, ordering)
        examples, first_pass = fitted.examples, fitted.first.values[0]
        passes = self._passes(fitted.prompt, fitted.schema, ordering, model, examples, first_pass, fitted.line)
        if isinstance(model, ArrayModel):  # It answers only behind examples, so their first pass is the probe.
            again = cross_fitted_scores(model, examples, self._given.seed).as_output()
            own = Probe(examples.rows, fitted.first.vectors, fitted.first.values)
            fitted.check_model(name, own, passes.with_features(examples.rows, again), passes.rounding)
        elif probe := fitted.probe_to_check():
            fitted.check_model(name, probe, passes.read(probe.rows), passes.rounding)
        if fitted.direction is not None:
            passes = replace(passes, featurizers=[*passes.featurizers, self._direction_kind(fitted.direction)])
        return replace(passes, fit=fitted.restore(ordering.corrector(self._second_pass(model))), probe=fitted.probe)

    # The prompt and its scale.

    def _resolve_prompt(self, labels: Array | None) -> ResolvedPrompt:
        """Settle the wording and the scale. Where no scale is stated, it is guessed from the `labels`."""
        prompt = self.settings.resolve(labels)
        if guess := self.settings.guess_remark(labels):
            self.diagnostics.append(Diagnostic("no scale", guess, once=True))
        if order := self.settings.order_remark:
            self.diagnostics.append(Diagnostic("order of choices", order, once=True))
        return prompt

    def _prompt_for(self, examples: Examples) -> ResolvedPrompt:
        labels, scores = examples.labels, examples.rows.scores
        if self.settings.limits and isinstance(self._given.model, ArrayModel | None):  # No model writes on the scale.
            return self.settings.resolve(labels)
        if scores is None:
            # A pair is mirrored about the middle of its scale, which other ends would move.
            return self._resolve_prompt(labels if self._given.swap else _with_usual_ends(labels))
        prompt, given = self._resolve_prompt(labels), numbers_in(scores.iloc[:, 0])
        # Labels of 0 and 1 are no verdicts if the judge's scores go further.
        goes_further = np.any((given < prompt.scale.low) | (given > prompt.scale.high))
        return GuessedPrompt(*prompt) if goes_further and not self.settings.states_range else prompt

    @property
    def _is_on_scale(self) -> bool:
        """Whether the model is a function whose scale was stated. A head's logits are on no scale."""
        return is_function(self._given.model) and not (self.settings.scale is None and self.settings.choices is None)

    def _ends_in_other_units(self, examples: Examples) -> tuple[float, float] | None:
        """Return the usual ends of given scores that have no scale, if the labels' range is plainly not theirs."""
        settings, scores = self.settings, examples.rows.scores
        has_range_alone = settings.label_range is not None and settings.scale is None and settings.choices is None
        if scores is None or self._given.swap or not has_range_alone:
            return None
        numbers = ReplyReader(pattern=self._given.score_pattern).column(scores.iloc[:, 0])
        bounds = settings.resolve(examples.labels).bounds
        return usual_ends(numbers) if np.isfinite(bounds).all() and have_other_units(numbers, *bounds) else None

    def _worded(self) -> PromptSettings:
        given = self._given
        own = PromptSettings(
            given.template, given.instruction, given.scale, given.step, given.label_range, given.choices
        )
        return own.over(self._load(PromptSettings.recorded, given.model, revision=given.revision))

    def _ordering(self, prompt: ResolvedPrompt, schema: Schema) -> AsGiven:
        if self._given.swap and schema.covariates:
            words = "A covariate is the same in both orders, so with swap it cannot favour a side and has no effect."
            self.diagnostics.append(Diagnostic("covariates of pairs", words))
        return choose_ordering(self._given.swap, prompt)

    # The parts.

    def _passes(
        self,
        prompt: ResolvedPrompt,
        schema: Schema,
        ordering: AsGiven,
        model: Model | None,
        examples: Examples | None,
        first_pass: Array,
        line: LabelLine | None = None,
    ) -> Passes:
        """Put together all but the second pass. `first_pass` is that of the clean `examples`."""
        given, reading = self._given, self._reading
        scorer: Scorer
        if schema.judges:
            scorer = self._given_scores(in_own_units(prompt, line.usual) if line else prompt, schema, first_pass)
        elif isinstance(model, LanguageModel) and examples and given.first_pass == "context":
            scorer = InContext(model, examples)
        else:
            assert model
            scorer = model

        embedder = None
        if given.embedder is not None:
            options = {
                "device": given.device,
                "mean_pooling": reading.mean_pooling,
                "revision": given.embedder_revision,
            }
            embedder = ordering.embedder(self._load(load_embedder, given.embedder, **options))
        featurizers = [ordering.featurizer(one) for one in reading.make_featurizers(schema)]

        arguments = vars(given) | prompt.as_settings(self.settings).arguments()
        if isinstance(model, ArrayModel):
            arguments |= {"scale": None, "step": None, "choices": None}
        elif prompt.open_ended:
            arguments["scale"] = None  # A loaded fit would take the guess for a stated scale.
        elif line and self.settings.scale is None and self.settings.choices is None:
            arguments |= {"scale": None, "step": None, "label_range": self.settings.label_range or prompt.label_range}
        if not self.writes_answers:
            arguments["instruction"] = None
        parts = model, embedder, featurizers, examples
        return self._passes_kind(prompt, scorer, arguments, reading, schema, ordering, *parts, line=line)

    def _given_scores(self, prompt: ResolvedPrompt, schema: Schema, first_pass: Array) -> Scorer:
        return GivenScores(prompt, schema.stand_ins, first_pass, self._reading.keeps_high_scores)

    @property
    def _wants_states(self) -> bool:
        """Whether the model's own states are features. An embedder takes their place."""
        return self._given.embedder is None

    def _model(self, prompt: ResolvedPrompt, ordering: AsGiven) -> Model | None:
        given = self._given
        if given.model is None:
            return None
        if not self.writes_answers:
            return self._numeric_model(prompt)
        if isinstance(given.model, LanguageModel):
            return ordering.model(given.model)
        backend = self._backend()
        if backend.remarks:
            self.diagnostics.append(Diagnostic("loading", " ".join(backend.remarks), once=True))
        states = self._wants_states and (backend.has_states or self._reading.answer_as_state)
        centred = self._reading.centred_codes
        model = MODELS[given.reply](
            backend, prompt, self._replies(), states=states, centred_codes=centred, batch_size=given.batch_size
        )
        return ordering.model(model)

    def _numeric_model(self, prompt: ResolvedPrompt) -> NumericModel:
        given, states = self._given, self._wants_states
        if is_function(given.model):
            options = {"batch_size": given.batch_size, "pattern": given.score_pattern}
            function = function_model(given.model, prompt, states=states, **options)
            return OnScale(function, prompt) if self._is_on_scale else function
        from ddbias_llm.scorers.local.classifier import Head
        from ddbias_llm.scorers.local.loading import load_head

        model, tokenizer = self._load(load_head, given.model, **{name: getattr(given, name) for name in LOADING})
        return Head(model, tokenizer, prompt.wording, prompt.scale, states=states, batch_size=given.batch_size)

    def _backend(self) -> Backend:
        given, reading = self._given, self._reading
        if isinstance(given.model, ServedModel):
            habits = {"seeks_probabilities": reading.seeks_probabilities, "knows_router": reading.knows_router}
            return self._load(Server, given.model, reply=given.reply, **habits)
        from ddbias_llm.scorers.local.loading import load_model

        options = {name: getattr(given, name) for name in LOADING}
        habits = {"bos_before_chats": reading.bos_before_chats, "guesses_from_twins": reading.guesses_from_twins}
        return self._load(load_model, given.model, **options, **habits, earlier=self._precision)

    def _replies(self) -> ReplySettings:
        given = self._given
        log = ReplyLog() if given.reply_log is None else given.reply_log
        return ReplySettings(given.reply, given.max_reply_tokens, given.score_pattern, log)

    def _load(self, load: Callable[..., Loaded], source: Any, **options: Any) -> Loaded:
        """Call `load`, unless the pipeline or one of its clones has done so with the same arguments."""
        key = (load, *(part if isinstance(part, Hashable) else id(part) for part in (source, *options.values())))
        if key not in self._loaded:
            self._loaded[key] = load(source, **options)
        return self._loaded[key]

    def _score_examples(
        self, examples: Examples, prompt: ResolvedPrompt, schema: Schema, model: Model | None
    ) -> Scores:
        """Make the first pass of the clean examples, in which no row sees its own label."""
        if schema.judges:
            is_stated = self.settings.states_range and not prompt.open_ended
            return read_example_scores(examples.rows, prompt, schema.stand_ins, is_stated)
        assert model
        if isinstance(model, LanguageModel) and self._given.first_pass == "context":
            return cross_fitted_scores(model, examples, self._given.seed)
        return model(examples.rows)

    def _with_direction(self, passes: Passes, confounded: Any) -> tuple[Passes, frozenset[Any]]:
        """Add the feature that confounded rows teach. Also return those of them that were shortened."""
        assert passes.examples
        fields, reader = self.settings.fields, self.settings.label_reader
        plenty = Confounded.of(confounded, fields, reader, passes.examples, self._given.seed)
        read = passes.read(plenty.rows)
        self.diagnostics += summary([*plenty.diagnostics, *read.diagnostics], len(plenty.rows))
        direction = ConfoundedDirection.learn(read, plenty.labels[None])
        return replace(passes, featurizers=[*passes.featurizers, direction]), read.shortened

    def _second_pass(self, model: Model | None, has_line_and_states: bool = False) -> Corrector:
        given = self._given
        if has_line_and_states:
            return make_second_pass(given.second_pass, tuning=tuning_for_heads())
        if model and model.residual_learner and (given.second_pass == "prompt" or not model.has_costly_replies):
            options = {"neighbours": given.neighbours, "balance_signs": True, "seed": given.seed}
            return make_second_pass(given.second_pass, ResidualPrompt(model.residual_learner, **options))
        if given.second_pass == "prompt":
            raise InputError("This tokenizer cannot write the digits 0 to 6 of a residual prompt; use 'solve'.")
        return make_second_pass(given.second_pass)

    # Checks.

    def _check(self, schema: Schema) -> None:
        """Refuse arguments that are wrong, or that do not go with each other or with the rows' columns."""
        given = self._given
        if schema.further_judges:
            check_columns([schema.judges[0], *schema.further_judges], "scores")
        if schema.judges and given.first_pass == "context":
            raise InputError("first_pass='context' does not apply where your own scores are the first pass.")
        if given.model is None and (not schema.judges or given.second_pass == "prompt"):
            raise InputError(
                "A model is needed, unless you fit with scores (--score-column) and do not ask for 'prompt'."
            )
        if not self.writes_answers:
            self._check_numeric_model()
        if given.model is None or isinstance(given.model, ServedModel):
            for name in (*LOADING, "batch_size"):
                if getattr(given, name) is not None and not (name == "device" and given.embedder is not None):
                    raise InputError(f"{name} applies to a model that runs in this process, and there is none.")
        if self._replies().kind == "text" and schema.judges:
            raise InputError(
                "reply='text' does not apply where your own scores are the first pass; they may be replies."
            )
        if given.swap and not schema.judges and self._worded() != self.settings:
            raise InputError("With swap, give an instruction or a template that names both fields and the answers.")
        check_choice("first_pass", given.first_pass, FIRST_PASSES)
        check_choice("second_pass", given.second_pass, SECOND_PASSES)
        if given.neighbours != "all":
            check_count("neighbours", given.neighbours, alternative=", or 'all'")
        if given.batch_size is not None:
            check_count("batch_size", given.batch_size)
        if not (isinstance(given.seed, Integral) and 0 <= int(given.seed) < 2**32):
            raise InputError(f"seed={given.seed!r} must be a whole number from 0 to 2**32 - 1.")
        if given.second_pass == "solve" and given.neighbours != DEFAULT_NEIGHBOURS:
            words = f"neighbours={given.neighbours!r} has no effect with second_pass='solve', which shows no examples."
            self.diagnostics.append(Diagnostic("unused argument", words))

    def _check_numeric_model(self) -> None:
        given = self._given
        for_writers = {
            "instruction": given.instruction is not None,
            "swap": given.swap is not None,
            "first_pass='context'": given.first_pass == "context",
            "second_pass='prompt'": given.second_pass == "prompt",
            "reply='text'": given.reply == "text",
        }
        for name, is_given in for_writers.items():
            if is_given:
                raise InputError(f"{name} applies to a language model, and not to a head or a function; leave it out.")
        if not is_function(given.model):
            return
        for name in LOADING:
            if getattr(given, name) is not None and not (name == "device" and given.embedder is not None):
                raise InputError(f"{name} does not apply to a function, which runs its own model; leave it out.")

    def _check_fit(self, examples: Examples, confounded: Any) -> None:
        given = self._given
        if len(examples.rows) > MAX_SHOWN_EXAMPLES and (given.first_pass == "context" or given.neighbours == "all"):
            raise InputError(
                f"first_pass='context' and neighbours='all' show every clean example, and take at most "
                f"{MAX_SHOWN_EXAMPLES}; there are {len(examples.rows)}. Use the defaults, or fewer examples."
            )
        if given.swap and self.settings.choices is not None:  # Either side may be the high one, but a tie is neither.
            check_sides(Choices.of(self.settings.choices), has_values=True)
        if is_function(given.model) and examples.rows.scores is not None:
            raise InputError("Give either a function or scores as the first pass. An embedder may give vectors alone.")
        if confounded is not None and given.second_pass == "prompt":
            raise InputError("confounded rows inform 'solve', so they do not apply with second_pass='prompt'.")

    def _diagnose_states(self, model: Model | None) -> None:
        if isinstance(model, LanguageModel) and not model.gives_states and self._given.embedder is None:
            words = (
                "The server gives no hidden states, so the correction sees only a text's length, style and spelling. "
                "An embedder (--embedder), such as sentence-transformers/all-MiniLM-L6-v2, adds its meaning."
            )
            self.diagnostics.append(Diagnostic("no states", words))


def _with_usual_ends(labels: Array) -> Array:
    """Add the ends of the first usual scale that holds the labels, since a model can write no number beyond its own."""
    holding = [(low, high) for low, high in USUAL_SCALES if low <= labels.min() < labels.max() <= high]
    return np.r_[labels, holding[0]] if holding else labels


def diagnose_fit(passes: Passes, first: Output) -> list[Diagnostic]:
    """Return what is to be said of the clean examples once they are fitted. `first` is their first pass."""
    assert passes.fit and passes.examples
    corrector, rows = passes.fit.corrector, passes.examples.rows
    masses = pd.Series(first.notes[NUMERIC_MASS][0] if NUMERIC_MASS in first.notes else [], dtype=float)
    return [
        *first.diagnostics,
        *by_name(corrector.diagnostics, rows),
        *_diagnose_labels(passes.fit, rows.names),
        *diagnose_mass(masses),
        *diagnose_shortening(first.shortened | corrector.shortened, passes.window),
    ]


def _diagnose_labels(fit: Fit, names: Sequence[Any]) -> list[Diagnostic]:
    labels, (low, high) = fit.clean.labels, fit.clean.label_range
    found = []
    if fit.clean.group_count == 1:
        words = "The clean examples are all one text or one group, so the correction cannot be checked on any other."
        found.append(Diagnostic("one group", words))
    if fit.clean.one_sided[0]:
        words = (
            f"The clean labels span only {labels.min():g} to {labels.max():g} of the range {low:g} to {high:g}. "
            "The first pass's slope is kept, and predictions and intervals for texts that belong elsewhere on the "
            "scale cannot be trusted. Add examples from there, or narrow the range."
        )
        found.append(Diagnostic("one-sided labels", words))
    if suspects := [names[int(index)] for index in np.flatnonzero(fit.corrector.suspect[0])]:
        words = f"The other examples contradict the label in {name_rows(suspects)}; check it."
        found.append(Diagnostic("suspect labels", words))
    return found


# From fitted passes to plain data.


def take_probe(passes: Passes) -> Probe | None:
    """Read the fixed texts, if that can be done. An embedder that looks up its own texts may fail on any other."""
    rows = passes.fixed_rows
    try:
        read = passes.read(rows)
        probe = Probe(rows, read.vectors, read.values)
        if is_function(passes.arguments.get("model")):  # One that draws its numbers would never pass the check.
            moved = probe.distance(passes.read(rows), passes.span)
            return probe if moved <= passes.rounding else None
    except Exception:
        return None
    return probe


def record_of(passes: Passes) -> Fitted:
    """Return all that fitted passes have learned, without their model."""
    fit = passes.fit
    assert fit and passes.examples
    directions = [one.direction for one in passes.featurizers if isinstance(one, ConfoundedDirection)]
    return Fitted(
        arguments=recorded_arguments(passes.arguments),
        prompt=passes.prompt,
        reading=passes.reading,
        schema=passes.schema,
        examples=passes.examples,
        first=fit.clean.first,
        narrow=fit.clean.narrow,
        coefficients=fit.corrector.state(),
        even_noise=fit.even_noise,
        rounding=passes.rounding,
        direction=next(iter(directions), None),
        precision=passes.precision,
        probe=passes.probe,
        line=passes.line,
    )
