"""Factors on Imagenette: what they leave unexplained, how clear they are, and how long they take.

Clarity is the mean cosine between CLIP's embeddings of a concept's five best crops, on held-out
photos. pcx's factors, the class's top channels and overcomplete's NMF are equally many, and are
cropped in the same way. The method was chosen on the other five classes.
"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from common import arguments, cached, network, seconds
from overcomplete.optimization import NMF
from torch.nn import functional
from torch.utils.data import Subset

import pcx
from pcx.concepts.factors.factors import cropped
from pcx.concepts.factors.fitting import basis_of, presence_of
from pcx.concepts.factors.reading import Reader
from pcx.concepts.names.encoders import DEFAULT_ENCODER, load_encoder
from pcx.data.images import image_folder
from pcx.data.preprocessing import preprocessing_of

NETWORKS = [
    "timm/resnet18.tv_in1k",
    "timm/resnet50.a1_in1k",
    "facebook/dinov2-small",
    "google/vit-base-patch16-224",
]
CROPS = 5


def first_of_each(folder, model, labels, count):
    dataset = image_folder(folder, preprocessing_of(model))
    targets = np.array([label for _, label in dataset.samples])
    return Subset(dataset, [i for c in labels for i in np.flatnonzero(targets == c)[:count]])


def read(run, label, x):
    """The activations as (photos, channels, rows, columns), and each batch's use of the factors."""
    factors = run.concepts.factors.of(label)
    reader = Reader(run.concept_model_, factors.layer, True)
    basis = basis_of(factors, reader.find_layer(x[:1]))
    readings = [reader(batch, label) for batch in x.split(8)]
    relevance = sum((r.activations * r.gradients).sum((0, 2)) for r in readings)
    activations = torch.cat([r.grid.maps(r.activations) for r in readings])
    return activations, relevance, [r.use(basis) for r in readings]


def clarity(judge, pictures, maps):
    maps, cosines = torch.tensor(np.array(presence_of(list(maps.numpy())))), []
    for k, best in enumerate(maps.flatten(2).norm(16, 2).topk(CROPS, 0).indices.T):
        crops = [
            torch.tensor(cropped(pictures[i], maps[i, k].numpy())).permute(2, 0, 1) for i in best
        ]
        x = torch.cat([functional.interpolate(c[None], 224, mode="bicubic") for c in crops])
        with torch.inference_mode():
            embedded = functional.normalize(
                judge.visual(((x - judge.mean) / judge.std).to(judge.dtype)).float()
            )
        cosines.append(float((embedded.sum(0).square().sum() - CROPS) / (CROPS * (CROPS - 1))))
    return np.mean(cosines)


def by_nmf(fitted_on, activations, count):
    def positions(maps):
        return maps.relu().movedim(1, -1).flatten(0, 2)

    torch.manual_seed(0)
    nmf = NMF(count)
    nmf.fit(positions(fitted_on), max_iter=100)
    codes = nmf.encode(positions(activations)).detach()
    return codes.view(len(activations), *activations.shape[2:], count).movedim(-1, 1)


def measure(run, label, x, judge):
    activations, relevance, uses = read(run, label, x)
    likeness = torch.cat([use.likeness for use in uses])
    result = {
        "stated": run.factors(label).attrs["remainder"],
        "held out": float(torch.cat([use.shares[:, -1] for use in uses]).abs().mean()),
    }
    pictures = [run.concepts.training.display(each) for each in x]
    training = run.concepts.training.inputs(run.concepts.factors.rows(label))
    channels = activations[:, relevance.topk(likeness.shape[1]).indices]
    maps = {
        "factors": likeness,
        "channels": channels * channels.mean((0, 2, 3), keepdim=True).sign(),
        "NMF": by_nmf(read(run, label, training)[0], activations, likeness.shape[1]),
    }
    result |= {name: clarity(judge, pictures, each) for name, each in maps.items()}
    return result


def compare(name, options, judge):
    model, labels = network(name, options, "imagenette/train"), options.classes
    train = first_of_each(options.data / "imagenette/train", model, labels, options.train)
    store = cached(options, name, f"factors {options.train} {labels}")
    run = pcx.PCX(model, store=store, progress=False).fit(train)

    def draw():
        run.explain(train[0][0]).plot().canvas.draw()
        plt.close()

    first, later = (seconds({"": draw}, 1)[""] for _ in range(2))
    rest = seconds({"": lambda: [run.factors(label) for label in labels]}, 1)[""]
    rows = []
    for label in labels:
        test = first_of_each(options.data / "imagenette/test", model, [label], options.test)
        x = torch.stack([image for image, _ in test])
        rows.append(measure(run, label, x, judge))
    print(
        f"{name} at {run.factors(labels[0]).attrs['layer']}: {rest / (len(labels) - 1):.1f} s a "
        f"class; explain().plot() {later:.1f} s, and {first:.1f} s with its class's factors\n"
        f"{pd.DataFrame(rows).agg(['mean', 'max']).round(3)}",
        flush=True,
    )


if __name__ == "__main__":
    options = arguments(__doc__, networks=NETWORKS, classes=[1, 2, 5, 7, 9], train=50, test=25)
    judge = load_encoder(DEFAULT_ENCODER, "cpu")
    for name in options.networks:
        compare(name, options, judge)
