"""How every command meets its user: warnings as plain lines, and a mistake as one message with exit status 2."""

import os
import sys
import warnings
from functools import cache, partial
from typing import Any

import typer

from ddbias_llm.errors import InputError


def new_app(**options: Any) -> typer.Typer:
    return typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None, **options)


def run(app: typer.Typer) -> None:
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    with warnings.catch_warnings():
        show = cache(partial(print, file=sys.stderr))  # each line once, though a long run predicts many times
        warnings.showwarning = lambda message, *_, **__: show(f"Warning: {message}")
        try:
            app()
        except (InputError, OSError) as error:
            named = isinstance(error, OSError) and error.filename
            print(f"Error: {error.filename}: {error.strerror}." if named else f"Error: {error}", file=sys.stderr)  # type: ignore[union-attr]
            sys.exit(2)
