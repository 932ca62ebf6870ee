"""Labels as a JSON dictionary from image to class, alone or under `labels` as FiftyOne has it."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from shaken._data.images import UNLABELLED
from shaken._errors import ShakenError, explained
from shaken._store.tables import image_key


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
