"""The checks that a request passes before an application sees it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from secrets import compare_digest

from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import HTTPConnection
from starlette.responses import JSONResponse
from starlette.status import HTTP_401_UNAUTHORIZED, HTTP_403_FORBIDDEN
from starlette.types import ASGIApp, Receive, Scope, Send


def guard(
    app: ASGIApp,
    host_names: Sequence[str],
    token: str | None,
    *,
    max_bytes: int,
    open_paths: Collection[str] = (),
    linked_paths: Collection[str] = (),
) -> ASGIApp:
    """Wrap an application in checks of a request's `Host`, `Origin`, token and size, in that order.

    `open_paths` need no token. `linked_paths` also take it as `?token=`, since a link cannot set a header.
    """
    app = RequestBodyLimitMiddleware(app, max_bytes)
    if token is not None:
        app = _TokenCheck(app, token, open_paths, linked_paths)
    return TrustedHostMiddleware(_OriginCheck(app), host_names, www_redirect=False)


@dataclass(frozen=True)
class _OriginCheck:
    """Refuse what another site's page sends. Starlette's CORS middleware would only hide the reply from that page."""

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self.app
        if scope["type"] != "lifespan" and not self._allows(HTTPConnection(scope)):
            app = JSONResponse({"detail": "Requests from other sites' pages are refused."}, HTTP_403_FORBIDDEN)
        await app(scope, receive, send)

    def _allows(self, request: HTTPConnection) -> bool:
        host = request.headers.get("host", "").lower()
        origin = request.headers.get("origin")
        return origin is None or origin.lower() in (f"http://{host}", f"https://{host}")


@dataclass(frozen=True)
class _TokenCheck:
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
