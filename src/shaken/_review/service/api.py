"""What the service answers: its records, their OpenAPI document, and its metrics."""

import math
from collections.abc import Sequence
from importlib import metadata
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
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

from shaken._data.taxonomy import FINEST
from shaken._gate.monitor.log import COUNT_WAITING
from shaken._gate.monitor.promise import BROKEN, HOLDS, UNKNOWN
from shaken._review.service.review import LogReview
from shaken._review.service.uploads import MOST_BYTES, MOST_IMAGES
from shaken._store.files import Json

_OUTCOMES = ("accepted", "uncertain", "foreign", "invalid", "drift")
_STATUSES = (200, 400, 408, 413, 422, 500, 503)
_FILE = {"type": "string", "format": "binary"}
_REFUSALS = {
    "400": "The form is malformed, or has the wrong number of files.",
    "413": f"The request holds more than {MOST_BYTES // 2**20} MiB.",
    "422": "An image can't be read. Nothing in the request was decided.",
    "503": "The service is overloaded, or can't write its log. Try again later.",
}


class Problem(Struct, frozen=True):
    error: str


class ServedDecision(Struct, frozen=True):
    id: Annotated[int, Meta(description="Its number in the log.")]
    image: Annotated[str, Meta(description="The upload's file name.")]
    picture: Annotated[str, Meta(description="A hash of its content.")]
    gate: str
    label: str | None
    p_correct: float | None
    accepted: Annotated[bool, Meta(description="If false, don't use the label: a person decides.")]
    reason: Annotated[str | None, Meta(description="uncertain, foreign, invalid or drift.")]
    spot_check: Annotated[bool, Meta(description="It is accepted, and a person checks it too.")]
    candidates: Annotated[list[str] | None, Meta(description="From a gate with --sets.")] = None
    rank: Annotated[str, Meta(description="label, or the taxonomy's rank of the answer.")] = FINEST
    reviewed_as: Annotated[str | None, Meta(description="A reviewer's label, once given.")] = None


class Health(Struct, frozen=True):
    ok: Annotated[bool, Meta(description="Whether uploads can be decided and logged.")]
    gate: str
    certified: bool
    drift: bool
    problem: str | None


class DriftStatus(Struct, frozen=True):
    lapsed: bool
    images: int
    message: str | None


def openapi() -> Json:
    (one, many, health, drift, problem), schemas = msgspec.json.schema_components(
        [ServedDecision, list[ServedDecision], Health, DriftStatus, Problem],
        ref_template="#/components/schemas/{name}",
    )

    def answers(schema: Json, meaning: str, refusals: dict[str, str] | None = None) -> Json:
        found = {"200": (meaning, schema)} | {s: (t, problem) for s, t in (refusals or {}).items()}
        return {
            status: {"description": text, "content": {"application/json": {"schema": own}}}
            for status, (text, own) in found.items()
        }

    def body(files: Json) -> Json:
        form = {"type": "object", "properties": {"file": files}, "required": ["file"]}
        kinds = {"multipart/form-data": form, "application/octet-stream": _FILE}
        return {"required": True, "content": {kind: {"schema": own} for kind, own in kinds.items()}}

    def path(method: str, name: str, summary: str, responses: Json, **more: object) -> Json:
        return {method: {"operationId": name, "summary": summary, "responses": responses, **more}}

    files = {"type": "array", "items": _FILE, "maxItems": MOST_IMAGES}
    number = {"name": "id", "in": "path", "required": True, "schema": {"type": "integer"}}
    decided = answers(one, "The decision, which is in the log.", _REFUSALS)
    all_decided = answers(many, "A decision for each file, in their order.", _REFUSALS)
    logged = answers(one, "The decision.", {"404": "The log has no such decision."})
    alive = answers(health, "It can decide.")
    alive["503"] = alive["200"] | {"description": "It can't write its log."}
    text = {"200": {"description": "In Prometheus's text format.", "content": {"text/plain": {}}}}
    drifted = answers(drift, "The state.")
    paths = {
        "/decide": path(
            "post",
            "decide",
            "Decide one image, or one group for a gate made with --per-group.",
            decided,
            requestBody=body(_FILE),
        ),
        "/decide/batch": path(
            "post",
            "decideBatch",
            "Decide many images. With --per-group they are one group.",
            all_decided,
            requestBody=body(files),
        ),
        "/decisions/{id}": path(
            "get", "decision", "An earlier decision, and its review.", logged, parameters=[number]
        ),
        "/health": path("get", "health", "The health check.", alive, security=[]),
        "/drift": path("get", "drift", "Whether the images have drifted.", drifted),
        "/metrics": path("get", "metrics", "Coverage, drift, the promise and latency.", text),
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "shaken", "version": metadata.version("shaken")},
        "servers": [{"url": "."}],  # where this document lies, also below a proxy's path
        "paths": paths,
        "components": {
            "schemas": schemas,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
        "security": [{}, {"token": []}],
    }


class ServiceMetrics:
    """What Prometheus is told."""

    def __init__(self) -> None:
        self._registry = CollectorRegistry()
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
        self.images = self.accepted = 0

    def refused(self, status: int) -> None:
        self._requests.labels(status).inc()

    def decided(self, decisions: Sequence[ServedDecision], seconds: float) -> None:
        self._requests.labels(200).inc()
        self._latency.observe(seconds)
        for decision in decisions:
            self._decisions.labels(decision.reason or "accepted").inc()
            self.images, self.accepted = self.images + 1, self.accepted + decision.accepted

    def text(self, review: LogReview) -> bytes:
        gate, (_, coverage) = review.gate, review.recent()
        self._gate.info({"id": gate.stored.id, "max_error": str(gate.stored.promise.error_limit)})
        self._coverage.set(math.nan if coverage is None else coverage)
        self._drift.set(gate.detector.state.lapsed)
        self._waiting.set(review.ledger.value(COUNT_WAITING))
        self._promise.state(review.promise)
        return generate_latest(self._registry)
