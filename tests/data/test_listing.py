"""Which files of a folder, and which splits of any data, a job takes."""

import hashlib
import os
import re
import shutil
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
from helpers import COLOURS, clean_audit, colour_reader, swatches
from PIL import Image

import shaken
from shaken import ShakenError
from shaken._gate.learn.memory import PictureFinder

pytestmark = pytest.mark.usefixtures("cli", "undrawn")

SIZES = {"train": 9, "val": 3, "test": 6}


def put(name, count=6, root="set"):
    """The label of each picture that was saved, by its path within `root`."""
    truth = {}
    for at, (image, label) in enumerate(zip(*swatches(count), strict=True)):
        path = Path(root, name.format(at=at, colour=COLOURS[label]))
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)
        truth[path.relative_to(root).as_posix()] = COLOURS[label]
    return truth


def as_table(truth, **columns):
    return pd.DataFrame({"image": list(truth), "label": list(truth.values()), **columns})


def seen(data="set", **options):
    found = clean_audit(colour_reader(), data, **options)
    return found["images"], found["clean_accuracy"]


def taken(data="set", **options):
    return sorted(shaken.predict(colour_reader(), data, progress=False, **options).images)


def pooled(data="set", **options):
    options |= {"model": colour_reader(), "answers": lambda names: ["red"] * len(names)}
    pool = shaken.annotate(data, max_error=0.1, out="pool", progress=False, **options)
    return sorted(pool.to_arrow()["image"].to_pylist())


def split_folders():
    for split, count in SIZES.items():
        put(split + "/{colour}/{at}.png", count)
    return "set"


def split_table():
    parts = [as_table(put(s + "{at}.png", count), split=s) for s, count in SIZES.items()]
    pd.concat(parts).replace({"split": {"val": ""}}).to_csv("set/labels.csv", index=False)
    return "set/labels.csv"


def table_beside():
    return Path(split_table()).parent


def split_lists():
    for split, count in SIZES.items():
        table = as_table(put(split + "{at}.png", count))
        table.to_csv(f"set/{split}.txt", sep=" ", index=False, header=False)
    return "set"


def split_arrays():
    pairs = {split: zip("xy", swatches(count), strict=True) for split, count in SIZES.items()}
    np.savez("set.npz", **{f"{key}_{s}": array for s in pairs for key, array in pairs[s]})
    return "set.npz"


def hub_splits():
    """Each split numbers the classes in its own way."""
    parts = {}
    for turn, (split, count) in enumerate(SIZES.items()):
        images, labels = swatches(count)
        names = datasets.ClassLabel(names=COLOURS[turn:] + COLOURS[:turn])
        table = {"image": list(map(Image.fromarray, images)), "label": (labels - turn) % 3}
        parts[split] = datasets.Dataset.from_dict(table).cast_column("label", names)
    return datasets.DatasetDict(parts)


def split_parquet():
    Path("set").mkdir()
    for split, part in hub_splits().items():
        part.to_parquet(f"set/{split}.parquet")
    return "set"


@pytest.mark.parametrize(
    "make",
    [
        split_folders,
        split_table,
        table_beside,
        split_lists,
        split_arrays,
        hub_splits,
        split_parquet,
    ],
)
def test_a_pool_and_split_all_take_every_split(make):
    data = make()
    assert seen(data, split="all") == (18, 1)
    assert len(set(pooled(data))) == 18


def test_a_pool_takes_pictures_beside_the_splits_unless_a_split_is_named():
    split_folders()
    put("loose {at}.png", 2)
    assert len(pooled()) == 20
    assert len(pooled(split="val")) == 3


def test_split_all_needs_no_splits_and_reads_a_whole_table_of_labels():
    table = split_table()
    assert seen(labels=table, split="all") == (18, 1)
    assert seen(swatches(), split="all") == (12, 1)


def test_images_held_out_from_all_splits_are_those_that_calibrate_takes():
    put("train/{colour}/{at}.png", 150)
    put("test/{colour}/{at}.png", 30)
    options = {"group": "none", "progress": False}
    model = shaken.train("linear", "set", out="m", split="all", hold_out=0.4, epochs=1, **options)
    gate = shaken.calibrate("m", "set", max_error=0.2, passes=1, **options)
    assert len(gate.to_arrow()) == model.to_dict()["held_out"] > 60


@pytest.mark.parametrize(
    ("glob", "wanted"),
    [
        ("*.jpg", ["a.JPG", "x/b.jpg", "x/y/c.jpg"]),
        ("**/*.jpg", ["a.JPG", "x/b.jpg", "x/y/c.jpg"]),
        ("./*.jpg", ["a.JPG"]),
        ("x/*", ["x/b.jpg", "x/d.png"]),
        ("x/**", ["x/b.jpg", "x/d.png", "x/y/c.jpg"]),
        ("!**/y/**", ["a.JPG", "x/b.jpg", "x/d.png"]),
        ("!*.jpg", ["x/d.png"]),
        ("!y/**", ["a.JPG", "x/b.jpg", "x/d.png"]),
        ("!y", ["a.JPG", "x/b.jpg", "x/d.png"]),
        ("!x/", ["a.JPG"]),
        ("!./y", ["a.JPG", "x/b.jpg", "x/d.png", "x/y/c.jpg"]),
    ],
)
def test_what_a_pattern_matches(glob, wanted):
    for name in ("a.JPG", "x/b.jpg", "x/y/c.jpg", "x/d.png"):
        put(name, 1)
    assert taken(glob=glob) == taken(shutil.make_archive("set", "zip", "set"), glob=glob) == wanted


def test_a_second_pattern_does_not_replace_the_first(cli):
    put("{colour}/{at}.png")
    twice = "--glob", "!red/", "--glob", "!blue/"
    assert "one pattern" in cli("train", "linear", "set", "--out", "m", *twice, status=2)


def test_a_pattern_that_cannot_apply_is_refused():
    put("{at}.png")
    with pytest.raises(ShakenError, match=r"leaves no image.*'0.png'"):
        taken(glob="set/*.png")
    for data in (swatches(), split_arrays()):
        with pytest.raises(ShakenError, match=r"glob[`=]"):
            taken(data, glob="*.png")


def test_labels_may_name_files_that_the_pattern_leaves_out():
    as_table(put("day {at}.png", 6) | put("night {at}.png", 9)).to_csv(
        "set/labels.csv", index=False
    )
    for data, labels in (("set", None), ("set", "set/labels.csv"), ("set/labels.csv", None)):
        assert seen(data, labels=labels, glob="night*") == (9, 1)


def test_like_repeats_the_pattern_and_the_splits():
    split_folders()
    first = clean_audit(colour_reader(), "set", glob="[0-2].png", split="all", out="first")
    assert (first["images"], 1) == seen(like="first") == (9, 1)


@pytest.mark.parametrize(
    "folder", ["$RECYCLE.BIN/S-1-5", "#recycle", "red/@__thumb", ".Trash-1000"]
)
def test_deleted_files_and_thumbnails_are_no_data(folder):
    truth = put("{colour}/{at}.png")
    put(folder + "/old {at}.png")
    assert taken() == sorted(truth)


def test_a_folder_that_cannot_be_listed_is_refused_unless_it_is_left_out(monkeypatch):
    put("{colour}/{at}.png")
    scandir = os.scandir

    def without_blue(path):
        if str(path).endswith("blue"):
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", without_blue)
    for glob in (None, "*", "*.png", "*/*.png", "!red/**"):
        with pytest.raises(ShakenError, match=r"blue \(Permission denied\)"):
            seen(glob=glob)
    assert seen(glob="!blue/**") == seen(glob="*r*/*") == (4, 1)


@pytest.mark.parametrize(
    ("picture", "mask"),
    [
        ("{colour}/{at}.jpg", "{colour}/{at}.png"),
        ("{colour}/tile {at}.png", "{colour}/tile {at}_mask.png"),
        ("{colour}/img_{at}.png", "{colour}/gt_{at}.png"),
        ("{colour}/Imgs/{at}.png", "{colour}/Masks/{at}.png"),
        ("{colour}/{at}.jpg", "ground_truth/{colour}/{at}.png"),
        ("{colour}/{at}/image.png", "{colour}/{at}/mask.png"),
        ("{colour}/{at}.png", "{colour}/masks/{at}.png"),
        ("{colour}/{at}.png", "{colour}_mask/{at}.png"),
        ("{colour}/image{at}.png", "{colour}/mask{at}.png"),
        ("{colour}/{at}_sat.jpg", "{colour}/{at}Mask_1.png"),
        ("{colour}/{at}.jpg", "{colour}/{at}.jpg.png"),
    ],
)
def test_masks_are_refused_with_a_pattern_that_leaves_them_out(picture, mask):
    pictures, masks = put(picture), put(mask)
    for job in (pooled, lambda: shaken.train("linear", "set", out="m", labels="folders")):
        with pytest.raises(ShakenError, match="mask or copy") as refusal:
            job()
    glob = re.search(r"glob='(.*?)'", str(refusal.value))[1]
    assert taken(glob=glob) == sorted(pictures) and seen(glob=glob) == (6, 1)
    as_table(pictures).to_csv("labels.csv", index=False)
    assert seen(labels="labels.csv") == (6, 1)
    assert pooled(glob="*") == sorted(pictures | masks)


@pytest.mark.parametrize("classes", [("mask", "no_mask"), ("masks", "gloves"), ("label", "cap")])
def test_classes_whose_files_are_numbered_alike_are_no_masks(classes):
    for name in classes:
        put(name + "/{at}.jpg")
        put(f"{name}/{name}_x{{at}}.jpg")
    assert len(taken()) == 24


def test_top_folders_that_hold_others_need_a_model_that_names_them():
    put("{colour}/monday/{at}.png")
    assert seen() == (6, 1)
    put("red/green/0.png", 1)
    with pytest.raises(ShakenError, match="Which folders are the classes"):
        seen()
    assert seen(labels="folders") == (7, 1)


def test_numbered_top_folders_that_hold_others_are_not_taken_for_outputs():
    for camera in range(3):
        put(f"{camera}/monday/{{at}}.png")
    for classes in (None, COLOURS):
        with pytest.raises(ShakenError, match="Which folders are the classes"):
            seen(classes=classes)


def test_a_class_folder_that_was_unpacked_into_its_namesake_is_plain():
    put("{colour}/{colour}/{at}.png")
    assert shaken.train("linear", "set", out="m", epochs=1).classes == sorted(COLOURS)


def test_a_link_to_a_folder_that_is_gone_is_refused():
    put("{colour}/{at}.png")
    Path("set/yellow").symlink_to("unmounted")
    with pytest.raises(ShakenError, match=r"Can't list .*yellow"):
        seen()


def test_learn_finds_a_picture_whatever_pattern_or_split_had_taken_it():
    split_folders()
    put("loose {at}.png", 2)
    put("loose {at}.jpg", 2)
    Path("set/private").symlink_to("unmounted")
    for name in ("loose 1.jpg", "train/red/0.png"):
        picture = "p" + hashlib.sha256(Path("set", name).read_bytes()).hexdigest()[:16]
        images, row = PictureFinder(None).find(name, picture, [Path("set")])
        assert images.ids[row] == name
