"""COCO results: what `--boxes` writes, and a detector's as scores, each class at its best box."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta, Struct

from shaken._errors import ShakenError, explained, listed, warn
from shaken._multilabel.annotations import Annotations
from shaken._stats import Array
from shaken._store.output import replacing_own
from shaken._store.tables import image_key


class Box(Struct, frozen=True):
    image: str
    category: str
    bbox: tuple[float, float, float, float]  # x, y, width, height, in the upright picture's pixels
    score: float


class Detection(Struct, frozen=True):
    """With names, as ours have, or with ids."""

    score: Annotated[float, Meta(ge=0, le=1.001)]
    bbox: tuple[float, float, float, float] | None = None
    image: str | int | None = None
    image_id: str | int | None = None
    category: str | int | None = None
    category_id: str | int | None = None
    category_name: str | None = None

    def __post_init__(self) -> None:
        if (self.image, self.image_id) == (None, None):
            raise ValueError("A result has no image_id")
        if (self.category, self.category_id) == (None, None):
            raise ValueError("A result has no category_id")


def write_boxes(path: Path, boxes: list[Box]) -> None:
    with replacing_own(path, None) as scratch:
        scratch.write_bytes(msgspec.json.encode(boxes))


def read_detections(path: Path) -> list[Detection]:
    mend = "Give a list of objects with image_id, category_id and a score from 0 to 1."
    with explained(f"{path} is missing, or holds no COCO results", mend):
        return msgspec.json.decode(path.read_text("utf-8-sig"), type=list[Detection])


_ROWS_AT_ONCE = 512


@dataclass(frozen=True)
class Vocabulary:
    """What results leave out: names for their ids, and all that was never detected."""

    categories: Mapping[str, str] = field(default_factory=dict)  # by id
    annotations: Annotations | None = None
    pictures: tuple[str, ...] = ()


class Detections:
    def __init__(self, path: Path, results: list[Detection], known: Vocabulary) -> None:
        if not results:
            raise ShakenError(f"{path} holds no results. Lower the detector's own threshold.")
        self.categories = _categories(path, results, known)
        self.classes = list(dict.fromkeys(self.categories.values()))
        self.best: dict[str, dict[str, Detection]] = {}
        picture_of = _picture_names(known)
        for result in results:
            image = image_key(str(result.image_id if result.image is None else result.image))
            own = self.best.setdefault(
                picture_of.get(image, picture_of.get(_stem(image), image)), {}
            )
            name = self.categories[_category(result)]
            if name not in own or result.score > own[name].score:
                own[name] = result
        empty = [picture for picture in known.pictures if picture not in self.best]
        if 0 < len(empty) < len(known.pictures):  # with all, the names don't match
            warn(
                f"{len(empty):,} labelled pictures have no results, and score 0. If the detector "
                "did not see them, take them out of the truth."
            )
            self.best |= {picture: {} for picture in empty}

    def chunks(self) -> Iterator[tuple[list[str], Array]]:
        images, column = list(self.best), {name: at for at, name in enumerate(self.classes)}
        for start in range(0, len(images), _ROWS_AT_ONCE):
            some = images[start : start + _ROWS_AT_ONCE]
            scores = np.zeros((len(some), len(column)))
            for row, image in enumerate(some):
                for name, result in self.best[image].items():
                    scores[row, column[name]] = result.score
            yield some, scores

    def boxes(self) -> list[Box]:
        return [
            Box(image, name, result.bbox, result.score)
            for image, own in self.best.items()
            for name, result in own.items()
            if result.bbox is not None
        ]


def _category(result: Detection) -> str:
    named = result.category_name or result.category
    return str(result.category_id if named is None else named)


def _categories(path: Path, results: list[Detection], known: Vocabulary) -> dict[str, str]:
    """The known ones and those of the results, each by how the results call it."""
    used = sorted(set(map(_category, results)), key=lambda each: (len(each), each))
    if not all(map(str.isdecimal, used)) or not known.categories:
        spelt = {name.casefold(): name for name in known.categories.values()}
        return {name: name for name in spelt.values()} | {
            name: spelt.get(name.casefold(), name) for name in used
        }
    if unknown := [each for each in used if each not in known.categories]:
        raise ShakenError(
            f"{path} has the category ids {listed(unknown)}, which nothing names. Give COCO "
            "annotations as the truth, or --classes with the name of each id from 0 on."
        )
    if known.annotations is not None and known.annotations.ids_are_positions:
        first = used[0]
        warn(
            f"Category ids are read as the numbers in data.yaml, so {first} is "
            f"{known.categories[first]!r}. If they count otherwise, pass --classes."
        )
    return dict(known.categories)


def _stem(image: str) -> str:
    stem = PurePosixPath(image).stem
    return str(int(stem)) if stem.isdecimal() else stem


def _picture_names(known: Vocabulary) -> dict[str, str]:
    """By its name, by its id, or by a file name's stem that only one picture has."""
    stems: dict[str, list[str]] = {}
    for picture in known.pictures:
        stems.setdefault(_stem(picture), []).append(picture)
    names = {stem: own[0] for stem, own in stems.items() if len(own) == 1}
    names |= {} if known.annotations is None else known.annotations.pictures
    return names | {picture: picture for picture in known.pictures}
