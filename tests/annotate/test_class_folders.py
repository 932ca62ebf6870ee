"""`--folders`, and a pool's other files, never cost anyone a file."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import COLOURS, colour_reader, read_rows, swatches, write_folders
from PIL import Image

import shaken
from shaken import ShakenError
from shaken._annotate.result import withdraw_pool_files
from shaken._data.open import open_images

pytestmark = pytest.mark.usefixtures("cli", "undrawn")

RECORD = Path("sorted/.shaken-copies.json")


def photograph(folder, count=6):
    Path(folder).mkdir()
    for at, image in enumerate(swatches(count)[0]):
        Image.fromarray(image).save(f"{folder}/{at}.png")


def by_number(names):
    return [COLOURS[int(Path(name).stem) % 3] for name in names]


def sort(data="photos", **options):
    usual = {"out": "pool", "folders": "sorted", "answers": by_number, "classes": COLOURS}
    options = usual | {"max_error": 0.2} | options
    return shaken.annotate(data, model=colour_reader(), progress=False, **options)


def with_the_first_as(label, **options):
    Path("known.csv").write_text(f"image,label\n0.png,{label}\n")
    return sort(labels="known.csv", **options)


def contents(folder="sorted"):
    files = filter(Path.is_file, Path(folder).glob("*/*"))
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def as_released():
    RECORD.write_text(json.dumps(sorted(contents())))
    Path("pool/copies.id").unlink()


def refused(match, data="photos", **options):
    """Before anyone is asked, and with every file left as it was."""
    before = contents()
    with pytest.raises(ShakenError, match=match):
        sort(data, answers=lambda names: pytest.fail("somebody was asked"), **options)
    assert contents() == before


@pytest.fixture(params=["new record", "older record"])
def sorted_once(request, cli):
    photograph("photos")
    with_the_first_as("red")
    if request.param == "older record":
        as_released()


@pytest.mark.usefixtures("sorted_once")
def test_copies_are_no_data_for_the_same_folder():
    Path("linked").mkdir()
    Path("linked/0.png").symlink_to(Path("sorted/red/0.png").absolute())
    Path("list.csv").write_text("image\nsorted/red/0.png\n")
    for data in ("sorted/red", "linked", "list.csv", ["sorted/red/0.png"]):
        refused("data lies inside", data)


@pytest.mark.usefixtures("sorted_once")
def test_another_pool_is_refused_and_a_moved_one_goes_on():
    refused("another pool", out="second")
    sort(out="second", folders=None, answers=lambda names: ["red"] * len(names))
    refused("another pool", out="second")
    Path("pool").rename("moved")
    Path("sorted/red/notes.txt").write_text("mine")
    expected = contents()
    expected["blue/0.png"] = expected.pop("red/0.png")
    with_the_first_as("blue", out="moved")
    assert contents() == expected


@pytest.mark.usefixtures("sorted_once")
def test_copies_that_were_edited_moved_or_linked_are_kept():
    copy = Path("sorted/red/0.png")
    copy.write_bytes(b"retouched")
    refused(r"0.png has been changed")
    copy.rename("sorted/blue/0.png")
    refused(r"0.png is named like")
    Path("sorted/blue/0.png").unlink()
    copy.symlink_to(Path("photos/0.png").absolute())
    refused(r"0.png has been changed")
    copy.unlink()
    Path("sorted/red").rename("elsewhere")
    Path("sorted/red").symlink_to(Path("elsewhere").absolute())
    refused("is a link")


@pytest.mark.usefixtures("sorted_once")
def test_the_last_copy_of_a_picture_is_moved_and_not_deleted():
    picture = Path("photos/0.png").read_bytes()
    Path("photos/0.png").unlink()
    with pytest.warns(shaken.ShakenWarning, match="left the pool"):
        sort()
    assert len(contents()) == 5 and list(contents("pool/.removed-copies").values()) == [picture]


def test_an_older_record_of_pictures_that_were_no_files():
    sort(swatches(6)[0])
    as_released()
    before = contents()
    sort(swatches(6)[0])
    assert contents() == before and len(before) == 6


def test_a_copy_that_is_edited_while_people_label_is_kept():
    photograph("photos")
    sort()
    Image.fromarray(swatches(7)[0][6]).save("photos/6.png")

    def retouching(names):
        Path("sorted/red/0.png").write_bytes(b"retouched")
        return by_number(names)

    with pytest.raises(ShakenError, match="has been changed"):
        sort(answers=retouching)
    assert contents()["red/0.png"] == b"retouched"


def test_a_report_that_is_edited_while_the_pool_is_open_is_set_aside():
    photograph("photos")
    sort()
    Path("pool/report.html").write_text("my notes")
    with pytest.warns(shaken.ShakenWarning, match="is kept as"):
        withdraw_pool_files(Path("pool"))
    assert [file.read_text() for file in Path("pool").glob("report.*.html")] == ["my notes"]


def test_a_full_disk_in_mid_copy_leaves_whole_files_and_the_run_can_be_repeated(monkeypatch):
    photograph("photos")
    write, third = Path.write_bytes, Path("photos/2.png").read_bytes()

    def filling(path, content):
        write(path, content[:20] if content == third else content)
        if content == third:
            raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(ShakenError, match="No space"):
        patch.setattr(Path, "write_bytes", filling)
        with_the_first_as("red")
    assert sorted(contents()) == ["green/1.png", "red/0.png"]
    with_the_first_as("blue")
    assert sorted(contents().values()) == sorted(f.read_bytes() for f in Path("photos").iterdir())


def test_the_record_says_who_gave_each_label():
    photograph("photos", 330)
    assert sort(folders="above/sorted").by_model > 50
    by = {row["image"]: row["by"] for row in read_rows("pool/labels.csv")}
    Path("above/sorted/green").rename("above/sorted/lime")
    Image.fromarray(np.zeros((8, 8), np.uint8)).save("above/sorted/red/mine.png")
    for data in ("above", "above/sorted", shutil.make_archive("z", "zip", "above")):
        images = open_images(data, labels="folders")
        assert set(images.by_model) == {n for n in images.ids if by.get(Path(n).name) == "model"}
    Path("above/sorted", RECORD.name).write_text('["red/0.png"]')
    assert len(open_images("above/sorted").by_model) == 331  # an older record doesn't say who


def test_a_model_that_the_pool_did_not_train_is_kept():
    photograph("photos")
    sort()
    shutil.rmtree("pool/model", ignore_errors=True)
    shaken.train("linear", "sorted", out="pool/model", epochs=1, progress=False)
    refused("not this pool's model")
    Path("pool/model").rename("mine")
    Path("pool/model").symlink_to(Path("photos").absolute())
    refused("not this pool's model")


def test_an_interrupted_mosaic_keeps_a_picture_that_was_edited(monkeypatch):
    write_folders(Path("data"), *swatches())
    options = {"out": "mosaics", "count": 3, "layout": "scatter", "progress": False}
    save = Image.Image.save

    def stopping(picture, path, *rest, **more):
        if "00002" in str(path):
            raise KeyboardInterrupt
        save(picture, path, *rest, **more)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Image.Image, "save", stopping)
        shaken.mosaic("data", **options)
    shutil.copy("data/0/0.png", "mosaics/00001.png")
    with pytest.raises(ShakenError, match=r"00001.png.*is kept"):
        shaken.mosaic("data", **options)
    Path("mosaics/00001.png").unlink()
    assert len(read_rows(shaken.mosaic("data", **options).truth)) == 3
