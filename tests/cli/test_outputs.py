"""No command destroys another file, and each refuses before the work."""

from pathlib import Path

import pytest
import torch
from matplotlib.figure import Figure

from pcx import PCX, demo
from pcx.cli import options
from pcx.demo import fashion

MISSING = "--model missing.py:build"  # a command that got as far as its model would say so
SETS = f"{MISSING} --train . --test ."
CONFIG = """
model: {type: protopnet, prototypes_per_class: 1}
backbone: {network: timm/test_resnet, layer: layer1, pretrained: false}
data: {path: images, size: 16, samples: 100}
training: {batch_size: 50, passes: 1, warm_up_epochs: 0, joint_epochs: 1, head_epochs: 1}
"""


@pytest.mark.parametrize(
    ("words", "name"),
    [
        (f"fit {MISSING} --data . --overwrite --out weights.pt", "weights.pt"),
        ("update run.h5 --data . --out weights.pt", "weights.pt"),
        ("predict run.h5 . --out weights.pt", "weights.pt"),
        ("audit run.h5 --out labels.csv", "labels.csv"),
        ("explain run.h5 net.yaml --out photo.png", "photo.png"),
        ("report run.h5 --out site", "site/index.html"),
        ("report run.h5", "report_classes/3.js"),
        (f"ood {SETS} --ood . --out README.md", "README.md"),
        (f"ood {SETS} --ood . --plots p", "p/a-roc-b.png"),
        (f"evaluate {SETS} --out paper.tex", "paper.tex"),
        (f"evaluate {SETS} --method pcx --details d", "d/samples.csv"),
        ("demo --out .", "weights.pt"),
        ("demo --out .", "run.h5"),
        ("demo --out .", "prototypes.png"),
    ],
)
def test_a_foreign_file_is_refused_first(words, name, command):
    Path("net.yaml").touch()
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("file,label\n")
    assert f"{name} exists" in command(*words.split(), fails=True)
    assert Path(name).read_text() == "file,label\n"


def test_tables_replace_only_their_kind_and_no_input(command, own_model, folder):
    command("fit", *own_model, "--data", folder, "--n-prototypes", 1)
    for _ in range(2):
        command("audit", "run.h5", "--out", "samples.csv")
        command("predict", "run.h5", folder / "8_bag", *own_model, "--out", "results.csv")
    assert "exists" in command("audit", "run.h5", "--out", "results.csv", fails=True)
    assert "exists" in command("predict", "run.h5", folder, "--out", "samples.csv", fails=True)
    Path("list.csv").hardlink_to("results.csv")
    assert "input" in command("predict", "run.h5", "list.csv", "--out", "results.csv", fails=True)
    assert not list(Path().glob(".*"))


@pytest.mark.filterwarnings("ignore:All prototypes")
def test_train_keeps_foreign_files_and_the_config_that_it_used(command, folder):
    Path("net.yaml").write_text(CONFIG)
    Path("out").mkdir()
    train = "train", "net.yaml", "--out", "out"
    for name in ("config.yaml", "history.csv", "run.json", "model.safetensors"):
        Path("out", name).write_text("mine")
        assert f"{name} exists" in command(*train, "--overwrite", fails=True)
        assert [file.read_text() for file in Path("out").iterdir()] == ["mine"]
        Path("out", name).unlink()
    command(*train)
    command(*train)
    Path("net.yaml").write_text(other := CONFIG.replace("50", "25"))
    assert "batch_size" in command(*train, fails=True)
    assert Path("out/config.yaml").read_text() == CONFIG
    command(*train, "--overwrite")
    assert Path("out/config.yaml").read_text() == other
    assert not list(Path("out").glob(".*"))


def test_the_demo_replaces_its_own_files_also_unsigned_ones(command, model, train, monkeypatch):
    monkeypatch.setattr(fashion, "load", lambda split: (train[0][:200], train[1][:200]))
    monkeypatch.setattr(fashion, "train", lambda *_: model)
    monkeypatch.setattr(PCX, "report", lambda _, path: path)
    (out := Path("pcx-demo")).mkdir()
    torch.save(model.state_dict(), out / "weights.pt")  # the folder as version 0.2.0 left it
    PCX(model).fit(fashion.load("train")).save(out / "run.h5")
    for name in ("explanation.png", "prototypes.png"):
        Figure((1, 1)).savefig(out / name)
    (out / "report.html").write_text('<meta name="generator" content="pcx report, format 1">')
    command("demo")
    command("demo")
    demo.SmallCNN().load_state_dict(torch.load(out / "weights.pt", weights_only=True))
    torch.save(model.state_dict(), out / "weights.pt")
    assert "weights.pt exists" in command("demo", fails=True)


@pytest.mark.parametrize(("is_available", "expected"), [(True, "cuda"), (False, "cpu")])
def test_an_accelerator_is_picked_only_if_it_is_there(is_available, expected, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: is_available)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    assert options.pick_device(None) == expected
