"""Colour with 16 bits a channel, of which Pillow keeps only the upper 8."""

import re
import sys
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import ImageOps

from shaken._data.formats import open_header
from shaken._data.images import Picture

_DEEP = re.compile(r"(RGB[AX]?);16([BLN])")
_OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_GREY_WITH_ALPHA = "LA;16B"


def has_deep_colour(image: Any) -> bool:
    """Of an image that is opened but not yet loaded."""
    if image.format == "PPM":
        return image.mode == "RGB" and image.tile[0][0] == "ppm" and int(image.tile[0][3][-1]) > 255
    if image.format not in ("PNG", "TIFF"):
        return False
    raw_mode = _raw_mode(image.tile[0][3])
    return raw_mode == _GREY_WITH_ALPHA or _DEEP.fullmatch(raw_mode) is not None


def read_deep_colour(image: Any, file: Path | IO[bytes]) -> Picture:
    if image.format == "PPM":
        return _read_ppm(image, file)
    layout = _DEEP.fullmatch(_raw_mode(image.tile[0][3]))
    if layout is None:  # a pixel's four bytes pass for RGBA
        values = np.ascontiguousarray(_decoded_as(image, "RGBA")).view(">u2")
    else:
        upper = _decoded_as(image, layout[0])
        # Told that the bytes come in the other order, Pillow keeps the lower ones.
        with open_header(file) as again:
            values = upper * np.uint16(256) + _decoded_as(
                again, f"{layout[1]};16{_OTHER_ORDER[layout[2]]}"
            )
    deep = values.astype(np.float32) / 65535
    if image.mode == "RGBA":
        return np.asarray(1 - deep[..., -1:] * (1 - deep[..., :-1]))
    if "transparency" in image.info:
        deep[(values == image.info["transparency"]).all(2)] = 1
    return deep[..., :3]


def _raw_mode(arguments: Any) -> str:
    return str(arguments if isinstance(arguments, str) else arguments[0])


def _decoded_as(image: Any, raw_mode: str) -> Picture:
    def changed(tile: Any) -> Any:
        arguments = raw_mode if isinstance(tile[3], str) else (raw_mode, *tile[3][1:])
        return tuple.__new__(type(tile), (*tile[:3], arguments))  # a named tuple since Pillow 11

    image.tile = list(map(changed, image.tile))
    image.load()
    with suppress(Exception):  # broken EXIF says nothing about the pixels
        image = ImageOps.exif_transpose(image)
    return np.asarray(image)


def _read_ppm(image: Any, file: Path | IO[bytes]) -> Picture:
    _, _, start, (*_, white) = image.tile[0]
    with file.open("rb") if isinstance(file, Path) else nullcontext(file) as stream:
        stream.seek(start)
        values = np.frombuffer(stream.read(6 * image.width * image.height), ">u2")
    deep = values.reshape(image.height, image.width, 3).astype(np.float32) / white
    return np.asarray(deep.clip(0, 1))
