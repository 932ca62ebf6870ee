"""The `shaken.json` that says what a folder holds, and who may write to that folder."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from shaken._errors import ShakenError, explained
from shaken._store.files import UNFINISHED_SUFFIX, Json, write_json, writing

FORMAT = 1
MANIFEST = "shaken.json"
_LOCK = ".lock"
_HARMLESS = {_LOCK, ".DS_Store", "Thumbs.db", MANIFEST + UNFINISHED_SUFFIX}


def read_versioned(path: Path) -> Json:
    with explained(f"{path} is damaged", "Restore it, or run the job again into a new folder."):
        document: Json = json.loads(path.read_bytes())
        document["kind"]
        newer = document["format"] > FORMAT
    if newer:
        raise ShakenError(
            f"{path} has format {document['format']}, and this shaken reads up to {FORMAT}. "
            "Upgrade shaken."
        )
    return document


def read_manifest(folder: Path, kind: str | None = None) -> Json:
    """The manifest of a finished result."""
    if not (folder / MANIFEST).is_file():
        raise ShakenError(f"{folder} has no {MANIFEST}. Name a folder that shaken wrote.")
    manifest = read_versioned(folder / MANIFEST)
    if kind is not None and manifest["kind"] != kind:
        raise ShakenError(
            f"{folder} is of kind {manifest['kind']!r}. Name a folder of kind {kind!r}."
        )
    if not manifest["finished"]:
        raise ShakenError(f"{folder} is unfinished. Run the command that began it again.")
    return manifest


def write_manifest(folder: Path, kind: str, identity: Json, body: Json, *, finished: bool) -> None:
    head = {"format": FORMAT, "kind": kind, "finished": finished, "identity": identity}
    write_json(folder / MANIFEST, head | body)


def earlier_work(folder: Path, kind: str, identity: Json | None = None) -> Json | None:
    """The manifest of the same job in `folder`, or None if it is free. Refuses anything else."""
    if not folder.exists():
        return None
    if not folder.is_dir():
        raise ShakenError(f"{folder} is a file. Name a new or empty folder.")
    if not (folder / MANIFEST).exists():
        if any(entry.name not in _HARMLESS for entry in folder.iterdir()):
            raise ShakenError(f"{folder} already holds other files. Name a new or empty folder.")
        return None
    manifest = read_versioned(folder / MANIFEST)
    if manifest["kind"] != kind:
        raise ShakenError(
            f"{folder} already holds a result of kind {manifest['kind']!r}. "
            "Name a new or empty folder."
        )
    only_begun = not manifest["finished"] and all(
        entry.name in {MANIFEST, *_HARMLESS} for entry in folder.iterdir()
    )
    wanted = json.loads(json.dumps(identity or {}))
    changed = [key for key in wanted if manifest["identity"].get(key) != wanted[key]]
    if changed and only_begun:  # there is nothing to lose
        return None
    if changed:
        raise ShakenError(
            f"{folder} holds work that differs in its {', '.join(changed)}. "
            "Name a new folder, or delete that one."
        )
    return manifest


@contextmanager
def claim(folder: Path, kind: str, identity: Json) -> Iterator[Json | None]:
    """Be the only writer of `folder`. Yields the manifest of the work to go on with, if any."""
    earlier_work(folder, kind, identity)  # before the lock, whose file would litter the folder
    lock = FileLock(folder / _LOCK, timeout=0)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise ShakenError(
                f"Another process is writing to {folder}. Wait for it, or name another place."
            ) from None
    try:
        yield earlier_work(folder, kind, identity)
    finally:
        lock.release()
