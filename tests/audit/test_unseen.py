"""`linear` was trained on the first 400 of `all_digits`."""

import numpy as np
import pytest
import torch
from helpers import as_pixels

import shaken
from shaken._report.page import NEUTRAL, Badge
from shaken._report.result import page_of

QUICK = {"noise": "pixels:0.2", "draws": 2, "progress": False}


def test_training_images_do_not_count(linear, all_digits, digits):
    with pytest.warns(shaken.ShakenWarning, match="left out, and the audit takes 1,397 others"):
        found = shaken.audit(linear, all_digits, **QUICK)
    with torch.no_grad():
        answers = shaken.Classifier(linear).module(as_pixels(digits[0])).argmax(1).numpy()
    assert found.clean_accuracy == pytest.approx(np.mean(answers == digits[1]))
    assert np.array_equal(found.votes, shaken.audit(linear, digits, **QUICK).votes)


def test_a_sample_that_lies_in_the_training_sample_is_replaced(all_digits, tmp_path):
    data = tmp_path / "digits.npz"
    np.savez(data, images=all_digits[0], labels=all_digits[1])
    old, new = (
        shaken.train("linear", data, out=tmp_path / str(epochs), limit=400, epochs=epochs)
        for epochs in (5, 10)
    )
    found = shaken.audit(old, data, limit=100, **QUICK)
    rows = np.sort(np.random.default_rng(0).permutation(len(all_digits[1]))[400:500])
    by_hand = shaken.audit(old, (all_digits[0][rows], all_digits[1][rows]), **QUICK)
    assert np.array_equal(found.votes, by_hand.votes)
    checked = shaken.audit(new, data, baseline=found, fail_if="accuracy_drop>0.5")
    assert checked.to_dict()["comparison"]["images"] == 100


def test_an_audit_of_the_training_set_says_that_it_flatters(linear, all_digits):
    with pytest.warns(shaken.ShakenWarning, match="trained on all or nearly all"):
        found = shaken.audit(linear, (all_digits[0][:410], all_digits[1][:410]), **QUICK)
    assert found.to_dict()["images"] == 410


def test_that_caution_is_in_every_report_and_comparison(linear, net, all_digits, tmp_path, undrawn):
    data, caution = tuple(part[:200] for part in all_digits), "trained on all or nearly all"
    shaken.audit(linear, data, out=tmp_path, noise="dark:0.01")
    seen, other = shaken.load(tmp_path), shaken.audit(net, data, like=tmp_path)
    assert caution in (tmp_path / "report.html").read_text("utf-8")
    assert caution in seen.to_markdown() and caution not in other.to_markdown()
    assert page_of(seen).badge == Badge("Stable", NEUTRAL) != page_of(other).badge
    assert f"first model was {caution}" in shaken.compare(seen, other).to_markdown()
    assert f"second model was {caution}" in shaken.compare(other, seen).to_dict()["warnings"][0]
    assert shaken.audit(linear, data, baseline=other).to_markdown().count(caution) == 1


def exposures(parts, seed):
    """Six of each part in a row, which differ more than the parts do."""
    random = np.random.default_rng(seed)
    textures = random.normal(0, 0.08, (parts, 1, 8, 8)) + random.normal(0, 0.01, (parts, 6, 8, 8))
    images = (1 + textures) * random.uniform(40, 190, (parts, 6, 1, 1))
    return images.reshape(-1, 8, 8).astype("u1"), np.arange(parts).repeat(6) % 2


def test_other_exposures_of_a_trained_part_are_known_and_new_parts_are_not(tmp_path):
    images, labels = exposures(100, 0)
    trained = np.random.default_rng(0).random(600) < 0.4
    model = shaken.train("linear", (images[trained], labels[trained]), out=tmp_path, epochs=1)
    check = {"fail_if": "clean_accuracy<0.1", **QUICK}
    assert shaken.audit(model, exposures(40, 1), **check).to_dict()["images"] == 240
    with pytest.raises(shaken.ShakenError, match=r"trained on 3\d\d of these 383"):
        shaken.audit(model, (images[~trained], labels[~trained]), **check)
