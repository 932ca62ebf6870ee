"""Labels as a JSON dictionary from image to class, alone or under `labels` as FiftyOne has it."""

from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from shaken._errors import explained
from shaken._store.tables import image_key


class _Described(Struct):
    label: str | int | None


_Label = str | int | _Described | None


class _Document(Struct):
    labels: dict[str, _Label] | list[tuple[str, _Label]]
    classes: list[str] | None = None


class LabelMap(NamedTuple):
    cells: dict[str, str]  # by image, with "" for none
    classes: list[str] | None  # what the cells stand for, if they are numbers


def read_label_map(path: Path) -> LabelMap | None:
    """None for a list, which may be one of tasks."""
    mend = 'Give {"IMAGE": "LABEL"}, an export of Label Studio\'s, or a table.'
    with explained(f"{path} is missing, or holds no label for each image", mend):
        content: Any = msgspec.json.decode(path.read_text("utf-8-sig"))
        if isinstance(content, list):
            return None
        wrapped = isinstance(content.get("labels"), dict | list)
        document = msgspec.convert(content if wrapped else {"labels": content}, _Document)
    labels = {
        image_key(image): label.label if isinstance(label, _Described) else label
        for image, label in dict(document.labels).items()
    }
    cells = {image: "" if label is None else str(label) for image, label in labels.items()}
    numbered = not any(isinstance(label, str) for label in labels.values())
    return LabelMap(cells, document.classes or None if numbered else None)
