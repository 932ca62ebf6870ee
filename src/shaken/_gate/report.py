"""A gate's report. No torch."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow.compute as pc
from scipy.special import expit

from shaken._arrays import Array
from shaken._data.classes import NO_LABEL
from shaken._errors import ShakenError, as_written, warn
from shaken._gate import verdict
from shaken._gate.certificate import NO_LIMIT
from shaken._gate.figures import GateFigures, RankFigures, figures_of
from shaken._gate.records import EntropyMap, GateFacts
from shaken._gate.stored import StoredGate
from shaken._report.canvas import COLOURS, GREY, canvas, in_percent, legend, literal
from shaken._report.page import Gallery, KeyFigure, Page, Part, Plot, Section, Table, Tile
from shaken._report.result import report_of
from shaken._report.words import number, percent, quoted, skipped
from shaken._store.contents import REPORT, pictures_beside, pictures_bytes
from shaken._store.files import write_bytes, writing
from shaken._store.model import StoredPath
from shaken._store.output import write_report
from shaken.stats.selective import Reliability, tally

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MISTAKES, _LEAST_TRUSTED, _ORDINARY = 24, 12, 6


def publish(gate: StoredGate, claimed: Path | None) -> None:
    """Warn of a new gate's weak spots, and write it if a folder was claimed for it."""
    figures = figures_of(gate)
    for caution in verdict.cautions(gate, figures):
        warn(caution)
    if claimed is not None:
        write_gate(claimed, gate, figures, pictures_beside(claimed))


def write_gate(claimed: Path, gate: StoredGate, figures: GateFigures, beside: Path) -> None:
    """Its folder gets no picture. Those go `beside` it, with the report that shows them."""
    bare = replace(gate, pictures={}).with_record(thumbnails=None)
    drawings: dict[str, str] = {}
    if gate.pictures:
        path = beside / f"thumbnails-{gate.record.key[:12]}.parquet"
        try:
            with writing(beside):
                beside.mkdir(exist_ok=True)
            write_bytes(path, pictures_bytes(gate.pictures))
            write_report(beside / REPORT, report_of(claimed, gate_page(gate, figures), drawings))
            bare = bare.with_record(thumbnails=StoredPath(str(path.absolute())))
        except ShakenError as error:  # the gate needs none of this, and may have taken hours
            warn(f"The gate's report and review page get no pictures. {as_written(error)}")
    bare.write(claimed, report_of(claimed, gate_page(bare, figures), drawings))


def shown_rows(gate: StoredGate) -> tuple[Array, Array, Array]:
    """Of its table: the surest mistakes, the least trusted answers, and some ordinary images.

    They don't depend on the threshold, so a gate keeps the pictures that any other would show.
    """
    rows, tested = np.flatnonzero(pc.equal(gate.table["part"], "certifying")), gate.tested
    surest_first = np.argsort(-tested.log_odds, kind="stable")
    mistakes = surest_first[(tested.wrong & (tested.labels != NO_LABEL))[surest_first]]
    least_trusted = np.argsort(np.asarray(gate.table["log_odds"])[rows], kind="stable")
    usual = rows[np.isfinite(tested.log_odds) & ~tested.wrong]
    ordinary = usual[:: len(usual) // _ORDINARY + 1]
    return rows[mistakes[:_MISTAKES]], rows[least_trusted[:_LEAST_TRUSTED]], ordinary


def gate_page(gate: StoredGate, figures: GateFigures) -> Page:
    facts, margin = gate.facts, "No threshold lies clearly enough below the limit."
    if figures.certified:
        margin = "The threshold keeps below the limit by a margin for chance."
    note = f"The certifying images, from the surest answer on. {margin}"
    return Page(
        f"Gate for {facts.model}",
        _about_images(gate, figures),
        badge=verdict.badge(gate),
        decision=verdict.decision(gate, figures),
        figures=_key_figures(gate, figures),
        lead=[Plot("threshold", note, partial(_threshold_figure, gate, figures))],
        steps=[verdict.step(gate)],
        cautions=verdict.cautions(gate, figures)
        + verdict.unchecked(gate)
        + skipped(facts.unreadable),
        key=_limits(gate),
        sections=[
            *rank_sections(figures.ranks),
            Section("Each class", [_classes(gate, figures)]),
            *_galleries(gate, figures),
            Section("How it decides", [_procedure(gate, figures), *_scores(facts)]),
            Section("Can its stated chances be believed?", _chances(facts, figures.reliability)),
        ],
        preprocessing=None if gate.preprocessing is None else str(gate.preprocessing),
    )


def _about_images(gate: StoredGate, figures: GateFigures) -> str:
    facts, unit = gate.facts, "groups" if gate.per_group else "images"
    text = f"{figures.certifying_images:,} {unit} of {facts.data}"
    text += ", one of each group," * (facts.groups is not None and not gate.per_group)
    text += " test the threshold"
    if figures.fitting_images:
        role = "fit the score" if facts.fitted else "choose the views"
        role = role if facts.fitted or facts.passes_per_image > 1 else "were set aside for trials"
        text += f", and {figures.fitting_images:,} other images {role}"
    return f"{text}; copies: {figures.duplicates:,}" if figures.duplicates else text


def _key_figures(gate: StoredGate, figures: GateFigures) -> list[KeyFigure]:
    threshold = gate.facts.threshold
    found = [] if threshold is None else [KeyFigure(f"{threshold:.15g}", "is the threshold")]
    unit = "groups" if gate.per_group else "answers"
    found.append(KeyFigure(percent(figures.coverage), f"of the {unit} are accepted"))
    if (limit := gate.promise.error_limit) is not None:
        found.append(KeyFigure(percent(limit), "is the limit on errors among those"))
    if figures.error is not None:
        found.append(KeyFigure(percent(figures.error), "of them were wrong here"))
    elif gate.facts.lowest_certifiable_error:
        found.append(KeyFigure(percent(gate.facts.lowest_certifiable_error), "could be certified"))
    for row in [row for row in figures.classes if row.max_miss is not None][:2]:
        meaning = f"of {quoted(row.name)} were missed, with a limit of {percent(row.max_miss)}"
        found.append(KeyFigure(f"{row.misses} of {row.images}", meaning))
    # One slip among a class's few images says little.
    repeated = [row for row in figures.classes if row.misses > 1]
    worst = max(repeated, key=lambda row: row.error or 0, default=None)
    if worst and not gate.promise.max_miss:
        meaning = f"accepted images of {quoted(worst.name)} were wrong, the most of any class"
        found.append(KeyFigure(f"{worst.misses} of {worst.accepted}", meaning))
    return found


def _limits(gate: StoredGate) -> Table | None:
    """Its own limit, and the others from the first that accepts any to the first that takes all."""
    own, rows, coverage = gate.identity.max_error, [], 0.0
    for limit in gate.facts.limits:
        if (is_own := limit.max_error == own) or (limit.coverage and coverage < 1):
            asked = "none" if limit.max_error == NO_LIMIT else f"{100 * limit.max_error:g}%"
            rows.append([asked + " (this gate)" * is_own, percent(limit.coverage)])
        coverage = limit.coverage
    note = "shaken recalibrate makes any of these gates in seconds."
    return Table(note, ["limit on the error", "accepted"], rows) if rows else None


def rank_sections(ranks: Sequence[RankFigures]) -> list[Section]:
    rows = [
        [row.rank, f"{row.accepted:,}", percent(row.coverage), percent(row.error)] for row in ranks
    ]
    note = "The limit holds for the first row alone, and for the others together."
    table = Table(note, ["rank", "answers", "share of all", "wrong"], rows)
    return [Section("Each rank", [table])] if len(ranks) > 1 else []


def _classes(gate: StoredGate, figures: GateFigures) -> Table:
    ranked = sorted(
        figures.classes,
        key=lambda row: (row.max_miss is None, row.misses < 2, -(row.error or 0), not row.images),
    )
    return Table(
        "By true class. A miss is an image that is accepted as another class. Each bound on the "
        f"miss rate holds alone with {gate.identity.confidence:.0%} confidence; only a limit is "
        "certified with the gate.",
        [
            "class",
            "images",
            "accepted",
            "misses",
            "error if accepted",
            "miss rate",
            "bound",
            "limit",
        ],
        [
            [
                row.name,
                *map(str, (row.images, row.accepted, row.misses)),
                *map(percent, (row.error, row.miss_rate, row.miss_bound, row.max_miss)),
            ]
            for row in ranked
        ],
    )


def _galleries(gate: StoredGate, figures: GateFigures) -> list[Section]:
    def tiles(rows: Array, accepted: bool) -> list[Tile]:
        found = []
        table = gate.table.take(rows)
        images = gate.labelled(table)
        answers, log_odds, is_accepted = gate.rule(*images.seen)
        is_shown = ~is_accepted
        if accepted:
            is_shown = is_accepted & ~gate.taxonomy.holds(answers, images.labels)
        for at, row in compress(enumerate(table.to_pylist()), is_shown):
            lines = ["No valid answer."]
            if row["prediction"]:
                sure = expit(log_odds[at]) if accepted else row["p_correct"]
                lines = [f"Answered {quoted(gate.names[answers[at]])}, {percent(sure)} sure."]
            lines += [] if row["label"] is None else [f"Labelled {quoted(row['label'])}."]
            found.append(Tile(gate.pictures.get(row["image"]), row["image"], lines))
        return found

    mistakes, least_trusted, _ = shown_rows(gate)
    about_mistakes = (
        f"{round(figures.accepted * (figures.error or 0)):,} of the {figures.accepted:,} accepted "
        "answers were wrong. The surest come first. Some of the labels may be at fault instead."
    )
    shown = [
        ("Wrong answers that were accepted", about_mistakes, tiles(mistakes, accepted=True)),
        ("The review queue", "The least trusted answers.", tiles(least_trusted, accepted=False)),
    ]
    where = ""
    if gate.record.thumbnails is not None and not gate.pictures:
        beside = Path(gate.record.thumbnails.path).parent.name
        where = f" The pictures are in {beside}/{REPORT}, since a gate's own folder holds none."
    return [
        Section(title, [Gallery(note + where, [("", own)])]) for title, note, own in shown if own
    ]


def _procedure(gate: StoredGate, figures: GateFigures) -> Table:
    facts = gate.facts
    rows = {
        "score": facts.score,
        "views": ", ".join(facts.views) or "none",
        "passes an image": number(facts.passes_per_image, 2),
        "AURC": f"{number(figures.aurc, 4)}; max softmax has {number(facts.baseline_aurc, 4)}",
        "accuracy": f"{percent(figures.accuracy)}; the model has {percent(facts.clean_accuracy)}",
    }
    if gate.per_group:
        rows["accuracy"] += " on one picture of each group"
    if gate.reads_tables:
        del rows["views"], rows["passes an image"]
    if best := facts.best_would_give:
        gain = f"about {percent(best.coverage)} accepted, accuracy {percent(best.accuracy)}"
        rows["with --answer best"] = gain
    if sets := facts.sets:
        size = f"{number(sets.size, 2)} an image, which hold the true one for {percent(sets.level)}"
        rows["candidate classes"] = size
    if figures.turned_away is not None:
        by = "" if facts.ood_layers else ", by image statistics alone"
        rows["turned away as foreign"] = percent(figures.turned_away) + by
    if tried := figures.foreign:
        through = f"{tried.accepted:,} of {tried.images:,}, so at most {percent(tried.bound)}"
        rows["unseen foreign examples accepted"] = through
    if facts.int8_would_pay:
        rows["with --dtype int8"] = "usually at least twice as fast on a CPU"
    if learnt := facts.learnt:
        rows["version"] = f"{learnt.version}, after {learnt.new_labels:,} new reviews"
        if learnt.refitted != "score" or facts.fitted:
            rows["refitted"] = f"the {learnt.refitted}, on {learnt.trained_on:,} reviewed images"
        rows["the old gate's accuracy"] = percent(learnt.old_accuracy)
    return Table("", ["this gate", ""], list(rows.items()))


def _scores(facts: GateFacts) -> list[Part]:
    note = (
        f"How the scores ranked {'the fitting' if facts.fitted else 'all'} images in "
        "cross-validation, with all their passes and no OOD detector. So these are not the gate's "
        "own figures. Lower is better, and grey lines are the other candidates."
    )
    rows = [
        [
            row.score + " (chosen)" * (row.score == facts.score),
            *(number(value, 4) for value in (row.aurc, row.augrc, row.auroc)),
            "one" if row.free else "several",
        ]
        for row in sorted(facts.candidates, key=lambda candidate: candidate.aurc)
    ]
    table = Table("", ["score", "AURC", "AUGRC", "AUROC", "passes"], rows)
    return [Plot("risk-coverage", note, partial(_risk_coverage_figure, facts)), table]


def _chances(facts: GateFacts, reliability: Reliability) -> list[Part]:
    note = (
        "On the diagonal, p_correct means what it says. On the certifying images, ECE is "
        f"{number(reliability.ece)} and the Brier score {number(reliability.brier)}."
    )
    plots: list[Part] = [Plot("reliability", note, partial(_reliability_figure, reliability))]
    if fitted := facts.entropy_map:
        note = f"The accuracy to expect at each entropy, for {fitted.score}."
        plots.append(Plot("entropy map", note, partial(_entropy_figure, fitted)))
    return plots


def _threshold_figure(gate: StoredGate, figures: GateFigures) -> "Figure":
    figure, (plot,) = canvas(("share of the images that is accepted", "errors among them"))
    scores, wrong, right = tally(gate.tested.log_odds, gate.tested.wrong)
    accepted, limit = (wrong + right)[np.isfinite(scores)], gate.promise.error_limit
    shares, errors = accepted / len(gate.tested.wrong), wrong[np.isfinite(scores)] / accepted
    plot.plot(shares, errors, color=COLOURS[0], lw=2, label="all possible thresholds")
    if limit is not None:
        plot.axhline(limit, color="black", ls="--", lw=1, label=f"the limit, {percent(limit)}")
    points = {"this gate": (figures.coverage, figures.error)}
    if gate.taxonomy:
        points["its classes alone"] = figures.ranks[0].coverage, figures.ranks[0].error
    for (name, (share, error)), marker in zip(points.items(), "Do", strict=False):
        if error is not None:
            label = f"{name}: {percent(share)} accepted, {percent(error)} wrong"
            plot.axvspan(0, share, color=COLOURS[2], alpha=0.1, lw=0)
            plot.plot(share, error, marker, c=COLOURS[1], ms=9, clip_on=False, label=label)
    highest = errors[len(errors) // 10 :].max(initial=max(limit or 0.01, figures.error or 0))
    plot.set(xlim=(0, 1), ylim=(0, 1.15 * highest))
    in_percent(plot.xaxis, plot.yaxis)
    legend(figure, plot)
    return figure


def _risk_coverage_figure(facts: GateFacts) -> "Figure":
    figure, (plot,) = canvas(("share accepted, in the trial of scores", "errors among them"))
    ranked = sorted(facts.candidates, key=lambda candidate: candidate.aurc)
    best_entropy = next((c.score for c in ranked if c.score.startswith("entropy")), None)
    named = [facts.score, "max-softmax", "max-logit-pnorm", best_entropy, ranked[0].score]
    named = list(dict.fromkeys(filter(None, named)))
    for candidate in ranked:
        curve, name = np.transpose(candidate.risk_coverage), candidate.score
        if name in named:
            at = named.index(name)
            dashes, label = ("-", "--", "-.", ":", "-")[at], literal(name, 40)
            plot.plot(*curve, dashes, color=COLOURS[at], label=label, lw=2, zorder=9 - at)
        else:
            plot.plot(*curve, color=GREY, lw=0.5, alpha=0.4)
    plot.set(xlim=(0, 1), ylim=(0, None))
    in_percent(plot.xaxis, plot.yaxis)
    legend(figure, plot)
    return figure


def _reliability_figure(reliability: Reliability) -> "Figure":
    figure, (plot, counts) = canvas(("p_correct", "share that is right"), ("p_correct", "images"))
    stated, seen, images = np.transpose(
        [(b.p_correct, b.accuracy, b.images) for b in reliability.bins]
    )
    plot.plot([0, 1], [0, 1], "--", color=GREY)
    plot.plot(stated, seen, "o-", color=COLOURS[0])
    counts.bar(
        np.floor(10 * stated).clip(max=9) / 10, images, 0.095, align="edge", color=COLOURS[0]
    )
    counts.set_xlim(0, 1)
    in_percent(plot.xaxis, plot.yaxis, counts.xaxis)
    return figure


def _entropy_figure(fitted: EntropyMap) -> "Figure":
    figure, (plot,) = canvas(("entropy of the votes (nats)", "accuracy"))
    across, means = np.transpose([[w.entropy, w.accuracy] for w in fitted.windows])
    plot.plot(across, means, "x", color=COLOURS[1], markersize=9, mew=2, label="window means")
    plot.plot(*np.transpose(fitted.monotone), color=COLOURS[0], label="monotone fit")
    if line := fitted.regression:
        heights = line.intercept + line.slope * across
        plot.plot(across, heights, "--", color=COLOURS[1], label="regression")
    plot.set_ylim(0, 1.03)
    in_percent(plot.yaxis)
    legend(figure, plot)
    return figure
