"""What a gate decides. No torch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from msgspec import structs

from shaken._gate.page.triage import TriagePictures, triage_page
from shaken._gate.records import TriageSummary
from shaken._page.page import Page
from shaken._page.result import Result
from shaken._stats import Array
from shaken._store.identity import Preprocessing


class _Columns(NamedTuple):
    image: str
    label: str | None
    p_correct: float | None
    accepted: bool
    entropy: float | None
    passes: int


class Decision(_Columns):
    """An unreadable image has no label and no `p_correct`; one that wasn't shaken, no entropy.

    It unpacks into six values. `reason` says why it goes to review, `spot_check` whether it was
    drawn for one, and a gate made with `sets` also gives `candidates`.
    """

    reason: str | None = None
    spot_check: bool = False
    candidates: list[str] | None = None


@dataclass(repr=False, eq=False)
class Decisions(Result):
    """A list of `Decision`, and a column for each of their fields, with NaN where one is empty."""

    image: list[str]
    label: list[str | None]
    p_correct: Array
    accepted: Array
    entropy: Array
    passes: Array
    _figures: TriageSummary | None = None  # None for a part of a triage that still runs
    _shown: TriagePictures = field(default_factory=TriagePictures)
    candidates: list[list[str]] | None = None  # from a gate made with `sets`
    reason: list[str | None] | None = None
    spot_check: Array | None = None  # where a share was asked for
    _explained: bool = False

    def __len__(self) -> int:
        return len(self.image)

    def __iter__(self) -> Iterator[Decision]:
        return (self[at] for at in range(len(self)))

    def __getitem__(self, key: int | slice | str) -> Any:
        """An image's `Decision` by its position, some `Decisions`, or a whole field by its name."""
        if isinstance(key, slice):
            return self._part(key)
        if isinstance(key, str):
            return {name: getattr(self, name) for name in (*self.columns, "reason")}[key]
        decision = Decision(
            self.image[key],
            self.label[key],
            _or_none(self.p_correct[key]),
            bool(self.accepted[key]),
            _or_none(self.entropy[key]),
            int(self.passes[key]),
        )
        decision.reason = None if self.reason is None else self.reason[key]
        decision.spot_check = self.spot_check is not None and bool(self.spot_check[key])
        decision.candidates = None if self.candidates is None else self.candidates[key]
        return decision

    def _part(self, rows: slice) -> "Decisions":
        """Its shares are its own. Drift and warnings remain those of the whole."""
        fields: dict[str, Any] = {}
        for name in columns(True, True, True):
            fields[name] = None if getattr(self, name) is None else getattr(self, name)[rows]
        part, whole = replace(self, **fields, _shown=TriagePictures()), self._summary
        read = part.passes > 0
        summary = structs.replace(
            TriageSummary(**{n: getattr(whole, n) for n in TriageSummary.__struct_fields__}),
            images=len(part),
            coverage=mean_of(part.accepted),
            passes_per_image=mean_of(part.passes[read]) or 0.0,
            estimated_accuracy=mean_of(part.p_correct[read]),
            estimated_error=mean_of(1 - part.p_correct[part.accepted]),
            unreadable={name: why for name, why in whole.unreadable.items() if name in part.image},
            foreign=(part.reason or []).count("foreign"),
            spot_checks=0 if part.spot_check is None else int(part.spot_check.sum()),
        )
        return replace(part, _figures=summary)

    @property
    def columns(self) -> tuple[str, ...]:
        return columns(self._explained, self.spot_check is not None, self.candidates is not None)

    @property
    def _summary(self) -> TriageSummary:
        assert self._figures is not None
        return self._figures

    def to_arrow(self) -> pa.Table:
        return pa.table({name: pa.array(self[name], from_pandas=True) for name in self.columns})

    def queue(self, most: int) -> list[int]:
        """The positions of the least trusted among the images that go to review."""
        reviewed = np.flatnonzero(~self.accepted)
        order = np.argsort(np.nan_to_num(self.p_correct[reviewed], nan=-1), kind="stable")
        return list(reviewed[order[:most]].tolist())

    @property
    def _preprocessing(self) -> Preprocessing | None:
        return self._summary.preprocessing

    def _page(self) -> Page:
        return triage_page(self._summary, self._shown)


def columns(explained: bool, spot_checked: bool, with_sets: bool) -> tuple[str, ...]:
    more = {"reason": explained, "spot_check": spot_checked, "candidates": with_sets}
    return (*Decision._fields, *(name for name, wanted in more.items() if wanted))


def _or_none(value: float) -> float | None:
    return None if math.isnan(value) else float(value)


def mean_of(values: Array) -> float | None:
    return float(values.mean()) if len(values) else None
