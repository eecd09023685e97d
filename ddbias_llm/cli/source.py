"""Where a command gets its pipeline: fitted now on a clean file, or loaded from a folder."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from ddbias_llm.cli.models import ModelOptions
from ddbias_llm.cli.options import CleanOptions, MethodOptions, PromptOptions, TextOptions, column_names
from ddbias_llm.errors import InputError

if TYPE_CHECKING:
    from ddbias_llm.io.tables import Table
    from ddbias_llm.pipeline import DDbiasPipeline

Fitted = Annotated[Path | None, Option(help="In place of --clean: a folder that `ddbias fit` saved.")]


@dataclass(kw_only=True)
class PipelineOptions:
    loading: ModelOptions
    clean: Annotated[Path | None, Option(help="Table of texts with labels that you trust.")] = None
    examples: CleanOptions
    score_column: Annotated[str | None, Option(help="Scores that you already have, to be corrected.")] = None
    text: TextOptions
    prompt: PromptOptions
    method: MethodOptions

    def using(self, fitted: Path | None, *, labels_elsewhere: bool = False) -> "PipelineFiles":
        loading = self.loading.arguments()
        if fitted:
            decided = (self.clean, self.prompt, self.method, self.loading.revision)
            if decided != (None, PromptOptions(), MethodOptions(), None):
                raise InputError("With --fitted, the clean examples, prompt, method and revision are the saved ones.")
        elif not (loading["model"] or loading["embedder"]):
            raise InputError("Give --model or --server, or --fitted with a folder that `ddbias fit` saved.")
        unused = replace(self.examples, label_column="label", group=None) if labels_elsewhere else self.examples
        if not self.clean and unused != CleanOptions():
            raise InputError("--label-column, --group, --proxy and --confounded go with --clean, which was not given.")
        return PipelineFiles(self, fitted)


@dataclass
class PipelineFiles:
    """Reads tables under the pipeline's field names. Files are read and checked before any model is loaded."""

    source: PipelineOptions
    fitted: Path | None

    @property
    def paths(self) -> list[Path | None]:
        source = self.source
        return [source.clean, source.examples.confounded, source.prompt.template_file, source.prompt.instruction_file]

    def read(
        self, path: Path, others: list[str | None] | None = None, *, scored: bool = True
    ) -> tuple["Table", dict[str, Any]]:
        """A table, and its `texts` and `scores`."""
        scores = self.source.score_column if scored else None
        table, texts = self.source.text.read(path, self.fields, list(filter(None, [*(others or []), scores])))
        return table, {"texts": texts, "scores": table.numbers(scores) if scores else None}

    def read_labelled(self, path: Path, others: list[str | None]) -> tuple["Table", dict[str, Any]]:
        """Also its `labels` and `groups`."""
        label, group = self.source.examples.label_column, self.source.examples.group
        table, rows = self.read(path, [label, group, *others])
        return table, rows | {"labels": table.numbers(label), "groups": table.column(group) if group else None}

    def pipeline(
        self, needed: str | None = None, kind: "type[DDbiasPipeline] | None" = None
    ) -> tuple["DDbiasPipeline", "Table | None"]:
        """With the clean table, which must have the `needed` column."""
        from ddbias_llm.pipeline import DDbiasPipeline

        source, loading = self.source, self.source.loading.arguments()
        if self.fitted:
            del loading["revision"]
            return DDbiasPipeline.load(self.fitted, **loading), None
        pipe = (kind or DDbiasPipeline)(**loading, **source.prompt.arguments(), **source.method.arguments())
        if source.clean is None:
            return pipe, None
        proxies = column_names(source.examples.proxy)
        table, rows = self.read_labelled(source.clean, [*proxies, needed])
        proxy = table.values(proxies) if proxies else None
        if source.examples.confounded:
            plenty, texts = source.text.read(source.examples.confounded, self.fields, [source.examples.label_column])
            rows["confounded"] = texts, plenty.numbers(source.examples.label_column)
        return pipe.fit(**rows, proxy=proxy, proxy_reference=source.examples.reference()), table

    @cached_property
    def fields(self) -> tuple[str, ...]:
        from ddbias_llm.io import saved

        if self.fitted:
            return saved.fields(self.fitted)
        return self.source.prompt.fields(self.source.loading.arguments()["model"], self.source.loading.revision)
