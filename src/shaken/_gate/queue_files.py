"""Writes a review queue as pages and as Label Studio's tasks, a file for each of its parts."""

import itertools
from dataclasses import dataclass, replace
from pathlib import Path

from shaken._errors import warn
from shaken._gate.decisions import Decisions
from shaken._gate.label_studio import require_free_for_tasks, write_setup, write_tasks
from shaken._gate.page.triage import TriagePictures
from shaken._gate.queue import ReviewQueue
from shaken._store.files import Location
from shaken._store.output import REPORT_MARK, require_replaceable, set_aside, write_report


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
