"""An audit's report, and that of a comparison."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from shaken._arrays import Array
from shaken._audit import charts
from shaken._audit.pairing import flattered
from shaken._audit.records import (
    AuditSummary,
    ComparisonSummary,
    Figures,
    SettingResult,
    noise_name,
    setting_name,
)
from shaken._audit.release_report import MOST_ROWS, paired_page, with_check
from shaken._audit.run import FEWEST_OF_A_CLASS, Run, by_noise
from shaken._errors import as_written
from shaken._labels.table import copied_labels
from shaken._report.page import (
    BAD,
    DOUBTFUL,
    GOOD,
    NEUTRAL,
    Badge,
    Gallery,
    KeyFigure,
    Page,
    Panel,
    Part,
    Plot,
    Section,
    Step,
    Table,
    Tile,
)
from shaken._report.words import (
    MISSING,
    number,
    percent,
    percent_between,
    quoted,
    series,
    skipped,
    with_interval,
)
from shaken.stats.bounds import wilson
from shaken.stats.estimate import Interval

_FEWEST_FOR_A_VERDICT = 30  # images that are independent
_NEAR_CHANCE, _SMALL_LOSS, _LARGE_LOSS = 0.05, 0.05, 0.1  # of accuracy
_FEW_COPIES = 0.05
_MOST_CURVES, _MOST_CURVES_OF_A_PAIR = 7, 3
_MOST_SETTINGS, _MOST_PICTURES = 24, 30  # that get graphs and pictures; the pictures of each
_LEAST_STABLE, _MOST_STABLE = 4, 2  # of a class

_STEPS = (
    Step(
        "learn which answers to accept unseen",
        "shaken calibrate MODEL DATA --max-error 0.05 --answer best --out gate",
    ),
    Step(
        "find wrong labels", "shaken suspects MODEL DATA --out suspects.csv --report suspects.html"
    ),
    Step("try blur, darkness and more", "shaken audit MODEL DATA --noise camera --out camera"),
)


class Pictured(NamedTuple):
    focus: int  # the setting of the first screen
    settings: list[int]  # that get graphs and pictures
    example: int  # the image that is shown under each noise


def choose_shown(run: Run) -> Pictured:
    results, every = run.results, range(len(run.results))
    # Only where the votes neither collapse nor fail can low entropy mean stability.
    is_sound = [r.sigma > 0 and not r.fallback_classes and not r.invalid_votes for r in results]

    def dullness(at: int) -> tuple[bool, bool, bool, float]:
        # Where about a fifth of the votes flip, stable and unstable images are both plentiful.
        own = results[at]
        return not own.sigma, own.entropy is None, not is_sound[at], abs(own.flips - 0.2)

    focus, curves = min(every, key=dullness), _curves(results)
    ranked = sorted(every, key=lambda at: (at != focus, -curves[noise_name(results[at])][-1].flips))
    sound = [at for at in every if is_sound[at]]
    sound = [at for at in sound if results[at].entropy is not None] or sound or list(every)
    flips = np.mean([run.per_image[at].flips for at in sound], 0)
    typical = np.argmin(np.abs(flips - np.median(flips)) + (run.image_classes != run.clean))
    return Pictured(focus, ranked[:_MOST_SETTINGS], int(typical))


def extremes(run: Run, setting: int, among: Array) -> list[int]:
    """For the classes that flip most, their least and then their most stable rows."""
    images, found = run.per_image[setting], list[int]()
    entropy = images.flips if images.entropy is None else images.entropy
    for own in np.argsort(-run.class_means(images.flips), kind="stable").tolist():
        rows = np.flatnonzero((run.image_classes == own) & among)
        rows = rows[np.lexsort((images.certainty[rows], -entropy[rows], -images.flips[rows]))]
        most = min(_MOST_STABLE, len(rows) // 2)
        found += rows[: len(rows) - most][:_LEAST_STABLE].tolist() + rows[::-1][:most].tolist()
        if len(found) >= _MOST_PICTURES:
            break
    return found


def shaken_picture_name(setting: int) -> str:
    return f"/shaken/{setting}"


def _curves(results: Sequence[SettingResult]) -> dict[str, list[SettingResult]]:
    """Each noise's results, from the lightest to the heaviest."""
    return {name: sorted(own, key=lambda r: r.sigma) for name, own in by_noise(results).items()}


def cautions(run: Run) -> list[str]:
    """What the job warns of at its end."""
    record, count = run.record, len(run.ids)
    found = [] if record.baseline is None else list(record.baseline.warnings)
    if record.copied_labels:
        found.append(as_written(copied_labels(record.copied_labels, "", "Use people's labels.")))
    if run.invalid_answers:
        found.append(
            f"The model gives NaN or infinity on {run.invalid_answers:,} of the {count:,} clean "
            "images. Those answers count as wrong."
        )
    if run.copies > _FEW_COPIES * count:
        found.append(
            f"{run.copies:,} of the {count:,} images are copies of others, or share their groups. "
            "They weigh as often as they come, but are no new evidence, so the intervals are "
            "wider. If they are in fact independent, pass --group none."
        )
    if collapsed := [r for r in run.results if r.fallback_classes and r.entropy is not None]:
        more = f", and in {len(collapsed) - 1} more settings" if collapsed[1:] else ""
        found.append(
            f"The votes collapse onto {series(list(map(quoted, collapsed[0].fallback_classes)))} "
            f"under {setting_name(collapsed[0])}{more}. Low entropy there is no sign of confidence."
        )
    if invalid := [result for result in run.results if result.invalid_votes]:
        found.append(
            f"{sum(result.invalid_votes for result in invalid):,} votes were NaN or infinite, "
            f"first under {setting_name(invalid[0])}. They count as wrong, and low entropy among "
            "them is no sign of stability."
        )
    if record.within and (wide := [r for r in run.results if _reach(r) > record.within]):
        found.append(
            f"{len(wide)} accuracies are not known within {record.within:g}, as under "
            f"{setting_name(wide[0])}. The images ran out, or the draws differ too much: raise "
            "--draws."
        )
    return found


def _reach(result: SettingResult) -> float:
    value, ends = result.accuracy, result.intervals.accuracy
    if value is None:
        value, ends = result.flips, result.intervals.flips
    return 1 if ends is None else max(value - ends[0], ends[1] - value)


def audit_page(run: Run, summary: AuditSummary, pictures: Mapping[str, bytes]) -> Page:
    shown, (key, parts) = choose_shown(run), _overview(run, summary)
    has_picture = np.array([image in pictures for image in run.ids])
    panels = [
        Panel(
            noise_name(result),
            f"{result.sigma:g}",
            _detail(run, at, shown, pictures, has_picture),
            at == shown.focus,
        )
        for at, result in enumerate(run.results)
    ]
    found = cautions(run) + skipped(summary.unreadable)
    if summary.training_images == "left out":
        found.append("The images that the model was trained on are left out.")
    subtitle = (
        f"{summary.images:,} images of {summary.data}, {summary.draws} draws, "
        f"seed {summary.seed}, {summary.dtype}"
    )
    if (compared := summary.comparison) is not None:
        page = paired_page(compared, summary, pictures, ["the baseline", "the new model"])
        own = [Section("The new model", [key, *parts]), Section("Each setting", panels=panels)]
        title = f"Release check of {compared.models[1]} against {compared.models[0]}"
        sections = [*page.sections, *own]
        return replace(page, title=title, subtitle=subtitle, sections=sections, cautions=found)

    if summary.training_images == "included":
        found.insert(0, flattered("The model"))
    focus, weakest = run.results[shown.focus], _weakest_class(run, shown.focus)
    under, (badge, reasons) = f"under {_in_words(focus)}", _verdict(run, summary)
    if summary.clean_accuracy is None:
        opening = "Without labels, this shows only how often the model changes its answer"
        steps = [Step("look at the least stable images in the report, and label some")]
        figures = [
            KeyFigure(f"{summary.images:,}", "images without labels"),
            KeyFigure(percent(focus.flips), f"of the votes flip {under}"),
            KeyFigure(number(focus.entropy, 2), "is their entropy there"),
        ]
    else:
        right = percent_between(summary.clean_accuracy, summary.clean_accuracy_interval)
        opening = f"Without noise the model is right on {right} of the images"
        steps = list(_STEPS[: 2 if summary.corruptions else 3])
        figures = [
            KeyFigure(percent(summary.clean_accuracy), "accuracy without noise"),
            KeyFigure(number(focus.pi), f"PI {under}"),
            KeyFigure(number(focus.psi["1"]), f"PSI(1) {under}"),
        ]
    if weakest is not None:
        name, share = quoted(weakest[0]), percent(weakest[1])
        if run.labels is None:
            opening += f", which it does most for {name}"
            figures.append(KeyFigure(share, f"of the votes for {name} stay there"))
        else:
            opening += f", and on {share} of its weakest class, {name}"
            figures.append(KeyFigure(share, f"accuracy of the weakest class, {name}"))
    page = Page(
        f"Audit of {summary.model}",
        subtitle,
        badge=badge,
        decision=[f"{opening}.", *reasons],
        figures=figures,
        lead=_eac_plots(run, shown.focus)[:1],
        steps=steps,
        cautions=found,
        key=key,
        sections=[Section("All figures", parts), Section("Each setting", panels=panels)],
    )
    return with_check(page, summary, page.decision[:1])


def comparison_page(
    summary: ComparisonSummary,
    audits: Sequence[AuditSummary],
    pictures: Mapping[str, bytes],
    letters: Sequence[str],
) -> Page:
    # A passed check may have been against another baseline, so only one that held it back counts.
    page = paired_page(summary, audits[1] if audits[1].failures else None, pictures, letters)
    if not summary.results:
        return page
    curves = {
        f"{letter}: {name}": curve
        for letter, audit in zip(letters, audits, strict=True)
        for name, curve in list(_curves(audit.results).items())[:_MOST_CURVES_OF_A_PAIR]
    }
    note = "A worse model has less to lose, so a flatter curve need not be better."
    plot = Plot("against sigma", note, partial(charts.against_sigma, curves))
    note = f"{letters[1]} minus {letters[0]}, with paired 95% intervals."
    tables = [_table(note, summary.results, columns) for columns in _columns(summary.results[0])]
    differences = Section("Differences at each setting", [plot, *tables])
    return replace(page, sections=[*page.sections, differences])


def _in_words(setting: Figures) -> str:
    """For those who have not met σ."""
    share = f"{100 * setting.sigma:.3g}%"
    words = {"weights-relative": f"{share} weight noise", "pixels": f"{share} pixel noise"}
    where = "" if setting.layers in (None, "all") else f" on {setting.layers}"
    return words.get(setting.noise, f"{setting.noise} of strength {setting.sigma:g}") + where


def _weakest_class(run: Run, focus: int) -> tuple[str, float] | None:
    """With its clean accuracy, or without labels the share of its votes that stay at `focus`."""
    sizeable = np.flatnonzero(run.class_sums() >= FEWEST_OF_A_CLASS)
    if len(sizeable) < 2:
        return None
    clean, shaken = (run.class_means(run.accuracy(at).terms) for at in (None, focus))
    weakest = min(sizeable, key=lambda at: (clean[at], shaken[at]))
    return run.record.classes[weakest], float((shaken if run.labels is None else clean)[weakest])


def _is_near_chance(run: Run) -> bool:
    """By the mean of the classes' accuracies, so that always naming a common class is chance."""
    accuracies = run.class_means(run.accuracy().terms)[run.class_sums() > 0]
    count = len(run.ids) - run.copies
    least, _ = wilson(round(count * accuracies.mean()), count)
    return bool(least <= 1 / max(len(accuracies), 2) + _NEAR_CHANCE)


def _loss(result: SettingResult) -> Interval:
    """Of accuracy. Without labels, half of the votes that flip count as lost."""
    if result.pi is not None:
        return result.intervals.pi or (-1, 1)
    low, high = result.intervals.flips or (0, 1)
    return low / 2, high / 2


def _verdict(run: Run, summary: AuditSummary) -> tuple[Badge, list[str]]:
    """It states only what the intervals show, and blames no model for σ that were searched."""

    def loses(how: str, share: float) -> str:
        if run.labels is None:
            return f"It changes {how} {2 * share:.0%} of its answers"
        return f"It loses {how} {100 * share:g} points of accuracy"

    too_few = Badge("Too few images", DOUBTFUL)
    if len(run.ids) - run.copies < _FEWEST_FOR_A_VERDICT:
        return too_few, [f"A verdict takes at least {_FEWEST_FOR_A_VERDICT} independent images."]
    if run.labels is not None and _is_near_chance(run):
        why = "Class by class that is hardly better than guessing, so its stability says nothing."
        return Badge("Near chance", BAD), [why]
    curves = list(_curves([result for result in run.results if result.sigma]).values())
    if not curves:
        return Badge("Not shaken", NEUTRAL), []

    more, searched = _about_the_worst(summary), run.record.ladders
    lightest = sorted((curve[0] for curve in curves), key=lambda result: -_loss(result)[0])
    # Random noise predicts no real loss, so only a corruption can make a model fragile.
    real = [result for result in lightest if result.meaning and result.noise not in searched]
    if real and _loss(real[0])[0] > _LARGE_LOSS:
        why = f"{loses('over', _LARGE_LOSS)} already under {_in_words(real[0])}."
        return Badge(f"Fragile to {real[0].noise}", BAD), [why, *more]
    held = [list(takewhile(lambda r: _loss(r)[1] <= _SMALL_LOSS, curve)) for curve in curves]
    if held == curves:
        is_tested = run.labels is not None and run.record.training_images != "included"
        why = f"{loses('at most', _SMALL_LOSS)} under any of these settings."
        return Badge("Stable", GOOD if is_tested else NEUTRAL), [why, *more]
    if searched and not more:
        more = ["The strongest noise was chosen to break it, as it would any model."]
    if limits := [_in_words(own[-1]) for own in held if own]:
        words = f"Holds to {limits[-1]}" if len(curves) <= 2 else "Partly stable"
        why = f"{loses('at most', _SMALL_LOSS)} up to {series(limits[:3])}."
        return Badge(words, NEUTRAL), [why, *more]
    if _loss(lightest[0])[0] > _SMALL_LOSS:
        why = f"{loses('over', _SMALL_LOSS)} already under {_in_words(lightest[0])}."
        return Badge("Try lighter noise", NEUTRAL), [why, *more]
    why = "It takes more images or draws to tell whether the lightest noise harms it."
    return Badge("Unclear", DOUBTFUL), [why, *more]


def _about_the_worst(summary: AuditSummary) -> list[str]:
    if (found := summary.corruptions) is not None and len(found.each) > 1:
        mean = percent_between(found.mean_accuracy, found.interval)
        kept = f"it is right on {mean}" if summary.clean_accuracy else f"{mean} of its answers stay"
        return [f"Under all corruptions {kept}, and {found.worst} is the worst."]
    return [f"Its most fragile part is {block.layers}." for block in summary.fragility[:1]]


def _overview(run: Run, summary: AuditSummary) -> tuple[Table, list[Part]]:
    """The key table, and then all else that is about more than one setting."""
    results, blocks, corrupted = run.results, summary.fragility, summary.corruptions
    main, others = _columns(results[0])
    tables = [_table("± gives 95% intervals over images and draws.", results, main)]
    note = "Shaken is the share of the weights that get noise."
    if summary.max_softmax_auroc is not None:
        note += (
            " The AUROC is that of entropy for the clean model's errors. Max softmax, which is "
            f"free, reaches {summary.max_softmax_auroc:.3f}."
        )
    tables.append(_table(note, results, [*others, "per draw", "AUROC", "shaken", "collapse"]))
    curves = list(_curves(results).items())
    note = "The further right a curve stays flat, the more noise the model can take."
    plots = [
        Plot(
            f"against sigma, from {curves[start][0]} on" if start else "against sigma",
            f"{note} Bands are 95% intervals.",
            partial(charts.against_sigma, dict(curves[start : start + _MOST_CURVES])),
        )
        for start in range(0, len(curves), _MOST_CURVES)
    ]
    if blocks:
        rows = [[noise_name(b), percent(b.flips), number(b.pi)] for b in blocks]
        note = "Each block shaken alone, on average over σ."
        tables.insert(0, Table(note, ["block", "flips", "PI"], rows))
        plots.insert(0, Plot("fragility", note, partial(charts.fragility_bars, blocks)))
    kept = "answers that stay" if run.labels is None else "accuracy"
    # A comparison's own table has these means.
    if corrupted and 1 < len(corrupted.each) < len(results) and summary.comparison is None:
        rows = [[row.noise, percent_between(row.accuracy, row.interval)] for row in corrupted.each]
        note = "On average over each one's strengths, the worst first."
        tables.insert(0, Table(note, ["corruption", kept], rows))
    if run.labels is not None:
        counts, clean = run.class_sums(), run.class_means(run.accuracy().terms)
        order = [at for at in np.argsort(clean, kind="stable") if counts[at]][:MOST_ROWS]
        rows = [[run.record.classes[at], str(counts[at]), percent(clean[at])] for at in order]
        tables.append(Table("Without noise, the weakest first.", ["class", "images", kept], rows))
    if corrupted is not None and corrupted.classes:
        rows = [[c.name, percent(c.clean_accuracy - c.accuracy)] for c in corrupted.classes]
        note = "The classes that suffer most, on average over the corruptions."
        tables.append(Table(note, ["class", "lost"], rows))
    return tables[0], [*plots, *tables[1:]]


def _columns(result: Figures) -> tuple[list[str], list[str]]:
    """The main figures, and the others."""
    if result.pi is None:
        return ["flips"], ["entropy"]
    others = [f"PSI({weight})" for weight in result.psi if weight != "1"]
    return ["accuracy", "PI", "PSI(1)"], ["flips", "entropy", "corr(a, H)", *others]


def _table(note: str, results: Sequence[Figures], columns: Sequence[str]) -> Table:
    """With those of the columns that have a value somewhere."""
    rows = []
    for result in results:
        ends = result.intervals
        row = {
            "accuracy": with_interval(result.accuracy, ends.accuracy),
            "PI": with_interval(result.pi, ends.pi),
            "flips": with_interval(result.flips, ends.flips),
            "entropy": with_interval(result.entropy, ends.entropy),
            "corr(a, H)": with_interval(result.correlation, ends.correlation),
        }
        for weight, psi in result.psi.items():  # without entropy, it only repeats the accuracy
            shown = None if result.entropy is None else psi
            row[f"PSI({weight})"] = with_interval(shown, ends.psi[weight])
        if isinstance(result, SettingResult):  # a comparison has only the differences
            row["per draw"] = number(result.draw_correlation)
            row["AUROC"] = number(result.entropy_auroc)
            row["collapse"] = ", ".join(result.fallback_classes) or MISSING
            row["shaken"] = percent(result.weights_shaken)
        rows.append(row | {"noise": noise_name(result), "σ": f"{result.sigma:g}"})
    header = ["noise", "σ", *(name for name in columns if any(r[name] != MISSING for r in rows))]
    return Table(note, header, [[row[name] for name in header] for row in rows])


def _no_graph(result: SettingResult) -> str:
    return f"There is no EAC graph for {result.noise}: it is not random, so it has no entropy."


def _eac_plots(run: Run, setting: int) -> list[Plot]:
    result = run.results[setting]
    where, note = setting_name(result), "A stable class has high accuracy and certainty."
    if len(result.classes) > charts.MOST_BARS:
        note += f" These are the {charts.MOST_BARS} weakest classes."
    draw_bars = partial(charts.eac_bars, result, len(run.record.classes))
    if result.entropy is None:
        return [Plot(f"EAC bars, {where}", f"{_no_graph(result)} {note}", draw_bars)]
    how = (
        "The EAC graph shows each image's entropy against its accuracy, coloured by certainty. A "
        "larger marker is more images of a class. A falling line means that entropy shows errors."
    )
    graph = Plot(f"EAC graph, {where}", how, partial(charts.eac_graph, run, setting))
    return [graph, Plot(f"EAC bars, {where}", note, draw_bars)]


def _detail(
    run: Run, setting: int, shown: Pictured, pictures: Mapping[str, bytes], has_picture: Array
) -> list[Part]:
    result, names, parts = run.results[setting], run.names, list[Part]()
    note = "The weakest classes first."
    if result.entropy is None:
        note = f"{_no_graph(result)} {note}"
    elif setting not in shown.settings:
        note = f"Only the {_MOST_SETTINGS} settings of the worst noises have EAC graphs. {note}"
    elif setting == shown.focus and run.record.baseline is None:
        note, parts = f"Its EAC graph opens this report. {note}", [*_eac_plots(run, setting)[1:]]
    else:
        parts += _eac_plots(run, setting)
    columns = ("accuracy", "certainty", "entropy", "flips")
    rows = [
        [row.name, *(number(getattr(row, column)) for column in columns)]
        for row in charts.weakest_first(result)[:MOST_ROWS]
    ]
    parts.append(Table(note, ["class", *columns], rows))

    def votes(at: int, row: int) -> str:
        if not run.settings[at].random:
            return f"With it: {quoted(names[run.votes[at, row, 0]])}."
        counts = Counter(run.votes[at, row].tolist()).most_common(2)
        return f"Votes: {', '.join(f'{n} for {quoted(names[vote])}' for vote, n in counts)}."

    example, growing = run.ids[shown.example], []
    for at, other in sorted(enumerate(run.results), key=lambda pair: pair[1].sigma):
        if noise_name(other) == noise_name(result):
            picture = pictures.get(shaken_picture_name(at), pictures.get(example))
            growing.append(Tile(picture, "", [f"σ = {other.sigma:g}.", votes(at, shown.example)]))
    meaning = "Noise inside the model leaves the picture as it is." if result.layers else ""
    note = (
        f"Image {example}, which the model calls {quoted(names[run.clean[shown.example]])}, as the "
        f"noise grows. {f'Its strength σ: {result.meaning}.' if result.meaning else meaning}"
    )
    parts.append(Gallery(note, [("", growing)]))
    tiles = []
    for row in extremes(run, setting, has_picture):
        lines = [] if run.labels is None else [f"Labelled {quoted(names[run.labels[row]])}."]
        lines += [f"Without noise: {quoted(names[run.clean[row]])}.", votes(setting, row)]
        tiles.append(Tile(pictures[run.ids[row]], run.ids[row], lines))
    note = "The classes whose votes flip most, each with its least and then its most stable images."
    return [*parts, Gallery(note, [("", tiles)])]
