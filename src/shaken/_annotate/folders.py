"""A labelled pool as a folder for each class. Only its own, unchanged copies are ever removed."""

import hashlib
import io
import os
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from unicodedata import normalize

import pyarrow as pa
from PIL import Image

from shaken._annotate.result import LABELS
from shaken._data.decode import file_of, open_picture
from shaken._data.folder import COPIES, Copies, Copy, read_copies
from shaken._data.images import Images, Unreadable, as_uint8, decoded
from shaken._data.label_files import read_column
from shaken._data.sketches import picture_id
from shaken._errors import ShakenError, warn
from shaken._store.files import checksum_of, encoded, locked, write_bytes, writing
from shaken._store.manifest import changed_since_written
from shaken._store.tables import image_key

_POOL_ID = "copies.id"  # in the pool's folder, so that it moves with the pool
_REMOVED = ".removed-copies"  # there too, and hidden since the pool may lie in its data
_NOT_IN_A_NAME = re.compile(r'[<>:"/\\|?*\x00-\x1f]|^[. ]|[. ]$')
_LONGEST_NAME = 200  # bytes


class ClassFolders:
    """It is made before any labelling, and refuses then whatever can be foreseen."""

    def __init__(self, root: Path, pool: Path, data: object, images: Images) -> None:
        root = root.expanduser()
        self._root, self._pool, self._images = root, pool, images
        self._names = _file_names(images.ids)
        self._require_apart(data)
        is_free = not root.exists() or (root.is_dir() and not any(root.iterdir()))
        if not is_free and read_copies(root) is None:
            raise ShakenError(f"{root} already holds other files. Name a new or empty folder.")
        with writing(root):
            self._earlier = self._own_copies()

    def claim(self) -> None:
        """Once the pool's folder exists, and before its labels change."""
        if self._pool_id() is None:
            write_bytes(self._pool / _POOL_ID, secrets.token_hex(16).encode())
        with self._only_writer():
            self._record({name: copy for name, (_, copy) in self._earlier.items()})

    def write(self, labelled: pa.Table) -> None:
        """In an order that leaves every file whole and recorded, wherever it is interrupted."""
        images, table = self._images, labelled.to_pydict()
        folders = _file_names(table["label"])
        row_of = {name: row for row, name in enumerate(images.ids)}
        rows, wanted, contents = {}, {}, set()
        with self._only_writer():
            for name, label, by in zip(table["image"], table["label"], table["by"], strict=True):
                row = row_of[name]
                contents.add(checksum := _checksum(images, row))
                if label:
                    path = f"{folders[label]}/{self._names[name]}{_lacking_suffix(images, row)}"
                    rows[path], wanted[path] = row, Copy(checksum, by)
            stale = []
            for path, (file, copy) in self._own_copies().items():
                if path in wanted and wanted[path].sha256 == copy.sha256:
                    del rows[path]
                else:
                    stale.append((file, copy))
            self._remove(stale, contents)
            self._record(wanted)
            scratch = self._root / ".shaken-copy.partial"
            for path, row in rows.items():
                (self._root / path).parent.mkdir(exist_ok=True)
                scratch.write_bytes(_content(images, row))
                scratch.replace(self._root / path)

    def _require_apart(self, data: object) -> None:
        root = self._root.resolve()
        places = [Path(data).expanduser().resolve()] if isinstance(data, str | os.PathLike) else []
        if any(map(root.is_relative_to, places)):
            raise ShakenError(
                "--folders lies inside the data, which would then hold the copies too."
            )
        # A table, a list or a link can lead there too.
        for row in range(len(self._images)) if root.exists() else ():
            with suppress(Unreadable):
                if isinstance(file := file_of(self._images.source(row)), Path):
                    places.append(file.resolve())
        if any(place.is_relative_to(root) for place in places):
            raise ShakenError(f"The data lies inside {self._root}. Give --folders a new folder.")

    def _own_copies(self) -> dict[str, tuple[Path, Copy]]:
        """Those that are still there. Refuses any other file that could be in the way."""
        record = read_copies(self._root) or Copies(self._pool_id(), {})
        files = dict(self._files())
        recorded = {path: copy for path, copy in record.files.items() if path in files}
        if recorded and record.pool is None:
            recorded = self._confirmed_by_labels({path: files[path] for path in recorded})
        elif recorded and record.pool != self._pool_id():
            raise self._of_another_pool()
        names = {name.casefold() for name in self._names.values()}
        for path, file in files.items():
            if path in recorded:
                is_plain = file.is_file() and not file.is_symlink()
                if not is_plain or checksum_of(file) != recorded[path].sha256:
                    raise changed_since_written(file)
            elif names & {(name := Path(path.casefold())).name, name.stem}:
                raise ShakenError(
                    f"{file} is named like one of the pool's images, but the pool didn't put it "
                    "there. Move it away, or give --folders a new folder."
                )
        return {path: (files[path], copy) for path, copy in recorded.items()}

    def _files(self) -> Iterator[tuple[str, Path]]:
        for folder in self._root.glob("*"):
            if folder.is_dir() and not folder.name.startswith("."):
                if folder.is_symlink():
                    raise ShakenError(f"{folder} is a link. Give --folders a new folder.")
                yield from ((image_key(f"{folder.name}/{f.name}"), f) for f in folder.iterdir())

    def _confirmed_by_labels(self, files: dict[str, Path]) -> dict[str, Copy]:
        """An older record has only paths. The pool's table says which pictures belong there."""
        if not (self._pool / LABELS).is_file():
            raise self._of_another_pool()
        labels, pictures, givers = (
            read_column(self._pool / LABELS, [name]).cells for name in ("label", "picture", "by")
        )
        folders = _file_names(labels.values())
        names, confirmed = _file_names(labels), {}
        row_of = {name: row for row, name in enumerate(self._images.ids)}
        image_at = {
            f"{folders[label]}/{names[name]}": name for name, label in labels.items() if label
        }
        for path, file in files.items():
            name = image_at.get(path) or image_at.get(path.rpartition(".")[0])
            if name is None:
                raise self._of_another_pool()
            checksum, row = checksum_of(file), row_of.get(name)
            # The id of a picture that was no file comes from its pixels.
            is_a_copy = pictures[name] == f"p{checksum[:16]}" or (
                row is not None
                and picture_id(self._images, row) == pictures[name]
                and _checksum(self._images, row) == checksum
            )
            if not is_a_copy:
                raise changed_since_written(file)
            confirmed[path] = Copy(checksum, givers[name])
        return confirmed

    def _remove(self, stale: list[tuple[Path, Copy]], contents: set[str]) -> None:
        """A copy of a picture that has left the pool may be the last one, and is only moved."""
        kept = self._pool / _REMOVED
        for file, copy in stale:
            if copy.sha256 in contents:
                file.unlink()
            else:
                (kept / file.parent.name).mkdir(parents=True, exist_ok=True)
                shutil.move(file, kept / file.parent.name / f"{copy.sha256[:8]}_{file.name}")
            with suppress(OSError):
                file.parent.rmdir()
        if moved := sum(copy.sha256 not in contents for _, copy in stale):
            warn(f"{moved:,} pictures have left the pool. Their copies are moved to {kept}.")

    def _of_another_pool(self) -> ShakenError:
        return ShakenError(
            f"{self._root} holds another pool's copies. Give --folders a new folder."
        )

    def _pool_id(self) -> str | None:
        file = self._pool / _POOL_ID
        return file.read_text("utf-8") if file.is_file() else None

    def _record(self, files: dict[str, Copy]) -> None:
        write_bytes(self._root / COPIES, encoded(Copies(self._pool_id(), files)))

    @contextmanager
    def _only_writer(self) -> Iterator[None]:
        with locked(self._root, self._root / ".shaken-copies.lock"), writing(self._root):
            yield


def _file_names(names: Iterable[str | None]) -> dict[str, str]:
    """One that every system allows for each, and no two alike in any letter case."""
    found, taken = {}, set()
    for name in filter(None, dict.fromkeys(names)):
        plain = (
            normalize("NFC", name).encode(errors="replace")[-_LONGEST_NAME:].decode(errors="ignore")
        )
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
    return ".png" if file is None else f".{str(open_picture(file).format).lower()}"


def _checksum(images: Images, row: int) -> str:
    return hashlib.sha256(_content(images, row)).hexdigest()


def _content(images: Images, row: int) -> bytes:
    source = images.source(row)
    if (file := file_of(source)) is not None:
        return file.read_bytes() if isinstance(file, Path) else file.getvalue()
    picture, png = as_uint8(decoded(source)), io.BytesIO()
    Image.fromarray(picture if picture.shape[2] > 1 else picture[..., 0]).save(png, "PNG")
    return png.getvalue()
