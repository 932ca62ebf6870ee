"""Each job that states a guarantee, run once in a world through its public interface."""

import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from scipy.special import expit
from worlds import GROUP, QUIET, WORLDS, World, equal_model, perfect_model

import shaken

ONE_PASS = {"passes": 1, **QUIET}


class Outcome(NamedTuple):
    false: bool = False
    refused: bool = False
    useful: bool = False


def _of_accepting(world, accepted, answers):
    """Useful is half of what the best threshold accepts."""
    everyone = world.population
    false = everyone.mean(answers != everyone.truth, accepted) > world.limit
    return Outcome(false, useful=not false and everyone.mean(accepted) > world.best_coverage / 2)


def _decided(gate, world, **options):
    """Without the drift test, which would hide a false certificate."""
    decisions = shaken.triage(gate, world.population.images, on_drift="warn", **options, **QUIET)
    return decisions.accepted, np.array(decisions.label, int)


def certify(world, folder, seed):
    pictures, everyone = world.draw(np.random.default_rng(seed)), world.population
    correct = pictures.answers == pictures.truth
    groups = pictures.groups if world.frames > 1 or world.stuck else None
    found = shaken.certify(abs(pictures.leads), correct, world.limit, groups=groups)
    return _of_accepting(world, found.accepts(abs(everyone.leads)), everyone.answers)


def _calibrated(world, folder, seed, size=1.0, **options):
    options = {"max_error": world.limit, "group": world.group(first_step=True), **options}
    data = world.labelled(folder, seed, size).for_a_test()
    return shaken.calibrate(world.model(folder), **data, **options, **ONE_PASS)


def calibrate(world, folder, seed):
    return _of_accepting(world, *_decided(_calibrated(world, folder, seed), world))


def calibrate_per_group(world, folder, seed):
    groups = world.group(first_step=True) or world.labelled(folder, seed).pictures.groups
    if world.pool:
        groups = "regex:.+"
    gate = _calibrated(world, folder, seed, per_group=True, group=groups)
    return _of_accepting(world, *_decided(gate, world, group=world.population.groups))


def calibrate_ranks(world, folder, seed):
    """The coarse answer is always right, which must hide no error of the fine ones."""

    def with_a_third_class(pixels):
        return np.pad(world.model(folder)(pixels), [(0, 0), (0, 1)], constant_values=-30)

    taxonomy = pa.table({"label": ["0", "1", "2"], "kind": ["either", "either", ""]})
    options = {"max_error": world.limit, "group": world.group(first_step=True), **ONE_PASS}
    data = world.labelled(folder, seed).for_a_test()
    gate = shaken.calibrate(with_a_third_class, **data, taxonomy=taxonomy, **options)
    decisions = shaken.triage(gate, world.population.images, on_drift="warn", **QUIET)
    is_fine = decisions.accepted & (np.array(decisions.rank) == "label")
    return _of_accepting(world, is_fine, world.population.answers)


def calibrate_misses(world, folder, seed):
    options = {"max_error": None, "max_miss": {"0": world.limit}, "score": "free-fusion"}
    accepted, answers = _decided(_calibrated(world, folder, seed, **options), world)
    everyone = world.population
    false = everyone.mean(accepted & (answers != 0), everyone.truth == 0) > world.limit
    return Outcome(false, useful=not false and everyone.mean(accepted) > world.best_coverage / 2)


def learn(world, folder, seed):
    """From a gate with a few honest labels, so that the world's reviews decide."""
    gate = _calibrated(world.at_first(), folder, seed)
    new = world.labelled(folder, seed)
    decisions = shaken.triage(gate, new.data, labels="none", spot_check=0.8, **QUIET)
    options = {"labels": new.reviews_of(decisions), "group": world.group(), **QUIET}
    with tempfile.TemporaryDirectory(dir=folder) as out:
        learnt = shaken.learn(gate, decisions, out=Path(out, "gate"), **options)
        return _of_accepting(world, *_decided(learnt, world))


@cache
def _running_gate(folder):
    """It accepts some of the pictures on which the model guesses, and so has errors to find."""
    return _calibrated(World(), folder, 0, 2.0, max_error=0.15)


def monitor(world, folder, seed):
    """Useful is an interval under 20 points wide."""
    gate, new = _running_gate(folder), world.labelled(folder, seed)
    options = {"labels": "none", "spot_check": 0.8, "on_drift": "warn", **QUIET}
    decisions = shaken.triage(shaken.recalibrate(gate), new.data, **options)
    found = shaken.monitor(gate, decisions, labels=new.reviews_of(decisions))
    wrong = (new.truth_of(decisions.image) != decisions.label)[decisions.accepted]
    error, (low, high) = wrong.sum() / max(len(wrong), 1), found.interval
    false = not low <= error <= high or found.status == ("holds" if error > 0.15 else "broken")
    return Outcome(false, useful=not false and high - low < 0.2)


def annotate(world, folder, seed):
    """Useful is a quarter of the labels from the model."""
    is_small = world.scenes == World.scenes and not world.pool  # people would label all of it
    pool = world.labelled(folder, seed, 2.0 if is_small else 1.0)
    options = {"answers": pool.table if pool.by_a_pool else pool.reviews, "classes": "0,1", **QUIET}
    if world.pool == "folders":
        options["labels"] = "folders"
        options["answers"] = lambda names: [pool.reviews[Path(name).name] for name in names]
    with tempfile.TemporaryDirectory(dir=folder) as out:
        options |= {"model": world.model(folder), "max_error": world.limit}
        rows = shaken.annotate(pool.data, out=out, **options).to_arrow().to_pydict()
    wrong = pool.truth_of(Path(name).name for name in rows["image"]) != rows["label"]
    by_model = np.array(rows["by"]) == "model"
    false = np.sum(wrong & by_model) > world.limit * by_model.sum()
    return Outcome(false, useful=not false and by_model.mean() > 0.25)


def _checked(world, folder, seed, old_model, limit):
    data = world.labelled(folder, seed).for_a_test()
    options = {"noise": "dark:0.1", "group": world.group(first_step=True)}
    baseline = shaken.audit(old_model, **data, **options, **QUIET)
    options = {"fail_if": f"clean_accuracy_drop>{limit:.4f}", "group": world.group()}
    return shaken.audit(world.model(folder), **data, baseline=baseline, **options, **QUIET).outcome


def check_a_worse_model(world, folder, seed):
    """It loses 1.5 times the limit, which a pass must rule out. Useful is a failure."""
    everyone = world.population
    loss = everyone.mean(everyone.answers != everyone.truth)
    outcome = _checked(world, folder, seed, perfect_model, loss / 1.5)
    return Outcome(outcome == "passed", useful=outcome == "failed")


def check_an_equal_model(world, folder, seed):
    """Useful is a pass."""
    outcome = _checked(world, folder, seed, equal_model, 0.7 * world.limit)
    return Outcome(outcome == "failed", useful=outcome == "passed")


def threshold(world, folder, seed):
    """Useful is a threshold that names one class alone in half of the pictures."""
    known, everyone = world.labelled(folder, seed, as_files=True), world.population
    scores = shaken.predict(world.model(folder), known.data, **QUIET)
    options = {"min_recall": 1 - world.limit, "images": known.data}
    group = GROUP if world.named else None
    # A blank cell would say that a picture holds no class, so a skipped one has no row.
    truth = {name: [label] for name, label in known.reviews.items() if label}
    found = shaken.threshold(scores, known.table if world.pool else truth, group=group, **options)
    if not found.certified:
        return Outcome()
    named = expit(np.outer(everyone.leads, [-1, 1])) >= found.to_dict()["tuned"]["threshold"]
    false = everyone.mean(named[np.arange(len(named)), everyone.truth]) < 1 - world.limit
    return Outcome(false, useful=not false and everyone.mean(named.sum(1) == 1) > 0.5)


JOBS = {
    "certify": certify,
    "calibrate": calibrate,
    "calibrate --max-miss": calibrate_misses,
    "calibrate --per-group": calibrate_per_group,
    "calibrate --taxonomy": calibrate_ranks,
    "learn": learn,
    "monitor": monitor,
    "annotate": annotate,
    "check, worse model": check_a_worse_model,
    "check, equal model": check_an_equal_model,
    "threshold": threshold,
}

_NO_ORIGINS = "It takes arrays, which don't say where a label or a score came from."
_NO_FOLDERS = "It takes no labels from folders."
NOT_APPLICABLE = {
    ("certify", "skipped hard cases"): "Its caller says for every image whether it was correct.",
    ("certify", "a reviewer who only confirms"): _NO_ORIGINS,
    ("certify", "a pool's labels.csv"): _NO_ORIGINS,
    ("certify", "a pool's folders"): _NO_ORIGINS,
    ("certify", "training images"): _NO_ORIGINS,
    ("calibrate --per-group", "a stuck frame"): "It is one group, and counts once in the promise.",
    ("calibrate --taxonomy", "training images"): "That world's model has only two classes.",
    ("learn", "a pool's folders"): _NO_FOLDERS,
    ("monitor", "a pool's folders"): _NO_FOLDERS,
    ("threshold", "a pool's folders"): _NO_FOLDERS,
    ("threshold", "a reviewer who only confirms"): "It suggests no labels.",
}
CELLS = [(job, world) for job in JOBS for world in WORLDS if (job, world) not in NOT_APPLICABLE]


def run(job, world, folder, seed):
    try:
        return Outcome(*map(bool, JOBS[job](WORLDS[world], Path(folder), seed)))
    except shaken.ShakenError:
        return Outcome(refused=True)
