"""The page in headless Chromium."""

import os
import re
import shutil
from contextlib import contextmanager
from urllib.parse import urlencode

import numpy as np
import pytest

from paddle_qb.report import write_report
from tests.support.run_logs import EVEN, UNEVEN, stats_of, with_max_vio, write_run, write_timings
from tests.support.simulated_jobs import noisy, table

pytestmark = pytest.mark.slow

MARKUP = "<b id=x>%{x}&lt;"
CLOSING = "</script><!--$'层"
DYING = [2800, 1200, 1000, 1000, 1000, 500, 500, 0]
LONG_NAMES = [f"model.language_model.layers.{n}.mlp.experts.router.gate.balancer" for n in range(3)]
TIMES = "\N{MULTIPLICATION SIGN}"
PATIENCE_MS = 180_000


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None and not os.environ.get("CI"):
        pytest.skip("needs Chromium on PATH")
    assert chromium, "CI must have Chromium on PATH"
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])


@contextmanager
def opened(browser, runs, path, width):
    """The drawn page. Leaving it checks that it met no error and asked for nothing."""
    write_report(runs, path)
    page = browser.new_page(offline=True, viewport={"width": width, "height": 900})
    complaints = []
    page.set_default_timeout(PATIENCE_MS)
    page.on("pageerror", complaints.append)
    page.on("console", lambda said: said.type == "error" and complaints.append(said.text))
    page.on("request", lambda asked: asked.url.startswith("http") and complaints.append(asked.url))
    page.goto(path.as_uri())
    wait(page)
    yield page
    page.close()
    assert not complaints


@pytest.fixture(scope="module")
def two_runs(browser, tmp_path_factory):
    def stats_at(step):
        loads = {"calm": EVEN, CLOSING: EVEN, MARKUP: DYING if step > 140 else UNEVEN}
        return stats_of(loads, bias=7 + np.arange(8) * step / 1000, expert_parallel=2)

    folder, steps = tmp_path_factory.mktemp("runs"), range(1, 201)
    runs = [
        write_run(folder / MARKUP, stats_at, steps, loss_at=lambda step: 100 / step),
        write_run(folder / "other", lambda _: {"calm": EVEN}, steps, loss_at=lambda step: 3),
    ]
    with opened(browser, runs, folder / "report.html", 1280) as page:
        yield page


@pytest.fixture
def page(two_runs):
    """With the view that it opens in."""
    if two_runs.evaluate("location.hash"):
        go_to(two_runs, "#")
    wait(two_runs)
    return two_runs


@pytest.fixture(scope="module")
def narrow(browser, tmp_path_factory):
    """800 px wide: long names, a MaxVio that never moves, and 512 ranks."""
    skewed = [7000, 4000, 2800, 2940, 2990, 570, *[450] * 26]  # The mean is 1,000.
    loads = [with_max_vio(2.7), with_max_vio(2.7), skewed]
    folder = tmp_path_factory.mktemp("run")
    write_run(folder, lambda _: dict(zip(LONG_NAMES, loads, strict=True)))
    seconds = noisy(100, 512, sigma=0.005)
    seconds[50:, 300] *= 7
    seconds[50:, 100] *= 4
    write_timings(folder, table(seconds, hosts=[MARKUP] * 256 + [CLOSING] * 256))
    with opened(browser, folder, folder / "report.html", 800) as page:
        yield page


def wait(page):
    page.wait_for_selector("body[data-drawn]")


def go_to(page, fragment):
    """As if it were typed into the address bar."""
    script = "hash => new Promise(done => { onhashchange = () => done(); location.hash = hash })"
    page.evaluate(script, fragment)


def card(page, title, section=""):
    heading = page.get_by_role("heading", name=re.compile(f"^{re.escape(title)}"))
    return page.locator(f"{section} figure", has=heading).first


def body(page, title, section=""):
    return card(page, title, section).locator(".body")


def traces(plot, field):
    return plot.evaluate("(plot, field) => plot.data.map(trace => trace[field])", field)


def y_range(plot):
    return plot.evaluate("plot => plot.layout.yaxis.range")


def point(plot, x, y):
    """Where on the screen those coordinates of a plot are."""
    script = """(plot, [x, y]) => {
        const area = plot.querySelector(".nsewdrag"), { xaxis, yaxis } = plot.layout;
        const share = (value, [from, to]) => (value - from) / (to - from);
        scrollBy(0, area.getBoundingClientRect().bottom - innerHeight + 40);
        const { left, bottom, width, height } = area.getBoundingClientRect();
        const at = [left + width * share(x, xaxis.range), bottom - height * share(y, yaxis.range)];
        return new Promise(done => requestAnimationFrame(() => done(at)));
    }"""
    return plot.evaluate(script, [x, y])


def hover(plot, x, y):
    page = plot.page
    page.mouse.move(0, 0)
    page.wait_for_selector("#tooltip", state="hidden")
    page.mouse.move(*point(plot, x, y))
    return page.wait_for_selector("#tooltip").inner_text()


def colour_at(plot, row, column):
    """Of a map's cell, as RGB."""
    script = """async (plot, [row, column]) => {
        const image = new Image(), [{ z }] = plot.data;
        image.src = plot.querySelector(".hm image").getAttribute("href");
        await image.decode();
        const canvas = new OffscreenCanvas(image.width, image.height).getContext("2d");
        canvas.drawImage(image, 0, 0);
        const x = (column + 0.5) / z[0].length * image.width;
        return [...canvas.getImageData(x, (row + 0.5) / z.length * image.height, 1, 1).data];
    }"""
    return np.array(plot.evaluate(script, [row, column])[:3])


def steps_in_view(page):
    """The first and last step of each visible chart and map."""
    script = """plots => plots.map(({ layout: { xaxis }, data }) => xaxis.ticktext
        ? [xaxis.ticktext[0], data[0].z[0].length] : xaxis.range)"""
    return page.locator(".js-plotly-plot:visible").evaluate_all(script)


def assert_shows_steps_100_to_150(page):
    shown = steps_in_view(page)
    assert len(shown) >= 10
    # Maps of experts have a column for each step whose loads were kept.
    assert {tuple(each) for each in shown} == {(99.5, 150.5), ("100", 6)}
    assert "Step 150." in card(page, "Busiest experts").inner_text()


def shown_layer(page):
    wait(page)
    return page.locator("#layer").get_attribute("data-shown")


def test_the_verdict_comes_first_and_the_worst_layer_is_open(page):
    assert page.locator("section").first.get_attribute("id") == "verdict"
    assert page.locator(".headline").all_inner_texts() == [
        "1 dead expert in 1 layer, since step 141.",
        "Balanced since step 1.",
    ]
    first = page.locator(".verdict").first
    assert first.locator(".value").all_inner_texts()[:3] == ["at least 1.17x", "1.80", "1"]
    assert first.locator(".next").inner_text().startswith("Next: ")
    assert not first.locator(".detail").first.is_visible()
    assert first.bounding_box()["height"] < 450
    assert shown_layer(page) == MARKUP


def test_runs_lie_over_each_other(page):
    first, second = traces(body(page, "loss"), "y")
    np.testing.assert_allclose(first, 100 / np.arange(1, 201), rtol=1e-3)
    assert second == [3] * 200
    assert traces(body(page, "MaxVio"), "y")[1] == [1] * 140 + [0.6] * 60


def test_the_maps_show_the_logged_numbers(page):
    load = body(page, "Load on each expert")
    assert hover(load, 0, 0) == f"expert 0, step 1: about 4{TIMES}"
    assert hover(load, 20, 7) == "expert 7, step 200: idle"
    assert hover(body(page, "Bias"), 20, 7) == "expert 7, step 200: about 0.7"
    assert hover(body(page, "Load on each EP"), 20, 1) == f"rank 1, step 200: about 0.5{TIMES}"


def test_names_stay_text(page):
    assert page.locator("main img, main #x").count() == 0
    assert page.title().startswith(MARKUP)
    assert page.locator(".verdict h3").first.inner_text() == MARKUP
    layers = body(page, "Highest MaxVio")
    assert layers.locator(".ytick text").all_text_contents() == ["calm", CLOSING, MARKUP]
    assert hover(layers, 95, 1).startswith(f"{CLOSING}, steps 91 to 100")
    page.mouse.move(*point(body(page, "loss"), 50, 30))
    assert page.locator(".hoverlayer .legendtext").first.text_content().startswith(MARKUP)


def test_a_link_a_row_and_the_arrows_open_a_layer(page):
    page.mouse.click(*point(body(page, "Highest MaxVio"), 95, 1))
    page.wait_for_url("**#layer=*")
    assert shown_layer(page) == CLOSING
    page.click("#previous-layer")
    assert shown_layer(page) == "calm"
    assert page.get_by_role("heading", name="Load on each expert").count() == 2
    page.locator(".details").first.evaluate("details => details.open = true")
    page.locator(".verdict li li a").last.click()  # in the list of dead experts
    assert shown_layer(page) == MARKUP
    assert page.locator("#layer figure").first.bounding_box()["y"] < 200


def test_a_drag_on_one_chart_zooms_all_and_outlasts_a_change_of_layer(page):
    loss = body(page, "loss")
    assert y_range(loss)[1] > 100
    page.mouse.move(*point(loss, 100, 50))
    page.mouse.down()
    page.mouse.move(*point(loss, 150, 50), steps=3)
    page.mouse.up()
    page.wait_for_url("**#steps=100-150")
    wait(page)
    assert_shows_steps_100_to_150(page)
    np.testing.assert_allclose(y_range(loss), [100 / 150, 3], atol=0.15)
    page.click("#next-layer")
    assert shown_layer(page) == "calm"
    assert_shows_steps_100_to_150(page)
    page.mouse.dblclick(*point(loss, 120, 2))
    page.wait_for_url("**#layer=calm")


@pytest.mark.parametrize("title", ["Highest MaxVio", "Load on each expert"])
def test_a_double_click_on_a_map_shows_all_steps_and_opens_no_layer(page, title):
    go_to(page, "#steps=100-150")
    wait(page)
    page.mouse.dblclick(*point(body(page, title), 120 if "Max" in title else 2, 1))
    page.wait_for_timeout(600)  # longer than a single click waits
    assert page.evaluate("location.hash") == ""


def test_hiding_a_run_takes_its_layers_out_of_the_view_and_the_menu(page):
    assert shown_layer(page) == MARKUP
    page.locator("#runs input").first.uncheck()
    assert (shown_layer(page), notice(page)) == ("calm", "")
    assert page.locator("#layer-menu option:enabled").all_text_contents() == ["calm (MaxVio 0.00)"]
    page.click("#next-layer")
    assert shown_layer(page) == "calm"


def test_zooming_to_a_spike_between_log_steps_shows_its_height(browser, tmp_path):
    write_run(
        tmp_path, lambda step: {"a": with_max_vio(6.5 if step == 2504 else 0.2)}, range(1, 3001)
    )
    with opened(browser, tmp_path, tmp_path / "report.html", 1280) as page:
        go_to(page, "#steps=2503-2505")
        wait(page)
        for chart in (body(page, "MaxVio"), body(page, "MaxVio", "#layer")):
            for x, y in zip(traces(chart, "x"), traces(chart, "y"), strict=True):
                assert np.interp([2503, 2504, 2505], x, y).tolist() == [0.2, 6.5, 0.2]
        assert "Bias after the step" in card(page, "Busiest experts").inner_text()
        assert "After the step's update" in card(page, "Bias").inner_text()


def test_keys_alone_choose_the_view_which_the_url_keeps_and_reset_undoes(page):
    page.locator("#layer-menu").press("Home")
    page.locator("#runs input").first.focus()
    for keys in ("Space", "Tab", "Tab", *"100", "Tab", *"150", "Enter"):
        page.keyboard.press(keys)
    assert page.url.endswith("&steps=100-150&layer=calm")
    page.reload()
    assert shown_layer(page) == "calm"
    assert_shows_steps_100_to_150(page)
    assert MARKUP not in page.locator("main").inner_text().replace(MARKUP, "", 2)  # the controls'
    names = page.locator(".chart .body:visible").evaluate_all("all => all.flatMap(x => x.data)")
    assert {each["name"].split(",")[0] for each in names} == {"other"}
    page.locator("#reset").press("Enter")
    wait(page)
    assert page.url.endswith("#layer=calm")
    assert page.locator(".verdict:visible").count() == 2
    assert steps_in_view(page)[0] == [0.5, 200.5]
    page.go_back()
    page.wait_for_selector("#runs input:not(:checked)")


def test_a_focused_link_is_not_covered_by_the_controls(page):
    link = page.locator(".verdict summary").first
    link.evaluate("link => scrollBy(0, link.getBoundingClientRect().top - 10)")
    link.focus()
    assert link.bounding_box()["y"] >= page.locator("#controls").bounding_box()["height"]


def test_a_table_gives_the_busiest_experts_and_their_bias(page):
    rows = card(page, "Busiest experts").locator("tr").all_inner_texts()
    assert [row.split("\t") for row in rows[1:3]] == [
        ["0", "2,800", f"2.80{TIMES}", "7.00"],
        ["1", "1,200", f"1.20{TIMES}", "7.20"],
    ]


@pytest.mark.parametrize("steps", ["101-102", "900-", "-0", "nonsense"])
def test_steps_without_records_break_nothing(page, steps):
    go_to(page, f"#steps={steps}&layer=gone&hide=gone")
    assert shown_layer(page) == MARKUP
    is_empty = "Nothing is kept of these steps" in card(page, "Load on each expert").inner_text()
    assert is_empty == (steps != "nonsense")


def notice(page):
    wait(page)
    return page.locator("#notice").text_content()


def test_the_page_says_why_it_shows_less_than_the_url_asks(page):
    both = urlencode({"hide": [MARKUP, "other"]}, doseq=True)
    of_hidden_run = urlencode({"hide": MARKUP, "layer": MARKUP})
    for fragment, said in {
        "#steps=x&layer=<i>&hide=gone&step=5": (
            "Ignored in the URL: steps=x, layer=<i>, hide=gone, step=5."
        ),
        "#steps=9,860-10,000": "The log has only steps 1 to 200.",
        f"#{both}": "No run is chosen.",
        f"#{of_hidden_run}": f"The chosen runs have no layer {MARKUP}.",
        "#steps=150": "",
    }.items():
        go_to(page, fragment)
        assert notice(page) == said
    assert steps_in_view(page)[0] == [149.5, 150.5]


def test_a_first_step_after_the_last_is_named_and_can_still_be_completed(page):
    go_to(page, "#steps=10-20")
    wait(page)
    page.fill("#from", "100")
    page.keyboard.press("Tab")
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
    assert notice(page) == "The first step is after the last."
    page.keyboard.type("150\n")
    assert notice(page) == ""
    assert_shows_steps_100_to_150(page)


def test_a_stale_url_cannot_hide_the_only_run(narrow):
    run = narrow.locator(".verdict").get_attribute("data-run")
    go_to(narrow, f"#hide={run}")
    assert notice(narrow) == f"Ignored in the URL: hide={run}."
    assert narrow.locator(".verdict").is_visible()
    go_to(narrow, "#")
    assert notice(narrow) == ""


def test_the_page_follows_dark_mode(page):
    for scheme, is_dark in (("dark", True), ("light", False)):
        page.emulate_media(color_scheme=scheme)
        paper = "#1a2029" if is_dark else "#ffffff"
        page.wait_for_selector(f"body[data-drawn]:has(#layer .main-svg[style*='{as_rgb(paper)}'])")
        assert (colour_at(body(page, "Load on each expert"), 2, 0).max() < 80) == is_dark
        ink = page.evaluate("getComputedStyle(document.body).color")
        assert (int(re.search(r"\d+", ink)[0]) > 200) == is_dark


def as_rgb(colour):
    return f"rgb{tuple(bytes.fromhex(colour[1:]))}"


def test_every_y_axis_has_numbers_even_for_a_steady_run(narrow):
    for chart in narrow.locator(".chart .body:visible").all():
        assert len(set(chart.locator(".ytick text").all_text_contents())) >= 3


def test_at_800_px_maps_are_wide_and_name_their_layers(narrow):
    assert narrow.evaluate("document.documentElement.scrollWidth") <= 800
    assert min(x.bounding_box()["width"] for x in narrow.locator(".map .nsewdrag").all()) > 560
    layers = body(narrow, "Highest MaxVio")
    assert layers.locator(".ytick text").all_text_contents() == ["0", "1", "2"]
    assert hover(layers, 55, 1) == f"{LONG_NAMES[1]}, steps 51 to 60: about 2.7"


def test_a_hover_has_the_digits_that_are_known_and_colours_tell_4_from_7(narrow):
    load = body(narrow, "Load on each expert")
    said = [hover(load, 3, expert).split()[-1] for expert in range(5)]
    assert said == [f"{share}{TIMES}" for share in (7, 4, 2.8, 2.9, 3)]
    assert np.abs(colour_at(load, 0, 3) - colour_at(load, 1, 3)).sum() > 60
    times = body(narrow, "Time against")
    assert np.abs(colour_at(times, 300 // 4, 80) - colour_at(times, 100 // 4, 80)).sum() > 60


def test_a_pooled_cell_names_its_ranks(narrow):
    said = hover(body(narrow, "Time against"), 80, 300 // 4)
    assert re.fullmatch(rf"ranks 300-303, step 80: about (6\.9|7|7\.1){TIMES}", said)
    assert card(narrow, "Findings").locator("td").first.inner_text() == "rank 300"


def test_a_folder_of_straggler_records_alone(browser, tmp_path):
    seconds = noisy(steps=120, ranks=8)
    seconds[60:, 4:] *= np.array([1, 1.5, 1.5, 1])
    write_timings(tmp_path, table(seconds, hosts=[CLOSING] * 4 + [MARKUP] * 4))
    with opened(browser, tmp_path, tmp_path / "report.html", 1280) as page:
        assert f"Host {MARKUP} (ranks 5-6)" in page.locator(".headline").inner_text()
        assert page.locator("h2:visible").all_inner_texts() == ["Stragglers"]
        (box,) = body(page, "Time against").evaluate("plot => plot.layout.shapes")
        assert [box[side] for side in ("x0", "x1", "y0", "y1")] == [59.5, 119.5, 4.5, 6.5]
