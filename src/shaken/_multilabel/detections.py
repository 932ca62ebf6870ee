"""COCO results: what `--boxes` writes, and a detector's as scores, each class at its best box."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta, Struct

from shaken._arrays import Array
from shaken._errors import ShakenError, explained, warn
from shaken._multilabel.result_ids import PictureKey, Vocabulary, interpret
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
    file_name: str | None = None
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


class Detections:
    def __init__(self, path: Path, results: list[Detection], known: Vocabulary) -> None:
        if not results:
            raise ShakenError(f"{path} holds no results. Lower the detector's own threshold.")
        found: dict[PictureKey, dict[str, float]] = {}
        for result in results:
            scores, category = found.setdefault(_picture(result), {}), _category(result)
            scores[category] = max(scores.get(category, 0), result.score)
        self.categories, pictures, covered = interpret(path, found, known)
        self.classes = list(dict.fromkeys(self.categories.values()))
        self.best: dict[str, dict[str, Detection]] = {}
        for result in results:
            own = self.best.setdefault(pictures[_picture(result)], {})
            name = self.categories[_category(result)]
            if name not in own or result.score > own[name].score:
                own[name] = result
        empty = [picture for picture in covered if picture not in self.best]
        if 0 < len(empty) < len(covered):  # with all, the names don't match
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


def _picture(result: Detection) -> PictureKey:
    name = image_key(str(result.image_id if result.image is None else result.image))
    file = result.file_name or (result.image if isinstance(result.image, str) else None)
    return PictureKey(name, file and image_key(file))
