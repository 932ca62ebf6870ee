"""Pictures of several classes, made from pictures of one. No torch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
from msgspec import UNSET
from msgspec.structs import asdict, astuple, replace
from PIL import Image

from shaken._data.classes import SEPARATOR, require_joinable
from shaken._data.images import Images, name_unreadable
from shaken._data.open import describe_data
from shaken._errors import ShakenError, explained, require_choice, require_count, warn
from shaken._multilabel.mosaics.layouts import LAYOUTS, MOST_OBJECTS, arrange, paint
from shaken._multilabel.mosaics.sources import Sources
from shaken._multilabel.records import MosaicIdentity, MosaicManifest, MosaicObject, MosaicSummary
from shaken._page.page import Page, Step
from shaken._page.result import Result
from shaken._progress import progress_bar
from shaken._run.options import DataOptions
from shaken._store.files import Location, staged, write_bytes
from shaken._store.manifest import claim, earlier_work, write_manifest
from shaken._store.tables import csv_line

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
