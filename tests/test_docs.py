"""Runs the manual's samples, with Fashion-MNIST and a small ResNet in place of photos and a hub."""

import copy
import importlib.util
import re
import shlex
import shutil
import warnings
from pathlib import Path

import pandas as pd
import pytest
import timm
import torch
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

import pcx
from pcx import demo
from pcx.cli.main import app
from pcx.concepts.names import naming
from pcx.model import loading
from tests.stand_ins import ColourEncoder, reviews, sentiment_model

ROOT = Path(__file__).parents[1]
BLOCKS = re.compile(r"^```(python|sh)\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    p
    for p in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if BLOCKS.search(p.read_text("utf-8"))
]
NAMES = sorted(demo.CLASS_NAMES)


def in_colour(data, count):
    order = torch.tensor([NAMES.index(name) for name in demo.CLASS_NAMES])
    return data[0][:count].expand(-1, 3, -1, -1), order[data[1][:count]]


@pytest.fixture(scope="module")
def prepared(tmp_path_factory, train, test):
    torch.manual_seed(0)
    train, test, folder = (
        in_colour(train, 300),
        in_colour(test, 60),
        tmp_path_factory.mktemp("docs"),
    )
    net = timm.create_model("test_resnet", num_classes=10, output_stride=8)
    optimiser = torch.optim.Adam(net.parameters(), 3e-3)
    for rows in torch.randint(300, (120, 32)):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(net(train[0][rows]), train[1][rows]).backward()
        optimiser.step()
    net.eval().preprocessing = pcx.Preprocessing(28, mean=(0.0,) * 3, std=(1.0,) * 3)
    net.hub_name, net.class_names = "timm/resnet18.tv_in1k", NAMES
    digits, noise = demo.foreign_images(30).expand(-1, 3, -1, -1), torch.rand(30, 3, 28, 28)
    files = {
        f"{name}/{i}.png": x
        for name, set_ in (("digits", digits), ("textures", noise))
        for i, x in enumerate(set_)
    }
    for name, (images, labels) in (("train", train), ("test", test)):
        files |= {
            f"{name}/{NAMES[y]}/{name}{i}.png": x
            for i, (x, y) in enumerate(zip(images, labels, strict=True))
        }
    files |= {f"masks/test{i}.png": (x > 0).float() for i, x in enumerate(test[0])}
    for name, x in (files | {"photo.png": test[0][0], "new/a.png": test[0][1]}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((x[0] * 255).round().byte().numpy()).save(folder / name)
    rows = (f"{name},{name.split('/')[1]}" for name in files if name.startswith("train"))
    (folder / "labels.csv").write_text("\n".join(["file,label", *rows]))
    (folder / "net.py").write_text("from pcx.demo import SmallCNN as build\n")
    own = demo.train(train[0][:, :1], train[1], epochs=20, progress=False)
    torch.save(own.state_dict(), folder / "weights.pt")
    shutil.copytree(ROOT / "examples/configs", folder / "examples/configs")
    known = {"model": net, "train": train, "test": test, "digits": digits, "textures": noise}
    known |= {
        "images": test[0][:8],
        "image": test[0][0],
        "x": test[0][:1],
        "mask": test[0][0, 0] > 0,
    }
    known["texts"], known["labels"] = reviews()
    pd.DataFrame({"text": known["texts"], "label": known["labels"]}).to_csv(folder / "reviews.csv")
    return folder, known | {"train_loader": DataLoader(TensorDataset(*train), 32, shuffle=True)}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_samples_run(page, prepared, tmp_path, monkeypatch):
    folder, known = prepared

    def from_hub(name, *_):
        model = sentiment_model() if "bert" in name else copy.deepcopy(known["model"])
        model.hub_name = name
        return model

    monkeypatch.setattr(loading, "_from_hub", from_hub)
    monkeypatch.setattr(naming, "load_encoder", lambda *_: ColourEncoder())
    monkeypatch.chdir(shutil.copytree(folder, tmp_path / "page"))
    names = known | {"pcx": pcx, "PCX": pcx.PCX, "torch": torch}
    names["run"] = pcx.PCX(known["model"]).fit("train")
    if "--out run.h5" not in page.read_text("utf-8"):
        names["run"].save("run.h5")
    ran = 0
    for language, code in BLOCKS.findall(page.read_text("utf-8")):
        if "from crp" in code and importlib.util.find_spec("crp") is None:
            continue  # `.ci/run` runs this page again, with zennit-crp
        with warnings.catch_warnings(action="ignore"):
            if language == "python":
                exec(compile(code, page.name, "exec"), names)
            else:
                for line in code.replace("\\\n", " ").splitlines():
                    program, *words = shlex.split(line, comments=True)
                    assert program == "pcx"
                    assert not app([*words], standalone_mode=False), line
        ran += 1
    assert ran
