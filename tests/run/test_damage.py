"""Bad values stay bad, people's work stays theirs, and memory follows the block."""

import errno
import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import Wrapped, threads
from PIL import Image
from torch import nn

import shaken
from shaken import ShakenError, ShakenWarning
from shaken._engine import blocks
from shaken._store import manifest
from shaken._store.files import read_arrays, write_arrays

QUICK = {"noise": "pixels:0.2", "draws": 2, "progress": False}


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch, undrawn):
    monkeypatch.chdir(tmp_path)


def flip_bit(path, place):
    content = bytearray(Path(path).read_bytes())
    content[place] ^= 1
    Path(path).write_bytes(content)


@pytest.mark.parametrize("views", [1, 8])
@pytest.mark.parametrize("outputs", ["logits", "sigmoids"])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_an_output_that_is_not_finite_gives_no_scores(net, few, views, outputs, bad):
    def model(pixels):
        return net(pixels).where(pixels.flatten(1).amin(1, True) < 1, bad)

    images = np.concatenate([few[0], np.full((1, 8, 8), 255, np.uint8)])
    with pytest.warns(ShakenWarning, match="60 .the model gives NaN or infinity"):
        values = shaken.predict(model, images, views=views, outputs=outputs).values
    assert np.isnan(values[-1]).all() and np.isfinite(values[:50]).all()


def test_no_flipped_bit_in_saved_work_passes():
    arrays = {"rows": np.arange(3), "a/vote": np.ones(3, "i4"), "b/vote": np.zeros(3, "i4")}
    write_arrays(Path("block"), arrays)
    for place in range(Path("block").stat().st_size):
        flip_bit("block", place)
        found = read_arrays(Path("block"))
        assert found is None or all(np.array_equal(found[0][k], v) for k, v in arrays.items())
        flip_bit("block", place)
    assert read_arrays(Path("block"))[0].keys() == arrays.keys()


def test_a_damaged_block_is_done_again_and_other_damage_is_refused(net, few):
    first = shaken.audit(net, few, out="run", **QUICK)
    flip_bit("run/blocks/0-60.safetensors", 1200)
    with pytest.warns(ShakenWarning, match="damaged, so that work is done again"):
        assert shaken.audit(net, few, out="run", **QUICK).to_arrow() == first.to_arrow()
    shaken.train("linear", few, out="model", epochs=1)
    seed = Path("run/shaken.json").read_bytes().index(b'"seed": 0') + 8
    for path, place, opening in [
        ("run/shaken.json", seed, lambda: shaken.load("run")),
        ("run/images.parquet", 100, lambda: shaken.load("run")),
        ("model/weights.safetensors", -1, lambda: shaken.load("model")),
        (
            "model/weights.safetensors",
            -1,
            lambda: shaken.Classifier("model", weights="model/weights.safetensors"),
        ),
    ]:
        flip_bit(path, place)
        with pytest.raises(ShakenError, match=r"checksum is wrong|or changed"):
            opening()
        flip_bit(path, place)
        opening()


def test_a_manifest_with_a_wrong_field_names_it(net, few):
    shaken.audit(net, few, out="run", **QUICK)
    path = Path("run/shaken.json")
    path.write_text(path.read_text().replace('"draws": 2', '"draws": "two"'))
    with pytest.raises(ShakenError, match=r"damaged.*record\.draws"):
        shaken.load("run")


def test_intervals_hold_only_possible_values(net, few):
    for labels in (few[1][:12], (few[1][:12] + 1) % 10):
        found = shaken.audit(net, (few[0][:12], labels), noise="pixels:0.01,5", draws=3)
        for intervals in (result["intervals"] for result in found.results):
            for name, most in {"accuracy": 1, "flips": 1, "entropy": np.log(3) + 1e-9}.items():
                assert 0 <= intervals[name][0] < intervals[name][1] <= most
            assert np.abs([*intervals["pi"], *(intervals["correlation"] or ())]).max() <= 1


@pytest.mark.parametrize("job", ["triage", "predict", "label", "report", "audit"])
def test_an_edited_file_is_kept_and_an_untouched_one_is_replaced(net, digits, few, job):
    gate = shaken.calibrate(net, digits, max_error=0.1, score="max-softmax")
    run = {
        "triage": lambda: shaken.triage(gate, few, out="out"),
        "predict": lambda: shaken.predict(net, few, out="out"),
        "label": lambda: shaken.label(np.eye(3), rule=0.5, out="out"),
        "report": lambda: shaken.report(gate, out="out"),
        "audit": lambda: shaken.audit(net, few, out="run", **QUICK),
    }[job]
    path = Path("run/report.html" if job == "audit" else "out")
    run(), run()
    edited = path.read_bytes() + b"checked by Ana\n"
    path.write_bytes(edited)
    with pytest.raises(ShakenError, match="has been changed since shaken wrote it"):
        run()
    assert path.read_bytes() == edited
    path.with_name(f".{path.name}.shaken").unlink()  # as format 1 left it
    run()
    assert b"Ana" not in path.read_bytes()
    assert edited in [kept.read_bytes() for kept in path.parent.glob(f"{path.stem}.*_001*")]


def test_a_table_that_is_edited_during_the_job_is_kept(net, digits):
    def edits(pixels):
        if len(pixels) > 100:
            with Path("out.csv").open("a") as file:
                file.write("checked by Ana\n")
        return pixels

    shaken.predict(net, digits, out="out.csv", limit=5)
    with pytest.raises(ShakenError, match="has been changed"):
        shaken.predict(Wrapped(net, before=edits), digits, out="out.csv")
    assert "Ana" in Path("out.csv").read_text()


def test_a_second_writer_of_a_table_is_refused():
    command = [sys.executable, "-m", "shaken", "label", "-", "--rule", "0.5", "--out", "sets.csv"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, text=True) as first:
        print("image,a,b\nx.png,1,0", file=first.stdin, flush=True)
        while not Path("sets.csv").exists() and first.poll() is None:
            pass
        with pytest.raises(ShakenError, match="Another process"):
            shaken.label(np.eye(2), rule=0.5, out="sets.csv")
    assert Path("sets.csv").read_text() == "image,labels,status\nx.png,a,ok\n"


def test_a_rerun_of_mosaics_keeps_corrections_and_restores_what_is_missing(few):
    made = shaken.mosaic(few, out="known", count=4)
    lost = Path("known/00002.png").read_bytes()
    Path("known/00002.png").unlink()
    for name in ("labels.csv", "00001.png"):
        Path("known", name).write_text("corrected")
    with pytest.warns(ShakenWarning, match="labels.csv has been changed"):
        assert shaken.mosaic(few, out="known", count=4).to_arrow() == made.to_arrow()
    assert made.truth.read_text() == Path("known/00001.png").read_text() == "corrected"
    assert Path("known/00002.png").read_bytes() == lost
    with pytest.raises(ShakenError, match="pixels"):
        shaken.mosaic((255 - few[0], few[1]), out="known", count=4)


def test_a_result_opens_wherever_its_rerun_fails(net, few, monkeypatch):
    first = shaken.audit(net, few, out="run", **QUICK)
    grown = shaken.audit(net, few, **QUICK | {"draws": 3})
    for writes in range(3):  # the two tables and the manifest
        failures = iter([False] * writes + [True])

        def fills_up(file, failures=failures):
            if next(failures, False):
                raise OSError(errno.ENOSPC, "No space left on device")

        with monkeypatch.context() as patch, pytest.raises(ShakenError, match="No space"):
            patch.setattr(os, "fsync", fills_up)
            grown.save("run")
        assert np.array_equal(shaken.load("run").votes, first.votes)
    with monkeypatch.context() as patch:
        patch.setattr(manifest, "_settle", lambda *_: None)  # a crash right after the manifest
        grown.save("run")
    assert np.array_equal(shaken.load("run").votes, grown.votes)
    assert np.array_equal(shaken.audit(net, few, out="run", like=grown).votes, grown.votes)


def test_save_keeps_a_result_from_other_pixels(net, digits):
    images, labels = digits[0][:400].copy(), digits[1][:400]
    first = shaken.audit(net, (images, labels), **QUICK).save("run")
    images[-1, 0, 0] += 1
    with pytest.raises(ShakenError, match="pixels"):
        shaken.audit(net, (images, labels), **QUICK).save("run")
    assert shaken.load("run").to_arrow() == first.to_arrow()


@pytest.mark.parametrize(
    "where", [{}, pytest.param({"ray": "local"}, marks=pytest.mark.slow)], ids=["here", "on Ray"]
)
@threads(1)  # as in Ray's workers, since the last digit depends on it
def test_blocks_that_large_pictures_cut_short_give_the_same_votes(where, monkeypatch):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    # 12 MB each at the most that is kept of a picture, so that a block holds 6.
    coarse = np.random.default_rng(0).integers(0, 256, (14, 4, 4, 3), np.uint8)
    images = [
        Image.fromarray(each).resize((20000, 200), Image.Resampling.NEAREST) for each in coarse
    ]
    asked = {"noise": "views:0.5", "draws": 2, "size": 40, "outputs": "logits", "progress": False}
    cut = shaken.audit(model, images, out="run", **asked, **where)
    assert {path.stem for path in Path("run/blocks").iterdir()} == {"0-6", "6-12", "12-14"}
    monkeypatch.setattr(blocks, "_MOST_OTHER_BYTES", 2**30)
    whole = shaken.audit(model, images, **asked)
    assert np.array_equal(whole.votes, cut.votes)
    rounded = ["confidence", "certainty"]  # the last digit can depend on the batch's size
    assert whole.to_arrow().drop_columns(rounded) == cut.to_arrow().drop_columns(rounded)
    for column in rounded:
        assert np.allclose(whole.to_arrow()[column], cut.to_arrow()[column], rtol=0, atol=1e-6)
    assert shaken.audit(model, images, out="run", **asked).to_arrow() == cut.to_arrow()


def peak_megabytes(job):
    """Of NumPy's arrays."""
    tracemalloc.start()
    try:
        job()
        return tracemalloc.get_traced_memory()[1] / 2**20
    finally:
        tracemalloc.stop()


def test_memory_follows_the_block_and_not_the_input(monkeypatch):
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 4))
    thin = [Image.new("RGB", (20000, 1), "teal")]
    assert peak_megabytes(lambda: shaken.predict(model, thin, size=80, resize="crop")) < 20
    monkeypatch.setattr(blocks, "_MOST_OTHER_BYTES", 2**22)
    photos = [Image.new("RGB", (600, 400), "teal")] * 100  # 72 MB
    assert peak_megabytes(lambda: shaken.predict(model, photos, size=80, views=2)) < 30


def test_input_past_a_limit_is_refused(net, digits):
    wide = nn.Sequential(nn.Flatten(), nn.Linear(64, 40_000))
    any_size = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten())
    for job, message in [
        (lambda: shaken.audit(net, digits, noise="pixels:1,2", draws=100_000), "votes"),
        (lambda: shaken.predict(wide, digits, views=1000), "`views` must be at most 838"),
        (lambda: shaken.predict(any_size, [Image.new("L", (5000, 4000))]), "Pass `size`"),
    ]:
        with pytest.raises(ShakenError, match=message):
            job()


def test_saved_work_holds_the_names_of_the_most_draws():
    arrays = dict.fromkeys(
        (f"0123456789ab/{at}/probability" for at in range(1_200_000)), np.ones(1)
    )
    write_arrays(Path("block"), arrays)
    assert len(read_arrays(Path("block"))[0]) == len(arrays)
