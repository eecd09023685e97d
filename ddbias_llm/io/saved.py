"""A fitted pipeline as a folder of JSON and safetensors. docs/saving.md describes the format."""

import hashlib
import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import try_to_load_from_cache
from safetensors.numpy import load, save

from ddbias_llm.data.examples import Examples
from ddbias_llm.errors import InputError
from ddbias_llm.io.files import replacing
from ddbias_llm.models.served.model import ServedModel, describe, from_description
from ddbias_llm.predictor import Predictor

FORMAT = 1
MANIFEST = "pipeline.json"
OF_ONE_MACHINE = ("device", "device_map", "dtype", "batch_size")

_ARRAYS = re.compile(r"arrays-([0-9a-f]{16})\.safetensors")


@dataclass(frozen=True)
class Saved:
    parameters: dict[str, Any]  # of the constructor; a model or embedder without a name is None
    unnamed: list[str]  # which of those must therefore be supplied
    scored: bool
    rounding: float
    examples: Examples
    arrays: dict[str, Any]

    def parameters_with(self, given: dict[str, Any]) -> dict[str, Any]:
        given = {name: value for name, value in given.items() if value is not None}
        for name in self.unnamed:
            if name not in given and not (name == "tokenizer" and "model" in given):
                raise InputError(
                    f"This pipeline was fitted with a loaded {name} that has no name; supply it as {name}=."
                )
        moved = "model" in given and given["model"] != self.parameters["model"]
        return self.parameters | given | ({"revision": None} if moved else {})


def _describe(parameters: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The constructor's arguments as JSON, less those of one machine; and which of them have no name."""
    described = {name: value for name, value in parameters.items() if name not in OF_ONE_MACHINE}
    unnamed = []
    for name in ("model", "tokenizer", "embedder"):
        source = described[name]
        if isinstance(source, ServedModel):
            described[name] = describe(source)
            continue
        if not (source is None or isinstance(source, str | os.PathLike)):
            # An adapted model's name is that of its base.
            source = None if hasattr(source, "peft_config") else getattr(source, "name_or_path", None) or None
            unnamed += [name] * (source is None)
        described[name] = source and (str(Path(source).resolve()) if Path(source).is_dir() else os.fspath(source))
    if isinstance(described["model"], str) and not Path(described["model"]).is_dir():
        with suppress(ValueError):  # a loaded model may have any name
            described["revision"] = _commit(described["model"], described["revision"])
    for name in ("scale", "label_range"):
        described[name] = described[name] if described[name] is None else [float(end) for end in described[name]]
    neighbours = described["neighbours"]
    return described | {
        "seed": int(described["seed"]),
        "neighbours": neighbours if neighbours == "all" else int(neighbours),
    }, unnamed


def check_destination(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file; a pipeline is saved as a folder.")
    others = [path for path in folder.glob("[!.]*") if not _ARRAYS.fullmatch(path.name)]
    if others and not (folder / MANIFEST).exists():
        raise InputError(f"{folder} holds other files, such as {others[0].name}; choose a new or empty folder.")


def write(folder: Path, predictor: Predictor, arguments: dict[str, Any]) -> None:
    """The arrays go under a new name and the manifest is replaced last, so the folder is whole at every moment."""
    check_destination(folder)
    assert predictor.core is not None
    examples, (parameters, unnamed) = predictor.examples, _describe(arguments)
    arrays = {
        **predictor.core.state(),
        "labels": examples.labels,
        "groups": examples.groups,
        "positions": examples.positions,
    }
    data = save(
        {name: np.ascontiguousarray(array) for name, array in {**arrays, **_probe(predictor, examples)}.items()}
    )
    name = f"arrays-{_digest(data)}.safetensors"
    manifest = {
        "format": FORMAT,
        "parameters": parameters,
        "unnamed": unnamed,
        "scored": predictor.reader.scored,
        "rounding": predictor.reader.rounding,
        "arrays": name,
        "examples": {"given": examples.given, "names": examples.names, "rows": examples.rows},
    }
    folder.mkdir(parents=True, exist_ok=True)
    for file, content in ((name, data), (MANIFEST, json.dumps(manifest, indent=1, ensure_ascii=False).encode())):
        with replacing(folder / file) as draft:
            draft.write_bytes(content)
    for path in folder.iterdir():
        if _ARRAYS.fullmatch(path.name) and path.name != name:
            path.unlink()


def read(folder: Path) -> Saved:
    if not (folder / MANIFEST).is_file():
        raise InputError(f"{folder} is not a saved pipeline: it has no {MANIFEST}.")
    try:
        manifest = json.loads((folder / MANIFEST).read_text(encoding="utf-8-sig"))
        if manifest["format"] <= FORMAT:
            return _parse(folder, manifest)
    except (KeyError, TypeError, ValueError, FileNotFoundError) as error:
        raise InputError(f"The saved pipeline {folder} is damaged ({error}); copy the whole folder again.") from error
    raise InputError(f"{folder} is in the newer format {manifest['format']}; upgrade ddbias-llm to load it.")


def check_same_model(saved: Saved, predictor: Predictor, folder: Path) -> None:
    """A name says little about weights, so the model has to read the first clean example as it did."""
    tolerance = max(saved.rounding, predictor.reader.rounding)
    for name, value in _probe(predictor, saved.examples).items():
        before = saved.arrays[name]
        size = np.ptp(predictor.label_range) if name == "probe.value" else np.linalg.norm(before)
        if value.shape != before.shape or np.linalg.norm(value - before) > tolerance * size:
            named = saved.parameters["model"] or saved.parameters["embedder"] or "one without a name"
            raise InputError(
                f"{folder} was fitted with another model, tokenizer or embedder than this one (it was {named}); "
                "load it with that, or fit again."
            )


def _parse(folder: Path, manifest: dict[str, Any]) -> Saved:
    name = Path(manifest["arrays"]).name
    data = (folder / name).read_bytes()
    if name != f"arrays-{_digest(data)}.safetensors":
        raise ValueError(f"{name} has changed")
    arrays, about = load(data), manifest["examples"]
    rows = [tuple(row) for row in about["rows"]]
    if not len(rows) == len(about["names"]) == len(arrays["labels"]):
        raise ValueError("the examples do not match the arrays")
    examples = Examples(rows, arrays["labels"], arrays["groups"], about["names"], arrays["positions"], about["given"])
    parameters = manifest["parameters"]
    parameters |= {name: from_description(value) for name, value in parameters.items() if isinstance(value, dict)}
    return Saved(parameters, manifest["unnamed"], manifest["scored"], manifest["rounding"], examples, arrays)


def _probe(predictor: Predictor, examples: Examples) -> dict[str, Any]:
    output = predictor.probe(examples.rows[0])
    return {"probe.value": output.values, "probe.features": output.features}


def _commit(name: str, revision: str | None) -> str | None:
    """The commit of a Hub model that was loaded, which is the name of its folder in the Hub's cache."""
    for file in ("adapter_config.json", "config.json"):
        if isinstance(path := try_to_load_from_cache(name, file, revision=revision), str):
            return Path(path).parent.name
    return revision


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
