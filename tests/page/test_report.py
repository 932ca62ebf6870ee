import base64
import re
import shutil
from html import unescape
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import opened, read_rows, write_folders
from hypothesis import given
from hypothesis import strategies as st

import shaken
from shaken._report import html
from shaken._report.canvas import literal
from shaken._report.result import page_of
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


def unfold(page):
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")


@pytest.fixture(autouse=True)
def unfolded(request):
    if "page" in request.fixturenames:
        unfold(request.getfixturevalue("page"))


def test_each_first_screen_has_a_verdict_figures_a_chart_and_a_step(page):
    page.set_viewport_size({"width": 1280, "height": 800})
    page.reload()
    for article in page.locator("article").all():
        top = article.bounding_box()["y"]
        assert (
            3 <= article.locator(".key li").count() <= 4 and not article.locator("[open]").count()
        )
        for part in (".badge", ".key", ".lead :is(img, table)", ".next"):
            box = article.locator(part).first.bounding_box()
            assert box["y"] + box["height"] - top < 800
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    assert not page.locator("details:not([open])").count()
    page.emulate_media(color_scheme="dark")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(20, 20, 20)"
    page.emulate_media(color_scheme="light")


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


def test_terms_explain_themselves_and_are_listed(page):
    met = set()
    for article in page.locator("article").all():
        used = set(re.findall(r"(?<!\w)(σ|AURC|PSI|PI|Method \d|T)(?!\w)", article.inner_text()))
        assert used <= set(article.locator("dt").all_inner_texts())
        met |= used
    assert len(met) == 8
    page.locator("abbr:visible", has_text="AURC").first.hover()
    assert "lower is better" in page.inner_text("#meaning")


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
    unfold(page)
    assert shown() == weights


def test_a_picture_enlarges_with_its_caption(page):
    tile = page.locator(".panel .tile:visible").first
    tile.locator("img").click()
    assert page.locator("dialog img").bounding_box()["width"] > 2.5 * tile.bounding_box()["width"]
    assert page.inner_text("dialog figcaption") == tile.locator("figcaption").inner_text()
    page.go_back()
    assert not page.locator("dialog").is_visible() and tile.is_visible()
    tile.locator("img").click()
    page.keyboard.press("Escape")
    page.wait_for_function("() => !history.state?.enlarged")
    assert not page.locator("dialog").is_visible()


def test_each_rule_shows_its_own_mistakes(page, results):
    titles = page.locator("section:has-text('What each rule gets wrong') h4").all_inner_texts()
    rules = results[3].to_dict()["rules"]
    assert sorted(titles) == sorted(
        f"{rule}: wrong in {round(40 * (1 - rules[rule]['exact_match']))} of 40"
        for rule in ("tuned", "roc", "knee", "hybrid")
    )


def test_the_gates_chart_and_pictures_are_those_of_its_headline(shapes_gate):
    told, page = shapes_gate.to_dict(), page_of(shapes_gate)
    lines = [line.get_xydata() for line in page.lead[0].draw().axes[0].lines]
    (cut,) = [points[0] for points in lines if len(points) == 1]
    assert cut == pytest.approx([told["coverage"], told["error"]])
    assert np.isclose(max(lines, key=len), cut).all(1).any()

    rows = shapes_gate.to_pandas().query(
        "part == 'certifying' and accepted and label != prediction"
    )
    ((_, tiles),) = page.sections[1].parts[0].strips
    assert len(tiles) >= min(len(rows), 12) > 0 and all(tile.jpeg for tile in tiles)
    assert {tile.name for tile in tiles} <= set(rows["image"])


def test_tables_sort_by_number(page):
    table = page.locator("table:has-text('AUGRC')")
    for descending in (False, True):
        table.get_by_role("button", name="AUROC").click()
        values = list(map(float, table.locator("td:nth-child(4)").all_inner_texts()))
        assert len(set(values)) > 3 and values == sorted(values, reverse=descending)


@pytest.mark.parametrize("width", [360, 390])
def test_on_a_phone_tables_keep_their_headings_and_charts_enlarge(page, width):
    page.set_viewport_size({"width": width, "height": 740})
    assert page.evaluate("document.documentElement.scrollWidth") == width
    edges = "all => all.map(each => each.getBoundingClientRect().right)"
    assert max(page.locator("img, .scroll").evaluate_all(edges)) <= width
    assert page.locator("thead:visible").count() == page.locator("table:visible").count() > 0
    page.locator(".chart .enlarge:visible").first.click()
    assert page.locator("dialog img").bounding_box()["width"] >= 2 * width
    page.go_back()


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


@pytest.mark.slow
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


def test_an_audit_opens_with_the_first_papers_results(page, results):
    page.set_viewport_size({"width": 1280, "height": 800})
    article = page.locator("article:has(.panel)").first
    caption = article.locator(".lead figcaption")
    assert "EAC graph" in caption.inner_text()
    assert caption.bounding_box()["y"] - article.bounding_box()["y"] < 780
    name = article.locator(".lead img").get_attribute("alt")
    assert results[0].figures()[name].axes[0].get_title("left") == name.replace(",", ":")
    (shown,) = [r for r in results[0].results if name.endswith(f"{r.noise} at σ = {r.sigma:g}")]
    figures = article.locator(".key b").all_inner_texts()
    assert figures[1:3] == [f"{shown.pi:.3f}", f"{shown.psi['1']:.3f}"]


def test_the_weakest_class_is_named_and_every_setting_can_be_reached(linear, digits):
    audit = shaken.audit(linear, digits, noise=["camera", "pixels:0.01,0.05,0.1"], draws=2)
    page, labels = page_of(audit), digits[1]
    clean = audit.to_arrow()["prediction"].to_pylist()[: len(labels)] == labels.astype(str)
    classes = [clean[labels == at].mean() for at in range(10)]
    assert f"{min(classes):.1%} of its weakest class, “{np.argmin(classes)}”" in page.decision[0]
    assert len(page.sections[-1].panels) == len(audit.results) == 27
    for panel, result in zip(page.sections[-1].panels, audit.results, strict=True):
        notes = " ".join(part.note for part in panel.parts)
        assert "EAC graph" in notes and ("no EAC graph" in notes) == (result.entropy is None)
    charts = [plot.draw() for plot in page.plots() if plot.name.startswith("against sigma")]
    assert sum(len(chart.axes[0].lines) for chart in charts) == 9


def test_a_noise_without_randomness_says_why_it_has_no_graph_and_each_accuracy_once(linear, digits):
    audit = shaken.audit(linear, digits, noise="blur:0.7,1")
    assert "no EAC graph for blur: it is not random" in page_of(audit).lead[0].note
    assert [repr(audit).count(f"{result.accuracy:.3f}") for result in audit.results] == [1, 1]


def test_letters_that_the_charts_font_lacks_are_left_to_the_browser(results, browser):
    plots = {plot.name: plot for plot in page_of(results[0]).plots()}
    kind, content = html._drawn(plots["EAC bars, pixels at σ = 0.3"]).split(";base64,")
    drawing = base64.b64decode(content).decode()
    assert kind.endswith("svg+xml") and "猫" in drawing and "<script" not in drawing


def test_a_report_names_the_users_paths_but_no_absolute_one(cli, linear, digits_file, undrawn):
    shutil.copy(digits_file, "my digits.npz")
    cli("audit", linear, "my digits.npz", "--noise", "pixels:0.1", "--out", "run")
    text = unescape(Path("run/report.html").read_text("utf-8"))
    assert "shaken calibrate '…/linear' 'my digits.npz'" in text and str(linear) not in text


def test_suspects_end_where_the_headline_says_and_can_be_corrected(browser, net, digits, tmp_path):
    images, labels = digits[0].repeat(4, 1).repeat(4, 2), digits[1].copy()
    told = page_of(shaken.suspects(net, (np.roll(images, 4, 2), labels), size=8, limit=200))
    assert "mostly the model's own mistakes" in " ".join(told.decision)
    labels[::14] = (labels[::14] + 1) % 10
    found = shaken.suspects(net, (images, labels), size=8, report=tmp_path / "suspects.html")
    count = found.to_dict()["suspects"]
    with opened(browser, tmp_path / "suspects.html") as page:
        assert page.inner_text(".badge") == f"{count} to check"
        assert page.locator("details .tile").count() == count
        assert page.locator(".tile img").first.evaluate("image => image.naturalWidth") == 32
        current, suggested = page.locator("#choices button").all_inner_texts()
        assert "current label" in current and "current label" not in suggested
        page.locator("#choices button").nth(1).click()
        with page.expect_download() as download:
            page.click("#export")
        download.value.save_as(tmp_path / "corrected.csv")
    again = shaken.suspects(net, images, labels=tmp_path / "corrected.csv", size=8)
    expected = {row.image: row.label for row in found} | {found[0].image: found[0].suggested}
    assert {row.image: row.label for row in again} == expected
