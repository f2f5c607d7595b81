"""Commands that score methods."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

from typer import Option

from pcx.cli import options
from pcx.errors import PCXError
from pcx.support import tables
from pcx.support.outputs import require_replaceable
from pcx.support.signed import require_figures

if TYPE_CHECKING:
    from torch import nn

    from pcx.data.classes import Classes
    from pcx.evaluation.explanations.overlap import Threshold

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
    value_range: options.ValueRange = None,
    bands: options.Bands = None,
    device: options.Device = None,
    precision: options.Precision = "float32",
) -> None:
    """Compare OOD detectors: one in-distribution set against any number of others."""
    ood_sets = _named_folders(ood)
    options.require_table(out, tables.OOD_SCORES, train, test, *map(Path, ood_sets.values()))
    from pcx.cli.classes import classes_for
    from pcx.evaluation import ood_benchmark
    from pcx.evaluation.ood_results import PLOT_NAMES
    from pcx.prototypes.scores.catalogue import default_names

    if plots is not None:
        require_figures(plots, PLOT_NAMES)
    results = ood_benchmark(
        {
            name: options.open_model(name, weights, size, mean, std, value_range, bands)
            for name in model
        },
        train,
        test,
        ood_sets,
        detectors=list(dict.fromkeys([*default_names(False), *detector])) if detector else None,
        layer=layer,
        composite=composite,
        classes=classes_for(classes, train),
        cache=cache,
        device=options.pick_device(device),
        precision=precision,
    )
    if out is not None:
        table = results.table if out.suffix.lower() == ".csv" else results.overview()
        tables.write_table(table, out, tables.OOD_SCORES)
    if plots is not None:
        results.save_plots(plots)
    options.show(results, out, plots)


def _named_folders(texts: list[str]) -> dict[str, str]:
    """Read the values of `--ood`, each of which is FOLDER or NAME=FOLDER."""
    folders = {}
    for text in texts:
        if Path(text).exists():
            name, folder = Path(text).resolve().name, text
        else:
            name, _, folder = text.partition("=")
        if not folder or not Path(folder).exists():
            raise PCXError(f"--ood {text}: there is no such folder.")
        folders[name] = folder
    if len(folders) < len(texts):
        raise PCXError("Two OOD sets have the same name. Name them: --ood NAME=FOLDER.")
    return folders


def evaluate(
    test: Annotated[
        Path, Option(exists=True, help="Held-out images in class folders, or a data set.")
    ],
    model: Annotated[str | None, Option(help="A model, as for `pcx fit`.")] = None,
    train: Annotated[Path | None, Option(exists=True, help="Training images, like --test.")] = None,
    method: Annotated[
        list[str] | None,
        Option(
            help="pcx, vebi, topics, particul, gradcam, saliency, smoothgrad, "
            "integrated_gradients, lime, shap, rise, edges, random, or CHECKPOINT[:LOCALISATION]. "
            "May be repeated."
        ),
    ] = None,
    annotations: Annotated[
        Path | None, Option(exists=True, help="CUB-200's layout, trimaps or a folder of masks.")
    ] = None,
    metric: Annotated[list[str] | None, Option(help="May be repeated. By default all.")] = None,
    threshold: Annotated[
        str, Option(help="For coverage: otsu, mean, quantile or 0 to 1.")
    ] = "otsu",
    probed: Annotated[int, Option(min=1, help="Units of an image to perturb and delete.")] = 1,
    out: Table = None,
    details: Annotated[Path | None, Option(help="A folder for samples.csv and figures.")] = None,
    layer: Annotated[
        list[str] | None, Option(help="By default the last map. Without --method, may be repeated.")
    ] = None,
    composite: Annotated[
        list[str] | None, Option(help="Without --method; may be repeated. By default all six.")
    ] = None,
    n_prototypes: Annotated[int, Option(min=1, help="Without --method: for each class.")] = 1,
    train_samples: Annotated[int, Option(min=1, help="Without --method: images to fit on.")] = 2000,
    test_samples: Annotated[
        int | None, Option(min=1, help="Test images to use at most: 300, or with --method 100.")
    ] = None,
    label_leak: Annotated[bool, Option("--label-leak", help="Coverage as published.")] = False,
    weights: options.Weights = None,
    classes: options.Classes = None,
    size: options.Size = None,
    mean: options.Mean = None,
    std: options.Std = None,
    value_range: options.ValueRange = None,
    bands: options.Bands = None,
    device: options.Device = None,
) -> None:
    """Score the explanations of each --method; without one, the prototypes of each layer."""
    if not method and (annotations or metric or details or not (model and train)):
        raise PCXError(
            "Give --method to score explanations, or --model and --train for prototypes."
        )
    if method and (composite or label_leak or len(layer or ()) > 1):
        raise PCXError(
            "With --method, give at most one --layer, and no --composite or --label-leak."
        )
    from pcx.cli.classes import classes_for
    from pcx.evaluation.explanations.results import PLOT_NAMES

    kind = tables.EXPLANATION_SCORES if method else tables.PROTOTYPE_SCORES
    options.require_table(out, kind, train, test)
    if details is not None:
        require_figures(details, PLOT_NAMES)
        require_replaceable(details / "samples.csv", tables.EVALUATED_SAMPLES, (train, test))
    network = (
        options.open_model(model, weights, size, mean, std, value_range, bands) if model else None
    )
    outputs = classes_for(classes, train or test)
    device = options.pick_device(device)
    if method:
        _score_explanations(
            method,
            network,
            train,
            test,
            annotations=annotations,
            metrics=metric,
            layer=layer[0] if layer else None,
            classes=outputs,
            test_samples=test_samples or 100,
            probed=probed,
            threshold=threshold,
            device=device,
            out=out,
            details=details,
        )
    else:
        assert network is not None and train is not None  # checked above
        _score_prototypes(
            network,
            train,
            test,
            layers=layer,
            composites=composite,
            n_prototypes=n_prototypes,
            classes=outputs,
            train_samples=train_samples,
            test_samples=test_samples or 300,
            label_leak=label_leak,
            device=device,
            out=out,
        )


def _score_prototypes(
    model: "nn.Module",
    train: Path,
    test: Path,
    *,
    composites: list[str] | None,
    out: Path | None,
    **settings: Any,
) -> None:
    """Run `pcx evaluate` without `--method`. The `settings` are those of `prototype_quality`."""
    from pcx.data.layouts import Split
    from pcx.evaluation.quality import CONCEPT_SCORES, prototype_quality

    table = prototype_quality(
        model,
        Split(train, "train"),
        Split(test, "test"),
        composites=composites or CONCEPT_SCORES,
        **settings,
    )
    if out is not None:
        tables.write_table(table, out, tables.PROTOTYPE_SCORES)
    options.show(table.round(2).to_string(index=False), out)


def _score_explanations(
    names: list[str],
    model: "nn.Module | None",
    train: Path | None,
    test: Path,
    *,
    metrics: list[str] | None,
    layer: str | None,
    classes: "Classes",
    threshold: str,
    device: str,
    out: Path | None,
    details: Path | None,
    **settings: Any,
) -> None:
    """Run `pcx evaluate` with `--method`. The `settings` are those of `explanation_benchmark`."""
    from pcx.cli.methods import open_methods
    from pcx.data.layouts import Split
    from pcx.evaluation.explanations.benchmark import METRICS, explanation_benchmark

    if model is not None:
        model = model.to(device)
    is_number = threshold.replace(".", "", 1).isdecimal()
    results = explanation_benchmark(
        open_methods(names, model, layer, classes, device),
        Split(test, "test"),
        train=None if train is None else Split(train, "train"),
        metrics=metrics or tuple(METRICS),
        threshold=float(threshold) if is_number else cast("Threshold", threshold),
        **settings,
    )
    if out is not None:
        is_csv = out.suffix.lower() == ".csv"
        table = results.table.reset_index() if is_csv else results.overview()
        tables.write_table(table, out, tables.EXPLANATION_SCORES)
    if details is not None:
        results.save_plots(details)
        tables.write_csv(results.samples, details / "samples.csv", tables.EVALUATED_SAMPLES)
    options.show(results, out, details)
