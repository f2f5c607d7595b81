"""Commands that make a run and use it on new images."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pcx.cli import options
from pcx.errors import PCXError
from pcx.support.outputs import Kind, holds_something
from pcx.support.tables import PREDICTIONS


def fit(
    model: options.Model,
    data: Annotated[Path, Option(help="A folder for each class, or a .csv of files or texts.")],
    out: Annotated[Path, Option(help="The run file to write.")] = Path("run.h5"),
    weights: options.Weights = None,
    layer: Annotated[
        list[str] | None, Option(help="By default the last feature map. May be repeated.")
    ] = None,
    composite: options.Composite = "epsilon",
    score: Annotated[str, Option(help="What gives the verdict, such as Mahalanobis.")] = "pcx",
    n_prototypes: Annotated[str, Option(help="For each class: a number, or auto.")] = "auto",
    classes: options.Classes = None,
    class_names: Annotated[
        Path | None, Option(exists=True, help="A file with a name for each label.")
    ] = None,
    unlabelled: Annotated[bool, Option("--unlabelled", help="Fit by predicted class.")] = False,
    calibration: options.Calibration = None,
    false_alarm_rate: Annotated[float, Option(help="Share of ordinary images to flag.")] = 0.05,
    size: options.Size = None,
    mean: options.Mean = None,
    std: options.Std = None,
    value_range: options.ValueRange = None,
    bands: options.Bands = None,
    device: options.Device = None,
    precision: options.Precision = "float32",
    random_state: Annotated[int, Option(min=0, help="The seed.")] = 0,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace a run that was made with other settings.")
    ] = False,
    ray: options.Ray = None,
    names: options.Names = False,
    encoder: options.Encoder = None,
) -> None:
    """Find a model's factors, prototypes and shortcuts. Run it again to resume."""
    from pcx.store.files import PCX_FILE

    options.require_output(out, PCX_FILE, data, calibration)
    if not (n_prototypes == "auto" or n_prototypes.isdecimal()):
        raise PCXError(f"--n-prototypes takes a number or 'auto', not {n_prototypes!r}.")
    from pcx.cli.classes import parse_classes
    from pcx.estimator import PCX
    from pcx.model.concept_model import ConceptModel
    from pcx.support.files import side_file

    network = options.open_model(model, weights, size, mean, std, value_range, bands)
    source = ConceptModel(network).open(data)
    mapping = parse_classes(classes, source.class_names)
    run = PCX(
        network,
        layer[0] if layer and len(layer) == 1 else layer or None,
        score=score,
        composite=composite,
        n_prototypes="auto" if n_prototypes == "auto" else int(n_prototypes),
        classes=mapping.classes,
        class_names=class_names or mapping.names,
        unlabelled=unlabelled,
        false_alarm_rate=false_alarm_rate,
        store=side_file(out) if overwrite and holds_something(out) else out,
        device=options.pick_device(device),
        precision=precision,
        random_state=random_state,
        overwrite=overwrite,
        **options.backend(ray),
    ).fit(source)
    if calibration is not None:
        run.calibrate(calibration)
    run.search_artifacts()
    run.save(out, overwrite=overwrite)
    options.add_names(run, out, names, encoder)
    options.show(run, out)


def update(
    run: options.Run,
    data: Annotated[Path, Option(exists=True, help="All training images, as for `pcx fit`.")],
    out: Annotated[Path | None, Option(help="The run file to write. By default the same.")] = None,
    model: options.RunModel = None,
    weights: options.Weights = None,
    classes: options.Classes = None,
    calibration: options.Calibration = None,
    device: options.Device = None,
    ray: options.Ray = None,
) -> None:
    """Fit a run again after images or classes were added. Only the new images are extracted."""
    from pcx.cli.classes import classes_for
    from pcx.store.files import PCX_FILE
    from pcx.store.runs import holds_run

    out = out or run
    a_run = Kind("a run", lambda path: PCX_FILE.recognises(path) and holds_run(path))
    options.require_output(out, a_run, data, calibration)
    fitted = options.open_run(run, model, weights, device, None)
    is_in_place = out.exists() and out.samefile(run)
    if is_in_place and calibration is None and fitted.calibration_ == "held-out":
        raise PCXError(
            f"{run} was calibrated on held-out images, which fitting again would undo. Give "
            "--calibration, or another --out."
        )
    notes = fitted.fit_.notes
    fitted.set_params(store=out, **options.backend(ray)).update(data, classes_for(classes, data))
    if is_in_place and len(fitted.fit_.notes) < len(notes):
        raise PCXError(f"That would drop names or marks from {run}. Write to another file: --out.")
    if calibration is not None:
        fitted.calibrate(calibration)
    fitted.search_artifacts()
    fitted.save(out)
    options.show(fitted, out)


def predict(
    run: options.Run,
    images: Annotated[
        list[Path], Argument(help="Image files or folders, or a .csv of texts.", show_default=False)
    ],
    out: Annotated[Path | None, Option(help="A CSV file for all results.")] = None,
    model: options.RunModel = None,
    weights: options.Weights = None,
    data: options.Moved = None,
    false_alarm_rate: Annotated[float | None, Option(help="By default that of the run.")] = None,
    value_range: options.ValueRange = None,
    bands: options.Bands = None,
    device: options.Device = None,
) -> None:
    """Say for each image whether its prediction is an ordinary one."""
    if out is not None:
        options.require_output(out, PREDICTIONS, run, data, *images)
    fitted = options.open_run(run, model, weights, device, data)
    if false_alarm_rate is not None:
        fitted.false_alarm_rate = false_alarm_rate
    options.change_reading(fitted, value_range, bands)
    result = fitted.predict(images)
    if out is not None:
        result.to_csv(out)
    strangest = result.to_frame().nlargest(10, "outlier_score")
    sample = "file" if "file" in strangest else "index"
    shown = strangest[
        [sample, "class_name", "p_error", "prototype", "p_value", "is_outlier"]
    ].round(4)
    lead = "The strangest:\n" if len(result) > 10 else ""
    options.show(f"{result.headline()}\n{lead}{shown.to_string(index=False)}", out)


def layers(
    model: options.Model,
    weights: options.Weights = None,
    data: Annotated[Path | None, Option(help="Images to measure on. By default noise.")] = None,
    composite: options.Composite = "epsilon",
    size: options.Size = None,
    mean: options.Mean = None,
    std: options.Std = None,
    value_range: options.ValueRange = None,
    bands: options.Bands = None,
    device: options.Device = None,
) -> None:
    """List the layers that can be explained, and how much of the logit reaches each."""
    import numpy as np
    from PIL import Image

    from pcx.model.check import check

    network = options.open_model(model, weights, size, mean, std, value_range, bands)
    noise = Image.fromarray(
        np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)
    )
    table = check(network, data or noise, composite=composite, device=options.pick_device(device))
    table["share"] = table["share"].map("{:.1%}".format)
    table["shape"] = ["x".join(map(str, shape)) for shape in table["shape"]]
    table["note"] = np.select(
        [table.pop("default"), table.pop("bypassed")], ["default", "bypassed"], ""
    )
    print(table.to_string(index=False))
    print(
        f"\nshare: of the predicted logit, on {data or 'noise (give --data for real images)'}; "
        "biases absorb the rest.\nbypassed: a skip connection or a parallel branch goes around it."
    )


def demo(out: Annotated[Path, Option(help="The folder to write to.")] = Path("pcx-demo")) -> None:
    """Train a small network with a planted shortcut, and look into it. Needs no download."""
    from pcx.demo.tour import run_demo

    run_demo(out)
