"""Masks that lie among the pictures. They give the label away, so no job takes them."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import PurePosixPath

from shaken._data.folder import only_images
from shaken._errors import ShakenError

_MASK = r"masks?|labels?|gt|ground[-_ ]?truth|seg|segmentation(s|class)?|trimaps?|annotations?"
_PICTURE = r"(jpeg)?images?|imgs?"
_MASK_WORD = re.compile(rf"(?<![a-z])({_MASK})(?![a-z])")
_PICTURE_WORD = re.compile(rf"(?<![a-z])({_PICTURE})(?![a-z])")
_AFFIX = re.compile(rf"^({_MASK}|{_PICTURE})[-_. ]|[-_. ]({_MASK}|{_PICTURE})$")


def require_no_masks(names: Sequence[str]) -> None:
    """As 1.png for 1.jpg, 1_mask.png for 1.png, masks/1 for images/1, or 1/mask for 1/image."""
    namesakes: dict[str, list[PurePosixPath]] = {}
    for path in map(PurePosixPath, only_images(names)):
        stem = path.stem.casefold()
        is_only_a_role = _MASK_WORD.fullmatch(stem) or _PICTURE_WORD.fullmatch(stem)
        name = f"{path.parent}/" if is_only_a_role else _AFFIX.sub("", stem)
        namesakes.setdefault(name, []).append(path)
    shared = (paths for paths in namesakes.values() if len(paths) > 1)
    pairs = [pair for paths in shared for pair in islice(_pairs(paths), 2)]
    if len({mask for _, mask, _ in pairs}) > 1:  # one alone is chance
        picture, mask, glob = pairs[0]
        raise ShakenError(
            f"Files such as {str(mask)!r} and {str(picture)!r} have the same name, so one may be "
            f"the other's mask or copy. Choose the pictures, as with --glob {glob!r}, or pass "
            "--glob '*' if every file is a picture of its own."
        )


def _pairs(namesakes: list[PurePosixPath]) -> Iterator[tuple[PurePosixPath, PurePosixPath, str]]:
    """A picture, what may be its mask, and a pattern that leaves such masks out."""
    first_of_name: dict[PurePosixPath, PurePosixPath] = {}
    pictures = [path for path in namesakes if not _MASK_WORD.search(str(path).casefold())]
    for path in sorted(namesakes, key=lambda path: path.suffix.lower() == ".png"):
        if (first := first_of_name.setdefault(path.with_suffix(""), path)) != path:
            yield first, path, f"!*{path.suffix}"
        if word := _MASK_WORD.search(stem := path.stem.casefold()):
            glob = f"!*{stem[word.start() - 1 :]}.*" if word.start() else f"!{word[0]}*"
            others = (each for each in namesakes if not _MASK_WORD.search(each.stem.casefold()))
            yield from ((picture, path, glob) for picture in others)
        for folder in filter(lambda name: _MASK_WORD.search(name.casefold()), path.parent.parts):
            # A class may be called so too, and the files of each class be numbered alike.
            for picture in pictures:
                if picture.suffix != path.suffix or _PICTURE_WORD.search(
                    str(picture.parent).casefold()
                ):
                    yield picture, path, f"!**/{folder}/**"
