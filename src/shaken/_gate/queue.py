"""The images that people must look at, and the pages and tasks that show them."""

import itertools
import math
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from xml.etree import ElementTree

import msgspec
import numpy as np

from shaken._arrays import Array
from shaken._data.images import Encoded, Images, Picture, Unreadable, decoded
from shaken._data.reviews import CONTENT_FIELD
from shaken._data.sketches import shrunk, thumbnail, visible
from shaken._errors import ShakenError, warn
from shaken._gate.acceptance import DecisionTable, lots
from shaken._gate.decisions import TriagePictures, triage_page
from shaken._gate.gate import LiveGate
from shaken._gate.per_group import contact_sheet
from shaken._gate.report import shown_rows
from shaken._gate.stored import StoredGate
from shaken._labels.table import RANDOM
from shaken._report.html import data_url, to_html
from shaken._report.queue import EXAMPLES_A_CLASS, Queue, Queued, side_by_side, suit_a_grid
from shaken._store.files import Location
from shaken._store.output import (
    REPORT_MARK,
    replacing_own,
    require_replaceable,
    set_aside,
    write_report,
)
from shaken._store.tables import NONE

_MOST_IN_A_PART, _PREVIEW = 20_000, 120
_ALL_PIXELS = 5e8  # which keeps a page of photographs near 100 MB
_LARGEST_SIDE, _PREVIEW_SIDE = 768, 160
_THREADS = 4  # that decode
_LABEL, _PICTURE = "label", "picture"  # the names of the two tags
_MOST_BUTTONS = 20
_NOT_IN_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


@dataclass(frozen=True)
class QueuedImages:
    """A long one has several parts, so that each fits a browser and a picture stays legible."""

    gate: LiveGate
    images: Images | None  # a table of predictions may come without
    table: DecisionTable

    @cached_property
    def _waiting(self) -> Array:
        """The spot checks, and then the others from the least trusted on."""
        table, reviewed = self.table, np.flatnonzero(~self.table.accepted & self.table.counted)
        p_correct = np.nan_to_num(table.main_columns["p_correct"][reviewed], nan=-1)
        least_first = reviewed[np.argsort(p_correct, kind="stable")]
        return np.append(np.flatnonzero(table.accepted & table.drawn & table.counted), least_first)

    @property
    def parts(self) -> int:
        count = 0 if self.images is None else len(self._waiting)
        return max(math.ceil(count / _MOST_IN_A_PART), 1)

    def part(self, at: int) -> Queue:
        rows = np.array_split(self._shuffled(self._waiting), self.parts)[at]
        return self._shown(rows, _LARGEST_SIDE, f", part {at + 1}" if self.parts > 1 else "")

    def pictures(self, whole: bool) -> TriagePictures:
        """Those of the first page. Unless the `whole` queue is asked for, a few small ones do."""
        if self.images is None:
            return TriagePictures()
        if whole:
            queue = self.part(0)
        else:
            queue = self._shown(self._shuffled(self._waiting[:_PREVIEW]), _PREVIEW_SIDE)
        stored, changes = self.gate.stored, self.table.facts.drift.changes
        if not changes:
            return TriagePictures(queue)
        examples = {name for change in changes for name in change.examples}
        usual = stored.table["image"].take(shown_rows(stored)[2]).to_pylist()
        ordinary = {name: stored.pictures[name] for name in usual if name in stored.pictures}
        return TriagePictures(queue, self.gate.runner.thumbnails(self.images, examples), ordinary)

    def _shuffled(self, rows: Array) -> Array:
        """So that a spot check stands out by nothing."""
        names = [self.table.images[row] for row in rows]
        return np.asarray(
            rows[np.argsort(lots(names, self.table.predictions.hashes[rows], "queue"))]
        )

    def _shown(self, rows: Array, largest_side: int, which_part: str = "") -> Queue:
        table, predictions, classes = self.table, self.table.predictions, self.table.facts.classes
        side = int(min(math.sqrt(_ALL_PIXELS / max(len(rows), 1)), largest_side))
        answers, asked = predictions.answers[rows], table.asked[rows]
        p_correct = np.where(predictions.foreign, 0, table.main_columns["p_correct"])[rows]
        grid = suit_a_grid(answers, p_correct, checks=asked == RANDOM)
        queued, statistics = [], []
        for row, in_grid, picture in zip(
            rows.tolist(), grid.tolist(), self._sheets(rows, side), strict=True
        ):
            if in_grid:
                statistics.append(
                    shrunk(np.zeros((1, 1, 1), np.uint8) if picture is None else picture)
                )
            queued.append(
                Queued(
                    table.images[row] if table.groups is None else str(table.groups[row]),
                    str(table.pictures[row]),
                    [classes[at] for at in predictions.choices(row)],
                    in_grid,
                    str(table.asked[row]),
                    float(table.chances[row]),
                    None if picture is None else thumbnail(picture, side),
                )
            )
        sheets = np.flatnonzero(grid)[side_by_side(answers[grid], np.array(statistics, np.float32))]
        return Queue(
            title=f"{table.facts.remarks['data']}, {table.id}{which_part}",
            classes=classes,
            examples=class_examples(self.gate.stored),
            images=[queued[at] for at in (*np.flatnonzero(~grid), *sheets)],
            gate=table.facts.gate,
            batch=table.id,
            left_out=len(self._waiting) - len(rows),
        )

    def _sheets(self, rows: Array, side: int) -> Iterator[Picture | None]:
        """For each decision, its picture or all those of its group."""
        leaders, order = self.table.leaders, np.argsort(self.table.leaders, kind="stable")
        starts, ends = (np.searchsorted(leaders[order], rows, end) for end in ("left", "right"))
        members = [order[start:end] for start, end in zip(starts, ends, strict=True)]
        pictures = self._pictures(np.concatenate([rows[:0], *members]))
        for own in members:
            read = [each for each in islice(pictures, len(own)) if each is not None]
            yield contact_sheet(read, side) if read else None

    def _pictures(self, rows: Array) -> Iterator[Picture | None]:
        """All of each, and not only the part that the model saw."""
        sources = map(self._source, rows.tolist())
        with ThreadPoolExecutor(_THREADS) as threads:
            while some := list(islice(sources, _THREADS)):
                yield from threads.map(self._picture, some)

    def _source(self, row: int) -> Picture | Encoded | None:
        with suppress(Unreadable):
            return None if self.images is None else self.images.source(row)
        return None

    def _picture(self, source: Picture | Encoded | None) -> Picture | None:
        if source is None:
            return None
        try:
            picture = decoded(source)
        except Unreadable:
            return None
        if picture.dtype != np.uint8:
            picture = self.gate.runner.standardised(picture)
        return visible(picture)


def class_examples(gate: StoredGate) -> dict[str, list[str]]:
    """Of the calibration's pictures. The model's surest mistakes are often wrong labels."""
    table = gate.table.select(["image", "label", "prediction", "p_correct"]).to_pylist()
    rows = [row for row in table if row["image"] in gate.pictures and row["label"]]
    rows.sort(key=lambda row: (row["p_correct"] or 0) * (-1) ** (row["label"] == row["prediction"]))
    examples: dict[str, list[str]] = {}
    for row in rows:
        own = examples.setdefault(row["label"], [])
        if len(own) < EXAMPLES_A_CLASS:
            own.append(data_url("jpeg", gate.pictures[row["image"]]))
    return examples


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

    def write(self, queue: QueuedImages, first: TriagePictures) -> None:
        """The parts after the `first` are made one by one, so that memory holds only two."""
        if not self.paths:
            return
        for at in range(queue.parts):
            part = queue.part(at) if at else first.queue
            if self.report is not None:
                page = triage_page(queue.table, replace(first, queue=part))
                write_report(_of_part(self.report, at), to_html([page]), keep=True)
            if self.tasks is not None and part is not None:
                write_tasks(_of_part(self.tasks, at), part)
        if self.tasks is not None:
            write_setup(self.tasks, queue.table.facts.classes)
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
