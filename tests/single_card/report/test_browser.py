"""The page in headless Chromium."""

import os
import shutil
from contextlib import contextmanager

import numpy as np
import pytest

from paddle_qb.report import write_report
from paddle_qb.stragglers.files.run_log import StragglerLog
from tests.support.run_logs import EVEN, UNEVEN, stats_of, write_run
from tests.support.simulated_jobs import noisy, table

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=f()><b>%{x}&amp;"
CLOSING = "</script><!--$title'\"层"
DYING = [2000, 1000, 1000, 1000, 1000, 1000, 1000, 0]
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
def opened(browser, runs, path):
    """The drawn page. Leaving it checks that it met no error and asked for nothing."""
    write_report(runs, path)
    page, complaints = browser.new_page(offline=True), []
    page.set_default_timeout(PATIENCE_MS)
    page.on("pageerror", complaints.append)
    page.on("console", lambda said: said.type == "error" and complaints.append(said.text))
    page.on("request", lambda asked: asked.url.startswith("http") and complaints.append(asked.url))
    page.goto(path.as_uri())
    page.wait_for_selector("body[data-drawn]")
    yield page
    page.close()
    assert not complaints


@pytest.fixture(scope="module")
def page(browser, tmp_path_factory):
    def stats_at(step):
        loads = {"calm": EVEN, CLOSING: EVEN, MARKUP: DYING if step > 40 else UNEVEN}
        return stats_of(loads, bias=7 + np.arange(8) * step / 1000)

    folder = tmp_path_factory.mktemp("runs")
    runs = [
        write_run(folder / MARKUP, stats_at, loss_at=lambda step: 100 / step, expert_parallel=2),
        write_run(folder / "other", lambda _: {"calm": EVEN}, loss_at=lambda step: 3),
    ]
    with opened(browser, runs, folder / "report.html") as page:
        yield page


def plot(page, title):
    heading = page.get_by_role("heading", name=title, exact=True)
    return page.locator("figure", has=heading).locator(".plot").first


def drawn(page, title, field):
    """That field of each trace, as Plotly has decoded it."""
    script = """(plot, field) => plot._fullData.map(trace => Array.from(trace[field],
        row => typeof row === "object" ? Array.from(row) : row))"""
    return plot(page, title).evaluate(script, field)


def choose(page, index, name):
    page.select_option("#layer-menu", index=index)
    wait_for_layer(page, name)


def wait_for_layer(page, name):
    script = """(section, name) => new Promise(function check(done) {
        section.dataset.shown === name ? done() : setTimeout(check, 20, done) })"""
    page.locator("#layer").evaluate(script, name)


def test_the_verdict_comes_first_and_the_worst_layer_is_open(page):
    assert page.locator("section").first.get_attribute("id") == "verdict"
    assert page.locator(".headline").all_inner_texts() == [
        "1 dead expert in 1 layer, since step 41.",
        "Balanced since step 1.",
    ]
    assert page.locator("#layer-menu option").first.inner_text().startswith("calm")
    assert page.locator("#layer").get_attribute("data-shown") == MARKUP


def test_runs_lie_over_each_other(page):
    first, second = drawn(page, "loss", "y")
    np.testing.assert_allclose(first, 100 / np.arange(1, 101), rtol=1e-6)
    assert second == [3] * 100
    np.testing.assert_allclose(drawn(page, "MaxVio", "y")[1], [1] * 5 + [1 / 3] * 6, rtol=1e-6)


def test_the_heat_maps_show_the_logged_numbers(page):
    choose(page, 2, MARKUP)
    (shares,) = np.array(drawn(page, f"Load on each expert: {MARKUP}", "customdata"))
    np.testing.assert_allclose(shares[:, 0], np.array(UNEVEN) / 1000, rtol=0.06)
    np.testing.assert_allclose(shares[:, -1], np.array(DYING) / 1000, rtol=0.06)
    (bias,) = drawn(page, f"Bias: {MARKUP}", "z")
    expected = np.outer(np.arange(8) - 3.5, [1, *range(10, 101, 10)]) / 1000
    np.testing.assert_allclose(bias, expected, atol=0.35 / 250)
    assert drawn(page, "Load on each expert-parallel rank", "y") == [[1.25, 0.75]]


def test_names_stay_text(page):
    assert page.locator("main img, main b, main a:not(.modebar-btn)").count() == 0
    assert page.title().startswith(MARKUP)
    assert page.locator(".verdict h3").first.inner_text() == MARKUP
    assert plot(page, "loss").locator(".legendtext").first.text_content() == MARKUP
    rows = plot(page, f"Peak MaxVio: {MARKUP}").locator(".ytick text").all_text_contents()
    assert sorted(rows) == sorted(["calm", CLOSING, MARKUP])


def test_a_click_on_a_layers_row_and_the_arrows_open_it(page):
    plot(page, f"Peak MaxVio: {MARKUP}").locator(".nsewdrag").click(force=True)
    wait_for_layer(page, CLOSING)
    page.click("#previous-layer")
    wait_for_layer(page, "calm")
    assert page.get_by_role("heading", name="Load on each expert:").count() == 2


def test_a_folder_of_straggler_records_alone(browser, tmp_path):
    seconds = noisy(steps=120, ranks=8)
    seconds[60:, 5] *= 1.5
    log = StragglerLog(tmp_path)
    log.write(table(seconds, hosts=[MARKUP] * 4 + [CLOSING] * 4))
    log.close()
    with opened(browser, tmp_path, tmp_path / "report.html") as page:
        assert "rank 5" in page.locator(".headline").inner_text().lower()
        assert page.locator("h2:visible").all_inner_texts() == ["Stragglers"]
        assert page.locator(".plot .heatmaplayer image").count() == 1
