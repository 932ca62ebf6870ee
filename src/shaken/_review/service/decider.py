"""One thread decides all the uploads that wait, and logs them before anybody gets an answer."""

import hashlib
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

import msgspec
import numpy as np
from msgspec import structs

from shaken._data.open import open_images
from shaken._errors import ShakenError, cause
from shaken._gate.acceptance import DecisionTable, ReviewOptions, fresh_draw
from shaken._gate.decisions import Decisions
from shaken._gate.gate import LiveGate, require_usual_size
from shaken._labels.ledger import Ledger
from shaken._labels.table import RANDOM
from shaken._review.service.api import ServedDecision
from shaken._review.service.uploads import Refusal, Upload

_IMAGES_AT_ONCE = 128
_LOG_A_DECISION = """INSERT INTO decisions (
    image, picture, gate, label, class_index, p_correct, accepted, reason, asked, chance,
    spot_check, drift
) VALUES (
    :image, :picture, :gate, :label, :class_index, :p_correct, :accepted, :reason, :asked, :chance,
    :rate, :drift
)"""
_ASK_A_PERSON = """INSERT INTO queue (picture, image, choices, p_correct, drawn) VALUES (?,?,?,?,?)
ON CONFLICT (picture) DO UPDATE SET drawn = max(drawn, excluded.drawn)"""


@dataclass
class _Waiting:
    uploads: Sequence[Upload]
    answer: Future[list[ServedDecision]] = field(default_factory=Future)


class Decider:
    """It needs a connection of its own, so that reviewers and uploads don't wait for each other."""

    def __init__(self, gate: LiveGate, ledger: Ledger, spot_check: float) -> None:
        self.gate = gate  # may be replaced at any time
        self.problem: str | None = None  # why the log can't be written
        self._ledger, self._spot_check = ledger, spot_check
        self._requests = SimpleQueue[_Waiting | None]()
        self._in_use: LiveGate | None = None
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def submit(self, uploads: Sequence[Upload]) -> Future[list[ServedDecision]]:
        request = _Waiting(uploads)
        self._requests.put(request)
        return request.answer

    def close(self) -> None:
        self._requests.put(None)
        self._thread.join()

    def _work(self) -> None:
        while (first := self._requests.get()) is not None:
            requests, count = [first], len(first.uploads)
            while count < _IMAGES_AT_ONCE and not self._requests.empty():
                if (request := self._requests.get()) is None:
                    self._requests.put(None)
                    break
                requests.append(request)
                count += len(request.uploads)
            if wanted := [each for each in requests if each.answer.set_running_or_notify_cancel()]:
                self._answer(wanted)

    def _answer(self, requests: Sequence[_Waiting]) -> None:
        try:
            if (gate := self.gate) is not self._in_use:
                restore_drift(gate, self._ledger)
                self._in_use = gate
            self._decide(gate, requests)
        except Exception as error:  # the model's own code may fail in any way
            for request in (each for each in requests if not each.answer.done()):
                if isinstance(error, Refusal):
                    request.answer.set_exception(error)
                elif len(requests) > 1:  # so that it reaches only the caller of that image
                    self._answer([request])
                else:
                    status = 422 if isinstance(error, ShakenError) else 500
                    request.answer.set_exception(Refusal(status, cause(error)))

    def _decide(self, gate: LiveGate, requests: Sequence[_Waiting]) -> None:
        for request in requests if gate.stored.per_group else ():
            require_usual_size(len(request.uploads), gate.stored)
        runner, uploads = gate.runner, [each for request in requests for each in request.uploads]
        images = open_images([each.content for each in uploads], labels="none")
        predictions, unreadable = runner.predict(images)
        readable, rows, start = list[_Waiting](), list[int](), 0
        for request in requests:
            own = range(start, start := start + len(request.uploads))
            if (bad := next((row for row in own if str(row) in unreadable), None)) is None:
                readable.append(request)
                rows += own
            else:
                request.answer.set_exception(uploads[bad].unreadable(unreadable[str(bad)]))
        if not rows:
            return
        chosen, uploads = np.array(rows), [uploads[row] for row in rows]
        options = ReviewOptions(gate.on_drift, self._spot_check, fresh_draw())
        predictions = predictions[chosen]
        sizes, groups = [len(request.uploads) for request in readable], None
        if gate.stored.per_group:
            groups = np.repeat(np.arange(len(sizes)), sizes)
        decisions = gate.decide(images.take(chosen), "", predictions, {}, options, groups)
        try:
            answers = iter(self._logged(gate, uploads, decisions))
        except ShakenError as error:
            self.problem = f"The log can't be written ({cause(error.__cause__ or error)})."
            raise Refusal(503, f"{self.problem} So nothing is decided.") from error
        self.problem = None
        for request in readable:
            request.answer.set_result([next(answers) for _ in request.uploads])

    def _logged(
        self, gate: LiveGate, uploads: Sequence[Upload], table: DecisionTable
    ) -> list[ServedDecision]:
        """All in one transaction, with the pictures that need a person and the drift's state."""
        origins, classes = table.provenance(), gate.stored.names
        predictions, decisions = table.predictions, Decisions(table)
        drift, logged = (gate.stored.record.key, gate.detector.saved()), {}
        with self._ledger.writing() as database:
            for at in np.flatnonzero(table.counted).tolist():
                members, decision = np.flatnonzero(table.leaders == at).tolist(), decisions[at]
                files = [(origins["picture"][each], uploads[each].content) for each in members]
                row = decision._asdict() | {name: cells[at] for name, cells in origins.items()}
                row |= {"image": uploads[members[0]].name, "rate": self._spot_check}
                row["picture"] = picture = _joint_id([own for own, _ in files])
                row["id"] = database.execute(_LOG_A_DECISION, row).lastrowid
                logged[at] = served(row)
                if row["asked"]:
                    choices = msgspec.json.encode(
                        [classes[each] for each in predictions.choices(at)]
                    )
                    sureness = 0.0 if predictions.foreign[at] else decision.p_correct or 0.0
                    question = (
                        picture,
                        row["image"],
                        choices.decode(),
                        sureness,
                        row["asked"] == RANDOM,
                    )
                    database.execute(_ASK_A_PERSON, question)
                    database.executemany("INSERT OR IGNORE INTO files VALUES (?, ?)", files)
                    if len(files) > 1:
                        parts = [(picture, place, own) for place, (own, _) in enumerate(files)]
                        database.executemany("INSERT OR IGNORE INTO members VALUES (?,?,?)", parts)
            database.execute("INSERT OR REPLACE INTO drift VALUES (?, ?)", drift)
        leaders = zip(table.leaders.tolist(), uploads, strict=True)
        return [structs.replace(logged[leader], image=upload.name) for leader, upload in leaders]


def _joint_id(pictures: Sequence[str]) -> str:
    if len(pictures) == 1:
        return pictures[0]
    return "p" + hashlib.sha256("".join(sorted(pictures)).encode()).hexdigest()[:16]


def restore_drift(gate: LiveGate, ledger: Ledger) -> None:
    if saved := ledger.value("SELECT state FROM drift WHERE gate = ?", gate.stored.record.key):
        gate.detector.restore(saved)


def served(row: dict[str, Any]) -> ServedDecision:
    """Of a row of the table `decisions`, in which `spot_check` is a rate and a truth is 0 or 1."""
    is_check = row["accepted"] and row["asked"] == RANDOM
    return msgspec.convert(row | {"spot_check": is_check}, ServedDecision, strict=False)
