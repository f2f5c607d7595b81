import os
import shutil

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

import pcx
from pcx.report import builder

HOSTILE = "</template><script>console.error(1)</script><img src=x> {{ 7 * 7 }} $\\x$"


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("google-chrome")
    if program is None and not os.environ.get("CI"):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-quic"])


@pytest.mark.parametrize("in_one_file", [True, False])
def test_search_and_navigation(in_one_file, browser, model, train, tmp_path, monkeypatch):
    monkeypatch.setattr(builder, "CLASSES_IN_ONE_FILE", 30 if in_one_file else 2)
    keep = np.flatnonzero(np.isin(train[1], (1, 8, 9)))[:240]
    labels = np.searchsorted([1, 8, 9], train[1][keep])
    labels[np.flatnonzero(labels == 1)[:6]] = 0
    run = pcx.PCX(model, classes=[1, 8, 9], class_names=[HOSTILE, "bag", "boot"], n_prototypes=2)
    path = (
        run.fit((train[0][keep], labels))
        .mark("bag", 0, "valid", HOSTILE)
        .report(tmp_path / "r #1.html")
    )
    assert len(list(tmp_path.iterdir())) == (1 if in_one_file else 2)

    page, problems = browser.new_page(viewport={"width": 390, "height": 800}), []
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", problems.append)
    page.on("request", lambda r: r.url.startswith(("file:", "data:")) or problems.append(r.url))
    page.goto(path.as_uri())
    expect(page.locator("article").first).to_contain_text(f"of {HOSTILE}")
    expect(page.locator("article").first).to_contain_text("look like bag")
    page.fill("#search", "BA")
    expect(page.locator("#class-list tbody tr:visible")).to_have_count(1)
    page.click("#class-list a:visible")
    expect(page.locator("#class h2")).to_have_text("bag")
    expect(page.locator("#class h4").first).to_contain_text(HOSTILE)
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    page.wait_for_function("[...document.images].every((image) => image.naturalWidth > 0)")
    page.go_back()
    expect(page.locator("#findings")).to_be_visible()
    assert problems == []


def test_a_run_alone_gives_a_report_without_pictures(run, tmp_path):
    run.save(tmp_path / "run.h5")
    page = pcx.PCX.load(tmp_path / "run.h5").report(tmp_path / "folder").read_text()
    assert "There are no pictures" in page
    assert "ankle boot" in page
