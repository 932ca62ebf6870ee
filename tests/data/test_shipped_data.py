"""Labels as they are shipped, and tables as people ask for them. Nothing may vanish unsaid."""

import errno
import gc
import io
import shutil
import unicodedata
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pillow_heif
import pytest
from filelock import FileLock
from helpers import COLOURS, as_people_save, clean_audit, colour_reader, swatches
from PIL import Image

import shaken
from shaken._data.open import open_images

IMAGES, LABELS = swatches()
pytestmark = pytest.mark.usefixtures("cli", "undrawn")


def saved(folder, count=12, name="{at}.png"):
    """A frame of file names and labels."""
    rows = []
    for at, (image, label) in enumerate(zip(*swatches(count), strict=True)):
        rows.append((name.format(at=at, colour=COLOURS[label]), COLOURS[label]))
        Path(folder, rows[-1][0]).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(Path(folder, rows[-1][0]))
    return pd.DataFrame(rows, columns=["file_name", "label"])


def seen(data, **options):
    found = clean_audit(colour_reader(), data, **options)
    return found["images"], found["clean_accuracy"]


def said(pattern):
    return pytest.warns(shaken.ShakenWarning, match=pattern)


def hub_csv():
    saved("set", name="images/{at}.png").to_csv("set/metadata.csv", index=False)


def hub_splits():
    for split, count in (("train", 5), ("test", 12)):
        frame = saved(f"set/{split}", count, "shard {at}/a.png")
        frame.to_json(f"set/{split}/metadata.jsonl", orient="records", lines=True)


def hub_parquet():
    saved("set").to_parquet("set/metadata.parquet")


def split_column():
    frames = [
        saved("set", n, s + "{at}.png").assign(split=s) for s, n in (("val", 12), ("train", 5))
    ]
    pd.concat(frames).to_csv("set/labels.csv", index=False)


def roboflow():
    for split, count in (("train", 5), ("valid", 12)):
        frame = saved(f"set/{split}", count).set_index("file_name").rename_axis("filename")
        pd.get_dummies(frame.label, dtype=int).to_csv(f"set/{split}/_classes.csv")


def lists():
    for split, count in (("train", 5), ("val", 12)):
        frame = saved("set", count, f"images/{split} {{at}}.png")
        lines = [f"{name} {COLOURS.index(label)}\n" for name, label in frame.to_numpy()]
        Path(f"set/{split}.txt").write_text("".join(lines))


def keras_npz():
    Path("set").mkdir()
    np.savez("set/a.npz", x_train=IMAGES[:5], y_train=LABELS[:5], x_test=IMAGES, y_test=LABELS)


def class_folders():
    saved("set", name="{colour}/{at}.png")


@pytest.mark.parametrize(
    "ship",
    [hub_csv, hub_splits, hub_parquet, split_column, roboflow, lists, keras_npz, class_folders],
)
def test_each_layout_gives_the_labels_also_from_a_zip(ship):
    ship()
    assert seen("set") == (12, 1)
    assert seen(shutil.make_archive("inside", "zip", "set")) == (12, 1)
    assert seen(shutil.make_archive("around", "zip", ".", "set")) == (12, 1)


def test_an_unpacked_zip_is_removed_with_its_images():
    class_folders()
    images = open_images(shutil.make_archive("set", "zip", "set"))
    folder = images.pictures.root
    assert folder.exists()
    del images
    gc.collect()
    assert not folder.exists()


def test_metadata_and_bare_lists_as_people_save_them():
    frame = saved("set", name="a/{at}.png")
    for text in as_people_save(frame.to_csv(index=False)).values():
        Path("set/metadata.csv").write_text(text, newline="")
        assert seen("set") == (12, 1)
    for name, text in as_people_save(frame.to_csv(index=False, header=False)).items():
        Path("set/list.txt").write_text(text, newline="")
        if name == "title":  # which may as well be a header that we can't read
            with pytest.raises(shaken.ShakenError, match="no header"):
                seen("set/list.txt")
        else:
            assert seen("set/list.txt") == (12, 1), name


def as_hub(path, count, names=COLOURS, withheld=False):
    images, labels = swatches(count)
    numbers = [-1 if withheld else names.index(COLOURS[label]) for label in labels]
    kinds = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=names))
    table = {"image": list(map(Image.fromarray, images)), "label": numbers}
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    datasets.Dataset.from_dict(table, kinds).to_parquet(path)


def test_splits_and_subsets_are_never_merged_in_silence():
    for split, count in (("test", 6), ("test_ood", 9)):
        as_hub(f"hub/{split}-00000-of-00001-ab12.parquet", count)
        saved(f"folders/{split}", count, "{colour}/{at}.png")
    for data in ("hub", "folders"):
        assert (seen(data), seen(data, split="test_ood")) == ((6, 1), (9, 1))
    as_hub("subsets/day/test-0.parquet", 6)
    as_hub("subsets/night/test-0.parquet", 9, COLOURS[::-1])
    with pytest.raises(shaken.ShakenError, match=r"'day/test', 'night/test'.*glob[`=]"):
        seen("subsets")
    assert (seen("subsets", glob="night/*"), seen("subsets", glob="*")) == ((9, 1), (15, 1))
    assert seen("hub", split="all") == (15, 1)


def test_minus_one_is_unlabelled_in_every_format():
    labels = np.where(np.arange(12) < 3, -1, LABELS)
    np.savez("set.npz", images=IMAGES, labels=labels)
    saved("set").assign(label=labels).to_csv("set/table.csv", index=False)
    for data in ((IMAGES, labels), "set.npz", "set/table.csv"):
        with said("3 of 12 images have no label"):
            assert seen(data) == (9, 1)
    assert seen((IMAGES, np.full(12, -1))) == (12, None)
    assert seen((IMAGES, 2 * (LABELS % 2) - 1), classes=["1", "-1", "other"])[0] == 12


def test_calibrate_takes_the_labelled_split_and_triage_every_image():
    as_hub("hub/test.parquet", 9, withheld=True)
    as_hub("hub/validation.parquet", 60)
    with said("'validation' is used"):
        gate = shaken.calibrate(colour_reader(), "hub", max_error=0.2, classes=COLOURS, passes=1)
    assert gate.certified and len(shaken.triage(gate, "hub")) == 9
    saved("set")[:5].to_csv("set/labels.csv", index=False)
    assert len(shaken.triage(gate, "set")) == 12


def test_names_match_in_any_unicode_form():
    frame = saved("set", name="cafe\u0301/cr\u00e8me {at}.png")
    for form in ("NFC", "NFD"):
        Path("set/t.csv").write_text(unicodedata.normalize(form, frame.to_csv()), "utf-8")
        assert seen("set/t.csv") == seen("set", labels="set/t.csv") == (12, 1)


def test_every_file_and_row_is_used_or_counted():
    class_folders()
    for name, kind in {"a": "JPEG", "b.jp2": "JPEG2000", "c.2024-01": "PNG"}.items():
        Image.fromarray(IMAGES[0]).save(f"set/red/{name}", kind)
    pillow_heif.from_pillow(Image.fromarray(IMAGES[1]).resize((64, 64))).save("set/green/d.HEIC")
    Path("set/red/scan.dcm").write_bytes(bytes(200))
    with said("1 files are no images.*scan.dcm"):
        assert seen("set", size=8) == (16, 1)
    saved("flat").assign(split=["test", ""] * 6).to_csv("flat/t.csv")
    with said("6 rows.*blank split"):
        assert seen("flat/t.csv") == (6, 1)


def test_a_32_bit_tiff_of_bytes_is_not_black():
    Path("set").mkdir()
    Image.fromarray(np.full((4, 4), 51, np.int32)).save("set/a.tif")
    Image.fromarray(np.full((4, 4), 51, np.uint16)).save("set/b.pgm")
    images = open_images("set")
    assert [images[0].max(), images[1].max()] == pytest.approx([0.2, 51 / 65535])


@pytest.fixture
def gate():
    return shaken.calibrate(colour_reader(), swatches(60), max_error=0.2, classes=COLOURS, passes=1)


def test_a_gate_takes_open_files_and_its_decisions_slice(gate):
    Image.fromarray(IMAGES[2]).save(file := io.BytesIO(), "PNG")
    file.seek(0)
    found = gate([file, b"no image", IMAGES[0]])
    assert found.label == ["blue", None, "red"]
    part = found[1:]
    assert list(part) == list(found)[1:] and part[0].reason == "unreadable"
    assert part.to_dict()["images"] == 2 and list(part.to_dict()["unreadable"]) == ["1"]
    assert found[::-1].to_pandas().image.tolist() == ["2", "1", "0"] and not found[5:]


def test_a_parquet_name_gets_parquet_that_the_next_command_reads(cli, gate):
    frame = saved("set")
    Path("set/broken.png").write_bytes(b"")
    for _ in range(2):
        scores = shaken.predict(colour_reader(), "set", classes=COLOURS, out="scores.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet("scores.parquet"), scores.to_pandas())
    cli("label", "scores.parquet", "--rule", "0.5", "--out", "sets.parquet")
    assert pd.read_parquet("sets.parquet").labels[:12].tolist() == frame.label.tolist()
    decided = shaken.triage(gate, "set", out="day.parquet", spot_check=1)
    assert pd.read_parquet("day.parquet").accepted.tolist() == decided.accepted.tolist()
    checked = shaken.monitor(gate, "day.parquet", labels=dict(frame.to_numpy())).to_dict()
    assert checked["spot_checks"] == decided.accepted.sum() > 0


@pytest.mark.parametrize("separator", ",;\t")
def test_a_table_holds_21000_classes(separator):
    names = [f"class number {at}" for at in range(21_000)]
    lines = [["image", *names], ["a", *["0"] * 20_999, "1"]]
    Path("wide.csv").write_text("\n".join(map(separator.join, lines)))
    assert shaken.label("wide.csv", rule=0.5).labels == [names[-1:]]


def test_a_file_system_without_locks_is_named(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(FileLock, "acquire", refuse)
    with pytest.raises(shaken.ShakenError, match="has no locks"):
        shaken.predict(colour_reader(), IMAGES, out="scores.csv")
