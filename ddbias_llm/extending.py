"""Adding clean examples to a fit, for `partial_fit`.

A saved fit seldom has its texts. So the earlier examples take part by their first pass, features and digests, and
only the second pass is learned again.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from ddbias_llm.correction.two_passes import Corrector
from ddbias_llm.data.columns import Schema, kind_of_covariate
from ddbias_llm.data.examples import MAX_CLEAN_EXAMPLES, NO_GROUP, Examples
from ddbias_llm.data.rows import STOCK_COPIES, Rows, check_within
from ddbias_llm.errors import InputError
from ddbias_llm.features.base import placeholders
from ddbias_llm.findings import summary
from ddbias_llm.fitted import ReadingSettings
from ddbias_llm.fitting import Builder, diagnose_fit, take_probe
from ddbias_llm.learner import VIEW_KINDS, Flags, Inputs, Output, kind_of
from ddbias_llm.pairs import Mirrored, Swapped
from ddbias_llm.prediction import Passes
from ddbias_llm.scorers.base import GivenScores, read_example_scores
from ddbias_llm.scorers.heads import STATES
from ddbias_llm.scorers.language_model import LanguageModel


class Extender(Builder):
    """Makes the passes that a fit on all the examples would have, from `earlier` passes and further examples."""

    def __init__(self, earlier: Passes) -> None:
        super().__init__(earlier.arguments, {})
        assert earlier.examples and earlier.fit
        self._earlier, self._known, self._fit = earlier, earlier.examples, earlier.fit

    def extend(self, texts: Any, labels: Any, **columns: Any) -> Passes:
        """Check and read further examples, and learn from all. `columns` are as for `Examples.of`."""
        self._check_earlier()
        more = self._more(texts, labels, **columns)
        passes = self._rescaled(more)
        more, first = self._read(passes, more)
        examples, copies = self._known.followed_by(more)
        self._check_fit(examples, None)
        passes, first = _with_schema_of_all(passes, examples, self._after_earlier(first), more.rows)
        if passes.line:
            line, first = passes.line.refitted(first, examples.labels, examples.weights)
            passes = replace(passes, line=line)
            passes = replace(passes, probe=take_probe(passes))  # It holds numbers that went through the line.
        elif isinstance(passes.scorer, GivenScores):
            passes = replace(passes, scorer=replace(passes.scorer, seen=first.values[0]))

        ordering = passes.ordering
        if isinstance(ordering, Swapped):
            backward = self._fit.corrector.state()["backward"]
            passes = replace(passes, ordering=_SwappedAsBefore(ordering.sides, ordering.label_range, backward))
        can_be_shown = examples.traces is None  # in a residual prompt
        corrector = self._second_pass(
            passes.model if can_be_shown else None, bool(passes.line) and STATES in first.features
        )
        passes = passes.learn(examples, first, corrector)
        self.diagnostics += summary([*copies, *diagnose_fit(passes, first)], len(examples.rows))
        return replace(passes, ordering=ordering)

    def _check_earlier(self) -> None:
        if self._given.first_pass == "context":
            raise _refusal("with first_pass='context', more examples would change the first pass of the earlier ones")
        if not set(ReadingSettings().featurizers) <= set(self._earlier.reading.featurizers):
            raise _refusal("an earlier release made it, and its examples lack today's features")
        if self._earlier.line and self._earlier.line.slope == 0:
            raise _refusal("its line to the labels is level, so its examples' own numbers are not known")
        if self._known.proxy is not None or self._fit.corrector.proxy_effect.any():
            raise _refusal("it was made with a proxy, whose levels a fit does not keep")

    def _more(self, texts: Any, labels: Any, **columns: Any) -> Examples:
        """Read the further examples, and check that they go with the earlier ones."""
        known, fields = self._known, self._earlier.prompt.wording.fields
        if not self._earlier.reads_texts:
            if texts is not None or columns["scores"] is None:
                raise InputError("This pipeline was fitted on scores without texts; give scores, and None for texts.")
            texts = placeholders(fields, columns["scores"], numbered=True, after=known.given)
        more = Examples.of(texts, labels, fields, self.label_reader, **columns)
        check_within(more.labels, more.rows.names, *self._earlier.prompt.bounds)
        if (count := len(known.rows) + len(more.rows)) > MAX_CLEAN_EXAMPLES:
            raise InputError(f"The fit would have {count:,} labelled rows; the limit is {MAX_CLEAN_EXAMPLES:,}.")
        if known.group_digests is None and np.any(more.group_digests != NO_GROUP):
            raise _refusal("an earlier release made it, and did not record which groups its examples are from")
        if known.weights is not None and more.weights is None:
            raise InputError("This pipeline was fitted with sample_weight, so partial_fit needs it too, on that scale.")
        if known.weights is None and more.weights is not None and np.any(more.weights != 1):
            raise _refusal("it was made without sample_weight, so its examples' chances of a label are not known")
        for field in self._earlier.schema.numeric_fields:
            if field not in Schema.of(more.rows).numeric_fields and any(row[field].strip() for row in more.rows.texts):
                raise _refusal(f"the field {fields[field]!r} held numbers in its examples, and holds text in these")
        return more

    def _rescaled(self, more: Examples) -> Passes:
        """Guess the scale again from all labels, unless a prompt or the mirroring of pairs depends on it."""
        passes = self._earlier
        if not passes.prompt.open_ended or isinstance(passes.model, LanguageModel) or self._given.swap:
            return passes
        guess = self.settings.resolve(np.r_[self._known.labels, more.labels])
        prompt = passes.prompt._replace(scale=guess.scale, label_range=guess.label_range)
        if passes.line or not isinstance(passes.scorer, GivenScores):
            return replace(passes, prompt=prompt)
        return replace(passes, prompt=prompt, scorer=replace(passes.scorer, prompt=prompt))

    def _read(self, passes: Passes, more: Examples) -> tuple[Examples, Output]:
        """Return those of the further examples that have a first pass, and that pass with their features."""
        rows, unreadable = passes.conform(more.rows)
        more, _ = passes.ordering.with_copies_together(replace(more, rows=rows))
        if isinstance(passes.scorer, GivenScores) and not passes.line:
            is_stated = self.settings.states_range
            scored = read_example_scores(rows, passes.prompt, passes.schema.stand_ins, is_stated).as_output()
        else:
            scored = passes.first_pass(rows)
        more, scored = more.answered(replace(scored, diagnostics=[*unreadable, *scored.diagnostics]))
        return more, passes.with_features(more.rows, scored)

    def _after_earlier(self, first: Output) -> Output:
        """Put the further examples' first pass and features after those of the earlier ones."""
        earlier = self._fit.clean.first
        if set(earlier.features) != set(first.features):
            raise _refusal("its examples have other features than these")
        earlier = Output(earlier.values, earlier.features, shortened=earlier.shortened)
        return Output.joined([earlier, first])


def _refusal(cause: str) -> InputError:
    return InputError(f"This fit cannot be extended: {cause}. Fit again on all the examples.")


def _with_schema_of_all(passes: Passes, examples: Examples, first: Output, some: Rows) -> tuple[Passes, Output]:
    """Find again which texts are stock answers and which covariates are codes, and change the features to match.

    `some` are any rows that have all their columns. They show which blocks of features there are, and in which order.
    """
    text_digests = examples.traced().text_digests
    distinct, counts = np.unique(text_digests, return_counts=True)
    stock_texts, kinds = distinct[counts >= STOCK_COPIES].tolist(), dict(passes.schema.covariates)
    blocks = dict(first.features)
    blocks["repeats"] = np.where(np.isin(text_digests, stock_texts), text_digests, np.nan)[None, :, None]
    for name in kinds:
        if (numbers := blocks.get(f"number: {name}")) is not None:
            kinds[name], blocks[f"category: {name}"] = kind_of_covariate(pd.Series(numbers.ravel())), numbers

    schema = replace(passes.schema, stock_texts=stock_texts, covariates=kinds)
    light = [passes.ordering.featurizer(one) for one in passes.reading.make_featurizers(schema)]
    featurizers = [*light, *passes.featurizers[len(light) :]]
    row, states = np.arange(1), [name for name in first.features if kind_of(name) in VIEW_KINDS]
    names = [name for featurizer in featurizers for name in featurizer(some.take(row), first.take(row))]
    features = {name: blocks[name] for name in [*states, *names]}
    return replace(passes, schema=schema, featurizers=featurizers), replace(first, features=features)


@dataclass(frozen=True)
class _SwappedAsBefore(Swapped):
    """Turns the earlier pairs as their fit did, since that goes by their texts, which may be gone."""

    backward: Flags

    def corrector(self, corrector: Corrector) -> Corrector:
        return Mirrored(corrector, self.sides.exchange, self._are_backward)

    def _are_backward(self, inputs: Inputs) -> Flags:
        return np.hstack([self.backward, self.sides.are_backward(inputs[:, self.backward.shape[1] :])])
