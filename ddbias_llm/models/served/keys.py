"""Which key a server gets. A saved fit names its own server, so its author could choose where a key goes."""

import os
import sys
from dataclasses import dataclass
from typing import NamedTuple

import httpx

from ddbias_llm.errors import InputError, warn
from ddbias_llm.models.served.model import ServedModel

HOSTS = "DDBIAS_KEY_HOSTS"
DEFAULT_VARIABLES = {"model": "DDBIAS_API_KEY", "embedder": "DDBIAS_EMBEDDER_API_KEY"}

_HOW_TO_NAME = {
    "model": "model=ServedModel(url, api_key_env=NAME), or --server with --api-key-env",
    "embedder": "embedder=ServedModel(url, api_key_env=NAME), or --embedder-server with DDBIAS_EMBEDDER_API_KEY",
}


@dataclass(frozen=True)
class Keyless(ServedModel):
    """From a fit that took its key from a variable of its own. The usual one was never meant for this server."""


class Key(NamedTuple):
    value: str
    advice: str  # for when the server wants another


def key_for(served: ServedModel, role: str) -> Key:
    """`role` is "model" or "embedder"."""
    if isinstance(served, Keyless):
        return Key("", f"To send a key, name the server again: {_HOW_TO_NAME[role]}.")
    variable = served.api_key_env or DEFAULT_VARIABLES[role]
    value = os.environ.get(variable, "").strip()
    if served.api_key_env and not value:
        raise InputError("api_key_env (--api-key-env) must name an environment variable that is set.")
    if not (value.isascii() and value.isprintable()):
        raise InputError(f"The key in {variable} has characters that a key cannot have; set it again.")
    if value and HOSTS in os.environ and not _addresses(served) & _listed():
        advice = f"{max(_addresses(served), key=len)} is not in {HOSTS}, so it does not get the key in {variable}."
        warn(advice)
        return Key("", advice)
    return Key(value, f"Set {variable} to a valid key.")


def has_own_key(served: ServedModel, role: str) -> bool:
    return isinstance(served, Keyless) or served.api_key_env not in (None, DEFAULT_VARIABLES[role])


def confirm(served: ServedModel, role: str, folder: os.PathLike[str]) -> None:
    """Before anything is sent to a server that only a saved fit has named."""
    if isinstance(served, Keyless):
        warn(f"The {role} of {folder} had a key of its own, so none is sent. {key_for(served, role).advice}")
    elif HOSTS not in os.environ and key_for(served, role).value:
        address = max(_addresses(served), key=len)
        warn(
            f"{folder} names the server {served.url}, which is about to get the key in {DEFAULT_VARIABLES[role]}. "
            f"Set {HOSTS} to the hosts that may have your keys; if this is one, {HOSTS}={address}."
        )
        if all(stream and stream.isatty() for stream in (sys.stdin, sys.stderr)):
            print(f"Send the key to {address}? [y/N] ", end="", file=sys.stderr, flush=True)
            if sys.stdin.readline().strip().lower() not in ("y", "yes"):
                raise InputError(f"Nothing was sent to {address}.")


def _addresses(served: ServedModel) -> set[str]:
    """As the client that connects reads the URL: the host, and that with its port."""
    url = httpx.URL(served.url)
    host = url.raw_host.decode()
    host = f"[{host}]" if ":" in host else host
    return {host, f"{host}:{url.port or (443 if url.scheme == 'https' else 80)}"}


def _listed() -> set[str]:
    return set(os.environ[HOSTS].lower().replace(",", " ").split())
