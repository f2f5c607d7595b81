"""Every command's time on few and on many small images, where the model hides no overhead."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from common import arguments
from PIL import Image

from pcx import demo
from pcx.data.layouts import open_split

MODEL = "--model net.py:SmallCNN --weights w.pt"
COMMANDS = [
    "--help",
    f"layers {MODEL}",
    f"fit {MODEL} --data train",
    f"update run.h5 {MODEL} --data train",
    f"predict run.h5 train {MODEL} --out all.csv",
    f"explain run.h5 one.png {MODEL} --out why.png",
    "audit run.h5 --out samples.csv",
    f"report run.h5 {MODEL}",
    "mark run.h5 --concept 1 --name one",
    f"ood {MODEL} --train train --test test --ood test/8",
    f"evaluate {MODEL} --train train --test test --composite epsilon",
]


def write_images(data, rows, folder):
    for i in rows:
        (folder / str(data.labels[i])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(data.images[i]).save(folder / f"{data.labels[i]}/{i}.png")


if __name__ == "__main__":
    options = arguments(__doc__, sizes=[300, 10_000], only=[""])
    data, model = open_split(options.data, "train", None), demo.train(*demo.load("train"), epochs=3)
    for size in options.sizes:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            write_images(data, range(30_000, 30_000 + size), folder / "train")
            write_images(data, range(55_000, 55_000 + max(100, size // 10)), folder / "test")
            Image.fromarray(data.images[-1]).save(folder / "one.png")
            (folder / "net.py").write_text("from pcx.demo import SmallCNN\n")
            torch.save(model.state_dict(), folder / "w.pt")
            for command in (c for c in COMMANDS if c.startswith(tuple(options.only))):
                start, words = time.perf_counter(), [sys.executable, "-m", "pcx", *command.split()]
                subprocess.run(words, cwd=folder, check=True, stdout=subprocess.DEVNULL)
                print(
                    f"{size:,} images, {words[3]}: {time.perf_counter() - start:.2f} s", flush=True
                )
