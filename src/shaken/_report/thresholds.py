"""The pages of thresholds and of label sets."""

from collections.abc import Mapping
from functools import partial

import pyarrow as pa

from shaken._report.page import Gallery, Page, Part, Plot, Section, Table, Tile
from shaken._report.threshold_figures import (
    knee_against_top,
    knee_of_best,
    roc_family,
    sorted_scores,
    two_normals,
)
from shaken._report.words import number, percent
from shaken._stats.sets import MaybeSetFigures, SetFigures
from shaken._stats.thresholds import ThresholdSummary
from shaken._store.labelling import LabelSummary, ThresholdsRecord

ROUGH = "Boxes are rough: each marks where its class was seen best, and is no outline."

_FIGURES = {
    "F1": "f1",
    "precision": "precision",
    "recall": "recall",
    "macro-F1": "macro_f1",
    "exact match": "exact_match",
}


def _rules_table(note: str, rules: Mapping[str, SetFigures | MaybeSetFigures]) -> Table:
    rows = [
        [rule, *(number(getattr(figures, key)) for key in _FIGURES.values())]
        for rule, figures in rules.items()
    ]
    return Table(note, ["rule", *_FIGURES], rows)


def label_page(summary: LabelSummary) -> Page:
    findings = [", ".join(f"{count:,} {status}" for status, count in summary.status.items()) + "."]
    tables = []
    if summary.f1 is not None and summary.baselines is not None:
        trivial = {name.replace("_", " "): figures for name, figures in summary.baselines.items()}
        tables = [
            _rules_table("Beside the trivial rules.", {str(summary.rule): summary, **trivial})
        ]
        best = max(trivial, key=lambda name: trivial[name].f1)
        verdict = "beats" if summary.f1 > trivial[best].f1 else "does not beat"
        findings.append(
            f"On {summary.labelled:,} labelled pictures its F1 {verdict} naming {best}."
        )
    findings += _about_unnamed(summary.unnamed_classes or {})
    sections = [Section("Against the truth", tables)] if tables else []
    return Page(
        "Label sets",
        f"{summary.images:,} pictures, rule {summary.rule}",
        findings,
        tables,
        sections,
    )


def thresholds_page(record: ThresholdsRecord, table: pa.Table, pictures: dict[str, bytes]) -> Page:
    summary = record.summary
    roc, tuned = summary.roc, summary.tuned
    rules = _rules_table(
        "Each rule on the labelled pictures themselves, micro-averaged unless marked.",
        summary.rules,
    )
    first: list[Part] = [
        Plot(
            "two normals",
            "Method 1 fits a normal to each group of scores. Where a curve misses its bars, the "
            "fit is poor.",
            partial(two_normals, roc, record.histograms),
        ),
        Plot(
            "ROC family",
            "The nearer the top left, the better. The empirical curve assumes no normals.",
            partial(roc_family, summary),
        ),
    ]
    if summary.best:
        note = "The paper's T is 0.5 plus this distance. It rates the curve, and is no cut."
        first.append(Plot("knee", note, partial(knee_of_best, summary.best)))
    counts = ("true_positives", "false_positives", "false_negatives", "true_negatives")
    first.append(
        Table(
            "Method 2 fits only the scores at or above T. A curve from a handful of them can win "
            "by luck.",
            ["T", *(name.replace("_", " ") for name in counts), "AUC"],
            [
                [f"{c.split:.2f}", *(str(getattr(c, name)) for name in counts), number(c.auc)]
                for c in summary.roc_sweep
            ],
        )
    )
    knees = table["knee"].to_pylist()
    third = [
        Plot(
            "sorted scores",
            "Six pictures' scores, from low to high. The classes to the right of a ring are named.",
            partial(sorted_scores, record.sorted_scores, knees),
        ),
        Plot(
            "knee against top score",
            "Each dot is a picture. The paper trusts the knee to the right of the line.",
            partial(knee_against_top, table["top_score"].to_pylist(), knees, len(record.classes)),
        ),
    ]
    overview: list[Part] = [rules]
    if tuned.cuts and tuned.kind != "shared":
        overview.append(
            Table(
                "The tuned cuts.",
                ["class", "cut"],
                [[k, f"{v:.4g}"] for k, v in tuned.cuts.items()],
            )
        )
    sections = [
        Section("The rules", overview),
        Section("Methods 1 and 2: ROC", first),
        Section("Method 3: the knee", third),
    ]
    tiles = [
        Tile(
            pictures[row["image"]],
            row["image"],
            _verdicts(row["labels"], row["named"]),
            record.shown_boxes.get(row["image"], []),
        )
        for row in table.to_pylist()
        if row["image"] in pictures
    ]
    if tiles:
        note = f"What the rule {record.shown_rule} names: ✓ rightly, ✗ wrongly; and what it misses."
        if any(tile.boxes for tile in tiles) and not record.categories:
            note += f" {ROUGH}"
        gallery = Gallery(note, [("", tiles)], large=True)
        sections.insert(1, Section("Pictures and their label sets", [gallery]))
    subtitle = f"{summary.images:,} labelled pictures, {len(record.classes):,} classes"
    views = None if record.origin is None else record.origin.views
    return Page("Thresholds", subtitle, _findings(summary, views), [rules], sections)


def _about_unnamed(classes: Mapping[str, int]) -> list[str]:
    first = ", ".join(f"{name} ({count:,} pictures)" for name, count in list(classes.items())[:3])
    return (
        [f"It is rated without {len(classes)} classes that it can't name: {first}."]
        if first
        else []
    )


def _verdicts(truth: list[str], named: list[str]) -> list[str]:
    lines = [f"{'✓' if name in truth else '✗'} {name}" for name in named]
    return (lines + [f"missed {name}" for name in truth if name not in named])[:10]


def _findings(summary: ThresholdSummary, views: int | str | None) -> list[str]:
    roc, tuned, best, large = summary.roc, summary.tuned, summary.best, summary.best_of_large
    trivial = max(("all classes", "top 1"), key=lambda rule: summary.rules[rule].f1)
    rival = f"naming {trivial} gives {number(summary.rules[trivial].f1)}"
    found = []
    if promise := tuned.guarantee:
        measure = "precision" if promise.min_recall is None else "recall"
        least, sure = percent(promise.min_recall or promise.min_precision), 100 * promise.confidence
        count = f"{promise.pictures:,}"
        claim = f"with {sure:g}% confidence that the {measure} is at least {least}"
        found.append(
            f"Certified: {count} pictures show {claim}. F1 is {number(tuned.f1)}; {rival}."
            if promise.certified
            else f"Not certified: {count} pictures can't show {claim}. Label more, or ask for less."
        )
    else:
        found.append(
            f"The tuned cut ({tuned.kind}) has a cross-validated F1 of "
            f"{number(tuned.held_out_f1)}; {rival}."
        )
    found += _about_unnamed(summary.unnamed_classes)
    areas = number(roc.auc), number(summary.empirical_roc.auc)
    cut = (
        f"It has no cut: {roc.no_cut}."
        if roc.no_cut
        else f"Its knee cuts at {roc.score_threshold:.3g}; "
        f"the paper's T is {roc.paper_threshold:.3f}."
    )
    found.append(f"Method 1's AUC is {areas[0]}, the empirical one {areas[1]}. {cut}")
    if best and best.method == 2:
        among = "none"
        if large is not None:
            among = "Method 1" if large.method == 1 else f"T = {large.split:g}"
        found.append(
            f"Method 2 wins at T = {best.split:g} (AUC {number(best.auc)}), from "
            f"{best.true_positives} and {best.false_positives} values. "
            f"With at least 30 a side, {among} wins."
        )
    elif best:
        found.append("No curve of Method 2 beats Method 1.")
    found.append(
        "The top score reaches 0.35, where the paper trusts the knee, in "
        f"{percent(summary.knee.trusted)} of the pictures."
    )
    if tuned.cuts:
        found.append("Next: `shaken label --rule tuned` with these thresholds.")
    if views == 1:
        found.append("Next: `shaken predict --views auto` finds more than one look does.")
    return found
