"""Which key a server gets. A saved fit names its own server, but its author may not choose where a key goes."""

import os
from dataclasses import dataclass
from typing import NamedTuple

import httpx

from ddbias_llm.errors import InputError
from ddbias_llm.models.served.model import ServedModel

HOSTS = "DDBIAS_KEY_HOSTS"
DEFAULT_VARIABLES = {"model": "DDBIAS_API_KEY", "embedder": "DDBIAS_EMBEDDER_API_KEY"}

_HOW_TO_NAME = {
    "model": "model=ServedModel(url, api_key_env=NAME), or --server with --api-key-env",
    "embedder": "embedder=ServedModel(url, api_key_env=NAME), or --embedder-server with DDBIAS_EMBEDDER_API_KEY",
}


@dataclass(frozen=True)
class NamedByFit(ServedModel):
    """A server that only a saved fit has named. It gets a key only if the user lists its host.

    If the fit took its key from a variable of its own (`own_key`), the usual one was never meant for this server.
    """

    own_key: bool = False


class Key(NamedTuple):
    value: str
    advice: str  # for when the server wants another


def key_for(served: ServedModel, role: str) -> Key:
    """Return the key that a server may have, which is empty if there is none. `role` is "model" or "embedder"."""
    variable = served.api_key_env or DEFAULT_VARIABLES[role]
    if isinstance(served, NamedByFit) and served.own_key:
        return Key("", f"The fit had a key of its own. To send one, name the server again: {_HOW_TO_NAME[role]}.")
    value = os.environ.get(variable, "").strip()
    if served.api_key_env and not value:
        raise InputError("api_key_env (--api-key-env) must name an environment variable that is set.")
    must_be_listed = HOSTS in os.environ or isinstance(served, NamedByFit)
    if must_be_listed and not _addresses(served) & _listed():
        address = max(_addresses(served), key=len)
        return Key("", f"No key was sent. If {address} may have the one in {variable}, add it to {HOSTS}.")
    if not (value.isascii() and value.isprintable()):
        raise InputError(f"The key in {variable} has characters that a key cannot have; set it again.")
    return Key(value, f"Set {variable} to a valid key.")


def has_own_key(served: ServedModel, role: str) -> bool:
    if isinstance(served, NamedByFit):
        return served.own_key
    return served.api_key_env not in (None, DEFAULT_VARIABLES[role])


def _addresses(served: ServedModel) -> set[str]:
    """As the client that connects reads the URL: the host, and that with its port."""
    url = httpx.URL(served.url)
    host = url.raw_host.decode()
    host = f"[{host}]" if ":" in host else host
    return {host, f"{host}:{url.port or (443 if url.scheme == 'https' else 80)}"}


def _listed() -> set[str]:
    return set(os.environ.get(HOSTS, "").lower().replace(",", " ").split())
