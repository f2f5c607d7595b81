"""Finding wrong labels, beside cleanlab on the same features.

The labels are the real crowd labels of CIFAR-10N. Its first 4,000 images were used to choose the
method, and the other 6,000 confirm it. cleanlab gets five-fold logistic probes on the network's
last features, with the penalty that gives it the best average precision.
"""

import io
import zipfile

import numpy as np
import pandas as pd
import timm
import torch
from common import arguments
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, f1_score
from sklearn.model_selection import cross_val_predict
from sklearn.preprocessing import StandardScaler
from suite import networks

import pcx

HALVES = {"development": slice(4000), "confirmation": slice(4000, None)}
NETWORKS = {
    "frozen": (96, networks.head_only),
    "fine-tuned": (64, networks.training(2, 2e-4)),
    "memorised": (64, networks.training(5, 3e-4)),
}
CASES = ["frozen majority", "frozen single", "frozen worst", "fine-tuned majority",
         "memorised majority"]  # fmt: skip


def cifar10n(root, rows):
    with zipfile.ZipFile(root / "cifar10n.zip") as archive:
        table = pd.read_csv(archive.open("cifar10n/labels.csv"))[rows]
        files = (archive.read(f"cifar10n/{file}") for file in table.pop("file"))
        x = torch.stack([pcx.Preprocessing(32)(Image.open(io.BytesIO(file))) for file in files])
    return x, table.map(sorted(set(table["reference"])).index)


def store_of(options, half, case):
    """The stored vectors of a network that was trained on the noisy labels, and the wrong ones."""
    network, labels = case.split()
    x, table = cifar10n(options.data, HALVES[half])
    y, path = torch.tensor(table[labels].to_numpy()), options.cache / f"labels {half} {case}.h5"
    if not path.exists():
        side, train = NETWORKS[network]
        torch.manual_seed(0)
        resnet = timm.create_model("resnet18.tv_in1k", pretrained=True, num_classes=10)
        model = torch.nn.Sequential(torch.nn.Upsample(side, mode="bilinear"), resnet)
        train(model, x, y)
        pcx.extract(model.eval(), (x, y), path=path, keep_outputs=True, progress=False)
    return pcx.RelevanceStore.open(path), (table[labels] != table["reference"]).to_numpy()


def with_cleanlab(store, is_wrong):
    from cleanlab.filter import find_label_issues
    from cleanlab.rank import get_label_quality_scores

    features, labels = StandardScaler().fit_transform(store.outputs("features")), store.labels
    results = []
    for penalty in (0.001, 0.01, 0.1):
        probe = LogisticRegression(C=penalty, max_iter=200)
        probabilities = cross_val_predict(probe, features, labels, cv=5, method="predict_proba")
        scores = -get_label_quality_scores(labels, probabilities)
        flags = find_label_issues(labels, probabilities, n_jobs=1)
        results.append((average_precision_score(is_wrong, scores), f1_score(is_wrong, flags)))
    return max(results)


if __name__ == "__main__":
    options = arguments(__doc__, half="confirmation", cases=CASES)
    for case in options.cases:
        store, is_wrong = store_of(options, options.half, case)
        table = pcx.PCX(None, progress=False).fit(store).sample_table()
        precision = average_precision_score(is_wrong, table["p_label_error"])
        theirs = with_cleanlab(store, is_wrong)
        print(
            f"{case}: {is_wrong.mean():.1%} wrong, training accuracy "
            f"{np.mean(store.is_correct):.1%}; average precision and F1: pcx {precision:.3f}, "
            f"{f1_score(is_wrong, table['is_label_error']):.3f}; cleanlab {theirs[0]:.3f}, "
            f"{theirs[1]:.3f}",
            flush=True,
        )
