"""What the service answers, and the OpenAPI document that is made from those records."""

from importlib import metadata
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from shaken._review.service.uploads import MOST_BYTES, MOST_IMAGES
from shaken._store.files import Json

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
        "/decide": path("post", "decide", "Decide one image.", decided, requestBody=body(_FILE)),
        "/decide/batch": path(
            "post", "decideBatch", "Decide many images.", all_decided, requestBody=body(files)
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
