"""The pages of thresholds and of label sets."""

from collections.abc import Mapping
from functools import partial

import pyarrow as pa

from shaken._multilabel.page.figures import (
    knee_against_top,
    knee_of_best,
    roc_family,
    rule_bars,
    sorted_scores,
    two_normals,
)
from shaken._multilabel.records import FIRST_SHOWN, LabelSummary, Mistake, ThresholdsRecord
from shaken._multilabel.rules import TRIVIAL_RULES, MaybeSetFigures, SetFigures
from shaken._multilabel.tuning import ThresholdSummary
from shaken._report.page import (
    BAD,
    GOOD,
    Badge,
    Gallery,
    KeyFigure,
    Page,
    Part,
    Plot,
    Section,
    Step,
    Table,
    Tile,
)
from shaken._report.words import number, percent, series

ROUGH = "Boxes are rough: each marks where its class was seen best, and is no outline."

_NAMES_SHOWN = 6
_LEAST_GAIN = 0.01  # in F1
_STATUSES = {
    "ok": "got their classes",
    "empty": "got none",
    "low-top-score": "score too low to trust",
    "too-many": "got too many classes to trust",
    "no-knee": "have no knee to cut at",
    "unreadable": "could not be read",
}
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
    counts = [
        f"{count:,} {_STATUSES.get(status, status)}" for status, count in summary.status.items()
    ]
    decision, table = [f"Of the pictures, {series(counts)}."], None
    step = Step("rate the rule on pictures whose classes you know, with --truth")
    if summary.f1 is not None and summary.baselines is not None:
        trivial = {name.replace("_", " "): figures for name, figures in summary.baselines.items()}
        table = _rules_table("Beside the trivial rules.", {str(summary.rule): summary, **trivial})
        best = max(trivial, key=lambda name: trivial[name].f1)
        beats = summary.f1 > trivial[best].f1
        decision.append(
            f"On {summary.labelled:,} labelled pictures the rule "
            f"{'beats' if beats else 'does not beat'} naming {best}."
        )
        step = Step(
            "use the rule on your other pictures" if beats else "try --views auto and --rule tuned"
        )
    return Page(
        "Label sets",
        f"{summary.images:,} pictures, rule {summary.rule}",
        _about_unnamed(summary.unnamed_classes or {}),
        [] if table is None else [table],
        decision=decision,
        key=table,
        steps=[step],
    )


def thresholds_page(record: ThresholdsRecord, table: pa.Table, pictures: dict[str, bytes]) -> Page:
    summary = record.summary
    roc, tuned = summary.roc, summary.tuned
    rules = _rules_table(
        "Each rule on the labelled pictures themselves. The last two are baselines.",
        summary.rules,
    )
    first: list[Part] = [
        Plot(
            "two normals",
            "Method 1 fits a bell curve to each group of scores. Where one misses its bars, the "
            "fit is poor.",
            partial(two_normals, roc, record.histograms),
        ),
        Plot(
            "ROC family",
            "ROC curves of Method 1 and Method 2, with their AUC. The nearer the top left, the "
            "better. The empirical curve assumes no bell curves.",
            partial(roc_family, summary),
        ),
    ]
    if summary.best:
        note = "The paper's T is 0.5 plus this distance. It rates the curve, and is no threshold."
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
            "Method 3: six pictures' scores, from low to high. The ring is the knee, and the "
            "classes to its right are named.",
            partial(sorted_scores, record.sorted_scores, knees),
        ),
        Plot(
            "knee against top score",
            "Each dot is a picture. The paper trusts the knee to the right of the line.",
            partial(knee_against_top, table["top_score"].to_pylist(), knees, len(record.classes)),
        ),
    ]
    sections = _galleries(record, table, pictures)
    if tuned.cuts and tuned.kind != "shared":
        cuts = [[name, f"{cut:.4g}"] for name, cut in tuned.cuts.items()]
        note = "A class is named where its score reaches its threshold."
        sections.append(Section("The thresholds", [Table(note, ["class", "threshold"], cuts)]))
    sections += [Section("The paper's ROC methods", first), Section("The paper's knee", third)]
    views, rule = None if record.origin is None else record.origin.views, _advised(summary)
    return Page(
        "Thresholds",
        f"{summary.images:,} labelled pictures, {len(record.classes):,} classes",
        _findings(summary),
        [rules],
        sections,
        decision=_decision(summary),
        key=Table(rules.note, rules.header[:4], [row[:4] for row in rules.rows]),
        steps=_steps(summary, views),
        badge=Badge(f"Use {rule}", GOOD) if rule else Badge("Not usable yet", BAD),
        figures=_key_figures(summary),
        lead=[
            Plot(
                "rules",
                "Each rule's F1. The grey ones are the baselines.",
                partial(rule_bars, summary),
            )
        ],
    )


def _galleries(
    record: ThresholdsRecord, table: pa.Table, pictures: dict[str, bytes]
) -> list[Section]:
    def tile(example: Mistake) -> Tile:
        boxes = [
            box for box in record.shown_boxes.get(example.image, []) if box.name in example.named
        ]
        return Tile(pictures.get(example.image), example.image, _verdicts(example), boxes)

    rough = f" {ROUGH}" if any(record.shown_boxes.values()) and not record.categories else ""
    rows = table.slice(0, FIRST_SHOWN).select(["image", "labels", "named"]).to_pylist()
    firsts = [tile(Mistake(**row)) for row in rows if row["image"] in pictures]
    strips = [
        (
            f"{rule}: wrong in {own.pictures:,} of {record.summary.images:,}",
            list(map(tile, own.examples)),
        )
        for rule, own in sorted(record.mistakes.items(), key=lambda pair: pair[1].pictures)
    ]
    sections = []
    if firsts:
        note = f"The first pictures, by the rule {record.shown_rule}.{rough}"
        sections.append(Section("What it names", [Gallery(note, [("", firsts)], large=True)]))
    if strips:
        note = "A picture is wrong if one class is too many or missing. These are samples."
        sections.append(Section("What each rule gets wrong", [Gallery(note, strips, large=True)]))
    return sections


def _about_unnamed(classes: Mapping[str, int]) -> list[str]:
    first = ", ".join(f"{name} ({count:,} pictures)" for name, count in list(classes.items())[:3])
    return (
        [f"It is rated without {len(classes)} classes that it can't name: {first}."]
        if first
        else []
    )


def _verdicts(example: Mistake) -> list[str]:
    kinds = {
        "Found": [name for name in example.named if name in example.labels],
        "Wrongly named": [name for name in example.named if name not in example.labels],
        "Missed": [name for name in example.labels if name not in example.named],
    }
    lines = []
    for kind, names in kinds.items():
        more = [f"{len(names) - _NAMES_SHOWN} more"] if len(names) > _NAMES_SHOWN else []
        lines += [f"{kind}: {series(names[:_NAMES_SHOWN] + more)}."] if names else []
    return lines or ["Nothing is there, and nothing is named."]


def _trivial(summary: ThresholdSummary) -> str:
    return max(TRIVIAL_RULES, key=lambda rule: summary.rules[rule].f1)


def _advised(summary: ThresholdSummary) -> str | None:
    """The table's best rule, unless a trivial one does about as well."""
    tuned = summary.tuned
    if tuned.guarantee is not None:
        return "tuned" if tuned.guarantee.certified else None
    rules = [rule for rule in summary.rules if rule not in TRIVIAL_RULES]
    best = max(rules, key=lambda rule: (round(summary.rules[rule].f1, 3), rule == "tuned"))
    f1 = summary.rules[best].f1
    if best == "tuned":
        f1 = min(f1, tuned.held_out_f1 or 0)
    return best if f1 > summary.rules[_trivial(summary)].f1 + _LEAST_GAIN else None


def _decision(summary: ThresholdSummary) -> list[str]:
    tuned, rule, trivial = summary.tuned, _advised(summary), _trivial(summary)
    promise, claim = tuned.guarantee, ""
    if promise is not None:
        measure = "precision" if promise.min_recall is None else "recall"
        least, sure = percent(promise.min_recall or promise.min_precision), 100 * promise.confidence
        claim = f"with {sure:g}% confidence that the {measure} is at least {least}"
        if not promise.certified:
            return [
                f"Not certified: {promise.pictures:,} pictures can't show {claim}.",
                "So there is no tuned threshold.",
            ]
    rival = f"naming {trivial} gives {number(summary.rules[trivial].f1)}"
    unseen = f"On new pictures the F1 of tuned is {number(tuned.held_out_f1)}; {rival}."
    if rule is None:
        return ["Don't rely on these scores yet: no rule clearly beats a trivial one.", unseen]
    advice, figures = f"Use the rule {rule}.", summary.rules[rule]
    if rule == "tuned" and tuned.threshold is not None:
        advice = (
            f"Use the rule tuned, which names each class that scores {tuned.threshold:.3g} or more."
        )
    found = (
        f"Here it finds {percent(figures.recall)} of the classes that are there, and "
        f"{percent(figures.precision)} of those that it names are right."
    )
    if promise is not None:
        return [advice, f"Certified: {promise.pictures:,} pictures show {claim}.", found]
    return [
        advice,
        found,
        unseen if rule == "tuned" else f"Its F1 is {number(figures.f1)}; {rival}.",
    ]


def _key_figures(summary: ThresholdSummary) -> list[KeyFigure]:
    rule, trivial = _advised(summary) or "tuned", _trivial(summary)
    baseline = KeyFigure(number(summary.rules[trivial].f1, 2), f"F1 of naming {trivial}")
    if (figures := summary.rules.get(rule)) is None:
        return [baseline]
    return [
        KeyFigure(percent(figures.recall), f"recall of the rule {rule}"),
        KeyFigure(percent(figures.precision), "its precision"),
        KeyFigure(number(figures.f1, 2), "its F1"),
        baseline,
    ]


def _steps(summary: ThresholdSummary, views: int | str | None) -> list[Step]:
    found = [Step("label more pictures, or ask for less")]
    if summary.tuned.cuts:
        rule = _advised(summary) or "tuned"
        command = f"shaken label SCORES --rule {rule} --thresholds CUTS --out labels.csv"
        found = [Step("name the classes in each picture", command)]
    if views == 1:
        more = Step(
            "find more than one look does",
            "shaken predict MODEL DATA --views auto --out scores.csv",
        )
        found.insert(bool(_advised(summary) or summary.tuned.guarantee), more)
    return found


def _findings(summary: ThresholdSummary) -> list[str]:
    roc, best, large = summary.roc, summary.best, summary.best_of_large
    found = _about_unnamed(summary.unnamed_classes)
    areas = number(roc.auc), number(summary.empirical_roc.auc)
    cut = (
        f"It has no threshold: {roc.no_cut}."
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
    return found
