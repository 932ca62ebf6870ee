"""What `export` reports."""

import pyarrow as pa
from msgspec import Struct

from shaken._page.page import Page, Step
from shaken._page.result import Result
from shaken._page.words import percent


class ExportSummary(Struct, frozen=True, kw_only=True):
    file: str
    bytes: int
    input_shape: tuple[int, int, int]  # height, width and channels
    transform: bool  # whether the user's own function prepared the pictures
    dtype: str
    checked: int  # pictures
    same_decisions: float  # the share of those


class ExportedGate(Result):
    """The result of `shaken.export`."""

    def __init__(self, summary: ExportSummary) -> None:
        self._figures = summary

    @property
    def _summary(self) -> ExportSummary:
        return self._figures

    def to_arrow(self) -> pa.Table:
        return pa.Table.from_pylist([self.to_dict()])

    def _page(self) -> Page:
        found = self._figures
        height, width, channels = found.input_shape
        how = "resize as its metadata says"
        if found.transform:
            how = "must prepare with your own function, as in calibration"
        decision = [
            f"The file decides as the gate does on {percent(found.same_decisions)} of "
            f"{found.checked} trial pictures.",
            f"It takes uint8 images of the shape (n, {height}, {width}, {channels}), which you "
            f"{how}, and gives label, p_correct and accepted.",
        ]
        step = Step(
            "keep spot checks going, since the file can't see drift; docs/export.md shows how"
        )
        size = f"{found.bytes / 1e6:.1f} MB in {found.dtype}"
        return Page("Exported gate", size, [], decision=decision, steps=[step])
