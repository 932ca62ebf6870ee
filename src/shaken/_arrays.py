"""Functions of each row of a table. They never ask for its length, so `export` can trace them."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shaken._errors import ShakenError, explained

Array = NDArray[Any]
Product = Callable[[Array, Array], Array]  # of matrices


def checked(name: str, values: ArrayLike, kind: type | None, *shape: int | None) -> Array:
    """A caller's list, series or tensor as an array. In `shape`, None stands for any length."""
    with explained(f"Could not read {name}", "Give an array."):
        array = np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)
        converted = array if kind is None else array.astype(kind)
    fits = all(wanted in (None, found) for wanted, found in zip(shape, array.shape, strict=False))
    if not array.size or (shape and (array.ndim != len(shape) or not fits)):
        wanted = ", ".join("any" if side is None else str(side) for side in shape)
        raise ShakenError(f"{name} has the shape {array.shape}, where ({wanted}) is needed.")
    if kind in (bool, int) and not np.array_equal(converted, array):
        what = "true or false" if kind is bool else "whole numbers"
        raise ShakenError(f"{name} must be {what}, with none missing.")
    if converted.dtype == object and {"None", "nan", "<NA>"} & set(map(str, converted.flat)):
        raise ShakenError(f"Some values of {name} are missing. Give one for each row.")
    if converted.dtype.kind == "f" and np.isnan(converted).any():
        raise ShakenError(f"Row {np.argwhere(np.isnan(converted))[0, 0]} of {name} holds NaN.")
    return converted


def first_of_each(groups: Array, order: Array) -> Array:
    """A mask of each group's first row in this order, which may leave rows out."""
    mask = np.zeros(len(groups), bool)
    mask[order[np.unique(groups[order], return_index=True)[1]]] = True
    return mask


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
