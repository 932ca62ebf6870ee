"""Reviewers' labels, from whichever file holds them."""

import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

from shaken._data.images import MISSING, Images
from shaken._data.label_studio import CONTENT_FIELD, is_export, read_tasks
from shaken._data.lists import ImageNames, image_names, is_address, one_value_each, open_list
from shaken._data.sketches import picture_id
from shaken._errors import ShakenError, listed, warn
from shaken._store.files import Location
from shaken._store.tables import DelimitedText, column_key, image_key, is_picture_id, open_table

Reviewed = Location | Mapping[str, str]

ALONE, IN_A_GRID = "alone", "grid"
PERSON, MODEL = "person", "model"  # who gave a label


class Verdict(NamedTuple):
    image: str
    label: str  # "" where the reviewer skipped it
    picture: str = ""  # "" where the file doesn't say
    judged: str = ALONE


class Review(NamedTuple):
    name: str
    verdicts: list[Verdict]


def read_reviews(
    given: Reviewed | Sequence[Reviewed],
    label_column: str | None = None,
    images: Collection[str] = (),
) -> list[Review]:
    """`images` are the names of those that were decided."""
    sources = [given] if isinstance(given, str | os.PathLike | Mapping) else given
    return [
        Review(f"Mapping {at} of --labels", _of_mapping(source))
        if isinstance(source, Mapping)
        else Review(str(source), _of_file(Path(source), label_column, images))
        for at, source in enumerate(sources, 1)
    ]


def labels_by_content(
    images: Images, path: Path, label_column: str | None
) -> dict[str, str] | None:
    """By the images' present names. None unless the file names its pictures by their content."""
    if not _names_contents(path):
        return None
    found = _of_file(path, label_column, set(images.ids))
    if not any(each.picture for each in found):
        return None
    names: dict[str, list[str]] = {}
    for row, name in enumerate(images.ids):
        names.setdefault(picture_id(images, row), []).append(name)
    labels, strays = [], []
    for each in found:
        # A row that somebody added has only its name.
        copies = names.get(each.picture, []) if each.picture else [each.image]
        own = [each.image] if each.image in copies else copies
        labels += [(name, each.label) for name in own]
        strays += [] if own else [each.image]
    if not labels:
        raise ShakenError(
            f"{path} is about other pictures, whatever their names. Give the labels of this data. "
            "If its files were only converted since, delete the column 'picture'."
        )
    if strays:
        warn(f"{path} also labels pictures that are not in the data: {listed(strays, 3)}.")
    skipped = {name: "" for name, _ in labels}
    return skipped | one_value_each((pair for pair in labels if pair[1]), f"The rows of {path}")


def _names_contents(path: Path) -> bool:
    if not path.is_file():
        return False
    if path.suffix.lower() == ".json":
        return f'"{CONTENT_FIELD}"'.encode() in path.read_bytes()
    with open_list(path) as table:
        return {"picture", "gate"} <= set(map(column_key, table.header))


def _of_mapping(labels: Mapping[str, str]) -> list[Verdict]:
    pairs = labels.items()
    return [Verdict(image_key(str(name)), str(label)) for name, label in pairs if label is not None]


def _of_file(path: Path, column: str | None, images: Collection[str]) -> list[Verdict]:
    with nullcontext() if path.suffix.lower() == ".json" else open_table(path) as table:
        if table is None or is_export(table):
            tasks = read_tasks(path, column, table).items()
            found = [Verdict(image, label, picture) for (image, picture), label in tasks]
        else:
            found = _of_table(table, column, images)
    by_name = {each.image for each in found if each.label and not each.picture}
    addresses = sorted(filter(is_address, by_name))
    names = ImageNames(list(images) if addresses else [])
    if not (own := names.of_each(filter(names.find, addresses))):  # others are of other batches
        return found
    named = {name: names.ids[row] for name, row in zip(own, names.locate(own, path), strict=True)}
    return [each._replace(image=named.get(each.image, each.image)) for each in found]


def column_of_givers(table: DelimitedText, label: int | None) -> int | None:
    """A pool's table says who gave each label, but only of its own column of labels."""
    givers = table.find(["by"])
    return givers if givers is not None and label == table.find(["label"]) else None


def _of_table(
    table: DelimitedText, label_column: str | None, images: Collection[str]
) -> list[Verdict]:
    names, label = image_names(table, images.__contains__), table.label_column(label_column)
    assert label is not None
    content, how, found = table.find(["picture"]), table.find(["judged"]), []
    giver = column_of_givers(table, label)
    for name, (line, row) in zip(names, table.rows, strict=True):
        if giver is not None and row[giver].casefold() == MODEL:
            continue  # of a pool, and no review
        if row[label] and not name:
            raise ShakenError(f"{table.name}, line {line} names no image. Fix or delete that row.")
        picture = "" if content is None or not is_picture_id(row[content]) else row[content]
        judged = ALONE if how is None else row[how].lower()
        given = "" if row[label] in MISSING else row[label]
        found.append(Verdict(name, given, picture.lower(), judged))
    return found
