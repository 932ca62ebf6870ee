"""Reviewers' labels, as Label Studio exports them."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec import Struct

from shaken._errors import explained, listed, warn
from shaken._store.tables import image_key


class _Value(Struct):
    choices: list[str] = []


class _Result(Struct):
    value: _Value = msgspec.field(default_factory=_Value)


class _Annotation(Struct):
    result: list[_Result] = []
    was_cancelled: bool = False
    ground_truth: bool = False


class _Data(Struct):
    image: str | int


class _Task(Struct):
    """As JSON holds it, or with the last two fields as JSON-MIN does."""

    data: _Data | None = None
    annotations: list[_Annotation] = []
    image: str | int | None = None
    label: str | int | None = None

    def verdicts(self) -> Iterator[str]:
        made = [each for each in self.annotations if not each.was_cancelled]
        for annotation in [each for each in made if each.ground_truth] or made:
            for result in annotation.result:
                yield from result.value.choices
        if self.label not in (None, ""):
            yield str(self.label)


def read_export(path: Path) -> dict[str, str]:
    """Each annotated image's label: the one marked as ground truth, or else the majority's."""
    return {image: label for image, label in read_tasks(path).items() if label}


def read_tasks(path: Path) -> dict[str, str]:
    """The same for every task, with "" where it was skipped or the annotators are split."""
    votes: dict[str, Counter[str]] = {}
    with explained(f"{path} is no export of Label Studio's", "Export it as JSON or JSON-MIN."):
        for task in msgspec.json.decode(path.read_text("utf-8-sig"), type=list[_Task]):
            image = task.image if task.data is None else task.data.image
            if image is None:
                raise ValueError("a task has no 'image'")
            votes.setdefault(image_key(str(image)), Counter()).update(task.verdicts())
    leaders = {image: counted.most_common(2) for image, counted in votes.items() if counted}
    tied = {image for image, top in leaders.items() if len(top) == 2 and top[0][1] == top[1][1]}
    if tied:
        warn(f"The annotators in {path} are split on {listed(sorted(tied))}, which get no label.")
    labels = {image: top[0][0] for image, top in leaders.items() if image not in tied}
    return {image: labels.get(image, "") for image in votes}
