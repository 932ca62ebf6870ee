"""The reports of scores, label sets and thresholds, with the figures of "Knee or ROC"."""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
from msgspec.structs import asdict
from scipy.special import ndtr

from shaken._arrays import Array
from shaken._errors import listed
from shaken._multilabel.records import (
    Expected,
    LabelSummary,
    Mistake,
    ScoresSummary,
    ThresholdsRecord,
    ThresholdSummary,
)
from shaken._multilabel.rules import TRIVIAL_RULES, SetFigures, best_rule
from shaken._report.canvas import COLOURS, GREY, canvas, in_percent, legend, style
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
from shaken._report.words import MISSING, number, percent, series
from shaken.stats.knee import TRUSTED_TOP_SCORE
from shaken.stats.roc import ENOUGH_VALUES, Curve

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FIRST_SHOWN = 12  # of the labelled pictures

_ROUGH = "Boxes are rough: each marks where its class was seen best, and is no outline."
_NAMES_SHOWN, _MOST_RANKS, _MOST_DOTS = 6, 20, 5000
_LEAST_GAIN = 0.01  # in F1


def scores_page(summary: ScoresSummary, has_boxes: bool) -> Page:
    size = f"{summary.images:,} images, {summary.classes:,} classes, views {summary.views or 1}"
    decision = ["Each image has a score for each class.", *[_ROUGH] * has_boxes]
    command = "shaken threshold SCORES TRUTH --out thresholds"
    step = Step("choose thresholds on pictures whose classes you know", command)
    return Page("Scores", size, decision=decision, steps=[step])


def label_page(summary: LabelSummary, cautions: list[str]) -> Page:
    counts = [f"{status} for {count:,}" for status, count in summary.status.items()]
    decision, table = [f"The status is {series(counts)}."], None
    steps = [Step("rate the rule on pictures whose classes you know, with --truth")]
    if summary.baselines is not None:
        rules = {name.replace("_", " "): figures for name, figures in summary.baselines.items()}
        beats = "beats" if _gain(summary, rules) > 0 else "does not beat"
        decision.append(f"On {summary.labelled:,} labelled pictures it {beats} the trivial rules.")
        table, steps = _rules_table("", {str(summary.rule): summary} | rules), []
    return Page(
        "Label sets",
        f"{summary.images:,} pictures, rule {summary.rule}",
        decision=decision,
        key=table,
        steps=steps,
        cautions=[*cautions, *about_unnamed(summary.unnamed_classes or {})],
    )


def thresholds_page(record: ThresholdsRecord, table: pa.Table, pictures: dict[str, bytes]) -> Page:
    summary, tuned, expected = record.summary, record.summary.tuned, _expected(record.summary)
    rules = summary.rules | expected.rules
    usable = tuned.guarantee.certified if tuned.guarantee else _gain(expected, rules) > _LEAST_GAIN
    note = "Cross-validated. The F1 to expect also allows for the luck of the best row."
    if tuned.guarantee or summary.expected is None:
        but = "" if tuned.held_out_f1 is None else ", but tuned is cross-validated"
        note = f"On the labelled pictures{but}."
    sections = _galleries(record, table, pictures)
    if tuned.cuts and tuned.threshold is None:
        rows = [[name, f"{value:.4g}"] for name, value in tuned.cuts.items()]
        sections.append(Section("The thresholds", [Table("", ["class", "threshold"], rows)]))
    sections.append(Section("The paper's ROC methods", _roc_methods(summary)))
    sections.append(Section("The paper's knee", _knee_method(record, table)))
    rival = best_rule({rule: rules[rule] for rule in TRIVIAL_RULES})
    figures = [
        KeyFigure(number(expected.f1, 2), f"F1 of {expected.rule} on new pictures"),
        KeyFigure(percent(expected.recall), "its recall"),
        KeyFigure(percent(expected.precision), "its precision"),
        KeyFigure(number(rules[rival].f1, 2), f"F1 of naming {rival}"),
    ]
    fit = "Method 1 fits a bell curve to the scores of present and of absent classes."
    return Page(
        "Thresholds",
        f"{summary.images:,} labelled pictures, {len(record.classes):,} classes",
        badge=Badge(f"Use {expected.rule}", GOOD) if usable else Badge("Not usable yet", BAD),
        decision=_decision(summary, expected, usable),
        figures=[figure for figure in figures if figure.value != MISSING],
        lead=[Plot("two normals", fit, partial(_two_normals, record))],
        steps=_steps(record, expected.rule, usable),
        cautions=[*record.cautions, *about_unnamed(summary.unnamed_classes), *about_roc(summary)],
        key=_rules_table(f"{note} The last two are trivial rules.", rules),
        sections=sections,
    )


def about_unnamed(classes: Mapping[str, int]) -> list[str]:
    if not classes:
        return []
    return [f"The model can't name {listed(classes)} of the truth, so it is rated without them."]


def about_roc(summary: ThresholdSummary) -> list[str]:
    why = summary.roc.no_cut
    return [f"The rule roc (Method 1) has no threshold: {why}."] if why else []


def _expected(summary: ThresholdSummary) -> Expected:
    """Where none is stored, all that is known of new pictures is the tuned rule's F1."""
    if summary.expected is not None:
        return summary.expected
    rules = {rule: own for rule, own in summary.rules.items() if rule not in TRIVIAL_RULES}
    if summary.tuned.held_out_f1 is not None:
        rules["tuned"] = SetFigures(f1=summary.tuned.held_out_f1)
    rule = "tuned" if summary.tuned.guarantee and "tuned" in rules else best_rule(rules)
    return Expected(**asdict(rules[rule]), rule=rule, rules=rules)


def _gain(figures: SetFigures, rules: Mapping[str, SetFigures]) -> float:
    return (figures.f1 or 0) - max(rules[rule].f1 or 0 for rule in TRIVIAL_RULES)


def _rules_table(note: str, rules: Mapping[str, SetFigures]) -> Table:
    rows = [
        [rule, *map(number, (own.f1, own.precision, own.recall, own.macro_f1, own.exact_match))]
        for rule, own in rules.items()
    ]
    return Table(note, ["rule", "F1", "precision", "recall", "macro-F1", "exact match"], rows)


def _decision(summary: ThresholdSummary, expected: Expected, usable: bool) -> list[str]:
    promise, threshold = summary.tuned.guarantee, summary.tuned.threshold
    advice = f"Use the rule {expected.rule}."
    if expected.rule == "tuned" and threshold is not None:
        advice = f"Use the rule tuned, which names each class that scores {threshold:.3g} or more."
    on_new = [f"On new pictures, expect an F1 of {expected.f1:.2f}."] if expected.f1 else []
    if promise is None:
        doubt = "Don't rely on these scores yet: no rule clearly beats a trivial one."
        return [advice if usable else doubt, *on_new]
    measure = "precision" if promise.min_recall is None else "recall"
    least, sure = percent(promise.min_recall or promise.min_precision), 100 * promise.confidence
    claim = f"with {sure:g}% confidence that the {measure} is at least {least}"
    if usable:
        return [advice, f"Certified: {promise.pictures:,} pictures show {claim}.", *on_new]
    failure = f"Not certified: {promise.pictures:,} pictures can't show {claim}."
    return [failure, "So there is no tuned threshold."]


def _steps(record: ThresholdsRecord, rule: str, usable: bool) -> list[Step]:
    if record.summary.tuned.cuts is None:
        return [Step("label more pictures, or ask for less")]
    command = f"shaken label SCORES --rule {rule} --thresholds THRESHOLDS --out labels.csv"
    steps = [Step("name the classes in each picture", command)]
    if record.origin and record.origin.views == 1:
        command = "shaken predict MODEL DATA --views auto --out scores.csv"
        steps.insert(usable, Step("find more than one view does", command))
    return steps


def _galleries(
    record: ThresholdsRecord, table: pa.Table, pictures: dict[str, bytes]
) -> list[Section]:
    def tile(example: Mistake) -> Tile:
        boxes = [
            box for box in record.shown_boxes.get(example.image, []) if box.name in example.named
        ]
        return Tile(pictures.get(example.image), example.image, _caption(example), boxes)

    rough = f" {_ROUGH}" if any(record.shown_boxes.values()) and not record.categories else ""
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
        note = f"The first pictures, by the rule {record.summary.shown_rule}.{rough}"
        sections.append(Section("What it names", [Gallery(note, [("", firsts)], large=True)]))
    if strips:
        note = "A picture is wrong if one class is too many or missing. These are samples."
        sections.append(Section("What each rule gets wrong", [Gallery(note, strips, large=True)]))
    return sections


def _caption(example: Mistake) -> list[str]:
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


def _roc_methods(summary: ThresholdSummary) -> list[Part]:
    empirical = summary.empirical_roc
    rows = [["empirical", number(empirical.auc), f"{empirical.score_threshold:.3g}", MISSING]]
    curves: dict[str, Curve] = {"Method 1": summary.roc}
    for best in (summary.best, summary.best_of_large):
        if best is not None and best.method == 2:
            curves[f"Method 2 at T = {best.split:g}"] = best
    for name, curve in curves.items():
        threshold = MISSING if curve.no_cut else f"{curve.score_threshold:.3g}"
        rows.append([name, number(curve.auc), threshold, number(curve.paper_threshold)])
    counts = ("true_positives", "false_positives", "false_negatives", "true_negatives")
    return [
        Plot(
            "ROC family",
            "The nearer the top left, the better. The paper's T is 0.5 plus the marked distance, "
            "from the best curve's knee to the diagonal.",
            partial(_roc_family, summary),
        ),
        Table(
            "Method 2 is listed where it beats Method 1: its best curve, which may have won by "
            f"luck, and its best with {ENOUGH_VALUES} scores on each side.",
            ["curve", "AUC", "threshold at its knee", "the paper's T"],
            rows,
        ),
        Table(
            "Method 2 fits only the scores at or above T.",
            ["T", *(name.replace("_", " ") for name in counts), "AUC"],
            [
                [f"{own.split:.2f}", *(str(getattr(own, name)) for name in counts), number(own.auc)]
                for own in summary.roc_sweep
            ],
        ),
    ]


def _knee_method(record: ThresholdsRecord, table: pa.Table) -> list[Part]:
    knees, tops = (table[name].to_numpy()[:_MOST_DOTS] for name in ("knee", "top_score"))
    return [
        Plot(
            "sorted scores",
            "Method 3: six pictures' scores, from low to high. The ring is the knee, and the "
            "classes to its right are named.",
            partial(_sorted_scores, record.sorted_scores, knees),
        ),
        Plot(
            "knee against top score",
            "Each dot is a picture. The paper trusts the knee to the right of the line, where "
            f"{percent(record.summary.knee['trusted'])} of them lie.",
            partial(_knee_against_top, tops, knees, len(record.classes)),
        ),
    ]


def _two_normals(record: ThresholdsRecord) -> "Figure":
    figure, (plot,) = canvas(("score", "density"))
    roc, across = record.summary.roc, np.linspace(0, 1, 400)
    for side, heights, colour, dashes in zip(
        ("present", "absent"), record.histograms, COLOURS, ("-", "--"), strict=False
    ):
        mean, deviation = getattr(roc, side)
        spread, edges = max(deviation, 1e-9), np.linspace(0, 1, len(heights) + 1)
        density = np.exp(-(((across - mean) / spread) ** 2) / 2) / spread / (2 * np.pi) ** 0.5
        plot.stairs(heights, edges, fill=True, color=colour, alpha=0.3)
        label = f"{side}: {mean:.3f} ± {deviation:.3f}"
        plot.plot(across, density, dashes, color=colour, label=label)
    thresholds = {"roc": (roc.score_threshold, ":"), "tuned": (record.summary.tuned.threshold, "-")}
    for rule, (threshold, dashes) in thresholds.items():
        if threshold is not None:
            plot.axvline(threshold, color="black", lw=1, ls=dashes, label=f"threshold of {rule}")
    plot.set(xlim=(0, 1), ylim=(0, 1.3 * np.sort(np.ravel(record.histograms))[-3:].clip(2).min()))
    legend(figure, plot)
    return figure


def _rates(curve: Curve) -> list[Array]:
    """The false and the true positive rates along it."""
    normals = curve.absent, curve.present
    thresholds = np.sort(
        [mean + spread * np.linspace(-4, 4, 100) for mean, spread in normals], None
    )
    return [ndtr((mean - thresholds) / max(spread, 1e-12)) for mean, spread in normals]


def _roc_family(summary: ThresholdSummary) -> "Figure":
    figure, (plot,) = canvas(("false positive rate", "true positive rate"), height=4.4)
    plot.plot([0, 1], [0, 1], ":", color=GREY)
    for at, curve in enumerate(summary.roc_sweep):
        label = None if at else "Method 2, each T"
        plot.plot(*_rates(curve), color=GREY, lw=0.5, alpha=0.6, label=label)
    plot.plot(*_rates(summary.roc), color=COLOURS[0], lw=2, label="Method 1")
    plot.plot(*np.transpose(summary.empirical_roc.curve), "--", color=COLOURS[1], label="empirical")
    if (best := summary.best) and best.knee and best.foot:
        label = "the best curve's knee ({:.3f}, {:.3f})".format(*best.knee)
        plot.plot(*_rates(best), color=COLOURS[2], lw=1)
        plot.plot(*np.transpose([best.knee, best.foot]), "o--", color=COLOURS[2], label=label)
    plot.set(aspect="equal", xlim=(0, 1), ylim=(0, 1.01))
    in_percent(plot.xaxis, plot.yaxis)
    legend(figure, plot)
    return figure


def _sorted_scores(rows: list[list[float]], knees: Array) -> "Figure":
    figure, (plot,) = canvas(("index among the sorted scores", "score"))
    for at, (scores, knee) in enumerate(zip(rows, knees, strict=False)):
        first = max(len(scores) - _MOST_RANKS, 0)
        plot.plot(range(first, len(scores)), scores[first:], markersize=4, lw=1, **style(at))
        if knee >= first:
            plot.plot(knee, scores[knee], "o", ms=13, fillstyle="none", color=style(at)["color"])
    plot.locator_params("x", integer=True)
    return figure


def _knee_against_top(tops: Array, knees: Array, classes: int) -> "Figure":
    figure, (plot,) = canvas(("top score", "knee index"))
    jitter = np.random.default_rng(0).uniform(-0.2, 0.2, len(knees))  # or they hide each other
    plot.plot(tops[knees >= 0], (knees + jitter)[knees >= 0], ".", color=COLOURS[0], alpha=0.4)
    plot.axvline(TRUSTED_TOP_SCORE, color="black", lw=1)
    plot.set(xlim=(0, 1.01), ylim=(None, classes - 0.5))
    plot.locator_params("y", integer=True)
    return figure
