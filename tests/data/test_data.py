import gzip
import io
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from helpers import as_people_save, as_pixels, write_folders
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

import shaken
from shaken._data.decode import decode
from shaken._data.images import Unreadable
from shaken._data.open import open_images

NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


def seen(model, data, **options):
    """Each image's label, answer and certainty under noise, in an order that names don't affect."""
    found = shaken.audit(model, data, noise="pixels:0.3", draws=2, progress=False, **options)
    table = found.to_pandas().sort_values(["label", "prediction", "certainty"])
    return list(table.label), list(table.prediction), pytest.approx(list(table.certainty), abs=1e-4)


def png(image):
    file = io.BytesIO()
    Image.fromarray(image).save(file, "PNG")
    return file.getvalue()


def write_idx(root, images, labels):
    root.mkdir()
    for kind, array in (("images-idx3", images), ("labels-idx1", labels.astype(np.uint8))):
        head = struct.pack(f">3sB{array.ndim}I", b"\0\0\x08", array.ndim, *array.shape)
        (root / f"t10k-{kind}-ubyte.gz").write_bytes(gzip.compress(head + array.tobytes()))


@pytest.fixture(scope="module")
def forms(few, tmp_path_factory):
    root, (images, labels) = tmp_path_factory.mktemp("forms"), few
    paths = write_folders(root / "folders", *few)
    for stray in (".DS_Store", "3/Thumbs.db", "3/._1.png"):
        (root / "folders" / stray).write_bytes(b"junk")
    rows = "".join(f"folders/{path},{label}\n" for path, label in zip(paths, labels, strict=True))
    (root / "table.csv").write_text("image,label\n" + rows)
    write_idx(root / "idx", images, labels)
    cells = [{"bytes": png(image), "path": None} for image in images]
    pq.write_table(pa.table({"img": cells, "label": labels}), root / "a.parquet", row_group_size=7)
    np.savez(root / "plain.npz", images=images, labels=labels)
    np.savez_compressed(root / "packed.npz", images=images / 255, labels=labels)
    return root


@pytest.mark.parametrize(
    "name", ["folders", "table.csv", "idx", "a.parquet", "plain.npz", "packed.npz"]
)
def test_every_stored_form_gives_the_same_result(net, few, forms, name):
    found, expected = seen(net, forms / name), seen(net, few)
    assert found[:2] == expected[:2] and found[2].expected == expected[2]


def python_forms(images, labels):
    import datasets

    pixels, pictures = as_pixels(images), [Image.fromarray(image) for image in images]
    pairs = TensorDataset(pixels, torch.tensor(labels))
    hub = datasets.Dataset.from_dict({"image": pictures, "label": labels})
    return {
        "floats": (pixels, labels),
        "channels last": (images[..., None], list(labels)),
        "pil": (pictures, labels),
        "data set": pairs,
        "shuffling loader": DataLoader(pairs, 16, shuffle=True),
        "dict batches": DataLoader(pairs, 16, collate_fn=as_dict),
        "generator": ((picture, label) for picture, label in zip(pictures, labels, strict=True)),
        "hugging face": hub,
    }


def as_dict(items):
    pixels, labels = zip(*items, strict=True)
    return {"pixel_values": torch.stack(pixels), "labels": torch.stack(labels)}


def test_every_python_form_gives_the_same_result(net, few):
    expected = seen(net, few)
    for name, data in python_forms(*few).items():
        found = seen(net, data)
        assert found[:2] == expected[:2] and found[2].expected == expected[2], name


def test_cifar_batches(tmp_path):
    planes = np.random.default_rng(0).integers(0, 256, (2, 3, 32, 32), np.uint8)
    records = b"\1" + planes[0].tobytes() + b"\0" + planes[1].tobytes()
    (tmp_path / "test_batch.bin").write_bytes(records)
    (tmp_path / "batches.meta.txt").write_text("airplane\nautomobile\n")
    images = open_images(tmp_path)
    assert np.array_equal(images[1], planes[1].transpose(1, 2, 0))
    assert [images.labels.names[code] for code in images.labels.codes] == ["automobile", "airplane"]


def test_a_torchvision_name_downloads_its_test_split(few, monkeypatch):
    class Served:
        def __init__(self, root, train, download):
            self.data, self.targets = (part[: 10 if train else 20] for part in few)

        def __len__(self):
            return len(self.data)

    monkeypatch.setattr("torchvision.datasets.FashionMNIST", Served)
    assert len(open_images("fashion-mnist")) == 20


def test_label_tables_as_spreadsheets_save_them(forms):
    def read(path):
        images = open_images(path)
        return images.ids, [images.labels.names[code] for code in images.labels.codes]

    expected = read(forms / "table.csv")
    assert len(expected[0]) == 60
    for name, text in as_people_save((forms / "table.csv").read_text()).items():
        (forms / "saved.csv").write_bytes(text.encode())
        assert read(forms / "saved.csv") == expected, name


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("image,label\n0.png,a\n0.png,b\n", "Keep one"),
        ("image,label\nnowhere.png,a\n", "match no image"),
        ("image,label\n0.png,a,b\n", "more cells"),
        ("0,a\n", "no header"),
        ("image,label\n", "no rows"),
    ],
)
def test_ambiguous_tables_name_their_cause(forms, tmp_path, rows, message):
    (tmp_path / "labels.csv").write_text(rows)
    with pytest.raises(shaken.ShakenError, match=message):
        open_images(forms / "folders", labels=tmp_path / "labels.csv")


def test_ordinary_images_read_right(tmp_path):
    colour = np.zeros((4, 6, 3), np.uint8)
    colour[:, :3] = 255, 0, 0
    image, deep = Image.fromarray(colour), np.full((4, 6), 16384, np.uint16)
    turned = Image.Exif()
    turned[0x0112] = 6
    clear = image.convert("RGBA")
    clear.putalpha(0)
    cases = {
        "turned.png": (image, {"exif": turned}, np.rot90(colour, -1)),
        "broken.png": (image, {"exif": b"Exif\0\0nonsense"}, colour),
        "palette.png": (image.quantize(4), {}, colour),
        "clear.png": (clear, {}, np.full_like(colour, 255)),
        "cmyk.tiff": (image.convert("CMYK"), {}, colour),
        "grün 猫.WEBP": (image, {"lossless": True}, colour),
        "deep.png": (Image.fromarray(deep), {}, np.full((4, 6, 1), 0.25)),
        "deep.TIF": (Image.fromarray(deep), {}, np.full((4, 6, 1), 0.25)),
    }
    for name, (picture, options, _) in cases.items():
        picture.save(tmp_path / name, **options)
    images = open_images(tmp_path)
    assert sorted(images.ids) == sorted(cases)
    for row, name in enumerate(images.ids):
        assert images[row] == pytest.approx(cases[name][2], abs=1e-4), name


def test_mixed_sizes_need_a_size(net, few):
    pictures = [Image.fromarray(few[0][0]), Image.fromarray(few[0][0]).resize((24, 16))]
    with pytest.raises(shaken.ShakenError, match=r"size[`=]"):
        shaken.predict(net, pictures)
    assert list(shaken.predict(net, pictures, size=8).values.argmax(1)) == [few[1][0]] * 2


def test_folders_are_matched_by_name_and_a_missing_class_shifts_nothing(net, few, tmp_path):
    kept = few[1] != 2
    data = few[0][kept], few[1][kept]
    write_folders(tmp_path, *data, [name.upper() for name in NAMES])
    found = seen(net, tmp_path, classes=NAMES)
    assert found[:2] == seen(net, data, classes=NAMES)[:2]
    assert np.mean(np.equal(*found[:2])) > 0.85
    with pytest.raises(shaken.ShakenError, match=r"no class named 'ONE'.*labels='none'"):
        seen(net, tmp_path, classes=[name.replace("one", "uno") for name in NAMES])
    with pytest.raises(shaken.ShakenError, match=r"Pass `classes`"):
        seen(net, tmp_path)


def test_numbered_folders_do_not_sort_as_text(few, tmp_path):
    write_folders(tmp_path / "data", few[0][:3], [10, 2, 1])
    trained = shaken.train("linear", tmp_path / "data", out=tmp_path / "model", epochs=1)
    assert trained.classes == ["1", "2", "10"]


def test_nested_folders_that_are_no_classes(linear, few, tmp_path):
    write_folders(tmp_path, few[0][:4], ["north/cam1/monday", "south/cam2/friday"] * 2)
    with pytest.raises(shaken.ShakenError, match="labels='none'"):
        seen(linear, tmp_path)
    assert len(seen(linear, tmp_path, labels="none")[1]) == 4


def test_normalised_input_is_never_clamped(net, few):
    normalised = (as_pixels(few[0]) - 0.3) / 0.4, few[1]
    with pytest.raises(shaken.ShakenError, match="give the mean and std"):
        seen(net, normalised)
    found = shaken.predict(net, normalised, mean=0.3, std=0.4).values
    assert found == pytest.approx(net(normalised[0]).softmax(1).detach().numpy(), abs=1e-4)


def test_limit_is_a_seeded_sample_of_all_classes(forms):
    one, again, other = (open_images(forms / "folders", limit=20, seed=s) for s in (0, 0, 1))
    assert one.ids == again.ids != other.ids
    assert len(set(one.labels.codes)) >= 7


def test_an_unreadable_image_is_named_skipped_and_counted(net, few, tmp_path):
    paths = write_folders(tmp_path, *few)
    (tmp_path / paths[5]).write_bytes(png(few[0][5])[:50])
    with pytest.warns(shaken.ShakenWarning, match=paths[5]):
        found = shaken.audit(net, tmp_path, noise="pixels:0.1").to_dict()
    assert found["images"] == 59 and list(found["unreadable"]) == [paths[5]]
    with pytest.raises(shaken.ShakenError, match=paths[5]):
        seen(net, tmp_path, strict=True)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_input_past_the_limits_is_refused_from_its_header(tmp_path):
    with pytest.raises(Unreadable, match="100,000,000 pixels"):
        decode(io.BytesIO(b"P5 11000 11000 255 "))
    head = struct.pack(">4B3I", 0, 0, 8, 3, 10**7, 100, 100)
    (tmp_path / "t10k-images-idx3-ubyte.gz").write_bytes(gzip.compress(head))
    with pytest.raises(shaken.ShakenError, match="limit of 4 GiB"):
        open_images(tmp_path)


@pytest.mark.parametrize("name", ["idx/t10k-images-idx3-ubyte.gz", "a.parquet", "plain.npz"])
def test_truncated_files_get_one_message(forms, tmp_path, name):
    cut = tmp_path / name.rpartition("/")[2]
    cut.write_bytes((forms / name).read_bytes()[:-200])
    with pytest.raises(shaken.ShakenError, match="cut short"):
        open_images(cut)
