"""A gate on real traffic: drift, spot checks, and what its guards cost in time."""

import time
from collections import Counter
from dataclasses import replace

import numpy as np
from common import RESNET18, cell, start
from scipy import ndimage

import shaken
from shaken._gate.certificate import accepted_at
from shaken._gate.drift import drift_feature_names
from shaken._gate.drift_detector import Traffic
from shaken._gate.gate import LiveGate, live_gate
from shaken._gate.monitor.promise import Checks, promise_status
from shaken._gate.passes.model_runner import ModelRunner
from shaken.stats.sequential import Lots

study = start(__file__, __doc__)


def time_of_the_ood_detector():
    rows = []
    for title, model, source, count in (
        ("cct-2", study.cct(), "cifar10", study.pick(60, 2000, 2000)),
        ("ResNet-18", study.pretrained(RESNET18), "imagenet-500", study.pick(60, 128, 128)),
    ):
        images, labels = study.pictures(source, count)
        ours = shaken.calibrate(model, (images, labels), max_error=0.2, score="max-softmax")
        stored, runner = live_gate(ours).stored, live_gate(ours).runner
        names = [name for name in stored.table.column_names if not name.startswith("sign/")]
        reducer = replace(runner.reducer, policy=replace(stored.policy, ood_detector=None))
        without = replace(stored, table=stored.table.select(names))
        plain = shaken.Gate(
            LiveGate.of(without, ModelRunner(runner.engine, reducer, runner.record))
        )
        seconds = np.zeros((study.pick(1, 7, 7), 2))
        for trial in seconds:
            for at, gate in enumerate((plain, ours)):
                started = time.perf_counter()
                gate(images)
                trial[at] = time.perf_counter() - started
        rows.append([title, *np.median(seconds, 0), np.median(seconds[:, 1] / seconds[:, 0])])
    study.table(
        "A one-pass gate's time", ["model", "without, s", "with the OOD detector, s", "ratio"], rows
    )


def slipped(images, share):
    """By this share of the side, down and to the right."""
    by = round(share * images.shape[1])
    return ndimage.shift(images, (0, by, by, 0)[: images.ndim], order=0, mode="nearest")


HARMS = {
    "slips by 4%": lambda images: slipped(images, 0.04),
    "slips by 10%": lambda images: slipped(images, 0.1),
    "blurs by 1 px": lambda images: ndimage.gaussian_filter(images, (0, 1, 1, 0)[: images.ndim]),
}


def drift(title, gate, images, labels, burst=1):
    """`images` are in file order. Their passes are made once, and replayed as many streams."""
    random, count = np.random.default_rng(0), len(images)

    def predicted(some):
        return live_gate(gate).runner.predict(live_gate(gate).runner.open(some))[0]

    def accepted(seen, at_once):
        """In calls of so many images, or with None as if there were no test."""
        sure = accepted_at(seen.scores, live_gate(gate).stored.threshold)
        gate.reset_drift()
        for start in range(0, len(seen), at_once) if at_once else ():
            rows = slice(start, start + at_once)
            call = seen[rows]
            drift_features = dict(
                zip(
                    drift_feature_names(call.drift_features.shape[1]),
                    call.drift_features.T,
                    strict=True,
                )
            )
            columns = call.log_odds, call.answers, call.foreign, sure[rows]
            traffic = Traffic([""] * len(call), call.hashes, drift_features, *columns)
            sure[rows] &= ~live_gate(gate).detector.follow(traffic, lambda names: {}).drifted
        return sure

    def error(seen, truth):
        wrong = (seen.answers != truth)[accepted(seen, None)]
        return wrong.mean() if len(wrong) else None

    ordinary = predicted(images)
    orders = {
        "shuffled": random.permutation(count),
        "in file order": np.arange(count),
        "sorted by class, as in folders": np.argsort(labels, kind="stable"),
    }
    study.table(
        f"{title}: the share of {count:,} ordinary images that is accepted; "
        f"their error is {cell(error(ordinary, labels))}",
        ["order", "no test", "triage", "one by one"],
        [
            [name, *(accepted(ordinary[rows], each).mean() for each in (None, count, 1))]
            for name, rows in orders.items()
        ],
    )

    before, changed, rows = study.pick(30, 150, 150), study.pick(30, 600, 600), []
    for name, harm in HARMS.items():
        spoilt = predicted(harm(images[-changed:]))
        for order in ("random", "by class"):
            counts = []
            for _ in range(study.pick(1, 10, 50)):
                after = random.permutation(np.arange(changed).reshape(-1, burst)).ravel()
                if order == "by class":
                    classes = np.unique(labels[-changed:][after], return_inverse=True)[1]
                    after = after[np.argsort(random.permutation(changed)[classes], kind="stable")]
                start = burst * random.integers((count - changed - before) // burst + 1)
                stream = live_gate(gate).stored.policy.unread(before + changed)
                stream[:before], stream[before:] = ordinary[start : start + before], spoilt[after]
                counts.append([accepted(stream, n)[before:].sum() for n in (None, len(stream), 1)])
            cells = [f"{np.median(each):g} ({each.max()})" for each in np.transpose(counts)]
            rows.append([name, order, error(spoilt, labels[-changed:]), counts[0][0], *cells[1:]])
    study.table(
        f"{title}: how many of {changed} images are accepted after a change; median (most)",
        ["the camera", "order", "error", "no test", "triage", "one by one"],
        rows,
    )


def drift_of_digits():
    """Calibrated on the file's first images. Its second half is by other writers, in runs."""
    images, labels = study.pictures("mnist", None)
    rows = np.argsort(np.random.default_rng(0).permutation(len(labels)))  # undoes its shuffle
    rows, known = rows[: study.pick(260, None, None)], study.pick(200, 2000, 2000)
    images, labels = np.stack(images)[rows], labels[rows]
    gate = shaken.calibrate(study.linear(), (images[:known], labels[:known]), max_error=0.05)
    drift("MNIST, linear", gate, images[known:], labels[known:])


def numbered(labels, gate):
    return np.array([gate.classes.index(label) for label in labels])


def drift_of_blood():
    model, images, labels = study.blood()
    known, count = study.pick((100, 160), (1000, 3000), (1000, None))
    gate = shaken.calibrate(model, (images[:known], labels[:known]), max_error=0.05, passes=1)
    drift("Blood, ResNet-18", gate, images[known:count], numbered(labels[known:count], gate))


def drift_of_signs():
    """The tracks that the model has not seen calibrate and are the traffic, in turns."""
    model, images, labels = study.signs()
    known = np.arange(len(labels)) // 30 % 2 == 0
    gate = shaken.calibrate(model, (images[known], labels[known]), max_error=0.2, passes=1)
    drift("Signs, cct-2", gate, images[~known], numbered(labels[~known], gate), burst=30)


def spot_checks():
    """Batches of 1,000 accepted images, of which a tenth is drawn. Their errors are fixed."""
    random, repeats, rows = np.random.default_rng(0), study.pick(5, 1000, 1000), []
    in_bursts = 30 * random.multinomial(170, [0.01] * 100)
    for title, wrong in {
        "10 at 2.5%": [25] * 10,
        "100 at the limit of 5%": [50] * 100,
        "100 at 5.1% in all, in bursts of 30": in_bursts,
        "1 at 20%": [200],
        "2 at 15%": [150] * 2,
        "10 at 4%, then 2 at 15%": [40] * 10 + [150] * 2,
        "100 at 4%, then 2 at 15%": [40] * 100 + [150] * 2,
    }.items():
        lots, found = Lots(np.full(len(wrong), 1000), np.full(len(wrong), 0.1)), []
        for _ in range(repeats):
            errors, right = random.binomial([wrong, lots.images - wrong], lots.chances)
            checks = Checks(lots, errors + right, errors, 0 * errors)
            found.append(promise_status(checks, 0.05, 0.05, 0.05).status)
        rows.append(
            [title, *(found.count(each) / repeats for each in ("holds", "unknown", "broken"))]
        )
    study.table(f"Spot checks, {repeats} times", ["batches", "holds", "unknown", "broken"], rows)


def actions_in_the_grid():
    """A sheet takes one action. An odd picture takes two, or three if its class is not offered."""
    model, images, labels = study.blood()
    known, count = study.pick((100, 160), (1000, 2400), (1000, None))
    gate = shaken.calibrate(model, (images[:known], labels[:known]), max_error=0.03)
    report = study.work("queue.html")
    found = shaken.triage(
        gate, images[known:count], report=report, spot_check=study.pick(0, None, None)
    )
    queue = found._page().queue.images
    grid = [(each.choices, labels[known + int(each.image)]) for each in queue if each.grid]
    odd = sum(2 + (label not in choices) for choices, label in grid if label != choices[0])
    sheets = sum(-(-same // 24) for same in Counter(choices[0] for choices, _ in grid).values())
    row = [len(queue), len(grid), (odd + sheets) / max(len(grid), 1)]
    study.table("Blood at 3%", ["queue", "in the grid", "actions a picture there"], [row])


PARTS = {
    "time": time_of_the_ood_detector,
    "drift-digits": drift_of_digits,
    "drift-blood": drift_of_blood,
    "drift-signs": drift_of_signs,
    "checks": spot_checks,
    "grid": actions_in_the_grid,
}
for name, part in PARTS.items():
    if study.wants(name):
        part()
