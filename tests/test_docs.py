"""Runs the manual's samples, with Fashion-MNIST and a small ResNet in place of photos and a hub.

Each page starts with no variables, in a folder with the files that the manual tells its reader to
have. To save time, the demo's data is cut down, and its network is trained once for all pages.
"""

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
import yaml
from PIL import Image

import pcx
from pcx import demo
from pcx.cli.main import app
from pcx.concepts.names import naming
from pcx.model import loading
from pcx.model.settling import centres
from tests.stand_ins import ColourEncoder, reviews, sentiment_model

ROOT = Path(__file__).parents[1]
BLOCKS = re.compile(r"^```(python|sh)\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    p
    for p in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if BLOCKS.search(p.read_text("utf-8"))
]
HUB_NAME = "timm/resnet18.tv_in1k"
NAMES = ["bag", "coat", "shirt", "sneaker"]


def of_classes(data, names, each):
    """The first images of some classes, in colour, labelled by their position in `names`."""
    images, labels = data
    chosen = [images[labels == demo.CLASS_NAMES.index(name)][:each] for name in names]
    return torch.cat(chosen).expand(-1, 3, -1, -1), torch.arange(len(names)).repeat_interleave(each)


def write_image(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray((image[0] * 255).round().byte().numpy()).save(path)


def write_class_folders(folder, images, labels, names):
    for i, (image, label) in enumerate(zip(images, labels, strict=True)):
        write_image(folder / names[label] / f"{folder.name}{i}.png", image)


def write_short_config(folder):
    name = "examples/configs/fashion_protopnet.yaml"
    config = yaml.safe_load((ROOT / name).read_text("utf-8"))
    config["training"] |= {"joint_epochs": 1, "head_epochs": 1, "passes": 1}
    (folder / name).parent.mkdir(parents=True)
    (folder / name).write_text(yaml.safe_dump(config))


@pytest.fixture(scope="module")
def resnet(train):
    torch.manual_seed(0)
    images, labels = of_classes(train, NAMES, 25)
    net = timm.create_model("test_resnet", num_classes=len(NAMES), output_stride=16)
    optimiser = torch.optim.Adam(net.parameters(), 3e-3)
    for rows in torch.randint(len(images), (60, 32)):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(net(images[rows]), labels[rows]).backward()
        optimiser.step()
    net.eval().preprocessing = pcx.Preprocessing(28, mean=(0.0,) * 3, std=(1.0,) * 3)
    net.hub_name, net.class_names = HUB_NAME, NAMES
    return net


@pytest.fixture(scope="module")
def readers_files(tmp_path_factory, train, test, resnet):
    folder = tmp_path_factory.mktemp("docs")
    known, held_out = of_classes(train, NAMES, 25), of_classes(test, NAMES, 8)
    write_class_folders(folder / "train", *known, NAMES)
    write_class_folders(folder / "test", *held_out, NAMES)
    all_names = [f"{i}_{name}" for i, name in enumerate(demo.CLASS_NAMES)]
    write_class_folders(folder / "fashion", *of_classes(train, demo.CLASS_NAMES, 5), all_names)
    for i, image in enumerate(held_out[0]):
        write_image(folder / f"masks/test{i}.png", (image > 0).float())
    for i, digit in enumerate(demo.foreign_images(15)):
        write_image(folder / f"digits/{i}.png", digit)
        write_image(folder / f"textures/{i}.png", torch.rand(1, 28, 28))
    write_image(folder / "photo.png", held_out[0][0])
    write_image(folder / "new/a.png", held_out[0][1])

    files = [path.relative_to(folder) for path in sorted(folder.glob("train/*/*.png"))]
    listed = pd.DataFrame({"file": files, "label": [file.parent.name for file in files]})
    listed.to_csv(folder / "labels.csv", index=False)
    texts, labels = reviews()
    pd.DataFrame({"text": texts, "label": labels}).to_csv(folder / "reviews.csv", index=False)
    write_short_config(folder)

    (folder / "net.py").write_text(
        f"from pcx.demo import SmallCNN\n\ndef build():\n    net = SmallCNN({len(NAMES)})\n"
        f"    net.class_names = {NAMES}\n    return net\n"
    )
    own = demo.train(known[0][:, :1], known[1], epochs=15, progress=False)
    torch.save(own.state_dict(), folder / "weights.pt")
    pcx.PCX(resnet).fit(folder / "train").search_artifacts().save(folder / "run.h5")
    return folder


@pytest.fixture
def small_hub(monkeypatch, resnet):
    def from_hub(name, *_):
        model = sentiment_model() if "bert" in name else copy.deepcopy(resnet)
        if "dinov2" in name or "clip" in name:
            model.reset_classifier(0)
            del model.class_names
        if "clip" in name:
            model.text_tower = ("open_clip", name)
        model.hub_name = name
        return model

    def text_centres(_, names):
        rows = [NAMES.index(name) for name in names]
        return resnet.fc.weight.detach()[rows], torch.zeros(len(rows))

    monkeypatch.setattr(loading, "_from_hub", from_hub)
    monkeypatch.setattr(centres, "text_centres", text_centres)
    monkeypatch.setattr(naming, "load_encoder", lambda *_: ColourEncoder())


@pytest.fixture(scope="module")
def trained_networks():
    return {}


@pytest.fixture
def small_demo(monkeypatch, page, trained_networks):
    has_shortcut = "watermarked(" in page.read_text("utf-8")  # the audit needs samples to find it
    sizes = {"train": 600 if has_shortcut else 300, "test": 100}
    load, train = demo.load, demo.train

    def load_less(split):
        return tuple(part[: sizes[split]] for part in load(split))

    def train_once(images, labels):
        key = images.numpy().tobytes(), labels.numpy().tobytes()
        if key not in trained_networks:
            trained_networks[key] = train(images, labels, epochs=10, progress=False)
        return copy.deepcopy(trained_networks[key])

    monkeypatch.setattr(demo, "load", load_less)
    monkeypatch.setattr(demo, "train", train_once)


@pytest.mark.usefixtures("small_hub", "small_demo")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_samples_run(page, readers_files, tmp_path, monkeypatch):
    text = page.read_text("utf-8")
    monkeypatch.chdir(shutil.copytree(readers_files, tmp_path / "page"))
    if re.search(r"^pcx .* --save run\.h5", text, re.MULTILINE):
        Path("run.h5").unlink()  # this page makes it
    names = {}
    ran = 0
    for language, code in BLOCKS.findall(text):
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
    if page.stem == "tutorial":
        assert (names["finding"]["kind"], names["finding"]["class_name"]) == ("shortcut", "shirt")
