"""TRUTH: the classes that some pictures really hold."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from shaken._arrays import Array
from shaken._data.arrays import to_numpy
from shaken._data.classes import SEPARATOR, Classes
from shaken._data.verdicts import MODEL
from shaken._errors import ShakenError, listed, warn
from shaken._labels.table import labelled_by_a_model
from shaken._multilabel.annotations import Annotations, PictureIndex, read_annotations
from shaken._multilabel.score_tables import ScoreStream
from shaken._store.tables import LABEL_COLUMNS, DelimitedText, image_key, open_table

_MARKS = {"1": True, "true": True, "x": True, "0": False, "false": False, "": False}
Sets = dict[str, frozenset[str]]


class GivenTruth:
    """Annotations, a table, a folder of mosaics, a mapping from image to names, or a 0/1 array."""

    def __init__(self, given: object) -> None:
        self.name, self.folders, self.mask = "the truth", list[Path](), None
        self.sets: Sets = {}
        self.annotations: Annotations | None = None
        self.is_typed = True  # and not exported by a tool, whose names need a looser match
        if isinstance(given, str | os.PathLike):
            self._read(Path(given))
        elif isinstance(given, Mapping):
            self.sets = {image_key(str(image)): _names(names) for image, names in given.items()}
        else:
            self.mask = to_numpy(given)

    def _read(self, path: Path) -> None:
        self.name, self.annotations = str(path), read_annotations(path)
        if self.annotations is not None:
            self.sets, self.folders = self.annotations.classes_in, self.annotations.folders
            self.is_typed = False
            return
        path = path / "labels.csv" if path.is_dir() else path
        self.name, self.folders = str(path), [path.parent]
        with open_table(path) as table:
            self.is_typed = table.find(("labels", *LABEL_COLUMNS)) is not None
            self.sets = _read_table(table, self.is_typed)


class Truth:
    """A truth in the terms of some scores' classes and images."""

    def __init__(self, given: GivenTruth, stream: ScoreStream) -> None:
        """Where a class map chose the classes, the truth may have others."""
        classes = stream.classes
        self.name, self._given = given.name, given
        named = given.sets if given.mask is None else _from_mask(given.mask, classes)
        names = sorted(frozenset().union(*named.values()))
        place = classes.find(names)
        # As for images' labels: bare numbers are positions, unless the classes are numbers too.
        numbered = all(name.isdecimal() and int(name) < len(classes) for name in names)
        if numbered and not any(map(str.isdecimal, classes.ids)):
            place = {name: int(name) for name in names}
        elif given.is_typed and not stream.is_mapped:
            classes.require(names, self.name)
        if names and not place:
            raise ShakenError(
                f"The scores have none of the classes in {self.name}, such as {listed(names, 3)}. "
                "Make your classes of the model's, with predict --class-map."
            )
        self._sets = {image: [place[n] for n in own if n in place] for image, own in named.items()}
        self._others = {image: own - place.keys() for image, own in named.items()}
        self._classes, self._met = len(classes), dict[str, str]()
        marked = {} if given.annotations is None else given.annotations.difficult
        hard = classes.find(frozenset[str]().union(*marked.values())) | place
        self._difficult = {
            image: [hard[n] for n in own if n in hard] for image, own in marked.items()
        }
        # A detector's pictures have been matched with the truth's already.
        self._index = PictureIndex(() if given.is_typed or stream.categories else named)

    def _entry(self, image: str) -> str | None:
        found = [image] if image in self._sets else self._index.find(image)
        if len(found) > 1:
            raise ShakenError(
                f"{image!r} could be any of {listed(found, 3)} in {self.name}. Run predict on the "
                "folder that holds them all."
            )
        return found[0] if found else None

    def join(self, ids: Sequence[str]) -> tuple[Array, Array, Array]:
        """Which of these images it covers, and masks of their classes and of those that count."""
        entries = {row: entry for row, entry in enumerate(map(self._entry, ids)) if entry}
        present = np.zeros((len(entries), self._classes), bool)
        counted = np.ones_like(present)
        for at, (row, entry) in enumerate(entries.items()):
            present[at, self._sets[entry]] = True
            counted[at, self._difficult.get(entry, [])] = False
            if self._met.setdefault(entry, ids[row]) != ids[row]:
                raise ShakenError(
                    f"{entry!r} in {self.name} could be {self._met[entry]!r} or {ids[row]!r}. "
                    "Score only the annotated pictures."
                )
        return np.array(list(entries), np.int64), present, counted

    def finish(self, example: str) -> dict[str, int]:
        """After the last image. Returns in how many pictures each class without scores is."""
        unmet = sorted(self._sets.keys() - self._met.keys())
        if unmet and (self._given.annotations is None or not self._met):
            raise ShakenError(
                f"{self.name} names images that have no scores: {listed(unmet, 5)}. "
                f"Name them as the scores do, such as {example!r}, or delete those rows."
            )
        if unmet:
            warn(f"{len(unmet):,} pictures of {self.name} have no scores, such as {unmet[0]!r}.")
        unnamed = Counter(
            name for entry in sorted(self._met) for name in sorted(self._others[entry])
        )
        if unnamed:
            warn(
                f"The model can't name {listed(dict(unnamed.most_common()))} of {self.name}, so "
                "it is rated without them."
            )
        return dict(unnamed.most_common())


def _names(cell: str | Iterable[object]) -> frozenset[str]:
    parts = cell.split(SEPARATOR) if isinstance(cell, str) else map(str, cell)
    return frozenset(filter(None, map(str.strip, parts)))


def _read_table(table: DelimitedText, has_labels: bool) -> Sets:
    named: Sets = {}
    image = table.image_column()
    column = table.require(("labels", *LABEL_COLUMNS)) if has_labels else None
    by, by_model = table.find(["by"]) if has_labels else None, 0
    for line, row in table.rows:
        where = f"{table.name}, line {line}"
        if not row[image]:
            raise ShakenError(f"{where} names no image. Fix or delete that row.")
        own = _marked(table, row, image, where) if column is None else _names(row[column])
        by_model += by is not None and row[by].casefold() == MODEL
        if named.setdefault(image_key(row[image]), own) != own:
            raise ShakenError(
                f"{where} repeats {row[image]!r} with other labels. Keep one row an image, with "
                f"its names joined by {SEPARATOR}."
            )
    if by_model:
        raise labelled_by_a_model(by_model, len(named))
    if not named:
        raise ShakenError(f"{table.name} has a header but no rows. Add one row an image.")
    return named


def _marked(table: DelimitedText, row: list[str], image: int, where: str) -> frozenset[str]:
    """A one-hot table's row. A column without a name is the index that pandas writes."""
    marks = {}
    for at, (name, cell) in enumerate(zip(table.header, row, strict=True)):
        if name and at != image:
            marks[name] = _MARKS.get(cell.casefold().replace(",", ".").removesuffix(".0"))
            if marks[name] is None:
                raise ShakenError(
                    f"{where} has {cell!r} under {name!r}. A truth has a column named 'labels', "
                    "or one of 0 and 1 for each class."
                )
    return frozenset(name for name, is_there in marks.items() if is_there)


def _from_mask(mask: Array, classes: Classes) -> dict[str, frozenset[str]]:
    if mask.ndim != 2 or mask.shape[1] != len(classes) or not np.isin(mask, (0, 1)).all():
        raise ShakenError(
            f"The truth must be a table, a mapping, or (rows, {len(classes)}) of 0 and 1."
        )
    return {
        str(at): frozenset(classes.ids[c] for c in np.flatnonzero(row))
        for at, row in enumerate(mask)
    }
