"""Pictures of several classes, made from pictures of one. No torch."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple, get_args

import numpy as np
import pyarrow as pa
from msgspec import UNSET, Struct, UnsetType, field
from msgspec.structs import replace
from PIL import Image, ImageOps

from shaken._data.classes import SEPARATOR, require_joinable, require_known_level
from shaken._data.images import Images, Picture, Rows, Unreadable, as_uint8, name_unreadable
from shaken._data.open import Data, DataOptions, describe_data
from shaken._errors import ShakenError, explained, require_choice, require_count, warn
from shaken._options import documented
from shaken._progress import progress_bar
from shaken._report.page import Page, Step
from shaken._report.result import Result
from shaken._store.files import Location, staged, write_bytes
from shaken._store.manifest import (
    MANIFEST,
    Manifest,
    claim,
    earlier_work,
    finished_kind,
    read_manifest,
    write_manifest,
)
from shaken._store.tables import IMAGE_COLUMNS, csv_line, image_key, open_table

Layout = Literal["grid", "scatter"]

_MOST_OBJECTS = 4
_SCATTER_TILES = 3  # the picture's side, in sides of a source image
_SCATTER_SIDES = (0.28, 0.6)  # an object's side, as a share of the picture's
_MOST_PICTURES = 1_000_000
_LARGEST_DEFAULT_TILE = 224
_OBJECT_COLUMNS = ("image", "label", "source", "left", "top", "side")


class MosaicIdentity(Struct, frozen=True):
    data: str
    source: str
    layout: str
    count: int
    skew: float
    part: str | None
    tile: int
    seed: int
    pixels: str | UnsetType = UNSET  # of the source images, known once they are drawn


class MosaicSummary(Struct, frozen=True):
    images: int
    layout: str
    objects: int
    side: int
    unreadable: dict[str, str]


class MosaicManifest(Manifest[MosaicIdentity], frozen=True, kw_only=True, tag="mosaics"):
    record: MosaicSummary | None = None
    copies: dict[str, str] = field(default_factory=dict)  # of sources: each one's first like it


@dataclass(repr=False)
class Mosaics(Result):
    """A folder of mosaics. Its table has a row for each object. It can stand for its folder."""

    folder: Path
    _figures: MosaicSummary
    _objects: list[tuple[str | int, ...]]

    @property
    def truth(self) -> Path:
        """The path of `labels.csv`."""
        return self.folder / "labels.csv"

    def __fspath__(self) -> str:
        return str(self.folder)

    @property
    def _summary(self) -> MosaicSummary:
        return self._figures

    def to_arrow(self) -> pa.Table:
        return pa.table(list(zip(*self._objects, strict=True)), _OBJECT_COLUMNS)

    def _page(self) -> Page:
        told = self._figures
        made = f"{told.images:,} {told.layout} pictures with {told.objects:,} objects"
        score = Step("score them", "shaken predict MODEL MOSAICS --views auto --out scores.csv")
        return Page(
            "Mosaics", made, decision=[f"Their classes are in {self.truth}."], steps=[score]
        )


@documented
def mosaic(
    data: Data,
    *,
    out: Location,
    count: int = 500,
    layout: Layout = "grid",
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
        data: Labelled images of one object each, in any form that `audit` takes.
        out: A new or empty folder. The same call again restores the files that it lacks.
        count: How many pictures to make.
        layout: "grid" is four objects, two by two. "scatter" is one to four of any size, anywhere.
        skew: The k-th class, in a seeded order, is drawn in proportion to k^-skew.
        part: "1/2" and "2/2" draw from disjoint halves of the data, whatever the seed.
        tile: A source image's side in pixels. By default its own, up to 224.
    """
    require_count("--count", count, most=_MOST_PICTURES)
    require_count("--tile", tile, least=4, most=2048)
    require_choice("--layout", layout, get_args(Layout))
    if not 0 <= skew <= 10:
        raise ShakenError(f"--skew must lie from 0 to 10, not {skew!r}.")
    folder = Path(out)
    earlier_work(folder, MosaicManifest)
    images = DataOptions(labels, split, limit, seed, label_column, glob).open(data)
    new_dealer = partial(Dealer, images, part, layout, skew, tile, seed, strict)
    dealer, source = new_dealer(), (images.fingerprint(), describe_data(data))
    identity = MosaicIdentity(*source, layout, int(count), skew, part, dealer.tile, seed)

    with claim(folder, MosaicManifest, identity) as earlier:
        finished = earlier is not None and earlier.finished
        if not finished:
            write_manifest(folder, MosaicManifest(identity=identity))
        if earlier is not None and earlier.identity.pixels is not UNSET:
            rehearsal = new_dealer()  # the source images must be the same before anything is added
            for _ in rehearsal.deal(count):
                pass
            earlier_work(folder, MosaicManifest, replace(identity, pixels=rehearsal.pixels()))
        with progress_bar("Painting", count, progress) as advance:
            for name, places, pictures in dealer.deal(count):
                # A finished folder may have been corrected by hand, so it only gets what it lacks.
                if not (finished and (folder / name).exists()):
                    _write_picture(folder / name, _paint(dealer.side, places, pictures))
                advance(1)
        _write_table(folder / "labels.csv", [("image", "labels"), *dealer.sets])
        _write_table(folder / "objects.csv", [_OBJECT_COLUMNS, *dealer.objects])
        unreadable = name_unreadable(images, dealer.unreadable)
        summary = MosaicSummary(int(count), layout, len(dealer.objects), dealer.side, unreadable)
        identity = replace(identity, pixels=dealer.pixels())
        done = MosaicManifest(
            identity=identity, record=summary, copies=dealer.copies, finished=True
        )
        write_manifest(folder, done)
    return Mosaics(folder, summary, dealer.objects)


def sources_of_mosaics(folder: Path) -> dict[str, set[str]]:
    """Each one's source images, where copies go by one name. Empty for any other folder."""
    if not (folder / MANIFEST).is_file() or not (folder / "objects.csv").is_file():
        return {}
    if finished_kind(folder) != MosaicManifest.kind():
        return {}
    copies, sources = read_manifest(folder, MosaicManifest).copies, dict[str, set[str]]()
    with open_table(folder / "objects.csv") as table:
        image, source = table.require(IMAGE_COLUMNS), table.require(["source"])
        for _, row in table.rows:
            first = copies.get(row[source], row[source])
            sources.setdefault(image_key(row[image]), set()).add(first)
    return sources


class Place(NamedTuple):
    left: int
    top: int
    side: int


class Dealer:
    """Deals each class's images in a random order, and repeats none until all are used."""

    def __init__(
        self,
        images: Images,
        part: str | None,
        layout: Layout,
        skew: float,
        tile: int | None,
        seed: int,
        strict: bool,
    ) -> None:
        if images.labels is None:
            raise ShakenError("Mosaics need labels. Use one folder a class, or pass --labels FILE.")
        require_known_level(images.labels, None)
        require_joinable(images.labels.names)
        self._images, self._names, self._strict = images, images.labels.names, strict
        self._layout, self._random = layout, np.random.default_rng(seed)
        self._pools = _pools(images.labels.codes, part)
        if layout == "grid" and len(self._pools) < _MOST_OBJECTS:
            raise ShakenError(
                f"A grid needs 4 classes, and there are {len(self._pools)}. Use --layout scatter."
            )
        self._decks: dict[int, list[int]] = {code: [] for code in self._pools}
        self._dealt, self._firsts = hashlib.sha256(), dict[bytes, str]()
        self.unreadable, self.copies = dict[int, str](), dict[str, str]()
        self.sets, self.objects = list[tuple[str, str]](), list[tuple[str | int, ...]]()
        shares = self._random.permutation(np.arange(1.0, len(self._pools) + 1) ** -skew)
        self._shares = shares / shares.sum()
        if tile is None:
            _, first = self._draw(min(self._pools))
            tile = int(np.clip(min(first.shape[:2]), 4, _LARGEST_DEFAULT_TILE))
        self.tile = int(tile)
        self.side = self.tile * (2 if layout == "grid" else _SCATTER_TILES)

    def pixels(self) -> str:
        """A fingerprint of the images dealt so far."""
        return self._dealt.hexdigest()[:32]

    def deal(self, count: int) -> Iterator[tuple[str, list[Place], Sequence[Picture]]]:
        """Each mosaic's name, and the places and pictures of its objects."""
        classes, names, tile = list(self._pools), self._names, self.tile
        for at in range(count):
            name = f"{at:0{max(len(str(count)), 5)}}.png"
            if self._layout == "grid":
                places = [Place(x * tile, y * tile, tile) for y in (0, 1) for x in (0, 1)]
            else:
                places = _scattered(self.side, min(len(classes), _MOST_OBJECTS), self._random)
            codes = self._random.choice(
                classes, len(places), replace=False, p=self._shares
            ).tolist()
            sources, pictures = zip(*map(self._draw, codes), strict=True)
            self.sets.append((name, SEPARATOR.join(names[code] for code in sorted(codes))))
            for code, source, place in zip(codes, sources, places, strict=True):
                self.objects.append((name, names[code], source, *place))
            yield name, places, pictures

    def _draw(self, code: int) -> tuple[str, Picture]:
        while True:
            if not self._decks[code]:
                left = [row for row in self._pools[code] if row not in self.unreadable]
                if not left:
                    first = self._images.ids[self._pools[code][0]]
                    raise ShakenError(f"No image of the class of {first} can be read. Fix them.")
                self._decks[code] = self._random.permutation(left).tolist()
            row = self._decks[code].pop()
            image = self._images.ids[row]
            try:
                picture = _as_bytes(self._images[row])
            except Unreadable as error:
                if self._strict:
                    raise error.stops(image) from error
                self.unreadable[row] = str(error)
                continue
            digest = hashlib.sha256(picture.tobytes()).digest()
            self._dealt.update(digest)
            if self._firsts.setdefault(digest, image) != image:
                self.copies[image] = self._firsts[digest]
            return image, picture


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


def _as_bytes(picture: Picture) -> Picture:
    if picture.shape[2] not in (1, 3) or not (
        picture.dtype == np.uint8 or -0.02 <= picture.min() <= picture.max() <= 1.02
    ):
        raise ShakenError(
            "Mosaics need grey or colour images, not normalised. Pass them in [0, 1]."
        )
    return as_uint8(picture)


def _scattered(side: int, most: int, random: np.random.Generator) -> list[Place]:
    """Places that don't overlap, the largest first. If one finds no room, all are drawn again."""
    count, places = random.integers(1, most + 1), list[Place]()
    while len(places) < count:
        places, sizes = [], np.sort(random.uniform(*_SCATTER_SIDES, count) * side).astype(int)
        for size in sizes[::-1].tolist():
            corners = random.integers(side - size + 1, size=(50, 2)).tolist()
            tries = (Place(x, y, size) for x, y in corners)
            free = (new for new in tries if not any(_overlap(new, old) for old in places))
            if (place := next(free, None)) is None:
                break
            places.append(place)
    return places


def _overlap(one: Place, other: Place) -> bool:
    return all(-one.side < one[axis] - other[axis] < other.side for axis in (0, 1))


def _paint(side: int, places: Sequence[Place], pictures: Sequence[Picture]) -> Image.Image:
    """From uint8 pictures. Gaps get their edges' mean colour, so that digits keep their ground."""
    edges = [
        np.concatenate([p[0], p[-1], p[:, 0], p[:, -1]]).mean(0) * np.ones(3) for p in pictures
    ]
    canvas = Image.new("RGB", (side, side), tuple(np.mean(edges, 0).round().astype(int).tolist()))
    for place, picture in zip(places, pictures, strict=True):
        image = Image.fromarray(picture if picture.shape[2] == 3 else picture[..., 0])
        canvas.paste(ImageOps.fit(image, (place.side, place.side)), place[:2])
    return canvas if any(picture.shape[2] == 3 for picture in pictures) else canvas.convert("L")


def _write_picture(path: Path, picture: Image.Image) -> None:
    """An interrupted run may have left it."""
    if not path.exists():
        with staged(path) as scratch:
            picture.save(scratch, "PNG", compress_level=1)
            scratch.replace(path)
        return
    hint = "Move or delete it, or name a new folder."
    with explained(f"Could not read {path}", hint), Image.open(path, formats=["PNG"]) as earlier:
        if not np.array_equal(np.asarray(earlier), np.asarray(picture)):
            raise ShakenError(f"{path} or its source images have changed, so it is kept. {hint}")


def _write_table(path: Path, rows: Sequence[Sequence[object]]) -> None:
    content = "".join(map(csv_line, rows)).encode()
    if not path.exists():
        write_bytes(path, content)
    elif path.read_bytes() != content:
        warn(f"{path} has been changed since shaken wrote it, so it is kept as it is.")
