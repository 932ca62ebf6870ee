"""What a gate's report and its command say first: the verdict, its cautions and the next step."""

import numpy as np

from shaken._errors import listed
from shaken._gate.figures import OTHERS, GateFigures, about_misses, about_ranks
from shaken._gate.records import CLASSES, DRIFT, ERRORS, Learnt
from shaken._gate.stored import StoredGate
from shaken._report.page import BAD, DOUBTFUL, GOOD, Badge, Step
from shaken._report.words import percent, quoted, series

_MOSTLY_ALONE = 0.98  # a stray copy or two deserve no sentence
_TRIAGE = "shaken triage GATE NEW_IMAGES --out decisions.csv --report queue.html"
_TRIAGE_A_TABLE = "shaken triage GATE NEW_PREDICTIONS.csv --out decisions.csv --spot-check 0.02"
_RESTARTS = {
    DRIFT: "The images have drifted, so the old certificate no longer holds.",
    ERRORS: "The spot checks show that the old gate errs too often, so its certificate is void.",
    CLASSES: "A class has become common that earlier images lacked, so those no longer certify.",
}


def badge(gate: StoredGate) -> Badge:
    if gate.facts.learnt and gate.facts.learnt.keep_old:
        return Badge("Keep the old gate", DOUBTFUL)
    return Badge("Not certified", BAD) if gate.threshold is None else Badge("Certified", GOOD)


def step(gate: StoredGate) -> Step:
    learnt = gate.facts.learnt
    if learnt and learnt.keep_old:
        return Step("go on with the old gate, and learn again from these and later reviews")
    if gate.threshold is not None:
        return Step("decide on new images", _TRIAGE_A_TABLE if gate.reads_tables else _TRIAGE)
    if learnt:
        return Step("have the next images reviewed, and learn again from this gate", _TRIAGE)
    working = [limit.max_error for limit in gate.facts.limits if limit.coverage]
    if not working:
        return Step("label more images or improve the model, and calibrate again")
    command = f"shaken recalibrate GATE --max-error {working[0]:g} --out looser-gate"
    return Step("label more images, or allow more errors", command)


def decision(gate: StoredGate, figures: GateFigures) -> list[str]:
    facts, promise, unit = gate.facts, gate.promise, "groups" if gate.per_group else "answers"
    found = [] if facts.learnt is None else _about_learning(facts.learnt, figures.coverage)
    if figures.certified:
        found += [
            f"Accept {percent(figures.coverage)} of the {unit} unseen, and review the rest.",
            *about_ranks(figures.ranks),
            *_about_the_threshold(gate),
            f"Certified: with {100 * promise.confidence:g}% confidence, "
            f"{gate.promise_in_words}, on images like these.",
            f"Here {percent(figures.error)} of the accepted answers were wrong, against "
            f"{percent(1 - figures.accuracy)} of all answers.",
            *about_misses(figures.classes),
        ]
    else:
        found += _why_not_certified(gate)
    if int8 := facts.quantisation:
        found.append(
            f"In int8 a pass runs at {int8.speed_up:.1f} times the speed of fp32 here. That "
            f"changes {percent(int8.changed_answers)} of the model's answers, and its accuracy "
            f"from {percent(int8.fp32_accuracy)} to {percent(facts.clean_accuracy)}."
            + " That is no gain, so calibrate again without --dtype."
            * (int8.speed_up < 1.1)
        )
    return found + _about_the_sample(gate, figures)


def _about_the_threshold(gate: StoredGate) -> list[str]:
    if not gate.reads_tables:
        return []
    threshold, several = gate.facts.threshold, gate.facts.thresholds
    if threshold is None and not several and (gate.per_group or gate.taxonomy):
        why = "pools each group's rows" if gate.per_group else "weighs the coarser classes too"
        return [f"It {why}, so no plain threshold stands for it. Use triage."]
    if threshold is None and not several:
        return [
            f"Its score, {gate.facts.score}, is fitted, so no plain threshold stands for it. Use "
            "triage, or calibrate with --score max-softmax to get one."
        ]
    model, compared = gate.record.model, "confidence"
    if not model.takes_confidences:
        compared = "max(softmax(scores))" if model.units == "logits" else "max(scores)"
    if threshold is not None:
        return [f"The whole gate is: {compared} >= {threshold:.15g}."]
    cases = [
        f"{own:.15g} for {'other answers' if name == OTHERS else f'the answer {quoted(name)}'}"
        for name, own in several.items()
    ]
    return [f"The whole gate is: {compared} >= {series(cases)}."]


def unchecked(gate: StoredGate) -> list[str]:
    if not gate.reads_tables:
        return []
    bursts = ", whether some are frames of one burst (name those with --group)"
    if gate.facts.bursts_were_sought or gate.facts.groups_were_named:
        bursts = ""
    return [
        f"A table can't show whether the model was trained on these images{bursts}, or whether "
        "later tables come from the same model. The guarantee rests on you for that."
    ]


def _about_learning(learnt: Learnt, coverage: float) -> list[str]:
    found = ["Keep the old gate: this one gains nothing that is clear."] * learnt.keep_old
    if learnt.restarted not in (DRIFT, ERRORS):
        new, old = percent(coverage), percent(learnt.old_coverage)
        found.append(f"On the same images this gate accepts {new}, and the old one {old}.")
    if learnt.added_classes:
        found.append(f"It adds the classes {listed(learnt.added_classes)}.")
    return found + ([_RESTARTS[learnt.restarted]] if learnt.restarted else [])


def _has_groups(gate: StoredGate) -> bool:
    return gate.facts.groups is not None and gate.groups < _MOSTLY_ALONE * len(gate.table)


def _why_not_certified(gate: StoredGate) -> list[str]:
    facts, promise, lowest = gate.facts, gate.promise, gate.facts.lowest_certifiable_error
    unit = "groups" if _has_groups(gate) else "labelled images"
    why = f"these images can't show that {gate.promise_in_words}"
    way_out = "More labels like these would not help: even the surest answers are wrong too often."
    if facts.labels_needed:
        way_out = f"About {facts.labels_needed:,} {unit} would do, if they behave like these."
        if _has_groups(gate):
            why = f"the {len(gate.table):,} images form only {gate.groups:,} groups"
            if not facts.groups_were_named:
                way_out += " If these images are in fact independent, pass --group none."
    elif facts.learnt:
        way_out = "The model needs more training first."
    if len(np.unique(gate.tested.log_odds)) == 1:
        way_out = "Every answer has the same confidence, so no threshold can pick the right ones."
    if facts.lacking:
        why = (
            f"there are too few {unit} of {series(list(map(quoted, facts.lacking)))} for --max-miss"
        )
        more = [f"{count:,} more of {quoted(name)}" for name, count in facts.lacking.items()]
        too = f" But --max-error fails too. {way_out}" * ((lowest or 1) > promise.max_error)
        way_out = f"Label about {series(more)}, counted in {unit}, or allow more misses.{too}"
    aside = ", leaving the misses aside" if promise.max_miss else ""
    at_best = f"The lowest error that these images can certify is {percent(lowest)}{aside}."
    at_best = at_best if lowest else "These images can certify no error at all."
    found = [f"Not certified: {why}, so review everything.", way_out]
    return found if promise.error_limit is None else [*found, at_best]


def _about_the_sample(gate: StoredGate, figures: GateFigures) -> list[str]:
    facts, found = gate.facts, []
    if facts.seen_in_training:
        found.append(
            f"{facts.seen_in_training:,} images were left out, because the model was trained on "
            "them or on other images of their groups."
        )
    if _has_groups(gate):
        at_most = "" if facts.groups_were_named else "at most "
        found.append(
            f"The {figures.images:,} images form {at_most}{gate.groups:,} groups, and each group "
            "counts as one test."
        )
    if figures.skipped:
        found.append(
            f"{figures.skipped:,} images have no label. They count as errors, since they may be "
            "the hard ones. Label them, or remove them if they were left out at random."
        )
    if facts.unknown_classes:
        counts = [f"{quoted(name)} ({count:,})" for name, count in facts.unknown_classes.items()]
        found.append(f"Images of classes that the model lacks count as errors: {series(counts)}.")
    return found


def cautions(gate: StoredGate, figures: GateFigures) -> list[str]:
    found, repeats = [], gate.facts.repeats
    if repeats is not None and not (gate.facts.groups_were_named or _has_groups(gate)):
        if_accidental, if_traffic = repeats.coverage_if_accidental, repeats.coverage_if_traffic
        if abs(if_accidental - if_traffic) >= 0.01:
            found.append(
                f"{repeats.images:,} certifying images are copies or near copies. If they are "
                f"accidental, {percent(if_accidental)} could be accepted; if traffic repeats like "
                f"this, {percent(if_traffic)}. The gate keeps its promise either way. Remove "
                "accidental ones, or look at why a picture repeats."
            )
    # Within a coarser class that has a limit, one class for another is no miss.
    rates, nodes = gate.promise.max_miss, np.arange(len(gate.names))
    limited = {gate.names[at] for node in rates for at in nodes[gate.taxonomy.holds(node, nodes)]}
    limit = gate.promise.error_limit or max(rates.values())
    hidden = [
        f"{quoted(row.name)} ({row.misses} of {row.images})"
        for row in figures.classes
        if row.max_miss is None and row.misses >= 2 and (row.miss_rate or 0) > 3 * limit
        if row.name not in limited
    ]
    if hidden:
        found.append(
            f"{'Nothing limits the' if gate.promise.error_limit is None else 'The total hides'} "
            f"many misses of {series(hidden[:5])}. Limit them with --max-miss CLASS=RATE."
        )
    return found
