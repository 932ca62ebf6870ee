"""One thread decides all the uploads that wait, and logs them before anybody gets an answer."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from queue import SimpleQueue

import numpy as np

from shaken._data.open import open_images
from shaken._errors import ShakenError, cause
from shaken._gate.acceptance import ReviewOptions, fresh_draw
from shaken._gate.decisions import Decisions
from shaken._gate.gate import Gate
from shaken._gate.policy.predictions import Predictions
from shaken._labels.table import RANDOM
from shaken._review.log import Asking, Log, Logged
from shaken._serve.records import Refusal, ServedDecision, Upload

_IMAGES_AT_ONCE = 128


@dataclass
class _Waiting:
    uploads: Sequence[Upload]
    answer: Future[list[ServedDecision]] = field(default_factory=Future)


class Decider:
    def __init__(self, gate: Gate, folder: Path, spot_check: float) -> None:
        self.gate = gate  # may be replaced at any time
        self.problem: str | None = None  # why the log can't be written
        self._folder, self._spot_check = folder, spot_check
        self._requests = SimpleQueue[_Waiting | None]()
        self._in_use: Gate | None = None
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
        with closing(Log(self._folder)) as log:
            while (first := self._requests.get()) is not None:
                requests, count = [first], len(first.uploads)
                while count < _IMAGES_AT_ONCE and not self._requests.empty():
                    if (request := self._requests.get()) is None:
                        self._requests.put(None)
                        break
                    requests.append(request)
                    count += len(request.uploads)
                self._answer(log, [r for r in requests if r.answer.set_running_or_notify_cancel()])

    def _answer(self, log: Log, requests: Sequence[_Waiting]) -> None:
        try:
            self._decide(log, self._gate_with_its_drift(log), requests)
        except Exception as error:  # the model's own code may fail in any way
            for request in (each for each in requests if not each.answer.done()):
                if isinstance(error, Refusal):
                    request.answer.set_exception(error)
                elif len(requests) > 1:  # so that it reaches only the caller of that image
                    self._answer(log, [request])
                else:
                    status = 422 if isinstance(error, ShakenError) else 500
                    request.answer.set_exception(Refusal(status, cause(error)))

    def _gate_with_its_drift(self, log: Log) -> Gate:
        gate = self.gate
        if gate is not self._in_use:
            restore_drift(gate, log)
            self._in_use = gate
        return gate

    def _decide(self, log: Log, gate: Gate, requests: Sequence[_Waiting]) -> None:
        if not requests:
            return
        runner, uploads = gate._runner, [each for request in requests for each in request.uploads]
        images = open_images([each.content for each in uploads], labels="none")
        predictions, unreadable = runner.predict(images)
        readable, rows, start = list[_Waiting](), list[int](), 0
        for request in requests:
            own = range(start, start := start + len(request.uploads))
            if (bad := next((row for row in own if str(row) in unreadable), None)) is None:
                readable.append(request)
                rows += own
            else:
                request.answer.set_exception(unreadable_upload(uploads[bad], unreadable[str(bad)]))
        if not rows:
            return
        chosen, uploads = np.array(rows), [uploads[row] for row in rows]
        options = ReviewOptions(gate.on_drift, self._spot_check, fresh_draw())
        predictions = predictions[chosen]
        decisions = gate._decide(runner, images.take(chosen), "", predictions, {}, options)
        answers = iter(self._logged(log, gate, uploads, predictions, decisions))
        for request in readable:
            request.answer.set_result([next(answers) for _ in request.uploads])

    def _logged(
        self,
        log: Log,
        gate: Gate,
        uploads: Sequence[Upload],
        predictions: Predictions,
        decisions: Decisions,
    ) -> list[ServedDecision]:
        origin, classes = decisions._provenance, gate.classes
        rows, questions = list[Logged](), list[tuple[Asking, bytes]]()
        for at, (upload, decision) in enumerate(zip(uploads, decisions, strict=True)):
            row = Logged(
                upload.name,
                str(origin.pictures[at]),
                origin.gate,
                decision.label,
                int(origin.answers[at]),
                decision.p_correct,
                decision.accepted,
                decision.reason,
                str(origin.asked[at]),
                float(origin.chances[at]),
                self._spot_check,
                str(origin.drift[at]),
            )
            rows.append(row)
            if row.asked:
                choices = [classes[each] for each in predictions.choices[at] or ()]
                sureness = 0.0 if predictions.foreign[at] else row.p_correct or 0.0
                question = Asking(row.picture, row.image, choices, sureness, row.asked == RANDOM)
                questions.append((question, upload.content))
        try:
            numbers = log.append(rows, questions, (gate._record.key, gate._detector.saved()))
        except ShakenError as error:
            self.problem = f"The log can't be written ({cause(error.__cause__ or error)})."
            raise Refusal(503, f"{self.problem} So nothing is decided.") from error
        self.problem = None
        return [
            served(number, row, candidates=decision.candidates)
            for number, row, decision in zip(numbers, rows, decisions, strict=True)
        ]


def restore_drift(gate: Gate, log: Log) -> None:
    if (saved := log.drift_state(gate._record.key)) is not None:
        gate._detector.restore(saved)


def unreadable_upload(upload: Upload, reason: object) -> Refusal:
    return Refusal(422, f"Can't read {upload.name}: {reason}.")


def served(
    number: int, row: Logged, candidates: list[str] | None = None, reviewed_as: str | None = None
) -> ServedDecision:
    is_check = bool(row.accepted) and row.asked == RANDOM
    return ServedDecision(
        number, row.image, row.picture, row.gate, row.label, row.p_correct, bool(row.accepted),
        row.reason, is_check, candidates, reviewed_as,
    )  # fmt: skip
