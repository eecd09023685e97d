"""From a file's bytes to its lines. It is UTF-8, or in the encoding that was named."""

import bz2
import gzip
import lzma
import sys
import zlib
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from io import TextIOWrapper
from pathlib import Path
from typing import Any

from ddbias_llm.data.tables.table import MAX_WHOLE_BYTES, too_large
from ddbias_llm.errors import InputError, first_line

# What a file's name says of its format.

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

WORKBOOKS, PARQUET, JSON, DATASET = (".xlsx", ".xlsm"), (".parquet", ".pq"), (".jsonl", ".ndjson", ".json"), ".dataset"
BINARY = (*WORKBOOKS, *PARQUET, DATASET)
UNREAD = (".xls", ".xlsb", ".ods", ".numbers", ".zip", ".7z", ".rar", ".tar", ".tgz", ".lz4")
# Each wraps a binary file, to read or to write it. A gzip file gets no time or name, so that runs give equal bytes.
PACKINGS: dict[str, Callable[..., Any]] = {
    ".gz": lambda file, mode: gzip.GzipFile("", mode, compresslevel=6, fileobj=file, mtime=0),
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": zstd.open,
}
UNPACKING_ERRORS = (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError)


def packing_of(path: Path) -> str:
    return path.suffix.lower() if path.suffix.lower() in PACKINGS else ""


def format_of(path: Path) -> str:
    """
    >>> format_of(Path("a.CSV.gz")), format_of(Path("a.gz"))
    ('.csv', '')
    """
    return (Path(path.stem) if packing_of(path) else path).suffix.lower()


def packed(file: Any, path: Path, mode: str) -> Any:
    """The binary `file`, behind the packing that `path` names."""
    return PACKINGS[packing](file, mode) if (packing := packing_of(path)) else file


MAX_LINE_CHARACTERS = 100_000_000
BYTE_ORDER_MARK = "\N{BYTE ORDER MARK}"

_PADDING = "\0\x1a"  # what old programs, and copies of whole blocks, leave at a file's end
# Only to explain why a file could not be read.
_SIGNATURES = {
    b"PAR1": "a Parquet file; give it as a file whose name ends in .parquet",
    b"PK\3\4": "a workbook or a zip archive; unpack it, or give it as a file whose name ends in .xlsx",
    b"\xd0\xcf\x11\xe0": "an old or protected workbook; save it as .xlsx or .csv",
    b"\x1f\x8b": "packed with gzip; unpack it, or end its name in .gz",
    b"BZh": "packed with bzip2; unpack it, or end its name in .bz2",
    b"\xfd7zXZ": "packed with xz; unpack it, or end its name in .xz",
    b"\x28\xb5\x2f\xfd": "packed with zstd; unpack it, or end its name in .zst",
    b"ARROW1": "a Feather file; save it as .parquet",
    b"SQLite format": "a database; export the table as .csv",
}


@dataclass(frozen=True)
class TextFile:
    path: Path  # what messages call it
    stored: Path
    encoding: str = "utf-8"

    def preferring_utf8(self) -> "TextFile":
        """Return the file as UTF-8 if all of it is that. One encoding may be named for files that differ.

        Other encodings read UTF-8 without an error, as other letters, while their own text is not valid UTF-8.
        """
        if self.encoding == "utf-8":
            return self
        as_utf8, is_ascii = replace(self, encoding="utf-8"), True
        try:
            for line in as_utf8.lines():
                if "\0" in line:  # as in UTF-16
                    return self
                is_ascii &= line.isascii()
        except InputError:
            return self
        # An encoding such as ISO-2022-JP spells all its letters in ASCII.
        spells_in_ascii = is_ascii and b"ab".decode(self.encoding, "ignore") == "ab"
        return self if spells_in_ascii and not self._has_utf8_mark() else as_utf8

    def lines(self) -> Iterator[str]:
        with self._opened() as file:
            for number, line in enumerate(iter(partial(file.readline, MAX_LINE_CHARACTERS + 1), ""), 1):
                if len(line) > MAX_LINE_CHARACTERS:
                    raise InputError(f"{self.path}, line {number}: the limit is {MAX_LINE_CHARACTERS:,} characters.")
                yield line.rstrip(_PADDING) if number > 1 else self._start(line)

    def opening(self) -> str:
        with self._opened() as file:
            return self._start(file.read(4096)).lstrip()

    def whole(self) -> str:
        if self.stored.stat().st_size <= MAX_WHOLE_BYTES:
            with self._opened() as file:
                if len(text := file.read(MAX_WHOLE_BYTES + 1)) <= MAX_WHOLE_BYTES:
                    return self._start(text)
        raise too_large(self.path)

    def real_format(self) -> str | None:
        """If its first bytes show it to be something else than text in this encoding."""
        with self.stored.open("rb") as file:
            start = file.read(16)
        kinds = (kind for signature, kind in _SIGNATURES.items() if start.startswith(signature))
        return next((kind for kind in kinds if not kind.endswith(f" {self.path.suffix.lower()}")), None)

    def _has_utf8_mark(self) -> bool:
        with self.stored.open("rb") as stored:
            return packed(stored, self.path, "rb").read(len(BOM_UTF8)) == BOM_UTF8

    def _start(self, text: str) -> str:
        if "\0" in text[:4]:
            raise InputError(
                f"{self.path} is not {self.encoding} text. If it is UTF-16, pass --encoding utf-16-le or utf-16-be."
            )
        return text.removeprefix(BYTE_ORDER_MARK).rstrip(_PADDING)

    @contextmanager
    def _opened(self) -> Iterator[TextIOWrapper]:
        with self.stored.open("rb") as stored:
            try:
                with TextIOWrapper(packed(stored, self.path, "rb"), self.encoding, newline="") as file:
                    yield file
            except UnicodeError as error:
                raise InputError(
                    f"{self.path} is not {self.encoding} text. Save it as UTF-8, or name its encoding, such as "
                    "--encoding cp1252 or --encoding utf-16."
                ) from error
            except UNPACKING_ERRORS as error:
                fault = "is cut short or damaged" if packing_of(self.path) else "cannot be read"
                raise InputError(f"{self.path} {fault}: {first_line(error)}") from error
