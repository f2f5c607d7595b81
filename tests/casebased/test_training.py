import copy
import json
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import load_file
from torch.utils.data import DataLoader, TensorDataset

from pcx import PCXError, demo
from pcx.casebased import ProtoPNet, load_checkpoint
from pcx.casebased.files.config import train_from_config
from pcx.casebased.training import feed, folder
from tests.casebased.conftest import KINDS

pytestmark = pytest.mark.filterwarnings("ignore:All prototypes")


class Noisy(TensorDataset):
    """Draws from all three generators."""

    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        noise = random.random() + np.random.rand() + torch.rand(())  # noqa: NPY002
        return x + 0.02 * noise, y


def same_weights(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)


@pytest.mark.parametrize("noisy", [False, True])
def test_a_run_that_stops_after_every_step_equals_an_unbroken_one(
    untrained, kind, few, noisy, tmp_path, monkeypatch
):
    small = few[0][:60], few[1][:60]
    recipe = KINDS[kind][1] | {"batch_size": 20, "passes": 1, "augment": "mirror"}
    recipe |= {"warm_up_epochs": 2, "prune_below": 0.1} if kind == "ProtoTree" else {}
    data = {"data": DataLoader(Noisy(*small)), "plain": small} if noisy else {"data": small}
    whole = untrained(kind).fit(**data, **recipe)
    note = folder.RunFolder.note

    def note_and_stop(self, history, optimiser):
        self._next_save = 0
        note(self, history, optimiser)
        if history and len(history) < len(whole.history_):
            raise KeyboardInterrupt

    monkeypatch.setattr(folder.RunFolder, "note", note_and_stop)
    for _ in range(len(whole.history_) - 1):
        with pytest.raises(KeyboardInterrupt):
            untrained(kind).fit(**data, out=tmp_path, **recipe)
    resumed = untrained(kind).fit(**data, out=tmp_path, **recipe)
    assert same_weights(resumed.state_dict(), whole.state_dict())
    with pytest.raises(PCXError, match=r"other random_state.*overwrite"):
        untrained(kind).fit(**data, out=tmp_path, **recipe, random_state=1)


def test_the_cache_changes_nothing(untrained, few, monkeypatch):
    recipe = {"warm_up_epochs": 1, "joint_epochs": 0, "head_epochs": 1, "passes": 1}
    cached = untrained("ProtoPNet").fit(few, **recipe, augment="mirror")
    monkeypatch.setattr(feed, "CACHE_BYTES", 0)
    direct = untrained("ProtoPNet").fit(few, **recipe, augment="mirror")
    torch.testing.assert_close(cached.state_dict(), direct.state_dict(), atol=1e-3, rtol=0)


def test_fit_leaves_the_callers_backbone_and_generators_alone(untrained, model, few):
    net, weights = untrained("ProtoPNet"), {k: v.clone() for k, v in model.state_dict().items()}
    state = torch.get_rng_state()
    with torch.no_grad():
        net.fit(few, warm_up_epochs=0, joint_epochs=1, head_epochs=0, passes=1)
    assert same_weights(model.state_dict(), weights)
    assert torch.equal(state, torch.get_rng_state())


def test_bad_data_and_settings_are_named(untrained, few):
    net = untrained("ProtoPNet")
    for data, options, message in [
        (Noisy(*few), {}, "plain="),
        ((few[0], few[1] + 1), {}, "label 10.*n_classes=10"),
        (few[0], {}, "needs a label"),
        (few, {"joint_epoch": 3}, "Did you mean joint_epochs"),
        (few, {"rate": -1}, "rate: .* greater than or equal to 0"),
    ]:
        with pytest.raises(PCXError, match=message):
            net.fit(data, **options)


@pytest.fixture
def config(folder, tmp_path):
    return {
        "model": {"type": "ProtoPNet", "prototypes_per_class": 2},
        "backbone": {"network": "timm/test_resnet", "layer": "layer2", "pretrained": False},
        "data": {"path": folder.name, "size": 32},
        "training": {"warm_up_epochs": 1, "joint_epochs": 4, "passes": 1, "augment": "crop"},
    }


@pytest.mark.parametrize(
    ("section", "change", "message"),
    [
        ("model", {"depth": 3}, "model.depth is not a setting"),
        ("model", {"type": "os.system"}, "model.type must be one of"),
        ("model", {"add_on": [{"type": "Module"}]}, "type must be one of"),
        ("training", {"rate": "fast"}, "training.rate: .*number"),
        ("backbone", {"network": "net.py:build"}, "timm/NAME or a torchvision name"),
        ("backbone", {"layer": "layer9"}, "Cannot cut.*layer9"),
        ("data", {"path": "gone"}, "no folder .*gone"),
    ],
)
def test_config_errors_name_the_key(config, tmp_path, section, change, message):
    config[section] |= change
    (tmp_path / "c.yaml").write_text(yaml.dump(config))
    with pytest.raises(PCXError, match=message):
        train_from_config(tmp_path / "c.yaml", tmp_path / "out", None, "cpu", False)


def test_a_config_cannot_run_code(tmp_path):
    (tmp_path / "c.yaml").write_text(f"model: !!python/object/apply:os.mkdir ['{tmp_path}/x']")
    with pytest.raises(PCXError, match="plain YAML"):
        train_from_config(tmp_path / "c.yaml", tmp_path / "out", None, "cpu", False)
    assert not (tmp_path / "x").exists()


def test_killed_command_resumes_to_the_same_weights(config, tmp_path):
    (tmp_path / "c.yaml").write_text(yaml.dump(config))
    train_from_config(tmp_path / "c.yaml", tmp_path / "whole", None, "cpu", False)
    words = [sys.executable, "-m", "pcx", "train", "c.yaml", "--device", "cpu"]
    progress = tmp_path / "runs/c/progress.safetensors"
    with subprocess.Popen(words, cwd=tmp_path) as process:
        while process.poll() is None and not (
            progress.exists() and b"joint" in progress.read_bytes()
        ):
            time.sleep(0.02)
        process.kill()
    assert not (tmp_path / "runs/c/model.safetensors").exists()
    train_from_config(tmp_path / "c.yaml", progress.parent, None, "cpu", False)
    weights = [load_file(tmp_path / name / "model.safetensors") for name in ("whole", "runs/c")]
    assert same_weights(*weights)
    record = json.loads((tmp_path / "runs/c/run.json").read_text())
    assert (record["versions"]["torch"], record["settings"]["random_state"]) == (
        torch.__version__.split("+")[0],
        0,
    )
    assert yaml.safe_load((tmp_path / "runs/c/config.yaml").read_text()) == config
    assert load_checkpoint(tmp_path / "runs/c").class_names[1] == "1_trouser"


@pytest.mark.parametrize("path", sorted(Path(__file__).parents[2].glob("examples/configs/*.yaml")))
def test_example_configs_are_valid(path, tmp_path):
    with pytest.raises(PCXError, match="There is no folder"):  # the last thing to be checked
        train_from_config(path, tmp_path, tmp_path / "none", "cpu", False)


def test_a_run_folder_refuses_another_backbone(model, few, tmp_path):
    recipe = {"warm_up_epochs": 0, "joint_epochs": 0, "head_epochs": 0, "out": tmp_path}
    ProtoPNet(model, 10).fit(few, **recipe).fit(few, **recipe)
    with pytest.raises(PCXError, match="other first weights"):
        ProtoPNet(demo.SmallCNN(), 10).fit(few, **recipe)


def test_a_missing_class_folder_is_refused(trained, folder):
    model = copy.deepcopy(trained("ProtoPNet"))
    model.class_names = sorted(path.name for path in folder.iterdir())
    shutil.rmtree(folder / model.class_names[0])
    with pytest.raises(PCXError, match="'1_trouser' has the label 0 in this data, but had 1"):
        model.find_sources(folder)


def test_predict_follows_a_fused_optimiser(trained, few):
    model, x = copy.deepcopy(trained("ProtoPNet")), few[0][:8] + 0.1
    model.predict(x)
    model(x).sum().backward()
    torch.optim.Adam(model.parameters(), 0.01, fused=True).step()
    np.testing.assert_allclose(model.predict(x).class_scores, model(x).detach(), atol=1e-3)
