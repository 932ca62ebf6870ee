"""The files of a multipart form. Starlette's parser takes a part without a file name for text."""

import re
from collections import defaultdict
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from python_multipart.multipart import MultipartParser, parse_options_header

_MOST_PARTS = 2000
_NOT_IN_TEXT = re.compile(rb"[\x00-\x08\x0e-\x1f]")


@dataclass
class _Part:
    headers: dict[bytes, bytes] = field(default_factory=lambda: defaultdict(bytes))
    content: bytearray = field(default_factory=bytearray)

    def stated(self, option: bytes) -> bytes | None:
        return parse_options_header(self.headers[b"content-disposition"])[1].get(option)

    def is_a_file(self) -> bool:
        return (
            self.stated(b"filename") is not None
            or self.headers[b"content-type"].lower().startswith(b"image/")
            or _NOT_IN_TEXT.search(self.content) is not None
        )


class _Form:
    """Collects what the parser finds. A header, too, may arrive in pieces."""

    def __init__(self) -> None:
        self.parts, self.is_whole = list[_Part](), False
        self._header_name = b""

    def begin_part(self) -> None:
        if len(self.parts) == _MOST_PARTS:
            raise ValueError(f"it has over {_MOST_PARTS:,} parts")
        self.parts.append(_Part())

    def add_to_header_name(self, data: bytes, start: int, end: int) -> None:
        self._header_name += data[start:end].lower()

    def add_to_header_value(self, data: bytes, start: int, end: int) -> None:
        self.parts[-1].headers[self._header_name] += data[start:end]

    def end_header(self) -> None:
        self._header_name = b""

    def add_to_content(self, data: bytes, start: int, end: int) -> None:
        self.parts[-1].content += data[start:end]

    def end(self) -> None:
        self.is_whole = True


async def files_of_a_form(
    content_type: str, chunks: AsyncIterator[bytes]
) -> list[tuple[str, bytes]]:
    """Their names and contents, in order. Raises ValueError if the form is malformed.

    Every part of a field that holds files counts, so that answers and files can't get out of step.
    """
    if not (boundary := parse_options_header(content_type)[1].get(b"boundary")):
        raise ValueError("its Content-Type names no boundary")
    form = _Form()
    parser = MultipartParser(
        boundary,
        {
            "on_part_begin": form.begin_part,
            "on_header_field": form.add_to_header_name,
            "on_header_value": form.add_to_header_value,
            "on_header_end": form.end_header,
            "on_part_data": form.add_to_content,
            "on_end": form.end,
        },
    )
    async for chunk in chunks:
        parser.write(chunk)
    if not form.is_whole:
        raise ValueError("it ends before its closing boundary")
    fields = {b"file"} | {part.stated(b"name") for part in form.parts if part.is_a_file()}
    return [
        ((part.stated(b"filename") or b"").decode(errors="replace"), bytes(part.content))
        for part in form.parts
        if part.stated(b"name") in fields
    ]
