"""What a gate or a baseline needs holds no picture and no absolute path."""

import base64
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
import timm
import transformers
from helpers import ROOT, Wrapped, as_pixels, swatches, write_folders
from pinned import network, shapes
from safetensors.torch import save_file
from sklearn.svm import SVC

import shaken
from shaken import ShakenError

pytestmark = pytest.mark.usefixtures("cli", "undrawn")

FREE = {"max_error": 0.2, "score": "max-softmax", "progress": False}


def without_reports(folder):
    for name in ("report.html", "pictures.parquet"):
        Path(folder, name).unlink(missing_ok=True)
    return folder


def texts_in(folder):
    """Of each file, with its tables unpacked."""
    for path in Path(folder).rglob("*"):
        if path.suffix == ".parquet":
            yield str(pq.read_table(path).to_pydict())
        elif path.is_file():
            yield path.read_bytes().decode("latin-1")


def sketches_in(folder):
    """Anything in the manifest that is long enough for the pixels of an 8 × 8 image."""
    found = re.findall(r'"([A-Za-z0-9+/]{80,}=*)"', Path(folder, "shaken.json").read_text())
    return list(map(base64.b64decode, found))


def test_no_needed_file_holds_an_image(linear, digits):
    """A linear model's features are the pixels, and 1,397 images are enough to fit a score."""
    shaken.calibrate(linear, digits, max_error=0.1, passes=1, out="gate")
    shaken.audit(linear, digits, noise="dark:0.1", out="audit")
    assert sketches_in("gate") == sketches_in("audit") == []
    stored = [safetensors.numpy.load_file(path) for path in Path().rglob("*.safetensors")]
    sides = {side for arrays in stored for each in arrays.values() for side in each.shape[1:]}
    assert len(stored) > 3 and 64 not in sides


def test_a_gate_and_a_baseline_work_without_their_pictures(linear, digits, few):
    gate = shaken.calibrate(linear, digits, out="gate", **FREE)
    audit = shaken.audit(linear, few, noise="dark:0.1", out="baseline")
    assert shaken.load(without_reports("gate"))(few[0]).label == gate(few[0]).label
    shaken.triage("gate", 255 - digits[0][:200], out="decisions.csv", report="queue.html")
    shaken.recalibrate("gate", max_error=0.3, out="looser")
    check = shaken.audit(linear, few, baseline=without_reports("baseline"), out="check")
    assert np.array_equal(check.votes, audit.votes)
    shaken.report("gate", "baseline", without_reports("check"))


def test_a_copy_of_a_gate_carries_no_picture_and_the_original_keeps_them(linear, digits):
    def holds_pictures(folder):
        return any("data:image/jpeg" in text or "JFIF" in text for text in texts_in(folder))

    known, new = (digits[0][:700], digits[1][:700]), digits[0][700:]
    decisions = shaken.triage(
        shaken.calibrate(linear, known, out="gate", **FREE), new, spot_check=1
    )
    shaken.learn("gate", decisions, labels=dict(enumerate(digits[1][700:])), out="learnt")
    shaken.recalibrate("gate", max_error=0.1, out="strict")
    for name in ("gate", "learnt", "strict"):
        shaken.report(name)
        assert not holds_pictures(name) and not list(Path(name).rglob("p*.npy"))
        assert "data:image/jpeg" in shaken.load(name).to_html()
        assert holds_pictures(f"{name}.pictures")
        copy = shaken.load(shutil.copytree(name, f"copy-of-{name}"))
        assert copy(new).label == shaken.load(name)(new).label


def local_hf(folder):
    sizes = {"hidden_size": 8, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.ViTConfig(image_size=8, patch_size=4, num_hidden_layers=1, **sizes)
    config.num_labels = 3
    transformers.ViTForImageClassification(config).save_pretrained(folder)
    transformers.ViTImageProcessor(size=8).save_pretrained(folder)
    return {"model": f"hf:{folder}"}


def local_timm(folder):
    folder.mkdir()
    save_file(
        timm.create_model("test_resnet", num_classes=3).state_dict(), folder / "model.safetensors"
    )
    steps = {"input_size": [3, 8, 8], "num_classes": 3}
    about = {"architecture": "test_resnet", "num_classes": 3, "pretrained_cfg": steps}
    (folder / "config.json").write_text(json.dumps(about))
    return {"model": f"timm:local-dir:{folder}"}


def with_checkpoint(folder):
    local_timm(folder)
    return {"model": "timm:test_resnet", "weights": folder / "model.safetensors", "size": 8}


def trained(folder):
    shaken.train("linear", swatches(), out=folder, epochs=1)
    return {"model": folder}


@pytest.mark.parametrize("saved", [trained, local_hf, local_timm, with_checkpoint])
def test_results_hold_no_absolute_path_and_move_with_their_model(saved, tmp_path):
    out, (images, labels) = tmp_path / "project/results", swatches(30)
    paths = [*write_folders(out.parent, images, labels), "gone.png"]
    table = out.parent / "data.csv"
    rows = (f"{path},{label}\n" for path, label in zip(paths, [*labels, 0], strict=True))
    table.write_text("image,label\n" + "".join(rows))
    options = saved(out.parent / "model")
    model = options.pop("model")
    gate = shaken.calibrate(model, table, out=out / "gate", **FREE, **options)
    shaken.recalibrate(out / "gate", out=out / "deeper/gate")
    shaken.audit(model, table, noise="dark:0.1", out=out / "audit", **options)
    shaken.predict(model, table, out=out / "scores.csv", **options)
    shaken.train(model, table, out=out / "tuned", epochs=1, head_only=True, **options)
    shaken.triage(out / "gate", table, out=out / "decisions.csv")
    assert not any(tmp_path.name in text for text in texts_in(out))
    out.parent.rename("moved")
    for folder in ("moved/results/gate", "moved/results/deeper/gate"):
        assert shaken.load(folder)(images).p_correct == pytest.approx(gate(images).p_correct)
    assert shaken.load("moved/results/tuned").classes == ["0", "1", "2"]


def test_a_gate_names_its_images_without_their_absolute_folder(linear, few, tmp_path):
    paths = [*write_folders(tmp_path / "data", *few), "0/gone.png"]
    rows = (f"{tmp_path / 'data' / path},{path[0]}\n" for path in paths)
    Path("data.csv").write_text("image,label\n" + "".join(rows))
    gate = shaken.calibrate(linear, "data.csv", out="gate", **FREE)
    assert set(gate.to_arrow()["image"].to_pylist()) < set(paths)
    assert not any(tmp_path.name in text for text in texts_in("gate"))


def test_a_gate_that_moves_alone_finds_its_model_here_or_asks_for_it(linear, few, monkeypatch):
    shutil.copytree(linear, "model")
    expected = shaken.calibrate("model", few, out="gate", **FREE)(few[0]).label
    shutil.copytree("gate", "far/away/gate")
    assert shaken.load("far/away/gate")(few[0]).label == expected
    monkeypatch.chdir("far")
    with pytest.raises(ShakenError, match=r"model[`=]"):
        shaken.load("away/gate")
    assert shaken.load("away/gate", model=linear)(few[0]).label == expected


def test_an_older_result_loses_its_sketches_when_it_is_saved_again_and_is_still_checked():
    stored, weights = ROOT / "tests/stored/format-2", ROOT / "tests/stored/format-1/pinned/model"
    model = shaken.Classifier(network(), weights=weights)
    edited = shaken.Classifier(network(), weights=weights)
    edited.module.register_forward_hook(lambda module, inputs, logits: logits / 1.1)
    shaken.recalibrate(stored / "pinned/gate-fitted", out="gate")
    shaken.load(stored / "audit").save("audit")
    assert sketches_in(stored / "pinned/gate-fitted") and sketches_in(stored / "audit")
    assert sketches_in("gate") == sketches_in("audit") == []
    old, new = (shaken.load(each, model=model) for each in (stored / "pinned/gate-fitted", "gate"))
    assert np.array_equal(old(shapes(9, 2)[0]).p_correct, new(shapes(9, 2)[0]).p_correct)
    for folder in (stored / "pinned/gate-fitted", "gate"):
        with pytest.raises(ShakenError, match="answers otherwise"):
            shaken.load(folder, model=edited)


def test_a_gate_knows_a_model_of_bare_classes_without_the_images(digits):
    """Far from the digits, this kernel gives nearly every pattern the same class."""
    rows, labels = digits[0][:300].reshape(300, -1) / 255, digits[1][:300]
    data = digits[0][300:500], digits[1][300:500]
    shaken.calibrate(SVC(gamma=0.5).fit(rows, labels), data, out="gate", **FREE)
    shaken.load("gate", model=SVC(gamma=0.5).fit(rows, labels))
    for one in range(9):
        swapped = np.arange(10)
        swapped[[one, one + 1]] = one + 1, one
        with pytest.raises(ShakenError, match="other"):
            shaken.load("gate", model=SVC(gamma=0.5).fit(rows, swapped[labels]))


def test_saved_work_still_knows_its_model_by_the_images(net, few):
    """The edit shows only on pictures like the data's."""
    known = net(as_pixels(few[0])).detach()

    def near_the_data(logits):
        is_near = (logits[:, None] - known).norm(dim=2).amin(1, keepdim=True) < 1
        return logits + is_near * logits.roll(1, 1)

    shaken.audit(Wrapped(net), few, noise="dark:0.1", out="run")
    with pytest.raises(ShakenError, match="the model's behaviour"):
        shaken.audit(Wrapped(net, near_the_data), few, noise="dark:0.1", out="run")
