"""The page that sets two audits side by side."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from shaken._report.audit import figure_tables
from shaken._report.audit_figures import against_sigma
from shaken._report.audit_findings import curves_of
from shaken._report.page import Page, Plot, Section
from shaken._report.verdict import accuracy_tables, changed_answers, comparison_findings
from shaken._store.audit import AuditSummary, ComparisonSummary

_MOST_CURVES_A_RUN = 3


def comparison_page(
    summary: ComparisonSummary, audits: list[AuditSummary], pictures: Mapping[str, bytes]
) -> Page:
    accuracies = accuracy_tables(summary, "B", "A")
    sections = [Section("Accuracy", accuracies)] if accuracies else []
    sections += changed_answers(summary.changes, pictures)
    if summary.results:
        sections.append(_stability(summary, audits))
    return Page(
        "Comparison",
        f"B ({summary.models[1]}) against A ({summary.models[0]}), on {summary.images:,} images",
        comparison_findings(summary, "B", "A"),
        accuracies,
        sections,
        summary.warnings,
    )


def _stability(summary: ComparisonSummary, audits: list[AuditSummary]) -> Section:
    curves = {}
    for letter, audit in zip("AB", audits, strict=True):
        for name, curve in list(curves_of(audit.results).items())[:_MOST_CURVES_A_RUN]:
            curves[f"{letter}: {name}"] = curve
    plot = Plot(
        "against sigma",
        "Both runs' own curves. A worse model has less to lose, so flatter need not be better.",
        partial(against_sigma, curves),
    )
    note = (
        "B minus A, with paired 95% intervals. A difference beyond its ± is unlikely to be chance."
    )
    tables = [replace(table, note=note) for table in figure_tables(summary.results)]
    return Section("Differences at each setting", [plot, *tables])
