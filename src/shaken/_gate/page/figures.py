"""A gate's figures."""

from typing import TYPE_CHECKING

import numpy as np

from shaken._gate.certificate import CalibrationSet
from shaken._gate.cut_figures import ClassMisses
from shaken._gate.summary import EntropyMap, GateFigures
from shaken._page.canvas import COLOURS, GREY, canvas, in_percent, legend, literal, named_ticks
from shaken._page.words import percent
from shaken.stats.selective import Reliability, tally

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_CLASSES = 25


def the_cut(summary: GateFigures, tested: CalibrationSet) -> "Figure":
    """From the very images and scores that the summary's figures are of."""
    figure, (plot,) = canvas(("share of the images that is accepted", "errors among them"))
    scores, wrong, right = tally(tested.log_odds, tested.wrong)
    accepted = (wrong + right)[np.isfinite(scores)]
    errors = wrong[np.isfinite(scores)] / accepted
    plot.plot(
        accepted / len(tested.wrong),
        errors,
        color=COLOURS[0],
        lw=2,
        label="all possible thresholds",
    )
    limit = f"the limit, {percent(summary.max_error)}"
    plot.axhline(summary.max_error, color="black", ls="--", lw=1, label=limit)
    if summary.error is not None:
        label = f"this gate: {percent(summary.coverage)} accepted, {percent(summary.error)} wrong"
        plot.axvspan(0, summary.coverage, color=COLOURS[2], alpha=0.1, lw=0)
        plot.plot(
            summary.coverage,
            summary.error,
            "D",
            color=COLOURS[1],
            ms=9,
            clip_on=False,
            zorder=5,
            label=label,
        )
    plot.set(xlim=(0, 1), ylim=(0, 1.15 * max(summary.max_error, *errors[len(errors) // 10 :], 0)))
    in_percent(plot.xaxis, plot.yaxis)
    legend(figure, plot)
    return figure


def risk_coverage_curves(summary: GateFigures) -> "Figure":
    figure, (plot,) = canvas(
        ("share accepted, in the trial of scores", "errors among them"), height=3.4
    )
    ranked = sorted(summary.candidates, key=lambda candidate: candidate.aurc)
    best_entropy = next((c.score for c in ranked if c.score.startswith("entropy")), None)
    named = [summary.score, "max-softmax", "max-logit-pnorm", best_entropy, ranked[0].score]
    named = list(dict.fromkeys(filter(None, named)))
    for candidate in ranked:
        curve, name = np.transpose(candidate.risk_coverage), candidate.score
        if name in named:
            at = named.index(name)
            label = f"{literal(name, 40)} ({candidate.aurc:.4f})"
            dashes = ("-", "--", "-.", ":", "-")[at]
            plot.plot(*curve, dashes, color=COLOURS[at], label=label, lw=2, zorder=9 - at)
        else:
            plot.plot(*curve, color=GREY, lw=0.5, alpha=0.4)
    plot.set(xlim=(0, 1), ylim=(0, None))
    in_percent(plot.xaxis, plot.yaxis)
    legend(figure, plot)
    return figure


def coverage_by_limit(summary: GateFigures) -> "Figure":
    figure, (plot,) = canvas(("limit on the error among accepted answers", "share accepted"))
    limits = [limit.max_error for limit in summary.limits]
    plot.plot(limits, [limit.coverage for limit in summary.limits], "o-", color=COLOURS[0])
    plot.plot(summary.max_error, summary.coverage, "D", color=COLOURS[1], ms=9, label="this gate")
    plot.set(xscale="log", ylim=(-0.03, 1.03))
    plot.set_xticks(limits, [f"{100 * limit:g}%" for limit in limits], fontsize=9)
    plot.minorticks_off()
    in_percent(plot.yaxis)
    legend(figure, plot)
    return figure


def reliability_diagram(reliability: Reliability) -> "Figure":
    figure, (plot, counts) = canvas(("p_correct", "share that is right"), ("p_correct", "images"))
    stated = [row.p_correct for row in reliability.bins]
    seen = [row.accuracy for row in reliability.bins]
    images = [row.images for row in reliability.bins]
    plot.plot([0, 1], [0, 1], "--", color=GREY)
    plot.plot(stated, seen, "o-", color=COLOURS[0])
    counts.bar(
        np.minimum(np.floor(np.multiply(stated, 10)), 9) / 10,
        images,
        0.095,
        align="edge",
        color=COLOURS[0],
    )
    counts.set_xlim(0, 1)
    in_percent(plot.xaxis, plot.yaxis, counts.xaxis)
    return figure


def entropy_map(fitted: EntropyMap) -> "Figure":
    figure, (plot,) = canvas(("entropy of the votes (nats)", "accuracy"))
    across, means = np.transpose([[w.entropy, w.accuracy] for w in fitted.windows])
    plot.plot(across, means, "x", color=COLOURS[1], markersize=9, mew=2, label="window means")
    plot.plot(*np.transpose(fitted.monotone), color=COLOURS[0], label="monotone fit")
    if line := fitted.regression:
        plot.plot(
            across,
            line.intercept + line.slope * across,
            "--",
            color=COLOURS[1],
            label="regression",
        )
    plot.set_ylim(0, 1.03)
    in_percent(plot.yaxis)
    legend(figure, plot)
    return figure


def class_coverage(classes: list[ClassMisses]) -> "Figure":
    figure, (plot,) = canvas(("", "share of the class's images"))
    missed = np.array([row.miss_rate for row in classes])
    places, covered = range(len(classes)), np.array([row.coverage for row in classes])
    plot.bar(places, covered - missed, bottom=missed, color=COLOURS[5], label="accepted and right")
    plot.bar(places, missed, color=COLOURS[1], hatch="//", label="accepted and wrong")
    named_ticks(plot, [row.name for row in classes])
    legend(figure, plot)
    return figure
