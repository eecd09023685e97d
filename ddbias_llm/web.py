"""What the package's web servers share: where they listen, and whose requests they answer."""

import asyncio
import errno
import os
import re
import secrets
import socket
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from ipaddress import ip_address
from secrets import compare_digest

import uvicorn
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.requests import HTTPConnection
from starlette.responses import JSONResponse
from starlette.status import HTTP_400_BAD_REQUEST, HTTP_401_UNAUTHORIZED, HTTP_403_FORBIDDEN
from starlette.types import ASGIApp, Receive, Scope, Send

from ddbias_llm.errors import InputError

LOOPBACK = "127.0.0.1"
TOKEN_VARIABLE = "DDBIAS_SERVE_TOKEN"
SECONDS_TO_FINISH = 5  # that requests in progress get after Ctrl+C
SECONDS_TO_READ = 10  # that a client gets to take its reply, once the server is stopping

_SECONDS_BETWEEN_LOOKS = 0.1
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
        """The names by which this machine reaches the port."""
        return [*_LOOPBACK_NAMES, self._host]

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
            _Server(config).run([self.connection])

    @property
    def _address(self) -> str:
        return self.connection.getsockname()[0]

    @property
    def _host(self) -> str:
        if ip_address(self._address).is_unspecified:
            return socket.gethostname()
        return f"[{self._address}]" if ":" in self._address else self._address


class _Server(uvicorn.Server):
    """Stops even if a client does not read its reply. Uvicorn would wait for that connection without end."""

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        watch = asyncio.create_task(self._drop_stalled_readers())
        try:
            await super().shutdown(sockets)
        finally:
            watch.cancel()

    async def _drop_stalled_readers(self) -> None:
        deadlines: dict[asyncio.Transport, float] = {}
        while True:
            now = time.monotonic()
            for transport in [connection.transport for connection in self.server_state.connections]:
                if transport.get_write_buffer_size() and now > deadlines.setdefault(transport, now + SECONDS_TO_READ):
                    transport.abort()
            await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)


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


def guard(
    app: ASGIApp,
    host_names: Sequence[str],
    token: str | None,
    *,
    max_bytes: int,
    open_paths: Collection[str] = (),
    linked_paths: Collection[str] = (),
) -> ASGIApp:
    """Wrap an application in checks of who sends a request, and of its size.

    With a token, a request may have any `Host` and `Origin`, as it does behind a proxy. Another site's page cannot know
    the token, and no browser adds it by itself. `open_paths` need no token. `linked_paths` also take it as `?token=`,
    since a link cannot set a header.
    """
    app = RequestBodyLimitMiddleware(app, max_bytes)
    return _LocalCheck(app, host_names) if token is None else _TokenCheck(app, token, open_paths, linked_paths)


@dataclass(frozen=True)
class _LocalCheck:
    """Refuse what another site's page sends, also if it has made its own name lead to this machine.

    Starlette's CORS middleware would only hide the reply from that page.
    """

    app: ASGIApp
    host_names: Sequence[str]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = None if scope["type"] == "lifespan" else self._refusal(HTTPConnection(scope))
        await (refusal or self.app)(scope, receive, send)

    def _refusal(self, request: HTTPConnection) -> JSONResponse | None:
        host, origin = request.headers.get("host", "").lower(), request.headers.get("origin")
        advice = f"Behind a proxy, start the server with a secret in {TOKEN_VARIABLE}."
        if re.sub(r":\d+$", "", host) not in self.host_names:
            return JSONResponse({"detail": f"The Host header names another machine. {advice}"}, HTTP_400_BAD_REQUEST)
        if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
            return JSONResponse({"detail": f"Other sites' pages are refused. {advice}"}, HTTP_403_FORBIDDEN)
        return None


@dataclass(frozen=True)
class _TokenCheck:
    """Refuse a request that lacks the token."""

    app: ASGIApp
    token: str
    open_paths: Collection[str]
    linked_paths: Collection[str]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self.app
        if scope["type"] != "lifespan" and not self._allows(HTTPConnection(scope)):
            advice = "Open the link that the command printed" if self.linked_paths else "Send it as a bearer token"
            detail = f"The token is missing or wrong. {advice}."
            app = JSONResponse({"detail": detail}, HTTP_401_UNAUTHORIZED, {"WWW-Authenticate": "Bearer"})
        await app(scope, receive, send)

    def _allows(self, request: HTTPConnection) -> bool:
        path = request.scope["path"]
        if path in self.open_paths:
            return True
        scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
        offered = [credentials.strip()] if scheme.lower() == "bearer" else []
        if path in self.linked_paths:
            offered += request.query_params.getlist("token")
        return any(compare_digest(token.encode(), self.token.encode()) for token in offered)
