import copy
import os
import resource
import signal
import subprocess
import sys
from functools import partial

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data

import pcx
from pcx.errors import MismatchError, StoreError
from pcx.model.extractor import Extractor
from pcx.support.files import only_writer


@pytest.fixture
def some(train):
    return train[0][:300], train[1][:300]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store.h5"


def test_rows_and_the_documented_layout(model, some, path):
    store = pcx.extract(model, some, ["features.4", "features"], path=path)
    logits = model(some[0]).detach()
    assert (store.predictions != store.labels).any()
    with h5py.File(path) as file:
        assert file.attrs["format_version"] == 2
        np.testing.assert_array_equal(file["samples/prediction"], logits.argmax(1))
        np.testing.assert_allclose(file["samples/logit"], logits[range(300), some[1]], atol=1e-4)
        relevance = (model.features(some[0]).mean((2, 3)) * model.head.weight[some[1]]).detach()
        shares = relevance / relevance.abs().sum(1, keepdim=True)
        np.testing.assert_allclose(file["layers/features/vectors"], shares, atol=1e-6)
        np.testing.assert_allclose(file["layers/features/totals"], relevance.sum(1), atol=1e-4)
    predicted = pcx.extract(model, some, "features", target="prediction")
    rows = np.arange(299, 0, -7)
    np.testing.assert_allclose(
        store.predicted_vectors("features", rows), predicted.vectors(rows=rows), atol=1e-6
    )


def test_whatever_differs_is_named(model, some, path):
    pcx.extract(model, some, path=path)
    before, trained, marked = path.read_bytes(), copy.deepcopy(model), some[0].clone()
    trained.head.bias.data += 1e-3
    marked[200, 0, 0, 0] = 1
    for what, change in {
        "weights": {"model": trained},
        "layers": {"layers": "features.2"},
        "composite": {"composite": "epsilon_plus"},
        "preprocessing": {"data": (some[0] * 2, some[1])},
        "row 200": {"data": (marked, some[1])},
        "300 samples": {"data": (some[0][:-1], some[1][:-1])},
    }.items():
        with pytest.raises(MismatchError, match=what):
            pcx.extract(**{"model": model, "data": some, "path": path} | change)
    assert path.read_bytes() == before
    assert pcx.extract(model, some, "features.2", path=path, overwrite=True).layers == [
        "features.2"
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_an_interrupted_run_resumes(stream, model, some, path, monkeypatch):
    def loader(size):
        batches = data.DataLoader(data.TensorDataset(*some), size)
        return iter(batches) if stream else batches

    def columns(self, batch, target):
        if not interrupted and batch.indices[0] == 100:
            interrupted.append(True)
            raise KeyboardInterrupt
        seen.extend(batch.indices)
        return original(self, batch, target)

    expected, seen, interrupted, original = pcx.extract(model, some), [], [], Extractor.columns
    monkeypatch.setattr(Extractor, "columns", columns)
    with pytest.raises(KeyboardInterrupt):
        pcx.extract(model, loader(20), path=path)
    store = pcx.extract(model, loader(32), path=path)
    pcx.extract(model, loader(32), path=path)
    assert seen == list(range(300))
    np.testing.assert_allclose(store.vectors(), expected.vectors(), atol=1e-5)
    assert not path.with_suffix(".h5.partial").exists()


KILLED = """
import os, signal, sys, torch, pcx
from pcx import demo
model = demo.SmallCNN()
model.load_state_dict(torch.load(sys.argv[1]))
def batches():
    for i, batch in enumerate(zip(*(t[:300].split(20) for t in demo.load("train")))):
        if i == 11:
            os.kill(os.getpid(), signal.SIGKILL)
        yield batch
pcx.extract(model, batches(), "features.2", path=sys.argv[2], overwrite=True)
"""


def test_a_killed_writer_leaves_the_earlier_result_and_resumes(model, some, path, tmp_path):
    torch.save(model.state_dict(), tmp_path / "w.pt")
    earlier = pcx.extract(model, some, path=path).vectors()
    command = [sys.executable, "-c", KILLED, tmp_path / "w.pt", path]
    assert subprocess.run(command).returncode == -signal.SIGKILL
    np.testing.assert_array_equal(pcx.RelevanceStore.open(path).vectors(), earlier)
    kept = path.with_suffix(".h5.partial") / "part-00000000.npz"
    first_rows = np.load(kept)["layers/features.2/vectors"]
    resumed = pcx.extract(model, some, "features.2", path=path, overwrite=True).vectors()
    np.testing.assert_array_equal(resumed[: len(first_rows)], first_rows)
    np.testing.assert_allclose(resumed, pcx.extract(model, some, "features.2").vectors(), atol=1e-5)


def test_a_full_disk_keeps_the_earlier_result(run, model, some, path):
    run.save(path)
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, limits[1]))
    try:
        with pytest.raises(StoreError, match="Free some space"):
            run.save(path)
        with pytest.raises(StoreError, match="Free some space"):
            pcx.extract(
                model, data.DataLoader(data.TensorDataset(*some), 20), path=path, overwrite=True
            )
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == before


def test_a_second_writer_is_refused(model, some, path):
    with only_writer(path), pytest.raises(StoreError, match="Another process"):
        pcx.extract(model, some, path=path)


def test_foreign_damaged_and_newer_files_are_refused(model, some, path):
    path.write_text("my notes")
    with pytest.raises(StoreError, match="not a pcx file"):
        pcx.extract(model, some, path=path)
    with pytest.raises(StoreError, match="does not recognise"):
        pcx.extract(model, some, path=path, overwrite=True)
    assert path.read_text() == "my notes"
    path.write_text("")
    pcx.extract(model, some, path=path)
    with h5py.File(path, "a") as file:
        file.attrs["format_version"] = 3
    with pytest.raises(StoreError, match="format version 3"):
        pcx.RelevanceStore.open(path)
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(StoreError, match="cut short"):
        pcx.RelevanceStore.open(path)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_store_is_read_from_workers(method, run):
    loader = data.DataLoader(
        range(6), 3, num_workers=1, multiprocessing_context=method,
        collate_fn=partial(run.store_.vectors, None),
    )  # fmt: skip
    np.testing.assert_array_equal(np.concatenate(list(loader)), run.store_.vectors()[:6])


@pytest.mark.parametrize(
    "name", ["layers/features/vectors", "samples/index", "run/samples/prototype"]
)
def test_a_header_that_only_claims_a_size_is_refused(run, path, name):
    run.save(path)
    with h5py.File(path, "r+") as file:
        del file[name]
        file.create_dataset(name, (10**11, 96), "f4", chunks=(10, 96))
    with pytest.raises(StoreError, match="claims the shape"):
        pcx.PCX.load(path)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.integers(-1500, 1499), max_size=60))
def test_any_rows_are_read_as_numpy_would(run, rows):
    store = run.store_
    np.testing.assert_array_equal(store.vectors(rows=rows), store.vectors()[rows])
    np.testing.assert_array_equal(store.totals(rows=rows), store.totals()[rows])


class Dying(torch.utils.data.TensorDataset):
    def __getitem__(self, index):
        if index == 150 and torch.utils.data.get_worker_info():
            os.kill(os.getpid(), 9)
        return super().__getitem__(index)


def test_a_dying_loader_worker_is_named_and_the_run_resumes(model, train, path):
    data = Dying(train[0][:200], train[1][:200])
    with pytest.raises(pcx.PCXError, match="worker of the DataLoader has died"):
        pcx.extract(model, torch.utils.data.DataLoader(data, 10, num_workers=1), path=path)
    assert list(path.with_name(path.name + ".partial").glob("*.npz"))
    resumed = pcx.extract(model, torch.utils.data.DataLoader(data, 10), path=path)
    np.testing.assert_allclose(resumed.vectors(), pcx.extract(model, data).vectors(), atol=1e-6)


def test_a_workers_death_is_named_when_torch_reports_it_during_a_write(tiny, path, monkeypatch):
    def interrupted(_):
        raise RuntimeError("DataLoader worker (pid 1) is killed by signal: Killed.")

    monkeypatch.setattr("pcx.store.writer.StoreWriter.flush", interrupted)
    with pytest.raises(pcx.PCXError, match="worker of the DataLoader has died"):
        pcx.extract(*tiny[:2], path=path)
