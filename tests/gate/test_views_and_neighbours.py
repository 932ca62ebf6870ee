"""Better answers, chosen views, neighbours, few labels, other limits and candidate sets."""

import copy
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import ROOT, read_rows
from PIL import Image, ImageOps
from pinned import network, shapes
from scipy import stats
from scipy.special import expit, softmax
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression

import shaken
from shaken._engine.noise.fixed_views import FIXED_VIEWS
from shaken._gate.certificate import CalibrationSet, Promise, fit_sets
from shaken._gate.fitting.fit import fit_policy, unfitted_policy
from shaken._gate.fitting.score_selection import (
    aurc_gain_error,
    beats_the_model,
    classes_to_keep,
    z_score,
)
from shaken._gate.fitting.search import Search
from shaken._gate.fitting.view_selection import helpful_views, order_views
from shaken._gate.gate import live_gate
from shaken._gate.policy.evidence import (
    CleanPass,
    Evidence,
    LabelledEvidence,
    Shortlists,
    packed,
    shortlist_fields,
    shortlist_of,
    shortlist_statistics,
)
from shaken._gate.policy.neighbours import KINDS, Neighbours
from shaken._gate.policy.scores import fit_pooling

PINNED = ROOT / "tests/stored/format-1/pinned"
NEW = shapes(3000, 9)


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch, undrawn):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def model():
    return shaken.Classifier(network(), weights=PINNED / "model")


@pytest.fixture(scope="module")
def best(model):
    return shaken.calibrate(model, shapes(3000, 8), max_error=0.02, answer="best", sets=0.98)


def test_the_best_answer_beats_max_softmax_within_its_passes(model, best):
    found = shaken.triage(best, NEW).to_dict()
    plain = shaken.calibrate(model, shapes(3000, 8), max_error=0.02, score="max-softmax")
    baseline = shaken.triage(plain, NEW).to_dict()
    assert found["baseline_aurc"] == pytest.approx(baseline["aurc"])
    assert found["aurc"] < 0.8 * baseline["aurc"] and found["accuracy"] > baseline["accuracy"]
    assert found["coverage"] > baseline["coverage"] + 0.03 and found["error"] < 0.025
    assert 1.5 < found["passes_per_image"] < 3.15


def test_the_default_keeps_the_models_answer_and_says_what_best_would_gain(model):
    passes = []
    counted = shaken.Classifier(network(), weights=PINNED / "model")
    counted.module.register_forward_pre_hook(lambda _, inputs: passes.append(len(inputs[0])))
    gate = shaken.calibrate(counted, shapes(2000, 8), max_error=0.05, progress=False)
    summary = gate.to_dict()
    elsewhere = 2000 + summary["certifying_images"] * summary["passes_per_image"]
    assert (sum(passes) - elsewhere) / summary["fitting_images"] <= 30
    own = shaken.predict(model, NEW[0])
    assert gate(NEW[0]).label == [own.classes[at] for at in own.values.argmax(1)]
    assert summary["best_would_give"]["accuracy"] > summary["accuracy"] == summary["clean_accuracy"]
    assert "with --answer best" in " ".join(repr(gate).split())


def test_a_stored_gate_keeps_its_views_neighbours_and_sets(model, best):
    best.save("gate")
    assert best.score == "pooled-refit:chosen-views"
    assert Path("gate/arrays.safetensors").stat().st_size < 200_000
    again, together = shaken.load("gate", model=model), best(NEW[0][:60])
    alone = [again(image)[0] for image in NEW[0][:60]]
    assert [each.p_correct for each in alone] == pytest.approx(together.p_correct, abs=1e-4)
    assert [each.candidates for each in alone] == together.candidates
    assert [each.label for each in alone] == together.label


def marks(count, seed, places):
    """A faint dot in one of two places, and a model that compares just those two pixels."""
    random, labels = np.random.default_rng(seed), np.arange(count) % 2
    images = random.normal(0.4, 0.1, (count, 1, 8, 8))
    for label, own in enumerate(places):
        for place in own:
            images[(labels == label, 0, *place)] += 0.25
    first, second = (own[0] for own in places)
    return (lambda x: 25 * (x[:, 0, *second] - x[:, 0, *first])), (images.clip(0, 1), labels)


@pytest.mark.parametrize("count", [400, 2000])
def test_the_labels_decide_whether_a_mirror_suits(count):
    def views(*places):
        return shaken.calibrate(*marks(count, 0, places), max_error=0.1).to_dict()["views"]

    assert views([(1, 1), (1, 6)], [(5, 2), (5, 5)])[0] == "mirror"
    assert "mirror" not in views([(3, 1)], [(3, 6)])


@pytest.mark.parametrize("count", [400, 2000])
def test_no_mirror_rules_out_a_mirror_that_would_help(count):
    task = marks(count, 0, ([(1, 1), (1, 6)], [(5, 2), (5, 5)]))
    views = shaken.calibrate(*task, max_error=0.1, mirror=False).to_dict()["views"]
    assert not any("mirror" in view for view in views)


def test_no_mirror_covers_the_search_over_noises():
    task, asked = marks(100, 0, ([(1, 1)], [(5, 2)])), {"max_error": 0.2, "mirror": False}
    found = shaken.calibrate(*task, sigma=0.05, draws=1, **asked).to_dict()["candidates"]
    assert {each["score"].partition(":")[2] for each in found} == {"", "pixels:0.05", "views:0.05"}
    with pytest.raises(shaken.ShakenError, match="mirror=False rules out"):
        shaken.calibrate(*task, noise="views-mirrored", **asked)


def observed(labels, clean, **views):
    """Evidence from logits. Each view is a source."""
    logits, rows = list(views.values()), np.arange(len(labels))
    runtime = SimpleNamespace(
        independent=False, shaken=lambda draws, rows: ((at, logits[at][rows]) for at in draws)
    )
    evidence = Evidence.begun(CleanPass(rows, clean, None, ()), False, len(views), 20)
    list(evidence.complete(len(views), rows, runtime))
    sources = {name: [at] for at, name in enumerate(views)}
    return LabelledEvidence(evidence, labels, clean.shape[1], sources)


def glimpse(labels, random, lead=2.5, classes=10):
    """Calibrated logits of one noisy pass."""
    return lead * (lead * np.eye(classes)[labels] + random.normal(size=(len(labels), classes)))


@pytest.mark.parametrize("choose", [order_views, helpful_views])
def test_a_mirror_that_helps_on_average_but_swaps_two_rare_classes_is_left_out(choose):
    random = np.random.default_rng(0)
    labels = np.append(np.arange(980) % 8, [8, 9] * 10)
    scene = glimpse(labels, random)
    clean, mirror, shift = scene + random.normal(0, 1.5, (3, *scene.shape))
    assert "mirror" in choose(observed(labels, clean, mirror=mirror), 2)
    swapped = mirror[:, [*range(8), 9, 8]]
    pooled = softmax(clean, 1) + softmax(swapped, 1)
    assert np.mean(pooled.argmax(1) == labels) > np.mean(clean.argmax(1) == labels)
    views = {"mirror": swapped, "mirror+shift": mirror, "shift": shift}
    assert choose(observed(labels, clean, **views), 3) == ["shift"]


def test_few_labels_seldom_pay_for_a_view_that_only_adds_noise():
    random, labels, taken = np.random.default_rng(0), np.arange(60) % 10, []
    for _ in range(100):
        clean, equal = glimpse(labels, random) + random.normal(0, 1.5, (2, 60, 10))
        views = {"noisy": clean + random.normal(0, 2.5, clean.shape), "equal": equal}
        taken += helpful_views(observed(labels, clean, **views), 2)
    assert taken.count("noisy") <= 15 and taken.count("equal") >= 50


def test_a_model_that_no_view_suits_takes_one_pass(linear, digits):
    found = shaken.calibrate(linear, (digits[0][:800], digits[1][:800]), max_error=0.05).to_dict()
    assert (found["score"], found["views"], found["passes_per_image"]) == ("max-softmax", [], 1)


def test_many_labels_seldom_pay_for_views_or_change_answers_that_gain_nothing():
    random, labels, paid, changed = np.random.default_rng(0), np.arange(500) % 4, 0, 0
    for _ in range(10):
        clean = glimpse(labels, random, 2, 4)
        tried = observed(labels, clean, view=clean + random.normal(0, 0.7, clean.shape))
        tried = replace(tried, sources={"chosen-views": [0]})
        policy = fit_policy(tried, np.arange(500) % 5, Search(answer="best")).policy
        paid, changed = paid + policy.draws, changed + policy.stages[-1].best
    assert paid <= 1 and changed <= 1


def test_related_shots_count_once():
    random = np.random.default_rng(0)
    gains, scenes = random.choice([-1.0, 0, 1], 40, p=[0.2, 0.4, 0.4]), np.arange(40)
    won, lost = np.sum(gains > 0), np.sum(gains < 0)
    frames = scenes.repeat(random.integers(1, 30, 40))
    assert z_score(gains[frames], frames) == pytest.approx((won - lost) / np.sqrt(won + lost))

    scores, right = random.normal(size=(2, 40)), random.random(40) < 0.7
    alone = aurc_gain_error(scores[0], right, scores[1], right, scenes)
    frames = scenes.repeat(25)
    bursts = scores[0, frames], right[frames], scores[1, frames], right[frames]
    assert aurc_gain_error(*bursts, frames) == pytest.approx(alone, rel=0.15)
    assert aurc_gain_error(*bursts, np.arange(1000)) < alone / 3

    labels = np.arange(300) % 2
    mended = observed(labels, np.eye(2)[np.where(np.arange(300) < 30, 1 - labels, labels)])
    assert beats_the_model(mended, labels)
    assert not beats_the_model(replace(mended, related=np.arange(300) // 30), labels)


def test_the_model_is_not_overruled_for_a_class_that_suffers_or_was_hardly_seen():
    labels = np.repeat([0, 1, 2, 3], [300, 300, 40, 2])
    own, others = labels.copy(), labels.copy()
    own[:60], others[600:620] = 1, 0  # the others mend class 0, at the cost of half of class 2
    tried = observed(labels, np.eye(5)[own])
    assert beats_the_model(tried, others) and classes_to_keep(tried, others) == (2, 3, 4)


def test_with_few_labels_only_the_scouts_say_where_the_model_is_overruled():
    random, labels = np.random.default_rng(0), np.append(np.arange(60) % 3, np.arange(600) % 4)
    clean, view = glimpse(labels, random, 1, 4), glimpse(labels, random, 3, 4)
    tried = observed(labels, clean, view=view)
    answers, own = unfitted_policy(tried, 60, best=True)(tried.evidence).answers, clean.argmax(1)
    assert np.mean(answers == labels) > np.mean(own == labels) + 0.15
    assert (answers[own == 3] == 3).all()  # no scout is of that class
    view[:60] = clean[:60]
    tried = observed(labels, clean, view=view)
    assert np.array_equal(unfitted_policy(tried, 60, best=True)(tried.evidence).answers, own)


def test_pictures_without_an_up_get_turns():
    places = [(0, 1), (7, 6)], [(2, 3), (5, 4)]
    found = shaken.calibrate(*marks(2000, 0, places), max_error=0.1, answer="best").to_dict()
    assert found["views"][0] == "turn-180" and found["accuracy"] > found["clean_accuracy"] + 0.015


def test_fixed_views_are_what_pillow_and_numpy_make():
    picture = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    pixels = torch.from_numpy(picture / 255).permute(2, 0, 1)[None]

    def shown(name):
        return FIXED_VIEWS[name].show(pixels)[0].permute(1, 2, 0).numpy() * 255

    padded = np.pad(picture, [(4, 4), (4, 4), (0, 0)], "reflect")
    assert shown("mirror") == pytest.approx(np.asarray(ImageOps.mirror(Image.fromarray(picture))))
    assert shown("turn-90") == pytest.approx(np.asarray(Image.fromarray(picture).rotate(90)))
    assert shown("shift(1,1)") == pytest.approx(padded[2:66, 2:66])
    for name, source in (("zoom-in", picture[4:60, 4:60]), ("zoom-out", padded)):
        assert np.abs(shown(name) - Image.fromarray(source).resize((64, 64))).mean() < 0.5


def test_neighbours_mend_a_head_that_is_wrong(net, digits):
    blind = copy.deepcopy(net)
    blind.head.weight.data[[3, 8]] = net.head.weight[[3, 8]].mean(0).detach()
    asked = {"max_error": 0.05, "answer": "best", "passes": 1, "fit_share": 0.4}
    found = shaken.calibrate(blind, digits, **asked).to_dict()
    assert found["score"] == "refit" and found["accuracy"] > found["clean_accuracy"] + 0.04
    hidden = shaken.calibrate(lambda pixels: blind(pixels), digits, **asked)
    assert not live_gate(hidden).stored.arrays_of("neighbours") and hidden.certified


def test_nearness_matches_a_plain_search_and_scikit_learn():
    random = np.random.default_rng(0)
    labels = np.arange(900) % 3
    features = random.normal(size=(900, 6)) + 1.5 * np.eye(6)[labels]
    neighbours, _ = Neighbours.fit(features[:600], labels[:600], np.arange(600) % 5)
    found = neighbours.nearness(features[600:], np.tile([0, 1, 2, 7], (300, 1)))
    arrays = neighbours.arrays
    points = (features[600:] - arrays["centre"]) @ arrays["projection"]
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    bank = arrays["bank"].astype(float)
    for label in range(3):
        nearest = (points @ bank[arrays["labels"] == label].T).max(1)
        assert 1.001 - np.exp(-found[:, label, 0]) == pytest.approx(nearest.clip(max=1), abs=1e-5)
    theirs = LinearDiscriminantAnalysis().fit(bank, arrays["labels"]).predict(points)
    assert np.mean(found[..., KINDS.index("discriminant")].argmax(1) == theirs) > 0.97
    assert (found[:, 3] <= found[:, :3].max(1)).all()  # a class without images is never near


def test_pooling_finds_the_offsets_that_logistic_regression_does():
    random = np.random.default_rng(0)
    true = random.normal(size=(20_000, 3))
    labels = (true + random.gumbel(size=true.shape)).argmax(1)
    logits = true + np.array([1.0, 0, -0.5])
    classes = shortlist_of(logits, 3)
    passes = packed(shortlist_statistics(logits, classes), shortlist_fields(classes.shape[1]))
    shortlists = Shortlists(classes, passes[:, None])
    ours = np.exp(fit_pooling(shortlists, labels, 3)(shortlists, best=True).log_p)
    for expected in (
        softmax(true, 1),
        LogisticRegression().fit(logits, labels).predict_proba(logits),
    ):
        assert np.abs(ours - np.take_along_axis(expected, classes, 1)).mean() < 0.015


def plain_cut(scores, wrong, limit):
    """The test by rank, one image at a time."""
    order, cut, started = np.argsort(-scores), None, False
    for count in range(1, len(scores) + 1):
        started = started or stats.binom.cdf(count * limit // 4, count, limit) <= 0.05
        if started and stats.binom.cdf(wrong[order[:count]].sum(), count, limit) > 0.05:
            break
        cut = scores[order[count - 1]] if started else None
    return cut


def test_few_labels_all_certify_and_match_the_plain_test(model):
    images, names = shapes(200, 3)
    gate = shaken.calibrate(model, (images, names), max_error=0.1, passes=1)
    assert (gate.to_dict()["fitting_images"], gate.to_dict()["certifying_images"]) == (0, 200)
    scores = shaken.predict(model, images)
    top, wrong = scores.values.max(1), np.array(scores.classes)[scores.values.argmax(1)] != names
    passed = ~gate.to_pandas().foreign.to_numpy(bool)
    assert gate.coverage == np.mean(passed & (top >= plain_cut(top[passed], wrong[passed], 0.1)))
    assert gate.coverage > 0.7
    shaking = shaken.calibrate(model, (images, names), max_error=0.1, answer="best")
    assert shaking.score == "pooled:chosen-views" and set(shaking(NEW[0][:50]).passes) == {1, 3}


def test_few_labels_spend_views_on_as_many_as_the_limit_needs(model):
    def passes(**options):
        gate = shaken.calibrate(model, shapes(400, 3), **options)
        found = gate(NEW[0][:300])
        return found.passes, found.p_correct

    (loose, p_correct), (strict, _) = passes(max_error=0.3), passes(max_error=0.02)
    assert 1.4 < loose.mean() < 1.8 and strict.mean() > 2.5
    assert np.median(p_correct[loose == 3]) < p_correct[loose == 1].min()
    assert set(passes(max_error=0.3, passes=3)[0]) == {3}


def population(count, random):
    log_odds = random.normal(3, 2.2, count)
    return CalibrationSet(log_odds, random.random(count) > expit(log_odds), np.zeros(count, int))


@pytest.mark.parametrize("labels", [200, 1000, 2000])
def test_a_limit_that_is_chosen_from_the_table_keeps_its_confidence(labels):
    random, limits = np.random.default_rng(labels), np.array([0.01, 0.02, 0.03, 0.05, 0.1])
    truth = np.sort(random.normal(3, 2.2, 50_000))[::-1]
    risk = np.cumsum(expit(-truth)) / np.arange(1, len(truth) + 1)
    false = np.zeros(4, int)
    for _ in range(300):
        tested = population(labels, random)
        cuts = [tested.threshold(Promise(limit, 0.95)) or np.inf for limit in limits]
        seen = np.array([np.mean(tested.log_odds >= cut) for cut in cuts])
        errors = np.append(0, risk)[np.searchsorted(-truth, -np.array(cuts))]
        chosen = [3, np.argmax(seen > 0), np.argmax(seen >= 0.6), np.argmax(seen - 3 * limits)]
        false += (errors > limits)[chosen]
    assert false[:3].max() <= 24  # 15 are allowed on average; over 24 has a chance of 1 in 100
    assert false[3] <= 33  # the best bargain is often the lucky one, as the manual says


def test_recalibrate_gives_what_calibrate_would_without_the_model(cli, model, best):
    best.save("gate")
    words = "recalibrate", "gate", "--max-error", 0.05, "--sets", 0.9, "--json"
    found = cli(*words, "--out", "looser")
    direct = shaken.calibrate(model, shapes(3000, 8), max_error=0.05, answer="best", sets=0.9)
    assert {"max_error": 0.05, "coverage": found["coverage"]} in best.to_dict()["limits"]
    again, expected = shaken.load("looser", model=model)(NEW[0]), direct(NEW[0])
    assert list(again) == list(expected) and found["classes"] == direct.to_dict()["classes"]
    assert shaken.load("looser", model=model).to_arrow() == direct.to_arrow()
    assert not cli("recalibrate", "gate", "--out", "no", "--max-error", 1e-4, "--json", status=3)[
        "certified"
    ]
    assert "differs in --max-error (0." in cli(*words, "--out", "gate", status=2)
    careful = shaken.recalibrate(shaken.recalibrate(best, max_miss="dot=0.012"), confidence=0.99)
    assert careful.to_dict()["max_miss"] == {"dot": 0.012} and careful.coverage < best.coverage
    assert careful(NEW[0][:200]).accepted.sum() < best(NEW[0][:200]).accepted.sum()


def test_recalibrate_takes_a_gate_from_format_1(model):
    shutil.copytree(PINNED / "gate-early-stopping", "old")
    old = shaken.load("old", model=model)
    assert shaken.recalibrate("old").coverage == pytest.approx(old.coverage, abs=0.01)
    shaken.recalibrate("old", out="strict", max_error=0.04)
    found = shaken.triage("strict", NEW, model=model)
    assert 0.5 < found.to_dict()["coverage"] < old.coverage and found.to_dict()["error"] < 0.04
    assert np.array_equal(found.p_correct, old(NEW[0]).p_correct)
    with pytest.raises(shaken.ShakenError, match="kept no probabilities"):
        shaken.recalibrate("old", sets=0.9)


def test_sets_hold_the_label_as_often_as_asked_and_equal_mapies():
    from mapie.classification import SplitConformalClassifier

    random = np.random.default_rng(0)
    points = random.normal(size=(20_000, 5)) * 2
    labels = (points + random.gumbel(size=points.shape)).argmax(1)
    plain = LogisticRegression().fit(points[:500], labels[:500])
    log_p = plain.predict_log_proba(points)
    own, none_repeat = log_p[np.arange(len(labels)), labels], np.zeros(199, bool)
    cuts = [fit_sets(0.95, random.choice(own, 199), none_repeat, True) for _ in range(300)]
    assert np.mean([own >= cut.least_log_p for cut in cuts]) == pytest.approx(0.95, abs=0.003)
    mapie = SplitConformalClassifier(plain, 0.95, prefit=True).conformalize(
        points[:199], labels[:199]
    )
    ours = log_p >= fit_sets(0.95, own[:199], none_repeat, True).least_log_p
    assert np.mean(ours == mapie.predict_set(points)[1][..., 0]) > 0.98
    assert fit_sets(0.999, own[:199], none_repeat, True).least_log_p is None
    with pytest.raises(shaken.ShakenError, match=r"at most 0\.995"):
        fit_sets(0.999, own[:199], none_repeat, False)


def test_triage_appends_the_candidates(best):
    found = shaken.triage(best, NEW, out="out.csv")
    rows = read_rows("out.csv")
    assert list(rows[0])[:7] == [*shaken.Decision._fields[:6], "candidates"]
    listed = [row["candidates"].split("|") for row in rows]
    assert listed == found.candidates and [own[0] for own in listed] == found.label
    holds = np.mean([label in own for label, own in zip(NEW[1], listed, strict=True)])
    assert holds == found.to_dict()["sets_coverage"] == pytest.approx(0.98, abs=0.012)
    assert 1 < found.to_dict()["sets_size"] < 1.5
