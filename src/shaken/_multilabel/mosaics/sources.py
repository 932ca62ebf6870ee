"""The source images of mosaics."""

import hashlib
import re

import numpy as np

from shaken._data.classes import require_known_level
from shaken._data.images import Images, Picture, Rows, Unreadable, as_uint8
from shaken._errors import ShakenError


def _pools(codes: Rows, part: str | None) -> dict[int, list[int]]:
    """Each class's rows. A part takes every n-th image, class by class."""
    match = re.fullmatch(r"(\d+)/(\d+)", "1/1" if part is None else str(part).replace(" ", ""))
    if match is None or not 1 <= int(match[1]) <= int(match[2]):
        raise ShakenError(f"--part takes K/N, as in 1/2 and 2/2, not {part!r}.")
    pools: dict[int, list[int]] = {}
    for row in np.argsort(codes, kind="stable")[int(match[1]) - 1 :: int(match[2])].tolist():
        pools.setdefault(int(codes[row]), []).append(row)
    if not pools:
        raise ShakenError(f"Part {part} of the data is empty. Use fewer parts.")
    return pools


class Sources:
    """Deals each class's images in a random order, and repeats none until all are used."""

    def __init__(
        self, images: Images, part: str | None, strict: bool, random: np.random.Generator
    ) -> None:
        if images.labels is None:
            raise ShakenError("Mosaics need labels. Use one folder a class, or pass --labels FILE.")
        require_known_level(images.labels, None)
        self.names = images.labels.names
        self._images, self._strict, self._random = images, strict, random
        self._pools = _pools(images.labels.codes, part)
        self._decks: dict[int, list[int]] = {code: [] for code in self._pools}
        self.classes = list(self._pools)
        self.unreadable: dict[int, str] = {}
        self.copies: dict[str, str] = {}  # an image -> the first one dealt with the same pixels
        self._firsts: dict[bytes, str] = {}
        self._dealt = hashlib.sha256()

    @property
    def fingerprint(self) -> str:
        """Of the pixels dealt so far."""
        return self._dealt.hexdigest()[:32]

    def _note(self, image: str, picture: Picture) -> Picture:
        digest = hashlib.sha256(picture.tobytes()).digest()
        self._dealt.update(digest)
        if self._firsts.setdefault(digest, image) != image:
            self.copies[image] = self._firsts[digest]
        return picture

    def draw(self, code: int) -> tuple[int, Picture]:
        while True:
            if not self._decks[code]:
                left = [row for row in self._pools[code] if row not in self.unreadable]
                if not left:
                    first = self._images.ids[self._pools[code][0]]
                    raise ShakenError(f"No image of the class of {first} can be read. Fix them.")
                self._decks[code] = self._random.permutation(left).tolist()
            row = self._decks[code].pop()
            try:
                return row, self._note(self._images.ids[row], _as_bytes(self._images[row]))
            except Unreadable as error:
                if self._strict:
                    raise error.stops(self._images.ids[row]) from error
                self.unreadable[row] = str(error)


def _as_bytes(picture: Picture) -> Picture:
    if picture.shape[2] not in (1, 3) or not (
        picture.dtype == np.uint8 or -0.02 <= picture.min() <= picture.max() <= 1.02
    ):
        raise ShakenError(
            "Mosaics need grey or colour images, not normalised. Pass them in [0, 1]."
        )
    return as_uint8(picture)
