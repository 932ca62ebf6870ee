"""The labelled pictures that one version of a gate hands on to the next."""

import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from shaken._arrays import Array
from shaken._data.contents import picture_id
from shaken._data.decode import decode, file_of
from shaken._data.images import Encoded, Images, Picture, Unreadable, decoded
from shaken._errors import warn
from shaken._gate.gate import Gate
from shaken._labels.table import UNSAMPLED, LabelTable
from shaken._learn.finding import Located, PictureFinder
from shaken._models.preprocess import Preprocess
from shaken._store.files import write_bytes, writing
from shaken._store.manifest import MANIFEST, Document, document_bytes, read_document
from shaken._train.inputs import in_blocks

EXAMPLES = "examples"
MOST_LOST = 0.01  # of a fair sample; the lost ones may be just the hard ones


class StoredExamples(Document, frozen=True, kw_only=True, tag="examples"):
    labels: dict[str, list[Any]]  # the columns of a `LabelTable`
    versions: list[int]
    outdated: list[bool]


@dataclass(frozen=True)
class KnownPictures:
    """A table of labels, with three more columns."""

    table: LabelTable
    places: Sequence[Located]
    versions: Array  # that first had each
    outdated: Array  # from before the source changed

    def __getitem__(self, mask: Array) -> "KnownPictures":
        places = list(compress(self.places, mask))
        return KnownPictures(self.table[mask], places, self.versions[mask], self.outdated[mask])

    def __add__(self, other: "KnownPictures") -> "KnownPictures":
        return KnownPictures(
            self.table + other.table,
            [*self.places, *other.places],
            np.append(self.versions, other.versions),
            np.append(self.outdated, other.outdated),
        )

    def outside_the_sample(self, mask: Array) -> "KnownPictures":
        asked = np.where(mask & self.table.in_sample, UNSAMPLED, self.table.asked)
        return replace(self, table=replace(self.table, asked=asked))


@dataclass(frozen=True)
class _Found:
    """Image files as they came, and arrays as .npy."""

    folder: Path
    pictures: Sequence[str]

    def path(self, row: int) -> Path:
        plain = self.folder / Path(self.pictures[row]).name
        return plain if plain.exists() else plain.with_suffix(".npy")

    def __getitem__(self, row: int) -> Picture | Encoded:
        if not (path := self.path(row)).suffix:
            return partial(decode, path)
        try:
            return np.asarray(np.load(path))
        except (OSError, ValueError, EOFError) as error:
            raise Unreadable("its file is gone or damaged") from error


def recall(gate: Gate, finder: PictureFinder, preprocess: Preprocess) -> KnownPictures:
    """What the gate has learnt from, or else the images of its calibration."""
    if gate._summary.learnt is None or gate._record.data is None:
        found, expected = _of_the_calibration(gate, finder, preprocess)
        hint = "Name the calibration's data with --data, to use them."
    else:
        found, expected = _of_the_folder(Path(gate._record.data.path), len(gate.to_arrow()))
        hint = f"Restore the gate's folder {EXAMPLES!r}, to use them."
    if lost := expected - len(found.table):
        warn(f"Could not find {lost:,} of the gate's labelled images. {hint}")
    return found.outside_the_sample(np.array(lost > MOST_LOST * expected))


def _of_the_folder(folder: Path, at_least: int) -> tuple[KnownPictures, int]:
    stored = StoredExamples(labels={"image": []}, versions=[], outdated=[])
    if (folder / MANIFEST).exists():
        stored = read_document(folder / MANIFEST, StoredExamples)
    table = LabelTable.of(**stored.labels)
    images = Images.numbered(_Found(folder, table.picture.tolist()), len(table), None)
    places = [Located(images, row) for row in range(len(table))]
    known = KnownPictures(
        table, places, np.array(stored.versions, int), np.array(stored.outdated, bool)
    )
    is_there = np.array([picture_id(*place) for place in places], object) == table.picture
    return known[is_there], len(table) or at_least


def _of_the_calibration(
    gate: Gate, finder: PictureFinder, preprocess: Preprocess
) -> tuple[KnownPictures, int]:
    """Its pictures are known by the model's input, so they may have been saved again since."""
    stored = gate.to_arrow().to_pydict()
    stored["label"] = [label or "" for label in stored["label"]]
    table, hashes, part = (
        LabelTable.of(**stored),
        np.array(stored["hash"]),
        np.array(stored["part"]),
    )
    # Without its group, as in format 3, another frame of a burst would pass for a test of its own.
    wanted = (table.picture != "") | np.isin(
        hashes, hashes[np.isin(part, ["fitting", "certifying"])]
    )
    wanted &= (table.label != "") | (part != "unused")
    data, places = gate._record.data, dict[int, Located]()
    hints = [each for each in (gate._labelled, data and Path(data.path)) if each is not None]
    for images in finder.namesakes(table.image[wanted].tolist(), hints):
        for block in in_blocks(images, preprocess, strict=False):
            for own, row in zip(block.hashes.view(np.int64).tolist(), block.rows, strict=True):
                places.setdefault(own, Located(images, int(row)))
        if places.keys() >= set(hashes[wanted].tolist()):
            break
    rows = wanted & np.isin(hashes, list(places))
    found, table = [places[own] for own in hashes[rows].tolist()], table[rows]
    pictures = np.array([picture_id(*place) for place in found], object)
    table = replace(table, image="calibration/" + table.image, picture=pictures)
    known = KnownPictures(table, found, np.zeros(len(found), int), np.zeros(len(found), bool))
    return known.outside_the_sample(np.isin(part[rows], ["fitting", "unused"])), int(wanted.sum())


def remember(folder: Path, known: KnownPictures) -> None:
    """Copies, since the user's files may be overwritten. Versions share theirs by hard links."""
    with writing(folder):
        folder.mkdir()
        for picture, place in dict(zip(known.table.picture, known.places, strict=True)).items():
            _keep(folder / picture, place)
    stored = StoredExamples(
        labels={name: values.tolist() for name, values in known.table.columns().items()},
        versions=known.versions.tolist(),
        outdated=known.outdated.tolist(),
    )
    write_bytes(folder / MANIFEST, document_bytes(stored))


def _keep(path: Path, place: Located) -> None:
    images, row = place
    source = images.source(row)
    if isinstance(images.pictures, _Found):
        earlier = images.pictures.path(row)
        try:
            os.link(earlier, path.with_name(earlier.name))
        except OSError:
            shutil.copyfile(earlier, path.with_name(earlier.name))
    elif (file := file_of(source)) is None:
        np.save(path, decoded(source))
    else:
        path.write_bytes(file.read_bytes() if isinstance(file, Path) else file.getvalue())
