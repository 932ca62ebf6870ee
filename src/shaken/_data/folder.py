"""Image files under a folder."""

import os
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from shaken._ambiguity import settle
from shaken._data.decode import IMAGE_SUFFIXES, decode, holds_an_image
from shaken._data.images import (
    RARE_SPLITS,
    SPLITS,
    Encoded,
    Images,
    Labels,
    Split,
    is_split,
    natural_order,
    split_word,
)
from shaken._data.selection import Glob
from shaken._errors import ShakenError, listed, warn
from shaken._store.tables import image_key

# What lies beside images, and needs no mention.
_NO_IMAGES = (
    ".cache", ".csv", ".db", ".html", ".ini", ".json", ".jsonl", ".md", ".parquet", ".py", ".tsv",
    ".txt", ".xml", ".xmp", ".yaml", ".yml", "license", "readme",
)  # fmt: skip
# Where operating systems and NAS boxes keep deleted files, snapshots and thumbnails.
_SYSTEM_FOLDERS = (
    "$recycle.bin", "system volume information", "__macosx", "network trash folder",
    "temporary items", "lost+found", "lost.dir", "@eadir", "@tmp", "@sharebin", "#recycle",
    "#snapshot", "@recycle", "@recently-snapshot", "@__thumb", "@transcode", "~snapshot",
    "recycler",
)  # fmt: skip


@dataclass(frozen=True)
class Files:
    root: Path
    paths: Sequence[str]

    def __getitem__(self, row: int) -> Encoded:
        return partial(decode, find_file(self.root, self.paths[row]))


def find_file(root: Path, name: str) -> Path:
    """In whichever Unicode form the file system spells it."""
    if name.isascii() or os.path.exists(root / name):  # noqa: PTH110 - Path raises on a long name
        return root / name
    path = root
    for part in Path(name).parts:
        same = (each for each in path.glob("*") if image_key(each.name) == image_key(part))
        path = next(same, path / part)
    return path


def list_files(root: Path, glob: Glob | None = None) -> list[str]:
    """Relative paths of all files but hidden ones, through links but never round a loop."""

    def refuse(error: OSError) -> None:
        folder = Path(error.filename)
        if glob is None or folder == root or glob.reaches(folder.relative_to(root).as_posix()):
            raise ShakenError(
                f"Can't list {folder} ({error.strerror}), so its images would be missing. Get "
                "access to it, or leave it out as in --glob '!FOLDER/**'."
            ) from error

    paths: list[str] = []
    for folder, children, names in os.walk(root, onerror=refuse, followlinks=True):
        here = Path(folder)
        above = {parent.resolve() for parent in (here, *here.parents)}
        children[:] = [
            child
            for child in children
            if not is_hidden(child) and (here / child).resolve() not in above
        ]
        for name in (name for name in names if "." not in name):
            try:
                (here / name).stat()  # a link to a drive that isn't mounted passes for a file
            except OSError as error:
                refuse(error)
        prefix = "".join(f"{part}/" for part in here.relative_to(root).parts)
        paths += [prefix + name for name in names if not is_hidden(name)]
    return sorted(paths, key=natural_order)


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name.casefold() in _SYSTEM_FOLDERS


def only_images(paths: Sequence[str]) -> list[str]:
    return [path for path in paths if "." + path.rpartition(".")[2].lower() in IMAGE_SUFFIXES]


def all_images(root: Path, paths: Sequence[str]) -> list[str]:
    """By their names, or else by their content. The user is told of other files."""
    found = set(only_images(paths))
    unknown = [p for p in paths if p not in found and not p.lower().endswith(_NO_IMAGES)]
    found |= {path for path in unknown if holds_an_image(root / path)}
    if found and (skipped := [path for path in unknown if path not in found]):
        warn(f"{len(skipped):,} files are no images, and are left out: {listed(skipped, 3)}.")
    return [path for path in paths if path in found]


def splits_of(paths: Sequence[str], split: Split, labels: str | None) -> tuple[str, ...]:
    """One folder named train may be a class. Two such names are splits, and so are the others."""
    tops = sorted({path.partition("/")[0] for path in paths if "/" in path})
    exact, loose = sum(map(is_split, tops)), sum("/" not in path for path in paths)
    if exact < 2 and (loose or not exact or not all(map(split_word, tops))):
        return ()
    if all(path.count("/") == 1 for path in paths):  # so there are no other class folders
        if labels == "folders":
            return ()
        keys = {top.casefold() for top in tops}
        is_doubtful = len(tops) > 1 and keys & {*RARE_SPLITS} and not keys & {*SPLITS["train"]}
        if is_doubtful and labels is None and split and split.asked is None:
            settle(
                f"What are the folders {listed(tops)}?",
                {"classes": (), "splits": tuple(tops)},
                "Pass --labels folders for classes, or --split with one of them.",
            )
    return tuple(tops)


def read_folder(root: Path, paths: list[str], split: Split | None, labels: str | None) -> Images:
    """`labels` is "folders", "none", or None to take them from the folders if there are any."""
    splits = () if split is None else splits_of(paths, split, labels)
    if split and splits:
        if beside := sum("/" not in path for path in paths):
            warn(f"{beside:,} images lie beside the splits {listed(splits)}, and are left out.")
        prefix = split.choose(splits) + "/"
        paths = [path for path in paths if path.startswith(prefix)]
    # A name that isn't valid text can't go into a table as it is.
    names = [path.encode(errors="backslashreplace").decode() for path in paths]
    ids = list(map(image_key, names))
    # Not from the ids: here a backslash is part of a class's name, and separates nothing.
    below = [unicodedata.normalize("NFC", name).split("/")[bool(splits) :] for name in names]
    loose = [name for name, parts in zip(names, below, strict=True) if len(parts) <= 1]
    if labels == "none" or (labels is None and len(loose) == len(ids)):
        found = None
    elif loose and (split is None or not split.keeps_unlabelled):
        raise ShakenError(
            f"{root / loose[0]} lies in no class folder. Move it into one, or pass --labels none."
        )
    else:
        rows = np.flatnonzero([len(parts) > 1 for parts in below])
        found = Labels.of([below[row][0] for row in rows]).spread(rows, len(ids))
        if labels is None:
            within = {name for parts in below for name in parts[1:-1] if name != parts[0]}
            found = replace(found, rivals=tuple(sorted(within, key=natural_order)))
    return Images(
        Files(root.resolve(), paths), np.arange(len(paths)), ids, found, splits if split else ()
    )
