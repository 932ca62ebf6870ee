"""The `shaken.json` that says what a folder holds, and who may write to that folder."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Generic, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from shaken._errors import ShakenError, explained
from shaken._store.files import (
    UNFINISHED_SUFFIX,
    Json,
    as_dict,
    checksum_of,
    locked,
    scratch_of,
    staged,
    sync,
    to_json,
    write_bytes,
    writing,
)
from shaken._store.identity import differences, without_pixels
from shaken._store.migrations import CHECKSUMS_SINCE, migrated

FORMAT = 4
MANIFEST = "shaken.json"
_LOCK = ".lock"
_HARMLESS = {_LOCK, ".DS_Store", "Thumbs.db", MANIFEST + UNFINISHED_SUFFIX}

Identity = TypeVar("Identity", bound=Struct, covariant=True)


class Document(Struct, frozen=True, kw_only=True, tag_field="kind"):
    """A JSON file of ours. Each subclass's tag is its kind."""

    format: int = FORMAT

    @classmethod
    def kind(cls) -> str:
        return str(cls.__struct_config__.tag)


class Manifest(Document, Generic[Identity], frozen=True, kw_only=True):
    finished: bool = False
    identity: Identity  # what work in one folder must share
    files: dict[str, str] = {}  # the SHA-256 of each file that is checked


class _Head(Struct, frozen=True):
    format: int
    kind: str
    finished: bool = True


AnyDocument = TypeVar("AnyDocument", bound=Document)
AnyManifest = TypeVar("AnyManifest", bound=Manifest[Struct])


def _damage_explained(path: Path) -> AbstractContextManager[None]:
    return explained(f"{path} is damaged", "Restore it, or run the job again into a new folder.")


def _read_head(path: Path) -> _Head:
    with _damage_explained(path):
        head = msgspec.json.decode(path.read_bytes(), type=_Head)
    if head.format > FORMAT:
        raise ShakenError(
            f"{path} has format {head.format}, and this shaken reads up to {FORMAT}. "
            "Upgrade shaken."
        )
    return head


def read_document(path: Path, form: type[AnyDocument]) -> AnyDocument:
    head = _read_head(path)
    with _damage_explained(path):
        document: Json = json.loads(path.read_bytes())
        stated = document.pop("checksum", None)
        # First, since it names the field at fault.
        record = msgspec.convert(migrated(document) | {"format": FORMAT}, form)
        if (stated is not None or head.format >= CHECKSUMS_SINCE) and stated != _checksum(document):
            raise ValueError("its checksum is wrong")
        return record


def document_bytes(document: Document) -> bytes:
    plain = as_dict(document)
    return (to_json(plain | {"checksum": _checksum(plain)}) + "\n").encode()


def _checksum(document: Json) -> str:
    """Of its values, so that other line ends or indents are no damage."""
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()


def finished_kind(folder: Path, wanted: str | None = None) -> str:
    """The kind of the finished result in `folder`."""
    if not (folder / MANIFEST).is_file():
        raise ShakenError(f"{folder} has no {MANIFEST}. Name a folder that shaken wrote.")
    head = _read_head(folder / MANIFEST)
    if wanted not in (None, head.kind):
        raise ShakenError(f"{folder} is of kind {head.kind!r}. Name a folder of kind {wanted!r}.")
    if not head.finished:
        raise ShakenError(f"{folder} is unfinished. Run the command that began it again.")
    return head.kind


def read_manifest(folder: Path, form: type[AnyManifest]) -> AnyManifest:
    """The manifest of a finished result."""
    finished_kind(folder, form.kind())
    return read_document(folder / MANIFEST, form)


def write_manifest(folder: Path, manifest: Manifest[Struct]) -> None:
    stored = replace(manifest, identity=without_pixels(manifest.identity))
    write_bytes(folder / MANIFEST, document_bytes(stored))


def write_result(folder: Path, manifest: Manifest[Struct], files: Mapping[str, bytes]) -> None:
    """All or nothing. The files are staged, and the new manifest then makes them the result."""
    with ExitStack() as staging:
        for name, content in files.items():
            scratch = staging.enter_context(staged(folder / name))
            scratch.write_bytes(content)
            sync(scratch)
        checksums = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
        write_manifest(folder, replace(manifest, finished=True, files=checksums))
    _settle(folder, checksums)


def _is_staged(path: Path, checksum: str) -> bool:
    return scratch_of(path).is_file() and checksum_of(scratch_of(path)) == checksum


def _settle(folder: Path, checksums: Mapping[str, str]) -> None:
    with writing(folder):
        for name, checksum in checksums.items():
            if _is_staged(folder / name, checksum):
                scratch_of(folder / name).replace(folder / name)


def checked_file(folder: Path, manifest: Manifest[Struct], name: str) -> Path:
    """Where the file of this name lies: a crash may have left it staged."""
    path, checksum = folder / name, manifest.files.get(name)
    if checksum is None or (path.is_file() and checksum_of(path) == checksum):
        return path
    if _is_staged(path, checksum):
        return scratch_of(path)
    raise ShakenError(
        f"{path} is missing, cut short or changed. Restore it, or run the job again into a new "
        "folder."
    )


def changed_since_written(path: Path) -> ShakenError:
    return ShakenError(
        f"{path} has been changed since shaken wrote it, so it is kept. Move or delete it, or "
        "write to another place."
    )


def require_unchanged(folder: Path, manifest: Manifest[Struct]) -> None:
    for name, checksum in manifest.files.items():
        path = folder / name
        if path.is_file() and checksum_of(path) != checksum and not _is_staged(path, checksum):
            raise changed_since_written(path)


def earlier_work(
    folder: Path, form: type[AnyManifest], identity: Struct | None = None
) -> AnyManifest | None:
    """The manifest of the same job in `folder`, or None if it is free. Refuses anything else."""
    if not folder.exists():
        return None
    if not folder.is_dir():
        raise ShakenError(f"{folder} is a file. Name a new or empty folder.")
    held = {entry.name for entry in folder.iterdir()} - _HARMLESS
    if not held:
        return None
    if MANIFEST not in held:
        raise ShakenError(f"{folder} already holds other files. Name a new or empty folder.")
    kind = _read_head(folder / MANIFEST).kind
    if kind != form.kind():
        raise ShakenError(
            f"{folder} already holds a result of kind {kind!r}. Name a new or empty folder."
        )
    manifest = read_document(folder / MANIFEST, form)
    changed = [] if identity is None else differences(manifest.identity, identity)
    if changed and not manifest.finished and held == {MANIFEST}:  # there is nothing to lose
        return None
    if changed:
        raise ShakenError(
            f"{folder} holds work that differs in {'; '.join(changed)}. "
            "Name a new folder, or delete that one."
        )
    return manifest


@contextmanager
def claim(folder: Path, form: type[AnyManifest], identity: Struct) -> Iterator[AnyManifest | None]:
    """Be the only writer of `folder`. Yields the manifest of the work to go on with, if any."""
    earlier_work(folder, form, identity)  # before the lock, whose file would litter the folder
    is_new = not folder.exists()
    try:
        with locked(folder, folder / _LOCK):
            earlier = earlier_work(folder, form, identity)
            if earlier is not None:
                _settle(folder, earlier.files)
                require_unchanged(folder, earlier)
            yield earlier
    finally:
        if is_new:
            with suppress(OSError):
                folder.rmdir()  # if the job was refused before it began
