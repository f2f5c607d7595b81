"""A planted watermark is found by the audit, corrected from that finding, and audited again."""

import numpy as np
import pandas as pd
import torch
from common import arguments
from PIL import Image, ImageDraw
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.utils.data import DataLoader

import pcx
from pcx import PCX, demo, revise
from pcx.data.layouts import open_split
from pcx.revise.corrections import METHODS


def fashion(options, seed):
    (images, labels), test = demo.load("train"), demo.load("test")
    images, planted = demo.watermarked(images, labels, share=0.3, seed=seed)
    model = demo.train(images, labels, seed=seed, progress=False)
    mask = demo.stamp(torch.full((28, 28), -1.0)) >= 0
    return model, (images, labels), planted, test, (demo.stamp(test[0]), test[1]), mask


def stamp(images):
    """A striped label with some words, in the top left corner."""
    label = Image.new("RGB", (80, 80), "yellow")
    draw = ImageDraw.Draw(label)
    for row in range(0, 80, 20):
        draw.rectangle((0, row, 80, row + 5), "red")
        draw.text((4, row + 5), "WATERMARK", "black", font_size=12)
    images = images.clone()
    images[..., :80, :80] = pcx.Preprocessing(80)(label)
    return images


def imagenette(options, seed):
    splits = (
        open_split(options.data / "imagenette", s, pcx.Preprocessing()) for s in ("train", "test")
    )
    (images, labels), test = (tuple(next(iter(DataLoader(s, len(s))))) for s in splits)
    planted = np.sort(np.random.default_rng(seed).permutation(np.flatnonzero(labels == seed))[:52])
    images[planted] = stamp(images[planted])
    model = pcx.load_model("timm/resnet18.tv_in1k").to(memory_format=torch.channels_last)
    model.fc = nn.Identity()
    with torch.no_grad():
        features = torch.cat([model(batch) for batch in images.split(16)])
    head = LogisticRegression(C=options.head, max_iter=1000).fit(features, labels)
    model.fc = nn.Linear(512, 10)
    model.fc.load_state_dict(
        {"weight": torch.tensor(head.coef_), "bias": torch.tensor(head.intercept_)}
    )
    mask = stamp(torch.full((3, 224, 224), -9.0))[0] > -9
    return model, (images, labels), planted, test, (stamp(test[0]), test[1]), mask


def rank_of(planted, model, train):
    """The findings, and the place of the first that is mostly about planted samples; 0 for none."""
    findings = PCX(model, progress=False).fit(train).audit().findings
    about = [np.isin(samples, planted).mean() > 0.5 for samples in findings["samples"]]
    return findings, about.index(True) + 1 if any(about) else 0


if __name__ == "__main__":
    options, tables = (
        arguments(__doc__, seeds=[0, 1, 2], sets=["fashion", "imagenette"], head=1.0),
        {},
    )
    for name in options.sets:
        for seed in options.seeds:
            model, train, planted, clean, marked, mask = globals()[name](options, seed)
            findings, rank = rank_of(planted, model, train)
            direction = revise.find_direction(model, None, train, findings.iloc[0])
            models = {m: revise.correct(model, None, train, direction, method=m) for m in METHODS}
            table = revise.compare(direction, models, clean, marked, mask).table
            cost = table["clean_accuracy"].iloc[0] - table["artifact_accuracy"].iloc[0]
            table["recovered"] = (
                100 * (table["artifact_accuracy"] - table["artifact_accuracy"].iloc[0]) / cost
            )
            table["rank"] = [rank, *(rank_of(planted, m, train)[1] for m in models.values())]
            tables[name, seed] = table
            print(name, seed, table.round(1).to_string(), sep="\n", flush=True)
    print(pd.concat(tables).groupby(level=[0, 2], sort=False).mean().round(1).to_string())
