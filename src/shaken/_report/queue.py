"""What the review page is given, be it a file or served."""

import numpy as np
from msgspec import Struct

from shaken._arrays import Array

EXAMPLES_A_CLASS, EXAMPLE_SIDE = 3, 128

_LEAST_CHANCE_IN_A_GRID = 0.6  # below it, picking the odd ones out saves too little
_FEWEST_IN_A_GRID = 4


class Queued(Struct, frozen=True, omit_defaults=True):
    image: str
    picture: str  # its content's hash
    choices: list[str]  # the model's answer first
    grid: bool = False  # whether it may be confirmed together with its like
    asked: str = ""
    chance: float = 1.0
    jpeg: bytes | None = None  # in a file
    url: str | None = None  # from a server


class Queue(Struct, frozen=True, kw_only=True):
    title: str
    classes: tuple[str, ...]
    examples: dict[str, list[str]]  # the addresses of some labelled pictures of each class
    images: list[Queued]
    gate: str = ""  # a browser keeps each gate's labels apart
    batch: str = ""
    left_out: int = 0


def suit_a_grid(answers: Array, p_correct: Array, checks: Array) -> Array:
    """A mask. Checks are judged one by one, among at least as many others if there are any."""
    grid = (p_correct >= _LEAST_CHANCE_IN_A_GRID) & ~checks
    lacking = max(2 * int(checks.sum()) - int(np.sum(~grid)), 0)
    # The surest, which look most like checks; but never most of the grid.
    surest = np.flatnonzero(grid)[np.argsort(-p_correct[grid], kind="stable")]
    grid[surest[: min(lacking, len(surest) // 2)]] = False
    names, counts = np.unique(answers[grid], return_counts=True)
    return np.asarray(grid & np.isin(answers, names[counts >= _FEWEST_IN_A_GRID]))


def side_by_side(answers: Array, sketches: Array) -> Array:
    """An order in which equal answers follow each other, and among them the like pictures."""
    order = [
        row
        for answer in np.unique(answers)
        for row in _by_likeness(np.flatnonzero(answers == answer), sketches)
    ]
    return np.array(order, int)


def _by_likeness(rows: Array, sketches: Array) -> list[int]:
    """Halves them along the direction in which they differ most, and then each half."""
    if len(rows) <= 2:
        return list(rows.tolist())
    centred = sketches[rows] - sketches[rows].mean(0)
    along = centred @ centred[np.argmax(np.square(centred).sum(1))]
    halves = np.array_split(rows[np.argsort(centred @ (along @ centred), kind="stable")], 2)
    return [row for half in halves for row in _by_likeness(half, sketches)]
