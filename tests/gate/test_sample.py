"""What a calibration makes of related shots, training images and missing labels."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, as_pixels, write_folders
from PIL import ExifTags, Image
from pinned import shapes
from scipy.ndimage import gaussian_filter
from scipy.special import expit
from sklearn.metrics import adjusted_rand_score

import shaken
from shaken._data.classes import NO_LABEL
from shaken._data.open import DataOptions, open_images
from shaken._data.sketches import read_sketches
from shaken._gate.certificate import CalibrationSet, Promise
from shaken._labels.groups import find_groups
from shaken._models.classifier import loaded_of

FREE = {"score": "max-softmax", "passes": 1, "progress": False}


def scenes(count, seed=0, side=32):
    """Smooth random landscapes, with a margin for the camera to move in."""
    noise = np.random.default_rng(seed).normal(size=(count, side + 16, side + 16, 3))
    return (128 + 500 * gaussian_filter(noise, (0, 3, 3, 0))).clip(0, 255).astype("u1")


def bursts(count, frames, seed=0):
    """The camera pans by a pixel a frame. Returns the frames, their classes and their scenes."""
    images = [scene[8:40, at : at + 32] for scene in scenes(count, seed) for at in range(frames)]
    scene = np.arange(count).repeat(frames)
    return np.array(images), scene % 3, scene


def found_in(data):
    images = open_images(data)
    return images, find_groups(images, read_sketches(images, False))


def jpeg(image, quality=70, **options):
    file = io.BytesIO()
    Image.fromarray(image).save(file, "JPEG", quality=quality, **options)
    return file.getvalue()


def assert_same_scenes(found, true):
    """Two scenes may be joined, which costs a test. To cut one in two would fake a test."""
    assert len(set(zip(found, true, strict=True))) <= 1.05 * len(set(true))
    assert adjusted_rand_score(true, found) > 0.4


@pytest.mark.parametrize("named", ["{scene}_{frame}", "frame{frame}-track{scene}", "{random}"])
def test_bursts_are_found_by_their_names_or_capture_times(tmp_path, named):
    images, labels, scene = bursts(40, 8)
    scene_of, random = {}, np.random.default_rng(0).permutation(len(images))
    for at, image in enumerate(images):
        name = named.format(scene=scene[at], frame=at % 8, random=random[at])
        name, exif = f"{labels[at]}/{name}.jpg", Image.Exif()
        if "random" in named:
            time = f"2026:01:01 10:{scene[at]:02}:{at % 8:02}"
            exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = time
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(jpeg(image, 90, exif=exif))
        scene_of[name] = scene[at]
    opened, found = found_in(tmp_path)
    assert_same_scenes(found, [scene_of[name] for name in opened.ids])


def test_recompressed_and_resized_copies_are_found_in_any_order():
    originals = scenes(60, side=48)
    files = [jpeg(image, quality) for image in originals for quality in (95, 60, 30)]
    files += [jpeg(np.asarray(Image.fromarray(image).resize((40, 40)))) for image in originals]
    scene = np.append(np.arange(60).repeat(3), np.arange(60))
    order = np.random.default_rng(0).permutation(len(files))
    _, found = found_in([(files[at], scene[at] % 2) for at in order])
    assert adjusted_rand_score(scene[order], found) > 0.97


def test_independent_images_are_seldom_joined_even_from_a_fixed_camera():
    joined = []
    for seed in range(20):
        random = np.random.default_rng(seed)
        images = scenes(1, seed, side=8)[0] + random.normal(0, 3, (300, 24, 24, 3))
        _, found = found_in((images.clip(0, 255).astype("u1"), np.arange(300) // 100))
        joined.append(300 - len(set(found)))
    assert np.count_nonzero(joined) <= 3 and max(joined) <= 6


def test_tracks_of_traffic_signs_are_found_and_blood_cells_are_not_joined(public_data):
    drift_features = DataOptions(split="train").open(public_data / "signs").take(np.arange(1800))
    assert 45 <= len(set(found_in(drift_features)[1])) <= 66  # there are 60
    cells = open_images(public_data / "blood", limit=600)
    assert len(set(found_in(cells)[1])) >= 597


def test_few_scenes_certify_nothing_unless_the_user_says_that_they_are_independent(net, digits):
    clear = net(as_pixels(digits[0][:60])).softmax(1).amax(1).argsort().numpy()[30:]
    noise = np.random.default_rng(0).integers(-2, 3, (900, 8, 8))
    frames = (digits[0][clear].repeat(30, 0) + noise).clip(0, 255).astype("u1")
    data = frames, digits[1][clear].repeat(30)
    gate = shaken.calibrate(net, data, max_error=0.01, **FREE)
    assert not gate.certified and gate.to_dict()["scenes"] <= 30
    assert "groups would do" in " ".join(repr(gate).split())
    assert shaken.calibrate(net, data, max_error=0.01, group="none", **FREE).certified


@pytest.fixture(scope="module")
def landscapes():
    return scenes(300)[:, :32, :32], np.arange(300) % 3


@pytest.fixture(scope="module")
def grandchild(landscapes, tmp_path_factory):
    """Its grandparent saw the first 100 images, its parent the next 50, and it 10 more."""
    root, (images, labels), model = tmp_path_factory.mktemp("family"), landscapes, "linear"
    for name, rows in {"a": slice(100), "b": slice(100, 150), "c": slice(150, 160)}.items():
        shaken.train(model, (images[rows], labels[rows]), out=root / name, epochs=1, progress=False)
        model = root / name
    return model


def test_the_training_images_of_all_ancestors_are_left_out_also_as_copies(grandchild, landscapes):
    copies = [(jpeg(image), label) for image, label in zip(*landscapes, strict=True)]
    for data in (landscapes, copies):
        gate = shaken.calibrate(grandchild, data, max_error=0.5, **FREE)
        assert gate.to_arrow()["image"].to_pylist() == list(map(str, range(160, 300)))
        assert "160 images were left out" in " ".join(repr(gate).split())
    with pytest.raises(shaken.ShakenError, match="trained on 160 of these 170"):
        shaken.calibrate(grandchild, [part[:170] for part in landscapes], max_error=0.5, **FREE)


def test_other_frames_of_the_trained_scenes_are_left_out(tmp_path):
    images, labels, scene = bursts(60, 12)
    trained = (scene < 30) & (np.random.default_rng(0).random(720) < 0.5)
    model = shaken.train("linear", (images[trained], labels[trained]), out=tmp_path, epochs=1)
    gate = shaken.calibrate(model, (images[~trained], labels[~trained]), max_error=0.5, **FREE)
    used = scene[~trained][list(map(int, gate.to_arrow()["image"].to_pylist()))]
    assert len(set(used[used < 30])) <= 3 and len(set(used[used >= 30])) >= 25


def test_an_older_folder_is_still_known_by_its_whole_training_set():
    folder = ROOT / "tests/stored/format-2/model"
    known = loaded_of(folder).trained_on
    pixels = json.loads((folder / "shaken.json").read_text())["identity"]["pixels"]
    assert known.includes_whole(np.array([int(pixels, 16) % 2**64], np.uint64))
    assert not known.includes_whole(np.array([1], np.uint64))


def test_calibrate_uses_exactly_the_whole_groups_that_training_held_out(cli):
    images, labels, scene = bursts(60, 6)
    write_folders(Path("data/train"), images, labels)
    write_folders(Path("data/test"), *bursts(6, 2, seed=1)[:2])
    trained = cli("train", "linear", "data", "--out", "model", "--hold-out", 0.3, "--json")
    assert trained["images"] + trained["held_out"] == 360 and 80 <= trained["held_out"] <= 108
    gate = shaken.calibrate("model", "data", max_error=0.5, **FREE)
    rows = [int(Path(name).stem) for name in gate.to_arrow()["image"].to_pylist()]
    assert len(rows) == trained["held_out"] == 6 * len(set(scene[rows]))
    answers = shaken.predict("model", images[rows], progress=False).values.argmax(1)
    assert trained["held_out_accuracy"] == pytest.approx(np.mean(answers == labels[rows]))


def test_suspects_warns_only_of_images_that_the_model_has_seen(grandchild, landscapes):
    def warnings(rows):
        data = tuple(part[rows] for part in landscapes)
        return shaken.suspects(grandchild, data, progress=False).to_dict()["warnings"]

    assert warnings(slice(200, 300)) == []
    assert "trained on 20 of these" in warnings(slice(140, 240))[0]


@pytest.mark.parametrize("max_miss", [{}, {0: 0.05}])
def test_the_promise_holds_when_the_labeller_skips_most_mistakes(max_miss):
    random, broken, broken_if_dropped = np.random.default_rng(0), 0, 0
    promise = Promise(0.5 if max_miss else 0.05, 0.95, max_miss)

    def draw(count):
        log_odds = random.normal(2.5, 2, count)
        return log_odds, random.random(count) > expit(log_odds), random.integers(2, size=count)

    traffic = draw(100_000)

    def is_false(sample):
        _, wrong, labels = traffic
        accepted = sample.rule(promise)(*CalibrationSet(*traffic).seen).accepted
        if max_miss:
            return np.mean((wrong & accepted)[labels == 0]) > 0.05
        return np.sum(wrong & accepted) > 0.05 * accepted.sum()

    for _ in range(100):
        log_odds, wrong, labels = draw(1000)
        skipped = wrong & (random.random(1000) < 0.7)
        broken += is_false(CalibrationSet(log_odds, wrong, np.where(skipped, NO_LABEL, labels)))
        broken_if_dropped += is_false(CalibrationSet(log_odds, wrong, labels)[~skipped])
    assert broken <= 9 and broken_if_dropped > 90


@pytest.fixture(scope="module")
def folder(digits, tmp_path_factory):
    root = tmp_path_factory.mktemp("unlabelled")
    for row, image in enumerate(digits[0]):
        Image.fromarray(image).save(root / f"{row:04}.png")
    return root


def calibrated_on(rows, net, folder, labels, tmp_path):
    lines = [f"{row:04}.png,{labels[row]}\n" for row in rows]
    (tmp_path / "labels.csv").write_text("".join(["image,label\n", *lines]))
    return shaken.calibrate(net, folder, labels=tmp_path / "labels.csv", max_error=0.03, **FREE)


def test_skipped_images_count_as_errors_however_they_are_marked(net, digits, folder, tmp_path):
    images, labels = digits
    wrong = net(as_pixels(images)).argmax(1).numpy() != labels
    honest = shaken.calibrate(net, digits, max_error=0.03, **FREE)
    marked = shaken.calibrate(net, (images, np.where(wrong, -1, labels)), max_error=0.03, **FREE)
    omitted = calibrated_on(np.flatnonzero(~wrong), net, folder, labels, tmp_path)
    for gate in (marked, omitted, shaken.recalibrate(omitted)):
        assert gate.to_dict()["skipped"] == wrong.sum()
        assert gate.coverage == pytest.approx(honest.coverage, abs=0.02)
    assert 0.5 < honest.coverage < 0.97


def test_a_small_labelled_part_must_be_a_fair_sample(net, digits, folder, tmp_path):
    images, labels = digits
    by_confidence = net(as_pixels(images)).softmax(1).amax(1).argsort().numpy()
    random = np.random.default_rng(5)
    fair = calibrated_on(random.permutation(len(labels))[:500], net, folder, labels, tmp_path)
    assert fair.certified and fair.to_dict()["skipped"] == 0
    for rows, kind in ((by_confidence[200:], "easier"), (by_confidence[:600], "harder")):
        with pytest.raises(shaken.ShakenError, match=kind):
            calibrated_on(random.permutation(rows)[:500], net, folder, labels, tmp_path)
    # The sample that --limit takes is recognised, and so are the images that it lost.
    asked = [int(name[:4]) for name in open_images(folder, limit=500).ids]
    kept = [row for row in asked if row % 10]
    skipped = calibrated_on(kept, net, folder, labels, tmp_path).to_dict()["skipped"]
    assert skipped == pytest.approx(500 - len(kept), abs=2)


@pytest.mark.parametrize("changed", [[], [3], [-1, 3]])
def test_the_models_own_answers_are_no_labels(net, digits, changed):
    answers = net(as_pixels(digits[0])).argmax(1).numpy()
    answers[: len(changed)] = changed
    with pytest.raises(shaken.ShakenError, match="model's own answers"):
        shaken.calibrate(net, (digits[0], answers), max_error=0.03, **FREE)


def test_edited_training_images_are_known_by_their_names_but_namesakes_are_not(tmp_path):
    wide, labels = scenes(200), np.arange(200) % 3
    model = shaken.train("linear", (wide[:, :32, :32], labels), out=tmp_path, epochs=1)
    for edited in (wide[:, 3:35, 3:35] // 2, wide[::-1, :32, 31::-1]):
        with pytest.raises(shaken.ShakenError, match="trained on"):
            shaken.calibrate(model, (edited, labels), max_error=0.5, **FREE)
    others = shaken.calibrate(model, (scenes(200, 1)[:, :32, :32], labels), max_error=0.5, **FREE)
    assert others.to_dict()["seen_in_training"] == 0


def test_mirrored_and_turned_copies_are_one_scene():
    originals, order = scenes(50), np.random.default_rng(0).permutation(150)
    images = np.concatenate([originals, originals[:, :, ::-1], np.rot90(originals, 1, (1, 2))])
    _, found = found_in((images[order], order % 50 % 2))
    assert adjusted_rand_score(order % 50, found) == 1


def test_named_groups_outrank_those_that_training_held_out(landscapes, tmp_path):
    model = shaken.train("linear", landscapes, out=tmp_path, hold_out=0.3, epochs=1)
    with pytest.raises(shaken.ShakenError, match="trained on"):
        shaken.calibrate(model, landscapes, group=np.arange(300) // 10, max_error=0.5, **FREE)


def test_a_few_images_of_another_class_are_errors_under_their_own_name(shapes_model):
    images, labels = shapes(600, 1)
    known = shaken.calibrate(shapes_model, (images, labels), max_error=0.2, **FREE)
    labels = np.array(["star" if at < 20 else label for at, label in enumerate(labels)])
    gate = shaken.calibrate(shapes_model, (images, labels), max_error=0.2, **FREE)
    assert gate.to_dict()["unknown_classes"] == {"star": 20}
    assert gate.to_arrow()["label"].to_pylist()[:20] == ["star"] * 20
    assert gate.to_dict()["accuracy"] == pytest.approx(
        known.to_dict()["accuracy"] - 0.033, abs=0.005
    )


def test_few_labels_seldom_accept_nothing_by_bad_luck():
    random, empty, false = np.random.default_rng(0), 0, 0
    traffic = random.normal(3, 2, 100_000)

    def chance_of_error(log_odds):
        return 0.02 + 0.98 * expit(-log_odds)  # some labels are wrong at any confidence

    for _ in range(400):
        log_odds = random.normal(3, 2, 300)
        sample = CalibrationSet(
            log_odds, random.random(300) < chance_of_error(log_odds), 0 * log_odds
        )
        cut = sample.threshold(Promise(0.15, 0.95))
        empty += cut is None
        false += cut is not None and chance_of_error(traffic[traffic >= cut]).mean() > 0.15
    # The first 19 images could pass, but only without an error, which fails 1 time in 3.
    assert empty <= 50 and false <= 28


def test_no_certificate_rests_on_a_random_transform(linear, digits):
    class Augmented(torch.utils.data.Dataset):
        def __len__(self):
            return 300

        def __getitem__(self, row):
            return np.roll(digits[0][row], np.random.default_rng().integers(64)), digits[1][row]

    with pytest.raises(shaken.ShakenError, match="random transform"):
        shaken.calibrate(linear, Augmented(), max_error=0.1)


def test_named_groups_that_cover_the_training_images_outrank_their_looks(tmp_path):
    images, labels, scene = bursts(60, 12)
    trained = (scene < 30) & (np.arange(720) % 2 == 0)
    model = shaken.train("linear", (images[trained], labels[trained]), out=tmp_path, epochs=1)

    def left_out(rows):
        options = {"group": (2 * scene + trained)[rows], "max_error": 0.5, **FREE}
        gate = shaken.calibrate(model, (images[rows], labels[rows]), **options)
        return gate.to_dict()["seen_in_training"] - trained[rows].sum()

    # Near copies go either way. Without one training image, the names no longer tell all.
    assert left_out(np.arange(720)) < 120 < 160 < left_out(np.arange(1, 720))


def test_a_gate_for_normalised_floats_refuses_plain_ones(linear, digits):
    plain = digits[0][:400].astype(np.float32) / 255
    options = {"max_error": 0.5, "mean": 0.3, "std": 0.4, **FREE}
    gate = shaken.calibrate(linear, ((plain - 0.3) / 0.4, digits[1][:400]), **options)
    with pytest.raises(shaken.ShakenError, match="Normalise them"):
        gate(plain[:8])
