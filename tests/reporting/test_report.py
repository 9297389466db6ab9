"""The report: its templates, and its behaviour in real browsers."""

import base64
import json
import re
import shutil
import subprocess
from xml.etree import ElementTree

import jinja2
import numpy as np
import pytest
import shapely
from PIL import Image

import formlets
from formlets.model.examples import select_display_rows
from formlets.reporting.page.svg_paths import build_svg_paths
from formlets.reporting.page.templates import macros
from study_model import fit_study_model

pytestmark = pytest.mark.slow

MARKUP_TEXT = '</script></div><img src=x onerror="document.title=1"> $\\bad$ __proto__'


@pytest.fixture(scope="module")
def results(animals):
    shapes = [
        formlets.Shape(f"{i} {MARKUP_TEXT}", [xy], labels={MARKUP_TEXT: f"{i % 2}{MARKUP_TEXT}"})
        for i, xy in enumerate(animals[:8])
    ]
    run = formlets.encode(shapes, k=5)
    return {
        MARKUP_TEXT: run,
        "stats": formlets.stats(run, by=MARKUP_TEXT),
        "plain stats": formlets.stats(run),
        "sweep": formlets.sweep(shapes[:2], vary={"k": [1, 3], "method": ["fast", "refined"]}),
        "levels": formlets.LevelSetModel(modes=1, resolution=24).fit(shapes),
        "landmarks": formlets.PointModel(landmarks=True).fit(animals[:5, ::30]),
    }


@pytest.fixture(scope="module")
def study_model(animals):
    return fit_study_model(animals)


@pytest.fixture(scope="module")
def pages(results, study_model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("pages")
    return formlets.report(results, directory / "stores.html"), formlets.report(
        study_model, directory / "study.html"
    )


@pytest.fixture(scope="module")
def chromium():
    from playwright.sync_api import sync_playwright

    if not (path := shutil.which("chromium")):
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture(params=[1200, 360], ids=["desktop", "phone"])
def page_loader(chromium, request):
    """A function that opens a page offline. Teardown asserts no script errors and no network requests."""
    page = chromium.new_page(viewport={"width": request.param, "height": 700}, offline=True)
    page.set_default_timeout(10_000)
    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    page.on(
        "request",
        lambda page_request: (
            page_request.url.startswith(("data:", "file:")) or errors.append(page_request.url)
        ),
    )

    def open_page(path):
        page.goto(path.as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") <= request.param
        return page

    yield open_page
    page.close()
    assert not errors


def is_on_screen(locator):
    box = locator.bounding_box()
    size = locator.page.viewport_size
    return 0 <= box["x"] <= size["width"] - box["width"] and -1 <= box["y"] <= size["height"] - box["height"]


def test_macros_escape_text_once_and_add_no_whitespace():
    html = macros.render_block("cards", [macros.render_paragraph("<b>\x1b"), "<i>"])
    assert html == '<div class="cards"><p class="">&lt;b&gt;\\x1b</p>&lt;i&gt;</div>'


def test_widget_data_cannot_close_its_script_element():
    script = ElementTree.fromstring(macros.render_widget("shape", [MARKUP_TEXT])).find("script")
    assert "<" not in script.text and json.loads(script.text) == [MARKUP_TEXT]
    with pytest.raises(ValueError, match="not JSON compliant"):
        macros.render_widget("shape", [np.nan])


def test_missing_macro_argument_raises():
    with pytest.raises(jinja2.UndefinedError, match="'text'"):
        macros.render_heading(3)


def test_user_text_is_escaped_and_sliders_work(pages, page_loader):
    page = page_loader(pages[0])
    assert page.title() == "formlets report"
    assert MARKUP_TEXT in page.locator("h3.result").all_text_contents()
    fits = page.locator(".fits figcaption").all_text_contents()
    assert len(fits) == len({caption.partition(" ")[0] for caption in fits}) == 6
    assert all(MARKUP_TEXT in caption for caption in fits)
    assert (
        page.locator("table", has_text="perimeter")
        .locator("tbody tr")
        .first.text_content()
        .startswith(f"0{MARKUP_TEXT}")
    )

    figure = page.locator(".sliders figure", has_text="best").first
    before = figure.locator("path").last.get_attribute("d")
    figure.locator("input").focus()
    page.keyboard.press("Home")
    page.keyboard.press("ArrowRight")
    assert figure.locator("path").last.get_attribute("d") != before
    assert figure.locator("figcaption").text_content().endswith(f"{MARKUP_TEXT}, 1 formlet")


def test_findings_come_first_and_list_untested_labels(pages, page_loader):
    page = page_loader(pages[1])
    assert page.locator("h2").all_text_contents() == ["Findings", "Details", "Checks", "Methods and settings"]
    first = page.locator(".headlines li").first
    assert first.text_content().startswith("Shape differs with side") and is_on_screen(first)
    findings = page.locator("#findings").text_content()
    for text in ("What differs with site", "same was not tested", "serial was not tested"):
        assert text in findings
    assert re.search(r"The means of dose \d+ and dose \d+", findings)
    p = page.locator('td[data-title="p"]').first
    p.scroll_into_view_if_needed()
    assert p.text_content() == "≤ 0.001" and is_on_screen(p)
    assert page.locator("dt", has_text="Effect size z").count()


def test_score_plot_responds_to_mouse_and_keyboard(pages, page_loader, study_model):
    page = page_loader(pages[1])
    explorer = page.locator(".explorer")
    caption = explorer.locator("figcaption")
    dots = explorer.locator(".dots path")
    dots.nth(7).hover(force=True)
    assert caption.text_content().startswith("7, side right, dose 10")
    dots.nth(7).click(force=True)
    dots.nth(20).hover(force=True)
    assert caption.text_content().startswith("7,") and caption.text_content().endswith("pinned")
    assert is_on_screen(explorer.locator(".chosen svg"))

    explorer.locator(".plot > svg").press("Escape")
    for _ in range(44):
        page.keyboard.press("ArrowLeft")
    visited_rows = []
    for _ in range(44):
        visited_rows.append(int(caption.text_content().partition(",")[0]))
        page.keyboard.press("ArrowRight")
    assert visited_rows == np.argsort(study_model.dataset_["scores"].values[:, 0]).tolist()

    explorer.get_by_label("Find").fill("31")
    assert caption.text_content().startswith("31,")
    explorer.get_by_label("Across").select_option(index=2)
    assert explorer.locator("text.axis").first.text_content().startswith("mode 3")
    assert explorer.locator("text.tick").count() >= 4


def test_legend_matches_selection_after_back_navigation(pages, page_loader):
    page = page_loader(pages[1])
    colour_by = page.get_by_label("Colour by")
    colour_by.select_option(label="dose")
    assert page.locator(".legend span").all_text_contents() == ["2", "10", "100"]
    colour_by.select_option(label="site")
    marks = page.locator(".legend path").all()
    assert len({(mark.get_attribute("fill"), mark.get_attribute("d")) for mark in marks}) == 11

    page.goto("data:text/html,elsewhere")
    page.go_back()
    selected_label = colour_by.evaluate("select => select.selectedOptions[0].text")
    assert page.locator(".legend span").count() == {"side": 2, "site": 11}[selected_label]


def test_shape_list_filters_and_downloads_work(pages, page_loader):
    page = page_loader(pages[1])
    shape_list = page.locator(".shape-list")
    shape_list.get_by_label("Status").select_option(label="unusual")
    assert shape_list.locator("tbody td").all_text_contents() == [
        "7",
        "unusual",
        "It lies far from the mean shape.",
    ]
    shape_list.get_by_label("Name").fill("no such shape")
    assert shape_list.locator("tbody tr").count() == 0

    def download_text(link):
        with page.expect_download() as download_info:
            link.click()
        return download_info.value.path().read_text("utf-8")

    assert download_text(page.get_by_text("Download CSV").first).startswith("term,")
    assert "</svg>" in download_text(page.locator("figcaption a").first)
    plot = ElementTree.fromstring(download_text(page.locator(".explorer a")))
    assert len({dot.get("fill") for dot in plot.find("{*}g")}) == 2


@pytest.mark.parametrize("width", [1200, 500])
def test_report_works_in_firefox(pages, tmp_path, width):
    """Playwright cannot drive a system Firefox, so a script sends events and shows the result as a colour."""
    if not (firefox := shutil.which("firefox") or shutil.which("firefox-esr")):
        pytest.skip("needs Firefox on the PATH")
    script = """<script>
    const plot = document.querySelector(".plot > svg");
    const text = () => document.querySelector(".chosen figcaption").textContent;
    const { x, y, width, height } = plot.querySelectorAll(".dots path")[7].getBoundingClientRect();
    plot.dispatchEvent(new MouseEvent("click", { clientX: x + width / 2, clientY: y + height / 2 }));
    const isPinned = text().startsWith("7,") && text().endsWith("pinned");
    const hasMoved = ["ArrowLeft", "ArrowRight"].some((key) => {
      plot.dispatchEvent(new KeyboardEvent("keydown", { key }));
      return !text().startsWith("7,");
    });
    const fits = document.documentElement.scrollWidth <= innerWidth;
    document.body.style.background = isPinned && hasMoved && fits ? "rgb(0, 255, 0)" : "red";
    </script>"""
    page = tmp_path / "page.html"
    page.write_text(pages[1].read_text("utf-8") + script, "utf-8")
    options = ["--headless", "--offline", "--profile", tmp_path, f"--window-size={width},700"]
    command = [firefox, *options, "--screenshot", tmp_path / "page.png", page.as_uri()]
    subprocess.run(command, check=True, timeout=120, capture_output=True)
    assert Image.open(tmp_path / "page.png").getpixel((2, 2))[:3] == (0, 255, 0)


def test_score_plot_embeds_input_outlines(pages, study_model):
    data = re.search(r'class="explorer"><script[^>]*>(.*?)</script>', pages[1].read_text("utf-8"))[1]
    real = formlets.Shape(
        "", [study_model.dataset_["examples"].values[7].reshape(-1, 2)], [False], ["outline"]
    )
    assert json.loads(data)["paths"][7] == build_svg_paths([real])[0]
    assert all(
        b"<svg" in base64.b64decode(image)
        for image in re.findall(r'src="data:[^,]*,([^"]*)', pages[1].read_text("utf-8"))
    )


def test_displayed_sample_includes_outliers(study_model):
    assert 7 in select_display_rows(study_model.dataset_, 10)


def test_svg_rounding_preserves_narrow_slit():
    ring = np.array([(0, 0), (1, 0), (1, 0.5), (0.1, 0.5), (0.1, 0.50001), (1, 0.50001), (1, 1), (0, 1)])
    [path] = build_svg_paths([formlets.Shape("", [ring], [False], ["outline"])])
    points = [[*map(float, pair.split(","))] for pair in path[1:-1].split()]
    assert len(points) == 8 and shapely.Polygon(points).is_valid


def test_sweep_settings_exclude_varied_options(results, tmp_path):
    text = formlets.report(results["sweep"], tmp_path / "report.html").read_text("utf-8")
    settings = re.findall(r'data-title="setting">(\w+)', text)
    assert "basis" in settings and not {"k", "method"} & {*settings}


def test_report_command_requires_html_output(cli, results):
    results["levels"].save("model.zarr")
    assert cli("report", "model.zarr", "-o", "report.html")[0] == 0
    assert cli("report", "model.zarr", "-o", "report.csv")[0] == 2
