"""A pipeline fitted on a sheet's labelled rows, and what it makes of that sheet or a later one."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from ddbias_llm.core.learner import Array, Indices, Output
from ddbias_llm.core.two_passes import Fit
from ddbias_llm.data.details import FLAGS, RowWarnings, as_details
from ddbias_llm.data.rows import Rows, as_items
from ddbias_llm.data.stand_ins import STAND_IN
from ddbias_llm.errors import InputError
from ddbias_llm.evaluation.audit.judged import BLIND, Judged
from ddbias_llm.evaluation.audit.terms import text_measures
from ddbias_llm.io.sheet import Sheet
from ddbias_llm.pipeline import DDbiasPipeline, steps_of

MAX_FITTED = 2000  # labels; any others count in the means and the biases alone
NO_TEXT = "(no text)"  # an empty answer is an answer, and to leave it out would flatter its system


class Reading(NamedTuple):
    details: pd.DataFrame  # of every row, as `predict_details` gives them
    judged: Judged
    covariates: dict[str, pd.Series]  # of the judged rows, as numbers or text
    empty: Indices  # the judged rows without a text


@dataclass(frozen=True)
class SheetFit:
    pipeline: DDbiasPipeline
    blind: Fit  # without the systems, whose means are better found from their labels afterwards
    sheet: Sheet
    fitted: Indices  # the clean examples' positions in it

    @classmethod
    def of(cls, pipeline: DDbiasPipeline, sheet: Sheet) -> Self:
        labels = sheet.labels
        if not len(rows := np.flatnonzero(~np.isnan(labels))):
            raise InputError(
                f"{sheet.table.path} has no labels. `ddbias label` draws rows to label, and --labels joins them back."
            )
        rows = np.sort(np.random.default_rng(0).permutation(rows)[:MAX_FITTED])
        given = {name: part if part is None else part.iloc[rows] for name, part in _arguments(sheet)[0].items()}
        steps = steps_of(pipeline.fit(**given, labels=labels[rows], groups=sheet.groups[rows]))
        assert steps.fit and steps.examples
        blind, clean = steps.fit, steps.fit.clean
        if len(sheet.columns.systems) == 1:
            features = dict(clean.first.features)
            del features[f"category: {sheet.columns.systems[0]}"]
            clean = replace(clean, first=replace(clean.first, features=features))
            blind = Fit(steps.order.corrector(steps.method.solver()).fit(clean))
        return cls(pipeline, blind, sheet, rows[steps.examples.positions])

    def read(self, sheet: Sheet, level: float | None) -> Reading:
        steps = steps_of(self.pipeline)
        assert steps.fit
        given, blank = _arguments(sheet, steps.schema.covariates)
        rows = steps.conform(Rows.of(as_items(given.pop("texts"), "texts"), steps.prompt.wording.fields, **given))

        def measure(own: Rows, first: Output) -> dict[str, Array]:
            blind = {} if self.blind is steps.fit else {BLIND: self.blind.predict(own.inputs, first)[0]}
            stand_in = first.notes.get(STAND_IN, np.zeros(first.values.shape))[0]
            return text_measures(first, steps.method.light.style) | blind | {STAND_IN: stand_in}

        table = as_details(steps.details(rows, level, False, set(), measure).set_axis(sheet.table.cells.index))
        RowWarnings().add(table, np.zeros(len(table), bool)).warn(steps.scorer.model.window)
        columns = [name for name in steps.columns(explain=False) if name not in FLAGS]
        traits = [name for name in table if name not in (*columns, *FLAGS, BLIND, STAND_IN)]
        measures = table.reindex(columns=["first_pass", "prediction", "far", STAND_IN, *traits]).reset_index(drop=True)
        measures[BLIND] = table.get(BLIND, table["prediction"]).to_numpy(copy=True)
        if sheet is self.sheet:
            for name, fit in {"prediction": steps.fit, BLIND: self.blind}.items():
                measures.loc[self.fitted, name] = (fit.clean.labels - fit.errors)[0]
        kept = np.flatnonzero(measures["prediction"].notna())
        parts = sheet.labels[kept], sheet.sides[kept], sheet.names, sheet.groups[kept], sheet.clusters[kept]
        judged = Judged(kept, measures.iloc[kept].reset_index(drop=True), traits, *parts, 1 - len(kept) / len(sheet))
        covariates = {name: rows.covariates[name].iloc[kept] for name in sheet.columns.covariates}  # type: ignore[index]
        details = table[columns].mask(np.broadcast_to(blank[:, None], (len(blank), len(columns))))
        return Reading(details, judged, covariates, np.flatnonzero(blank[kept]))


def _arguments(sheet: Sheet, kinds: Any = None) -> tuple[dict[str, Any], Any]:
    """Those of `predict`, and which rows have no text."""
    arguments = sheet.arguments(kinds)
    texts = arguments["texts"]
    blank = np.all([texts[field].str.strip() == "" for field in texts], axis=0)
    return arguments | {"texts": texts.mask(np.broadcast_to(blank[:, None], texts.shape), NO_TEXT)}, blank
