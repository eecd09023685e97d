"""A language model as two learners: one reads labels, the other residuals."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing, suppress
from functools import cached_property, partial
from typing import Any

import numpy as np

from ddbias_llm.data.answers import AnswerSpace, Scale
from ddbias_llm.data.rows import Row, Rows, as_inputs
from ddbias_llm.errors import warn
from ddbias_llm.learner import Array, Inputs, Learner, Output
from ddbias_llm.progress import progress
from ddbias_llm.scorers.backend import ROUNDING, Backend, CannotWrite, Job, ReplySettings
from ddbias_llm.scorers.prompts import Example, ResolvedPrompt, Wording, escape

RESIDUAL_CODES = Scale(0, 6, 1)
BY_PROBABILITIES = ReplySettings()


class LanguageModel:
    """What the other steps need of a model. This one stands for no model at all; a `PromptedModel` is a real one."""

    window: int | None = None  # the longest prompt, in tokens
    rounding = ROUNDING["float32"]
    precision: str | None = None  # of a model that runs in this process
    gives_states = False
    residual_learner: Learner | None = None
    has_costly_replies = False  # whether a reply costs so much that none is asked for unless the user wants it

    def learn(self, inputs: Inputs, labels: Array, queries: Inputs, /) -> Output:
        """As a learner of the labels."""
        return Output(np.zeros(queries.shape))

    def answer(self, rows: Rows) -> Output:
        """Behind no examples, as a batch of one."""
        return self.learn(as_inputs([]), np.zeros((1, 0)), rows.inputs)

    def read(self, rows: Rows) -> Output:
        """The same for rows whose features are wanted, and whose answers only if they come at no further cost."""
        return self.answer(rows)


class PromptedModel(LanguageModel):
    """Its answer is the expected one, under the probabilities of its next tokens."""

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
        with suppress(CannotWrite):  # the codes
            self.residual_learner = ResidualLearner(backend, prompt.wording.fields, batch_size=batch_size)

    def learn(self, inputs: Inputs, labels: Array, queries: Inputs, /) -> Output:
        return self._labels(inputs, labels, queries)


class WritingModel(PromptedModel):
    """It writes a reply, from which its answer is read. Hidden states take a pass of their own."""

    has_costly_replies = True

    def read(self, rows: Rows) -> Output:
        if not self.gives_states:
            return LanguageModel().read(rows)
        read = self._states(as_inputs([]), np.zeros((1, 0)), rows.inputs)
        return Output(np.zeros((1, len(rows))), read.features, shortened=read.shortened)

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
        return Output(values, states, read.confidence[order], shortened=read.shortened)

    def _read(self, slots: dict[tuple[Example, ...], dict[Row, int]], total: int, features: bool) -> Output:
        """One entry for each slot. Where the examples need several contexts, their answers are averaged."""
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
        remarks: set[str] = set()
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
                    warn(answers.remark, once=remarks)
                bar.update(min(share * len(chosen), total - bar.n))
        return Output(values, states, mass, shortened=frozenset(shortened))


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
        return Output(residuals, shortened=read.shortened)


def residual_wording(fields: Sequence[str]) -> Wording:
    """Neutral: under the task's own wording, the model would answer with the rating and not the residual."""
    lines = [f"{escape(field.capitalize())}: {{{field}}}" for field in fields]
    return Wording("\n".join([*lines, "Code:"]))


def residual_shares(residuals: Array) -> Array:
    """From 0 at each prompt's least to 1 at its greatest, [batch, n]."""
    least, spread = residuals.min(1, keepdims=True), np.ptp(residuals, axis=1, keepdims=True)
    return np.divide(residuals - least, spread, out=np.zeros_like(residuals), where=spread > 0)
