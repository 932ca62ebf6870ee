"""The page that sets two audits side by side."""

from dataclasses import replace
from functools import partial

from shaken._report.audit import figure_tables, headline_table
from shaken._report.audit_figures import against_sigma
from shaken._report.audit_findings import curves_of
from shaken._report.page import Page, Plot, Section
from shaken._report.words import setting_name, with_interval
from shaken._stats.audit_summary import Figures
from shaken._store.audit import AuditSummary, ComparisonSummary

_MOST_CURVES_A_RUN = 3


def comparison_page(summary: ComparisonSummary, audits: list[AuditSummary]) -> Page:
    results = summary.results
    findings = []
    if summary.clean_accuracy is not None:
        gain = with_interval(summary.clean_accuracy, summary.clean_accuracy_interval)
        findings.append(f"B's clean accuracy differs from A's by {gain}.")
    findings += _clear_differences(results)
    curves = {}
    for letter, audit in zip("AB", audits, strict=True):
        for name, curve in list(curves_of(audit.results).items())[:_MOST_CURVES_A_RUN]:
            curves[f"{letter}: {name}"] = curve
    note = (
        "B minus A, with paired 95% intervals. A difference beyond its ± is unlikely to be chance."
    )
    plot = Plot(
        "against sigma",
        "Both runs' own curves; flatter is more stable.",
        partial(against_sigma, curves),
    )
    return Page(
        "Comparison",
        f"B ({summary.models[1]}) minus A ({summary.models[0]}), on {summary.images:,} images",
        findings,
        [headline_table(results)],
        [Section("Differences", [plot, *(replace(t, note=note) for t in figure_tables(results))])],
        summary.warnings,
    )


def _clear_differences(results: list[Figures]) -> list[str]:
    more, less = "loses more accuracy", "loses less accuracy"
    if results[0].pi is None:
        more, less = "flips more votes", "flips fewer votes"
    clear: dict[str, list[tuple[float, str]]] = {more: [], less: []}
    for result in results:
        value, interval = result.pi, result.intervals.pi
        if value is None:
            value, interval = result.flips, result.intervals.flips
        if interval is not None and not interval[0] <= 0 <= interval[1]:
            where = f"{setting_name(result)} ({with_interval(value, interval)})"
            clear[more if value > 0 else less].append((abs(value), where))
    findings = [
        f"B {harm} than A in {len(cases)} of {len(results)} settings, most clearly under "
        f"{max(cases)[1]}."
        for harm, cases in clear.items()
        if cases
    ]
    return findings or ["Under noise, no difference between them is beyond sampling error."]
