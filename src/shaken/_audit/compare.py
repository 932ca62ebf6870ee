"""Which of two audited models is the better, and the page that shows it. No torch."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import pyarrow as pa

from shaken._audit.page.audit import badge, figure_tables
from shaken._audit.page.check import check_decision, check_steps
from shaken._audit.page.figures import against_sigma
from shaken._audit.page.findings import curves_of
from shaken._audit.page.verdict import (
    accuracy_tables,
    changed_answers,
    comparison_badge,
    comparison_decision,
    comparison_figures,
    comparison_findings,
    comparison_steps,
    first_changes,
)
from shaken._audit.pairing import PairedAudits
from shaken._audit.records import AuditSummary, ComparisonSummary
from shaken._audit.result import Audit, open_audit, run_of
from shaken._errors import warn
from shaken._report.page import Page, Plot, Section
from shaken._report.result import Result
from shaken._store.files import Location

_MOST_CURVES_A_RUN = 3


def comparison_page(
    summary: ComparisonSummary,
    audits: list[AuditSummary],
    pictures: Mapping[str, bytes],
    letters: Sequence[str],
) -> Page:
    first, second = letters
    accuracies = accuracy_tables(summary, second, first)
    sections = changed_answers(summary.changes, pictures)
    lead = first_changes(sections)
    if summary.results:
        sections.append(_stability(summary, audits, letters))
    models = f"{second} ({summary.models[1]}) against {first} ({summary.models[0]})"
    # Beside a check that did not pass, the page must not advise a release.
    held_back = audits[1].check if audits[1].failures else None
    decision = comparison_decision(summary, second, first, held_back)
    return Page(
        "Comparison",
        f"{models}, on {summary.images:,} images",
        comparison_findings(summary),
        accuracies,
        sections,
        summary.warnings,
        decision=check_decision(audits[1]) + decision if held_back else decision,
        badge=badge(audits[1]) if held_back else comparison_badge(summary),
        figures=comparison_figures(summary),
        lead=lead,
        key=accuracies[0] if accuracies else None,
        steps=check_steps(audits[1]) if held_back else comparison_steps(summary),
    )


def _stability(
    summary: ComparisonSummary, audits: list[AuditSummary], letters: Sequence[str]
) -> Section:
    curves = {}
    for letter, audit in zip(letters, audits, strict=True):
        for name, curve in list(curves_of(audit.results).items())[:_MOST_CURVES_A_RUN]:
            curves[f"{letter}: {name}"] = curve
    plot = Plot(
        "against sigma",
        "Both runs' own PI and PSI, or flips and entropy, against σ. A worse model has less to "
        "lose, so flatter need not be better.",
        partial(against_sigma, curves),
    )
    note = (
        f"{letters[1]} minus {letters[0]}, with paired 95% intervals. A difference beyond its ± is "
        "unlikely to be chance."
    )
    tables = [replace(table, note=note) for table in figure_tables(summary.results)]
    return Section("Differences at each setting", [plot, *tables])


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
