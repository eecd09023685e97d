"""How every command meets its user: its settings and help, warnings as plain lines, and a mistake as one message."""

import copy
import io
import os
import re
import sys
import traceback
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from ddbias_llm.cli.settings import InUse, key_of
from ddbias_llm.errors import InputError

MOST_OF_A_KIND = 5
MISTAKE = 2  # the exit status
SETTINGS = "Settings"
LAST_TOPICS = ("Files", "The model", "The model's server", SETTINGS)  # of a command's help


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
        self.find_defaults(ctx, args)
        return super().parse_args(ctx, args)

    def find_defaults(self, ctx: Any, args: list[str]) -> None:
        """Leave the flags with the defaults that they declare."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """List the flags by topic: the command's own first, and last those that say how to run a model."""
        of_groups = getattr(self.callback, "topics", {})
        records: dict[str, list[Any]] = {"Arguments": [], "Options": []}
        for option in self.get_params(ctx):
            usual = SETTINGS if option.name == "help" else of_groups.get(option.name) or "Options"
            topic = "Arguments" if option.param_type_name == "argument" else getattr(option, "rich_help_panel", None)
            records.setdefault(topic or usual, []).extend(filter(None, [option.get_help_record(ctx)]))
        for topic in [*(topic for topic in records if topic not in LAST_TOPICS), *LAST_TOPICS]:
            if records.get(topic):
                with formatter.section(topic):
                    formatter.write_dl(records[topic])


class CommandWithSettings(_Command):
    """A command of `ddbias`, whose flags take their defaults from a file of settings."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.params = [*self.params, *_options_about_settings()]

    def find_defaults(self, ctx: Any, args: list[str]) -> None:
        given, _, _ = self.make_parser(ctx).parse_args(list(args))
        in_use = InUse()
        if "help" not in given:
            commands = dict(_commands_of(ctx.find_root().command))
            name = next(name for name, command in commands.items() if command is self)
            options = [option for option in self.params if option.param_type_name == "option"]
            in_use = InUse.of(name, commands, {key_of(one): given[one.name] for one in options if one.name in given})
        in_use.announce()
        ctx.default_map, ctx.meta[SETTINGS] = in_use.defaults(self), in_use

    def invoke(self, ctx: Any) -> Any:
        with ctx.meta[SETTINGS].running():
            return super().invoke(ctx)


def _commands_of(command: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    if not hasattr(command, "commands"):
        yield name, command
    for own_name, inner in getattr(command, "commands", {}).items():
        yield from _commands_of(inner, f"{name} {own_name}".strip())


@cache
def _options_about_settings() -> list[Any]:
    about: dict[str, Any] = {"rich_help_panel": SETTINGS, "expose_value": False}

    def command(
        config: Annotated[
            Path | None, typer.Option(help="Defaults for all flags. By default ddbias.toml.", **about)
        ] = None,
        no_config: Annotated[bool, typer.Option("--no-config", help="Read no such file.", **about)] = False,
    ) -> None:
        pass

    app = typer.Typer(add_completion=False)
    app.command()(command)
    return list(typer.main.get_command(app).params)


class _App(typer.Typer):
    command_class: type[TyperCommand]

    def command(self, *arguments: Any, **options: Any) -> Any:
        options.setdefault("cls", self.command_class)
        return super().command(*arguments, **options)


def new_app(command_class: type[TyperCommand] = _Command, **options: Any) -> typer.Typer:
    app = _App(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None, **options)
    app.command_class = command_class
    return app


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


def _print_any_name() -> None:
    """Keep a character that a stream's encoding lacks, as on Windows, from stopping the command.

    A file or a pipe gets UTF-8, like every file that is written by name, unless the user has asked for another.
    """
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            is_chosen = stream.isatty() or os.environ.get("PYTHONIOENCODING")
            stream.reconfigure(encoding=stream.encoding if is_chosen else "utf-8", errors="backslashreplace")


def run(app: typer.Typer) -> None:
    _print_any_name()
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
