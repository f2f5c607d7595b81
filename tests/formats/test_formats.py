"""Files of each released format version, which later releases must open. Never rewrite them."""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from pcx import PCX, PCXError, RelevanceStore, revise
from pcx.casebased import load_checkpoint

HERE = Path(__file__).parent
EXPECTED = dict(np.load(HERE / "expected.npz"))
X = torch.from_numpy(EXPECTED["x"])


@pytest.fixture
def network():
    layers = nn.Conv2d(1, 6, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 2)
    (model := nn.Sequential(*layers)).load_state_dict(load_file(HERE / "network.safetensors"))
    return model


def test_store_of_version_1(network):
    store = RelevanceStore.open(HERE / "store-v1.h5")
    np.testing.assert_array_equal(store.vectors(), EXPECTED["vectors"])
    assert PCX(network).fit(store).predict(X).label.tolist() == [0, 1] * 20


def test_run_of_version_1(network):
    run = PCX.load(HERE / "run-v1.h5", network)
    result = run.predict(X)
    np.testing.assert_allclose(result.outlier_score, EXPECTED["outlier_score"], atol=1e-2)
    assert set(result.prototype_name[result.mark == "spurious"]) == {"bright"}


@pytest.mark.parametrize("kind", ["protopnet", "prototree"])
def test_checkpoint_of_version_1(kind):
    model = load_checkpoint(HERE / f"{kind}-v1.safetensors")
    np.testing.assert_allclose(model(X).detach(), EXPECTED[kind], atol=1e-3)
    torch.testing.assert_close(model.sources.inputs(0), X[model.sources.index[0]])


def test_corrected_weights_of_version_1(network):
    model = revise.load(network, HERE / "corrected-v1.safetensors")
    np.testing.assert_allclose(model(X).detach(), EXPECTED["corrected"], atol=1e-4)


def test_newer_versions_are_refused_by_name(network, tmp_path):
    with h5py.File(shutil.copy(HERE / "run-v1.h5", tmp_path), "r+") as file:
        file.attrs["format_version"] = 3
    with safe_open(HERE / "protopnet-v1.safetensors", "pt") as file:
        header = json.loads(file.metadata()["pcx"]) | {"format_version": 2}
    save_file({"a": X}, tmp_path / "model.safetensors", {"pcx": json.dumps(header)})
    (state := load_file(HERE / "corrected-v1.safetensors"))["1.clarc0_layout"][0] = 3
    torch.save(state, tmp_path / "w.pt")
    for opening in (
        lambda: PCX.load(tmp_path / "run-v1.h5"),
        lambda: load_checkpoint(tmp_path),
        lambda: revise.load(network, tmp_path / "w.pt"),
    ):
        with pytest.raises(PCXError, match=r"format version [23].*Upgrade pcx"):
            opening()
