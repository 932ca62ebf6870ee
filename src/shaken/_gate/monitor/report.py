"""The page that says whether a gate's promise still holds."""

from functools import partial
from pathlib import PurePath
from typing import TYPE_CHECKING

import numpy as np

from shaken._gate.monitor.promise import (
    BROKEN,
    HOLDS,
    BatchFigures,
    MissStatus,
    MonitorSummary,
    Stretch,
)
from shaken._report.canvas import COLOURS, canvas, legend, named_ticks
from shaken._report.page import (
    BAD,
    DOUBTFUL,
    GOOD,
    Badge,
    KeyFigure,
    Page,
    Plot,
    Section,
    Step,
    Table,
)
from shaken._report.words import percent, series

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_GO_ON = Step("have the spot checks of more images reviewed, and run this again")
_AFTER_DRIFT = Step("fix the cause of the drift, and check the next batch")
_BADGES = {HOLDS: Badge("Holds", GOOD), BROKEN: Badge("Broken", BAD)}
_STEPS = {
    HOLDS: Step("go on with the spot checks, and run this again after each batch"),
    BROKEN: Step(
        "review everything, and fix the cause or learn from the reviews",
        "shaken learn GATE DECISIONS.csv --labels REVIEWED.csv --out new-gate",
    ),
}


def monitor_page(summary: MonitorSummary) -> Page:
    batches = summary.batches
    note = (
        "The error among each batch's spot checks, and the interval over all batches so far, "
        "which holds however often you look."
    )
    key, unit = _key_batches(summary), "groups" if summary.per_group else "images"
    return Page(
        "Monitor",
        f"{sum(batch.images for batch in batches):,} {unit} in "
        + ("one batch" if len(batches) == 1 else f"{len(batches):,} batches"),
        sections=[Section("All batches", [_table(batches)])] if key != batches else [],
        cautions=summary.warnings,
        decision=_verdict(summary),
        badge=_BADGES.get(summary.status, Badge("Unknown", DOUBTFUL)),
        figures=_key_figures(summary),
        lead=[Plot("error", note, partial(_error_figure, summary))] if summary.max_error else [],
        key=_table(key),
        steps=[_STEPS.get(summary.status, _AFTER_DRIFT if summary.drifted_unchecked else _GO_ON)],
    )


def _key_figures(summary: MonitorSummary) -> list[KeyFigure]:
    sure, found = f"with {100 * summary.confidence:g}% confidence", []
    if summary.max_error is not None:
        found += [
            KeyFigure(percent(summary.error), "of the accepted answers are wrong"),
            KeyFigure(percent(summary.interval[1]), f"at most, {sure}"),
            KeyFigure(percent(summary.max_error), "is the limit"),
        ]
    for miss in summary.misses[:2]:
        meaning = (
            f"of {miss.label!r} are missed at most, where the limit is {percent(miss.max_miss)}"
        )
        found.append(KeyFigure(percent(miss.interval[1]), meaning))
    return [*found, KeyFigure(f"{summary.spot_checks:,}", "spot checks were answered")]


def _key_batches(summary: MonitorSummary) -> list[BatchFigures]:
    """Those of which the verdict speaks."""
    stretch = summary.worst_stretch
    return [summary.batches[at] for at in stretch.batches] if stretch else summary.batches[-3:]


def _verdict(summary: MonitorSummary) -> list[str]:
    limit, (low, high) = percent(summary.max_error), summary.interval
    figures = (
        f"Over all batches, {summary.errors:,} of {summary.spot_checks:,} spot checks were wrong. "
        f"That puts the error at {percent(summary.error)}, and with "
        f"{100 * summary.confidence:g}% confidence between {percent(low)} and {percent(high)}."
    )
    if summary.max_error is None:
        figures = f"{summary.spot_checks:,} spot checks were answered."
    if not summary.spot_checks:
        figures = "No spot check has been answered."
    misses = [_about_misses(miss) for miss in summary.misses]
    misses += [
        f"Of the {kind} answers, {own.errors:,} of {own.spot_checks:,} checks were wrong, so at "
        f"most {percent(own.interval[1])} are."
        for kind, own in summary.ranks.items()
    ]
    promised = "about missed classes" if summary.max_error is None else f"of at most {limit}"
    if summary.status == HOLDS:
        how = f": at most {limit} of the accepted answers were wrong" * bool(summary.max_error)
        return [f"The promise holds{how}.", figures, *misses]
    stretch = summary.worst_stretch and _about_stretch(summary.worst_stretch, summary.batches)
    if summary.status == BROKEN:
        broken = [_about_misses(miss) for miss in summary.misses if miss.status == BROKEN]
        if broken:
            return ["The promise about missed classes is broken.", *broken, figures]
        return [f"The promise of at most {limit} errors is broken: {stretch}.", figures, *misses]
    doubt = f" It is in doubt: {stretch}." if stretch else ""
    unknown = f"It is unknown whether the promise {promised} holds.{doubt}"
    return [unknown, figures, *misses, _what_would_settle_it(summary)]


def _what_would_settle_it(summary: MonitorSummary) -> str:
    if summary.drifted_unchecked:
        return (
            f"The images of {summary.drifted_unchecked[-1]} had drifted, and it has no answered "
            "spot check."
        )
    if summary.unanswered:
        names = _named([batch.batch for batch in summary.batches if batch.unanswered])
        return f"{summary.unanswered:,} spot checks of {names} are unanswered, and could be errors."
    if not any(batch.coverage for batch in summary.batches):
        return "The gate has accepted nothing."
    highest = max(each.interval[1] for each in (summary, *summary.ranks.values()))
    if summary.max_error is None:
        return "The misses need more checks. Only the images of those classes tell anything."
    if highest <= summary.max_error and not summary.worst_stretch:
        return "The error is within its limit, but the misses need more checks."
    accepted = sum(batch.images * (batch.coverage or 0) for batch in summary.batches)
    if summary.unchecked > summary.max_error * accepted:
        names = _named([b.batch for b in summary.batches if b.coverage and not b.spot_checks])
        return (
            f"{summary.unchecked:,} accepted images of {names} have no answered spot check. "
            "Have some of them checked, or leave those batches out."
        )
    if summary.checks_needed is not None:
        roughly = int(float(f"{summary.checks_needed:.2g}"))
        return f"About {roughly:,} more checks like these would settle it."
    return "The error is so near the limit that no number of checks is likely to settle it."


def _about_misses(miss: MissStatus) -> str:
    low, high = map(percent, miss.interval)
    return (
        f"Between {low} and {high} of the class {miss.label!r} were accepted as another class, "
        f"where the limit is {percent(miss.max_miss)}. The spot checks found {miss.missed:,}."
    )


def _about_stretch(stretch: Stretch, batches: list[BatchFigures]) -> str:
    names = [batches[at].batch for at in stretch.batches]
    where = f"from {names[0]} to {names[-1]} taken together"
    if stretch.each_alone or len(names) == 1:
        where = f"in {_named(names)}"
    return f"{where}, {stretch.errors:,} of {stretch.checks:,} checks were wrong"


def _named(batches: list[str]) -> str:
    return series(batches if len(batches) < 4 else [*batches[:2], f"{len(batches) - 2} more"])


def monitor_cautions(summary: MonitorSummary) -> list[str]:
    drawn = summary.spot_checks + summary.unanswered
    if not drawn and summary.unchecked:
        return [
            "These decisions hold no spot checks, and images that people chose to label are no "
            "fair sample. Run triage with --report, or let a service decide more images."
            " Neither may have --spot-check 0."
        ]
    if not summary.unanswered:
        return []
    at_worst = (summary.errors + summary.unanswered) / drawn
    return [
        f"{summary.unanswered:,} of {drawn:,} spot checks are unanswered. If all of those are "
        f"wrong, {percent(at_worst)} of the checks are."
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
    figure, (plot,) = canvas(("", "error among accepted images"))
    places = np.arange(len(summary.batches))
    errors = [b.errors / b.spot_checks if b.spot_checks else np.nan for b in summary.batches]
    low, high = np.transpose([batch.interval for batch in summary.batches])
    plot.bar(places, high - low, 1, low, color=COLOURS[5], alpha=0.3, label="all checks so far")
    plot.plot(places, errors, "o", color=COLOURS[0], label="this batch", clip_on=False)
    limit = summary.max_error or 0
    plot.axhline(limit, color="black", lw=1, label="the limit")
    named_ticks(plot, [PurePath(batch.batch).name for batch in summary.batches])
    plot.set_ylim(0, min(1.05 * np.nanmax([*errors, *high, 2 * limit]), 1.02))
    legend(figure, plot)
    return figure
