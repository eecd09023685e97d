"""Flags that several commands share. A command takes a whole group by naming its dataclass as a parameter's type."""

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from typer import Option

from ddbias_llm.cli.settings import check_destination_of_texts, from_the_file
from ddbias_llm.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

    from ddbias_llm.data.tables import Table
    from ddbias_llm.labels.columns import SheetColumns

MAX_PORT = 65_535
MAX_SEED = 2**32 - 1
FLAG_NAMES = {"as_json": "--json", "k": "-k"}  # of the options whose flag is not their name

Ends = tuple[float, float] | None
Output = Annotated[
    Path | None, Option(help="File to write, in the format of its suffix. Without it, CSV goes to standard output.")
]
RawCsv = Annotated[
    bool,
    Option(
        "--no-escape-formulas/--escape-formulas",
        help="For a CSV that only programs read: put no apostrophe before a text that a spreadsheet would run.",
    ),
]

Names = list[str] | None
Criteria = Annotated[
    Names, Option(metavar="NAME=SCORE:LABEL", help="One of several criteria, with its two columns. Repeatable.")
]
SystemFrom = Annotated[
    Names,
    Option(metavar="FIELD", help="The field of the logs that names the systems, such as metadata.prompt. Repeatable."),
]
AsJson = Annotated[bool, Option("--json", help="Print JSON in place of text.")]


def _of_labels(text: str) -> Any:
    return Option(help=text, rich_help_panel="Labels")


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the fields of each dataclass parameter as options, and hand the command the dataclasses.

    In `--help`, a field stands under the `topic` of the class that declares it.
    """
    topics: dict[str, str] = {}

    def options(function: Callable[..., Any]) -> Iterator[inspect.Parameter]:
        for parameter in inspect.signature(function).parameters.values():
            for group in getattr(function, "__mro__", ()):
                if parameter.name in inspect.get_annotations(group):
                    topics[parameter.name] = getattr(group, "topic", "")
            yield from options(parameter.annotation) if _is_group(parameter.annotation) else [parameter]

    def call(function: Callable[..., Any], values: dict[str, Any]) -> Any:
        kinds = {name: parameter.annotation for name, parameter in inspect.signature(function).parameters.items()}
        return function(
            **{name: call(kind, values) if _is_group(kind) else values[name] for name, kind in kinds.items()}
        )

    @functools.wraps(command)
    def flattened(**values: Any) -> None:
        call(command, values)

    keywords = [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in options(command)]
    flattened.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    flattened.__annotations__ = {parameter.name: parameter.annotation for parameter in keywords}
    flattened.topics = topics  # type: ignore[attr-defined]
    return flattened


def flags_of(*groups: Any) -> dict[str, Any]:
    """Return the flags that set these groups of options, apart from those that have their defaults."""
    return {
        FLAG_NAMES.get(field.name, f"--{field.name.replace('_', '-')}"): value
        for group in groups
        for field in dataclasses.fields(group)
        if (value := getattr(group, field.name)) != field.default
    }


@dataclass
class ScaleOptions:
    topic: ClassVar = "The scale"

    scale: Annotated[Ends, Option(metavar="LOW HIGH", help="The numbers that the model or judge may give.")] = None
    step: Annotated[
        float | None, Option(help="The spacing of the scale's numbers: 0.5 allows 1, 1.5, 2. By default whole numbers.")
    ] = None
    label_range: Annotated[Ends, Option(metavar="LOW HIGH", help="The labels' range, if it is not the scale.")] = None
    choices: Annotated[
        str | None, Option(help="In place of a scale, words in order: no,yes counts 0 and 1; poor=1,fair=2 as given.")
    ] = None
    classes: Annotated[str | None, Option(help="In place of a scale, names without an order: billing,bug,other.")] = (
        None
    )

    def arguments(self) -> dict[str, Any]:
        """Return the arguments of a pipeline or, with --classes, those of a classifier."""
        if self.classes is not None:
            for flag in flags_of(ScaleOptions(self.scale, self.step, self.label_range, self.choices)):
                raise InputError(f"--classes have no order, so they take no {flag}; give one or the other.")
            return {"classes": column_names([self.classes])}
        return {
            "choices": None if self.choices is None else parse_choices(self.choices),
            "scale": self.scale,
            "step": self.step,
            "label_range": self.label_range,
        }

    def of_labels(self) -> tuple[Ends, float | None, Any, Names]:
        """Return the scale, step, choices and classes that raters get. Labels with a range of their own are numbers."""
        arguments = self.arguments()
        if self.label_range:
            return self.label_range, None, None, None
        return self.scale, self.step, arguments.get("choices"), arguments.get("classes")


@dataclass
class PromptOptions(ScaleOptions):
    topic: ClassVar = "The prompt"

    template: Annotated[
        str | None, Option(help="Text with fields such as {text}; the number follows it. \\n is a newline.")
    ] = None
    template_file: Annotated[Path | None, Option(help="The template, from a UTF-8 file.")] = None
    instruction: Annotated[
        str | None, Option(help="In place of a template: a request, put through the model's chat template.")
    ] = None
    instruction_file: Annotated[Path | None, Option(help="The instruction, from a UTF-8 file.")] = None

    def arguments(self) -> dict[str, Any]:
        return {
            **super().arguments(),
            "template": _text("template", self.template, self.template_file),
            "instruction": _text("instruction", self.instruction, self.instruction_file),
        }


@dataclass
class ReplyOptions:
    topic: ClassVar = "The prompt"

    swap: Annotated[
        tuple[str, str] | None, Option(metavar="A B", help="Two fields with rival texts, to judge in both orders.")
    ] = None
    reply: Annotated[str, Option(help="probabilities, or text to read what the model writes.")] = "probabilities"
    max_reply_tokens: Annotated[int | None, Option(help="How much it may write. By default 2,048.")] = None


@dataclass
class MethodOptions:
    topic: ClassVar = "The method"

    first_pass: Annotated[str, Option(help="alone, or context to show the clean examples.")] = "alone"
    second_pass: Annotated[str, Option(help="auto, prompt or solve.")] = "auto"
    neighbours: Annotated[str, Option(help="Examples in a residual prompt: a number, or all.")] = "8"
    seed: Annotated[int, Option(help="Decides the folds wherever examples are cross-fitted.")] = 0

    def arguments(self) -> dict[str, Any]:
        return {**vars(self), "neighbours": int(self.neighbours) if self.neighbours.isdecimal() else self.neighbours}


@dataclass
class EncodingOptions:
    topic: ClassVar = "Files"

    encoding: Annotated[str, Option(help="Of the input files, such as cp1252 or utf-16.")] = "utf-8"
    input_encoding: Annotated[str | None, Option(help="The same for --input, --test or a sheet alone.")] = None
    clean_encoding: Annotated[str | None, Option(help="The same for --clean, --confounded or --labels alone.")] = None

    @property
    def of_input(self) -> str:
        return self.input_encoding or self.encoding

    @property
    def of_clean(self) -> str:
        return self.clean_encoding or self.encoding


@dataclass
class TextOptions:
    topic: ClassVar = "Columns"

    text_column: Annotated[
        str,
        Option(help="The column that fills {text}. With no template or instruction, messages or prompt comes first."),
    ] = "text"

    def read(
        self, path: Path, fields: tuple[str, ...], others: list[str], encoding: str
    ) -> tuple["Table", "pd.DataFrame"]:
        """Read a table with the `others` columns. Also return its rows under the names of the prompt's fields."""
        from ddbias_llm.data.tables import read_table

        columns = self.columns(fields)
        table = read_table(path, [*columns.values(), *others], encoding)
        return table, table.texts(columns)

    def columns(self, fields: tuple[str, ...]) -> dict[str, str]:
        """Return the column that fills each field."""
        if self.text_column != "text" and "text" not in fields:
            raise InputError(f"--text-column fills {{text}}, but the prompt's fields are {list(fields)}.")
        return {field: self.text_column if field == "text" else field for field in fields}


@dataclass
class CleanOptions:
    topic: ClassVar = "The clean examples"

    label_column: Annotated[str, Option(help="The clean file's labels.")] = "label"
    group: Annotated[str | None, Option(help="Column whose equal values mark related clean rows.")] = None
    proxy: Annotated[
        list[str] | None, Option(help="Clean file's column of a proxy for the confounder; several, with commas.")
    ] = None
    proxy_reference: Annotated[
        list[str] | None, Option(help="The proxy level to predict for: VALUE, or COLUMN=VALUE for each of several.")
    ] = None
    confounded: Annotated[
        Path | None, Option(help="Table of texts with labels that you have in plenty and do not trust.")
    ] = None

    def reference(self) -> Any:
        proxies = column_names(self.proxy)
        pairs = [value.partition("=") for value in self.proxy_reference or []]
        if pairs and all(name in proxies and sign for name, sign, _ in pairs):
            return {name: value for name, _, value in pairs}
        return self.proxy_reference or None


@dataclass
class ServerOptions:
    topic: ClassVar = "The model's server"

    server: Annotated[str | None, Option(help="URL of a server that runs the model; --model is its name there.")] = None
    server_api: Annotated[str | None, Option(help="llama.cpp, completions or chat. By default found out.")] = None
    server_window: Annotated[int | None, Option(help="Its longest prompt in tokens, if it does not tell.")] = None
    api_key_env: Annotated[str | None, Option(help="Variable that holds its key. By default DDBIAS_API_KEY.")] = None
    embedder_server: Annotated[str | None, Option(help="URL of a server that runs the embedder.")] = None
    concurrency: Annotated[int | None, Option(help="Requests under way at once. By default 4.")] = None
    timeout: Annotated[float | None, Option(help="Seconds until a request is tried again. By default 120.")] = None
    retries: Annotated[int | None, Option(help="How often it is tried again. By default 10.")] = None

    def sources(self, model: str | None, embedder: str | None) -> dict[str, Any]:
        """Return the pipeline's `model` and `embedder`."""
        own = _given(api=self.server_api, window=self.server_window, api_key_env=self.api_key_env)
        common = _given(concurrency=self.concurrency, timeout=self.timeout, retries=self.retries)
        if self.server is None and (own or (common and self.embedder_server is None)):
            raise InputError("The options for a server, such as --server-api and --timeout, need --server.")
        if self.api_key_env and from_the_file("server"):
            raise InputError("A file of settings cannot say where a key is sent; give --server with --api-key-env.")
        return {
            "model": model if self.server is None else _served("server", self.server, model=model, **own, **common),
            "embedder": _served("embedder-server", self.embedder_server, model=embedder, **common)
            if self.embedder_server
            else embedder,
        }


@dataclass(kw_only=True)
class ModelOptions:
    topic: ClassVar = "The model"

    model: Annotated[str | None, Option(help="Hub name, folder or adapter of a language model or a head.")] = None
    embedder: Annotated[str | None, Option(help="A sentence encoder to take features from, in place of it.")] = None
    tokenizer: Annotated[str | None, Option(help="Hub name or folder of the tokenizer, if not the model's.")] = None
    revision: Annotated[str | None, Option(help="Branch, tag or commit of a Hub model.")] = None
    embedder_revision: Annotated[str | None, Option(help="The same for a sentence encoder.")] = None
    device: Annotated[str | None, Option(help="cpu, cuda, cuda:1 or mps. By default the best present.")] = None
    device_map: Annotated[str | None, Option(help="auto spreads a model over several GPUs.")] = None
    dtype: Annotated[
        str | None,
        Option(help="float32, bfloat16, float16; on a CPU also mixed or int8. By default what suits the device."),
    ] = None
    batch_size: Annotated[int | None, Option(help="The most texts in one forward pass.")] = None
    serving: ServerOptions

    def arguments(self) -> dict[str, Any]:
        own = {name: value for name, value in vars(self).items() if name != "serving"}
        return own | self.serving.sources(self.model, self.embedder)


@dataclass
class SheetOptions:
    topic: ClassVar = "Columns"

    score_column: Annotated[Names, Option(help="The judge's scores, by default judge. Repeat for further judges.")] = (
        None
    )
    score_pattern: Annotated[str | None, Option(help="A regular expression whose group is the score.")] = None
    text_column: Annotated[Names, Option(help="The judged text, by default text. Twice for pairs.")] = None
    no_text: Annotated[bool, Option("--no-text", help="The scores or votes have no texts.")] = False
    system_column: Annotated[Names, Option(help="Who wrote it, by default system. Twice for pairs.")] = None
    label_column: Annotated[Names, _of_labels("The labels, by default label. Repeat for several raters.")] = None
    labels: Annotated[
        list[Path] | None, _of_labels("A filled sheet from `ddbias label`, or a folder of them. Repeatable.")
    ] = None
    rater_column: Annotated[str | None, _of_labels("Who gave each label, if all are in one column.")] = None
    context_column: Annotated[str | None, Option(help="What each text answers or summarises.")] = None
    group: Annotated[str | None, Option(help="Column whose equal values mark related rows.")] = None

    def label_files(self, output: Path | None = None) -> list[Path]:
        """Return the files of `--labels`, without an `output` of labels that merely lies in one of its folders."""
        from ddbias_llm.labels.arguments import files_of_labels

        return [
            file
            for given in self.labels or []
            for file in files_of_labels(given)
            if file == given or output is None or file.resolve() != output.resolve()
        ]

    def shared_columns(self) -> dict[str, Any]:
        """Return the arguments of `Judge.columns` that are the same for every criterion."""
        if self.no_text and self.text_column:
            raise InputError("Give --text-column or --no-text, not both.")
        return {
            "text": None if self.no_text else self.text_column or ["text"],
            "system": self.system_column,
            "context": self.context_column,
            "group": self.group,
            "rater": self.rater_column,
        }

    def columns(self, **others: Any) -> "SheetColumns":
        """Describe the sheet as far as the flags do, for a command that needs no judge to read it."""
        from ddbias_llm.labels.columns import SheetColumns

        named = self.shared_columns()
        texts, systems = named.pop("text") or [], named.pop("system") or []
        return SheetColumns.of(texts, systems, chosen_raters=self.label_column or [], **named, **others)


@dataclass
class DecisionOptions:
    topic: ClassVar = "The decision"

    baseline: Annotated[str | None, Option(help="The system that is in use.")] = None
    candidate: Annotated[str | None, Option(help="The system that may replace it.")] = None
    margin: Annotated[
        float | None, Option(help="How much worse it may be, in the labels' units. By default 5% of their range.")
    ] = None


@dataclass
class LogOptions:
    topic: ClassVar = "Logs of promptfoo, Inspect or DeepEval"

    metric: Annotated[str | None, Option(help="A log's metric. By default one that a model graded.")] = None
    system_from: SystemFrom = None


@dataclass
class IntervalOptions:
    topic: ClassVar = "Intervals"

    over: Annotated[
        str, Option(help="questions: intervals allow for other questions like these. sheet: for these rows only.")
    ] = "questions"
    level: Annotated[float, Option(help="Of every interval.")] = 0.9
    seed: Annotated[int, Option(min=0, max=MAX_SEED, help="Of every random draw.")] = 0


def column_names(given: list[str] | None) -> list[str]:
    """Return the names in an option that is repeated, or that lists them with commas."""
    return [name.strip() for value in given or [] for name in value.split(",")]


def parse_choices(given: str) -> list[str] | dict[str, float]:
    """Read the value of `--choices`.

    >>> parse_choices("no, yes"), parse_choices("A=0,A=B=0.5")
    (['no', 'yes'], {'A': 0.0, 'A=B': 0.5})
    """
    words = column_names([given])
    pairs = [word.rpartition("=") for word in words]
    if not any(sign and re.fullmatch(r"[-+\d. ]+", value) for _, sign, value in pairs):
        return words
    with suppress(ValueError):
        if len(values := {word.strip(): float(value) for word, _, value in pairs}) == len(words):
            return values
    raise InputError(f"--choices {given} must give each word one value, as in poor=1,fair=2, or give none any.")


def _served(key: str, url: str, **options: Any) -> Any:
    """Describe a server. One that a file of settings has named gets a key only if the user has listed its host."""
    from ddbias_llm.scorers.served.model import NamedByFit, ServedModel

    check_destination_of_texts(key, url)
    return (NamedByFit if from_the_file(key) else ServedModel)(url, **options)


def _is_group(annotation: Any) -> bool:
    return isinstance(annotation, type) and dataclasses.is_dataclass(annotation)


def _text(name: str, inline: str | None, file: Path | None) -> str | None:
    if file is None:
        return inline and inline.replace("\\n", "\n")
    if inline is not None:
        raise InputError(f"Give either --{name} or --{name}-file, not both.")
    try:
        return file.read_text(encoding="utf-8-sig").removesuffix("\n")  # editors add it unasked
    except UnicodeError as error:
        raise InputError(f"{file} is not UTF-8 text; save it as that.") from error


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
