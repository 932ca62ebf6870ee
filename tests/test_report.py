from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import opened, read_rows, write_folders
from hypothesis import given
from hypothesis import strategies as st

import shaken
from shaken._report.canvas import literal
from shaken._store.tables import _parse, csv_line

NAMES = ["<script>alert(1)", "$x$", "$x^{$", "=1+1", "@sum", "-2", "_hid", "猫", "a,b", "'+q"]


@pytest.fixture(scope="module")
def results(net, digits, tmp_path_factory):
    root, model = tmp_path_factory.mktemp("report"), shaken.Classifier(net, classes=NAMES, size=8)
    write_folders(root / "data", digits[0][:400], digits[1][:400], NAMES)
    audit = shaken.audit(model, root / "data", noise=["weights:0.05,0.1", "pixels:0.3"])
    mosaics = shaken.mosaic(root / "data", out=root / "mosaics", count=40)
    return [
        audit,
        shaken.audit(model, root / "data", noise="pixels:0.3", seed=1, limit=200),
        shaken.calibrate(model, root / "data", max_error=0.05, noise="views:0.3"),
        shaken.threshold(shaken.predict(model, mosaics, views=8), mosaics),
    ]


@pytest.fixture(scope="module")
def page(browser, results, tmp_path_factory):
    path = shaken.report(*results, out=tmp_path_factory.mktemp("page") / "report.html")
    with opened(browser, path) as page:
        yield page


def test_the_page_opens_with_findings_and_warns_where_runs_differ(page):
    text = page.inner_text("body")
    for words in ("Max softmax, which is free", "Next:", "differ in their seed", "in their data"):
        assert words in text
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")


def test_names_stay_text_on_the_page(page):
    assert page.locator("script").count() == 1
    assert set(NAMES) <= set(page.locator("td").all_text_contents())


def test_noise_and_sigma_switch(page):
    section = page.locator("section:has(.panel)").first
    section.locator(".noise").select_option("weights")
    section.locator(".sigma").select_option("0.1")
    assert section.locator(".panel:visible h3").all_inner_texts() == ["weights at σ = 0.1"]
    section.locator(".noise").select_option("pixels")
    assert section.locator(".panel:visible h3").all_inner_texts() == ["pixels at σ = 0.3"]


def test_tables_sort_by_number(page):
    table = page.locator("table:has-text('AUGRC')")
    for descending in (False, True):
        table.get_by_role("button", name="AUROC").click()
        values = list(map(float, table.locator("td:nth-child(4)").all_inner_texts()))
        assert len(set(values)) > 3 and values == sorted(values, reverse=descending)


def test_the_page_fits_a_phone(page):
    page.set_viewport_size({"width": 360, "height": 740})
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_names_stay_text_in_plots(results):
    ticks = results[0].figures()["EAC bars, pixels at σ = 0.3"].axes[0].get_xticklabels()
    assert not any(tick._preprocess_math(tick.get_text())[1] for tick in ticks)
    assert literal("$x$") in [tick.get_text() for tick in ticks]


def test_cells_cannot_turn_into_formulas_and_come_back_unchanged(net, few, tmp_path):
    shaken.predict(net, few, classes=NAMES, out=tmp_path / "scores.csv")
    sets = shaken.label(tmp_path / "scores.csv", rule=0.5, out=tmp_path / "sets.csv")
    assert {name for names in sets.labels for name in names} == set(NAMES)
    cells = [*read_rows(tmp_path / "scores.csv")[0]]
    cells += [row["labels"] for row in read_rows(tmp_path / "sets.csv")]
    assert not any(cell.startswith(tuple("=+-@")) for cell in cells)
    again = shaken.label(tmp_path / "scores.csv", rule=0.5, truth=tmp_path / "sets.csv")
    assert again.to_dict()["f1"] == 1


@given(st.text("=+-@'\",; a猫", min_size=1).filter(lambda text: text == text.strip()))
def test_any_cell_survives_writing_and_reading(cell):
    table = _parse("", iter(["image,label\n", csv_line(["x", cell])]))
    assert list(table.rows) == [(2, ["x", cell])]


def test_1000_classes_and_100000_images_stay_under_10_mb():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(16, 1000))
    random = np.random.default_rng(0)
    data = random.integers(0, 256, (100_000, 4, 4), np.uint8), random.integers(1000, size=100_000)
    html = shaken.audit(model, data, noise="pixels:0.1", draws=2).to_html()
    assert html.count("<figure") > 100 and len(html.encode()) < 3e6


def test_report_does_not_overwrite_other_pages(cli, results):
    results[0].save("a")
    Path("mine.html").write_text("<p>mine")
    assert "something else" in cli("report", "a", "--out", "mine.html", status=2)
    assert cli("report", "a", "--json") == {"report": "a/report.html"}
    assert cli("report", "a", "a", "--json")["comparisons"][0]["verdict"] == "same"
