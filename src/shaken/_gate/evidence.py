"""The few numbers that a gate keeps of each pass over an image."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import log_softmax

from shaken._stats import Array
from shaken._stats.votes import INVALID

POWERS = (1, 2, 3, 4, 5, 6, 7, 8)
LEAST_LOG_P = -60.0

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


def glance_fields(shortlist: int) -> np.dtype[np.void]:
    """What one pass says about each class of the shortlist: the clean pass's likeliest."""
    return np.dtype(
        [
            ("log_p", "f4", (shortlist,)),
            ("normed_logits", "f4", (shortlist,)),  # centred, over their length
            ("log_p_of_the_rest", "f4"),
        ]
    )


def sight(logits: Array, answers: Array | None, independent: bool) -> Array:
    """A `SIGHTING` of each image. The clean pass has no `answers` yet, and gets a clean one."""
    valid = np.asarray(np.isfinite(logits).all(1))
    logits = _finite(logits)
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


def shortlist_of(logits: Array, length: int) -> Array:
    """Each image's likeliest classes, with the model's own answer first."""
    return np.argsort(-_finite(logits), 1, kind="stable")[:, :length].astype(np.int32)


def glance(logits: Array, shortlist: Array) -> Array:
    logits = _finite(logits)
    log_p, centred = log_softmax(logits, 1), logits - logits.mean(1, keepdims=True)
    length = np.linalg.norm(centred, axis=1, keepdims=True).clip(1e-30)
    rest = np.exp(log_p)
    np.put_along_axis(rest, shortlist, 0, 1)
    seen = np.zeros(len(logits), glance_fields(shortlist.shape[1]))
    seen["log_p"] = np.take_along_axis(log_p, shortlist, 1).clip(LEAST_LOG_P)
    seen["normed_logits"] = np.take_along_axis(centred, shortlist, 1) / length
    seen["log_p_of_the_rest"] = np.log(rest.sum(1) + np.exp(LEAST_LOG_P))
    return seen


def _finite(logits: Array) -> Array:
    """An invalid row's vote marks it. Its other numbers only have to be harmless."""
    return np.where(np.isfinite(logits).all(1, keepdims=True), logits, 0).astype(np.float64)


def as_matrix(fields: Array) -> Array:
    """Plain numbers, one row an image, as they are saved."""
    return fields.view(np.float32).reshape(len(fields), -1)


def from_matrix(matrix: Array, fields: np.dtype[np.void]) -> Array:
    return np.ascontiguousarray(matrix).view(fields)[:, 0]


@dataclass(frozen=True)
class Rivals:
    """The classes that an image might belong to."""

    classes: Array  # (images, shortlist)
    glances: Array  # (images, 1 + draws), the clean pass first
    nearness: Array | None = None  # (images, shortlist, kinds), where the model shows features

    def __getitem__(self, rows: Array) -> "Rivals":
        nearness = None if self.nearness is None else self.nearness[rows]
        return Rivals(self.classes[rows], self.glances[rows], nearness)

    def place_of(self, labels: Array) -> Array:
        """Each label's place in its image's shortlist, or −1."""
        found = self.classes == labels[:, None]
        return np.where(found.any(1), found.argmax(1), -1)


@dataclass(frozen=True)
class Belief:
    """What all passes so far say together."""

    log_p: Array  # (images, shortlist)
    choice: Array  # the place of the gate's answer
    log_odds: Array  # of that answer


@dataclass(frozen=True)
class Evidence:
    clean: Array  # (images,) of CLEAN_SIGHTING
    shaken: Array  # (images, draws) of SIGHTING
    rivals: Rivals | None = None  # a gate from format 1 keeps none
    belief: Belief | None = None  # a stage adds it, for its score

    def __len__(self) -> int:
        return len(self.clean)

    def __getitem__(self, rows: Array) -> "Evidence":
        rivals = None if self.rivals is None else self.rivals[rows]
        return Evidence(self.clean[rows], self.shaken[rows], rivals)

    def first(self, draws: int) -> "Evidence":
        rivals = self.rivals and replace(self.rivals, glances=self.rivals.glances[:, : 1 + draws])
        return Evidence(self.clean, self.shaken[:, :draws], rivals)

    @property
    def draws(self) -> int:
        return int(self.shaken.shape[1])

    @property
    def answers(self) -> Array:
        """The clean model's."""
        return self.clean["vote"].astype(np.int64)

    @property
    def votes(self) -> Array:
        return self.shaken["vote"].astype(np.int64)

    @property
    def invalid(self) -> Array:
        return np.asarray((self.answers == INVALID) | (self.votes == INVALID).any(1))


def tamed(log_odds: Array) -> Array:
    """The same order, but a saturated softmax no longer dominates a linear fit."""
    return np.asarray(8 * np.arcsinh(log_odds.astype(np.float64) / 8))
