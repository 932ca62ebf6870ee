"""An audit's charts."""

from itertools import chain
from typing import TYPE_CHECKING

import numpy as np

from shaken._audit.records import ClassFigures, Fragility, SettingResult, setting_name
from shaken._audit.run import Run
from shaken._report.canvas import (
    COLOURS,
    MARKERS,
    canvas,
    in_percent,
    legend,
    literal,
    named_ticks,
    style,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_BARS = 25


def against_sigma(curves: dict[str, list[SettingResult]]) -> "Figure":
    every = list(chain.from_iterable(curves.values()))
    labelled = all(result.pi is not None for result in every)
    shown = {"pi": "PI (accuracy lost)", "psi": "PSI(1)"}
    if not labelled:
        shown = {"flips": "share of votes that flip", "entropy": "mean entropy"}
    figure, plots = canvas(*(("σ, the strength of the noise", label) for label in shown.values()))
    sigmas = [result.sigma for result in every]
    for plot, key in zip(plots, shown, strict=True):
        for at, (name, results) in enumerate(curves.items()):
            across = [result.sigma for result in results]
            if key == "psi":
                values = np.array([result.psi["1"] for result in results])
                bands = [result.intervals.psi["1"] for result in results]
            else:
                values = np.array([getattr(result, key) for result in results], float)
                bands = [getattr(result.intervals, key) for result in results]
            plot.plot(across, values, label=literal(name, 44), markersize=5, **style(at))
            if None not in bands:
                low, high = np.array(bands).T
                plot.fill_between(across, low, high, color=style(at)["color"], alpha=0.15, lw=0)
        if key in ("pi", "flips"):
            in_percent(plot.yaxis)
        if min(sigmas) > 0:
            plot.set_xscale("log")
            plot.xaxis.set_major_formatter("{x:g}")
            plot.xaxis.set_minor_formatter("{x:g}" if max(sigmas) < 4 * min(sigmas) else "")
    legend(figure, plots[0])
    return figure


def eac_graph(run: Run, setting: int) -> "Figure":
    """Images of a class that share a spot are one marker, whose area counts them."""
    result, images, classes = run.results[setting], run.per_image[setting], run.image_classes
    assert images.entropy is not None
    height = 1 - images.flips if images.accuracy is None else images.accuracy
    up = "share of votes for the clean answer" if images.accuracy is None else "accuracy"
    figure, (plot,) = canvas(("entropy of the votes (nats)", up), height=4.0)
    plot.set_title(f"EAC graph: {literal(setting_name(result), 48)}", loc="left", y=1)
    counts = run.class_sums()
    own = np.flatnonzero(counts)
    if is_crowded := len(own) > len(MARKERS):
        own = np.argsort(-counts, kind="stable")[: len(MARKERS) - 1]
    kinds = [(run.record.classes[at], classes == at) for at in own.tolist()]
    if is_crowded:
        kinds.append(("all other classes", ~np.isin(classes, own)))
    spots = np.round(images.entropy / 0.02).astype(int) * 101 + np.round(height * 100).astype(int)
    fullest = max(np.bincount(spots[members]).max() for _, members in kinds)
    width = max(float(images.entropy.max()), 0.5)
    for at, (name, members) in enumerate(kinds):
        found, which, sizes = np.unique(spots[members], return_inverse=True, return_counts=True)
        # The classes stand in a small ring around their spot, so that none hides another.
        turn = 2 * np.pi * at / len(kinds)
        dots = plot.scatter(
            found // 101 * 0.02 + 0.013 * width * np.cos(turn),
            found % 101 / 100 + 0.024 * np.sin(turn),
            s=9 + 110 * np.sqrt((sizes - 1) / max(fullest - 1, 8)),
            c=np.bincount(which, images.certainty[members]) / sizes,
            marker=MARKERS[at],
            vmin=0,
            vmax=1,
            cmap="viridis",
            edgecolors="#333",
            linewidths=0.25,
        )
        plot.plot([], [], MARKERS[at], color="#555", markersize=5, label=literal(name, 20))
    totals = np.bincount(spots)
    for spot in np.argsort(-totals)[:6]:
        if totals[spot] > 1:
            place = spot // 101 * 0.02 + 0.03 * width, spot % 101 / 100 + 0.025
            plot.text(*place, f"{totals[spot]:,}", fontsize=8)
    if result.windows:
        across, means = np.transpose([[w.entropy, w.accuracy] for w in result.windows])
        plot.plot(across, means, "x", color=COLOURS[1], markersize=9, mew=2, label="window means")
        if line := result.regression:
            fitted = line.intercept + line.slope * across
            plot.plot(across, fitted, "--", color=COLOURS[1], label="regression")
    plot.set(ylim=(-0.07, 1.09), xlim=(-0.05 * width, 1.08 * width))
    in_percent(plot.yaxis, figure.colorbar(dots, label="certainty", pad=0.01, aspect=30).ax.yaxis)
    legend(figure, plot)
    return figure


def weakest_first(result: SettingResult) -> list[ClassFigures]:
    return sorted(result.classes, key=lambda row: (row.accuracy or 0, -row.flips))


def eac_bars(result: SettingResult, class_count: int) -> "Figure":
    classes = result.classes
    if len(classes) > MOST_BARS:
        classes = weakest_first(result)[:MOST_BARS]
    figure, (plot,) = canvas(("", "mean over the class's images"), height=3.3)
    plot.set_title(f"EAC bars: {literal(setting_name(result), 48)}", loc="left", y=1)
    entropies = [None if r.entropy is None else r.entropy / np.log(class_count) for r in classes]
    bars: dict[str, list[float | None]] = {
        "accuracy": [row.accuracy for row in classes],
        "certainty": [row.certainty for row in classes],
        "entropy / ln(classes)": entropies,
    }
    for at, (label, values) in enumerate(bars.items()):
        if None not in values:
            places = np.arange(len(classes)) + 0.27 * (at - 1)
            plot.bar(places, np.array(values), 0.27, label=label, color=COLOURS[(0, 5, 1)[at]])
    named_ticks(plot, [row.name for row in classes])
    legend(figure, plot)
    return figure


def fragility_bars(blocks: list[Fragility]) -> "Figure":
    blocks = blocks[:MOST_BARS]
    figure, (plot,) = canvas(("share of votes that flip", ""), height=1 + 0.24 * len(blocks))
    plot.barh(range(len(blocks)), [block.flips for block in blocks], color=COLOURS[0])
    plot.set_yticks(
        range(len(blocks)), [literal(str(block.layers), 44) for block in blocks], fontsize=9
    )
    plot.invert_yaxis()
    in_percent(plot.xaxis)
    return figure
