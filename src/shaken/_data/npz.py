"""NumPy archives with `images`, and perhaps `labels` and `classes`."""

import re
import struct
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shaken._data.arrays import Stack
from shaken._data.images import Images, Labels, Split, check_size, split_word
from shaken._errors import ShakenError, explained, listed

_IMAGE_WORDS, _LABEL_WORDS = ("images", "imgs", "x"), ("labels", "targets", "y")
_ZIP_HEADER = struct.Struct("<26xHH")


def read_npz(path: Path, split: Split, labelled: bool) -> Images:
    mend = "Save it again with numpy.savez(file, images=..., labels=...), without object arrays."
    with explained(f"{path} is cut short or unreadable", mend), zipfile.ZipFile(path) as archive:
        members = {Path(info.filename).stem.casefold(): info for info in archive.infolist()}
        images, labels = _by_split(members, _IMAGE_WORDS), _by_split(members, _LABEL_WORDS)
        if not images:
            raise ShakenError(f"{path} holds {listed(members)}, but no 'images'. {mend}")
        name = "" if "" in images else split.choose(images)
        wanted = {"images": images[name], "labels": labels.get(name), "classes": "classes"}
        arrays = {
            role: _load(path, archive, members[key])
            for role, key in wanted.items()
            if key in members and (labelled or role == "images")
        }
        count = len(arrays["images"])
    names = arrays["classes"].astype(str).tolist() if "classes" in arrays else None
    found = Labels.of(arrays["labels"], names) if "labels" in arrays else None
    return Images.numbered(Stack(arrays["images"]), count, found, images if name else ())


def _by_split(members: Iterable[str], roles: Sequence[str]) -> dict[str, str]:
    """The members that are named as images, train_images or x_test are, by their split."""
    found: dict[str, str] = {}
    for role in roles:
        for member in members:
            words = re.split(r"[-_]", member)
            rest = "_".join(word for word in words if word != role)
            if role in words and (not rest or split_word(rest)):
                found.setdefault(rest, member)
    return found


def _load(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> NDArray[Any]:
    if member.compress_type != zipfile.ZIP_STORED:
        check_size(path, member.file_size)
        with archive.open(member) as packed:
            return np.lib.format.read_array(packed)
    # numpy.load can't map a member of an archive, and images may not fit in memory.
    with path.open("rb") as file:
        file.seek(member.header_offset)
        file.seek(sum(_ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size))), 1)
        np.lib.format.read_magic(file)
        shape, by_columns, dtype = np.lib.format.read_array_header_1_0(file)
        if dtype.hasobject:
            raise ValueError(f"{member.filename} holds pickled objects")
        order: Any = "F" if by_columns else "C"
        return np.asarray(np.memmap(path, dtype, "r", file.tell(), shape, order))
