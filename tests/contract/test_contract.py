"""Every job that states a guarantee keeps it in every world, or refuses the input.

This is the quick form. The worlds are so harsh that a missing guard is false nearly every time, and
the last tests show that. `studies/contract.py` measures the rates.
"""

import sys
from dataclasses import replace

import numpy as np
import pytest
from adapters import CELLS, JOBS, NOT_APPLICABLE, run
from scipy.stats import nbinom
from worlds import WORLDS

import shaken

pytestmark = pytest.mark.usefixtures("undrawn")

FALSE, USEFUL, FALSE_ALARMS = 0.05, 0.75, 0.005

CONFIRMS, ERRS = "a reviewer who only confirms", "a reviewer who errs on 3%"
INDEPENDENT, SKIPS, TRAINED = "independent images", "skipped hard cases", "training images"
BURSTS, GROUPS, STUCK = "long bursts", "large groups, named once", "a stuck frame"
TABLE, FOLDERS = "a pool's labels.csv", "a pool's folders"
MISSES, WORSE, EQUAL = "calibrate --max-miss", "check, worse model", "check, equal model"

# The study reports these, and nothing is promised of them yet.
UNTESTED = {("annotate", ERRS), ("annotate", CONFIRMS)}

MAY_BE_REFUSED = {CONFIRMS, TABLE, FOLDERS, BURSTS, GROUPS}
REFUSE_SKIPS = {(job, SKIPS) for job in (WORSE, EQUAL, "threshold")}
CLOSE_CALLS = {(MISSES, INDEPENDENT), ("threshold", TRAINED)}  # often true even without a guard
_ROOMY = {INDEPENDENT, "short bursts", "small named groups", ERRS, TRAINED}
MUST_BE_USEFUL = {job: _ROOMY | {STUCK} for job in JOBS} | {
    "calibrate --per-group": _ROOMY,
    "monitor": _ROOMY | {STUCK, BURSTS, GROUPS},
    "learn": _ROOMY - {ERRS} | {STUCK},  # most reviews only train, and too few are left for that
    "threshold": _ROOMY,  # a recall of 90% needs the stuck frame, and so every class named
    "annotate": set(),  # with a function for a model it asks too much: test_loop.py has a network
}


def repeats_of(job, world):
    """As many as their cost allows."""
    return 200 if job == "certify" else 6 if (job, world) in CLOSE_CALLS else 1


def shortfall(job, world, folder, must_be_useful=False):
    """Repeats until enough runs were good, or more were bad than chance explains."""
    needed = repeats_of(job, world)
    most_false, most_useless = nbinom.isf(FALSE_ALARMS, needed, [1 - FALSE, USEFUL])
    runs = false = useless = 0
    while runs - max(false, useless) < needed:
        outcome, runs = run(job, world, folder, seed=runs), runs + 1
        if outcome.refused and world not in MAY_BE_REFUSED and (job, world) not in REFUSE_SKIPS:
            return "refused"
        false += outcome.false
        useless += must_be_useful and not outcome.useful
        if false > most_false or useless > most_useless:
            return "false" if false > most_false else "useless"
    return None


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    for name in ("calibrate", "learn", "monitor", "annotate", "audit", "threshold"):
        getattr(shaken, name)  # imported now, or a patch would miss them, or stay in them
    return tmp_path_factory.mktemp("worlds")


def test_every_cell_is_run_or_has_a_reason():
    assert {*CELLS, *NOT_APPLICABLE} == {(job, world) for job in JOBS for world in WORLDS}
    assert set(CELLS) >= UNTESTED


@pytest.mark.parametrize(("job", "world"), [cell for cell in CELLS if cell not in UNTESTED])
def test_the_promise_is_kept_and_useful(folder, job, world):
    assert shortfall(job, world, folder, world in MUST_BE_USEFUL[job]) is None


class Saboteur:
    """Finds things by their names, in whichever module they lie."""

    def __init__(self, monkeypatch):
        self._patch = monkeypatch.setattr

    def _holders(self, name, package):
        modules = [each for own, each in list(sys.modules.items()) if own.startswith(package)]
        holders = [module for module in modules if name in vars(module)]
        assert holders, f"{name} is gone"
        return holders

    def find(self, name):
        return getattr(self._holders(name, "shaken.")[0], name)

    def replace(self, name, value, package="shaken."):
        for module in self._holders(name, package):
            self._patch(module, name, value)

    def replace_member(self, owner, name, value):
        self._patch(self.find(owner), name, value)


def finding_bursts(remove):
    remove.replace("find_groups", lambda images, *_: np.arange(len(images)))
    # After so few groups, the out-of-distribution detector would refuse every new one.
    remove.replace("with_ood_detector", lambda selection, *_, **__: selection)


def named_groups(remove):
    remove.replace_member("Grouping", "is_named", False)


def groups_carrying_on(remove):
    def of(cls, given, tables, earlier=None):
        return cls("auto" if given is None else given, tables)

    remove.replace_member("Grouping", "of", classmethod(of))


def counting_a_group_once(remove):
    remove.replace("first_of_each", lambda names, _: np.ones(len(names), bool), "shaken.stats.")


def reading_with_repeats(remove):
    readings = remove.find("CalibrationSet").readings
    remove.replace_member("CalibrationSet", "readings", lambda self: readings(self)[:1])


def skips_as_errors(remove):
    in_sample = remove.find("LabelTable").in_sample.fget
    only_labelled = property(lambda self: in_sample(self) & (self.label != ""))
    remove.replace_member("LabelTable", "in_sample", only_labelled)
    copied_stretch(remove)  # or it would refuse the labels that are left, which nearly all agree


def unanswered_checks_as_errors(remove):
    def intervals(self, level):
        return self.accepted.intervals(self.errors, 0 * self.unanswered, level)

    remove.replace_member("Checks", "intervals", intervals)
    copied_stretch(remove)


def skips_as_losses(remove):
    is_shown_within = remove.find("is_shown_within")
    remove.replace("is_shown_within", lambda loss, *_: is_shown_within(loss))
    copied_stretch(remove)


def fair_samples(remove):
    remove.replace("require_a_fair_sample", lambda *_: None)


def copied_stretch(remove):
    remove.replace("copied_stretch", lambda *_: np.arange(0))


def who_gave_a_label(remove):
    for package in ("shaken._data.", "shaken._multilabel."):
        remove.replace("MODEL", "nobody", package)
    remove.replace("sorted_by_model", lambda *_: set())


def overlap_with_training(remove):
    label_table = remove.find("label_table")

    def without_overlap(*given):
        table = label_table(*given)
        return replace(table, trained=np.zeros(len(table), bool))

    remove.replace("label_table", without_overlap)


def limit_on_misses(remove):
    remove.replace("thresholds_within_misses", lambda *_: True)


def checking_a_pool(remove):
    """Its forecast then decides alone."""
    remove.replace("level_of", lambda _: 1e9)


def later_starts(remove):
    remove.replace("_STARTS", {0.08: 1.0})


GUARDS = {
    finding_bursts: [(job, BURSTS) for job in ("calibrate", WORSE, "threshold")],
    named_groups: [("calibrate", GROUPS), ("threshold", GROUPS)],
    groups_carrying_on: [("learn", GROUPS), (WORSE, GROUPS)],
    counting_a_group_once: [("certify", GROUPS)],
    reading_with_repeats: [("calibrate", STUCK), ("learn", STUCK)],
    skips_as_errors: [("calibrate", SKIPS), ("learn", SKIPS)],
    unanswered_checks_as_errors: [("monitor", SKIPS)],
    skips_as_losses: [(WORSE, SKIPS)],
    fair_samples: [("threshold", SKIPS)],
    copied_stretch: [(job, CONFIRMS) for job in ("calibrate", "monitor", WORSE)],
    who_gave_a_label: [
        ("calibrate", TABLE),
        ("calibrate", FOLDERS),
        ("monitor", TABLE),
        ("threshold", TABLE),
    ],
    overlap_with_training: [(job, TRAINED) for job in ("calibrate", WORSE, "threshold")],
    limit_on_misses: [(MISSES, INDEPENDENT)],
    checking_a_pool: [("annotate", TABLE)],
    later_starts: [("certify", ERRS)],
}


@pytest.mark.parametrize(
    ("guard", "job", "world"), [(guard, *cell) for guard, cells in GUARDS.items() for cell in cells]
)
def test_a_cell_fails_without_its_guard(folder, monkeypatch, guard, job, world):
    guard(Saboteur(monkeypatch))
    expected = "useless" if guard is later_starts else "false"
    assert shortfall(job, world, folder, guard is later_starts) == expected
