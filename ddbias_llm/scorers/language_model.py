"""A language model, local or served, as the scorer of a first pass and as the learner of a residual prompt."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from ddbias_llm.data.answers import AnswerSpace, Scale
from ddbias_llm.data.examples import Examples
from ddbias_llm.data.rows import Row, Rows, as_inputs
from ddbias_llm.findings import Diagnostic
from ddbias_llm.learner import Array, Inputs, Learner, Output, cross_fit
from ddbias_llm.progress import progress
from ddbias_llm.scorers.backend import ROUNDING, Backend, CannotWrite, Job, ReplySettings
from ddbias_llm.scorers.base import Scores, by_name
from ddbias_llm.scorers.prompts import Example, ResolvedPrompt, Wording, escape

RESIDUAL_CODES = Scale(0, 6, 1)
BY_PROBABILITIES = ReplySettings()


class LanguageModel(ABC):
    """A model that answers a query behind any number of examples. As a `Scorer` it answers behind none."""

    window: int | None = None  # the longest prompt, in tokens
    rounding = ROUNDING["float32"]  # how far its answers and states may move between runs, relative to their size
    precision: str | None = None  # of a model that runs in this process
    gives_states = False
    residual_learner: Learner | None = None  # if the model can read a residual prompt
    has_costly_replies = False  # whether a reply costs so much that none is asked for unless the user wants it

    @abstractmethod
    def learn(self, inputs: Inputs, labels: Array, queries: Inputs, /) -> Output:
        """Answer the queries behind these examples, as a `Learner` does."""

    def __call__(self, rows: Rows, /) -> Scores:
        return Scores.of_learner(_without_examples(self.learn, rows), rows)

    def read(self, rows: Rows) -> Output:
        """Return the rows' hidden states, and their answers if those come at no further cost."""
        output = _without_examples(self.learn, rows)
        return replace(output, diagnostics=by_name(output.diagnostics, rows))


def _without_examples(learner: Learner, rows: Rows) -> Output:
    return learner(as_inputs([]), np.zeros((1, 0)), rows.inputs)


@dataclass(frozen=True)
class InContext:
    """The scorer that asks a language model behind the clean examples."""

    model: LanguageModel
    shown: Examples

    def __call__(self, rows: Rows, /) -> Scores:
        return Scores.of_learner(self.model.learn(self.shown.rows.inputs, self.shown.labels[None], rows.inputs), rows)


def cross_fitted_scores(model: LanguageModel, examples: Examples, seed: int) -> Scores:
    """Score the clean examples as `InContext` scores other rows, each behind the examples of the other folds."""
    output = cross_fit(model.learn, examples.rows.inputs, examples.labels[None], examples.groups, seed)
    return Scores.of_learner(output, examples.rows)


class PromptedModel(LanguageModel):
    """A model whose answer is the expected one, under the probabilities of its next tokens."""

    def __init__(
        self,
        backend: Backend,
        prompt: ResolvedPrompt,
        replies: ReplySettings = BY_PROBABILITIES,
        *,
        states: bool = True,
        batch_size: int | None = None,
    ) -> None:
        self.window, self.rounding, self.gives_states = backend.window, backend.rounding, states
        self.precision = backend.precision
        options: dict[str, Any] = {"label_range": prompt.label_range, "batch_size": batch_size}
        self._learner = partial(NumberLearner, backend, prompt.wording, prompt.scale, **options)
        self._labels = self._learner(replies=replies, features=states)
        with suppress(CannotWrite):  # A tokenizer may lack the digits of the residuals' codes.
            self.residual_learner = ResidualLearner(backend, prompt.wording.fields, batch_size=batch_size)

    def learn(self, inputs: Inputs, labels: Array, queries: Inputs, /) -> Output:
        return self._labels(inputs, labels, queries)


class WritingModel(PromptedModel):
    """A model that writes a reply, from which its answer is read. Hidden states take a pass of their own."""

    has_costly_replies = True

    def read(self, rows: Rows) -> Output:
        no_answers = np.zeros((1, len(rows)))
        if not self.gives_states:
            return Output(no_answers)
        read = _without_examples(self._states, rows)
        return Output(no_answers, read.features, shortened=read.shortened, diagnostics=by_name(read.diagnostics, rows))

    @cached_property
    def _states(self) -> "NumberLearner":
        return self._learner()


MODELS = {"probabilities": PromptedModel, "text": WritingModel}  # for each kind of reply


class NumberLearner:
    """Shows examples in a prompt and reads the number that follows each query.

    Labels and values are in the units of `label_range`, which is mapped linearly onto the scale. With `features`, it
    gives hidden states too, but only behind no examples: those behind different examples are not comparable.
    """

    def __init__(
        self,
        model: Backend,
        wording: Wording,
        scale: AnswerSpace,
        replies: ReplySettings = BY_PROBABILITIES,
        *,
        label_range: tuple[float, float] | None = None,
        batch_size: int | None = None,
        features: bool = True,
    ) -> None:
        self.scale, self.batch_size, self.features = scale, batch_size, features
        self.label_range = label_range or (scale.low, scale.high)
        self._questioner = model.questioner(wording, scale, replies)
        self.prompts = self._questioner.prompts

    def __call__(self, inputs: Inputs, labels: Array, queries: Inputs, /) -> Output:
        ends = (self.scale.low, self.scale.high)
        # Prompts of a batch often share their examples, and texts repeat: each pair of the two is read once.
        slots: dict[tuple[Example, ...], dict[Row, int]] = defaultdict(dict)
        order, total = np.zeros(queries.shape, dtype=int), 0
        for problem, numbers in enumerate(np.interp(labels, self.label_range, ends)):
            slot_of = slots[tuple(zip(inputs[problem], map(self.scale.write, numbers), strict=True))]
            for position, query in enumerate(queries[problem]):
                order[problem, position] = slot_of.setdefault(query, total)
                total += int(order[problem, position] == total)

        read = self._read(slots, total, self.features and not labels.shape[1])
        assert read.confidence is not None
        states = {name: block[order] for name, block in read.features.items()}
        values = np.interp(read.values, ends, self.label_range)[order]
        return Output(values, states, read.confidence[order], shortened=read.shortened, diagnostics=read.diagnostics)

    def _read(self, slots: dict[tuple[Example, ...], dict[Row, int]], total: int, features: bool) -> Output:
        """Return an answer for each slot. Where the examples need several contexts, it is the average over those."""
        jobs, places = [], []
        shortened: set[Row] = set()
        for examples, slot_of in slots.items():
            contexts = self.prompts.contexts(examples)
            shortened.update(contexts.shortened)
            for context in contexts.dealt:
                jobs.append(Job(context, list(slot_of)))
                places.append((np.array(list(slot_of.values())), len(context) / len(examples) if examples else 1.0))
        values, mass = np.zeros(total), np.zeros(total)
        states: dict[str, Array] = {}
        rows_by_remark: dict[str, list[Row]] = defaultdict(list)
        asking = self._questioner.ask(jobs, features=features, batch_size=self.batch_size)
        with closing(asking), progress("Reading", total=total, unit="text", unit_scale=True) as bar:
            for answers in asking:
                where, share = places[answers.job]
                chosen = where[answers.queries]
                values[chosen] += share * answers.values
                mass[chosen] += share * answers.mass
                for name, block in answers.states.items():
                    if name not in states:
                        states[name] = np.zeros((total, block.shape[1]), np.float32)
                    states[name][chosen] = block
                shortened.update(answers.shortened)
                if answers.remark:
                    rows_by_remark[answers.remark] += [jobs[answers.job].queries[query] for query in answers.queries]
                bar.update(min(share * len(chosen), total - bar.n))
        diagnostics = [Diagnostic("reply", remark, tuple(rows)) for remark, rows in rows_by_remark.items()]
        return Output(values, states, mass, shortened=frozenset(shortened), diagnostics=diagnostics)


class ResidualLearner:
    """Codes a prompt's residuals onto single digits, from their least to their greatest, and decodes the answer."""

    def __init__(self, model: Backend, fields: Sequence[str], *, batch_size: int | None = None) -> None:
        wording = residual_wording(fields)
        self.reader = NumberLearner(
            model, wording, RESIDUAL_CODES, label_range=(0, 1), batch_size=batch_size, features=False
        )

    def __call__(self, inputs: Inputs, labels: Array, queries: Inputs, /) -> Output:
        shown = residual_shares(labels)
        read = self.reader(inputs, shown, queries)
        # A reply without an answer adds nothing to the mean.
        shares = np.where(np.isnan(read.values), shown.mean(1, keepdims=True), read.values)
        residuals = labels.min(1, keepdims=True) + np.ptp(labels, axis=1, keepdims=True) * shares
        return Output(residuals, shortened=read.shortened, diagnostics=read.diagnostics)


def residual_wording(fields: Sequence[str]) -> Wording:
    """Return a neutral wording. Under the task's own, the model would answer with the rating and not the residual."""
    lines = [f"{escape(field.capitalize())}: {{{field}}}" for field in fields]
    return Wording("\n".join([*lines, "Code:"]))


def residual_shares(residuals: Array) -> Array:
    """Scale the residuals [batch, n] of each prompt, from 0 at its least to 1 at its greatest."""
    least, spread = residuals.min(1, keepdims=True), np.ptp(residuals, axis=1, keepdims=True)
    return np.divide(residuals - least, spread, out=np.zeros_like(residuals), where=spread > 0)
