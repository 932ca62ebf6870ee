"""The promise that a user asks for. No torch."""

import math
from collections.abc import Mapping, Sequence

from shaken._data.classes import Classes
from shaken._errors import explained, require_share
from shaken._gate.certify import Promise

Misses = Mapping[str, float] | Mapping[int, float] | Sequence[str] | str


class Limits:
    """A promise, before the classes are known."""

    def __init__(self, max_error: float, confidence: float, max_miss: Misses | None) -> None:
        for option, share in (("--max-error", max_error), ("--confidence", confidence)):
            require_share(option, math.nan if share is None else share)
        self._max_error, self._confidence = float(max_error), float(confidence)
        with explained("--max-miss takes CLASS=RATE", "Write it as in defect=0.05."):
            if isinstance(max_miss, Mapping):
                self._misses = {str(name): float(rate) for name, rate in max_miss.items()}
            else:
                texts = [max_miss] if isinstance(max_miss, str) else max_miss or []
                pairs = [text.rsplit("=", 1) for text in texts]
                self._misses = {name.strip(): float(rate) for name, rate in pairs}
        for rate in self._misses.values():
            require_share("--max-miss", rate)

    def promise(self, classes: Classes) -> Promise:
        outputs = classes.require(list(self._misses), "--max-miss")
        by_output = dict(zip(outputs, self._misses.values(), strict=True))
        return Promise(self._max_error, self._confidence, by_output)
