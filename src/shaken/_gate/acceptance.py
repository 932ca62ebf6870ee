"""Predictions and a cut -> which images are accepted, and which are checked all the same."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from shaken._errors import ShakenError, require_choice
from shaken._gate.certificate.certify import accepted_at
from shaken._gate.decisions import Decisions
from shaken._gate.policy.predictions import Predictions
from shaken._gate.records import GateRecord
from shaken._stats import Array

ON_DRIFT = ("review", "warn")

# So many spot checks expose a grossly false certificate. A small batch gives at most this share of
# its accepted images, or else the fewest that can tell anything.
_CHECKS, _MOST_CHECKED, _FEWEST_CHECKS = 100, 0.25, 30


@dataclass(frozen=True)
class ReviewOptions:
    on_drift: str = "review"
    spot_check: float | None = None
    seed: int = 0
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
        if self.spot_check is not None or not self.queued:
            return self.spot_check
        checks = np.clip(_MOST_CHECKED * accepted, _FEWEST_CHECKS, _CHECKS)
        return min(float(checks) / max(accepted, 1), 1.0)


def decide(
    record: GateRecord,
    images: Sequence[str],
    predictions: Predictions,
    options: ReviewOptions,
    drifted: Array | bool = False,
) -> Decisions:
    causes = {
        "unreadable": predictions.passes == 0,
        "invalid": predictions.log_odds == -np.inf,
        "foreign": predictions.foreign,
        "uncertain": ~accepted_at(predictions.log_odds, record.cut),
        "drift": np.broadcast_to(drifted, len(predictions)),
    }
    reasons, names = np.select(list(causes.values()), list(causes), ""), record.model.classes
    accepted, checked, candidates = reasons == "", None, None
    if (share := options.share_checked(int(accepted.sum()))) is not None:
        drawn = lots(images, predictions.hashes, f"spot check {options.seed}") < share
        checked = accepted & drawn
    if record.summary.sets is not None:
        candidates = [[names[at] for at in own or ()] for own in predictions.candidates]
    return Decisions(
        image=list(images),
        label=[names[at] if at >= 0 else None for at in predictions.answers.tolist()],
        p_correct=expit(predictions.log_odds),
        accepted=accepted,
        entropy=predictions.entropy,
        passes=predictions.passes,
        reason=[reason or None for reason in reasons.tolist()],
        spot_check=checked,
        candidates=candidates,
        _explained=options.explain,
    )


def lots(images: Sequence[str], hashes: Array, purpose: str) -> Array:
    """A uniform number for each image, from its name and pixels, and so blind to its score."""
    digests = [
        hashlib.sha256(f"{purpose}/{pixels}/{name}".encode()).digest()[:4]
        for name, pixels in zip(images, hashes.tolist(), strict=True)
    ]
    return np.asarray(np.frombuffer(b"".join(digests), "<u4") / 2**32)
