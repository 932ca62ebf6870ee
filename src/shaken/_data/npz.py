"""NumPy archives with `images`, and perhaps `labels` and `classes`."""

import struct
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shaken._data.arrays import Stack
from shaken._data.images import Images, Labels, check_size
from shaken._errors import ShakenError, explained, listed

_ZIP_HEADER = struct.Struct("<26xHH")


def read_npz(path: Path, labelled: bool) -> Images:
    mend = "Save it again with numpy.savez(file, images=..., labels=...), without object arrays."
    with explained(f"{path} is cut short or unreadable", mend), zipfile.ZipFile(path) as archive:
        members = {Path(info.filename).stem.casefold(): info for info in archive.infolist()}
        if "images" not in members:
            raise ShakenError(f"{path} holds {listed(members)}, but no 'images'. {mend}")
        wanted = ("images", "labels", "classes") if labelled else ("images",)
        arrays = {name: _load(path, archive, members[name]) for name in wanted if name in members}
        count = len(arrays["images"])
    names = arrays["classes"].astype(str).tolist() if "classes" in arrays else None
    labels = Labels.of(arrays["labels"], names) if "labels" in arrays else None
    return Images.numbered(Stack(arrays["images"]), count, labels)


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
