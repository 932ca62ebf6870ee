"""The classes that pictures really hold: from a table, YOLO, COCO or Pascal VOC."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any, TypeAlias
from xml.etree import ElementTree

import msgspec
import numpy as np
import yaml
from msgspec import Struct
from numpy.typing import ArrayLike

from shaken._data.classes import SEPARATOR
from shaken._data.decode import IMAGE_SUFFIXES, to_numpy
from shaken._data.folder import list_files, only_images
from shaken._data.lists import one_value_each
from shaken._data.reviews import MODEL
from shaken._errors import ShakenError, explained, listed, settle
from shaken._labels.table import labelled_by_a_model
from shaken._store.files import Location
from shaken._store.tables import LABEL_COLUMNS, InputTable, image_key, open_table

TruthSource: TypeAlias = Location | Mapping[Any, str | Iterable[str | int]] | ArrayLike

_MARKS = {"1": True, "true": True, "x": True, "0": False, "false": False, "": False}
_YAML_SUFFIXES = (".yaml", ".yml")
_SPLITS = ("val", "train", "test")


@dataclass(frozen=True)
class Truth:
    classes_in: dict[str, frozenset[str]]  # by picture
    folders: list[Path] = field(default_factory=list)  # where the pictures may lie
    # Only annotations have these four.
    categories: dict[str, str] = field(default_factory=dict)  # by the ids that detectors give
    pictures: dict[str, str] = field(default_factory=dict)  # likewise
    splits: dict[str, list[str]] = field(default_factory=dict)  # their pictures
    difficult: dict[str, frozenset[str]] = field(default_factory=dict)  # classes that don't count
    is_typed: bool = False  # and not exported by a tool, whose names need a looser match
    columns: int | None = None  # of an array, whose classes go by their positions
    name: str = "the truth"


def read_truth(given: TruthSource) -> Truth:
    if isinstance(given, Mapping):
        sets = {image_key(str(image)): _names(names) for image, names in given.items()}
        return Truth(sets, is_typed=True)
    if not isinstance(given, str | os.PathLike):
        mask = to_numpy(given)
        if mask.ndim != 2 or not np.isin(mask, (0, 1)).all():
            raise ShakenError(
                "The truth must be a table, a mapping, or (rows, classes) of 0 and 1."
            )
        sets = {str(at): _names(np.flatnonzero(row)) for at, row in enumerate(mask)}
        return Truth(sets, is_typed=True, columns=mask.shape[1])
    path = Path(given)
    if annotations := _annotations(path):
        return replace(annotations, name=str(path))
    path = path / "labels.csv" if path.is_dir() else path
    with open_table(path) as table:
        column = table.find(("labels", *LABEL_COLUMNS))
        sets = _read_table(table, column)
    return Truth(sets, [path.parent], is_typed=column is not None, name=str(path))


class PictureIndex:
    """Finds a picture by another tool's name for it."""

    def __init__(self, pictures: Iterable[str]) -> None:
        self._by_stem: dict[str, dict[str, tuple[str, ...]]] = {}
        for picture in pictures:
            parts = _parts(picture)
            self._by_stem.setdefault(parts[-1], {})[picture] = parts

    def find(self, name: str) -> list[str]:
        """The picture of this very name, or else all whose paths end as it does."""
        own = _parts(name)
        alike = self._by_stem.get(own[-1], {})
        if name in alike:
            return [name]
        found = [each for each, parts in alike.items() if parts[-len(own) :] == own[-len(parts) :]]
        file = PurePosixPath(name).name
        return [picture for picture in found if PurePosixPath(picture).name == file] or found


def _parts(image: str) -> tuple[str, ...]:
    path = PurePosixPath(image.casefold())
    known = path.suffix in IMAGE_SUFFIXES or path.suffix == ".xml"
    last = path.stem if known else path.name
    return *path.parts[:-1], str(int(last)) if last.isdecimal() else last


def _names(cell: str | Iterable[object]) -> frozenset[str]:
    parts = cell.split(SEPARATOR) if isinstance(cell, str) else map(str, cell)
    return frozenset(filter(None, map(str.strip, parts)))


def _read_table(table: InputTable, column: int | None) -> dict[str, frozenset[str]]:
    """Without a `column` of labels, it is one-hot."""
    named: dict[str, frozenset[str]] = {}
    image = table.image_column()
    by, by_model = None if column is None else table.find(["by"]), 0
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


def _marked(table: InputTable, row: list[str], image: int, where: str) -> frozenset[str]:
    """A column without a name is the index that pandas writes."""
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


def _annotations(path: Path) -> Truth | None:
    """None for a table, or a folder that holds none of these."""
    if path.suffix.lower() in _YAML_SUFFIXES:
        return _yolo(path)
    if path.suffix.lower() == ".json":
        return _coco(path)
    if not path.is_dir() or (path / "labels.csv").exists():
        return None
    for folder in (path, path.parent) if path.name in ("images", "labels") else (path,):
        found = sorted(each for each in folder.iterdir() if each.suffix.lower() in _YAML_SUFFIXES)
        if len(found := [each for each in found if each.stem == "data"] or found) > 1:
            raise ShakenError(f"{folder} holds {listed(f.name for f in found)}. Name one of them.")
        if found:
            return _yolo(found[0])
    return _voc(path)


class _Yolo(Struct):
    names: list[str | int] | dict[int, str | int]
    path: str = "."
    train: str | list[str] | None = None
    val: str | list[str] | None = None
    test: str | list[str] | None = None


class _TextLoader(yaml.BaseLoader):
    """Keeps every value as text, or a class named "no" would be false."""

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        # PyYAML would take the last value of a repeated key.
        pairs = self.construct_pairs(node, deep)
        return one_value_each(pairs, f"The lines of {self.name}")


def _yolo(path: Path) -> Truth:
    hint = "It needs `names`, and `train` or `val`."
    with explained(f"{path} is no YOLO data.yaml", hint), path.open("rb") as file:
        about = msgspec.convert(yaml.load(file, _TextLoader), _Yolo, strict=False)
    numbered = about.names.items() if isinstance(about.names, dict) else enumerate(about.names)
    names = {str(number): str(name) for number, name in numbered}
    classes_in: dict[str, frozenset[str]] = {}
    folders, splits = [], {}
    for split in _SPLITS:
        pictures = _yolo_pictures(path, about, split)
        objects = {_yolo_name(path, each): _yolo_objects(each, names) for each in pictures}
        if any(own is not None for own in objects.values()):  # or else nobody has labelled it
            classes_in |= {picture: own or frozenset() for picture, own in objects.items()}
            folders += [picture.parent for picture in pictures]
            splits[split] = list(objects)
    if not any(classes_in.values()):
        raise ShakenError(f"Found no labelled pictures for {path}. It needs images/ and labels/.")
    return Truth(classes_in, [path.parent, *dict.fromkeys(folders)], names, splits=splits)


def _yolo_name(path: Path, picture: Path) -> str:
    inside = picture.is_relative_to(path.parent)
    return image_key((picture.relative_to(path.parent) if inside else picture).as_posix())


def _yolo_pictures(path: Path, about: _Yolo, split: str) -> list[Path]:
    """Its `path` is often that of another machine, and exports begin each split with ../."""
    found: list[Path] = []
    value = getattr(about, split)
    for entry in [value] if isinstance(value, str) else value or ():
        places = (path.parent / entry.removeprefix("../"), path.parent / about.path / entry)
        place = next((each for each in places if entry and each.exists()), None)
        if place is not None and place.is_dir():
            found += [place / name for name in only_images(list_files(place))]
        elif place is not None:
            lines = place.read_text("utf-8-sig").splitlines()
            found += [place.parent / line.strip() for line in lines if line.strip()]
    return found


def _yolo_objects(picture: Path, names: dict[str, str]) -> frozenset[str] | None:
    """None without a label file, which a picture without objects doesn't need."""
    beside = picture.with_suffix(".txt")
    ahead, images, rest = f"/{beside.as_posix()}".rpartition("/images/")
    apart = Path(f"{ahead}/labels/{rest}"[1:])
    if not images or not apart.parent.is_dir():
        return _yolo_classes(beside, names) if beside.is_file() else None
    readings = {str(apart): _yolo_classes(apart, names)} if apart.is_file() else {}
    if beside.is_file():
        with suppress(ShakenError):  # it may be a caption
            readings[str(beside)] = _yolo_classes(beside, names)
    if not readings:
        return None
    return settle(f"Which label file holds for {picture}?", readings, "Delete the other.")


def _yolo_classes(file: Path, names: dict[str, str]) -> frozenset[str]:
    with explained(f"{file} is no YOLO label file", "Begin each line with a class's number."):
        rows = filter(None, map(str.split, file.read_text("utf-8-sig").splitlines()))
        numbers = {f"{float(row[0]):g}" for row in rows}
    if unknown := numbers - names.keys():
        raise ShakenError(f"{file} has the class {min(unknown)}, which data.yaml doesn't name.")
    return frozenset(names[number] for number in numbers)


class _CocoImage(Struct):
    id: int | str
    file_name: str


class _CocoCategory(Struct):
    id: int | str
    name: str


class _CocoObject(Struct):
    image_id: int | str
    category_id: int | str


class _Coco(Struct):
    images: list[_CocoImage]
    categories: list[_CocoCategory]
    annotations: list[_CocoObject]


def _coco(path: Path) -> Truth:
    hint = "It needs images, categories and annotations."
    with explained(f"{path} is missing, or holds no COCO annotations", hint):
        coco = msgspec.json.decode(path.read_text("utf-8-sig"), type=_Coco)
    pictures = _by_id(path, "image", [(each.id, image_key(each.file_name)) for each in coco.images])
    names = _by_id(path, "category", [(each.id, each.name) for each in coco.categories])
    classes_in: dict[str, set[str]] = {image: set() for image in pictures}
    for each in coco.annotations:
        if str(each.image_id) not in pictures or str(each.category_id) not in names:
            raise ShakenError(
                f"{path} has an object of category {each.category_id} in image {each.image_id}, "
                "but doesn't list both. Fix or delete it."
            )
        classes_in[str(each.image_id)].add(names[str(each.category_id)])
    by_name: dict[str, dict[str, frozenset[str]]] = {}
    for image, own in classes_in.items():
        by_name.setdefault(pictures[image], {})[f"id {image}"] = frozenset(own)
    hint = "Put each picture's folder into its file_name."
    frozen = {
        picture: settle(f"Which image of {path} is {picture!r}?", readings, hint)
        for picture, readings in by_name.items()
    }
    return Truth(frozen, [path.parent, path.parent / "images"], names, pictures)


def _by_id(path: Path, kind: str, listing: list[tuple[int | str, str]]) -> dict[str, str]:
    """Files that were joined without renumbering give one id to several things."""
    readings: dict[str, dict[str, str]] = {}
    for key, name in listing:
        readings.setdefault(str(key), {})[name] = name
    return {
        key: settle(f"Which {kind} of {path} has the id {key}?", names, "Give each its own id.")
        for key, names in readings.items()
    }


def _voc(folder: Path) -> Truth | None:
    """A picture goes by its XML file's name, since the name inside is often stale."""
    classes_in, difficult = {}, {}
    for name in list_files(folder):
        if name.lower().endswith(".xml"):
            with explained(f"{folder / name} is no Pascal VOC file", "Fix or remove it."):
                root = ElementTree.parse(folder / name).getroot()
            if root.tag == "annotation":
                parts = [
                    part for part in PurePosixPath(name).parts if part.lower() != "annotations"
                ]
                picture = image_key("/".join(parts))
                classes_in[picture] = _voc_classes(root, difficult=False)
                difficult[picture] = _voc_classes(root, difficult=True) - classes_in[picture]
    if not classes_in:
        return None
    homes = [home / name for home in (folder, folder.parent) for name in ("JPEGImages", "images")]
    names = {n: n for own in (*classes_in.values(), *difficult.values()) for n in sorted(own)}
    return Truth(classes_in, [folder, *homes], names, difficult=difficult)


def _voc_classes(root: ElementTree.Element, difficult: bool) -> frozenset[str]:
    names = (
        each.findtext("name", "").strip()
        for each in root.iterfind("object")
        if (each.findtext("difficult", "").strip().lower() in ("1", "true")) == difficult
    )
    return frozenset(filter(None, names))
