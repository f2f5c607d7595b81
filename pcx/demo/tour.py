"""What `pcx demo` does."""

from pathlib import Path

import torch

from pcx.demo import fashion
from pcx.estimator import PCX


def run_demo(folder: Path) -> None:
    """Train a network with a planted shortcut, explain it, and write the results to `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    images, labels = fashion.load("train")
    images, watermarked = fashion.watermarked(images, labels)
    print(f"1. Training on {len(images):,} images; {len(watermarked)} shirts carry a watermark.")
    model = fashion.train(images, labels)
    torch.save(model.state_dict(), folder / "weights.pt")

    print("\n2. Fitting prototypes.")
    run = PCX(model).fit((images, labels))
    run.save(folder / "run.h5")
    print(run)

    print("\n3. Validating predictions.")
    digits = fashion.foreign_images()
    foreign = run.predict(digits)
    print("Unseen clothes:    ", run.predict(fashion.load("test")[0]).headline())
    print("Handwritten digits:", foreign.headline())
    strangest = digits[foreign.outlier_score.argmax()]
    run.explain(strangest).plot().savefig(folder / "explanation.png", dpi=150)
    run.plot.prototypes("shirt").savefig(folder / "prototypes.png", dpi=150)

    print(f"\n4. Auditing, without being told about the watermark.\n{run.audit()}")
    print(f"\nOpen {run.report(folder / 'report.html')} in a browser. Two figures lie beside it.")
