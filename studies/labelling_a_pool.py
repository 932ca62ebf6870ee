"""How much of a pool people label with `annotate`, beside two baselines at their best sizes."""

import copy
import json
import socket
import threading
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import httpx
import numpy as np
from common import RESNET18, start
from pyarrow import csv

import shaken
from shaken._annotate.job import PoolJob
from shaken._annotate.planner import PoolPlanner
from shaken._annotate.selection import question_order
from shaken._data.images import Labels
from shaken._data.open import DataOptions
from shaken._engine.options import RunOptions
from shaken._train.learners import Examples, ModelSelection, margins_of

study = start(__file__, __doc__)
POOLS = {"blood": (None, 0.02), "signs": ("train", 0.02), "mnist": ("test", 0.01)}
SEEDS = study.pick([1], [1, 2, 3], [1, 2, 3])
SAMPLES = study.pick([20], [200, 400, 600, 800, 1200, 1600, 2400], range(200, 3001, 200))
SECONDS_A_LABEL = study.pick(0.05, 2, 2)
MODEL = study.pretrained(RESNET18) if study.size == "tiny" else None


def opened(name):
    images = DataOptions(split=POOLS[name][0], limit=study.pick(60, None, None)).open(
        study.data / name
    )
    return replace(images, labels=None), np.array(images.labels.each())


def kept(name, compute):
    path = study.work(f"{name}.json")
    if not path.exists():
        found = compute()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(found))
    return json.loads(path.read_text())


def as_reviewed(truth, share, seed):
    """A reviewer's labels, of which this share is another class at random."""
    names, codes = np.unique(truth, return_inverse=True)
    random = np.random.default_rng([seed, 1])
    slips = (random.random(len(truth)) < share) * random.integers(1, len(names), len(truth))
    return names[(codes + slips) % len(names)]


def review(port, labels, planners, has_ended):
    """With the page's requests, one label at a time, and without waiting for a training.

    Only while the job reads or trains does the pace make a difference, so only then is it kept.
    """
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as client:
        while not has_ended.is_set():
            is_waiting = True
            with suppress(httpx.TransportError):  # before the server starts, and after it stops
                queue = client.get("/queue").json()
                if queue["finished"]:
                    return
                is_waiting = not queue["images"]
                for each in queue["images"][:1]:
                    sent = {"image": each["image"], "picture": each["picture"]}
                    client.post("/verdicts", json=[sent | {"label": labels[each["image"]]}])
            is_busy = not planners or planners[0].is_training or is_waiting
            has_ended.wait(SECONDS_A_LABEL if is_busy else 0)


def annotated(name, seed, errs=0.0):
    """`errs` is a share of the limit. It keeps each round's answers, to replay TBAL's rule on."""
    (images, truth), limit = opened(name), POOLS[name][1]
    given, rounds, planners = as_reviewed(truth, errs * limit, seed), [], []
    read, adopt, started = PoolJob._read, PoolPlanner.adopt, time.process_time()

    def reading(job):
        read(job)
        planners.append(job.planner)

    def recording(planner, ranking, rows):
        answers = list(map(planner.ledger.name_of, ranking.choices[:, 0].tolist()))
        rounds.append([rows.tolist(), answers, ranking.margins.tolist()])
        adopt(planner, ranking, rows)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    has_ended, labels = threading.Event(), dict(zip(images.ids, given.tolist(), strict=True))
    threading.Thread(target=review, args=(port, labels, planners, has_ended)).start()
    try:
        with (
            patch.object(PoolJob, "_read", reading),
            patch.object(PoolPlanner, "adopt", recording),
            patch("webbrowser.open"),
            patch("shaken._annotate.job._SECONDS_WITHOUT_A_PAGE", 0),
        ):
            out = study.work(f"pool-{name}-{seed}-{errs}")
            options = {"max_error": limit, "model": MODEL, "seed": seed, "port": port}
            found = shaken.annotate(images, classes=sorted(set(truth)), out=out, **options)
    finally:
        has_ended.set()
    wrong = np.sum(np.array(found.to_arrow()["label"]) != given) / max(found.by_model, 1)
    seconds = time.process_time() - started
    return found.to_dict() | {"error": wrong, "seconds": seconds, "log": rounds}


def taught(selection, images, truth, rows):
    names, codes = np.unique(truth[rows], return_inverse=True)
    examples = Examples(images, rows, codes, tuple(names.tolist()))
    return selection.fit(examples, np.ones(len(rows), bool))[0]


def on_the_rest(learner, truth, rows):
    """The other rows, whether it is wrong on each, and what it saw there."""
    rest = np.setdiff1d(np.arange(len(truth)), rows)
    seen = learner.predict(rest)
    return rest, np.unique(truth[rows])[seen.probabilities.argmax(1)] != truth[rest], seen


def thresholded(wrong, margins, limit):
    """A random sample certifies a threshold, and people label all below. At the best size of it."""
    random, costs = np.random.default_rng(0), []
    for size in (size for size in SAMPLES if size < len(wrong)):
        left = []
        for _ in range(study.pick(2, 40, 200)):
            sample, others = np.split(random.permutation(len(wrong)), [size])
            found = shaken.certify(margins[sample], ~wrong[sample], limit)
            left.append(np.sum(~found.accepts(margins[others])))
        costs.append(size + np.mean(left))
    return float(min(costs, default=len(wrong)))


def on_random_samples(name, seed):
    """The same learner through rounds of the same sizes, so that it trains as long."""
    (images, truth), costs = opened(name), {}
    order = np.random.default_rng(seed).permutation(len(truth))
    selection = ModelSelection(MODEL, images, RunOptions(), seed)
    size = study.pick(30, *[max(160, 5 * len(set(truth)))] * 2)
    while size < min(costs.values(), default=len(truth)):
        rows = np.sort(order[:size])
        learner = taught(selection, images, truth, rows)
        if size >= study.pick(0, 600, 0):
            _, wrong, seen = on_the_rest(learner, truth, rows)
            costs[size] = size + thresholded(wrong, margins_of(seen.probabilities), POOLS[name][1])
            if costs[size] > min(costs.values()):
                break
        size += max(int(0.35 * size), 100)
    return costs


def tbal_threshold(wrong, margins, limit):
    order = np.argsort(-margins)
    above = np.arange(1, len(order) + 1)
    error = np.cumsum(wrong[order]) / above
    passes = (above > 10) & (error + 0.25 * np.sqrt(error * (1 - error)) <= limit)
    return margins[order][passes].min(initial=np.inf)


def by_tbal(rounds, truth, limit, size, random):
    """People's share and the true error, if it stops after each round and people do the rest."""
    validates = np.isin(np.arange(len(truth)), random.permutation(len(truth))[:size])
    given, found = np.full(len(truth), "", truth.dtype), []
    for rows, answers, margins in (map(np.array, each) for each in rounds):
        is_open = given[rows.astype(int)] == ""
        for answer in np.unique(answers):
            own = is_open & (answers == answer)
            tested = own & validates[rows]
            cut = tbal_threshold(truth[rows[tested]] != answer, margins[tested], limit)
            given[rows[own & (margins >= cut)]] = answer
        by_model = (given != "") & ~validates & np.isin(np.arange(len(truth)), rows)
        found.append(
            [1 - by_model.mean(), np.sum((given != truth)[by_model]) / max(by_model.sum(), 1)]
        )
    return found


def best_tbal(run, truth, limit):
    random = np.random.default_rng(0)
    tried = [
        np.mean([by_tbal(run["log"], truth, limit, size, random) for _ in range(5)], 0)
        for size in SAMPLES
    ]
    return min(np.vstack(tried).tolist())


def compare_on(name):
    truth, limit, rows = opened(name)[1], POOLS[name][1], []
    for seed in SEEDS:
        run = kept(f"annotated-{name}-{seed}", partial(annotated, name, seed))
        costs = kept(f"random-{name}-{seed}", partial(on_random_samples, name, seed))
        ours = run["by_person"] / len(truth), run["error"], run["checks"], run["seconds"] / 60
        rows.append([*ours, min(costs.values()) / len(truth), *best_tbal(run, truth, limit)])
    header = [
        "seed",
        "people",
        "true error",
        "checks",
        "core-minutes",
        "random",
        "TBAL",
        "its error",
    ]
    rows = [
        [*each]
        for each in zip(
            [*SEEDS, "mean"],
            *np.vstack([rows, np.mean(rows, 0)]).T.round(4).astype(str),
            strict=True,
        )
    ]
    study.table(f"{name} at {limit:.0%}", header, rows)


def reviewers():
    """On blood, a perfect one beside one who errs on a quarter of the limit."""
    for errs, name in ((0.0, "annotated"), (0.25, "erring")):
        for seed in SEEDS:
            run = kept(f"{name}-blood-{seed}", partial(annotated, "blood", seed, errs))
            figures = run["by_person"] / run["images"], run["error"], run["checks"], run["attempts"]
            yield [errs * POOLS["blood"][1], seed, *figures, run["seconds"] / 60]


def with_a_taxonomy(seed, has_one):
    """Plankton at 10%, with the true labels as answers."""
    path, started = study.data / "plankton", time.process_time()
    images = DataOptions(limit=study.pick(60, None, None)).open(path)
    truth = np.array(images.labels.each())
    found = shaken.annotate(
        images,
        max_error=0.1,
        taxonomy=path / "taxonomy.csv" if has_one else None,
        answers=dict(zip(images.ids, truth.tolist(), strict=True)),
        out=study.work(f"pool-plankton-{seed}-{has_one}"),
        model=MODEL,
        seed=seed,
    )
    tree = {row["label"]: row for row in csv.read_csv(path / "taxonomy.csv").to_pylist()}
    label, by, rank = (np.array(found.to_arrow()[name]) for name in ("label", "by", "rank"))
    wrong = label != [tree[own][at] for own, at in zip(truth, rank, strict=True)]
    figures = [found.by_person / len(truth)]
    for own in ((by == "model") & (rank == "label"), (by == "model") & (rank != "label")):
        figures += [own.mean(), wrong[own].sum() / max(own.sum(), 1)]
    return [*figures, (time.process_time() - started) / 60]


def from_predictions(table, seed):
    out = study.work(f"pool-predictions-{seed}")
    truth = dict(zip(map(str, table["image"]), map(str, table["label"]), strict=True))
    found = shaken.annotate(table, model=table, answers=truth, max_error=0.05, out=out, seed=seed)
    wrong = sum(row["label"] != truth[row["image"]] for row in found.to_arrow().to_pylist())
    return [found.by_person / len(table), wrong / max(found.by_model, 1)]


def by_pac_labels(wrong, size, random, limit=0.05):
    """Of rows from the surest down. A random sample bounds the loss above each threshold.

    The bound is the normal one. The loss is held to the limit among the rows that the model labels,
    and it gets the loosest threshold that passes, with no price for trying them all.
    """
    is_drawn = np.isin(np.arange(len(wrong)), random.permutation(len(wrong))[:size])
    loss = np.cumsum(wrong & is_drawn) / size
    bound = loss + 1.645 * np.sqrt(loss * (1 - loss) / size)
    passes = np.flatnonzero(bound * len(wrong) <= limit * np.arange(1, len(wrong) + 1))
    by_model = ~is_drawn & (np.arange(len(wrong)) <= passes.max(initial=-1))
    error = wrong[by_model].sum() / max(by_model.sum(), 1)
    return 1 - by_model.mean(), error, error > limit


def saved_predictions():
    table = csv.read_csv(study.data / "predictions/imagenet.csv")[: study.pick(100, None, None)]
    for seed in SEEDS:
        figures = kept(f"predictions-{seed}", partial(from_predictions, table, seed))
        yield [f"annotate, seed {seed}", *figures, None]
    order, random = np.argsort(-np.array(table["confidence"])), np.random.default_rng(0)
    wrong = (np.array(table["prediction"]) != np.array(table["label"]))[order]
    for size in study.pick([20], *[[1000, 2000, 3000, 5000, 8000]] * 2):
        runs = [by_pac_labels(wrong, size, random) for _ in range(study.pick(2, 400, 2000))]
        yield [f"PAC labels, {size:,} drawn", *np.mean(runs, 0)]


def ways_of_asking(seed):
    """One round on blood. A model from 400 random cells asks for 400 more, and learns them."""
    (images, truth), size, found = opened("blood"), study.pick(15, 400, 400), {}
    random, first = np.random.default_rng(seed), ModelSelection(MODEL, images, RunOptions(), seed)
    known = np.sort(random.permutation(len(truth))[:size])
    learner = taught(first, images, truth, known)
    rest, wrong, seen = on_the_rest(learner, truth, known)
    model = learner.trained()[0].loaded if learner.trained() else MODEL
    votes = shaken.audit(
        model, images.take(rest), noise="views", sigma=0.2, draws=study.pick(2, 10, 10)
    )
    orders = {
        "margin of pooled views": question_order(
            margins_of(seen.probabilities), seen.features, size
        ),
        "vote entropy": np.lexsort(
            [random.random(len(rest)), -np.array(votes.to_arrow()["entropy"])]
        ),
    }
    for way, order in orders.items():
        first.best = copy.copy(learner)  # each way goes on from the same model
        rows = np.union1d(known, rest[order[:size]])
        _, still_wrong, after = on_the_rest(taught(first, images, truth, rows), truth, rows)
        cost = len(rows) + thresholded(still_wrong, margins_of(after.probabilities), 0.02)
        found[way] = [wrong[order[:size]].mean(), still_wrong.mean(), cost / len(truth)]
    return found


def recipes():
    """Gates on a ResNet-18 that was tuned on 400 cells, with 1,000 labels, on 2,000 others."""
    (images, truth), found = opened("blood"), {}
    images = replace(images, labels=Labels.of(truth))
    parts = np.split(np.arange(len(truth)), [400, 1400, 3400])
    training, labelled, new = map(images.take, parts[:3])
    for recipe in ("views", "paper"):
        out = study.work(f"recipe-{recipe}")
        model = shaken.train(RESNET18, training, out=out, recipe=recipe, size=64)
        gate = shaken.calibrate(model, labelled, max_error=0.03)
        runs = [
            shaken.triage(g, new).to_dict()
            for g in (gate, shaken.recalibrate(gate, max_error=0.02))
        ]
        found[recipe] = [
            runs[0]["accuracy"],
            *(run[key] for run in runs for key in ("coverage", "error")),
        ]
    return found


for pool in filter(study.wants, list(POOLS)[: study.pick(1, None, None)]):
    compare_on(pool)
if study.wants("reviewers"):
    header = ["the reviewer errs on", "seed", "people", "error", "checks", "attempts", "minutes"]
    study.table("Reviewers", header, list(reviewers()))
if study.wants("predictions"):
    header = ["rule", "people", "true error", "runs over the limit"]
    study.table("Saved predictions", header, list(saved_predictions()))
if study.wants("taxonomy") and study.size != "tiny":
    header = ["taxonomy", "people", "fine", "their error", "coarse", "their error", "minutes"]
    rows = [
        [has_one, *kept(f"plankton-{has_one}", partial(with_a_taxonomy, 1, has_one))]
        for has_one in (True, False)
    ]
    study.table("Plankton at 10%", header, rows)
if study.wants("asking"):
    ways = kept("asking", lambda: ways_of_asking(1))
    header = ["asked by", "wrong among the asked", "wrong among the rest, after", "people"]
    study.table("Ways of asking", header, [[way, *figures] for way, figures in ways.items()])
if study.wants("recipes") and study.size != "tiny":
    header = ["recipe", "accuracy", "accepted at 3%", "its error", "at 2%", "its error"]
    study.table("Recipes", header, [[name, *row] for name, row in kept("recipes", recipes).items()])
