"""From a sheet to its scored rows. This is the only module of the audit that knows the estimators."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ddbias_llm.auditing.analyses.classes import ClassRows
from ddbias_llm.auditing.analyses.decision import Evidence
from ddbias_llm.auditing.scored import ScoredRows, Settings
from ddbias_llm.auditing.sheet import Sheet
from ddbias_llm.classifier import DDbiasClassifier
from ddbias_llm.data.answers import Choices, Classes
from ddbias_llm.data.columns import PROBABILITY_PREFIX, Schema
from ddbias_llm.data.replies import ReplyReader
from ddbias_llm.data.rows import Rows
from ddbias_llm.data.scores import STAND_IN, find_conversions
from ddbias_llm.data.sides import check_sides
from ddbias_llm.errors import InputError, warn
from ddbias_llm.features.light import OVERLAP, normalised
from ddbias_llm.findings import warn_of
from ddbias_llm.labels.arguments import DEFAULT_SCORE_COLUMN, Names, as_names
from ddbias_llm.labels.columns import SheetColumns, choose_layout
from ddbias_llm.learner import Array, Flags, Indices, Output
from ddbias_llm.pipeline import DDbiasPipeline
from ddbias_llm.prediction import FLAGS
from ddbias_llm.scorers.base import GivenScores
from ddbias_llm.scorers.heads import has_head, is_function
from ddbias_llm.scorers.prompts import USUAL_REQUEST, PromptSettings, ResolvedPrompt
from ddbias_llm.stats.answers import JudgedRows
from ddbias_llm.stats.sampling import Sampling
from ddbias_llm.stats.shares import NO_CLASS

MAX_FITTED_LABELS = 2000  # Any others count in the means and the biases alone.
NO_TEXT = "(no text)"  # An empty answer is an answer, and to leave it out would flatter its system.
NO_TEXTS = "A model or an embedder needs texts to read; name their column, or leave it out."
ENOUGH_UNLABELLED = 100  # texts, to learn from what the judge says of similar ones
CLASS_DETAILS = ["first_pass", "prediction", "probability", "candidates"]
FIELD_NAME = re.compile(r"[^\W\d][\w .-]*")  # the names that a template's field can have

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
        by: str | None = None,
    ) -> SheetColumns:
        """Work out what each named column is for. Given pairs, the judge is from then on asked in both orders."""
        pipeline = self._pipeline
        texts, systems = as_names(text, "text"), as_names(system, "system")
        sides = len(texts) or len(systems) or 1
        if sides > 2 or len(systems) not in (0, sides):
            raise InputError(
                "Name one text column and at most one system column; for pairs, two texts and two or no systems."
            )
        text_fields = ["text"]
        if sides == 2:
            can_name_fields = texts and all(map(FIELD_NAME.fullmatch, texts))
            text_fields = list(pipeline.swap or (texts if can_name_fields else ["a", "b"]))
            pipeline.set_params(swap=tuple(text_fields))
            if pipeline.choices is not None:
                check_sides(Choices.of(pipeline.choices), has_values=isinstance(pipeline.choices, Mapping))
        text_columns = {}
        if texts:
            column_of = dict(zip(text_fields, texts, strict=True))
            text_columns = {field: column_of.get(field, field) for field in pipeline.prompt_settings().fields}
        elif pipeline.model is not None or pipeline.embedder is not None:
            raise InputError(NO_TEXTS)
        default_scores = [DEFAULT_SCORE_COLUMN] if pipeline.model is None else []
        return SheetColumns(
            layout=choose_layout(bool(pipeline.swap), len(systems)),
            texts=text_columns,
            scores=as_names(score, "score") or default_scores,
            systems=systems,
            context=context,
            group=group,
            covariates=[name for name in as_names(covariates, "covariates") if name not in systems],
            chosen_raters=chosen_raters,
            rater=rater,
            by=by,
        )

    @property
    def label_reader(self) -> ReplyReader:
        """The reader of a label, which may be a number or one of the choices."""
        return self._pipeline.prompt_settings().label_reader

    def score_reader(self) -> ReplyReader:
        """Make the reader of the judge's scores."""
        return self._pipeline.prompt_settings().resolve().score_reader(self._pipeline.score_pattern)

    @property
    def order_remark(self) -> str:
        return self._pipeline.prompt_settings().order_remark

    def fit(self, sheet: Sheet) -> "FittedJudge":
        """Learn the correction from a sheet's labelled rows."""
        labels = sheet.labels
        labelled = np.flatnonzero(~np.isnan(labels))
        if not len(labelled):
            raise _no_labels(sheet)
        chosen = np.sort(np.random.default_rng(0).permutation(labelled)[:MAX_FITTED_LABELS])
        inputs = {name: None if column is None else column.iloc[chosen] for name, column in sheet.inputs().items()}
        inputs["texts"], _ = _filled(inputs["texts"])
        pipe = self._pipeline
        _ask_as_usual(pipe)
        passes = pipe.fit(**inputs, labels=labels[chosen], groups=sheet.groups[chosen]).passes()
        if passes.line:
            raise InputError(
                "The judge's numbers are not in the labels' units, so its error and its bias mean nothing. Audit them "
                "as a column of scores, with their own range as scale (--scale) and the labels' as label_range "
                "(--label-range)."
            )
        examples = passes.examples
        assert examples
        return FittedJudge(self._pipeline, self.label_reader, self.score_reader, sheet, chosen[examples.positions])

    def evidence(self, sheet: Sheet) -> Evidence:
        """Read what a comparison needs of a sheet. Nothing is fitted, so the sheet may have no labels yet."""
        if not sheet.columns.scores:
            raise InputError("A comparison without an audit needs the judge's scores in a column; name it.")
        is_labelled = ~np.isnan(sheet.labels)
        settings, labels = self._pipeline.prompt_settings(), sheet.labels[is_labelled] if is_labelled.any() else None
        prompt = settings.resolve(labels)
        if guess := settings.guess_remark(labels):
            warn(guess)
        first_pass, other_scores = self._read_scores(sheet, prompt, is_labelled)
        is_unscored = np.isnan(first_pass)
        rows = sheet.rows(first_pass, prompt.label_range)
        low, high = prompt.label_range
        judged = JudgedRows(
            labels=(rows.labels - low) / (high - low),
            scores=(first_pass - low) / (high - low),
            other_scores=np.where(is_unscored[:, None], np.nan, other_scores),
            lengths=np.where(is_unscored, np.nan, self._log_lengths(sheet)),
            traits=np.empty((len(sheet), 0)),
            systems=rows.systems[:, 0],
            questions=rows.questions,
            answers=rows.answers,
            rater_loadings=rows.rater_loadings / (high - low),
        )
        return Evidence(
            judged,
            rows.systems,
            sheet.system_names,
            sheet.columns.layout,
            prompt.label_range,
            rows.label_pools,
            sheet.has_questions,
        )

    def _read_scores(self, sheet: Sheet, prompt: ResolvedPrompt, is_labelled: Flags) -> tuple[Array, Array]:
        """Return the first pass in the labels' units, and the further judges' scores, as a fit would read them."""
        given = pd.DataFrame({name: sheet.table.answers(name) for name in sheet.columns.scores})
        reader = prompt.score_reader(self._pipeline.score_pattern)
        rows, unreadable = Schema(list(given)).conform(Rows([()] * len(given), list(given.index), given), reader)
        assert rows.scores is not None
        examples = rows.scores[is_labelled] if is_labelled.any() else rows.scores
        stand_ins = find_conversions(examples, (prompt.scale.low, prompt.scale.high))
        first_pass = GivenScores(prompt, stand_ins)(rows)  # A comparison's scale is stated, so no example widens it.
        warn_of([*unreadable, *first_pass.diagnostics], len(rows))
        return first_pass.values[:, 0], rows.scores.iloc[:, 1:].to_numpy(float)

    def _log_lengths(self, sheet: Sheet) -> Array:
        """Return the log of each text's length. For a pair it is the first text's less the second's."""
        texts, _ = _filled(sheet.table.texts(sheet.columns.texts))
        if texts is None:
            return np.zeros(len(sheet))

        def log_length(fields: Sequence[str]) -> Array:
            rows = zip(*(texts[field].tolist() for field in fields), strict=True)
            return np.log1p([len(normalised("\n".join(row))) for row in rows])

        if sides := self._pipeline.swap:
            return log_length(sides[:1]) - log_length(sides[1:])
        return log_length(list(texts))


class Scoring(NamedTuple):
    """A sheet's corrected scores, for the user and for the analyses."""

    details: pd.DataFrame  # of every row of the sheet, as `predict_details` gives them
    rows: ScoredRows


@dataclass(frozen=True)
class FittedJudge:
    """A judge whose correction has been learned from a sheet's labels."""

    pipeline: DDbiasPipeline
    label_reader: ReplyReader
    score_reader: Callable[[], ReplyReader]
    sheet: Sheet  # on which it was fitted
    fitted_positions: Indices  # of the clean examples in that sheet

    def score(self, sheet: Sheet, level: float | None) -> Scoring:
        """Correct the scores of the fitted sheet, or of a later one. Without a `level` there are no intervals."""
        passes = self.pipeline.passes()
        inputs = sheet.inputs(passes.schema.covariates)
        texts, is_empty = _filled(inputs.pop("texts"))
        rows, unreadable = passes.rows(texts, **inputs)
        table, diagnostics = passes.predict(rows, level, measure=self._measure)
        warn_of([*unreadable, *diagnostics], len(table))
        table = table.set_axis(sheet.table.cells.index)

        details = table[[name for name in passes.columns() if name not in FLAGS]]
        details = details.mask(np.broadcast_to(is_empty[:, None], details.shape))
        scored = self._scored_rows(sheet, table, rows, is_empty)
        if level and sheet is self.sheet:  # A row for which no label stands may have any label.
            is_open = np.isin(np.arange(len(sheet)), scored.positions[scored.unknown]) & ~is_empty
            for end, value in zip(("lower", "upper"), scored.label_range, strict=True):
                details = details.assign(**{end: details[end].mask(is_open, value)})
        return Scoring(details, scored)

    def _measure(self, first: Output) -> dict[str, Array]:
        """Keep what the analyses need of some rows' features, since those are too large to keep for a whole sheet."""
        features = self.pipeline.passes().named_features(first)
        measures = {trait: features[name] for trait, name in TEXT_TRAITS.items() if name in features}
        if not self.sheet.columns.texts:
            measures = {"length": np.zeros(first.values.shape[1])}
        if STAND_IN in first.notes:
            measures[STAND_IN] = first.notes[STAND_IN][0]
        return measures

    def _scored_rows(self, sheet: Sheet, table: pd.DataFrame, rows: Rows, is_empty: Flags) -> ScoredRows:
        fit, prompt = self.pipeline.passes().fit, self.pipeline.passes().prompt
        assert fit
        corrected = table["prediction"].to_numpy(copy=True)
        if sheet is self.sheet:
            corrected[self.fitted_positions] = fit.held_out[0]

        scored = np.flatnonzero(~np.isnan(corrected))
        all_first_pass = table["first_pass"].where(~np.isnan(corrected)).to_numpy()
        label_range = _holding(prompt, all_first_pass)
        sheet_rows = sheet.rows(all_first_pass, label_range)
        table = table.iloc[scored].reset_index(drop=True)
        first_pass = table["first_pass"].to_numpy()
        covariates = pd.DataFrame() if rows.covariates is None else rows.covariates.iloc[scored]
        other_scores = pd.DataFrame(index=scored) if rows.scores is None else rows.scores.iloc[scored, 1:]
        return ScoredRows(
            layout=sheet.columns.layout,
            label_range=label_range,
            positions=scored,
            labels=sheet.labels[scored],
            first_pass=first_pass,
            scores=np.where(table.get(STAND_IN, 0) == 1, np.nan, first_pass),
            other_scores=other_scores.reset_index(drop=True),
            corrected=corrected[scored],
            text_traits=table.filter(list(TEXT_TRAITS)),
            covariates={name: covariates[name] for name in sheet.columns.covariates},
            is_far=table["far"].to_numpy(),
            is_empty=is_empty[scored],
            systems=sheet.systems[scored],
            system_names=sheet.system_names,
            groups=sheet.groups[scored],
            clusters=sheet.clusters[scored],
            sheet=sheet_rows,
            evaluate_correction=self.pipeline.evaluate,
            judge_name=next(iter(sheet.columns.scores), DEFAULT_SCORE_COLUMN),
            scale=None if prompt.open_ended else self.pipeline.scale_,
        )


class Classified(NamedTuple):
    """A sheet's corrected classes, for the user and for the analyses."""

    classifier: DDbiasClassifier
    sheet: Sheet
    details: pd.DataFrame  # of every row of the sheet
    rows: ClassRows


class ClassJudge:
    """The same as a `Judge`, for classes that have no order. It takes the classifier's arguments."""

    def __init__(self, model: Any, classes: Any, **options: Any) -> None:
        of_numbers = {name: options.pop(name, None) for name in ("scale", "step", "label_range", "choices")}
        PromptSettings(**of_numbers, classes=classes).resolve()  # This refuses any of those.
        self._classes = Classes.of(classes)
        self._classifier = DDbiasClassifier(model, classes=self._classes.arguments()["classes"], **options)
        self.label_reader = self._classes.reader()

    def score_reader(self) -> ReplyReader:
        """Make the reader of the judge's answers."""
        return self._classes.reader(self._classifier.score_pattern)

    def columns(self, text: Names | None, score: Names | None, system: Names | None, **others: Any) -> SheetColumns:
        """Work out what each named column is for. The arguments are those of `Judge.columns`."""
        texts, systems, classifier = as_names(text, "text"), as_names(system, "system"), self._classifier
        if not texts and (classifier.model is not None or classifier.embedder is not None):
            raise InputError(NO_TEXTS)
        scores = as_names(score, "score") or ([DEFAULT_SCORE_COLUMN] if classifier.model is None else [])
        covariates = [name for name in as_names(others.pop("covariates"), "covariates") if name not in systems]
        columns = SheetColumns.of(texts, systems, scores=scores, covariates=covariates, **others)
        columns.check_for_classes()
        fields = classifier.prompt_settings().fields if texts else ()
        return replace(columns, texts={field: columns.texts.get(field, field) for field in fields})

    def classify(self, sheet: Sheet, settings: Settings) -> Classified:
        """Learn the correction from a sheet's labelled rows, and correct all its rows."""
        classifier, names = self._classifier, pd.Index(self._classes.names, name="class")
        labels = _by_majority(sheet.ratings.votes, len(sheet), settings.seed)
        if not len(labelled := np.flatnonzero(labels != NO_CLASS)):
            raise _no_labels(sheet)
        inputs, is_empty = self._inputs(sheet)
        answers = self._answers(inputs["scores"])
        chosen = np.sort(np.random.default_rng(0).permutation(labelled)[:MAX_FITTED_LABELS])
        examples = {name: None if column is None else column.iloc[chosen] for name, column in inputs.items()}
        _ask_as_usual(classifier)
        has_answer = True if answers.empty else answers.iloc[:, 0].to_numpy() != NO_CLASS
        unlabelled = _unlabelled(inputs, (labels == NO_CLASS) & has_answer)
        # The audit has its own note on unseen classes, and `run` reports on every row.
        with classifier.without_warnings("unseen classes", "unlabelled rows", "unreadable score"):
            classifier.fit(
                **examples, labels=names[labels[chosen]], groups=sheet.questions[chosen], unlabelled=unlabelled
            )
        table, diagnostics = classifier.run(**inputs, level=settings.level)
        warn_of(diagnostics, len(table))

        of_classes = [f"{PROBABILITY_PREFIX}{name}" for name in names]
        probabilities, fitted = table[of_classes].to_numpy(float, copy=True), classifier.passes().examples
        assert fitted
        probabilities[chosen[fitted.positions]] = classifier.held_out_
        # Any guess serves for an unread row, since the labels of such rows correct it.
        probabilities[np.isnan(probabilities[:, 0])] = np.nanmean(probabilities, axis=0)
        if answers.columns.empty:
            answers = pd.DataFrame({DEFAULT_SCORE_COLUMN: names.get_indexer(table["first_pass"])})
        sampling = Sampling.of(sheet.ratings.pools, sheet.systems[:, 0])
        sampling = sampling.banded_by_answer(answers.iloc[:, 0].to_numpy(), sheet.questions)
        if (texts := inputs["texts"]) is not None:
            lengths = sum(texts[field].str.len().to_numpy(float) for field in texts)
            sampling = sampling.banded(np.asarray(lengths), questions=sheet.questions)
        rows = ClassRows(
            probabilities,
            labels,
            sheet.questions,
            sampling,
            classes=names,
            answers=answers,
            systems=pd.Categorical.from_codes(sheet.systems[:, 0], pd.Index(sheet.system_names, dtype=object)),
            slices=sheet.slices,
            votes=sheet.ratings.votes,
        )
        details = table[[*CLASS_DETAILS, *of_classes]].set_axis(sheet.table.cells.index)
        return Classified(classifier, sheet, details.mask(np.broadcast_to(is_empty[:, None], details.shape)), rows)

    def _inputs(self, sheet: Sheet) -> tuple[dict[str, Any], Flags]:
        """Return the classifier's inputs, and mark the empty texts. An answer such as 01 is a name, and no number."""
        scores = sheet.columns.scores
        inputs = replace(sheet, columns=replace(sheet.columns, scores=())).inputs()
        inputs["texts"], is_empty = _filled(inputs["texts"])
        if scores:
            read = sheet.table.answers if self._are_probabilities(scores) else sheet.table.cells_of
            inputs["scores"] = pd.DataFrame({name: read(name) for name in scores})
        return inputs, is_empty

    def _are_probabilities(self, scores: Sequence[str]) -> bool:
        return {self._classes.read(name) for name in scores} >= set(self._classes.numbers)

    def _answers(self, scores: pd.DataFrame | None) -> pd.DataFrame:
        """Read each judge's own answers. There are none where the first pass gives probabilities."""
        if scores is None or self._are_probabilities(list(scores)):
            return pd.DataFrame()
        reader = self.score_reader()
        return pd.DataFrame({name: reader.column(scores[name]) for name in scores}).fillna(NO_CLASS).astype(int)


def _by_majority(votes: pd.DataFrame, rows: int, seed: int) -> Indices:
    """Give each row the class that most of its raters gave. A tie is decided by lot, which favours no class."""
    counts = votes.astype(int).groupby(["position", "value"]).size()
    ranked = (counts + np.random.default_rng(seed).random(len(counts))).sort_values(ascending=False)
    winners = ranked.index.to_frame(index=False).drop_duplicates("position")
    labels = np.full(rows, NO_CLASS)
    labels[winners["position"]] = winners["value"]
    return labels


def _unlabelled(inputs: Mapping[str, Any], is_usable: Flags) -> tuple[Any, Any] | None:
    """Return the different texts that have an answer and no label, with their scores, if there are enough."""
    texts, scores = inputs["texts"], inputs["scores"]
    if texts is None or scores is None:  # A model would have to read those texts a second time.
        return None
    usable = np.flatnonzero(is_usable)
    usable = usable[~texts.iloc[usable].duplicated()]
    return (texts.iloc[usable], scores.iloc[usable]) if len(usable) >= ENOUGH_UNLABELLED else None


def _ask_as_usual(estimator: DDbiasPipeline | DDbiasClassifier) -> None:
    """Give a language model the usual request if it has no other, since an audit's texts are answers and no prompts."""
    writes = not (is_function(estimator.model) or has_head(estimator.model, estimator.revision))
    if writes and estimator.prompt_settings().takes_whole_prompts:
        estimator.set_params(instruction=USUAL_REQUEST)


def _no_labels(sheet: Sheet) -> InputError:
    """Return the error for a sheet without labels, with the likeliest cause."""
    for note in sheet.ratings.notes:
        if note.code == "labels without a row":
            return InputError(
                f"{note.facts['file']}: no row of {sheet.table.path} has the id of any label. They were drawn from "
                "another sheet, or the rows have since been deleted, their texts edited, or a shown column renamed."
            )
    if sheet.ratings.retired:
        return InputError(
            f"All {sheet.ratings.retired:,} labels are of systems that {sheet.table.path} does not have. Give their "
            "sheet too, or draw rows of this one with `ddbias label`."
        )
    for filled in sheet.filled_sheets:
        return InputError(f"{filled.path} holds no labels; fill in its column 'label', and save it.")
    return InputError(
        f"{sheet.table.path} has no labels. `ddbias label` draws rows to label, and --labels joins them back."
    )


def _holding(prompt: ResolvedPrompt, scores: Array) -> tuple[float, float]:
    """Return the labels' range. Means are kept within it, so one that was guessed is widened to hold the scores."""
    if not prompt.open_ended:
        return prompt.label_range
    values = np.r_[prompt.label_range, scores]
    return float(np.floor(np.nanmin(values))), float(np.ceil(np.nanmax(values)))


def _filled(texts: pd.DataFrame) -> tuple[pd.DataFrame | None, Flags]:
    """Give a text to the empty answers, which the pipeline would pass over, and mark them. No columns give None."""
    if texts.columns.empty:
        return None, np.zeros(len(texts), bool)
    is_empty = np.asarray(np.all([[not text.strip() for text in texts[field].tolist()] for field in texts], axis=0))
    return texts.mask(np.broadcast_to(is_empty[:, None], texts.shape), NO_TEXT), is_empty
