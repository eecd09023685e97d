"""Reading a block of shell commands, checking their flags, and running them in this process."""

import inspect
import os
import re
import runpy
import shutil
import subprocess
import sys
import threading
import time
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import httpx
import pytest
import typer
import uvicorn
from accelerate.commands.launch import launch_command_parser

from tests.docs import assumed

# With an empty PATH bash finds no program, and hands each command to this function with all its words expanded.
# It runs in restricted mode, so a redirection or a program that is named by its path fails.
RECORDER = r"""
command_not_found_handle() {
  printf '%s\0' "$@"
  printf '\1'
  for name in ${!DDBIAS_@}; do printf '%s\0' "$name=${!name}"; done
  printf '\2'
}
openssl() { echo 0123456789abcdef0123456789abcdef; }
"""
OUTPUT_FLAGS = ("--output", "--report", "--save", "--todo")
PASS, FAIL, UNDECIDED = 0, 1, 3  # the exit statuses of `ddbias compare`
ROWS_TO_LABEL = 12


class Command(NamedTuple):
    words: list[str]
    environment: dict[str, str]

    def __str__(self):
        return " ".join(self.words)


def commands(code):
    """Return the commands of a block as bash would start them. None of them is run."""
    script = RECORDER + re.sub(r"^\./run ", "", code, flags=re.MULTILINE)
    bash = [shutil.which("bash"), "--norc", "--restricted", "-e", "-c", script]
    records = subprocess.check_output(bash, env={"PATH": "/nonexistent"}, stdin=subprocess.DEVNULL, text=True)
    parts = [[part.split("\0")[:-1] for part in record.split("\1")] for record in records.split("\2")[:-1]]
    return [Command(words, dict(setting.split("=", 1) for setting in settings)) for words, settings in parts]


def program_of(words):
    """Return the module of this project that a command starts, and its arguments. Another tool's module is None."""
    match words:
        case ["accelerate", "launch", *rest]:
            launch = launch_command_parser().parse_args(rest)
            python = ["python", "-m"] if launch.module else ["python"]
            return program_of([*python, launch.training_script, *launch.training_script_args])
        case ["ddbias", *rest] | ["python", "-m", "ddbias_llm", *rest]:
            return "ddbias_llm.cli", rest
        case ["python", "-m", name, *rest]:
            is_package = hasattr(import_module(name), "__path__")
            return f"{name}.__main__" if is_package else name, rest
        case ["python", script, *rest]:
            return script.removesuffix(".py").replace("/", "."), rest
    return None, words


def parser_of(module, arguments):
    """Return the typer command that these arguments choose in a module, and the arguments that are left for it."""
    command = typer.main.get_command(import_module(module).app)
    while hasattr(command, "commands") and arguments and not arguments[0].startswith("-"):
        command, arguments = command.commands[arguments[0]], arguments[1:]
    return command, arguments


def flags_of(module, arguments=()):
    """Return the flags of a command, or of all commands in a group."""
    if not hasattr(import_module(module), "app"):  # It is a script that uses argparse.
        return set(re.findall(r'add_argument\(\s*"(--[\w-]+)', inspect.getsource(import_module(module))))
    command, _ = parser_of(module, arguments)
    own = {flag for option in command.params for flag in (*option.opts, *option.secondary_opts)}
    return own.union(*(flags_of(module, [*arguments, name]) for name in getattr(command, "commands", ())))


def is_flag(word):
    return bool(re.fullmatch(r"--[a-z][\w-]*|-[a-z]", word))


def check_without_running(words):
    """Have a command of this project parse its arguments."""
    module, arguments = program_of(words)
    if module:
        assert not set(filter(is_flag, arguments)) - flags_of(module, arguments)
        if hasattr(import_module(module), "app"):
            command, rest = parser_of(module, arguments)
            command.make_context(module, list(rest))


class Terminal:
    """Runs commands. Whatever address one names, it reaches only the `mock` of a model's server, or a server that
    an earlier command started on a free port of loopback."""

    def __init__(self, ddbias, monkeypatch, mock):
        self._ddbias, self._monkeypatch, self._mock = ddbias, monkeypatch, mock
        self._servers, self._url = [], None
        serve = uvicorn.Server.run
        monkeypatch.setattr(uvicorn.Server, "run", lambda server, sockets: self._start(serve, server, sockets))

    def run(self, command):
        for name, value in command.environment.items():
            self._monkeypatch.setenv(name, value)
        module, arguments = program_of(command.words)
        if module == "ddbias_llm.cli":
            self.ddbias(*arguments)
        elif module:
            self._script(module, arguments)
        elif command.words[0] == "curl":
            self._curl(command.words[1:])
        else:
            pytest.fail(f"`{command}` cannot be run here. List it with its reason.")

    def ddbias(self, *arguments):
        """Run `ddbias`, and then label whatever rows it asks for."""
        given = [re.sub(r"^https?://.*", self._mock, str(word)) for word in arguments]
        check_without_running(["ddbias", *given])
        self._is_page = "--page" in given or given[:2] == ["demo", "label"]
        if self._is_page or given[0] == "serve":
            given = [*_without(_without(given, "--host"), "--port"), "--port", "0"]
        status, printed, errors = self._ddbias(*given)
        assert (status or 0) in ([PASS, FAIL, UNDECIDED] if given[0] == "compare" else [0]), errors
        for flag, path in zip(given, map(Path, given[1:]), strict=False):
            if flag == "--todo" and (status != UNDECIDED or "No label is left" in printed):
                continue
            if flag in OUTPUT_FLAGS:
                assert path.exists(), f"{flag} wrote no {path}. {printed}"
            if flag == "--todo" or (flag == "--output" and given[0] == "label" and not self._is_page):
                numbers = (0, 1) if "--scale 0 1" in " ".join(given) else (1, 2, 3, 4, 5)
                assumed.fill_in(path, assumed.TOPICS if "--classes" in given else numbers)

    def stop_servers(self):
        while self._servers:
            server, thread = self._servers.pop()
            server.should_exit = True
            thread.join()

    def _script(self, module, arguments):
        path = import_module(module).__file__
        self._monkeypatch.setattr(sys, "argv", [path, *arguments])
        with pytest.raises(SystemExit) as stop:
            runpy.run_path(path, run_name="__main__")
        assert not stop.value.code

    def _curl(self, arguments):
        if not shutil.which("curl") and "CI" not in os.environ:
            pytest.skip("needs curl on the PATH")
        if not self._servers:
            assumed.save_fit(self.ddbias, "--score-column", "judge")
            self.ddbias("serve", "fit")
        arguments = [re.sub(r"^https?://[^/]+", self._url, word) for word in arguments]
        done = subprocess.run(["curl", "-q", "--fail-with-body", "--noproxy", "*", *arguments], capture_output=True)
        assert done.returncode == 0, done.stdout + done.stderr

    def _start(self, serve, server, sockets):
        """Leave a server running, as in a second terminal. A labelling page is used at once, and then stopped."""
        self._url = "http://{}:{}".format(*sockets[0].getsockname())
        thread = threading.Thread(target=serve, args=[server, [one.dup() for one in sockets]], daemon=True)
        self._servers.append((server, thread))
        thread.start()
        while thread.is_alive() and not server.started:
            time.sleep(0.005)
        assert server.started
        if self._is_page:
            self._label_on_the_page()
            self.stop_servers()

    def _label_on_the_page(self):
        with httpx.Client(base_url=self._url, trust_env=False) as client:
            visit = {"rater": "ann", "task": client.get("/api/task").json()["version"]}
            screen = client.post("/api/next", json=visit)
            for _ in range(ROWS_TO_LABEL):
                if row := screen.raise_for_status().json()["row"]:
                    (label,) = assumed.ask_people(row["texts"])
                    answer = visit | {"id": row["id"], "labels": {"label": label}}
                    screen = client.post("/api/answer", json=answer)


def _without(words, flag):
    return words[: words.index(flag)] + words[words.index(flag) + 2 :] if flag in words else words
