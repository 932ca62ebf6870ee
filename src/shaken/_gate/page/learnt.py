"""What `learn` did, in plain sentences."""

from shaken._errors import listed
from shaken._gate.records import GateSummary
from shaken._page.words import percent

DRIFT, ERRORS, CLASSES = "drift", "errors", "classes"

_RESTARTS = {
    DRIFT: "The images have drifted",
    ERRORS: "The spot checks show that the old gate errs too often",
    CLASSES: "A class has become common that earlier images lacked",
}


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
