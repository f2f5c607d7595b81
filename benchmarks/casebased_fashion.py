"""The six example configs on Fashion-MNIST, beside a plain classifier with the same budget."""

import time
from pathlib import Path

import torch
from common import arguments
from torch import nn
from torch.utils.data import DataLoader

import pcx
from pcx.casebased.files.config import train_from_config
from pcx.data.layouts import open_split

CONFIGS = Path(__file__).parents[1] / "examples/configs"
SAMPLES, EPOCHS, BATCH = 10_000, 5, 50


def plain_accuracy(root):
    torch.manual_seed(0)
    backbone = pcx.casebased.Backbone("timm/resnet18.tv_in1k", "layer2")
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(backbone.channels, 10)
    model = nn.Sequential(backbone, *head).train().to(memory_format=torch.channels_last)
    train, test = (open_split(root, part, pcx.Preprocessing(28)) for part in ("train", "test"))
    x, y = next(iter(DataLoader(train, SAMPLES, shuffle=True)))
    batches = [rows for _ in range(EPOCHS) for rows in torch.randperm(SAMPLES).split(BATCH)]
    optimiser = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 2e-3, total_steps=len(batches))
    for rows in batches:
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
        optimiser.step()
        schedule.step()
    with torch.no_grad():
        return sum((model.eval()(x).argmax(1) == y).sum() for x, y in DataLoader(test, 250)) / len(
            test
        )


if __name__ == "__main__":
    options = arguments(__doc__)
    print(f"plain classifier: {plain_accuracy(options.data):.1%}", flush=True)
    for path in sorted(CONFIGS.glob("fashion_*.yaml")):
        start, out = time.perf_counter(), options.cache / path.stem
        model, accuracy = train_from_config(path, out, options.data, "cpu", overwrite=True)
        count, seconds = len(model.prototype_table()), time.perf_counter() - start
        print(
            f"{type(model).__name__}: {accuracy:.1%}, {count} prototypes, {seconds:.0f} s",
            flush=True,
        )
