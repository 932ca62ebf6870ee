"""What a user asks a certificate to say."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from shaken._data.classes import Classes
from shaken._errors import explained, require_share

Misses = Mapping[str, float] | Mapping[int, float] | Sequence[str] | str


@dataclass(frozen=True)
class Promise:
    max_error: float
    confidence: float
    max_miss: Mapping[int, float] = field(default_factory=dict)  # true class -> rate
    share: float = 1.0  # of the chance of a false certificate, where versions of a gate share it

    @property
    def level(self) -> float:
        return (1 - self.confidence) * self.share

    @classmethod
    def checked(cls, max_error: float, confidence: float) -> "Promise":
        for option, share in (("--max-error", max_error), ("--confidence", confidence)):
            require_share(option, math.nan if share is None else share)
        return cls(float(max_error), float(confidence))

    def with_misses(self, rates: Mapping[str, float], classes: Classes) -> "Promise":
        outputs = classes.require(list(rates), "--max-miss")
        added = dict(zip(outputs, rates.values(), strict=True))
        return replace(self, max_miss={**self.max_miss, **added})


def parse_misses(max_miss: Misses | None) -> dict[str, float]:
    """By the classes' names, which can be checked only once the model is open."""
    with explained("--max-miss takes CLASS=RATE", "Write it as in defect=0.05."):
        if isinstance(max_miss, Mapping):
            rates = {str(name): float(rate) for name, rate in max_miss.items()}
        else:
            texts = [max_miss] if isinstance(max_miss, str) else max_miss or []
            pairs = [text.rsplit("=", 1) for text in texts]
            rates = {name.strip(): float(rate) for name, rate in pairs}
    for rate in rates.values():
        require_share("--max-miss", rate)
    return rates
