"""Timing and reference models that the benchmarks share."""

import argparse
import statistics
import time
from pathlib import Path

import torch
import torchvision
from torch.fx.experimental.optimization import fuse
from zennit.composites import LayerMapComposite, layer_map_base
from zennit.rules import Epsilon
from zennit.torchvision import ResNetCanonizer
from zennit.types import Linear

import pcx
from pcx.data.images import image_folder

# Name: the weights, and the last feature map.
MODELS = {
    "resnet18": ("timm/resnet18.tv_in1k", "layer4"),
    "resnet50": ("timm/resnet50.a1_in1k", "layer4"),
    "vgg16": ("timm/vgg16.tv_in1k", "features.28"),
}


def arguments(description, **defaults):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="the folder of data sets; see docs/benchmarks.md")
    parser.add_argument("--cache", type=Path, default=Path(".cache"), help="a folder for stores")
    for name, default in defaults.items():
        many = isinstance(default, list)
        kind = type(default[0] if many else default)
        parser.add_argument(f"--{name}", default=default, type=kind, nargs="+" if many else None)
    return parser.parse_args()


def cached(options, model, data):
    """Where the vectors of this model and data are kept, so that benchmarks can share them."""
    return options.cache / f"{model} {data}.h5".replace("/", "-")


def seconds(jobs, rounds=3):
    """The median time of each job. Jobs take turns, so that a noisy machine slows all alike."""
    times = {name: [] for name in jobs}
    for _ in range(rounds):
        for name, job in jobs.items():
            start = time.perf_counter()
            job()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(values) for name, values in times.items()}


def torchvision_model(name):
    """The timm weights in torchvision's form, for which zennit has canonizers."""
    source, model = pcx.load_model(MODELS[name][0]), torchvision.models.get_model(name)
    pairs = zip(model.state_dict().items(), source.state_dict().values(), strict=True)
    model.load_state_dict({key: new.reshape(old.shape) for (key, old), new in pairs})
    return model.eval()


def photos(folder, count):
    """Evenly spaced images of a folder, as one tensor."""
    dataset = image_folder(folder, pcx.Preprocessing())
    return torch.stack([dataset[i * len(dataset) // count][0] for i in range(count)])


def forward_pass(model, x, layout=torch.contiguous_format):
    with torch.inference_mode():
        return [model(batch.contiguous(memory_format=layout)) for batch in x.split(16)]


def tuned(model):
    """The limit for any extraction: BatchNorm folded, weights channels-last."""
    return fuse(model).to(memory_format=torch.channels_last)


def peer_epsilon():
    return LayerMapComposite([*layer_map_base(), (Linear, Epsilon())], [ResNetCanonizer()])
