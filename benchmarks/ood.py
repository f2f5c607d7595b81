"""The time for a table of ten detectors, against pytorch-ood on features that are computed once."""

import numpy as np
import torch
from common import MODELS, arguments, forward_pass, photos, seconds
from pytorch_ood import api, detector
from pytorch_ood.metrics import functional
from torch import nn
from torch.utils.data import default_collate

import pcx
from pcx.data.images import image_folder
from pcx.evaluation import ood_benchmark

OUTPUTS = [0, 217, 482, 491, 497, 566, 569, 571, 574, 701]  # Imagenette's classes


def ten_detectors(head, neighbours):
    """pytorch-ood's detectors without a network, since they are given features or logits."""
    return [
        detector.MaxSoftmax(None),
        detector.EnergyBased(None),
        detector.MaxLogit(None),
        detector.Entropy(None),
        detector.Mahalanobis(None),
        detector.ViM(None, head.in_features // 2, head.weight, head.bias),
        detector.KNN(None, k=neighbours),
        detector.NNGuide(None, head),
        detector.fDBD(None, head),
        detector.NCI(None, head),
    ]


@torch.no_grad()
def peer_table(encoder, head, neighbours, train, test, ood):
    """pytorch-ood at its best: one forward pass of each image serves all ten. Gives the AUROCs."""
    training_features = torch.cat(forward_pass(encoder, train[0]))
    features = torch.cat(forward_pass(encoder, test) + forward_pass(encoder, ood))
    logits = head(features)
    labels = torch.cat([torch.zeros(len(test)), -torch.ones(len(ood))]).long()
    aurocs = []
    for one in ten_detectors(head, neighbours):
        if isinstance(one, api.LogitsDetector):
            scores = one.predict_logits(logits)
        else:
            one.fit_features(training_features, train[1])
            scores = one.predict_features(features)
        aurocs.append(100 * float(functional.auroc(scores, labels)))
    return aurocs


def pcx_table(model, detectors, train, test, ood):
    """The AUROCs from `ood_benchmark`, without the intervals, which pytorch-ood does not give."""
    options = {"detectors": detectors, "classes": OUTPUTS, "resamples": 0, "progress": False}
    return ood_benchmark(model, train, test, {"ood": ood}, **options).overview()["ood"].tolist()


def split(data, images):
    """Half of the images are for training, and a quarter each are ordinary and foreign."""
    folder, count = image_folder(data / "imagenette/train", pcx.Preprocessing()), images // 2
    train = default_collate([folder[i * len(folder) // count] for i in range(count)])
    test = photos(data / "imagenette/test", images // 4)
    return train, test, photos(data / "ood/objects", images // 4)


def main(options):
    train, test, ood = sets = split(options.data, options.images)
    model = pcx.load_model(MODELS["resnet18"][0]).eval()
    encoder = nn.Sequential(*list(model.children())[:-1])
    head = nn.Linear(model.fc.in_features, len(OUTPUTS)).requires_grad_(False)
    head.load_state_dict({name: values[OUTPUTS] for name, values in model.fc.state_dict().items()})
    neighbours = min(50, len(train[0]) // 2)  # KNN's default, unless the images are too few
    names = [type(one).__name__ for one in ten_detectors(head, neighbours)]
    same_ten = {name: (name, {"k": neighbours} if name == "KNN" else {}) for name in names}
    jobs = {
        "One forward pass": lambda: forward_pass(model, torch.cat([train[0], test, ood])),
        "pytorch-ood, its ten": lambda: peer_table(encoder, head, neighbours, *sets),
        "pcx, the same ten": lambda: pcx_table(model, same_ten, *sets),
        "pcx, its built-in scores": lambda: pcx_table(model, None, *sets),
    }
    # This also warms both sides up. With fewer training images than features, pytorch-ood's
    # Mahalanobis inverts a singular covariance, so rounding can make its two AUROCs differ.
    theirs, ours = jobs["pytorch-ood, its ten"](), jobs["pcx, the same ten"]()
    for name, pair in zip(names, np.column_stack([theirs, ours]), strict=True):
        print(f"{name}: AUROC {pair[0]:.2f} from pytorch-ood, {pair[1]:.2f} from pcx")
    times = seconds(jobs, options.rounds)
    for name, time in times.items():
        ratio = time / times["pytorch-ood, its ten"]
        print(f"{name}: {time:.1f} s, {ratio:.2f}x pytorch-ood's time")


if __name__ == "__main__":
    main(arguments(__doc__, images=1200, rounds=3))
