"""`DDbiasClassifier`, the estimator for classes. `estimator.py` has what it shares with the one for numbers."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from sklearn.base import ClassifierMixin

from ddbias_llm.class_evaluation import ClassEvaluation
from ddbias_llm.classifying import DETAILS, ClassBuilder, ClassExtender, names_at, probability_columns, with_names
from ddbias_llm.correction.classes import ClassFit
from ddbias_llm.correction.intervals import check_level
from ddbias_llm.correction.shares import powered_shares
from ddbias_llm.data.answers import Classes
from ddbias_llm.data.rows import as_column, as_labels
from ddbias_llm.errors import InputError
from ddbias_llm.estimator import Estimator, Part
from ddbias_llm.findings import Diagnostic, added_up
from ddbias_llm.fitted import Fitted
from ddbias_llm.fitting import DEFAULT_NEIGHBOURS
from ddbias_llm.learner import Array, Indices
from ddbias_llm.pipeline import DDbiasPipeline
from ddbias_llm.prediction import CHUNK_ROWS, TERM_PREFIX, Passes
from ddbias_llm.scorers.backend import ReplyLog


class DDbiasClassifier(ClassifierMixin, Estimator):
    """Corrects a model's choice among classes that have no order, such as topics, with a few clean examples.

    The parameters that are not listed here are those of `DDbiasPipeline`.

    Parameters
    ----------
    model
        As for `DDbiasPipeline`: a language model that is local or served, a model with a head, a function, or None
        where you give `scores`. A function returns an answer or the probabilities for each input.
    classes
        Their names, or a dict of names and descriptions for the prompt. Their order changes nothing but the prompt.
        By default they are those of a head or a fine-tuned model, and else those of the labels. There may be 2 to
        1,000, and a name is a string, a whole number or a boolean.
    second_pass
        "solve" fits the residuals as a sum of named terms, and so does "auto". "prompt" asks the model for them,
        for up to 20 classes.
    embedder
        A sentence encoder's name, a `ServedModel` or a function, whose vectors are features beside the model's states.

    Attributes
    ----------
    classes_
        The names in sorted order, which is that of the columns of `predict_proba`.
    held_out_
        Each clean example's probabilities, from a fit without its group.
    weights_, fitted_, window_, dtype_
        As for `DDbiasPipeline`.

    Examples
    --------
    This judge says "billing" where the label is nearly always "other".

    >>> from ddbias_llm import DDbiasClassifier
    >>> answers = ["bug"] * 10 + ["billing"] * 10
    >>> labels = ["bug"] * 10 + ["other"] * 9 + ["billing"]
    >>> classifier = DDbiasClassifier(None, classes=["bug", "billing", "other"]).fit(None, labels, scores=answers)
    >>> classifier.predict(None, scores=["Bug.", "billing"]).tolist()
    ['bug', 'other']
    """

    _builder_kind = ClassBuilder
    _extender_kind = ClassExtender

    def __init__(
        self,
        model: Any,
        classes: Sequence[Any] | Mapping[Any, str] | None = None,
        *,
        tokenizer: Any = None,
        template: str | None = None,
        instruction: str | None = None,
        second_pass: str = "auto",
        neighbours: int | Literal["all"] = DEFAULT_NEIGHBOURS,
        seed: int = 0,
        device: Any = None,
        dtype: Any = None,
        batch_size: int | None = None,
        revision: str | None = None,
        embedder: Any = None,
        device_map: Any = None,
        reply: str = "probabilities",
        max_reply_tokens: int | None = None,
        score_pattern: str | None = None,
        embedder_revision: str | None = None,
        reply_log: ReplyLog | None = None,
    ) -> None:
        self.model = model
        self.classes = classes
        self.tokenizer = tokenizer
        self.template = template
        self.instruction = instruction
        self.second_pass = second_pass
        self.neighbours = neighbours
        self.seed = seed
        self.device = device
        self.dtype = dtype
        self.batch_size = batch_size
        self.revision = revision
        self.embedder = embedder
        self.device_map = device_map
        self.reply = reply
        self.max_reply_tokens = max_reply_tokens
        self.score_pattern = score_pattern
        self.embedder_revision = embedder_revision
        self.reply_log = reply_log

    def fit(
        self,
        texts: Any,
        labels: Any,
        *,
        groups: Any = None,
        scores: Any = None,
        context: Any = None,
        covariates: Any = None,
        unlabelled: Any = None,
        sample_weight: Any = None,
    ) -> Self:
        """Learn the correction from clean examples. Rows with the same value in `groups` are held out together.

        `scores` that you already have take the place of the model's first pass, here and from then on. They are a
        column of a judge's answers or replies, a table with such a column for each judge, or a table of probabilities
        whose columns are the classes. An array without names is in the order in which the classes were listed.
        `context`, `covariates` and `sample_weight` are as for `DDbiasPipeline.fit`.

        `unlabelled` is (texts, scores), or texts where there is a model. What the first pass says of those that are
        similar to a row becomes a further opinion on it. Up to 2,000 of them are used.
        """
        is_pair = isinstance(unlabelled, tuple | list) and len(unlabelled) == 2
        pool = unlabelled if is_pair or unlabelled is None else (unlabelled, None)
        columns = {"scores": scores, "context": context, "covariates": covariates, "sample_weight": sample_weight}
        return self._fit(texts, labels, pool, groups=groups, **columns)

    def predict(self, texts: Any, *, scores: Any = None, context: Any = None, covariates: Any = None) -> np.ndarray:
        """Return each row's likeliest class, or None for an empty or unread row."""
        parts = self._parts(texts, scores, context, covariates)
        return names_at(self._gather(parts, ["prediction"])[:, 0], self._classes)

    def predict_proba(self, texts: Any, *, scores: Any = None, context: Any = None, covariates: Any = None) -> Array:
        """Return an array [rows, classes] of probabilities in the order of `classes_`, with NaN for an unread row."""
        return self._gather(self._parts(texts, scores, context, covariates), probability_columns(self._classes))

    def predict_details(
        self,
        texts: Any,
        level: float = 0.9,
        *,
        scores: Any = None,
        context: Any = None,
        covariates: Any = None,
        flag_far: bool = False,
    ) -> pd.DataFrame:
        """Return a table of the first_pass's class, the prediction, its probability, candidates, and numeric_mass.

        The candidates are a conformal set, the likeliest first, which holds a row's label with probability `level`.
        At 0.9 that takes nine labels, and with fewer it has every class. `numeric_mass` is the probability that a
        language model gave to the classes' names at all.

        `flag_far` adds the column `far`, for texts that are unlike every clean example.
        """
        check_level(level)
        shown = [*DETAILS, "far"] if flag_far else DETAILS
        slices = self._in_slices(self._parts(texts, scores, context, covariates), level)
        positions, tables = zip(*((own, self._present(table)[shown]) for own, table in slices), strict=True)
        return pd.concat(tables).iloc[np.argsort(np.concatenate(positions))]

    def explain(
        self, texts: Any, *, of: Any = None, scores: Any = None, context: Any = None, covariates: Any = None
    ) -> pd.DataFrame:
        """Return how each term changed the probability `of` one class, or else of each row's predicted class.

        A row sums to that probability less the first pass's.
        """
        passes, _, _ = self._fitted("explain")
        position = None if of is None else self._classes.read(str(of))
        if of is not None and position is None:
            raise InputError(f"of={of!r} is no class; the nearest is {self._classes.nearest(str(of))!r}.")
        explaining = replace(passes, explained=None if position is None else int(position))  # type: ignore[call-arg]
        parts = [part._replace(passes=explaining) for part in self._parts(texts, scores, context, covariates)]
        names = [name for name in passes.columns(explain=True) if name.startswith(TERM_PREFIX)]
        index = pd.concat([part.positions for part in parts]).sort_values().index
        terms = [name.removeprefix(TERM_PREFIX) for name in names]
        return pd.DataFrame(self._gather(parts, names, explain=True), index, terms)

    def estimate_shares(
        self, texts: Any, level: float = 0.9, *, scores: Any = None, context: Any = None, covariates: Any = None
    ) -> pd.DataFrame:
        """Estimate each class's share of the population from which the texts and the clean examples were drawn.

        The table has a row for each class: its share, and the lower and upper ends of an interval at `level`.
        """
        check_level(level)
        _, examples, fit = self._fitted("estimate_shares")
        probabilities = self.predict_proba(texts, scores=scores, context=context, covariates=covariates)
        if (is_unread := np.isnan(probabilities[:, 0])).any():
            probabilities = probabilities[~is_unread]
        if len(probabilities) < 2:
            raise InputError("The shares in a population need at least two texts from it.")
        labelled = fit.held_out.T, examples.labels.astype(int), fit.clean.groups
        shares = powered_shares(probabilities, *labelled, level, fit.clean.weights)
        return pd.DataFrame(shares._asdict(), pd.Index(self.classes_, name="class"))

    def score(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        scores: Any = None,
        context: Any = None,
        covariates: Any = None,
    ) -> float:
        """Return the accuracy of the predictions for the texts `X` against the labels `y`, over the rows with one."""
        predicted = self._gather(self._parts(X, scores, context, covariates), ["prediction"])[:, 0]
        labels = as_labels(as_column(y, "labels", len(predicted)), self._classes)
        if not (known := ~np.isnan(predicted)).any():
            raise InputError("No row has a prediction to score; the warnings say why.")
        weights = None if sample_weight is None else np.asarray(sample_weight)[known]
        return float(np.average((predicted == labels)[known], weights=weights))

    def evaluate(
        self,
        texts: Any = None,
        labels: Any = None,
        *,
        by: Any = None,
        groups: Any = None,
        scores: Any = None,
        context: Any = None,
        covariates: Any = None,
        level: float = 0.9,
        sample_weight: Any = None,
    ) -> ClassEvaluation:
        """Find whether the correction helps: on the clean examples, each held out in turn, or on a test set if given.

        `by` has a value for each of those rows, and gives the accuracy in each of its groups and in the worst. The
        other arguments are those of `DDbiasPipeline.evaluate`.
        """
        check_level(level)
        _, clean, fit = self._fitted("evaluate")
        assert isinstance(fit, ClassFit)
        columns = {"groups": groups, "scores": scores, "context": context, "covariates": covariates}
        test = self._test_set(texts, labels, sample_weight=sample_weight, **columns)
        return ClassEvaluation.of(fit, self._classes, clean, test, by, level)

    @property
    def held_out_(self) -> pd.DataFrame:
        _, examples, fit = self._fitted("held_out_")
        return pd.DataFrame(fit.held_out.T, examples.rows.names, self.classes_)

    @property
    def _classes(self) -> Classes:
        classes = self._passes.prompt.scale if self._passes else self._builder().label_reader
        assert isinstance(classes, Classes)
        return classes

    def _in_slices(
        self, parts: Sequence[Part], level: float | None = None, explain: bool = False
    ) -> Iterator[tuple[Indices, pd.DataFrame]]:
        """Yield the positions and the results of a few rows at a time, since a table has a column for each class."""
        diagnostics: list[Diagnostic] = []
        for part in parts:
            diagnostics += part.diagnostics
            for rows in np.array_split(np.arange(len(part.rows)), 1 + len(part.rows) // CHUNK_ROWS):
                table, found = part.passes.predict(part.rows.take(rows), level, explain=explain)
                diagnostics = added_up([*diagnostics, *found])
                positions = part.positions.iloc[rows]
                yield positions.to_numpy(), table.set_axis(positions.index)
        self._warn(diagnostics, sum(len(part.rows) for part in parts))

    def _gather(self, parts: Sequence[Part], columns: list[str], explain: bool = False) -> Array:
        """Return some columns of the results as an array [rows, columns]."""
        results = np.empty((sum(len(part.rows) for part in parts), len(columns)))
        for positions, table in self._in_slices(parts, explain=explain):
            results[positions] = table[columns]
        return results

    def _present(self, table: pd.DataFrame) -> pd.DataFrame:
        return with_names(table, self._classes)

    def _describe(self, passes: Passes) -> None:
        self.classes_ = names_at(np.array(passes.prompt.scale.numbers), self._classes)


def estimator_of(fitted: Fitted, **arguments: Any) -> DDbiasClassifier | DDbiasPipeline:
    """Give the record of a fit its model again, whether it is of classes or of numbers."""
    kind = DDbiasClassifier if isinstance(fitted.prompt.scale, Classes) else DDbiasPipeline
    return kind.from_fitted(fitted, **arguments)
