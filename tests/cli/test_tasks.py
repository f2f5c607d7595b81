"""The command line for tasks other than classification."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import pcx
from pcx import demo
from pcx.cli import options
from pcx.cli.classes import parse_class_names
from pcx.cli.tasks import parse_task
from pcx.errors import PCXError

GREY = "--size", 48, "--mean", 0, "--std", 1
BUILD = """
from pcx import demo
from torch import nn

def detection():
    return demo.train_on_scenes("detection", demo.scenes("train", 200), steps=120)

def flat(outputs=3):
    import torch
    torch.manual_seed(0)
    pooled = nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(nn.Conv2d(1, 8, 3, 2), nn.ReLU(), *pooled, nn.Linear(8, outputs)).eval()

def one():
    return flat(1)
"""


@pytest.fixture
def scenes(tmp_path):
    """Images of twice the model's width, with YOLO's text files in no standard place."""
    data = demo.scenes("test", 40)
    for folder in ("photos", "boxes"):
        (tmp_path / folder).mkdir()
    for k, (image, found) in enumerate(zip(data.images, data.boxes, strict=True)):
        pixels = (255 * image[0]).byte().numpy().repeat(2, axis=1)
        Image.fromarray(pixels).save(tmp_path / f"photos/{k:02}.png")
        low, high = (found["boxes"].reshape(-1, 4) / 48).split(2, dim=1)
        rows = torch.column_stack([found["labels"], (low + high) / 2, high - low])
        np.savetxt(tmp_path / f"boxes/{k:02}.txt", rows.numpy(), "%g")
    (tmp_path / "net.py").write_text(BUILD)
    return data


def test_a_detector_needs_its_task_options_only_once(command, scenes, monkeypatch):
    detector = options._load("net.py:detection", None)
    monkeypatch.setattr(options, "_load", lambda *_: detector)  # it is trained once
    model = "--model", "net.py:detection"
    fit = "fit", *model, "--data", "photos", *GREY, "--annotations", "boxes", "--threshold", 0.4
    assert "confirmed by the" in command(*fit)
    run = pcx.PCX.load("run.h5")
    assert run.task.threshold == 0.4 and (run.store_.labels >= 0).mean() > 0.5
    assert "Context share: factor 0" in command("factors", "run.h5")

    for _ in range(2):  # the second time, the table must be known as pcx's own
        said = command("predict", "run.h5", "photos", *model, "--out", "p.csv")
    table = pd.read_csv("p.csv")
    assert "x2" in said and len(table) == len(run.store_)
    assert table["x1"].min() < 12 and table["x2"].max() > 84  # nothing was cropped away
    second = table[table["target"] == 1].iloc[0]
    said = command("explain", "run.h5", second["file"], "--target", 1, *model)
    assert f"box for {second['class_name']} ({second['confidence']:.0%} sure)" in said

    Image.new("L", (48, 48), 25).save("empty.png")
    assert "finds nothing" in command("predict", "run.h5", "empty.png", *model, "--out", "p.csv")
    assert pd.read_csv("p.csv").empty

    for file in (f"photos/{second['index']:02}.png", f"boxes/{second['index']:02}.txt"):
        shutil.copy(file, Path(file).with_stem("new"))
    update = "update", "run.h5", "--data", "photos", *model
    assert "--annotations" in command(*update, fails=True)
    assert "41 samples" in command(*update, "--annotations", "boxes")
    for _ in range(2):
        command("audit", "run.h5", "--out", "a.csv")


def test_label_lists_of_flags_and_of_numbers(command, scenes):
    files = pd.Index([f"photos/{k:02}.png" for k in range(40)], name="file")
    flags = options._load("net.py:flat", None)(scenes.images).sigmoid() > 0.3
    pd.DataFrame(flags.int(), files, ["a", "b", "c"]).to_csv("flags.csv")
    command("fit", "--model", "net.py:flat", "--data", "flags.csv", *GREY, "--threshold", 0.3)
    run = pcx.PCX.load("run.h5")
    assert (run.task_, run.task.threshold, run.class_names_) == ("multilabel", 0.3, ["a", "b", "c"])

    ink = options._load("net.py:one", None)(scenes.images).detach()[:, 0]
    pd.DataFrame({"ink": ink}, files).to_csv("ink.csv")
    model = "--model", "net.py:one"
    fit = "fit", *model, "--data", "ink.csv", *GREY, "--out", "ink.h5", "--tolerance"
    assert "regression" in command(*fit, 5)
    assert "task" in command(*fit, 6, fails=True)  # it must not resume with another
    assert "value" in command("predict", "ink.h5", "photos/00.png", *model)


@pytest.mark.parametrize(
    ("name", "given", "message"),
    [
        ("detection", {"clusters": "3"}, "--clusters is for embedding, not for detection"),
        ("auto", {"reference": "1", "threshold": 0.5}, "--threshold is for .* not for regression"),
        ("auto", {"threshold": 0.5}, "not for segmentation"),
        ("auto", {"tolerance": "wide"}, "--tolerance takes a number"),
        ("boxes", {}, "--task takes one of"),
    ],
)
def test_options_that_the_task_lacks_are_refused_by_name(name, given, message):
    with pytest.raises(PCXError, match=message):
        parse_task(name, lambda: "maps", **given)


def test_class_names_are_a_list_or_a_file():
    assert parse_class_names("golf ball, St. Bernard") == ["golf ball", "St. Bernard"]
    with pytest.raises(PCXError, match=r"no names\.txt"):
        parse_class_names("names.txt")


@pytest.mark.parametrize(
    ("own", "shape"),
    [
        (pcx.Preprocessing((800, 1200), crop_mode="whole"), (48, 96)),
        (pcx.Preprocessing(crop_mode="own"), (64, 128)),
        (pcx.Preprocessing(512, (512, 512)), (64, 64)),
    ],
)
def test_size_adds_no_crop(monkeypatch, own, shape):
    model = torch.nn.Identity()
    model.preprocessing = own
    monkeypatch.setattr(options, "_load", lambda *_: model)
    resized = options.open_model("", None, 64, None, None).preprocessing
    assert resized.crop.shape((400, 200)) == shape
    assert resized.crop.window((400, 200)).tolist() == [0, 0, 400, 200]
