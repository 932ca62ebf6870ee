import re
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import opened, read_rows, write_folders
from hypothesis import given
from hypothesis import strategies as st

import shaken
from shaken._page.canvas import literal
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


def test_contents_say_which_result_is_which(page):
    sources = page.locator(".contents .source").all_inner_texts()
    assert sources == ["B against A", "A", "B", "C", "D"]
    assert page.locator("h1 .source").all_inner_texts() == sources
    page.locator(".contents a").last.click()
    assert 0 <= page.locator("h1").last.bounding_box()["y"] < 50


def test_each_result_opens_with_a_decision_and_a_next_step(page):
    for article in page.locator("article").all():
        decision, step, *_ = article.locator(".decision p").all_inner_texts()
        assert 1 <= len(re.findall(r"\.(?: |$)", decision)) <= 3 and step.startswith("Next:")
        assert not re.search("σ|AURC|PSI|Method", decision)


def test_terms_are_explained_in_each_section_that_uses_them(page):
    met = set()
    for section in page.locator("section").all():
        text, explained = section.inner_text(), section.locator("dt:visible").all_inner_texts()
        used = set(re.findall(r"(?<!\w)(σ|AURC|PSI|PI|Method \d|T)(?!\w)", text))
        assert used <= set(explained), text[:40]
        met |= used
    assert len(met) == 8 and "bears" not in page.inner_text("body")


def test_the_galleries_follow_the_switch_and_both_follow_the_back_button(page):
    section = page.locator("section:has(.panel)").first

    def shown():
        noise, sigma = (select.input_value() for select in section.locator("select").all())
        assert section.locator("h3:visible").all_inner_texts() == [f"{noise} at σ = {sigma}"]
        return noise, sigma, section.locator(".tile:visible").all_inner_texts()

    section.locator(".noise").select_option("weights")
    section.locator(".sigma").select_option("0.1")
    weights = shown()
    section.locator(".noise").select_option("pixels")
    pixels = shown()
    assert weights[:2] == ("weights", "0.1") and pixels[:2] == ("pixels", "0.3")
    assert weights[2] and weights[2] != pixels[2]
    assert page.locator("article:has(.panel)").first.locator("section > .gallery").count() == 0
    page.go_back()
    assert shown() == weights
    page.goto("about:blank")
    page.go_back()
    assert shown() == weights


def test_a_picture_enlarges_with_its_caption(page):
    tile = page.locator(".tile:visible").first
    tile.locator("img").click()
    assert page.locator("dialog img").bounding_box()["width"] > 2.5 * tile.bounding_box()["width"]
    assert page.inner_text("dialog figcaption") == tile.locator("figcaption").inner_text()
    page.keyboard.press("Escape")
    assert not page.locator("dialog").is_visible()


def test_each_rule_shows_its_own_mistakes(page, results):
    titles = page.locator("section:has-text('What each rule gets wrong') h4").all_inner_texts()
    rules = results[3].to_dict()["rules"]
    assert sorted(titles) == sorted(
        f"{rule}: wrong in {round(40 * (1 - rules[rule]['exact_match']))} of 40"
        for rule in ("tuned", "roc", "knee", "hybrid")
    )


def test_the_gates_chart_and_pictures_are_those_of_its_headline(shapes_gate):
    told, page = shapes_gate.to_dict(), shapes_gate._page()
    lines = [line.get_xydata() for line in page.lead[0].draw().axes[0].lines]
    (cut,) = [points[0] for points in lines if len(points) == 1]
    assert cut == pytest.approx([told["coverage"], told["error"]])
    assert np.isclose(max(lines, key=len), cut).all(1).any()

    rows = shapes_gate.to_pandas().query(
        "part == 'certifying' and accepted and label != prediction"
    )
    ((_, tiles),) = page.sections[0].parts[0].strips
    assert len(tiles) >= min(len(rows), 12) > 0 and all(tile.jpeg for tile in tiles)
    assert {tile.name for tile in tiles} <= set(rows["image"])


def test_tables_sort_by_number(page):
    table = page.locator("table:has-text('AUGRC')")
    for descending in (False, True):
        table.get_by_role("button", name="AUROC").click()
        values = list(map(float, table.locator("td:nth-child(4)").all_inner_texts()))
        assert len(set(values)) > 3 and values == sorted(values, reverse=descending)


@pytest.mark.parametrize("width", [360, 390])
def test_on_a_phone_charts_fit_and_tables_scroll(page, width):
    page.set_viewport_size({"width": width, "height": 740})
    assert page.evaluate("document.documentElement.scrollWidth") == width
    edges = "all => all.map(each => each.getBoundingClientRect().right)"
    assert max(page.locator("img, .scroll").evaluate_all(edges)) <= width
    moved = "all => all.map(each => { each.scrollLeft = 9999; return each.scrollLeft })"
    assert any(page.locator(".scroll").evaluate_all(moved))
    assert max(page.locator("table").evaluate_all(edges)) <= width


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
    assert html.count("<figure") > 30 and len(html.encode()) < 3e6


def test_report_does_not_overwrite_other_pages(cli, results):
    results[0].save("a")
    Path("mine.html").write_text("<p>mine")
    assert "something else" in cli("report", "a", "--out", "mine.html", status=2)
    assert cli("report", "a", "--json") == {"report": "a/report.html"}
    assert cli("report", "a", "a", "--json")["comparisons"][0]["verdict"] == "same"
