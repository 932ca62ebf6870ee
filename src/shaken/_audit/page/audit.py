"""An audit's page."""

from collections.abc import Sequence
from functools import partial

from shaken._audit.page.figures import (
    MOST_BARS,
    against_sigma,
    eac_bars,
    eac_graph,
    fragility_bars,
    range_of_each_noise,
)
from shaken._audit.page.findings import (
    ClassFall,
    cautions,
    curves_of,
    decision,
    findings,
    furthest_fall,
    is_harmful,
    key_table,
    share_kept,
    steps,
    weakest_first,
    worst_first,
)
from shaken._audit.page.gallery import GalleryRows, galleries
from shaken._audit.page.setting_names import in_plain_words, noise_name, setting_name
from shaken._audit.page.verdict import (
    accuracy_tables,
    changed_answers,
    comparison_badge,
    comparison_figures,
    first_changes,
)
from shaken._audit.records import AuditSummary
from shaken._audit.stability import PerImage, Votes
from shaken._audit.summary import Figures, HarmSummary, SettingResult
from shaken._report.page import (
    BAD,
    DOUBTFUL,
    GOOD,
    NEUTRAL,
    Badge,
    KeyFigure,
    Page,
    Panel,
    Part,
    Plot,
    Section,
    Table,
)
from shaken._report.words import MISSING, number, percent, quoted, skipped, with_interval
from shaken.stats.paired import FAILED, PASSED
from shaken.stats.votes import LAMBDAS

_CHECKS = {PASSED: Badge("Passed", GOOD), FAILED: Badge("Failed", BAD)}
_MOST_CURVES_AT_FIRST, _MOST_NOISES = 3, 14
_MOST_CURVES = 7
_MOST_CLASS_ROWS = 200


def badge(summary: AuditSummary) -> Badge:
    if summary.check is not None:
        return _CHECKS.get(summary.check.outcome, Badge("Undecided", DOUBTFUL))
    if summary.comparison is not None:
        return comparison_badge(summary.comparison)
    shaken = [result for result in summary.results if result.sigma]
    if not shaken:
        return Badge("Not shaken", NEUTRAL)
    if not any(map(is_harmful, shaken)):
        return Badge("Stable", GOOD)
    if any(is_harmful(curve[0]) for curve in curves_of(shaken).values()):
        return Badge("Fragile", BAD)
    return Badge("Stable under light noise", NEUTRAL)


def key_figures(summary: AuditSummary, fall: ClassFall | None) -> list[KeyFigure]:
    worst = min(summary.results, key=share_kept)
    harmless = [each for each in summary.results if each.sigma and not is_harmful(each)]
    found = []
    if summary.clean_accuracy is None:
        found.append(KeyFigure(f"{summary.images:,}", "images without labels"))
        found.append(
            KeyFigure(percent(worst.flips), f"of the votes flip under {in_plain_words(worst)}")
        )
        found.append(KeyFigure(number(worst.entropy, 2), "is their entropy there"))
    else:
        found.append(KeyFigure(percent(summary.clean_accuracy), "accuracy without noise"))
        found.append(KeyFigure(percent(worst.accuracy), f"under {in_plain_words(worst)}"))
        found.append(KeyFigure(f"{len(harmless)} of {len(summary.results)}", "settings do no harm"))
    if fall is not None:
        meaning = f"of {quoted(fall.name)} stay right, down from {percent(fall.clean)}"
        found.append(KeyFigure(percent(fall.accuracy), meaning))
    return found


def chart(summary: AuditSummary) -> Plot:
    curves = curves_of(summary.results)
    if len(curves) <= _MOST_CURVES_AT_FIRST and len(summary.results) > len(curves):
        note = "The further right a curve stays flat, the more noise the model can take."
        return Plot("overview", note, partial(against_sigma, curves))
    kept = {
        name: list(map(share_kept, curves[name])) for name in worst_first(curves)[:_MOST_NOISES]
    }
    note = "A larger dot is a stronger setting, and the worst noise comes first."
    if len(curves) > len(kept):
        note += f" These are the worst {len(kept)} of {len(curves)}."
    return Plot("overview", note, partial(range_of_each_noise, kept, summary.clean_accuracy))


def audit_page(
    summary: AuditSummary,
    names: Sequence[str],
    found: Votes,
    images: list[PerImage],
    shown: GalleryRows,
    pictures: dict[str, bytes],
) -> Page:
    results, blocks = summary.results, summary.fragility
    curves = curves_of(results)
    worst = worst_first(curves)
    note = (
        f"{'Flips and entropy' if summary.clean_accuracy is None else 'PI and PSI'} against σ. "
        "The further right a curve stays flat, the more noise the model can take. Bands are "
        "95% intervals."
    )
    overview: list[Part] = []
    for start in range(0, len(worst), _MOST_CURVES):
        drawn = {name: curves[name] for name in curves if name in worst[start:][:_MOST_CURVES]}
        name = f"against sigma, from {worst[start]} on" if start else "against sigma"
        overview.append(Plot(name, note, partial(against_sigma, drawn)))
    overview += figure_tables(results)
    if summary.best_sigma and len(results) > len(curves):
        rows = [
            [noise_name(best), *(f"{best.sigma[w]:g}" for w in LAMBDAS)]
            for best in summary.best_sigma
        ]
        note = "The best σ, with the highest PSI, for each λ. PSIs of different λ don't compare."
        overview.append(Table(note, ["noise", *(f"λ = {weight}" for weight in LAMBDAS)], rows))
    sections, headline = (
        [Section("How much noise it can take", overview)],
        [_headline_table(results)],
    )
    if summary.harms is not None:
        harms = _harm_tables(summary.harms, results)
        sections.insert(0, Section("Real harms", harms))
        others = [result for result in results if result.meaning is None]
        if len(summary.harms.harms) > 2:
            headline = [harms[0], _headline_table(others)] if others else harms[:1]
    if blocks:
        ranking = Table(
            "Each block shaken alone, on average over σ.",
            ["block", "flips", "PI", "weights"],
            [
                [noise_name(b), percent(b.flips), number(b.pi), percent(b.weights_shaken)]
                for b in blocks
            ],
        )
        note = "The longer the bar, the more the answers depend on that block's exact weights."
        sections.append(
            Section(
                "Fragile blocks",
                [Plot("fragility", note, partial(fragility_bars, blocks)), ranking],
            )
        )
        headline.append(ranking)
    panels = [
        Panel(
            noise_name(results[at]),
            f"{results[at].sigma:g}",
            [
                *galleries(results, at, names, found, images[at], shown.example, pictures),
                *_detail(results[at], images[at], found, names, at in shown.settings),
            ],
            at == shown.focus,
        )
        for at in range(len(results))
    ]
    sections.append(Section("Each noise in detail", panels=panels))
    key: Table | None = key_table(summary)
    fall, title = furthest_fall(summary, found, names), f"Audit of {summary.model}"
    figures, lead = key_figures(summary, fall), list[Part]()
    if (compared := summary.comparison) is not None:
        headline = accuracy_tables(compared, "new", "baseline")
        key = headline[0] if headline else None
        changes = changed_answers(compared.changes, pictures)
        sections, figures, lead = (
            changes + sections,
            comparison_figures(compared),
            [*first_changes(changes)],
        )
        title = f"Release check of {compared.models[1]} against {compared.models[0]}"
    return Page(
        title,
        f"{summary.images:,} images of {summary.data}, {summary.draws} draws, "
        f"seed {summary.seed}, {summary.dtype}",
        findings(summary, results[shown.focus]),
        headline,
        sections,
        cautions(summary) + skipped(summary.unreadable),
        decision=decision(summary, fall),
        key=key,
        steps=steps(summary),
        badge=badge(summary),
        figures=figures,
        lead=lead or [chart(summary)],
    )


def _harm_tables(summary: HarmSummary, results: Sequence[SettingResult]) -> list[Table]:
    curves, figure = curves_of(list(results)), "accuracy"
    if results[0].accuracy is None:
        figure = "answers that stay"

    def by_strength(noise: str) -> str:
        return "; ".join(f"{r.sigma:g}: {percent(share_kept(r))}" for r in curves[noise])

    return [
        Table(
            "The worst harm first.",
            ["harm", figure, "at each σ"],
            [
                [h.noise, with_interval(h.accuracy, h.interval), by_strength(h.noise)]
                for h in summary.harms
            ],
        ),
        Table("What σ means.", ["harm", "σ"], [[h.noise, h.meaning or ""] for h in summary.harms]),
        Table(
            "The classes that lose most, on average over the harms.",
            ["class", "images", "clean", "under harm"],
            [
                [row.name, str(row.images), percent(row.clean_accuracy), percent(row.accuracy)]
                for row in summary.classes
            ],
        ),
    ]


def _cells(result: Figures) -> dict[str, str]:
    def figure(key: str) -> str:
        return with_interval(getattr(result, key), getattr(result.intervals, key))

    row = {"noise": noise_name(result), "σ": f"{result.sigma:g}"}
    row |= {key: figure(key) for key in ("entropy", "flips")}
    undefined = result.correlation is None and result.entropy is not None
    if labelled := result.pi is not None:
        row |= {"accuracy": figure("accuracy"), "PI": figure("pi")}
        row["corr(a, H)"] = "undefined" if undefined else figure("correlation")
        for weight, psi in result.psi.items():
            row[f"PSI({weight})"] = with_interval(psi, result.intervals.psi[weight])
    if not isinstance(result, SettingResult):  # a comparison has only the differences
        return row
    if labelled:
        row["per draw"] = number(result.draw_correlation)
    flags = []
    if result.fallback_classes:
        flags.append("collapse")
    if result.invalid_votes:
        flags.append(f"{result.invalid_votes:,} invalid")
    if labelled and undefined:
        flags.append("corr undefined")
    return row | {"shaken": percent(result.weights_shaken), "": ", ".join(flags)}


def _table(note: str, results: Sequence[Figures], columns: Sequence[str]) -> Table:
    rows = list(map(_cells, results))
    header = [column for column in ("noise", "σ", *columns) if column in rows[0]]
    return Table(note, header, [[row[column] for column in header] for row in rows])


def _headline_table(results: Sequence[Figures]) -> Table:
    figures = ["flips"] if results[0].pi is None else ["accuracy", "PI", "PSI(1)"]
    return _table("", results, [*figures, "entropy", "shaken", ""])


def figure_tables(results: Sequence[Figures]) -> list[Table]:
    votes = _table(
        "Flips is the share of votes that leave the clean answer, and shaken the share of weights "
        "that get noise. ± gives 95% intervals over images and draws. Click a heading to sort.",
        results,
        ["entropy", "flips", "corr(a, H)", "per draw", "shaken", ""],
    )
    if results[0].pi is None:
        return [votes]
    indices = _table(
        "PI is the accuracy lost; lower is better. PSI adds how well entropy shows the errors; "
        "higher is better.",
        results,
        ["accuracy", "PI", *(f"PSI({weight})" for weight in LAMBDAS)],
    )
    return [indices, votes]


def _detail(
    result: SettingResult, images: PerImage, found: Votes, names: Sequence[str], with_plots: bool
) -> list[Part]:
    weakest, where = weakest_first(result), setting_name(result)
    bars = result.classes if len(weakest) <= MOST_BARS else weakest[:MOST_BARS]
    groups = found.image_classes
    figures = ("accuracy", "certainty", "entropy", "flips")
    bars_note = "A stable class has high accuracy and certainty, and low entropy."
    if len(weakest) > MOST_BARS:
        bars_note += f" These are the {MOST_BARS} weakest classes."
    table_note = "The weakest classes first."
    if len(weakest) > _MOST_CLASS_ROWS:
        table_note += " The JSON has them all."
    parts: list[Part] = [
        Plot(
            f"EAC graph, {where}",
            "Entropy against accuracy, coloured by certainty. Each marker is a class's images on "
            "one spot: the larger, the more. Numbers count the fullest spots. A falling line means "
            "that entropy shows the errors.",
            partial(eac_graph, result, images, groups, names),
        ),
        Plot(f"EAC bars, {where}", bars_note, partial(eac_bars, bars, len(names))),
    ]
    if not with_plots:
        table_note += " With so many settings, only those of the worst noises have EAC graphs."
    if result.entropy is None or not with_plots:
        parts = []
    parts += [
        Table(
            table_note,
            ["class", "images", *figures],
            [
                [row.name, str(row.images), *(number(getattr(row, key)) for key in figures)]
                for row in weakest[:_MOST_CLASS_ROWS]
            ],
        ),
    ]
    if result.swings:
        rows = [[f" {MISSING} ".join(swing.classes), str(swing.votes)] for swing in result.swings]
        parts.append(
            Table("The pairs of classes that votes swing between.", ["pair", "votes"], rows)
        )
    return parts
