"""What a fit costs beside its extraction, and extraction beside a plain forward pass."""

import numpy as np
from common import arguments, forward_pass, photos, seconds

import pcx


def whole_fit(name, folder):
    model = pcx.load_model(name)
    jobs = {
        "fit": lambda: pcx.PCX(model, progress=False).fit(folder),
        "extraction": lambda: pcx.extract(model, folder, progress=False),
    }
    time = seconds(jobs, 1)
    print(
        f"{name}: fit {time['fit']:.1f} s, {time['fit'] / time['extraction']:.2f}x its extraction"
    )


def extraction(name, x):
    model, stores = pcx.load_model(name), {}

    def extract(precision):
        stores[precision] = pcx.extract(model, x, precision=precision, progress=False)

    jobs = {"plain": lambda: forward_pass(model, x)}
    time = seconds(jobs | {p: lambda p=p: extract(p) for p in ("float32", "bfloat16")}, 1)
    exact, lowered = stores.values()
    same = lowered.predictions == exact.predictions
    error = np.abs(lowered.vectors() - exact.vectors()).sum(1)[same]
    print(
        f"{name}: extraction {time['float32'] / time['plain']:.2f}x a plain forward pass; bfloat16 "
        f"is {time['float32'] / time['bfloat16']:.1f}x as fast, keeps {same.mean():.0%} of the "
        f"predictions, and moves vectors by {np.median(error):.3f} (at most {error.max():.3f})"
    )


if __name__ == "__main__":
    others = ["timm/convnext_tiny.fb_in1k", "microsoft/resnet-50", "google/vit-base-patch16-224"]
    options = arguments(
        __doc__, fit=["timm/resnet18.tv_in1k", "timm/resnet50.a1_in1k"], extract=others
    )
    for name in options.fit:
        whole_fit(name, options.data / "imagenette/train")
    for name in options.extract:
        extraction(name, photos(options.data / "imagenette/train", 128))
