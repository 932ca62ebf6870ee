"""`--views auto`, `--boxes` and `--class-map`."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import Wrapped, as_people_save, opened, read_rows
from PIL import Image
from torch import nn

import shaken
from shaken._engine.sliding import Slide
from shaken._multilabel.windows import filled, find_panels, rough_boxes

COLOURS = ["red", "green", "blue", "grey"]


def colour_net(pooling=None):
    """It names the colour that fills most of its view."""
    patches, head = nn.Conv2d(3, 3, 4, 4, bias=False), nn.Linear(3, 4)
    patches.weight.data = (torch.eye(3) - 1 / 3)[..., None, None].expand(3, 3, 4, 4) / 16
    head.weight.data, head.bias.data = 30 * torch.eye(4, 3), torch.tensor([0, 0, 0, 5.0])
    return nn.Sequential(patches, nn.ReLU(), pooling or nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)


def classifier(network, **options):
    return shaken.Classifier(network, size=28, classes=COLOURS, **options)


@pytest.fixture(params=["sliding", "cropping"])
def model(request):
    return classifier(colour_net(nn.AvgPool2d(7) if request.param == "cropping" else None))


def scenes(count):
    """Wide grey pictures with one or two small coloured squares, and those squares' corners."""
    random, pictures, places = np.random.default_rng(0), [], []
    for _ in range(count):
        picture, own = random.integers(110, 140, (90, 150, 3)).astype(np.uint8), {}
        for half, colour in enumerate(random.permutation(3)[: random.integers(1, 3)]):
            x, y = 75 * half + random.integers(40), random.integers(55)
            picture[y : y + 34, x : x + 34] = random.integers(0, 30, (34, 34, 3))
            picture[y : y + 34, x : x + 34, colour] += 220
            own[COLOURS[colour]] = x, y
        pictures.append(picture)
        places.append(own)
    return pictures, places


def test_a_search_names_and_locates_what_one_look_misses(model, tmp_path):
    pictures, places = scenes(20)
    present = np.array([[name in own for name in COLOURS[:3]] for own in places])
    assert shaken.predict(model, pictures).values[:, :3].max() < 0.1
    found = shaken.predict(model, pictures, views="auto", boxes=tmp_path / "boxes.json")
    assert found.values[:, :3][present].min() > 5 * found.values[:, :3][~present].max()
    boxes = json.loads((tmp_path / "boxes.json").read_text())
    assert set(boxes[0]) == {"image", "category", "bbox", "score"}
    boxes = {(int(box["image"]), box["category"]): box for box in boxes}
    for row, own in enumerate(places):
        for name, (left, top) in own.items():
            x, y, width, height = boxes[row, name]["bbox"]
            assert left < x + width / 2 < left + 34 and top < y + height / 2 < top + 34
            assert width * height < 0.4 * 90 * 150
            assert boxes[row, name]["score"] == pytest.approx(
                found.values[row, COLOURS.index(name)]
            )
    alone = shaken.predict(model, pictures[3:4], views="auto")
    assert alone.values[0] == pytest.approx(found.values[3], abs=1e-5)


def test_a_window_on_the_map_is_the_model_on_that_crop():
    """Where no receptive field reaches past its cell, the two are the same."""
    network, pixels = colour_net(), torch.rand(2, 3, 28, 44)
    with torch.inference_mode():
        lattices = Slide("1", 7, False).run(network, lambda: network(pixels), [2, 7])
        assert [len(lattice.boxes) for lattice in lattices] == [6 * 10, 5]
        for boxes, logits in lattices:
            corners = (boxes * [44, 28, 44, 28]).round().astype(int)
            plain = [network(pixels[..., top:bottom, x:end]) for x, top, end, bottom in corners]
            assert torch.allclose(logits, torch.stack(plain, 1), atol=1e-4)


@pytest.mark.parametrize(
    ("network", "slides"),
    [
        (colour_net(), True),
        (colour_net(nn.AdaptiveMaxPool2d(1)), False),
        (Wrapped(colour_net(), before=nn.AdaptiveAvgPool2d(28)), False),
        (lambda pixels: colour_net()(pixels), False),
    ],
)
def test_sliding_is_used_only_where_a_trial_allows_it(network, slides):
    found = shaken.predict(classifier(network), scenes(2)[0], views="auto").to_dict()
    path = found["fast_paths"][-1]
    assert found["views"] == "auto" and path["used"] == slides == (path["reason"] is None)


def test_odd_pictures_and_broken_outputs(model):
    pictures = [np.zeros((1, 900, 3), np.uint8), np.full((3, 3, 3), 200, np.uint8), *scenes(1)[0]]
    assert np.isfinite(shaken.predict(model, pictures, views="auto").values).all()
    fails_on_red = Wrapped(model.module, lambda out: out.where(out[:, :1] < 8, torch.nan))
    pictures, places = scenes(6)
    found = shaken.predict(classifier(fails_on_red), pictures, views="auto")
    assert np.isnan(found.values[:, 0]).tolist() == ["red" in own for own in places]


@pytest.mark.parametrize("table", ["scores.csv", "scores.parquet"])
def test_boxes_are_in_the_upright_picture_and_drawn_in_the_report(cli, model, browser, table):
    pictures, places = scenes(12)
    Path("photos").mkdir()
    turned = Image.Exif()
    turned[274] = 6
    for row, picture in enumerate(pictures):
        large = Image.fromarray(picture).resize((1500, 900)).transpose(Image.Transpose.ROTATE_90)
        large.save(f"photos/{row}.jpg", exif=turned)
    shaken.predict(model, "photos", views="auto", out=table, boxes="boxes.json")
    name, (left, top) = next(iter(places[0].items()))
    boxes = json.loads(Path("boxes.json").read_text())
    x, y, width, height = next(b["bbox"] for b in boxes if b["category"] == name)
    assert abs(x + width / 2 - 10 * left - 170) < 170 and abs(y + height / 2 - 10 * top - 170) < 170
    rows = [f"{row}.jpg,{'|'.join(own)}|grey" for row, own in enumerate(places)]
    Path("truth.csv").write_text("\n".join(["image,labels", *rows]))
    cli("threshold", table, "truth.csv", "--out", "thresholds", "--images", "photos")
    with opened(browser, "thresholds/report.html") as page:
        page.click("summary:has-text('What it names')")
        assert "Boxes are rough" in page.inner_text("body")
        assert page.locator(".box").count() >= sum(map(len, places))


def test_bad_requests_are_refused_before_any_work(cli, linear, digits_file):
    Path("mine.json").write_text("[]")
    for words, message in {
        ("--views", "many"): "auto or a number",
        ("--boxes", "boxes.json"): "--views auto",
        ("--views", "auto", "--boxes", "s.csv.json"): "file of its own",
        ("--views", "auto", "--boxes", "mine.json"): "something else",
    }.items():
        assert message in cli("predict", linear, digits_file, "--out", "s.csv", *words, status=2)
    assert [path.name for path in Path().iterdir()] == ["mine.json"]


def test_fixed_views_give_the_same_scores_with_boxes(model, tmp_path):
    pictures = scenes(3)[0]
    found = shaken.predict(model, pictures, views=20, boxes=tmp_path / "boxes.json")
    assert found.boxes and (found.values == shaken.predict(model, pictures, views=20).values).all()


@pytest.mark.parametrize("layout", ["grid", "scatter"])
def test_a_collages_panels_are_found_and_no_photograph_has_any(public_data, tmp_path, layout):
    made = shaken.mosaic(public_data / "cifar10", out=tmp_path, count=30, layout=layout, seed=5)
    found = []
    for image, objects in made.to_pandas().groupby("image"):
        picture = np.asarray(Image.open(tmp_path / image))
        panels = len(picture) * find_panels(picture)
        for x, y, side in objects[["left", "top", "side"]].to_numpy():
            found.append((abs(panels - [x, y, x + side, y + side]).max(1) <= 3).any())
    assert np.mean(found) > 0.85
    for path in sorted((public_data / "imagenet-500").glob("*/*"))[:30]:
        picture = Image.open(path).convert("RGB").resize((96, 72), Image.Resampling.BOX)
        assert not len(find_panels(np.asarray(picture)))


def test_a_collage_is_named_panel_by_panel(model):
    page = np.full((120, 160, 3), 255, np.uint8)
    page[10:60, 10:60], page[50:110, 80:150] = (200, 20, 20), (20, 20, 200)
    page[page < 255] += np.random.default_rng(0).integers(30, size=(page < 255).sum(), dtype="u1")
    crops = shaken.predict(model, [page[10:60, 10:60], page[50:110, 80:150]]).values
    found = shaken.predict(model, [page], views="auto").values[0]
    assert found == pytest.approx(crops.max(0), abs=0.01)


def test_a_box_is_the_hottest_patch():
    windows = np.array([[0, 0, 0.25, 0.25], [0.5, 0.5, 0.75, 1], [0.75, 0.5, 1, 1]])
    seen = np.array([[0.6, 0.1], [0.9, 0.2], [0.5, 0.7]])
    assert rough_boxes(windows, seen).tolist() == [[0.5, 0.5, 1, 1], [0.75, 0.5, 1, 1]]


def test_fullness_is_the_mean_detail():
    grey = np.random.default_rng(0).random((64, 64)) * np.linspace(0, 2, 64)
    slope = np.hypot(*np.gradient(grey))
    detail = slope / (slope + 0.25)
    means = np.array([detail[16:32, :8].mean(), detail[:, 32:].mean()])
    boxes = np.array([[0, 0.25, 0.125, 0.5], [0.5, 0, 1, 1]])
    assert filled(grey, boxes) == pytest.approx(means / means.max())


MAP = "class,outputs\nround,0|6|8|9\nstraight,1|4|7\n"
GROUPS = [[0, 6, 8, 9], [1, 4, 7]]


def test_a_class_map_adds_probabilities_up_however_it_is_saved(linear, few, tmp_path):
    plain = shaken.predict(linear, few).values
    expected = np.stack([plain[:, group].sum(1) for group in GROUPS], 1)
    for text in (MAP, *as_people_save(MAP).values()):
        (tmp_path / "map.csv").write_text(text, newline="")
        found = shaken.predict(linear, few, class_map=tmp_path / "map.csv")
        assert found.classes == ["round", "straight"]
        assert found.values == pytest.approx(expected, abs=1e-5)


def test_of_mapped_sigmoids_the_highest_counts(net, few):
    plain = shaken.predict(net, few, outputs="sigmoids").values
    found = shaken.predict(net, few, outputs="sigmoids", class_map={"a": [0, 1], "b": 2}).values
    assert found == pytest.approx(np.stack([plain[:, :2].max(1), plain[:, 2]], 1), abs=1e-6)


def test_thresholds_remember_the_map(cli, linear, digits_file):
    Path("map.csv").write_text(MAP)
    Path("other.csv").write_text(MAP.replace("|9", ""))
    Path("typo.csv").write_text(MAP.replace("|9", "|nine"))
    cli("mosaic", digits_file, "--out", "known", "--count", "30", "--layout", "scatter")
    for name in ("map", "other"):
        cli("predict", linear, "known", "--out", f"by-{name}.csv", "--class-map", f"{name}.csv")
    rows = read_rows("known/labels.csv")
    truth = {row["image"]: ["round", "cat"] if "0" in row["labels"] else [] for row in rows}
    shaken.threshold("by-map.csv", truth, out="thresholds")
    asked = "--rule", "tuned", "--thresholds", "thresholds", "--out", "sets.csv"
    assert "class_map" in cli("label", "by-other.csv", *asked, status=2).replace("ss m", "ss_m")
    cli("label", "by-map.csv", *asked)
    words = "predict", linear, "known", "--out", "s.csv", "--class-map", "typo.csv"
    assert "nine" in cli(*words, status=2)


def test_an_audit_and_a_gate_work_in_the_users_classes(linear, digits, tmp_path, undrawn):
    parity = {"even": [0, 2, 4, 6, 8], "odd": [1, 3, 5, 7, 9]}
    images, labels = digits[0][:500], np.array(list(parity))[digits[1][:500] % 2]
    plain = shaken.predict(linear, images).values
    answers = np.where(plain[:, ::2].sum(1) > 0.5, "even", "odd")
    audit = shaken.audit(linear, (images, labels), class_map=parity, noise="pixels:0.1", draws=1)
    assert audit.to_dict()["clean_accuracy"] == pytest.approx(np.mean(answers == labels))
    shaken.calibrate(linear, (images, labels), class_map=parity, max_error=0.1, out=tmp_path / "g")
    assert shaken.load(tmp_path / "g")(images).label == answers.tolist()
