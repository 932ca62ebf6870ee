"""TRUTH: the classes that some pictures really hold."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from shaken._data.arrays import to_numpy
from shaken._data.classes import Classes
from shaken._errors import ShakenError, listed
from shaken._stats import Array
from shaken._store.tables import IMAGE_COLUMNS, LABEL_COLUMNS, image_key, open_table

SEPARATOR = "|"


def require_joinable(names: Sequence[str]) -> None:
    if clashing := [name for name in names if SEPARATOR in name]:
        raise ShakenError(
            f"{SEPARATOR} joins the names in a label set, so rename {listed(clashing)}."
        )


def truth_path(given: object) -> Path | None:
    if not isinstance(given, str | os.PathLike):
        return None
    return Path(given) / "labels.csv" if Path(given).is_dir() else Path(given)


class Truth:
    """From a table, a folder of mosaics, a mapping from image to names, or an array of 0 and 1."""

    def __init__(self, given: object, classes: Classes) -> None:
        path = truth_path(given)
        self.name = "the truth" if path is None else str(path)
        if path is not None:
            named = _read(path)
        elif isinstance(given, Mapping):
            named = {image_key(str(image)): _names(names) for image, names in given.items()}
        else:
            named = _from_mask(to_numpy(given), classes)
        names = sorted(frozenset().union(*named.values()))
        # As for images' labels: bare numbers are positions, unless the classes are numbers too.
        numbered = all(name.isdecimal() and int(name) < len(classes) for name in names)
        if numbered and not any(map(str.isdecimal, classes.ids)):
            outputs = list(map(int, names))
        else:
            outputs = classes.require(names, self.name)
        place = dict(zip(names, outputs, strict=True))
        self._sets = {image: [place[name] for name in each] for image, each in named.items()}
        self._classes, self._unmet = len(classes), set(named)

    def join(self, ids: Sequence[str]) -> tuple[Array, Array]:
        """Which of these images it covers, and for those a mask of their classes."""
        rows = [row for row, image in enumerate(ids) if image in self._sets]
        present = np.zeros((len(rows), self._classes), bool)
        for at, row in enumerate(rows):
            present[at, self._sets[ids[row]]] = True
        self._unmet.difference_update(ids)
        return np.array(rows, np.int64), present

    def require_all_joined(self, example: str) -> None:
        if self._unmet:
            raise ShakenError(
                f"{self.name} names images that have no scores: {listed(sorted(self._unmet), 5)}. "
                f"Name them as the scores do, such as {example!r}, or delete those rows."
            )


def _names(cell: str | Iterable[object]) -> frozenset[str]:
    parts = cell.split(SEPARATOR) if isinstance(cell, str) else map(str, cell)
    return frozenset(filter(None, map(str.strip, parts)))


def _read(path: Path) -> dict[str, frozenset[str]]:
    named: dict[str, frozenset[str]] = {}
    with open_table(path) as table:
        image, column = table.require(IMAGE_COLUMNS), table.require(("labels", *LABEL_COLUMNS))
        for line, row in table.rows:
            if not row[image]:
                raise ShakenError(f"{path}, line {line} names no image. Mend or delete that row.")
            if named.setdefault(image_key(row[image]), _names(row[column])) != _names(row[column]):
                raise ShakenError(
                    f"{path}, line {line} repeats {row[image]!r} with other labels. Keep one row "
                    f"an image, with its names joined by {SEPARATOR}."
                )
    if not named:
        raise ShakenError(f"{path} has a header but no rows. Add one row an image.")
    return named


def _from_mask(mask: Array, classes: Classes) -> dict[str, frozenset[str]]:
    if mask.ndim != 2 or mask.shape[1] != len(classes) or not np.isin(mask, (0, 1)).all():
        raise ShakenError(
            f"The truth must be a table, a mapping, or (rows, {len(classes)}) of 0 and 1."
        )
    return {
        str(at): frozenset(classes.ids[c] for c in np.flatnonzero(row))
        for at, row in enumerate(mask)
    }
