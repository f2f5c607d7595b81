"""What `pcx demo` does."""

from pathlib import Path

import torch

from pcx.demo import fashion
from pcx.estimator import PCX
from pcx.store.files import PCX_FILE
from pcx.store.reader import RelevanceStore
from pcx.support.outputs import Kind, head_of, output, require_replaceable
from pcx.support.signed import FIGURE, write_figure
from pcx.views.pages import page_path

_SIGNATURE = "Trained by pcx demo"
_FIGURES = ("explanation.png", "prototypes.png")


def _is_demo_run(path: Path) -> bool:
    if not PCX_FILE.recognises(path):
        return False
    store = RelevanceStore(path)
    has_demo_classes = list(store.classes.names) == list(fashion.CLASS_NAMES)
    return has_demo_classes and len(store) == len(fashion.load("train")[1])


def _holds_unsigned_demo(folder: Path) -> bool:
    """Version 0.2.0 signed nothing, so its demo is known by all its files together."""
    weights, report = folder / "weights.pt", folder / "report.html"
    figures = [folder / name for name in _FIGURES]
    return (
        all(file.is_file() for file in (weights, *figures, report))
        and all(b"Matplotlib version" in head_of(figure) for figure in figures)
        and all(file.stat().st_mtime <= report.stat().st_mtime for file in (weights, *figures))
        and _is_demo_run(folder / "run.h5")
    )


def _is_demo_weights(path: Path) -> bool:
    return _SIGNATURE.encode() in head_of(path)


def run_demo(folder: Path) -> None:
    """Train a network with a planted shortcut, and explain and correct it. Write to `folder`."""
    is_unsigned = _holds_unsigned_demo(folder)
    weights = Kind("the demo's weights", lambda path: is_unsigned or _is_demo_weights(path))
    figure = Kind(FIGURE.name, lambda path: is_unsigned or FIGURE.recognises(path))
    require_replaceable(folder / "weights.pt", weights)
    require_replaceable(folder / "run.h5", Kind("the demo's run", _is_demo_run))
    for name in _FIGURES:
        require_replaceable(folder / name, figure)
    page_path(folder / "report.html")

    images, labels = fashion.load("train")
    images, watermarked = fashion.watermarked(images, labels, moves=True)
    print(f"1. Training on {len(images):,} images.")
    print(f"{len(watermarked)} shirts carry a watermark, each at another place.")
    model = fashion.train(images, labels)
    state = model.state_dict()
    vars(state)["signature"] = _SIGNATURE  # an attribute, so that it is no key of the weights

    print("\n2. Fitting prototypes.")
    run = PCX(model).fit((images, labels)).search_artifacts()
    run.save(folder / "run.h5")  # first, since it may refuse to drop the user's marks
    with output(folder / "weights.pt", weights) as file:
        torch.save(state, file)
    print(run)

    print("\n3. Validating predictions.")
    digits = fashion.foreign_images()
    foreign = run.predict(digits)
    print("Unseen clothes:    ", run.predict(fashion.load("test")[0]).headline())
    print("Handwritten digits:", foreign.headline())
    strangest = digits[foreign.outlier_score.argmax()]
    write_figure(run.explain(strangest).plot(), folder / "explanation.png", kind=figure)
    write_figure(run.plot.prototypes("shirt"), folder / "prototypes.png", kind=figure)

    audit = run.audit()
    print(f"\n4. Auditing, without being told about the watermark.\n{audit}")
    report = run.report(folder / "report.html")

    for finding in audit.findings.query("kind == 'shortcut'").head(1).itertuples():
        _remove(run, finding)
    print(f"\nOpen {report} in a browser. Two figures lie beside it.")


def _remove(run: PCX, finding: object) -> None:
    print("\n5. Removing the shortcut from the model.")
    corrected = run.correct(finding)
    print(corrected.correction)
    print("\nWith the true watermark, which pcx was never given, on unseen clothes:")
    for name, each in (("Before", run.model), ("After ", corrected)):
        print(f"{name}: {_on_test_images(each)}")


def _on_test_images(model: torch.nn.Module) -> str:
    images, labels = fashion.load("test")
    with torch.no_grad():
        clean, marked = (model(x).argmax(1) for x in (images, fashion.stamp(images, moves=True)))
    without, with_it = ((x == labels).float().mean() for x in (clean, marked))
    return f"{with_it:.1%} are right with it, and {without:.1%} without."
