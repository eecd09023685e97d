"""Where a server is, how to treat it, and which key it may have.

A saved fit or a file of settings may name a server, but its author may not choose where the user's key goes.
"""

import math
import os
import re
from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import httpx

from ddbias_llm.errors import InputError, check_choice, check_count

APIS = ("llama.cpp", "completions", "chat")
MAX_CONCURRENCY = 512
HOSTS = "DDBIAS_KEY_HOSTS"  # This variable lists the hosts that may have a key.
DEFAULT_VARIABLES = {"model": "DDBIAS_API_KEY", "embedder": "DDBIAS_EMBEDDER_API_KEY"}

_HOW_TO_NAME = {
    "model": "model=ServedModel(url, api_key_env=NAME), or --server with --api-key-env",
    "embedder": "embedder=ServedModel(url, api_key_env=NAME), or --embedder-server with DDBIAS_EMBEDDER_API_KEY",
}
# The name of a variable has no run of twenty letters and digits, as a key does.
_VARIABLE = re.compile(r"(?!.*[^\W_]{20})(?!\d)\w*", re.ASCII)
# A query that has one of these words, or a long value, could hold a key.
_SECRET = re.compile(r"key|token|secret|sig|pass|pwd|auth|code|cred|sk-|[^&=]{25}", re.I)


@dataclass(frozen=True)
class ServedModel:
    """A model behind a server, to pass to `DDbiasPipeline` as its model or its embedder. Nothing is sent until then.

    Parameters
    ----------
    url
        Such as ``http://localhost:8080`` or ``https://host/v1``.
    model
        Its name on the server, where that has several.
    api
        "llama.cpp", or OpenAI-style "completions" or "chat". By default the one that the URL ends in, else llama.cpp
        if that answers, else whichever of the other two does, or alone gives probabilities.
    window
        The longest prompt, in tokens. By default what the server reports, up to 8,192, else 4,096. Only llama.cpp
        counts a prompt's tokens, and elsewhere three bytes are taken as one.
    api_key_env
        The environment variable that holds the key, if one is needed. By default DDBIAS_API_KEY, and for an embedder
        DDBIAS_EMBEDDER_API_KEY. With DDBIAS_KEY_HOSTS set, only the hosts that it lists get a key.
    concurrency
        The most requests under way at once.
    timeout
        Seconds of silence after which a request is given up and tried again.
    retries
        How often one request is tried again, with growing pauses.

    Examples
    --------
    >>> from ddbias_llm import DDbiasPipeline, ServedModel
    >>> served = ServedModel("http://localhost:8000/v1", model="my-model", concurrency=8)
    >>> pipe = DDbiasPipeline(served, instruction="Rate this answer from 1 to 5.", scale=(1, 5))
    >>> pipe.model.url
    'http://localhost:8000/v1'
    """

    url: str
    _: KW_ONLY
    model: str | None = None
    api: str | None = None
    window: int | None = None
    api_key_env: str | None = None
    concurrency: int = 4
    timeout: float = 120
    retries: int = 10

    def __post_init__(self) -> None:
        _check_url(self.url)
        if not (self.api_key_env is None or _names_a_variable(self.api_key_env)):
            raise InputError("api_key_env (--api-key-env) takes the name of an environment variable, and not the key.")
        if self.api is not None:
            check_choice("api", self.api, APIS)
        if self.window is not None:
            check_count("window", self.window)
        if not (isinstance(self.concurrency, Integral) and 1 <= self.concurrency <= MAX_CONCURRENCY):
            raise InputError(f"concurrency={self.concurrency!r} must be a whole number from 1 to {MAX_CONCURRENCY}.")
        if not (isinstance(self.timeout, Real) and 0 < self.timeout < math.inf):
            raise InputError(f"timeout={self.timeout!r} must be a number of seconds above zero.")
        if not (isinstance(self.retries, Integral) and self.retries >= 0):
            raise InputError(f"retries={self.retries!r} must be a whole number of at least 0.")


@dataclass(frozen=True)
class NamedByFit(ServedModel):
    """A server that only a saved fit or a file of settings has named. It gets a key only if the user lists its host.

    If the fit took its key from a variable of its own (`own_key`), the usual one was never meant for this server.
    """

    own_key: bool = False


class Key(NamedTuple):
    """The key to send, which may be empty, and what to tell the user if the server refuses it."""

    value: str
    advice: str


def describe(served: ServedModel) -> dict[str, Any]:
    """Return the arguments that decide a server's answers. The others belong to one machine, and are not saved."""
    return {"url": served.url, "model": served.model, "api": served.api, "window": served.window and int(served.window)}


def key_for(served: ServedModel, role: str) -> Key:
    """Return the key that a server may have, which is empty if there is none. `role` is "model" or "embedder"."""
    variable = served.api_key_env or DEFAULT_VARIABLES[role]
    if isinstance(served, NamedByFit) and served.own_key:
        return Key("", f"The fit had a key of its own. To send one, name the server again: {_HOW_TO_NAME[role]}.")
    value = os.environ.get(variable, "").strip()
    if served.api_key_env and not value:
        raise InputError("api_key_env (--api-key-env) must name an environment variable that is set.")
    must_be_listed = HOSTS in os.environ or isinstance(served, NamedByFit)
    if must_be_listed and not is_listed(served):
        address = max(_addresses(served), key=len)
        return Key("", f"No key was sent. If {address} may have the one in {variable}, add it to {HOSTS}.")
    if not (value.isascii() and value.isprintable()):
        raise InputError(f"The key in {variable} has characters that a key cannot have; set it again.")
    return Key(value, f"Set {variable} to a valid key.")


def has_own_key(served: ServedModel, role: str) -> bool:
    """Tell whether a server takes its key from another variable than the usual one."""
    if isinstance(served, NamedByFit):
        return served.own_key
    return served.api_key_env not in (None, DEFAULT_VARIABLES[role])


def is_listed(served: ServedModel) -> bool:
    """Tell whether the user has listed a server's host as one that may have a key."""
    return bool(_addresses(served) & _listed_hosts())


def host_of(served: ServedModel) -> str:
    """Return the server's host, as the client that connects reads the URL."""
    return httpx.URL(served.url).raw_host.decode()


def _names_a_variable(name: Any) -> bool:
    """Tell whether this is the name of an environment variable that is set, or at least does not look like a key."""
    return isinstance(name, str) and bool(name in os.environ or _VARIABLE.fullmatch(name))


def _check_url(url: Any) -> None:
    if isinstance(url, str) and ("@" in url or "#" in url or _SECRET.search(url.partition("?")[2])):
        raise InputError(  # The message must not quote the URL.
            "A server's URL is shown and saved, so it may hold no password or query that could be a key; "
            "put a key in DDBIAS_API_KEY."
        )
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and url.isprintable()
        httpx.URL(url)
    except (AttributeError, TypeError, ValueError, httpx.InvalidURL):
        is_valid = False
    if not is_valid:
        raise InputError(f"{url!r} is not a server's URL, such as http://localhost:8080.")


def _addresses(served: ServedModel) -> set[str]:
    """Return the server's host with and without its port."""
    url, host = httpx.URL(served.url), host_of(served)
    host = f"[{host}]" if ":" in host else host
    return {host, f"{host}:{url.port or (443 if url.scheme == 'https' else 80)}"}


def _listed_hosts() -> set[str]:
    return set(os.environ.get(HOSTS, "").lower().replace(",", " ").split())
