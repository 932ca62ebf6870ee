"""Reviewers' labels, from a table or from an export of Label Studio's."""

import os
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from shaken._data.images import MISSING, Images
from shaken._data.lists import ImageNames, image_names, is_address, one_value_each, open_list
from shaken._data.sketches import picture_id
from shaken._errors import ShakenError, explained, listed, settle, warn
from shaken._store.files import Location
from shaken._store.tables import (
    IMAGE_COLUMNS,
    LABEL_COLUMNS,
    InputTable,
    column_key,
    image_key,
    is_picture_id,
    open_table,
)

Reviewed = Location | Mapping[str, str]

ALONE, IN_A_GRID = "alone", "grid"
PERSON, MODEL = "person", "model"  # who gave a label


class ReviewedLabel(NamedTuple):
    image: str
    label: str  # "" where the reviewer skipped it
    picture: str = ""  # "" where the file doesn't say
    judged: str = ALONE


class Review(NamedTuple):
    name: str
    labels: list[ReviewedLabel]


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


def _of_mapping(labels: Mapping[str, str]) -> list[ReviewedLabel]:
    pairs = labels.items()
    return [
        ReviewedLabel(image_key(str(name)), str(label))
        for name, label in pairs
        if label is not None
    ]


def _of_file(path: Path, column: str | None, images: Collection[str]) -> list[ReviewedLabel]:
    with nullcontext() if path.suffix.lower() == ".json" else open_table(path) as table:
        if table is None or is_export(table):
            tasks = read_tasks(path, column, table).items()
            found = [ReviewedLabel(image, label, picture) for (image, picture), label in tasks]
        else:
            found = _of_table(table, column, images)
    by_name = {each.image for each in found if each.label and not each.picture}
    addresses = sorted(filter(is_address, by_name))
    names = ImageNames(list(images) if addresses else [])
    if not (own := names.of_each(filter(names.find, addresses))):  # others are of other batches
        return found
    named = {name: names.ids[row] for name, row in zip(own, names.locate(own, path), strict=True)}
    return [each._replace(image=named.get(each.image, each.image)) for each in found]


def column_of_givers(table: InputTable, label: int | None) -> int | None:
    """A pool's table says who gave each label, but only of its own column of labels."""
    givers = table.find(["by"])
    return givers if givers is not None and label == table.find(["label"]) else None


def _of_table(
    table: InputTable, label_column: str | None, images: Collection[str]
) -> list[ReviewedLabel]:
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
        found.append(ReviewedLabel(name, given, picture.lower(), judged))
    return found


class _Value(Struct):
    choices: list[str] = []


class _Answer(Struct):
    from_name: str = ""  # the question
    value: _Value = msgspec.field(default_factory=_Value)


class _Answered(Struct):
    result: list[_Answer] = []
    was_cancelled: bool = False
    ground_truth: bool = False


class _ExportedTask(Struct):
    data: dict[str, Any]
    annotations: list[_Answered] = []


CONTENT_FIELD = "picture_id"  # of our own tasks

_Task = tuple[str, str]  # its image's name, and its content if the task says
_Votes = dict[_Task, Counter[str]]
_QUESTIONS = (*LABEL_COLUMNS, "choice")  # the last is that of Label Studio's own template


def is_export(table: InputTable) -> bool:
    return {"annotationid", "annotator"} <= set(map(column_key, table.header))


def read_tasks(path: Path, question: str | None, table: InputTable | None) -> dict[_Task, str]:
    """Each task's label: the ground truth, or else the majority's, or else none.

    `table` is the opened file, if the export is no JSON.
    """
    images, by_question, answers = [], dict[str, _Votes](), Counter[tuple[str, _Task]]()
    is_abridged = is_annotated = False
    with explained(f"{path} is no export of Label Studio's", "Export it as JSON, JSON-MIN or CSV."):
        for task in _tasks(path, table):
            fields, is_abridged = task.get("data", task), "data" not in task
            is_annotated = is_annotated or bool(task.get("annotation_id"))
            images.append((_image_of(fields), str(fields.get(CONTENT_FIELD) or "")))
            for asked, choices in _answers(task, question):
                by_question.setdefault(asked, {}).setdefault(images[-1], Counter()).update(choices)
                answers[asked, images[-1]] += 1
    if question not in by_question and (question is not None or (is_annotated and not by_question)):
        known = f", only {listed(by_question)}" if by_question else ""
        raise ShakenError(
            f"{path} answers no question named {question or 'label'!r}{known}. Name the one that "
            "asks for the label with --label-column."
        )
    asked = question or settle(
        f"Which question in {path} asks for the label?",
        {name: name for name in by_question or [""]},
        "Name it with --label-column, or call it 'label' in the labelling setup.",
        lambda name: column_key(name) == "label",
        lambda name: column_key(name) in LABEL_COLUMNS,
        same=lambda one, other: by_question[one] == by_question[other],
    )
    votes = by_question.get(asked, {})
    disputed = [task[0] for task, own in votes.items() if min(own.values()) < answers[asked, task]]
    if is_abridged and disputed:
        raise ShakenError(
            f"The annotators in {path} disagree on {listed(disputed, 3)}, and this export doesn't "
            "say which annotation is the ground truth. Export the project as JSON."
        )
    leaders = {image: counted.most_common(2) for image, counted in votes.items()}
    tied = {image for image, top in leaders.items() if len(top) == 2 and top[0][1] == top[1][1]}
    # Where everyone made both of the leading choices, nobody disagrees.
    several = {image for image in tied if leaders[image][0][1] == answers[asked, image]}
    if several:
        names = listed(sorted(name for name, _ in several))
        warn(f"{path} has several choices at once for {names}, which get no label.")
    if split := sorted(name for name, _ in tied - several):
        warn(f"The annotators in {path} are split on {listed(split)}, which get no label.")
    labels = {image: top[0][0] for image, top in leaders.items() if image not in tied}
    return {image: labels.get(image, "") for image in images}


def _tasks(path: Path, table: InputTable | None) -> list[dict[str, Any]]:
    """A CSV export has the fields of JSON-MIN, with JSON in a cell of several choices."""
    if table is None:
        return msgspec.json.decode(path.read_text("utf-8-sig"), type=list[dict[str, Any]])
    return [
        {
            name: msgspec.json.decode(cell) if cell.startswith('{"choices":') else cell
            for name, cell in zip(table.header, row, strict=True)
        }
        for _, row in table.rows
    ]


def _image_of(fields: dict[str, Any]) -> str:
    by_key = {column_key(name): value for name, value in fields.items()}
    for key in IMAGE_COLUMNS:
        if key != "id" and isinstance(by_key.get(key), str | int):  # `id` is the task's
            return image_key(str(by_key[key]))
    addresses = [value for value in fields.values() if isinstance(value, str) and is_address(value)]
    if len(addresses) != 1:
        raise ValueError("a task has no 'image'")
    return image_key(addresses[0])


def _answers(task: dict[str, Any], question: str | None) -> Iterator[tuple[str, list[str]]]:
    """Each annotator's choices, with the question. JSON-MIN holds them among other fields."""
    if "data" not in task:
        for name, answer in task.items():
            is_asked = question is not None and column_key(name) == column_key(question)
            if (is_asked or column_key(name) in _QUESTIONS) and answer not in (None, ""):
                given = msgspec.convert(answer, str | int | _Value)
                choices = given.choices if isinstance(given, _Value) else [str(given)]
                yield str(question) if is_asked else name, choices
        return
    made = [
        each for each in msgspec.convert(task, _ExportedTask).annotations if not each.was_cancelled
    ]
    for annotation in [each for each in made if each.ground_truth] or made:
        for result in annotation.result:
            if result.value.choices:
                yield result.from_name, result.value.choices
