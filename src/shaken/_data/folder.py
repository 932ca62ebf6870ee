"""Image files under a folder."""

import os
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from shaken._data.decode import IMAGE_SUFFIXES, decode
from shaken._data.images import Images, Labels, Picture, Split, is_split, natural_order
from shaken._errors import ShakenError
from shaken._store.tables import image_key


@dataclass(frozen=True)
class Files:
    root: Path
    paths: Sequence[str]

    def __getitem__(self, row: int) -> Picture:
        return decode(self.root / self.paths[row])


def list_files(root: Path) -> list[str]:
    """Relative paths of all files but hidden ones, through links but never round a loop."""
    paths: list[str] = []
    for folder, children, names in os.walk(root, followlinks=True):
        here = Path(folder)
        above = {parent.resolve() for parent in (here, *here.parents)}
        children[:] = [
            child
            for child in children
            if not child.startswith((".", "__MACOSX", "@eaDir"))
            and (here / child).resolve() not in above
        ]
        prefix = "".join(f"{part}/" for part in here.relative_to(root).parts)
        paths += [prefix + name for name in names if not name.startswith(".")]
    return sorted(paths, key=natural_order)


def only_images(paths: Sequence[str]) -> list[str]:
    return [path for path in paths if "." + path.rpartition(".")[2].lower() in IMAGE_SUFFIXES]


def read_folder(root: Path, paths: list[str], split: Split, labels: str | None) -> Images:
    """`labels` is "folders", "none", or None to take them from the folders if there are any."""
    tops = sorted({path.partition("/")[0] for path in paths})
    splits = tuple(tops) if all(map(is_split, tops)) else ()
    if splits:
        prefix = split.choose(splits) + "/"
        paths = [path for path in paths if path.startswith(prefix)]
    # A name that isn't valid text can't go into a table as it is.
    names = [path.encode(errors="backslashreplace").decode() for path in paths]
    ids = list(map(image_key, names))
    # Not from the ids: here a backslash is part of a class's name, and separates nothing.
    below = [unicodedata.normalize("NFC", name).split("/")[bool(splits) :] for name in names]
    loose = [name for name, parts in zip(names, below, strict=True) if len(parts) == 1]
    if labels == "none" or (labels is None and len(loose) == len(ids)):
        found = None
    elif loose:
        raise ShakenError(
            f"{root / loose[0]} lies in no class folder. Move it into one, or pass --labels none."
        )
    else:
        nested = labels is None and max(map(len, below)) > 2
        found = replace(Labels.of([parts[0] for parts in below]), guessed=nested)
    return Images(Files(root.resolve(), paths), np.arange(len(paths)), ids, found, splits)
