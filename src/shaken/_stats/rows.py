"""Functions of each row of a table. They never ask for its length, so `export` can trace them."""

import numpy as np

from shaken._stats import Array


def picked(values: Array, places: Array) -> Array:
    """Each row's value at its own place."""
    return np.take_along_axis(values, places[:, None], 1)[:, 0]


def replaced(values: Array, places: Array, value: float) -> Array:
    """A copy with this value at each row's places."""
    values = values.copy()
    np.put_along_axis(values, places, value, 1)
    return values


def looked_up(table: Array, places: Array) -> Array:
    """`table[places]`, for places in rows."""
    return np.take_along_axis(table[None], places, 1)


def log_sum_exp(values: Array) -> Array:
    top = values.max(1)
    total: Array = top + np.log(np.exp(values - top[:, None]).sum(1))
    return total


def log_softmax(values: Array) -> Array:
    below = values - values.max(1, keepdims=True)
    shares: Array = below - np.log(np.exp(below).sum(1, keepdims=True))
    return shares
