"""Serves routes. It answers only its own page, and other machines only with a token."""

import asyncio
import ipaddress
import os
import secrets
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from urllib.parse import urlencode

import msgspec
import uvicorn
from starlette.applications import Starlette
from starlette.datastructures import MutableHeaders
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from shaken._errors import ShakenError, as_written, explained
from shaken._store.files import encoded

LOOPBACK = "127.0.0.1"
HEALTH = "/health"  # needs no token, since load balancers send none

_USUAL_PORT = 8765
_SHORTEST_TOKEN = 16
_SECONDS_TO_FINISH, _SECONDS_TO_LINGER = 30, 5
# A load balancer must be the one to close an idle connection, and some keep theirs for 600 s.
_SECONDS_IDLE = 620
_ADDED_BY_PROXIES = ("forwarded", "via", "x-forwarded-", "x-real-ip")
_ONLY_DIRECT = (
    "Without a token, shaken answers only direct HTTP/1.1 requests to 127.0.0.1. "
    "To use a proxy or another name, start it with a token in SHAKEN_TOKEN."
)
_NEEDS_THE_TOKEN = (
    "Open this page with ?token=TOKEN after its address, as shaken printed it. "
    "A program sends the header Authorization: Bearer TOKEN."
)
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; img-src 'self' data:; connect-src 'self'; "
    "style-src 'unsafe-inline'; script-src 'unsafe-inline'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def json_response(record: object, status: int = 200) -> Response:
    return Response(encoded(record), status, media_type="application/json")


def _is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def _is_direct(request: Request) -> bool:
    """Whether it came from this machine, as far as a request can show.

    Another site can point a name of its own at this machine. A proxy connects from here too, and
    nginx by default adds no header: before 1.30, it shows itself only by speaking HTTP/1.0.
    """
    return (
        _is_loopback(request.url.hostname)
        and request.scope["http_version"] == "1.1"
        and not any(name.startswith(_ADDED_BY_PROXIES) for name in request.headers)
    )


def _is_from_another_page(request: Request) -> bool:
    headers = request.headers
    if "sec-fetch-site" in headers:
        return headers["sec-fetch-site"] not in ("same-origin", "none")
    # Over plain HTTP a browser doesn't say, and a proxy may have replaced the host. But it lets
    # another page send JSON only with the server's consent (CORS), which is never given.
    is_json = headers.get("content-type") == "application/json"
    return _names_another_host(request, "origin") and not is_json


def _names_another_host(request: Request, header: str) -> bool:
    address = request.headers.get(header)
    return address is not None and address.split("/")[2:3] != [request.headers.get("host")]


def _has_token(request: Request, token: str) -> bool:
    scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
    given = (
        credentials.strip() if scheme.lower() == "bearer" else "",
        request.query_params.get("token", ""),
        request.cookies.get(_cookie_name(request), ""),
    )
    return any(secrets.compare_digest(each.encode(), token.encode()) for each in given)


def _cookie_name(request: Request) -> str:
    """A browser shares its cookies among all the ports of a host."""
    return f"shaken-{request.url.port or request.scope['server'][1]}"


def _to_the_page_with_a_cookie(request: Request, token: str) -> Response:
    """Neither names a path, so both hold below whichever one a proxy gives the page."""
    response = RedirectResponse(".", 303)
    is_encrypted = request.headers.get("x-forwarded-proto") == "https"
    response.set_cookie(_cookie_name(request), token, path=None, secure=is_encrypted, httponly=True)
    return response


def _answer_of_the_guard(request: Request, token: str | None) -> Response | None:
    """None lets the request through."""
    opens_the_page = (request.method, request.scope["path"]) == ("GET", "/")  # as any link may
    if not opens_the_page and _is_from_another_page(request):
        return PlainTextResponse("Only shaken's own page may ask this.", 403)
    if token is None:
        is_shown_elsewhere = any(_names_another_host(request, h) for h in ("origin", "referer"))
        if not _is_direct(request) or (is_shown_elsewhere and not opens_the_page):
            return PlainTextResponse(_ONLY_DIRECT, 403)
    elif request.scope["path"] != HEALTH and not _has_token(request, token):
        return PlainTextResponse(
            _NEEDS_THE_TOKEN, 401, {"WWW-Authenticate": 'Bearer realm="shaken"'}
        )
    elif opens_the_page and "token" in request.query_params:
        return _to_the_page_with_a_cookie(request, token)
    return None


class _Guard:
    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app, self._token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                headers.setdefault("Cache-Control", "no-store")
            await send(message)

        onwards = _answer_of_the_guard(Request(scope), self._token) or self._app
        await onwards(scope, receive, with_headers)


class _Lingering:
    """Drops the rest of a refused upload before the connection closes.

    Closing earlier resets it, and the client sees a broken pipe or a proxy's 502, not the refusal.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_more = True

        async def received() -> Message:
            nonlocal has_more
            message = await receive()
            has_more = message.get("more_body", False)
            return message

        async def kept_open(message: Message) -> None:
            await send({**message, "more_body": True})

        await self._app(scope, received, kept_open)
        with suppress(TimeoutError):
            async with asyncio.timeout(_SECONDS_TO_LINGER):
                while has_more:
                    await received()
        await send({"type": "http.response.body"})


def guarded_app(routes: list[Route], token: str | None) -> Starlette:
    def bad_input(_: Request, error: Exception) -> Response:
        return PlainTextResponse(as_written(error), 400)

    app = Starlette(
        routes=routes,
        middleware=[Middleware(_Lingering), Middleware(_Guard, token)],
        exception_handlers={ShakenError: bad_input, msgspec.DecodeError: bad_input},
    )
    app.router.redirect_slashes = False  # that redirect would lead past a proxy
    return app


def token_for(host: str) -> str | None:
    token = os.environ.get("SHAKEN_TOKEN")
    if token is not None and len(token) < _SHORTEST_TOKEN:
        raise ShakenError(f"SHAKEN_TOKEN needs {_SHORTEST_TOKEN} characters or more.")
    return token or (None if _is_loopback(host) else secrets.token_urlsafe(24))


def _listener(host: str, port: int | None) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with explained(f"Could not listen at {host}", "Name another --port or --host."):
        try:
            return socket.create_server(
                (host, _USUAL_PORT if port is None else port), family=family
            )
        except OSError:
            if port is not None:
                raise
            return socket.create_server((host, 0), family=family)


@contextmanager
def serving(routes: list[Route], host: str, port: int | None) -> Iterator[str]:
    """Yields the address to open. The server runs in a thread of its own."""
    token = token_for(host)
    app = guarded_app(routes, token)
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        timeout_keep_alive=_SECONDS_IDLE,
    )
    server = uvicorn.Server(config)
    with _listener(host, port) as listener:
        # Connections inherit it. Without it, a body waits 40 ms for the ACK of its headers.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        name = f"[{host}]" if ":" in host else host
        name = socket.gethostname() if host in ("0.0.0.0", "::") else name
        address = f"http://{name}:{listener.getsockname()[1]}/"
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield address if token is None else f"{address}?{urlencode({'token': token})}"
        finally:
            server.should_exit = True
            thread.join(_SECONDS_TO_FINISH)
