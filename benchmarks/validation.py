"""False alarms, OOD detection and the cost of a fit, on Imagenette."""

import time

import numpy as np
from common import arguments, forward_pass, photos, seconds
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


def measure(name, data, ood, variants):
    model, train = pcx.load_model(name), data / "imagenette/train"
    x = photos(train, 64)
    extraction = lambda: pcx.extract(model, x, progress=False)  # noqa: E731
    cost = seconds({"pcx": extraction, "plain": lambda: forward_pass(model, x)}, 1)
    start = time.perf_counter()
    run = pcx.PCX(model, progress=False).fit(train)
    whole = time.perf_counter() - start

    def vectors(folder):
        classes = run.store_.classes.outputs
        options = {"classes": classes, "target": "prediction", "progress": False}
        return pcx.extract(model, data / folder, **options)

    test = vectors("imagenette/test")
    ordinary = run.predict(test)
    print(
        f"{name} at {run.layer_}, {run.calibration_}: flagged {flagged(ordinary)}; fit {whole:.0f} s"
    )
    print(
        f"  extraction of 64 images, set-up included: {cost['pcx'] / cost['plain']:.2f}x a plain pass"
    )
    print("  AUROC", {s: round(auroc(ordinary, run.predict(vectors(f"ood/{s}"))), 2) for s in ood})
    if variants:
        start = time.perf_counter()
        pcx.extract(model, train, progress=False)
        print(f"  fit: {whole / (time.perf_counter() - start):.2f}x its extraction")
        eight = pcx.PCX(model, n_prototypes=8, progress=False).fit(run.store_)
        print("  8 prototypes: flagged", flagged(eight.predict(test)))
        images = image_folder(train, preprocessing_of(model))
        few = Subset(images, [i for i in range(len(images)) if i % 150 < 30])
        print(
            "  30 a class: flagged", flagged(pcx.PCX(model, progress=False).fit(few).predict(test))
        )
        lowered = pcx.extract(model, x, precision="bfloat16", progress=False)
        exact = extraction()
        same = lowered.predictions == exact.predictions
        error = np.abs(lowered.vectors() - exact.vectors()).sum(1)[same]
        print(
            f"  bfloat16: L1 median {np.median(error):.3f}, most {error.max():.3f}; same class {same.mean():.0%}"
        )


if __name__ == "__main__":
    options = arguments(
        __doc__,
        models=["timm/resnet18.tv_in1k", "timm/resnet50.a1_in1k"],
        ood=["objects", "textures", "digits"],
    )
    for name in options.models:
        measure(name, options.data, options.ood, variants=name.startswith("timm/resnet"))
