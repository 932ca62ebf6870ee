"""Which labelled pictures are independent of each other."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from shaken._arrays import Array
from shaken._data.images import Rows
from shaken._data.open import open_images
from shaken._data.sketches import read_sketches
from shaken._labels.groups import Grouping
from shaken._labels.overlap import TrainingImages, label_table
from shaken._multilabel.records import MosaicManifest
from shaken._store.manifest import MANIFEST, finished_kind, read_manifest
from shaken._store.tables import IMAGE_COLUMNS, image_key, open_table

_COARSE = 1000  # scores with no more digits than this can be equal by chance


def independent_pictures(
    ids: Sequence[str], rows: Rows, scores: Array, folders: Sequence[Path], grouping: Grouping
) -> Array:
    """A mask of pictures of which none shares a group or a source image with another.

    Copies show in their scores. Bursts are found if one of `folders` holds the pictures, and
    sources if it holds our mosaics. `rows` are their places in the table of scores.
    """
    groups = _groups(ids, rows, folders, grouping)
    sources: dict[str, set[str]] = {}
    for folder in folders:
        sources = sources or _sources(folder)
    telling = (np.abs(scores * _COARSE - np.round(scores * _COARSE)) > 1e-3).any(1)
    independent = np.zeros(len(ids), bool)
    seen: set[object] = set()
    for row, image in enumerate(ids):
        parts: set[object] = {groups[row], *sources.get(image, ())}
        if telling[row]:
            parts.add(scores[row].tobytes())
        if seen.isdisjoint(parts):
            independent[row] = True
            seen |= parts
    return independent


def _groups(ids: Sequence[str], rows: Rows, folders: Sequence[Path], grouping: Grouping) -> Array:
    if grouping.is_named:
        return grouping.named(ids, rows, np.array(0))
    for folder in folders:
        if all((folder / name).is_file() for name in ids):
            images = open_images([folder / name for name in ids], labels="none")
            return label_table(
                images, read_sketches(images, False), grouping, TrainingImages()
            ).group
    return np.arange(len(ids))


def _sources(folder: Path) -> dict[str, set[str]]:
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
