import http.client
import json
import re
import secrets
import socket
import subprocess
import sys
import threading
import time

import nbformat
import numpy as np
import pytest
import torch
from playwright.sync_api import expect
from torchvision.utils import save_image

import pcx
from pcx.explore.server import Server


@pytest.fixture
def server(loaded, test):
    with Server(loaded._session(test[0][:30], loaded.store_.path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def mark_the_finding(view):
    view.locator("article", has_text="look like bag").get_by_text(re.compile("^All ")).click()
    view.get_by_role("button", name="Select all").click()
    view.get_by_label("Mark", exact=True).select_option("=mislabelled")
    view.get_by_label("Name", exact=True).fill("<b>bags")
    view.get_by_label("Relabel").select_option("=bag")
    view.get_by_role("button", name="Save").click()
    expect(view.locator(".notice")).to_have_text("5 samples: saved in run.h5.")


def assert_is_marked(path, samples):
    run = pcx.PCX.load(path)
    np.testing.assert_array_equal(run.marked_samples("mislabelled"), samples)
    notes = run.sample_table().query("mark != ''")[["sample_name", "new_label"]]
    assert notes.drop_duplicates().values.tolist() == [["<b>bags", "bag"]]


def test_the_local_page_saves_marks_and_explains(page, server, loaded, mislabelled, test, tmp_path):
    page.goto(server.address)
    mark_the_finding(page)
    assert_is_marked(tmp_path / "run.h5", mislabelled[1])
    page.get_by_role("link", name="Samples", exact=True).click()
    page.get_by_label("Class", exact=True).select_option(label="boot")
    expect(page.get_by_role("status")).not_to_contain_text("selected")  # or Save would reach them
    page.go_back(), page.go_back(), page.reload()
    page.locator(".cell a", has_text="now bag").first.click()
    expect(page.locator("main")).to_contain_text("mainly from factor")
    expect(page.locator(".maps .heat").first).to_be_visible()

    page.get_by_role("link", name="New").click()
    riskiest = loaded.predict(test[0][:30]).p_error.argmax()
    expect(page.locator(".cell a").first).to_have_attribute("href", f"#/new/{riskiest}")
    (tmp_path / "notes.png").write_text("no image")
    page.get_by_label("Add images").set_input_files(tmp_path / "notes.png")
    expect(page.get_by_role("alert")).to_contain_text("notes.png cannot be read")
    save_image(test[0][test[1] == 9][0], tmp_path / "靴.png")
    page.get_by_label("Add images").set_input_files(tmp_path / "靴.png")
    expect(page.locator("h1")).to_have_text("靴.png")
    expect(page.locator("dd").first).to_have_text("boot")
    expect(page.locator(".maps .heat").first).to_be_visible()


def test_the_server_answers_only_its_own_page(server):
    def asked(path=f"/{server.token}/request", body=None, **headers):
        connection = http.client.HTTPConnection(*server.server_address)
        body = body or {"name": "tiles", "values": {"rows": [0]}}
        connection.request("POST", path, json.dumps(body), headers)
        with connection.getresponse() as response:
            return json.load(response) if response.status == 200 else response.status

    assert server.server_address[0] == "127.0.0.1"
    assert asked()["result"][0]["src"].startswith("data:image/png")
    assert asked("/request") == asked(f"/{server.token[:-1]}/request") == 403
    assert asked(Host="example.org") == asked(Origin="http://example.org") == 403
    assert asked(Origin="null") == 403 and asked(body=[1]) == 400
    for rows in (["run.h5"], [-1], [240]):
        assert "no such sample" in asked(body={"name": "tiles", "values": {"rows": rows}})["error"]


def test_the_command_prints_its_address(page, run_file):
    words = [sys.executable, "-m", "pcx", "explore", run_file, "--no-browser"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as process:
        try:
            page.goto(process.stdout.readline().split()[1])
            expect(page.locator("main")).to_contain_text("look like bag")
        finally:
            process.terminate()


@pytest.fixture
def jupyter(tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port, token = free.getsockname()[1], secrets.token_hex()
    for name in ("JUPYTER_CONFIG_DIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "jupyter"))
    options = {
        "ip": "127.0.0.1",
        "port": port,
        "IdentityProvider.token": token,
        "LabApp.extension_manager": "readonly",
        "LabApp.check_for_updates_class": "jupyterlab.NeverCheckForUpdate",
        "LabApp.news_url": "",
    }
    words = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root"]
    words += [f"--{name}={value}" for name, value in options.items()]
    with subprocess.Popen(words, cwd=tmp_path, stderr=subprocess.DEVNULL) as process:
        try:
            for _ in range(300):
                with socket.socket() as probe:
                    if not probe.connect_ex(("127.0.0.1", port)):
                        break
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/lab/tree/book.ipynb?token={token}"
        finally:
            process.terminate()


def test_the_widget_in_jupyterlab(browser, jupyter, loaded, mislabelled, model, tmp_path):
    torch.save((model.state_dict(), *map(torch.as_tensor, mislabelled[0])), tmp_path / "all.pt")
    start = """import torch, pcx.demo
state, x, y = torch.load("all.pt")
model = pcx.demo.SmallCNN()
model.load_state_dict(state)
explorer = pcx.PCX.load("run.h5", model, (x, y)).explore(path="run.h5")
explorer"""
    cells = map(nbformat.v4.new_code_cell, [start, "print('chosen', explorer.selection.tolist())"])
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python"}}
    book = nbformat.v4.new_notebook(cells=list(cells), metadata=kernel)
    nbformat.write(book, tmp_path / "book.ipynb")
    page = browser.new_page(viewport={"width": 1300, "height": 1300})
    page.goto(jupyter)
    expect(page.get_by_text("| Idle")).to_be_visible(timeout=90_000)

    def run_cell(place):
        page.locator(".jp-Cell .cm-content").nth(place).click()
        page.keyboard.press("Control+Enter")

    run_cell(0)
    widget = page.locator(".jp-OutputArea-output [data-lm-suppress-shortcuts]")
    expect(widget.locator("h1")).to_be_visible(timeout=90_000)
    mark_the_finding(widget)
    assert_is_marked(tmp_path / "run.h5", mislabelled[1])
    expect(widget.locator(".cell img").first).to_be_visible()
    page.screenshot(path=tmp_path / "jupyter.png")
    widget.get_by_role("button", name="Back").click()
    expect(widget.get_by_role("heading", name="What may be wrong")).to_be_visible()
    run_cell(1)
    expect(page.get_by_text(f"chosen {mislabelled[1].tolist()}")).to_be_visible()
