"""Extraction and single predictions, beside a tuned forward pass and zennit-crp.

pcx's time is the whole call of `pcx.extract`: copying and checking the model, and the store.
"""

import copy

import torch
from common import (
    MODELS,
    arguments,
    forward_pass,
    peer_epsilon,
    photos,
    seconds,
    torchvision_model,
    tuned,
)
from crp.attribution import CondAttribution
from crp.concepts import ChannelConcept

import pcx

STAGES = ["layer1", "layer2", "layer3", "layer4"]
PEER_IMAGES = 16


def peer_vectors(attribution, x, labels, layers):
    conditions = [{"y": [label]} for label in labels.tolist()]
    result = attribution(x.clone().requires_grad_(), conditions, peer_epsilon(), layers)
    return [ChannelConcept().attribute(result.relevances[layer]) for layer in layers]


def compare(name, model, x, layers, rounds):
    limit, peer = tuned(model), CondAttribution(copy.deepcopy(model))
    labels = torch.cat(forward_pass(limit, x, torch.channels_last)).argmax(1)
    time = seconds(
        {
            "pcx": lambda: pcx.extract(model, (x, labels), layers, progress=False),
            "limit": lambda: forward_pass(limit, x, torch.channels_last),
            "peer": lambda: peer_vectors(peer, x[:PEER_IMAGES], labels[:PEER_IMAGES], layers),
        },
        rounds,
    )
    ours, most, theirs = len(x) / time["pcx"], len(x) / time["limit"], PEER_IMAGES / time["peer"]
    print(
        f"{name}, {len(layers)} layer(s): pcx {ours:.1f} images/s, {ours / most:.0%} of the tuned "
        f"forward pass ({most:.1f}), {ours / theirs:.1f}x zennit-crp ({theirs:.1f})"
    )


def single_prediction(name, model, x):
    run = pcx.PCX(model, progress=False, unlabelled=True).fit(x)
    jobs = {"pcx": lambda: run.predict(x[:1]), "plain": lambda: forward_pass(model, x[:1])}
    time = seconds(jobs, 31)
    print(
        f"{name}, one image: predict {1e3 * time['pcx']:.1f} ms, "
        f"{time['pcx'] / time['plain']:.2f}x a plain forward pass"
    )


if __name__ == "__main__":
    options = arguments(__doc__, models=list(MODELS), images=0, rounds=3)
    for name in options.models:
        model = torchvision_model(name)
        count = options.images or {"resnet18": 512, "resnet50": 256, "vgg16": 128}[name]
        x = photos(options.data / "imagenette/train", count)
        compare(name, model, x, [MODELS[name][1]], options.rounds)
        if name == "resnet18":
            compare(name, model, x[:256], STAGES, options.rounds)
        single_prediction(name, model, x[:32])
