"""What a running gate keeps of each image, and who must look at it. No torch."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shaken._errors import ShakenError, require_choice
from shaken._gate.certify import accepted_at
from shaken._stats import Array

ON_DRIFT = ("warn", "review")


@dataclass(frozen=True)
class Handling:
    """What is done with a gate's verdicts."""

    on_drift: str = "warn"
    spot_check: float | None = None
    seed: int = 0
    explain: bool = False
    for_review: bool = False  # whether a reviewer's choices are needed

    def __post_init__(self) -> None:
        require_choice("--on-drift", self.on_drift, ON_DRIFT)
        if self.spot_check is not None and not 0 <= self.spot_check <= 1:
            raise ShakenError(
                f"--spot-check must lie between 0 and 1 (0.02 means 2%), not {self.spot_check!r}."
            )


@dataclass(frozen=True)
class Seen:
    """One entry for each image. An unreadable one has taken no passes."""

    answers: Array
    log_odds: Array
    model_answers: Array
    baseline: Array  # max softmax's log-odds
    entropy: Array
    passes: Array
    hashes: Array
    foreign: Array
    signs: Array
    candidates: list[list[int]]  # the likeliest first
    choices: list[list[int]]  # for a reviewer

    @classmethod
    def nothing(cls, count: int, signs: int) -> "Seen":
        return cls(
            answers=np.full(count, -1),
            log_odds=np.full(count, np.nan),
            model_answers=np.full(count, -1),
            baseline=np.full(count, np.nan),
            entropy=np.full(count, np.nan),
            passes=np.zeros(count, np.int64),
            hashes=np.zeros(count, np.int64),
            foreign=np.zeros(count, bool),
            signs=np.zeros((count, signs), np.float32),
            candidates=[[]] * count,
            choices=[[]] * count,
        )

    def reasons(self, span: slice, cut: float | None, all_reviewed: bool) -> Array:
        """Why each image goes to review, and "" for an accepted one."""
        log_odds = self.log_odds[span]
        causes = {
            "unreadable": self.passes[span] == 0,
            "invalid": log_odds == -np.inf,
            "foreign": self.foreign[span],
            "uncertain": ~accepted_at(log_odds, cut),
            "drift": np.full(len(log_odds), all_reviewed),
        }
        return np.select(list(causes.values()), list(causes), "")


def lots(images: Sequence[str], hashes: Array, purpose: str) -> Array:
    """A uniform number for each image, from its name and pixels, and so blind to its score."""
    digests = [
        hashlib.sha256(f"{purpose}/{pixels}/{name}".encode()).digest()[:4]
        for name, pixels in zip(images, hashes.tolist(), strict=True)
    ]
    return np.asarray(np.frombuffer(b"".join(digests), "<u4") / 2**32)
