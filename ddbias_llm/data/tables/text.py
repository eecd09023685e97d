"""What a file's name says of its format, and how its bytes become text.

Tables and the importers' logs all go through `decode`. Nothing is guessed from a file's contents.
"""

import bz2
import codecs
import gzip
import lzma
import sys
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from io import IncrementalNewlineDecoder, StringIO
from pathlib import Path
from typing import Any, BinaryIO

import webencodings

from ddbias_llm.data.tables.table import MAX_WHOLE_BYTES, too_large
from ddbias_llm.errors import InputError, first_line

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

WORKBOOKS = (".xlsx", ".xlsm")
PARQUET = (".parquet", ".pq")
JSON = (".jsonl", ".ndjson", ".json")
DATASET = ".dataset"
BINARY = (*WORKBOOKS, *PARQUET, DATASET)
UNSUPPORTED = (".xls", ".xlsb", ".ods", ".numbers", ".zip", ".7z", ".rar", ".tar", ".tgz", ".lz4")
TABLES = (".csv", ".tsv", *JSON, *BINARY, *UNSUPPORTED)  # that are read in a folder; the last are refused, with advice

MAX_LINE_CHARACTERS = 100_000_000
BYTE_ORDER_MARK = "\N{BYTE ORDER MARK}"
CHUNK_BYTES = 1 << 16

# Each wraps a binary file, to read or to write it. A gzip file gets no time or name, so that runs give equal bytes.
_COMPRESSORS: dict[str, Callable[..., Any]] = {
    ".gz": lambda file, mode: gzip.GzipFile("", mode, compresslevel=6, fileobj=file, mtime=0),
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": zstd.open,
}
_READ_ERRORS = (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError)
_PADDING = "\0\x1a"  # Old programs, and copies of whole blocks, leave these at a file's end.

# The first bytes of other formats. They serve only to explain why a file could not be read.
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


def format_of(path: Path) -> str:
    """Return the suffix that names a file's format, in lower case.

    >>> format_of(Path("a.CSV.gz")), format_of(Path("a.gz"))
    ('.csv', '')
    """
    return (Path(path.stem) if compression_of(path) else path).suffix.lower()


def compression_of(path: Path) -> str:
    """Return the suffix that names a file's compression, or "" if it has none."""
    suffix = path.suffix.lower()
    return suffix if suffix in _COMPRESSORS else ""


def with_compression(file: BinaryIO, path: Path, mode: str) -> BinaryIO:
    """Wrap a binary file in the compression that `path` names."""
    compression = compression_of(path)
    return _COMPRESSORS[compression](file, mode) if compression else file


def decode(file: BinaryIO, encoding: str = "utf-8") -> Iterator[str]:
    """Yield a file's text in chunks, none of which ends between a carriage return and its line feed.

    The decoder is that of the WHATWG Encoding Standard, as in browsers. A byte order mark of UTF-8 or UTF-16 states
    the file's encoding, and any other file is in `encoding`. Bytes that are invalid there raise a `UnicodeError`.
    """
    named = webencodings.Encoding(encoding, codecs.lookup(encoding))
    decoder = IncrementalNewlineDecoder(webencodings.IncrementalDecoder(named, errors="strict"), translate=False)
    while chunk := file.read(CHUNK_BYTES):
        yield decoder.decode(chunk)
    yield decoder.decode(b"", final=True)


def check_encoding(encoding: str) -> None:
    """Refuse a name that is unknown, or that of a codec which gives no text, such as base64."""
    try:
        b"a".decode(encoding, "ignore")
    except (LookupError, ValueError) as error:
        raise InputError(f"--encoding {encoding} is not a known text encoding.") from error


@dataclass(frozen=True)
class TextFile:
    """A text file, perhaps compressed. Each method reads it again from its start."""

    path: Path  # Messages call it by this name.
    stored: Path  # Its bytes are here, which is a temporary copy if they came through a pipe.
    encoding: str = "utf-8"

    def lines(self) -> Iterator[str]:
        """Yield the lines, each with its own line ending."""
        line, number = "", 1
        for chunk in self._chunks():
            for piece in StringIO(chunk, newline=""):
                line += piece
                if len(line) > MAX_LINE_CHARACTERS:
                    raise InputError(f"{self.path}, line {number}: the limit is {MAX_LINE_CHARACTERS:,} characters.")
                if piece[-1] in "\r\n":
                    yield line
                    line = ""
                    number += 1
        if line:
            yield line.rstrip(_PADDING)

    def opening(self) -> str:
        """Return the start of the text, without its leading white space."""
        return next(self._chunks()).lstrip()

    def whole(self) -> str:
        """Return all of the text, unless it is too large to be held in memory."""
        if self.stored.stat().st_size > MAX_WHOLE_BYTES:
            raise too_large(self.path)
        chunks, size = [], 0
        for chunk in self._chunks():
            chunks.append(chunk)
            size += len(chunk)
            if size > MAX_WHOLE_BYTES:  # A compressed file's own size does not show this.
                raise too_large(self.path)
        return "".join(chunks).rstrip(_PADDING)

    def other_format(self) -> str | None:
        """Describe what the file is, if its first bytes show another format than its name does."""
        with self.stored.open("rb") as file:
            start = file.read(max(map(len, _SIGNATURES)))
        for signature, description in _SIGNATURES.items():
            if start.startswith(signature) and not description.endswith(f" {self.path.suffix.lower()}"):
                return description
        return None

    def _chunks(self) -> Iterator[str]:
        with self.stored.open("rb") as stored:
            try:
                for index, chunk in enumerate(decode(with_compression(stored, self.path, "rb"), self.encoding)):
                    if index == 0 and "\0" in chunk[:4]:  # No table starts so, and a missing column would mislead.
                        raise InputError(
                            f"{self.path} is not {self.encoding} text. If it is UTF-16, pass --encoding utf-16-le or "
                            "utf-16-be; if it is UTF-32, save it as UTF-8."
                        )
                    yield chunk
            except UnicodeError as error:
                raise InputError(
                    f"{self.path} is not {self.encoding} text. Save it as UTF-8, or name its encoding, such as "
                    "--encoding cp1252 or utf-16-le. Where files differ, use --input-encoding and --clean-encoding."
                ) from error
            except _READ_ERRORS as error:
                fault = "is cut short or damaged" if compression_of(self.path) else "cannot be read"
                raise InputError(f"{self.path} {fault}: {first_line(error)}") from error
