"""Data that can be read in two ways is read as its other facts say, or else refused."""

import csv
import io
import json
import struct
import subprocess
import sys
import tempfile
import zipfile
import zlib
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import DataLoader, Subset
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

from shaken import ShakenError, train
from shaken._data.classes import Classes, match_labels, match_sample
from shaken._data.decode import decode
from shaken._data.open import DataOptions
from shaken._store.tables import _parse, csv_line

SHADES = {"cat": 10, "dog": 20, "fox": 30}
ANIMALS = list(SHADES)


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def png(animal):
    Image.new("L", (4, 4), SHADES[animal]).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def saved(pattern, animals=ANIMALS * 2):
    paths = [Path(pattern.format(animal=animal, at=at)) for at, animal in enumerate(animals)]
    for path, animal in zip(paths, animals, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(png(animal))
    return pd.DataFrame({"image": [path.name for path in paths], "animal": animals})


def rightly_labelled(data, **options):
    """How many images there are, if each one's label is the animal of its shade."""
    images = DataOptions(**options).open(data)
    shades = [
        each.max() * (1 if each.dtype == np.uint8 else 255)
        for each in images.readable(range(len(images)))
    ]
    assert [SHADES[name] for name in images.labels.each()] == pytest.approx(shades)
    return len(images)


def test_joined_image_folders_keep_their_own_classes(here):
    saved("all/{animal}/{at}.png")
    saved("some/{animal}/{at}.png", ["dog", "fox"])
    whole, some = ImageFolder("all", ToTensor()), ImageFolder("some", ToTensor())
    assert rightly_labelled(some + whole) == 8
    assert rightly_labelled(DataLoader(Subset(Subset(whole, [5, 0]) + some, [3, 1, 2]))) == 3
    assert DataOptions().open(some + whole).labels.codes.tolist() == [1, 2, 0, 0, 1, 1, 2, 2]
    for unclear in (some + whole + [whole[0]], DataLoader(some + whole, collate_fn=lambda b: b[0])):
        with pytest.raises(ShakenError, match="number their classes differently"):
            DataOptions().open(unclear)


@pytest.mark.parametrize("rows", [[5, 4, 3, 2, 1, 0], [2, 5], [*range(6), 0]])
def test_edited_samples_carry_their_labels(here, rows):
    saved("set/{animal}/{at}.png")
    data = ImageFolder("set")
    data.samples = [data.samples[row] for row in rows]
    assert rightly_labelled(data) == len(rows)


def test_an_image_folder_that_numbers_its_own_classes(here):
    class Backwards(ImageFolder):
        def find_classes(self, _):
            return ANIMALS, {animal: at for at, animal in enumerate(ANIMALS[::-1])}

    saved("set/{animal}/{at}.png")
    assert rightly_labelled(Backwards("set")) == 6


def test_subsets_without_a_class_in_common(here):
    for subset, names in (("animals", ANIMALS), ("places", ["in", "out"])):
        table = datasets.Dataset.from_dict({"image": [png("cat")], "label": [0]})
        Path("hub", subset).mkdir(parents=True)
        table = table.cast_column("label", datasets.ClassLabel(names=names))
        table.to_parquet(f"hub/{subset}/test.parquet")
    with pytest.raises(ShakenError, match="'animals/test', 'places/test'"):
        rightly_labelled("hub")
    assert rightly_labelled("hub/animals") == 1


DEEP = np.random.default_rng(0).integers(0, 65536, (3, 5, 4)).astype(">u2")


def deep_png(values):
    def chunk(kind, body):
        check = struct.pack(">I", zlib.crc32(kind + body))
        return struct.pack(">I", len(body)) + kind + body + check

    rows = values.reshape(3, -1).copy().view(np.uint8)
    filtered = np.insert(np.diff(rows, axis=0, prepend=np.uint8(0)), 0, 2, axis=1)
    head = struct.pack(">IIBBBBB", 5, 3, 16, {2: 4, 3: 2, 4: 6}[values.shape[2]], 0, 0, 0)
    parts = (b"IHDR", head), (b"IDAT", zlib.compress(filtered.tobytes())), (b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunk(*part) for part in parts)


def deep_tiff(order, packed):
    pixels = DEEP[..., :3].astype(f"{order}u2").tobytes()
    pixels = zlib.compress(pixels) if packed else pixels
    tags = {256: 5, 257: 3, 258: 16, 259: 8 if packed else 1, 262: 2, 273: 122, 277: 3, 278: 3}
    entries = (tags | {279: len(pixels)}).items()
    head = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HIH", 42, 8, 9)
    table = b"".join(struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in entries)
    return head + table + bytes(4) + pixels


def test_colour_keeps_all_16_bits():
    values = DEEP / 65535
    files = [deep_tiff(order, packed) for order in "<>" for packed in (False, True)]
    files += [deep_png(DEEP[..., :3]), b"P6 5 3 65535\n" + DEEP[..., :3].tobytes()]
    for file in files:
        assert decode(io.BytesIO(file)) == pytest.approx(values[..., :3], abs=1e-6), file[:4]
    for first in (0, 2):
        on_white = values[..., first:3] * values[..., 3:] + 1 - values[..., 3:]
        assert decode(io.BytesIO(deep_png(DEEP[..., first:]))) == pytest.approx(on_white, abs=1e-6)


@pytest.mark.parametrize("name", ["dev", "eval", "Evaluation"])
def test_other_names_of_the_held_out_split(here, name):
    saved("set/train/{animal}/{at}.png")
    saved(f"set/{name}/{{animal}}/{{at}}.png", ANIMALS)
    assert rightly_labelled("set") == 3


@pytest.mark.filterwarnings("error::shaken.ShakenWarning")
def test_columns_of_file_names(here):
    frame, masks = saved("set/{at}.png"), saved("set/m{at}.png", ["cat"] * 6)
    table = {"id": range(9, 15), "mask_file_name": masks.image, "photo_file_name": frame.image}
    table = pd.DataFrame(table | {"label": frame.animal})
    table.to_csv("set/metadata.csv", index=False)
    assert rightly_labelled("set") == rightly_labelled("set", needs_all_images=True) == 6
    table.rename(columns={"mask_file_name": "old_file_name"}).to_csv("set/metadata.csv")
    with pytest.raises(ShakenError, match="'old_file_name', 'photo_file_name'"):
        rightly_labelled("set")


@pytest.mark.parametrize(
    "document",
    [
        {"classes": ANIMALS[::-1], "labels": {"a/0": 2, "a/1": 1, "b/0": None}},
        {"classes": None, "labels": {"a/0": "cat", "1": {"label": "dog", "confidence": 1}}},
        {"classes": ANIMALS, "labels": {"a/0": "0", "a/1": "1"}},
        {"labels": [["data/a/0.png", "cat"], ["data/a/1.png", "dog"]]},
        {"a/0.png": "cat", "1.png": "dog"},
        [{"file_name": "a/0.png", "label": "cat"}, {"file_name": "1.png", "label": "dog"}],
    ],
)
def test_labels_as_json_beside_the_images(here, document):
    saved("set/data/a/{at}.png", ["cat", "dog"])
    saved("set/data/b/{at}.png", ["fox"])
    Path("set/labels.json").write_text(json.dumps(document))
    assert rightly_labelled("set") == rightly_labelled("set", labels="set/labels.json") == 2


@pytest.mark.parametrize("document", [ANIMALS, dict(enumerate(ANIMALS))])
def test_the_classes_names_are_no_labels(here, document):
    saved("set/{at}.png")
    Path("set/labels.json").write_text(json.dumps(document))
    assert DataOptions().open("set").labels is None


def test_sources_of_labels_that_differ(here):
    frame = saved("set/{animal}/{at}.png").rename(columns={"animal": "label"})
    for agreeing in (frame, frame.assign(label=[2, 1, 0] * 2)):
        agreeing.to_csv("set/labels.csv")
        assert rightly_labelled("set") == 6
    frame.assign(label=[*frame.label[:5], "cat"]).to_csv("set/labels.csv")
    with pytest.raises(ShakenError, match="labels='folders', or labels=FILE"):
        rightly_labelled("set")
    assert rightly_labelled("set", labels="folders") == 6
    saved("flat/{at}.png")
    frame.to_csv("flat/annotations.csv")
    Path("set/labels.csv").rename("flat/labels.csv")
    with pytest.raises(ShakenError, match=r"5\.png.*labels=FILE"):
        rightly_labelled("flat")


def test_folders_within_folders_that_could_be_the_classes(here):
    saved("set/north/{animal}/{at}.png")
    saved("set/south/{animal}/{at}.png")
    with pytest.raises(ShakenError, match=r"'north', 'south' or 'cat'.*labels='folders'"):
        train("linear", "set", out="model")


def sources(frame):
    frame.to_csv("set/table.csv", index=False)
    frame.to_csv("set/metadata.csv", index=False)
    frame.to_parquet("set/paths.parquet")
    hub = datasets.Dataset.from_pandas(frame.assign(image="set/" + frame.image))
    hub = hub.cast_column("image", datasets.Image()).class_encode_column(frame.columns[-1])
    hub.to_parquet("hub.parquet")
    yield from ((data, {}) for data in ("set", "set/table.csv", "set/paths.parquet", hub))
    yield "set", {"labels": "set/table.csv"}
    yield "hub.parquet", {}


def test_the_label_column_is_named_where_two_could_be_it(here):
    frame = saved("set/{at}.png")
    both = frame[["image"]].assign(**{"class": ["in", "out"] * 3, "category": frame.animal})
    for data, options in sources(both):
        with pytest.raises(ShakenError, match=r"'class', 'category'.*label_column[`=]"):
            rightly_labelled(data, **options)
        with pytest.raises(ShakenError, match="no column named 'kind'"):
            rightly_labelled(data, **options, label_column="kind")
        assert rightly_labelled(data, **options, label_column="Category") == 6
    alike = frame.rename(columns={"animal": "class"}).assign(target=[0, 1, 2] * 2)
    for data, options in sources(alike):
        assert rightly_labelled(data, **options) == 6


def test_a_label_column_is_never_ignored(here):
    frame = saved("set/{animal}/{at}.png")
    items = [{"image": png(animal), "label": 0, "animal": animal} for animal in frame.animal]
    assert rightly_labelled(items, label_column="animal") == 6
    for data in ("set", ImageFolder("set")):
        with pytest.raises(ShakenError, match=r"Leave out `label_column`"):
            rightly_labelled(data, label_column="animal")


def test_an_export_with_two_questions(here):
    def export(question):
        tasks = []
        for image, animal in saved("set/{at}.png").to_numpy():
            answers = {"quality": "sharp", question: animal}.items()
            result = [{"from_name": name, "value": {"choices": [said]}} for name, said in answers]
            tasks.append({"data": {"image": image}, "annotations": [{"result": result}]})
        Path("export.json").write_text(json.dumps(tasks))
        return "export.json"

    assert rightly_labelled("set", labels=export("label")) == 6
    with pytest.raises(ShakenError, match=r"'quality', 'animal'.*label_column[`=]"):
        rightly_labelled("set", labels=export("animal"))
    assert rightly_labelled("set", labels="export.json", label_column="animal") == 6


def zipped(*members):
    with zipfile.ZipFile("set.zip", "w") as archive:
        for name, animal in members:
            archive.writestr(name, png(animal))
    return "set.zip"


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_names_in_a_zip(here):
    members = ("cat\\XX.png", "cat"), ("dog/a.png", "dog"), ("dog/a.png", "dog")
    file = Path(zipped(*members))
    file.write_bytes(file.read_bytes().replace(b"XX.png", "é.png".encode()))
    assert DataOptions().open(file).ids == ["cat/é.png", "dog/a.png"]
    assert rightly_labelled(file) == 2
    for again in ("dog/a.png", "./dog//a.png"):
        with pytest.raises(ShakenError, match="two files named"):
            rightly_labelled(zipped(*members, (again, "fox")))
    assert not list(Path().glob("shaken-*"))


def test_a_killed_jobs_files_are_removed_and_a_living_ones_are_not(here):
    job = (
        "import tempfile; from shaken._data.open import open_images; tempfile.tempdir = '.'; "
        "images = open_images('set.zip'); print(flush=True); input()"
    )
    archive, pipe = zipped(("a.png", "cat")), subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", job], stdin=pipe, stdout=pipe) as other:
        other.stdout.readline()
        own = DataOptions().open(archive)
        DataOptions().open(archive)
        assert len(list(Path().rglob("a.png"))) == 2
        other.kill()
    del own
    DataOptions().open(archive)
    assert not list(Path().glob("shaken-*"))


@given(st.text("=+@'\",;\t\n a", min_size=1).filter(lambda text: text == text.strip()))
def test_no_separator_uncovers_a_formula(cell):
    line = csv_line(["x", cell, cell])
    for separator in ",;\t":
        rows = csv.reader(io.StringIO(line), delimiter=separator)
        assert not any(each.startswith(tuple("=+@")) for row in rows for each in row)
    [(_, row)] = _parse("", io.StringIO("image,a,b\n" + line)).rows
    assert row == ["x", cell, cell]


def test_metadata_does_not_hide_a_file_of_labels(here):
    rows = saved("data/{at}.png").set_axis(["file_name", "label"], axis=1)
    rows.to_csv("data/labels.csv", index=False)
    rows.assign(label="cat").to_csv("data/metadata.csv", index=False)
    with pytest.raises(ShakenError, match="different labels"):
        rightly_labelled("data")
    rows.to_csv("data/metadata.csv", index=False)
    assert rightly_labelled("data") == 6
    rows.rename(columns={"label": "caption"}).to_csv("data/metadata.csv", index=False)
    with pytest.warns(match="metadata.csv is not used"):
        assert rightly_labelled("data") == 6


def test_a_row_for_a_deleted_image_does_not_hide_corrected_labels(here):
    rows = saved("data/{animal}/{at}.png").rename(columns={"animal": "label"})
    Path("data/fox/5.png").unlink()
    rows.to_csv("data/labels.csv", index=False)
    assert rightly_labelled("data") == 5
    rows.loc[0, "label"] = "dog"
    rows.to_csv("data/labels.csv", index=False)
    with pytest.raises(ShakenError, match="labels='folders'"):
        rightly_labelled("data")


def test_one_file_that_labels_an_image_twice(here):
    saved("data/{at}.png", ["cat"])
    for text in (
        '{"0.png": "cat", "0.png": "dog"}',
        '{"0.png": "cat", "./0.png": "dog"}',
        '{"labels": [["0.png", "cat"], ["0.png", "dog"]]}',
    ):
        Path("given.json").write_text(text)
        with pytest.raises(ShakenError, match="both 'cat' and 'dog'"):
            rightly_labelled("data", labels="given.json")
    Path("data/labels.csv").write_text("image,Label,label\n0.png,cat,dog\n")
    with pytest.raises(ShakenError, match="two columns named 'label'"):
        rightly_labelled("data")


def plain(animal):
    return np.full((4, 4), SHADES[animal], np.uint8)


@pytest.mark.parametrize("gap", [None, float("nan")])
def test_a_gap_among_labels_in_python_costs_only_its_image(gap):
    images, labels = list(map(plain, ANIMALS)), [gap, *ANIMALS[1:]]
    items = list(zip(images, labels, strict=True))
    keyed = [{"image": image, "label": label} for image, label in items]
    for data in ((images, labels), items, iter(items), keyed):
        with pytest.warns(match="1 of 3 images have no label"):
            assert rightly_labelled(data) == 2
    for data in (iter(images), [(image, gap) for image in images]):
        assert DataOptions().open(data).labels is None


def test_items_with_two_keys_that_could_hold_the_labels():
    items = [{"image": plain(each), "category": "cat", "target": each} for each in ANIMALS]
    with pytest.raises(ShakenError, match=r"label_column[`=]"):
        rightly_labelled(items)
    assert rightly_labelled(items, label_column="target") == 3
    assert rightly_labelled([item | {"category": item["target"]} for item in items]) == 3


def test_two_arrays_for_one_role_in_an_archive(here):
    images = np.stack(list(map(plain, ANIMALS)))
    np.savez("set.npz", test_images=images, test_labels=[0, 0, 1], y_test=[0, 1, 2], y_train=[0])
    with pytest.raises(ShakenError, match=r"'test_labels', 'y_test'.*label_column[`=]"):
        DataOptions().open("set.npz")
    for key in ("y", "Y_test"):
        assert DataOptions(label_column=key).open("set.npz").labels.each() == ["0", "1", "2"]
    with pytest.raises(ShakenError, match="no 'y_train' for these images"):
        DataOptions(label_column="y_train").open("set.npz")
    for y in ([0, 1, 2], [0.5, 0.1, 0.2], [7]):
        np.savez("set.npz", images=images, x=[1, 2, 3], labels=ANIMALS, y=y)
        assert rightly_labelled("set.npz") == 3
    np.savez("set.npz", images=images, x=images[::-1])
    with pytest.raises(ShakenError, match="'images', 'x'"):
        DataOptions().open("set.npz")


def test_two_columns_that_name_different_files(here):
    frame = saved("set/{at}.png").rename(columns={"animal": "label"})
    others = saved("set/m{at}.png", ["cat"] * 6).image
    for paths in (others, "../set/" + frame.image, "/gone/" + others):
        table = frame.assign(path=paths)
        table.to_parquet("set/t.parquet")
        for name in ("set/t.csv", "set/metadata.csv", "t.csv"):
            table.to_csv(name, index=False)
        given = ("set/t.csv", None), ("set/t.parquet", None), ("set", None), ("set", "t.csv")
        for data, labels in given:
            if paths is others:
                with pytest.raises(ShakenError, match="any of 'image', 'path'"):
                    rightly_labelled(data, labels=labels)
            else:
                assert rightly_labelled(data, labels=labels) == 6


def test_folders_that_could_be_classes_or_splits(here):
    for folder in ("set/dev", "set/eval", "usual/train", "usual/eval"):
        saved(folder + "/{at}.png", ANIMALS)
    with pytest.raises(ShakenError, match=r"labels='folders'.*`split`"):
        DataOptions().open("set")
    assert DataOptions(labels="folders").open("set").labels.each() == ["dev"] * 3 + ["eval"] * 3
    assert DataOptions(split="dev").open("set").ids == [f"dev/{at}.png" for at in range(3)]
    assert DataOptions().open("usual").ids == [f"eval/{at}.png" for at in range(3)]


def test_numbers_beside_their_names(here):
    frame = saved("set/{at}.png")
    frame = frame[["image"]].assign(label_name=frame.animal, label=[0, 1, 2] * 2)
    models = {
        ("fox", "cat", "dog"): [1, 2, 0],
        ("Katze", "dog", "Fuchs"): [0, 1, 2],
        ("cat", "dog", "fox", "fox"): [0, 1, 2],
        ("2", "1", "0"): [2, 1, 0],
        (): [0, 1, 2],
    }
    for data, options in sources(frame):
        labels = DataOptions(**options).open(data).labels
        for names, outputs in models.items():
            model = (Classes.named(names), len(names)) if names else (None, 3)
            assert match_labels(labels, *model)[0].tolist() == outputs * 2
            assert match_sample(labels, *model).targets.tolist() == outputs * 2
        with pytest.raises(ShakenError, match="no class named 'fox'"):
            match_labels(labels, Classes.named(["dog", "cat", "owl"]), 3)


def test_absolute_paths_in_a_file_of_labels(here):
    frame = saved("set/a/{at}.png").rename(columns={"animal": "label"})
    Path("link").symlink_to("set")
    for folder in ("set", "link"):
        frame.assign(image=f"{Path.cwd()}/{folder}/a/" + frame.image).to_csv("t.csv")
        assert rightly_labelled("set", labels="t.csv") == 6
        assert rightly_labelled("link", labels="t.csv") == 6
    Path("t.csv").rename("set/labels.csv")
    assert rightly_labelled("set") == 6
    frame.assign(image=f"{Path.cwd()}/other/a/" + frame.image).to_csv("t.csv")
    with pytest.raises(ShakenError, match="match no image"):
        rightly_labelled("set", labels="t.csv")


def test_two_choices_by_one_annotator_are_no_disagreement(here):
    saved("set/{at}.png", ANIMALS)
    said = {"0.png": [["cat"]], "1.png": [["dog", "fox"]], "2.png": [["dog"], ["fox"]]}
    tasks = [
        {
            "data": {"image": image},
            "annotations": [{"result": [{"value": {"choices": each}}]} for each in annotators],
        }
        for image, annotators in said.items()
    ]
    Path("export.json").write_text(json.dumps(tasks))
    with pytest.warns() as caught:
        assert rightly_labelled("set", labels="export.json") == 1
    assert "several choices at once for '1.png', which" in str(caught[0].message)
    assert "are split on '2.png', which" in str(caught[1].message)


def test_other_names_for_the_same_numbers_are_other_data(here):
    frame, fingerprints = saved("{at}.png", ANIMALS).assign(label=[0, 1, 2]), set()
    for names in (ANIMALS, ANIMALS[::-1]):
        frame.assign(label_name=names).to_csv("t.csv")
        fingerprints.add(DataOptions().open("t.csv").fingerprint())
    assert len(fingerprints) == 2


def test_names_of_numbers_may_be_a_categorical_column(here):
    frame = saved("{at}.png", ANIMALS).assign(label=[0, 1, 2], label_name=ANIMALS)
    frame.astype({"label_name": "category"}).to_parquet("t.parquet")
    assert DataOptions().open("t.parquet").labels.meanings == dict(zip("012", ANIMALS, strict=True))
