"""What Prometheus is told."""

import math
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Enum,
    Gauge,
    Histogram,
    Info,
    ProcessCollector,
    generate_latest,
)

from shaken._errors import ShakenError
from shaken._gate.gate import LiveGate
from shaken._gate.monitor.log import COUNT_WAITING, open_log
from shaken._gate.monitor.monitor import judged
from shaken._gate.monitor.promise import BROKEN, HOLDS, UNKNOWN
from shaken._gate.monitor.reading import read_reviewed
from shaken._review.service.api import ServedDecision

_OUTCOMES = ("accepted", "uncertain", "foreign", "invalid", "drift")
_STATUSES = (200, 400, 408, 413, 422, 500, 503)
_RECENT_IMAGES = 1000
_SHARE_OF_TIME_FOR_THE_PROMISE = 0.02


class ServiceMetrics:
    def __init__(self, folder: Path) -> None:
        self._folder, self._registry = folder, CollectorRegistry()
        ProcessCollector(registry=self._registry)
        own: dict[str, Any] = {"namespace": "shaken", "registry": self._registry}
        self._decisions = Counter("decisions", "Images by their outcome.", ["outcome"], **own)
        self._requests = Counter("requests", "Uploads by their HTTP status.", ["status"], **own)
        # Prometheus sees no increase in a series that begins at 1, so each begins at 0.
        for outcome in _OUTCOMES:
            self._decisions.labels(outcome)
        for status in _STATUSES:
            self._requests.labels(status)
        self._latency = Histogram("latency_seconds", "From an upload to its decision.", **own)
        self._coverage = Gauge("coverage", "The share accepted of the latest images.", **own)
        self._drift = Gauge("drift", "1 while the images have drifted.", **own)
        self._waiting = Gauge("review_queue", "Pictures that wait for a person.", **own)
        states = [UNKNOWN, HOLDS, BROKEN]
        self._promise = Enum("promise", "What monitor says of this gate.", states=states, **own)
        self._gate = Info("gate", "The gate that decides.", **own)
        self._recent = deque[bool](maxlen=_RECENT_IMAGES)
        self._coverage.set(math.nan)
        self._judging, self._judged, self._due = threading.Lock(), "", 0.0
        self.images = self.accepted = 0

    def refused(self, status: int) -> None:
        self._requests.labels(status).inc()

    def decided(self, decisions: Sequence[ServedDecision], seconds: float) -> None:
        self._requests.labels(200).inc()
        self._latency.observe(seconds)
        for decision in decisions:
            self._decisions.labels(decision.reason or "accepted").inc()
            self._recent.append(decision.accepted)
            self.images, self.accepted = self.images + 1, self.accepted + decision.accepted
        self._coverage.set(sum(self._recent) / len(self._recent))

    def text(self, gate: LiveGate) -> bytes:
        name = gate.stored.id
        self._gate.info({"id": name, "max_error": str(gate.stored.identity.max_error)})
        self._drift.set(gate.detector.state.lapsed)
        with self._judging, open_log(self._folder) as ledger:
            self._waiting.set(ledger.value(COUNT_WAITING))
            # It reads the whole log, so the longer that is, the less often.
            if name != self._judged or time.monotonic() >= self._due:
                started = time.monotonic()
                self._promise.state(self._status(gate))
                spent = time.monotonic() - started
                self._judged, self._due = name, started + spent / _SHARE_OF_TIME_FOR_THE_PROMISE
        return generate_latest(self._registry)

    def _status(self, gate: LiveGate) -> str:
        with suppress(ShakenError):  # `monitor` says why this log proves nothing of the gate
            reviewed = read_reviewed(gate.stored, [self._folder], None, None)
            return judged(gate.stored, reviewed).status
        return UNKNOWN
