"""Writing files so that a failure loses nothing."""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ddbias_llm.errors import InputError


def check_output(output: Path | None, inputs: Sequence[Path | None]) -> None:
    """Refuse, before any long work, a place that cannot or must not be written."""
    if sum(str(path) == "-" for path in inputs) > 1:
        raise InputError("Standard input (-) can stand for only one of the files.")
    if output is None or str(output) == "-":
        return
    if output.exists() and any(path and path.exists() and output.samefile(path) for path in inputs):
        raise InputError(f"The output {output} is also an input, and would be overwritten; choose another name.")
    if output.is_dir() and not (output.suffix == ".dataset" and (output / "state.json").exists()):
        raise InputError(f"The output {output} is a folder; name a file.")
    if not output.parent.is_dir():
        raise InputError(f"The output's folder {output.parent} does not exist.")


def is_stream(path: Path) -> bool:
    """A pipe or a device."""
    return path.exists() and not (path.is_file() or path.is_dir())


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft that takes the place of `path` only once it is whole."""
    if is_stream(path):
        yield path
        return
    path = path.resolve()
    draft = path.with_name(f".{os.getpid()}.{path.name}")
    try:
        yield draft
        if draft.is_dir() and path.is_dir():  # a folder cannot replace another in one step
            earlier = path.rename(draft.with_suffix(".earlier"))
            draft.rename(path)
            shutil.rmtree(earlier)
        else:
            draft.replace(path)
    finally:
        _remove(draft)


def remove_drafts(path: Path) -> None:
    """Those that killed runs have left."""
    path = path.resolve()
    for sibling in path.parent.iterdir():
        if re.fullmatch(rf"\.\d+\.{re.escape(path.name)}", sibling.name):
            _remove(sibling)


def _remove(path: Path) -> None:
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
