"""Which browser tab has which questions, so that two people don't judge the same picture."""

import time
from collections.abc import Container
from dataclasses import dataclass, field

FEWEST_IN_HAND = 3
LARGE_SIDE = 1024  # of a served picture

# After these, a tab that is closed or that nobody works in loses its questions to the others.
_SECONDS_UNSEEN, _SECONDS_IDLE = 7, 90


@dataclass
class Hand:
    """One tab's questions."""

    in_grid: dict[int, bool] = field(default_factory=dict)  # by row
    seen: float = 0.0
    active: float = 0.0

    def keep(self, still_open: Container[int], checks: Container[int]) -> None:
        held = {row: grid for row, grid in self.in_grid.items() if row in still_open}
        self.active = self.seen if len(held) < len(self.in_grid) else self.active
        self.in_grid = {row: grid and row not in checks for row, grid in held.items()}


class Hands:
    def __init__(self) -> None:
        self._hands: dict[str, Hand] = {}

    def of(self, reviewer: str) -> Hand:
        now = time.monotonic()
        self._hands = {name: h for name, h in self._hands.items() if now - h.seen < _SECONDS_UNSEEN}
        hand = self._hands.setdefault(reviewer, Hand(active=now))
        hand.seen = now
        return hand

    def taken(self, own: Hand) -> set[int]:
        hands = self._hands.values()
        busy = [each for each in hands if each is own or own.seen - each.active < _SECONDS_IDLE]
        return {row for each in busy for row in each.in_grid}
