"""Foreign images, reasons and a service."""

import numpy as np
import pytest
from helpers import Wrapped, read_rows, write_folders
from pinned import shapes
from scipy import stats

import shaken
from shaken._models.classifier import loaded_of

NEW = shapes(600, 2)


def stripes(count, seed):
    random = np.random.default_rng(seed)
    waves = np.sin(np.arange(12) * random.uniform(0.5, 2, (count, 1)))[:, :, None, None]
    return (128 + waves * random.uniform(60, 120, (count, 1, 1, 3))).repeat(12, 2).astype(np.uint8)


def tinted(count, seed):
    """Shapes of the known kinds, but for a small red corner. No screen would stop them untold."""
    images = shapes(count, seed)[0]
    images[:, :3, :3] = 170, 60, 60
    return images


def test_far_images_are_turned_away_though_the_model_is_sure_of_them(fresh_gate):
    far, own = fresh_gate(stripes(300, 0)), fresh_gate(NEW[0])
    assert np.mean(far.p_correct >= fresh_gate.to_dict()["least_p_correct"]) > 0.3
    assert far.accepted.mean() <= 0.02 and far.reason.count("foreign") > 290
    assert own.reason.count("foreign") <= 0.02 * len(own)
    assert fresh_gate.to_dict()["turned_away"] <= 0.02


def test_the_screen_is_part_of_what_is_certified_and_stored(shapes_model, tmp_path):
    gate = shaken.calibrate(shapes_model, shapes(1500, 1), max_error=0.05, passes=1, fit_share=0.4)
    table = gate.to_pandas()
    assert table.foreign.any() and not table.accepted[table.foreign].any()
    again = shaken.load(gate.save(tmp_path) and tmp_path, model=shapes_model)
    certifying = (table.part == "certifying").to_numpy()
    found = again(shapes(1500, 1)[0][certifying])
    assert np.array_equal(found.accepted, table.accepted[certifying])
    looser = shaken.recalibrate(again, max_error=0.3)
    assert not looser.to_pandas().accepted[table.foreign].any()
    assert looser(stripes(50, 0)).accepted.mean() <= 0.02


def test_examples_teach_the_screen_and_bound_what_gets_through(shapes_model, fresh_gate):
    asked = {"max_error": 0.05, "passes": 1, "foreign": tinted(400, 3)}
    gate = shaken.calibrate(shapes_model, shapes(1500, 1), **asked)
    tried, through = gate.to_dict()["foreign"], gate(tinted(1000, 4)).accepted.mean()
    assert tried["images"] == 200
    assert tried["bound"] == pytest.approx(
        stats.beta.ppf(0.95, tried["accepted"] + 1, 200 - tried["accepted"])
    )
    fresh_gate.on_drift = "warn"  # so that only its screen can stop them
    assert through <= tried["bound"] < fresh_gate(tinted(1000, 4)).accepted.mean() - 0.15
    with pytest.raises(shaken.ShakenError, match="at least 20"):
        shaken.calibrate(shapes_model, NEW, **asked | {"foreign": NEW[0]})


def test_accepting_an_image_labelled_none_is_an_error(shapes_model, fresh_gate, tmp_path):
    images, labels = NEW[0], np.where(np.arange(600) % 5 == 0, "None", NEW[1])
    found = shaken.triage(fresh_gate, (images, labels))
    wrong = (np.array(found.label) != labels)[found.accepted]
    assert found.to_dict()["error"] == pytest.approx(wrong.mean()) and wrong.mean() > 0.15
    assert not shaken.calibrate(shapes_model, (images, labels), max_error=0.05, passes=1).certified
    with pytest.warns(shaken.ShakenWarning, match="120 images are labelled 'none'"):
        audit = shaken.audit(shapes_model, (images, labels), noise="pixels:0.1", draws=1)
    assert audit.votes.shape[1] == 480
    write_folders(tmp_path, images[:40], np.char.replace(labels[:40], "None", "other"))
    with pytest.raises(shaken.ShakenError, match="no class fits as 'none'"):
        shaken.calibrate(shapes_model, tmp_path, max_error=0.05)


def test_explain_names_each_reason(cli, shapes_model):
    def fails_on_black(pixels):
        return pixels / (pixels.amax((1, 2, 3), keepdim=True) > 0)

    module = Wrapped(shapes_model.module, before=fails_on_black)
    model = shaken.Classifier(module, classes=loaded_of(shapes_model).classes.ids)
    gate = shaken.calibrate(model, shapes(600, 1), max_error=0.03, passes=1, sets=0.9)
    images = [*NEW[0][:200], stripes(1, 0)[0], 0 * NEW[0][0], b"no image"]
    shaken.triage(gate, images, out="out.csv", explain=True, spot_check=0.1)
    rows = read_rows("out.csv")
    assert list(rows[0])[5:9] == ["passes", "reason", "spot_check", "candidates"]
    assert [row["reason"] for row in rows[-3:]] == ["foreign", "invalid", "unreadable"]
    assert {(row["accepted"], row["reason"]) for row in rows[:200]} - {("false", "foreign")} == {
        ("true", ""),
        ("false", "uncertain"),
    }
    shaken.triage(gate, images, out="out.csv")
    assert list(read_rows("out.csv")[0])[5:8] == ["passes", "candidates", "picture"]
