"""What a user waits for, from image files to an answer, each beside its limit in the same run."""

import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from common import FrozenDinov2, arguments, forward_pass, photos, seconds, torchvision_model, tuned
from PIL import Image

import pcx
from pcx.data.images import find_images
from pcx.data.preprocessing import preprocessing_of

NAME = "timm/resnet18.tv_in1k"


def command(words, folder):
    program = [sys.executable, "-m", "pcx", *words.split()]
    return lambda: subprocess.run(program, cwd=folder, check=True, capture_output=True)


def limit_for(count, x):
    """A tuned forward pass over `count` images that are in memory."""
    model = tuned(torchvision_model("resnet18"))
    batches = (x[: count - start] for start in range(0, count, len(x)))
    batches = list(batches)
    return lambda: [forward_pass(model, batch, torch.channels_last) for batch in batches]


def enlarged(files, size, folder):
    """Copies with some grain, so that they compress like photos of that size."""
    folder.mkdir()
    grain = np.random.default_rng(0).normal(0, 4, (*size[::-1], 3)).astype(np.float32)
    for number, file in enumerate(files):
        pixels = np.asarray(Image.open(file).convert("RGB").resize(size)) + grain
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(
            folder / f"{number}.jpg", quality=90
        )
    return folder


def commands(options, folder):
    train = (options.data / "imagenette/train").absolute()
    files, x = list(find_images(train)), photos(train, 256)
    report = command(f"report --model {NAME} --data {train} --save run.h5 --overwrite", folder)
    time = seconds({"report": report, "limit": limit_for(len(files), x)}, 1)
    print(
        f"report of {len(files):,} photos: {time['report']:.0f} s, "
        f"{time['report'] / time['limit']:.1f} tuned forward passes"
    )
    shutil.copy(next(find_images(options.data / "imagenette/test")), folder / "one.jpg")
    jobs = {
        "import torch": lambda: subprocess.run([sys.executable, "-c", "import torch"], check=True),
        "explain": command("explain run.h5 one.jpg --out why.png", folder),
        "predict": command("predict run.h5 one.jpg", folder),
        "audit": command("audit run.h5", folder),
        "mark": command("mark run.h5 --concept 1 --name one", folder),
    }
    for name, time in seconds({x: job for x, job in jobs.items() if x != "mark"}, 3).items():
        print(f"{name}: {time:.1f} s")
    print(f"mark: {seconds({'mark': jobs['mark']}, 1)['mark']:.1f} s")


def extraction(options, folder):
    files, model = list(find_images(options.data / "imagenette/train")), pcx.load_model(NAME)
    own = preprocessing_of(model)
    fast = replace(own, fast_decoding=True)
    models = {x: pcx.ConceptModel(model, preprocessing=x, progress=False) for x in (own, fast)}

    def extract(images, preprocessing=own):
        return lambda: pcx.extract(models[preprocessing], images, target="prediction")

    small = enlarged(files[:512], (500, 375), folder / "small")
    time = seconds({"pcx": extract(small), "limit": limit_for(512, photos(small, 256))})
    print(f"500 x 375: {time['limit'] / time['pcx']:.0%} of the tuned forward pass")

    large = enlarged(files[::50], (4000, 3000), folder / "large")

    def pillow():
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            list(threads.map(lambda file: Image.open(file).resize((341, 256), 2), large.iterdir()))

    time = seconds({"pcx": extract(large), "fast": extract(large, fast), "pillow": pillow})
    moved = np.abs(extract(large)().vectors() - extract(large, fast)().vectors()).sum(1)
    print(
        f"12 megapixels: {30 / time['pcx']:.1f} a second, {time['pillow'] / time['pcx']:.0%} of "
        f"Pillow on all cores. fast_decoding: {time['pcx'] / time['fast']:.1f}x as fast, and "
        f"vectors move by {np.median(moved):.3f} (L1; at most {moved.max():.3f})"
    )


def heatmap(options, folder):
    model, x = (
        FrozenDinov2(10).eval().requires_grad_(False),
        photos(options.data / "imagenette/test", 1),
    )
    explained = pcx.ConceptModel(model)
    jobs = {
        "pcx": lambda: explained.heatmaps(x, {"y": [0]}),
        "plain": lambda: model(x.clone().requires_grad_())[0, 0].backward(),
    }
    time = seconds(jobs, 9)
    print(f"A heatmap on DINOv2: {time['pcx'] / time['plain']:.1f} plain passes down to the input")


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (commands, extraction, heatmap)}
    options = arguments(__doc__, jobs=list(jobs))
    for name in options.jobs:
        with tempfile.TemporaryDirectory() as folder:
            jobs[name](options, Path(folder))
