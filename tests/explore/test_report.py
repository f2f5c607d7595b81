import re

import numpy as np
import pandas as pd
import pytest
import torch
from playwright.sync_api import expect
from torch import nn

import pcx
from pcx.casebased import ProtoPNet, ProtoTree
from pcx.explore import report
from tests.explore.conftest import HOSTILE
from tests.stand_ins import reviews, sentiment_model


def exported(page, button):
    with page.expect_download() as download:
        page.get_by_role("button", name=button).click()
    return pd.read_csv(download.value.path())


def scrolled(page):
    return page.locator("main").evaluate("(main) => main.scrollTop")


def fits_its_width(page):
    return page.locator("main").evaluate("(main) => main.scrollWidth <= main.clientWidth")


@pytest.mark.parametrize("in_one_file", [True, False])
def test_from_a_finding_to_an_export(page, loaded, mislabelled, in_one_file, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "CLASSES_IN_ONE_FILE", 30 if in_one_file else 2)
    path = loaded.report(tmp_path / "out/r #1.html")
    assert len(list(path.parent.iterdir())) == (1 if in_one_file else 2)
    page.goto(path.as_uri())
    card = page.locator("article", has_text="look like bag")
    expect(card).to_contain_text(f"of {HOSTILE}")
    expect(card.locator("img").first).to_have_js_property("naturalWidth", 28)
    card.get_by_role("link", name=re.compile("^All ")).click()
    expect(page).to_have_title(re.compile(r"Finding \d+: mislabelled"))
    page.get_by_role("button", name="Select all").click()
    page.get_by_label("Relabel").select_option("=bag")
    page.get_by_role("button", name="Note").click()
    expect(page.get_by_role("alert")).to_contain_text("this page only")
    table = exported(page, "Export selected")
    assert set(table["index"]) == set(mislabelled[1]) and set(table["new_label"]) == {"bag"}
    assert set(table["label"]) == {f"'{HOSTILE}"} and table["map_x"].between(0, 1).all()
    expected = loaded.sample_table().set_index("index").loc[table["index"]]
    scores = ["p_value", "p_label_error"]
    np.testing.assert_allclose(table[scores], expected[scores], rtol=1e-4)

    page.locator(".cell a").first.click()
    nearest = page.locator("h2:text('Nearest training samples') + .strip a")
    row = loaded.neighbours(int(table["index"][0]))["index"][0]
    expect(nearest.first).to_have_attribute("href", f"#/sample/{row}")
    page.locator("dl").get_by_role("link", name="bag", exact=True).click()
    page.get_by_role("link", name="factor 0").first.click()
    expect(page.get_by_role("heading", name="Other classes that use it")).to_be_visible()
    assert fits_its_width(page)


def test_lasso_search_keyboard_and_going_back(page, loaded, tmp_path):
    page.goto(f"{loaded.report(tmp_path).as_uri()}#/samples")
    everything, box = exported(page, "Export list"), page.locator(".lasso").bounding_box()
    for step, (x, y) in enumerate([(0.01, 0.01), (0.5, 0.01), (0.5, 0.99), (0.01, 0.99)]):
        page.mouse.move(box["x"] + x * box["width"], box["y"] + y * box["height"])
        if not step:
            page.mouse.down()
    page.mouse.up()
    page.reload()
    chosen, is_clear = exported(page, "Export list"), (everything["map_x"] - 0.5).abs() > 0.01
    is_chosen = everything["index"].isin(chosen["index"])
    assert (is_chosen == (everything["map_x"] < 0.5))[is_clear].all() and 0 < len(chosen) < 240

    page.locator("main").evaluate("(main) => main.scrollTo(0, 2000)")
    target = page.locator(".cell a").nth(12)
    address, _ = target.get_attribute("href"), target.focus()
    before = scrolled(page)
    assert page.locator(".cell").count() < 45
    page.keyboard.press("Enter")
    expect(page.get_by_text("Data set index")).to_be_visible()
    page.go_back()
    expect(page.locator(f".cell a[href='{address}']")).to_be_focused()
    page.reload()
    expect(page.locator(f".cell a[href='{address}']")).to_be_focused()
    assert scrolled(page) == before > 1000

    page.get_by_role("searchbox").fill("BO")
    expect(page.locator("h1")).to_have_text("Search for “BO”")
    expect(page.get_by_role("searchbox")).to_be_focused()
    page.get_by_role("link", name="boot", exact=True).click()
    expect(page).to_have_title("boot · pcx")
    page.go_back()
    expect(page.get_by_role("searchbox")).to_have_value("BO")
    page.goto(f"{page.url.split('#')[0]}#/class/99")
    expect(page.locator("main")).to_contain_text("There is no such page")


def test_without_the_model_and_without_pictures(page, run_file, mislabelled, tmp_path):
    page.goto(pcx.PCX.load(run_file).report(tmp_path / "bare").as_uri())
    expect(page.locator("main")).to_contain_text("There are no pictures")
    page.get_by_role("link", name="bag", exact=True).last.click()
    expect(page.get_by_role("heading", name="Prototypes")).to_be_visible()
    assert page.locator("img").count() == 0
    page.goto(pcx.PCX.load(run_file, None, mislabelled[0]).report(tmp_path / "data").as_uri())
    page.get_by_role("link", name="bag", exact=True).last.click()
    page.locator("article", has_text="prototype 0").locator("a.figure").first.click()
    expect(page.locator(".maps .heat")).to_be_visible()


def test_a_thousand_classes(page, tmp_path):
    centres = torch.randn(1000, 24)
    head = nn.Linear(24, 1000, bias=False).requires_grad_(False)
    head.weight[:], labels = nn.functional.normalize(centres), torch.arange(3000) % 1000
    x = centres[labels] + 0.01 * torch.randn(3000, 24)
    store = pcx.extract(nn.Sequential(nn.Identity(), head), x, "0", target="prediction")
    page.goto(pcx.PCX(None, n_prototypes=1).fit(store).report(tmp_path).as_uri())
    expect(page.locator("article.class")).to_have_count(1000)
    page.get_by_role("searchbox").fill("987")
    expect(page.locator("article.class")).to_have_count(1)
    page.locator("article.class a").click()
    page.get_by_role("link", name="All 3 samples").click()
    assert exported(page, "Export list")["index"].tolist() == [987, 1987, 2987]


def test_text(page, tmp_path):
    texts, labels = reviews()
    page.goto(pcx.PCX(sentiment_model()).fit(texts, labels).report(tmp_path).as_uri())
    page.locator("article.class").first.scroll_into_view_if_needed()
    expect(page.locator("article.class .words mark").first).to_be_visible()
    page.get_by_role("link", name="Samples", exact=True).click()
    expect(page.locator(".cell .words").first).to_contain_text(texts[0].split()[-2])
    assert fits_its_width(page)


@pytest.mark.parametrize("kind", [ProtoPNet, ProtoTree])
def test_a_case_based_model(page, kind, model, train, tmp_path):
    size = {"depth": 2} if kind is ProtoTree else {"prototypes_per_class": 1}
    network = kind(model, 10, **size).fit(
        (train[0][:100], train[1][:100]), warm_up_epochs=1, joint_epochs=1
    )
    page.goto(network.report(tmp_path).as_uri())
    page.locator("a.figure").first.click()
    expect(page.locator(".large img")).to_be_visible()
    expect(page.locator("main")).to_contain_text("From image")
