"""Extraction on a GPU, beside a tuned forward pass and zennit-crp.

The weights and images are random, which does not change the time. Images start in host memory.
"""

import argparse
import copy

import torch
import torchvision
from common import MODELS, peer_epsilon, seconds, tuned
from crp.attribution import CondAttribution
from crp.concepts import ChannelConcept
from torch.utils.data import DataLoader, TensorDataset

import pcx

BATCH, PEER_IMAGES = 128, 512


def forward_pass(model, x):
    with torch.inference_mode():
        for batch in x.split(BATCH):
            model(batch.cuda().contiguous(memory_format=torch.channels_last)).cpu()


def peer_vectors(attribution, x, labels, layer):
    for batch, some in zip(x.split(BATCH), labels.split(BATCH), strict=True):
        conditions = [{"y": [label]} for label in some.tolist()]
        result = attribution(batch.cuda().requires_grad_(), conditions, peer_epsilon(), [layer])
        ChannelConcept().attribute(result.relevances[layer]).cpu()


def compare(name, x):
    model, layer = torchvision.models.get_model(name).eval().cuda(), MODELS[name][1]
    limit, peer = tuned(model), CondAttribution(copy.deepcopy(model))
    labels = torch.zeros(len(x), dtype=torch.long)
    loader = DataLoader(TensorDataset(x), BATCH)
    jobs = {
        "tensor": lambda: pcx.extract(model, x, layer, target="prediction", progress=False),
        "loader": lambda: pcx.extract(model, loader, layer, target="prediction", progress=False),
        "limit": lambda: forward_pass(limit, x),
        "peer": lambda: peer_vectors(peer, x[:PEER_IMAGES], labels[:PEER_IMAGES], layer),
    }
    time = seconds(jobs)
    most, theirs = len(x) / time["limit"], PEER_IMAGES / time["peer"]
    for kind in ("tensor", "loader"):
        ours = len(x) / time[kind]
        print(
            f"{name}, from a {kind}: pcx {ours:.0f} images/s, {ours / most:.0%} of the tuned "
            f"forward pass ({most:.0f}), {ours / theirs:.1f}x zennit-crp ({theirs:.0f})"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=8192)
    parser.add_argument("--models", nargs="+", default=list(MODELS))
    options = parser.parse_args()
    torch.backends.cudnn.allow_tf32 = False  # pcx computes in full float32
    print(torch.cuda.get_device_name())
    images = torch.randn(options.images, 3, 224, 224)
    for model_name in options.models:
        compare(model_name, images)
