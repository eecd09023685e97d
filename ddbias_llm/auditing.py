"""`audit`: from one sheet of judged rows, a few of them labelled, the better system and the judge's biases."""

import json
import os
import re
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ddbias_llm.core.intervals import examples_needed
from ddbias_llm.core.learner import Indices
from ddbias_llm.core.regression import powered_regression
from ddbias_llm.errors import InputError, check_count, warn
from ddbias_llm.evaluation.audit import sentences
from ddbias_llm.evaluation.audit.biases import biases_table
from ddbias_llm.evaluation.audit.design import check_determined, design_of
from ddbias_llm.evaluation.audit.drift import Drift, find_drift
from ddbias_llm.evaluation.audit.findings import Findings
from ddbias_llm.evaluation.audit.ranking import Ranking
from ddbias_llm.evaluation.audit.raters import agreement_of
from ddbias_llm.evaluation.audit.terms import covariate_terms, system_terms, text_terms
from ddbias_llm.evaluation.evaluation import Evaluation
from ddbias_llm.evaluation.verdict import Verdict
from ddbias_llm.io.sheet import Sheet, SheetColumns, as_sheet_table
from ddbias_llm.io.tables import Table
from ddbias_llm.pipeline import DDbiasPipeline, layout_of
from ddbias_llm.sheet_fit import SheetFit

Names = str | Sequence[str]


def audit(
    table: Any,
    *,
    text: Names = "text",
    label: Names = "label",
    score: Names | None = None,
    scale: tuple[float, float] | None = None,
    system: Names | None = None,
    context: str | None = None,
    group: str | None = None,
    covariates: Names | None = None,
    choices: Sequence[str] | Mapping[str, float] | None = None,
    label_range: tuple[float, float] | None = None,
    model: Any = None,
    embedder: Any = None,
    level: float = 0.9,
    seed: int = 0,
    **options: Any,
) -> "Audit":
    """Rank the systems in a sheet of judged rows, and name the judge's biases. The arguments name its columns.

    Parameters
    ----------
    table
        A DataFrame or a file's path.
    text, system
        The judged text, and which system wrote it. For pairs, two columns each: a high score favours the second.
    label
        Empty in most rows. The labelled rows must be drawn at random within each system. Several raters are averaged.
    score
        The judge's scores or replies, by default "judge"; or several judges', the audited one first. Without it, a
        `model` is the judge.
    context, group, covariates
        As in `DDbiasPipeline.fit`. The judge is tested for a bias by each covariate.
    level
        Of every interval.
    scale, choices, label_range, model, embedder, seed, options
        The arguments of `DDbiasPipeline`.
    """
    settings = {"scale": scale, "choices": choices, "label_range": label_range, "embedder": embedder, "seed": seed}
    pipeline = DDbiasPipeline(model, **settings, **options)
    columns = sheet_columns(pipeline, text, score, system, context, group, covariates)
    raters = _names(label, "label")
    table = as_sheet_table(table, [*columns.names, *raters])
    return Audit(pipeline, table, columns, raters, level)


def sheet_columns(
    pipeline: DDbiasPipeline,
    text: Names,
    score: Names | None,
    system: Names | None,
    context: str | None,
    group: str | None,
    covariates: Names | None,
) -> SheetColumns:
    """For two texts it also sets the pipeline's `swap`."""
    texts, systems = _names(text, "text"), _names(system, "system")
    if len(texts) not in (1, 2) or len(systems) not in (0, len(texts)):
        raise InputError(
            "Name one text column and at most one system column; for pairs, two texts and two or no systems."
        )
    sides = ["text"]
    if len(texts) == 2:
        sides = list(pipeline.swap or (texts if all(re.fullmatch(r"[^\W\d][\w .-]*", one) for one in texts) else "ab"))
        pipeline.set_params(swap=tuple(sides))
    filling = dict(zip(sides, texts, strict=True))
    scores = _names(score, "score") or ["judge"] * (pipeline.model is None)
    others = [name for name in _names(covariates, "covariates") if name not in systems]
    return SheetColumns(
        {field: filling.get(field, field) for field in layout_of(pipeline)[0]}, scores, systems, context, group, others
    )


def _names(given: Names | None, what: str) -> list[str]:
    names = [] if given is None else [given] if isinstance(given, str) or not np.iterable(given) else list(given)
    if not all(isinstance(name, str) for name in names):
        raise InputError(f"{what} takes the name of a column, or several; its values belong in the table.")
    return list(dict.fromkeys(names))


class Audit:
    """What `audit` found. Print it for a summary. Figures are in the labels' units, or win rates for pairs.

    Attributes
    ----------
    summary, notes
        The answer in three sentences, and what to bear in mind.
    verdict, sentence
        Whether correcting single scores helps, as `DDbiasPipeline.evaluate` says it.
    means
        Best first, each system's `rows`, how many are `labelled`, the `judge`'s mean, the label's `mean` between
        `lower` and `upper`, and its `best_rank` and `worst_rank`. The mean is that over the sheet's rows.
    differences
        For each two systems, the mean of `a` less that of `b`.
    biases
        For each term, the `effect` by which the judge overrates, its interval, whether it is `found` in spite of
        the number of terms, and a `sentence`.
    agreement
        With several raters, their mean `difference` and the `floor` that it sets to the error. Otherwise None.
    rows, pipeline
        The table with the columns of `predict_details`, and the fit that made them.
    """

    def __init__(
        self,
        pipeline: DDbiasPipeline,
        table: Table,
        columns: SheetColumns,
        raters: Sequence[str],
        level: float,
        joined: pd.DataFrame | None = None,
    ) -> None:
        """`joined` has the labels of further raters, from other files."""
        examples_needed(level)
        if shared := set(raters) & set(columns.names):
            raise InputError(f"The column {shared.pop()!r} cannot be the label and something else too.")
        self.pipeline, self._raters, self._joined, self._level = pipeline, raters, joined is not None, level
        self._sheet = self._read(table, columns, joined)
        self._fit = SheetFit.of(pipeline, self._sheet)
        self._details, judged, covariates, empty = self._fit.read(self._sheet, level)
        self._judged, self._places = judged, max(0, 2 - int(np.floor(np.log10(np.ptp(pipeline.label_range_)))))

        self._ranking = Ranking(judged, pipeline.label_range_, level, pipeline.seed)
        self.means, self.differences = self._ranking.means, self._ranking.differences
        self._terms = [
            *text_terms(judged.measures, paired=bool(pipeline.swap)),
            *system_terms(judged.sides, judged.names, paired=bool(pipeline.swap)),
            *covariate_terms(covariates, judged.labelled),
        ]
        self.biases = biases_table(self._terms, judged, level, self._places)
        self.agreement = agreement_of(self._sheet.ratings)
        lost = len(self._sheet) - len(judged.labels)
        self.notes = list(sentences.notes(judged, self.means, pipeline.label_range_, lost, len(empty)))
        for note in self.notes:
            warn(note)

    @property
    def verdict(self) -> Verdict:
        return self._evaluation.verdict

    @property
    def sentence(self) -> str:
        return self._evaluation.sentence

    @property
    def summary(self) -> list[str]:
        return [
            sentences.ranking(self.means, self.differences, self._judged.paired, self._places),
            sentences.biases(self.biases, len(self._judged.compared)),
            sentences.correction(self.verdict, self._evaluation.errors, self._places),
        ]

    @cached_property
    def rows(self) -> pd.DataFrame:
        """Labels from other files are filled in. A column that has one of the new names gets `_before` added."""
        cells = self._sheet.table.cells
        if self._joined:
            cells = cells.assign(**{self._raters[0]: self._sheet.labels})
        return pd.concat(
            [cells.rename(columns={name: f"{name}_before" for name in self._details}), self._details], axis=1
        )

    def regress(self, columns: Names) -> pd.DataFrame:
        """The `coefficient` of each column in a regression of the label over all rows, between `lower` and `upper`."""
        judged = self._judged
        design = design_of(self._sheet.table.values(_names(columns, "regress")).iloc[judged.positions])
        if lost := (~(whole := design.notna().all(axis=1).to_numpy())).sum():
            warn(f"{lost:,} of {len(design):,} rows lack a value in those columns, and were left out.")
        labels, predictions = judged.labels[whole], judged.measures["prediction"].to_numpy()[whole]
        check_determined(design[whole], len(known := np.flatnonzero(~np.isnan(labels))))
        seen = known, labels[known], judged.groups[whole][known]
        result = powered_regression(design[whole].to_numpy(), predictions, *seen, judged.strata[whole], self._level)
        return pd.DataFrame(np.transpose(result), design.columns.rename("term"), ["coefficient", "lower", "upper"])

    def labels_needed(self, width: float = 0.2) -> int:
        """About how many more labels, chosen by `to_label`, make every mean's interval at most so wide."""
        if not (isinstance(width, Real) and width > 0):
            raise InputError(f"width={width!r} must be a number above zero, in the units of the means.")
        return int((self._ranking.queue[1] > width).sum())

    def to_label(self, k: int = 30) -> Indices:
        """The positions of `k` rows to label next: random ones, of the systems whose intervals are widest."""
        check_count("k", k)
        if len(rows := self._ranking.queue[0]) < k:
            warn(f"Only {len(rows):,} rows are left to label, of the {k:,} asked for.")
        return self._judged.positions[np.random.default_rng(k).permutation(rows[:k])]

    def drift(self, table: Any) -> Drift:
        """Whether a later sheet with the same columns has `drifted` so far that the fit needs new labels."""
        columns = self._sheet.columns
        sheet = self._read(as_sheet_table(table, columns.names), columns)
        return find_drift(self._judged, self._fit.read(sheet, None).judged, self._level, self._places)

    def to_dict(self) -> dict[str, Any]:
        """The attributes but for `rows` and `pipeline`, in JSON's types. Each table is a list of records."""
        tables = {
            "means": self.means.reset_index(),
            "differences": self.differences,
            "biases": self.biases.reset_index(),
        }
        return {
            "verdict": self.verdict,
            "sentence": self.sentence,
            "summary": self.summary,
            "notes": self.notes,
            "level": self._level,
            "labels": len(self._judged.labelled),
            "agreement": self.agreement and asdict(self.agreement),
            **{
                name: json.loads(table.to_json(orient="records", double_precision=15)) for name, table in tables.items()
            },
        }

    def save_report(self, path: str | os.PathLike[str], *, drift: Drift | None = None) -> None:
        """Write one self-contained HTML page, with a later sheet's `drift` if given. It quotes some of the texts."""
        from ddbias_llm.evaluation.audit.report import write_report  # matplotlib takes a while to import

        table, columns = self._sheet.table, self._sheet.columns
        findings = Findings(
            self.to_dict(),
            self._judged,
            self._ranking,
            self._terms,
            self._evaluation.errors,
            self.agreement.sentence(self._places) if self.agreement else None,
            table.texts(columns.texts),
            table.column(columns.context) if columns.context else None,
            self.pipeline.label_range_,
            self._places,
            drift.sentence if drift else None,
        )
        write_report(Path(path), findings)

    def __str__(self) -> str:
        shown = self.means.to_string(
            float_format=f"{{:z.{self._places + self._judged.paired}f}}".format, index_names=False
        )
        doubtful = self.biases["lower"] * self.biases["upper"] > 0
        paragraphs = [*self.biases.loc[doubtful, "sentence"], self.sentence]
        paragraphs += [self.agreement.sentence(self._places)] if self.agreement else []
        heading = f"{'Win rates' if self._judged.paired else 'Means'}, with {self._level * 100:g}% intervals:"
        parts = ["\n".join(textwrap.fill(text, 100) for text in own) for own in (self.summary, paragraphs, self.notes)]
        return "\n\n".join(filter(None, [parts[0], f"{heading}\n{shown}", *parts[1:]]))

    __repr__ = __str__

    @cached_property
    def _evaluation(self) -> Evaluation:
        return self.pipeline.evaluate()

    def _read(self, table: Table, columns: SheetColumns, joined: pd.DataFrame | None = None) -> Sheet:
        own = pd.DataFrame({name: table.answers(name) for name in self._raters if table.has(name)}, table.cells.index)
        raters = own if joined is None else own.join(joined, rsuffix=" (joined)")
        return Sheet.of(table, columns, raters, layout_of(self.pipeline)[1])
