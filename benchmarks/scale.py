"""ImageNet's size: 1.28 million synthetic vectors of 2,048 concepts in 1,000 classes.

The vectors are drawn from mixtures of real ResNet-50 vectors, with each class's channels permuted,
and stored in shuffled order. Each measurement runs in a process of its own.
"""

import json
import multiprocessing
import os
import resource
import shutil
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from common import arguments, cached

import pcx
from pcx.prototypes.matching import POWER, compress
from pcx.store.files import writing

MODEL, CONCEPTS, EACH = "timm/resnet50.a1_in1k", 2048, 1280


def generators(real):
    """For each real class: group means, shares, and deviations from which noise is mixed."""
    for label in np.unique(real.labels):
        vectors = compress(real.vectors(rows=real.labels == label), POWER)
        mixture = pcx.PrototypeMixture(8, "tied", random_state=0).fit(vectors)
        deviations = (vectors - mixture.means_[mixture.predict(vectors)]).astype(np.float32)
        yield mixture, deviations, real.totals(rows=real.labels == label)


def synthesise(real, classes, path):
    rng, count = np.random.default_rng(0), classes * EACH
    labels, totals, sources = (
        rng.permutation(count) % classes,
        np.zeros(count, np.float32),
        list(generators(real)),
    )
    with writing(path) as file:
        names = {"class_names": [str(c) for c in range(1000)], "has_files": False, "root": None}
        file.attrs["id"], file.attrs["description"] = (
            "synthetic",
            json.dumps(real.description | names | {"depths": []}),
        )
        file.attrs["fingerprint"] = json.dumps(real.fingerprint | {"classes": list(range(1000))})
        stored = file.create_dataset("layers/layer4/vectors", (count, CONCEPTS), np.float32)
        orders = np.array([rng.permutation(CONCEPTS) for _ in range(classes)])
        for start in range(0, count, 5_000):
            own = labels[start : start + 5_000]
            chunk = np.empty((len(own), CONCEPTS), np.float32)
            for number, (mixture, deviations, evidence) in enumerate(sources):
                rows = np.flatnonzero(own % len(sources) == number)
                mix = rng.standard_normal((len(rows), len(deviations)), np.float32)
                ridge = rng.standard_normal((len(rows), CONCEPTS), np.float32) * deviations.std()
                means = mixture.means_[rng.choice(8, len(rows), p=mixture.weights_)].astype(
                    np.float32
                )
                chunk[rows] = means + 0.7 * (mix @ deviations / len(deviations) ** 0.5 + ridge)
                totals[start + rows] = rng.choice(evidence, len(rows))
            chunk = np.take_along_axis(chunk * np.abs(chunk), orders[own], 1)
            stored[start : start + len(own)] = chunk / np.abs(chunk).sum(1, keepdims=True)
        columns = {
            "index": np.arange(count),
            "logit": totals,
            "checksum": np.zeros(count, np.uint64),
        }
        for name, values in (
            columns | dict.fromkeys(["label", "prediction", "target"], labels)
        ).items():
            file[f"samples/{name}"] = values
        file["layers/layer4/totals"] = totals
        file["layers/layer4/activations"] = stored  # a link; near duplicates are sought in them
    if hasattr(os, "posix_fadvise"):  # so that the fit reads from the disk
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def fit(folder):
    start = time.perf_counter()
    run = pcx.PCX(None, n_prototypes=8).fit(pcx.RelevanceStore.open(folder / "store.h5"))
    fitted, size = time.perf_counter(), getattr(run.mixtures_.states, "size", 0)
    run.save(folder / "run.h5")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    return (
        f"fit and calibration {(fitted - start) / 60:.1f} min, "
        f"save {time.perf_counter() - fitted:.0f} s, "
        f"peak memory {peak:.2f} GB, prototypes {size / 1e9:.2f} GB"
    )


def first_prediction(folder, image):
    import torch

    estimator, model = pcx.PCX, pcx.load_model(MODEL)
    x = pcx.Preprocessing()(pcx.data.images.read_image(image))[None]
    start = time.perf_counter()
    with torch.no_grad():
        model(x)
    own = time.perf_counter() - start
    run = estimator.load(folder / "run.h5", model)
    loaded = time.perf_counter() - start - own
    run.predict(x)
    predicted = time.perf_counter() - start - own - loaded
    return f"the model alone {own:.2f} s, load {loaded:.2f} s, first predict {predicted:.2f} s"


def apart(function, *values):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        print(process.submit(function, *values).result(), flush=True)


if __name__ == "__main__":
    options = arguments(__doc__, classes=1000)
    options.cache.mkdir(exist_ok=True)
    needed = options.classes * (2 * 4 * EACH * CONCEPTS + 2 * 3e6) + 1e9
    if (free := shutil.disk_usage(options.cache).free) < needed:
        sys.exit(
            f"This needs {needed / 1e9:.0f} GB in {options.cache}, which has {free / 1e9:.0f}."
        )
    photos = options.data / "imagenette/train"
    real = pcx.extract(pcx.load_model(MODEL), photos, path=cached(options, MODEL, "train"))
    with tempfile.TemporaryDirectory(dir=options.cache) as name:
        synthesise(real, options.classes, Path(name, "store.h5"))
        apart(fit, Path(name))
        apart(first_prediction, Path(name), next(photos.glob("*/*")))
