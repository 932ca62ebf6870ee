"""Which files are one picture, what their numbers mean, and how people are shown them."""

import base64
import io
import json
import struct
import zlib
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pillow_heif
import pytest
import torch
from helpers import COLOURS, Wrapped, colour_reader, swatches
from PIL import EpsImagePlugin, Image, ImageSequence

import shaken
from shaken._data.decode import decode
from shaken._data.images import Unreadable
from shaken._data.open import open_images
from shaken._data.sketches import thumbnail
from shaken._gate.gate import live_gate

pytestmark = pytest.mark.usefixtures("cli", "undrawn")

FRAMES = [Image.fromarray(each) for each in swatches(3)[0]]
KIND, BITS, COMPRESSION, PHOTOMETRIC, CHANNELS, PLANES, SAMPLES = 254, 258, 259, 262, 277, 284, 339


def saved(kind, images=FRAMES[:1], **options):
    file = io.BytesIO()
    more = {"save_all": True, "append_images": images[1:]} if images[1:] else {}
    images[0].copy().save(file, kind, **more, **options)
    return file.getvalue()


def tiff(pixels, *pages, order="<", as_sub_images=False):
    """Pages of 2 × 2 pixels, each given by its tags, that all hold the same bytes."""
    content = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 64)
    content = (content + pixels).ljust(64, b"\0")
    for at, own in enumerate(pages, 1):
        following = 64 + 256 * at if at < len(pages) else 0
        tags = {256: 2, 257: 2, BITS: 8, PHOTOMETRIC: 1, 273: 8, 278: 2, 279: len(pixels)} | own
        tags |= {330: following} if as_sub_images and following else {}
        given = sorted((tag, value) for tag, value in tags.items() if value is not None)
        page = struct.pack(f"{order}H", len(given))
        page += b"".join(struct.pack(f"{order}HHIH2x", tag, 3, 1, value) for tag, value in given)
        content += (page + struct.pack(f"{order}I", 0 if as_sub_images else following)).ljust(256)
    return content


def grey_or_colour():
    return Wrapped(colour_reader(), before=lambda pixels: pixels.expand(-1, 3, -1, -1))


def predicted(data):
    return shaken.predict(grey_or_colour(), data, classes=COLOURS, progress=False)


def as_files(*contents):
    Path("set").mkdir()
    for at, content in enumerate(contents):
        Path(f"set/{at}.jpg").write_bytes(content)
    return "set"


def as_parquet(*contents):
    pd.DataFrame({"image": contents}).to_parquet("set.parquet")
    return "set.parquet"


def as_pil(*contents):
    return [Image.open(io.BytesIO(content)) for content in contents]


def as_hub(*contents):
    cells = [{"bytes": content, "path": None} for content in contents]
    return datasets.Dataset.from_dict({"image": cells}).cast_column("image", datasets.Image())


def as_hub_tensors(*contents):
    return torch.utils.data.DataLoader(as_hub(*contents).with_format("torch"))


@pytest.mark.parametrize("given", [as_files, as_parquet, as_pil, as_hub, as_hub_tensors])
def test_no_source_reads_postscript_or_the_first_of_several_pages(given, monkeypatch):
    calls = []
    monkeypatch.setattr(EpsImagePlugin, "Ghostscript", lambda *_, **__: calls.append(1))
    data = given(saved("PNG"), saved("EPS"), saved("TIFF", FRAMES))
    with pytest.warns(shaken.ShakenWarning, match="2 of 3.*known image format.*several pages"):
        assert np.isnan(predicted(data).values[:, 0]).tolist() == [False, True, True]
    assert not calls


def test_a_stream_names_the_cause():
    with pytest.raises(shaken.ShakenError, match="known image format"):
        predicted(as_hub(saved("PNG"), saved("EPS")).to_iterable_dataset())


@pytest.mark.parametrize(
    "kind", ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "JPEG2000", "PPM", "PCX", "DIB", "TGA"]
)
def test_the_formats_that_are_read(kind):
    assert predicted(saved(kind)).values.argmax(1).tolist() == [0]


def test_files_of_several_pictures_are_refused():
    burst, file = pillow_heif.from_pillow(FRAMES[0]), io.BytesIO()
    burst.add_from_pillow(FRAMES[1])
    burst.save(file)
    files = [saved(kind, FRAMES) for kind in ("GIF", "PNG", "WEBP", "TIFF")]
    for content in (*files, file.getvalue(), tiff(bytes(4), {}, {KIND: 1}, {})):
        with pytest.raises(Unreadable, match="several pages or frames"):
            decode(io.BytesIO(content))


def test_frames_that_the_caller_picks_are_read():
    frames = ImageSequence.Iterator(*as_pil(saved("TIFF", FRAMES)))
    assert predicted(frames).values.argmax(1).tolist() == [0, 1, 2]


def test_a_loaded_image_needs_its_file_no_more():
    with io.BytesIO(saved("TIFF", compression="tiff_lzw")) as file:
        image = Image.open(file)
        image.load()
    assert np.array_equal(open_images(image)[0], FRAMES[0])


def test_previews_and_masks_after_a_picture_are_no_further_pictures():
    assert predicted(saved("MPO", FRAMES)).values.argmax(1).tolist() == [0]
    pyramid = tiff(b"\1\2\3\4", {}, {KIND: 4, BITS: 1, PHOTOMETRIC: 4}, {KIND: 1})
    for data in (pyramid, as_pil(pyramid), as_hub(pyramid)):
        assert open_images(data)[0].ravel().tolist() == [1, 2, 3, 4]


def test_a_raw_file_is_not_its_preview():
    sensor = {BITS: 16, PHOTOMETRIC: 32803}
    nikon = tiff(bytes(8), {KIND: 1}, sensor, as_sub_images=True)
    canon, digital_negative = tiff(b"CR\2\0", {}), tiff(bytes(4), {50706: 1})
    for content in (nikon, canon, digital_negative, tiff(bytes(8), sensor)):
        with pytest.raises(Unreadable, match="raw file"):
            decode(io.BytesIO(content))
    Path(as_files(saved("JPEG")), "0.NEF").write_bytes(nikon)
    with pytest.warns(shaken.ShakenWarning, match=r"0\.NEF"):
        assert predicted("set").images == ["0.jpg"]


@pytest.mark.parametrize(
    ("pixels", "tags", "level"),
    [
        (b"\x33" * 6, {BITS: 12}, 0.2),
        (b"\x33" * 8, {BITS: 16}, 0.2),
        (b"\x33" * 8, {BITS: 16, PHOTOMETRIC: None}, 0.2),
        (b"\x33" * 8, {BITS: 16, PHOTOMETRIC: 0}, 0.8),
        (zlib.compress(b"\x33" * 8), {BITS: 16, PHOTOMETRIC: 0, COMPRESSION: 8}, 0.8),
        (struct.pack("<f", 0.2) * 4, {BITS: 32, PHOTOMETRIC: 0, SAMPLES: 3}, 0.8),
        (b"\xff\0" * 4, {BITS: 16, SAMPLES: 2}, 255 / 65535),
    ],
)
def test_a_tiff_means_what_it_states(pixels, tags, level):
    content = tiff(pixels, tags)
    for data in (content, as_pil(content), as_hub(content)):
        assert open_images(data)[0] == pytest.approx(np.full((2, 2, 1), level), abs=1e-6)


@pytest.mark.parametrize(
    "content",
    [
        tiff(b"\x80\0\0\0", {SAMPLES: 2}),
        tiff(bytes(24), {BITS: 16, PHOTOMETRIC: 2, CHANNELS: 3, PLANES: 2}),
        tiff(bytes(4), {PHOTOMETRIC: 0, PLANES: 2}),
        tiff(zlib.compress(b"\0\1" * 4), {BITS: 16, SAMPLES: 2, COMPRESSION: 8}, order=">"),
    ],
    ids=["negative", "planes of 16 bits", "an inverted plane", "signed and swapped"],
)
def test_a_tiff_that_would_be_misread_is_refused(content):
    with pytest.raises(Unreadable, match="with 8 or 16"):
        decode(io.BytesIO(content))


def levels(jpeg):
    return np.asarray(Image.open(io.BytesIO(jpeg)).convert("L"))


def test_thermal_pictures_are_stretched_for_people_only():
    ramp = np.linspace(29_000, 29_400, 32 * 32).reshape(32, 32).astype(np.uint16)
    ramp[0, :2] = 0, 65535  # dead pixels
    pictures = [ramp + at for at in range(40)]
    gate = shaken.calibrate(
        grey_or_colour(),
        (pictures, np.arange(40) % 3),
        max_error=0.01,
        classes=COLOURS,
        passes=1,
        group="none",
        progress=False,
    )
    shaken.triage(gate, [ramp], tasks="queue.json", progress=False)
    (task,) = json.loads(Path("queue.json").read_text())
    queued = base64.b64decode(task["data"]["picture"].partition(",")[2])
    assert live_gate(gate).stored.pictures
    for jpeg in (queued, *live_gate(gate).stored.pictures.values()):
        assert levels(jpeg)[4].mean() < 60 and levels(jpeg)[-4].mean() > 200
    assert open_images(saved("PNG", [Image.fromarray(ramp)]))[0][..., 0] == pytest.approx(
        ramp / 65535
    )


def test_pictures_that_are_dark_in_fact_stay_dark():
    night = np.arange(64, dtype=np.uint8).reshape(8, 8, 1) // 4
    deep = np.linspace(0, 1 / 16, 64, dtype=np.float32).reshape(8, 8, 1)
    assert thumbnail(night) == thumbnail(night / np.float32(255))
    assert levels(thumbnail(night)).max() < 20
    assert levels(thumbnail(deep / 2, like=deep)).max() == pytest.approx(128, abs=5)


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_one_array_with_channels_last_is_one_picture(channels):
    array = np.full((8, 6, channels), 255, np.uint8)
    assert len(predicted(array).values) == 1
    with pytest.raises(shaken.ShakenError, match="could be one image"):
        predicted({"image": array})
    assert len(predicted(np.zeros((channels + 4, 8, 6), np.uint8)).values) == channels + 4


def test_padding_and_rare_spots_dont_spoil_the_stretch():
    noise = np.random.default_rng(0).normal(0, 8, (200, 200, 1))
    padded, spotted = 29_650 + 5 * noise, 100 + noise
    padded[:20, :20], spotted[50:53, 50:53] = 0, 3100
    padded, spotted = (levels(thumbnail(np.float32(each / 65535))) for each in (padded, spotted))
    assert padded[30:].std() > 20 and spotted[51, 51] > 200 > 10 * spotted[100:].max()


def test_a_stack_that_imagej_saved_as_one_page_is_refused():
    with pytest.raises(Unreadable, match="several pages"):
        decode(io.BytesIO(saved("TIFF", description="ImageJ=1.11a\nimages=3\nslices=3\n")))
