"""Which picture a name means, where tools give it other folders ahead, or no extension."""

from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath

from shaken._data.decode import IMAGE_SUFFIXES


class PictureIndex:
    def __init__(self, pictures: Iterable[str]) -> None:
        self._by_stem: dict[str, dict[str, tuple[str, ...]]] = {}
        for picture in pictures:
            parts = _parts(picture)
            self._by_stem.setdefault(parts[-1], {})[picture] = parts

    def find(self, name: str) -> list[str]:
        """The picture of this very name, or else all whose paths end as it does."""
        own = _parts(name)
        alike = self._by_stem.get(own[-1], {})
        if name in alike:
            return [name]
        found = [picture for picture, parts in alike.items() if _end_alike(own, parts)]
        file = PurePosixPath(name).name
        return [picture for picture in found if PurePosixPath(picture).name == file] or found


def _parts(image: str) -> tuple[str, ...]:
    path = PurePosixPath(image.casefold())
    known = path.suffix in IMAGE_SUFFIXES or path.suffix == ".xml"
    last = path.stem if known else path.name
    return *path.parts[:-1], str(int(last)) if last.isdecimal() else last


def _end_alike(one: Sequence[str], other: Sequence[str]) -> bool:
    return all(a == b for a, b in zip(reversed(one), reversed(other), strict=False))
