"""The few numbers that a gate keeps of each pass over an image."""

from dataclasses import dataclass

import numpy as np

from shaken._stats import Array
from shaken._stats.votes import INVALID

POWERS = (1, 2, 3, 4, 5, 6, 7, 8)

# What one pass says about the clean model's answer. Saved work holds them in this order.
SIGHTING = np.dtype(
    [
        ("vote", "f4"),
        ("log_odds", "f4"),
        ("margin", "f4"),  # its logit's lead over the best other
        ("scaled_margin", "f4"),  # that, over the length of the centred logits
    ]
)
# The clean pass adds the answer's centred logit over the p-norm of them all, for each power p.
CLEAN_SIGHTING = np.dtype([*SIGHTING.descr, ("normed_logit", "f4", len(POWERS))])


def sight(logits: Array, answers: Array | None, independent: bool) -> Array:
    """A `SIGHTING` of each image. The clean pass has no `answers` yet, and gets a clean one."""
    valid = np.asarray(np.isfinite(logits).all(1))
    logits = np.where(valid[:, None], logits, 0).astype(np.float64)
    rows, votes = np.arange(len(logits)), logits.argmax(1)
    chosen = votes if answers is None else answers.clip(0)
    own, others = logits[rows, chosen], logits.copy()
    others[rows, chosen] = -np.inf
    best = others.max(1)
    rest = best + np.log(np.exp(others - best[:, None]).sum(1))
    centred = logits - logits.mean(1, keepdims=True)

    def norm(power: int) -> Array:
        return np.asarray(np.linalg.norm(centred, power, 1).clip(1e-30))

    seen = np.zeros(len(logits), CLEAN_SIGHTING if answers is None else SIGHTING)
    seen["vote"] = np.where(valid, votes, INVALID)
    seen["log_odds"] = (own if independent else own - rest).clip(-1e6, 1e6)
    seen["margin"] = (own - best).clip(-1e6, 1e6)
    seen["scaled_margin"] = (own - best) / norm(2)
    if answers is None:
        seen["normed_logit"] = np.stack([centred[rows, chosen] / norm(p) for p in POWERS], 1)
    return seen


def as_matrix(sightings: Array) -> Array:
    """Plain numbers, one row an image, as they are saved."""
    return sightings.view(np.float32).reshape(len(sightings), -1)


def from_matrix(matrix: Array, fields: np.dtype[np.void]) -> Array:
    return np.ascontiguousarray(matrix).view(fields)[:, 0]


@dataclass(frozen=True)
class Evidence:
    clean: Array  # (images,) of CLEAN_SIGHTING
    shaken: Array  # (images, draws) of SIGHTING

    def __len__(self) -> int:
        return len(self.clean)

    def __getitem__(self, rows: Array) -> "Evidence":
        return Evidence(self.clean[rows], self.shaken[rows])

    def first(self, draws: int) -> "Evidence":
        return Evidence(self.clean, self.shaken[:, :draws])

    @property
    def draws(self) -> int:
        return int(self.shaken.shape[1])

    @property
    def answers(self) -> Array:
        return self.clean["vote"].astype(np.int64)

    @property
    def votes(self) -> Array:
        return self.shaken["vote"].astype(np.int64)

    @property
    def invalid(self) -> Array:
        return np.asarray((self.answers == INVALID) | (self.votes == INVALID).any(1))
