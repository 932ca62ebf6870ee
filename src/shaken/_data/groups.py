"""Which images are related shots, and so must not be treated as independent."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from shaken._data.arrays import to_numpy
from shaken._data.images import Images, Rows
from shaken._data.lists import TABLE_SUFFIXES
from shaken._data.related import find_related
from shaken._data.sketches import Sketches
from shaken._data.table import read_column
from shaken._errors import ShakenError, explained, listed


def scenes_and_groups(
    group: object, images: Images, sketches: Sketches, tables: Sequence[Any]
) -> tuple[Rows | None, Rows]:
    """The scenes that are found, unless `group` is "none"; and the groups, which are those that it
    names, or else the scenes."""
    if isinstance(group, str) and group == "none":
        return None, np.unique(sketches.hashes, return_inverse=True)[1]
    scenes = find_related(images, sketches)
    return scenes, scenes if group is None else _numbered(group_names(group, images, tables))


def _numbered(names: Sequence[str]) -> Rows:
    return np.unique(names, return_inverse=True)[1]


def group_names(group: object, images: Images, tables: Sequence[Any]) -> list[str]:
    """The name of each image's group.

    `group` is "folder", "regex:PATTERN", a table with a `group` column, the name of a column in
    one of `tables`, or one value for each image of the data.
    """
    if not isinstance(group, str | os.PathLike):
        values = to_numpy(group)
        by_row = all(map(str.isdecimal, images.ids))
        rows = np.array(images.ids, np.int64) if by_row else images.rows
        if values.ndim != 1 or len(values) <= rows.max():
            raise ShakenError("group needs one value for each image of the data. Give them all.")
        names = values[rows].astype(str).tolist()
    elif group == "folder":
        names = [name.rpartition("/")[0] for name in images.ids]
    elif str(group).startswith("regex:"):
        with explained(f"{group} is no regular expression", "Fix it."):
            pattern = re.compile(str(group)[6:])
        matches = map(pattern.search, images.ids)
        names = [match[min(pattern.groups, 1)] if match else "" for match in matches]
    else:
        cells = _column(str(group), tables)
        names = [cells.get(name) or cells.get(name.rpartition("/")[2], "") for name in images.ids]
    missing = [image for image, name in zip(images.ids, names, strict=True) if not name]
    if missing:
        raise ShakenError(f"--group gives no group for {listed(missing, 4)}. Give every image one.")
    return list(names)


def _is_table(given: object) -> bool:
    return isinstance(given, str | os.PathLike) and Path(given).suffix.lower() in TABLE_SUFFIXES


def _column(group: str, tables: Sequence[Any]) -> dict[str, str]:
    if _is_table(group):
        return read_column(Path(group), ["group"])[0]
    table = next(filter(_is_table, tables), None)
    if table is None:
        raise ShakenError(
            f"There is no label table with a column {group!r}. --group takes such a column, "
            "a table with the columns image and group, folder, regex:PATTERN or none."
        )
    return read_column(Path(table), [group])[0]
