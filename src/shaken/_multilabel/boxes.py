"""COCO results: what `--boxes` writes, and what detectors do."""

from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from shaken._errors import explained
from shaken._store.output import replacing_own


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
