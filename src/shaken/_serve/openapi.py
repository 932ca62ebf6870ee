"""The service's OpenAPI document, made from the records that it answers with."""

from importlib import metadata

import msgspec

from shaken._serve.records import DriftStatus, Health, Problem, ServedDecision
from shaken._serve.uploads import MOST_BYTES, MOST_IMAGES
from shaken._store.files import Json

_FILE = {"type": "string", "format": "binary"}
_REFUSALS = {
    "400": "The form is malformed, or has the wrong number of files.",
    "413": f"The request holds more than {MOST_BYTES // 2**20} MiB.",
    "422": "An image can't be read. Nothing in the request was decided.",
    "503": "The service is overloaded, or can't write its log. Try again later.",
}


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

    def operation(name: str, summary: str, responses: Json, **more: object) -> Json:
        return {"operationId": name, "summary": summary, "responses": responses, **more}

    files = {"type": "array", "items": _FILE, "maxItems": MOST_IMAGES}
    number = {"name": "id", "in": "path", "required": True, "schema": {"type": "integer"}}
    decided = answers(one, "The decision, which is in the log.", _REFUSALS)
    all_decided = answers(many, "A decision for each file, in their order.", _REFUSALS)
    logged = answers(one, "The decision.", {"404": "The log has no such decision."})
    alive = answers(health, "It can decide.")
    alive["503"] = alive["200"] | {"description": "It can't write its log."}
    text = {"200": {"description": "In Prometheus's text format.", "content": {"text/plain": {}}}}
    paths = {
        "/decide": {
            "post": operation("decide", "Decide one image.", decided, requestBody=body(_FILE))
        },
        "/decide/batch": {
            "post": operation(
                "decideBatch", "Decide many images.", all_decided, requestBody=body(files)
            )
        },
        "/decisions/{id}": {
            "get": operation(
                "decision", "An earlier decision, and its review.", logged, parameters=[number]
            )
        },
        "/health": {"get": operation("health", "The health check.", alive, security=[])},
        "/drift": {
            "get": operation(
                "drift", "Whether the images have drifted.", answers(drift, "The state.")
            )
        },
        "/metrics": {
            "get": operation("metrics", "Coverage, drift, the promise and latency.", text)
        },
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
