"""Draws the pictures of idea.md and tutorial.md, from the tutorial's network.

Run it as `OMP_NUM_THREADS=1 python docs/images/make.py`, and compare the numbers that those pages
quote with the new pictures.
"""

import io
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from PIL import Image

from pcx import PCX, demo

FOLDER = Path(__file__).parent


def save(figure, name, top_share=1.0):
    """Write the figure, or its upper part, with a palette so that the file is small."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100)
    picture = Image.open(buffer).convert("RGB")
    picture = picture.crop((0, 0, picture.width, round(picture.height * top_share)))
    picture.quantize(128, Image.Quantize.FASTOCTREE).save(FOLDER / f"{name}.png", optimize=True)


def draw_relevance(run, image):
    """The image and the heatmap of all concepts together."""
    (heatmap,) = run.heatmaps(image, [list(range(run.transform(image).shape[1]))])
    limit = np.abs(heatmap).max()
    figure, (left, right) = plt.subplots(1, 2, figsize=(4.4, 2.6), layout="constrained")
    left.imshow(image[0], cmap="gray")
    left.set_title("The input", fontsize=10)
    right.imshow(heatmap, cmap="bwr", vmin=-limit, vmax=limit)
    right.set_title("Relevance for “shirt”", fontsize=10)
    for ax in (left, right):
        ax.set(xticks=[], yticks=[])
    return figure


def draw_concept_vector(run, image):
    (vector,) = run.transform(image)
    figure, ax = plt.subplots(figsize=(7, 2.2), layout="constrained")
    ax.bar(range(len(vector)), 100 * vector, color=np.where(vector > 0, "tab:red", "tab:blue"))
    ax.set(xlabel="Concept (channel of the last feature map)", ylabel="Share of relevance, %")
    ax.spines[["top", "right"]].set_visible(False)
    return figure


def draw_verdicts(run, clothes, digits):
    results = {"Unseen clothes": run.predict(clothes), "Handwritten digits": run.predict(digits)}
    scores = np.concatenate([result.outlier_score for result in results.values()])
    is_outlier = np.concatenate([result.is_outlier for result in results.values()])
    bins = np.linspace(scores.min(), np.quantile(scores, 0.995), 50)
    figure, ax = plt.subplots(figsize=(7, 2.4), layout="constrained")
    for name, result in results.items():
        title = f"{name}: {result.is_outlier.mean():.1%} flagged"
        ax.hist(result.outlier_score, bins, density=True, alpha=0.7, label=title)
    ax.axvline(scores[is_outlier].min(), color="black", linestyle="--", label="Threshold")
    ax.set(xlabel="Outlier score", ylabel="Frequency", yticks=[])
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(frameon=False)
    return figure


def main():
    images, labels = demo.load("train")
    images, _ = demo.watermarked(images, labels, share=0.4)
    run = PCX(demo.train(images, labels)).fit(images, labels)
    test_images, test_labels = demo.load("test")
    pullover = demo.stamp(test_images[test_labels == demo.CLASS_NAMES.index("pullover")][0])

    save(draw_relevance(run, pullover), "relevance")
    save(draw_concept_vector(run, pullover), "concepts")
    save(run.plot.factors("shirt"), "factors", top_share=0.44)
    save(run.plot.prototypes("shirt"), "prototypes")
    save(draw_verdicts(run, test_images, demo.foreign_images()), "verdicts")
    save(run.explain(pullover).plot(), "pullover")


if __name__ == "__main__":
    main()
