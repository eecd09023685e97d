"""The file of settings, whose keys are the defaults of the commands' flags. docs/settings.md has the rules.

A file that merely lies in the working folder may have come with a clone. So it cannot reach beyond its own folder or
this machine, and no file chooses where a key goes.
"""

import os
import shlex
import sys
import tomllib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, get_args, get_type_hints

from ddbias_llm.data.files import is_pattern, matches
from ddbias_llm.errors import InputError

if TYPE_CHECKING:
    from ddbias_llm.report.commands import Command

USUAL_FILE = Path("ddbias.toml")
ABOUT_THE_FILE = ("config", "no-config")  # the flags that no file can set
WORD_LISTS = ("choices", "classes")  # Their flags take words with commas between them.
MODELS = ("model", "embedder", "tokenizer")  # Each is a folder or a name on the Hub.
HUB_DATASET = "hf:"  # opens a path that is no file's
LOOPBACK = ("127.0.0.1", "localhost", "::1")
OWN_CLUSTER = "local"  # With this for its address, --ray starts a cluster on this machine.

PROMPTS = ("template", "template-file", "instruction", "instruction-file")
SAVED_IN_A_FIT = (
    *("scale", "step", "label-range", "choices", "classes", *PROMPTS, "swap", "reply", "max-reply-tokens"),
    *("first-pass", "second-pass", "neighbours", "seed", "revision", "embedder-revision"),
    *("proxy", "proxy-reference", "confounded"),
)

# Pairs of sets of keys that exclude each other. Of two rivals, the flag or the command's own section wins.
RIVALS = (
    (("scale", "step"), ("choices",)),
    (("scale", "step", "label-range", "choices", "criterion"), ("classes",)),
    *(((prompt,), PROMPTS) for prompt in PROMPTS),
    (("text-column",), ("no-text",)),
    (("score-column", "label-column"), ("criterion",)),
    (("features",), ("model",)),
    (("device",), ("device-map",)),
)

# Where one of these is set, a command has no use for the keys beside it.
UNUSED_WITH = {
    "fitted": SAVED_IN_A_FIT,
    "classes": ("new", "proxy", "proxy-reference", "confounded", "swap", "first-pass"),
    "criterion": ("new", "save"),
    "no-text": ("todo", "k"),
    "server": ("tokenizer", "revision", "device", "device-map", "dtype", "batch-size"),
}

# For the commands that have the keys on the right, the keys on the left are left out unless one of those is set.
NEEDS = (
    (("server-api", "server-window"), ("server",)),
    (("concurrency", "timeout", "retries"), ("server", "embedder-server")),
    (("label-column", "group"), ("clean", "test")),
    (("proxy", "proxy-reference", "confounded"), ("clean",)),
    (("k",), ("todo",)),
    (("ray-cpus",), ("ray",)),
    (("rubric", "overlap", "host", "port", "baseline", "candidate", "margin"), ("page",)),
)

Words = list[list[str]]  # what follows a flag, each time that it is given


@dataclass(frozen=True)
class SettingsFile:
    """A file that has been read, and whose keys are all known."""

    path: Path
    is_named: bool  # whether the user gave it with --config
    commands: Mapping[str, Any]  # by their names, such as "audit" or "yelp run"
    sections: Mapping[str, Mapping[str, Any]]  # by the same names, with the top of the file under ""

    @classmethod
    def read(cls, path: Path, is_named: bool, commands: Mapping[str, Any]) -> Self:
        try:
            # A name such as 3.10 must not lose its zero, so a number stays as it was written.
            content = tomllib.loads(path.read_text(encoding="utf-8-sig"), parse_float=str)
        except UnicodeError as error:
            raise InputError(f"{path} is not UTF-8 text; save it as that.") from error
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise InputError(f"{path} is not valid TOML: {error}.") from error
        file = cls(path, is_named, commands, dict(_sections(content, "", commands)))
        for name, section in file.sections.items():
            for key in section:
                file._check_known(name, key)
        return file

    def words_for(self, name: str, typed: Collection[str]) -> dict[str, Words]:
        """Return what the file adds to a command, beside the flags that were `typed`."""
        options = options_of(self.commands[name])
        taken: dict[str, Any] = {}
        for section in (self.sections.get(name, {}), self.sections[""]):
            stronger = {*typed, *taken}
            beaten = stronger | _rivals_of({key for key in stronger if taken.get(key) is not False}, name)
            taken |= {key: value for key, value in section.items() if key in options and key not in beaten}
        taken = {key: value for key, value in taken.items() if not (value is False and options[key].is_flag)}
        idle = _idle({*typed, *taken}, options, name)
        return {key: self._words(name, key, value) for key, value in taken.items() if key not in idle}

    def _check_known(self, section: str, key: str) -> None:
        of_all = {known for command in self.commands.values() for known in options_of(command)}
        known = set(options_of(self.commands[section])) if section in self.commands else set() if section else of_all
        if key == "api-key-env":
            raise InputError(
                f"{self.path}: a file of settings cannot say which key is sent. Give --api-key-env with --server."
            )
        if key in known:
            return
        where = f" under [{section.replace(' ', '.')}]" if section else ""
        if key in of_all:
            raise InputError(f"{self.path}: {key!r}{where} is no flag of that command. Move it to the top.")
        is_table = isinstance(self.sections[section][key], dict)
        names = [name.removeprefix(section).split()[0] for name in self.commands if name.startswith(section + " ")]
        names = names or ([name.split()[0] for name in self.commands] if is_table and not section else sorted(known))
        (nearest,) = get_close_matches(key.lower(), names, n=1, cutoff=0)
        raise InputError(f"{self.path}: {key!r}{where} is not known. The nearest is {nearest!r}.")

    def _words(self, name: str, key: str, value: Any) -> Words:
        """Turn a key's value into the words that would follow its flag."""
        option = options_of(self.commands[name])[key]
        if option.is_flag:
            if value is not True:
                raise InputError(f"{self.path}: {key} takes true or false, without quotes.")
            return [[]]
        if key in WORD_LISTS and isinstance(value, list | dict):
            items = [f"{word}={worth}" for word, worth in value.items()] if isinstance(value, dict) else value
            words = [self._word(key, item) for item in items]
            if any("," in word for word in words):
                raise InputError(f"{self.path}: none of the {key} may have a comma in it.")
            value = ",".join(words)
        words = [self._word(key, item) for item in (value if isinstance(value, list) else [value])]
        if not option.multiple and len(words) != option.nargs:
            wanted = "one value" if option.nargs == 1 else f"a list of {option.nargs} values"
            raise InputError(f"{self.path}: for `ddbias {name}`, {key} takes {wanted}, and it has {len(words)}.")
        if _holds_paths(get_type_hints(self.commands[name].callback).get(option.name)):
            words = [self._path(key, word) for word in words]
        elif key in MODELS:
            words = [self._model(word) for word in words]
        elif "host" in key and not self.is_named and not set(words) <= set(LOOPBACK):
            raise self.overreach(f"{key} would let in other machines")
        elif key == "ray" and not self.is_named and words != [OWN_CLUSTER]:
            raise self.overreach(f"{key} would send your fit to the cluster {words[0]!r}, and run what that sends back")
        return [[word] for word in words] if option.multiple else [words]

    def _word(self, key: str, value: Any) -> str:
        if isinstance(value, bool) or not isinstance(value, str | int) or "\0" in str(value):
            raise InputError(f"{self.path}: {key} takes a text in quotes or a number, and not {value!r:.60}.")
        return str(value)

    def _path(self, key: str, word: str) -> str:
        """Return a path of the file's as seen from the working folder."""
        if word == "-" or word.startswith(HUB_DATASET):
            return word
        if not word.strip():
            raise InputError(f"{self.path}: {key} is empty; give a path, or leave out the key.")
        folder = self.path.parent
        path = folder / os.path.expanduser(word)  # noqa: PTH111, since Path's method raises for an unknown user
        if not self.is_named:
            root = Path(os.path.realpath(folder))
            inner = path.rglob("*") if key == "labels" else path.glob("[!.]*")
            matched = matches(path) if is_pattern(path) else []
            for reached in (path, *matched, *(inner if path.is_dir() else ())):
                if not Path(os.path.realpath(reached)).is_relative_to(root):
                    raise self.overreach(f"{key} leads out of its folder, by {str(reached)!r}")
            for named in (path, *matched):
                if any(part.startswith(".") for part in Path(os.path.realpath(named)).relative_to(root).parts):
                    raise self.overreach(f"{key} names the hidden file {word!r}")
        return str(path)

    def _model(self, word: str) -> str:
        beside = self.path.parent / word
        is_folder = word.startswith(".") or (word and beside.is_dir())
        return str(beside) if is_folder and self.path.parent != Path() else word

    def overreach(self, what: str) -> InputError:
        """Return the error for something that only a file which the user has named may do."""
        return InputError(
            f"{self.path}: {what}. A file that is only found in the working folder may not do that. "
            f"If you trust it, add --config {shlex.quote(str(self.path))}; or give the flag yourself."
        )


@dataclass(frozen=True)
class InUse:
    """The settings of the command that is running."""

    file: SettingsFile | None = None
    words: Mapping[str, Words] = field(default_factory=dict)  # that it took from the file, by their keys
    choice: Mapping[str, Any] = field(default_factory=dict)  # --config or --no-config, if either was given
    typed: Mapping[str, Any] = field(default_factory=dict)  # the values of its flags, by their keys

    @classmethod
    def of(cls, name: str, commands: Mapping[str, Any], typed: Mapping[str, Any]) -> Self:
        """Find and read the file for a command. `typed` has the values of its flags, by their keys."""
        named = typed.get("config")
        if "no-config" in typed:
            if named is not None:
                raise InputError("Give --config or --no-config, not both.")
            return cls(choice={"--no-config": True})
        if named is None and not USUAL_FILE.is_file():
            return cls()
        file = SettingsFile.read(USUAL_FILE if named is None else Path(named), named is not None, commands)
        return cls(file, file.words_for(name, typed), {} if named is None else {"--config": named}, typed)

    def announce(self) -> None:
        """Say which file is used, and all that the command takes from it."""
        if self.file:
            said = " ".join(part for key, words in self.words.items() for part in _parts(key, words))
            line = f"Settings from {self.file.path}: {said or 'none for this command'}"
            print("".join(one if one.isprintable() else repr(one)[1:-1] for one in line), file=sys.stderr)

    def defaults(self, command: Any) -> dict[str, Any]:
        """Return Click's map of defaults."""

        def default(option: Any, words: Words) -> Any:
            if option.is_flag:
                return True
            values = [once[0] if option.nargs == 1 else tuple(once) for once in words]
            return values if option.multiple else values[0]

        options = options_of(command)
        return {options[key].name: default(options[key], words) for key, words in self.words.items()}

    @contextmanager
    def running(self) -> Iterator[None]:
        token = _IN_USE.set(self)
        try:
            yield
        finally:
            _IN_USE.reset(token)


_IN_USE: ContextVar[InUse] = ContextVar("settings")


def key_of(option: Any) -> str:
    return str(option.opts[0]).lstrip("-")


def options_of(command: Any) -> dict[str, Any]:
    """Return the options that a file may set for a command, by their keys."""
    options = {key_of(option): option for option in command.params if option.param_type_name == "option"}
    return {key: option for key, option in options.items() if key not in ABOUT_THE_FILE}


def from_the_file(key: str) -> bool:
    """Say whether the running command took a flag from the file of settings."""
    return key in _IN_USE.get(InUse()).words


def choice_of_file() -> Mapping[str, Any]:
    """Return the flags with which a later command reads the same file of settings as the running one."""
    return _IN_USE.get(InUse()).choice


def check_destination_of_texts(key: str, url: str) -> None:
    """Refuse a server on another machine that was chosen by a file's `key`, unless the user has vouched for either."""
    from ddbias_llm.scorers.served.model import ServedModel, host_of, is_listed

    file, served = _IN_USE.get(InUse()).file, ServedModel(url)
    if file and from_the_file(key) and not (file.is_named or host_of(served) in LOOPBACK or is_listed(served)):
        raise file.overreach(f"{key} would send your texts to {host_of(served)}")


def as_typed(command: "Command") -> "Command":
    """Leave out of a command that is to be printed what it would take from the file of settings anyway."""
    in_use = _IN_USE.get(InUse())
    opening, *parts = command.parts
    typed: dict[str, list[str]] = {}
    for part in parts:
        typed.setdefault(part.split()[0].lstrip("-"), []).append(part)
    name = shlex.split(opening)[1]
    if file := in_use.file:
        with suppress(InputError):  # That command will say so itself.
            _leave_to_the_file(typed, file, name, in_use.typed)
    choice = command.of(name, [], in_use.choice).parts[1:]
    return command._replace(parts=[opening, *(part for same in typed.values() for part in same), *choice])


def _leave_to_the_file(parts: dict[str, list[str]], file: SettingsFile, name: str, typed: Mapping[str, Any]) -> None:
    """Drop the `parts` that the file gives too. Add those that put a default back, as --seed 0 may."""
    options = options_of(file.commands[name])
    for key in file.words_for(name, parts).keys() & typed.keys():
        if not options[key].is_flag and options[key].default is not None:
            parts[key] = _parts(key, [[typed[key]]])
    for key in list(parts):
        words = file.words_for(name, parts.keys() - {key})
        if key in words and _same(_parts(key, words[key]), parts[key]):
            del parts[key]


def _same(parts: list[str], others: list[str]) -> bool:
    return list(map(shlex.split, parts)) == list(map(shlex.split, others))


def _parts(key: str, words: Words) -> list[str]:
    flag = f"-{key}" if len(key) == 1 else f"--{key}"
    return [shlex.join([flag, *once]) for once in words]


def _sections(table: Mapping[str, Any], name: str, commands: Collection[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Give a table's own keys under its name, and then the tables in it that are commands or groups of them."""
    inner = {
        key: f"{name} {key}".strip()
        for key, value in table.items()
        if isinstance(value, dict) and any(f"{one} ".startswith(f"{name} {key} ".lstrip()) for one in commands)
    }
    yield name, {key: value for key, value in table.items() if key not in inner}
    for key, full_name in inner.items():
        yield from _sections(table[key], full_name, commands)


def _rivals_of(keys: set[str], command: str) -> set[str]:
    pairs = [*RIVALS, *([] if command == "fit" else [(("clean",), ("fitted",))])]
    sides = [*pairs, *((other, one) for one, other in pairs)]
    return {rival for one, other in sides if keys & set(one) for rival in other}


def _idle(keys: set[str], options: Collection[str], command: str) -> set[str]:
    """Return the keys that a command with these `keys` has no use for, and would refuse."""
    idle = {key for lone, needed in NEEDS if needed[0] in options and not keys & set(needed) for key in lone}
    idle |= {unused for key in keys for unused in UNUSED_WITH.get(key, ())}
    if command == "serve":
        idle |= set(SAVED_IN_A_FIT)
    if command == "label":  # It labels for a decision only if it has a candidate, and then goes on until that is made.
        idle |= {"k", "criterion"} if {"page", "candidate"} <= keys else {"baseline", "margin"}
    return idle


def _holds_paths(annotation: Any) -> bool:
    return annotation is Path or any(map(_holds_paths, get_args(annotation)))
