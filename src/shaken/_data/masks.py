"""Masks that lie among the pictures. They give the label away, so no job takes them."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import PurePosixPath

from shaken._data.decode import IMAGE_SUFFIXES
from shaken._data.folder import only_images
from shaken._data.images import is_split
from shaken._errors import ShakenError

_MASK = r"masks?|labels?|gt|ground[-_ ]?truth|seg|segmentation(s|class)?|trimaps?|annotations?"
_PICTURE = r"(jpeg)?images?|imgs?"
_MASK_WORD = re.compile(rf"(?<![a-z])({_MASK})(?![a-z])")
_PICTURE_WORD = re.compile(rf"(?<![a-z])({_PICTURE})(?![a-z])")
_AFFIX = re.compile(rf"^({_MASK}|{_PICTURE})[-_. ]|[-_. ]({_MASK}|{_PICTURE})$")


def require_no_masks(names: Sequence[str]) -> None:
    """As 1.png for 1.jpg, 1_mask.png for 1.png, masks/1 for images/1, or 1/mask for 1/image."""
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
