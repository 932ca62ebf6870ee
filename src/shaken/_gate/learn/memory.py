"""The labelled pictures that a gate hands on to its next version, found again by content."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shaken._arrays import Array
from shaken._data.decode import IMAGE_SUFFIXES, decode, file_of
from shaken._data.images import Encoded, Images, Picture, Unreadable, decoded
from shaken._data.open import DataOptions
from shaken._data.selection import ALL_SPLITS, SPLITS
from shaken._data.sketches import picture_id
from shaken._errors import ShakenError, warn
from shaken._gate.gate import LiveGate
from shaken._gate.tables import TableRunner
from shaken._labels.table import UNSAMPLED, LabelTable
from shaken._store.files import write_bytes, writing
from shaken._store.manifest import MANIFEST, Document, document_bytes, read_document
from shaken._store.model import without_folder
from shaken._store.tables import image_key

MOST_LOST = 0.01  # of a fair sample; the lost ones may be just the hard ones


class Located(NamedTuple):
    images: Images
    row: int


class _Shelf:
    """One split of some data."""

    def __init__(self, images: Images) -> None:
        self.images = images
        spellings = (without_folder(images.ids), images.ids)
        self.by_name = {image_key(name): row for own in spellings for row, name in enumerate(own)}

    @cached_property
    def by_picture(self) -> dict[str, int]:
        return {picture_id(self.images, row): row for row in range(len(self.images))}

    @cached_property
    def by_file_name(self) -> dict[str, list[int]]:
        rows: dict[str, list[int]] = {}
        for row, name in enumerate(self.images.ids):
            rows.setdefault(name.rpartition("/")[2], []).append(row)
        return rows


class PictureFinder:
    """Goes by content. A name only says where to look first."""

    def __init__(self, data: object, tables: TableRunner | None = None) -> None:
        """`data` is what the user names: nothing, any one DATA, or a list of paths to several.

        With `tables`, it finds rows of saved predictions.
        """
        self._tables = tables
        several = data if isinstance(data, list | tuple) and all(map(_is_data, data)) else [data]
        self._given = [shelf for each in several if each is not None for shelf in self._open(each)]
        self._hinted: dict[object, list[_Shelf]] = {}

    def _open(self, data: object) -> list[_Shelf]:
        if self._tables is None:
            return _shelves(data)
        return [_Shelf(data if isinstance(data, Images) else self._tables.open(data))]

    def _shelves(self, hints: Sequence[object]) -> Iterator[_Shelf]:
        for hint in hints:
            key = hint if isinstance(hint, Path) else id(hint)
            if key not in self._hinted:
                self._hinted[key] = []
                with suppress(ShakenError):  # it may be gone, or hold something else by now
                    self._hinted[key] = self._open(hint)
            yield from self._hinted[key]
        yield from self._given

    def find(self, name: str, picture: str, hints: Sequence[object]) -> Located | None:
        for shelf in self._shelves(hints):
            row = shelf.by_name.get(name)
            if row is not None and picture_id(shelf.images, row) == picture:
                return Located(shelf.images, row)
        for shelf in self._shelves(hints):
            if picture in shelf.by_picture:
                return Located(shelf.images, shelf.by_picture[picture])
        return None

    def namesakes(self, names: Sequence[str], hints: Sequence[object]) -> Iterator[Images]:
        """Of each place, the images that have one of these file names. Then all that were named."""
        wanted = {name.rpartition("/")[2] for name in names}
        for shelf in self._shelves(hints):
            rows = [row for name in wanted for row in shelf.by_file_name.get(name, [])]
            if rows:
                yield shelf.images.take(np.sort(rows))
        yield from (shelf.images for shelf in self._given)


def _is_data(item: object) -> bool:
    return isinstance(item, str | os.PathLike) and Path(item).suffix.lower() not in IMAGE_SUFFIXES


def _shelves(data: object) -> list[_Shelf]:
    """Each split and then the whole, so that no earlier --split or --glob hides a picture."""
    options = DataOptions("none", glob="*", only_looks_up=True)
    whole, splits = options.open(data, ALL_SPLITS), list[str]()
    for preferred in SPLITS:
        with suppress(ShakenError):  # it has no such split
            splits = splits or list(options.open(data, preferred).splits)
    parts = [replace(options, split=name).open(data) for name in splits if len(splits) > 1]
    return list(map(_Shelf, [*parts, whole]))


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


def recall(gate: LiveGate, finder: PictureFinder) -> KnownPictures:
    """What the gate has learnt from, or else the images of its calibration."""
    if gate.stored.facts.learnt is None or gate.stored.record.data is None:
        found, expected = _of_the_calibration(gate, finder)
        hint = "Name the calibration's data with --data, to use them."
    else:
        found, expected = _of_the_folder(Path(gate.stored.record.data.path), len(gate.stored.table))
        hint = f"Restore the folder {gate.stored.record.data.path}, to use them."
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


def _of_the_calibration(gate: LiveGate, finder: PictureFinder) -> tuple[KnownPictures, int]:
    """Its pictures are known by the model's input, so they may have been saved again since."""
    stored = gate.stored.table.to_pydict()
    stored["label"] = [label or "" for label in stored["label"]]
    table, hashes, part = (
        LabelTable.of(**stored),
        np.array(stored["hash"]),
        np.array(stored["part"]),
    )
    # Without its group, as in format 3, another frame of a burst would pass for a test of its own.
    wanted = (table.picture != "") | np.isin(
        hashes, hashes[np.isin(part, ["fitting", "certifying", "member"])]
    )
    wanted &= (table.label != "") | (part != "unused")
    data, places = gate.stored.record.data, dict[int, Located]()
    hints = [each for each in (gate.labelled, data and Path(data.path)) if each is not None]
    for images in finder.namesakes(table.image[wanted].tolist(), hints):
        for row, own in gate.runner.hashes(images):
            places.setdefault(own, Located(images, row))
        if places.keys() >= set(hashes[wanted].tolist()):
            break
    rows = wanted & np.isin(hashes, list(places))
    found, table = [places[own] for own in hashes[rows].tolist()], table[rows]
    pictures = np.array([picture_id(*place) for place in found], object)
    table = replace(table, image="calibration/" + table.image, picture=pictures)
    known = KnownPictures(table, found, np.zeros(len(found), int), np.zeros(len(found), bool))
    is_no_test = np.isin(part[rows], ["fitting", "unused", "member"])
    return known.outside_the_sample(is_no_test), int(wanted.sum())


def remember(folder: Path, known: KnownPictures) -> None:
    """Copies, since the user's files may be overwritten. Versions share theirs by hard links."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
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
        except FileExistsError:  # from an earlier try, and named by its content
            pass
        except OSError:
            shutil.copyfile(earlier, path.with_name(earlier.name))
    elif (file := file_of(source)) is None:
        np.save(path, decoded(source))
    else:
        path.write_bytes(file.read_bytes() if isinstance(file, Path) else file.getvalue())
