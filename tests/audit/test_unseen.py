"""`linear` was trained on the first 400 of `all_digits`."""

import numpy as np
import pytest
import torch
from helpers import as_pixels

import shaken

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
