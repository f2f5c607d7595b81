"""What figures and pages show of boxes, regions and values."""

import numpy as np
import pytest
import torch
from matplotlib import pyplot as plt
from PIL import Image
from playwright.sync_api import expect
from torch import nn

import pcx
from pcx import demo
from pcx.concepts.factors.factors import cropped
from pcx.concepts.framing import Frame
from pcx.data.display import outline_of
from pcx.data.opening import open_source
from pcx.views.style import overlay


def bounds(pixels):
    """Left, top, right and bottom, as shares."""
    rows, columns = np.nonzero(pixels.squeeze())
    corners = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    return np.array(corners) / np.tile(pixels.shape[1::-1], 2)


@pytest.fixture
def wide():
    """A red square of 20 pixels in a wide image, and its box."""
    picture = np.full((200, 400, 3), 0.5, np.float32)
    picture[40:60, 300:320] = 1, 0, 0
    return Frame(picture, np.array([0.75, 0.2, 0.8, 0.3]))


def test_a_close_up_and_its_heatmap_are_cut_alike(wide):
    assert wide.picture.shape == (256, 512, 3)
    np.testing.assert_allclose(bounds(outline_of(wide.picture)), wide.box, atol=0.005)

    close, coarse = wide.close(), np.zeros((20, 40))
    coarse[4:6, 30:32] = 1
    middle = [0.25, 0.25, 0.75, 0.75]
    assert close.picture[96, 96].tolist() == [1, 0, 0]
    np.testing.assert_allclose(bounds(outline_of(close.picture)), middle, atol=0.01)
    np.testing.assert_allclose(bounds(close.cut(coarse) > 0.5), middle, atol=0.02)
    laid_over = overlay(close.picture, close.cut(coarse))
    assert laid_over[96, 49].argmax() == 1 and laid_over[96, 96].argmax() == 0


def test_a_region_is_outlined_by_its_mask_and_a_speck_still_shows(wide):
    mask = np.tril(np.ones((64, 64), bool))
    line = outline_of(Frame(wide.sample, np.array([0, 0, 1, 1]), mask).picture)[..., 0]
    assert line[128, 254:262].any() and not line[0, 100:].any()
    assert outline_of(Frame(wide.sample, np.ones(4), mask & False).close().picture).any()


def test_a_squashed_image_is_shown_in_its_own_proportions(tmp_path):
    Image.new("RGB", (300, 100)).save(tmp_path / "a.png")
    source = open_source(tmp_path / "a.png", None, pcx.Preprocessing(32, (32, 32)))
    frame = Frame(np.zeros((32, 32, 3)), np.array([0, 0, 0.5, 1])).unsquashed(source, 0)
    assert frame.picture.shape == (171, 512, 3)


def test_a_factor_is_shown_on_the_own_object_and_not_on_a_neighbour(wide):
    presence = np.zeros((40, 80))
    presence[9:11, 61:63], presence[6, 58] = 0.5, 1
    example = cropped(wide.close(), presence, is_context=False)
    assert example[len(example) // 2, example.shape[1] // 2] == pytest.approx([1, 0, 0], abs=1e-3)


@pytest.fixture(scope="module")
def detector():
    """A run on scenes with only two bags."""
    scenes = demo.scenes("train", 200)
    model = demo.train_on_scenes("detection", scenes, steps=120)
    has_bag = scenes.present[:, 2].numpy() > 0
    kept = np.r_[np.flatnonzero(~has_bag)[:40], np.flatnonzero(has_bag)[:2]]
    run = pcx.PCX(model, task=pcx.Detection(0.4), n_prototypes=1, progress=False)
    return run.fit(scenes.images[kept], [scenes.boxes[k] for k in kept])


def test_each_box_is_drawn_and_an_image_without_any_says_so(detector):
    rows = detector.store_.rows()
    (second,) = np.flatnonzero(rows.number == 1)[:1]
    index = int(rows.index[second])
    shown = detector.show([index]).sections[0][1]
    assert len(shown) == np.sum(rows.index == index)
    assert all(outline_of(each.picture).any() for each in shown)
    figure = detector.explain(index, target=1).plot(references=1)
    drawn = np.asarray(figure.axes[0].images[0].get_array())
    plt.close(figure)
    np.testing.assert_allclose(bounds(outline_of(drawn)), rows.box[second], atol=0.005)

    images = detector.concepts.training.inputs([second, second]).clone()
    images[0] = 0.1
    session = detector._session(images, None)
    listed = session.answer("review", {})["result"]
    assert len(listed) == len(shown) + 1 and listed[-1]["name"] == "no box found"
    first, *_, empty = (session.answer("new_sample", {"number": x["number"]}) for x in listed)
    assert first["result"]["tile"]["isOutlined"] and first["result"]["maps"]
    assert "isOutlined" not in empty["result"]["tile"]


def test_the_report_of_a_detector_speaks_of_boxes(detector, page, tmp_path):
    listed = detector.concepts.factors.listed()
    assert 2 in detector.mixtures_ and 2 not in listed
    page.goto(detector.report(tmp_path).as_uri())
    assert detector.fit_.factors.labels() == listed
    expect(page.get_by_text("A missed object is never validated")).to_be_visible()
    expect(page.locator("article.class")).to_have_count(len(listed))
    page.locator("article.class h3 a").first.click()
    expect(page.get_by_text("are confirmed by the annotations")).to_be_visible()
    expect(page.get_by_text("comes from outside the box").first).to_be_visible()
    page.get_by_role("link", name="Boxes", exact=True).click()
    page.get_by_label("Show", exact=True).select_option("errors")
    wrong = np.sum(~detector.store_.is_correct)
    expect(page.get_by_role("status")).to_contain_text(f"{wrong} box")


def test_a_regression_is_captioned_by_its_value():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1)), torch.randn(60, 4)
    y = model(x).detach()[:, 0]
    caption = f"3: {y[3]:.4g} "
    y[3] += 0.2
    run = pcx.PCX(model, task=pcx.Regression(tolerance=0.1), progress=False).fit(x, y)
    (shown,) = run.show([3]).sections[0][1]
    assert shown.caption.startswith(caption) and shown.caption.endswith("too far off")
