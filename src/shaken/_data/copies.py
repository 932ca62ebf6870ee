"""The record of a folder that `annotate --folders` wrote: its pool, and who gave each label."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import msgspec
from msgspec import Struct

from shaken._data.folder import find_file
from shaken._data.verdicts import PERSON
from shaken._errors import explained
from shaken._store.files import checksum_of
from shaken._store.tables import image_key

COPIES = ".shaken-copies.json"
UNKNOWN = "unknown"


class Copy(Struct, frozen=True):
    sha256: str
    by: str  # who gave its label: "person", "model" or UNKNOWN


class Copies(Struct, frozen=True):
    pool: str | None  # None in an older record, which is only a list of paths
    files: dict[str, Copy]  # by CLASS/NAME


def read_copies(root: Path) -> Copies | None:
    with explained(f"Could not read {root / COPIES}", "Restore it, or name another folder."):
        if not (root / COPIES).is_file():
            return None
        found = msgspec.json.decode((root / COPIES).read_bytes(), type=Copies | list[str])
    if isinstance(found, Copies):
        return found
    return Copies(None, dict.fromkeys(map(image_key, found), Copy("", UNKNOWN)))


def sorted_by_model(root: Path, names: Sequence[str]) -> set[str]:
    """The files whose class folder a pool's model chose, or may have chosen.

    The record may lie at any level above a file. A copy that was renamed or moved below it, as when
    its class got another name, is known by its content.
    """

    @cache
    def record_above(folder: Path) -> tuple[Path, Copies, dict[str, str]] | None:
        if (copies := read_copies(folder)) is not None:
            return folder, copies, {copy.sha256: copy.by for copy in copies.files.values()}
        return None if folder == folder.parent else record_above(folder.parent)

    def giver(file: Path) -> str:
        if (found := record_above(file.parent)) is None or not file.is_file():
            return PERSON
        top, copies, by_content = found
        if copy := copies.files.get(image_key(file.relative_to(top).as_posix())):
            return copy.by
        return UNKNOWN if copies.pool is None else by_content.get(checksum_of(file), PERSON)

    one_of_each_folder = {name.rpartition("/")[0]: name for name in names}.values()
    if not any(record_above(find_file(root, name).resolve().parent) for name in one_of_each_folder):
        return set()
    return {name for name in names if giver(find_file(root, name).resolve()) != PERSON}
