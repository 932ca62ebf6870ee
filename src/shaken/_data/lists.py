"""Tables of images: the forms that they come in, their columns, and which image a name means."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property
from itertools import chain, product, starmap
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

import numpy as np

from shaken._data.decode import IMAGE_SUFFIXES
from shaken._data.images import UNLABELLED, Rows
from shaken._errors import ShakenError, listed, settle
from shaken._store.tables import IMAGE_COLUMNS, InputTable, column_key, image_key, open_table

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

# Label Studio's names for a file that was uploaded to it, and for one on its server's disk.
_UPLOAD = re.compile(r"(?:.*[/=])?upload/(?:\d+/)?([0-9a-f]{8}-)([^/?]+)(?:\?.*)?")
_LOCAL_FILE = re.compile(r".*/local-files/?\?d=(.+)")
_WEB_ADDRESS = re.compile(r"https?://([^?#]+).*")
_IN_A_BUCKET = re.compile(r"[a-z][a-z0-9-]+://(.+)")


def image_names(table: InputTable, is_known: Callable[[str], bool]) -> list[str]:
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


def require_one_image_column(table: InputTable, used: int, root: Path) -> None:
    """Beside `image`, a `path` may spell the same file or one that is gone, but not another."""
    others = [at for at, name in enumerate(table.header) if column_key(name) in IMAGE_COLUMNS]

    def same_files(one: int, other: int) -> bool:
        pairs = zip(table.cells(one), table.cells(other), strict=True)
        files = ([root / image_key(str(cell)) for cell in pair] for pair in pairs)
        # Not Path.is_file, which raises on a long text.
        return all(a.samefile(b) for a, b in files if all(map(os.path.isfile, (a, b))))

    settle(
        f"Which column of {table.name} holds the images?",
        {table.header[at]: at for at in (used, *others)},
        "Keep that one, and rename or delete the others.",
        same=same_files,
    )


def names_of_numbers(table: InputTable, label: int) -> dict[str, str]:
    """What the numbers in the column `label` stand for, if one such as `label_name` says."""
    own = column_key(table.header[label]).removesuffix("id")
    for column, key in enumerate(map(column_key, table.header)):
        is_named_so = re.fullmatch(_NAMES_OF_CLASSES, key) or key == f"{own}name"
        if is_named_so and (names := paired(table.cells(label), table.cells(column))):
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


def one_value_each(pairs: Iterable[tuple[str, Any]], source: str = "The labels") -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if found.setdefault(key, value) != value:
            raise ShakenError(f"{source} give {key!r} both {found[key]!r} and {value!r}. Keep one.")
    return found


class _WithMoreColumns(InputTable):
    """A list without a header, whose labels may have further columns joined to them."""

    def label_column(self, asked: str | None, required: bool = True) -> int | None:
        if asked is None:
            raise ShakenError(
                f"{self.name} seems to have several columns after each path, and no header. Put "
                "commas between the columns, under a header such as image,label,other. If all "
                "that follows a path is its label, pass --label-column label."
            )
        return super().label_column(asked, required)


@contextmanager
def open_list(path: Path) -> Iterator[InputTable]:
    """A table of images. It may also have no header, or be one-hot as Roboflow's _classes.csv."""
    if (headless := _without_header(path)) is not None:
        yield headless
        return
    with open_table(path) as table:
        yield _from_one_hot(table) if path.stem == "_classes" else table


def _without_header(path: Path) -> InputTable | None:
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
    kind = _WithMoreColumns if _has_more_columns(labelled) else InputTable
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


def _from_one_hot(table: InputTable) -> InputTable:
    image = table.image_column()

    def labelled(line: int, row: list[str]) -> tuple[int, list[str]]:
        marked = [name for name, cell in zip(table.header, row, strict=True) if cell == "1"]
        if len(marked) > 1:
            raise ShakenError(f"{table.name}, line {line} has several classes. Pass --labels none.")
        return line, [row[image], marked[0] if marked else str(UNLABELLED)]

    return InputTable(table.name, ["image", "label"], starmap(labelled, table.rows))


def is_address(name: str) -> bool:
    """Whether it says where a labelling tool found the picture, and not where the data has it."""
    return any(form.fullmatch(name) for form in (_UPLOAD, _LOCAL_FILE, _IN_A_BUCKET))


class ImageNames:
    """Finds the rows of `ids` that a name may mean. `root` is their folder, if they have one."""

    def __init__(self, ids: Sequence[str], root: Path | None = None) -> None:
        self.ids, self._root, self._resolved = ids, root, cache(Path.resolve)
        self._exact = {name: row for row, name in enumerate(ids)}

    def relative(self, name: str) -> str:
        """An absolute path inside the root as `ids` spell it, also if it leads through a link."""
        if self._root is not None and name not in self._exact and Path(name).is_absolute():
            for folder in Path(name).parents:
                if self._resolved(folder) == self._resolved(self._root):
                    return Path(name).relative_to(folder).as_posix()
        return name

    def find(self, name: str) -> set[int]:
        """By its path, else by its end or its address."""
        if rows := self._at_path(name) or self._by_end.get(name.casefold()):
            return rows
        if upload := _UPLOAD.fullmatch(name):
            # The data may be the tool's own copies, which keep the prefix.
            prefix, file = map(unquote, upload.groups())
            found = (
                self._by_uploaded_name.get(_as_uploaded(each)) for each in (prefix + file, file)
            )
            return next(filter(None, found), set())
        if quoted := _LOCAL_FILE.fullmatch(name) or _WEB_ADDRESS.fullmatch(name):
            return self._from_another_root(image_key(unquote(quoted[1])))
        key = _IN_A_BUCKET.fullmatch(name)
        return self._from_another_root(key[1]) if key else set()

    def any_of(self, names: Iterable[str]) -> set[int]:
        """Where any of these names lies. They need not all be there."""
        return {row for name in names for row in self.find(self.relative(name))}

    def of_each(self, names: Iterable[str]) -> dict[str, set[int]]:
        return {name: self.find(name) for name in names}

    def locate(self, found: dict[str, set[int]], source: Path) -> Rows:
        """The one row that was `found` for each name. No two names may mean the same."""
        ids = self.ids
        fix = f"Give paths relative to the data, such as {ids[0]!r}."
        if unmatched := [name for name, rows in found.items() if not rows]:
            raise ShakenError(
                f"{source} names images that match no image: {listed(unmatched)}. {fix}"
            )
        named: dict[int, str] = {}
        for name, (row, *others) in found.items():
            if others:
                meant = listed(sorted(ids[each] for each in (row, *others)), 3)
                raise ShakenError(
                    f"{source} names {name!r}, which could be several: {meant}. {fix}"
                )
            if named.setdefault(row, name) != name:
                raise ShakenError(
                    f"{source} names {ids[row]!r} in two spellings, {named[row]!r} and {name!r}. "
                    "Keep one row an image."
                )
        roots = {_root_of(name, ids[row]) for row, name in named.items() if name != ids[row]} - {""}
        if len(roots) > 1:
            raise ShakenError(
                f"{source} has pictures of several folders, such as {listed(sorted(roots), 2)}, "
                "and the data is only one of them. Name the folder that holds them all."
            )
        return np.array(list(named), np.int64)

    def _indexed(self, spellings: Callable[[str], Iterable[str]]) -> dict[str, set[int]]:
        rows: dict[str, set[int]] = {}
        for name, row in self._exact.items():
            for spelling in spellings(name):
                rows.setdefault(spelling, set()).add(row)
        return rows

    @cached_property
    def _by_path(self) -> dict[str, set[int]]:
        return self._indexed(lambda name: [str(PurePosixPath(name.casefold()))])

    @cached_property
    def _by_end(self) -> dict[str, set[int]]:
        return self._indexed(_ends_of)

    @cached_property
    def _by_uploaded_name(self) -> dict[str, set[int]]:
        return self._indexed(lambda name: [_as_uploaded(name.rpartition("/")[2])])

    def _at_path(self, path: str) -> set[int]:
        if path in self._exact:
            return {self._exact[path]}
        return self._by_path.get(path.casefold(), set())

    def _from_another_root(self, path: str) -> set[int]:
        """That root may lie above the data's folder, or within it."""
        parts = path.split("/")
        found = (self._at_path("/".join(parts[start:])) for start in range(len(parts)))
        return next(found) or self._by_end.get(path.casefold()) or next(filter(None, found), set())


def _ends_of(name: str) -> Iterator[str]:
    """With and without its suffix."""
    file = PurePosixPath(name.casefold())
    for start, last in product(range(len(file.parts)), (file.name, file.stem)):
        yield "/".join((*file.parts[start:-1], last))


def _as_uploaded(file_name: str) -> str:
    """An upload loses its folder, and the characters that Django doesn't allow in a name."""
    return re.sub(r"[^-\w.]", "", image_key(file_name).strip().replace(" ", "_")).casefold()


def _root_of(address: str, image: str) -> str:
    """What an address has before the image's own path, or "" for any other name."""
    found = _LOCAL_FILE.fullmatch(address) or _IN_A_BUCKET.fullmatch(address)
    path = image_key(unquote(found[1])).casefold() if found else ""
    return path.removesuffix(image.casefold()) if path.endswith(image.casefold()) else ""
