"""Pictures of several classes, made from pictures of one. No torch."""

import hashlib
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from msgspec import UNSET
from msgspec.structs import asdict, astuple, replace
from PIL import Image, ImageOps

from shaken._data.classes import SEPARATOR, require_joinable, require_known_level
from shaken._data.images import Images, Picture, Rows, Unreadable, as_uint8, name_unreadable
from shaken._data.open import describe_data
from shaken._engine.options import DataOptions
from shaken._errors import ShakenError, explained, require_choice, require_count, warn
from shaken._multilabel.records import MosaicIdentity, MosaicManifest, MosaicObject, MosaicSummary
from shaken._progress import progress_bar
from shaken._report.page import Page, Step
from shaken._report.result import Result
from shaken._store.files import Location, staged, write_bytes
from shaken._store.manifest import claim, earlier_work, write_manifest
from shaken._store.tables import csv_line

LAYOUTS = ("grid", "scatter")
MOST_OBJECTS = 4

_SCATTER_TILES = 3  # the picture's side, in sides of a source image
_SCATTER_SIDES = (0.28, 0.6)  # an object's side, as a share of the picture's
_MOST_PICTURES = 1_000_000
_LARGEST_DEFAULT_TILE = 224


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


class Place(NamedTuple):
    left: int
    top: int
    side: int


def arrange(
    layout: str, tile: int, most: int, random: np.random.Generator
) -> tuple[int, list[Place]]:
    """The picture's side, and places that don't overlap."""
    if layout == "grid":
        return 2 * tile, [Place(x * tile, y * tile, tile) for y in (0, 1) for x in (0, 1)]
    side, count = _SCATTER_TILES * tile, random.integers(1, most + 1)
    while True:
        places: list[Place] = []
        for size in (
            np.sort(random.uniform(*_SCATTER_SIDES, count) * side)[::-1].astype(int).tolist()
        ):
            tries = (
                Place(x, y, size)
                for x, y in random.integers(side - size + 1, size=(50, 2)).tolist()
            )
            free = next(
                (new for new in tries if not any(_overlap(new, old) for old in places)), None
            )
            if free is None:
                break
            places.append(free)
        else:
            return side, places


def _overlap(one: Place, other: Place) -> bool:
    return all(-one.side < one[axis] - other[axis] < other.side for axis in (0, 1))


def paint(side: int, places: Sequence[Place], pictures: Sequence[Picture]) -> Image.Image:
    """From uint8 pictures. Gaps get their edges' mean colour, so that digits keep their ground."""
    edges = [
        np.concatenate([p[0], p[-1], p[:, 0], p[:, -1]]).mean(0) * np.ones(3) for p in pictures
    ]
    canvas = Image.new("RGB", (side, side), tuple(np.mean(edges, 0).round().astype(int).tolist()))
    for place, picture in zip(places, pictures, strict=True):
        image = Image.fromarray(picture if picture.shape[2] == 3 else picture[..., 0])
        canvas.paste(ImageOps.fit(image, (place.side, place.side)), place[:2])
    return canvas if any(picture.shape[2] == 3 for picture in pictures) else canvas.convert("L")


@dataclass(repr=False)
class Mosaics(Result):
    """A folder of mosaics. Its table has a row for each object. It can stand for its folder."""

    folder: Path
    _figures: MosaicSummary
    _objects: list[MosaicObject]

    @property
    def truth(self) -> Path:
        return self.folder / "labels.csv"

    def __fspath__(self) -> str:
        return str(self.folder)

    @property
    def _summary(self) -> MosaicSummary:
        return self._figures

    def to_arrow(self) -> pa.Table:
        return pa.Table.from_pylist([asdict(each) for each in self._objects])

    def _page(self) -> Page:
        told = self._figures
        made = f"{told.images:,} {told.layout} pictures with {told.objects:,} objects"
        score = Step("score them", "shaken predict MODEL MOSAICS --views auto --out scores.csv")
        return Page(
            "Mosaics", made, [], decision=[f"Their classes are in {self.truth}."], steps=[score]
        )


def mosaic(
    data: object,
    *,
    out: Location,
    count: int = 500,
    layout: str = "grid",
    skew: float = 0.0,
    part: str | None = None,
    tile: int | None = None,
    labels: Location | None = None,
    label_column: str | None = None,
    split: str | None = None,
    glob: str | None = None,
    limit: int | None = None,
    seed: int = 0,
    strict: bool = False,
    progress: bool = True,
) -> Mosaics:
    """Write `count` pictures of different classes, with `labels.csv` and `objects.csv`.

    Args:
        layout: "grid" is four objects, two by two. "scatter" is one to four of any size, anywhere.
        skew: The k-th class, in a seeded order, is drawn in proportion to k^-skew.
        part: "1/2" and "2/2" draw from disjoint halves of the data, whatever the seed.
        tile: A source image's side in pixels. By default its own, up to 224.
    """
    require_count("--count", count, most=_MOST_PICTURES)
    require_count("--tile", tile, least=4, most=2048)
    require_choice("--layout", layout, LAYOUTS)
    if not 0 <= skew <= 10 or math.isnan(skew):
        raise ShakenError(f"--skew must lie from 0 to 10, not {skew!r}.")
    folder = Path(out)
    earlier_work(folder, MosaicManifest)
    images = DataOptions(labels, split, limit, seed, label_column, glob).open(data)
    new_painter = partial(_Painter, images, part, layout, skew, tile, seed, strict)
    painter, names = new_painter(), [f"{at:0{max(len(str(count)), 5)}}.png" for at in range(count)]
    identity = MosaicIdentity(
        images.fingerprint(),
        describe_data(data),
        layout,
        int(count),
        skew,
        part,
        painter.tile,
        seed,
    )

    with claim(folder, MosaicManifest, identity) as earlier:
        finished = earlier is not None and earlier.finished
        if not finished:
            write_manifest(folder, MosaicManifest(identity=identity))
        if earlier is not None and earlier.identity.pixels is not UNSET:
            pixels = new_painter().rehearse(names)
            earlier_work(folder, MosaicManifest, replace(identity, pixels=pixels))
        with progress_bar("Painting", count, progress) as advance:
            for name in names:
                # A finished folder may have been corrected by hand, so it only gets what it lacks.
                painter.add(name, None if finished and (folder / name).exists() else folder)
                advance(1)
        painter.write_tables(folder)
        summary = painter.finish(
            folder, identity, name_unreadable(images, painter.sources.unreadable)
        )
    return Mosaics(folder, summary, painter.objects)


def _write_once(path: Path, picture: Image.Image) -> None:
    """An interrupted run may have left it."""
    if not path.exists():
        with staged(path) as scratch:
            picture.save(scratch, "PNG", compress_level=1)
            scratch.replace(path)
        return
    mend = "Move or delete it, or name a new folder."
    with explained(f"Could not read {path}", mend), Image.open(path, formats=["PNG"]) as earlier:
        if not np.array_equal(np.asarray(earlier), np.asarray(picture)):
            raise ShakenError(f"{path} or its source images have changed, so it is kept. {mend}")


class _Painter:
    def __init__(
        self,
        images: Images,
        part: str | None,
        layout: str,
        skew: float,
        tile: int | None,
        seed: int,
        strict: bool,
    ) -> None:
        self._ids, self._layout, self._random = images.ids, layout, np.random.default_rng(seed)
        self.sources = Sources(images, part, strict, self._random)
        require_joinable(self.sources.names)
        classes = self.sources.classes
        if layout == "grid" and len(classes) < MOST_OBJECTS:
            raise ShakenError(
                f"A grid needs 4 classes, and there are {len(classes)}. Use --layout scatter."
            )
        shares = self._random.permutation(np.arange(1.0, len(classes) + 1) ** -skew)
        self._shares = shares / shares.sum()
        if tile is None:
            _, first = self.sources.draw(min(classes))
            tile = int(np.clip(min(first.shape[:2]), 4, _LARGEST_DEFAULT_TILE))
        self.tile, self.side = int(tile), 0
        self.objects: list[MosaicObject] = []
        self._sets: list[tuple[str, str]] = []

    def rehearse(self, names: Sequence[str]) -> str:
        """The fingerprint of the pixels that these pictures would be made of."""
        for name in names:
            self.add(name, None)
        return self.sources.fingerprint

    def add(self, name: str, folder: Path | None) -> None:
        """Deal the next picture's objects, and paint it if there is a folder."""
        names, classes = self.sources.names, self.sources.classes
        most = min(len(classes), MOST_OBJECTS)
        self.side, places = arrange(self._layout, self.tile, most, self._random)
        codes = self._random.choice(classes, len(places), replace=False, p=self._shares).tolist()
        rows, pictures = zip(*map(self.sources.draw, codes), strict=True)
        if folder is not None:
            _write_once(folder / name, paint(self.side, places, pictures))
        self._sets.append((name, SEPARATOR.join(names[code] for code in sorted(codes))))
        for code, row, place in zip(codes, rows, places, strict=True):
            self.objects.append(MosaicObject(name, names[code], self._ids[row], *place))

    def write_tables(self, folder: Path) -> None:
        tables = {
            "labels.csv": [("image", "labels"), *self._sets],
            "objects.csv": [MosaicObject.__struct_fields__, *map(astuple, self.objects)],
        }
        for name, lines in tables.items():
            path, content = folder / name, "".join(map(csv_line, lines)).encode()
            if not path.exists():
                write_bytes(path, content)
            elif path.read_bytes() != content:
                warn(f"{path} has been changed since shaken wrote it, so it is kept as it is.")

    def finish(
        self, folder: Path, begun: MosaicIdentity, unreadable: dict[str, str]
    ) -> MosaicSummary:
        summary = MosaicSummary(begun.count, begun.layout, len(self.objects), self.side, unreadable)
        identity = replace(begun, pixels=self.sources.fingerprint)
        copies = self.sources.copies
        write_manifest(
            folder, MosaicManifest(identity=identity, record=summary, copies=copies, finished=True)
        )
        return summary
