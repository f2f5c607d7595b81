import os
import shutil

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

import pcx

HOSTILE = "=</script><img src=x onerror=console.error(1)> {{ 7 * 7 }} 鞄"
expect.set_options(timeout=15_000)


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("google-chrome")
    if program is None and not os.environ.get("CI"):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        flags = ["--disable-quic", "--disable-background-networking"]
        yield playwright.chromium.launch(executable_path=program, args=flags)


@pytest.fixture
def page(browser):
    """At a phone's width. No script may fail, and nothing may come from elsewhere."""
    page, problems = browser.new_page(viewport={"width": 390, "height": 800}), []
    local = ("file:", "data:", "blob:", "http://127.0.0.1:")
    page.on("console", lambda said: said.type == "error" and problems.append(said.text))
    page.on("pageerror", problems.append)
    page.on("request", lambda asked: asked.url.startswith(local) or problems.append(asked.url))
    yield page
    page.close()
    assert problems == []


@pytest.fixture(scope="session")
def mislabelled(train):
    """Trousers, bags and boots, of which five bags are labelled as trousers."""
    keep = np.flatnonzero(np.isin(train[1], (1, 8, 9)))[:240]
    labels = np.searchsorted([1, 8, 9], train[1][keep])
    wrong = np.flatnonzero(labels == 1)[[0, 1, 3, 4, 5]]  # the third is hard to recognise
    labels[wrong] = 0
    return (train[0][keep], labels), wrong


@pytest.fixture(scope="session")
def run_file(model, mislabelled, tmp_path_factory):
    path, names = tmp_path_factory.mktemp("explore") / "run.h5", [HOSTILE, "bag", "boot"]
    run = pcx.PCX(model, classes=[1, 8, 9], class_names=names, n_prototypes=2)
    run.fit(mislabelled[0]).search_artifacts().save(path)
    return path


@pytest.fixture
def loaded(run_file, model, mislabelled, tmp_path):
    return pcx.PCX.load(shutil.copy(run_file, tmp_path / "run.h5"), model, mislabelled[0])
