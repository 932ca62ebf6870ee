"""The `shaken.json` that says what a folder holds, and who may write to that folder."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Generic, TypeVar

import msgspec
from filelock import FileLock, Timeout
from msgspec import Struct

from shaken._errors import ShakenError, explained
from shaken._store.files import UNFINISHED_SUFFIX, write_json, writing
from shaken._store.identity import differences

FORMAT = 1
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
    _read_head(path)
    with _damage_explained(path):
        return msgspec.json.decode(path.read_bytes(), type=form)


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
    write_json(folder / MANIFEST, manifest)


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
            f"{folder} holds work that differs in its {', '.join(changed)}. "
            "Name a new folder, or delete that one."
        )
    return manifest


@contextmanager
def claim(folder: Path, form: type[AnyManifest], identity: Struct) -> Iterator[AnyManifest | None]:
    """Be the only writer of `folder`. Yields the manifest of the work to go on with, if any."""
    earlier_work(folder, form, identity)  # before the lock, whose file would litter the folder
    lock, is_new = FileLock(folder / _LOCK, timeout=0), not folder.exists()
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise ShakenError(
                f"Another process is writing to {folder}. Wait for it, or name another place."
            ) from None
    try:
        yield earlier_work(folder, form, identity)
    finally:
        lock.release()
        if is_new and not (folder / MANIFEST).exists():  # the job was refused before it began
            with suppress(OSError):
                (folder / _LOCK).unlink(missing_ok=True)
                folder.rmdir()
