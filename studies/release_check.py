"""How often does a release check pass equally good models, and a model that is worse?"""

import numpy as np
import torch
from common import start

import shaken
from shaken.stats.estimate import Estimate
from shaken.stats.paired import FAILED, PASSED, UNDECIDED, Loss, outcomes

study = start(__file__, __doc__)
LIMIT = 0.02
SIZES = study.pick([100], [500, 2000, 5000, 10_000], [500, 2000, 5000, 10_000])
REPEATS = study.pick(3, 400, 2000)


def right_answers(data, inputs, seed):
    """Of a small network, as (settings, images). The first setting is the clean pass."""
    torch.manual_seed(seed)
    layers = torch.nn.Linear(inputs, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10)
    model = shaken.train(
        torch.nn.Sequential(torch.nn.Flatten(), *layers),
        study.data / data,
        out=study.work(f"perceptron-{data}-{seed}"),
        epochs=study.pick(1, 3, 10),
        limit=study.pick(100, 20_000, None),
        seed=seed,
    )
    out, count = study.work(f"release-{data}-{seed}"), study.pick(20, 3000, None)
    audit = shaken.audit(model, study.data / data, out=out, noise="camera", draws=1, limit=count)
    table = audit.to_pandas()
    harmed = table.accuracy.to_numpy().reshape(len(audit.results), -1)
    return np.vstack([(table.label == table.prediction)[: harmed.shape[1]], harmed])


def outcome(random, gaps, images, drop):
    """Tossing each image's two answers to the two models makes them equally good."""
    lost = gaps[:, random.integers(gaps.shape[1], size=images)] * random.choice([-1, 1], images)
    # The drop is at one setting alone, the one where chance hides it best.
    worst = np.abs(gaps).mean(1).argmax()
    differing = np.abs(gaps[worst]).mean()
    lost[worst, random.random(images) < drop / max(differing, drop, 1e-9)] **= 2
    losses = [Loss(Estimate.fixed(each), LIMIT, each.mean() > LIMIT) for each in lost]
    found = outcomes(losses)
    return next(each for each in (FAILED, UNDECIDED, PASSED) if each in found)


for data, inputs in {"mnist": 28 * 28, "cifar10": 3 * 32 * 32}.items():
    gaps = right_answers(data, inputs, 0) - right_answers(data, inputs, 1)
    random, rows = np.random.default_rng(0), []
    for images in SIZES:
        rows.append([images])
        for drop in (0, 1.5 * LIMIT):
            found = np.array([outcome(random, gaps, images, drop) for _ in range(REPEATS)])
            rows[-1] += [float(np.mean(found == each)) for each in (PASSED, UNDECIDED, FAILED)]
    low, high = np.quantile(np.abs(gaps).mean(1), [0, 1])
    columns = [
        f"{pair}: {each}"
        for pair in ("equal", "3 points worse")
        for each in (PASSED, UNDECIDED, FAILED)
    ]
    study.table(
        f"{data}: just one model is right on {low:.0%} to {high:.0%}", ["images", *columns], rows
    )
