"""Accept or review new images."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Unpack

import numpy as np
from scipy.special import expit

from shaken._data.classes import match_labels
from shaken._data.images import Images
from shaken._data.open import describe_data, open_images
from shaken._engine.runner import Runner, Work
from shaken._errors import ShakenError, warn
from shaken._jobs.gating.decisions import Decision, Decisions
from shaken._jobs.gating.gate import Gate
from shaken._jobs.gating.live import Live, bring_to_life, stored_classes
from shaken._jobs.gating.summary import accepted_at
from shaken._jobs.start import running
from shaken._jobs.thumbnails import thumbnails
from shaken._jobs.unreadable import name_unreadable
from shaken._models.classifier import ModelOptions
from shaken._noise.settings import Noises
from shaken._stats import Array
from shaken._stats.ranking import aurc
from shaken._stats.scores import ODDS
from shaken._store.files import Json, Location, to_json
from shaken._store.output import (
    REPORT_MARK,
    growing_table,
    require_replaceable,
    work_beside,
    write_report,
)

_QUEUE = 120


def triage(
    gate: Gate | Location,
    data: Any,
    *,
    out: Location | None = None,
    model: Any = None,
    report: Location | None = None,
    noise: Noises | None = None,
    labels: Location | None = None,
    split: str | None = None,
    limit: int | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    device: str | None = None,
    dtype: str = "auto",
    ray: str | None = None,
    strict: bool = False,
    progress: bool = True,
    **model_options: Unpack[ModelOptions],
) -> Decisions:
    """Run a gate, or the folder of one, on `data`. Labels, if any, only serve to check it.

    Args:
        out: A CSV file, written as the work goes. An interrupted run resumes.
        model: The gate's model, if it came from your own code or has moved.
        report: An HTML file that shows the review queue.
        seed: Of the sample that `limit` takes. The draws are the gate's own.
    """
    opened = gate if isinstance(gate, Gate) else Gate._read(Path(gate))
    identity, record = opened._identity, opened._record
    if dtype not in ("auto", identity["precision"]):
        raise ShakenError(f"The gate was certified in {identity['precision']}. Leave out --dtype.")
    if report is not None:
        require_replaceable(Path(report), REPORT_MARK)
    images = open_images(data, labels=labels, split=split, limit=limit, seed=seed)
    targets = None
    if images.labels is not None:
        classes = stored_classes(record["model"])
        # The gate knows the classes as calibration did: by their names, or else by number.
        by_name = record["model"]["named"] or images.labels.numbers is None
        targets, _ = match_labels(images.labels, classes if by_name else None, len(classes))
    if isinstance(gate, Gate) and model is None and not model_options:
        live = gate._live
        if device is not None or batch_size is not None:
            live = live.moved(device, batch_size, ray)
    else:
        live = bring_to_life(identity, record, model, model_options, noise, device, batch_size, ray)
    if not opened.certified:
        warn("The gate is not certified, so every image goes to review.")

    path = None if out is None else Path(out)
    made_from = to_json([identity, record["procedure"], record["setting"]]).encode()
    job = {"gate": hashlib.sha256(made_from).hexdigest(), "data": images.fingerprint()}
    with (
        work_beside(path, "triage", job) as blocks,
        growing_table(path, Decision._fields) as add,
        live.lock,
        running(live.engine, ray, device, strict, progress) as runner,
    ):
        works = runner.run("Deciding", images, live.decide, blocks)
        seen = _collect(opened, live, images, works, lambda part: add(map(_cells, part)))
    decisions = _conclude(opened, images, seen, targets, opened._watch.drift)
    decisions._summary["data"] = describe_data(data)
    decisions._pictures = thumbnails(
        images, decisions._queue(_QUEUE), live.engine.probed.preprocess
    )
    if report is not None:
        write_report(Path(report), decisions.to_html())
    return decisions


def decide_in_memory(gate: Gate, given: Any) -> Decisions:
    live = gate._live
    shape = tuple(getattr(given, "shape", ()))
    colour = live.engine.probed.preprocess.channels == 3
    if len(shape) == 2 or (len(shape) == 3 and (shape[2] == 3 or (colour and shape[0] == 3))):
        given = [given]
    images = open_images(given, labels="none")
    with live.lock:
        seen = _collect(gate, live, images, Runner(live.engine).run("", images, live.decide))
    return _conclude(gate, images, seen, None, gate._watch.drift_so_far)


@dataclass
class _Seen:
    """One entry for each image, readable or not."""

    answers: Array
    odds: Array
    baseline: Array
    entropy: Array
    passes: Array
    hashes: Array

    def decisions(self, gate: Gate, ids: Iterable[str], span: slice = slice(None)) -> Decisions:
        names = gate._record["model"]["classes"]
        return Decisions(
            list(ids),
            [names[at] if at >= 0 else None for at in self.answers[span].tolist()],
            expit(self.odds[span]),
            accepted_at(self.odds[span], gate._record["cut"]),
            self.entropy[span],
            self.passes[span],
        )


def _collect(
    gate: Gate,
    live: Live,
    images: Images,
    works: Iterable[Work],
    as_they_come: Callable[[Decisions], None] | None = None,
) -> tuple[_Seen, dict[int, str]]:
    _check_range(live, images)
    seen = _Seen(*(np.full(len(images), empty) for empty in (-1, np.nan, np.nan, np.nan, 0, 0)))
    unreadable: dict[int, str] = {}
    for work in works:
        unreadable |= work.unreadable
        if len(rows := work.state["rows"]):
            evidence, outcome = live.decide.outcome(work.state)
            found = _Seen(
                evidence.answers,
                outcome.odds,
                evidence.clean[:, ODDS],
                outcome.entropy,
                1 + outcome.draws,
                work.state["hashes"],
            )
            for column in fields(_Seen):
                getattr(seen, column.name)[rows] = getattr(found, column.name)
        if as_they_come is not None:
            span = slice(work.span.start, work.span.stop)
            as_they_come(seen.decisions(gate, images.ids[span], span))
    return seen, unreadable


def _check_range(live: Live, images: Images) -> None:
    if live.engine.probed.preprocess.input_is_normalised:
        first = images.readable(range(min(len(images), 16)))
        if first and all(p.dtype != np.uint8 and 0 <= p.min() <= p.max() <= 1 for p in first):
            warn(
                "The gate was calibrated on normalised floats and reads these as such, but they "
                "lie in [0, 1]. Normalise them as in calibration, or pass uint8 images."
            )


def _cells(decision: Decision) -> list[object]:
    chance, spread = (
        None if v is None else round(v, 6) for v in (decision.p_correct, decision.entropy)
    )
    return [
        decision.image,
        decision.label,
        chance,
        str(decision.accepted).lower(),
        spread,
        decision.passes,
    ]


def _conclude(
    gate: Gate,
    images: Images,
    collected: tuple[_Seen, dict[int, str]],
    targets: Array | None,
    drift: Callable[[Array, Array], str | None],
) -> Decisions:
    seen, unreadable = collected
    decisions = seen.decisions(gate, images.ids)
    read, accepted, chances = seen.passes > 0, decisions.accepted, decisions.p_correct
    lapse, known = drift(seen.odds[read], seen.answers[read]), gate._watch.seen(seen.hashes[read])
    cautions = [lapse] if lapse else []
    if known:
        cautions.append(
            f"{known} of these images were used in calibration, so they are no fresh test of the "
            "gate."
        )
    for caution in cautions:
        warn(caution)

    def mean(values: Array) -> float | None:
        return float(values.mean()) if len(values) else None

    summary: Json = {
        "images": len(images),
        "coverage": mean(accepted),
        "passes_per_image": mean(seen.passes[read]) or 0.0,
        "estimated_accuracy": mean(chances[read]),
        "estimated_error": mean(1 - chances[accepted]),
        "certified": gate.certified,
        "max_error": gate._record["summary"]["max_error"],
        "drift": lapse is not None,
        "seen_in_calibration": known,
        "unreadable": name_unreadable(images, unreadable),
        "warnings": cautions,
    }
    if targets is not None and read.any():
        right = seen.answers == targets
        summary |= {
            "accuracy": mean(right[read]),
            "error": mean(~right[accepted]),
            "aurc": aurc(seen.odds[read], right[read]),
            "baseline_aurc": aurc(seen.baseline[read], right[read]),
        }
    decisions._summary = summary
    return decisions
