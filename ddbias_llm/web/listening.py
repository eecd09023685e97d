"""Taking a port, and answering requests on it."""

import errno
import os
import re
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from ipaddress import ip_address

import uvicorn
from starlette.types import ASGIApp

from ddbias_llm.errors import InputError

LOOPBACK = "127.0.0.1"
TOKEN_VARIABLE = "DDBIAS_SERVE_TOKEN"
SECONDS_TO_FINISH = 5  # that requests in progress get after Ctrl+C

_LOOPBACK_NAMES = ("localhost", "127.0.0.1", "[::1]")
_TOKEN = re.compile(r"[!-~]+")  # what a header can carry


@dataclass(frozen=True)
class Listener:
    """A port that has been taken. Requests wait there until `run` answers them."""

    connection: socket.socket
    token: str | None  # that requests must carry

    @property
    def url(self) -> str:
        return f"http://{self._host}:{self.connection.getsockname()[1]}"

    @property
    def host_names(self) -> list[str]:
        """The names under which it may be asked. Those of a network are not known, and there the token protects it."""
        return [*_LOOPBACK_NAMES, self._host] if _is_loopback(self._address) else ["*"]

    def run(self, app: ASGIApp, announcement: str, seconds_to_finish: int | None = SECONDS_TO_FINISH) -> None:
        """Print the announcement, and answer requests until Ctrl+C or SIGTERM.

        Requests in progress then get `seconds_to_finish`, or with None all the time that they need.
        """
        # A log of the requests would hold the tokens of links.
        config = uvicorn.Config(
            app, log_level="warning", access_log=False, proxy_headers=False, timeout_graceful_shutdown=seconds_to_finish
        )
        with suppress(KeyboardInterrupt):
            print(announcement, flush=True)
            uvicorn.Server(config).run([self.connection])

    @property
    def _address(self) -> str:
        return self.connection.getsockname()[0]

    @property
    def _host(self) -> str:
        if ip_address(self._address).is_unspecified:
            return socket.gethostname()
        return f"[{self._address}]" if ":" in self._address else self._address


@contextmanager
def listen(host: str = LOOPBACK, port: int = 0, *, makes_token: bool = False) -> Iterator[Listener]:
    """Take a port, or any free one for 0.

    A token in the environment is always asked for. Anywhere but on loopback there must be one, unless the caller
    `makes_token` and hands it out in a link.
    """
    try:
        family, _, _, _, address = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError) as error:
        raise InputError(f"--host {host} is not an address of this machine; the default is {LOOPBACK}.") from error
    token = choose_token(str(address[0]), makes_token)
    try:
        connection = socket.create_server(address, family=family)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise InputError(f"Port {port} is taken. Choose another with --port, or any free one with 0.") from error
        reason = os.strerror(error.errno) if error.errno else error
        raise InputError(f"Cannot listen on {host}, port {port}: {reason}. Check --host and --port.") from error
    with connection:
        # Without this, a small reply waits some 40 ms for the client to acknowledge its headers.
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        yield Listener(connection, token)


def choose_token(address: str, makes_token: bool) -> str | None:
    """Return the token that requests to this IP address must carry, if any."""
    if token := os.environ.get(TOKEN_VARIABLE, "").strip():
        if not _TOKEN.fullmatch(token):
            raise InputError(f"{TOKEN_VARIABLE} may hold only ASCII letters, digits and punctuation.")
        return token
    if _is_loopback(address):
        return None
    if makes_token:
        return secrets.token_urlsafe()
    raise InputError(
        f"Other machines can reach {address}, so it needs a token. Set {TOKEN_VARIABLE} to a long secret, and send "
        "that in the header `Authorization: Bearer TOKEN`."
    )


def _is_loopback(address: str) -> bool:
    return ip_address(address).is_loopback
