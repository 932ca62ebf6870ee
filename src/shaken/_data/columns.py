"""Second columns that describe a table's images or labels again."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from shaken._ambiguity import settle
from shaken._data.decode import IMAGE_SUFFIXES
from shaken._store.tables import IMAGE_COLUMNS, DelimitedText, column_key, image_key

Cells = Callable[[str], Sequence[Any]]  # reads the column of that name

_NAMES_OF_CLASSES = "(label|class|category|target)(e?s)?(names?|text|str)|class|category|name"
_FOLDERS = re.compile("(image|file|sub|rel|relative)?(folder|dir|directory|path)(name|path)?")


def image_names(table: DelimitedText, is_known: Callable[[str], bool]) -> list[str]:
    """The image of each row, with its folder if another column holds that.

    A column such as `folder` may also just describe the images. It is part of their paths if it
    leads to one that `is_known`, or tells rows of the same name apart.
    """
    folders = [at for at, name in enumerate(table.header) if _FOLDERS.fullmatch(column_key(name))]
    image = table.image_column()
    if image in folders and not any(map(has_image_suffix, table.cells(image))):
        file = table.find(["file", "filename", "imagename"])
        image = image if file is None else file
    names = list(map(image_key, table.cells(image)))
    readings = [
        list(map(_in_folder, table.cells(column), names)) for column in folders if column != image
    ]
    for paths in readings:
        if any(is_known(path) for path, name in zip(paths, names, strict=True) if path != name):
            return paths
    return max([names, *readings], key=lambda paths: len(set(paths)))


def _in_folder(folder: str, name: str) -> str:
    if not name or has_image_suffix(folder):  # a `path` may spell the whole file again
        return name
    return (PurePosixPath(image_key(folder)) / name).as_posix()


def has_image_suffix(name: str) -> bool:
    return PurePosixPath(name).suffix.lower() in IMAGE_SUFFIXES


def require_one_image_column(
    source: str, header: Sequence[str], used: str, cells: Cells, root: Path
) -> None:
    """Beside `image`, a `path` may spell the same file or one that is gone, but not another."""
    rivals = [name for name in header if column_key(name) in IMAGE_COLUMNS and name != used]

    def same_files(one: str, other: str) -> bool:
        pairs = zip(cells(one), cells(other), strict=True)
        files = ([root / image_key(str(cell)) for cell in pair] for pair in pairs)
        # Not Path.is_file, which raises on a long text.
        return all(a.samefile(b) for a, b in files if all(map(os.path.isfile, (a, b))))

    settle(
        f"Which column of {source} holds the images?",
        {name: name for name in (used, *rivals)},
        "Keep that one, and rename or delete the others.",
        same=lambda one, other: one == other or same_files(one, other),
    )


def names_of_numbers(header: Sequence[str], label: str, cells: Cells) -> dict[str, str]:
    """What the numbers in the column `label` stand for, if one such as `label_name` says."""
    own = column_key(label).removesuffix("id")
    for column in header:
        key = column_key(column)
        is_named_so = re.fullmatch(_NAMES_OF_CLASSES, key) or key == f"{own}name"
        if is_named_so and (names := paired(cells(label), cells(column))):
            return names
    return {}


def paired(numbers: Sequence[Any], names: Sequence[Any]) -> dict[str, str]:
    """Each number's name, if they go one to one."""
    texts = (str(number).removesuffix(".0") for number in numbers)
    pairs = {
        (number, name)
        for number, name in zip(texts, names, strict=True)
        if number.isdecimal() and isinstance(name, str) and name and not name.isdecimal()
    }
    found = dict(pairs)
    return found if len(set(found.values())) == len(pairs) else {}
