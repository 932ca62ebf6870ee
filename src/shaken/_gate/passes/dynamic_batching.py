"""Callers in several threads, whose images share one engine's passes."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from shaken._engine.blocks import Block
from shaken._gate.policy.predictions import Predictions


@dataclass(eq=False)
class _Caller:
    block: Block
    predictions: Predictions | None = None


class DynamicBatcher:
    """It waits for nobody to come. Whoever gets the engine next takes all that are waiting."""

    def __init__(self, predict: Callable[[Block], Predictions]) -> None:
        self._predict = predict
        self._waiting: list[_Caller] = []
        self._busy, self._changed = False, threading.Condition()

    def __call__(self, block: Block) -> Predictions:
        call, shape = _Caller(block), block.pixels.shape[1:]
        with self._changed:
            self._waiting.append(call)
            self._changed.wait_for(lambda: call.predictions is not None or not self._busy)
            if call.predictions is not None:
                return call.predictions
            others = [each for each in self._waiting if each is not call]
            sharing = [each for each in others if each.block.pixels.shape[1:] == shape]
            self._waiting, self._busy = [each for each in others if each not in sharing], True
        try:
            if sharing:
                self._together([call, *sharing])
            return self._predict(block) if call.predictions is None else call.predictions
        finally:
            with self._changed:
                self._busy = False
                self._changed.notify_all()

    def _together(self, calls: Sequence[_Caller]) -> None:
        """If it fails, each runs alone, so that an error reaches only the caller of that image."""
        try:
            predictions = self._predict(Block.joined([call.block for call in calls]))
        except Exception:  # the model's own code may fail in any way
            return
        start = 0
        for call in calls:
            call.predictions = predictions[start : start + len(call.block)]
            start += len(call.block)
