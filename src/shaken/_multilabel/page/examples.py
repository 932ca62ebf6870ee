"""The pictures that a report of thresholds shows. No torch."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from shaken._arrays import Array
from shaken._data.decode import decode
from shaken._data.images import Unreadable
from shaken._data.thumbnails import thumbnail
from shaken._multilabel.records import FIRST_SHOWN, Mistake, Mistakes, ThresholdsRecord
from shaken._multilabel.rules import TRIVIAL_RULES
from shaken._multilabel.score_tables import ScoreStream
from shaken._page.page import ShownBox

_MISTAKES_A_RULE, _SIDE, _MOST_BOXES = 8, 384, 8


def with_examples(
    record: ThresholdsRecord,
    stream: ScoreStream,
    folders: Sequence[Path],
    ids: Sequence[str],
    scores: Array,
    present: Array,
) -> tuple[ThresholdsRecord, dict[str, bytes]]:
    """The first pictures, and for each rule a sample of those that it gets wrong."""
    names, mistakes = np.array(record.classes, object), {}
    first = record.summary.named(record.shown_rule, scores[:FIRST_SHOWN])
    wanted = {image: set(names[mask]) for image, mask in zip(ids, first, strict=False)}
    for rule in record.summary.rules:
        if rule in TRIVIAL_RULES:
            continue
        named = record.summary.named(rule, scores)
        wrong = np.flatnonzero((named != present).any(1))
        examples = [
            Mistake(ids[row], names[present[row]].tolist(), names[named[row]].tolist())
            for row in wrong[:: len(wrong) // _MISTAKES_A_RULE or 1][:_MISTAKES_A_RULE]
        ]
        mistakes[rule] = Mistakes(len(wrong), examples)
        for each in examples:
            wanted.setdefault(each.image, set()).update(each.named)
    pictures, boxes = _pictures(folders, wanted, stream)
    return replace(record, shown_boxes=boxes, mistakes=mistakes), pictures


def _pictures(
    folders: Sequence[Path], wanted: Mapping[str, set[str]], stream: ScoreStream
) -> tuple[dict[str, bytes], dict[str, list[ShownBox]]]:
    """Those that can be found, and the boxes of these classes in them."""
    pictures, shown = {}, {}
    boxes = sorted((box for box in stream.boxes() if box.image in wanted), key=lambda b: -b.score)
    for image, names in wanted.items():
        if Path(image).is_absolute() or ".." in Path(image).parts:
            continue
        for file in [folder / image for folder in folders if (folder / image).is_file()][:1]:
            with suppress(Unreadable):
                picture = decode(file)
                pictures[image], size = thumbnail(picture, _SIDE), np.tile(picture.shape[1::-1], 2)
                shown[image] = [
                    ShownBox(box.category, tuple((box.bbox / size).clip(0, 1).round(4).tolist()))
                    for box in boxes
                    if box.image == image and box.category in names
                ][:_MOST_BOXES]
    return pictures, shown
