"""The learners that DDbias prompts: one reads labels, the other residuals."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing

import numpy as np

from ddbias_llm.core.learner import Array, Inputs, Output
from ddbias_llm.data.scale import Scale
from ddbias_llm.models.backend import Backend, Job
from ddbias_llm.models.prompts.wording import Example, Row, Wording, escape
from ddbias_llm.progress import progress

RESIDUAL_CODES = Scale(0, 6, 1)


class NumberLearner:
    """Shows examples in a prompt and reads the number that follows each query.

    Labels and values are in the units of `label_range`, which is mapped linearly onto the scale.
    """

    def __init__(
        self,
        model: Backend,
        wording: Wording,
        scale: Scale,
        *,
        label_range: tuple[float, float] | None = None,
        batch_size: int | None = None,
        features: bool = True,
    ) -> None:
        self.model, self.scale, self.batch_size, self.features = model, scale, batch_size, features
        self.label_range = label_range or (scale.low, scale.high)
        self._questioner = model.questioner(wording, scale)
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

        read = self._read(slots, total)
        values, features = np.interp(read.values, ends, self.label_range), read.features
        assert read.confidence is not None
        return Output(values[order], None if features is None else features[order], read.views, read.confidence[order])

    def for_residuals(self) -> "ResidualLearner":
        return ResidualLearner(self.model, self.prompts.wording.fields, batch_size=self.batch_size)

    def _read(self, slots: dict[tuple[Example, ...], dict[Row, int]], total: int) -> Output:
        """One entry for each slot. Where the examples need several contexts, their answers are averaged."""
        jobs, places = [], []
        for examples, slot_of in slots.items():
            for context in self.prompts.contexts(examples):
                jobs.append(Job(context, list(slot_of)))
                places.append((np.array(list(slot_of.values())), len(context) / len(examples) if examples else 1.0))
        values, mass = np.zeros(total), np.zeros(total)
        features: Array | None = None
        views: tuple[int, ...] = ()
        asking = self._questioner.ask(jobs, features=self.features, batch_size=self.batch_size)
        with closing(asking), progress("Reading", total=total, unit="text", unit_scale=True) as bar:
            for answers in asking:
                where, share = places[answers.job]
                chosen = where[answers.queries]
                values[chosen] += share * answers.values
                mass[chosen] += share * answers.mass
                if answers.features is not None:
                    if features is None:
                        features, views = np.zeros((total, answers.features.shape[1]), np.float32), answers.views
                    features[chosen] += share * answers.features
                bar.update(min(share * len(chosen), total - bar.n))
        return Output(values, features, views, mass)


class ResidualLearner:
    """Codes a prompt's residuals onto single digits, from their least to their greatest, and decodes the answer."""

    def __init__(self, model: Backend, fields: Sequence[str], *, batch_size: int | None = None) -> None:
        wording = residual_wording(fields)
        self.reader = NumberLearner(
            model, wording, RESIDUAL_CODES, label_range=(0, 1), batch_size=batch_size, features=False
        )

    def __call__(self, inputs: Inputs, labels: Array, queries: Inputs, /) -> Output:
        shares = self.reader(inputs, residual_shares(labels), queries).values
        return Output(labels.min(1, keepdims=True) + np.ptp(labels, axis=1, keepdims=True) * shares)


def residual_wording(fields: Sequence[str]) -> Wording:
    """Neutral: under the task's own wording, the model would answer with the rating and not the residual."""
    lines = [f"{escape(field.capitalize())}: {{{field}}}" for field in fields]
    return Wording("\n".join([*lines, "Code:"]))


def residual_shares(residuals: Array) -> Array:
    """From 0 at each prompt's least to 1 at its greatest, [batch, n]."""
    least, spread = residuals.min(1, keepdims=True), np.ptp(residuals, axis=1, keepdims=True)
    return np.divide(residuals - least, spread, out=np.zeros_like(residuals), where=spread > 0)
