"""False alarms and OOD detection on Imagenette."""

import numpy as np
from common import arguments, cached
from scipy.stats import binomtest
from sklearn.metrics import roc_auc_score
from torch.utils.data import Subset

import pcx
from pcx.data.images import image_folder
from pcx.data.preprocessing import preprocessing_of


def flagged(result):
    interval = binomtest(int(result.is_outlier.sum()), len(result)).proportion_ci()
    return f"{result.is_outlier.mean():.1%} ({interval.low:.1%} to {interval.high:.1%})"


def auroc(ordinary, foreign):
    scores = np.r_[ordinary.outlier_score, foreign.outlier_score]
    return 100 * roc_auc_score(np.arange(len(scores)) >= len(ordinary), scores)


def measure(name, options):
    model, train = pcx.load_model(name), options.data / "imagenette/train"
    run = pcx.PCX(model, store=cached(options, name, "train"), progress=False).fit(train)

    def vectors(folder):
        return pcx.extract(
            model, options.data / folder, path=cached(options, name, folder),
            classes=run.store_.classes.outputs, target="prediction", progress=False,
        )  # fmt: skip

    test = vectors("imagenette/test")
    ordinary = run.predict(test)
    print(f"{name} at {run.layer_}, {run.calibration_}: flagged {flagged(ordinary)}")
    print(
        "  AUROC",
        {s: round(auroc(ordinary, run.predict(vectors(f"ood/{s}"))), 2) for s in options.ood},
    )
    eight = pcx.PCX(model, n_prototypes=8, progress=False).fit(run.store_)
    print("  8 prototypes: flagged", flagged(eight.predict(test)))
    images = image_folder(train, preprocessing_of(model))
    few = Subset(images, [i for i in range(len(images)) if i % 150 < 30])
    if "timm/resnet" in name:
        print(
            "  30 a class: flagged", flagged(pcx.PCX(model, progress=False).fit(few).predict(test))
        )


if __name__ == "__main__":
    options = arguments(
        __doc__, models=["timm/resnet18.tv_in1k", "timm/resnet50.a1_in1k"],
        ood=["objects", "textures", "digits"],
    )  # fmt: skip
    for name in options.models:
        measure(name, options)
