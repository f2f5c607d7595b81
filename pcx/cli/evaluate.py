"""Commands that score methods."""

from pathlib import Path
from typing import Annotated

from typer import Option

from pcx.cli import options
from pcx.errors import PCXError

Train = Annotated[Path, Option(exists=True, help="Training images, in one folder for each class.")]
Table = Annotated[Path | None, Option(help="A table to write: .csv, .md or .tex.")]


def ood(
    model: Annotated[list[str], Option(help="A model, as for `pcx fit`. May be repeated.")],
    train: Train,
    test: Annotated[Path, Option(exists=True, help="In-distribution images that were held out.")],
    ood: Annotated[
        list[str], Option(help="A folder of OOD images, or NAME=FOLDER. May be repeated.")
    ],
    detector: Annotated[
        list[str] | None, Option(help="One of pytorch-ood to add, such as KNN. May be repeated.")
    ] = None,
    out: Table = None,
    plots: Annotated[Path | None, Option(help="A folder for ROC curves and histograms.")] = None,
    cache: Annotated[
        Path | None, Option(help="A folder in which passes are kept for reuse.")
    ] = None,
    weights: options.Weights = None,
    layer: options.Layer = None,
    composite: options.Composite = "epsilon",
    classes: options.Classes = None,
    size: options.Size = None,
    mean: options.Mean = None,
    std: options.Std = None,
    device: options.Device = None,
    precision: options.Precision = "float32",
) -> None:
    """Compare OOD detectors: one in-distribution set against any number of others."""
    options.require_table(out)
    pairs = [
        (Path(text).resolve().name, text) if Path(text).exists() else text.partition("=")[::2]
        for text in ood
    ]
    if missing := [
        text
        for text, (_, path) in zip(ood, pairs, strict=True)
        if not (path and Path(path).exists())
    ]:
        raise PCXError(f"--ood {missing[0]}: there is no such folder.")
    if len(dict(pairs)) < len(pairs):
        raise PCXError("Two OOD sets have the same name. Name them: --ood NAME=FOLDER.")
    from pcx.cli.classes import classes_for
    from pcx.evaluation import ood_benchmark
    from pcx.evaluation.detectors import BUILT_IN
    from pcx.tables import write_table

    results = ood_benchmark(
        {name: options.open_model(name, weights, size, mean, std) for name in model},
        train, test, dict(pairs), detectors=[*BUILT_IN, *(detector or ())], layer=layer,
        composite=composite, classes=classes_for(classes, train), cache=cache,
        device=options.pick_device(device), precision=precision,
    )  # fmt: skip
    if out is not None:
        write_table(results.table if out.suffix.lower() == ".csv" else results.overview(), out)
    if plots is not None:
        results.save_plots(plots)
    options.show(results, out, plots)


def evaluate(
    model: options.Model,
    train: Train,
    test: Annotated[Path, Option(exists=True, help="Held-out images, in the same folders.")],
    layer: Annotated[
        list[str] | None, Option(help="May be repeated. By default the last map.")
    ] = None,
    composite: Annotated[
        list[str] | None, Option(help="May be repeated. By default all six.")
    ] = None,
    out: Table = None,
    n_prototypes: Annotated[int, Option(min=1, help="For each class.")] = 1,
    train_samples: Annotated[int, Option(min=1, help="Training images to use at most.")] = 2000,
    test_samples: Annotated[int, Option(min=1, help="Test images to use at most.")] = 300,
    label_leak: Annotated[bool, Option("--label-leak", help="Coverage as published.")] = False,
    weights: options.Weights = None,
    classes: options.Classes = None,
    size: options.Size = None,
    mean: options.Mean = None,
    std: options.Std = None,
    device: options.Device = None,
) -> None:
    """Score the prototypes of each layer and concept score, to choose between them."""
    options.require_table(out)
    from pcx.cli.classes import classes_for
    from pcx.evaluation.quality import CONCEPT_SCORES, prototype_quality
    from pcx.tables import write_table

    table = prototype_quality(
        options.open_model(model, weights, size, mean, std), train, test, layer,
        composites=composite or CONCEPT_SCORES, n_prototypes=n_prototypes,
        classes=classes_for(classes, train), train_samples=train_samples, test_samples=test_samples,
        label_leak=label_leak, device=options.pick_device(device),
    )  # fmt: skip
    if out is not None:
        write_table(table, out)
    options.show(table.round(2).to_string(index=False), out)
