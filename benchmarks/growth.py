"""Fashion-MNIST: how `fit` grows with the data, and what the bounded rank and kills cost."""

import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from common import arguments
from PIL import Image
from scale import apart
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Subset

import pcx
from pcx import PCX, demo
from pcx.data.layouts import open_split
from pcx.prototypes import mixture

sys.path.append(str(Path(__file__).parents[1]))
from tests.reference import contents


def everything(root):
    return ConcatDataset(
        [open_split(root, s, demo.SmallCNN.preprocessing) for s in ("train", "test")]
    )


def fit_once(root, weights, count):
    data, model = Subset(everything(root), range(count)), demo.SmallCNN()
    model.load_state_dict(torch.load(weights))
    start = time.perf_counter()
    PCX(model, progress=False).fit(data)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    return f"{count:,} images: {time.perf_counter() - start:.1f} s, {peak:.0f} MB"


def growth(root, folder):
    for count in (7_000, 70_000):
        apart(fit_once, root, folder / "w.pt", count)


def rank(root, folder):
    """Classes of 1,200 samples in 2,048 concepts, where the bound of 336 directions bites."""
    x, y = next(iter(DataLoader(Subset(everything(root), range(15_000)), 15_000)))
    known, early = torch.isin(y, torch.tensor([0, 1, 2, 5, 8, 9])), torch.arange(len(y)) < 12_000
    y = y[known & early].unique(return_inverse=True)[1]
    torch.manual_seed(0)
    layers = nn.Flatten(), nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 2048), nn.ReLU()
    model = nn.Sequential(*layers, nn.Linear(2048, 6))
    optimiser = torch.optim.Adam(model.parameters())
    for rows in torch.randint(len(y), (600, 64)):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(x[known & early][rows]), y[rows]).backward()
        optimiser.step()
    store = pcx.extract(model, (x[known & early], y), "4")
    for mixture.DEFAULT_RANK in (336, 2047):
        run = PCX(model, n_prototypes=8).fit(store)
        new, digits = run.predict(x[~early]), run.predict(demo.foreign_images()).outlier_score
        ordinary = new.outlier_score[known[~early]]
        near = roc_auc_score(~known[~early], new.outlier_score)
        far = roc_auc_score(np.r_[0 * ordinary, 1 + 0 * digits], np.r_[ordinary, digits])
        flagged = new.is_outlier[known[~early]].mean()
        print(
            f"rank {mixture.DEFAULT_RANK}: AUROC {near:.2%}, {far:.2%}; flagged {flagged:.1%}",
            flush=True,
        )


def kills(root, folder):
    data = open_split(root, "train", None)
    for i, (image, label) in enumerate(zip(data.images[:4_000], data.labels, strict=False)):
        (folder / f"images/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"images/{label}/{i}.png")
    (folder / "net.py").write_text("from pcx.demo import SmallCNN\n")
    words = "-m pcx fit --model net.py:SmallCNN --weights w.pt --data images --out"
    rng, same, lock = random.Random(0), 0, folder / ".run.h5.lock"

    def start():
        lock.unlink(missing_ok=True)
        process = subprocess.Popen(
            [sys.executable, *words.split(), "run.h5"], cwd=folder, stdout=subprocess.DEVNULL
        )
        while not lock.exists() and process.poll() is None:  # past the imports
            time.sleep(0.01)
        return process, time.perf_counter()

    process, began = start()
    while not (folder / "run.h5").exists() or not pcx.store.runs.holds_run(folder / "run.h5"):
        time.sleep(0.02)
    duration, _ = time.perf_counter() - began, process.wait()
    expected = contents(folder / "run.h5")
    for _ in range(20):
        (folder / "run.h5").unlink()
        process = start()[0]
        time.sleep(rng.uniform(0, duration))
        process.kill()
        assert process.wait() in (-9, 0) and start()[0].wait() == 0
        np.testing.assert_equal(contents(folder / "run.h5"), expected)
        same += 1
    print(f"{same} of 20 killed and resumed runs equal the unbroken one")


if __name__ == "__main__":
    options = arguments(__doc__, jobs=["growth", "rank", "kills"])
    with tempfile.TemporaryDirectory() as name:
        torch.save(demo.train(*demo.load("train"), epochs=3).state_dict(), Path(name, "w.pt"))
        for job in options.jobs:
            globals()[job](options.data, Path(name))
