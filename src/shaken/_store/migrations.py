"""Older formats, as they were written -> the current one. Stored files are never changed."""

import hashlib
import json

import numpy as np

from shaken._store.files import Arrays, Json, hash_of
from shaken._store.tables import image_key

CHECKSUMS_SINCE = 2


def migrated(document: Json) -> Json:
    for step in (_from_format_1, _from_format_2, _from_format_3)[max(document["format"], 1) - 1 :]:
        document = step(document)
    return document


def _from_format_3(document: Json) -> Json:
    """Format 4 keeps how groups were named, and a learnt gate's examples as a table of labels."""
    if document["kind"] == "examples":
        return document | _examples_from_format_3(document["examples"])
    if document["kind"] != "gate":
        return document
    record = document["record"] | {"fits_gradually": False}
    if record.get("summary", {}).get("groups_were_named"):
        record["summary"] = record["summary"] | {"group": "[values]"}
    return document | {"record": record}


def _examples_from_format_3(rows: list[Json]) -> Json:
    labels = {
        name: [row[name] for row in rows] for name in ("image", "picture", "label", "trained")
    }
    labels["asked"] = ["random" if row["drawn"] else "unsampled" for row in rows]
    labels["group"] = [hash_of((row["group"] or row["picture"]).encode()) for row in rows]
    ages = [(row["version"], row.get("outdated", False)) for row in rows]
    return {"labels": labels, "versions": [v for v, _ in ages], "outdated": [o for _, o in ages]}


def _from_format_2(document: Json) -> Json:
    """Format 3 states what set a gate from format 1 apart, also where format 2 saved one again."""
    if document["kind"] == "audit":
        return _audit_from_format_2(document)
    if document["kind"] != "gate" or "procedure" not in document["record"]:
        return document
    record = dict(document["record"])
    if "behaviour" not in document["identity"]:
        record["model"] = record["model"] | {"any_size": True}
    return document | {"record": record}


def _audit_from_format_2(document: Json) -> Json:
    """A check that is undecided was then a pass with a warning."""
    record, start = document["record"], "Over the limit, but within chance: "
    doubts = [
        {"line": line.replace(": ", ": undecided; ", 1)}
        for warning in (record.get("baseline") or {}).get("warnings", [])
        if warning.startswith(start)
        for line in warning.removeprefix(start).rpartition(". More")[0].split("; ")
    ]
    return document | {"record": record | {"baseline_doubts": doubts}}


def _from_format_1(document: Json) -> Json:
    """Format 2 adds checksums, behaviour and pixels. What format 1 did not record stays unset."""
    if document["kind"] == "gate":
        return _gate_from_format_1(document)
    if document["kind"] == "model" and "classes" in document:
        return document | {"identity": document["identity"] | {"classes": document["classes"]}}
    return document


def _gate_from_format_1(manifest: Json) -> Json:
    identity, record = dict(manifest["identity"]), dict(manifest["record"])
    if "procedure" in record:
        # The name under which an unfinished triage keeps its work.
        made_from = json.dumps([identity, record["procedure"], record["setting"]], indent=1)
        record["key"] = hashlib.sha256(made_from.encode()).hexdigest()
        record["settings"] = [record["setting"]] if record["setting"] else []
    promise = zip(("max_error", "confidence", "max_miss"), identity.pop("promise"), strict=True)
    search = zip(
        ("score", "passes", "fit_share", "draws", "layers"), identity["score"], strict=True
    )
    if identity["score"][0] is None and all(sigmas is None for _, sigmas in identity["noises"]):
        del identity["noises"]  # these may have been the default search, which has changed
    return manifest | {"identity": identity | dict(promise) | dict(search), "record": record}


def migrated_training_images(arrays: Arrays) -> Arrays:
    """Format 3 always found the groups itself, and numbered them from 0."""
    if "grouping" in arrays:
        return arrays
    found = np.frombuffer(b"auto", np.uint8)
    return arrays | {"grouping": found, "held_out_groups": arrays["held_out_groups"] + 1}


def migrated_copies(record: Json | list[str]) -> Json:
    """Format 3 recorded only the paths of the files that `annotate --folders` copied."""
    if not isinstance(record, list):
        return record
    unknown = {"sha256": "", "by": "unknown"}
    return {"pool": None, "files": dict.fromkeys(map(image_key, record), unknown)}
