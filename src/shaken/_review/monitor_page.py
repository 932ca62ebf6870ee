"""The page that says whether a gate's promise still holds."""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from shaken._page.canvas import COLOURS, GREY, canvas, legend
from shaken._page.page import Page, Plot, Section, Step, Table
from shaken._page.words import percent, series
from shaken._review.batches import BatchFigures, MonitorSummary
from shaken._review.standing import BROKEN, HOLDS, Stretch

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_BATCHES_IN_A_TERMINAL = 8
_STEPS = {
    HOLDS: Step("go on with the spot checks, and run this again after each batch"),
    BROKEN: Step("review everything, and mend the cause or calibrate again on a random sample"),
}


def monitor_page(summary: MonitorSummary) -> Page:
    batches = summary.batches
    parts = [
        Plot(
            "error",
            "The error among each batch's spot checks, and the interval over all of them so far.",
            partial(_error_figure, summary),
        ),
        Plot(
            "coverage",
            "The share of each batch that was accepted, and where its images had drifted.",
            partial(_coverage_figure, summary),
        ),
    ]
    return Page(
        "Monitor",
        f"{sum(batch.images for batch in batches):,} images in "
        + ("one batch" if len(batches) == 1 else f"{len(batches):,} batches"),
        _about_drift(batches),
        [_table(batches[-_BATCHES_IN_A_TERMINAL:])],
        [Section("Over the batches", [*parts, _table(batches)])],
        summary.warnings,
        decision=_verdict(summary),
        key=_table(batches[-3:]),
        steps=[
            _STEPS.get(summary.status, Step("have more spot checks reviewed, and run this again"))
        ],
    )


def _verdict(summary: MonitorSummary) -> list[str]:
    limit, (low, high) = percent(summary.max_error), summary.interval
    figures = (
        f"{summary.errors:,} of {summary.spot_checks:,} spot checks were wrong, which puts the "
        f"error at {percent(summary.error)}. With {100 * summary.confidence:g}% confidence, "
        f"however often you look, the error over all batches lies between {percent(low)} and "
        f"{percent(high)}."
    )
    if not summary.spot_checks:
        figures = "No spot check has been answered."
    if summary.status == HOLDS:
        return [f"The promise holds: at most {limit} of accepted answers are wrong.", figures]
    stretch = summary.worst_stretch and _about_stretch(summary.worst_stretch, summary.batches)
    if summary.status == BROKEN:
        return [f"The promise of at most {limit} errors is broken: {stretch}.", figures]
    needed = "The error is so near the limit that no number of checks is likely to settle it."
    if summary.checks_needed is not None:
        needed = f"About {summary.checks_needed:,} more checks like these would settle it."
    elif summary.unchecked:
        needed = (
            f"{summary.unchecked:,} accepted images are of batches without an answered spot check. "
            "Have some of them checked, or leave those batches out."
        )
    doubt = f" It is in doubt: {stretch}." if stretch else ""
    return [f"It is unknown whether the promise of at most {limit} holds.{doubt}", figures, needed]


def _about_stretch(stretch: Stretch, batches: list[BatchFigures]) -> str:
    ends = np.cumsum([batch.spot_checks for batch in batches])
    first = batches[int(np.searchsorted(ends, stretch.start, "right"))]
    return f"from {first.batch} on, {stretch.errors:,} of {stretch.checks:,} checks were wrong"


def _about_drift(batches: list[BatchFigures]) -> list[str]:
    drifted = [batch for batch in batches if batch.drift]
    if not drifted:
        return []
    return [
        f"The images had drifted in {len(drifted):,} of the batches, last in {drifted[-1].batch}: "
        f"{series(drifted[-1].changes[:3])}."
    ]


def monitor_cautions(summary: MonitorSummary) -> list[str]:
    drawn = summary.spot_checks + summary.unanswered
    if not drawn:
        return [
            "These decisions hold no spot checks, and images that people chose to label are no "
            "fair sample. Run triage with --report, and without --spot-check 0."
        ]
    if not summary.unanswered:
        return []
    at_worst = (summary.errors + summary.unanswered) / drawn
    return [
        f"{summary.unanswered:,} of {drawn:,} spot checks are unanswered. If the hard ones were "
        f"left, the error is higher, up to {percent(at_worst)}."
    ]


def _table(batches: list[BatchFigures]) -> Table:
    return Table(
        "Only spot checks count towards the error.",
        ["batch", "images", "accepted", "checked", "wrong", "unanswered", "drift"],
        [
            [
                batch.batch,
                f"{batch.images:,}",
                percent(batch.coverage),
                *map(str, (batch.spot_checks, batch.errors, batch.unanswered)),
                "not tested" if batch.drift is None else ", ".join(batch.changes[:2]),
            ]
            for batch in batches
        ],
    )


def _error_figure(summary: MonitorSummary) -> "Figure":
    figure, (plot,) = canvas(("batch", "error among accepted images"))
    places = np.arange(1, len(summary.batches) + 1)
    errors = [b.errors / b.spot_checks if b.spot_checks else np.nan for b in summary.batches]
    low, high = np.transpose([batch.interval for batch in summary.batches])
    plot.bar(places, high - low, 1, low, color=COLOURS[5], alpha=0.3, label="all checks so far")
    plot.plot(places, errors, "o", color=COLOURS[0], label="this batch", clip_on=False)
    plot.axhline(summary.max_error, color="black", lw=1, label="the limit")
    plot.set_ylim(0, min(1.1 * np.nanmax([*errors, 3 * summary.max_error]), 1))
    plot.locator_params("x", integer=True)
    legend(figure, plot)
    return figure


def _coverage_figure(summary: MonitorSummary) -> "Figure":
    figure, (plot,) = canvas(("batch", "share accepted"))
    places = np.arange(1, len(summary.batches) + 1)
    coverage = np.array([batch.coverage for batch in summary.batches], float)
    drifted = np.array([bool(batch.drift) for batch in summary.batches])
    plot.plot(places, coverage, "o-", color=COLOURS[0], label="this batch")
    plot.plot(places[drifted], coverage[drifted], "X", color=COLOURS[1], ms=11, label="drift")
    plot.axhline(summary.calibrated_coverage, color=GREY, ls="--", label="in calibration")
    plot.set_ylim(-0.03, 1.03)
    plot.locator_params("x", integer=True)
    legend(figure, plot)
    return figure
