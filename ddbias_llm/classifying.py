"""The two passes for classes: where building them, and the table that they give, differ from those for numbers."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from ddbias_llm.correction.classes import ClassFit, ClassSolver, PromptedClasses, are_candidates
from ddbias_llm.correction.prompt import ResidualPrompt
from ddbias_llm.correction.two_passes import Corrector
from ddbias_llm.data.answers import Classes
from ddbias_llm.data.columns import PROBABILITY_PREFIX, Schema, diagnose_covariates
from ddbias_llm.data.examples import Examples
from ddbias_llm.data.replies import ReplyReader
from ddbias_llm.data.rows import Rows, as_items, as_text, name_rows
from ddbias_llm.data.statements import name_key
from ddbias_llm.errors import InputError
from ddbias_llm.extending import Extender
from ddbias_llm.features.vectors import SimilarTexts
from ddbias_llm.findings import Diagnostic, summary
from ddbias_llm.fitting import Builder, Model, diagnose_fit
from ddbias_llm.learner import Array, Output
from ddbias_llm.pairs import AsGiven
from ddbias_llm.prediction import TERM_PREFIX, Passes
from ddbias_llm.scorers.base import NUMERIC_MASS, GivenClasses, Scorer
from ddbias_llm.scorers.heads import own_classes
from ddbias_llm.scorers.prompts import PromptSettings, ResolvedPrompt

CANDIDATES = "candidates"
DETAILS = ["first_pass", "prediction", "probability", CANDIDATES, NUMERIC_MASS]
LEAST_OF_CANDIDATES = "least_probability"  # Among results that are numbers, this column stands for the candidates.
OF_NUMBERS_ALONE = {"first_pass": "alone", **dict.fromkeys(("scale", "step", "label_range", "choices", "swap"))}
MIN_UNLABELLED, MAX_UNLABELLED = 20, 2000
MAX_PROMPTED_CLASSES = 20
MAX_ANSWERS = 5000  # the judges times the classes


@dataclass(frozen=True)
class ClassPasses(Passes):
    """Passes whose values are the probabilities of classes. Their table gives a class by its position."""

    explained: int | None = None  # the class whose probability the terms are of; by default each row's predicted one

    _too_few: ClassVar = (
        "A {percent:g}% set of candidates needs at least {needed} clean examples and there are {count}, so it has "
        "every class."
    )

    @property
    def classes(self) -> Classes:
        assert isinstance(self.prompt.scale, Classes)
        return self.prompt.scale

    @property
    def span(self) -> float:
        return 1.0

    @cached_property
    def _score_reader(self) -> ReplyReader:
        return self.classes.reader(self.arguments.get("score_pattern"))

    @property
    def _own_columns(self) -> list[str]:
        return [LEAST_OF_CANDIDATES if name == CANDIDATES else name for name in class_columns(self.classes)]

    @property
    def result_types(self) -> dict[str, Any]:
        name: Any = type(self.classes.names[0])
        own = {"first_pass": name, "prediction": name, "probability": float, CANDIDATES: list[name]}
        return own | dict.fromkeys(probability_columns(self.classes), float)

    def _results(self, first: Output, values: Array, terms: Mapping[str, Array], level: float | None) -> dict[str, Any]:
        predicted, rows = values.argmax(0), np.arange(values.shape[1])
        explained = predicted if self.explained is None else self.explained
        columns = {
            "first_pass": first.values.argmax(0),
            "prediction": predicted,
            "probability": values[predicted, rows],
            **dict(zip(probability_columns(self.classes), values, strict=True)),
            **{TERM_PREFIX + name: part[explained, rows] for name, part in terms.items()},
        }
        if level is not None:
            columns[LEAST_OF_CANDIDATES] = self.fit.least_probability(level) if isinstance(self.fit, ClassFit) else 0
        return columns

    def present(self, table: pd.DataFrame) -> pd.DataFrame:
        return with_names(table, self.classes)

    def _diagnose_reach(self, first_pass: pd.Series, each_row: bool) -> list[Diagnostic]:
        return []


def class_columns(classes: Classes) -> list[str]:
    """Return the names of the columns of results, but for flags and terms."""
    return [*DETAILS, *probability_columns(classes)]


def probability_columns(classes: Classes) -> list[str]:
    """Return the name of the column of results that has each class's probability."""
    return [f"{PROBABILITY_PREFIX}{name}" for name in classes.names]


def names_at(positions: Array, classes: Classes) -> np.ndarray:
    """Return the classes that have these positions, and None for NaN. Without any, numbers keep their own type."""
    is_known = ~np.isnan(positions)
    names = np.array([*classes.names, None], dtype=object)[np.where(is_known, positions, -1).astype(int)]
    return names.astype(type(classes.names[0])) if is_known.all() and not isinstance(classes.names[0], str) else names


def with_names(table: pd.DataFrame, classes: Classes) -> pd.DataFrame:
    """Name the classes in a table of results, and list each row's candidates, the likeliest first.

    The predicted class is always a candidate. A row without a result has none.
    """
    probabilities = table[probability_columns(classes)].to_numpy()
    counts = are_candidates(probabilities, table[LEAST_OF_CANDIDATES].to_numpy()).sum(1)
    ranked = np.array(classes.names, dtype=object)[
        np.argsort(-probabilities, kind="stable")[:, : counts.max(initial=0)]
    ]
    candidates = np.fromiter(
        (row[:count].tolist() for row, count in zip(ranked, counts, strict=True)), object, len(table)
    )
    named = {name: names_at(table[name].to_numpy(), classes) for name in ("first_pass", "prediction")}
    return table.rename(columns={LEAST_OF_CANDIDATES: CANDIDATES}).assign(**named, **{CANDIDATES: candidates})


class ClassBuilder(Builder):
    """Makes the `ClassPasses` for one call of a classifier."""

    plentiful_rows = "unlabelled"
    _passes_kind = ClassPasses
    _direction_kind = SimilarTexts

    def __init__(self, arguments: Mapping[str, Any], loaded: dict[Hashable, Any], precision: str | None = None) -> None:
        super().__init__({**arguments, **OF_NUMBERS_ALONE}, loaded, precision)

    @cached_property
    def settings(self) -> PromptSettings:
        """The wording and the classes, with those of the model in place of any that were not given."""
        given = self._given
        recorded = self._load(PromptSettings.recorded, given.model, revision=given.revision)
        settings = PromptSettings(given.template, given.instruction, classes=given.classes)
        settings = settings.over(PromptSettings(recorded.template, recorded.instruction, classes=recorded.classes))
        if settings.classes is None and not self.writes_answers:
            return replace(settings, classes=self._load(own_classes, given.model, revision=given.revision))
        return settings

    @property
    def label_reader(self) -> Classes:
        if self.settings.classes is None:
            raise InputError("Name the classes, as in classes=['billing', 'bug', 'other'] (--classes), or call fit.")
        return Classes.of(self.settings.classes)

    def as_label(self, answer: float) -> Any:
        return self.label_reader.names[int(answer)]

    def keep_fields(self, passes: Passes) -> "ClassBuilder":
        self._use_classes(passes.arguments["classes"])
        return super().keep_fields(passes)

    def examples(self, texts: Any, labels: Any, **columns: Any) -> Examples:
        """Check and read labelled rows. Where nothing names the classes, they are those of the labels."""
        if self.settings.classes is None:
            spellings = as_items(labels.squeeze(axis=1) if isinstance(labels, pd.DataFrame) else labels, "labels")
            self._use_classes(_classes_among(spellings))
            words = (
                f"No classes were given, so they are the {len(self.label_reader.names)} that the labels have. Any "
                "other cannot be predicted; name them all with classes (--classes)."
            )
            self.diagnostics.append(Diagnostic("no classes", words, once=True))
        return super().examples(texts, labels, **columns)

    def _use_classes(self, classes: Any) -> None:
        self._given.classes = classes
        vars(self).pop("settings", None)

    def unfitted(self, schema: Schema) -> Passes:
        self._check(schema)
        prompt = replace(self.settings, classes=self.label_reader).resolve()
        return self._passes(prompt, schema, AsGiven(), self._model(prompt, AsGiven()), None, np.zeros(0))

    def fit(self, examples: Examples, unlabelled: Any = None) -> Passes:
        """Make the first pass over the clean examples, and learn the correction. `unlabelled` is (texts, scores)."""
        schema, classes = Schema.of(examples.rows), self.label_reader
        if examples.rows.scores is not None:
            schema = schema.with_probabilities(examples.rows.scores, classes)
        if len(classes.names) * len(schema.further_judges) > MAX_ANSWERS:
            raise InputError(f"The further judges times the classes may be {MAX_ANSWERS:,} at most; give fewer judges.")
        self._check_fit(examples, None)
        self.diagnostics += diagnose_covariates(examples.rows)
        passes = self.unfitted(schema)
        self._diagnose_states(passes.model)
        pool = None if unlabelled is None else self._pool(passes, *unlabelled)

        rows, unreadable = passes.conform(examples.rows)
        examples, copies = replace(examples, rows=rows).with_copies_together()
        scored = passes.first_pass(rows)
        examples, scored = examples.answered(replace(scored, diagnostics=[*unreadable, *copies, *scored.diagnostics]))
        if pool:
            passes = replace(passes, featurizers=[*passes.featurizers, self._similar_texts(passes, pool)])
        first = passes.with_features(examples.rows, scored)
        passes = passes.learn(examples, first, self._second_pass(passes.model))
        self.diagnostics += summary([*diagnose_fit(passes, first), *_diagnose_unseen(examples, classes)], len(rows))
        return passes

    def _pool(self, passes: Passes, texts: Any, scores: Any) -> Rows:
        """Check and read the unlabelled rows, and keep a sample of their different texts, since each costs a pass."""
        if not passes.reads_texts:
            raise InputError("Unlabelled rows tell what is said of similar texts, so the fit needs texts for them.")
        if (scores is None) != (not passes.schema.judges):
            form = "(texts, scores), like the labelled rows" if passes.schema.judges else "texts without scores"
            raise InputError(f"unlabelled must be {form}.")
        rows = Rows.of(as_items(texts, "the unlabelled texts"), passes.prompt.wording.fields, scores)
        order = np.random.default_rng(self._given.seed).permutation(np.flatnonzero(~rows.blank))
        rows = rows.take(np.sort(order[:MAX_UNLABELLED]))
        rows = rows.take(np.flatnonzero(~pd.Series(rows.text_digests).duplicated()))
        of_judges = replace(passes.schema, context=False, covariates={})
        rows, unreadable = replace(passes, schema=of_judges).conform(rows)
        self._diagnose_pool(unreadable, rows)
        return rows

    def _similar_texts(self, passes: Passes, pool: Rows) -> SimilarTexts:
        scored = passes.first_pass(pool)
        answered = np.flatnonzero(~np.isnan(scored.values[0]))
        if len(answered) < MIN_UNLABELLED:
            raise InputError(
                f"unlabelled has {len(answered)} different texts with an answer that can be read; give at least "
                f"{MIN_UNLABELLED}, and hundreds if you can."
            )
        first = passes.with_features(pool.take(answered), scored.take(answered))
        self._diagnose_pool(first.diagnostics, pool)
        return SimilarTexts.of_pool(pool.take(answered), first)

    def _diagnose_pool(self, diagnostics: Any, pool: Rows) -> None:
        for one in summary(diagnostics, len(pool)):
            self.diagnostics.append(Diagnostic("unlabelled rows", f"Among the unlabelled rows: {one.words}"))

    def _given_scores(self, prompt: ResolvedPrompt, schema: Schema, first_pass: Array) -> Scorer:
        return GivenClasses(len(prompt.scale.numbers), bool(schema.probabilities))

    @property
    def _wants_states(self) -> bool:
        """For classes, an embedder adds to the model's own states."""
        return True

    def _second_pass(self, model: Model | None, has_line_and_states: bool = False) -> Corrector:
        """A residual prompt costs a pass for each class, so `auto` never tries it."""
        given = self._given
        if given.second_pass != "prompt":
            return ClassSolver()
        if len(self.label_reader.names) > MAX_PROMPTED_CLASSES:
            raise InputError(f"A residual prompt is asked for each class, and takes {MAX_PROMPTED_CLASSES} at most.")
        if not (model and model.residual_learner):
            raise InputError("This tokenizer cannot write the digits 0 to 6 of a residual prompt; use 'solve'.")
        return PromptedClasses(ResidualPrompt(model.residual_learner, neighbours=given.neighbours, seed=given.seed))


class ClassExtender(Extender, ClassBuilder):
    """Adds clean examples to a fit of classes."""


def _classes_among(labels: pd.Series) -> list[Any]:
    """Return the labels' different names in sorted order, each as it is first spelled."""
    first_spelling: dict[str, Any] = {}
    for label in labels.dropna():
        name = label.strip() if isinstance(label, str) else label
        if key := name_key(as_text(name)):
            first_spelling.setdefault(key, name)
    return sorted(first_spelling.values(), key=str)


def _diagnose_unseen(examples: Examples, classes: Classes) -> list[Diagnostic]:
    unseen = [repr(name) for position, name in enumerate(classes.names) if position not in examples.labels]
    if not unseen:
        return []
    listed = name_rows(unseen).removeprefix("rows ").removeprefix("row ")
    return [Diagnostic("unseen classes", f"No label is {listed}, so the fit cannot learn to find such rows.")]
