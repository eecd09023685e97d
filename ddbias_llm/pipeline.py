"""`DDbiasPipeline`, the estimator for numbers. `estimator.py` has what it shares with the one for classes."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, Self

import numpy as np
import pandas as pd
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score

from ddbias_llm.correction.intervals import MeanEstimate, check_level
from ddbias_llm.correction.verdict import Cases
from ddbias_llm.data.rows import (
    as_column,
    as_labels,
)
from ddbias_llm.errors import InputError
from ddbias_llm.estimator import ROUTED_TO_FIT, Estimator, predict_parts
from ddbias_llm.evaluation import Evaluation
from ddbias_llm.fitting import DEFAULT_NEIGHBOURS
from ddbias_llm.learner import Array
from ddbias_llm.prediction import FLAGGED_KINDS, FLAGS, TERM_PREFIX, Passes, diagnose_shortening
from ddbias_llm.scorers.backend import ReplyLog


class DDbiasPipeline(RegressorMixin, Estimator):
    """Corrects a causal language model's numeric predictions with a few clean examples. The model stays frozen.

    Parameters
    ----------
    model
        A Hub name, a folder, a PEFT adapter, a `ServedModel`, or a loaded model or `transformers` pipeline, which is
        left as it is. It is a causal language model or one with a head, such as a classifier or a reward model. It may
        also be a function from a list of inputs to numbers, or None where you give `scores`. A model with a method
        `learn`, such as a transformer of `synthetic`, takes arrays in place of texts.
    tokenizer
        A tokenizer or its name, where the model's name does not lead to one.
    template
        Literal text with fields such as ``{text}``; the number follows it. ``{{`` is a literal brace.
    instruction
        The alternative to `template`: a request, which may name fields, put through the model's chat template.
        With neither, what you pass is the prompt: a string as it is written, or a chat through that template.
    scale
        The lowest and the highest number that the model may write, or that the scores may have. By default it is that
        of a fine-tuned folder, else the `label_range`. Failing those it is guessed from the labels, or is (1, 5), and
        nothing is clipped to its ends. A model then gets the first of 0 to 1, 1 to 5, 0 to 5, 0 to 10 and 0 to 100
        that holds the labels, or else their own range.
    step
        The spacing of the numbers that the model may write. With `scale=(1, 5)` and `step=0.5` those are 1, 1.5, 2 and
        so on. By default it is 1, or has as many decimals as the scale's ends, and on a scale of 0 to 1 it is 0.1.
        A prediction is an expected value, and so is continuous whatever the step.
    choices
        In place of `scale`: the words that the model may write. Those of a list count 0, 1, 2 and so on; a dict gives
        their values. Labels and scores may be the words or the values.
    swap
        Two fields that hold rival texts. The model is asked in both orders, and exchanging them mirrors every result.
        Further judges must then use the same scale, covariates have no effect, and all intervals have one width.
    reply
        "probabilities" weighs the model's next tokens. With "text" it writes a reply, from which its answer is read.
        A local model then writes its likeliest token at each step, whatever sampling its folder prefers.
    max_reply_tokens
        How long a written reply may be, with any thinking. By default 2,048, or half of the model's window.
    score_pattern
        A regular expression that finds the answer in a reply or a score, in place of the usual forms. Its first
        group is the answer, and all its matches must agree.
    label_range
        The labels' (low, high), where it is not the scale's. Results are in these units and clipped to them.
        An end may be infinite, as in (0, math.inf). Answers and scores are then in the labels' units.
    first_pass
        "alone" shows the model no examples; "context" shows the clean ones.
    second_pass
        "prompt" asks the model for the residual, "solve" fits it as a sum of named terms, "auto" weighs them.
    neighbours
        How many of the nearest clean examples a residual prompt shows, by default 8, or "all".
    embedder
        A sentence encoder's name, a `ServedModel`, an object with `encode`, or a function from a list of texts to
        vectors, to take features from in place of the model. A function's columns should be on like scales, and at
        most 16,384 if they are sparse.
    embedder_revision
        The branch, tag or commit of an embedder on the Hub.
    seed
        Decides the folds wherever examples are cross-fitted.
    device
        Where a named model runs. By default on CUDA, else on MPS, else on the CPU.
    dtype
        Its precision: "float32", "bfloat16", "float16", "mixed" or "int8". By default it is bfloat16 on CUDA and else
        float32, but a CPU with bfloat16 instructions takes "mixed", which is float32 with the layers' products in
        bfloat16. "int8" is faster on some CPUs, and less exact.
    revision
        The branch, tag or commit of a model on the Hub.
    device_map
        In place of `device`: "auto", or any other of transformers' device maps, spreads a model over several devices.
    batch_size
        The most texts in one forward pass. By default, as many as suit the device.
    reply_log
        Where the readings of written replies are kept, so that a long job pays for none twice.

    Attributes
    ----------
    scale_, label_range_
        The (low, high) in force after `fit`.
    weights_
        The weight that "none", "solve" and "prompt" have in the correction.
    fitted_
        All that the fit has learned, as plain data without the model. `from_fitted` makes a pipeline of it.
    window_
        The model's longest prompt in tokens, or None without a model.
    dtype_
        The precision in which the model runs, such as "bfloat16", or None without a local model.

    Examples
    --------
    This judge is one point too generous. Its scores are given, so no model runs.

    >>> from ddbias_llm import DDbiasPipeline
    >>> texts = [f"Answer {number}." for number in range(30)]
    >>> labels = [2, 3, 4, 5, 6, 7] * 5
    >>> pipe = DDbiasPipeline(None, scale=(1, 10)).fit(texts, labels, scores=[label + 1 for label in labels])
    >>> pipe.predict(["Answer 30.", "Answer 31."], scores=[4, 7]).round(1)
    array([3., 6.])
    >>> pipe.evaluate().verdict
    'helps'
    """

    __metadata_request__fit: ClassVar = {"proxy": True, **ROUTED_TO_FIT}

    def __init__(
        self,
        model: Any,
        *,
        tokenizer: Any = None,
        template: str | None = None,
        instruction: str | None = None,
        scale: tuple[float, float] | None = None,
        step: float | None = None,
        label_range: tuple[float, float] | None = None,
        first_pass: str = "alone",
        second_pass: str = "auto",
        neighbours: int | Literal["all"] = DEFAULT_NEIGHBOURS,
        seed: int = 0,
        device: Any = None,
        dtype: Any = None,
        batch_size: int | None = None,
        revision: str | None = None,
        embedder: Any = None,
        device_map: Any = None,
        choices: Sequence[str] | Mapping[str, float] | None = None,
        swap: tuple[str, str] | None = None,
        reply: str = "probabilities",
        max_reply_tokens: int | None = None,
        score_pattern: str | None = None,
        embedder_revision: str | None = None,
        reply_log: ReplyLog | None = None,
    ) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.template = template
        self.instruction = instruction
        self.scale = scale
        self.step = step
        self.label_range = label_range
        self.first_pass = first_pass
        self.second_pass = second_pass
        self.neighbours = neighbours
        self.seed = seed
        self.device = device
        self.dtype = dtype
        self.batch_size = batch_size
        self.revision = revision
        self.embedder = embedder
        self.device_map = device_map
        self.choices = choices
        self.swap = swap
        self.reply = reply
        self.max_reply_tokens = max_reply_tokens
        self.score_pattern = score_pattern
        self.embedder_revision = embedder_revision
        self.reply_log = reply_log

    # Fitting.

    def fit(
        self,
        texts: Any,
        labels: Any,
        *,
        groups: Any = None,
        proxy: Any = None,
        proxy_reference: Any = None,
        scores: Any = None,
        context: Any = None,
        covariates: Any = None,
        confounded: tuple[Any, Any] | None = None,
        sample_weight: Any = None,
    ) -> Self:
        """Learn the correction from clean examples. Rows with the same value in `groups` are held out together.

        With a `proxy` for the confounder (a column, or a table of several), the labels may be confounded: its effect
        is estimated and removed. Predictions are then for its `proxy_reference` level, or else its average.

        `scores` that you already have, on the scale, take the place of the model's first pass, here and from then on.
        In a table of several judges' scores, the first column is the first pass. `context` is what each text answers.
        `covariates` is a table of numbers or categories whose effect, unlike a proxy's, is kept. Later calls need
        whichever of these three you give here. Scores and labels may be replies, such as "Score: 4" or "PASS".
        Scores that have no texts are fitted, and then predicted, with `texts=None`.

        There may be 50 judges and 50 covariates, which later calls match by name, or else by position. Where the first
        judge has no score, the others stand in, after their scores are given its mean and deviation. That takes three
        clean examples which both have scored. A covariate of whole numbers with at most 20 values counts as a category
        too, and an empty value or a new category adds nothing. The `context` is not shown to a model.

        `confounded` is (texts, labels) that you have in plenty and do not trust. They show which features matter.
        They may be in any units. Give at least 20; each costs a first pass, so a random 2,000 of more are used.

        `sample_weight` is one over each row's chance of being labelled, or any multiple of that. A row with a weight
        of zero is left out. No weight makes up for rows that had no chance at all. The command line takes no weights.
        """
        columns = {"scores": scores, "context": context, "covariates": covariates, "sample_weight": sample_weight}
        return self._fit(texts, labels, confounded, groups=groups, proxy=proxy, reference=proxy_reference, **columns)

    # Predicting.

    def predict(self, texts: Any, *, scores: Any = None, context: Any = None, covariates: Any = None) -> Array:
        """Return the corrected predictions, with NaN for an empty or unread row. `texts` may hold `Prompt`s.

        Before a fit, a chat whose earlier assistant turns are all answers is a `Prompt` too, with those as examples.
        """
        table, diagnostics = self.run(texts, None, scores=scores, context=context, covariates=covariates)
        self._warn(diagnostics, len(table))
        return table["prediction"].to_numpy(copy=True)

    def predict_details(
        self,
        texts: Any,
        level: float = 0.9,
        *,
        scores: Any = None,
        context: Any = None,
        covariates: Any = None,
        flag_far: bool = False,
        flag_rows: bool = False,
        explain: bool = False,
    ) -> pd.DataFrame:
        """Return a table of first_pass, correction, prediction, its interval (lower, upper), and numeric_mass.

        - `first_pass` is the model's or the judge's own number, in the labels' units.
        - `prediction` is that plus the `correction`, clipped to a stated range. If every label is at one end or the
          other, it is the probability of the upper end.
        - `lower` and `upper` hold a row's label with probability `level`. With too few examples for that level they
          span the whole range, which is infinite if none was stated.
        - `numeric_mass` is the probability that a model put on the scale's numbers, and is empty for given scores.
          Under 5% on average draws a warning.
        - `position_bias`, with `swap`, says how far the model leans to the higher answer, whatever the order.

        `flag_far` adds the column `far`, for texts that are unlike every clean example. `flag_rows` adds `far` and
        `shortened`, in place of the warnings about rows, for a caller that predicts in parts and counts them itself.
        `explain` adds the columns of the method of that name, as `correction_length` and so on.
        """
        check_level(level)
        table, diagnostics = self.run(
            texts, level, scores=scores, context=context, covariates=covariates, explain=explain
        )
        if flag_rows:
            self._warn([one for one in diagnostics if one.kind not in FLAGGED_KINDS], len(table))
            return table
        self._warn(diagnostics, len(table))
        return table.drop(columns="shortened" if flag_far else FLAGS)

    def explain(self, texts: Any, *, scores: Any = None, context: Any = None, covariates: Any = None) -> pd.DataFrame:
        """Return what was corrected, with a column for each term. A row sums to its correction before clipping."""
        self._fitted("explain")
        table, diagnostics = self.run(texts, None, scores=scores, context=context, covariates=covariates, explain=True)
        self._warn(diagnostics, len(table))
        return table.filter(regex=f"^{TERM_PREFIX}").rename(columns=lambda name: name.removeprefix(TERM_PREFIX))

    def estimate_mean(
        self, texts: Any, level: float = 0.9, *, scores: Any = None, context: Any = None, covariates: Any = None
    ) -> MeanEstimate:
        """Estimate the mean label of the population from which the texts and the clean examples were drawn.

        The result is (mean, lower, upper), with an interval at `level`. If the labels look picked from one end of the
        scale, the interval reaches to the other end.
        """
        check_level(level)
        _, examples, fit = self._fitted("estimate_mean")
        parts = self._parts(texts, scores, context, covariates)
        table, diagnostics = predict_parts(parts, None)
        self._warn(diagnostics, len(table))
        predictions = table["prediction"].dropna().to_numpy()
        if len(predictions) < 2:
            raise InputError("The mean of a population needs at least two texts from it.")
        estimate = fit.mean(predictions, level, np.any([examples.common_in(part.rows) for part in parts], axis=0))
        if not fit.clean.one_sided[0]:
            return estimate
        # Labels that were picked from one end do not show how far toward the other the mean lies.
        low, high = fit.clean.bounds
        is_from_top = fit.clean.labels.min() > np.mean(fit.clean.label_range)
        return estimate._replace(lower=low) if is_from_top else estimate._replace(upper=high)

    # Evaluating.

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
        """Return R² of the predictions for the texts `X` against the labels `y`, over the rows that have one."""
        predictions = self.predict(X, scores=scores, context=context, covariates=covariates)
        reader = self.prompt_settings().label_reader.on_any_scale()
        labels = as_labels(as_column(y, "labels", len(predictions)), reader)
        if not (known := ~np.isnan(predictions)).any():
            raise InputError("No row has a prediction to score; the warnings say why.")
        weights = None if sample_weight is None else np.asarray(sample_weight)[known]
        return r2_score(labels[known], predictions[known], sample_weight=weights)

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
    ) -> Evaluation:
        """Find whether the correction helps: on the clean examples, each held out in turn, or on a test set if given.

        `by` has a value for each of those rows, and gives the bias in each of its groups. `level` is the coverage of
        the intervals, by which the verdict goes. `sample_weight` is a test set's; the clean examples keep their own.
        """
        check_level(level)
        passes, clean, fit = self._fitted("evaluate")
        columns = {"groups": groups, "scores": scores, "context": context, "covariates": covariates}
        test, cases = clean, None
        if test_set := self._test_set(texts, labels, sample_weight=sample_weight, **columns):
            test, first = test_set
            cases = Cases.of_test_set(fit, clean, test, first)
            self._warn(diagnose_shortening(cases.shortened - first.shortened, passes.window), len(test.rows))
        cases = cases or Cases.of_clean_set(fit, clean)
        return Evaluation.of(fit, cases, clean, test, by, passes.arguments["seed"], level)

    def _describe(self, passes: Passes) -> None:
        self.scale_ = passes.prompt.scale.low, passes.prompt.scale.high
        self.label_range_ = passes.prompt.limits or passes.prompt.label_range
