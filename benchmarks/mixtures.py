"""Mixtures of 8 full-covariance components beside scikit-learn's, on real concept vectors."""

import pickle

import numpy as np
from common import arguments, seconds
from sklearn.mixture import GaussianMixture

import pcx
from pcx.data.images import image_folder


def compare(vectors):
    settings = {"n_components": 8, "covariance_type": "full", "reg_covar": 1e-6, "random_state": 0}
    ours, theirs = pcx.PrototypeMixture(**settings), GaussianMixture(**settings)
    time = seconds({"pcx": lambda: ours.fit(vectors), "peer": lambda: theirs.fit(vectors)})
    error = np.abs(ours.score_samples(vectors) / theirs.score_samples(vectors) - 1).max()
    default = len(pickle.dumps(pcx.PrototypeMixture(8, "tied", random_state=0).fit(vectors)))
    smaller = len(pickle.dumps(theirs)) / default
    print(
        f"{vectors.shape[0]} x {vectors.shape[1]}: {time['pcx']:.3f} s, "
        f"{time['peer'] / time['pcx']:.1f}x scikit-learn ({time['peer']:.2f} s), relative error "
        f"{error:.0e}; default size {default / 1e6:.1f} MB, 1/{smaller:.0f}"
    )


if __name__ == "__main__":
    options = arguments(__doc__)
    for name in ("timm/resnet18.tv_in1k", "timm/resnet50.a1_in1k"):
        model = pcx.load_model(name)
        images = image_folder(options.data / "imagenette/train", pcx.Preprocessing())
        # All images explain one output, as the samples of one large class would.
        one_class = [(images[i][0], 0) for i in range(0, 1500) if i % 3]
        store = pcx.extract(model, one_class, classes=[0], precision="bfloat16", progress=False)
        vectors = store.vectors().astype(np.float64)
        compare(vectors)
        if vectors.shape[1] == 512:  # samples outnumber concepts
            compare(vectors[:, :64].copy())
            compare(vectors[:, :16].copy())
