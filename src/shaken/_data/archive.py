"""A zip of any other kind of data."""

import shutil
import tempfile
import weakref
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from shaken._data.images import Encoded, Images, Picture, Pictures, check_size, is_split
from shaken._errors import explained


@dataclass(eq=False)
class _Unpacked:
    """Its folder lasts as long as it does."""

    pictures: Pictures

    def __getitem__(self, row: int) -> Picture | Encoded:
        return self.pictures[row]


def read_zip(path: Path, read: Callable[[Path], Images]) -> Images:
    folder = Path(tempfile.mkdtemp(prefix="shaken-"))
    try:
        mend = "Copy it again, or unpack it yourself."
        with explained(f"Could not unpack {path}", mend), zipfile.ZipFile(path) as archive:
            check_size(path, sum(member.file_size for member in archive.infolist()))
            archive.extractall(folder / path.name)
        images = read(_inside_wrappers(folder / path.name))
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    pictures = _Unpacked(images.pictures)
    weakref.finalize(pictures, shutil.rmtree, folder, ignore_errors=True)
    return replace(images, pictures=pictures)


def _inside_wrappers(folder: Path) -> Path:
    """People zip a folder as often as its contents."""
    entries = [each for each in folder.glob("*") if not each.name.startswith((".", "__MACOSX"))]
    if len(entries) == 1 and entries[0].is_dir() and not is_split(entries[0].name):
        return _inside_wrappers(entries[0])
    return folder
