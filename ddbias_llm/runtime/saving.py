"""Store a `Fitted` as JSON and safetensors, in a folder or in bytes, and read it back. No pickle is involved.

The JSON is the manifest, which `Manifest` describes and validates. It names the file of arrays by that file's digest,
so any change to the arrays is noticed. docs/files.md describes the format for users.
"""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import numpy as np
import safetensors.numpy
from filelock import SoftFileLock, Timeout
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, PositiveFloat, PositiveInt, ValidationError

from ddbias_llm.correction.solver import Solver
from ddbias_llm.data.answers import check_range
from ddbias_llm.data.columns import Kind, Schema
from ddbias_llm.data.examples import Examples, Traces
from ddbias_llm.data.files import check_permitted, replacing
from ddbias_llm.data.rows import Rows
from ddbias_llm.data.scores import Conversion
from ddbias_llm.errors import InputError, warn
from ddbias_llm.fitted import (
    ANOTHER_MODEL,
    OF_ONE_MACHINE,
    REVISIONS,
    SOURCES,
    Fitted,
    Format1,
    Method,
    Probe,
    ReadingSettings,
    Source,
    fixed_rows,
    recorded_method,
)
from ddbias_llm.learner import Array, Flags, Output
from ddbias_llm.runtime.migrations import Arrays, migrate
from ddbias_llm.scorers.prompts import GuessedPrompt, PromptSettings, ResolvedPrompt
from ddbias_llm.scorers.served.model import NamedByFit, ServedModel, describe, has_own_key

FORMAT = 4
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
    label_range: Ends | None
    choices: dict[str, float] | None = None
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

    terms: list[tuple[str, str, Literal["Line", "Levels", "Smooth"]]]  # each one's name, block and basis
    link: Literal["Censored", "Probit"]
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
    """All of a `Fitted` that is not arrays."""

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


# From a fit to its manifest and its arrays.


def _encode(fitted: Fitted, folder: Path | None) -> tuple[dict[str, Any], bytes]:
    """Return the manifest as JSON can hold it, and the content of the file of arrays."""
    examples = fitted.examples if fitted.shows_examples else fitted.examples.without_texts()
    arrays = safetensors.numpy.save(_arrays_of(fitted, examples))
    scale = fitted.prompt.scale
    manifest = Manifest.model_validate(
        {
            "format": FORMAT,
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
        }
    )
    return manifest.model_dump(by_alias=True), arrays


def _arrays_of(fitted: Fitted, examples: Examples) -> Arrays:
    of_examples = {
        "labels": examples.labels,
        "groups": examples.groups,
        "positions": examples.positions,
        "digests": examples.digests,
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
            if header.format < FORMAT:
                manifest, arrays = migrate(manifest, arrays)
            return _fitted(Manifest.model_validate(manifest), arrays, folder)
    except ValidationError as error:
        fault = error.errors()[0]
        raise Damaged(f"{'.'.join(map(str, fault['loc'])) or MANIFEST}: {fault['msg']}") from error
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

    traces = Traces(own["lengths"], own["text_digests"]) if "lengths" in own else None
    labelled = own["labels"], own["groups"], own["positions"]
    probed_rows = fixed_rows(width, manifest.columns.numeric_fields)
    fitted = Fitted(
        arguments=arguments,
        prompt=prompt,
        reading=manifest.reading,
        schema=manifest.columns,
        examples=Examples(rows, *labelled, manifest.examples.given, digests=own["digests"], traces=traces),
        first=Output(own["first_pass"], {name: blocks[name] for name in manifest.features}),
        narrow=own["narrow"],
        coefficients=part("correction.") | manifest.correction.model_dump(),
        even_noise=manifest.even_noise,
        rounding=manifest.rounding,
        direction=arrays.get("direction"),
        precision=manifest.precision,
        probe=Probe(probed_rows, probed["vectors"], probed.get("values")) if probed else None,
    )
    # Terms that do not suit the features fail here, and not in the middle of a long run.
    fitted.restore(Solver()).predict(rows.inputs[:, :1], fitted.first.take(np.arange(1)))
    return fitted


def _arguments(manifest: Manifest, folder: Path | None) -> dict[str, Any]:
    arguments = dict(manifest.parameters)
    for name in SOURCES:
        if isinstance(server := arguments[name], _Server):
            arguments[name] = NamedByFit(**dict(server))
    for name, path in manifest.relative_paths.items():
        has_moved = isinstance(arguments[name], str) and not Path(arguments[name]).is_dir()
        if has_moved and folder and (folder / path).is_dir():
            arguments[name] = str((folder / path).resolve())
    return arguments | dict.fromkeys(manifest.unnamed, Source.UNNAMED)


def _prompt(arguments: Mapping[str, Any], guessed_scale: tuple[float, float] | None) -> ResolvedPrompt:
    own = {field.name: arguments[field.name] for field in fields(PromptSettings)}
    if guessed_scale:
        return GuessedPrompt(*PromptSettings(**own | {"scale": guessed_scale}).resolve())
    if not (settings := PromptSettings(**own)).states_range:
        raise Damaged("it has no scale")
    return settings.resolve()


# The same for a pipeline that has no `Fitted`.


@dataclass(frozen=True)
class SavedFit:
    parameters: dict[str, Any]  # of the pipeline's constructor
    method: Method
    schema: Schema
    rounding: float  # how far the first pass and the features may move between runs, relative to their size
    examples: Examples
    first: Output  # their first pass
    narrow: Flags
    direction: Array | None  # that confounded rows gave
    corrector: Mapping[str, Any]  # its state
    precision: str | None  # in which a local model read the examples
    probe: tuple[Array, Array] | None  # the vectors and the values that the model gave the fixed texts
    guessed_scale: tuple[float, float] | None  # where none was stated
    source: Any = None  # the model or embedder that the folder names

    def check_model(self, folder: str | os.PathLike[str], distance: float) -> None:
        """`distance` is how differently the model in hand reads some texts, in units of their rounding."""
        if distance > ANOTHER_MODEL:
            raise InputError(
                f"{folder} was fitted with another model, tokenizer or embedder than this one (it names "
                f"{self.source}). If that has moved, or was changed in memory, as by merging an adapter, supply it as "
                "model= or embedder=. Otherwise fit again."
            )
        elif distance > 1:
            warn(f"The model reads texts a little differently than when {folder} was fitted; if it changed, fit again.")


def _describe(parameters: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The constructor's arguments as JSON, less those of one machine; and which of them have no name."""
    described = {name: value for name, value in parameters.items() if name not in OF_ONE_MACHINE}
    unnamed = []
    for name in SOURCES:
        source = described[name]
        if isinstance(source, ServedModel):
            described[name] = describe(source) | {"own_key": has_own_key(source, name)}
            continue
        if not (source is None or isinstance(source, str | os.PathLike)):
            # An adapted model's name is that of its base.
            source = None if hasattr(source, "peft_config") else getattr(source, "name_or_path", None) or None
            unnamed += [name] * (source is None)
        described[name] = source and (str(Path(source).resolve()) if Path(source).is_dir() else os.fspath(source))
    for name, revision in REVISIONS.items():
        if isinstance(described[name], str) and not Path(described[name]).is_dir():
            with suppress(ValueError):  # a loaded model may have any name
                described[revision] = _commit(described[name], described[revision])
    for name in ("scale", "label_range"):
        described[name] = described[name] if described[name] is None else [float(end) for end in described[name]]
    neighbours = described["neighbours"]
    return described | {
        "seed": int(described["seed"]),
        "max_reply_tokens": described["max_reply_tokens"] and int(described["max_reply_tokens"]),
        "neighbours": neighbours if neighbours == "all" else int(neighbours),
    }, unnamed


def write(folder: Path, fit: SavedFit) -> None:
    """The arrays go under a new name and the manifest is replaced last, so the folder is whole at every moment."""
    check_destination(folder)
    examples, (parameters, unnamed) = fit.examples, _describe(fit.parameters)
    plain = {name: part for name, part in fit.corrector.items() if not isinstance(part, np.ndarray)}
    arrays = {
        **{name: part for name, part in fit.corrector.items() if name not in plain},
        **{f"features.{name}": block for name, block in fit.first.features.items()},
        **({} if fit.direction is None else {"direction": fit.direction}),
        **({} if fit.probe is None else {"probe.vectors": fit.probe[0], "probe.values": fit.probe[1]}),
        **({} if examples.traces is None else examples.traces._asdict()),
        "first_pass": fit.first.values,
        "narrow": fit.narrow,
        "labels": examples.labels,
        "groups": examples.groups,
        "positions": examples.positions,
        "digests": examples.digests,
    }
    data = safetensors.numpy.save({name: np.asarray(array, order="C") for name, array in arrays.items()})
    name = f"arrays-{_digest(data)}.safetensors"
    manifest = {
        "format": FORMAT,
        "method": fit.method.record(),
        "parameters": parameters,
        "unnamed": unnamed,
        "relative_paths": _relative_paths(parameters, folder),
        "guessed_scale": fit.guessed_scale,
        "schema": asdict(fit.schema),
        "rounding": fit.rounding,
        "precision": fit.precision,
        "features": list(fit.first.features),
        "corrector": plain,
        "arrays": name,
        "examples": {"given": examples.given, "names": examples.rows.names, "rows": examples.rows.texts},
    }
    folder.mkdir(parents=True, exist_ok=True)
    files = {name: data, MANIFEST: json.dumps(manifest, indent=1, ensure_ascii=False).encode(errors="backslashreplace")}
    try:
        with SoftFileLock(folder / LOCK, timeout=LOCK_SECONDS):  # each save deletes the arrays of any other
            for file, content in files.items():
                with replacing(folder / file, like=folder / MANIFEST) as draft:
                    draft.write_bytes(content)
            for path in folder.iterdir():
                if ARRAYS.fullmatch(path.name) and path.name != name:
                    path.unlink()
    except Timeout as error:
        raise InputError(f"Another process is saving in {folder}. If none is, delete {folder / LOCK}.") from error


def read(folder: Path, given: Mapping[str, Any]) -> SavedFit:
    """`given` may have a model, a tokenizer and an embedder, in place of those that the folder names."""
    given = {name: value for name, value in given.items() if value is not None}
    with _manifest(folder) as manifest:
        fit, unnamed = _parse(folder, manifest), list(manifest["unnamed"])
    for name in unnamed:
        if name not in given and not (name == "tokenizer" and "model" in given):
            raise InputError(f"This pipeline was fitted with a loaded {name} that has no name; supply it as {name}=.")
    for name, revision in REVISIONS.items():
        if name in given and given[name] != fit.parameters[name]:
            given[revision] = None
    return replace(fit, parameters=fit.parameters | given)


def layout(folder: Path) -> tuple[PromptSettings, bool]:
    """The saved prompt, whose fields a table must have, and whether two of those are swapped."""
    with _manifest(folder) as manifest:
        own = manifest["parameters"]
        return PromptSettings(**{name: own.get(name) for name in asdict(PromptSettings())}), bool(own.get("swap"))


def schema(folder: Path) -> Schema:
    with _manifest(folder) as manifest:
        return _schema(manifest)


@contextmanager
def blaming(folder: Path) -> Iterator[None]:
    """What goes wrong within is put down to damage."""
    try:
        yield
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        TypeError,
        ValueError,
        RecursionError,
        FileNotFoundError,
    ) as error:
        raise InputError(f"The saved pipeline {folder} is damaged ({error}); copy the whole folder again.") from error


@contextmanager
def _manifest(folder: Path) -> Iterator[dict[str, Any]]:
    if not (folder / MANIFEST).is_file():
        raise InputError(f"{folder} is not a saved pipeline: it has no {MANIFEST}.")
    with blaming(folder):
        manifest = json.loads((folder / MANIFEST).read_text(encoding="utf-8-sig"))
        if manifest["format"] <= FORMAT:
            yield manifest
            return
    raise InputError(f"{folder} is in the newer format {manifest['format']}; upgrade ddbias-llm to load it.")


def _parse(folder: Path, manifest: dict[str, Any]) -> SavedFit:
    name = Path(manifest["arrays"]).name
    data = (folder / name).read_bytes()
    if name != f"arrays-{_digest(data)}.safetensors":
        raise ValueError(f"{name} has changed")
    arrays, about, parameters = safetensors.numpy.load(data), manifest["examples"], manifest["parameters"]
    if manifest["format"] == 1:
        _migrate_format_1(manifest, arrays)
    elif manifest["format"] == 2:  # Its coefficients already allow for the weight of no bias.
        manifest["corrector"]["applied"] = 1.0
    if manifest["format"] < 4 and manifest["method"]["number"] > 1:
        own = manifest["corrector"]
        own["terms"] = [(*term, own[f"basis.{number}"]) for number, term in enumerate(own["terms"])]
        arrays["suspect"] = arrays["diagnosis.trust"] < 0.75
    rows = Rows([tuple(row) for row in about["rows"]], about["names"])
    if not all(isinstance(text, str) for row in rows.texts for text in row):
        raise ValueError("an example is no text")
    blocks = {name.removeprefix("features.") for name in arrays if name.startswith("features.")}
    if not len(rows) == len(rows.names) == len(arrays["labels"]) or blocks != set(manifest["features"]):
        raise ValueError("the examples do not match the arrays")
    source = parameters["model"] or parameters["embedder"] or "one without a name"
    for name, path in manifest.get("relative_paths", {}).items():
        if not Path(parameters[name]).is_dir() and (folder / path).is_dir():
            parameters[name] = str((folder / path).resolve())
    for name in ("model", "embedder"):
        if isinstance(own := parameters[name], dict):  # no other argument, or a folder could choose the key's variable
            settings = {key: own[key] for key in ("model", "api", "window")}
            parameters[name] = NamedByFit(own["url"], own_key=bool(own.get("own_key")), **settings)
    traces = Traces(*(arrays[name] for name in Traces._fields)) if "text_digests" in arrays else None
    labelled = arrays["labels"], arrays["groups"], arrays["positions"]
    guessed_scale = manifest.get("guessed_scale")
    return SavedFit(
        parameters,
        recorded_method(manifest["method"]),
        _schema(manifest),
        float(manifest["rounding"]),
        Examples(rows, *labelled, about["given"], None, arrays["digests"], traces),
        Output(arrays["first_pass"], {name: arrays[f"features.{name}"] for name in manifest["features"]}),
        arrays["narrow"],
        arrays.get("direction"),
        arrays | manifest["corrector"],
        _precision(manifest),
        (arrays["probe.vectors"], arrays["probe.values"]) if "probe.vectors" in arrays else None,
        None if guessed_scale is None else check_range("guessed_scale", guessed_scale),
        source["url"] if isinstance(source, dict) else source,
    )


def _precision(manifest: dict[str, Any]) -> str | None:
    precision = manifest.get("precision")
    if not isinstance(precision, str | None):
        raise ValueError("its precision is no name")
    return precision


def _schema(manifest: dict[str, Any]) -> Schema:
    if manifest["format"] == 1:
        return Schema(["0"] * manifest["scored"])
    own = manifest["schema"]
    lists = {name: list(own[name]) for name in ("judges", "numeric_fields", "stock_texts")}
    typed = set(map(type, lists["judges"])) <= {str} and set(map(type, lists["numeric_fields"])) <= {int}
    if not (typed and set(own["covariates"].values()) <= set(get_args(Kind))):
        raise ValueError("its columns are not known")
    stand_ins = [Conversion(*map(float, pair)) for pair in own["stand_ins"]] if manifest["format"] > 2 else []
    return Schema(context=own["context"], covariates=dict(own["covariates"]), stand_ins=stand_ins, **lists)


def _migrate_format_1(manifest: dict[str, Any], arrays: dict[str, Any]) -> None:
    """Its features were one array, with the widths of their views."""
    features, widths = arrays["features"], arrays["views"]
    if len(widths):
        blocks = {"hidden: answer": features[..., : widths[0]], "hidden: text": features[..., widths[0] :]}
    else:
        embedded = manifest["parameters"]["embedder"] or "embedder" in manifest["unnamed"]
        blocks = {"embedding" if embedded else "hidden": features}
    if "guide" in arrays:
        arrays["direction"] = arrays["guide"]
        blocks["confounded"] = features @ arrays["guide"][..., None]
    manifest |= {"method": Format1().record(), "features": list(blocks), "corrector": {}}
    arrays["digests"] = Rows.of_texts(manifest["examples"]["rows"]).text_digests
    arrays |= {f"features.{name}": block for name, block in blocks.items()}


def _commit(name: str, revision: str | None) -> str | None:
    """The commit of a Hub model that was loaded, which is the name of its folder in the Hub's cache."""
    from huggingface_hub import try_to_load_from_cache

    for file in ("adapter_config.json", "config.json"):
        if isinstance(path := try_to_load_from_cache(name, file, revision=revision), str):
            return Path(path).parent.name
    return revision


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
