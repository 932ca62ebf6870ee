"""The labelled pictures that one version of a gate hands on to the next."""

import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from shaken._data.contents import picture_id
from shaken._data.decode import decode, file_of
from shaken._data.images import Encoded, Images, Picture, Unreadable, decoded
from shaken._errors import warn
from shaken._gate.gate import Gate
from shaken._learn.finding import Located, PictureFinder
from shaken._models.preprocess import Preprocess
from shaken._store.files import write_bytes, writing
from shaken._store.manifest import MANIFEST, Document, document_bytes, read_document
from shaken._train.inputs import in_blocks

EXAMPLES = "examples"
MOST_LOST = 0.01  # of a fair sample; the lost ones may be just the hard ones


class Remembered(Struct, frozen=True):
    image: str
    picture: str
    label: str  # "" where nobody gave one
    version: int  # that first had it
    drawn: bool  # at random, from today's source
    trained: bool = False  # or fitted anything, in any version
    group: str = ""  # as the user named it
    outdated: bool = False  # from before the source changed


class StoredExamples(Document, frozen=True, kw_only=True, tag="examples"):
    examples: list[Remembered]


class LocatedExample(NamedTuple):
    record: Remembered
    place: Located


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


def recall(gate: Gate, finder: PictureFinder, preprocess: Preprocess) -> list[LocatedExample]:
    """What the gate has learnt from, or else the images of its calibration."""
    if gate._summary.learnt is None:
        found, expected = _of_the_calibration(gate, finder, preprocess)
        mend = "Name the calibration's data with --data, to use them."
    else:
        found, expected = _of_the_folder(gate)
        mend = f"Restore the gate's folder {EXAMPLES!r}, to use them."
    if len(found) < expected:
        warn(f"Could not find {expected - len(found):,} of the gate's labelled images. {mend}")
    if len(found) >= (1 - MOST_LOST) * expected:
        return found
    return [LocatedExample(replace(record, drawn=False), place) for record, place in found]


def _of_the_folder(gate: Gate) -> tuple[list[LocatedExample], int]:
    assert gate._record.data is not None
    folder = Path(gate._record.data.path)
    if not (folder / MANIFEST).exists():
        return [], len(gate.to_arrow())
    records = read_document(folder / MANIFEST, StoredExamples).examples
    images = Images.numbered(_Found(folder, [each.picture for each in records]), len(records), None)
    found = [
        LocatedExample(record, Located(images, row))
        for row, record in enumerate(records)
        if picture_id(images, row) == record.picture
    ]
    return found, len(records)


def _of_the_calibration(
    gate: Gate, finder: PictureFinder, preprocess: Preprocess
) -> tuple[list[LocatedExample], int]:
    """A gate knows them by the model's input. Of a certifying scene, the tested shot counts."""
    rows = gate.to_arrow().select(["image", "hash", "part", "label"]).to_pylist()
    wanted = {row["hash"]: row for row in rows if row["part"] in ("fitting", "certifying")}
    data, places = gate._record.data, dict[int, Located]()
    hints = [each for each in (gate._labelled, data and Path(data.path)) if each is not None]
    for images in finder.namesakes([row["image"] for row in wanted.values()], hints):
        for block in in_blocks(images, preprocess, strict=False):
            for own, row in zip(block.hashes.view(np.int64).tolist(), block.rows, strict=True):
                places.setdefault(own, Located(images, int(row)))
        if wanted.keys() <= places.keys():
            break
    found = []
    for own, row in wanted.items():
        if (place := places.get(own)) is not None:
            fitted = row["part"] == "fitting"
            name, label = f"calibration/{row['image']}", row["label"] or ""
            record = Remembered(name, picture_id(*place), label, 0, not fitted, fitted)
            found.append(LocatedExample(record, place))
    return found, len(wanted)


def remember(folder: Path, examples: Sequence[LocatedExample]) -> None:
    """Copies, since the user's files may be overwritten. Versions share theirs by hard links."""
    with writing(folder):
        folder.mkdir()
        for picture, place in {each.record.picture: each.place for each in examples}.items():
            _keep(folder / picture, place)
    records = [each.record for each in examples]
    write_bytes(folder / MANIFEST, document_bytes(StoredExamples(examples=records)))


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
