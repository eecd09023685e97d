"""From a sheet to its scored rows. This is the only module of the audit that knows the pipeline."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ddbias_llm.auditing.arguments import DEFAULT_SCORE_COLUMN, Names, as_names
from ddbias_llm.auditing.columns import SheetColumns
from ddbias_llm.auditing.layouts import choose_layout
from ddbias_llm.auditing.scored import ScoredRows
from ddbias_llm.auditing.sheet import Sheet
from ddbias_llm.core.learner import Array, Flags, Indices, Output
from ddbias_llm.core.two_passes import Fit
from ddbias_llm.data.details import FLAGS, RowWarnings, as_details
from ddbias_llm.data.replies import ReplyReader
from ddbias_llm.data.rows import Rows, as_items
from ddbias_llm.data.stand_ins import STAND_IN
from ddbias_llm.errors import InputError
from ddbias_llm.features.overlap import OVERLAP
from ddbias_llm.pipeline import DDbiasPipeline, label_reader_of, prompt_fields_of, steps_of

MAX_FITTED_LABELS = 2000  # Any others count in the means and the biases alone.
NO_TEXT = "(no text)"  # An empty answer is an answer, and to leave it out would flatter its system.
FIELD_NAME = re.compile(r"[^\W\d][\w .-]*")  # that a template can hold
WITHOUT_SYSTEM = "prediction without the system"

# The traits of a text by which a judge may be biased, and the block and the column of features that measure each.
TEXT_TRAITS = {
    "length": ("length", "log characters"),
    "lists": ("style", "list items"),
    "formatting": ("style", "markup"),
    "numbers": ("style", "digit"),
    "exclamations": ("style", "exclamation"),
    "long words": ("style", "word length"),
    "long sentences": ("style", "sentence length"),
    "varied words": ("style", "word variety"),
    "copying": (OVERLAP, "shared runs of 2"),
}


class Judge:
    """The source of a sheet's scores, which is one of its columns or a model. It takes the pipeline's arguments."""

    def __init__(self, model: Any, **options: Any) -> None:
        self._pipeline = DDbiasPipeline(model, **options)

    def columns(
        self,
        text: Names | None,
        score: Names | None,
        system: Names | None,
        context: str | None,
        group: str | None,
        covariates: Names | None,
        chosen_raters: Sequence[str],
        rater: str | None = None,
    ) -> SheetColumns:
        """Work out what each named column is for. Given two texts, the judge is from then on asked in both orders."""
        pipeline = self._pipeline
        texts, systems = as_names(text, "text"), as_names(system, "system")
        if len(texts) not in (1, 2) or len(systems) not in (0, len(texts)):
            raise InputError(
                "Name one text column and at most one system column; for pairs, two texts and two or no systems."
            )
        text_fields = ["text"]
        if len(texts) == 2:
            text_fields = list(pipeline.swap or (texts if all(map(FIELD_NAME.fullmatch, texts)) else ["a", "b"]))
            pipeline.set_params(swap=tuple(text_fields))
        column_of = dict(zip(text_fields, texts, strict=True))
        default_scores = [DEFAULT_SCORE_COLUMN] if pipeline.model is None else []
        return SheetColumns(
            layout=choose_layout(bool(pipeline.swap), len(systems)),
            texts={field: column_of.get(field, field) for field in prompt_fields_of(pipeline)},
            scores=as_names(score, "score") or default_scores,
            systems=systems,
            context=context,
            group=group,
            covariates=[name for name in as_names(covariates, "covariates") if name not in systems],
            chosen_raters=chosen_raters,
            rater=rater,
        )

    @property
    def label_reader(self) -> ReplyReader:
        return label_reader_of(self._pipeline)

    def fit(self, sheet: Sheet) -> "FittedJudge":
        """Learn the correction from a sheet's labelled rows."""
        labels = sheet.labels
        labelled = np.flatnonzero(~np.isnan(labels))
        if not len(labelled):
            raise InputError(
                f"{sheet.table.path} has no labels. `ddbias label` draws rows to label, and --labels joins them back."
            )
        chosen = np.sort(np.random.default_rng(0).permutation(labelled)[:MAX_FITTED_LABELS])
        inputs, _ = _with_empty_answers(sheet.inputs())
        inputs = {name: None if column is None else column.iloc[chosen] for name, column in inputs.items()}
        steps = steps_of(self._pipeline.fit(**inputs, labels=labels[chosen], groups=sheet.groups[chosen]))
        assert steps.examples
        system = sheet.columns.system_covariate
        without_system = None if system is None else steps.refit_without(system)
        return FittedJudge(self._pipeline, self.label_reader, without_system, sheet, chosen[steps.examples.positions])


class Scoring(NamedTuple):
    details: pd.DataFrame  # of every row of the sheet, as `predict_details` gives them
    rows: ScoredRows


@dataclass(frozen=True)
class FittedJudge:
    pipeline: DDbiasPipeline
    label_reader: ReplyReader
    # A fit shrinks each system's bias towards none. So the systems' means start from one that does not know them.
    without_system: Fit | None  # None where the pipeline's own fit does not know them either
    sheet: Sheet  # on which it was fitted
    fitted_positions: Indices  # of the clean examples in that sheet

    def score(self, sheet: Sheet, level: float | None) -> Scoring:
        """Correct the scores of the fitted sheet, or of a later one. Without a `level` there are no intervals."""
        steps = steps_of(self.pipeline)
        inputs, is_empty = _with_empty_answers(sheet.inputs(steps.schema.covariates))
        texts = as_items(inputs.pop("texts"), "texts")
        rows = steps.conform(Rows.of(texts, steps.prompt.wording.fields, **inputs))
        table = as_details(steps.details(rows, level, explain=False, once=set(), measure=self._measure))
        table = table.set_axis(sheet.table.cells.index)
        RowWarnings().add(table, blank=np.zeros(len(table), bool)).warn(steps.model.window)

        details = table[[name for name in steps.columns(explain=False) if name not in FLAGS]]
        details = details.mask(np.broadcast_to(is_empty[:, None], details.shape))
        return Scoring(details, self._scored_rows(sheet, table, rows, is_empty))

    def _measure(self, rows: Rows, first: Output) -> dict[str, Array]:
        """Keep what the analyses need of some rows' features, since those are too large to keep for a whole sheet."""
        features = steps_of(self.pipeline).named_features(first)
        measures = {trait: features[name] for trait, name in TEXT_TRAITS.items() if name in features}
        if STAND_IN in first.notes:
            measures[STAND_IN] = first.notes[STAND_IN][0]
        if self.without_system:
            measures[WITHOUT_SYSTEM] = self.without_system.predict(rows.inputs, first)[0]
        return measures

    def _scored_rows(self, sheet: Sheet, table: pd.DataFrame, rows: Rows, is_empty: Flags) -> ScoredRows:
        fit = steps_of(self.pipeline).fit
        assert fit
        corrected = table["prediction"].to_numpy(copy=True)
        without_system = table.get(WITHOUT_SYSTEM, table["prediction"]).to_numpy(copy=True)
        if sheet is self.sheet:
            corrected[self.fitted_positions] = fit.held_out[0]
            without_system[self.fitted_positions] = (self.without_system or fit).held_out[0]

        scored = np.flatnonzero(~np.isnan(corrected))
        table = table.iloc[scored].reset_index(drop=True)
        first_pass = table["first_pass"].to_numpy()
        covariates = pd.DataFrame() if rows.covariates is None else rows.covariates.iloc[scored]
        other_scores = pd.DataFrame(index=scored) if rows.scores is None else rows.scores.iloc[scored, 1:]
        return ScoredRows(
            layout=sheet.columns.layout,
            label_range=self.pipeline.label_range_,
            positions=scored,
            labels=sheet.labels[scored],
            first_pass=first_pass,
            scores=np.where(table.get(STAND_IN, 0) == 1, np.nan, first_pass),
            other_scores=other_scores.reset_index(drop=True),
            corrected=corrected[scored],
            corrected_without_system=without_system[scored],
            text_traits=table.filter(list(TEXT_TRAITS)),
            covariates={name: covariates[name] for name in sheet.columns.covariates},
            is_far=table["far"].to_numpy(),
            is_empty=is_empty[scored],
            systems=sheet.systems[scored],
            system_names=sheet.system_names,
            groups=sheet.groups[scored],
            clusters=sheet.clusters[scored],
            sheet=sheet.rows,
            evaluate_correction=self.pipeline.evaluate,
        )


def _with_empty_answers(inputs: dict[str, Any]) -> tuple[dict[str, Any], Flags]:
    """Give a text to the rows that have none, since the pipeline would pass them over. Also say which they are."""
    texts = inputs["texts"]
    is_empty = np.all([texts[field].str.strip() == "" for field in texts], axis=0)
    filled = texts.mask(np.broadcast_to(is_empty[:, None], texts.shape), NO_TEXT)
    return inputs | {"texts": filled}, np.asarray(is_empty)
