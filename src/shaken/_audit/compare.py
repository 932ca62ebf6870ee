"""Which of two audited models is the better. No torch."""

from collections.abc import Sequence

import pyarrow as pa

from shaken._audit.page.comparison import comparison_page
from shaken._audit.pairing import PairedAudits
from shaken._audit.records import ComparisonSummary
from shaken._audit.result import Audit, open_audit, run_of
from shaken._errors import warn
from shaken._page.page import Page
from shaken._page.result import Result
from shaken._store.files import Location


class Comparison(Result):
    """Each figure of the second audit minus the first's, with a 95% interval."""

    def __init__(self, summary: ComparisonSummary, audits: tuple[Audit, Audit]) -> None:
        self._differences, self._audits = summary, audits

    @property
    def _summary(self) -> ComparisonSummary:
        return self._differences

    @property
    def verdict(self) -> str | None:
        """On the second model: "better", "worse", "mixed", "same" or "too few images to tell"."""
        return self._differences.verdict

    def to_arrow(self) -> pa.Table:
        return pa.Table.from_pylist(self.to_dict()["results"])

    def _page(self, letters: Sequence[str] = "AB") -> Page:
        first, second = self._audits
        pictures = first._contents.pictures | second._contents.pictures
        summaries = [audit._summary for audit in self._audits]
        return comparison_page(self._summary, summaries, pictures, letters)


def compare(first: Audit | Location, second: Audit | Location) -> Comparison:
    """`second` minus `first`, on the images and settings that they share.

    Pairing images and draws cancels most of the noise. `audit(..., like=first)` makes a full pair.
    """
    one, other = open_audit(first), open_audit(second)
    summary = PairedAudits(run_of(one), run_of(other)).summary()
    for caution in summary.warnings:
        warn(caution)
    return Comparison(summary, (one, other))
