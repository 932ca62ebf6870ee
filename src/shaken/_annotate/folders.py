"""A labelled pool as a folder for each class. It holds copies, and never touches the originals."""

import io
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
from PIL import Image

from shaken._data.decode import file_of
from shaken._data.images import Images, as_uint8, decoded
from shaken._errors import ShakenError, explained
from shaken._store.files import encoded, write_bytes, writing

_WRITTEN = ".shaken-copies.json"  # so that a later run removes only its own files
_NOT_IN_A_NAME = re.compile(r'[<>:"/\\|?*\x00-\x1f]|^[. ]|[. ]$')
_LONGEST_NAME = 200  # bytes


def require_free_for_folders(root: Path, data: object) -> None:
    if isinstance(data, str | os.PathLike) and root.resolve().is_relative_to(Path(data).resolve()):
        raise ShakenError("--folders lies inside the data, which would then hold the copies too.")
    is_free = not root.exists() or (root.is_dir() and not any(root.iterdir()))
    if not is_free and not (root / _WRITTEN).is_file():
        raise ShakenError(f"{root} already holds other files. Name a new or empty folder.")


def write_class_folders(root: Path, images: Images, labels: Sequence[str | None]) -> None:
    folders = _file_names([label for label in dict.fromkeys(labels) if label])
    files = _file_names(images.ids)
    paths = {
        row: f"{folders[label]}/{files[name]}{_lacking_suffix(images, row)}"
        for row, (name, label) in enumerate(zip(images.ids, labels, strict=True))
        if label
    }
    with explained(f"{root / _WRITTEN} is damaged", "Name a new folder."):
        listing = root / _WRITTEN
        earlier = (
            msgspec.json.decode(listing.read_bytes(), type=set[str]) if listing.exists() else set()
        )
    write_bytes(listing, encoded(sorted({*earlier, *paths.values()})))
    with writing(root):
        for stale in earlier - set(paths.values()):
            folder, name = (_NOT_IN_A_NAME.sub("_", part) for part in stale.split("/", 1))
            (root / folder / name).unlink(missing_ok=True)
            with suppress(OSError):
                (root / folder).rmdir()
        for row, path in paths.items():
            (root / path).parent.mkdir(exist_ok=True)
            (root / path).write_bytes(_content(images, row))
    write_bytes(listing, encoded(sorted(paths.values())))


def _file_names(names: Sequence[str]) -> dict[str, str]:
    """One that every system allows for each, and no two alike in any letter case."""
    found, taken = {}, set()
    for name in names:
        plain = name.encode(errors="replace")[-_LONGEST_NAME:].decode(errors="ignore")
        safe = plain = _NOT_IN_A_NAME.sub("_", plain)
        number = 1
        while safe.casefold() in taken:
            number += 1
            safe = f"{number}_{plain}"
        taken.add(safe.casefold())
        found[name] = safe
    return found


def _lacking_suffix(images: Images, row: int) -> str:
    file = file_of(images.source(row))
    if isinstance(file, Path):
        return ""
    return ".png" if file is None else f".{str(Image.open(file).format).lower()}"


def _content(images: Images, row: int) -> bytes:
    source = images.source(row)
    if (file := file_of(source)) is not None:
        return file.read_bytes() if isinstance(file, Path) else file.getvalue()
    picture, png = as_uint8(decoded(source)), io.BytesIO()
    Image.fromarray(picture if picture.shape[2] > 1 else picture[..., 0]).save(png, "PNG")
    return png.getvalue()
