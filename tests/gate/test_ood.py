"""The screen against foreign images that are as bright and as grey as a gate's own."""

import numpy as np
import pytest
from helpers import ROOT
from pinned import shapes
from scipy import stats
from sklearn.covariance import EmpiricalCovariance

import shaken
from shaken._gate.gate import live_gate
from shaken._gate.policy.ood import OodSample, fit_ood_detector

pytestmark = pytest.mark.usefixtures("undrawn")


def with_looks(layer):
    return np.hstack([np.random.default_rng(len(layer)).normal(size=(len(layer), 4)), layer])


def fitted(layer, units=None):
    everything = np.ones(len(layer), bool)
    units = np.arange(len(layer)) if units is None else units
    sample = OodSample(with_looks(layer), [4, layer.shape[1]], units, everything, ~everything)
    return fit_ood_detector(["layer"], sample)[0]


def test_strangeness_ranks_as_the_mahalanobis_distance_to_the_nearest_class_does():
    random = np.random.default_rng(0)
    means, mixing = 4 * random.normal(size=(4, 30)), np.eye(30) + random.normal(0, 0.1, (30, 30))
    within = random.normal(size=(3000, 30)) @ mixing
    new = means[np.arange(300) % 4] + 1.5 * random.normal(size=(300, 30))
    ours = fitted(means[np.arange(3000) % 4] + within)(with_looks(new)).drift_features[:, -1]
    covariance = EmpiricalCovariance(assume_centered=True).fit(within)
    theirs = np.min([covariance.mahalanobis(new - mean) for mean in means], 0)
    assert stats.spearmanr(ours, theirs)[0] > 0.9


def test_what_lies_between_the_classes_is_foreign():
    """To a single Gaussian, these would be the most ordinary images of all."""
    random = np.random.default_rng(0)
    means = 5 * random.normal(size=(6, 20))
    screen = fitted(means[np.arange(900) % 6] + random.normal(size=(900, 20)))
    assert screen(with_looks(means.mean(0) + random.normal(size=(200, 20)))).foreign.mean() > 0.95


@pytest.mark.parametrize(("scenes", "shots"), [(100, 1), (600, 1), (100, 10)])
def test_under_two_in_a_hundred_ordinary_images_are_turned_away(scenes, shots):
    random, shares, units = np.random.default_rng(0), [], np.arange(scenes).repeat(shots)
    for _ in range(30):
        known = random.standard_t(3, (scenes, 10))[units] + random.normal(0, 0.05, (len(units), 10))
        new = with_looks(random.standard_t(3, (1000, 10)))
        shares.append(fitted(known, units)(new).foreign.mean())
    assert 0.005 < np.mean(shares) < 0.02


def test_no_centroid_is_one_scene():
    random = np.random.default_rng(0)
    units = np.append(np.zeros(40, int), 1 + np.arange(400))
    scenes = random.normal(size=(401, 12))
    scenes[:3] *= 8  # each would get a cluster to itself
    arrays = fitted(scenes[units], units).arrays
    scaled = arrays["1/centroids"] @ arrays["1/axes"].swapaxes(1, 2)
    restored = (scaled * arrays["1/deviation"] + arrays["1/centre"]).reshape(-1, 1, 12)
    assert np.linalg.norm(restored - scenes, axis=2).min() > 0.5


def squares(count, seed, tops):
    """On black. The class is the square's side of the picture."""
    random, labels = np.random.default_rng(seed), np.arange(count) % 2
    images = random.uniform(0, 0.1, (count, 1, 28, 28)).astype(np.float32)
    for image, label in zip(images, labels, strict=True):
        top, left = random.choice(tops), 14 * label + random.integers(1, 5)
        image[0, top : top + 8, left : left + 8] += random.uniform(0.5, 0.9)
    return images, labels


def sides(pixels):
    return np.stack([half.sum((1, 2, 3)) for half in np.array_split(np.asarray(pixels), 2, 3)], 1)


@pytest.mark.parametrize("count", [300, 1300])
def test_a_model_that_shows_no_layers_still_turns_away_another_layout(count):
    gate = shaken.calibrate(sides, squares(count, 0, range(1, 6)), max_error=0.05, passes=1)
    assert gate(squares(25, 1, range(14, 19))[0]).reason == ["foreign"] * 25
    assert gate(squares(600, 2, range(1, 6))[0]).accepted.mean() > 0.96


def test_images_of_one_row_get_a_screen():
    images = np.random.default_rng(0).random((300, 1, 1, 4), np.float32)
    gate = shaken.calibrate(sides, (images, sides(images).argmax(1)), max_error=0.1, passes=1)
    assert gate(images).accepted.mean() > 0.95 and gate(0 * images[:1]).reason == ["foreign"]


def test_a_screen_of_format_2_gives_the_signs_that_it_stored(shapes_model):
    gate = shaken.load(ROOT / "tests/stored/format-2/gate-fitted", model=shapes_model.module)
    table = gate.to_pandas()
    certifying = (table.part == "certifying").to_numpy()
    found, _ = live_gate(gate).runner.predict(
        live_gate(gate).runner.open(shapes(1300, 1)[0][certifying])
    )
    stored = live_gate(gate).stored.table.to_pandas()[certifying]
    assert found.drift_features == pytest.approx(stored.filter(like="sign/").to_numpy(), abs=1e-3)
    assert np.array_equal(found.foreign, stored.foreign) and found.foreign.any()
