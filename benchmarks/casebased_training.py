"""ProtoPNet and ProtoTree on 20 bird classes, by pcx and by CaBRNet: accuracy and time.

Both get the same images in memory, the same schedule and the same augmentation (mirroring).
"""

import sys
import time
from functools import partial
from pathlib import Path

import pandas as pd
import torch
from cabrnet.core.utils.optimizers import OptimizerManager
from common import arguments, torchvision_model
from torch.utils.data import DataLoader, TensorDataset

import pcx
from pcx.data.layouts import open_split

sys.path.append(str(Path(__file__).parents[1]))
from tests import cabrnet_models

BATCH = 30
PROTOPNET = {"warm_up_epochs": 3, "joint_epochs": 4, "head_epochs": 5}
PROTOTREE = {"warm_up_epochs": 8, "joint_epochs": 2, "halve_at": [], "prune_below": 0.06}
DEPTH = 6


def birds(root, split):
    dataset = open_split(root, split, pcx.Preprocessing())
    return next(iter(DataLoader(dataset, len(dataset))))


class Mirrored(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x.flip(2) if torch.rand(()) < 0.5 else x, y


def peer_epochs(model, loaders, rates, epochs, kind, **options):
    groups = {
        "early": {"stop": "extractor.convnet.layer4.0"},
        "late": "extractor.convnet.layer4.1",
        "add_on": "extractor.add_on",
        "prototypes": "classifier.prototypes",
        "head": ["classifier.last_layer" if kind == "Adam" else "classifier.tree"],
    }
    config = {
        "param_groups": groups,
        "optimizers": {"only": {"type": kind, "groups": rates, "params": {"lr": 1, **options}}},
        "num_epochs": epochs,
    }
    manager = OptimizerManager(config, model)
    manager.freeze_non_associated_groups("only")
    for _ in range(epochs):
        model.train_epoch(loaders, manager, device="cpu")


def peer_protopnet(model, loaders):
    warm = {"add_on": {"lr": 3e-3, "weight_decay": 1e-3}, "prototypes": {"lr": 3e-3}}
    backbone = {name: {"lr": 1e-4, "weight_decay": 1e-3} for name in ("early", "late")}
    peer_epochs(model, loaders, warm, PROTOPNET["warm_up_epochs"], "Adam")
    peer_epochs(model, loaders, warm | backbone, PROTOPNET["joint_epochs"], "Adam")
    for change in (model.project, model.prune):
        change(loaders["projection_set"], device="cpu")
        peer_epochs(model, loaders, {"head": {"lr": 1e-4}}, PROTOPNET["head_epochs"], "Adam")


def peer_prototree(model, loaders):
    warm = {name: {"lr": 1e-3} for name in ("late", "add_on", "prototypes")}
    for rates, phase in ((warm, "warm_up"), (warm | {"early": {"lr": 1e-5}}, "joint")):
        epochs = PROTOTREE[f"{phase}_epochs"]
        peer_epochs(model, loaders, rates, epochs, "AdamW", eps=1e-7, weight_decay=0)
    model.project(loaders["projection_set"], device="cpu")
    model.prune(PROTOTREE["prune_below"])


def by_cabrnet(name, train, weights, seed, folder):
    head = {"depth": DEPTH} if name == "ProtoTree" else {}
    config = cabrnet_models.architecture(name, 20, weights=weights, **head)
    model = cabrnet_models.build(config, seed)
    loaders = {
        "train_set": DataLoader(Mirrored(*train), BATCH, shuffle=True),
        "projection_set": DataLoader(TensorDataset(*train), BATCH),
    }
    start = time.perf_counter()
    (peer_prototree if name == "ProtoTree" else peer_protopnet)(model, loaders)
    seconds = time.perf_counter() - start
    cabrnet_models.save(model, config, folder)
    return lambda x: model(x)[0], seconds


def by_pcx(name, train, weights, seed, folder, **more):
    torch.manual_seed(seed)
    backbone = pcx.casebased.Backbone("timm/resnet18.tv_in1k", preprocessing=pcx.Preprocessing())
    head, recipe = ({"depth": DEPTH}, PROTOTREE) if name == "ProtoTree" else ({}, PROTOPNET)
    model = getattr(pcx.casebased, name)(backbone, 20, **head)
    start = time.perf_counter()
    model.fit(
        train,
        **recipe,
        **more,
        batch_size=BATCH,
        passes=1,
        augment="mirror",
        random_state=seed,
        progress=False,
    )
    seconds = time.perf_counter() - start
    model.save(folder)
    return model, seconds


TOOLS = {"cabrnet": by_cabrnet, "pcx": by_pcx, "pcx-random": partial(by_pcx, start="random")}

if __name__ == "__main__":
    options = arguments(
        __doc__, seeds=[0, 1, 2], models=["ProtoPNet", "ProtoTree"], tools=list(TOOLS)
    )
    train, (images, labels) = (birds(options.data / "cub20", part) for part in ("train", "test"))
    options.cache.mkdir(exist_ok=True)
    torch.save(torchvision_model("resnet18").state_dict(), weights := options.cache / "r18.pt")
    rows = []
    for name in options.models:
        for seed in options.seeds:
            for tool in options.tools:
                folder = options.cache / f"{tool}-{name}-{seed}"
                model, seconds = TOOLS[tool](name, train, weights, seed, folder)
                with torch.no_grad():
                    predicted = torch.cat([model(x).argmax(1) for x in images.split(16)])
                accuracy = 100 * (predicted == labels).float().mean().item()
                rows.append({"model": name, "tool": tool, "accuracy": accuracy, "s": seconds})
                print(seed, rows[-1], flush=True)
    print(pd.DataFrame(rows).groupby(["model", "tool"]).mean().round(1))
