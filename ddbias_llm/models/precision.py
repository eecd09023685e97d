"""The precision in which earlier work was done, which a model on a CPU takes in place of its default."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

UNRECORDED = "float32"  # Work that records no precision was done when this was the default on every CPU.


class EarlierPrecision(NamedTuple):
    """A saved fit gives way to float32 on a CPU that is slow in its precision. One that is `binding` never does."""

    name: str
    binding: bool = False


_of_the_run: ContextVar[EarlierPrecision | None] = ContextVar("precision of the run", default=None)


@contextmanager
def keeping_precision(name: str | None) -> Iterator[None]:
    """Load models in the precision of an unfinished run, if there is one, since all its rows must be read alike."""
    token = _of_the_run.set(None if name is None else EarlierPrecision(name, binding=True))
    try:
        yield
    finally:
        _of_the_run.reset(token)


def precision_of_the_run() -> EarlierPrecision | None:
    return _of_the_run.get()
