"""A request's body -> its images, within limits that keep the memory bounded."""

import asyncio
import re
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import asynccontextmanager
from io import BytesIO
from typing import NamedTuple

from python_multipart.multipart import MultipartParser, MultipartState, parse_options_header
from starlette.requests import ClientDisconnect, Request

from shaken._data.decode import require_a_header
from shaken._data.images import Unreadable
from shaken._errors import cause, printable

MOST_BYTES, MOST_IMAGES = 2**26, 256  # of one request
_BYTES_IN_ALL, _IMAGES_IN_ALL = 2**28, 1024  # of those that wait
_SECONDS_TO_SEND = 60
_LONGEST_NAME = 200
_MOST_PARTS = 2000
_NOT_IN_TEXT = re.compile(rb"[\x00-\x08\x0e-\x1f]")


class Refusal(Exception):
    """A request that gets no decision."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Upload(NamedTuple):
    name: str
    content: bytes

    def unreadable(self, reason: object) -> Refusal:
        return Refusal(422, f"Can't read {self.name}: {reason}.")


@asynccontextmanager
async def received(request: Request, load: Counter[str]) -> AsyncIterator[list[Upload]]:
    """Until the block ends they count towards `load`, which all open requests share."""
    own = Counter[str]()

    def take(size: int, images: int) -> None:
        _require_size(own["bytes"] + size)
        if load["bytes"] + size > _BYTES_IN_ALL or load["images"] + images > _IMAGES_IN_ALL:
            raise Refusal(503, "Too many uploads are waiting. Try again shortly.")
        own.update(bytes=size, images=images)
        load.update(bytes=size, images=images)

    try:
        take(0, 1)
        yield await _read(request, take)
    finally:
        load.subtract(own)


def _require_size(size: int) -> None:
    if size > MOST_BYTES:
        raise Refusal(413, f"A request may hold up to {MOST_BYTES // 2**20} MiB.")


async def _read(request: Request, take: Callable[[int, int], None]) -> list[Upload]:
    """The files of a form, or else the body as one image."""
    _require_size(int(request.headers.get("content-length", 0)))

    async def chunks() -> AsyncGenerator[bytes, None]:
        async for chunk in request.stream():
            take(len(chunk), 0)
            yield chunk

    try:
        async with asyncio.timeout(_SECONDS_TO_SEND):
            content_type = request.headers.get("content-type", "")
            if content_type.lower().startswith("multipart/form-data"):
                files = await _files_of_a_form(content_type, chunks())
            else:
                content = b"".join([chunk async for chunk in chunks()])
                files = [(request.query_params.get("name", ""), content)]
    except (TimeoutError, ClientDisconnect):
        raise Refusal(408, f"The upload did not arrive within {_SECONDS_TO_SEND} s.") from None
    except ValueError as error:
        raise Refusal(400, f"The form can't be read: {cause(error)}") from None
    uploads = [Upload(printable(name or "upload")[-_LONGEST_NAME:], data) for name, data in files]
    if len(uploads) > MOST_IMAGES:
        raise Refusal(400, f"A request may hold up to {MOST_IMAGES} files.")
    if not uploads:
        raise Refusal(400, "The form holds no file. Send one, as with curl -F file=@image.jpg.")
    take(0, len(uploads) - 1)
    for upload in uploads:
        try:
            require_a_header(BytesIO(upload.content))
        except Unreadable as error:
            raise upload.unreadable(error) from None
    return uploads


class _Part:
    """Of a form. Its methods take what the parser finds, and a header too may arrive in pieces."""

    def __init__(self) -> None:
        self.headers, self.content = defaultdict[bytes, bytes](bytes), bytearray()
        self._header = b""

    def add_to_name(self, piece: bytes) -> None:
        self._header += piece.lower()

    def add_to_value(self, piece: bytes) -> None:
        self.headers[self._header] += piece

    def end_header(self) -> None:
        self._header = b""

    def stated(self, option: bytes) -> bytes | None:
        return parse_options_header(self.headers[b"content-disposition"])[1].get(option)

    def is_a_file(self) -> bool:
        return (
            self.stated(b"filename") is not None
            or self.headers[b"content-type"].lower().startswith(b"image/")
            or _NOT_IN_TEXT.search(self.content) is not None
        )


async def _files_of_a_form(
    content_type: str, chunks: AsyncIterator[bytes]
) -> list[tuple[str, bytes]]:
    """Their names and contents, in order. Raises ValueError if the form is malformed.

    Every part of a field that holds files counts, so that answers and files can't get out of step.
    Starlette's parser would take a part without a file name for text.
    """
    if not (boundary := parse_options_header(content_type)[1].get(b"boundary")):
        raise ValueError("its Content-Type names no boundary")
    parts: list[_Part] = []
    parser = MultipartParser(
        boundary,
        {
            "on_part_begin": lambda: parts.append(_Part()),
            "on_header_field": lambda data, start, end: parts[-1].add_to_name(data[start:end]),
            "on_header_value": lambda data, start, end: parts[-1].add_to_value(data[start:end]),
            "on_header_end": lambda: parts[-1].end_header(),
            "on_part_data": lambda data, start, end: parts[-1].content.extend(data[start:end]),
        },
    )
    async for chunk in chunks:
        parser.write(chunk)
        if len(parts) > _MOST_PARTS:
            raise ValueError(f"it has over {_MOST_PARTS:,} parts")
    if parser.state != MultipartState.END:
        raise ValueError("it ends before its closing boundary")
    fields = {b"file"} | {part.stated(b"name") for part in parts if part.is_a_file()}
    return [
        ((part.stated(b"filename") or b"").decode(errors="replace"), bytes(part.content))
        for part in parts
        if part.stated(b"name") in fields
    ]
