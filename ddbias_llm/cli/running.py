"""How every command meets its user: warnings as plain lines, and a mistake as one message with exit status 2."""

import copy
import os
import re
import sys
import traceback
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import typer
from typer.core import TyperCommand

from ddbias_llm.errors import InputError

MOST_OF_A_KIND = 5
MISTAKE = 2  # the exit status


class _Warnings:
    """A long run predicts many times. So each line is shown once, and only a few that differ in their rows."""

    def __init__(self) -> None:
        self._shown: dict[str, set[str]] = defaultdict(set)

    def show(self, message: Any, *_: Any, **__: Any) -> None:
        shown = self._shown[re.sub(r"rows? .*|\d", "", str(message), flags=re.S)]
        if str(message) not in shown and len(shown) < MOST_OF_A_KIND:
            shown.add(str(message))
            last = " Further warnings like this one are not shown." * (len(shown) == MOST_OF_A_KIND)
            print(f"Warning: {message}{last}", file=sys.stderr)


class _Command(TyperCommand):
    """A command that refuses a second value for a flag that takes one. Typer would keep the last, and say nothing."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        collecting: Any = copy.copy(self)
        collecting.params = [copy.copy(option) for option in collecting.params]
        single = [option for option in collecting.params if option.param_type_name == "option" and not option.multiple]
        for option in single:
            option.multiple = True
        given, _, _ = collecting.make_parser(ctx).parse_args(list(args))
        for option in single:
            values = given.get(option.name)
            if isinstance(values, list) and len(set(values)) > 1:
                ctx.fail(f"{option.opts[0]} takes one value, but was given {len(values)} times; keep one of them.")
        return super().parse_args(ctx, args)


class _App(typer.Typer):
    def command(self, *arguments: Any, **options: Any) -> Any:
        options.setdefault("cls", _Command)
        return super().command(*arguments, **options)


def new_app(**options: Any) -> typer.Typer:
    return _App(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None, **options)


@contextmanager
def crashing_as_a_mistake() -> Iterator[None]:
    """Keep a crash from exiting with 1, as Python would, in a command for which that status is an answer."""
    try:
        yield
    except BrokenPipeError:
        os._exit(MISTAKE)  # Any other way out would try the pipe again, and exit with another status.
    except (InputError, OSError, MemoryError):
        raise
    except Exception:
        traceback.print_exc()
        sys.exit(MISTAKE)


def run(app: typer.Typer) -> None:
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    with warnings.catch_warnings():
        warnings.showwarning = _Warnings().show
        try:
            app()
        except (InputError, OSError) as error:
            named = isinstance(error, OSError) and error.filename
            print(f"Error: {error.filename}: {error.strerror}." if named else f"Error: {error}", file=sys.stderr)  # type: ignore[union-attr]
            sys.exit(MISTAKE)
        except MemoryError:
            print("Error: the memory ran out. Give fewer rows or columns, or use a larger machine.", file=sys.stderr)
            sys.exit(MISTAKE)
