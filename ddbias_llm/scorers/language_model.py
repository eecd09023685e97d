"""A language model, local or served, as the scorer of a first pass and as the learner of a residual prompt."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from ddbias_llm.data.answers import AnswerSpace, Scale
from ddbias_llm.data.chats import is_chat
from ddbias_llm.data.examples import Examples
from ddbias_llm.data.rows import Row, Rows, as_inputs
from ddbias_llm.findings import Diagnostic, about_rows
from ddbias_llm.learner import Array, Flags, Inputs, Learner, Output, cross_fit
from ddbias_llm.progress import progress
from ddbias_llm.scorers.backend import ROUNDING, AnswerBatch, Backend, CannotWrite, Job, Questioner, ReplySettings
from ddbias_llm.scorers.base import Scores, by_name
from ddbias_llm.scorers.prompts import Example, ResolvedPrompt, UnusablePrompt, Whole, Wording, escape

RESIDUAL_CODES = Scale(0, 6, 1)
BY_PROBABILITIES = ReplySettings()
NO_ANSWER_BELOW = 0.05  # A model that gives the answers less probability than this would write something else.
MOST_ROWS = 0.5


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
    with _naming(rows):
        return learner(as_inputs([]), np.zeros((1, 0)), rows.inputs)


@contextmanager
def _naming(rows: Rows) -> Iterator[None]:
    """Add the row's name to the refusal of a prompt."""
    try:
        yield
    except UnusablePrompt as refusal:
        if refusal.row not in rows.texts:
            raise
        raise UnusablePrompt(refusal.fault, name=f"row {rows.names[rows.texts.index(refusal.row)]}") from None


@dataclass(frozen=True)
class InContext:
    """The scorer that asks a language model behind the clean examples."""

    model: LanguageModel
    shown: Examples

    def __call__(self, rows: Rows, /) -> Scores:
        with _naming(rows):
            output = self.model.learn(self.shown.rows.inputs, self.shown.labels[None], rows.inputs)
        return Scores.of_learner(output, rows)


def cross_fitted_scores(model: LanguageModel, examples: Examples, seed: int) -> Scores:
    """Score the clean examples as `InContext` scores other rows, each behind the examples of the other folds."""
    with _naming(examples.rows):
        output = cross_fit(model.learn, examples.rows.inputs, examples.labels[None], examples.groups, seed)
    return Scores.of_learner(output, examples.rows)


class PromptedModel(LanguageModel):
    """A model whose next tokens' probabilities give its expected answer, or the probability of each class."""

    def __init__(
        self,
        backend: Backend,
        prompt: ResolvedPrompt,
        replies: ReplySettings = BY_PROBABILITIES,
        *,
        states: bool = True,
        centred_codes: bool = True,
        batch_size: int | None = None,
    ) -> None:
        self.window, self.rounding, self.gives_states = backend.window, backend.rounding, states
        self.precision = backend.precision
        options: dict[str, Any] = {"label_range": prompt.label_range, "batch_size": batch_size}
        self._learner = partial(NumberLearner, backend, prompt.wording, prompt.scale, **options)
        self._labels = self._learner(replies=replies, features=states)
        with suppress(CannotWrite):  # A tokenizer may lack the digits of the residuals' codes.
            self.residual_learner = ResidualLearner(
                backend, prompt.wording.fields, centred=centred_codes, batch_size=batch_size
            )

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
    Where the answers are classes, a label is a class's position, and a problem has a row of values for each class.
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
        self._wording, self._new_questioner = wording, partial(model.questioner, scale=scale, replies=replies)
        self._questioners: dict[Wording, Questioner] = {}  # for each form that the wording has taken
        self.prompts = self._questioner(wording).prompts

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
        values = np.concatenate(np.interp(read.values, ends, self.label_range)[order].swapaxes(1, 2))
        return Output(values, states, read.confidence[order], shortened=read.shortened, diagnostics=read.diagnostics)

    def _read(self, slots: dict[tuple[Example, ...], dict[Row, int]], total: int, features: bool) -> Output:
        """Return the outputs of each slot. Where the examples need several contexts, they are averaged over those."""
        jobs, forms, places = [], [], []
        shortened: set[Row] = set()
        for examples, slot_of in slots.items():
            queries_by_form: dict[Wording, list[Row]] = defaultdict(list)
            for query in slot_of:
                queries_by_form[self._wording.form(examples, query)].append(query)
            for form, queries in queries_by_form.items():
                contexts = self._questioner(form).prompts.contexts(examples)
                shortened.update(contexts.shortened)
                for context in contexts.dealt:
                    jobs.append(Job(context, queries))
                    forms.append(form)
                    share = len(context) / len(examples) if examples else 1.0
                    places.append((np.array([slot_of[query] for query in queries]), share))
        values, mass = np.zeros((total, self.scale.width)), np.zeros(total)
        states: dict[str, Array] = {}
        rows_by_remark: dict[str, list[Row]] = defaultdict(list)
        read = 0.0  # A text counts in part for each share of the examples that it has been read behind.
        asking = self._ask(jobs, forms, features)
        with closing(asking), progress("Reading", total=total, unit="text") as bar:
            for answers in asking:
                where, share = places[answers.job]
                chosen = where[answers.queries]
                values[chosen] += share * self.scale.outputs(answers.values, answers.probabilities)
                mass[chosen] += share * answers.mass
                for name, block in answers.states.items():
                    if name not in states:
                        states[name] = np.zeros((total, block.shape[1]), np.float32)
                    states[name][chosen] = block
                shortened.update(answers.shortened)
                if answers.remark:
                    rows_by_remark[answers.remark] += [jobs[answers.job].queries[query] for query in answers.queries]
                read += share * len(chosen)
                bar.update(round(read) - bar.n)
        diagnostics = [Diagnostic("reply", remark, tuple(rows)) for remark, rows in rows_by_remark.items()]
        if isinstance(self._wording, Whole):
            diagnostics += self._diagnose_bare_texts(slots, np.isnan(values[:, 0]) | (mass < NO_ANSWER_BELOW))
        return Output(values, states, mass, shortened=frozenset(shortened), diagnostics=diagnostics)

    def _questioner(self, form: Wording) -> Questioner:
        if form not in self._questioners:
            self._questioners[form] = self._new_questioner(form)
        return self._questioners[form]

    def _ask(self, jobs: Sequence[Job], forms: Sequence[Wording], features: bool) -> Generator[AnswerBatch]:
        """Give each job to the questioner of its form."""
        for form in dict.fromkeys(forms):
            numbers = [number for number, own in enumerate(forms) if own == form]
            own_jobs = [jobs[number] for number in numbers]
            with closing(self._questioner(form).ask(own_jobs, features=features, batch_size=self.batch_size)) as asking:
                for answers in asking:
                    yield answers._replace(job=numbers[answers.job])

    def _diagnose_bare_texts(
        self, slots: dict[tuple[Example, ...], dict[Row, int]], is_lost: Flags
    ) -> list[Diagnostic]:
        """Say how to ask for an answer, if most rows are strings that the model follows with none."""
        rows = [row for own in slots.values() for row, slot in own.items() if is_lost[slot] and not is_chat(row[0])]
        words = (
            "The model would not go on with an answer in {rows}. With no template and no instruction, each text is "
            "the whole prompt. End it where the answer comes next, or to have bare texts rated, give "
            f"instruction={escape(self.scale.request)!r} (--instruction)."
        )
        return about_rows("bare texts", words, rows, tolerated=MOST_ROWS, once=True)


class ResidualLearner:
    """Codes a prompt's residuals onto single digits, and decodes the answer.

    The middle digit stands for their mean, so that a model which learns nothing from the texts answers with that.
    Unless `centred`, the digits run from the least residual to the greatest.
    """

    def __init__(
        self, model: Backend, fields: Sequence[str], *, centred: bool = True, batch_size: int | None = None
    ) -> None:
        wording = residual_wording(fields)
        self._ends = _ends_around_mean if centred else _least_and_greatest
        self.reader = NumberLearner(
            model, wording, RESIDUAL_CODES, label_range=(0, 1), batch_size=batch_size, features=False
        )

    def __call__(self, inputs: Inputs, labels: Array, queries: Inputs, /) -> Output:
        low, high = self._ends(labels)
        shown = np.divide(labels - low, high - low, out=np.zeros_like(labels), where=high > low)
        read = self.reader(inputs, shown, queries)
        # A reply without an answer adds nothing to the mean.
        shares = np.where(np.isnan(read.values), shown.mean(1, keepdims=True), read.values)
        return Output(low + (high - low) * shares, shortened=read.shortened, diagnostics=read.diagnostics)


def residual_wording(fields: Sequence[str]) -> Wording:
    """Return a neutral wording. Under the task's own, the model would answer with the rating and not the residual."""
    lines = [f"{escape(field.capitalize())}: {{{field}}}" for field in fields]
    return Wording("\n".join([*lines, "Code:"]))


def _ends_around_mean(residuals: Array) -> tuple[Array, Array]:
    """Return the ends [batch, 1] of the narrowest range that holds each prompt's residuals, with their mean midway."""
    mean = residuals.mean(1, keepdims=True)
    reach = np.abs(residuals - mean).max(1, keepdims=True)
    return mean - reach, mean + reach


def _least_and_greatest(residuals: Array) -> tuple[Array, Array]:
    return residuals.min(1, keepdims=True), residuals.max(1, keepdims=True)
