import re
import shutil
import subprocess
import sys

import h5py
import numpy as np
import pandas as pd
import pytest
import timm
import torch
from PIL import Image
from torchvision.utils import save_image

import pcx
from pcx import demo
from pcx.cli.classes import parse_classes
from pcx.errors import DataError, ModelError


def test_fit_and_predict_equal_python(command, own_model, folder, model, tmp_path):
    for _ in range(2):  # the second time reuses the vectors
        assert "200 samples" in command("fit", *own_model, "--data", folder)
    shutil.copy(next(folder.rglob("*.png")), tmp_path / "=cmd.png")
    output = command("predict", "run.h5", folder, "=cmd.png", *own_model, "--out", "r.csv")
    assert "of 201 predictions" in output
    table, expected = pd.read_csv("r.csv"), pcx.PCX(model).fit(folder).predict(folder)
    np.testing.assert_allclose(table["outlier_score"][:200], expected.outlier_score, atol=1e-3)
    assert table["file"].iloc[-1] == "'=cmd.png"
    assert "--overwrite" in command(
        "fit", *own_model, "--data", folder, "--layer", "features.2", fails=True
    )
    assert "overwrite the input" in command(
        "predict", "run.h5", folder, "--out", "run.h5", fails=True
    )


def test_a_run_file_never_causes_an_import(command, own_model, folder, tmp_path):
    command("fit", *own_model, "--data", folder, "--n-prototypes", 1)
    (tmp_path / "trap.py").write_text("open('sprung', 'w')\n")
    with h5py.File("run.h5", "a") as file:
        file["run/settings"].attrs["model_name"] = '"trap.py:build"'
    assert "--model" in command("predict", "run.h5", folder, fails=True)
    assert not (tmp_path / "sprung").exists()


def test_a_hub_name_is_remembered(command, folder):
    torch.save(timm.create_model("resnet10t", num_classes=4).state_dict(), "w.pt")
    command("fit", "--model", "timm/resnet10t", "--weights", "w.pt", "--data", folder,
            "--size", 32, "--unlabelled", "--n-prototypes", 1)  # fmt: skip
    assert "of 200 predictions" in command("predict", "run.h5", folder, "--weights", "w.pt")


def test_folders_must_match_the_outputs(command, own_model, folder):
    for name in [p for p in folder.iterdir() if p.name[0] not in "18"]:
        shutil.rmtree(name)
    assert "--classes" in command("fit", *own_model, "--data", folder, fails=True)
    assert "2 of 2 classes" in command("fit", *own_model, "--data", folder, "--classes", "1,8")


def test_layers(command, own_model):
    lines = command("layers", *own_model).splitlines()
    assert [line.split()[:4] for line in lines if "default" in line] == [
        ["features", "Sequential", "96x7x7", "96"]
    ]
    assert "timm/NAME" in command("layers", "--model", "resnet19", fails=True)


def test_pickled_objects_are_not_loaded(own_model, model, tmp_path):
    torch.save(model, tmp_path / "whole.pt")
    with pytest.raises(ModelError, match="state_dict"):
        pcx.load_model(f"{tmp_path}/net.py:build", tmp_path / "whole.pt")


@pytest.mark.parametrize(
    "text",
    [
        "cat,3\ndog,1\n",
        "\ufeffFolder;Output\r\nDOG; 1\r\n;\r\ncat;3,0\r\n",
        "My classes\n\nid\tfolder\toutput\n0\tcat\t3\n1\tdog\t1.0\n2\tbird\t7\n",
        '1,"dog"\n3,"cat"',
    ],
)
def test_class_files_as_people_save_them(text, tmp_path):
    (tmp_path / "c.csv").write_text(text, newline="")
    assert parse_classes(str(tmp_path / "c.csv"), ["cat", "dog"]).classes == [3, 1]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("cat,3", "dog"),
        ("cat,3,4\ndog,1,2", "2 columns"),
        ("cat,3\ndog,x", "line 2"),
        ("cat,3\ndog,1\ncat,4", "lines 1 and 3"),
    ],
)
def test_unclear_class_files_name_the_cause(text, cause, tmp_path):
    (tmp_path / "c.csv").write_text(text)
    with pytest.raises(DataError, match=cause):
        parse_classes(str(tmp_path / "c.csv"), ["cat", "dog"])


def test_help_does_not_import_torch():
    script = "import sys, pcx.cli.main; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_demo_names_the_watermark_first_and_removes_it(command, tmp_path):
    said = command("demo")
    assert re.search(
        r"\n1\. \[shortcut\] (9\d|10\d) of 500 samples of shirt .* a mark that moves", said
    )
    before, after = map(float, re.findall(r"([\d.]+)% are right with it", said))
    assert before < 65 and after > 80
    assert "a mark that moves" in (tmp_path / "pcx-demo" / "report.html").read_text()


def test_revise_writes_weights_that_ignore_the_shortcut(command, tmp_path, train):
    images, labels = train[0][:700], train[1][:700]
    images = demo.watermarked(images, labels, share=0.5)[0]
    for i, (image, label) in enumerate(zip(images, labels, strict=True)):
        (tmp_path / f"data/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray((image[0] * 255).round().byte().numpy()).save(f"data/{label}/{i}.png")
    (tmp_path / "net.py").write_text("from pcx.demo import SmallCNN as build\n")
    torch.save(demo.train(images, labels, epochs=8, progress=False).state_dict(), "w.pt")
    own = "--model", "net.py:build", "--weights", "w.pt"
    command("fit", *own, "--data", "data", "--n-prototypes", 1)
    assert re.match(r"1\. \[shortcut\].* Adding it turns", command("audit", "run.h5"))
    assert "no number 99" in command("revise", "run.h5", *own, "--finding", 99, fails=True)
    assert "input" in command("revise", "run.h5", *own, "--out", "w.pt", fails=True)
    assert "Corrected by" in command("revise", "run.h5", *own)
    stamped = demo.stamp(train[0][700:][train[1][700:] != demo.fashion.SHIRT])
    before, after = (
        (pcx.load_model("net.py:build", file)(stamped).argmax(1) == 6).float().mean()
        for file in ("w.pt", "corrected.safetensors")
    )
    assert before > 0.4 and after < 0.12


def test_marks_audit_and_report(command, own_model, folder, tmp_path):
    fit = "fit", *own_model, "--data", folder, "--n-prototypes"
    command(*fit, 1)
    command(
        "mark", "run.h5", "--label", "8_bag", "--prototype", 0, "--mark", "spurious", "--name", "=x"
    )
    assert "valid" in command(
        "mark", "run.h5", "--label", 8, "--prototype", 0, "--mark", "no", fails=True
    )
    assert "--overwrite" in command(*fit, 2, fails=True)
    command(*fit, 1)
    assert "marked spurious" in command("predict", "run.h5", folder / "8_bag", *own_model)
    command("audit", "run.h5", "--out", "samples.csv")
    table = pd.read_csv("samples.csv")
    assert set(table[table["predicted"] == "8_bag"]["prototype_name"]) == {"'=x"}
    command("report", "run.h5")
    assert "prototype 0 (=x, spurious)" in (tmp_path / "report.html").read_text()


def test_explain(command, own_model, folder, tmp_path):
    command("fit", *own_model, "--data", folder, "--n-prototypes", 1)
    image = next((folder / "1_trouser").iterdir())
    output = command("explain", "run.h5", image, *own_model, "--out", "figure.png")
    assert "The model predicts 1_trouser" in output
    assert (tmp_path / "figure.png").stat().st_size > 10_000


def test_ood_and_evaluate(command, own_model, folder, tmp_path):
    data = *own_model, "--train", folder, "--test", folder
    output = command(
        "ood",
        *data,
        "--ood",
        f"bags={folder / '8_bag'}",
        "--detector",
        "KNN",
        "--out",
        "t.csv",
        "--plots",
        "p",
    )
    assert "PCX-GMM" in output
    assert pd.read_csv("t.csv").shape == (20, 21)
    assert len(list((tmp_path / "p").iterdir())) == 11
    assert "no such folder" in command("ood", *data, "--ood", "nowhere", fails=True)
    command("evaluate", *data, "--composite", "epsilon", "--test-samples", 8, "--out", "t.md")
    assert "faithfulness" in (tmp_path / "t.md").read_text()


@pytest.mark.filterwarnings("ignore:All prototypes")
def test_train_then_explain_report_and_fit(command, folder, tmp_path):
    (tmp_path / "net.yaml").write_text(
        "model: {type: protopnet, prototypes_per_class: 2}\n"
        "backbone: {network: timm/test_resnet, layer: layer2, pretrained: false}\n"
        "data: {path: images, size: 32}\n"
        "training: {warm_up_epochs: 0, joint_epochs: 3, backbone_rate: 1e-2, batch_size: 20}\n"
    )
    image = next(folder.rglob("*.png"))
    assert "10 classes" in command("train", "net.yaml")
    words = "--localisation", "prp", "--view", "heatmap", "--out", "why.png"
    assert "points" in command("explain", "runs/net", image, *words)
    command("report", "runs/net")
    assert "Prototype 0" in (tmp_path / "report.html").read_text()
    assert "PCX at scores" in command(
        "fit", "--model", "runs/net", "--data", folder, "--unlabelled"
    )
    assert "factor" in command("explain", "run.h5", image, "--model", "runs/net")


def test_evaluate_explanations(command, own_model, folder, tmp_path):
    for file in folder.rglob("*.png"):
        (mask := tmp_path / "masks" / "cloth" / file.name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, mask)
    text = command(
        "evaluate", *own_model, "--train", folder, "--test", folder, "--annotations", "masks",
        "--method", "pcx", "--method", "VEBI", "--method", "grad-cam", "--test-samples", 4,
        "--out", "table.csv", "--details", "more",
    )  # fmt: skip
    assert "misalignment does not apply to grad-cam" in text
    assert pd.read_csv("table.csv")["method"].tolist() == ["pcx", "VEBI", "grad-cam"]
    assert len(pd.read_csv("more/samples.csv")) == 12
    assert len(list((tmp_path / "more").glob("*.png"))) == 4
    assert "--model" in command("evaluate", "--test", folder, "--method", "pcx", fails=True)


def test_update_and_a_held_out_calibration(command, own_model, folder, test, tmp_path):
    moved = sorted(folder.rglob("*.png"))[0]
    moved.rename(tmp_path / "aside.png")
    calibrating = "fit", *own_model, "--data", folder, "--calibration"
    assert "training samples" in command(*calibrating, folder, fails=True)
    (tmp_path / "new").mkdir()
    for index, image in enumerate(test[0][:40]):
        save_image(image, tmp_path / "new" / f"{index}.png")
    command(*calibrating, "new")
    command("fit", *own_model, "--data", folder)
    assert pcx.PCX.load("run.h5").calibration_ == "held-out"
    other = "--n-prototypes", 3
    assert "held-out" in command("fit", *own_model, "--data", folder, *other, fails=True)
    (tmp_path / "aside.png").rename(moved)
    words = "update", "run.h5", *own_model, "--data", folder
    assert "held-out" in command(*words, fails=True)
    assert "200 samples" in command(*words, "--out", "new.h5")
    assert not list(tmp_path.glob("*.vectors"))
