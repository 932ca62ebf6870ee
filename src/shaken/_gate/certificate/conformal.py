"""Candidate classes that hold the true one as often as asked: split conformal prediction."""

import math

import numpy as np
from msgspec import Struct

from shaken._errors import ShakenError
from shaken._stats import Array


class Sets(Struct, frozen=True):
    level: float
    least_log_p: float | None  # None takes every class
    size: float | None = None  # the mean on the certifying images, where their passes are at hand

    def members(self, classes: Array, log_p: Array, answers: Array) -> Array:
        """A mask over the shortlists. The gate's answer is always in it."""
        least = -math.inf if self.least_log_p is None else self.least_log_p
        return np.asarray((log_p >= least) | (classes == answers[:, None]))


def fit_sets(level: float, log_p_of_label: Array, repeated: Array, all_listed: bool) -> Sets:
    """From images that no fit has seen. A label outside the shortlist has −inf,
    and an image without a class NaN.

    A new image's label is as likely to rank anywhere among these n, so it falls below the k-th
    lowest with a chance of at most k / (n + 1).
    """
    in_a_class = ~np.isnan(log_p_of_label)
    log_p_of_label, repeated, least = log_p_of_label[in_a_class], repeated[in_a_class], math.inf
    for values in (log_p_of_label[~repeated], log_p_of_label):
        rank = math.floor((len(values) + 1) * (1 - level) + 1e-9)
        least = min(least, float(np.sort(values)[rank - 1]) if rank else -math.inf)
    if math.isfinite(least):
        return Sets(level, least - 1e-6)  # so that float noise breaks no tie
    if not all_listed:
        most = np.isfinite(log_p_of_label).sum() / (len(log_p_of_label) + 1)
        raise ShakenError(
            f"--sets {level:g} is out of reach: these labels and the classes that the gate weighs "
            f"support at most {math.floor(1000 * most) / 1000:g}. Ask for less, label more images, "
            "or give --sets to calibrate, which then weighs more classes."
        )
    return Sets(level, None)
