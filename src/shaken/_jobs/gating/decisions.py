"""What a gate decides. No torch."""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shaken._jobs.result import Result
from shaken._report.gate import triage_page
from shaken._report.page import Page
from shaken._stats import Array
from shaken._store.files import Json


class Decision(NamedTuple):
    """An unreadable image has no label and no `p_correct`; one that wasn't shaken, no entropy."""

    image: str
    label: str | None
    p_correct: float | None
    accepted: bool
    entropy: float | None
    passes: int


@dataclass(repr=False, eq=False)
class Decisions(Result):
    """A list of `Decision`, and a column for each of their fields, with NaN where one is empty."""

    image: list[str]
    label: list[str | None]
    p_correct: Array
    accepted: Array
    entropy: Array
    passes: Array
    _summary: Json = field(default_factory=dict)
    _pictures: dict[str, bytes] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.image)

    def __iter__(self) -> Iterator[Decision]:
        return (self[at] for at in range(len(self)))

    def __getitem__(self, key: int | str) -> Any:
        """An image's `Decision` by its position, or a whole field by its name."""
        if isinstance(key, str):
            return {name: getattr(self, name) for name in Decision._fields}[key]
        chance, spread = (
            None if math.isnan(v[key]) else float(v[key]) for v in (self.p_correct, self.entropy)
        )
        return Decision(
            self.image[key],
            self.label[key],
            chance,
            bool(self.accepted[key]),
            spread,
            int(self.passes[key]),
        )

    def to_dict(self) -> Json:
        return copy.deepcopy(self._summary)

    def to_arrow(self) -> pa.Table:
        return pa.table({name: pa.array(self[name], from_pandas=True) for name in Decision._fields})

    def _queue(self, most: int) -> list[int]:
        reviewed = np.flatnonzero(~self.accepted)
        order = np.argsort(np.nan_to_num(self.p_correct[reviewed], nan=-1), kind="stable")
        return list(reviewed[order[:most]].tolist())

    def _page(self) -> Page:
        queue = [self[at] for at in self._queue(len(self._pictures) or 24)]
        rows = [{"image": d.image, "prediction": d.label, "p_correct": d.p_correct} for d in queue]
        return triage_page(self._summary, rows, self._pictures)
