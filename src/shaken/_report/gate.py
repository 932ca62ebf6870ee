"""A gate's page."""

from functools import partial
from typing import NamedTuple

from shaken._report.gate_figures import (
    MOST_CLASSES,
    class_coverage,
    coverage_by_limit,
    entropy_map,
    reliability_diagram,
    risk_coverage_curves,
)
from shaken._report.page import Gallery, Page, Part, Plot, Section, Table, Tile
from shaken._report.words import number, percent, series, skipped
from shaken._stats.cut_figures import ClassMisses, Limit
from shaken._stats.gate_summary import RatedScore
from shaken._store.gate import GateSummary

_CLASSES_IN_A_TERMINAL = 12


class Queued(NamedTuple):
    """An image in the review queue."""

    image: str
    prediction: str | None
    p_correct: float | None
    label: str | None = None


def gate_page(summary: GateSummary, queue: list[Queued], pictures: dict[str, bytes]) -> Page:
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
                    "The error among accepted images as more are accepted; lower is better. Grey "
                    "lines are the other candidates.",
                    partial(risk_coverage_curves, summary),
                ),
                _scores(candidates, summary),
            ],
        ),
        Section("What p_correct is worth", chances),
        *_queue(queue, pictures),
    ]
    findings = [
        *_verdict(summary),
        _about_score(summary),
        *_about_answers(summary),
        *_about_screen(summary),
        *_about_classes(classes),
    ]
    if summary.certified:
        findings.append("Next: run `shaken triage` on new images.")
    return Page(
        f"Gate for {summary.model}",
        _about_images(summary),
        findings,
        [
            *_limits_table(summary),
            _scores(notable, summary),
            _misses(classes[:_CLASSES_IN_A_TERMINAL], summary),
        ],
        sections,
        gate_cautions(summary) + skipped(summary.unreadable),
    )


def _about_images(summary: GateSummary) -> str:
    text = f"{summary.certifying_images:,} images of {summary.data}"
    text += ", one of each group, test the cut" if summary.grouped else " test the cut"
    if summary.fitting_images:
        role = "fit the score" if summary.fitted else "choose the views"
        text += f", and {summary.fitting_images:,} others {role}"
    return f"{text}; {summary.duplicates:,} are copies" if summary.duplicates else text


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
        "Lower AURC and AUGRC and higher AUROC are better.",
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


def _verdict(summary: GateSummary) -> list[str]:
    misses = [
        f"at most {percent(rate)} of {name} is missed" for name, rate in summary.max_miss.items()
    ]
    promise = series(
        [f"at most {percent(summary.max_error)} of accepted answers are wrong", *misses]
    )
    if summary.certified:
        return [
            f"Certified: with {100 * summary.confidence:g}% confidence, {promise}, on images "
            "like these.",
            f"It accepts {percent(summary.coverage)} of the images, of which "
            f"{percent(summary.error)} were wrong here. Accepting all would make that "
            f"{percent(1 - (summary.accuracy or summary.clean_accuracy))}.",
        ]
    aside = ", leaving the misses aside" if misses else ""
    lowest, needed = summary.lowest_certifiable_error, summary.labels_needed
    return [
        f"Not certified: these images can't show that {promise}. The gate reviews everything.",
        f"The lowest error that they can certify is {percent(lowest)}{aside}."
        if lowest
        else "They can certify no error at all.",
        f"About {needed:,} labelled images would do, if they behave like these."
        if needed
        else "More labels like these would not help: even the surest answers are wrong too often, "
        "or a limited class has no images.",
    ]


def _about_score(summary: GateSummary) -> str:
    by_name = {candidate.score: candidate for candidate in summary.candidates}
    chosen, passes = by_name[summary.score], summary.passes_per_image
    if not chosen.free:
        views = f" ({', '.join(summary.views)})" if summary.views else ""
        return (
            f"The score is {summary.score}{views}, at {passes:.2f} passes an image. "
            f"Its AURC on the certifying images is {number(summary.aurc, 4)}, against "
            f"{number(summary.baseline_aurc, 4)} for max softmax."
        )
    tried = not all(candidate.free for candidate in by_name.values())
    why = " Shaking did not clearly earn its cost." if tried else ""
    return f"The score is {summary.score}, which takes one pass.{why}"


def _about_answers(summary: GateSummary) -> list[str]:
    found, best = [], summary.best_would_give
    if summary.answer == "best":
        found.append(
            f"Its answers are right on {percent(summary.accuracy)} of all images, and the model's "
            f"own on {percent(summary.clean_accuracy)}."
        )
    elif best is not None and best.coverage > summary.coverage:
        found.append(
            f"With --answer best it would accept about {percent(best.coverage)}, and be right on "
            f"{percent(best.accuracy)} of all images instead of {percent(summary.accuracy)}."
        )
    elif best is not None:
        found.append("With --answer best, the same passes would accept no more.")
    if sets := summary.sets:
        size = "" if sets.size is None else f", {sets.size:.2f} on average,"
        found.append(f"Its candidate classes{size} hold the true one for {percent(sets.level)}.")
    return found


def _about_screen(summary: GateSummary) -> list[str]:
    if summary.screened_layers is None:
        return []
    text = f"Its screen for foreign images turns away {percent(summary.turned_away)} of these."
    if not summary.screened_layers:
        text += " The model shows no layers, so it sees only brightness, contrast and the like."
    if tried := summary.foreign:
        text += (
            f" It accepted {tried.accepted:,} of {tried.images:,} unseen foreign examples, so at "
            f"most {percent(tried.bound)} of such images get through."
        )
    return [text]


def _about_classes(classes: list[ClassMisses]) -> list[str]:
    worst = max(classes, key=lambda row: row.miss_rate or 0)
    if not worst.misses:
        return []
    return [
        f"The class missed most is {worst.name}: {worst.misses} of {worst.images} images, "
        f"so its true rate may be up to {percent(worst.miss_bound)}.",
    ]


def gate_cautions(summary: GateSummary) -> list[str]:
    return _about_repeats(summary) + _hidden_misses(summary)


def _about_repeats(summary: GateSummary) -> list[str]:
    repeats = summary.repeats
    if repeats is None or abs(repeats.coverage_if_accidental - repeats.coverage_if_traffic) < 0.01:
        return []
    return [
        f"{repeats.images:,} certifying images are copies or related shots. If they are "
        f"accidental, {percent(repeats.coverage_if_accidental)} could be accepted; if traffic "
        f"repeats like this, {percent(repeats.coverage_if_traffic)}. The gate keeps its promise "
        "either way. Remove accidental ones, or look at why a picture repeats."
    ]


def _hidden_misses(summary: GateSummary) -> list[str]:
    hidden = [
        f"{row.name} ({row.misses} of {row.images})"
        for row in summary.classes
        if row.max_miss is None and row.misses >= 2 and (row.miss_rate or 0) > 3 * summary.max_error
    ]
    if not hidden:
        return []
    return [
        f"The total hides many misses of {series(hidden[:5])}. Limit them with --max-miss "
        "CLASS=RATE."
    ]


def _queue(queue: list[Queued], pictures: dict[str, bytes]) -> list[Section]:
    tiles = []
    for row in queue:
        lines = [f"{row.prediction}? {percent(row.p_correct)}" if row.prediction else "no answer"]
        if row.label is not None:
            lines.append(f"labelled {row.label}")
        tiles.append(Tile(pictures.get(row.image), row.image, lines))
    note = "The least trusted images, with the model's answer and the chance that it is right."
    return [Section("The review queue", [Gallery(note, [("", tiles)])])] if tiles else []
