"""A fitted pipeline as a folder of JSON and safetensors. docs/files.md describes the format."""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, get_args

import numpy as np
from filelock import SoftFileLock, Timeout
from safetensors.numpy import load, save

from ddbias_llm.data.answers import check_range
from ddbias_llm.data.columns import Kind, Schema
from ddbias_llm.data.examples import Examples, Traces
from ddbias_llm.data.files import check_permitted, replacing
from ddbias_llm.data.rows import Rows
from ddbias_llm.data.scores import Conversion
from ddbias_llm.errors import InputError, warn
from ddbias_llm.fitted import Format1, Method, recorded_method
from ddbias_llm.learner import Array, Flags, Output
from ddbias_llm.scorers.prompts import PromptSettings
from ddbias_llm.scorers.served.model import NamedByFit, ServedModel, describe, has_own_key

FORMAT = 4
MANIFEST = "pipeline.json"
OF_ONE_MACHINE = ("device", "device_map", "dtype", "batch_size")
ANOTHER_MODEL = 3
SOURCES = ("model", "tokenizer", "embedder")
REVISIONS = {"model": "revision", "embedder": "embedder_revision"}
LOCK, LOCK_SECONDS = ".saving", 30

_ARRAYS = re.compile(r"arrays-([0-9a-f]{16})\.safetensors")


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


def _relative_paths(parameters: Mapping[str, Any], folder: Path) -> dict[str, str]:
    """Return the way from the fit to each local folder that it names, which still holds if they are moved together."""
    paths = {}
    for name in SOURCES:
        if isinstance(source := parameters[name], str) and Path(source).is_dir():
            with suppress(ValueError):  # On Windows no such way leads to another drive.
                paths[name] = Path(os.path.relpath(source, folder.resolve())).as_posix()
    return paths


def check_destination(folder: Path) -> None:
    folder = folder.expanduser()
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file; a pipeline is saved as a folder.")
    others = [path for path in folder.glob("[!.]*") if not _ARRAYS.fullmatch(path.name)]
    if others and not _is_a_fit(folder):
        raise InputError(f"{folder} holds other files, such as {others[0].name}; choose a new or empty folder.")
    check_permitted(folder / MANIFEST)


def _is_a_fit(folder: Path) -> bool:
    """Perhaps a damaged one. Other tools have a file of the manifest's name too."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        text = (folder / MANIFEST).read_bytes()
        return any(_ARRAYS.fullmatch(path.name) for path in folder.iterdir()) or "rounding" in json.loads(text)
    return False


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
    data = save({name: np.asarray(array, order="C") for name, array in arrays.items()})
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
                if _ARRAYS.fullmatch(path.name) and path.name != name:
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
    arrays, about, parameters = load(data), manifest["examples"], manifest["parameters"]
    if manifest["format"] == 1:
        _migrate_format_1(manifest, arrays)
    elif manifest["format"] == 2:  # Its coefficients already allow for the weight of no bias.
        manifest["corrector"]["applied"] = 1.0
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
