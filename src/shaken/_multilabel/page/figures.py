"""The figures of "Knee or ROC"."""

from typing import TYPE_CHECKING

import numpy as np
from scipy.special import ndtr

from shaken._multilabel.rules import TRIVIAL_RULES
from shaken._multilabel.tuning import ThresholdSummary
from shaken._report.canvas import COLOURS, GREY, canvas, in_percent, legend, style
from shaken.stats.knee import TRUSTED_TOP_SCORE
from shaken.stats.roc import BestCurve, Curve

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_RANKS = 20
_MOST_DOTS = 5000


def rule_bars(summary: ThresholdSummary) -> "Figure":
    figure, (plot,) = canvas(("F1", ""))
    colours = [GREY if rule in TRIVIAL_RULES else COLOURS[0] for rule in summary.rules]
    bars = plot.barh(
        list(summary.rules), [each.f1 for each in summary.rules.values()], color=colours
    )
    plot.bar_label(bars, fmt="%.3f", padding=3)
    plot.set_xlim(0, 1.1)
    plot.invert_yaxis()
    return figure


def two_normals(roc: Curve, histograms: list[list[float]]) -> "Figure":
    figure, (plot,) = canvas(("score", "density"))
    across = np.linspace(0, 1, 400)
    for side, heights, colour, dashes in zip(
        ("present", "absent"), histograms, COLOURS, ("-", "--"), strict=False
    ):
        mean, deviation = getattr(roc, side)
        plot.stairs(
            heights, np.linspace(0, 1, len(heights) + 1), fill=True, color=colour, alpha=0.3
        )
        density = (
            np.exp(-(((across - mean) / max(deviation, 1e-9)) ** 2) / 2)
            / max(deviation, 1e-9)
            / (2 * np.pi) ** 0.5
        )
        plot.plot(
            across, density, dashes, color=colour, label=f"{side}: {mean:.3f} ± {deviation:.3f}"
        )
    if roc.score_threshold is not None:
        plot.axvline(roc.score_threshold, color="black", lw=1, label="the threshold at the knee")
    plot.set(xlim=(0, 1), ylim=(0, 1.3 * np.sort(np.ravel(histograms))[-3:].clip(2).min()))
    legend(figure, plot)
    return figure


def _roc_canvas() -> "tuple[Figure, Axes]":
    figure, (plot,) = canvas(("false positive rate", "true positive rate"), height=4.4)
    plot.plot([0, 1], [0, 1], ":", color=GREY)
    plot.set(aspect="equal", xlim=(0, 1), ylim=(0, 1.01))
    in_percent(plot.xaxis, plot.yaxis)
    return figure, plot


def _draw_curve(plot: "Axes", curve: Curve, label: str | None, bold: bool = True) -> None:
    normals = curve.absent, curve.present
    cuts = np.sort(
        np.concatenate([mean + deviation * np.linspace(-4, 4, 100) for mean, deviation in normals])
    )
    rates = [ndtr((mean - cuts) / max(deviation, 1e-12)) for mean, deviation in normals]
    if bold:
        plot.plot(*rates, color=COLOURS[0], lw=2, label=label)
    else:
        plot.plot(*rates, color=GREY, lw=0.5, alpha=0.6, label=label)


def roc_family(summary: ThresholdSummary) -> "Figure":
    figure, plot = _roc_canvas()
    for at, curve in enumerate(summary.roc_sweep):
        _draw_curve(plot, curve, None if at else "Method 2, each T", bold=False)
    _draw_curve(plot, summary.roc, f"Method 1 ({summary.roc.auc:.3f})")
    seen = summary.empirical_roc
    plot.plot(
        *np.transpose(seen.curve),
        "--",
        color=COLOURS[1],
        lw=2,
        label=f"empirical ({seen.auc:.3f})",
    )
    legend(figure, plot)
    return figure


def knee_of_best(best: BestCurve) -> "Figure":
    figure, plot = _roc_canvas()
    _draw_curve(plot, best, f"the best curve (Method {best.method})")
    assert best.knee is not None and best.foot is not None
    label = f"distance {best.distance:.3f}, so T = {best.paper_threshold:.3f}"
    plot.plot(*np.transpose([best.knee, best.foot]), "o--", color=COLOURS[1], label=label)
    plot.annotate(
        "knee ({:.3f}, {:.3f})".format(*best.knee),
        best.knee,
        (8, -3),
        textcoords="offset points",
    )
    legend(figure, plot)
    return figure


def sorted_scores(rows: list[list[float]], knees: list[int]) -> "Figure":
    figure, (plot,) = canvas(("index among the sorted scores", "score"))
    for at, (scores, knee) in enumerate(zip(rows, knees, strict=False)):
        first = max(len(scores) - _MOST_RANKS, 0)
        plot.plot(range(first, len(scores)), scores[first:], markersize=4, lw=1, **style(at))
        if knee >= first:
            plot.plot(
                knee, scores[knee], "o", markersize=13, fillstyle="none", color=style(at)["color"]
            )
    plot.locator_params("x", integer=True)
    return figure


def knee_against_top(tops: list[float], knees: list[int], classes: int) -> "Figure":
    figure, (plot,) = canvas(("top score", "knee index"))
    across, up = np.array(tops[:_MOST_DOTS]), np.array(knees[:_MOST_DOTS])
    jitter = np.random.default_rng(0).uniform(-0.2, 0.2, len(up))  # or they would hide each other
    plot.plot(across[up >= 0], (up + jitter)[up >= 0], ".", color=COLOURS[0], alpha=0.4)
    plot.axvline(TRUSTED_TOP_SCORE, color="black", lw=1)
    plot.set(xlim=(0, 1.01), ylim=(None, classes - 0.5))
    plot.locator_params("y", integer=True)
    return figure
