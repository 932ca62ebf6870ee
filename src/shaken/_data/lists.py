"""The forms that a table of images and labels comes in, and its second columns."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, starmap
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from shaken._ambiguity import settle
from shaken._data.decode import IMAGE_SUFFIXES
from shaken._data.images import UNLABELLED
from shaken._errors import ShakenError, explained
from shaken._store.tables import IMAGE_COLUMNS, DelimitedText, column_key, image_key, open_table

Cells = Callable[[str], Sequence[Any]]  # reads the column of that name

_NAMES_OF_CLASSES = "(label|class|category|target)(e?s)?(names?|text|str)|class|category|name"
_FOLDERS = re.compile("(image|file|sub|rel|relative)?(folder|dir|directory|path)(name|path)?")
TABLE_SUFFIXES = {".csv", ".tsv", ".txt", ".jsonl"}

_SUFFIX = "|".join(sorted(map(re.escape, IMAGE_SUFFIXES)))
_LISTED = re.compile(
    rf'\s*"?(?P<image>.+?(?:{_SUFFIX}))"?(?:(?P<gap>[\s,;|]+)(?P<label>[^,;\t]*?))?[\s,;]*',
    re.IGNORECASE,
)
_FURTHER_COLUMN = re.compile(r"\S  +\S|\S \d*\.\d+$")
_QUOTED = re.compile('"[^"]*"')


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


class _Described(Struct):
    label: str | int | None


_Label = str | int | _Described | None


class _LabelFile(Struct):
    labels: dict[str, _Label] | list[tuple[str, _Label]]
    classes: list[str] | None = None


class LabelMap(NamedTuple):
    cells: dict[str, str]  # by image, with "" for none
    classes: list[str] | None  # in the order of their numbers


def read_label_map(path: Path) -> LabelMap | None:
    """None for a list, which may be one of tasks."""
    mend = 'Give {"IMAGE": "LABEL"}, an export of Label Studio\'s, or a table.'
    with explained(f"{path} is missing, or holds no label for each image", mend):
        content: Any = json.loads(path.read_text("utf-8-sig"), object_pairs_hook=one_value_each)
        if isinstance(content, list):
            return None
        wrapped = isinstance(content.get("labels"), dict | list)
        document = msgspec.convert(content if wrapped else {"labels": content}, _LabelFile)
        classes = document.classes or []
        pairs = document.labels.items() if isinstance(document.labels, dict) else document.labels
        cells = one_value_each((image_key(image), _name_of(v, classes)) for image, v in pairs)
    return LabelMap(cells, classes if classes and {*cells.values()} <= {*classes, ""} else None)


def one_value_each(pairs: Iterable[tuple[str, Any]], source: str = "The labels") -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if found.setdefault(key, value) != value:
            raise ShakenError(f"{source} give {key!r} both {found[key]!r} and {value!r}. Keep one.")
    return found


def _name_of(label: _Label, classes: list[str]) -> str:
    label = label.label if isinstance(label, _Described) else label
    if label is None or (classes and label == UNLABELLED):
        return ""
    if classes and str(label).isdecimal() and label not in classes:
        if int(label) >= len(classes):
            raise ValueError(f"the label {label} has no name among its {len(classes)} classes")
        return classes[int(label)]
    return str(label)


class _WithMoreColumns(DelimitedText):
    """A list without a header, whose labels may have further columns joined to them."""

    def label_column(
        self,
        asked: str | None,
        required: bool = True,
        cells: Callable[[int], list[Any]] | None = None,
    ) -> int | None:
        if asked is None:
            raise ShakenError(
                f"{self.name} seems to have several columns after each path, and no header. Put "
                "commas between the columns, under a header such as image,label,other. If all "
                "that follows a path is its label, pass --label-column label."
            )
        return super().label_column(asked, required, cells)


@contextmanager
def open_list(path: Path) -> Iterator[DelimitedText]:
    """A table of images. It may also have no header, or be one-hot as Roboflow's _classes.csv."""
    if (headless := _without_header(path)) is not None:
        yield headless
        return
    with open_table(path) as table:
        yield _from_one_hot(table) if path.stem == "_classes" else table


def _without_header(path: Path) -> DelimitedText | None:
    """None unless it begins with paths of images. Each may be followed by a label."""
    if path.suffix.lower() not in TABLE_SUFFIXES - {".jsonl"} or not path.is_file():
        return None
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        lines = ((at, line) for at, line in enumerate(file, 1) if line.strip(" \t\n,;"))
        first = next(lines, (0, ""))
        if not _LISTED.fullmatch(first[1]):
            return None
        rows = [(at, _LISTED.fullmatch(line)) for at, line in chain([first], lines)]
    if bad := [at for at, match in rows if match is None or "\ufffd" in match[0]]:
        raise ShakenError(
            f"{path}, line {bad[0]} is not an image's path and its label, in UTF-8. Fix it, or "
            "begin the file with a header such as image,label."
        )
    matches = {at: match for at, match in rows if match is not None}
    labelled = [match for match in matches.values() if _label_in(match)]
    header = ["image", "label"] if labelled else ["image"]
    cells = ((at, [each["image"], _label_in(each)][: len(header)]) for at, each in matches.items())
    kind = _WithMoreColumns if _has_more_columns(labelled) else DelimitedText
    return kind(str(path), header, cells)


def _label_in(line: re.Match[str]) -> str:
    return (line["label"] or "").strip('"')


def _has_more_columns(lines: list[re.Match[str]]) -> bool:
    """Whether what parts a path from its label also recurs within the label.

    Single spaces may lie within a class's name, as is certain where another name has none, unless
    that name only lacks the other's last words.
    """
    bare = [(line["gap"], line["label"]) for line in lines if not _QUOTED.fullmatch(line["label"])]
    spaced = [label for gap, label in bare if not gap.strip(" ")]
    names = set(spaced) - {""}
    return (
        any("|" in gap and "|" in label for gap, label in bare)
        or any(_FURTHER_COLUMN.search(label) for _, label in bare)
        or any('"' in label or label.rpartition(" ")[0] in names for label in names)
        or (0 < len(lines) == sum(" " in label for label in spaced))
    )


def _from_one_hot(table: DelimitedText) -> DelimitedText:
    image = table.image_column()

    def labelled(line: int, row: list[str]) -> tuple[int, list[str]]:
        marked = [name for name, cell in zip(table.header, row, strict=True) if cell == "1"]
        if len(marked) > 1:
            raise ShakenError(f"{table.name}, line {line} has several classes. Pass --labels none.")
        return line, [row[image], marked[0] if marked else str(UNLABELLED)]

    return DelimitedText(table.name, ["image", "label"], starmap(labelled, table.rows))
