"""A check passes, fails or is undecided, and compares only what is the same."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, colour_reader, swatches, write_folders
from pinned import network, shapes
from scipy import stats

import shaken
from shaken._report.result import contents_of, page_of
from shaken.stats.estimate import Estimate
from shaken.stats.paired import Loss, outcomes, sample_needed

pytestmark = [
    pytest.mark.filterwarnings("ignore::shaken.ShakenWarning"),
    pytest.mark.usefixtures("undrawn"),
]

GUARD = {"fail_if": "accuracy_drop>0.02"}
STILL = {"noise": "pixels:0", "draws": 1}


def drop_of(lost, limit=0.02):
    return Loss(Estimate.fixed(np.asarray(lost)), limit, np.mean(lost) > limit)


def drops(random, images, true_drops, limit=0.02):
    """Two models, each right by its own luck. Just one of them is on 10 to 20% of the images."""
    ease, found = random.normal(size=images), []
    for accuracy, drop in zip(np.linspace(0.9, 0.5, len(true_drops)), true_drops, strict=True):
        shared = 0.75 * ease + 0.5 * random.normal(size=images)
        first, second = (
            shared + 0.433 * random.normal(size=images) < edge
            for edge in stats.norm.ppf([accuracy, accuracy - drop])
        )
        found.append(drop_of(1.0 * first - second, limit))
    return found


def outcome_of(losses):
    found = outcomes(losses)
    return next(each for each in ("failed", "undecided", "passed") if each in found)


def count(outcome, repeats, *sample):
    random = np.random.default_rng(0)
    return sum(outcome_of(drops(random, *sample)) == outcome for _ in range(repeats))


@pytest.mark.parametrize(("images", "limit"), [(60, 0.02), (500, 0), (2000, 0.02)])
def test_equally_good_models_fail_at_most_1_time_in_20(images, limit):
    assert count("failed", 100, images, [0] * 25, limit) <= 7


def test_equally_good_models_pass_9_times_in_10_at_the_manuals_size():
    assert "--noise camera --limit 10000" in (ROOT / "docs/release.md").read_text("utf-8")
    assert count("passed", 40, 10_000, [0] * 25) >= 36


@pytest.mark.parametrize("images", [30, 256, 1000, 4000])
def test_a_drop_of_one_and_a_half_limits_passes_at_most_1_time_in_10(images):
    assert count("passed", 400, images, [0.03]) <= 40


@pytest.mark.parametrize("limit", [0.005, 0.02, 0.1])
@pytest.mark.parametrize("images", [5, 20, 60, 110, 160, 220, 450, 1000])
def test_so_does_one_that_only_loses_images_by_the_exact_binomial_chance(images, limit):
    counts = np.arange(int(limit * images) + 2)
    passes = [outcomes([drop_of(np.arange(images) < k, limit)]) == ["passed"] for k in counts]
    assert stats.binom.pmf(counts[passes], images, 1.5 * limit).sum() <= 0.1


@pytest.mark.parametrize("true_drops", [[0.04] * 25, [0.04] + [0] * 24])
def test_a_drop_of_twice_the_limit_fails_9_times_in_10(true_drops):
    assert count("failed", 80, 2000, true_drops) >= 72


@pytest.mark.parametrize("drop", [0, 0.02, 0.03])
def test_the_images_that_are_asked_for_decide_the_check(drop):
    random, decided = np.random.default_rng(0), []
    for _ in range(80):
        losses = drops(random, 200, [drop] * 3)
        if outcome_of(losses) == "undecided":
            open_ones = [a for a, b in zip(losses, outcomes(losses), strict=True) if b != "passed"]
            needed = max(sample_needed(loss)[0] for loss in open_ones)
            assert needed < 10_000
            decided.append(outcome_of(drops(random, needed, [drop] * 3)) != "undecided")
    assert len(decided) > 40 and np.mean(decided) >= 0.9


def scripted(images, *wrong, seed=0):
    """Images in which row k shows what model k answers. It is wrong on these images."""
    labels = np.arange(images) % 2
    pixels = np.random.default_rng(seed).integers(0, 100, (images, 4, 4), np.uint8)
    for row, rows in enumerate(wrong):
        pixels[:, row] += 150 * (labels ^ np.isin(np.arange(images), rows))[:, None].astype("u1")
    return pixels, labels


class Reader(torch.nn.Module):
    def __init__(self, row):
        super().__init__()
        self.pick = torch.nn.Parameter(torch.eye(4)[row])

    def forward(self, pixels):
        shown = pixels[:, 0].mean(2) @ self.pick - 0.5
        return 9 * torch.stack([-shown, shown], 1)


def checked(data, new=None, **options):
    baseline = shaken.audit(Reader(0), data, **STILL)
    return shaken.audit(new or Reader(1), data, baseline=baseline, **GUARD | options)


@pytest.mark.parametrize(
    ("images", "newly_wrong", "outcome", "opening"),
    [
        (1000, 5, "passed", "The check passed"),
        (1000, 80, "failed", "The check failed"),
        (100, 1, "undecided", "The check is undecided"),
        (100, 3, "undecided", "The check is undecided"),
    ],
)
def test_the_outcome_is_the_same_everywhere(cli, images, newly_wrong, outcome, opening):
    pixels, labels = scripted(images, [], range(newly_wrong))
    np.savez("data.npz", images=pixels, labels=labels)
    old, new = (f"{__file__}:{name}" for name in ("old_model", "new_model"))
    cli("audit", old, "data.npz", "--out", "old", "--noise", "dark:0.1")
    words = "data.npz", "--out", "new", "--baseline", "old", "--fail-if", GUARD["fail_if"]
    printed = cli("audit", new, *words, status=0 if outcome == "passed" else 3)
    stored = shaken.load("new")
    assert stored.outcome == outcome and bool(stored.failures) == (outcome != "passed")
    texts = [Path("new", name).read_text("utf-8") for name in ("report.html", "summary.md")]
    texts += [" ".join(printed.split())]
    if outcome != "passed":
        texts += [" ".join(cli("report", "old", "new", "--out", "both.html").split())]
    needed = stored.to_dict()["check"]["images_needed"]
    for text in texts:
        assert opening in text
        assert outcome == "passed" or "release the new" not in text
        assert outcome != "undecided" or f"About {needed:,} different images would do" in text


def old_model():
    return Reader(0)


def new_model():
    return Reader(1)


def test_a_failed_check_does_not_call_the_model_better():
    found = checked(scripted(1000, range(200), range(100)), fail_if="clean_accuracy<0.95")
    assert found.outcome == "failed" and found.to_dict()["comparison"]["verdict"] == "better"
    assert "is better" not in found.to_markdown() and "release the" not in repr(found)


def test_only_the_very_same_model_passes_on_few_images_or_at_a_limit_of_0():
    data = scripted(20, [], [])
    assert checked(data, Reader(0)).outcome == "passed"
    assert checked(data, Reader(0), fail_if="accuracy_drop>0").outcome == "passed"
    assert checked(data).outcome == "undecided"
    assert "A limit of 0" in checked(data, fail_if="accuracy_drop>0").to_markdown()


@pytest.mark.parametrize("criterion", ["changed>0.02", "clean_accuracy<0.98", "flips>0.02"])
def test_no_share_passes_on_too_few_images(criterion):
    for images, outcome in ((30, "undecided"), (300, "passed")):
        data = scripted(images, [], [])
        baseline = shaken.audit(Reader(0), data, noise="dark:0.1")
        found = shaken.audit(Reader(1), data, baseline=baseline, fail_if=criterion)
        assert found.outcome == outcome


def test_copies_are_no_evidence():
    pixels, labels = scripted(30, [0], [0])
    copied = checked((np.tile(pixels, (30, 1, 1)), np.tile(labels, 30)))
    once = checked((pixels, labels))
    assert copied.outcome == "undecided" and copied.to_dict()["check"] == once.to_dict()["check"]
    assert copied.results[0]["intervals"]["accuracy"] == pytest.approx(
        once.results[0]["intervals"]["accuracy"]
    )


@pytest.mark.parametrize("draws", [1, 3])
def test_noise_on_weights_may_need_more_draws(draws):
    data = scripted(2000, [], [])
    baseline = shaken.audit(Reader(0), data, noise="weights:0.8", draws=draws)
    found = shaken.audit(Reader(1), data, baseline=baseline, **GUARD)
    assert found.outcome == "undecided" and found.to_dict()["check"]["draws_needed"] >= 10


class Fragile(Reader):
    """Wrong wherever the last row has been disturbed."""

    def forward(self, pixels):
        return super().forward(pixels) * (1 - 2 * (pixels[:, 0, 3].amax(1, True) > 0.45).float())


def test_a_loss_under_a_random_noise_enters_the_verdict_beside_a_harm():
    data = scripted(1000, range(100), [])
    baseline = shaken.audit(Reader(0), data, noise=["dark:0.1", "pixels:0.15"], draws=2)
    worse_under_noise = shaken.audit(Fragile(1), data, like=baseline)
    assert worse_under_noise.results[1]["accuracy"] < baseline.results[1]["accuracy"] - 0.1
    assert shaken.compare(baseline, worse_under_noise).verdict == "mixed"


def test_a_loss_at_one_strength_does_not_hide_behind_gains_at_the_others():
    class WrongInTheDark(Reader):
        def forward(self, pixels):
            return super().forward(pixels) * (pixels[:, 0, 3, :1] - 0.9).sign()

    data = scripted(1000, range(400), [])
    data[0][:, 3] = 255
    baseline = shaken.audit(Reader(0), data, noise="dark:0.01,0.02,0.03,0.2")
    found = shaken.audit(WrongInTheDark(1), data, baseline=baseline).to_dict()["comparison"]
    assert all(row["difference"] > 0.1 for row in found["accuracies"])
    assert found["verdict"] == "mixed"


def test_a_drop_on_clean_images_alone_fails():
    class WrongWhereBright(Reader):
        def forward(self, pixels):
            return super().forward(pixels).where(pixels.flatten(1).amax(1, True) < 0.9, 0)

    data = scripted(500, [], [])
    baseline = shaken.audit(Reader(0), data, noise="dark:0.2")
    (failure,) = shaken.audit(WrongWhereBright(0), data, baseline=baseline, **GUARD).failures
    assert failure.endswith("for clean images")


@pytest.mark.parametrize(("images", "verdict"), [(10_000, "same"), (200, "too few images to tell")])
def test_a_close_export_is_the_same_once_the_images_show_it(images, verdict):
    found = checked(scripted(images, range(images // 200), range(100, 100 + images // 170)))
    assert found.to_dict()["comparison"]["verdict"] == verdict


def partly_bright():
    pixels, labels = scripted(400, [])
    pixels[300:, 3] = 255
    return pixels, labels


class Overflows(Reader):
    def forward(self, pixels):
        return super().forward(pixels).where(pixels[:, 0, 3, :1] < 0.5, torch.nan)


@pytest.mark.parametrize(
    "criterion", ["accuracy_drop>0.1", "clean_accuracy<0.9", "changed>0.1", "invalid_votes>0"]
)
def test_images_without_a_finite_answer_count_against_the_model(criterion, tmp_path):
    data = partly_bright()
    found = checked(data, Overflows(0), fail_if=criterion, out=tmp_path / "run")
    assert found.outcome == "failed" and shaken.load(tmp_path / "run").failures == found.failures
    assert found.clean_accuracy == 0.75


def test_they_do_so_without_labels_too():
    pixels = partly_bright()[0]
    baseline = shaken.audit(Reader(0), pixels, noise=["dark:0.01", "pixels:0.001"], draws=2)
    found = shaken.audit(Overflows(0), pixels, baseline=baseline, fail_if="changed>0.1")
    assert found.to_dict()["comparison"]["changes"]["share"] == 0.25
    assert found.results[0]["flips"] >= 0.25 and found.outcome == "failed"
    assert "no valid answer" in found.to_html() and found.figures()


def in_form(form, pixels, labels, folder):
    if form == "arrays":
        return pixels, labels
    shutil.rmtree(folder, ignore_errors=True)
    paths = write_folders(folder, pixels, labels)
    return folder if form == "files" else ([(folder / p).read_bytes() for p in paths], labels)


@pytest.mark.parametrize("form", ["arrays", "files", "bytes"])
def test_one_other_image_is_refused_and_another_preprocessing_is_not(form, tmp_path):
    pixels, labels = scripted(40, [])
    data = in_form(form, pixels, labels, tmp_path)
    baseline = shaken.audit(Reader(0), data, **STILL)
    resized = {"size": (4, 6), "resize": "squash"}
    assert shaken.compare(baseline, shaken.audit(Reader(0), data, like=baseline, **resized))
    pixels[7, 3, 3] += 1
    data = in_form(form, pixels, labels, tmp_path)
    with pytest.raises(shaken.ShakenError, match="1 images have other pixels"):
        shaken.audit(Reader(0), data, baseline=baseline)
    with pytest.raises(shaken.ShakenError, match="1 images have other pixels"):
        shaken.compare(baseline, shaken.audit(Reader(0), data, like=baseline, **resized))


def test_the_same_images_in_another_type_or_under_other_class_names_compare():
    pixels, labels = scripted(40, [3])
    baseline = shaken.audit(Reader(0), (pixels, labels), classes="cat,dog", **STILL)
    for classes in (None, "Katze,Hund"):
        data = torch.tensor(pixels) / 255, labels
        found = shaken.audit(Reader(0), data, baseline=baseline, classes=classes)
        assert found.to_dict()["comparison"]["changes"]["changed"] == 0


def test_other_labels_and_lost_images_are_refused(tmp_path):
    pixels, labels = scripted(40, [])
    baseline = shaken.audit(Reader(0), (pixels, 1 - labels), **STILL)
    with pytest.raises(shaken.ShakenError, match="40 images have other labels"):
        shaken.audit(Reader(0), (pixels, labels), baseline=baseline)
    paths = write_folders(tmp_path, pixels, labels)
    baseline = shaken.audit(Reader(0), tmp_path, **STILL)
    (tmp_path / paths[5]).write_text("cut short")
    with pytest.raises(shaken.ShakenError, match="could not use 1 of"):
        shaken.audit(Reader(0), tmp_path, baseline=baseline)


def test_a_baseline_with_only_one_hash_for_all_images_is_verified_by_that():
    model = shaken.Classifier(network(), weights=ROOT / "tests/stored/format-1/pinned/model")
    pixels, labels = shapes(40, 2)
    baseline = shaken.audit(model, (pixels, labels), **STILL)
    table = baseline.to_arrow().drop_columns(["hash", "source_hash"])
    baseline = shaken.Audit(replace(contents_of(baseline), table=table))
    same = shaken.audit(model, (pixels, labels), baseline=baseline)
    assert not same.to_dict()["comparison"]["warnings"]
    with pytest.raises(shaken.ShakenError, match="other pixels"):
        shaken.audit(model, (pixels[:, ::-1].copy(), labels), baseline=baseline)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fail_if": "entropy>0.1"}, "no entropy"),
        ({"fail_if": "accuracy_drop>2"}, "Write 0.02 for 2%"),
        ({"fail_if": "flips>1"}, "never be met"),
        ({"fail_if": "accuracy>90"}, "never be met"),
        ({"fail_if": "accuracy_drop<0.02"}, "Write accuracy_drop>0.02"),
        ({"noise": "dark:0", "fail_if": "flips>0.1"}, "no flips to test"),
        ({"noise": "blur:1", **GUARD}, "none of these settings"),
    ],
)
def test_a_check_that_could_not_fail_is_refused(options, message):
    data = scripted(20, [])
    baseline = shaken.audit(Reader(0), data, noise="dark:1")
    with pytest.raises(shaken.ShakenError, match=message):
        shaken.audit(Reader(1), data, baseline=baseline, **options)


def test_a_noise_that_changed_under_its_name_is_refused():
    class Dim(shaken.PixelNoise):
        def __init__(self, factor):
            self.factor = factor

        def shake(self, pixels, normal, sigma):
            return pixels * self.factor

    data = scripted(20, [])
    baseline = shaken.audit(Reader(0), data, noise=Dim(0.5), sigma=1, draws=1)
    with pytest.raises(shaken.ShakenError, match="other attributes"):
        shaken.audit(Reader(0), data, noise=Dim(0.9), baseline=baseline)


@pytest.mark.parametrize("limit", [None, 20])
def test_a_check_is_refused_once_the_baselines_images_are_gone(tmp_path, limit):
    paths = write_folders(tmp_path, *scripted(60, []))
    baseline = shaken.audit(Reader(0), tmp_path, limit=limit, **STILL)
    checking = {"baseline": baseline, **GUARD}
    assert shaken.audit(Reader(0), tmp_path, limit=10, **checking).outcome == "passed"
    for path in paths[:20]:
        (tmp_path / path).unlink()
    with pytest.raises(shaken.ShakenError, match="images are gone"):
        shaken.audit(Reader(0), tmp_path, **checking)
    assert shaken.audit(Reader(0), tmp_path, baseline=baseline).clean_accuracy == 1


@pytest.mark.parametrize("first", range(4))
def test_nan_counts_as_wrong_whichever_images_it_falls_on(first):
    pixels, labels = scripted(16, [])
    pixels[first::4, 3] = 255
    assert shaken.audit(Overflows(0), (pixels, labels), **STILL).clean_accuracy == 0.75


def test_only_harms_measured_in_pixels_leave_the_verdict_when_sizes_differ():
    model, data = colour_reader(), swatches()
    baseline = shaken.audit(model, data, noise=["blur:1", "dark:1", "bright:1"], size=8)
    found = shaken.audit(model, data, baseline=baseline, size=6).to_dict()["comparison"]
    assert any("suffers more from blur. " in warning for warning in found["warnings"])
    assert "dark" in str(found["accuracies"]) and "blur" not in str(found["accuracies"])


def test_the_pictures_come_from_the_class_that_loses_most():
    """Class 0 comes first by name, and loses 6 images. Class 1 loses 60."""
    data = scripted(400, [], [*range(0, 12, 2), *range(201, 321, 2)])
    baseline = shaken.audit(Reader(0), data, **STILL)
    check = shaken.audit(Reader(1), data, baseline=baseline)
    for result in (check, shaken.compare(baseline, shaken.audit(Reader(1), data, like=baseline))):
        ((_, tiles),) = page_of(result).lead[0].strips
        assert [data[1][int(tile.name)] for tile in tiles] == [1] * 4
        assert "“1” loses most, a net 60 of 200" in result.to_markdown()


def always_0():
    """Right on 95%, and as stable as can be."""
    pixels, labels = scripted(400, range(1, 400, 2))
    rows = np.r_[0:400:2, 1:21:2]
    return pixels[rows], labels[rows]


@pytest.mark.parametrize(
    ("data", "noise", "words", "tone"),
    [
        (scripted(200, []), "dark:0.1", "Stable", "good"),
        (scripted(200, [])[0], "dark:0.1", "Stable", "neutral"),
        (scripted(6, range(4)), "dark:0.1", "Too few images", "doubtful"),
        (scripted(20, []), "dark:0.1", "Too few images", "doubtful"),
        (scripted(200, range(90)), "dark:0.1", "Near chance", "bad"),
        (always_0(), "dark:0.1", "Near chance", "bad"),
        (scripted(35, []), "dark:0.1", "Unclear", "doubtful"),
        (scripted(200, []), "dark:2,3", "Fragile to dark", "bad"),
        (scripted(200, []), "pixels:0.01,5", "Holds to 1% pixel noise", "neutral"),
        (scripted(200, []), "pixels:5", "Try lighter noise", "neutral"),
    ],
)
def test_the_verdict_of_an_audit(data, noise, words, tone):
    badge = page_of(shaken.audit(Reader(0), data, noise=noise, draws=3)).badge
    assert (badge.words, badge.tone) == (words, tone)


@pytest.mark.parametrize("noise", [None, "dark"])
def test_strengths_that_were_searched_make_no_model_fragile(noise):
    found = shaken.audit(Reader(0), scripted(400, []), noise=noise)
    assert found.results[-1].pi > 0.25 and page_of(found).badge.words.startswith("Holds to")
