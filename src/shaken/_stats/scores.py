"""The gate's candidate scores. Each is a few features of an image; higher is more confident."""

from dataclasses import dataclass

import numpy as np
from scipy.special import log_expit, logsumexp

from shaken._stats import Array
from shaken._stats.votes import INVALID, entropy, majority

FREE = ("max-softmax", "max-logit-pnorm", "free-fusion")
SHAKEN = ("entropy", "probability", "margin", "fusion")
POWERS = (1, 2, 3, 4, 5, 6, 7, 8)

_DRAWS_WEIGHED = 12

# The last axis of an observation: what one pass says about the clean model's answer.
VOTE, ODDS, MARGIN, SCALED_MARGIN, NORMED = range(5)


def observe(logits: Array, answers: Array | None, independent: bool) -> Array:
    """A few numbers an image. The clean pass has no `answers` yet, and adds one for each power."""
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

    columns = [
        np.where(valid, votes, INVALID),
        own if independent else own - rest,
        own - best,
        (own - best) / norm(2),
        *(centred[rows, chosen] / norm(power) for power in (POWERS if answers is None else ())),
    ]
    return np.stack(columns, 1).clip(-1e6, 1e6).astype(np.float32)


@dataclass(frozen=True)
class Evidence:
    clean: Array  # (images, observation)
    shaken: Array  # (images, draws, observation), under one setting

    def __getitem__(self, rows: Array) -> "Evidence":
        return Evidence(self.clean[rows], self.shaken[rows])

    def first(self, draws: int) -> "Evidence":
        return Evidence(self.clean, self.shaken[:, :draws])

    @property
    def answers(self) -> Array:
        return self.clean[:, VOTE].astype(np.int64)

    @property
    def votes(self) -> Array:
        return self.shaken[..., VOTE].astype(np.int64)

    @property
    def invalid(self) -> Array:
        return np.asarray((self.answers == INVALID) | (self.votes == INVALID).any(1))

    def features(self, kind: str, power: int) -> Array:
        clean, shaken = self.clean.astype(np.float64), self.shaken.astype(np.float64)
        free = [_tamed(clean[:, ODDS]), clean[:, NORMED + POWERS.index(power)]]
        if kind in FREE[:2]:
            return free[FREE.index(kind)][:, None]
        free += [_tamed(clean[:, MARGIN]), clean[:, SCALED_MARGIN]]
        if kind == "free-fusion":
            return np.stack(free, 1)
        odds, margins = shaken[..., ODDS], shaken[..., MARGIN]
        # Votes that agree on another class are no sign of confidence in the clean answer.
        loyal = majority(self.votes) == self.answers
        own = {
            "entropy": -np.where(loyal, entropy(self.votes).terms, np.log(odds.shape[1] + 1)),
            "probability": _tamed(logsumexp(log_expit(odds), 1) - logsumexp(log_expit(-odds), 1)),
            "margin": shaken[..., SCALED_MARGIN].mean(1),
        }
        if kind != "fusion":
            return np.asarray(own[kind][:, None])
        leads = _tamed(margins.mean(1)), _tamed(margins.min(1))
        # A draw is the same for all images, so one that tells more can be given more weight.
        return np.column_stack([*free, *own.values(), *leads, _tamed(odds[:, :_DRAWS_WEIGHED])])


def _tamed(odds: Array) -> Array:
    """The same order, but a saturated softmax no longer dominates a linear fit."""
    return np.asarray(8 * np.arcsinh(odds / 8))
