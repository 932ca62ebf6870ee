"""A gate in plain sentences."""

from shaken._errors import listed
from shaken._gate.cut_figures import ClassMisses
from shaken._gate.records import GateSummary
from shaken._report.page import Step
from shaken._report.words import number, percent, quoted, series

_MOSTLY_SCENES = 0.98  # a stray copy or two deserve no sentence
_FEWEST_OF_A_CLASS = 20
DRIFT, ERRORS, CLASSES = "drift", "errors", "classes"

_RESTARTS = {
    DRIFT: "The images have drifted",
    ERRORS: "The spot checks show that the old gate errs too often",
    CLASSES: "A class has become common that earlier images lacked",
}


def findings(summary: GateSummary, classes: list[ClassMisses]) -> list[str]:
    return [
        *learnt_findings(summary),
        *_about_answers(summary),
        *_about_screen(summary),
        *_about_classes(classes),
        _about_score(summary),
        *_about_speed(summary),
    ]


def steps(summary: GateSummary) -> list[Step]:
    if summary.learnt is not None and summary.learnt.keep_old:
        return [Step("go on with the old gate, and learn again from these and later reviews")]
    if summary.learnt is not None and not summary.certified:
        command = "shaken triage GATE NEW_IMAGES --out decisions.csv --report queue.html"
        return [Step("have the next images reviewed, and learn again from this gate", command)]
    if summary.certified:
        command = "shaken triage GATE NEW_IMAGES --out decisions.csv --report queue.html"
        return [Step("decide on new images", command)]
    working = [limit.max_error for limit in summary.limits if limit.coverage]
    if not working:
        return [Step("label more images or improve the model, and calibrate again")]
    command = f"shaken recalibrate GATE --max-error {working[0]:g} --out looser-gate"
    return [Step("label more images, or allow more errors", command)]


def decision(summary: GateSummary) -> list[str]:
    return [*learnt_decision(summary), *_about_the_certificate(summary), *_about_int8(summary)]


def _about_int8(summary: GateSummary) -> list[str]:
    if (found := summary.quantisation) is None:
        return []
    too_little = ["That is no gain, so calibrate again without --dtype."] * (found.speed_up < 1.1)
    return [
        f"In int8 a pass runs at {found.speed_up:.1f} times the speed of fp32 here. That changes "
        f"{percent(found.changed_answers)} of the model's answers, and its accuracy from "
        f"{percent(found.fp32_accuracy)} to {percent(summary.clean_accuracy)}.",
        *too_little,
    ]


def _about_speed(summary: GateSummary) -> list[str]:
    if not summary.int8_would_pay:
        return []
    return ["On a CPU, a network like this usually runs at least twice as fast with --dtype int8."]


def _about_the_certificate(summary: GateSummary) -> list[str]:
    misses = [
        f"at most {percent(rate)} of {quoted(name)} is missed"
        for name, rate in summary.max_miss.items()
    ]
    promise = series(
        [f"at most {percent(summary.max_error)} of accepted answers are wrong", *misses]
    )
    if summary.certified:
        return [
            f"Accept {percent(summary.coverage)} of the answers unseen, and review the rest.",
            f"Certified: with {100 * summary.confidence:g}% confidence, {promise}, on images "
            "like these.",
            f"Here {percent(summary.error)} of them were wrong, against "
            f"{percent(1 - summary.accuracy)} of all answers.",
            *_about_the_sample(summary),
        ]
    lowest, aside = summary.lowest_certifiable_error, ", leaving the misses aside" * bool(misses)
    why = _obstacle(summary) or f"these images can't show that {promise}"
    return [
        f"Not certified: {why}, so review everything.",
        _way_out(summary),
        f"The lowest error that these images can certify is {percent(lowest)}{aside}."
        if lowest
        else "These images can certify no error at all.",
        *_about_the_sample(summary),
    ]


def _unit(summary: GateSummary) -> str:
    return "groups" if _has_bursts(summary) else "labelled images"


def _obstacle(summary: GateSummary) -> str | None:
    """Where the sample is too small in a way that its number of images hides."""
    if summary.lacking:
        classes = series(list(map(quoted, summary.lacking)))
        return f"there are too few {_unit(summary)} of {classes} for --max-miss"
    if _has_bursts(summary) and summary.labels_needed:
        return f"the {summary.images:,} images form only {summary.groups:,} groups"
    return None


def _way_out(summary: GateSummary) -> str:
    unit = _unit(summary)
    if summary.lacking:
        more = [f"{count:,} more of {quoted(name)}" for name, count in summary.lacking.items()]
        advice = f"Label about {series(more)}, counted in {unit}, or allow more misses."
        if (summary.lowest_certifiable_error or 1) <= summary.max_error:
            return advice
        return f"{advice} But --max-error fails too. {_for_the_error(summary)}"
    return _for_the_error(summary)


def _for_the_error(summary: GateSummary) -> str:
    unit, needed = _unit(summary), summary.labels_needed
    if needed:
        were_found = _has_bursts(summary) and not summary.groups_were_named
        doubt = " If these images are in fact independent, pass --group none." * were_found
        return f"About {needed:,} {unit} would do, if they behave like these.{doubt}"
    if summary.learnt:
        return "The model needs more training first."
    return "More labels like these would not help: even the surest answers are wrong too often."


def _has_bursts(summary: GateSummary) -> bool:
    return summary.scenes is not None and summary.scenes < _MOSTLY_SCENES * summary.images


def _about_the_sample(summary: GateSummary) -> list[str]:
    found = []
    if summary.seen_in_training:
        found.append(
            f"{summary.seen_in_training:,} images were left out, because the model was trained on "
            "them or on other shots of their scenes."
        )
    if _has_bursts(summary) and summary.groups_were_named:
        found.append(
            f"The {summary.images:,} images form {summary.scenes:,} groups, "
            "and each group counts as one test."
        )
    elif _has_bursts(summary):
        found.append(
            f"The {summary.images:,} images show at most {summary.scenes:,} independent groups, "
            "and related shots count as one test."
        )
    if summary.skipped:
        found.append(
            f"{summary.skipped:,} images have no label. They count as errors, since they may be "
            "the hard ones. Label them, or remove them if they were left out at random."
        )
    if summary.unknown_classes:
        counts = [f"{quoted(name)} ({count:,})" for name, count in summary.unknown_classes.items()]
        found.append(f"Images of classes that the model lacks count as errors: {series(counts)}.")
    return found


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
    sizeable = [row for row in classes if row.images >= _FEWEST_OF_A_CLASS]
    if not any(row.misses for row in classes):
        return []
    if not any(row.misses for row in sizeable):
        return ["Some classes have too few images to say how often they are accepted as another."]
    worst = max(sizeable, key=lambda row: row.miss_rate or 0)
    return [
        f"The class missed most is {quoted(worst.name)}: {worst.misses} of its "
        f"{worst.images} images were accepted as another class. On new images that may be up "
        f"to {percent(worst.miss_bound)}.",
    ]


def gate_cautions(summary: GateSummary) -> list[str]:
    return _about_repeats(summary) + _hidden_misses(summary)


def _about_repeats(summary: GateSummary) -> list[str]:
    repeats = summary.repeats
    if repeats is None or summary.groups_were_named or _has_bursts(summary):
        return []
    if abs(repeats.coverage_if_accidental - repeats.coverage_if_traffic) < 0.01:
        return []
    return [
        f"{repeats.images:,} certifying images are copies or related shots. If they are "
        f"accidental, {percent(repeats.coverage_if_accidental)} could be accepted; if traffic "
        f"repeats like this, {percent(repeats.coverage_if_traffic)}. The gate keeps its promise "
        "either way. Remove accidental ones, or look at why a picture repeats."
    ]


def _hidden_misses(summary: GateSummary) -> list[str]:
    hidden = [
        f"{quoted(row.name)} ({row.misses} of {row.images})"
        for row in summary.classes
        if row.max_miss is None and row.misses >= 2 and (row.miss_rate or 0) > 3 * summary.max_error
    ]
    if not hidden:
        return []
    return [
        f"The total hides many misses of {series(hidden[:5])}. Limit them with --max-miss "
        "CLASS=RATE."
    ]


def learnt_decision(summary: GateSummary) -> list[str]:
    if (learnt := summary.learnt) is None:
        return []
    new, old = percent(summary.coverage), percent(learnt.old_coverage)
    if learnt.restarted in (DRIFT, ERRORS):
        gain = f"{_RESTARTS[learnt.restarted]}, so the old certificate no longer holds."
    else:
        gain = f"On the same images this gate accepts {new}, and the old one {old}."
    advice = ["Keep the old gate: this one gains nothing that is clear."] * learnt.keep_old
    added = [f"It adds the classes {listed(learnt.added_classes)}."] * bool(learnt.added_classes)
    restart = [f"{_RESTARTS[CLASSES]}, so those no longer certify."] * (learnt.restarted == CLASSES)
    return [*advice, gain, *added, *restart]


def learnt_findings(summary: GateSummary) -> list[str]:
    if (learnt := summary.learnt) is None:
        return []
    found = [
        f"Version {learnt.version} refitted the {learnt.refitted} on {learnt.trained_on:,} "
        f"reviewed images. There were {learnt.new_labels:,} new reviews.",
        f"{learnt.certified_on:,} random images that no version has trained on certify it. The old "
        f"gate's answers are right on {percent(learnt.old_accuracy)} of them.",
    ]
    if learnt.restarted in (DRIFT, ERRORS):
        found.append(f"{_RESTARTS[learnt.restarted]}, so the earlier images now only train.")
    return found
