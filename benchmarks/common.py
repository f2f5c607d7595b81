"""Timing and reference models that the benchmarks share."""

import argparse
import statistics
import time
from pathlib import Path

import torch
import torchvision
from safetensors.torch import load_file, save_file
from sklearn.linear_model import LogisticRegression
from torch.fx.experimental.optimization import fuse
from zennit.composites import LayerMapComposite, layer_map_base
from zennit.rules import Epsilon
from zennit.torchvision import ResNetCanonizer
from zennit.types import Linear

import pcx
from pcx.data.images import image_folder
from pcx.data.preprocessing import preprocessing_of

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


class FrozenDinov2(torch.nn.Module):
    def __init__(self, classes):
        from transformers import AutoModel

        super().__init__()
        self.body = AutoModel.from_pretrained("facebook/dinov2-small")
        self.head, self.preprocessing = torch.nn.Linear(384, classes), pcx.Preprocessing()

    def forward(self, x):
        return self.head(self.body(pixel_values=x).pooler_output)


def network(name, options, folder):
    """A classifier of the hub. DINOv2, or any network for other classes, gets a linear head."""
    classes = len(image_folder(options.data / folder, None).classes)
    if name == "facebook/dinov2-small":
        model = FrozenDinov2(classes).eval()
        owner, attribute = model, "head"
    elif folder.startswith("imagenette"):
        return pcx.load_model(name)
    else:
        model = pcx.load_model(name)
        owner, attribute, model.class_names = model, "fc", None
    path = cached(options, name, f"head {folder}").with_suffix(".safetensors")
    options.cache.mkdir(exist_ok=True)
    if not path.exists():
        setattr(owner, attribute, torch.nn.Identity())
        dataset = image_folder(options.data / folder, preprocessing_of(model))
        some = range(0, len(dataset), max(1, len(dataset) // (20 * classes)))
        x, y = torch.utils.data.default_collate([dataset[i] for i in some])
        fitted = LogisticRegression(C=0.1, max_iter=500).fit(torch.cat(forward_pass(model, x)), y)
        state = {"weight": torch.tensor(fitted.coef_), "bias": torch.tensor(fitted.intercept_)}
        save_file({key: value.float().contiguous() for key, value in state.items()}, path)
    state = load_file(path)
    setattr(owner, attribute, torch.nn.Linear(*reversed(state["weight"].shape)))
    getattr(owner, attribute).load_state_dict(state)
    return model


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
