"""Which labelled pictures are independent of each other."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from shaken._multilabel.records import MosaicManifest
from shaken._stats import Array
from shaken._store.manifest import MANIFEST, finished_kind, read_manifest
from shaken._store.tables import IMAGE_COLUMNS, image_key, open_table

_COARSE = 1000  # scores with no more digits than this can be equal by chance


def independent_pictures(ids: Sequence[str], scores: Array, folders: Sequence[Path]) -> Array:
    """A mask of pictures of which none is a copy of another, or shares a source image with one.

    Copies show in their scores. Sources are known if one of `folders` holds our mosaics.
    """
    sources: dict[str, set[str]] = {}
    for folder in folders:
        sources = sources or _sources(folder)
    telling = (np.abs(scores * _COARSE - np.round(scores * _COARSE)) > 1e-3).any(1)
    independent = np.zeros(len(ids), bool)
    seen: set[str | bytes] = set()
    for row, image in enumerate(ids):
        parts: set[str | bytes] = set(sources.get(image, ()))
        if telling[row]:
            parts.add(scores[row].tobytes())
        if seen.isdisjoint(parts):
            independent[row] = True
            seen |= parts
    return independent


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
