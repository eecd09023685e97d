"""Where a command gets its pipeline: fitted on a clean file, or loaded from a folder or an unfinished run."""

import base64
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from typer import Option

from ddbias_llm.cli.options import (
    CleanOptions,
    EncodingOptions,
    MethodOptions,
    ModelOptions,
    PromptOptions,
    ReplyOptions,
    TextOptions,
    column_names,
    flags_of,
)
from ddbias_llm.cli.settings import check_destination_of_texts
from ddbias_llm.errors import InputError, warn

if TYPE_CHECKING:
    import pandas as pd

    from ddbias_llm.classifier import DDbiasClassifier
    from ddbias_llm.data.columns import InputColumns
    from ddbias_llm.data.tables import Table
    from ddbias_llm.estimator import Estimator
    from ddbias_llm.fitted import Fitted
    from ddbias_llm.pipeline import DDbiasPipeline
    from ddbias_llm.runtime.batches import BatchPredictor
    from ddbias_llm.runtime.journal import Header
    from ddbias_llm.scorers.backend import ReplyLog
    from ddbias_llm.scorers.prompts import PromptSettings

REVISIONS = ("revision", "embedder_revision")

FittedFolder = Annotated[Path | None, Option(help="In place of --clean: a folder that `ddbias fit` saved.")]


def text_columns(text: TextOptions, settings: "PromptSettings", for_head: bool = False) -> dict[str, str]:
    """Return the column that fills each field, or that holds the whole prompts."""
    from ddbias_llm.data.tables.table import ChatColumn, PromptColumn

    if settings.takes_whole_prompts:
        return {"text": (ChatColumn if for_head else PromptColumn)(text.text_column)}
    return text.columns(settings.fields)


@dataclass(kw_only=True)
class PipelineOptions:
    """The flags that say how to make a pipeline."""

    topic: ClassVar = "Columns"

    loading: ModelOptions
    clean: Annotated[
        list[Path] | None,
        Option(help="Table of texts with labels that you trust. May be repeated.", rich_help_panel=CleanOptions.topic),
    ] = None
    examples: CleanOptions
    score_column: Annotated[
        list[str] | None, Option(help="Scores that you already have, to be corrected. Repeat it for further judges.")
    ] = None
    score_pattern: Annotated[
        str | None, Option(help="A regular expression whose group is the answer in a score or a reply.")
    ] = None
    context_column: Annotated[str | None, Option(help="What each text answers or summarises.")] = None
    covariate: Annotated[
        list[str] | None, Option(help="A column of numbers or categories that every row has. May be repeated.")
    ] = None
    text: TextOptions
    encodings: EncodingOptions
    prompt: PromptOptions
    replies: ReplyOptions
    method: MethodOptions

    def using(self, fitted: Path | None, *, labels_elsewhere: bool = False) -> "PipelineFiles":
        """Check the flags against each other and a `fitted` folder, and return the reader of the files they name."""
        loading = self.loading.arguments()
        if fitted:
            decided = (self.clean or None, self.prompt, self.replies, self.method, *map(loading.get, REVISIONS))
            if decided != (None, PromptOptions(), ReplyOptions(), MethodOptions(), None, None):
                raise InputError("With --fitted, the clean examples, prompt, method and revision are the saved ones.")
        elif not (loading["model"] or loading["embedder"] or self.score_column):
            raise InputError(
                "Give --model, --server or --score-column, or --fitted with a folder that `ddbias fit` saved."
            )
        unused = replace(self.examples, label_column="label", group=None) if labels_elsewhere else self.examples
        if not self.clean and unused != CleanOptions():
            raise InputError("--label-column, --group, --proxy and --confounded go with --clean, which was not given.")
        return PipelineFiles(self, fitted and fitted.expanduser())


@dataclass
class PipelineFiles:
    """Reads tables under the pipeline's field names. Files are read and checked before any model is loaded."""

    source: PipelineOptions
    fitted: Path | None
    takes_unlabelled: bool = False
    _tables: dict[Path, "Table"] = field(default_factory=dict)  # a pipe can be read only once

    @property
    def paths(self) -> list[Path | None]:
        """The files and folders that are read, which no output may replace."""
        source, prompt = self.source, self.source.prompt
        folders = [self.fitted, *(Path(name) for name in (source.loading.model, source.loading.embedder) if name)]
        tables = [*(source.clean or []), source.examples.confounded]
        return [*tables, prompt.template_file, prompt.instruction_file, *folders]

    @cached_property
    def columns(self) -> "InputColumns":
        from ddbias_llm.data.columns import InputColumns

        source = self.source
        scores, covariates = (list(dict.fromkeys(names or [])) for names in (source.score_column, source.covariate))
        are_prompts = not scores and (self.fitted or self._loading["model"] is not None)
        settings = self._layout[0]
        texts = text_columns(source.text, settings, self._is_head) if are_prompts else source.text.columns(self.fields)
        return InputColumns(texts, scores, source.context_column, covariates, words=self._choices)

    def fitted_columns(self) -> "InputColumns":
        """Return the columns, with each covariate read as the fit reads it, whatever its cells look like here."""
        names, kinds = self.columns.covariates, {}
        if names and self.fitted:
            kinds = dict(self._saved.schema.covariates)
        elif names and self.source.clean:
            cells = self._labelled(self._joined(self.source.clean, list(names))).values(names)
            kinds = {name: "number" if cells[name].dtype == float else "category" for name in names}
        return replace(self.columns, kinds=kinds)

    def read_labelled(
        self, paths: list[Path], others: Sequence[str | None], columns: "InputColumns"
    ) -> tuple["Table", dict[str, Any]]:
        """Return the files as one table, and the arguments of `fit` or `evaluate`."""
        label, group = self.source.examples.label_column, self.source.examples.group
        table = self._labelled(self._joined(paths, [*columns.names, label, *filter(None, [group, *others])]))
        return table, columns.arguments(table) | {
            "labels": table.answers(label, choices=self._choices),
            "groups": table.column(group) if group else None,
        }

    def clean_table(self, others: Sequence[str] = ()) -> "Table":
        """Return the clean files as one table, which must have the columns of a fit and these `others`."""
        return self._labelled(self._joined(self.source.clean or [], [*self._clean_columns, *others]))

    def _labelled(self, table: "Table") -> "Table":
        """Leave out the rows without a label, where the command takes sheets of which only some rows are labelled."""
        if not self.takes_unlabelled:
            return table
        label = self.source.examples.label_column
        has_label = table.filled(label, self._choices).to_numpy()
        if not has_label.any():
            raise InputError(f"{table.path} has no labels in its column {label!r}.")
        if not has_label.all():
            warn(f"{table.path}: the {has_label.sum():,} labelled rows are used, of {len(has_label):,}.")
        return replace(table, cells=table.cells[has_label], originals=None)

    def pipeline(self, **overriding: Any) -> "DDbiasPipeline | DDbiasClassifier":
        """Load or fit the pipeline. Without clean examples or a saved fit, it gives only the first pass."""
        from ddbias_llm.classifier import estimator_of
        from ddbias_llm.pipeline import DDbiasPipeline

        source = self.source
        if self.fitted:
            return estimator_of(self._saved, name=self.fitted, **self._loading | overriding)
        arguments = self._loading | overriding | {name: getattr(source.loading, name) for name in REVISIONS}
        if self._layout[0].classes is not None:
            return self._classifier(arguments)
        pipe = DDbiasPipeline(**arguments, **self._arguments)
        if not source.clean:
            return pipe
        proxies = column_names(source.examples.proxy)
        table, rows = self.read_labelled(source.clean, proxies, self.columns)
        proxy = table.values(proxies) if proxies else None
        if source.examples.confounded:
            plenty = self._table(source.examples.confounded, self._confounded_columns)
            labels = plenty.answers(source.examples.label_column, choices=self._choices)
            rows["confounded"] = plenty.texts(self.columns.texts), labels
        return pipe.fit(**rows, proxy=proxy, proxy_reference=source.examples.reference())

    def batch_predictor(self, **options: Any) -> "BatchPredictor":
        """Return the saved fit in a form that workers can take. No model is loaded."""
        from ddbias_llm.runtime.batches import BatchPredictor

        if not self.fitted:
            raise InputError(
                "A folder as --output, and --ray, need a saved fit, so that all their files come from one. "
                "Run `ddbias fit --save FIT`, and give --fitted FIT; or name a file with a suffix as the output."
            )
        _ = self._saved  # which refuses a server that only a file of settings has chosen
        return BatchPredictor(self.fitted, **options, **self._loading)

    def _classifier(self, loading: dict[str, Any]) -> "DDbiasClassifier":
        from ddbias_llm.classifier import DDbiasClassifier
        from ddbias_llm.classifying import OF_NUMBERS_ALONE

        source = self.source
        given = flags_of(source.examples, source.replies, source.method)
        for flag in ("--proxy", "--proxy-reference", "--confounded", "--swap", "--first-pass"):
            if flag in given:
                raise InputError(f"{flag} applies to numbers, and not to classes; leave it out.")
        own = {name: value for name, value in self._arguments.items() if name not in OF_NUMBERS_ALONE}
        classifier = DDbiasClassifier(**loading, **own)
        return classifier.fit(**self.read_labelled(source.clean, [], self.columns)[1]) if source.clean else classifier

    def resumed_pipeline(self, begun: "Header", settings: str, output: Path, log: "ReplyLog") -> "Estimator":
        """Return the pipeline of an unfinished run, with its stored fit and in the precision that it began in."""
        from ddbias_llm.classifier import estimator_of
        from ddbias_llm.fitted import AnotherModel
        from ddbias_llm.runtime import saving
        from ddbias_llm.runtime.journal import THE_FIT, cannot_resume, journal_of

        journal = journal_of(output)
        refusal = cannot_resume(f"{THE_FIT} has changed since", journal)
        if begun.is_current and begun.settings != settings:
            raise refusal
        overriding = {"reply_log": log, "dtype": self._precision_to_resume(begun)}
        if begun.stored_fit is None:
            return self.pipeline(**overriding)
        fitted = saving.from_bytes(base64.b64decode(begun.stored_fit), journal)
        try:
            return estimator_of(fitted, name=journal, **self._loading | overriding)
        except AnotherModel:
            raise refusal from None

    def digest(self, level: float) -> str:
        """Return a digest of all but the model that decides a run's results.

        Journals record it, so what goes into it is part of their format. Options at their defaults are left out, so
        that a new option changes no digest.
        """
        from ddbias_llm.runtime.saving import MANIFEST

        source, loading = self.source, self._loading
        defaults = PromptOptions().arguments() | vars(ReplyOptions()) | MethodOptions().arguments()
        options = {name: value for name, value in self._arguments.items() if value != defaults.get(name)}
        facts: list[object] = [level, sorted(options.items()), source.score_pattern]
        if self.fitted:
            facts.append(json.loads((self.fitted / MANIFEST).read_bytes()))  # It has a digest of the arrays.
            return hashlib.sha256(ascii(facts).encode()).hexdigest()
        facts += [loading["model"] is None, loading["embedder"] is None]
        if source.clean:
            table = self.clean_table()
            facts += [self._clean_columns, [table.cells_of(name).tolist() for name in self._clean_columns]]
            facts += [source.examples.proxy_reference, [getattr(source.loading, name) for name in REVISIONS]]
        if source.examples.confounded:
            table = self._table(source.examples.confounded, self._confounded_columns)
            facts.append([table.cells_of(name).tolist() for name in self._confounded_columns])
        return hashlib.sha256(ascii(facts).encode()).hexdigest()

    def _precision_to_resume(self, begun: "Header") -> str | None:
        """Return the dtype for a resumed run. One that the user gave is kept, and refused later if it differs."""
        from ddbias_llm.scorers.backend import ROUNDING

        loading = self.source.loading
        if loading.dtype or loading.serving.server or not (loading.model or self.fitted):
            return loading.dtype
        if begun.precision is None and loading.model and begun.rounding == ROUNDING["float32"]:
            return "float32"  # The first journals did not record their precision.
        return begun.precision

    @property
    def _loading(self) -> dict[str, Any]:
        """The arguments that a saved fit takes too."""
        loading = self.source.loading.arguments() | {"score_pattern": self.source.score_pattern}
        return {name: value for name, value in loading.items() if name not in REVISIONS}

    @property
    def _arguments(self) -> dict[str, Any]:
        """The arguments that a saved fit has settled, other than the revisions."""
        return self.source.prompt.arguments() | vars(self.source.replies) | self.source.method.arguments()

    @property
    def _clean_columns(self) -> list[str]:
        examples = self.source.examples
        group = [examples.group] if examples.group else []
        return [*self.columns.names, examples.label_column, *group, *column_names(examples.proxy)]

    @property
    def _confounded_columns(self) -> list[str]:
        return [*self.columns.texts.values(), self.source.examples.label_column]

    def read_texts(self, path: Path) -> tuple["Table", "pd.DataFrame"]:
        """Read a table, and also return its rows under the names of the prompt's fields."""
        table = self._table(path, list(self.columns.texts.values()))
        return table, table.texts(self.columns.texts)

    @property
    def fields(self) -> tuple[str, ...]:
        return self._layout[0].fields

    @property
    def result_columns(self) -> list[str]:
        """The columns that a prediction adds, which are known before any model is loaded."""
        from ddbias_llm.classifying import class_columns
        from ddbias_llm.data.answers import Classes
        from ddbias_llm.pairs import POSITION_BIAS
        from ddbias_llm.prediction import COLUMNS

        settings, is_swapped = self._layout
        if settings.classes is not None:
            return class_columns(Classes.of(settings.classes))
        return [*COLUMNS, POSITION_BIAS] if is_swapped else COLUMNS

    @property
    def _is_head(self) -> bool:
        from ddbias_llm.scorers.heads import STATES, has_head

        if self.fitted:
            return self._saved.line is not None or STATES in self._saved.first.features
        return has_head(self._loading["model"], self.source.loading.revision)

    @property
    def _choices(self) -> list[str]:
        return self._layout[0].words

    @cached_property
    def _saved(self) -> "Fitted":
        from ddbias_llm.runtime import saving

        assert self.fitted
        saved, serving = saving.load(self.fitted), self.source.loading.serving
        for role, named_again in [("model", serving.server), ("embedder", serving.embedder_server)]:
            if not named_again and (url := getattr(saved.arguments.get(role), "url", None)):
                check_destination_of_texts("fitted", url)
        return saved

    @cached_property
    def _layout(self) -> tuple["PromptSettings", bool]:
        """The prompt, and whether two of its fields are swapped."""
        from ddbias_llm.pairs import with_sides
        from ddbias_llm.scorers.prompts import PromptSettings

        if self.fitted:
            return self._saved.prompt_settings, bool(self._saved.arguments["swap"])
        source, swap = self.source, self.source.replies.swap
        recorded = PromptSettings.recorded(source.loading.arguments()["model"], source.loading.revision)
        return with_sides(PromptSettings(**source.prompt.arguments()).over(recorded), swap), bool(swap)

    def _joined(self, paths: list[Path], columns: list[str]) -> "Table":
        """Read these columns of one file after another. Rows of several files are named as in `a.csv:3`."""
        import pandas as pd

        tables = [self._table(path, columns) for path in {path.resolve(): path for path in paths}.values()]
        if len(tables) == 1:
            return tables[0]
        parts = [pd.DataFrame({name: table.cells_of(name) for name in columns}) for table in tables]
        cells = pd.concat(parts).set_axis([f"{table.path}:{row}" for table in tables for row in table.cells.index])
        # Semicolons make a number such as 1.234 doubtful, so they count if any file has them.
        delimiter = ";" if any(table.delimiter == ";" for table in tables) else ","
        name = Path(" and ".join(str(table.path) for table in tables))
        return replace(tables[0], path=name, cells=cells, delimiter=delimiter, originals=None)

    def _table(self, path: Path, columns: list[str]) -> "Table":
        from ddbias_llm.data.tables import read_table

        if path not in self._tables:
            source = self.source
            is_labelled = path in [*(source.clean or []), source.examples.confounded]
            encoding = source.encodings.of_clean if is_labelled else source.encodings.of_input
            self._tables[path] = read_table(path, columns, encoding)
        for name in columns:
            self._tables[path].column(name)  # which says so if it is missing
        return self._tables[path]
