"""Image files under a folder: which are masks, and which `annotate --folders` sorted there."""

import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import islice
from pathlib import Path, PurePosixPath

import msgspec
import numpy as np
from msgspec import Struct

from shaken._data.decode import IMAGE_SUFFIXES, decode, holds_an_image
from shaken._data.images import Encoded, Images, Labels, natural_order
from shaken._data.reviews import PERSON
from shaken._data.selection import RARE_SPLITS, SPLITS, DataRequest, Glob, is_split, split_word
from shaken._errors import ShakenError, explained, listed, settle, warn
from shaken._store.files import checksum_of
from shaken._store.migrations import migrated_copies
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
_MASK = r"masks?|labels?|gt|ground[-_ ]?truth|seg|segmentation(s|class)?|trimaps?|annotations?"
_PICTURE = r"(jpeg)?images?|imgs?"
_MASK_WORD = re.compile(rf"(?<![a-z])({_MASK})(?![a-z])")
_PICTURE_WORD = re.compile(rf"(?<![a-z])({_PICTURE})(?![a-z])")
_AFFIX = re.compile(rf"^({_MASK}|{_PICTURE})[-_. ]|[-_. ]({_MASK}|{_PICTURE})$")

COPIES = ".shaken-copies.json"
UNKNOWN = "unknown"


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


def splits_of(paths: Sequence[str], request: DataRequest) -> tuple[str, ...]:
    """One folder named train may be a class. Two such names are splits, and so are the others."""
    tops = sorted({path.partition("/")[0] for path in paths if "/" in path})
    exact, loose = sum(map(is_split, tops)), sum("/" not in path for path in paths)
    if exact < 2 and (loose or not exact or not all(map(split_word, tops))):
        return ()
    if all(path.count("/") == 1 for path in paths):  # so there are no other class folders
        if request.labels == "folders":
            return ()
        keys = {top.casefold() for top in tops}
        is_doubtful = len(tops) > 1 and keys & {*RARE_SPLITS} and not keys & {*SPLITS["train"]}
        is_unsaid = (
            request.labels is None and request.split is None and not request.takes_all_splits
        )
        if is_doubtful and is_unsaid:
            settle(
                f"What are the folders {listed(tops)}?",
                {"classes": (), "splits": tuple(tops)},
                "Pass --labels folders for classes, or --split with one of them.",
            )
    return tuple(tops)


def read_folder(root: Path, paths: list[str], request: DataRequest) -> Images:
    """With the top folders below the splits as labels, if the request takes those."""
    splits = splits_of(paths, request)
    offered = () if request.takes_all_splits else splits
    if offered:
        if beside := sum("/" not in path for path in paths):
            warn(f"{beside:,} images lie beside the splits {listed(splits)}, and are left out.")
        prefix = request.choose(splits) + "/"
        paths = [path for path in paths if path.startswith(prefix)]
    # A name that isn't valid text can't go into a table as it is.
    names = [path.encode(errors="backslashreplace").decode() for path in paths]
    ids = list(map(image_key, names))
    # Not from the ids: here a backslash is part of a class's name, and separates nothing.
    below = [unicodedata.normalize("NFC", name).split("/")[bool(splits) :] for name in names]
    loose = [name for name, parts in zip(names, below, strict=True) if len(parts) <= 1]
    if not request.takes_own_labels or (request.labels is None and len(loose) == len(ids)):
        found = None
    elif loose and not request.keeps_unlabelled:
        raise ShakenError(
            f"{root / loose[0]} lies in no class folder. Move it into one, or pass --labels none."
        )
    else:
        rows = np.flatnonzero([len(parts) > 1 for parts in below])
        found = Labels.of([below[row][0] for row in rows]).spread(rows, len(ids))
        if request.labels is None:
            within = {name for parts in below for name in parts[1:-1] if name != parts[0]}
            found = replace(found, inner_folders=tuple(sorted(within, key=natural_order)))
    return Images(Files(root.resolve(), paths), np.arange(len(paths)), ids, found, offered)


def require_no_masks(names: Sequence[str]) -> None:
    """Masks give the label away, so no job takes them.

    As 1.png for 1.jpg, 1_mask.png for 1.png, masks/1 for images/1, or 1/mask for 1/image.
    """
    namesakes: dict[str, list[PurePosixPath]] = {}
    folders: dict[PurePosixPath, list[PurePosixPath]] = {}
    for path in map(PurePosixPath, only_images(names)):
        folders.setdefault(path.parent, []).append(path)
        stem = _without_suffixes(path).name.casefold()
        is_only_a_role = _MASK_WORD.fullmatch(stem) or _PICTURE_WORD.fullmatch(stem)
        name = f"{path.parent}/" if is_only_a_role else _AFFIX.sub("", stem)
        namesakes.setdefault(name, []).append(path)
    shared = (paths for paths in namesakes.values() if len(paths) > 1)
    pairs = [pair for paths in shared for pair in islice(_pairs(paths), 2)]
    pairs += [pair for paths in folders.values() for pair in islice(_alternating(paths), 2)]
    if len({mask for _, mask, _ in pairs}) > 1:  # one alone is chance
        picture, mask, glob = pairs[0]
        raise ShakenError(
            f"Files such as {str(mask)!r} and {str(picture)!r} are named alike, so one may be "
            f"the other's mask or copy. Choose the pictures, as with --glob {glob!r}, or pass "
            "--glob '*' if every file is a picture of its own."
        )


def _pairs(namesakes: list[PurePosixPath]) -> Iterator[tuple[PurePosixPath, PurePosixPath, str]]:
    """A picture, what may be its mask, and a pattern that leaves such masks out."""
    first_of_name: dict[PurePosixPath, PurePosixPath] = {}
    pictures = [path for path in namesakes if not _MASK_WORD.search(str(path).casefold())]
    for path in sorted(namesakes, key=lambda path: path.suffix.lower() == ".png"):
        if (first := first_of_name.setdefault(_without_suffixes(path), path)) != path:
            yield first, path, f"!*{path.suffix}"
        if word := _MASK_WORD.search(stem := path.stem.casefold()):
            glob = f"!*{stem[word.start() - 1 :]}.*" if word.start() else f"!{word[0]}*"
            others = (each for each in namesakes if not _MASK_WORD.search(each.stem.casefold()))
            yield from ((picture, path, glob) for picture in others)
        for folder in filter(lambda name: _MASK_WORD.search(name.casefold()), path.parent.parts):
            ending = re.sub(rf"(?i)^.+(?=[-_. ]({_MASK})$)", "*", folder)  # as in cat_mask
            for picture in pictures:
                if not _may_be_another_class(picture, path, folder):
                    yield picture, path, f"!{ending}/"


def _may_be_another_class(picture: PurePosixPath, mask: PurePosixPath, folder: str) -> bool:
    """A class may be called "mask" too, and the files of each class be numbered alike."""
    named_as_pictures = _PICTURE_WORD.search(str(picture.parent).casefold())
    lies_as_a_class = all(map(is_split, mask.parent.parent.parts))
    is_its_twin = _AFFIX.sub("", folder.casefold()) == picture.parent.name.casefold()
    is_alike = picture.suffix == mask.suffix and lies_as_a_class
    return is_alike and not (named_as_pictures or is_its_twin)


def _alternating(paths: list[PurePosixPath]) -> Iterator[tuple[PurePosixPath, PurePosixPath, str]]:
    """Of one folder in which about every other file is called a mask."""
    if _MASK_WORD.search(paths[0].parent.name.casefold()):
        return
    words = {path: _MASK_WORD.search(path.stem.casefold()) for path in paths}
    pictures = [path for path, word in words.items() if not word]
    if len(paths) / 3 <= len(pictures) <= 2 * len(paths) / 3:
        yield from ((pictures[0], path, f"!*{word[0]}*.*") for path, word in words.items() if word)


def _without_suffixes(path: PurePosixPath) -> PurePosixPath:
    """Some tools call the mask of 1.jpg 1.jpg.png."""
    path = path.with_suffix("")
    return path.with_suffix("") if path.suffix.lower() in IMAGE_SUFFIXES else path


class Copy(Struct, frozen=True):
    sha256: str
    by: str  # who gave its label: "person", "model" or UNKNOWN


class Copies(Struct, frozen=True):
    pool: str | None  # None if the record doesn't say, and then it has no checksums either
    files: dict[str, Copy]  # by CLASS/NAME


def read_copies(root: Path) -> Copies | None:
    with explained(f"Could not read {root / COPIES}", "Restore it, or name another folder."):
        if not (root / COPIES).is_file():
            return None
        record = msgspec.json.decode((root / COPIES).read_bytes())
        return msgspec.convert(migrated_copies(record), Copies)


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
