"""Pictures of several classes, made from pictures of one. No torch."""

import io
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from shaken._data.images import Images, Picture, Rows, Unreadable, as_uint8
from shaken._data.layouts import LAYOUTS, MOST_OBJECTS, Place, arrange, paint
from shaken._data.open import describe_data, open_images
from shaken._errors import ShakenError, require_choice, require_count
from shaken._jobs.labelling.truth import SEPARATOR, require_joinable
from shaken._jobs.result import Result
from shaken._jobs.unreadable import name_unreadable
from shaken._progress import progress_bar
from shaken._report.page import Page
from shaken._store.files import Json, Location, write_bytes, writing
from shaken._store.manifest import claim, earlier_work, write_manifest
from shaken._store.tables import csv_line

_MOST_PICTURES = 1_000_000
_LARGEST_DEFAULT_TILE = 224


@dataclass(repr=False)
class Mosaics(Result):
    """A folder of mosaics. Its table has a row for each object. It can stand for its folder."""

    folder: Path
    _summary: Json
    _objects: list[Json]

    @property
    def truth(self) -> Path:
        return self.folder / "labels.csv"

    def __fspath__(self) -> str:
        return str(self.folder)

    def to_dict(self) -> Json:
        return dict(self._summary)

    def to_arrow(self) -> pa.Table:
        return pa.Table.from_pylist(self._objects)

    def _page(self) -> Page:
        made = "{images:,} {layout} pictures with {objects:,} objects".format_map(self._summary)
        return Page("Mosaics", made, [f"Their classes are in {self.truth}."])


def mosaic(
    data: Any,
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
    earlier_work(folder, "mosaics")
    images = open_images(data, labels=labels, split=split, limit=limit, seed=seed)
    if images.labels is None:
        raise ShakenError("Mosaics need labels. Use one folder a class, or pass --labels FILE.")
    images.labels.warn_if_guessed()
    names = images.labels.names
    require_joinable(names)
    pools = _pools(images.labels.codes, part)
    if layout == "grid" and len(pools) < MOST_OBJECTS:
        raise ShakenError(
            f"A grid needs 4 classes, and there are {len(pools)}. Use --layout scatter."
        )
    sources = _Sources(images, pools, strict, random := np.random.default_rng(seed))
    shares = random.permutation(np.arange(1.0, len(pools) + 1) ** -skew)
    tile = int(
        tile or np.clip(min(sources.draw(min(pools))[1].shape[:2]), 4, _LARGEST_DEFAULT_TILE)
    )
    identity: Json = {"data": images.fingerprint(), "source": describe_data(data), "layout": layout}
    identity |= {"count": int(count), "skew": skew, "part": part, "tile": tile, "seed": int(seed)}

    objects, sets = [], []
    with claim(folder, "mosaics", identity), progress_bar("Painting", count, progress) as advance:
        write_manifest(folder, "mosaics", identity, {}, finished=False)
        for number in range(count):
            side, places = arrange(layout, tile, min(len(pools), MOST_OBJECTS), random)
            classes = random.choice(
                list(pools), len(places), replace=False, p=shares / shares.sum()
            )
            rows, pictures = zip(*map(sources.draw, classes.tolist()), strict=True)
            name, png = f"{number:0{max(len(str(count)), 5)}}.png", io.BytesIO()
            paint(side, places, pictures).save(png, "PNG", compress_level=1)
            with writing(folder / name):
                (folder / name).write_bytes(png.getvalue())
            sets.append([name, SEPARATOR.join(names[code] for code in sorted(classes))])
            objects += [
                {"image": name, "label": names[code], "source": images.ids[row]}
                | Place._asdict(place)
                for code, row, place in zip(classes, rows, places, strict=True)
            ]
            advance(1)
        _write_tables(folder, sets, objects)
        summary = {"images": int(count), "layout": layout, "objects": len(objects), "side": side}
        summary["unreadable"] = name_unreadable(images, sources.unreadable)
        write_manifest(folder, "mosaics", identity, {"record": summary}, finished=True)
    return Mosaics(folder, summary, objects)


def _write_tables(folder: Path, sets: list[list[str]], objects: list[Json]) -> None:
    tables = {
        "labels.csv": [["image", "labels"], *sets],
        "objects.csv": [list(objects[0]), *(list(row.values()) for row in objects)],
    }
    for name, lines in tables.items():
        write_bytes(folder / name, "".join(map(csv_line, lines)).encode())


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


class _Sources:
    """Deals each class's images in a random order, and repeats none until all are used."""

    def __init__(
        self, images: Images, pools: dict[int, list[int]], strict: bool, random: np.random.Generator
    ) -> None:
        self._images, self._pools, self._strict, self._random = images, pools, strict, random
        self._decks: dict[int, list[int]] = {code: [] for code in pools}
        self.unreadable: dict[int, str] = {}

    def draw(self, code: int) -> tuple[int, Picture]:
        while True:
            if not self._decks[code]:
                left = [row for row in self._pools[code] if row not in self.unreadable]
                if not left:
                    first = self._images.ids[self._pools[code][0]]
                    raise ShakenError(f"No image of the class of {first} can be read. Mend them.")
                self._decks[code] = self._random.permutation(left).tolist()
            row = self._decks[code].pop()
            try:
                return row, _as_bytes(self._images[row])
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
