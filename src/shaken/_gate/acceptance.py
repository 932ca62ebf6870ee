"""Predictions and a cut -> which images are accepted, and which are checked all the same."""

import hashlib
import secrets
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from shaken._arrays import Array
from shaken._data.classes import SEPARATOR
from shaken._data.images import Images
from shaken._data.sketches import picture_id
from shaken._errors import ShakenError, require_choice
from shaken._gate.certificate import accepted_at
from shaken._gate.decisions import UNTESTED, Decisions, Provenance, gate_id
from shaken._gate.drift_detector import DriftFound
from shaken._gate.policy.policy import Predictions
from shaken._gate.records import GateRecord
from shaken._labels.table import RANDOM

ON_DRIFT = ("review", "warn")

# So many spot checks expose a grossly false certificate. A small batch gives at most this share of
# its accepted images, or else the fewest that can tell anything.
_CHECKS, _MOST_CHECKED, _FEWEST_CHECKS = 100, 0.25, 30


@dataclass(frozen=True)
class ReviewOptions:
    on_drift: str = "review"
    spot_check: float | None = None
    draw: str = "0"  # decides the lots
    explain: bool = False
    queued: bool = False  # whether a queue is written, which has spot checks by default

    def __post_init__(self) -> None:
        require_choice("--on-drift", self.on_drift, ON_DRIFT)
        if self.spot_check is not None and not 0 <= self.spot_check <= 1:
            raise ShakenError(
                f"--spot-check must lie between 0 and 1 (0.02 means 2%), not {self.spot_check!r}."
            )

    def share_checked(self, accepted: int) -> float | None:
        """The chance of each of so many accepted images to be a spot check."""
        if self.spot_check is not None:
            return round(float(self.spot_check), 6)  # as a table holds it
        if not self.queued:
            return None
        checks = np.clip(_MOST_CHECKED * accepted, _FEWEST_CHECKS, _CHECKS)
        return min(_two_digits(checks / max(accepted, 1)), 1.0)


def fresh_draw() -> str:
    """For a service, or a frame that repeats would be checked always or never."""
    return secrets.token_hex(6)


def _two_digits(share: float) -> float:
    """So that a few more images seldom change which ones are drawn."""
    return round(float(f"{share:.2g}"), 6)


def decide(
    record: GateRecord,
    images: Images,
    predictions: Predictions,
    options: ReviewOptions,
    drift: DriftFound,
) -> Decisions:
    causes = {
        "unreadable": predictions.passes == 0,
        "invalid": predictions.log_odds == -np.inf,
        "foreign": predictions.foreign,
        "uncertain": ~accepted_at(predictions.log_odds, record.cut),
        "drift": drift.drifted & (options.on_drift == "review"),
    }
    reasons, names = np.select(list(causes.values()), list(causes), ""), record.model.classes
    accepted, candidates = reasons == "", None
    share = options.share_checked(int(accepted.sum()))
    shares = np.full(len(images), share or 0.0)
    if options.spot_check is None:
        # Drawn images are judged one by one, which must not fill a queue that holds nearly all.
        shares[~accepted] = min(share or 0.0, _two_digits(2 * _CHECKS / len(images)))
    drawn = lots(images.ids, predictions.hashes, f"spot check {options.draw}") < shares
    drawn &= predictions.passes > 0
    if record.summary.sets is not None:
        candidates = [[names[at] for at in own or ()] for own in predictions.candidates]
    changes = SEPARATOR.join(change.what for change in drift.changes)
    provenance = Provenance(
        gate=gate_id(record),
        draw=options.draw,
        pictures=np.array([picture_id(images, row) for row in range(len(images))]),
        answers=predictions.answers,
        accepted=accepted,
        asked=np.where(drawn, RANDOM, reasons),
        chances=np.where(drawn | accepted, shares, 1.0),
        drift=np.where(drift.drifted, changes, "" if drift.tested else UNTESTED),
    )
    return Decisions(
        image=list(images.ids),
        label=[names[at] if at >= 0 else None for at in predictions.answers.tolist()],
        p_correct=expit(predictions.log_odds),
        accepted=accepted,
        entropy=predictions.entropy,
        passes=predictions.passes,
        reason=[reason or None for reason in reasons.tolist()],
        spot_check=None if share is None else accepted & drawn,
        candidates=candidates,
        _provenance=provenance,
        _explained=options.explain,
    )


def lots(images: Sequence[str], hashes: Array, purpose: str) -> Array:
    """A uniform number for each image, from its name and pixels, and so blind to its score."""
    digests = [
        hashlib.sha256(f"{purpose}/{pixels}/{name}".encode()).digest()[:4]
        for name, pixels in zip(images, hashes.tolist(), strict=True)
    ]
    return np.asarray(np.frombuffer(b"".join(digests), "<u4") / 2**32)
