"""A review queue, and Label Studio's files for it."""

import base64
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

import msgspec
from msgspec import Struct

from shaken._errors import ShakenError, explained, listed, warn
from shaken._store.output import replacing_own, require_replaceable
from shaken._store.tables import NONE, image_key

_LABEL, _PICTURE = "label", "picture"  # the names of the two tags
_MOST_BUTTONS = 20


class Queued(Struct, frozen=True):
    image: str
    choices: list[int]  # the gate's answer first
    jpeg: bytes | None


class Queue(Struct, frozen=True):
    key: str  # of the batch, under which a browser keeps its verdicts
    classes: tuple[str, ...]
    images: list[Queued]
    left_out: int


def require_free_for_tasks(path: Path) -> None:
    if path.suffix.lower() != ".json":
        raise ShakenError(f"--tasks writes JSON. Name a file such as {path.stem}.json.")
    for each in (path, path.with_suffix(".xml")):
        require_replaceable(each, None)


def write_tasks(path: Path, queue: Queue) -> None:
    """With the labelling setup beside them. They hold no score, which would mark spot checks."""
    tasks = []
    for queued in queue.images:
        if queued.jpeg is None:
            continue
        picture = "data:image/jpeg;base64," + base64.b64encode(queued.jpeg).decode()
        names = [queue.classes[at] for at in queued.choices]
        data = {"image": queued.image, _PICTURE: picture, "candidates": ", ".join(names)}
        tag = {"from_name": _LABEL, "to_name": _PICTURE, "type": "choices"}
        result = [tag | {"value": {"choices": [name]}} for name in names[:1]]
        tasks.append({"data": data, "predictions": [{"model_version": "shaken", "result": result}]})
    files = {path: msgspec.json.encode(tasks), path.with_suffix(".xml"): _setup(queue.classes)}
    for place, content in files.items():
        with replacing_own(place, None) as scratch:
            scratch.write_bytes(content)


def _setup(classes: tuple[str, ...]) -> bytes:
    view, add = ElementTree.Element("View"), ElementTree.SubElement
    add(view, "Image", name=_PICTURE, value=f"${_PICTURE}", width="100%", zoom="true")
    add(view, "Text", name="candidates", value="$candidates")
    layout = "inline" if len(classes) <= _MOST_BUTTONS else "select"
    choices = add(view, "Choices", name=_LABEL, toName=_PICTURE, choice="single", layout=layout)
    for name in dict.fromkeys([*classes, NONE]):
        add(choices, "Choice", value=name)
    ElementTree.indent(view)
    return ElementTree.tostring(view, "unicode").encode()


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
    return {image: top[0][0] for image, top in leaders.items() if image not in tied}
