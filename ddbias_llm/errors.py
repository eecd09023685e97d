"""How the package tells its user that something is wrong."""

import warnings
from collections.abc import Collection
from importlib.util import find_spec
from numbers import Integral


class InputError(ValueError):
    """A mistake that the user can mend. The command line prints it without a traceback.

    It is a `ValueError`.

    Examples
    --------
    >>> from ddbias_llm import ServedModel
    >>> ServedModel("http://localhost:8080", retries=-1)
    Traceback (most recent call last):
    ddbias_llm.errors.InputError: retries=-1 must be a whole number of at least 0.
    """


def warn(message: str) -> None:
    """Give the user a warning."""
    warnings.warn(message, UserWarning, stacklevel=2)


def check_count(name: str, value: object, alternative: str = "") -> None:
    """Refuse an argument that is not a whole number of at least 1. The message adds any `alternative`."""
    if not isinstance(value, Integral) or int(value) < 1:
        raise InputError(f"{name}={value!r} must be a whole number of at least 1{alternative}.")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Refuse an argument that is not one of the `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name}={value!r} is not known; choose from {', '.join(map(repr, choices))}.")


def first_line(error: BaseException) -> str:
    """Return what another library's error says, short enough to quote."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


class NeedsFullInstall(InputError, ImportError):
    """The light install lacks a library for what was asked."""


def require(library: str, purpose: str) -> None:
    """Refuse, with the install that has it, if a library that the light install leaves out is missing."""
    if find_spec(library) is None:
        raise NeedsFullInstall(
            f"{purpose} needs the library {library}, which the light install leaves out. For the full one, run "
            "`pip uninstall ddbias-llm-lite`, and then `pip install .` in a clone of ddbias-llm."
        )
