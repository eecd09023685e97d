"""Finding the files that a glob pattern names, and writing files so that a failure loses nothing.

An output is written to a draft, a hidden file beside it that is named after the writing thread, and then renamed.
"""

import glob
import os
import re
import shutil
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path

from ddbias_llm.errors import InputError

# A saved fit, a model, a dataset or a folder of Parquet files is made of such files.
_FOLDER_PARTS = (".json", ".safetensors", ".bin", ".arrow", ".parquet", ".pq")
_NOT_OF_TEXT_TABLES = (".safetensors", ".bin", ".arrow", ".parquet", ".pq")  # Beside these, no other table is read.
_NO_TABLES = ("", ".html", ".partial", ".replies")  # of outputs that a folder of tables passes over
_WILDCARD = re.compile(r"[*?]|\[.+\]")
_PROCESSES = Path("/proc")  # Linux lists its running threads here.
_IDLE_SECONDS = 600  # Elsewhere, a draft that has not changed for so long is taken to be abandoned.


def is_pattern(path: Path) -> bool:
    """Say whether a path is a glob pattern. One that names a file or a folder as it stands is none."""
    return bool(_WILDCARD.search(str(path))) and not os.path.lexists(path)


def root_of(path: Path) -> Path:
    """Return the folder below which all the files of a file, a folder or a pattern lie."""
    return next(folder for folder in (path, *path.parents, Path()) if folder.is_dir())


def matches(pattern: Path) -> list[Path]:
    """Return what a pattern matches, sorted. As in a shell, * passes over hidden names, and ** reaches any depth."""
    root = root_of(pattern)
    found = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    return sorted({root / name for name in found})


def _would_match(path: Path, pattern: Path) -> bool:
    """Say whether a pattern would match a file, which need not exist."""

    def fits(names: Sequence[str], parts: Sequence[str]) -> bool:
        if not (names and parts):
            return not (names or parts)
        if parts[0] == "**":
            return fits(names, parts[1:]) or fits(names[1:], parts) or len(parts) == 1
        return fnmatch(names[0], parts[0]) and fits(names[1:], parts[1:])

    root, path = root_of(pattern), path.resolve()
    is_below = path.is_relative_to(root.resolve())
    return is_below and fits(path.relative_to(root.resolve()).parts, pattern.relative_to(root).parts)


def check_output(output: Path | None, inputs: Sequence[Path | None]) -> None:
    """Refuse, before any long work, an output that cannot or must not be written. Delete killed runs' drafts of it."""
    if sum(str(path) == "-" for path in inputs) > 1:
        raise InputError("Standard input (-) can stand for only one of the files.")
    if output is None or str(output) == "-":
        return
    check_is_no_input(output, inputs)
    if output.suffix == ".dataset" and output.is_file():
        raise InputError(f"The output {output} is a file, and a dataset is a folder; choose another name.")
    if output.is_dir() and not (output.suffix == ".dataset" and (output / "state.json").exists()):
        raise InputError(f"The output {output} is a folder; name a file.")
    if not output.parent.is_dir():
        raise InputError(f"The output's folder {output.parent} does not exist.")
    if not is_stream(output):
        check_permitted(output)
        with suppress(OSError):  # Another user's draft, say, is no reason to stop.
            for draft in filter(_is_abandoned, _drafts_of(output)):
                _remove(draft)


def check_is_no_input(output: Path, inputs: Sequence[Path | None]) -> None:
    """Refuse an output that would replace an input, or be read as a part of it the next time."""
    for given in filter(None, inputs):
        files = matches(given) if is_pattern(given) else [given]
        if output.exists() and any(output.samefile(file) for file in files if file.exists()):
            raise InputError(f"The output {output} is also an input, and would be overwritten; choose another name.")
        if _would_match(output, given) if is_pattern(given) else _is_part_of(output, given):
            raise InputError(f"The output {output} is a part of the input {given}; choose another name.")


def _is_part_of(file: Path, folder: Path) -> bool:
    """Say whether a file lies in a folder, and is of a kind that reading the folder takes or would take."""
    if not folder.is_dir() or folder.resolve() not in file.resolve().parents:
        return False
    if file.suffix in _FOLDER_PARTS and file.exists():
        return True
    kinds = {inner.suffix.lower() for inner in folder.glob("[!._]*") if inner.is_file()}
    if not kinds.isdisjoint(_NOT_OF_TEXT_TABLES):
        return file.suffix.lower() in kinds & {".parquet", ".pq"}
    return file.resolve().parent == folder.resolve() and file.suffix.lower() not in _NO_TABLES


def check_permitted(path: Path) -> None:
    """Refuse a file that is read-only, or whose folder cannot take a draft."""
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
        raise InputError(f"{path} is not writable: nothing may be created in {folder}.")
    if path.exists() and not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK)):
        raise InputError(f"{path} is not writable: it is read-only. Choose another name, or change its mode.")


def is_stream(path: Path) -> bool:
    """Say whether a path is a pipe or a device."""
    return path.exists() and not (path.is_file() or path.is_dir())


@contextmanager
def replacing(path: Path, like: Path | None = None) -> Iterator[Path]:
    """Yield a draft to write, which takes the place of `path` if the block ends without an error.

    It gets the permissions of the file that it replaces, or of the file `like`. A pipe or a device is written directly.
    """
    if is_stream(path):
        yield path
        return
    target = path.resolve()
    draft = target.with_name(f".{threading.get_native_id()}.{target.name}")
    earlier = like or target
    try:
        if earlier.is_file():
            draft.touch(0o600)  # The draft must never be more open than the file that it replaces.
        yield draft
        if earlier.exists():
            shutil.copymode(earlier, draft)
        _put_in_place(draft, target)
    except OSError as error:
        if error.errno and str(error.filename or draft).startswith(str(draft)):  # The user never gave that name.
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        with suppress(OSError):
            _remove(draft)


def _put_in_place(draft: Path, path: Path) -> None:
    if draft.is_dir() and path.is_dir():  # A folder cannot replace another in one step.
        earlier = path.rename(draft.with_suffix(".earlier"))
        draft.rename(path)
        shutil.rmtree(earlier)
    else:
        draft.replace(path)


def remove_drafts(path: Path) -> None:
    """Delete the drafts of `path` that killed runs left behind."""
    for draft in _drafts_of(path):
        _remove(draft)


def _drafts_of(path: Path) -> list[Path]:
    path = path.resolve()
    name = re.compile(rf"\.\d+\.{re.escape(path.name)}")
    return [sibling for sibling in path.parent.iterdir() if name.fullmatch(sibling.name)]


def _is_abandoned(draft: Path) -> bool:
    """Say whether the thread that a draft is named after has ended."""
    if (_PROCESSES / "thread-self").exists():
        return not (_PROCESSES / draft.name.split(".")[1]).exists()
    return time.time() - draft.stat().st_mtime > _IDLE_SECONDS


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
