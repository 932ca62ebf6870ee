"""Tables of labels as camera-trap software, Label Studio and scripts write them."""

import json
from pathlib import Path
from urllib.parse import quote

import pandas as pd
import pytest
from helpers import COLOURS, clean_audit, colour_reader, swatches, write_folders
from PIL import Image

import shaken
from shaken._data.open import open_images

pytestmark = pytest.mark.usefixtures("cli", "undrawn")


def saved(*names):
    """The label of each picture, by its path in the folder `set`."""
    for name, pixels in zip(names, swatches(len(names))[0], strict=True):
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(Path("set", name))
    return {name: COLOURS[at % 3] for at, name in enumerate(names)}


def labels_of(data="set", **options):
    images = open_images(data, **options)
    return dict(zip(images.ids, images.labels.each(), strict=True))


def answered(answers):
    options = {"model": colour_reader(), "classes": COLOURS, "progress": False}
    pool = shaken.annotate("set", max_error=0.1, out="pool", answers=answers, **options)
    return {row["image"]: row["label"] for row in pool.to_arrow().to_pylist() if row["label"]}


@pytest.fixture(scope="module")
def gate():
    options = {"classes": COLOURS, "passes": 1, "group": "none", "progress": False}
    return shaken.calibrate(colour_reader(), swatches(150), max_error=0.1, **options)


def monitored(gate, labels):
    """How many spot checks were answered, and their error. Every accepted image is one."""
    if not Path("out.csv").exists():
        shaken.triage(gate, "set", labels="none", out="out.csv", spot_check=1.0, progress=False)
    found = shaken.monitor(gate, "out.csv", labels=labels)
    return found.spot_checks, found.error


@pytest.mark.parametrize(
    "rests",
    [
        [" 0.33  mono", " 1.0"],
        [" cat 0.9", " sea lion 0.8"],
        [' "cat" "a"', ' "dog" "b"'],
        ["|cat|a", "|dog|b"],
        [" cat", " cat blurry"],
        [" cat 0.33", " dog"],
        ["\tcat  a", "\tdog  b"],
    ],
)
def test_further_columns_of_a_list_are_no_part_of_its_classes(rests):
    names = saved("0.png", "1.png")
    Path("set/labels.txt").write_text("\n".join(map("".join, zip(names, rests, strict=True))))
    for data in ("set/labels.txt", "set"):
        with pytest.raises(shaken.ShakenError, match="several columns"):
            labels_of(data)
        assert len(open_images(data, labels="none")) == 2


@pytest.mark.parametrize(
    ("text", "second", "column"),
    [
        ("0.png sea lion\n1.png cat", "cat", None),
        ('0.png "sea lion"\n1.png "red fox"', "red fox", None),
        ("0.png, sea lion\n1.png, red fox", "red fox", None),
        ("0.png\tsea lion\n1.png\tred fox", "red fox", None),
        ("0.png sea lion\n1.png red fox", "red fox", "label"),
    ],
)
def test_classes_of_two_words_in_a_list(text, second, column):
    saved("0.png", "1.png")
    Path("set/list.txt").write_text(text)
    model = shaken.train("linear", "set/list.txt", out="m", label_column=column, epochs=1)
    assert set(model.classes) == {"sea lion", second}


@pytest.mark.parametrize(
    "header", [("RelativePath", "File"), ("folder", "image"), ("path", "filename")]
)
def test_a_folder_and_a_file_in_two_columns(gate, header):
    truth = saved("a/n/0.png", "a/n/1.png", "b/0.png", "b/1.png", "0.png")
    rows = [(*name.replace("/", "\\").rpartition("\\")[::2], kind) for name, kind in truth.items()]
    pd.DataFrame(rows, columns=[*header, "label"]).to_csv("set/seen.csv", index=False)
    assert labels_of(labels="set/seen.csv") == labels_of("set/seen.csv") == truth
    assert monitored(gate, "set/seen.csv") == (5, 0)


@pytest.mark.parametrize("count", [2, 60])
def test_a_lone_word_is_a_title_or_else_a_header(count):
    truth = saved(*(f"{at}.png" for at in range(count)))
    Path("set/list.csv").write_text("\n".join(["Survey", "", "image", *truth]))
    assert open_images("set/list.csv").ids == list(truth)
    Path("set/list.csv").write_text(
        "\n".join(["Image", "file,label", *map(",".join, truth.items())])
    )
    assert labels_of("set/list.csv") == truth


def test_a_column_folder_that_is_no_part_of_the_paths():
    truth = saved("a/0.png", "b/1.png")
    for names in (list(truth), ["0.png", "1.png"]):
        table = {"folder": ["may", "june"], "image": names, "label": list(truth.values())}
        pd.DataFrame(table).to_csv("seen.csv")
        assert labels_of(labels="seen.csv") == truth


def test_rows_about_files_that_the_data_lacks():
    truth = saved("a/0.png", "a/1.png", "a/2.png")
    del truth["a/2.png"]
    rows = truth | {"a/2.mov": "red", "a/deleted.png": "red"}
    pd.Series(rows, name="label").to_csv("seen.csv", index_label="image")
    with pytest.warns(shaken.ShakenWarning) as said:
        assert labels_of(labels="seen.csv") == truth
    assert "'a/2.mov', 'a/deleted.png'" in str(said[0].message)

    pd.Series(rows | {"b/2.png": "red"}, name="label").to_csv("seen.csv", index_label="image")
    with pytest.warns(shaken.ShakenWarning):
        with pytest.raises(shaken.ShakenError, match=r"match no image: 'b/2\.png'"):
            labels_of(labels="seen.csv")
        assert answered("seen.csv") == truth


def test_rows_counted_from_one_shift_no_label():
    Path("seen.csv").write_text("image,label\n1,red\n2,green\n3,blue\n")
    with pytest.raises(shaken.ShakenError, match="match no image: '3'"):
        labels_of(swatches(3)[0][:, None, ..., 0], labels="seen.csv")


def exported(form, answers, question="choice", field="image"):
    """`answers` are pairs of an address and its label, or None where nobody has looked yet."""
    flat, tasks = [], []
    for at, (address, label) in enumerate(answers, 1):
        own = {"annotation_id": label and at, "annotator": label and 1, "id": at, field: address}
        flat.append(own | ({question: label} if label else {}))
        result = [{"from_name": question, "type": "choices", "value": {"choices": [label]}}]
        made = [{"result": result}] if label else []
        tasks.append({"id": at, "data": {field: address}, "annotations": made})
    if form == "csv":
        pd.DataFrame(flat).to_csv("export.csv", index=False)
        return "export.csv"
    Path("export.json").write_text(json.dumps(tasks if form == "json" else flat))
    return "export.json"


def uploaded(name):
    file = Path(name).name.replace(" ", "_").replace("(", "").replace(")", "")
    return f"/data/upload/3/0a1b2c3d-{quote(file)}"


@pytest.mark.parametrize("form", ["json", "json-min", "csv"])
def test_exports_of_a_project_of_ones_own(gate, form):
    truth = saved("a/x (1).png", "a/grün.png", "b/deadbeef-y.png")
    for address in (
        uploaded,
        lambda name: f"/data/local-files/?d={quote(f'survey/set/{name}')}",
        lambda name: f"http://localhost:8080/data/local-files/?d={quote(Path(name).name)}",
        lambda name: f"s3://bucket/2024/{name}",
        lambda name: f"https://example.org/{quote(name)}?signature=a/b",
    ):
        answers = [(address(name), label) for name, label in truth.items()]
        export = exported(form, [*answers, (address("later.png"), None)])
        assert labels_of(labels=export) == truth
        assert monitored(gate, export) == (3, 0)


def test_answers_from_an_export():
    truth = saved("0.png", "1.png", "2.png")
    answers = [(uploaded(name), label) for name, label in truth.items()]
    assert answered(exported("csv", answers, field="$undefined$")) == truth


def test_an_address_with_two_readings_is_refused_by_name(gate):
    saved("a/0.png", "b/0.png", "1.png")
    for answers, cause in (
        ([(uploaded("0.png"), "red")], r"0a1b2c3d-0\.png.*'a/0\.png', 'b/0\.png'"),
        ([("s3://x/may/1.png", "red"), ("s3://x/june/1.png", "blue")], "two spellings.*may/1"),
    ):
        with pytest.raises(shaken.ShakenError, match=cause):
            labels_of(labels=exported("json", answers))
        with pytest.raises(shaken.ShakenError, match=cause):
            monitored(gate, "export.json")


def test_a_csv_export_with_another_question_or_several_choices():
    saved("0.png", "1.png")
    answers = [(uploaded("0.png"), "red"), (uploaded("1.png"), '{"choices": ["red", "blue"]}')]
    with pytest.raises(shaken.ShakenError, match=r"label_column[`=]"):
        labels_of(labels=exported("csv", answers, "colour"))
    with pytest.warns(shaken.ShakenWarning):
        assert labels_of(labels=exported("csv", answers)) == {"0.png": "red"}


def test_a_table_inside_the_folder_may_list_a_video_too(tmp_path):
    names = write_folders(tmp_path, *swatches(3), ["day"] * 3)
    rows = [f"{name},{colour}" for name, colour in zip(names, COLOURS, strict=True)]
    (tmp_path / "labels.csv").write_text("\n".join(["image,label", *rows, "day/3.AVI,red"]))
    assert clean_audit(colour_reader(), tmp_path)["clean_accuracy"] == 1


@pytest.mark.parametrize("missing", ["NaN", "NA", "#N/A", "NULL"])
def test_a_missing_value_is_no_class(missing):
    saved("0.png", "1.png")
    Path("labels.csv").write_text(f"image,label\n0.png,cat\n1.png,{missing}\n")
    with pytest.raises(shaken.ShakenError, match=r"no label for .?1\.png"):
        shaken.train("linear", "set", labels="labels.csv", out="model")


def test_addresses_in_another_folder_label_no_namesakes():
    saved("0.png", "1.png")
    Path("labels.csv").write_text("image,label\ns3://b/day1/0.png,cat\ns3://b/day2/1.png,dog\n")
    with pytest.raises(shaken.ShakenError, match="several folders"):
        shaken.train("linear", "set", labels="labels.csv", out="model")
