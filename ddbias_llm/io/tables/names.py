"""What a file's name says of its format."""

import bz2
import gzip
import lzma
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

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
