"""Serves the review page. It answers only its own page, and other machines only with a token."""

import ipaddress
import os
import secrets
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol, TypeVar
from urllib.parse import urlencode

import msgspec
import uvicorn
from msgspec import Struct
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, RedirectResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from shaken._data.verdicts import ALONE
from shaken._errors import ShakenError, explained
from shaken._page.html import served_review
from shaken._page.queue import Queue, Queued
from shaken._store.files import encoded

LOOPBACK = "127.0.0.1"

_USUAL_PORT = 8765
_MOST_BYTES = 2**20
_SHORTEST_TOKEN = 16
_SECONDS_TO_FINISH = 30
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; img-src 'self' data:; connect-src 'self'; "
    "style-src 'unsafe-inline'; script-src 'unsafe-inline'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}

Sent = TypeVar("Sent")


class LiveQueue(Queue, frozen=True, kw_only=True):
    done: int
    left: int  # about so many, or 0 if that is not known
    situation: str
    finished: bool


class SentVerdict(Struct, frozen=True):
    image: str
    picture: str
    label: str | None  # "" skips the picture, and None takes a verdict back
    judged: str = ALONE


class EarlierVerdicts(Struct, frozen=True):
    counts: list[tuple[str, int]]  # of each label
    images: list[Queued]  # the latest with the label that was asked for


class _ClassChange(Struct, frozen=True):
    name: str
    old: str | None = None


class Desk(Protocol):
    """What the page works on. Any thread may call it."""

    def queue(self, reviewer: str) -> LiveQueue: ...
    def record(self, verdicts: list[SentVerdict]) -> None: ...
    def reviewed(self, label: str, count: int) -> EarlierVerdicts: ...
    def change_class(self, old: str | None, name: str) -> None: ...
    def jpeg(self, row: int, picture: str, small: bool) -> bytes | None: ...


def review_routes(desk: Desk) -> list[Route]:
    html = served_review()

    def queue(request: Request) -> Response:
        return json_response(desk.queue(request.query_params.get("reviewer", "")))

    def reviewed(request: Request) -> Response:
        asked = request.query_params
        count = msgspec.convert(asked.get("count", 0), int, strict=False)
        return json_response(desk.reviewed(asked.get("label", ""), count))

    def picture(request: Request) -> Response:
        jpeg = desk.jpeg(**request.path_params, small="small" in request.query_params)
        if jpeg is None:
            return PlainTextResponse("There is no such picture.", 404)
        return Response(
            jpeg, headers={"Cache-Control": "private, max-age=3600"}, media_type="image/jpeg"
        )

    async def verdicts(request: Request) -> Response:
        await run_in_threadpool(desk.record, await _body(request, list[SentVerdict]))
        return json_response({})

    async def classes(request: Request) -> Response:
        change = await _body(request, _ClassChange)
        await run_in_threadpool(desk.change_class, change.old, change.name)
        return json_response({})

    return [
        Route("/", lambda _: HTMLResponse(html)),
        Route("/queue", queue),
        Route("/reviewed", reviewed),
        Route("/pictures/{row:int}/{picture}", picture),
        Route("/verdicts", verdicts, methods=["POST"]),
        Route("/classes", classes, methods=["POST"]),
    ]


def json_response(record: object, status: int = 200) -> Response:
    return Response(encoded(record), status, media_type="application/json")


async def _body(request: Request, form: type[Sent]) -> Sent:
    body = b""
    async for chunk in request.stream():
        body += chunk
        if len(body) > _MOST_BYTES:
            raise ShakenError(f"A request may hold up to {_MOST_BYTES:,} bytes.")
    return msgspec.json.decode(body, type=form)


def _is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def _refusal(request: Request, token: str | None) -> Response | None:
    headers, cookie = request.headers, f"shaken-{request.url.port}"
    if token is None:
        # Another site can point a name of its own at this machine.
        if not _is_loopback(request.url.hostname):
            return PlainTextResponse("Open this page at 127.0.0.1.", 403)
    elif secrets.compare_digest(request.query_params.get("token", "").encode(), token.encode()):
        onwards = RedirectResponse(".", 303)
        onwards.set_cookie(cookie, token, httponly=True, samesite="lax")
        return onwards
    else:
        given = (
            request.cookies.get(cookie, ""),
            headers.get("authorization", "").removeprefix("Bearer "),
        )
        if not any(secrets.compare_digest(each.encode(), token.encode()) for each in given):
            return PlainTextResponse("Open the address that shaken printed, with its token.", 401)
    is_foreign = headers.get("sec-fetch-site", "none") not in ("same-origin", "none")
    if (origin := headers.get("origin")) is not None:
        is_foreign |= origin.partition("://")[2] != headers.get("host")
    if is_foreign and (request.method, request.url.path) != ("GET", "/"):
        return PlainTextResponse("Only shaken's own page may ask this.", 403)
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

        onwards = _refusal(Request(scope), self._token) or self._app
        await onwards(scope, receive, with_headers)


def guarded_app(routes: list[Route], token: str | None) -> Starlette:
    def bad_input(_: Request, error: Exception) -> Response:
        return PlainTextResponse(str(error), 400)

    return Starlette(
        routes=routes,
        middleware=[Middleware(_Guard, token)],
        exception_handlers={ShakenError: bad_input, msgspec.DecodeError: bad_input},
    )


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
    server = uvicorn.Server(
        uvicorn.Config(app, log_config=None, access_log=False, lifespan="off", ws="none")
    )
    with _listener(host, port) as listener:
        name = (
            socket.gethostname()
            if host in ("0.0.0.0", "::")
            else f"[{host}]"
            if ":" in host
            else host
        )
        address = f"http://{name}:{listener.getsockname()[1]}/"
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield address if token is None else f"{address}?{urlencode({'token': token})}"
        finally:
            server.should_exit = True
            thread.join(_SECONDS_TO_FINISH)
