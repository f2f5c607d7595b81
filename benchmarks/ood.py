"""The speed of a table of ten detectors, and the default score with held-out classes."""

import numpy as np
import torch
from common import arguments, forward_pass, seconds
from planted import Cases, head_only
from pytorch_ood import detector
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pcx
from pcx import demo
from pcx.data.images import image_folder
from pcx.evaluation import ood_benchmark
from pcx.prototypes.scores.catalogue import BUILT_IN

PEERS = ["ViM", "KNN", "NNGuide", "fDBD", "NCI"]
TEN = ["MaxSoftmax", "EnergyBased", "MaxLogit", "Entropy", "pytorch-ood/Mahalanobis", *PEERS]
OUTPUTS = [0, 217, 482, 491, 497, 566, 569, 571, 574, 701]


def one_by_one(model, train, others):
    """The same ten as pytorch-ood runs them: each with passes of its own."""
    head = head_only(model.fc.weight.data[OUTPUTS], model.fc.bias.data[OUTPUTS])[1]
    encoder = nn.Sequential(*list(model.children())[:-1])
    logits = nn.Sequential(encoder, head)
    detectors = [
        *(getattr(detector, name)(logits) for name in TEN[:4]),
        detector.Mahalanobis(encoder),
        detector.ViM(encoder, 256, head.weight, head.bias),
        detector.KNN(encoder),
        *(getattr(detector, name)(encoder, head) for name in PEERS[2:]),
    ]
    for one in detectors:
        if one.requires_fit:
            one.fit(DataLoader(TensorDataset(*train), 16))
        with torch.no_grad():
            for batch in torch.cat(others).split(16):
                one(batch)


def speed(data):
    def every_third(folder):
        images = image_folder(data / folder, pcx.Preprocessing())
        return torch.utils.data.default_collate([images[i] for i in range(0, len(images), 3)])

    model, train = pcx.load_model("timm/resnet18.tv_in1k"), every_third("imagenette/train")
    test, objects = every_third("imagenette/test")[0], every_third("ood/objects")[0]

    def table(detectors):
        options = {"detectors": detectors, "classes": OUTPUTS, "progress": False}
        return lambda: ood_benchmark(model, train, test, {"objects": objects}, **options)

    jobs = {
        "forward": lambda: forward_pass(model, torch.cat([train[0], test, objects])),
        "own": table([*BUILT_IN, *PEERS[:3]]),
        "same": table(TEN),
        "peer": lambda: one_by_one(model, train, [test, objects]),
    }
    time = seconds(jobs, 1)
    print(
        f"Ten detectors: {time['own'] / time['forward']:.2f}x one forward pass; "
        f"pytorch-ood's ten: {time['peer'] / time['same']:.1f}x as fast as one by one"
    )


def held_out_classes(name, train, test, known, build, layer):
    """Three draws of `known` classes to train on; the other classes' test samples are OOD."""
    tables = []
    for seed in range(3):
        classes = np.sort(np.random.default_rng(seed).permutation(int(train[1].max()) + 1)[:known])
        inside, fitting = np.isin(test[1], classes), np.isin(train[1], classes)
        data = train[0][fitting], torch.tensor(classes.searchsorted(np.asarray(train[1])[fitting]))
        sets = data, test[0][inside], {"others": test[0][~inside]}
        results = ood_benchmark(
            build(*data), *sets, detectors=[*BUILT_IN, *PEERS], layer=layer, progress=False
        )
        tables.append(results.overview().set_index("detector")["mean"])
    print(name, (sum(tables) / 3).round(2).to_dict())


def linear_head(x, y):
    head = LogisticRegression(C=0.1, max_iter=500).fit(x, y)
    return head_only(head.coef_, head.intercept_)


if __name__ == "__main__":
    options = arguments(__doc__)
    speed(options.data)
    _, x, y = Cases(options).bird_features()
    held_out_classes("Birds", (x[:600], y[:600]), (x[600:], y[600:]), 14, linear_head, "0")
    small = lambda x, y: demo.train(x, y, progress=False)  # noqa: E731
    held_out_classes("Fashion-MNIST", demo.load("train"), demo.load("test"), 6, small, None)
