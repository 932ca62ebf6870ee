"""What the gate gains over a softmax threshold, on images that none of its choices has seen."""

import numpy as np
from common import RESNET18, bootstrap, start
from replay import plain_cut, save_passes
from scipy.special import softmax

import shaken
from shaken._gate.certificate import Promise, fit_sets
from shaken._gate.fitting.search import Search
from shaken._gate.recording import log_p_of_label
from shaken.stats.selective import aurc

study = start(__file__, __doc__)
SEARCHES = {"one pass": Search(passes=1), "model": Search(), "best": Search(answer="best")}
LIMITS = (0.01, 0.02, 0.03, 0.05, 0.1, 0.15, 0.2)
REPEATS = study.pick(2, 300, 1000)
MODELS = {
    "cct-2": (study.cct, "cifar10"),
    "imagenet": (lambda: study.pretrained(RESNET18), "imagenet-500"),
}


def passes_of(name):
    path = study.work(f"passes-{name}.npz")
    if path.exists():
        return save_passes(None, None, path)
    if name == "blood":
        model, images, labels = study.blood()
        return save_passes(model, (images[:4000], labels[:4000]), path)
    if name == "plankton":
        model, images = study.plankton()
        return save_passes(model, images.take(np.arange(4000)), path)
    if name == "cifar10":
        return save_passes(study.fine_tuned(), study.pictures(name, 4000), path)
    model, source = MODELS[name]
    return save_passes(model(), study.pictures(source, study.pick(60, None, None)), path)


def free_scores(passes):
    """Max softmax, and MaxLogit-pNorm with the p that suits these very images best."""
    clean, right = passes.all.clean, passes.all.answers == passes.labels
    normed = min(clean["normed_logit"].T, key=lambda scores: aurc(scores, right))
    return {"max softmax": clean["log_odds"], "MaxLogit-pNorm": normed}, right


def ranking(name):
    """Each half of the images calibrates a gate that is rated on the other half."""
    passes = passes_of(name)
    free, model_right = free_scores(passes)
    baseline = min(free, key=lambda each: aurc(free[each], model_right))
    count, rows = len(passes.labels), []
    for title, search in SEARCHES.items():
        rated, spent = [], []
        for seed in range(study.pick(1, 3 if count > 1000 else 10, 10)):
            halves = np.array_split(np.random.default_rng(seed).permutation(count), 2)
            for known, new in (halves, halves[::-1]):
                found = passes.fit(known, search, seed).predict(new)
                rated.append((new, found.log_odds, found.answers == passes.labels[new]))
                spent.append(found.passes.mean())

        def change(sample, rated=rated):
            """On a resample of the images, the same for the gate and for the baseline."""
            times, ours, theirs = np.bincount(sample, minlength=count), 0, 0
            for new, scores, right in rated:
                places = np.arange(len(new)).repeat(times[new])
                ours += aurc(scores[places], right[places])
                theirs += aurc(free[baseline][new[places]], model_right[new[places]])
            return 100 * (ours / (theirs + 1e-12) - 1)

        accuracy = float(np.mean([right.mean() for _, _, right in rated]))
        rows.append([title, bootstrap(change, count, 1), float(np.mean(spent)), accuracy])
    study.table(
        f"{name}: AURC against {baseline} ({aurc(free[baseline], model_right):.4f}; accuracy "
        f"{model_right.mean():.3f}), with {count // 2} labels",
        ["gate", "change in %", "passes", "accuracy"],
        rows,
    )


def repeated_gates(passes, labels, search):
    """The test set is the population, and each gate's labels are drawn from it anew.

    A fitted score serves ten draws of certifying images, since the guarantee holds for any score.
    """
    everything, gate = np.arange(len(passes.labels)), None
    for repeat in range(REPEATS):
        known = np.random.default_rng([labels, repeat]).choice(everything, labels)
        if gate is None or repeat % 10 == 0 or not gate.fitted:
            gate = passes.fit(known, search, repeat)
            population, certifying = gate.scored(everything), gate.certifying
        else:
            certifying = known[: len(gate.certifying)]
        yield known, gate, population[certifying], population


def promises(name, limit, sizes):
    passes = passes_of(name)
    scores, wrong = passes.all.clean["log_odds"], passes.all.answers != passes.labels
    rows = []
    for labels in sizes:
        plain = {}
        for title, search in SEARCHES.items():
            shares, false = [], 0
            for repeat, (known, gate, tested, new) in enumerate(
                repeated_gates(passes, labels, search)
            ):
                accepted = gate.accepts(tested, new, limit)
                shares.append(accepted.mean())
                false += new.wrong[accepted].sum() > limit * accepted.sum()
                if repeat not in plain:
                    plain[repeat] = scores >= plain_cut(scores[known], wrong[known], limit)
            gain = np.array(shares) - np.mean(list(plain.values()), 1)
            gained = bootstrap(lambda some, gain=gain: 100 * gain[some].mean(), REPEATS, 1)
            rows.append([labels, title, float(np.mean(shares)), gained, false])
        false = sum(wrong[each].sum() > limit * each.sum() for each in plain.values())
        rows.append(
            [labels, "plain max softmax", float(np.mean(list(plain.values()))), None, false]
        )
    study.table(
        f"{name}: certified at {limit:.0%}, {REPEATS} times",
        ["labels", "gate", "coverage", "points over the plain test", "false certificates"],
        rows,
    )


def sparing_views(name, limits, labels=600):
    """The default, which gives sure images no views, against the same gate with views for all."""
    passes, rows = passes_of(name), []
    everything = np.arange(len(passes.labels))
    for limit in limits:
        found = np.zeros((study.pick(2, 100, 1000), 2, 2))
        for repeat, both in enumerate(found):
            known = np.random.default_rng([1, repeat]).choice(everything, labels)
            for each, max_error in zip(both, (None, limit), strict=True):
                gate = passes.fit(known, Search(answer="best", max_error=max_error), repeat)
                new = gate.scored(everything)
                accepted = gate.accepts(new[gate.certifying], new, limit)
                each[:] = accepted.mean(), gate.predict(known).passes.mean()
        change = 100 * (found[:, 1, 0] - found[:, 0, 0])
        points = bootstrap(lambda some, change=change: change[some].mean(), len(change), 1)
        rows.append([f"{limit:.0%}", *found.mean(0).ravel().tolist(), points])
    study.table(
        f"{name}: {labels} labels, accuracy {np.mean(passes.all.answers == passes.labels):.3f}",
        ["limit", "coverage, views for all", "passes", "coverage", "passes", "change in points"],
        rows,
    )


def choosing_a_limit(name, sizes):
    """Users who pick a limit after seeing each one's coverage."""
    passes, rows = passes_of(name), []
    for labels in sizes:
        seen, broken = np.zeros((2, REPEATS, len(LIMITS)))
        for repeat, (_, _, tested, new) in enumerate(
            repeated_gates(passes, labels, SEARCHES["best"])
        ):
            for at, limit in enumerate(LIMITS):
                cut = tested.threshold(Promise(limit, 0.95))
                if cut is not None:
                    seen[repeat, at] = np.mean(tested.log_odds >= cut)
                    broken[repeat, at] = new.wrong[new.log_odds >= cut].mean() > limit
        choices = [
            (seen > 0).argmax(1),
            (seen >= 0.6).argmax(1),
            (seen - 3 * np.array(LIMITS)).argmax(1),
            np.diff(seen, prepend=0).argmax(1),
        ]
        false = [int(broken[np.arange(REPEATS), chosen].sum()) for chosen in choices]
        rows.append([labels, *false, int(broken.any(1).sum())])
    study.table(
        f"{name}: false certificates in {REPEATS}, by how the limit is chosen",
        ["labels", "the strictest", "the strictest with 60%", "an error costs 3 reviews",
         "the largest step", "any of the seven"],
        rows,
    )  # fmt: skip


def candidate_sets(name, level=0.98):
    from mapie.classification import SplitConformalClassifier
    from sklearn.base import BaseEstimator, ClassifierMixin

    passes = passes_of(name)
    probabilities = softmax(passes.logits[:, 0].astype(float), 1)

    class PlainModel(ClassifierMixin, BaseEstimator):
        classes_ = np.arange(probabilities.shape[1])

        def fit(self, rows, labels):
            return self

        def predict_proba(self, rows):
            return probabilities[rows[:, 0]]

        def predict(self, rows):
            return self.predict_proba(rows).argmax(1)

    found = []
    for seed in range(study.pick(0, 10, 30)):
        known, new = np.array_split(np.random.default_rng(seed).permutation(len(passes.labels)), 2)
        gate = passes.fit(known, SEARCHES["best"], seed)
        tested, fresh = (passes.evidence(rows, gate.views) for rows in (gate.certifying, new))
        of_label = log_p_of_label(gate.policy(tested), passes.labels[gate.certifying])
        sets = fit_sets(level, of_label, np.zeros(len(tested), bool), True)
        found_new, classes, labels = (
            gate.policy(fresh),
            fresh.shortlists.classes,
            passes.labels[new],
        )
        ours = sets.members(classes, found_new.log_p, found_new.answers)
        mapie = SplitConformalClassifier(PlainModel(), level, prefit=True)
        mapie.conformalize(known[:, None], passes.labels[known])
        theirs = mapie.predict_set(new[:, None])[1][..., 0]
        holds = ours[classes == labels[:, None]], theirs[np.arange(len(new)), labels]
        found.append([*np.mean(holds, 1), ours.sum(1).mean(), theirs.sum(1).mean()])
    if found:
        header = ["coverage", "MAPIE's", "size", "MAPIE's"]
        study.table(f"{name}: sets at {level:.0%}", header, [np.mean(found, 0).tolist()])


def whole_command():
    """No replay: both gates as a user makes them, from the same 10,000 labels."""
    data, gates = study.pictures("cifar10", study.pick(60, None, None)), {}
    for title, options in {
        "max softmax": {"score": "max-softmax"},
        "best": {"answer": "best"},
    }.items():
        folder = study.work(f"gains-{title.split()[0]}")
        gates[title] = shaken.calibrate(study.cct(), data, out=folder, max_error=0.05, **options)
    tables = [gate.to_pandas() for gate in gates.values()]
    unseen = (tables[1].part == "certifying").to_numpy()
    plain, best = (table.accepted.to_numpy(float)[unseen] for table in tables)
    summary = gates["best"].to_dict()
    study.table(
        f"cct-2: certified at 5%, on {unseen.sum()} images that no fit saw; {summary['score']} "
        f"with {', '.join(summary['views'])}",
        ["max softmax", "best", "gain", "passes", "AURC against max softmax"],
        [
            [
                *(
                    bootstrap(lambda some, v=v: v[some].mean(), len(v))
                    for v in (plain, best, best - plain)
                ),
                summary["passes_per_image"],
                summary["aurc"] / (summary["baseline_aurc"] or 1) - 1,
            ]
        ],
    )


for name in MODELS:
    if study.wants(f"ranking-{name}"):
        ranking(name)
if study.wants("few"):
    promises("cct-2", 0.1, study.pick([50], [200, 400, 1000], [200, 400, 1000]))
if study.wants("many"):
    promises("cct-2", 0.05, study.pick([], [2000], [2000, 10_000]))
if study.wants("views") and study.size != "tiny":
    sparing_views("blood", [0.01, 0.02, 0.03, 0.05])
    sparing_views("plankton", [0.1, 0.15, 0.25])
    sparing_views("cifar10", [0.05, 0.1, 0.2])
if study.wants("sets"):
    candidate_sets("cct-2")
if study.wants("limits"):
    choosing_a_limit("cct-2", study.pick([50], [400, 2000], [400, 2000, 10_000]))
if study.wants("command"):
    whole_command()
