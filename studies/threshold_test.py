"""How much `shaken.certify` accepts, beside two simpler rules and MAPIE, and how often it errs."""

import csv
import warnings

import numpy as np
from common import start
from mapie.risk_control import BinaryClassificationController
from replay import save_passes
from scipy.stats import binom

import shaken

study = start(__file__, __doc__)
SIZES = study.pick([100], [300, 1000, 3000], [300, 1000, 3000])
REPEATS, REPEATS_OF_MAPIE = study.pick((2, 1), (1000, 100), (4000, 1000))
RULES = {"one start": {0: 1.0}, "three starts": {0.08: 0.2, 0.3: 0.5, 0.65: 0.3}}


def columns(name):
    with (study.data / "predictions" / name).open(newline="") as file:
        header, *rows = csv.reader(file)
    return dict(zip(header, np.array(rows).T, strict=True))


def imagenet():
    table = columns("imagenet.csv")
    return table["confidence"].astype(float), table["prediction"] == table["label"], 0.05


def cifar10():
    """Judged by one of CIFAR-10H's people for each image."""
    table, truth = columns("cifar10-scores.csv"), columns("cifar10-labels.csv")
    assert np.array_equal(table.pop("image"), truth["image"])
    scores = np.array(list(table.values()), float).T
    return scores.max(1), np.array(list(table))[scores.argmax(1)] == truth["one_reviewer"], 0.05


def plankton():
    passes = save_passes(*study.plankton(), study.work("passes-plankton.npz"))
    return passes.all.clean["log_odds"].astype(float), passes.all.answers == passes.labels, 0.1


def by_rule(scores, correct, limit, starts):
    """Wiens's procedure over the gaps between the scores, from these shares of the sample.

    No start lies before the first count at which a quarter of the allowed errors pass easily.
    """
    ranked, counts = np.sort(scores)[::-1], np.arange(1, len(scores) + 1)
    errors = np.cumsum(~correct[np.argsort(-scores)])
    easy = binom.cdf(counts * limit // 4, counts, limit)
    earliest = counts[np.argmax(easy <= (0.01 if easy.min() <= 0.01 else 0.05))]
    gaps = counts[np.append(np.diff(ranked) < 0, True)]
    levels, level, threshold = np.zeros(len(gaps)), 0, np.inf
    for place, share in starts.items():
        levels[np.searchsorted(gaps, max(place * len(scores), earliest))] += 0.05 * share
    p_values = binom.cdf(errors[gaps - 1], gaps, limit)
    for count, p_value, added in zip(gaps, p_values, levels, strict=True):
        level = level + added if p_value <= level + added else 0
        threshold = ranked[count - 1] if level else threshold
    return threshold


def by_mapie(scores, correct, limit):
    """Its default Bonferroni–Holm, on a hundred quantiles of the scores."""
    quantiles = np.quantile(scores, np.arange(100) / 100, method="lower")
    places = np.searchsorted(quantiles, scores, "right") / 100 - 0.005
    control = BinaryClassificationController(
        lambda rows: np.hstack([1 - rows, rows]), "precision", 1 - limit, 0.95
    )
    with warnings.catch_warnings(action="ignore"):
        valid = control.calibrate(places[:, None], correct.astype(int)).valid_predict_params
    return quantiles[round(100 * np.min(valid))] if len(valid) else np.inf


def compare_on(name, scores, correct, limit):
    """The table is the population: samples are drawn from it, and true errors taken on all."""
    ranked, errors = np.sort(scores), np.cumsum(~correct[np.argsort(-scores)])

    def judged(threshold):
        accepted = len(ranked) - np.searchsorted(ranked, np.inf if threshold is None else threshold)
        return accepted / len(ranked), accepted > 0 and errors[accepted - 1] > limit * accepted

    rows = []
    for size in SIZES:
        found = {}
        for repeat in range(REPEATS):
            drawn = np.random.default_rng([size, repeat]).integers(len(scores), size=size)
            sample = scores[drawn], correct[drawn], limit
            thresholds = {"shaken": shaken.certify(*sample).threshold}
            thresholds |= {rule: by_rule(*sample, starts) for rule, starts in RULES.items()}
            if repeat < REPEATS_OF_MAPIE:
                thresholds["MAPIE"] = by_mapie(*sample)
            for rule, threshold in thresholds.items():
                found.setdefault(rule, []).append(judged(threshold))
        rows += [[size, rule, *np.mean(each, 0).tolist()] for rule, each in found.items()]
    within = np.flatnonzero(errors <= limit * np.arange(1, len(errors) + 1))
    study.table(
        f"{name} at {limit:.0%}: accuracy {correct.mean():.3f}, and an oracle accepts "
        f"{(within.max(initial=-1) + 1) / len(scores):.3f}",
        ["labels", "rule", "coverage", "false certificates"],
        rows,
    )


for source in (imagenet, cifar10, plankton):
    if study.wants(source.__name__):
        compare_on(source.__name__, *source())
