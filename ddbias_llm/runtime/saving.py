"""Store a `Fitted` as JSON and safetensors, in a folder or in bytes, and read it back. No pickle is involved.

The JSON is the manifest, which `Manifest` describes and validates. It names the file of arrays by that file's digest,
so any change to the arrays is noticed. docs/reference/formats.md lists the earlier formats.
"""

import hashlib
import json
import math
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import safetensors.numpy
from filelock import SoftFileLock, Timeout
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    FiniteFloat,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
)

from ddbias_llm.correction.classes import ClassSolver
from ddbias_llm.correction.line import LabelLine
from ddbias_llm.correction.solver import Solver
from ddbias_llm.data.answers import Classes
from ddbias_llm.data.columns import Schema
from ddbias_llm.data.examples import Examples, Traces
from ddbias_llm.data.files import check_permitted, replacing
from ddbias_llm.data.rows import Rows
from ddbias_llm.errors import InputError
from ddbias_llm.features.light import FEATURIZERS
from ddbias_llm.fitted import (
    SOURCES,
    Fitted,
    Probe,
    ReadingSettings,
    Source,
    fixed_rows,
)
from ddbias_llm.learner import Output, kind_of
from ddbias_llm.runtime.migrations import Arrays, migrate
from ddbias_llm.scorers.prompts import GuessedPrompt, PromptSettings, ResolvedPrompt
from ddbias_llm.scorers.served.model import NamedByFit, ServedModel, describe, has_own_key

FORMAT = 5
FORMAT_WITHOUT_CLASSES = 4  # A fit of numbers needs no more, and is written in this one.
MANIFEST = "pipeline.json"
ARRAYS = re.compile(r"arrays-[0-9a-f]{16}\.safetensors")
LOCK = ".saving"
LOCK_SECONDS = 30


def save(fitted: Fitted, folder: Path) -> None:
    """Write a fit to a folder. The clean texts are left out unless its prompts show them.

    The arrays go under a new name and the manifest is replaced last, so the folder is whole at every moment.
    """
    check_destination(folder)
    manifest, arrays = _encode(fitted, folder)
    text = json.dumps(manifest, indent=1, ensure_ascii=False).encode(errors="backslashreplace")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with SoftFileLock(folder / LOCK, timeout=LOCK_SECONDS):  # Each save deletes the arrays of any other.
            for name, content in {manifest["arrays"]: arrays, MANIFEST: text}.items():
                with replacing(folder / name, like=folder / MANIFEST) as draft:
                    draft.write_bytes(content)
            for path in folder.iterdir():
                if ARRAYS.fullmatch(path.name) and path.name != manifest["arrays"]:
                    path.unlink()
    except Timeout as error:
        raise InputError(f"Another process is saving in {folder}. If none is, delete {folder / LOCK}.") from error


def load(folder: Path) -> Fitted:
    """Read the fit in a folder, in today's format or in any earlier one."""
    if not (folder / MANIFEST).is_file():
        raise InputError(f"{folder} is not a saved pipeline: it has no {MANIFEST}.")
    try:
        return _decode((folder / MANIFEST).read_bytes(), lambda name: (folder / name).read_bytes(), folder, folder)
    except Damaged as error:
        raise InputError(f"The saved pipeline {folder} is damaged ({error}); copy the whole folder again.") from error


def to_bytes(fitted: Fitted) -> bytes:
    """Return what `save` would write, as the manifest in one line and then the arrays."""
    manifest, arrays = _encode(fitted, folder=None)
    return json.dumps(manifest).encode() + b"\n" + arrays


def from_bytes(data: bytes, name: object) -> Fitted:
    """Read what `to_bytes` returned. `name` is what messages call the place where it was kept."""
    text, _, arrays = data.partition(b"\n")
    try:
        return _decode(text, lambda _: arrays, name, folder=None)
    except Damaged as error:
        raise InputError(f"The fit in {name} is damaged ({error}).") from error


def check_destination(folder: Path) -> None:
    """Refuse a place where saving would fail, or would mix a fit with other files."""
    folder = folder.expanduser()
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file; a pipeline is saved as a folder.")
    others = [path for path in folder.glob("[!.]*") if not ARRAYS.fullmatch(path.name)]
    if others and not _is_a_fit(folder):
        raise InputError(f"{folder} holds other files, such as {others[0].name}; choose a new or empty folder.")
    check_permitted(folder / MANIFEST)


def _is_a_fit(folder: Path) -> bool:
    """Say whether a folder holds a fit, even a damaged one. Other tools have a file of the manifest's name too."""
    with suppress(OSError, ValueError, TypeError):
        text = (folder / MANIFEST).read_bytes()
        return any(ARRAYS.fullmatch(path.name) for path in folder.iterdir()) or "rounding" in json.loads(text)
    return False


# The manifest.

Ends = tuple[FiniteFloat, FiniteFloat]
Share = Annotated[float, Field(ge=0, le=1)]
SourceName = Literal["model", "tokenizer", "embedder"]


class _Part(BaseModel):
    model_config = ConfigDict(extra="forbid")


class _Server(_Part):
    """A served model. It has no other argument, or a folder could choose the variable whose key is sent."""

    url: str
    model: str | None
    api: str | None
    window: int | None
    own_key: bool = False


class _Parameters(_Part):
    """The pipeline's arguments. One with a default is missing from fits that were saved before it existed."""

    model: str | _Server | None
    tokenizer: str | None
    embedder: str | _Server | None
    revision: str | None
    embedder_revision: str | None = None
    template: str | None
    instruction: str | None
    scale: Ends | None
    step: float | None
    label_range: tuple[FiniteFloat | None, FiniteFloat | None] | None  # JSON has no infinity, so an open end is null.
    choices: dict[str, float] | None = None
    classes: list[Any] | None = None  # the names, or each with its description
    swap: tuple[str, str] | None = None
    first_pass: Literal["alone", "context"]
    second_pass: Literal["auto", "prompt", "solve"]
    neighbours: PositiveInt | Literal["all"]
    seed: int
    reply: Literal["probabilities", "text"] = "probabilities"
    max_reply_tokens: int | None = None
    score_pattern: str | None = None


class _Correction(_Part):
    """The part of the second pass's state that is not arrays."""

    terms: list[tuple[str, str, Literal["Line", "Levels", "Smooth", "Opinions"]]]  # a name, a block and a basis
    link: Literal["Censored", "Probit", "Powers"]
    deviation: PositiveFloat
    no_bias: Share
    applied: Share


class _Examples(_Part):
    given: PositiveInt
    names: list[int | str]
    rows: list[tuple[str, ...]]


class _Header(BaseModel):
    """What the manifest has in every format."""

    format: PositiveInt
    arrays: str = Field(pattern=f"^{ARRAYS.pattern}$")


class Manifest(_Header, _Part):
    """All of a `Fitted` that is not arrays.

    - `format` is 4, or 5 for classes. `arrays` names the other file by the start of its SHA-256.
    - `parameters` has the estimator's arguments. An infinite end of `label_range` is null, and a server has `own_key`
      if its key came from a variable of its own. `guessed_scale` is the scale if it was not stated.
    - `unnamed` says which of model, tokenizer and embedder had no name, and `relative_paths` leads to the local ones.
    - `reading` says how rows are read, and `schema` has the judges, the context and the covariates.
    - `precision` is a local model's, and `rounding` says how far its readings may move between runs.
    - `features` names the blocks of features. `correction` has the terms, the link, the noise, the weight of no
      bias, and the share of the terms' sum that is `applied`.
    - `even_noise` is the prior probability that one width of interval suits all rows.
    - `line` leads from numbers without a scale to the labels.
    - `examples` has the clean rows' names and texts. Unless prompts show them, the texts are empty and the names are
      kept only if they are numbers. Contexts and categories are kept only as hashes and features.

    Of the arrays, `examples.*` has the labels, weights, groups, first pass and digests, and `features.*` each block of
    features. `correction.*` has each term's basis and coefficients, the second passes' weights and the held-out
    predictions. `probe.*` says how the model read the fixed texts, and `direction` what further rows taught.
    """

    parameters: _Parameters
    unnamed: list[SourceName]
    relative_paths: dict[SourceName, str]  # from the fit to the local folders that it names
    guessed_scale: Ends | None
    reading: ReadingSettings
    columns: Schema = Field(alias="schema")
    rounding: PositiveFloat
    precision: str | None
    even_noise: Share
    features: list[str]  # the names of the blocks, in their order
    correction: _Correction
    examples: _Examples
    line: LabelLine | None = None

    @field_validator("reading", mode="before")
    @classmethod
    def _without_later_habits(cls, reading: Any) -> Any:
        """A fit that is silent on these two settings was made without them."""
        silent = {"centred_codes": False, "guesses_from_twins": False}
        return silent | reading if isinstance(reading, dict) else reading


# From a fit to its manifest and its arrays.


def _encode(fitted: Fitted, folder: Path | None) -> tuple[dict[str, Any], bytes]:
    """Return the manifest as JSON can hold it, and the content of the file of arrays."""
    examples = fitted.examples if fitted.shows_examples else fitted.examples.without_texts()
    arrays = safetensors.numpy.save(_arrays_of(fitted, examples))
    scale = fitted.prompt.scale
    has_classes = isinstance(scale, Classes)
    manifest = Manifest.model_validate(
        {
            "format": FORMAT if has_classes else FORMAT_WITHOUT_CLASSES,
            "arrays": _name_of_arrays(arrays),
            "parameters": {name: _stored_argument(name, value) for name, value in fitted.arguments.items()},
            "unnamed": [name for name in SOURCES if fitted.arguments[name] is Source.UNNAMED],
            "relative_paths": _relative_paths(fitted.arguments, folder) if folder else {},
            "guessed_scale": (scale.low, scale.high) if fitted.prompt.open_ended else None,
            "reading": fitted.reading,
            "schema": fitted.schema,
            "rounding": fitted.rounding,
            "precision": fitted.precision,
            "even_noise": fitted.even_noise,
            "features": list(fitted.first.features),
            "correction": {name: fitted.coefficients[name] for name in _Correction.model_fields},
            "examples": {"given": examples.given, "names": examples.rows.names, "rows": examples.rows.texts},
            "line": fitted.line,
        }
    )
    unused: dict[str, Any] = {} if has_classes else {"parameters": {"classes"}, "columns": {"probabilities"}}
    return manifest.model_dump(by_alias=True, exclude=unused if fitted.line else unused | {"line": True}), arrays


def _arrays_of(fitted: Fitted, examples: Examples) -> Arrays:
    """Return all of a fit's arrays, each under the name of its part, as in `examples.labels`."""
    of_examples = {
        "labels": examples.labels,
        "groups": examples.groups,
        "positions": examples.positions,
        "digests": examples.digests,
        "weights": examples.weights,
        "group_digests": examples.group_digests,
        "first_pass": fitted.first.values,
        "narrow": fitted.narrow,
        **(examples.traces._asdict() if examples.traces else {}),
    }
    parts: dict[str, Mapping[str, Any]] = {
        "examples": of_examples,
        "features": fitted.first.features,
        "correction": {name: own for name, own in fitted.coefficients.items() if name not in _Correction.model_fields},
        "probe": {"vectors": fitted.probe.vectors, "values": fitted.probe.values} if fitted.probe else {},
    }
    arrays = {f"{part}.{name}": array for part, own in parts.items() for name, array in own.items()}
    arrays["direction"] = fitted.direction
    return {name: np.asarray(array, order="C") for name, array in arrays.items() if array is not None}


def _stored_argument(name: str, value: Any) -> Any:
    if isinstance(value, ServedModel):
        return describe(value) | {"own_key": has_own_key(value, name)}
    if name == "label_range" and value is not None:
        return [None if math.isinf(float(end)) else end for end in value]
    return None if value is Source.UNNAMED else value


def _relative_paths(arguments: Mapping[str, Any], folder: Path) -> dict[str, str]:
    """Return the way from the fit to each local folder that it names, which still holds if they are moved together."""
    paths = {}
    for name in SOURCES:
        if isinstance(source := arguments[name], str) and Path(source).is_dir():
            with suppress(ValueError):  # On Windows no such way leads to another drive.
                paths[name] = Path(os.path.relpath(source, folder.resolve())).as_posix()
    return paths


def _name_of_arrays(content: bytes) -> str:
    return f"arrays-{hashlib.sha256(content).hexdigest()[:16]}.safetensors"


# From those back to a fit.


class Damaged(ValueError):
    """A stored fit is not as it was written. The message says where."""


def _decode(text: bytes, read_arrays: Callable[[str], bytes], name: object, folder: Path | None) -> Fitted:
    """Make a fit from the text of its manifest. `read_arrays` is given the name of the file of arrays."""
    try:
        manifest = json.loads(text.decode("utf-8-sig"))
        header = _Header.model_validate(manifest)
        if header.format <= FORMAT:
            content = read_arrays(header.arrays)
            if _name_of_arrays(content) != header.arrays:
                raise Damaged(f"{header.arrays} has changed")
            arrays = safetensors.numpy.load(content)
            if header.format < FORMAT_WITHOUT_CLASSES:
                manifest, arrays = migrate(manifest, arrays)
            return _fitted(Manifest.model_validate(manifest), arrays, folder)
    except ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(map(str, fault["loc"]))
        raise Damaged(f"{place}: {fault['msg']}" if place else "its manifest is no JSON object") from error
    except KeyError as error:
        raise Damaged(f"it lacks {error}") from error
    except (ValueError, RecursionError, FileNotFoundError) as error:
        raise Damaged(error) from error
    raise InputError(f"{name} is in the newer format {header.format}; upgrade ddbias-llm to load it.")


def _fitted(manifest: Manifest, arrays: Arrays, folder: Path | None) -> Fitted:
    """Put a manifest and its arrays together, and raise a ValueError or a KeyError if they do not match."""

    def part(prefix: str) -> Arrays:
        return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}

    own, blocks, probed = part("examples."), part("features."), part("probe.")
    arguments = _arguments(manifest, folder)
    prompt = _prompt(arguments, manifest.guessed_scale)
    rows, width = Rows(manifest.examples.rows, manifest.examples.names), len(prompt.wording.fields)
    if not len(rows) == len(rows.names) == len(own["labels"]) or set(blocks) != set(manifest.features):
        raise Damaged("the examples do not match the arrays")
    if any(len(row) != width for row in rows.texts) or not set(manifest.columns.numeric_fields) <= set(range(width)):
        raise Damaged("the examples do not match the prompt")
    left_out = [kind for kind in FEATURIZERS if kind.__name__ not in manifest.reading.featurizers]
    if any(kind_of(block) in kind.priors for kind in left_out for block in blocks):
        raise Damaged("the features do not match the featurizers")

    traces = Traces(own["lengths"], own["text_digests"]) if "lengths" in own else None
    by_row: dict[str, Any] = {name: own.get(name) for name in ("weights", "group_digests")}
    labelled = own["labels"], own["groups"], own["positions"]
    probed_rows = fixed_rows(width, manifest.columns.numeric_fields)
    fitted = Fitted(
        arguments=arguments,
        prompt=prompt,
        reading=manifest.reading,
        schema=manifest.columns,
        examples=Examples(rows, *labelled, manifest.examples.given, digests=own["digests"], traces=traces, **by_row),
        first=Output(own["first_pass"], {name: blocks[name] for name in manifest.features}),
        narrow=own["narrow"],
        coefficients=part("correction.") | manifest.correction.model_dump(),
        even_noise=manifest.even_noise,
        rounding=manifest.rounding,
        direction=arrays.get("direction"),
        precision=manifest.precision,
        probe=Probe(probed_rows, probed["vectors"], probed.get("values")) if probed else None,
        line=manifest.line,
    )
    # Terms that do not suit the features fail here, and not in the middle of a long run.
    has_classes = isinstance(prompt.scale, Classes)
    fit = fitted.restore(ClassSolver() if has_classes else Solver())
    if not (has_classes and fitted.shows_examples):  # Those terms need the answers of a residual prompt.
        fit.predict(rows.inputs[:, :1], fitted.first.take(np.arange(1)))
    return fitted


def _arguments(manifest: Manifest, folder: Path | None) -> dict[str, Any]:
    """Return the pipeline's arguments. A local model that was moved together with the `folder` is found again."""
    arguments = {name: value for name, value in manifest.parameters if name != "classes" or value is not None}
    if arguments["label_range"]:
        low, high = arguments["label_range"]
        arguments["label_range"] = -math.inf if low is None else low, math.inf if high is None else high
    for name in SOURCES:
        if isinstance(server := arguments[name], _Server):
            arguments[name] = NamedByFit(**dict(server))
    for name, path in manifest.relative_paths.items():
        has_moved = isinstance(arguments[name], str) and not Path(arguments[name]).is_dir()
        if has_moved and folder and (folder / path).is_dir():
            arguments[name] = str((folder / path).resolve())
    return arguments | dict.fromkeys(manifest.unnamed, Source.UNNAMED)


def _prompt(arguments: Mapping[str, Any], guessed_scale: tuple[float, float] | None) -> ResolvedPrompt:
    """Settle the prompt as it was at the fit, where the scale was either stated or guessed."""
    settings = PromptSettings.among(arguments)
    if guessed_scale:
        return GuessedPrompt(*replace(settings, scale=guessed_scale).resolve())
    if not settings.states_range:
        raise Damaged("it has no scale")
    return settings.resolve()
