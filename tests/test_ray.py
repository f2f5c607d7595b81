"""Ray on this machine's loopback alone; see `loopback_only`."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from pcx import PCX, PCXError
from pcx.support import cluster as backend
from pcx.support.cluster import loopback_only, open_pool
from tests.reference import contents

ray = pytest.importorskip("ray")


def test_two_nodes_with_a_killed_worker_give_the_local_run(model, train, tmp_path):
    from ray.cluster_utils import Cluster

    class Watched(TensorDataset):
        """Notes which node reads it. The first worker to reach the middle is killed."""

        def __getitem__(self, index):
            if os.getpid() != driver:
                (tmp_path / f"node-{ray.get_runtime_context().get_node_id()}").touch()
                if index == 250 and not (tmp_path / "killed").exists():
                    (tmp_path / "killed").touch()
                    os.kill(os.getpid(), 9)
            return super().__getitem__(index)

    driver, loader = os.getpid(), DataLoader(Watched(*(x[:500] for x in train)), 10, shuffle=True)
    PCX(model).fit(loader).save(tmp_path / "local.h5")
    with loopback_only():
        cluster = Cluster()
        try:
            for _ in range(2):
                cluster.add_node(num_cpus=1, include_dashboard=False, node_ip_address="127.0.0.1")
            PCX(model, backend="ray", address=cluster.address).fit(loader).save(tmp_path / "ray.h5")
        finally:
            cluster.shutdown()
    assert (tmp_path / "killed").exists() and len(list(tmp_path.glob("node-*"))) == 2
    on_ray, local = contents(tmp_path / "ray.h5"), contents(tmp_path / "local.h5")
    for parameter in ("backend", "address"):
        assert on_ray["run/settings"].pop(parameter) != local["run/settings"].pop(parameter)
    np.testing.assert_equal(on_ray, local)


def test_a_cluster_that_gains_gpus_gets_one_process_for_each(monkeypatch, tmp_path):
    """The GPUs exist only in Ray's books. One process is killed, and its job is run again."""
    from ray.cluster_utils import Cluster

    def job(number):
        gpu = os.environ["CUDA_VISIBLE_DEVICES"]
        if number == 0 and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(os.getpid(), 9)
        (tmp_path / f"gpu-{gpu}").touch()
        deadline = time.monotonic() + 60
        while len(list(tmp_path.glob("gpu-*"))) < 2 and time.monotonic() < deadline:
            time.sleep(0.1)
        return number, os.getpid(), gpu

    node = {"include_dashboard": False, "node_ip_address": "127.0.0.1"}
    with loopback_only():
        cluster = Cluster()
        try:
            cluster.add_node(num_cpus=1, num_gpus=0, **node)
            handler = signal.getsignal(signal.SIGTERM)
            with open_pool("ray", cluster.address) as pool:
                assert signal.getsignal(signal.SIGTERM) is handler
                with monkeypatch.context() as patched, pytest.warns(UserWarning, match="Waiting"):
                    patched.setattr(backend, "_SECONDS_FOR_A_GPU_NODE", 0.1)
                    with pytest.raises(PCXError, match="Ray has no GPU"):
                        list(pool.map(job, range(8), on_gpus=True))
                with pytest.warns(UserWarning, match="Waiting"), ThreadPoolExecutor() as threads:
                    waiting = threads.submit(list, pool.map(job, range(8), on_gpus=True))
                    time.sleep(1)
                    cluster.add_node(num_cpus=2, num_gpus=2, **node)
                    results = waiting.result()
        finally:
            cluster.shutdown()
    assert [number for number, _, _ in results] == list(range(8))
    assert sorted(gpu for _, gpu in {result[1:] for result in results}) == ["0", "1"]


def test_a_ray_without_the_private_switches_is_not_started(monkeypatch):
    monkeypatch.delattr("ray._private.node.Node.start_api_server")
    with pytest.raises(PCXError, match="off the network"), loopback_only():
        pass


def test_command_starts_its_own_and_reports_a_workers_error(model, folder, tmp_path):
    (tmp_path / "net.py").write_text("from pcx import demo\n\nclass Net(demo.SmallCNN): ...\n")
    torch.save(model.state_dict(), tmp_path / "w.pt")
    broken = sorted(folder.rglob("*.png"))[1]
    broken.write_bytes(b"no image")
    words = f"-m pcx fit --model net.py:Net --weights w.pt --ray --data {folder} --device cpu"
    done = subprocess.run(
        [sys.executable, *words.split()], cwd=tmp_path, capture_output=True, text=True
    )
    assert f"Error: Cannot read the image {broken}" in done.stderr


def test_an_address_needs_the_backend(model, train):
    with pytest.raises(PCXError, match="backend is 'local', or 'ray'"):
        PCX(model, address="auto").fit(train)
