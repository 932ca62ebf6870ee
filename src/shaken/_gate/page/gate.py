"""A gate's page, with its figures."""

from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from shaken._gate.certificate import CalibrationSet
from shaken._gate.cut_figures import ClassMisses, Limit
from shaken._gate.page.findings import decision, findings, gate_cautions, steps
from shaken._gate.records import GateSummary
from shaken._gate.summary import EntropyMap, GateFigures, RatedScore
from shaken._report.canvas import COLOURS, GREY, canvas, in_percent, legend, literal, named_ticks
from shaken._report.page import (
    BAD,
    DOUBTFUL,
    GOOD,
    Badge,
    Gallery,
    KeyFigure,
    Page,
    Part,
    Plot,
    Section,
    Table,
    Tile,
)
from shaken._report.words import number, percent, skipped
from shaken.stats.selective import Reliability, tally

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_CLASSES = 25
_CLASSES_IN_A_TERMINAL = 12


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


class Example(NamedTuple):
    image: str
    prediction: str | None
    p_correct: float | None
    label: str | None


class GatePictures(NamedTuple):
    mistakes: list[Example]  # that were accepted, the surest first
    queue: list[Example]
    pictures: dict[str, bytes]


def gate_page(summary: GateSummary, tested: CalibrationSet, examples: GatePictures) -> Page:
    """`tested` holds each certifying image once."""
    candidates = sorted(summary.candidates, key=lambda candidate: candidate.aurc)
    classes = sorted(
        summary.classes,
        key=lambda row: (row.max_miss is None, -(row.miss_rate or 0), not row.images),
    )
    notable = [c for at, c in enumerate(candidates) if at < 3 or c.free or c.score == summary.score]
    reliability = summary.reliability
    chances: list[Part] = [
        Plot(
            "reliability",
            f"On the diagonal, p_correct means what it says. On the certifying images, ECE is "
            f"{number(reliability.ece)} and the Brier score {number(reliability.brier)}.",
            partial(reliability_diagram, reliability),
        )
    ]
    if summary.entropy_map:
        note = f"The accuracy to expect at each entropy, for {summary.entropy_map.score}."
        chances.append(Plot("entropy map", note, partial(entropy_map, summary.entropy_map)))
    sections = [
        *_galleries(summary, examples),
        *_other_limits(summary),
        Section(
            "Misses for each true class",
            [
                Plot(
                    "coverage per class",
                    "The share of each class that is accepted, rightly or wrongly; the rest is "
                    "reviewed.",
                    partial(class_coverage, [row for row in classes if row.images][:MOST_CLASSES]),
                ),
                _misses(classes, summary),
            ],
        ),
        Section(
            "Which score finds the errors",
            [
                Plot(
                    "risk-coverage",
                    f"How the scores ranked {'the fitting' if summary.fitted else 'all'} images, "
                    "with all their passes and no screen. So these are not the gate's own figures. "
                    "Lower is better; AURC is in brackets, and grey lines are other candidates.",
                    partial(risk_coverage_curves, summary),
                ),
                _scores(candidates, summary),
            ],
        ),
        Section("Can its stated chances be believed?", chances),
    ]
    margin = "No threshold lies clearly enough below the limit."
    if summary.certified:
        margin = "The threshold keeps below the limit by a margin for chance."
    note = f"The certifying images, from the surest answer on. {margin}"
    cut = Plot("the cut", note, partial(the_cut, summary, tested))
    return Page(
        f"Gate for {summary.model}",
        _about_images(summary),
        findings(summary, classes),
        [
            *_limits_table(summary),
            _scores(notable, summary),
            _misses(classes[:_CLASSES_IN_A_TERMINAL], summary),
        ],
        sections,
        gate_cautions(summary) + skipped(summary.unreadable),
        decision=decision(summary),
        key=_nearby_limits(summary),
        steps=steps(summary),
        badge=_badge(summary),
        figures=_key_figures(summary),
        lead=[cut],
    )


def _badge(summary: GateSummary) -> Badge:
    if summary.learnt is not None and summary.learnt.keep_old:
        return Badge("Keep the old gate", DOUBTFUL)
    return Badge("Certified", GOOD) if summary.certified else Badge("Not certified", BAD)


def _key_figures(summary: GateSummary) -> list[KeyFigure]:
    found = [
        KeyFigure(percent(summary.coverage), "of the answers are accepted"),
        KeyFigure(percent(summary.max_error), "is the limit on errors among those"),
    ]
    if summary.error is not None:
        found.append(KeyFigure(percent(summary.error), "of them were wrong here"))
    elif summary.lowest_certifiable_error:
        found.append(KeyFigure(percent(summary.lowest_certifiable_error), "could be certified"))
    return [*found, KeyFigure(percent(1 - summary.accuracy), "of all answers were wrong")]


def _nearby_limits(summary: GateSummary) -> Table | None:
    if not summary.limits:
        return None
    own = [limit.max_error for limit in summary.limits].index(summary.max_error)
    working = [at for at, limit in enumerate(summary.limits) if limit.coverage]
    near = [at for at in working if at >= own - 2][:5]
    rows = [
        [f"{100 * limit.max_error:g}%{' (this gate)' * (at == own)}", percent(limit.coverage)]
        for at, limit in enumerate(summary.limits)
        if at == own or at in near
    ]
    return Table("", ["limit on the error", "accepted"], rows)


def _about_images(summary: GateSummary) -> str:
    text = f"{summary.certifying_images:,} images of {summary.data}"
    text += ", one of each group," * summary.grouped + " test the threshold"
    if summary.fitting_images:
        role = "fit the score" if summary.fitted else "choose the views"
        text += f", and {summary.fitting_images:,} others {role}"
    return f"{text}; copies: {summary.duplicates:,}" if summary.duplicates else text


def _limits_table(summary: GateSummary) -> list[Table]:
    """From the last limit that accepts nothing to the first that accepts all."""
    shown: list[Limit] = []
    for limit in summary.limits:
        shown = [*shown, limit] if limit.coverage else [limit]
        if limit.coverage == 1:
            break
    if not shown:
        return []
    header = ["limit on the error", *(f"{100 * limit.max_error:g}%" for limit in shown)]
    row = ["accepted", *(percent(limit.coverage) for limit in shown)]
    return [Table("shaken recalibrate makes any of these gates in seconds.", header, [row])]


def _other_limits(summary: GateSummary) -> list[Section]:
    if not summary.limits:
        return []
    note = "The share of the images that a gate certified at each limit would accept."
    plot = Plot("coverage against the limit", note, partial(coverage_by_limit, summary))
    return [Section("Other limits", [plot, *_limits_table(summary)])]


def _scores(candidates: list[RatedScore], summary: GateSummary) -> Table:
    def remark(row: RatedScore) -> str:
        if row.score == summary.score:
            return "free, chosen" if row.free else "chosen"
        return "free" if row.free else ""

    return Table(
        f"Cross-validated on {'the fitting' if summary.fitted else 'all'} images, with all draws. "
        "A free score takes one pass.",
        ["score", "AURC", "AUGRC", "AUROC", ""],
        [
            [
                row.score,
                *(number(getattr(row, key), 4) for key in ("aurc", "augrc", "auroc")),
                remark(row),
            ]
            for row in candidates
        ],
    )


def _misses(classes: list[ClassMisses], summary: GateSummary) -> Table:
    return Table(
        "A miss is an image of the class that is accepted as another. Each bound holds alone with "
        f"{summary.confidence:.0%} confidence; only a limit is certified with the gate.",
        ["true class", "images", "accepted", "misses", "rate", "bound", "limit"],
        [
            [
                row.name,
                str(row.images),
                percent(row.coverage),
                str(row.misses),
                *(percent(getattr(row, key)) for key in ("miss_rate", "miss_bound", "max_miss")),
            ]
            for row in classes
        ],
    )


def _galleries(summary: GateSummary, examples: GatePictures) -> list[Section]:
    def tile(row: Example) -> Tile:
        lines = ["No valid answer."]
        if row.prediction:
            lines = [f"Answered “{row.prediction}”, {percent(row.p_correct)} sure."]
        if row.label is not None:
            lines.append(f"Labelled “{row.label}”.")
        return Tile(examples.pictures.get(row.image), row.image, lines)

    wrong = round(summary.accepted * (summary.error or 0))
    about_mistakes = (
        f"{wrong:,} of the {summary.accepted:,} accepted answers were wrong. The surest come "
        "first. Some of the labels may be at fault instead."
    )
    if any(row.image not in examples.pictures for row in examples.mistakes):
        about_mistakes += " This gate kept no pictures of them; calibrate again to see them."
    shown = [
        ("Wrong answers that were accepted", about_mistakes, examples.mistakes),
        ("The review queue", "The least trusted answers.", examples.queue),
    ]
    return [
        Section(title, [Gallery(note, [("", list(map(tile, rows)))])])
        for title, note, rows in shown
        if rows
    ]
