"""Writing files so that a failure loses nothing."""

import os
import re
import shutil
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from ddbias_llm.errors import InputError

# What a saved fit, a model, a dataset or a folder of Parquet files is made of.
_OF_A_FOLDER = (".json", ".safetensors", ".bin", ".arrow", ".parquet", ".pq")
_PROCESSES = Path("/proc")  # Linux lists its running threads here.
_IDLE_SECONDS = 600  # Elsewhere, a draft that has not changed for so long is taken to be abandoned.


def check_output(output: Path | None, inputs: Sequence[Path | None]) -> None:
    """Refuse, before any long work, a place that cannot or must not be written. Clear it of killed runs' drafts."""
    if sum(str(path) == "-" for path in inputs) > 1:
        raise InputError("Standard input (-) can stand for only one of the files.")
    if output is None or str(output) == "-":
        return
    if output.exists() and any(path and path.exists() and output.samefile(path) for path in inputs):
        raise InputError(f"The output {output} is also an input, and would be overwritten; choose another name.")
    for folder in (path for path in inputs if path and path.is_dir() and path.resolve() in output.resolve().parents):
        if output.exists() and output.suffix in _OF_A_FOLDER:
            raise InputError(f"The output {output} is a part of the input {folder}; choose another name.")
    if output.suffix == ".dataset" and output.is_file():
        raise InputError(f"The output {output} is a file, and a dataset is a folder; choose another name.")
    if output.is_dir() and not (output.suffix == ".dataset" and (output / "state.json").exists()):
        raise InputError(f"The output {output} is a folder; name a file.")
    if not output.parent.is_dir():
        raise InputError(f"The output's folder {output.parent} does not exist.")
    if not is_stream(output):
        check_permitted(output)
        with suppress(OSError):  # Another user's draft, say, is no reason to stop.
            for draft in filter(_is_abandoned, _drafts(output)):
                _remove(draft)


def check_permitted(path: Path) -> None:
    """A draft goes beside the file, so its folder must be writable too. One that is marked read-only is left alone."""
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
        raise InputError(f"{path} is not writable: nothing may be created in {folder}.")
    if path.exists() and not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK)):
        raise InputError(f"{path} is not writable: it is read-only. Choose another name, or change its mode.")


def is_stream(path: Path) -> bool:
    """A pipe or a device."""
    return path.exists() and not (path.is_file() or path.is_dir())


@contextmanager
def replacing(path: Path, like: Path | None = None) -> Iterator[Path]:
    """A draft that takes the place of `path` once it is whole, with the mode of that or of the file it is `like`."""
    if is_stream(path):
        yield path
        return
    target = path.resolve()
    draft, earlier = target.with_name(f".{threading.get_native_id()}.{target.name}"), like or target
    try:
        if earlier.is_file():
            draft.touch(0o600)  # so that it is never more open than what it replaces
        yield draft
        if earlier.exists():
            shutil.copymode(earlier, draft)
        _put_in_place(draft, target)
    except OSError as error:
        if error.errno and str(error.filename or draft).startswith(str(draft)):  # a name that the user never gave
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        with suppress(OSError):
            _remove(draft)


def _put_in_place(draft: Path, path: Path) -> None:
    if draft.is_dir() and path.is_dir():  # a folder cannot replace another in one step
        earlier = path.rename(draft.with_suffix(".earlier"))
        draft.rename(path)
        shutil.rmtree(earlier)
    else:
        draft.replace(path)


def remove_drafts(path: Path) -> None:
    """Those that killed runs have left."""
    for draft in _drafts(path):
        _remove(draft)


def _drafts(path: Path) -> list[Path]:
    path = path.resolve()
    name = re.compile(rf"\.\d+\.{re.escape(path.name)}")
    return [sibling for sibling in path.parent.iterdir() if name.fullmatch(sibling.name)]


def _is_abandoned(draft: Path) -> bool:
    """Say whether the thread that a draft is named after has ended."""
    if (_PROCESSES / "thread-self").exists():
        return not (_PROCESSES / draft.name.split(".")[1]).exists()
    return time.time() - draft.stat().st_mtime > _IDLE_SECONDS


def _remove(path: Path) -> None:
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
