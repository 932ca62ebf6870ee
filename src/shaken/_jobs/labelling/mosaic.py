"""Pictures of several classes, made from pictures of one. No torch."""

import io
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
from msgspec.structs import asdict, astuple

from shaken._data.dealing import Sources
from shaken._data.images import Images, name_unreadable
from shaken._data.layouts import LAYOUTS, MOST_OBJECTS, arrange, paint
from shaken._data.open import describe_data
from shaken._data.truth import SEPARATOR, require_joinable
from shaken._errors import ShakenError, require_choice, require_count
from shaken._jobs.result import Result
from shaken._progress import progress_bar
from shaken._report.page import Page
from shaken._store.files import Location, write_bytes, writing
from shaken._store.labelling import MosaicIdentity, MosaicManifest, MosaicObject, MosaicSummary
from shaken._store.manifest import claim, earlier_work, write_manifest
from shaken._store.tables import csv_line
from shaken._workspace.options import DataOptions

_MOST_PICTURES = 1_000_000
_LARGEST_DEFAULT_TILE = 224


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

    def page(self) -> Page:
        told = self._figures
        made = f"{told.images:,} {told.layout} pictures with {told.objects:,} objects"
        return Page("Mosaics", made, [f"Their classes are in {self.truth}."])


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
    split: str | None = None,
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
    images = DataOptions(labels, split, limit, seed).open(data)
    painter = _Painter(images, part, layout, skew, tile, seed, strict)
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

    with (
        claim(folder, MosaicManifest, identity),
        progress_bar("Painting", count, progress) as advance,
    ):
        write_manifest(folder, MosaicManifest(identity=identity))
        for number in range(count):
            painter.paint(folder / f"{number:0{max(len(str(count)), 5)}}.png")
            advance(1)
        painter.write_tables(folder)
        unreadable = name_unreadable(images, painter.sources.unreadable)
        summary = MosaicSummary(int(count), layout, len(painter.objects), painter.side, unreadable)
        write_manifest(folder, MosaicManifest(identity=identity, record=summary, finished=True))
    return Mosaics(folder, summary, painter.objects)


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

    def paint(self, path: Path) -> None:
        names, classes = self.sources.names, self.sources.classes
        most = min(len(classes), MOST_OBJECTS)
        self.side, places = arrange(self._layout, self.tile, most, self._random)
        codes = self._random.choice(classes, len(places), replace=False, p=self._shares).tolist()
        rows, pictures = zip(*map(self.sources.draw, codes), strict=True)
        png = io.BytesIO()
        paint(self.side, places, pictures).save(png, "PNG", compress_level=1)
        with writing(path):
            path.write_bytes(png.getvalue())
        self._sets.append((path.name, SEPARATOR.join(names[code] for code in sorted(codes))))
        for code, row, place in zip(codes, rows, places, strict=True):
            self.objects.append(MosaicObject(path.name, names[code], self._ids[row], *place))

    def write_tables(self, folder: Path) -> None:
        tables = {
            "labels.csv": [("image", "labels"), *self._sets],
            "objects.csv": [MosaicObject.__struct_fields__, *map(astuple, self.objects)],
        }
        for name, lines in tables.items():
            write_bytes(folder / name, "".join(map(csv_line, lines)).encode())
