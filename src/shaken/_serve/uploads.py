"""A request's body -> its images, within limits that keep the memory bounded."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from io import BytesIO

from starlette.requests import ClientDisconnect, Request

from shaken._data.decode import require_a_header
from shaken._data.images import Unreadable
from shaken._errors import cause, printable
from shaken._serve.decider import unreadable_upload
from shaken._serve.forms import files_of_a_form
from shaken._serve.records import Refusal, Upload

MOST_BYTES, MOST_IMAGES = 2**26, 256  # of one request
_BYTES_IN_ALL, _IMAGES_IN_ALL = 2**28, 1024  # of those that wait
_SECONDS_TO_SEND = 60
_LONGEST_NAME = 200


class Load:
    """What the open requests hold. Only the server's own thread counts."""

    def __init__(self) -> None:
        self.bytes = self.images = 0

    @contextmanager
    def share(self) -> Iterator["Share"]:
        own = Share(self)
        try:
            own.take(images=1)
            yield own
        finally:
            self.bytes, self.images = self.bytes - own.bytes, self.images - own.images


class Share:
    def __init__(self, whole: Load) -> None:
        self._whole, self.bytes, self.images = whole, 0, 0

    def take(self, size: int = 0, images: int = 0) -> None:
        whole = self._whole
        _require_size(self.bytes + size)
        if whole.bytes + size > _BYTES_IN_ALL or whole.images + images > _IMAGES_IN_ALL:
            raise Refusal(503, "Too many uploads are waiting. Try again shortly.")
        self.bytes, whole.bytes = self.bytes + size, whole.bytes + size
        self.images, whole.images = self.images + images, whole.images + images


def _require_size(size: int) -> None:
    if size > MOST_BYTES:
        raise Refusal(413, f"A request may hold up to {MOST_BYTES // 2**20} MiB.")


async def read_uploads(request: Request, share: Share) -> list[Upload]:
    """The files of a form, or else the body as one image."""
    _require_size(int(request.headers.get("content-length", 0)))

    async def chunks() -> AsyncGenerator[bytes, None]:
        async for chunk in request.stream():
            share.take(len(chunk))
            yield chunk

    try:
        async with asyncio.timeout(_SECONDS_TO_SEND):
            content_type = request.headers.get("content-type", "")
            if content_type.lower().startswith("multipart/form-data"):
                files = await files_of_a_form(content_type, chunks())
            else:
                content = b"".join([chunk async for chunk in chunks()])
                files = [(request.query_params.get("name", ""), content)]
    except (TimeoutError, ClientDisconnect):
        raise Refusal(408, f"The upload did not arrive within {_SECONDS_TO_SEND} s.") from None
    except ValueError as error:
        raise Refusal(400, f"The form can't be read: {cause(error)}") from None
    uploads = [Upload(_name(name), content) for name, content in files]
    if len(uploads) > MOST_IMAGES:
        raise Refusal(400, f"A request may hold up to {MOST_IMAGES} files.")
    if not uploads:
        raise Refusal(400, "The form holds no file. Send one, as with curl -F file=@image.jpg.")
    share.take(images=len(uploads) - 1)
    for upload in uploads:
        try:
            require_a_header(BytesIO(upload.content))
        except Unreadable as error:
            raise unreadable_upload(upload, error) from None
    return uploads


def _name(given: str) -> str:
    return printable(given or "upload")[-_LONGEST_NAME:]
