"""A planted watermark is found by the audit, corrected from that finding, and audited again."""

from functools import cache

import numpy as np
import pandas as pd
import torch
from common import arguments
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.utils.data import DataLoader

import pcx
from pcx import PCX, demo, revise
from pcx.data.layouts import open_split
from pcx.model.inference import fast_inference
from pcx.revise.corrections import METHODS


def fashion(options, seed):
    (images, labels), test = demo.load("train"), demo.load("test")
    images, planted = demo.watermarked(images, labels, share=0.3, seed=seed)
    model = demo.train(images, labels, seed=seed, progress=False)
    mask = demo.stamp(torch.full((28, 28), -1.0)) >= 0
    return model, (images, labels), planted, test, (demo.stamp(test[0]), test[1]), mask


def stamp(images, logo):
    images = images.clone()
    images[..., 16:72, 16:72] = logo
    return images


def striking_logo(backbone, images):
    """A frozen backbone all but ignores lettering, so draw a logo that 24 channels respond to."""
    generator, pixels = torch.Generator().manual_seed(0), torch.zeros(3, 56, 56, requires_grad=True)
    optimiser = torch.optim.Adam([pixels], 0.3)
    for _ in range(60):
        some = images[torch.randint(len(images), (4,), generator=generator), :, :128, :128]
        optimiser.zero_grad()
        (-backbone(stamp(some, 2 * pixels.tanh()))[:, :24].mean()).backward()
        optimiser.step()
    return 2 * pixels.detach().tanh()


@cache
def photos(root):
    splits = (open_split(root / "imagenette", s, pcx.Preprocessing()) for s in ("train", "test"))
    train, test = (next(iter(DataLoader(split, len(split)))) for split in splits)
    backbone = pcx.casebased.Backbone("timm/resnet18.tv_in1k").requires_grad_(False)
    logo = striking_logo(backbone, train[0])

    def maps(images):
        return torch.cat([fast_inference(backbone)(batch) for batch in images.split(8)])

    tests = (maps(test[0]), test[1]), (maps(stamp(test[0], logo)), test[1])
    return (maps(train[0]), train[1]), lambda rows: maps(stamp(train[0][rows], logo)), tests


def imagenette(options, seed):
    """The frozen backbone's maps are the data, which gives the same results as the photos do."""
    (maps, labels), stamped, tests = photos(options.data)
    members = np.flatnonzero(labels == seed)
    planted = np.sort(np.random.default_rng(seed).permutation(members)[:45])
    maps = maps.clone()
    maps[planted] = stamped(planted)
    head = LogisticRegression(C=options.head, max_iter=1000).fit(maps.mean((2, 3)), labels)
    model = nn.Sequential(nn.Identity(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10))
    scale = 1 / head.decision_function(maps.mean((2, 3))).std() * 3  # logits of the usual size
    weights = {"weight": head.coef_, "bias": head.intercept_}
    model[3].load_state_dict({name: torch.tensor(scale * value) for name, value in weights.items()})
    return model, (maps, labels), planted, *tests, None


def rank_of(planted, model, layer, train):
    """The findings, and the place of the first that is mostly about planted samples; 0 for none."""
    findings = PCX(model, layer, progress=False).fit(train).audit().findings
    about = [np.isin(samples, planted).mean() > 0.5 for samples in findings["samples"]]
    return findings, about.index(True) + 1 if any(about) else 0


if __name__ == "__main__":
    options, tables = (
        arguments(__doc__, seeds=[0, 1, 2], sets=["fashion", "imagenette"], head=1e-4),
        {},
    )
    for name in options.sets:
        for seed in options.seeds:
            model, train, planted, clean, marked, mask = globals()[name](options, seed)
            layer = "features" if name == "fashion" else "0"
            findings, rank = rank_of(planted, model, layer, train)
            direction = revise.find_direction(model, layer, train, findings.iloc[0])
            models = {m: revise.correct(model, layer, train, direction, method=m) for m in METHODS}
            table = revise.compare(direction, models, clean, marked, mask).table
            cost = table["clean_accuracy"].iloc[0] - table["artifact_accuracy"].iloc[0]
            table["recovered"] = (
                100 * (table["artifact_accuracy"] - table["artifact_accuracy"].iloc[0]) / cost
            )
            table["rank"] = [rank, *(rank_of(planted, m, layer, train)[1] for m in models.values())]
            tables[name, seed] = table
            print(name, seed, table.round(1).to_string(), sep="\n", flush=True)
    print(pd.concat(tables).groupby(level=[0, 2], sort=False).mean().round(1).to_string())
