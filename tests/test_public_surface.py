"""Released calls and flags keep working. A release adds a file to fixtures/surface, and changes none."""

import inspect
import json
from pathlib import Path

import pytest
import typer

import ddbias_llm
from ddbias_llm import cli
from recipes import finetune_llama
from synthetic import __main__ as synthetic

RELEASES = sorted((Path(__file__).parent / "fixtures" / "surface").glob("*.json"))


def calls():
    """For each exported function, class and method: each parameter's kind, position and default."""
    found = {name: getattr(ddbias_llm, name) for name in ddbias_llm.__all__}
    for name, value in list(found.items()):
        own = [key for key in vars(value) if not key.startswith("_")] if inspect.isclass(value) else []
        found |= {f"{name}.{key}": getattr(value, key) for key in own if callable(getattr(value, key))}
    return {
        name: {
            parameter.name: {
                "position": position if parameter.kind == parameter.POSITIONAL_OR_KEYWORD else None,
                "default": "required" if parameter.default is parameter.empty else repr(parameter.default),
            }
            for position, parameter in enumerate(inspect.signature(value).parameters.values())
        }
        for name, value in found.items()
        if value is not getattr(ddbias_llm, "InputError", None) and not name.endswith("_request")
    }


def flags(command, path):
    """The same for each command's flags, with how many values they take."""
    own = {
        flag: {"values": 0 if getattr(option, "is_flag", False) else option.nargs, "default": default_of(option)}
        for option in command.params
        for flag in (*option.opts, *option.secondary_opts)
    }
    found = {path: own}
    for name, inner in getattr(command, "commands", {}).items():
        found |= flags(inner, f"{path} {name}")
    return found


def default_of(option):
    return "required" if option.required else str(option.default)


def surface():
    found = calls()
    for name, app in {"ddbias": cli.app, "finetune_llama.py": finetune_llama.app, "synthetic": synthetic.app}.items():
        found |= flags(typer.main.get_command(app), name)
    return found


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_what_was_released_is_still_there_and_nothing_new_is_required(release):
    now = surface()
    for name, before in json.loads(release.read_text()).items():
        assert {key: now[name].get(key) for key in before} == before, name
        assert not [key for key, about in now[name].items() if key not in before and about["default"] == "required"]
