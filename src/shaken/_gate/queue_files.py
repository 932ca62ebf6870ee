"""Writes a review queue as pages and as Label Studio's tasks, a file for each of its parts."""

import itertools
import re
from dataclasses import dataclass, replace
from pathlib import Path
from xml.etree import ElementTree

import msgspec

from shaken._data.label_studio import CONTENT_FIELD
from shaken._errors import ShakenError, warn
from shaken._gate.decisions import Decisions
from shaken._gate.page.triage import TriagePictures
from shaken._gate.queue import ReviewQueue
from shaken._page.html import data_url
from shaken._page.queue import Queue
from shaken._store.files import Location
from shaken._store.output import (
    REPORT_MARK,
    replacing_own,
    require_replaceable,
    set_aside,
    write_report,
)
from shaken._store.tables import NONE

_LABEL, _PICTURE = "label", "picture"  # the names of the two tags
_MOST_BUTTONS = 20
_NOT_IN_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


@dataclass(frozen=True)
class QueueFiles:
    report: Path | None
    tasks: Path | None

    @classmethod
    def checked(cls, report: Location | None, tasks: Location | None) -> "QueueFiles":
        files = cls(*(None if each is None else Path(each) for each in (report, tasks)))
        if files.report is not None:
            require_replaceable(files.report, REPORT_MARK)
        if files.tasks is not None:
            require_free_for_tasks(files.tasks)
        return files

    @property
    def paths(self) -> list[Path]:
        return [path for path in (self.report, self.tasks) if path is not None]

    def write(self, queue: ReviewQueue, decisions: Decisions, first: TriagePictures) -> None:
        """The parts after the `first` are made one by one, so that memory holds only two."""
        if not self.paths:
            return
        for at in range(queue.parts):
            part = queue.part(at) if at else first.queue
            assert part is not None
            if self.report is not None:
                page = replace(decisions, _pictures=replace(first, queue=part))
                write_report(_of_part(self.report, at), page.to_html(), keep=True)
            if self.tasks is not None:
                write_tasks(_of_part(self.tasks, at), part)
        if self.tasks is not None:
            write_setup(self.tasks, queue.gate.manifest.record.model.classes)
        for path in self.paths:
            if queue.parts > 1:
                last = _of_part(path, queue.parts - 1)
                warn(f"The queue is long, so it has {queue.parts} parts, from {path} to {last}.")
            # What is left of an earlier, longer queue must not pass for a part of this one.
            later = (_of_part(path, at) for at in itertools.count(queue.parts))
            for stale in itertools.takewhile(Path.exists, later):
                set_aside(stale)


def _of_part(path: Path, at: int) -> Path:
    return path.with_stem(f"{path.stem}.part-{at + 1}") if at else path


def require_free_for_tasks(path: Path) -> None:
    if path.suffix.lower() != ".json":
        raise ShakenError(f"--tasks writes JSON. Name a file such as {path.stem}.json.")
    for each in (path, path.with_suffix(".xml")):
        require_replaceable(each, None)


def write_tasks(path: Path, queue: Queue) -> None:
    """They hold neither a score nor why they are asked, which would mark the spot checks."""
    tasks = []
    for queued in queue.images:
        if queued.jpeg is None:
            continue
        picture = data_url("jpeg", queued.jpeg)
        names = list(map(_as_choice, queued.choices))
        data = {"image": queued.image, _PICTURE: picture, "candidates": ", ".join(names)}
        data |= {CONTENT_FIELD: queued.picture, "gate": queue.gate, "batch": queue.batch}
        tag = {"from_name": _LABEL, "to_name": _PICTURE, "type": "choices"}
        result = [tag | {"value": {"choices": [name]}} for name in names[:1]]
        tasks.append({"data": data, "predictions": [{"model_version": "shaken", "result": result}]})
    _write(path, msgspec.json.encode(tasks))


def write_setup(tasks: Path, classes: tuple[str, ...]) -> None:
    view, add = ElementTree.Element("View"), ElementTree.SubElement
    add(view, "Image", name=_PICTURE, value=f"${_PICTURE}", width="100%", zoom="true")
    add(view, "Text", name="candidates", value="$candidates")
    layout = "inline" if len(classes) <= _MOST_BUTTONS else "select"
    choices = add(view, "Choices", name=_LABEL, toName=_PICTURE, choice="single", layout=layout)
    for name in dict.fromkeys([*classes, NONE]):
        add(choices, "Choice", value=_as_choice(name))
    ElementTree.indent(view)
    _write(tasks.with_suffix(".xml"), ElementTree.tostring(view, "unicode").encode())


def _as_choice(name: str) -> str:
    """XML can't hold most control characters, not even escaped."""
    return _NOT_IN_XML.sub(" ", name)


def _write(path: Path, content: bytes) -> None:
    with replacing_own(path, None, keep=True) as scratch:
        scratch.write_bytes(content)
