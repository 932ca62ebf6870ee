"""A zip of any other kind of data."""

import shutil
import tempfile
import weakref
import zipfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path, PurePosixPath

from shaken._ambiguity import settle
from shaken._data.copies import COPIES
from shaken._data.folder import is_hidden
from shaken._data.images import Images, check_size, is_split
from shaken._errors import ShakenError, explained
from shaken._store.files import locked

_PREFIX, _LOCK, _UNPACKED = "shaken-zip-", "lock", "unpacked"
_UTF8_FLAG = 0x800


def read_zip(path: Path, read: Callable[[Path], Images]) -> Images:
    _remove_abandoned()
    with ExitStack() as cleanup:
        folder = Path(tempfile.mkdtemp(prefix=_PREFIX))
        cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        cleanup.enter_context(locked(folder, folder / _LOCK))
        unpacked = folder / _UNPACKED / path.name
        mend = "Copy it again, or unpack it yourself."
        with explained(f"Could not unpack {path}", mend), zipfile.ZipFile(path) as archive:
            check_size(path, sum(member.file_size for member in archive.infolist()))
            _unpack(archive, unpacked)
        images = read(_inside_wrappers(unpacked))
        weakref.finalize(images.pictures, cleanup.pop_all().close)
    return images


def _remove_abandoned() -> None:
    """What killed jobs have left. A living job took its lock before it unpacked anything."""
    for unpacked in list(Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/{_UNPACKED}")):
        if unpacked.parent.is_symlink():  # anyone may have put it there
            continue
        with suppress(ShakenError):
            with locked(unpacked.parent, unpacked.parent / _LOCK):
                shutil.rmtree(unpacked, ignore_errors=True)
            shutil.rmtree(unpacked.parent, ignore_errors=True)


def _unpack(archive: zipfile.ZipFile, folder: Path) -> None:
    written: dict[int, zipfile.ZipInfo] = {}
    for member in archive.infolist():
        member.filename = _name_of(member)
        if is_hidden(name := PurePosixPath(member.filename).name) and name != COPIES:
            continue
        # By the file itself, since the file system may take two spellings for one name.
        earlier = written.setdefault(Path(archive.extract(member, folder)).stat().st_ino, member)
        settle(
            f"{archive.filename} holds two files named {member.filename!r}, so which is meant?",
            {"the earlier one": earlier.CRC, "the later one": member.CRC},
            "Give each file a name or a folder of its own.",
        )


def _name_of(member: zipfile.ZipInfo) -> str:
    """Many programs write UTF-8 without saying so, and some on Windows write backslashes."""
    name = member.filename.replace("\\", "/")
    with suppress(UnicodeError):
        return name if member.flag_bits & _UTF8_FLAG else name.encode("cp437").decode()
    return name


def _inside_wrappers(folder: Path) -> Path:
    """People zip a folder as often as its contents."""
    entries = [each for each in folder.glob("*") if not is_hidden(each.name)]
    if len(entries) == 1 and entries[0].is_dir() and not is_split(entries[0].name):
        return _inside_wrappers(entries[0])
    return folder
