"""The learners that DDbias prompts: one reads labels, the other residuals."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from ddbias_llm.core.learner import Array, Indices, Inputs, Output
from ddbias_llm.lm.encoding import Encoder
from ddbias_llm.lm.forward import Scored, feature_views
from ddbias_llm.lm.local import LocalModel
from ddbias_llm.lm.scale import Scale
from ddbias_llm.lm.wording import Example, Row, Wording, escape
from ddbias_llm.progress import progress

RESIDUAL_CODES = Scale(0, 6, 1)


class NumberLearner:
    """Shows examples in a prompt and reads the number that follows each query.

    Labels and values are in the units of `label_range`, which is mapped linearly onto the scale.
    """

    def __init__(
        self,
        model: LocalModel,
        wording: Wording,
        scale: Scale,
        *,
        label_range: tuple[float, float] | None = None,
        batch_size: int | None = None,
        features: bool = True,
    ) -> None:
        self.model, self.scale, self.batch_size, self.features = model, scale, batch_size, features
        self.label_range = label_range or (scale.low, scale.high)
        self.encoder = Encoder(model.tokenizer, wording, scale, model.window)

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

        values, mass, features = np.zeros(total), np.zeros(total), np.zeros((total, 0), np.float32)
        with self.model.inference(), progress("Reading", total=total, unit="text", unit_scale=True) as bar:
            for chosen, share, scored in self._score(slots):
                reading = self.encoder.trie.read(scored.log_probabilities)
                values[chosen] += share * reading.values.numpy()
                mass[chosen] += share * reading.mass.numpy()
                if scored.features is not None:
                    if not features.size:
                        features = np.zeros((total, scored.features.shape[1]), np.float32)
                    features[chosen] += share * scored.features.numpy()
                bar.update(min(share * len(chosen), total - bar.n))
        values = np.interp(values, ends, self.label_range)
        if not self.features:
            return Output(values[order], confidence=mass[order])
        views = feature_views(features.shape[1], self.model.config.hidden_size)
        return Output(values[order], features[order], views, mass[order])

    def for_residuals(self) -> "ResidualLearner":
        return ResidualLearner(self.model, self.encoder.wording.fields, batch_size=self.batch_size)

    def _score(self, slots: dict[tuple[Example, ...], dict[Row, int]]) -> Iterator[tuple[Indices, float, Scored]]:
        """Batches of results, with their slots and their weight where the examples need several contexts."""
        for examples, slot_of in slots.items():
            chosen = np.array(list(slot_of.values()))
            for context in self.encoder.contexts(examples):
                requests = self.encoder.requests(context, list(slot_of))
                run = self.model.run(requests, self.encoder.trie, batch_size=self.batch_size, features=self.features)
                for scored in run:
                    yield chosen[scored.indices], len(context) / len(examples) if examples else 1.0, scored


class ResidualLearner:
    """Codes a prompt's residuals onto single digits, from their least to their greatest, and decodes the answer.

    The wording is neutral: under the task's own, the model would answer with the rating and not the residual.
    """

    def __init__(self, model: LocalModel, fields: Sequence[str], *, batch_size: int | None = None) -> None:
        lines = [f"{escape(field.capitalize())}: {{{field}}}" for field in fields]
        wording = Wording("\n".join([*lines, "Code:"]))
        self.reader = NumberLearner(
            model, wording, RESIDUAL_CODES, label_range=(0, 1), batch_size=batch_size, features=False
        )

    def __call__(self, inputs: Inputs, labels: Array, queries: Inputs, /) -> Output:
        least, spread = labels.min(1, keepdims=True), np.ptp(labels, axis=1, keepdims=True)
        codes = np.divide(labels - least, spread, out=np.zeros_like(labels), where=spread > 0)
        return Output(least + spread * self.reader(inputs, codes, queries).values)
