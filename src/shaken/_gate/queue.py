"""The images that people must look at, as they are shown to them."""

import hashlib
import math

import numpy as np

from shaken._data.images import Images, Unreadable
from shaken._data.thumbnails import thumbnail
from shaken._errors import warn
from shaken._gate.acceptance import lots
from shaken._gate.decisions import Decisions
from shaken._gate.page.triage import TriagePictures
from shaken._gate.policy.predictions import Predictions
from shaken._gate.stored import StoredGate
from shaken._page.page import Queue, Queued
from shaken._run.runner import Runner
from shaken._stats import Array

_MOST, _PREVIEW = 20_000, 120
_ALL_PIXELS = 5e8  # which keeps a page of photographs near 100 MB
_LARGEST_SIDE, _PREVIEW_SIDE = 768, 160


def triage_pictures(
    runner: Runner,
    images: Images,
    gate: StoredGate,
    predictions: Predictions,
    decisions: Decisions,
    whole: bool,
) -> TriagePictures:
    """Unless the `whole` queue is asked for, a few small pictures do."""
    record, ids = gate.manifest.record, images.ids
    waiting = _waiting(decisions)
    if whole and len(waiting) > _MOST:
        warn(
            f"The queue holds {_MOST:,} of {len(waiting):,} images, spot checks first. For all, "
            "triage smaller batches."
        )
    rows = waiting[: _MOST if whole else _PREVIEW]
    # Shuffled, so that a spot check stands out by nothing.
    rows = rows[
        np.argsort(lots([ids[row] for row in rows], predictions.hashes[rows], "queue"))
    ].tolist()
    side = min(
        math.sqrt(_ALL_PIXELS / max(len(rows), 1)), _LARGEST_SIDE if whole else _PREVIEW_SIDE
    )
    queue = Queue(
        key=hashlib.sha256("\0".join(ids).encode() + predictions.hashes.tobytes()).hexdigest()[:24],
        classes=record.model.classes,
        images=[
            Queued(
                ids[row], predictions.choices[row] or [], _picture(runner, images, row, int(side))
            )
            for row in rows
        ],
        left_out=len(waiting) - len(rows),
    )
    examples = {
        ids.index(name) for change in decisions._summary.changes for name in change.examples
    }
    ordinary = {name: gate.pictures[name] for name in record.ordinary if name in gate.pictures}
    return TriagePictures(queue, runner.thumbnails(images, examples), ordinary)


def _waiting(decisions: Decisions) -> Array:
    """The spot checks, and then the others from the least trusted on."""
    checks = np.flatnonzero([] if decisions.spot_check is None else decisions.spot_check)
    return np.append(checks, np.array(decisions.queue(len(decisions)), int))


def _picture(runner: Runner, images: Images, row: int, side: int) -> bytes | None:
    """All of it, and not only the part that the model saw."""
    try:
        picture = images[row]
    except Unreadable:
        return None
    if picture.dtype != np.uint8:
        picture = runner.engine.probed.preprocess.standardise(np.nan_to_num(picture))
    return thumbnail(picture, side)
