"""Where a command gets its pipeline: fitted now on a clean file, or loaded from a folder."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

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
)
from ddbias_llm.errors import InputError

if TYPE_CHECKING:
    from ddbias_llm.data.columns import InputColumns
    from ddbias_llm.data.tables import Table
    from ddbias_llm.fitted import Method
    from ddbias_llm.pipeline import DDbiasPipeline
    from ddbias_llm.scorers.prompts import PromptSettings

REVISIONS = ("revision", "embedder_revision")

Fitted = Annotated[Path | None, Option(help="In place of --clean: a folder that `ddbias fit` saved.")]


@dataclass(kw_only=True)
class PipelineOptions:
    loading: ModelOptions
    clean: Annotated[list[Path] | None, Option(help="Table of texts with labels that you trust. May be repeated.")] = (
        None
    )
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
    _tables: dict[Path, "Table"] = field(default_factory=dict)  # a pipe can be read only once

    @property
    def paths(self) -> list[Path | None]:
        source, prompt = self.source, self.source.prompt
        folders = [self.fitted, *(Path(name) for name in (source.loading.model, source.loading.embedder) if name)]
        tables = [*(source.clean or []), source.examples.confounded]
        return [*tables, prompt.template_file, prompt.instruction_file, *folders]

    @cached_property
    def columns(self) -> "InputColumns":
        from ddbias_llm.data.columns import InputColumns

        source = self.source
        scores, covariates = (list(dict.fromkeys(names or [])) for names in (source.score_column, source.covariate))
        return InputColumns(source.text.columns(self.fields), scores, source.context_column, covariates)

    def fitted_columns(self) -> "InputColumns":
        """With each covariate read as the fit reads it, whatever the cells of another table look like."""
        from ddbias_llm.runtime import saving as saved

        names, kinds = self.columns.covariates, {}
        if names and self.fitted:
            kinds = dict(saved.schema(self.fitted).covariates)
        elif names and self.source.clean:
            cells = self._joined(self.source.clean, list(names)).values(names)
            kinds = {name: "number" if cells[name].dtype == float else "category" for name in names}
        return replace(self.columns, kinds=kinds)

    def read_labelled(
        self, paths: list[Path], others: list[str | None], columns: "InputColumns"
    ) -> tuple["Table", dict[str, Any]]:
        """The files as one table, and the arguments of `fit` or `evaluate`."""
        label, group = self.source.examples.label_column, self.source.examples.group
        table = self._joined(paths, [*columns.names, label, *filter(None, [group, *others])])
        return table, columns.arguments(table) | {
            "labels": table.answers(label, choices=self._choices),
            "groups": table.column(group) if group else None,
        }

    def pipeline(
        self, needed: str | None = None, method: "Method | None" = None
    ) -> tuple["DDbiasPipeline", "Table | None"]:
        """With the clean table, which must have the `needed` column."""
        from ddbias_llm.pipeline import DDbiasPipeline, use_method

        source = self.source
        loading: dict[str, Any] = source.loading.arguments() | {"score_pattern": source.score_pattern}
        if self.fitted:
            loading = {name: value for name, value in loading.items() if name not in REVISIONS}
            return DDbiasPipeline.load(self.fitted, **loading), None
        pipe = DDbiasPipeline(
            **loading, **source.prompt.arguments(), **vars(source.replies), **source.method.arguments()
        )
        if method:
            use_method(pipe, method)
        if not source.clean:
            return pipe, None
        proxies = column_names(source.examples.proxy)
        table, rows = self.read_labelled(source.clean, [*proxies, needed], self.columns)
        proxy = table.values(proxies) if proxies else None
        if source.examples.confounded:
            label = source.examples.label_column
            plenty, texts = source.text.read(
                source.examples.confounded, self.fields, [label], source.encodings.of_clean
            )
            rows["confounded"] = texts, plenty.answers(label, choices=self._choices)
        return pipe.fit(**rows, proxy=proxy, proxy_reference=source.examples.reference()), table

    @property
    def fields(self) -> tuple[str, ...]:
        return self._layout[0].fields

    @property
    def swapped(self) -> bool:
        return self._layout[1]

    @property
    def _choices(self) -> list[str]:
        return list(self._layout[0].choices or ())

    @cached_property
    def _layout(self) -> tuple["PromptSettings", bool]:
        from ddbias_llm.pairs import with_sides
        from ddbias_llm.runtime import saving as saved
        from ddbias_llm.scorers.prompts import PromptSettings

        if self.fitted:
            return saved.layout(self.fitted)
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
            encodings = self.source.encodings
            encoding = encodings.of_clean if path in (self.source.clean or []) else encodings.of_input
            self._tables[path] = read_table(path, columns, encoding)
        for name in columns:
            self._tables[path].column(name)  # which says so if it is missing
        return self._tables[path]
