"""A review queue, and Label Studio's files for it."""

import re
from pathlib import Path
from xml.etree import ElementTree

import msgspec

from shaken._data.label_studio import CONTENT_FIELD
from shaken._errors import ShakenError
from shaken._page.html import data_url
from shaken._page.queue import Queue
from shaken._store.output import replacing_own, require_replaceable
from shaken._store.tables import NONE

_LABEL, _PICTURE = "label", "picture"  # the names of the two tags
_MOST_BUTTONS = 20
_NOT_IN_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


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
